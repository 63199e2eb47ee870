"""MuJoCo, MiniGrid and toy text on envloom's defaults, beside EnvPool and `kernels=False`."""

import contextlib
import ctypes
import functools
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import quiet
from minigrid.wrappers import ImgObsWrapper

from envloom._cli.bench.loops import envloom_batch, on_every_core, timed_with_policy
from envloom._cli.bench.policies import action_batches, mlp
from envloom._cli.bench.timing import timed

MUJOCO = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5")
DOOR_KEY = "MiniGrid-DoorKey-8x8-v0"
SIZES = {
    **dict.fromkeys(MUJOCO, 16),
    **dict.fromkeys((DOOR_KEY, "MiniGrid-FourRooms-v0"), 32),
    **dict.fromkeys(("FrozenLake-v1", "Taxi-v4"), 64),
}
IN_ENVPOOL = {"Taxi-v4": "Taxi-v3"}
PYTHON = "`kernels=False`"

START = """
import sys, time
start = time.perf_counter()
import envloom
envloom.make_vec(sys.argv[1], 16, kernels=sys.argv[2] == "True").reset()
print(time.perf_counter() - start)
"""


class StepPenalty(gym.Wrapper):
    """A wrapper of the user's own."""

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - 0.001, *rest


WRAPPED = {
    "HalfCheetah-v5": [gym.wrappers.RecordEpisodeStatistics, gym.wrappers.ClipAction],
    DOOR_KEY: [StepPenalty],
}


@contextlib.contextmanager
def envpool_batch(env_id, count, policy, **arguments):
    """It spends a step on each reset, which counts in its favour."""
    import envpool

    space = gym.make(env_id).action_space
    pool = envpool.make_gymnasium(IN_ENVPOOL.get(env_id, env_id), num_envs=count, **arguments)
    image = (lambda obs: obs["image"]) if "MiniGrid" in env_id else (lambda obs: obs)
    with contextlib.closing(pool):

        def step(actions):
            obs, _, terminated, truncated, _ = pool.step(actions)
            return (image(obs), terminated | truncated)[0]

        obs = image(pool.reset()[0])
        network = policy and mlp(policy, obs, space, count)
        yield timed_with_policy(step, obs, network, space, count)


@contextlib.contextmanager
def bare_physics(env_id, count, share):
    """Only MuJoCo's own calls, from compiled code, through episodes that the real env played."""
    import mujoco
    import numba

    library = ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("libmujoco*"))))
    calls = library.mj_resetData, library.mj_forward, library.mj_step, library.mj_rnePostConstraint
    for call in calls:
        call.argtypes, call.restype = [ctypes.c_int64] * 2, None
    clear, forward, advance, contacts = calls

    @numba.njit
    def play(model, data, frames, qpos, qvel, ctrl, starts, is_first, actions):
        for t in range(len(actions)):
            if is_first[t]:
                clear(model, data)
                qpos[:], qvel[:] = starts[t, : len(qpos)], starts[t, len(qpos) :]
                forward(model, data)
            ctrl[:] = actions[t]
            for _ in range(frames):
                advance(model, data)
            contacts(model, data)

    runs = []
    for seed in range(count)[share]:
        env = gym.make(env_id).unwrapped
        actions = np.array(action_batches(env.action_space, count))[:, seed]
        starts, is_first, done = [], [], True
        for action in actions:
            if done:
                env.reset(seed=None if starts else seed)
            starts.append(env.state_vector())
            is_first.append(done)
            done = env.step(action)[2]
        model, data = env.model, env.data
        state = model._address, data._address, env.frame_skip, data.qpos, data.qvel, data.ctrl
        runs.append((env, (*state, np.array(starts), np.array(is_first), actions)))
    # MuJoCo's Python binding has it time each stage of a step, which the kernel does without too.
    ctypes.c_void_p.in_dll(library, "mjcb_time").value = None
    play(*runs[0][1])
    yield timed(lambda run: play(*run[1]), runs, len(actions))


def against_envpool(env_id, options):
    count, policy = SIZES[env_id], None if options.policy == "none" else options.policy
    # A network cannot read a mission, so a learner on MiniGrid takes the image alone.
    wrappers = [ImgObsWrapper] * bool(policy and "MiniGrid" in env_id)
    ours = functools.partial(envloom_batch, env_id, count, policy=policy, wrappers=wrappers)
    pools = {
        "EnvPool": envpool_batch(env_id, count, policy),
        "EnvPool, one thread": envpool_batch(env_id, count, policy, num_threads=1),
    }
    loops = {"envloom": ours(), PYTHON: ours(kernels=False), **pools}
    if has_limit := env_id in MUJOCO and not policy:
        loops["bare"] = on_every_core(functools.partial(bare_physics, env_id, count), count)
    results, note = quiet.compare(loops, options)
    best = max(pools, key=results.rate)
    return {
        "envloom": f"{results.rate('envloom'):,.0f}",
        PYTHON: f"{results.rate(PYTHON):,.0f}",
        "EnvPool": f"{results.rate(best):,.0f}",
        "envloom / EnvPool": quiet.ratio(results, "envloom", best),
        "envloom / bare physics": quiet.ratio(results, "envloom", "bare") if has_limit else "",
        "steady windows": note,
    }


def under_wrappers(env_id, options):
    policy = None if options.policy == "none" else options.policy
    ours = functools.partial(
        envloom_batch, env_id, SIZES[env_id], policy=policy, wrappers=WRAPPED[env_id]
    )
    results, _ = quiet.compare({"envloom": ours(), PYTHON: ours(kernels=False)}, options)
    cells = {name: f"{results.rate(name):,.0f}" for name in results.rates}
    return cells | {"gain": quiet.ratio(results, "envloom", PYTHON)}


def start_up(env_id):
    def seconds(kernels):
        return float(subprocess.check_output([sys.executable, "-c", START, env_id, str(kernels)]))

    return {"envloom": f"{seconds(True):.1f} s", PYTHON: f"{seconds(False):.1f} s"}


if __name__ == "__main__":
    parser = quiet.arguments(__doc__)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of the envs' ids")
    parser.add_argument("--policy", default="none", choices=["torch", "jax", "numpy", "none"])
    parser.set_defaults(rounds=15, seconds=0.15, patience=4)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    chosen = [name for name in SIZES if any(part in name for part in options.only)]
    quiet.print_rows((f"{name} x{SIZES[name]}", against_envpool(name, options)) for name in chosen)
    print("\nUnder wrappers:")
    wrapped = [name for name in chosen if name in WRAPPED]
    quiet.print_rows((f"{name} x{SIZES[name]}", under_wrappers(name, options)) for name in wrapped)
    if options.policy == "none":
        print("\nFrom `import envloom` to the first observations, with the kernel cached:")
        quiet.print_rows((name, start_up(name)) for name in [*wrapped, *chosen[-1:]])
