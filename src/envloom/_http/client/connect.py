"""``connect``, apart from the rest of the client, which is imported only when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from envloom._batch.vec_env import VecEnv
from envloom._data.array_types import NewLibrary
from envloom._data.normalize.normalizer import Normalizer
from envloom._data.normalize.settings import Normalize


def connect(
    url: str,
    name: str,
    *,
    token: str | None = None,
    array: NewLibrary = "numpy",  # type: ignore[assignment]
    device: Any = None,
    normalize: Normalize | Normalizer | Mapping[str, Normalize | Normalizer] | None = None,
) -> VecEnv[NewLibrary, NewLibrary]:
    """Returns a `VecEnv` for a batch that is running in `envloom serve`.

    The batch goes on from wherever it stands, even in mid-episode. `rollout`, `evaluate` and the
    adapters take it like any other. It does not expire on the server while it is connected, and
    `close()` only disconnects from it.

    If the envs have several agents, it is a `MultiEnv` instead. Only the server knows that, so a
    type checker needs a `cast`.

    It has no `call`, `get_attr`, `set_attr` or checkpoints, and infos and options must be plain
    data. Only one client can drive a batch: once another has moved or replaced it, every call
    raises `UsageError`, and you must connect again.

    Args:
        url: The server's address, such as `"http://127.0.0.1:8300"`.
        name: The name of a batch that was made with `POST /v1/envs`.
        token: The server's token, if it has one.
        array: The library of every array in a `Step`.
        device: The device of those arrays, for torch and JAX.
        normalize: As for `make_vec` or `make_multi`. The statistics are kept by this client.

    Returns:
        The batch. Close it, or use it in a `with` block.

    Raises:
        UsageError: There is no such batch, or the token is wrong.
        ConnectionError: The server does not answer.

    Example:
        >>> # The server usually runs in another terminal. Any HTTP client can make the batch.
        >>> import http.client, subprocess, sys
        >>> command = [sys.executable, "-m", "envloom", "serve", "--port", "0"]
        >>> server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        >>> url = server.stdout.readline().split()[-1]
        >>> client = http.client.HTTPConnection(url.removeprefix("http://"))
        >>> client.request("POST", "/v1/envs", '{"id": "CartPole-v1", "name": "pole"}')
        >>> client.getresponse().status
        201
        >>> with envloom.connect(url, "pole") as envs:
        ...     step = envs.reset(seed=0)
        ...     step = envs.step(envs.sample_actions())
        >>> step.obs.shape
        (1, 4)
        >>> server.terminate()
    """
    from envloom._http.client.attach import attach

    return cast("VecEnv[Any, Any]", attach(url, name, token, array, device, normalize))
