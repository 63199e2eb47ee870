"""The back end of ``connect``: each call is a request."""

from __future__ import annotations

import contextlib
import json
import secrets
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from envloom._backends.protocol import Loss
from envloom._data.layout import Array
from envloom._data.rows import MergedRows, Rows
from envloom._http.client.codec import QUERY_FIELDS, Codec
from envloom._http.client.transport import Refused, Request, Response, Transport
from envloom._http.wire.messages import JSON, TENSORS, to_json
from envloom._http.wire.values import ValueEncoder
from envloom._multi.groups import Roster
from envloom._runner.operations import Operation, PinLevel, Render, SetOptions
from envloom._runner.plan import BatchSpec
from envloom._util.errors import BadValue, EnvError, UsageError
from envloom._util.frozen import Frozen, freeze_result, thaw


class RemoteBackend:
    """Carries calls to a served batch.

    Every request names the ETag that it expects in ``If-Match``, so that another client's move is
    never mixed into this one's data. A move (a request that changes the batch) also has an
    ``Idempotency-Key``, so that it is made only once even if it must be sent twice.

    One request is under way at a time. A ``send`` during another is queued here.

    Attributes:
        query: The start of the query of every request for rows.
    """

    name = "remote"
    has_runners = False
    interruptible = True

    def __init__(self, transport: Transport, spec: BatchSpec, num_envs: int, etag: str) -> None:
        self.spec, self.codec = spec, Codec(*spec.layouts())
        self._transport, self._etag = transport, etag
        has_agents = isinstance(spec.observation_space, Roster)
        self.query = "?tagged=true&packets=true" if has_agents else "?tagged=true"
        self._step, self._reset = (
            f"/{route}{self.query}&fields={QUERY_FIELDS}" for route in ("step", "reset")
        )
        self._every = np.arange(num_envs, dtype=np.int64)
        self._key, self._moves = secrets.token_hex(8), 0
        self._unanswered: Request | None = None  # the move whose reply has not been read
        self._in_flight: tuple[Array, list[Array]] | None = None  # its ids and actions, if a send
        self._queued: list[tuple[Array, list[Array]]] = []
        self._ready: list[Rows] = []
        self._detached = threading.Event()
        self._finalizer = weakref.finalize(self, _detach, transport, self._detached)

    @property
    def worker_pids(self) -> list[int]:
        return []

    def reset(
        self, ids: Array | None, seeds: Sequence[int | None], options: Sequence[Frozen]
    ) -> Rows:
        body = _json_body(ids, seed=list(seeds), options=_encode_options(options))
        return self.codec.rows(self._move("POST", self._reset, body, JSON).body, self._or_all(ids))

    def step(self, ids: Array | None, actions: Sequence[Array]) -> Rows:
        response = self._move("POST", self._step, self._step_body(ids, actions), TENSORS)
        own = [column.copy() for column in actions]
        return self.codec.rows(response.body, self._or_all(ids), own)

    def send(self, ids: Array | None, actions: Sequence[Array]) -> None:
        body = self._step_body(ids, actions)  # even if queued, so that a bad action fails now
        sent = self._or_all(ids), [column.copy() for column in actions]
        if self._in_flight is None:
            self._start("POST", self._step, body, TENSORS)
            self._in_flight = sent
        else:
            self._queued.append(sent)

    def recv(self, min_envs: int) -> Rows:
        while sum(len(rows.flags) for rows in self._ready) < min_envs:
            self._send_queued()
            self._await_in_flight()
        self._send_queued()
        parts, self._ready = self._ready, []
        return MergedRows(parts)

    def apply(self, ids: Array | None, operations: Sequence[Operation[Any]]) -> list[Any]:
        if all(isinstance(operation, Render) for operation in operations):
            return [freeze_result(self._frame(i), "a picture") for i in self._or_all(ids).tolist()]
        if options := [x.options for x in operations if isinstance(x, SetOptions)]:
            self._move(
                "PUT",
                "/options?tagged=true",
                _json_body(ids, options=_encode_options(options)),
                JSON,
            )
        elif levels := [int(x.level) for x in operations if isinstance(x, PinLevel)]:
            self._move("PUT", "/next_levels", _json_body(ids, levels=levels), JSON)
        else:
            raise Refused(
                "a served batch has no call, get_attr or set_attr: the server runs no code for a "
                "client"
            )
        return [None] * len(operations)

    def losses(self) -> list[Loss]:
        return []

    def recover(self) -> list[int]:
        """Sends the last move again. Whether or not it had arrived, it has then been made once."""
        self._in_flight, self._queued, self._ready = None, [], []
        self._transport.close()
        if self._unanswered is not None:
            self._transport.start(self._unanswered)
            with contextlib.suppress(EnvError, UsageError):  # the next call raises it, if it lasts
                self._finish()
        return []

    def close(self) -> None:
        self._finalizer()

    def keep_lease(self, instance: str, lease: float) -> None:
        """Keeps the batch from expiring until this is closed, however long the caller pauses."""
        arguments = (self._transport.clone(), instance, lease, self._detached)
        threading.Thread(
            target=_renew_lease, args=arguments, name="envloom-lease", daemon=True
        ).start()

    def get(self, path: str) -> Response:
        """Makes a GET request, which is refused if another client has moved the batch."""
        self._await_in_flight()
        headers = {"If-Match": self._etag, "Accept": TENSORS}
        try:
            response = self._transport.ask(Request("GET", path, b"", headers))
        except BaseException:
            self._transport.close()  # or a late reply could pass for that of the next request
            raise
        return self._accept(response)

    def post(self, path: str, ids: Array | None, **members: Any) -> bytearray:
        """Makes a move about these envs, with a body in JSON."""
        return self._move("POST", path, _json_body(ids, **members), JSON, accept=JSON).body

    def _move(
        self, method: str, path: str, body: bytes, content_type: str, accept: str = TENSORS
    ) -> Response:
        self._await_in_flight()
        self._start(method, path, body, content_type, accept)
        return self._finish()

    def _start(
        self, method: str, path: str, body: bytes, content_type: str, accept: str = TENSORS
    ) -> None:
        self._moves += 1
        headers = {
            "Content-Type": content_type,
            "Accept": accept,
            "If-Match": self._etag,
            "Idempotency-Key": f"{self._key}-{self._moves}",
        }
        self._unanswered = Request(method, path, body, headers)
        self._transport.start(self._unanswered)

    def _finish(self) -> Response:
        assert self._unanswered is not None
        response = self._transport.finish(self._unanswered)
        try:
            return self._accept(response)
        finally:
            if not response.leaves_it_open():
                self._unanswered = None

    def _accept(self, response: Response) -> Response:
        # These statuses mean that If-Match held, so any change of the ETag is this client's own.
        if response.status in (200, 204, 422):
            self._etag = response.etag or self._etag
        return response.checked()

    def _send_queued(self) -> None:
        """Starts one step for all the queued sends, unless a step is in flight."""
        if self._in_flight is None and self._queued:
            queued, self._queued = self._queued, []
            columns = zip(*(actions for _, actions in queued), strict=True)
            ids = np.concatenate([ids for ids, _ in queued])
            self.send(ids, [np.concatenate(parts) for parts in columns])

    def _await_in_flight(self) -> None:
        if self._in_flight is None:
            return
        try:
            body = self._finish().body
        except Refused as error:  # which would tell the session that send() had changed nothing
            raise UsageError(str(error)) from None
        self._ready.append(self.codec.rows(body, *self._in_flight))
        self._in_flight = None

    def _frame(self, env_id: int) -> Array:
        response = self.get(f"/render?format=rgb&env_id={env_id}")
        shape = json.loads(f"[{response.headers['envloom-shape']}]")
        return np.frombuffer(response.body, np.uint8).reshape(shape)

    def _step_body(self, ids: Array | None, actions: Sequence[Array]) -> bytes:
        try:
            return self.codec.body(ids, actions)
        except BadValue as error:
            raise Refused(f"in the actions, {error}") from None

    def _or_all(self, ids: Array | None) -> Array:
        return self._every if ids is None else ids


def _renew_lease(
    transport: Transport, instance: str, lease: float, detached: threading.Event
) -> None:
    while not detached.wait(min(lease / 4, 3600)):
        # An error is ignored here, since the caller's next call will report it.
        with contextlib.closing(transport), contextlib.suppress(ConnectionError):
            response = transport.ask(Request("GET", ""))
            ours = response.etag.startswith(f'"{instance}-')
            if response.status in (200, 404) and not ours:  # the batch was swapped or closed
                return


def _detach(transport: Transport, detached: threading.Event) -> None:
    detached.set()
    transport.close()


def _json_body(ids: Array | None, **members: Any) -> bytes:
    return to_json({"env_ids": None if ids is None else ids.tolist(), **members})


def _encode_options(options: Sequence[Frozen]) -> Any:
    """Encodes the options as a list with each env's, or as one object if all are the same."""
    try:
        distinct = {
            frozen: ValueEncoder(tagged=True)(thaw(frozen) or {}) for frozen in set(options)
        }
    except BadValue as error:
        raise Refused(f"in the options, {error}") from None
    return distinct[options[0]] if len(distinct) == 1 else [distinct[one] for one in options]
