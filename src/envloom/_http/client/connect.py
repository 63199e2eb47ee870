"""``connect``. Its machinery is imported on use, since every worker pays for ``import envloom``."""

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
    """A batch that lives in ``envloom serve``, from where it stands now.

    It has no ``call``, attribute methods or checkpoints. Infos and options cross as plain data.
    The batch does not expire while it is connected, and ``close()`` only detaches. Once another
    client has moved or swapped it, each call raises ``UsageError``.

    Args:
        url: The server's, such as ``"http://127.0.0.1:8300"``.
        name: The batch's, as ``POST /v1/envs`` gave it.
        token: The server's, if it has one.
        array: The library of every array in a ``Step``.
        device: Their device, for torch and JAX.

    Raises:
        UsageError: There is no such batch, or the token is wrong.
        ConnectionError: The server does not answer.
    """
    from envloom._http.client.attach import attach

    return attach(url, name, token, array, device)
