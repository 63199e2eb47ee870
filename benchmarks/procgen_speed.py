"""Procgen: envloom beside the bare engine and EnvPool, which needs the system's Qt 5."""

import contextlib
import functools

import numpy as np
import quiet
from gymnasium.spaces import Discrete

from envloom._cli.bench.loops import envloom_batch, on_every_core
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed
from envloom._envs.procgen.binding import NUM_ACTIONS, Handle
from envloom._envs.procgen.locate import engine_folder
from envloom._envs.procgen.options import checked
from envloom._util.machine import usable_cores

NUM_ENVS = 32


def actions():
    return action_batches(Discrete(NUM_ACTIONS), NUM_ENVS)


@contextlib.contextmanager
def envpool_batch(game):
    import envpool

    name = f"{game.capitalize()}Easy-v0"
    envs = envpool.make_gymnasium(name, num_envs=NUM_ENVS, num_threads=usable_cores(), seed=0)
    try:
        envs.reset()

        def step(batch):
            obs, reward, terminated, truncated, _ = envs.step(batch)
            return obs, reward, terminated | truncated

        yield timed(step, actions(), NUM_ENVS)
    finally:
        envs.close()


@contextlib.contextmanager
def bare_loop(folder, game, share):
    """One handle of the engine, with all of a core's envs in it."""
    batches = [batch[share].astype(np.int32) for batch in actions()]
    count = len(batches[0])
    handle = Handle(folder, checked(game, {}).for_engine() | {"rand_seed": share.start}, count)

    def step(batch):
        handle.action[:] = batch
        handle.act()

    yield timed(step, batches, count)


def measure(game, options):
    pids = {"bare engine": [], "envloom": []}
    memory = {}

    def note_memory():
        for name, own in pids.items():
            memory[f"{name}, PSS of a process"] = f"{max(map(quiet.pss_mib, own)):.0f} MiB"

    name, loop = f"procgen/{game}", functools.partial(bare_loop, engine_folder(), game)
    loops = {
        "bare engine": on_every_core(loop, NUM_ENVS, pids["bare engine"]),
        "envloom": envloom_batch(name, NUM_ENVS, pids["envloom"]),
        "envloom, `levels=range(1024)`": envloom_batch(name, NUM_ENVS, levels=range(1024)),
        "EnvPool": envpool_batch(game),
    }
    return quiet.column(loops, options, "bare engine", ["EnvPool"], note_memory) | memory


if __name__ == "__main__":
    options = quiet.arguments(__doc__).parse_args()
    quiet.print_table({f"{g} x{NUM_ENVS}": measure(g, options) for g in ("coinrun", "starpilot")})
