"""What `send` and `recv` gain on uneven envs."""

import contextlib
import functools
import time
import warnings

import gymnasium as gym
import numpy as np
import quiet

import envloom
from envloom._cli.bench.loops import envloom_batch


class Uneven(gym.Env):
    """One step in fifty takes `slow` seconds, and the others `usual`."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, usual, slow, computes):
        self.usual, self.slow, self.computes = usual, slow, computes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        seconds = self.slow if self.np_random.random() < 0.02 else self.usual
        if self.computes:
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        else:
            time.sleep(seconds)
        return np.zeros(4, np.float32), 0.0, False, False, {}


# The arguments of Uneven, the size of the batch, and its workers.
UNEVEN = {
    "computes 0.2 ms, at times 10 ms; x8": ((2e-4, 1e-2, True), 8, None),
    "waits 1 ms, at times 20 ms; x8, `workers=8`": ((1e-3, 2e-2, False), 8, 8),
    "computes 0.2 ms always; x8": ((2e-4, 2e-4, True), 8, None),
}


@contextlib.contextmanager
def send_and_recv(factory, num_envs, workers):
    """Acts on whichever envs are ready. Each window ends with none in flight."""
    with envloom.make_vec(factory, num_envs, seed=0, workers=workers) as envs:
        envs.reset()
        actions = np.zeros(num_envs, np.int64)

        def window(seconds):
            count, start = 0, time.perf_counter()
            envs.send(actions)
            while time.perf_counter() - start < seconds:
                step = envs.recv(min_envs=1)
                _ = step.obs, step.reward, step.done
                envs.send(actions[: len(step)], step.env_id)
                count += len(step)
            count += len(envs.recv())
            return count / (time.perf_counter() - start)

        yield window


def against_step(arguments, num_envs, workers, options):
    factory = functools.partial(Uneven, *arguments)
    loops = {
        "`step`": envloom_batch(factory, num_envs, workers=workers),
        "`send`, `recv(min_envs=1)`": send_and_recv(factory, num_envs, workers),
    }
    results, note = quiet.compare(loops, options)
    cells = {name: f"{results.rate(name):,.0f}" for name in loops}
    return {**cells, "gain": quiet.ratio(results, *reversed(loops)), "steady windows": note}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.set_defaults(rounds=13, seconds=0.25, patience=4)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    quiet.print_table({name: against_step(*row, options) for name, row in UNEVEN.items()})
