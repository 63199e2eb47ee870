"""`to_sb3` must give what `DummyVecEnv` over `Monitor`s gives."""

import functools
import os
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
import serving
import torch
from envs import Counter, Faulty, Goal, Sampler
from gymnasium import spaces
from oracle import same
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecEnv,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from envloom import UsageError
from envloom.adapters import to_sb3

BOX = spaces.Box(-1, 1, (3,), np.float32)
DICT = spaces.Dict(image=spaces.Box(0, 255, (2, 2, 3), np.uint8), cell=spaces.Discrete(5))


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


def dummy(factory, count):
    return DummyVecEnv([lambda: Monitor(factory())] * count)


def compare(ours, theirs, steps=60):
    assert ours.observation_space == theirs.observation_space
    theirs.action_space.seed(0)
    episodes = 0
    for seed, options in [(5, [{"goal": i} for i in range(ours.num_envs)]), (None, None)]:
        for envs in (ours, theirs):
            envs.set_options(options)
            if seed is not None:
                envs.seed(seed)
        np.testing.assert_equal(ours.reset(), theirs.reset())
        for _ in range(steps // 2):
            assert ours.unwrapped.reset_infos == theirs.unwrapped.reset_infos
            actions = np.array([theirs.action_space.sample() for _ in range(ours.num_envs)])
            got, wanted = ours.step(actions), theirs.step(actions)
            for info in got[3] + wanted[3]:
                episodes += info.get("episode", {}).pop("t", -1) >= 0
            np.testing.assert_equal(got, wanted)
            assert (got[1].dtype, got[2].dtype) == (wanted[1].dtype, wanted[2].dtype)
    assert episodes


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("space", [BOX, DICT, spaces.Tuple([BOX, spaces.Discrete(2)])])
def test_it_equals_dummy(serial, autoreset, space):
    factory = functools.partial(Sampler, space, spaces.Discrete(3))
    envs = to_sb3(serial(factory, 3, autoreset=autoreset))
    assert isinstance(envs, VecEnv)
    compare(envs, dummy(factory, 3))


@pytest.mark.parametrize("wrap", [VecNormalize, functools.partial(VecFrameStack, n_stack=2)])
def test_it_equals_dummy_under_wrappers(batch, wrap):
    factory = functools.partial(Sampler, BOX, BOX)
    compare(wrap(to_sb3(batch(factory, 3))), wrap(dummy(factory, 3)))


def test_it_equals_dummy_under_the_wrappers_for_pictures(serial):
    def wrap(envs):
        pictures = VecExtractDictObs(envs, "image")
        return VecCheckNan(VecTransposeImage(VecFrameStack(pictures, 2, "last")), True)

    space = spaces.Dict(DICT.spaces | {"image": spaces.Box(0, 255, (8, 8, 3), np.uint8)})
    factory = functools.partial(Sampler, space, BOX)
    compare(wrap(to_sb3(serial(factory, 2))), wrap(dummy(factory, 2)))


def test_a_torch_batch_with_a_transform(serial):
    plain = functools.partial(Sampler, DICT, BOX)

    def factory():
        space = spaces.Box(0, 255, (3, 2, 2), np.uint8)
        return gym.wrappers.TransformObservation(
            plain(), lambda obs: obs["image"].transpose(2, 0, 1), space
        )

    envs = serial(plain, 3, array="torch", transform=lambda obs: obs["image"].permute(0, 3, 1, 2))
    compare(to_sb3(envs), dummy(factory, 3))


@pytest.mark.parametrize(
    ("name", "backend", "learner", "arguments"),
    [
        ("CartPole-v1", "compiled", PPO, {"n_steps": 32, "n_epochs": 2}),
        ("Pendulum-v1", "process", PPO, {"n_steps": 32, "n_epochs": 2}),
        ("Pendulum-v1", "serial", SAC, {"train_freq": 8, "batch_size": 32, "buffer_size": 999}),
    ],
)
def test_learning_ends_with_the_same_weights(build, name, backend, learner, arguments):
    def trained(envs):
        model = learner("MlpPolicy", envs, seed=3, device="cpu", **arguments).learn(384)
        return model.policy.state_dict(), [(e["r"], e["l"]) for e in model.ep_info_buffer]

    limit = {} if name == "CartPole-v1" else {"max_episode_steps": 20}
    weights, episodes = trained(to_sb3(build(name, 4, backend=backend, env_kwargs=limit)))
    expected, expected_episodes = trained(dummy(lambda: gym.make(name, **limit), 4))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert episodes == expected_episodes != []


def test_attributes_and_methods(batch):
    envs = to_sb3(batch(Counter, 3))
    envs.reset()
    envs.set_attr("length", 9, indices=[0, -1])
    assert envs.get_attr("length") == [9, 3, 9]
    assert envs.get_attr("length", np.int64(1)) == [3]
    assert envs.env_method("add", 1, b=2, indices=1) == [3]
    assert not envs.has_attr("made_up")
    envs.set_attr("made_up", 1, 0)
    envs.set_attr("made_up", 2)
    assert envs.get_attr("made_up") == [2, 2, 2]
    with pytest.raises(UsageError, match="no env -4"):
        envs.get_attr("length", -4)
    with pytest.raises(UsageError, match="env_ids"):
        envs.env_method("add", env_ids=[0])


def test_indices_may_repeat_or_be_empty(serial):
    class Tally(Counter):
        def bump(self):
            self.count += 1
            return self.count

    def asked(envs, indices):
        return (
            envs.env_method("bump", indices=indices),
            envs.get_attr("count", indices),
            envs.set_attr("length", 7, indices),
            envs.get_attr("length"),
            envs.env_is_wrapped(ClipRewardEnv, indices),
        )

    ours, theirs = to_sb3(serial(Tally, 3)), dummy(Tally, 3)
    for indices in ([], [0, 2, 0, -1, 0], np.array([1, 1]), range(2)):
        assert asked(ours, indices) == asked(theirs, indices)


@pytest.mark.parametrize("wrappers", [[], [Monitor], [gym.wrappers.RecordEpisodeStatistics]])
@pytest.mark.filterwarnings("ignore:The environment is already wrapped")
def test_it_has_the_methods_of_monitor(serial, wrappers):
    factory = functools.partial(Sampler, BOX, BOX)
    ours, theirs = to_sb3(serial(factory, 2, wrappers=wrappers)), dummy(factory, 2)
    compare(*(VecMonitor(envs) for envs in (ours, theirs)), 30)
    for name in ("get_episode_rewards", "get_episode_lengths", "get_total_steps"):
        assert ours.has_attr(name)
        assert ours.env_method(name, indices=[1, 0, 1]) == theirs.env_method(
            name, indices=[1, 0, 1]
        )
    assert ours.get_attr("total_steps") == [30, 30]
    times, lengths = ours.env_method("get_episode_times"), ours.env_method("get_episode_lengths")
    assert [len(own) for own in times if own == sorted(own)] == list(map(len, lengths))


def test_a_callback_can_clear_monitors_figures(serial):
    factory = functools.partial(Sampler, BOX, BOX)
    ours, theirs = to_sb3(serial(factory, 2)), dummy(factory, 2)
    compare(ours, theirs, 30)
    for envs in (ours, theirs):
        envs.set_attr("episode_returns", [], indices=[1])
        envs.set_attr("total_steps", 3, indices=[0])
    compare(ours, theirs, 30)
    for name in ("episode_returns", "episode_lengths", "total_steps"):
        assert ours.get_attr(name) == theirs.get_attr(name)


def test_has_attr_of_what_cannot_be_pickled(serial):
    def factory():
        env = Counter()
        env.lock = threading.Lock()
        return env

    envs = to_sb3(serial(factory, 2))
    assert envs.has_attr("lock")
    assert envs.has_attr("add")


def test_env_is_wrapped(serial):
    envs = to_sb3(serial([Counter, lambda: ClipRewardEnv(Counter())]))
    assert envs.env_is_wrapped(ClipRewardEnv) == [False, True]
    assert envs.env_is_wrapped(gym.RewardWrapper, [1, 0]) == [True, False]
    assert envs.env_is_wrapped(Monitor) == [True, True]


def test_an_envs_own_monitor_is_left_alone(serial):
    class Cut(gym.Wrapper):
        """Ends an episode at each step and doubles its reward, which Monitor does not see."""

        def step(self, action):
            obs, reward, self.over, _, info = self.env.step(action)
            return obs, 2 * reward, True, False, info

        def reset(self, **kwargs):
            if getattr(self, "over", True):
                return self.env.reset(**kwargs)
            return self.unwrapped.observe(), {}

    envs = to_sb3(serial(Counter, wrappers=[Monitor, Cut]))
    envs.reset()
    infos = [envs.step([0])[3][0] for _ in range(3)]
    assert [info.get("episode", {}).get("r") for info in infos] == [None, None, 3]


def test_reset_drops_a_step_under_way(batch):
    envs = to_sb3(batch(Goal, 2))
    envs.reset()
    envs.step_async(np.zeros(2, int))
    envs.set_options({"goal": 4})
    assert envs.reset().tolist() == [[4], [4]]
    with pytest.raises(UsageError, match="step_async"):
        envs.step_wait()
    envs.set_options([{"goal": 4}])
    with pytest.raises(UsageError, match="a list of 2"):
        envs.reset()


def test_render_and_close(serial):
    batch = serial("CartPole-v1", 2, env_kwargs={"render_mode": "rgb_array"})
    envs = to_sb3(batch)
    envs.reset()
    assert envs.render().shape == (800, 600, 3)
    assert envs.metadata["render_fps"] == 50
    envs.close()
    with pytest.raises(UsageError, match="closed"):
        batch.reset()


def test_envs_that_can_draw_have_the_render_mode_that_make_vec_env_gives(serial):
    ours, theirs = VecNormalize(to_sb3(serial("CartPole-v1", 2))), make_vec_env("CartPole-v1", 2)
    for envs in (ours, theirs):
        envs.seed(0)
        envs.reset()
    assert ours.render_mode == theirs.render_mode == "rgb_array"  # VecVideoRecorder asserts this.
    same(ours.render(), theirs.render())
    same(ours.env_method("render", indices=1), theirs.env_method("render", indices=1))
    assert to_sb3(serial(Counter)).render_mode is None


def test_evaluation_scores_whole_atari_games(serial):
    class Fire:
        def predict(self, obs, **_):
            return np.ones(len(obs), int), None

    envs, twin = to_sb3(serial("atari/SpaceInvaders")), serial("atari/SpaceInvaders")
    envs.seed(0)
    returns, lengths = evaluate_policy(Fire(), envs, 1, return_episode_rewards=True)
    step, lives, clipped = twin.reset([0]), 0, 0
    while not step.episode_over[0]:
        step = twin.step([1])
        lives, clipped = lives + step.done[0], clipped + step.reward[0]
    assert (returns, lengths) == (step.episode_return.tolist(), step.episode_length.tolist())
    assert lives == 3
    assert returns[0] > clipped


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_cut_episode_is_truncated_and_not_scored(serial, tmp_path, autoreset):
    armed = tmp_path / "armed"
    faulty = functools.partial(Faulty, "raise", "step", armed)
    envs = to_sb3(serial(faulty, on_fault="restart", autoreset=autoreset))
    envs.reset()
    envs.step([0])
    armed.touch()
    obs, reward, done, [info] = envs.step([0])
    assert (obs.tolist(), reward.tolist(), done.tolist()) == ([[0]], [0], [True])
    assert "the env broke" in info.pop("fault")
    assert info == {"TimeLimit.truncated": True, "terminal_observation": [1]}


def test_a_served_batch(tmp_path):
    factory = functools.partial(Sampler, BOX, spaces.Discrete(3))
    with serving.running(tmp_path) as server, server.make_vec(factory, 2) as batch:
        envs = VecNormalize(to_sb3(batch))
        compare(envs, VecNormalize(dummy(factory, 2)), 30)
        assert envs.env_is_wrapped(ClipRewardEnv) == [False, False]
        assert envs.env_method("get_total_steps") == [30, 30]


def integer_box_env():
    """A new class each time. It is pickled by value, so that no worker imports this module."""

    class IntegerBox(gym.Env):
        observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        action_space = spaces.Box(-2, 2, (2,), np.int64)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.place = self.np_random.integers(-3, 4, 2)
            return self.place.astype(np.float32), {}

        def step(self, action):
            self.place = self.place + action.astype(np.int64)  # toward zero, unlike np.rint
            far = float(np.abs(self.place).sum())
            return self.place.astype(np.float32), -far, far > 8, False, {"got": action}

    return IntegerBox


def test_ppo_on_an_integer_box_ends_with_the_same_weights(batch):
    def trained(envs):
        model = PPO("MlpPolicy", envs, seed=3, device="cpu", n_steps=32, n_epochs=2).learn(256)
        return model.policy.state_dict()

    ours, theirs = (
        trained(to_sb3(batch(integer_box_env(), 4))),
        trained(dummy(integer_box_env(), 4)),
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_an_integer_box_gets_fractions_as_they_are_and_once(serial):
    envs = to_sb3(serial(integer_box_env(), 2))
    envs.reset()
    actions = np.array([[0.7, -1.6], [1, 2]], np.float32)
    envs.step_async(actions)
    for infos in (envs.step_wait()[3], envs.step(actions)[3]):
        same([info["got"] for info in infos], [actions[0], np.array([1, 2])])
    for bad in ([[0.5, 0], [2.6, 0]], [[0.5, 0], [np.nan, 0]], [[0.5, 0]]):
        with pytest.raises(UsageError):
            envs.step(np.array(bad))
    same(envs.step(np.zeros((2, 2)))[3][0]["got"], np.zeros(2, np.int64))
    with pytest.raises(UsageError, match="whole numbers"):
        envs.batch.step(actions)


@pytest.mark.usefixtures("short_journal")
@pytest.mark.parametrize("has_state", [False, True])
def test_fractions_outlive_a_kill_and_a_checkpoint(build, has_state):
    factory = integer_box_env()
    if has_state:  # then a restore point is taken between an action's arrival and its step
        factory.get_state = lambda env: env.place.tobytes()
        factory.set_state = lambda env, state: setattr(env, "place", np.frombuffer(state, np.int64))
    ours = to_sb3(build(factory, 3, backend="process", on_fault="restart"))
    theirs = dummy(factory, 3)
    for envs in (ours, theirs):
        envs.seed(1)
        envs.reset()
    for count, actions in enumerate(np.random.default_rng(0).uniform(-2, 2, (40, 3, 2))):
        if count in (13, 22):
            os.kill(ours.batch.worker_pids[0], signal.SIGKILL)
        if count == 31:
            ours.batch.load_state_dict(ours.batch.state_dict())
        np.testing.assert_equal(ours.step(actions)[:3], theirs.step(actions)[:3])


def test_a_scalar_that_sb3_cannot_flatten_is_named(serial):
    with pytest.warns(RuntimeWarning, match="a Box of shape .*observation_space="):
        to_sb3(serial("Taxi-v4", 2, transform=lambda obs: obs))
