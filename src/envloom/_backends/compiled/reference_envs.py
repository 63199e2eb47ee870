"""A real Gymnasium env for each compiled one, for everything but a step or a reset.

Attributes, calls, pictures and checkpoints all need a real env. It is built on first use. Before
each use it is put in the compiled env's state, and after a change its state is copied back.
"""

from __future__ import annotations

from collections.abc import Iterable

from gymnasium.utils import seeding

from envloom._backends.compiled.resets import Resets
from envloom._backends.compiled.untouched import Parsed
from envloom._kernels.bindings import Binding
from envloom._kernels.gymnasium_internals import get_generator, set_generator
from envloom._kernels.state_arrays import StateArrays
from envloom._runner.building import close_envs
from envloom._runner.env_state import EnvState
from envloom._runner.plan import Plan
from envloom._runner.watchdog import Phase, new_mark


class ReferenceEnvs:
    """Each is held in an ``EnvState``, so that the runner's operations work on it unchanged.

    Attributes:
        touched: The ids of those that may hold state of which the kernel knows nothing.
    """

    def __init__(self, binding: Binding, arrays: StateArrays, resets: Resets, plan: Plan) -> None:
        self._binding, self._arrays, self._resets, self._plan = binding, arrays, resets, plan
        self._states: dict[int, EnvState] = {}
        self._synced: dict[int, bytes] = {}  # each env's record, when the two last agreed
        self.touched = set(plan.record.env_ids if plan.record else ())

    def build(self, env_id: int) -> EnvState:
        """A new instance, which belongs to the caller."""
        return EnvState(env_id, self._binding.build(), self._plan)

    def existing(self, env_id: int) -> EnvState | None:
        """The reference env if it has been built, in whatever state it was left."""
        return self._states.get(env_id)

    def get(self, env_id: int) -> EnvState:
        """The reference env, in the compiled env's state. The two share one generator."""
        resets, record = self._resets, self._arrays.records[env_id : env_id + 1]
        state = self._states.get(env_id)
        if state is None:
            state = self._states[env_id] = self.build(env_id)
        if env_id in resets.first_seeds and not state.begun:
            self._binding.prepare(state.env)
            state.begun, state.first_seed = True, resets.first_seeds[env_id]
            self._synced.pop(env_id, None)
        # Until the env moves, it keeps exactly what the user set, such as a state that is a list.
        if state.begun and self._synced.get(env_id) != record.tobytes():
            self._binding.write(record, state.env)
            self._synced[env_id] = record.tobytes()
        set_generator(state.env.unwrapped, *resets.generator(env_id))
        state.total, state.length = record[["_return", "_length"]].item()
        state.settings.options, state.settings.autoreset = resets.options[env_id], resets.autoreset
        state.draws = None if self._plan.levels is None else resets.draws[env_id]
        return state

    def copy_back(self, state: EnvState) -> None:
        """Puts the compiled env in this state. If it raises ``Unsupported``, nothing changed."""
        record = self._arrays.records[state.id : state.id + 1]
        record[:] = self._binding.read(state.env, record)
        record["_return"], record["_length"] = state.total, state.length
        self._synced[state.id] = record.tobytes()
        self.copy_back_generator(state)

    def copy_back_generator(self, state: EnvState) -> None:
        """Needed after a mere read too, since reading ``np_random`` may make a generator."""
        generator, seed = get_generator(state.env.unwrapped)
        if generator is None and self._arrays.generators[state.id] is not None:
            # The user has set it to None, so the env's next draw would make a new one.
            generator, seed = seeding.np_random()
            set_generator(state.env.unwrapped, generator, seed)
        if generator is not None:
            self._resets.set_generator(state.id, generator, seed)

    def adopt(self, state: EnvState, level: int) -> None:
        """Takes a loaded env in place of the one with its id. The kernel must support its state."""
        env_id, resets = state.id, self._resets
        self._forget(env_id)
        self._states[env_id] = state
        self.touched.add(env_id)
        resets.levels[env_id], resets.autoreset = level, state.settings.autoreset
        resets.first_seeds.pop(env_id, None)
        if state.begun:
            resets.first_seeds[env_id] = state.first_seed
        if state.draws is not None:
            resets.set_draws(env_id, state.draws)
        resets.set_options([env_id], [state.settings.options])
        self.copy_back(state)

    def adopt_parsed(self, env_id: int, parsed: Parsed) -> None:
        """As ``adopt``, for an env that was loaded without a real one."""
        resets, point = self._resets, parsed.point
        self._forget(env_id)
        self._arrays.records[env_id : env_id + 1] = parsed.record
        resets.levels[env_id], resets.autoreset = point.level, point.autoreset
        resets.first_seeds[env_id] = point.first_seed
        resets.set_generator(env_id, parsed.generator, parsed.seed)
        if parsed.draws is not None:
            resets.set_draws(env_id, parsed.draws)
        resets.set_options([env_id], [point.options])

    def _forget(self, env_id: int) -> None:
        if env_id in self._states:
            close_states([self._states.pop(env_id)])
        if not (self._plan.record and env_id in self._plan.record.env_ids):
            self.touched.discard(env_id)

    def hand_over(self, changed: list[tuple[EnvState, int]]) -> list[tuple[EnvState, int]]:
        """Returns every env with its level, for the caller to close. ``changed`` are kept."""
        given, levels = {pair[0].id: pair for pair in changed}, self._resets.levels.tolist()
        states = [given.get(i) or (self.get(i), level) for i, level in enumerate(levels)]
        close_states(old for i, old in self._states.items() if old is not states[i][0])
        self._states = {}
        return states

    def close(self) -> None:
        states, self._states = self._states, {}
        close_states(states.values())


def close_states(states: Iterable[EnvState]) -> None:
    close_envs(states, new_mark(0, Phase.CLOSE))
