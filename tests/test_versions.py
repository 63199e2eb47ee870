"""What differs between versions of Python, NumPy and Gymnasium. `make test-floors` runs it too."""

import functools
import itertools
import re
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter, Returns
from gymnasium import spaces
from oracle import played, same

from envloom import EnvError, Record, UsageError
from envloom._state.fingerprint import alike
from envloom._util.old_versions import GYMNASIUM_0, NUMPY_1
from envloom.adapters import to_gymnasium

HERE = Path(__file__).parent


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


class Informer(Counter):
    """Ends at random, and its infos hold a number, an array and a dict."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"resets": self.resets}

    def step(self, action):
        obs, reward, terminated, _, _ = super().step(action)
        info = {"count": self.count, "array": obs * 2, "inner": {"action": int(action)}}
        return obs, reward, terminated, self.np_random.random() < 0.3, info


def described(value):
    """Plain data that is equal only if the nesting, the dtypes and the values are."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, list(map(described, value.flat))
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    return list(map(described, value)) if isinstance(value, tuple) else value


def test_the_adapter_does_by_default_what_the_installed_vector_env_does(serial):
    ours, theirs = to_gymnasium(serial(Informer, 3)), gym.vector.SyncVectorEnv([Informer] * 3)
    assert described(ours.reset(seed=0)) == described(theirs.reset(seed=0))
    for actions in np.random.default_rng(0).integers(2, size=(30, 3)):
        assert described(ours.step(actions)) == described(theirs.step(actions))
    assert ours.call("add", 1, b=2) == theirs.call("add", 1, b=2)
    assert repr(ours).startswith(type(ours).__name__)


@pytest.mark.skipif(not GYMNASIUM_0, reason="needs Gymnasium 0.29")
def test_the_adapter_takes_the_split_calls_and_wrappers_of_gymnasium_0(serial):
    def play(envs):
        envs.reset_async(seed=0)
        found = [envs.reset_wait(seed=0)]
        envs.step_async([0, 1])
        found.append(envs.step_wait())
        wrapped = gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(envs))
        wrapped.reset(seed=1)
        found += [wrapped.step([1, 0])[:4] for _ in range(20)]
        return described((*found, np.array(wrapped.env.length_queue)))

    ours = to_gymnasium(serial(Informer, 2))
    assert play(ours) == play(gym.vector.SyncVectorEnv([Informer] * 2))
    ours.call_async("add", 1)
    with pytest.raises(UsageError, match="step_wait needs a step_async"):
        ours.step_wait()
    assert ours.call_wait() == ours.call("add", 1)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_an_int_that_is_too_large_does_not_wrap_around(serial, dtype):
    too_large = int(np.iinfo(dtype).max) + 1
    envs = serial(lambda: Returns(spaces.Box(0, 9, (), dtype), obs=too_large), 1)
    envs.reset()
    with pytest.raises(EnvError, match=f"must fit {dtype.__name__}, got {too_large}"):
        envs.step([0])


class Spawner(Counter):
    def observe(self):
        return self.np_random.spawn(1)[0].random(1, np.float32)


def test_a_checkpoint_holds_what_a_generator_spawns_from(serial, short_journal):
    saved, loaded = serial(Spawner, 2, seed=0), serial(Spawner, 2, seed=1)
    saved.reset(), played(saved, 20)
    loaded.load_state_dict(saved.state_dict())
    same(played(loaded, 10), played(saved, 10))


# For each: how to make it, and whether Python 3.14, which pickles none of them, shows its position.
ITERATORS = {
    "count": (itertools.count, True),
    "repeat": (lambda: itertools.repeat(0, 9), True),
    "chain": (lambda: itertools.chain([0] * 9, [1]), True),
    "accumulate": (lambda: itertools.accumulate([0] * 9), True),
    "cycle": (lambda: itertools.cycle([1, 2, 3]), False),
    "islice": (lambda: itertools.islice(itertools.repeat(0), 9), False),
    "product": (lambda: itertools.product([0, 0, 0], repeat=2), False),
    "tee": (lambda: itertools.tee(itertools.repeat(0, 9))[0], False),
}


@pytest.mark.parametrize("name", ITERATORS)
def test_an_iterator_is_never_taken_for_one_at_another_position(name):
    make, shows = ITERATORS[name]
    first, second = make(), make()
    for _ in range(5):
        next(first), next(second)
    assert alike(first, first)
    assert alike(first, second) == (shows or sys.version_info < (3, 14))
    next(second)
    assert not alike(first, second)


@pytest.mark.parametrize("name", ["numpy_1_gymnasium_0", "numpy_2_gymnasium_1"])
def test_a_checkpoint_of_other_libraries_loads_with_a_warning(serial, name, recwarn):
    """Each file holds the batch `control` after its 250 steps. This env rounds alike in both."""
    loaded, control = (serial("MountainCar-v0", 2, seed=0, kernels=False) for _ in range(2))
    loaded.load(HERE / "stored" / f"{name}.safetensors")
    control.reset(), played(control, 250)
    same(played(loaded, 200), played(control, 200))
    warned = any("was saved with NumPy" in str(warning.message) for warning in recwarn)
    assert warned == (name != f"numpy_{2 - NUMPY_1}_gymnasium_{1 - GYMNASIUM_0}")


def test_no_extra_installs_opencv_or_pygame():
    project = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]
    needs = str([project["dependencies"], project["optional-dependencies"]])
    assert not re.search("opencv|pygame", needs)


def test_a_missing_opencv_is_named(serial, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UsageError, match="pip install opencv-python-headless"):
        serial("atari/Pong")


@pytest.mark.parametrize("recording", [False, True])
def test_a_missing_pygame_is_named(serial, monkeypatch, tmp_path, recording):
    monkeypatch.setitem(sys.modules, "pygame", None)
    if recording:
        pytest.importorskip("PIL")
    record = Record(tmp_path, format="png") if recording else None
    envs = serial("CartPole-v1", record=record, kernels=False)
    with pytest.raises((UsageError, EnvError), match=r"pygame is not installed, run .*classic"):
        envs.reset(), envs.render()
