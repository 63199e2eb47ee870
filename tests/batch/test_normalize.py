"""`normalize=` gives the numbers of SB3's VecNormalize, and keeps the raw ones."""

import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter
from gymnasium import spaces
from learner_envs import Parts
from release_cases import contents

import envloom
from envloom import CheckpointError, Normalize, UsageError
from envloom._batch import builder
from envloom._batch.batch import core_of
from envloom._kernels.scaler import CompiledScaler

SEEDS = [3, 4, 5, 6]
OBSERVATIONS = ("prev_obs", "final_obs", "obs")
close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5)
equal = np.testing.assert_array_equal


class Odd(Counter):
    """At its second step it raises, or gives an infinite observation and reward."""

    def __init__(self, raises=False):
        super().__init__(9)
        self.raises = raises

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if self.count == 2 and self.raises:
            raise ValueError("odd")
        return (obs * np.inf, np.inf, *rest) if self.count == 2 else (obs, reward, *rest)


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial", seed=0, normalize=Normalize())


def play(envs, steps):
    return [envs.step(envs.sample_actions()) for _ in range(steps)]


def vec_normalize(factory, **arguments):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    envs = VecNormalize(DummyVecEnv([factory] * len(SEEDS)), **arguments)
    envs.seed(SEEDS[0])
    return envs


def like_sb3(ours, theirs, steps, pick=lambda obs: obs):
    step, ended = ours.reset(SEEDS), 0
    close(pick(step.obs), pick(theirs.reset()))
    for _ in range(steps):
        seen, actions = pick(step.obs), ours.sample_actions()
        step, (obs, reward, done, infos) = ours.step(actions), theirs.step(np.asarray(actions))
        equal(pick(step.prev_obs), seen)
        close(pick(step.obs), pick(obs))
        close(step.reward, reward)
        close(pick(step.raw.obs), pick(theirs.get_original_obs()))
        close(step.raw.reward, theirs.get_original_reward())
        for i in np.flatnonzero(done):
            close(pick(step.final_obs)[i], pick(infos[i]["terminal_observation"]))
            ended += 1
    assert ended
    return step


@pytest.mark.parametrize(
    ("backend", "array"), [("serial", "numpy"), ("process", "torch"), ("compiled", "jax")]
)
def test_it_gives_the_numbers_of_vec_normalize(build, backend, array):
    ours = build("CartPole-v1", 4, backend=backend, array=array, normalize=Normalize(clip=2))
    theirs = vec_normalize(lambda: gym.make("CartPole-v1"), clip_obs=2, clip_reward=2)
    step = like_sb3(ours, theirs, 50)
    equal(step.episode_return, step.episode_length)
    close(ours.normalizer.obs_mean, theirs.obs_rms.mean)
    close(ours.normalizer.obs_var, theirs.obs_rms.var)
    for name in ("obs", "reward"):
        again = getattr(ours.normalizer, f"normalize_{name}")(getattr(step.raw, name))
        assert (type(again), again.dtype) == (type(step.obs), step.obs.dtype)
        close(again, getattr(step, name))


def test_it_gives_them_on_a_mujoco_kernel_too(serial):
    ours = serial("Hopper-v5", 4)
    assert isinstance(core_of(ours).records.scaler, CompiledScaler)
    like_sb3(ours, vec_normalize(lambda: gym.make("Hopper-v5")), 40)


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize(
    "env", [[Parts] * 12, [Odd, functools.partial(Odd, raises=True), *[Counter] * 10]]
)
def test_the_compiled_form_beside_a_kernel_has_the_same_bits(serial, monkeypatch, env, autoreset):
    def calls():
        settings = Normalize(clip=1.5)
        envs = serial(env, autoreset=autoreset, on_fault="restart", normalize=settings)
        steps, numbers = [envs.reset()], []
        for ids in [None, None, [11, 1, 4], None, [0], None, None]:
            steps.append(envs.step([0] * len(ids or env), ids))
            if not autoreset and steps[-1].done.any():
                steps.append(envs.reset(env_ids=steps[-1].env_id[steps[-1].done]))
            numbers.append(envs.normalizer.state_dict())
        view = serial(env, on_fault="restart", normalize=envs.normalizer.frozen())
        steps += [view.reset(), *play(view, 5)]
        return (
            contents([steps, [step.raw for step in steps]]),
            numbers,
            envs.normalizer.state_dict(),
        )

    expected = calls()
    monkeypatch.setattr(builder, "Scaler", CompiledScaler)
    assert calls() == expected


