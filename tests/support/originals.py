"""Holds a batch with a built-in kernel to the envs of `gymnasium.make`, in every bit."""

import contextlib
import copy
import os
import signal
import sys

import gymnasium
import numpy as np
from oracle import derived_seed, row_of

import envloom


def assert_same_bits(ours, theirs, where=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key, value in theirs.items():
            assert_same_bits(ours[key], value, f"{where} {key}")
    else:
        a, b = np.asarray(ours), np.asarray(theirs)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{where}: {ours!r} != {theirs!r}"
        same = a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()
        assert same, f"{where}: {ours!r} != {theirs!r}"


class Originals:
    """Real envs in a plain loop. `reset` and `play` move a batch too, and compare the two."""

    def __init__(self, name, count, env_kwargs=None, wrappers=(), seed=0):
        self.envs, self.seed, self.episodes = [], seed, 0
        for _ in range(count):
            env = gymnasium.make(name, **copy.deepcopy(env_kwargs or {}))
            for wrapper in wrappers:
                env = wrapper(env)
            self.envs.append(env)
        self.totals = [[0.0, 0] for _ in self.envs]

    def reset(self, batch):
        step = batch.reset(self.seed)
        self.totals = [[0.0, 0] for _ in self.envs]
        for i, env in enumerate(self.envs):
            self._same(step.obs, step.info, i, i, *env.reset(seed=derived_seed(self.seed, i)))

    def play(self, batch, steps, policy=None, env_ids=None):
        """`policy(env)` chooses each action from the real env. By default they are random."""
        ids = range(len(self.envs)) if env_ids is None else env_ids
        for _ in range(steps):
            if policy is None:
                actions = batch.sample_actions()[list(ids)]
            else:
                actions = np.array([policy(self.envs[i]) for i in ids])
            step = batch.step(actions, env_ids)
            for row, i in enumerate(ids):
                self._step(step, row, i, actions[row].copy())

    def set_attr(self, batch, name, value):
        batch.set_attr(name, value)
        for env in self.envs:
            env.set_wrapper_attr(name, copy.deepcopy(value))

    def _step(self, step, row, i, action):
        obs, reward, terminated, truncated, info = self.envs[i].step(action)
        totals = self.totals[i] = [self.totals[i][0] + float(reward), self.totals[i][1] + 1]
        self._same(step.final_obs, step.final_info, row, i, obs, info)
        assert_same_bits(step.reward[row], np.float32(reward), "reward")
        assert (step.terminated[row], step.truncated[row]) == (terminated, truncated)
        assert_same_bits(step.episode_return[row], totals[0], "episode_return")
        assert step.episode_length[row] == totals[1]
        if terminated or truncated:
            self.episodes, self.totals[i] = self.episodes + 1, [0.0, 0]
            obs, info = self.envs[i].reset()
        self._same(step.obs, step.info, row, i, obs, info)

    def _same(self, observations, infos, row, i, obs, info):
        ours = row_of(self.envs[i].observation_space, observations, row)
        assert_same_bits(ours, obs, f"env {i} obs")
        for own in (infos[row], info):
            own.get("episode", {}).pop("t", None)  # the wall time, of RecordEpisodeStatistics
        assert list(infos[row]) == list(info)
        assert_same_bits(infos[row], info, f"env {i} info")


@contextlib.contextmanager
def calls_of(function):
    """Lists this thread's calls of a Python function, to show that a kernel ran in its place."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is function.__code__:
            calls.append(frame.f_lineno)

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def check(name, steps, *, count=2, seed=0, policy=None, replaces="step", **arguments):
    """Plays a serial batch beside the originals, and shows that `replaces` mostly did not run.

    Returns the number of episodes that ended.
    """
    same = {key: arguments[key] for key in ("env_kwargs", "wrappers") if key in arguments}
    originals = Originals(name, count, seed=seed, **same)
    with envloom.make_vec(name, count, backend="serial", **arguments) as batch:
        assert batch.describe()["kernel"], batch.describe()["kernel_reason"]
        originals.reset(batch)
        originals.play(batch, steps, policy)
        with calls_of(getattr(type(originals.envs[0].unwrapped), replaces)) as calls:
            for _ in range(10):
                batch.step(batch.sample_actions())
        assert len(calls) < 5 * count
    return originals.episodes


def check_checkpoints(name, steps, **same):
    """Moves a run from a kernel to the Python env and back, in mid-episode."""
    originals, saved = Originals(name, 2, **same), None
    for kernels in (True, False, True):
        with envloom.make_vec(name, 2, backend="serial", kernels=kernels, **same) as batch:
            assert bool(batch.describe()["kernel"]) == kernels
            originals.reset(batch) if saved is None else batch.load_state_dict(saved)
            originals.play(batch, steps)
            saved = batch.state_dict()


def check_killed_worker(name, steps, **same):
    originals = Originals(name, 4, **same)
    with envloom.make_vec(name, 4, workers=2, on_fault="restart", timeout=60, **same) as batch:
        assert batch.describe()["kernel"], batch.describe()["kernel_reason"]
        originals.reset(batch)
        for worker in (1, 0):
            originals.play(batch, steps)
            os.kill(batch.worker_pids[worker], signal.SIGKILL)
        originals.play(batch, steps)
