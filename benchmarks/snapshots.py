"""What a snapshot and a restore cost for one env, in a call for 16 envs."""

import argparse
import contextlib
import io
import pickle
import statistics
import time

import gymnasium
import numpy as np

import envloom

NUM_ENVS, AGE = 16, 100  # the steps that are played before the first snapshot
WORKLOADS = {
    "Pendulum-v1": ("Pendulum-v1", {}),
    "Taxi-v4": ("Taxi-v4", {}),
    "Hopper-v5": ("Hopper-v5", {}),
    "Humanoid-v5": ("Humanoid-v5", {}),
    "MiniGrid-DoorKey-8x8-v0": ("minigrid:MiniGrid-DoorKey-8x8-v0", {}),
    "BabyAI-GoToLocal-v0": ("minigrid:BabyAI-GoToLocal-v0", {}),
    "atari/Pong": ("atari/Pong", {}),
    "atari/Breakout": ("atari/Breakout", {}),
    "procgen/coinrun": ("procgen/coinrun", {}),
    "LunarLander-v3": ("LunarLander-v3", {}),
    "Pendulum-v1, under a wrapper": ("Pendulum-v1", {"wrappers": gymnasium.wrappers.ClipAction}),
    "HalfCheetah-v5, under a wrapper": (
        "HalfCheetah-v5",
        {"wrappers": gymnasium.wrappers.ClipAction},
    ),
}


def timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return result, (time.perf_counter() - start) * 1000 / NUM_ENVS


def row(env, arguments, rounds):
    """Each round takes 16 snapshots, plays on, and puts each snapshot into another env."""
    takes, restores, steps = [], [], []
    with envloom.make_vec(env, NUM_ENVS, seed=0, **arguments) as envs:
        envs.reset()
        for _ in range(AGE):
            envs.step(envs.sample_actions())
        by_replay = envs.snapshot([0])[0].by_replay
        for _ in range(3 if by_replay else rounds):
            snapshots, milliseconds = timed(envs.snapshot)
            takes.append(milliseconds)
            steps += [timed(envs.step, envs.sample_actions())[1] for _ in range(5)]
            restores.append(timed(envs.restore, snapshots[1:] + snapshots[:1])[1])
            envs.step(envs.sample_actions())
        backend = envs.describe()["backend"]
    size = np.mean([len(pickle.dumps(snapshot)) for snapshot in snapshots]) / 1000
    times = (
        np.format_float_positional(statistics.median(values), 2, fractional=False, trim="-")
        for values in (takes, restores, steps)
    )
    return [backend, "replay" if by_replay else "copy", *times, f"{size:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the workloads that contain one of these")
    parser.add_argument("--rounds", type=int, default=31, help="a replay has 3")
    options = parser.parse_args()
    print("| env | back end | by | snapshot, ms | restore, ms | step, ms | pickle, kB |")
    print("|---|---|---|--:|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        if not options.names or any(part in name for part in options.names):
            with contextlib.redirect_stdout(io.StringIO()):  # BabyAI prints as it resets
                cells = row(*workload, options.rounds)
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
