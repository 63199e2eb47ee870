"""The named batches of a server: their limits, their leases, and what the page shows of them."""

from __future__ import annotations

import asyncio
import dataclasses
import json
import secrets
import time
from collections import deque
from typing import Any

import numpy as np

from envloom._http.server.config import RETURNS_KEPT, Config
from envloom._http.server.link import Link
from envloom._http.wire.messages import Call, Refusal, Reply
from envloom._http.wire.values import listed

_BRIEF = ("instance", "id", "num_envs", "autoreset")


class Batch:
    """What the server knows of a batch without asking its process, which may be busy."""

    def __init__(self, name: str, num_envs: int, lease: float, link: Link) -> None:
        self.name, self.num_envs, self._lease = name, num_envs, lease
        self.link = link
        self._about: dict[str, Any] = {}
        self._etag = b""
        self._seq = self._env_steps = self._episodes = 0
        self._returns: deque[float] = deque(maxlen=RETURNS_KEPT)
        self._users = 0  # requests under way that hold the lease
        self.renew()

    async def build(self, config: Config, spec: dict[str, Any]) -> None:
        await self.link.open()
        reply = self._heard(await self.link.ask((dataclasses.asdict(config), spec)))
        answer = json.loads(reply.body)
        if "error" in answer:
            raise Refusal(reply.status, **answer["error"])
        self._about = answer
        self.renew()

    async def call(self, call: Call) -> Reply:
        if call.route == "render":  # a page that is left open keeps no batch alive
            return self._heard(await self.link.ask(tuple(call)))
        self._users += 1
        try:
            return self._heard(await self.link.ask(tuple(call)))
        finally:
            self._users -= 1
            self.renew()

    def renew(self) -> None:
        self._used = time.monotonic()

    def idle_seconds(self) -> float:
        return 0.0 if self._users else time.monotonic() - self._used

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"etag", self._etag)]

    def describe(self, whole: bool = True) -> dict[str, Any]:
        return {
            "name": self.name,
            **(self._about if whole else {key: self._about[key] for key in _BRIEF}),
            "crashed": self.link.gone is not None,
            "seq": self._seq,
            "env_steps": self._env_steps,
            "episodes": self._episodes,
            "returns": listed(np.array(self._returns)),
            "lease": self._lease,
            "expires_in": round(max(self._lease - self.idle_seconds(), 0.0), 3),
        }

    def _heard(self, message: Any) -> Reply:
        (status, content_type, headers, etag, news), body = message
        if news is not None:
            self._etag = etag
            self._seq, self._env_steps, self._episodes, returns = news
            self._returns += returns
        return Reply(status, body, content_type, [*headers, (b"etag", self._etag)])


class Batches:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._named: dict[str, Batch] = {}
        self._building: dict[str, Batch] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._stopped: Refusal | None = None
        self._spare = Link()  # started ahead, which halves the wait for a new batch

    def all(self) -> list[Batch]:
        return list(self._named.values())

    def find(self, name: str) -> Batch:
        if name not in self._named:
            raise Refusal(
                404,
                "no_such_batch",
                f"there is no batch named {name!r:.80}; one that is idle for "
                f"{self._config.lease:g} s is closed",
            )
        return self._named[name]

    async def make(self, spec: dict[str, Any]) -> Batch:
        name = spec["name"] or f"batch-{secrets.token_hex(4)}"
        if name in self._named or name in self._building:
            raise Refusal(409, "name_taken", f"there is a batch named {name!r} already")
        self._named[name] = batch = await self._build(name, spec)
        return batch

    async def swap(self, name: str, spec: dict[str, Any]) -> Batch:
        """The old batch serves until the new one is built, and stays if that fails."""
        self.find(name).renew()
        if name in self._building:
            raise Refusal(409, "name_taken", f"a new batch named {name!r} is being built already")
        batch = await self._build(name, spec)
        old = self._named[name]
        self._named[name] = batch
        await self._close(old, Refusal(412, "swapped", "another batch has taken this name"))
        return batch

    async def delete(self, name: str) -> None:
        await asyncio.gather(*self._drop(self.find(name), "has been closed"))

    async def expire(self) -> None:
        """Closes idle batches, until it is cancelled."""
        lease = self._config.lease
        while True:
            await asyncio.sleep(min(lease / 10, 1.0))
            for batch in self.all():
                if batch.idle_seconds() > lease and batch.name not in self._building:
                    self._drop(batch, f"was idle for {lease:g} s, and has been closed")

    async def stop(self) -> None:
        self._stopped = Refusal(503, "stopping", "the server is shutting down")
        for batch in (*self._named.values(), *self._building.values()):
            self._close(batch, self._stopped)
        self._named.clear()
        await asyncio.gather(self._spare.close(), *self._closing)

    async def _build(self, name: str, spec: dict[str, Any]) -> Batch:
        self._require_room(name, spec["num_envs"])
        batch = self._building[name] = Batch(
            name, spec["num_envs"], self._config.lease, self._new_link()
        )
        try:
            await batch.build(self._config, spec)
            if batch.link.gone is not None:  # closed just as its answer came
                raise batch.link.gone
        except BaseException:
            await self._close(batch, Refusal(410, "closed", "the batch could not be built"))
            raise
        finally:
            del self._building[name]
        return batch

    def _new_link(self) -> Link:
        try:
            if not self._spare.alive():
                self._spare = Link()
            link, self._spare = self._spare, Link()
        except OSError as error:
            raise Refusal(503, "no_resources", f"no process can be started: {error}") from None
        return link

    def _require_room(self, name: str, num_envs: int) -> None:
        if self._stopped is not None:
            raise self._stopped
        config = self._config
        if num_envs > config.max_envs:
            message = f"num_envs is over this server's limit of {config.max_envs} (--max-envs)"
            raise Refusal(400, "too_many_envs", message)
        sizes: dict[str, int] = {}  # a name that is being swapped may end up with either batch
        for batch in (*self._named.values(), *self._building.values()):
            if batch.name != name:
                sizes[batch.name] = max(batch.num_envs, sizes.get(batch.name, 0))
        if len(sizes) >= config.max_batches:
            message = f"this server has its limit of {config.max_batches} batches (--max-batches)"
            raise Refusal(429, "too_many_batches", message)
        if (used := sum(sizes.values())) + num_envs > config.max_envs:
            message = f"{used} of this server's {config.max_envs} envs are in use (--max-envs)"
            raise Refusal(429, "too_many_envs", message)

    def _drop(self, batch: Batch, how: str) -> list[asyncio.Task[None]]:
        """Closes a batch, and the one that is being built to take its place."""
        why = Refusal(410, "closed", f"the batch {batch.name!r} {how}")
        del self._named[batch.name]
        return [self._close(one, why) for one in (batch, self._building.get(batch.name)) if one]

    def _close(self, batch: Batch, why: Refusal) -> asyncio.Task[None]:
        batch.link.refuse(why)
        task = asyncio.create_task(batch.link.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task
