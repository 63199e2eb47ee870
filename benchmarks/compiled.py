"""The classic control envs on envloom's defaults, beside EnvPool and Gymnasium's NumPy CartPole."""

import contextlib
import functools
import statistics
import subprocess
import sys
import timeit
import warnings

import envpool
import gymnasium as gym
import quiet

import envloom
from envloom._cli.bench.loops import envloom_batch
from envloom._cli.bench.policies import action_batches
from envloom._cli.bench.timing import timed

ENVS = ("CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1")
SIZES = (64, 4096)
ONE_THREAD, NUMPY = "envloom, one thread", "Gymnasium's NumPy class"

START = """
import time
start = time.perf_counter()
import envloom
envloom.make_vec("CartPole-v1", 64).reset()
print(time.perf_counter() - start)
"""


@contextlib.contextmanager
def peer(envs, action_space, num_envs):
    """Another library's vector env. It spends a step on each reset, which counts in its favour."""
    with contextlib.closing(envs):
        envs.reset()

        def step(actions):
            obs, reward, terminated, truncated, _ = envs.step(actions)
            return obs, reward, terminated | truncated

        yield timed(step, action_batches(action_space, num_envs), num_envs)


def measure(env_id, num_envs, options):
    with envloom.make_vec(env_id, num_envs) as envs:
        space = envs.single_action_space
        if envs.describe()["backend"] != "compiled":
            raise SystemExit(f'"auto" does not compile {env_id}: is Numba installed?')
    pool = envpool.make_gymnasium(env_id, num_envs=num_envs, seed=0)
    peers = {"EnvPool": peer(pool, space, num_envs)}
    if gym.spec(env_id).vector_entry_point:
        peers[NUMPY] = peer(gym.make_vec(env_id, num_envs), space, num_envs)
    ours = {
        "envloom": envloom_batch(env_id, num_envs),
        ONE_THREAD: envloom_batch(env_id, num_envs, backend="compiled", workers=1),
    }
    results, note = quiet.compare(ours | peers, options)
    names = (*ours, "EnvPool", NUMPY)
    rates = [f"{results.rate(name):,.0f}" if name in results.rates else "" for name in names]
    return [*rates, quiet.ratio(results, "envloom", max(peers, key=results.rate)), note]


def levels_and_saving(options):
    for size in SIZES:
        batch = functools.partial(envloom_batch, "CartPole-v1", size)
        results, _ = quiet.compare({"levels": batch(levels=range(10**6)), "none": batch()}, options)
        print(
            f"CartPole x{size}, speed with levels / without:", quiet.ratio(results, *results.rates)
        )
    with envloom.make_vec("CartPole-v1", SIZES[-1], seed=0) as envs:
        envs.reset()
        envs.step(envs.sample_actions())
        seconds = statistics.median(timeit.repeat(envs.state_dict, "gc.enable()", number=1))
    print(f"Saving {SIZES[-1]} CartPoles: {seconds:.2f} s.")


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--envs", nargs="+", default=ENVS)
    parser.set_defaults(rounds=15, seconds=0.05, patience=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    headings = ("envloom", ONE_THREAD, "EnvPool", NUMPY, "envloom / best peer", "steady windows")
    print("| env steps per second |", " | ".join(headings), "|")
    print("|---|" + "--:|" * len(headings))
    for env_id in options.envs:
        for size in SIZES:
            cells = measure(env_id, size, options)
            print(f"| {env_id} x{size} |", " | ".join(cells), "|", flush=True)
    if "CartPole-v1" in options.envs:
        seconds = float(subprocess.check_output([sys.executable, "-c", START]))
        print(f"\nWith the kernel cached, from `import envloom` to observations: {seconds:.2f} s.")
        levels_and_saving(options)
