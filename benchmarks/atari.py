"""Atari with the DeepMind preprocessing: envloom, its two fastest peers, and the bare emulator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import quiet

from envloom._cli.bench.loops import Workload, envloom_batch, upper_limit
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import Window, timed
from envloom._util.machine import usable_cores

NUM_ENVS = 16


class BareEmulator(gymnasium.Env):
    """Runs four frames in each step, and never reads the screen."""

    def __init__(self, game: str) -> None:
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self.ale = ale_py.ALEInterface()
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.loadROM(ale_py.roms.get_rom_path(game.lower()))
        self.actions = self.ale.getMinimalActionSet()
        self.action_space = gymnasium.spaces.Discrete(len(self.actions))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.ale.reset_game()
        return None, {}

    def step(self, action: Any) -> Any:
        act, code = self.ale.act, self.actions[action]
        return None, act(code) + act(code) + act(code) + act(code), self.ale.game_over(), False, {}


@contextlib.contextmanager
def ale_vector(game: str) -> Iterator[Window]:
    """ale-py's vector env, with envloom's defaults and a reset in the step that ends a game."""
    import ale_py

    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    envs = ale_py.AtariVectorEnv(
        game.lower(), NUM_ENVS, num_threads=usable_cores(), episodic_life=True, autoreset_mode=mode
    )
    with contextlib.closing(envs):
        envs.reset(seed=0)
        yield timed(envs.step, action_batches(envs.single_action_space, NUM_ENVS), NUM_ENVS)


@contextlib.contextmanager
def env_pool(game: str) -> Iterator[Window]:
    """EnvPool spends a step on each reset, which is counted here as if it were a transition."""
    import envpool

    envs = envpool.make_gymnasium(
        f"{game}-v5",
        num_envs=NUM_ENVS,
        num_threads=usable_cores(),
        seed=0,
        episodic_life=True,
        reward_clip=True,
        repeat_action_probability=0.0,
    )
    with contextlib.closing(envs):
        envs.reset()
        batches = action_batches(gymnasium.spaces.Discrete(envs.action_space.n), NUM_ENVS)
        yield timed(envs.step, [batch.astype(np.int32) for batch in batches], NUM_ENVS)


def measure(game: str, options: Any) -> dict[str, str]:
    peers = {"ale-py `AtariVectorEnv`": ale_vector(game), "EnvPool": env_pool(game)}
    ours = {
        "bare emulator": upper_limit(Workload(functools.partial(BareEmulator, game), NUM_ENVS)),
        "envloom": envloom_batch(f"atari/{game}", NUM_ENVS),
    }
    return quiet.column(ours | peers, options, "bare emulator", list(peers))


if __name__ == "__main__":
    options = quiet.arguments(__doc__).parse_args()
    quiet.print_table({f"{g} x{NUM_ENVS}": measure(g, options) for g in ("Pong", "Breakout")})
