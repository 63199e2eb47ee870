"""`to_gymnasium` must give what `SyncVectorEnv` gives."""

import copy
import functools
import os
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import serving
from envs import Counter, Faulty, Goal, Returns, Sampler
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import envloom
from envloom import UsageError
from envloom.adapters import to_gymnasium

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
modes = pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED], ids=lambda mode: mode.value)
delayed_modes = pytest.mark.parametrize("mode", [NEXT, DISABLED], ids=lambda mode: mode.value)

BOX = spaces.Box(-1, 1, (3,), np.float32)
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 2, 3), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    text=spaces.Text(4),
)


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


def assert_same(ours, theirs):
    """Equal in nesting, dtype and value."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    elif isinstance(theirs, np.ndarray):
        assert (type(ours), ours.dtype, ours.shape) == (np.ndarray, theirs.dtype, theirs.shape)
        if theirs.dtype != object:
            return np.testing.assert_array_equal(ours, theirs)
    elif isinstance(theirs, tuple):
        assert isinstance(ours, tuple)
    else:
        assert ours == theirs
        return None
    for a, b in zip(ours, theirs, strict=True):
        assert_same(a, b)


class Pair:
    """Makes each call on the adapter and on `SyncVectorEnv`, and compares the results."""

    def __init__(self, envs, factory, mode, wrap=lambda envs: envs):
        self.ours = wrap(to_gymnasium(envs, mode))
        self.theirs = wrap(SyncVectorEnv([factory] * envs.num_envs, autoreset_mode=mode))
        self.theirs.action_space.seed(0)
        self.mode = mode

    def __call__(self, method, *args, **kwargs):
        theirs = getattr(self.theirs, method)(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        assert_same(getattr(self.ours, method)(*args, **kwargs), theirs)
        return theirs

    def step(self):
        _, _, terminated, truncated, _ = self("step", self.theirs.action_space.sample())
        return terminated | truncated

    def play(self, steps):
        ends = 0
        for _ in range(steps):
            done = self.step()
            ends += done.sum()
            if self.mode is DISABLED and done.any():
                self("reset", options={"reset_mask": done})
        assert ends


def step_and_reset_at_random(pair, rounds, options):
    """Steps, with every kind of reset in between, most of them just after an episode's end."""
    random, count = np.random.default_rng(0), pair.ours.num_envs
    pair("reset", seed=3)
    for _ in range(rounds):
        done = pair.step()
        while random.random() < (0.5 if done.any() else 0.1):
            seed = [None, None, 7, [None, 5, *[None] * (count - 2)]][random.integers(4)]
            own = dict(options) if random.random() < 0.3 else {}
            mask = random.random(count) < 0.5
            if mask.any() and random.random() < 0.7:
                own["reset_mask"] = mask
            pair("reset", seed=seed, options=own or None)
            done &= ~own.get("reset_mask", np.ones(count, bool))
        if pair.mode is DISABLED and done.any():
            pair("reset", options={"reset_mask": done})


@modes
@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("space", [BOX, NESTED], ids=["box", "nested"])
def test_it_equals_sync_through_every_kind_of_reset(serial, mode, autoreset, space):
    factory = functools.partial(Sampler, space, space)
    step_and_reset_at_random(
        Pair(serial(factory, 4, autoreset=autoreset), factory, mode), 100, {"goal": 2}
    )


@modes
@pytest.mark.parametrize("backend", ["compiled", "process"])
def test_it_equals_sync_on_cartpole(build, mode, backend):
    envs = build("CartPole-v1", 5, backend=backend)
    pair = Pair(envs, functools.partial(gym.make, "CartPole-v1"), mode)
    assert isinstance(pair.ours, gym.vector.VectorEnv)
    for name in ("metadata", "render_mode", "observation_space", "single_action_space"):
        assert getattr(pair.ours, name) == getattr(pair.theirs, name)
    pair("reset", seed=10)
    assert pair.ours.np_random_seed == (10, 11, 12, 13, 14)
    pair.play(40)
    step_and_reset_at_random(pair, 80, {"low": -0.2, "high": 0.2})


@modes
@pytest.mark.parametrize("name", ["Taxi", "Blackjack-v1", "Hopper-v5"])
def test_it_equals_sync_with_real_infos_and_float64_rewards(serial, mode, name):
    factory = functools.partial(gym.make, envloom.list_envs(name)[-1], max_episode_steps=9)
    pair = Pair(serial(factory, 3), factory, mode)
    pair("reset", seed=0)
    pair.play(30)


