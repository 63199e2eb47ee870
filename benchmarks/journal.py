"""What the journal costs: in speed, against the same batch without it, and in memory."""

import contextlib
import time

import gymnasium
import numpy as np
import psutil
import quiet
from gymnasium_envs import WORKLOADS

import envloom
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed


@contextlib.contextmanager
def toggled(envs, journal):
    """Both loops step one batch, because two batches differ by more than the journal costs."""
    batches = action_batches(envs.single_action_space, envs.num_envs)

    def step(actions):
        result = envs.step(actions)
        return result.obs, result.reward, result.done

    window = timed(step, batches, envs.num_envs)

    def switched(seconds):
        envs._session.journalling = journal
        return window(seconds)

    yield switched


def speed(env, num_envs, options):
    with envloom.make_vec(env, num_envs, seed=0, kernels=False) as envs:
        envs.reset()
        journal = envs._session.journalling
        both = {"on": toggled(envs, journal), "off": toggled(envs, None)}
        results, _ = quiet.compare(both, options)
    with envloom.make_vec(env, num_envs, seed=0, kernels=False) as envs:
        envs.reset()
        end = time.monotonic() + 2
        while time.monotonic() < end:
            envs.step(envs.sample_actions())
        start = time.monotonic()
        state = envs.state_dict()
        seconds = time.monotonic() - start
    return (
        quiet.ratio(results, "on", "off"),
        f"{seconds:.1f} s",
        f"{len(state['content']) / 1024:,.0f} KiB",
    )


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Box(-1, 1, (32,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


def memory(env):
    """The caller's growth in MiB, at each quarter of a million steps of one env."""
    with envloom.make_vec(env, backend="serial") as envs:
        envs.reset()
        actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
        start = psutil.Process().memory_info().rss
        for _ in range(4):
            for _ in range(250_000):
                envs.step(actions)
            yield f"{(psutil.Process().memory_info().rss - start) / 2**20:.1f}"


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.set_defaults(rounds=31, seconds=0.2, patience=15)
    options = parser.parse_args()
    print("| | speed with the journal / without | a save | its size |\n|---|--:|--:|--:|")
    workloads = {name: (w.factory, w.num_envs) for name, w in WORKLOADS.items()}
    workloads |= {"Pong x16": ("atari/Pong", 16), "starpilot x32": ("procgen/starpilot", 32)}
    for name, workload in workloads.items():
        print(f"| {name} |", " | ".join(speed(*workload, options)), "|", flush=True)
    print("\n| MiB gained after steps | 250,000 | 500,000 | 750,000 | 1,000,000 |")
    print("|---|--:|--:|--:|--:|")
    for name, env in {
        "CartPole-v1": "CartPole-v1",
        "never ends, 128 bytes an action": Endless,
    }.items():
        print(f"| {name} |", " | ".join(memory(env)), "|", flush=True)
