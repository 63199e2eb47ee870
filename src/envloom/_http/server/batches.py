"""The server's batches by name: making, swapping and closing them, and their limits and leases."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections import deque
from typing import Any, TypeVar

import numpy as np

from envloom._data.space_json import encode_array
from envloom._http.server.config import RETURNS_KEPT, Config
from envloom._http.server.models import BatchSummary, Spec
from envloom._http.server.process_handle import ProcessHandle
from envloom._http.wire.messages import Call, Refusal, Reply
from envloom._util.stopwatch import Stopwatch

_Description = TypeVar("_Description", bound=BatchSummary)


class NamedBatch:
    """The server's record of one batch. It can describe the batch even while that is busy.

    A batch has a *lease*: it is closed once no request has used it for that many seconds, by
    a ``clock`` that stands still while the server is stopped.
    """

    def __init__(
        self, name: str, num_envs: int, lease: float, clock: Stopwatch, process: ProcessHandle
    ) -> None:
        self.name, self.num_envs, self._lease = name, num_envs, lease
        self.process, self._clock = process, clock
        self.etag = b""
        self._about: dict[str, Any] = {}  # the part of the description that the batch writes
        self._seq = self._env_steps = self._episodes = 0
        self._returns: deque[float] = deque(maxlen=RETURNS_KEPT)
        self._calls_under_way = 0
        self.renew_lease()

    async def build(self, config: Config, spec: Spec) -> None:
        await self.process.open()
        reply = self._take_answer(*await self.process.ask((config, spec)))
        if reply.body:
            raise Refusal(reply.status, **json.loads(reply.body)["error"])
        self.renew_lease()

    async def call(self, call: Call) -> Reply:
        if call.route == "render":  # renews no lease, or an open page would keep every batch alive
            return self._take_answer(*await self.process.ask(tuple(call)))
        self._calls_under_way += 1
        try:
            return self._take_answer(*await self.process.ask(tuple(call)))
        finally:
            self._calls_under_way -= 1
            self.renew_lease()

    def renew_lease(self) -> None:
        self._last_used = self._clock.read()

    def idle_seconds(self) -> float:
        return 0.0 if self._calls_under_way else self._clock.read() - self._last_used

    def describe(self, model: type[_Description]) -> _Description:
        return model(
            name=self.name,
            crashed=self.process.refusal is not None,
            seq=self._seq,
            env_steps=self._env_steps,
            episodes=self._episodes,
            returns=encode_array(np.array(self._returns)),
            lease=self._lease,
            expires_in=round(max(self._lease - self.idle_seconds(), 0.0), 3),
            **{k: value for k, value in self._about.items() if k in model.__struct_fields__},
        )

    def _take_answer(self, head: Any, body: bytes) -> Reply:
        """Notes the batch's progress, which comes with each answer, and returns the HTTP reply."""
        status, content_type, headers, progress = head
        if progress is not None:
            self.etag, self._seq, self._env_steps, self._episodes, returns, about = progress
            self._about = about or self._about
            self._returns += returns
        return Reply(status, body, content_type, [*headers, (b"etag", self.etag)])


class Batches:
    """Every batch of the server. One that is still being built counts toward the limits too."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._every = min(config.lease / 10, 1.0)  # seconds between searches for idle batches
        self._clock = Stopwatch(2 * self._every)
        self._named: dict[str, NamedBatch] = {}
        self._building: dict[str, NamedBatch] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._stopped: Refusal | None = None
        self._spare = ProcessHandle()  # started early, which halves the wait for a new batch

    def all(self) -> list[NamedBatch]:
        return list(self._named.values())

    def find(self, name: str) -> NamedBatch:
        if name not in self._named:
            raise Refusal(
                404,
                "no_such_batch",
                f"there is no batch named {name!r:.80}; one that is idle for "
                f"{self._config.lease:g} s is closed",
            )
        return self._named[name]

    async def make(self, spec: Spec) -> NamedBatch:
        name = spec.name or f"batch-{secrets.token_hex(4)}"
        if name in self._named or name in self._building:
            raise Refusal(409, "name_taken", f"there is a batch named {name!r} already")
        self._named[name] = batch = await self._build(name, spec)
        return batch

    async def swap(self, name: str, spec: Spec) -> NamedBatch:
        """The old batch serves until the new one is built, and stays if that fails."""
        self.find(name).renew_lease()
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
            await asyncio.sleep(self._every)
            for batch in self.all():
                if batch.idle_seconds() > lease and batch.name not in self._building:
                    self._drop(batch, f"was idle for {lease:g} s, and has been closed")

    async def stop(self) -> None:
        self._stopped = Refusal(503, "stopping", "the server is shutting down")
        for batch in (*self._named.values(), *self._building.values()):
            self._close(batch, self._stopped)
        self._named.clear()
        await asyncio.gather(self._spare.close(), *self._closing)

    async def _build(self, name: str, spec: Spec) -> NamedBatch:
        self._require_room(name, spec.num_envs)
        batch = self._building[name] = NamedBatch(
            name, spec.num_envs, self._config.lease, self._clock, self._take_process()
        )
        try:
            await batch.build(self._config, spec)
            if batch.process.refusal is not None:  # it was closed just as its answer came
                raise batch.process.refusal
        except BaseException:
            await self._close(batch, Refusal(410, "closed", "the batch could not be built"))
            raise
        finally:
            del self._building[name]
        return batch

    def _take_process(self) -> ProcessHandle:
        try:
            if not self._spare.alive():
                self._spare = ProcessHandle()
            process, self._spare = self._spare, ProcessHandle()
        except OSError as error:
            raise Refusal(503, "no_resources", f"no process can be started: {error}") from None
        return process

    def _require_room(self, name: str, num_envs: int) -> None:
        if self._stopped is not None:
            raise self._stopped
        config = self._config
        if num_envs > config.max_envs:
            message = f"num_envs is over this server's limit of {config.max_envs} (--max-envs)"
            raise Refusal(400, "too_many_envs", message)
        sizes: dict[str, int] = {}  # during a swap a name has two batches, and the larger counts
        for batch in (*self._named.values(), *self._building.values()):
            if batch.name != name:
                sizes[batch.name] = max(batch.num_envs, sizes.get(batch.name, 0))
        if len(sizes) >= config.max_batches:
            message = f"this server has its limit of {config.max_batches} batches (--max-batches)"
            raise Refusal(429, "too_many_batches", message)
        if (used := sum(sizes.values())) + num_envs > config.max_envs:
            message = f"{used} of this server's {config.max_envs} envs are in use (--max-envs)"
            raise Refusal(429, "too_many_envs", message)

    def _drop(self, batch: NamedBatch, how: str) -> list[asyncio.Task[None]]:
        """Closes a batch, and the one that is being built to take its place."""
        why = Refusal(410, "closed", f"the batch {batch.name!r} {how}")
        del self._named[batch.name]
        return [self._close(one, why) for one in (batch, self._building.get(batch.name)) if one]

    def _close(self, batch: NamedBatch, why: Refusal) -> asyncio.Task[None]:
        batch.process.refuse(why)
        task = asyncio.create_task(batch.process.close())
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task
