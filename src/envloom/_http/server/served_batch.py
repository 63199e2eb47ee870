"""Answers the requests for one batch, inside that batch's own process."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._data.rows import OVER
from envloom._data.space_json import decode_floats, encode_space
from envloom._data.step import rows_of
from envloom._http.server import models, snapshots
from envloom._http.server.actions import ActionReader, read_step
from envloom._http.server.config import RETURNS_KEPT, Config
from envloom._http.server.replies import ReplyFormat, StepWriter, picture_reply, step_reply
from envloom._http.server.requests import read_body, read_query
from envloom._http.server.routes import BATCH_ROUTES
from envloom._http.server.screening import screen
from envloom._http.wire.messages import (
    TENSORS,
    Call,
    Refusal,
    Reply,
    bad_request,
    etags_in,
    refusal_of,
)
from envloom._http.wire.values import ValueEncoder, decode_tagged
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import BadValue, CheckpointError, EnvError, UsageError, summary
from envloom._util.frozen import thaw

# The ETag, seq, the env steps and the episodes so far, the returns not yet reported, and the
# batch's own part of its description if that is new.
Progress: TypeAlias = tuple[bytes, int, int, int, list[float], dict[str, Any] | None]

StepQuery: TypeAlias = models.MoveQuery | models.ObserveQuery

_OF_ONE_AGENT = frozenset(models.ALL_FIELDS)


@dataclass(slots=True)
class _NumberedMove:
    """The latest move that took a ``seq``, kept for a client that sends that number again."""

    route: str
    result: Any  # what `_rows` gave, or an EnvError
    form: ReplyFormat | None = None
    reply: Reply | None = None


class ServedBatch:
    """Answers one call at a time. It has a method for each of ``BATCH_ROUTES``.

    A *move* is a call that changes the batch. A client may send a move twice if it has missed the
    reply, and marks the repeat by the same ``seq`` or the same ``Idempotency-Key``. With
    ``If-Match`` it makes sure that no other client has made a move in between.

    Attributes:
        instance: A random id, which tells this batch from any other that has had its name.
    """

    def __init__(self, envs: VecEnv | MultiEnv, config: Config) -> None:
        core = core_of(envs)
        self._envs, self._session, self._trusted = envs, core.session, config.trusted
        self._key = config.signing_key
        self._writer = StepWriter(core.reader)
        self._actions = ActionReader(core.reader.action_layout)
        levels = envs.describe()["levels"]
        self._levels = frozenset(levels) if isinstance(levels, list) else levels
        self.instance = secrets.token_hex(8)
        self._seq = self._moves = 0
        self._numbered: _NumberedMove | None = None
        self._keyed: tuple[Call, Reply] | None = None  # the latest move, if it had a key
        self._why_no_pictures = ""
        self._env_steps = self._episodes = 0
        self._returns: list[float] = []
        self._news: dict[str, Any] | None = self._description()

    def answer(self, call: Call) -> Reply:
        if call.key is not None and self._keyed is not None and call == self._keyed[0]:
            return self._keyed[1]
        moves = self._moves
        try:
            reply = self._dispatch(call)
        except CheckpointError as error:
            reply = Refusal(409, "inexact", str(error)).reply()
        except (Refusal, BadValue, UsageError, EnvError) as error:
            reply = refusal_of(error).reply()
        if self._moves != moves:
            self._keyed = None if call.key is None else (call, reply)
        return reply

    def take_progress(self) -> Progress:
        """Returns what the server must know to describe the batch without asking it."""
        returns, news, self._returns, self._news = self._returns, self._news, [], None
        return self._etag(), self._seq, self._env_steps, self._episodes, returns, news

    def step(self, call: Call, query: models.MoveQuery, body: models.Actions) -> Reply:
        def step() -> Any:
            rows = self._rows(self._envs.step(self._actions_in(body, query), body.env_ids))
            self._count(rows)
            return rows

        form = self._form(call, query, body.fields)
        return self._numbered_move(call, body.seq or query.seq, form, step)

    def reset(self, call: Call, query: models.MoveQuery, body: models.Reset) -> Reply:
        options = self._screened(body.options, query)

        def reset() -> Any:
            return self._rows(self._envs.reset(body.seed, options, body.env_ids))

        return self._move_with_any_seq(call, query, body, reset)

    def snapshot(self, call: Call, query: models.Model, body: models.Chosen) -> Reply:
        try:
            taken = self._envs.snapshot(body.env_ids)
        except EnvError:
            self._moves += 1  # a fault ends every episode of the batch
            raise
        pairs = [snapshots.sealed(snapshot, self._key) for snapshot in taken]
        return models.to_reply(models.Snapshots([x for x, _ in pairs], [x for _, x in pairs]))

    def restore(self, call: Call, query: models.MoveQuery, body: models.Restore) -> Reply:
        def restore() -> Any:
            texts = [body.snapshots] if isinstance(body.snapshots, str) else body.snapshots
            known = {text: snapshots.opened(text, self._key) for text in set(texts)}
            listed = [known[text] for text in texts]
            given = listed[0] if isinstance(body.snapshots, str) else listed
            return self._rows(self._envs.restore(given, body.env_ids, reseed=body.reseed))

        return self._move_with_any_seq(call, query, body, restore)

    def set_options(self, call: Call, query: models.TaggedQuery, body: models.Options) -> Reply:
        options = self._screened(body.options, query)
        self._move(lambda: self._envs.set_options(options, body.env_ids))
        return Reply(204)

    def pin_levels(self, call: Call, query: models.Model, body: models.Levels) -> Reply:
        if self._levels is None:
            raise bad_request("this batch was made without levels")
        ids, levels = self._session.status.at_rest(body.env_ids), body.levels
        count = len(self._session.status.as_array(ids))
        if len(levels) != count:
            raise bad_request(f"levels must be a list of {count}, one for each env: {levels!r:.80}")
        for level in levels:
            if level not in self._levels:
                raise bad_request(f"{level!r:.80} is not one of this batch's levels")
        self._move(lambda: self._session.pin_levels(ids, levels))
        return Reply(204)

    def observe(self, call: Call, query: models.ObserveQuery) -> Reply:
        form = self._form(call, query, None)
        return self._step_reply(self._latest(query.env_ids), form)

    def sample(self, call: Call, query: models.TaggedQuery) -> Reply:
        form = ReplyFormat((), TENSORS in call.accept, bool(query.tagged))
        try:
            return step_reply(self._sample_body(self._envs.sample_actions(), form), form)
        except NotImplementedError:
            raise bad_request(f"{self._envs.single_action_space} cannot draw samples") from None

    def render(self, call: Call, query: models.RenderQuery) -> Reply:
        if self._why_no_pictures:
            raise Refusal(422, "no_picture", self._why_no_pictures)
        self._session.status.to_render([query.env_id])  # so that a wrong id gets 400, and not 422
        try:
            frame = self._envs.render([query.env_id])[0]
        except EnvError as error:
            # A fault ends every episode of the batch, and the server's page would ask again.
            self._moves += 1
            self._why_no_pictures = f"env {error.env_id} failed while drawing: none is asked again"
            raise
        except Exception as error:  # the env's render() raised, which leaves the batch as it was
            message = str(error) if isinstance(error, UsageError) else summary(error)
            raise Refusal(422, "no_picture", message) from None
        return picture_reply(frame, query, call.accept)

    def status(self, call: Call, query: models.TaggedQuery) -> Reply:
        return models.to_reply(self._status(query))

    # A batch with several agents overrides the methods from here to `_dispatch`.

    def _status(self, query: models.TaggedQuery) -> models.Status:
        records, status = self._session.records, self._session.status
        every, encode = status.every.tolist(), ValueEncoder(bool(query.tagged))
        return models.Status(
            instance=self.instance,
            seq=self._seq,
            started=status.started().tolist(),
            running=status.running().tolist(),
            seeds=self._envs.seeds,
            next_seeds=records.seeds.for_reset([None] * len(every), every),
            options=[encode(thaw(one) or {}) for one in records.settings.options_with(None, every)],
            pids=[os.getpid(), *self._envs.worker_pids],
        )

    def _description(self) -> dict[str, Any]:
        """The members of ``models.Batch`` that only this process knows."""
        settings = self._envs.describe()
        if isinstance(levels := settings["levels"], range):
            settings["levels"] = {"start": levels.start, "stop": levels.stop, "step": levels.step}
        observations, actions = self._spaces()
        return {
            "instance": self.instance,
            "id": settings["env"],
            "num_envs": self._envs.num_envs,
            "autoreset": settings["autoreset"],
            "observation_space": encode_space(observations),
            "action_space": encode_space(actions),
            "settings": ValueEncoder(tagged=False, lenient=True)(settings),
        }

    def _spaces(self) -> tuple[Any, Any]:
        return self._envs.single_observation_space, self._envs.single_action_space

    def _form(self, call: Call, query: StepQuery, fields: list[str] | None) -> ReplyFormat:
        """``fields`` are those in the body, which override the query's."""
        if query.packets:
            raise bad_request("only a batch with several agents has packets")
        return env_format(call, query, fields)

    def _read_step(self, call: Call, query: models.MoveQuery) -> models.Actions:
        """It must not depend on where the envs stand, since the step may be a repeat."""
        return read_step(call, self._actions, bool(query.tagged))

    def _actions_in(self, body: models.Actions, query: models.MoveQuery) -> Any:
        return body.actions

    def _rows(self, step: Any) -> Any:
        """What ``_step_body`` and ``_count`` need of the result of the batch's latest call."""
        return rows_of(step)

    def _latest(self, env_ids: Any) -> Any:
        return self._session.status.latest(env_ids)

    def _step_body(self, rows: Any, form: ReplyFormat) -> dict[str, Any]:
        return self._writer.step(rows, form.fields, form)

    def _sample_body(self, actions: Any, form: ReplyFormat) -> dict[str, Any]:
        return self._writer.actions(actions, form)

    def _count(self, rows: Any) -> None:
        self._env_steps += len(rows.flags)
        returns = rows.episode_return[rows.flagged(OVER)]
        if len(returns):
            self._episodes += len(returns)
            self._returns = returns.tolist()[-RETURNS_KEPT:]

    def _dispatch(self, call: Call) -> Reply:
        """Calls the route's method with the checked query, and the body if the route takes one."""
        route = BATCH_ROUTES[call.route]
        parsed: list[Any] = [read_query(call.query, route.query)]
        if route.takes is models.Actions:
            parsed.append(self._read_step(call, parsed[0]))
        elif route.takes is not None:
            parsed.append(read_body(call.body, call.content_type, route.takes))
        # A step or a reset checks If-Match itself, since a repeated one carries the old ETag.
        if route.query is not models.MoveQuery:
            self._require_unchanged(call)
        reply: Reply = getattr(self, call.route)(call, *parsed)
        return reply

    def _move_with_any_seq(
        self, call: Call, query: models.MoveQuery, body: models.Move, move: Callable[[], Any]
    ) -> Reply:
        """Makes a move that takes a number only if it is given one."""
        form = self._form(call, query, body.fields)
        if seq := body.seq or query.seq:
            return self._numbered_move(call, seq, form, move)
        self._require_unchanged(call)
        return self._step_reply(self._move(move), form)

    def _numbered_move(
        self, call: Call, seq: int | None, form: ReplyFormat, move: Callable[[], Any]
    ) -> Reply:
        """Makes a move under the next ``seq``, or repeats the reply if ``seq`` is the latest."""
        latest = self._numbered
        if latest is None or (seq, call.route) != (self._seq, latest.route):
            self._require_unchanged(call)
            if seq is not None and seq != self._seq + 1:
                message = f"seq is {seq}, but the next is {self._seq + 1}"
                raise Refusal(409, "wrong_seq", message, next_seq=self._seq + 1)
            try:
                latest = _NumberedMove(call.route, self._move(move))
            except EnvError as error:
                latest = _NumberedMove(call.route, error)
            self._numbered, self._seq = latest, self._seq + 1
        if isinstance(latest.result, EnvError):
            return refusal_of(latest.result).reply()
        if latest.reply is None or latest.form != form:
            latest.reply, latest.form = self._step_reply(latest.result, form), form
        return latest.reply

    def _move(self, move: Callable[[], Any]) -> Any:
        """Makes a move and counts it. A fault counts too, as any env may have moved before it."""
        try:
            result = move()
        except EnvError:
            self._moves += 1
            raise
        self._moves += 1
        return result

    def _etag(self) -> bytes:
        return f'"{self.instance}-{self._moves}"'.encode()

    def _require_unchanged(self, call: Call) -> None:
        if call.if_match is None or call.if_match in (self._etag(), b"*"):
            return
        etags = etags_in(call.if_match.decode("latin-1"))
        if self._etag().decode() in etags:
            return
        if any(etag.startswith(f'"{self.instance}-') for etag in etags):
            raise Refusal(412, "moved", "another client has moved this batch")
        raise Refusal(412, "swapped", "another batch has taken this name")

    def _screened(self, options: Any, query: models.TaggedQuery) -> Any:
        options = decode_tagged(options) if query.tagged else decode_floats(options)
        screen(options, "options", self._trusted)
        return options

    def _step_reply(self, rows: Any, form: ReplyFormat) -> Reply:
        try:
            return step_reply(self._step_body(rows, form), form)
        except (EnvError, UsageError) as error:  # as when the env's state() has raised
            message = f"the call was made, but a field cannot be read: {refusal_of(error)}"
            raise Refusal(422, "no_field", message) from None
        except (BadValue, ValueError) as error:  # the last for an int too long to write
            message = f"the call was made, but its rows cannot be sent: {error}"
            raise Refusal(422, "not_plain", message) from None


def env_format(call: Call, query: StepQuery, fields: list[str] | None) -> ReplyFormat:
    """The format of a step with a row for each env."""
    names = fields or query.fields
    if names and not _OF_ONE_AGENT.issuperset(names):
        name = next(name for name in names if name not in _OF_ONE_AGENT)
        raise bad_request(f"only the groups of a batch with several agents have the field {name!r}")
    distinct = tuple(dict.fromkeys(names)) if names else models.DEFAULT_FIELDS
    return ReplyFormat(distinct, TENSORS in call.accept, bool(query.tagged), bool(query.packets))
