"""``connect``, apart from the rest of the client, which is imported only when it is called."""

from __future__ import annotations

from typing import Any, Literal

from envloom._batch.vec_env import VecEnv


def connect(
    url: str,
    name: str,
    *,
    token: str | None = None,
    array: Literal["numpy", "torch", "jax"] = "numpy",
    device: Any = None,
) -> VecEnv:
    """Returns a `VecEnv` for a batch that is running in `envloom serve`.

    The batch goes on from wherever it stands, even in mid-episode. `rollout`, `evaluate` and the
    adapters take it like any other. It does not expire on the server while it is connected, and
    `close()` only disconnects from it.

    It has no `call`, `get_attr`, `set_attr` or checkpoints, and infos and options must be plain
    data. Only one client can drive a batch: once another has moved or replaced it, every call
    raises `UsageError`, and you must connect again.

    Args:
        url: The server's address, such as `"http://127.0.0.1:8300"`.
        name: The name of a batch that was made with `POST /v1/envs`.
        token: The server's token, if it has one.
        array: The library of every array in a `Step`.
        device: The device of those arrays, for torch and JAX.

    Returns:
        The batch. Close it, or use it in a `with` block.

    Raises:
        UsageError: There is no such batch, or the token is wrong.
        ConnectionError: The server does not answer.

    Example:
        With `envloom serve` running, make a batch, as with
        `curl localhost:8300/v1/envs --json '{"id": "CartPole-v1", "name": "poles"}'`. Then:

        >>> with envloom.connect("http://127.0.0.1:8300", "poles") as envs:  # doctest: +SKIP
        ...     step = envs.reset(seed=0)
        ...     step = envs.step(envs.sample_actions())
        >>> step.obs.shape  # doctest: +SKIP
        (1, 4)
    """
    from envloom._http.client.attach import attach

    return attach(url, name, token, array, device)
