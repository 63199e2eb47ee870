"""Start-up time, memory, and how both scale with the batch. Prints Markdown tables."""

import itertools
import statistics
import sys
import time

import psutil
import quiet

import envloom
from envloom._cli.bench.loops import envloom_batch

SIZES = (64, 160, 320, 640)


def worker_mib(envs):
    """Each worker's own memory: not the pages that it shares with the caller or with libraries."""
    return [psutil.Process(pid).memory_full_info().uss / 2**20 for pid in envs.worker_pids]


def start_up():
    import torch  # noqa: F401 (the caller has it; the workers must not pay for it)

    print("| with torch in the caller | start | first observation | a worker's own memory |")
    print("|---|---|--:|--:|")
    workloads = (("CartPole-v1", 64), ("HalfCheetah-v5", 16))
    for (env_id, num_envs), how in itertools.product(workloads, ("fork", "fresh")):
        arguments = {"array": "torch", "backend": "process", "start": how, "kernels": False}
        seconds, memory = [], []
        for _ in range(5):
            start = time.perf_counter()
            with envloom.make_vec(env_id, num_envs, **arguments) as envs:
                _ = envs.reset().obs
                seconds.append(time.perf_counter() - start)
                for _ in range(200):
                    envs.step(envs.sample_actions())
                memory += worker_mib(envs)
        cells = f"{statistics.median(seconds):.2f} s | {max(memory):.0f} MiB"
        print(f"| {env_id} x{num_envs} | {how} | {cells} |")


def scaling(env_id, options):
    loops = {str(n): envloom_batch(env_id, n, backend="process", kernels=False) for n in SIZES}
    results, note = quiet.compare(loops, options)
    print(
        f"| {env_id}, µs an env step |",
        " | ".join(f"{1e6 / results.rate(n):.1f}" for n in loops),
        "|",
    )
    print(f"{note} windows were steady", file=sys.stderr)
    totals = []
    for size in SIZES:
        with envloom.make_vec(env_id, size, backend="process", kernels=False) as envs:
            envs.reset()
            envs.step(envs.sample_actions())
            totals.append(f"{sum(worker_mib(envs)):.1f}")
    print(f"| {env_id}, MiB in all workers |", " | ".join(totals), "|")


if __name__ == "__main__":
    options = quiet.arguments(__doc__).parse_args()
    start_up()
    print("\n| envs |", " | ".join(map(str, SIZES)), "|\n|---|" + "--:|" * len(SIZES))
    scaling("CartPole-v1", options)
    scaling("HalfCheetah-v5", options)
