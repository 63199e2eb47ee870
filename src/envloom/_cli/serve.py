"""``envloom serve``: its flags. The server is imported on use, since it needs an extra."""

from __future__ import annotations

import math
import os
from typing import Annotated

from typer import Option

from envloom._http.server.config import Config
from envloom._util import machine
from envloom._util.errors import UsageError

_NEEDS = ("starlette", "uvicorn", "httptools", "msgspec", "PIL")
_TOKEN = "ENVLOOM_TOKEN"


def serve(
    host: Annotated[
        str, Option(help="The address to bind; beyond loopback, with a token.")
    ] = Config.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = Config.port,
    token: Annotated[
        str | None, Option(envvar=_TOKEN, help="What clients must send as a bearer token.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name that the server answers to.")
    ] = None,
    env: Annotated[
        list[str] | None, Option(metavar="NAME=module:factory", help="Serves an env of your own.")
    ] = None,
    imports: Annotated[
        list[str] | None,
        Option("--import", metavar="MODULE", help="Serves the envs that a module registers."),
    ] = None,
    trust: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="A key of env_kwargs or options that may hold any text."),
    ] = None,
    max_batches: Annotated[int, Option(min=1, help="Batches at a time.")] = Config.max_batches,
    max_envs: Annotated[int, Option(min=1, help="Envs in all batches.")] = Config.max_envs,
    max_body: Annotated[int, Option(min=1, help="Bytes in a request.")] = Config.max_body,
    lease: Annotated[float, Option(help="Seconds that a batch may lie idle.")] = Config.lease,
    timeout: Annotated[float, Option(help="Seconds that one env call may take.")] = Config.timeout,
    read_timeout: Annotated[
        float, Option(help="Seconds that a client may pause within a request.")
    ] = Config.read_timeout,
    workers: Annotated[
        int | None, Option(min=1, help="Processes for each batch; by default, the usable cores.")
    ] = None,
) -> None:
    """Serves batches of envs over HTTP, to any language."""
    if machine.WINDOWS:
        raise UsageError(
            "serve needs worker processes, which envloom does not have on Windows: run it under "
            "WSL or on another machine, and use envloom.connect from here"
        )
    if missing := [name for name in _NEEDS if not machine.installed(name)]:
        raise UsageError(f"serve needs {missing[0]}: install the extra envloom[serve]")
    times = {"--lease": lease, "--timeout": timeout, "--read-timeout": read_timeout}
    for flag, seconds in times.items():
        if not 0 < seconds < math.inf:
            raise UsageError(f"{flag} must be a number of seconds above 0, got {seconds}")
    from envloom._http.server.run import run

    os.environ.pop(_TOKEN, None)  # so that no env inherits it
    config = Config(
        host=host,
        port=port,
        allowed_hosts=tuple(allow_host or ()),
        envs=tuple(env or ()),
        imports=tuple(imports or ()),
        trusted=tuple(trust or ()),
        max_batches=max_batches,
        max_envs=max_envs,
        max_body=max_body,
        lease=lease,
        timeout=timeout,
        read_timeout=read_timeout,
        workers=workers,
    )
    run(config, token or None)
