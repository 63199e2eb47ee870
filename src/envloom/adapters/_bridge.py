"""What every adapter needs of a batch: resets at the library's moment, and plain NumPy rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envloom._batch.vec_env import VecEnv, core_of
from envloom._data.infos import thaw_info
from envloom._data.layout import UNROUNDED_ACTION, Array, Layout, Space, is_integer_box
from envloom._data.rows import Rows
from envloom._data.step import Step, rows_of
from envloom._data.trees import is_array
from envloom._data.values import as_numbers
from envloom._runner.operations import IsWrapped, SetAttr
from envloom._util.errors import BadValue, UsageError
from envloom._util.frozen import freeze_result, thaw
from envloom.adapters._observations import Observations


class Bridge:
    """Every ``Step`` that it returns holds NumPy arrays, and raw observations.

    Attributes:
        late: Resets come in a later call than the step that ends an episode.
    """

    def __init__(self, envs: VecEnv, space: Space | None, *, keep_tensors: bool = False) -> None:
        if not isinstance(envs, VecEnv):
            raise UsageError(
                f"an adapter takes a batch from envloom.make_vec, got {type(envs).__name__}"
            )
        self._core = core_of(envs)
        self._core.at_rest(None)
        self.envs, self.late, self.settings = envs, False, envs.describe()
        self.every = np.arange(envs.num_envs)
        self.observations = Observations(self._core.reader, space, keep_tensors)
        self._host = self._core.reader.on_host
        self._actions = Layout(envs.single_action_space, "action")
        runs_python = self.settings["backend"] in ("serial", "process", "ray")
        self._takes_fractions = runs_python and is_integer_box(envs.single_action_space)
        self._autoreset = bool(self.settings["autoreset"])
        if self.settings.get("episodic_life") and not self._autoreset:
            raise UsageError(
                "with episodic_life and autoreset=False, every lost life would start a new game: "
                "make the batch with autoreset=True, or without episodic_life"
            )
        self._caught_up = np.ones(envs.num_envs, bool)  # reset since its latest step

    def delay_resets(self) -> None:
        """From now on, an env stays at the end of its episode until ``reset`` is called for it.

        For that the batch's own autoreset is turned off. Where it must stay on, as only it goes on
        with an Atari game after a lost life, an ended env runs *ahead*: it has started anew, which
        is kept from the library until that asks for the reset.
        """
        self.late = True
        is_shared = self.settings["backend"] == "remote"  # and so not this client's to change
        if self._autoreset and not (is_shared or self.settings.get("episodic_life")):
            self._core.stop_autoreset()
            self._autoreset = False

    def on_host(self, step: Step) -> Step:
        return Step(rows_of(step), self._host)

    def latest(self) -> Rows:
        """Every env's latest row. Unlike ``VecEnv.observe``, it asks nothing of a server."""
        self._core.supervisor.require_open()
        return self._core.status.latest()

    def observe(self) -> Step:
        return Step(self.latest(), self._host)

    def step(self, actions: Any, ids: Array | None = None) -> Step:
        """``actions`` has a row for every env, and those outside ``ids`` are ignored."""
        if ids is None:
            step = self.envs.step(self.rounded(actions, None))
            self._caught_up[:] = False
        else:
            step = self.envs.step(self.rounded(self.pick(actions, ids), ids), ids)
            self._caught_up[ids] = False
        return self.on_host(step)

    def rounded(self, actions: Any, ids: Array | None) -> Any:
        """The actions to step these envs with. For an integer Box, each env gets its own unrounded.

        SB3's policies give floats for any Box, and only the env knows how it rounds them.
        """
        if not self._takes_fractions:
            return actions
        try:
            given = as_numbers(actions, "action")
        except BadValue:
            return actions  # for the batch to refuse
        if given.dtype.kind != "f":
            return actions
        whole = np.rint(given)
        ids, _ = self._core.checked_step(whole, ids)
        rows = np.flatnonzero((whole != given).reshape(len(given), -1).any(axis=1))
        if len(rows):
            ahead = [SetAttr(UNROUNDED_ACTION, freeze_result(given[i], "action")) for i in rows]
            self._core.session.apply(self._core.status.spelled(ids)[rows], ahead)
        return whole

    def pick(self, actions: Any, ids: Array) -> Any:
        """The actions of some envs, out of a whole batch of them."""
        layout, count, picked = self._actions, len(self.every), []
        try:
            for leaf, part in zip(layout.leaves, layout.split(actions), strict=True):
                rows = part if leaf.shapeless else as_numbers(part, leaf.name)
                shape = (len(rows),) if isinstance(rows, list | tuple) else np.shape(rows)
                if shape[:1] != (count,):
                    raise BadValue(f"{leaf.name} must have {count} rows, one per env, got {shape}")
                picked.append(rows[ids] if is_array(rows) else [rows[i] for i in ids])
        except BadValue as error:
            raise UsageError(str(error)) from None
        return layout.join(picked)

    def ended(self) -> Array:
        """A mask of the envs that await a reset. Only if ``late``."""
        rows = self.latest()
        ended: Array = rows.finished()
        return ended | (rows.restarted() & ~self._caught_up) if self._autoreset else ended

    def reset(
        self,
        ids: Array | None,
        seeds: Sequence[int | None] | None = None,
        options: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> list[dict[str, Any]]:
        """Resets all envs or some, and returns their infos. The options hold for this reset only.

        After a lost life, a plain reset of some envs goes on with the game, and one of all does
        not. ``seeds`` and ``options`` have an entry for each env that is reset.
        """
        listed = (self.every if ids is None else ids).tolist()
        seeds = [None] * len(listed) if seeds is None else seeds
        options = [None] * len(listed) if options is None else options
        infos = self._opened_already(listed, seeds, options, ids is not None)
        rest = [row for row, i in enumerate(listed) if i not in infos]
        if rest:
            own = [listed[row] for row in rest]
            step = self._reset(own, [seeds[r] for r in rest], [options[r] or None for r in rest])
            infos.update(zip(own, step.info, strict=True))
        self._caught_up[listed] = True
        return [infos[i] for i in listed]

    def restart(self, step: Step) -> tuple[list[int], list[Any], list[dict[str, Any]]]:
        """For a step of the whole batch, unless ``late``: sees that ended envs have started anew.

        Returns their ids, their last observations and the infos of their resets.
        """
        ids = np.flatnonzero(step.done)
        if not len(ids):
            return [], [], []
        rows = rows_of(step)
        columns = rows.final_obs if self._autoreset else rows.obs
        last = self.observations.each([column.take(ids, 0) for column in columns])
        listed = ids.tolist()
        if not self._autoreset:
            return listed, last, self.reset(ids)
        return listed, last, list(map(thaw_info, rows.info.take(ids).tolist(), listed))

    def obs(self) -> Any:
        """What every env shows now. If ``late``, that of an ended env is its episode's last."""
        rows = self.latest()
        columns = rows.obs
        if self.late and self._autoreset and np.count_nonzero(ahead := self._ahead()):
            columns = [column.copy() for column in columns]
            for column, final in zip(columns, rows.final_obs, strict=True):
                column[ahead] = final[ahead]
        return self.observations.batch(columns)

    def infos(self, step: Step) -> dict[int, dict[str, Any]]:
        """The infos of a step itself, before any reset, by env id. Empty ones are left out."""
        rows = rows_of(step)
        if not (np.count_nonzero(rows.info) or np.count_nonzero(rows.final_info)):
            return {}  # a new dict for each env would take longer than a compiled step
        pairs = zip(rows.env_id.tolist(), step.final_info, strict=True)
        return {env_id: info for env_id, info in pairs if info}

    def rewards(self, step: Step) -> Array:
        """Of a step, not a reset: float64, as the envs gave them."""
        return rows_of(step).reward.astype(np.float64)

    def frames(self, render_mode: str | None) -> list[Any]:
        """Each env's ``render()``; a picture if the envs were built with no mode."""
        if render_mode in (None, "rgb_array"):
            try:
                return list(self.envs.render())  # unlike a call, known to change no env
            except UsageError:  # they may differ in size, or be no uint8
                if render_mode is None:
                    raise
        return self.envs.call("render")

    def call(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], ids: Sequence[int] | None
    ) -> list[Any]:
        if "env_ids" in kwargs:
            raise UsageError(f"the batch takes env_ids for itself: pass it to {name}() by position")
        return self.envs.call(name, *args, env_ids=ids, **kwargs)

    def set_attr(self, name: str, value: Any, ids: Sequence[int]) -> None:
        """As in both libraries, a name that no layer has is made on the outermost."""
        try:
            self.envs.set_attr(name, value, ids)
        except AttributeError:
            if len(ids) == 1:
                self.envs.call("__setattr__", name, value, env_ids=ids)
                self.envs.set_attr(name, value, ids)  # so that it outlives a worker
            else:  # some of them may have it
                for i in ids:
                    self.set_attr(name, value, [i])

    def first_attr(self, name: str, default: Any) -> Any:
        """Env 0's, or ``default`` if it has none or the batch does not tell."""
        try:
            return self.envs.get_attr(name, [0])[0]
        except (AttributeError, UsageError):
            return default

    def is_wrapped(self, kind: type, ids: Sequence[int]) -> list[bool]:
        try:
            return self._core.ask(ids, IsWrapped(f"{kind.__module__}.{kind.__qualname__}"))
        except UsageError:  # a batch that does not tell still names the layers of env 0
            self._core.at_rest(ids)
            return [kind.__name__ in self.settings.get("layers", ())] * len(ids)

    def warn_if_ahead(self, what: str) -> None:
        if self.late and self._autoreset and np.count_nonzero(self._ahead()):
            warnings.warn(
                f"{what} reached an env whose episode has ended, and this batch has already begun "
                "the next: call it after the reset, or make the batch with autoreset=False",
                RuntimeWarning,
                stacklevel=3,
            )

    def _ahead(self) -> Array:
        try:
            rows = self.latest()
        except UsageError:  # not reset yet, or not since a fault
            return np.zeros_like(self._caught_up)
        ahead: Array = rows.restarted() & ~self._caught_up
        return ahead

    def _opened_already(
        self, ids: list[int], seeds: Sequence[int | None], options: Sequence[Any], go_on: bool
    ) -> dict[int, dict[str, Any]]:
        """The reset infos of the envs that are ahead by just the reset that is asked for."""
        if not (self.late and self._autoreset and np.count_nonzero(ahead := self._ahead())):
            return {}
        latest, infos = self.observe(), {}
        for i, seed, own in zip(ids, seeds, options, strict=True):
            if not ahead[i] or seed is not None:
                continue
            lost_life = not (latest.episode_over[i] or latest.fault[i])
            if own and not lost_life:
                raise UsageError(
                    f"env {i} has already begun its next episode, without these options: pass a "
                    "seed as well, or make the batch with autoreset=False"
                )
            if not own and (go_on or not lost_life):
                infos[i] = latest.info[i]
        return infos

    def _reset(self, ids: list[int], seeds: list[int | None], options: list[Any]) -> Step:
        envs = self.envs
        if not any(options):
            return envs.reset(seeds if seeds.count(None) < len(seeds) else None, None, ids)
        standing = [
            thaw(own) or {} for own in core_of(envs).records.settings.options_with(None, ids)
        ]
        step = envs.reset(seeds, options, ids)
        envs.set_options(standing, ids)
        return step
