"""Kernels that users write: their faults, their declaration, and the cache."""

import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from kernels import register_walk, walk_reset, walk_step
from scripts import output_of

import envloom
from envloom import EnvError, UsageError, compiled
from envloom._data import rows
from envloom._envs import catalogue
from envloom._kernels import jit, loop, thread_pool
from envloom._runner import watchdog


@pytest.fixture(autouse=True)
def _own_catalogue(monkeypatch):
    monkeypatch.setattr(catalogue, "_registered", dict(catalogue._registered))


@pytest.fixture
def walk(build):
    return lambda count, **given: build(register_walk(), count, **{"backend": "compiled", **given})


def test_it_draws_what_numpy_draws(walk):
    step = walk(3, seed=[4, 5, 2**70]).reset()
    for obs, seed in zip(step.obs, (4, 5, 2**70), strict=True):
        rng = np.random.default_rng(seed)
        rng.integers(2, 9)
        assert obs.tolist() == [[rng.normal(), rng.random()], [0, 0]]


def test_params_options_and_the_time_limit(walk):
    envs = walk(2, seed=[0, 0], env_kwargs={"pace": 0, "max_episode_steps": 2})
    assert envs.describe()["time_limit"] == 2
    assert envloom.list_envs("Walk-v0", tag="compiled") == ["Walk-v0"]
    envs.set_attr("pace", 3, [1])
    start = envs.reset(options={"goal": 8}).obs[:, 0, 0]
    envs.set_options({"goal": -8})
    first, second = (envs.step([[2, 0, 0]] * 2) for _ in range(2))
    assert (first.obs[:, 0, 0] == start).tolist() == [True, False]
    assert second.episode_return[0] == 2 * (8 - start[0])
    assert second.truncated.all()
    assert (envs.get_attr("goal"), envs.get_attr("pace")) == ([-8.0, -8.0], [0.0, 3.0])
    with pytest.raises(ValueError, match="trap"):
        envs.set_attr("trap", 0.5)
    with pytest.raises(EnvError, match=r"env 0 raised in reset.*no option 'gaol'"):
        envs.reset(options={"gaol": 1})
    with pytest.raises(EnvError, match=r"constructor.*no params \['size'\]"):
        walk(1, env_kwargs={"size": 1})


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_is_a_gymnasium_env_that_takes_wrappers(walk):
    check_env(catalogue.resolve(register_walk(), {}).build(), skip_render_check=True)
    wrapped = walk(2, seed=0, backend="serial", wrappers=[gym.wrappers.FlattenObservation])
    assert wrapped.reset().obs.tolist() == walk(2, seed=0).reset().obs.reshape(2, 4).tolist()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("trap", "cause"),
    [
        (1, "raised in step.*KeyError: 'sprung'"),
        (2, "bad value in step.*obs must not hold NaN"),
        (3, "raised in step.*IndexError"),
        (4, "bad value in step.*reward must not be NaN"),
        (5, "bad value in step.*reward overflows float32"),
    ],
)
def test_a_fault_names_its_env_and_a_reset_mends_it(walk, monkeypatch, trap, cause, threads):
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)
    envs, sound = walk(3000, workers=threads), walk(3000, workers=1)
    actions = np.ones((3000, 3), np.int8)
    for env_id in (2100, 7):
        envs.reset()
        for _ in range(12):
            envs.step(actions)
        envs.set_attr("trap", trap, [env_id])
        with pytest.raises(EnvError, match=f"env {env_id} .*{cause}"):
            envs.step(actions)
        envs.set_attr("trap", 0, [env_id])
    for each in (envs, sound):
        each.set_attr("np_random", np.random.default_rng(0), [2100])
        each.reset()
    for _ in range(20):
        assert envs.step(actions).obs[2100].tolist() == sound.step(actions).obs[2100].tolist()


def test_a_worker_compiles_before_the_timeout_counts():
    recipe = catalogue.resolve(register_walk(step=misspelt), {})
    with pytest.raises(UsageError, match="cannot compile"):
        recipe.load()


def test_a_slow_kernel_is_named_in_a_warning(build, monkeypatch):
    def reset(env, options, rng, obs):
        obs[0] = 1

    def step(env, action, rng, obs):
        for _ in range(action * 100_000_000):
            env.sum += rng.random()
        obs[0] = action + 1
        return 0, False

    monkeypatch.setattr(watchdog, "WARN_AFTER", 0.02)
    space = {"observation_space": spaces.Discrete(3), "action_space": spaces.Discrete(2)}
    compiled.register("Slow", reset=reset, step=step, state={"sum": 0.0}, **space)
    envs = build("Slow", 2, backend="compiled")
    assert envs.reset().obs.tolist() == [1, 1]
    with pytest.warns(RuntimeWarning, match=r"env 1 has spent over 0.02 s in step"):
        assert envs.step([0, 1]).obs.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda env, action: 0}, r"step\(env, action, rng, obs\)"),
        ({"reset": print}, "reset must be a plain function"),
        ({"observation_space": spaces.Tuple([spaces.Discrete(2)])}, 'Dict.*backend="process"'),
        ({"observation_space": spaces.Dict(a=spaces.Text(2))}, r"observation_space\['a'\] must be"),
        ({"observation_space": spaces.Dict()}, "one or more keys"),
        ({"observation_space": spaces.Dict({1: spaces.Discrete(2)})}, r"each a str.*got \[1\]"),
        ({"action_space": spaces.Dict(a=spaces.Discrete(2))}, "action_space must be"),
        ({"info": ["x"]}, "info must be a dict"),
        ({"info": {"x": "text"}}, r"info\['x'\]"),
        ({"info": {"x": {"y": 0}}}, r"info\['x'\]"),
        ({"info": {"_x": 0}}, "'_x', which is taken"),
        ({"info": {"x": 0}, "state": {"info": 0}}, "'info', which is taken"),
        ({"action_space": spaces.Box(0, 1, (1,), np.float16)}, "action_space must be"),
        ({"state": ["x"]}, "state must be a dict"),
        ({"state": {"x": "text"}}, r"state\['x'\]"),
        ({"state": {"x y": 0}}, "identifier"),
        ({"state": {"step": 0}}, "'step', which is taken"),
        ({"params": {"goal": 0}}, "'goal', which is taken"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"render": "yes"}, "render must be"),
        ({"render_fps": 0}, "render_fps"),
        ({"name": "CartPole-v1"}, "already a Gymnasium id"),
    ],
)
def test_a_wrong_declaration(changes, message):
    with pytest.raises(UsageError, match=message):
        register_walk(**changes)