def test_only_the_listed_keys_are_normalised(serial):
    ours = serial(Parts, 4, normalize=Normalize(["place"], gamma=0.5))
    theirs = vec_normalize(Parts, norm_obs_keys=["place"], gamma=0.5)
    step = like_sb3(ours, theirs, 12, lambda obs: obs["place"])
    equal(step.obs["picture"], step.raw.obs["picture"], strict=True)
    assert list(ours.normalizer.obs_mean) == ["place"]
    assert ours.single_observation_space == Parts.observation_space
    assert contents(ours.normalizer.normalize_obs(step.raw.obs)) == contents(step.obs)
    assert list(serial(Parts).normalizer.obs_var) == ["picture", "place"]


@pytest.mark.parametrize("settings", [{"obs": False}, {"reward": False}])
def test_either_can_be_left_raw(serial, settings):
    envs = serial("CartPole-v1", 2, normalize=Normalize(**settings))
    envs.reset()
    step = play(envs, 3)[-1]
    assert np.array_equal(step.obs, step.raw.obs) == ("obs" in settings)
    assert np.array_equal(step.reward, step.raw.reward) == ("reward" in settings)


@pytest.mark.parametrize(("backend", "autoreset"), [("process", True), ("serial", False)])
def test_partial_calls_count_just_what_is_acted_on(batch, serial, autoreset):
    def calls(envs):
        steps = [envs.reset()]
        for time in range(30):
            ids = [[3, 0], [1], [2, 1, 0], [0, 1, 2, 3]][time % 4]
            if time % 3:
                steps.append(envs.step([0] * len(ids), ids))
            else:
                envs.send([0] * len(ids), ids)
                steps.append(envs.recv())
            if not autoreset and steps[-1].done.any():
                steps.append(envs.reset(env_ids=steps[-1].env_id[steps[-1].done]))
        return steps

    envs = batch(Parts, 4, seed=0, autoreset=autoreset, normalize=Normalize(gamma=0.5))
    steps, plain = calls(envs), calls(serial(Parts, 4, normalize=None, autoreset=autoreset))
    assert contents([step.raw for step in steps]) == contents(plain)
    seen, totals, returns = {}, np.zeros(4), []
    for step in steps:
        for row, i in enumerate(step.env_id):
            if step.episode_length[row]:
                equal(step.prev_obs["place"][row], seen[i])
                returns.append(totals[i] * 0.5 + step.raw.final_obs["place"][row, 0])
                totals[i] = returns[-1] * ~step.done[row]
            seen[i] = step.obs["place"][row]
    equal(envs.observe().obs["place"], [seen[i] for i in range(4)])
    state = envs.normalizer.state_dict()
    acted_on = envloom.Step.concat(step.running for step in plain).obs["place"]
    for name, values in {"obs['place']": acted_on, "return": np.array(returns)}.items():
        assert state[name]["count"] == pytest.approx(len(values) + 1e-4)
        np.testing.assert_allclose(state[name]["mean"], values.mean(0), 1e-5)


