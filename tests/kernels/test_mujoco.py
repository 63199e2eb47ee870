"""The MuJoCo kernels against Gymnasium's own envs, in every bit."""

import copy
import gc
import weakref
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import originals
import pytest
from gymnasium.envs.mujoco import MujocoEnv, ant_v5, humanoid_v5
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.wrappers import ClipAction, NormalizeReward, RecordEpisodeStatistics
from originals import Originals, calls_of

import envloom
from envloom._kernels import exact, families
from envloom._kernels.kernel_step import KernelStep

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

NAMES = "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum"
IDS = [f"{n}-v{v}" for n in f"{NAMES} Pusher Reacher Swimmer Walker2d".split() for v in (4, 5)]
SHORT = {"max_episode_steps": 25}
SHOWN = {"exclude_current_positions_from_observation": False}
ASSETS = Path(ant_v5.__file__).parent / "assets"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warnings to a file


@pytest.fixture
def any_id(monkeypatch):
    monkeypatch.setattr(mujoco, "__version__", "2.3.7")  # or Pusher-v4 refuses to be made


def assert_same_results(name, steps, **kwargs):
    """Compares single steps, whose types a wrapper would see, on envs that go on past their end."""
    env, twin = (gymnasium.make(name, **kwargs).unwrapped for _ in range(2))
    single, seen = KernelStep(families.find(twin)).step, []
    env.reset(seed=1), twin.reset(seed=1), env.action_space.seed(1)
    for _ in range(steps):
        action = 1.5 * env.action_space.sample()
        theirs, ours = env.step(action), single(twin, action)
        assert list(ours[4]) == list(theirs[4])
        for a, b in zip(*([*x[:4], *x[4].values()] for x in (ours, theirs)), strict=True):
            assert type(a) is type(b)
            originals.assert_same_bits(a, b)
        seen.append(theirs)
    return seen


def started(build, name, count=2, **same):
    """A batch whose kernel has taken over, and the real envs at the same point."""
    envs, real = build(name, count, backend="serial", **same), Originals(name, count, **same)
    real.reset(envs)
    real.play(envs, 20)
    return envs, real


def play_by_kernel(envs, real, steps):
    with calls_of(MujocoEnv.do_simulation) as calls:
        real.play(envs, steps)
    assert len(calls) == steps * len(real.envs)  # those of the real envs


@pytest.mark.parametrize("name", IDS)
def test_a_held_batch_equals_the_originals(name, any_id):
    assert originals.check(name, 55, env_kwargs=SHORT) >= 4


@pytest.mark.parametrize("name", IDS)
def test_a_single_step_gives_the_originals_types(name, any_id):
    assert_same_results(name, 40)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Ant-v4", {"use_contact_forces": True, "healthy_z_range": [0.5, 0.7], **SHOWN}),
        ("Ant-v5", {"main_body": "aux_1", "contact_force_range": np.array([-0.3, 7]), **SHOWN}),
        ("Ant-v5", {"healthy_reward": -2, "include_cfrc_ext_in_observation": False}),
        ("HalfCheetah-v5", {"ctrl_cost_weight": np.float64(0.37), "frame_skip": 3, **SHOWN}),
        ("Hopper-v4", {"terminate_when_unhealthy": False, "healthy_reward": -1.5}),
        ("Hopper-v5", {"healthy_reward": 3, "healthy_state_range": (-2, 2), **SHOWN}),
        ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": (0.1, 0.2)}),
        ("HumanoidStandup-v5", {"impact_cost_weight": 1e-3, "ctrl_cost_weight": 2, **SHOWN}),
        ("InvertedDoublePendulum-v5", {"healthy_reward": -3}),
        ("Pusher-v5", {"reward_near_weight": 0, "reward_control_weight": np.float32(0.3)}),
        ("Reacher-v5", {"reward_dist_weight": 0.7, "reward_control_weight": np.int64(3)}),
        ("Swimmer-v4", {"forward_reward_weight": -1.1, "ctrl_cost_weight": 0, **SHOWN}),
        ("Walker2d-v5", {"healthy_reward": np.float32(0.1), "healthy_angle_range": (-0.1, 0.1)}),
    ],
)
def test_env_kwargs_are_followed(name, kwargs):
    assert_same_results(name, 40, **kwargs)
    originals.check(name, 20, env_kwargs=kwargs)


