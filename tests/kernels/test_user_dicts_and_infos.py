"""A user's kernel with a Dict observation and infos, on every path that it can take."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from conformance import play
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from kernels import Coins, register_coins
from oracle import PlainLoop, derived_seed, fields, played, same
from originals import calls_of
from scripts import kill

import envloom
from envloom import EnvError, UsageError, adapters
from envloom._data.trees import Leaves
from envloom._envs import catalogue
from envloom._kernels import env as kernel_env
from envloom._kernels import families, thread_pool
from envloom._kernels.env import KernelEnv

WAYS = {
    "compiled": {"backend": "compiled", "workers": 1},
    "threads": {"backend": "compiled", "workers": 3},
    "serial": {"backend": "serial"},
    "wrapped": {"backend": "serial", "wrappers": [gym.Wrapper]},
    "no kernels": {"backend": "serial", "kernels": False},
    "interpreted": {"backend": "serial"},
    "workers": {"workers": 2},
}


@pytest.fixture(autouse=True)
def _own_catalogue(monkeypatch):
    monkeypatch.setattr(catalogue, "_registered", dict(catalogue._registered))
    register_coins()


@pytest.fixture(params=WAYS)
def coins(request, build, monkeypatch):
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)
    if request.param == "interpreted":
        for module in (kernel_env, families):
            monkeypatch.setattr(module, "why_no_numba", lambda: "there is none")

    def coins(count, **given):
        envs = build("Coins-v0", count, **WAYS[request.param], **given)
        has_none = request.param in ("no kernels", "interpreted")
        assert envs.describe()["kernel"] == (None if has_none else "Coins-v0")
        return envs

    return coins


def rolled_out(envs):
    return envloom.rollout(envs, lambda step: envs.sample_actions(), 9)


@pytest.mark.parametrize("autoreset", [True, False])
def test_every_field_is_that_of_the_plain_env(coins, autoreset):
    envs = coins(5, seed=3, autoreset=autoreset)
    assert play(envs, PlainLoop(Coins, 5, autoreset), 3, 40) > 30


def test_partial_steps_and_pickles(coins):
    envs, loop = coins(5, seed=0), PlainLoop(Coins, 5, True)
    loop.expect([loop.reset(i, derived_seed(0, i)) for i in range(5)])(envs.reset())
    for turn in range(20):
        ids = [[0, 3], [1, 2, 4], [3], [0, 1, 2, 3, 4]][turn % 4]
        step = pickle.loads(pickle.dumps(envs.step([turn % 3] * len(ids), ids)))
        loop.expect([loop.step(i, turn % 3) for i in ids])(step)
        loop.expect(loop.latest)(envs.observe())


@pytest.mark.parametrize(
    ("trap", "cause"),
    [
        (1, r"in step.*obs\['body'\]\['speed'\]"),
        (2, r"in step.*obs\['body'\]\['heat'\]"),
        (3, r"in reset.*obs\['body'\]\['speed'\]"),
    ],
)
def test_nan_is_found_and_named(coins, trap, cause):
    envs = coins(4)
    envs.reset()
    envs.set_attr("trap", trap, [2])
    with pytest.raises(EnvError, match=f"env 2 .*{cause} must not hold NaN"):
        played(envs, 4)
    unchecked = coins(1, check_nan=False, env_kwargs={"trap": trap})
    observations = unchecked.reset().obs, unchecked.step([0]).final_obs
    assert any(np.isnan(leaf).any() for obs in observations for leaf in obs["body"].values())


@pytest.mark.parametrize("coins", ["compiled", "serial", "interpreted", "workers"], indirect=True)
def test_a_checkpoint_holds_the_info(coins, build, tmp_path):
    first, middle = build("Coins-v0", 3, seed=0, backend="compiled"), coins(3, seed=1)
    first.reset()
    played(first, 2)
    for source, target in ((first, middle), (middle, first)):
        source.save(tmp_path / "saved")
        expected = played(source, 5)
        target.load(tmp_path / "saved")
        same(played(target, 5), expected)


def test_the_info_and_the_time_limit_are_attributes(coins):
    envs = coins(2)
    info = envs.reset().info[1]
    envs.step([0, 0])
    envs.set_attr("info", {**info, "coins": 50}, [1])
    envs.set_attr("_elapsed_steps", 3, [0])
    with pytest.raises(ValueError, match="info must be a dict with the keys"):
        envs.set_attr("info", {"coins": 1})
    step = envs.step([0, 0])
    assert step.truncated.tolist() == [True, False]
    assert envs.get_attr("info")[1]["coins"] == step.info[1]["coins"] == 50 + step.reward[1]


@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("array", ["numpy", "torch", "jax"])
def test_the_leaves_are_ordinary_arrays(build, array, dtype):
    pytest.importorskip(array)
    given = {"seed": 0, "array": array, "obs_dtype": dtype}
    ours = build("Coins-v0", 3, backend="compiled", **given)
    theirs = build(Coins, 3, backend="serial", **given)
    pairs = [(ours.reset(), theirs.reset())]
    pairs += [(ours.step([1, 2, 0]), theirs.step([1, 2, 0])) for _ in range(4)]
    rollouts = rolled_out(ours), rolled_out(theirs)
    for pair in (*pairs, rollouts):
        for name in ("obs", "final_obs", *(() if pair is rollouts else ["prev_obs"])):
            for a, b in zip(*(Leaves(getattr(each, name)) for each in pair), strict=True):
                assert type(a) is type(b)
                assert np.asarray(a).flags.c_contiguous
                same(np.asarray(a), np.asarray(b))


def test_levels_and_a_rollout(build):
    given = {"seed": 0, "levels": range(9)}
    both = (
        build("Coins-v0", 3, backend="compiled", **given),
        build(Coins, 3, backend="serial", **given),
    )
    same(*([fields(envs.reset()), played(envs, 9)] for envs in both))
    ours, theirs = (rolled_out(envs).as_dict() for envs in both)
    for name, value in theirs.items():
        same(*(x.tolist() if "info" in name else x for x in (ours[name], value)), name)


def test_the_gymnasium_adapter(build):
    both = build("Coins-v0", 3, backend="compiled"), build(Coins, 3, backend="serial")
    ours, theirs = map(adapters.to_gymnasium, both)
    same(ours.reset(seed=0), theirs.reset(seed=0))
    for _ in range(9):
        same(ours.step(np.array([2, 1, 0])), theirs.step(np.array([2, 1, 0])))


@pytest.mark.filterwarnings("ignore:.*Casting input")
def test_it_is_a_gymnasium_env():
    check_env(catalogue.resolve("Coins-v0", {}).build(), skip_render_check=True)


@pytest.mark.parametrize(("given", "calls"), [({}, 0), ({"kernels": False}, 30)])
def test_a_runner_steps_its_envs_in_one_call(build, given, calls):
    envs = build("Coins-v0", 3, backend="serial", **given)
    envs.reset()
    with calls_of(KernelEnv.step) as seen:
        played(envs, 10)
    assert len(seen) == calls


def test_a_stuck_kernel_is_caught_by_the_timeout(build):
    envs = build("Coins-v0", 6, timeout=2)
    assert envs.describe()["kernel"] == "Coins-v0"
    envs.reset()
    envs.set_attr("trap", 4, [4])
    with pytest.raises(EnvError, match=r"env 4 .*in step"):
        envs.step([0] * 6)


@pytest.mark.needs_linux("workers")
def test_a_killed_worker_comes_back_exactly(build):
    ours = build("Coins-v0", 4, seed=0, on_fault="restart")
    theirs = build(Coins, 4, seed=0, backend="serial")
    same(fields(ours.reset()), fields(theirs.reset()))
    for worker in (1, 0):
        same(played(ours, 7), played(theirs, 7))
        kill(ours, worker)
    same(played(ours, 7), played(theirs, 7))


def test_a_runner_keeps_the_globals_of_the_first_reset(build, monkeypatch):
    envs = build("Coins-v0", 2, seed=0, backend="serial")
    envs.reset()
    monkeypatch.setattr("kernels.PRIZE", 2.0)
    assert max(step["reward"].max() for step in played(envs, 9)) == 1


@pytest.mark.parametrize("backend", ["compiled", "serial"])
def test_a_state_field_may_be_named_info(build, backend):
    def reset(env, options, rng, obs):
        env.info += 10

    def step(env, action, rng, obs):
        env.info += 1
        obs.only = env.info
        return 0.0, env.info == 17

    space = spaces.Dict(only=spaces.Discrete(99))
    name = register_coins(
        reset=reset, step=step, state={"info": 5}, info=None, observation_space=space
    )
    envs = build(name, 1, backend=backend)
    envs.reset()
    steps = envs.step([0]), envs.step([0])
    assert [step.final_obs["only"].tolist() for step in steps] == [[16], [17]]
    assert (list(steps[1].info), envs.get_attr("info")) == ([{}], [27])


def misspelt_key(env, action, rng, obs):
    obs["cel"] = 1
    return 0.0, False


def misspelt_info(env, action, rng, obs):
    env.info.cions = 1
    return 0.0, False


def drops_a_fraction(env, action, rng, obs):
    obs["cell"] = 0.5
    return 0.0, False


@pytest.mark.parametrize(
    ("step", "message"),
    [(misspelt_key, "'cel'"), (misspelt_info, "'cions'"), (drops_a_fraction, "float64 is stored")],
)
def test_code_that_cannot_be_compiled(step, message):
    with pytest.raises(UsageError, match=f"(?s)cannot compile Coins-v0.*{message}"):
        envloom.make_vec(register_coins(step=step), 2)


def test_a_whole_array_must_have_the_shape_of_its_field(coins):
    envs = coins(2)
    envs.reset()
    envs.set_attr("trap", 5, [1])
    with pytest.raises(EnvError, match=r"env 1 raised in step.*ValueError"):
        envs.step([0, 0])