def test_copies_of_a_step_keep_both_kinds_of_values(serial):
    envs, plain = (serial(Parts, 3, normalize=x) for x in (Normalize(), None))
    envs.reset(), plain.reset()
    ours, theirs = play(envs, 4), play(plain, 4)
    for use in (
        lambda steps: envloom.Step.concat(steps)[::2].running,
        lambda steps: pickle.loads(pickle.dumps(steps[-1])).to("cpu"),
    ):
        assert contents(use(ours).raw) == contents(use(theirs)) != contents(use(ours))
    with pytest.raises(UsageError, match="normalised"):
        envloom.Step.concat([ours[0], theirs[0]])


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("env", ["CartPole-v1", Parts])
def test_a_rollout_has_what_the_policy_saw_and_the_raw_rows(serial, env, autoreset):
    def collected(**arguments):
        envs = serial(env, 3, autoreset=autoreset, **arguments)
        envs.reset()
        return envloom.rollout(envs, lambda s: envloom.Decision([0] * len(s), obs=s.obs), 14)

    data, plain = collected(), collected(normalize=None)
    stored = pickle.loads(pickle.dumps(data))
    assert contents(data.obs) == contents(data.extras["obs"])
    assert contents(data) == contents(stored)  # which lets both drop their frames
    assert plain.raw is plain
    for raw in (data.raw, stored.raw):
        assert contents(raw.obs_at(raw.done)) == contents(plain.obs_at(plain.done))
        assert contents(raw.as_dict() | {"extras": 0}) == contents(plain.as_dict() | {"extras": 0})
        assert contents([raw.last, raw.action_mask]) == contents([plain.last, plain.action_mask])
    assert contents(data.action_mask) == contents(plain.action_mask)


@pytest.mark.parametrize("env", ["CartPole-v1", Parts])
def test_a_rollout_has_the_numbers_of_its_steps(serial, env):
    envs, other = (serial(env, 3) for _ in range(2))
    envs.reset(), other.reset()
    data = envloom.rollout(envs, lambda step: envs.sample_actions(), 30)
    assert data.done.any()
    for time, step in enumerate(play(other, 30)):
        ours = [data.obs_at(time), data.final_obs_at(time), data.reward[time]]
        assert contents(ours) == contents([step.prev_obs, step.final_obs, step.reward])


def test_overlap_changes_no_number(serial):
    def collected(envs, overlap):
        envs.reset(0)
        data = envloom.rollout(envs, lambda s: s.obs["place"][:, 0] > 0, 9, overlap=overlap)
        return contents([data, data.raw, data.action_mask])

    first, second = (serial(Parts, 4, backend=name, workers=1) for name in ("process", "serial"))
    with pytest.warns(RuntimeWarning, match="overlap=True has no effect"):
        assert collected(first, True) == collected(second, False)
    view = serial(Parts, 4, backend="process", workers=1, normalize=first.normalizer.frozen())
    assert collected(view, True) == collected(view, False)


def test_a_frozen_view_follows_the_statistics_and_never_changes_them(serial):
    envs = serial("CartPole-v1", 4)
    envs.reset()
    with envloom.make("CartPole-v1", normalize=envs.normalizer.frozen()) as env:
        for _ in range(2):
            play(envs, 5)
            before, _, step = envs.normalizer.state_dict(), env.reset(), env.step(0)
            equal(step.obs, envs.normalizer.normalize_obs(step.raw.obs))
            assert step.raw.reward == 1 != step.reward
            assert envs.normalizer.state_dict() == before
        with pytest.raises(UsageError, match="frozen view"):
            env.normalizer.load_state_dict(before)


def test_evaluation_uses_the_statistics_but_does_not_update_them(serial):
    def policy(step):
        equal(step.obs, envs.normalizer.normalize_obs(step.raw.obs))
        return [0] * len(step)

    envs = serial("CartPole-v1", 4)
    envs.reset(), play(envs, 5)
    before = envs.normalizer.state_dict()
    result = envloom.evaluate(envs, policy, 6)
    equal(result.returns, result.lengths)
    assert envs.normalizer.state_dict() == before
    envs.reset()
    assert envs.normalizer.state_dict() != before


