"""The server's flags, which its operator sets, and the limits that are fixed."""

from __future__ import annotations

import functools
import importlib
import secrets
from dataclasses import dataclass, field

from envloom._envs.catalogue import register
from envloom._util.errors import UsageError, summary

KEEP_ALIVE = 75  # seconds that a connection may lie idle
MAX_HEAD = 2**16  # bytes of a request's line and headers that may come before their end
MAX_NAME = 64  # characters in a batch's name
MAX_QUEUE = 64  # requests that wait for one batch
MAX_SPEC = 2**20  # bytes of a request that makes a batch, which the server itself parses
RETURNS_KEPT = 100  # episodes whose returns a batch's description lists


@dataclass(frozen=True)
class Config:
    """The flags of ``envloom serve``. The token is not here, since each batch gets a copy."""

    host: str = "127.0.0.1"
    port: int = 8300
    allowed_hosts: tuple[str, ...] = ()
    envs: tuple[str, ...] = ()  # NAME=module:factory
    imports: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()  # keys of env_kwargs and options that are not screened
    max_batches: int = 16
    max_envs: int = 16384
    max_body: int = 16 * 2**20
    lease: float = 600.0
    timeout: float = 300.0
    read_timeout: float = 30.0
    workers: int | None = None
    # This is no flag. All batches sign their snapshots with it, so each takes those of the others.
    signing_key: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def add_envs(self) -> None:
        """Puts the operator's envs in this process's catalogue."""
        for module in self.imports:
            _load(module, "", f"--import {module}")
        for entry in self.envs:
            name, _, target = entry.partition("=")
            module, _, factory = target.partition(":")
            if not (name and module and factory) or ":" in name:
                raise UsageError(f"--env must be NAME=module:factory, got {entry!r}")
            register(name, _load(module, factory, f"--env {entry}"))  # type: ignore[arg-type]


def _load(module: str, path: str, flag: str) -> object:
    try:
        loaded = importlib.import_module(module)
        return functools.reduce(getattr, filter(None, path.split(".")), loaded)
    except Exception as error:
        raise UsageError(f"{flag} cannot be loaded ({summary(error)})") from error
