"""Answers the requests for a batch of envs with several agents, whose steps are by group.

``connect`` asks for packets instead: the rows of the joint envs, as a back end gives them. It then
reads them with the code that a local batch uses. Its packed actions get the same checks as others.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from envloom._data.rows import DONE, OVER
from envloom._data.space_json import encode_space
from envloom._http.server import models
from envloom._http.server.actions import GroupActionReader, read_step
from envloom._http.server.config import RETURNS_KEPT, Config
from envloom._http.server.models import DEFAULT_GROUP_FIELDS, RUNNING
from envloom._http.server.replies import ReplyFormat, StepWriter
from envloom._http.server.served_batch import Progress, ServedBatch, StepQuery, env_format
from envloom._http.wire.messages import TENSORS, Call
from envloom._http.wire.values import ValueEncoder
from envloom._multi.actions import actions_by_group
from envloom._multi.agents import Reading
from envloom._multi.multi_env import MultiEnv, agents_of
from envloom._util.errors import UsageError


class ServedAgents(ServedBatch):
    _envs: MultiEnv

    def __init__(self, envs: Any, config: Config) -> None:
        self._agents, self._writers = agents_of(envs), dict[str, StepWriter]()
        self._learn_groups()
        super().__init__(envs, config)

    def take_progress(self) -> Progress:
        if len(self._envs.groups) != self._described:
            self._news = self._description()
        return super().take_progress()

    def _learn_groups(self) -> None:
        """An env that makes up its agents may add a group in any call."""
        known = self._agents.known()
        names = {x.name for x in known}
        for name in names:
            if (stem := next((x for x in names if name.startswith(f"{x}.")), None)) is not None:
                raise UsageError(
                    f"the groups {stem!r} and {name!r} cannot be served, since their tensors could "
                    "have the same dotted name: rename one with groups"
                )
        self._writers = {x.name: StepWriter(x.reader) for x in known}
        self._by_group = GroupActionReader({x.name: x.reader.action_layout for x in known})

    def _status(self, query: models.TaggedQuery) -> models.Status:
        status, encode = super()._status(query), ValueEncoder(bool(query.tagged), lenient=True)
        groups = [known.group for known in self._agents.known()]
        status.packet_keys = [(group.key, encode(list(group.agents))) for group in groups]
        return status

    def _description(self) -> dict[str, Any]:
        groups, state = self._envs.groups, self._envs.state_space
        self._described = len(groups)
        own = {"groups": ValueEncoder(tagged=False, lenient=True)(groups)}
        if state is not None:
            own["state_space"] = encode_space(state)
        return super()._description() | own

    def _spaces(self) -> tuple[Any, Any]:
        observations, actions = super()._spaces()
        return spaces.Dict(list(observations.items())), spaces.Dict(list(actions.items()))

    def _form(self, call: Call, query: StepQuery, fields: list[str] | None) -> ReplyFormat:
        if query.packets:
            return env_format(call, query, fields)
        names = tuple(dict.fromkeys(fields or query.fields or DEFAULT_GROUP_FIELDS))
        return ReplyFormat(names, TENSORS in call.accept, bool(query.tagged))

    def _read_step(self, call: Call, query: models.MoveQuery) -> models.Actions:
        if query.packets:
            return super()._read_step(call, query)
        return read_step(call, self._by_group, bool(query.tagged))

    def _actions_in(self, body: models.Actions, query: models.MoveQuery) -> Any:
        if not query.packets:
            return body.actions
        ids = self._session.status.to_step(body.env_ids)
        count = len(self._session.status.as_array(ids))
        return actions_by_group(body.actions, self._agents.acting(ids), count)

    def _rows(self, step: Any) -> Reading:
        if len(step) != len(self._writers):
            self._learn_groups()
        assert self._agents.latest is not None
        return self._agents.latest

    def _latest(self, env_ids: Any) -> Reading:
        return self._rows(self._agents.steps(super()._latest(env_ids)))

    def _step_body(self, rows: Reading, form: ReplyFormat) -> dict[str, Any]:
        if form.packets:
            return super()._step_body(rows.outcome.joint, form)
        own = [name for name in form.fields if not name.startswith(RUNNING)]
        acting = [name.removeprefix(RUNNING) for name in form.fields if name.startswith(RUNNING)]
        groups = {}
        for name, part in rows.rows.items():
            assert part.acting is not None
            write = self._writers[name].step
            # Elixir's Nx has no empty tensors, so in safetensors a part with no rows is left out.
            groups[name] = write(part, own, form) if len(part.flags) or not form.binary else {}
            if acting and (len(part.acting.flags) or not form.binary):
                groups[name] |= _under("running", write(part.acting, acting, form), form)
        return _by_name("groups", groups, form)

    def _sample_body(self, actions: Any, form: ReplyFormat) -> dict[str, Any]:
        bodies = {name: self._writers[name].actions(own, form) for name, own in actions.items()}
        if not form.binary:
            return {"actions": {name: body["actions"] for name, body in bodies.items()}}
        return {
            f"actions.{name}{key.removeprefix('actions')}": value
            for name, body in bodies.items()
            for key, value in body.items()
        }

    def _count(self, rows: Reading) -> None:
        """Steps and episodes are the envs', but only agents have returns."""
        joint = rows.outcome.joint
        self._env_steps += len(joint.flags)
        self._episodes += int(np.count_nonzero(joint.flagged(DONE)))
        for part in rows.rows.values():
            self._returns += part.episode_return[part.flagged(OVER)].tolist()[-RETURNS_KEPT:]


def _under(name: str, members: dict[str, Any], form: ReplyFormat) -> dict[str, Any]:
    """Nests members under a name. In safetensors, that becomes a prefix of theirs."""
    return {f"{name}.{key}": x for key, x in members.items()} if form.binary else {name: members}


def _by_name(name: str, parts: dict[str, dict[str, Any]], form: ReplyFormat) -> dict[str, Any]:
    nested = [_under(key, members, form) for key, members in parts.items()]
    return _under(name, {key: x for members in nested for key, x in members.items()}, form)