def test_splits_view_the_statistics_of_training():
    def made():
        return envloom.make_splits("CartPole-v1", 2, backend="serial", normalize=Normalize())

    def policy(step):
        equal(step.obs, splits.train.normalizer.normalize_obs(step.raw.obs))
        return [0] * len(step)

    with made() as splits, made() as loaded:
        splits.valid.reset(0), splits.train.reset(0), play(splits.train, 5)
        before = splits.train.normalizer.state_dict()
        loaded.load_state_dict(splits.state_dict())
        assert contents(play(loaded.valid, 3)) == contents(play(splits.valid, 3))
        splits.evaluate(policy, 3)
        assert splits.train.normalizer.state_dict() == before == loaded.test.normalizer.state_dict()


def test_a_checkpoint_goes_on_with_the_same_numbers(build, serial):
    envs = serial("CartPole-v1", 4)
    envs.reset(), play(envs, 30)
    state = envs.state_dict()
    loaded = build("CartPole-v1", 4, backend="compiled", normalize=Normalize())
    loaded.load_state_dict(state)
    ours, theirs = ([one.observe(), *play(one, 30)] for one in (envs, loaded))
    assert contents(ours) == contents(theirs)
    assert contents(ours[0].raw) == contents(theirs[0].raw)
    serial("CartPole-v1", 4).load_state_dict(loaded.state_dict())
    for other in (None, Normalize(gamma=0.9), envs.normalizer.frozen()):
        with pytest.raises(CheckpointError, match="normalize"):
            serial("CartPole-v1", 4, normalize=other).load_state_dict(state)


def test_the_statistics_load_into_a_batch_of_any_size(serial):
    envs, other = serial("CartPole-v1", 4), serial("CartPole-v1", 1)
    step = envs.reset()
    state = envs.normalizer.state_dict()
    other.normalizer.load_state_dict(state)
    for wrong, words in (
        (serial("Pendulum-v1").normalizer.state_dict(), r"shape \(3,\), not \(4,\)"),
        ({"obs": state["obs"]}, "no statistics of return"),
        (state | {"return": {"count": 1, "mean": 0, "var": np.nan}}, "out of range"),
        (state | {"obs": 3}, "damaged"),
    ):
        with pytest.raises(CheckpointError, match=words):
            other.normalizer.load_state_dict(wrong)
    equal(other.normalizer.normalize_obs(step.raw.obs), step.obs)


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_cut_row_counts_for_nothing(serial, autoreset):
    factories = [functools.partial(Odd, raises=True), Counter]
    envs = serial(factories, on_fault="restart", autoreset=autoreset)
    envs.reset()
    step = play(envs, 2)[-1]
    assert (step.fault.tolist(), step.reward[0]) == ([True, False], 0)
    equal(step.raw.final_obs, [[1], [2]])
    counts = [round(x["count"]) for x in envs.normalizer.state_dict().values()]
    assert counts == [5, 3]


def test_an_infinity_is_clipped_and_not_counted(serial):
    envs = serial([Odd, functools.partial(Counter, 9)])
    envs.reset()
    second, third = play(envs, 3)[1:]
    assert second.obs[0, 0] == second.reward[0] == 10
    close(envs.normalizer.obs_mean, np.mean([0, 0, 1, 1, 2, 2, 3, 3]), atol=1e-4)
    assert np.isfinite([*third.obs[:, 0], *third.reward]).all()


def test_a_feature_that_is_often_infinite_spoils_no_statistics(serial, monkeypatch):
    class Lidar(Counter):
        observation_space = gym.spaces.Box(0, np.inf, (3,))

        def observe(self):
            near, hits = self.np_random.normal(500, 2), self.np_random.random() < 0.5
            return np.float32([near, near if hits else np.inf, np.inf])

    def statistics():
        envs = serial(Lidar, 16)
        envs.reset()
        assert (play(envs, 100)[-1].obs[:, 2] == 10).all()
        return envs.normalizer.state_dict()

    expected = statistics()
    close(expected["obs"]["mean"], [500, 500, 0], atol=0.3)
    close(expected["obs"]["var"], [4, 4, 1], atol=0.6)
    monkeypatch.setattr(builder, "Scaler", CompiledScaler)
    assert statistics() == expected