def test_another_xml_file_may_have_other_sizes(tmp_path):
    limb = (
        '<body pos="{x} 0 -0.4"><joint name="j{n}" range="-30 30"/><geom size="0.04"/></body>'
    ).format
    limbs = "".join(limb(x=n / 10 - 2, n=n) for n in range(40))
    motors = "".join(f'<motor joint="j{n}" ctrlrange="-1 1"/>' for n in range(40))
    text = (ASSETS / "ant.xml").read_text().replace("<actuator>", f"<actuator>{motors}")
    root = '<body name="front_left_leg"'
    (tmp_path / "centipede.xml").write_text(text.replace(root, limbs + root))
    kwargs = {"xml_file": str(tmp_path / "centipede.xml"), "contact_force_range": (-50, 50)}
    seen = assert_same_results("Ant-v5", 12, **kwargs)
    assert len(seen[-1][0]) > 400
    assert any(info["reward_contact"] for *_, info in seen)
    originals.check("Ant-v5", 10, env_kwargs=kwargs)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_are_added_in_numpys_order(dtype):
    rng, stack = np.random.default_rng(0), np.zeros(exact.STACK_SIZE)
    for size in [*range(20), 127, 128, 129, 250, 257, 1031, 4100]:
        values = rng.lognormal(0, 3, size).astype(dtype)
        assert exact.pairwise_sum(values.astype(float), stack, dtype is np.float32) == values.sum()


def test_the_capped_impact_of_standup_v4_is_an_int_as_in_the_original(build):
    envs, real = started(build, "HumanoidStandup-v4")
    qpos, qvel = real.envs[0].unwrapped.init_qpos, np.eye(23)[2] * -60
    envs.call("set_state", qpos, qvel)
    for env in real.envs:
        env.unwrapped.set_state(qpos, qvel)
    with calls_of(MujocoEnv.do_simulation) as calls:
        step = envs.step(np.zeros((2, 17), np.float32))
    expected = real.envs[0].step(np.zeros(17, np.float32))[4]["reward_impact"]
    assert not calls
    assert repr(step.info[0]["reward_impact"]) == repr(expected) == "-10"


class Randomised(gymnasium.Wrapper):
    """Changes something else about its env before each step."""

    count = 0

    def step(self, action):
        env, self.count = self.unwrapped, self.count + 1
        scale = 1 + self.count % 7 / 100
        match self.count % 8:
            case 0:
                env.model.body_mass[1] *= scale
            case 1:
                env.model.opt.timestep = 0.002 * scale
            case 2:
                env._ctrl_cost_weight = 0.3 * scale
            case 3:
                env.frame_skip = 2 + self.count % 3
            case 4:
                env.model, env.data = copy.copy(env.model), copy.copy(env.data)
                gc.collect(0)
            case 5:
                env._healthy_z_range = [0.7, 9.0]
            case 6:
                env._healthy_z_range[0] = 0.5 + self.count % 3 / 2
            case 7:
                env.init_qpos[1] *= scale
                env.data.xfrc_applied[1, 0] = 10 * scale
        return self.env.step(action)


@pytest.mark.parametrize("name", ["Hopper-v5", "Humanoid-v5"])
def test_a_wrapper_may_change_the_model_and_the_parameters(build, name):
    envs, real = started(build, name, wrappers=[Randomised])
    play_by_kernel(envs, real, 40)
    assert real.episodes


def test_the_usual_wrappers_keep_the_kernel_at_every_step(build):
    wrappers = [RecordEpisodeStatistics, ClipAction, NormalizeReward]
    envs, real = started(build, "HalfCheetah-v5", env_kwargs=SHORT, wrappers=wrappers)
    play_by_kernel(envs, real, 60)


def test_a_held_env_follows_set_attr(build):
    envs, real = started(build, "Walker2d-v5")
    model = copy.copy(real.envs[0].unwrapped.model)
    model.opt.gravity[2], model.opt.timestep = -3, 0.003
    for name, value in [("model", model), ("_forward_reward_weight", 2.5), ("frame_skip", 2)]:
        real.set_attr(envs, name, value)
        play_by_kernel(envs, real, 10)


@pytest.mark.parametrize("wrappers", [[], [ClipAction]])
@pytest.mark.parametrize(
    ("name", "value"),
    [("_ctrl_cost_weight", np.float64(0.001)), ("_terminate_when_unhealthy", np.True_)],
)
def test_a_parameter_of_another_type_gives_the_originals_results(build, wrappers, name, value):
    envs, real = started(build, "Hopper-v5", wrappers=wrappers)
    real.set_attr(envs, name, value)
    real.play(envs, 30)


@pytest.mark.parametrize("same", [{}, {"wrappers": [RecordEpisodeStatistics]}])
def test_a_checkpoint_moves_between_kernel_and_python(short_journal, same):
    originals.check_checkpoints("Ant-v5", 14, env_kwargs=SHORT, **same)


@pytest.mark.parametrize("name", ["Hopper-v4", "Walker2d-v5", "Humanoid-v5", "InvertedPendulum-v5"])
def test_envs_that_fall_soon_are_reset_by_the_kernel(build, name):
    envs, real = started(build, name, env_kwargs={"max_episode_steps": 4})
    real.set_attr(envs, "_reset_noise_scale", 0.03)
    real.set_attr(envs, "init_qvel", real.envs[0].unwrapped.init_qvel + 0.1)
    before = real.episodes
    with calls_of(MujocoEnv.reset) as calls:
        real.play(envs, 20)
    assert len(calls) == real.episodes - before >= 10  # those of the real envs
    real.set_attr(envs, "init_qvel", real.envs[0].unwrapped.init_qvel.astype(np.float32))
    real.play(envs, 30)


