"""`to_torchrl` must give what `SerialEnv` over `GymWrapper`s gives."""

import functools
import gc
import threading
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs import Counter, Faulty, Goal, Sampler
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import envs as rl
from torchrl.collectors import Collector
from torchrl.record import PixelRenderTransform

from envloom import UsageError
from envloom._data.layout import Layout
from envloom.adapters import to_torchrl
from envloom.adapters._torchrl_specs import codecs_by_key

BOX = spaces.Box(-1, 1, (3,), np.float32)
PICTURE = spaces.Box(0, 255, (2, 2, 3), np.uint8)
SPACES = {
    "box": BOX,
    "scalar": spaces.Box(0, 1, (), np.float64),
    "picture": PICTURE,
    "discrete": spaces.Discrete(3, start=-1),
    "alike": spaces.MultiDiscrete([3, 3]),
    "unlike": spaces.MultiDiscrete([2, 4], start=[5, 0]),
    "grid": spaces.MultiDiscrete([[2, 4], [3, 2]]),
    "binary": spaces.MultiBinary([2, 3]),
    "tuple": spaces.Tuple([BOX, spaces.Dict(cell=spaces.Discrete(4))]),
}
encodings = pytest.mark.parametrize("categorical", [False, True], ids=["one-hot", "categorical"])


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


def counters(*lengths):
    return [functools.partial(Counter, length) for length in lengths]


def serial_env(factory, count, categorical=False):
    def wrapped():
        with rl.set_gym_backend("gymnasium"):
            return rl.GymWrapper(factory(), categorical_action_encoding=categorical, device="cpu")

    return rl.SerialEnv(count, wrapped)


