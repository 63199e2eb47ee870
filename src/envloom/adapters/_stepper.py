"""Steps and resets a batch for an adapter. This is the adapters' one rule for an episode's end."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from envloom._batch.batch import core_of
from envloom._batch.vec_env import VecEnv
from envloom._data.infos import thaw_info
from envloom._data.layout import Array, Space
from envloom._data.reader import Reader
from envloom._data.rows import FIRST, Rows
from envloom._data.step import Step, rows_of
from envloom._multi.multi_env import MultiEnv
from envloom._util.errors import UsageError
from envloom._util.frozen import thaw
from envloom.adapters._actions import Actions
from envloom.adapters._observations import Observations

Infos: TypeAlias = dict[int, dict[str, Any]]  # by env id
Seeds: TypeAlias = Sequence[int | None]
Options: TypeAlias = Sequence[Mapping[str, Any] | None]


class Resets:
    """Resets an ended env at the moment that another library expects.

    Libraries do that in one of two ways:

    - In the step that ended the episode (SB3, and Gymnasium's same-step mode). The adapter calls
      ``Stepper.reset_at_once`` after each step.
    - In a later call (TorchRL, and Gymnasium's other modes). The adapter calls ``delay_resets``
      once, and then finds the envs that await a reset with ``ended``.
    """

    def __init__(self, envs: VecEnv | MultiEnv) -> None:
        if not isinstance(envs, VecEnv | MultiEnv):
            raise UsageError(
                f"an adapter takes a batch from envloom.make_vec, got {type(envs).__name__}"
            )
        self._envs, self._core = envs, core_of(envs)
        self._core.at_rest(None)
        self.settings, self.delays_resets = envs.describe(), False
        self._autoreset = bool(self.settings["autoreset"])
        if self.settings.get("episodic_life") and not self._autoreset:
            raise UsageError(
                "with episodic_life and autoreset=False, every lost life would start a new game: "
                "make the batch with autoreset=True, or without episodic_life"
            )
        self._was_reset = np.ones(envs.num_envs, bool)  # by the library, since the env's last step
        self._nothing = [None] * envs.num_envs

    def delay_resets(self) -> None:
        """From now on, an env shows the end of its episode until the library resets it.

        For that, the batch's own autoreset is turned off. It has to stay on in a served batch,
        which is not this client's to change, and with Atari's ``episodic_life``, where only the
        autoreset continues a game after a lost life. An ended env has then begun its next episode
        already, and that episode is *held back* until the library asks for the reset.
        """
        self.delays_resets = True
        must_stay_on = self.settings["backend"] == "remote" or self.settings.get("episodic_life")
        if self._autoreset and not must_stay_on:
            self._core.stop_autoreset()
            self._autoreset = False

    def move(self, actions: Any, ids: Array | None) -> Any:
        """Calls the batch's ``step``."""
        result = self._envs.step(actions, ids)
        self._was_reset[... if ids is None else ids] = False
        return result

    def shown(self) -> Rows:
        """Every env's latest row, in which an env that awaits its reset has not yet had it."""
        rows = self._latest()
        if (held := self._held_back()) is not None:
            rows = rows.take(rows.env_id)
            pairs = zip([rows.info, *rows.obs], [rows.final_info, *rows.final_obs], strict=True)
            for column, final in pairs:
                column[held] = final[held]
            rows.flags[held] &= ~np.uint8(FIRST)
        return rows

    def ended(self) -> Array:
        """With delayed resets, a mask of the envs that await one."""
        finished, held = self._latest().finished(), self._held_back()
        return finished if held is None else finished | held

    def reset(self, ids: Array | None, seeds: Seeds | None, options: Options | None) -> Infos:
        """Resets all envs, or only ``ids``, as the user asked. Returns the infos of those envs.

        After a lost life in Atari, a reset of ``ids`` with no seed and no options continues the
        game. A reset without ``ids`` always starts a new one.

        Args:
            seeds: An entry for every env of the batch.
            options: An entry for every env of the batch. They hold for this reset only.
        """
        if ids is not None and len(ids) < self._envs.num_envs:
            self._latest()  # raises unless the other envs have an observation to show
        return self._reset(ids, seeds or self._nothing, options or self._nothing)

    def reset_ended(self, ids: Array) -> Infos:
        """Moves these envs, whose episodes have ended, on to their next. Returns their infos."""
        return self._reset(ids, self._nothing, self._nothing)

    def warn_if_held_back(self, what: str) -> None:
        """Call this before an env is read or changed, which may reach its next episode early."""
        if self._held_back() is not None:
            warnings.warn(
                f"{what} reached an env whose episode has ended, and this batch has already begun "
                "the next: call it after the reset, or make the batch with autoreset=False",
                RuntimeWarning,
                stacklevel=3,
            )

    def _latest(self) -> Rows:
        """Every env's latest row. Unlike ``VecEnv.observe``, it asks nothing of a server."""
        self._core.supervisor.require_open()
        return self._core.status.latest()

    def _held_back(self) -> Array | None:
        """A mask of the envs whose new episode is held back, or ``None`` if there are none."""
        if not (self.delays_resets and self._autoreset):
            return None
        try:
            held: Array = self._latest().auto_reset() & ~self._was_reset
        except UsageError:  # the batch has not been reset yet, or not since a fault
            return None
        return held if np.count_nonzero(held) else None

    def _reset(self, ids: Array | None, seeds: Seeds, options: Options) -> Infos:
        listed = self._core.status.listed(ids)
        infos = self._release(listed, seeds, options, continue_games=ids is not None)
        if rest := [i for i in listed if i not in infos]:
            own_seeds, own_options = [seeds[i] for i in rest], [options[i] or None for i in rest]
            infos.update(zip(rest, self._reset_envs(rest, own_seeds, own_options), strict=True))
        self._was_reset[listed] = True
        return {i: infos[i] for i in listed}

    def _release(
        self, ids: list[int], seeds: Seeds, options: Options, continue_games: bool
    ) -> Infos:
        """The first infos of the held-back episodes that can stand in for the reset asked for."""
        if (held := self._held_back()) is None:
            return {}
        latest, infos = Step(self._latest(), self._core.reader.on_host), {}
        for i in ids:
            if not held[i] or seeds[i] is not None:
                continue
            lost_life = not (latest.episode_over[i] or latest.fault[i])
            if options[i] and not lost_life:
                raise UsageError(
                    f"env {i} has already begun its next episode, without these options: pass a "
                    "seed as well, or make the batch with autoreset=False"
                )
            if not options[i] and (continue_games or not lost_life):
                infos[i] = latest.info[i]
        return infos

    def _reset_envs(self, ids: list[int], seeds: list[int | None], options: Options) -> Any:
        """Resets the envs themselves, and returns their infos."""
        envs = self._envs
        if not any(options):
            given = seeds if seeds.count(None) < len(seeds) else None
            return self._infos_in(envs.reset(given, None, ids), ids)
        # A batch keeps options for all later resets and the libraries do not, so put the old back.
        before = [thaw(own) or {} for own in self._core.records.settings.options_with(None, ids)]
        step = envs.reset(seeds, options, ids)
        envs.set_options(before, ids)
        return self._infos_in(step, ids)

    def _infos_in(self, result: Any, ids: list[int]) -> Any:
        """Each env's info, from a reset's result. Of several agents, no info is the env's."""
        return result.info if isinstance(result, Step) else [{} for _ in ids]


class Stepper(Resets):
    """Gives a batch's steps and observations with one row for each of the library's envs.

    Every ``Step`` that it returns holds NumPy arrays. Take observations from ``obs`` and not from
    such a step, where they lack the batch's ``obs_dtype`` and ``transform``.

    Args:
        space: One env's observation space, if the user gave one.
        keep_tensors: Leaves the observations of a torch batch as tensors.

    Attributes:
        agents: How many of the library's envs stand for one of the batch.
    """

    agents = 1

    def __init__(
        self, envs: VecEnv | MultiEnv, space: Space | None, *, keep_tensors: bool = False
    ) -> None:
        super().__init__(envs)
        reader = self._find_reader()
        self.observations = Observations(reader, space, keep_tensors)
        self.actions, self._reader = Actions(self._core), reader.on_host

    def step(self, actions: Any, ids: Array | None = None) -> Step:
        """Steps all envs, or only ``ids``. Either way, ``actions`` has a row for every env."""
        if ids is not None:
            actions = self.actions.pick(actions, ids)
        return self._on_host(self.move(self._prepared(actions, ids), ids))

    def send(self, actions: Any) -> None:
        """Starts a step of all envs, which ``recv`` completes. Not for use with delayed resets."""
        self._envs.send(self._prepared(actions, None))

    def recv(self) -> Step:
        return self._on_host(self._envs.recv())

    def observe(self) -> Step:
        return Step(self._rows(), self._reader)

    def obs(self) -> Any:
        """What every env shows now. For an env that awaits its reset, the episode's last one."""
        return self.observations.batch(self._rows().obs)

    def reset_at_once(self, step: Step) -> list[tuple[int, Any, dict[str, Any]]]:
        """After a step of all envs, begins the next episode wherever the batch has not yet done so.

        Returns:
            For each env whose episode ended: its id, its last observation and its reset's info.
        """
        ids = np.flatnonzero(step.done)
        if not len(ids):
            return []
        rows, listed = rows_of(step), ids.tolist()
        columns = rows.final_obs if self._autoreset else rows.obs
        last = self.observations.each([column.take(ids, 0) for column in columns])
        if self._autoreset:
            infos = list(map(thaw_info, rows.info.take(ids).tolist(), listed))
        else:
            infos = list(self.reset_ended(ids).values())
        return list(zip(listed, last, infos, strict=True))

    def _find_reader(self) -> Reader:
        if isinstance(self._envs, MultiEnv):
            raise UsageError(
                "Gymnasium's vector envs have one agent each, and this batch has several: use "
                "to_sb3 or to_torchrl, or the batch itself"
            )
        return self._core.reader

    def _rows(self) -> Rows:
        return self.shown()

    def _prepared(self, actions: Any, ids: Array | None) -> Any:
        return self.actions.prepare(actions, ids)

    def _on_host(self, result: Any) -> Step:
        return Step(rows_of(result), self._reader)