@delayed_modes
def test_an_ended_env_is_seen_and_changed_before_its_reset(batch, mode):
    pair = Pair(batch(Counter, 2), Counter, mode)
    pair("reset")
    pair("set_attr", "length", [1, 3])
    assert pair.step().tolist() == [True, False]
    assert pair("get_attr", "count") == (1, 1)
    assert pair("call", "add", 1, b=2) == (4, 4)
    assert pair("call", "resets") == (1, 1)
    assert pair("get_attr", "observe")[0] == [1]
    pair("set_attr", "made_up", 5)
    assert pair("get_attr", "made_up") == (5, 5)
    pair("reset")
    assert pair("get_attr", "resets") == (2, 2)
    with pytest.raises(AttributeError, match="missing"):
        pair.ours.get_attr("missing")
    with pytest.raises(UsageError, match="each of the 2 envs, got 3"):
        pair.ours.set_attr("length", [1, 2, 3])
    with pytest.raises(TypeError, match="argument"):
        pair.ours.call("add")


@pytest.mark.parametrize("render_mode", ["ansi", "rgb_array"])
def test_render_shows_the_last_moment_of_an_episode(serial, render_mode):
    factory = functools.partial(gym.make, "FrozenLake-v1", render_mode=render_mode)
    pair = Pair(serial(factory, 2), factory, NEXT)
    pair("reset", seed=0)
    while not pair.step().any():
        pass
    pair("render")


def test_render_needs_no_mode(serial):
    envs = to_gymnasium(serial("CartPole-v1", 2))
    envs.reset()
    assert [frame.shape for frame in envs.render()] == [(400, 600, 3)] * 2


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeObservation,
        wrappers.NormalizeReward,
        wrappers.ClipAction,
        wrappers.FlattenObservation,
        functools.partial(wrappers.DtypeObservation, dtype=np.float64),
    ],
)
def test_vector_wrappers(serial, wrap):
    factory = functools.partial(Sampler, BOX, BOX)
    pair = Pair(serial(factory, 3), factory, NEXT, wrap)
    pair("reset", seed=0)
    pair.play(30)


@modes
def test_episode_statistics(serial, mode):
    inner = to_gymnasium(serial([functools.partial(Counter, k) for k in (2, 5)]), mode)
    envs = wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(inner))
    envs.reset()
    seen = set()
    for _ in range(12):
        _, _, done, _, infos = envs.step([0, 0])
        seen |= {(i, info["episode"]["r"]) for i, info in enumerate(infos) if "episode" in info}
        if mode is DISABLED and done.any():
            envs.reset(options={"reset_mask": done})
    assert seen == {(0, 2), (1, 5)}


def test_a_final_discrete_observation_is_an_int(serial):
    envs = to_gymnasium(serial("Taxi", env_kwargs={"max_episode_steps": 1}), SAME)
    envs.reset()
    assert type(envs.step([0])[4]["final_obs"][0]) is int


def test_options_hold_for_one_reset_and_then_the_batchs_own_apply(serial):
    batch = serial(Goal, 2, env_kwargs={"length": 1})
    batch.set_options([{"goal": 4}, {}])
    envs = to_gymnasium(batch)
    options = {"goal": 9, "reset_mask": np.ones(2, bool)}
    assert envs.reset(options=options)[0].tolist() == [[9], [9]]
    assert list(options) == ["goal", "reset_mask"]
    envs.step([0, 0])
    assert envs.step([0, 0])[0].tolist() == [[4], [-1]]


def test_the_batch_seed_serves_the_first_reset(serial):
    obs, _ = to_gymnasium(serial("CartPole-v1", 2, seed=4)).reset()
    assert_same(obs, serial("CartPole-v1", 2, seed=4).reset().obs)


def test_infos_of_mixed_types_lose_nothing(serial):
    infos = [
        {"x": 1, "y": np.zeros(2), "z": {"a": 1}, "big": 2**70},
        {"x": 2.7, "y": np.zeros(3), "z": "text"},
        {},
    ]
    envs = to_gymnasium(serial([functools.partial(Returns, info=info) for info in infos]))
    envs.reset()
    info = envs.step([0, 0, 0])[4]
    assert (info["x"].tolist(), info["_x"].tolist()) == ([1, 2.7, 0], [True, True, False])
    assert [len(y) for y in info["y"][:2]] == [2, 3]
    assert info["z"].tolist() == [{"a": 1}, "text", None]
    assert info["big"][0] == 2**70