def assert_same_rollouts(ours, theirs, steps=40):
    assert ours.set_seed(3) == theirs.set_seed(3)
    actions = theirs.full_action_spec.rand((steps,))

    def rollout(env):
        todo = iter(actions.clone().unbind(0))
        return env.rollout(steps, lambda td: td.update(next(todo)), break_when_any_done=False)

    results = rollout(ours), rollout(theirs)
    assert results[1]["next", "done"].any()
    torch.testing.assert_close(results[0].to_dict(), results[1].to_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("lengths", [(1, 1), (2, 2), (1, 2, 9), (1,)], ids=str)
def test_specs_with_short_episodes(serial, autoreset, lengths):
    env = to_torchrl(serial(counters(*lengths), autoreset=autoreset))
    assert isinstance(env, rl.EnvBase)
    rl.check_env_specs(env, break_when_any_done="both")


@encodings
@pytest.mark.parametrize("name", SPACES)
def test_each_space_reaches_the_env_and_comes_back(serial, categorical, name):
    class Echo(Sampler):
        def step(self, action):
            assert (
                action if self.action_space.shape != () else np.array(action)
            ) in self.action_space
            return action, 0.0, False, False, {}

    space = SPACES[name]
    env = to_torchrl(serial(lambda: Echo(space, space), 2), categorical_action_encoding=categorical)
    env.check_env_specs()
    data = env.rollout(5)
    key = "pixels" if name == "picture" else "observation"
    assert (data["next", key] == data["action"]).all()


@encodings
@pytest.mark.parametrize(
    ("obs", "action"),
    [
        (PICTURE, spaces.Discrete(3)),
        (spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
        (spaces.Dict(state=BOX, more=spaces.Dict(flags=spaces.MultiBinary(2))), BOX),
        (BOX, spaces.Dict(push=BOX, turn=BOX)),
    ],
    ids=["picture", "discrete", "dict", "dict-action"],
)
def test_it_equals_serial_env(serial, categorical, obs, action):
    factory = functools.partial(Sampler, obs, action)
    env = to_torchrl(serial(factory, 3), categorical_action_encoding=categorical)
    assert_same_rollouts(env, serial_env(factory, 3, categorical), 15)


@pytest.mark.parametrize(
    "arguments",
    [
        {"backend": "compiled"},
        {"backend": "process", "array": "torch"},
        {"backend": "serial", "array": "jax"},
    ],
    ids=str,
)
def test_it_equals_serial_env_under_transforms(build, arguments):
    def transformed(env):
        counting = rl.Compose(rl.StepCounter(15), rl.RewardSum(), rl.InitTracker())
        return rl.TransformedEnv(env, counting)

    ours = transformed(to_torchrl(build("CartPole-v1", 3, **arguments)))
    theirs = transformed(serial_env(lambda: gym.make("CartPole-v1"), 3))
    assert_same_rollouts(ours, theirs)


def test_a_rollout_to_the_end_of_every_episode(serial):
    batch = serial(counters(1, 3, 7))
    data = to_torchrl(batch).rollout(20, break_when_any_done=False, break_when_all_done=True)
    assert data.shape == (3, 7)
    assert data["next", "observation"][:, -1, 0].tolist() == [1, 3, 7]
    assert batch.get_attr("steps") == [1, 3, 7]


def test_a_partial_step(serial):
    env = to_torchrl(serial(counters(1, 3, 3)))
    data = env.step_mdp(env.rand_step(env.reset()))
    with pytest.raises(UsageError, match="env 0 has finished"):
        env.rand_step(data.clone())
    data["_step"] = torch.tensor([False, False, True])
    after = env.rand_step(data)["next"]
    assert after["observation"].ravel().tolist() == [1, 1, 2]
    assert after["reward"].ravel().tolist() == [0, 0, 1]
    assert after["done"].ravel().tolist() == [True, False, False]


@pytest.mark.parametrize("ending", [(True, False), (False, True)])
def test_an_env_that_ends_within_a_frame_skip_sits_the_rest_out(serial, ending):
    # Counter raises if it is stepped past its end.
    batch = serial([functools.partial(Counter, length, ending) for length in (1, 5, 6)])
    env = rl.TransformedEnv(to_torchrl(batch), rl.FrameSkipTransform(3))
    data = env.rollout(4, break_when_any_done=False)["next"].apply(lambda x: x[..., 0])
    assert data["observation"].tolist() == [[1, 1, 1, 1], [3, 5, 3, 5], [3, 6, 3, 6]]
    assert data["reward"].tolist() == [[1, 1, 1, 1], [3, 2, 3, 2], [3, 3, 3, 3]]
    done = [[1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 1]]
    assert (
        data["done"].tolist() == data["terminated" if ending[0] else "truncated"].tolist() == done
    )
    with pytest.raises(UsageError, match="env 0 has finished"):
        env.rand_step(env.step_mdp(env.rand_step(env.reset())))


class Arcade(Counter):
    """It stands still after its end, and has lives in a console that cannot be copied."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self):
        super().__init__()
        self.console = types.SimpleNamespace(lock=threading.Lock(), lives=self.lives)

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = (options or {}).get("length") or int(self.np_random.integers(2, 7))
        return result

    def step(self, action):
        ended = self.count == self.length
        return (self.observe(), 0.0, True, False, {}) if ended else super().step(action)

    def lives(self):
        return (self.length - self.count) // 2

    def render(self):
        return np.full((2, 2, 3), self.count, np.uint8)


@pytest.mark.filterwarnings("ignore:The base_env is not a gym env")
@pytest.mark.parametrize(
    "transform",
    [
        lambda: rl.Compose(rl.StepCounter(5), rl.FrameSkipTransform(2), rl.RewardSum()),
        lambda: rl.EndOfLifeTransform(eol_attribute="unwrapped.console.lives"),
        PixelRenderTransform,
    ],
    ids=["frame-skip", "end-of-life", "render"],
)
def test_it_equals_serial_env_under_transforms_that_reach_into_it(serial, transform):
    bases = to_torchrl(serial(Arcade, 2)), serial_env(Arcade, 2)
    bases[1].reset()  # SerialEnv has no attributes before it has started.
    assert_same_rollouts(*(rl.TransformedEnv(base, transform()) for base in bases), 8)


def test_attributes_and_methods_are_those_of_the_envs(batch):
    env = to_torchrl(batch(lambda: gym.wrappers.TimeLimit(Counter(), 9), 2))
    env.rand_step(env.reset())
    assert (env.length, env.add(1, b=2), env.num_workers) == ([3, 3], [4, 4], 2)
    first = env.unwrapped[0]
    env.rand_step(env.reset())
    assert (first.resets, first.add(5)) == (2, 6)
    assert not hasattr(env, "made_up")
    for wrong in (first.step, first.reset, lambda: setattr(first, "length", 1)):
        with pytest.raises(UsageError):
            wrong()
    env.close()
    assert not hasattr(env, "length")


def test_each_env_can_have_its_own_reset_arguments(serial):
    ours, theirs = to_torchrl(serial(Arcade, 2)), serial_env(Arcade, 2)
    for env in (ours, theirs):
        env.reset(list_of_kwargs=[{"seed": 4}, {"options": {"length": 20}}])
    assert ours.length == [env.unwrapped.length for env in theirs._envs]
    with pytest.raises(UsageError, match="list_of_kwargs must be 2 dicts"):
        ours.reset(list_of_kwargs=[{}])


@pytest.mark.parametrize("bound", [2.5, np.inf])
def test_a_spec_for_mps_is_float32_before_it_is_moved(bound):
    layout = Layout(spaces.Box(-bound, bound, (2,), np.float64), "obs")
    for device, dtype in [("mps", torch.float32), ("cpu", torch.float64)]:
        [(_, codec)] = codecs_by_key(layout, "observation", False, torch.device(device))
        spec = codec.spec()
        assert spec.dtype == spec.space.low.dtype == spec.space.high.dtype == dtype
        assert spec.space.high.tolist() == [min(bound, torch.finfo(dtype).max)] * 2


def test_it_feeds_a_collector(batch):
    envs = batch(counters(1, 2, 3))
    collector = Collector(to_torchrl(envs), None, frames_per_batch=9, total_frames=18)
    data = torch.cat([part.clone() for part in collector], 1)
    collector.shutdown()
    before = [[step % length for step in range(6)] for length in (1, 2, 3)]
    assert data["observation"][..., 0].tolist() == before
    assert (data["next", "observation"] == data["observation"] + 1).all()
    assert data["next", "terminated"].sum((1, 2)).tolist() == [6, 3, 2]
    assert len(data["collector", "traj_ids"].unique()) == 11
    with pytest.raises(UsageError, match="closed"):
        envs.reset()


def test_options_hold_for_one_reset(serial):
    env = to_torchrl(serial(Goal, 2))
    assert env.reset(options={"goal": 5})["observation"].tolist() == [[5], [5]]
    assert env.reset()["observation"].tolist() == [[-1], [-1]]


def test_a_transform_and_text(serial):
    def transform(obs):
        return {"pixels": obs["image"].permute(0, 3, 1, 2) / 10, "mission": obs["mission"]}

    batch = serial("MiniGrid-Empty-5x5-v0", 2, array="torch", transform=transform)
    env = to_torchrl(batch)
    env.check_env_specs()
    data = rl.TransformedEnv(env, rl.StepCounter(2)).rollout(5, break_when_any_done=False)
    assert (data["pixels"].shape, data["pixels"].dtype) == ((2, 5, 3, 7, 7), torch.float32)
    assert data[1, 4]["mission"] == "get to the green goal square"


def test_a_lost_life_goes_on_with_the_game(serial):
    env, twin = to_torchrl(serial("atari/Breakout")), serial("atari/Breakout")
    data, lives = env.reset(seed=1), []
    twin.reset([1])
    while len(lives) < 2:
        stepped, data = env.step_and_maybe_reset(data.set("action", torch.tensor([0])))
        step = twin.step([0])
        np.testing.assert_array_equal(stepped["next", "observation"], step.final_obs)
        np.testing.assert_array_equal(data["observation"], step.obs)
        if step.done[0]:
            lives.append(step.info[0]["lives"])
    assert lives == [4, 3]


def test_wrong_actions_and_keys(serial):
    env = to_torchrl(serial(Counter, 3))
    data = env.reset()
    for action, message in [(torch.zeros(3, 5), "one-hot"), (torch.full((3, 2), np.nan), "NaN")]:
        with pytest.raises(UsageError, match=message):
            env.step(data.clone().set("action", action))
    with pytest.raises(UsageError, match="no action"):
        env.step(TensorDict(batch_size=[3]))
    batch = serial(lambda: Sampler(spaces.Dict(reward=BOX), BOX))
    with pytest.raises(UsageError, match="'reward' would stand for two things"):
        to_torchrl(batch)
    assert batch.describe()["autoreset"]


def test_dropping_the_adapter_leaves_the_batch_open(serial):
    batch = serial(Counter, 2)
    to_torchrl(batch).reset()
    gc.collect()
    assert len(batch.reset()) == 2


def test_a_cut_episode_is_truncated_and_marked(serial, tmp_path):
    armed = tmp_path / "armed"
    faulty = functools.partial(Faulty, "raise", "step", armed)
    env = to_torchrl(serial([Counter, faulty], on_fault="restart"))
    env.check_env_specs()
    data = env.step_mdp(env.rand_step(env.reset()))
    armed.touch()
    stepped, data = env.step_and_maybe_reset(env.rand_action(data))
    for key, values in [("fault", [0, 1]), ("truncated", [0, 1]), ("observation", [2, 1])]:
        assert stepped["next", key].ravel().tolist() == values
    assert data["observation"].ravel().tolist() == [2, 0]
    assert not data["fault"].any()