def test_the_cast_and_the_transform_come_after(serial):
    step, plain = (
        serial("CartPole-v1", 4, **arguments).reset()
        for arguments in ({"obs_dtype": np.float16, "transform": lambda obs: -obs}, {})
    )
    equal(step.obs, -plain.obs.astype(np.float16), strict=True)


def test_the_sb3_adapter_is_vec_normalize(serial):
    ours = envloom.adapters.to_sb3(serial("CartPole-v1", 4))
    theirs = vec_normalize(lambda: gym.make("CartPole-v1"))
    ours.seed(SEEDS[0])
    close(ours.reset(), theirs.reset())
    for _ in range(12):
        (*got, infos), (*expected, others) = (x.step(np.zeros(4, int)) for x in (ours, theirs))
        for a, b in zip(got, expected, strict=True):
            close(a, b)
        for i in np.flatnonzero(got[2]):
            close(infos[i]["terminal_observation"], others[i]["terminal_observation"])
            assert infos[i]["episode"]["r"] == infos[i]["episode"]["l"]


def test_the_other_adapters_give_normalised_values_in_a_space_that_holds_them(serial):
    settings = Normalize(["place"], clip=3)
    envs = envloom.adapters.to_gymnasium(serial(Parts, 4, normalize=settings))
    assert envs.single_observation_space["place"] == spaces.Box(-3, 3, (2,))
    envs.reset(seed=0)
    for _ in range(8):
        obs, reward, *_ = envs.step(np.zeros(4, int))
        assert obs in envs.observation_space
        close(reward, envs.batch.observe().reward)
    data = envloom.adapters.to_torchrl(serial(Parts, 4, normalize=settings)).rollout(2)
    assert data["next", "place"].abs().max() <= 3 >= data["next", "reward"].max()


@pytest.mark.parametrize(
    ("env", "normalize", "words"),
    [
        (Counter, lambda: True, "must be envloom.Normalize"),
        (Counter, lambda: Normalize(obs="place"), "list of keys"),
        (Counter, lambda: Normalize(clip=0), "clip must be"),
        (Counter, lambda: Normalize(gamma=float("nan")), "gamma must be"),
        (Counter, lambda: Normalize(["place"]), "needs a Dict"),
        (Parts, lambda: Normalize(["room"]), r"that can are \['picture', 'place'\]"),
        ("FrozenLake-v1", Normalize, "obs=False"),
    ],
)
def test_wrong_settings_are_refused(serial, env, normalize, words):
    with pytest.raises(UsageError, match=words):
        serial(env, normalize=normalize())


def test_another_batchs_normalizer_must_be_frozen_and_fit(serial):
    normalizer = serial("CartPole-v1").normalizer
    with pytest.raises(UsageError, match=r"frozen\(\)"):
        serial("CartPole-v1", normalize=normalizer)
    with pytest.raises(UsageError, match=r"is for .*\(4,\).* has .*\(1,\)"):
        serial(Counter, normalize=normalizer.frozen())
    with pytest.raises(UsageError, match="must end with"):
        normalizer.normalize_obs(np.zeros((4, 1)))


def test_a_client_normalises_a_served_batch(server, serial):
    local = serial(Parts, 3)
    with server.make(Parts, 3, seed=0) as served:
        with served.connect(normalize=Normalize()) as envs:
            assert contents(envs.reset()) == contents(local.reset())
            assert contents(play(envs, 6)) == contents(play(local, 6))
        with served.connect(normalize=local.normalizer.frozen()) as envs:
            ours, theirs = envs.observe(), local.observe()
            assert contents([ours.obs, ours.raw]) == contents([theirs.obs, theirs.raw])
