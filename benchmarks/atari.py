"""Atari with the DeepMind preprocessing: envloom, its two fastest peers, and the bare emulator.

python benchmarks/atari.py --rounds 5 --seconds 2
"""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

import envloom
from envloom._bench.contenders import Window, Workload, action_batches, limit, timed
from envloom._bench.race import race
from envloom._machine import usable_cores

GAMES = ("Pong", "Breakout")
NUM_ENVS = 16
PEERS = ("AtariVectorEnv", "EnvPool")
BARE = "bare emulator"


class BareEmulator(gymnasium.Env):
    """Four frames a step, and no look at the screen."""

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
def ours(game: str) -> Iterator[Window]:
    with envloom.make_vec(f"atari/{game}", NUM_ENVS, seed=0) as envs:
        envs.reset()

        def step(actions: Any) -> object:
            result = envs.step(actions)
            return result.obs, result.reward, result.done

        yield timed(step, action_batches(envs.single_action_space, NUM_ENVS), NUM_ENVS)


@contextlib.contextmanager
def ale_vector(game: str) -> Iterator[Window]:
    """Its other defaults are envloom's. It resets in the same step: every row is a transition."""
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
    """It spends a step on each reset, which is counted here as if it were a transition."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5, help="windows for each contender")
    parser.add_argument("--seconds", type=float, default=2.0, help="length of a window")
    arguments = parser.parse_args()

    names = ("envloom", *PEERS, BARE)
    print(f"Env steps a second on {usable_cores()} cores; medians of {arguments.rounds} rounds.\n")
    print(f"| game | {' | '.join(names)} | envloom / faster peer | envloom / bare |")
    print("|---|" + "---:|" * (len(names) + 2))
    notes = []
    for game in GAMES:
        bare = limit(Workload(functools.partial(BareEmulator, game), NUM_ENVS))
        contenders = (ours(game), ale_vector(game), env_pool(game), bare)
        results = race(
            dict(zip(names, contenders, strict=True)), arguments.rounds, arguments.seconds
        )
        ran = results.rates
        faster = max((peer for peer in PEERS if peer in ran), key=results.rate, default=None)
        cells = [f"{results.rate(name):,.0f}" if name in ran else "-" for name in names]
        cells += [
            f"{results.ratio('envloom', other):.2f}" if other in ran else "-"
            for other in (faster, BARE)
        ]
        print(f"| {game} x{NUM_ENVS} | {' | '.join(cells)} |", flush=True)
        notes += [f"\n{name} did not run {game}: {why}" for name, why in results.failures.items()]
    print(*notes, sep="", end="\n" if notes else "")


if __name__ == "__main__":
    main()
