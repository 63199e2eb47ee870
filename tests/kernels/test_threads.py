"""The threads back end, whose helpers simulate while the caller's thread resets other envs."""

import copy
import threading

import gymnasium
import mujoco
import numpy as np
import pytest
from originals import Originals

import envloom
from envloom._backends import choice
from envloom._kernels import thread_pool

SHORT = {"max_episode_steps": 11}


@pytest.fixture(autouse=True)
def _always_sharing(monkeypatch, tmp_path):
    """On a busy machine the pool would stop sharing, since that is slower."""
    monkeypatch.setattr(thread_pool, "_SHARED_WINDOW", 10**9)
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file


def helpers():
    return sum(thread.name == "envloom-compiled" for thread in threading.enumerate())


def started(build, name, count=12, workers=2, **same):
    before = helpers()
    envs = build(name, count, backend="threads", workers=workers, **same)
    real = Originals(name, count, **same)
    real.reset(envs)
    real.play(envs, 24)
    assert helpers() == before + workers - 1
    return envs, real


@pytest.mark.parametrize(
    ("name", "count", "workers", "env_kwargs"),
    [
        ("Hopper-v5", 16, 2, {}),
        ("MiniGrid-FourRooms-v0", 20, 2, SHORT),
        ("Ant-v5", 5, 3, SHORT),
        ("InvertedPendulum-v5", 40, 2, {}),
        ("MiniGrid-Dynamic-Obstacles-5x5-v0", 20, 2, {}),
    ],
)
def test_a_batch_equals_the_originals(build, name, count, workers, env_kwargs):
    envs, real = started(build, name, count, workers, env_kwargs=env_kwargs)
    rng, before = np.random.default_rng(0), helpers()
    for _ in range(15):
        real.play(envs, 1)
        real.play(envs, 1, env_ids=rng.permutation(count)[: rng.integers(1, count)].tolist())
    assert real.episodes > count
    envs.close()
    assert helpers() == before - (workers - 1)


@pytest.mark.parametrize("arguments", [{"levels": range(9)}, {"autoreset": False}])
def test_levels_and_manual_resets_give_the_rows_of_the_python_env(build, arguments):
    runs = []
    for own in ({"backend": "threads"}, {"backend": "serial", "kernels": False}):
        envs = build("InvertedPendulum-v5", 20, seed=1, **own, **arguments)
        steps = [envs.reset()]
        for _ in range(40):
            envs.send(envs.sample_actions())
            steps.append(envs.recv())
            if len(finished := steps[-1].env_id[steps[-1].done & ~steps[-1].first]):
                steps.append(envs.reset(env_ids=finished))
        runs.append(envloom.Step.concat(steps).as_dict())
    assert runs[0]["done"].sum() > 40
    np.testing.assert_equal(*runs)


def test_an_edit_is_followed_and_a_checkpoint_moves_to_python_and_back(build, short_journal):
    envs, real = started(build, "Hopper-v5", 4)
    real.set_attr(envs, "frame_skip", 3)
    real.play(envs, 10)
    python = build("Hopper-v5", 4, backend="serial", kernels=False)
    python.load_state_dict(envs.state_dict())
    real.play(python, 10)
    envs.load_state_dict(python.state_dict())
    real.play(envs, 30)


@pytest.mark.parametrize("odd", [0, 7, 11])
def test_an_action_that_the_kernel_declines_is_stepped_once_by_python(build, odd):
    envs, real = started(build, "Swimmer-v5", env_kwargs={"ctrl_cost_weight": 1e-30, **SHORT})
    for _ in range(12):
        real.play(envs, 1, lambda env: np.full(2, 1e18 if env is real.envs[odd] else 1, "f"))
    real.play(envs, 12)


@pytest.mark.parametrize("env_id", [0, 6, 11])
def test_a_fatal_error_on_any_thread_is_the_originals(build, env_id):
    envs, real = started(build, "Swimmer-v5")
    env = real.envs[env_id].unwrapped
    env.model.opt.integrator = 77
    with pytest.raises(mujoco.FatalError) as theirs:
        env.step(np.zeros(2, np.float32))
    envs.set_attr("model", copy.copy(env.model), env_ids=[env_id])
    with pytest.raises(envloom.EnvError, match=f"env {env_id} raised in step") as ours:
        envs.step(envs.sample_actions())
    assert str(theirs.value) in str(ours.value)


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        ("Swimmer-v5", np.zeros(2), "raised in reset.*ValueError"),
        ("InvertedPendulum-v5", np.full(2, np.nan), "returned a bad value in reset.*NaN"),
    ],
)
def test_a_fault_in_a_reset_names_its_env_and_the_batch_can_go_on(build, name, start, cause):
    envs, real = started(build, name, env_kwargs=SHORT)
    envs.set_attr("init_qpos", start, env_ids=[1])
    with pytest.raises(envloom.EnvError, match=f"env 1 {cause}"):
        real.play(envs, 11)
    envs.set_attr("init_qpos", real.envs[1].unwrapped.init_qpos)
    real.reset(envs)
    real.play(envs, 24)


def test_a_warning_in_c_is_counted_as_in_the_original(build):
    envs, real = started(build, "HalfCheetah-v5", 4)
    state = real.envs[0].unwrapped.init_qpos, np.full(9, 1e9)
    envs.call("set_state", *state)
    for env in real.envs:
        env.unwrapped.set_state(*state)
    real.play(envs, 5)
    for ours, env in zip(envs.get_attr("data"), real.envs, strict=True):
        assert ours.warning.number.tolist() == env.unwrapped.data.warning.number.tolist()
        assert ours.warning.number.any()


def test_the_timers_of_other_simulations_go_on_running(build):
    _, real = started(build, "Swimmer-v5", 2)
    assert real.envs[0].unwrapped.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration > 0


@pytest.mark.parametrize(
    ("name", "arguments", "backend"),
    [
        ("Hopper-v5", {}, "threads"),
        ("Hopper-v5", {"workers": 1}, "process"),
        ("Hopper-v5", {"on_fault": "restart"}, "process"),
        ("InvertedDoublePendulum-v5", {}, "process"),
    ],
)
@pytest.mark.needs_linux("workers")
def test_auto_takes_threads_unless_something_asks_for_workers(
    build, monkeypatch, name, arguments, backend
):
    monkeypatch.setattr(choice, "usable_cores", lambda: 2)
    envs = build(name, 2, **{"workers": None} | arguments)
    assert envs.describe()["backend"] == backend


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("Hopper-v5", {"timeout": 9}, 'timeout needs backend="process"'),
        ("Hopper-v5", {"on_fault": "restart"}, "has no workers"),
        ("Hopper-v5", {"wrappers": [gymnasium.Wrapper]}, "with no wrappers"),
        ("Hopper-v5", {"kernels": False}, "has a kernel"),
        ("LunarLander-v3", {}, "has a kernel"),
        ("Blackjack-v1", {}, "no kernel for Blackjack"),
        ("BabyAI-GoToObjS4-v0", {}, "only a part"),
    ],
)
def test_what_threads_cannot_run_is_refused(build, name, arguments, reason):
    with pytest.raises(envloom.UsageError, match=reason):
        build(name, 2, backend="threads", **arguments)