def test_a_wrong_call_moves_nothing(serial):
    envs = to_gymnasium(serial([functools.partial(Counter, k) for k in (1, 5)]))
    with pytest.raises(UsageError, match="reset"):
        envs.step([0, 0])
    with pytest.raises(UsageError, match="has not been reset"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    envs.reset()
    envs.step([0, 0])
    for actions in ([0], [0, 0, 0], 0, [0, 7]):
        with pytest.raises(UsageError, match="action"):
            envs.step(actions)
    for seed in (-1, True, 1.5, [1]):
        with pytest.raises(UsageError, match="seed"):
            envs.reset(seed=seed)
    for mask, error in [
        ([True, False], TypeError),
        (np.array([1, 0]), TypeError),
        (np.array([True]), UsageError),
        (np.array([False, False]), UsageError),
    ]:
        with pytest.raises(error, match="reset_mask"):
            envs.reset(options={"reset_mask": mask})
    assert envs.get_attr("resets") == (1, 1)
    assert envs.step([7, 0])[0].tolist() == [[0], [2]]  # an ended env's action is ignored


def test_disabled_mode_refuses_to_step_an_ended_env(serial):
    envs = to_gymnasium(serial(Counter, 2, env_kwargs={"length": 1}), "Disabled")
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(UsageError, match=r"env 0 has finished.*reset_mask"):
        envs.step([0, 0])


def test_wrong_arguments(serial):
    with pytest.raises(UsageError, match="NextStep"):
        to_gymnasium(serial(Counter), "next")
    with envloom.make(Counter) as env, pytest.raises(UsageError, match="make_vec, got Env"):
        to_gymnasium(env)
    batch = serial(Counter)
    with pytest.raises(UsageError, match=r"must be float32 \(3,\), got float32 \(1,\)"):
        to_gymnasium(batch, observation_space=BOX)
    assert batch.describe()["autoreset"]
    to_gymnasium(batch).close()
    with pytest.raises(UsageError, match="closed"):
        to_gymnasium(batch)


def test_reset_goes_on_after_a_fault(serial, tmp_path):
    armed = tmp_path / "armed"
    envs = to_gymnasium(serial([Counter, functools.partial(Faulty, "raise", "step", armed)]))
    envs.reset()
    armed.touch()
    with pytest.raises(envloom.EnvError, match="env 1"):
        envs.step([0, 0])
    armed.unlink()
    envs.reset()
    assert envs.step([0, 0])[0].tolist() == [[1], [1]]


@modes
@pytest.mark.parametrize("array", ["numpy", "torch", "jax"])
def test_arrays_and_transforms(serial, mode, array):
    def factory():
        space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
        return gym.wrappers.TransformObservation(plain(), lambda obs: obs[:2] * 2, space)

    plain = functools.partial(Sampler, BOX, spaces.Discrete(2))
    for envs, twin in [
        (serial(plain, 3, array=array, transform=lambda obs: obs[:, :2] * 2), factory),
        (serial(plain, 3, array=array), plain),
    ]:
        pair = Pair(envs, twin, mode)
        assert pair.ours.observation_space == pair.theirs.observation_space
        assert pair("reset", seed=0)[0].flags.writeable
        pair.play(15)


def test_the_space_follows_a_cast(serial):
    envs = to_gymnasium(serial(functools.partial(Sampler, NESTED, BOX), 2, obs_dtype="float32"))
    space = envs.single_observation_space
    assert space["image"] == spaces.Box(0, 255, (2, 2, 3), np.float32)
    assert space["parts"][0] == spaces.Box(-1, 1, (), np.float32)
    assert space["text"] == NESTED["text"]
    assert envs.reset()[0] in envs.observation_space
    given = spaces.Discrete(4)
    batch = serial("FrozenLake-v1", 2, transform=lambda cell: cell // 4)
    assert to_gymnasium(batch, observation_space=given).single_observation_space == given
    with pytest.raises(UsageError, match="bfloat16"):
        to_gymnasium(serial(Counter, array="torch", obs_dtype="bfloat16"))


@modes
def test_a_lost_life_goes_on_with_the_game(serial, mode):
    envs = to_gymnasium(serial("atari/Breakout", 1), mode)
    twin = serial("atari/Breakout", 1)
    assert_same(envs.reset(seed=1)[0], twin.reset([1]).obs)
    lives = []
    while len(lives) < 6:
        obs, _, terminated, _, info = envs.step([0])
        step = twin.step([0])
        assert_same(terminated, step.terminated)
        if terminated[0] and mode is not SAME:
            assert_same(obs, step.final_obs)
            with pytest.warns(RuntimeWarning, match="already begun the next"):
                envs.render()
            if mode is NEXT:
                obs, *_, info = envs.step([0])
            else:
                obs, info = envs.reset(options={"reset_mask": terminated})
        assert_same(obs, step.obs)
        if terminated[0]:
            lives.append(info["lives"][0])
    assert lives == [4, 3, 2, 1, 5, 4]
    while not envs.step([0])[2][0]:
        pass
    assert envs.reset()[1]["lives"] == [5]


def test_lives_need_the_batch_to_reset_them(serial):
    with pytest.raises(UsageError, match="every lost life would start a new game"):
        to_gymnasium(serial("atari/Breakout", autoreset=False, env_kwargs={"episodic_life": True}))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving.running(tmp_path_factory.mktemp("server")) as server:
        yield server


@modes
def test_a_served_batch(server, mode):
    factory = functools.partial(Sampler, NESTED, BOX)
    with server.make_vec(factory, 4) as envs:
        pair = Pair(envs, factory, mode)
        step_and_reset_at_random(pair, 20, {})
        while not pair.step().any():
            pass
        if mode is not SAME:
            with pytest.raises(UsageError, match="without these options"):
                pair.ours.reset(options={"goal": 1})
        pair("reset", seed=0, options={"goal": 1})
        pair.play(15)


@modes
def test_a_cut_episode_is_truncated_and_marked(serial, tmp_path, mode):
    armed = tmp_path / "armed"
    faulty = functools.partial(Faulty, "raise", "step", armed)
    envs = to_gymnasium(serial([Counter, faulty], on_fault="restart"), mode)
    envs.reset()
    envs.step([0, 0])
    armed.touch()
    obs, reward, terminated, truncated, info = envs.step([0, 0])
    armed.unlink()
    assert (reward.tolist(), terminated.any(), truncated.tolist()) == ([1, 0], False, [False, True])
    assert (info["final_obs"] if mode is SAME else obs)[1] == [1]
    assert "the env broke" in info.get("final_info", info)["fault"][1]
    if mode is DISABLED:
        envs.reset(options={"reset_mask": truncated})
    assert envs.step([0, 0])[0][1] == [0 if mode is NEXT else 1]


@pytest.mark.needs_linux("workers")
def test_a_killed_worker_changes_nothing(build):
    factory = functools.partial(gym.make, "Taxi", max_episode_steps=4)
    envs = build(factory, 3, on_fault="restart")
    pair = Pair(envs, factory, NEXT)
    pair("reset", seed=0)
    pair.play(9)  # every env now awaits its reset
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    pair.play(12)


@modes
def test_a_checkpoint_at_the_end_of_an_episode(serial, mode):
    factory = functools.partial(gym.make, "CartPole-v1")
    pair = Pair(serial(factory, 3), factory, mode)
    pair("reset", seed=0)
    while not (done := pair.step()).any():
        pass
    state = pair.ours.batch.state_dict()
    pair.ours = to_gymnasium(serial(factory, 3), mode)
    pair.ours.batch.load_state_dict(state)
    if mode is DISABLED:
        pair("reset", options={"reset_mask": done})
    pair.play(40)


def test_the_package_is_light_and_names_a_missing_extra():
    source = """
import sys, envloom
assert not {"torch", "stable_baselines3", "torchrl"} & sys.modules.keys()
for name, module in [("sb3", "stable_baselines3"), ("torchrl", "torchrl")]:
    sys.modules[module] = None
    try:
        getattr(envloom.adapters, "to_" + name)(envloom.make_vec("Taxi"))
    except envloom.UsageError as error:
        assert f"envloom[{name}]" in str(error)
    else:
        sys.exit("no error")
"""
    subprocess.run([sys.executable, "-c", source], check=True)


def test_an_integer_box_gets_fractions_as_from_sync(build):
    factory = functools.partial(Sampler, spaces.Discrete(3), spaces.Box(0, 5, (2,), np.int64))
    ours = to_gymnasium(build(factory, 3, backend="serial"))
    theirs = SyncVectorEnv([factory] * 3)
    np.testing.assert_equal(ours.reset(seed=0), theirs.reset(seed=0))
    for actions in np.random.default_rng(0).uniform(0, 5, (30, 3, 2)):
        np.testing.assert_equal(ours.step(actions), theirs.step(actions))
