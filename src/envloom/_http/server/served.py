"""One batch, as its own process sees it: a method for each of its routes."""

from __future__ import annotations

import functools
import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from envloom._batch.vec_env import VecEnv, core_of
from envloom._data.rows import OVER, Rows
from envloom._data.step import rows_of
from envloom._http.server import pictures
from envloom._http.server.bodies import StepReader, json_object, number, query_of, switch
from envloom._http.server.config import RETURNS_KEPT, Config
from envloom._http.server.screening import screen
from envloom._http.server.steps import Form, StepWriter, checked_fields
from envloom._http.wire.messages import TENSORS, Call, Refusal, Reply, bad, to_json
from envloom._http.wire.values import Speller, untagged, with_floats
from envloom._util.errors import BadValue, EnvError, UsageError, summary
from envloom._util.frozen import thaw

_STEP_QUERY = ("fields", "seq", "tagged")
_RENDER_QUERY = ("env_id", "format", "colours", "columns", "rows")


@dataclass(slots=True)
class _Outcome:
    """What the latest counted call gave, for a client that asks again."""

    route: str
    result: Rows | EnvError
    form: Form | None = None
    reply: Reply | None = None


class Served:
    """Answers calls one at a time.

    Attributes:
        instance: Differs between any two batches, even of one name.
        seq: The number of the latest step.
    """

    def __init__(self, envs: VecEnv, config: Config) -> None:
        self._envs, self._session, self._trusted = envs, core_of(envs).session, config.trusted
        self._writer = StepWriter(core_of(envs).reader)
        self._reader = StepReader(core_of(envs).reader.action_layout)
        levels = envs.describe()["levels"]
        self._levels = frozenset(levels) if isinstance(levels, list) else levels
        self.instance = secrets.token_hex(8)
        self.seq = self._moves = 0
        self._outcome: _Outcome | None = None
        self._keyed: tuple[Call, Reply] | None = None  # the latest move, if it had a key
        self._undrawable = ""
        self._env_steps = self._episodes = 0
        self._returns: list[float] = []

    @property
    def etag(self) -> bytes:
        """Changes whenever the batch does."""
        return f'"{self.instance}-{self._moves}"'.encode()

    def answer(self, call: Call) -> Reply:
        if call.key is not None and self._keyed is not None and call == self._keyed[0]:
            return self._keyed[1]
        moves = self._moves
        try:
            reply: Reply = getattr(self, f"_{call.route}")(call)
        except (Refusal, BadValue, UsageError, EnvError) as error:
            reply = refusal_of(error).reply()
        if self._moves != moves:
            self._keyed = None if call.key is None else (call, reply)
        return reply

    def news(self) -> tuple[int, int, int, list[float]]:
        """``seq``, the env steps and episodes so far, and the returns since this was last asked."""
        returns, self._returns = self._returns, []
        return self.seq, self._env_steps, self._episodes, returns

    def _reset(self, call: Call) -> Reply:
        known = ("seed", "options", "env_ids", "seq", "fields")
        given = json_object(call.body, call.content_type, known)
        form, seq = _amended(_asked(call.query, call.accept), given)
        options = self._screened(given.get("options"), form.tagged)

        def reset() -> Rows:
            return rows_of(self._envs.reset(given.get("seed"), options, given.get("env_ids")))

        if seq is not None:
            return self._counted(call, seq, form, reset)
        self._require_unchanged(call)
        return self._written(self._move(reset), form)

    def _step(self, call: Call) -> Reply:
        asked = _asked(call.query, call.accept)
        given = self._reader.read(call, asked[0].tagged)
        form, seq = _amended(asked, given)

        def step() -> Rows:
            rows = rows_of(self._envs.step(given["actions"], given.get("env_ids")))
            self._count(rows)
            return rows

        return self._counted(call, seq, form, step)

    def _options(self, call: Call) -> Reply:
        tagged = _tagged(query_of(call.query, ("tagged",)))
        given = json_object(call.body, call.content_type, ("options", "env_ids"))
        if "options" not in given:
            raise bad('the body needs "options": an object, or a list with one for each env')
        options = self._screened(given["options"], tagged)
        self._require_unchanged(call)
        self._move(lambda: self._envs.set_options(options, given.get("env_ids")))
        return Reply(204)

    def _next_levels(self, call: Call) -> Reply:
        query_of(call.query, ())
        given = json_object(call.body, call.content_type, ("levels", "env_ids"))
        self._require_unchanged(call)
        if self._levels is None:
            raise bad("this batch was made without levels")
        ids, levels = self._session.status.at_rest(given.get("env_ids")), given.get("levels")
        count = len(self._session.status.spelled(ids))
        if type(levels) is not list or len(levels) != count:
            raise bad(f"levels must be a list of {count}, one for each env, got {levels!r:.80}")
        for level in levels:
            if type(level) is not int or level not in self._levels:
                raise bad(f"{level!r:.80} is not one of this batch's levels")
        self._move(lambda: self._session.pin_levels(ids, levels))
        return Reply(204)

    def _observe(self, call: Call) -> Reply:
        query = query_of(call.query, ("fields", "env_ids", "tagged"))
        form, text = _form(query, call.accept), query.get("env_ids")
        ids = None if text is None else [number(word, "an env id") for word in text.split(",")]
        self._require_unchanged(call)
        return self._written(self._session.status.latest(ids), form)

    def _sample(self, call: Call) -> Reply:
        form = _form(query_of(call.query, ("tagged",)), call.accept)
        self._require_unchanged(call)
        try:
            return self._writer.actions(self._envs.sample_actions(), form)
        except NotImplementedError:
            raise bad(f"{self._envs.single_action_space} cannot draw samples") from None

    def _render(self, call: Call) -> Reply:
        query = query_of(call.query, _RENDER_QUERY)
        ids = [number(query.get("env_id", "0"), "env_id")]
        paint = pictures.painter(query, call.accept)
        self._require_unchanged(call)
        if self._undrawable:
            raise Refusal(422, "no_picture", self._undrawable)
        self._session.status.to_render(ids)
        try:
            frame = self._envs.render(ids)[0]
        except EnvError as error:  # which costs the batch its episodes, so it must not recur
            self._moves += 1
            self._undrawable = f"env {error.env_id} failed while drawing, so none is asked again"
            raise
        except Exception as error:  # the env's own, which is no fault
            message = str(error) if isinstance(error, UsageError) else summary(error)
            raise Refusal(422, "no_picture", message) from None
        return paint(frame)

    def _status(self, call: Call) -> Reply:
        spell = Speller(_tagged(query_of(call.query, ("tagged",))))
        self._require_unchanged(call)
        session, status = self._session, self._session.status
        every = status.every.tolist()
        options = session.records.settings.options_with(None, every)
        body = {
            "instance": self.instance,
            "seq": self.seq,
            "started": status.started().tolist(),
            "running": status.running().tolist(),
            "seeds": self._envs.seeds,
            "next_seeds": session.records.seeds.for_reset([None] * len(every), every),
            "options": [spell(thaw(frozen) or {}) for frozen in options],
            "pids": [os.getpid(), *self._envs.worker_pids],
        }
        return Reply(200, to_json(body))

    def _counted(self, call: Call, seq: int | None, form: Form, move: Callable[[], Rows]) -> Reply:
        """Makes a move that takes the next number, or repeats the reply of the last one."""
        outcome = self._outcome
        if outcome is None or (seq, call.route) != (self.seq, outcome.route):
            self._require_unchanged(call)
            if seq is not None and seq != self.seq + 1:
                message = f"seq is {seq}, but the next is {self.seq + 1}"
                raise Refusal(409, "wrong_seq", message, next_seq=self.seq + 1)
            try:
                outcome = _Outcome(call.route, self._move(move))
            except EnvError as error:
                outcome = _Outcome(call.route, error)
            self._outcome, self.seq = outcome, self.seq + 1
        if isinstance(outcome.result, EnvError):
            return refusal_of(outcome.result).reply()
        if outcome.reply is None or outcome.form != form:
            outcome.reply, outcome.form = self._written(outcome.result, form), form
        return outcome.reply

    def _move(self, move: Callable[[], Any]) -> Any:
        """After a ``UsageError`` nothing has moved; after a fault anything may have."""
        try:
            result = move()
        except EnvError:
            self._moves += 1
            raise
        self._moves += 1
        return result

    def _require_unchanged(self, call: Call) -> None:
        if call.if_match is None or call.if_match in (self.etag, b"*"):
            return
        if call.if_match.startswith(f'"{self.instance}-'.encode()):
            raise Refusal(412, "moved", "another client has moved this batch")
        raise Refusal(412, "swapped", "another batch has taken this name")

    def _screened(self, options: Any, tagged: bool) -> Any:
        options = untagged(options) if tagged else with_floats(options)
        screen(options, "options", self._trusted)
        return options

    def _written(self, rows: Rows, form: Form) -> Reply:
        try:
            return self._writer.step(rows, form)
        except (BadValue, ValueError) as error:  # the last for an int too long to write
            message = f"the call was made, but its rows cannot be sent: {error}"
            raise Refusal(422, "not_plain", message) from None

    def _count(self, rows: Rows) -> None:
        self._env_steps += len(rows.flags)
        returns = rows.episode_return[rows.flagged(OVER)]
        if len(returns):
            self._episodes += len(returns)
            self._returns = returns.tolist()[-RETURNS_KEPT:]


