"""Builds the client's side of a served batch, from the state that the server reports."""

from __future__ import annotations

import functools
import json
import urllib.parse
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import numpy as np

from envloom._batch.batch import Batch
from envloom._batch.core import BatchCore
from envloom._batch.env_settings import EnvSettings
from envloom._batch.env_status import EnvStatus
from envloom._batch.records import Records
from envloom._batch.session import Session
from envloom._batch.vec_env import VecEnv
from envloom._data.arrays import Arrays, arrays_for
from envloom._data.layout import Array
from envloom._data.normalize.scaler import Scaler, checked_normalize
from envloom._data.reader import Reader
from envloom._data.rows import Rows
from envloom._data.seeds import Seeds
from envloom._data.space_json import decode_space
from envloom._data.step import Step
from envloom._http.client.backend import RemoteBackend
from envloom._http.client.codec import ATTACH_QUERY_FIELDS
from envloom._http.client.snapshots import RemoteSnapshots
from envloom._http.client.transport import Refused, Request, Transport
from envloom._http.wire.values import decode_tagged
from envloom._multi.agents import Steps
from envloom._multi.groups import Group, JointActions, Roster
from envloom._multi.multi_env import MultiEnv
from envloom._multi.scaler import joint_scaling
from envloom._runner.plan import BatchSpec
from envloom._util.errors import UsageError

_T = TypeVar("_T")

_ATTEMPTS = 3  # reading that state takes several requests, and fails if the batch moves meanwhile
_IDS_IN_A_QUERY = 1000  # to stay within the server's limit on headers


class _RemoteVecEnv(VecEnv):
    def observe(self) -> Step:
        """Returns the latest rows, after checking that no other client has moved the batch."""
        return _if_unmoved(super().observe(), self._core)


class _RemoteMultiEnv(MultiEnv):
    def observe(self) -> Steps:
        """Returns the latest rows, after checking that no other client has moved the batch."""
        return _if_unmoved(super().observe(), self._core)


def _if_unmoved(latest: _T, core: BatchCore) -> _T:
    try:
        cast(RemoteBackend, core.session.backend).get("/observe?fields=flags&env_ids=0")
    except BaseException as error:
        core.supervisor.fail(error)
    return latest


def attach(url: Any, name: Any, token: Any, array: str, device: Any, normalize: Any) -> Batch:
    """Does the work of ``connect``."""
    for label, text in (("url", url), ("name", name)):
        if not isinstance(text, str) or not text or not text.isprintable():
            raise UsageError(f"{label} must be a printable str, got {text!r:.80}")
    if token is not None and not (isinstance(token, str) and all("!" <= c <= "~" for c in token)):
        raise UsageError("token must be a str of printable ASCII with no spaces")
    arrays = arrays_for(array, device)
    joint_scaling(normalize)  # refuses what suits no kind of batch
    address = f"{url.rstrip('/')}/v1/envs/{urllib.parse.quote(name, safe='')}"
    for _ in range(_ATTEMPTS):
        transport = Transport(address, token)
        try:
            return _attach(transport, arrays, normalize, {"url": url, "name": name})
        except BaseException as error:
            transport.close()
            if not isinstance(error, Refused):
                raise
            if error.code not in ("moved", "swapped"):
                raise UsageError(str(error)) from None
    raise UsageError(f"another client keeps moving the batch {name!r}; only one may drive it")


def _attach(transport: Transport, arrays: Arrays, normalize: Any, where: dict[str, str]) -> Batch:
    about = json.loads(transport.ask(Request("GET", "")).checked().body)
    response = transport.ask(Request("GET", "/status?tagged=true")).checked()
    if not response.etag:
        raise ConnectionError(
            f"the reply from {transport.url} has no ETag of envloom's, by which other clients are "
            "noticed: have the proxy pass that header on"
        )
    status, count = json.loads(response.body), about["num_envs"]
    if status["instance"] != about["instance"]:
        raise Refused("the batch was swapped just now", "swapped")
    has_agents, keys = "groups" in about, decode_tagged(status.get("packet_keys", []))
    scaling: Any
    spaces = decode_space(about["observation_space"]), decode_space(about["action_space"])
    if has_agents:
        spaces, scaling = (_roster(about, keys, spaces), JointActions()), joint_scaling(normalize)
    else:
        given = checked_normalize(normalize)
        scaling = given and functools.partial(Scaler, given)
    spec = BatchSpec(0, *spaces, {})
    backend = RemoteBackend(transport, spec, count, response.etag)
    seeds = Seeds(status["next_seeds"])
    seeds.latest = status["seeds"]
    reader = Reader(*spec.layouts(), arrays, None, None)
    if scaler := scaling and scaling(reader.obs_layout, count):
        reader = reader.of_normalized(scaler.layout, scaler.raw)
    env_status = EnvStatus(count, about["autoreset"], reader.raw_columns)
    records = Records(env_status, seeds, EnvSettings(count), scaler=scaler)
    records.made_up_groups = [key for key, agents in keys if not agents]
    options = records.settings.options_with(decode_tagged(status["options"]), range(count))
    records.settings.keep_options(options, range(count))
    if status["started"]:
        ids = None if len(status["started"]) == count else np.array(status["started"], np.int64)
        rows = _latest_rows(backend, ids, records.status.every)
        if scaler is not None:
            rows = scaler.placed(rows, ids)
        # EnvStatus takes a row's prev_obs from the row before it, so record such a row first.
        before = rows.with_columns(rows.columns(), opening=True)
        before.obs = rows.prev_obs
        records.status.record(before, ids)
        records.status.record(rows, ids)
    settings = about["settings"] | where
    if isinstance(levels := settings["levels"], dict):
        settings["levels"] = range(levels["start"], levels["stop"], levels["step"])
    device = None if arrays.device is None else str(arrays.device)
    settings |= {"backend": backend.name, "array": arrays.name, "device": device}
    settings["normalize"] = scaler and scaler.describe()
    core = BatchCore(Session(backend, records), reader, settings)
    core.snapshots = RemoteSnapshots(core.session)
    envs = _RemoteMultiEnv(core) if has_agents else _RemoteVecEnv(core)
    backend.keep_lease(about["instance"], about["lease"])
    return envs


def _roster(about: dict[str, Any], keys: list[Any], spaces: Sequence[Any]) -> Roster:
    """The key of a group that the env declares is its name."""
    groups = [Group(key, agents, spaces[0][key], spaces[1][key]) for key, agents in keys if agents]
    state = decode_space(about["state_space"]) if "state_space" in about else None
    return Roster(groups, about["settings"]["turn_based"], state)


def _latest_rows(backend: RemoteBackend, ids: Array | None, every: Array) -> Rows:
    path = f"/observe{backend.query}&fields={ATTACH_QUERY_FIELDS}"
    if ids is None:
        rows = backend.codec.rows(backend.get(path).body, every)
    else:
        parts = []
        for some in np.split(ids, range(_IDS_IN_A_QUERY, len(ids), _IDS_IN_A_QUERY)):
            response = backend.get(f"{path}&env_ids={','.join(map(str, some))}")
            parts.append(backend.codec.rows(response.body, some))
        rows = Rows.concat(parts)
    rows.opening = True
    return rows