def misspelt(env, action, rng, obs):
    return env.gaol, False


def writes_to_the_action(env, action, rng, obs):
    action[0] = 1
    return 0.0, False


def returns_four_values(env, action, rng, obs):
    return obs, 0.0, False, False


def drops_a_fraction(env, action, rng, obs):
    env.size += env.pace
    return 0.0, False


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (misspelt, "gaol"),
        (writes_to_the_action, "readonly"),
        (returns_four_values, r"\(reward, terminated\)"),
        (
            drops_a_fraction,
            r"float64 is stored where the type is int64.*env.size \+= env.pace",
        ),
    ],
)
def test_code_that_cannot_be_compiled(step, message):
    with pytest.raises(UsageError, match=f"(?s)cannot compile Walk-v0.*{message}"):
        envloom.make_vec(register_walk(step=step), 2)


def digest(step, **changes):
    name = register_walk(step=step, reset=walk_reset, **changes)
    linker = jit._Linker(jit._as_module(catalogue.factories()[name].envloom_kernel))
    linker.link(loop.run)
    return linker.finish() if linker.complete else None


def test_whatever_changes_the_code_changes_its_digest():
    def version(factor="2.0", drag=0.1, table=(1, 2), closed=1, setting=0, default=0):
        config = types.ModuleType("config")
        config.SETTING = setting
        scope = {"__name__": "mine", "DRAG": drag, "TABLE": np.array(table), "config": config}
        source = f"""
def helper(x, y={default}): return x * {factor} * DRAG + TABLE[0] + config.SETTING + y
def around(closed): return lambda env, action, rng, obs: (helper(closed), False)"""
        exec(source, scope)
        return scope["around"](closed)

    changes = [{}, {"factor": "2"}, {"drag": 0.2}, {"table": (1, 3)}, {"closed": 2}]
    changes += [{"setting": 1}, {"default": 1}]
    digests = [digest(version(**change)) for change in changes]
    digests.append(digest(version(), params={"pace": 1, "trap": 0}))
    digests.append(digest(version(), observation_space=spaces.Box(0, 1, (2, 3))))
    assert None not in digests
    assert len(set(digests)) == len(digests)
    assert digest(version()) == digests[0]
    assert digest(version(drag=object())) is None


def test_the_digest_covers_the_episode_rule(monkeypatch):
    digests = {digest(walk_step)}
    monkeypatch.setattr(rows, "OVER", 32)
    digests.add(digest(walk_step))
    monkeypatch.setattr(loop, "end_flags", lambda terminated, truncated, game_over, autoreset: 0)
    digests.add(digest(walk_step))
    assert len(digests - {None}) == 3


@pytest.mark.filterwarnings("error")
def test_global_arrays_are_read_when_the_batch_is_built(build):
    def batch():
        large, strided = np.arange(300_000.0), (np.arange(9.0)[::2],)

        def step(env, action, rng, obs):
            return large[1000 + action[0]] + strided[0][action[0]], False

        envs = build(register_walk(step=step), 1, backend="compiled")
        large[:] = strided[0][:] = -5
        return envs

    for envs in (batch(), batch()):
        envs.reset()
        assert envs.step([[1, 0, 0]]).reward.tolist() == [1003]


def test_a_second_start_compiles_nothing(tmp_path):
    source = f"""
        import os
        os.environ["NUMBA_CACHE_DIR"] = {str(tmp_path / "cache")!r}
        import envloom, gymnasium
        from numba.core import event

        def reset(env, options, rng, obs):
            pass

        def step(env, action, rng, obs):
            return 7.0, False

        space = gymnasium.spaces.Discrete(2)
        spaces = dict(observation_space=space, action_space=space)
        envloom.compiled.register("Mine", reset=reset, step=step, state={{}}, **spaces)
        with event.install_recorder("numba:compile") as compiled, envloom.make("Mine") as env:
            env.reset()
            print(env.step(0).reward, bool(compiled.buffer))
    """
    assert output_of(tmp_path, source) == "7.0 True"
    assert output_of(tmp_path, source) == "7.0 False"
    [saved] = (tmp_path / "cache").rglob("*.nbc")
    saved.write_bytes(saved.read_bytes()[:99])
    assert output_of(tmp_path, source) == "7.0 True"
    assert saved.stat().st_size > 99