def refusal_of(error: Exception) -> Refusal:
    if isinstance(error, EnvError):
        details = {"env_id": error.env_id, "cause": error.cause, "traceback": error.traceback}
        return Refusal(422, "env_error", f"env {error.env_id} {error.cause}", **details)
    return error if isinstance(error, Refusal) else bad(str(error))


def _tagged(query: Mapping[str, str]) -> bool:
    return switch(query.get("tagged", "false"), "tagged")


def _form(query: Mapping[str, str], accept: str) -> Form:
    return Form(checked_fields(query.get("fields")), TENSORS in accept, _tagged(query))


@functools.lru_cache(maxsize=16)
def _asked(text: bytes, accept: str) -> tuple[Form, int | None]:
    """The form and ``seq`` in the query of a step or a reset."""
    query = query_of(text, _STEP_QUERY)
    return _form(query, accept), number(query["seq"], "seq") if "seq" in query else None


def _amended(asked: tuple[Form, int | None], given: Mapping[str, Any]) -> tuple[Form, int | None]:
    """Those, unless the body has its own."""
    form, seq = asked[0], given.get("seq", asked[1])
    if seq is not None and (type(seq) is not int or not 1 <= seq < 2**63):
        raise BadValue(f"seq must be a whole number, from 1, got {seq!r:.80}")
    return form._replace(fields=checked_fields(given["fields"])) if "fields" in given else form, seq