@pytest.mark.needs_linux("workers")
def test_a_killed_worker_changes_nothing(short_journal):
    originals.check_killed_worker("Hopper-v5", 20)


@pytest.mark.parametrize("wrappers", [[], [RecordEpisodeStatistics]])
def test_a_simulation_that_blows_up_warns_and_starts_over_as_the_original(build, wrappers):
    envs, real = started(build, "HalfCheetah-v5", 1, wrappers=wrappers)
    state, warnings = (real.envs[0].unwrapped.init_qpos, np.full(9, 1e9)), []
    envs.call("set_state", *state), real.envs[0].unwrapped.set_state(*state)
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(warnings.append)
    try:
        play_by_kernel(envs, real, 5)
    finally:
        mujoco.set_mju_user_warning(before)
    assert "unstable" in warnings[0]
    assert warnings[::2] == warnings[1::2]


def test_a_huge_action_is_left_to_the_original_and_its_warning(build):
    envs, real = started(build, "Swimmer-v5", env_kwargs={"ctrl_cost_weight": 1e-30})
    real.play(envs, 2, lambda env: np.full(2, 1e18, np.float32))
    with pytest.warns(RuntimeWarning, match="overflow"):
        envs.step(np.full((2, 2), 1e30, np.float32))


@pytest.mark.parametrize("wrappers", [[], [ClipAction]])
def test_a_fatal_error_is_a_fault_and_not_the_end_of_the_process(build, wrappers):
    envs, real = started(build, "Swimmer-v5", wrappers=wrappers)
    model = copy.copy(real.envs[0].unwrapped.model)
    model.opt.integrator = 77
    envs.set_attr("model", model, env_ids=[1])
    fault = pytest.raises(envloom.EnvError, match=r"env 1 raised in step.*FatalError.*integrator")
    with calls_of(MujocoEnv.do_simulation) as calls, fault:
        envs.step(envs.sample_actions())
    assert not calls


def test_a_callback_runs_and_may_raise(build):
    envs, real = started(build, "Swimmer-v5")

    def push(model, data):
        data.qfrc_applied[0], model.opt.timestep = data.time, 0.01 + data.time / 1000

    try:
        mujoco.set_mjcb_control(push)
        play_by_kernel(envs, real, 5)
        with pytest.raises(families.Unsupported, match="mjcb_control is set"):
            families.find(real.envs[0])
        mujoco.set_mjcb_control(lambda model, data: 1 / 0)
        with pytest.raises(envloom.EnvError, match=r"env 0 raised in step.*ZeroDivisionError"):
            envs.step(envs.sample_actions())
    finally:
        mujoco.set_mjcb_control(None)


class Heavier(HopperEnv):
    def reset_model(self):
        self.model.body_mass[1] = self.np_random.uniform(3, 5)
        return super().reset_model()


class Thrifty(HopperEnv):
    def control_cost(self, action):
        return 0.0


class Scheduled(HopperEnv):
    _healthy_reward = property(lambda self: self.data.time, lambda self, value: None)


class Own(MujocoEnv):
    step, reset_model = HopperEnv.step, lambda self: np.zeros(1)

    def __init__(self):
        super().__init__("hopper.xml", 4, gymnasium.spaces.Box(0, 1, (1,), float))


def test_a_subclass_that_changes_only_the_reset_keeps_the_kernel(build, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Heavier-v0", Heavier)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    envs, real = started(build, spec.id)
    play_by_kernel(envs, real, 60)
    assert real.episodes


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (Thrifty, "Thrifty has its own control_cost"),
        (Scheduled, "Scheduled has its own _healthy_reward"),
        (Own, "no kernel for Own"),
        (lambda: HopperEnv(healthy_z_range=(0.7, None)), "_healthy_z_range must be"),
    ],
)
def test_describe_says_why_there_is_no_kernel(build, factory, reason):
    assert reason in build(factory, 1, backend="serial").describe()["kernel_reason"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(MujocoEnv, "do_simulation"), (humanoid_v5, "mass_center"), (mujoco, "mj_step")],
)
def test_a_patched_function_gets_no_kernel(build, monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: original(*args, **kwargs))
    assert "patched" in build("Humanoid-v5", 1, backend="serial").describe()["kernel_reason"]


def test_the_kernel_keeps_no_env_or_model_alive():
    env = HopperEnv()
    families.find(env)
    references = [weakref.ref(env), weakref.ref(env.model)]
    del env
    gc.collect()
    assert [reference() for reference in references] == [None, None]
