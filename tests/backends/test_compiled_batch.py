"""When "auto" takes the compiled back end, and what it does beyond stepping and resetting.

Most tests make the same calls on a compiled batch and on a serial one, and compare the results.
"""

import ctypes
import dataclasses
import functools
import gc
import logging
import os
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, pendulum
from kernels import register_walk
from oracle import same
from originals import calls_of
from scripts import output_of

import envloom
from envloom import CheckpointError, EnvError, UsageError
from envloom._backends.compiled import resets
from envloom._backends.compiled.levels import CompiledLevels
from envloom._backends.compiled.reference_envs import ReferenceEnvs
from envloom._data.levels import LevelDraws
from envloom._data.rows import FIRST
from envloom._envs import catalogue
from envloom._kernels import thread_pool
from envloom._kernels.classic import STOCK
from envloom._util import plain

SHORT = {"max_episode_steps": 9}
NARROW = {"low": -0.01, "high": 0.02, "x_init": 0.3}


@pytest.fixture(autouse=True)
def _own_catalogue(monkeypatch):
    monkeypatch.setattr(catalogue, "_registered", dict(catalogue._registered))


@pytest.fixture
def auto(build):
    return functools.partial(build, workers=None)


@pytest.fixture
def pair(auto):
    """A batch that "auto" has compiled, and the same on the serial back end."""

    def pair(env="CartPole-v1", num_envs=4, **arguments):
        arguments = {"seed": 5, "env_kwargs": SHORT, **arguments}
        both = auto(env, num_envs, **arguments), auto(env, num_envs, backend="serial", **arguments)
        assert backend_of(both[0]) == "compiled"
        return both

    return pair


def backend_of(envs):
    return envs.describe()["backend"]


def on_both(both, method, *args, **kwargs):
    ours, theirs = (getattr(envs, method)(*args, **kwargs) for envs in both)
    if isinstance(ours, envloom.Step):
        same(ours.running.as_dict(), theirs.running.as_dict(), method)
        ours, theirs = ours.as_dict(), theirs.as_dict()
    if ours is not None:
        same(ours, theirs, method)
    return ours


def agree(both, steps=25):
    """Steps both batches with the same random actions, and compares every result."""
    for _ in range(steps):
        if not len(both[0].observe().running):
            on_both(both, "reset")
        on_both(both, "step", on_both(both, "sample_actions"))


@pytest.mark.parametrize(
    "arguments",
    [
        {"wrappers": [gym.wrappers.FlattenObservation]},
        {"timeout": 5},
        {"on_fault": "restart"},
        {"env": "Blackjack-v1"},
        {"env": functools.partial(gym.make, "CartPole-v1")},
        {"env": ["MountainCar-v0", "CartPole-v1"]},
        {"env_kwargs": {"render_mode": "rgb_array_list"}},
        {"env_kwargs": {"render_mode": "human"}},
        {"env": "Pendulum-v1", "env_kwargs": {"g": np.float32(9.8)}},
    ],
)
def test_what_a_kernel_cannot_do_goes_to_processes(monkeypatch, arguments):
    arguments = {"env": "CartPole-v1", "num_envs": 2, **arguments}
    with pytest.raises(UsageError, match=r'cannot run compiled: .*backend="process"'):
        envloom.make_vec(**arguments, backend="compiled")
    assert goes_to_processes(monkeypatch, **arguments)


def goes_to_processes(monkeypatch, *args, **kwargs):
    class Started(Exception):
        pass

    def start(*_):
        raise Started

    monkeypatch.setattr("envloom._backends.process.backend.ProcessBackend", start)
    try:
        envloom.make_vec(*args, **kwargs).close()
    except Started:
        return True
    return False


def test_auto_respects_what_the_user_asked_for(auto, monkeypatch):
    assert goes_to_processes(monkeypatch, "CartPole-v1", 2, workers=2)
    assert backend_of(auto("CartPole-v1", 1)) == "serial"
    assert backend_of(auto("CartPole-v1", 1, backend="compiled")) == "compiled"
    assert backend_of(auto(["CartPole", "CartPole-v1"])) == "compiled"


def test_another_cartpole_is_not_taken_for_the_stock_one(monkeypatch):
    class Heavy(CartPoleEnv):
        pass

    spec = gym.spec("CartPole-v1")
    monkeypatch.setitem(gym.registry, spec.id, dataclasses.replace(spec, entry_point=Heavy))
    assert goes_to_processes(monkeypatch, spec.id, 2)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert not goes_to_processes(monkeypatch, spec.id, 2)
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda self, action: step(self, action))
    assert goes_to_processes(monkeypatch, spec.id, 2)


def test_a_gymnasium_with_other_equations_is_noticed(monkeypatch):
    monkeypatch.setattr(pendulum, "angle_normalize", None)  # which puts the original back later
    # One rounding differs.
    source = "def angle_normalize(x): return x - 2 * np.pi * np.round(x / (2 * np.pi))"
    exec(compile(source, pendulum.__file__, "exec"), vars(pendulum))
    assert goes_to_processes(monkeypatch, "Pendulum-v1", 2)
    with pytest.raises(UsageError, match="this version of PendulumEnv"):
        envloom.make_vec("Pendulum-v1", backend="compiled")


@pytest.mark.needs_linux("workers")
def test_numba_is_imported_only_for_a_kernel_and_may_be_missing(tmp_path):
    source = """
        import sys, envloom, kernels
        envloom.make("CartPole-v1").reset()
        envloom.make_vec("Blackjack-v1", 2).reset()
        envloom.make_vec("CartPole-v1", 2, backend="serial", kernels=False).reset()
        walk = kernels.register_walk()
        assert "numba" not in sys.modules
        sys.modules["numba"] = None
        print(envloom.make_vec("CartPole-v1", 2).describe()["backend"])
        try:
            envloom.make_vec("CartPole-v1", 2, backend="compiled")
        except envloom.UsageError as error:
            print("envloom[compiled]" in str(error))
        envs = envloom.make_vec(walk, seed=0)
        envs.reset()
        print([envs.step([[2, 1, 0]]).obs.tolist() for _ in range(20)])
    """
    backend, named, observations = output_of(tmp_path, source).splitlines()
    assert (backend, named) == ("process", "True")
    with envloom.make_vec(register_walk(), seed=0) as envs:
        envs.reset()
        assert observations == str([envs.step([[2, 1, 0]]).obs.tolist() for _ in range(20)])


def test_a_numba_with_other_internals_is_named_and_not_used(tmp_path):
    source = """
        import envloom, kernels, numba
        del numba.core.compiler_machinery.AnalysisPass
        try:
            envloom.make_vec("CartPole-v1", 2, backend="compiled")
        except envloom.UsageError as error:
            print(f"does not work with Numba {numba.__version__}" in str(error))
        with envloom.make_vec(kernels.register_walk()) as envs:
            envs.reset()
            print(envs.describe()["backend"], envs.step([[2, 1, 0]]).episode_length)
    """
    assert output_of(tmp_path, source).splitlines() == ["True", "serial [1]"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(gym.wrappers.TimeLimit, "_elapsed_steps"), (CartPoleEnv, "_sutton_barto_reward")],
)
def test_a_gymnasium_with_other_private_names_is_named_and_gets_no_kernel(monkeypatch, owner, name):
    construct = owner.__init__

    def renamed(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.renamed = vars(self).pop(name)

    monkeypatch.setattr(owner, "__init__", renamed)
    assert goes_to_processes(monkeypatch, "CartPole-v1", 2)
    with pytest.raises(UsageError, match=f"Gymnasium {gym.__version__}") as caught:
        envloom.make_vec("CartPole-v1", 2, backend="compiled")
    assert name in str(caught.value)


def test_a_bad_argument_is_the_constructors_fault(auto):
    with pytest.raises(EnvError, match=r"env 0 raised in its constructor: TypeError.*colour"):
        auto("CartPole-v1", 2, backend="compiled", env_kwargs={"colour": 1})


@pytest.mark.parametrize("env_id", STOCK)
def test_every_attribute_is_the_real_envs(pair, env_id):
    both = pair(env_id, 2)
    described = [{**envs.describe(), "backend": None} for envs in both]
    assert described[0] == described[1]
    core = gym.make(env_id).unwrapped
    names = {*vars(core), "state", "spec", "metadata", "has_reset", "_elapsed_steps"}
    for move in (lambda: None, lambda: on_both(both, "reset"), lambda: agree(both, 4)):
        move()
        for name in names:
            if name != "state" or hasattr(core, name) or both[0].get_attr("has_reset")[0]:
                ours, theirs = (envs.get_attr(name) for envs in both)
                assert repr(ours) == repr(theirs), name
    ours, theirs = (envs.get_attr("np_random")[1].bit_generator.state for envs in both)
    assert ours == theirs
    on_both(both, "render", [1])
    with pytest.raises(AttributeError, match="no attribute 'colour'"):
        both[0].get_attr("colour")
    agree(both)


def test_calls_and_changes_reach_the_kernel(pair):
    both = pair("Pendulum-v1")
    on_both(both, "set_attr", "screen_dim", 64)
    on_both(both, "reset")
    on_both(both, "set_attr", "state", [0.5, -1.0], [1])
    assert on_both(both, "get_attr", "state", [1]) == [[0.5, -1.0]]
    on_both(both, "call", "_get_obs")
    on_both(both, "call", "set_wrapper_attr", "g", 1.6, env_ids=[2])
    on_both(both, "set_attr", "np_random", np.random.Generator(np.random.Philox(3)), [0])
    on_both(both, "set_attr", "_elapsed_steps", 7, [3])
    agree(both)
    assert on_both(both, "render").shape == (4, 64, 64, 3)
    assert backend_of(both[0]) == "compiled"


# Attributes that put CartPole in a state that its kernel does not support.
UNSUPPORTED = [
    ("gravity", np.float32(3.3)),
    ("state", np.full(4, 0.01, np.float32)),
    ("step", lambda action: (np.ones(4, np.float32), 2.0, False, False, {"odd": 1})),
]


@pytest.mark.parametrize(("name", "value"), UNSUPPORTED, ids=[name for name, _ in UNSUPPORTED])
def test_auto_turns_serial_after_an_unsupported_change(pair, caplog, name, value):
    both = pair(levels=range(50))
    on_both(both, "reset", options=NARROW)
    agree(both, 5)
    on_both(both, "send", [1], [0])
    with caplog.at_level(logging.WARNING, "envloom"):
        on_both(both, "set_attr", name, value, [3, 1])
    assert 'backend="process"' in caplog.text
    assert backend_of(both[0]) == "serial"
    assert both[0].describe()["kernel"] is None
    assert name in both[0].describe()["kernel_reason"]
    on_both(both, "recv")
    agree(both)


@pytest.mark.parametrize(("name", "value"), UNSUPPORTED, ids=[name for name, _ in UNSUPPORTED])
def test_backend_compiled_refuses_an_unsupported_change(auto, name, value):
    both = [auto("CartPole-v1", 2, seed=0, backend=backend) for backend in ("compiled", "serial")]
    on_both(both, "reset")
    with pytest.raises(UsageError, match=f'{name}.*backend="process"'):
        both[0].set_attr(name, value)
    on_both(both, "get_attr", "gravity")
    agree(both)
    assert backend_of(both[0]) == "compiled"


def error_of(call, *args, **kwargs):
    with pytest.raises(EnvError) as caught:
        call(*args, **kwargs)
    return caught.value.env_id, caught.value.cause


@pytest.mark.parametrize("options", [{"low": 1, "high": 0}, {"low": "a"}, {"high": np.inf}])
def test_bad_options_are_the_same_fault_at_the_same_moment(pair, options):
    both = pair()
    on_both(both, "reset")
    ours, theirs = (error_of(envs.reset, options=[None, None, options, None]) for envs in both)
    assert ours == theirs
    on_both(both, "reset", 1, {"low": "0.01", "unknown": object})
    on_both(both, "set_options", options, [1])
    for index in range(8):
        on_both(both, "step", [index % 2] * 4)
    ours, theirs = (error_of(envs.step, [0] * 4) for envs in both)
    assert ours == theirs
    assert ours[0] == 1
    on_both(both, "reset", 2, {})
    agree(both)


@pytest.mark.filterwarnings("ignore")
def test_nan_is_the_same_fault_or_the_same_data(pair):
    for check_nan in (True, False):
        both = pair(check_nan=check_nan)
        on_both(both, "reset")
        on_both(both, "set_attr", "total_mass", 0.0, [2])
        if check_nan:
            assert error_of(both[0].step, [0] * 4) == error_of(both[1].step, [0] * 4)
        else:
            assert np.isnan(on_both(both, "step", [0] * 4)["final_obs"][2]).any()
        on_both(both, "set_attr", "total_mass", 1.1, [2])
        on_both(both, "reset", 3)
        agree(both, 3)
        assert backend_of(both[0]) == "compiled"


@pytest.mark.parametrize("autoreset", [True, False])
def test_levels(pair, monkeypatch, autoreset):
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)  # so that threads share the steps
    both = pair(levels=range(10**12), autoreset=autoreset)
    on_both(both, "reset")
    agree(both)
    for envs in both:
        envs._session.pin_levels(None, [7, 8, 9, 10])
    assert on_both(both, "reset")["level"].tolist() == [7, 8, 9, 10]
    agree(both)


@pytest.mark.parametrize(
    "levels",
    [
        [7],
        [4, 2**40, 0, 4],
        range(3 * 2**30),
        range(2**32),
        range(3 * 2**61),
        range(2**63 - 2, 5, -(2**20) - 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Taxi-v4"])
@pytest.mark.needs_linux("a PCG64 with native 128-bit integers")
def test_levels_are_drawn_and_seeded_in_compiled_code(pair, env_id, levels):
    fickle = {"fickle_passenger": True, "fickle_probability": 1.0} if env_id == "Taxi-v4" else {}
    both = pair(env_id, 3, levels=levels, env_kwargs={"max_episode_steps": 3, **fickle})
    on_both(both, "reset")
    on_both(both, "set_attr", "np_random", np.random.Generator(np.random.Philox(3)), [0])
    agree(both, 13)
    on_both(both, "get_attr", "np_random_seed")
    ours, theirs = (envs.get_attr("np_random") for envs in both)
    for a, b in zip(ours, theirs, strict=True):
        assert plain.dumps(a) == plain.dumps(b)
    for _ in range(4):
        on_both(both, "step", [1, 0], [2, 0])
    both[1].load_state_dict(both[0].state_dict())
    both[0].load_state_dict(both[0].state_dict())
    agree(both, 7)
    with calls_of(LevelDraws.draw) as draws:
        assert sum(both[0].step([0] * 3).done.sum() for _ in range(3)) == 3
    assert not draws


@pytest.mark.needs_linux("a PCG64 with native 128-bit integers")
def test_a_stand_in_becomes_the_generator_that_numpy_would_have():
    current, in_use = np.zeros((2, 1), np.int64)
    compiled, draws = CompiledLevels([12], current, in_use), np.random.default_rng(0)
    compiled.draw_with(0, draws)
    assert compiled.real_generator(0) is None
    compiled.begin(np.arange(1), np.full(1, FIRST, np.uint8))
    state_at, _, next_uint32 = (ctypes.c_uint64 * 3).from_address(in_use.item())
    draw = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_void_p)(next_uint32)
    expected = np.random.default_rng(12)
    for _ in range(3):  # an odd count leaves half of a 64-bit draw
        assert draw(state_at) == expected.integers(2**32)
    assert plain.dumps(compiled.real_generator(0)) == plain.dumps(expected)


def test_with_an_unknown_numpy_levels_are_drawn_in_python(pair, monkeypatch, caplog):
    monkeypatch.setattr(resets, "why_not", lambda: "an unknown layout")
    both = pair(levels=range(50))
    assert "an unknown layout" in caplog.text
    on_both(both, "reset")
    agree(both)


def test_actions_in_any_memory_layout_and_steps_that_outlive_the_batch(pair):
    both = pair("Pendulum-v1")
    on_both(both, "reset")
    strided = np.arange(8, dtype=np.float32).reshape(4, 2)[::-1, :1]
    for actions in (strided, np.broadcast_to(np.float32(1), (4, 1)), np.ones((4, 1))):
        on_both(both, "step", actions)
    steps = [envs.observe() for envs in both]
    both[0].close()
    for copy in (pickle.loads(pickle.dumps(steps[0].running)), steps[0][:]):
        same(copy.as_dict(), steps[1].as_dict())


def test_recording_gives_the_same_files(auto, tmp_path):
    files = []
    for backend in ("compiled", "serial"):
        record = envloom.Record(tmp_path / backend, env_ids=[1], format="png")
        with auto(register_walk(), 3, seed=0, backend=backend, record=record) as envs:
            envs.reset()
            for index in range(14):
                envs.step(envs.sample_actions())
                if index == 7:
                    envs.load_state_dict(envs.state_dict())
        found = record.folder.rglob("*.png")
        files.append({path.relative_to(record.folder): path.read_bytes() for path in found})
    assert len(files[0]) > 14
    assert files[0] == files[1]


@pytest.mark.parametrize("backwards", [False, True], ids=["from compiled", "to compiled"])
@pytest.mark.parametrize("steps", [None, 0, 13])
@pytest.mark.parametrize("env_id", [*STOCK, "Walk-v0"])
def test_checkpoints_cross_back_ends(pair, env_id, steps, backwards):
    register_walk()
    levelled = {"levels": range(99)} if env_id in ("Acrobot-v1", "Walk-v0") else {}
    both = pair(env_id, 2, autoreset=env_id != "CartPole-v1", **levelled)
    source, target = both[::-1] if backwards else both
    name = STOCK[env_id].numbers[0] if env_id in STOCK else "pace"
    source.set_attr(name, source.get_attr(name)[0] * 0.9, [1])
    source.set_options(NARROW if env_id in STOCK else {"goal": 3})
    target.reset(seed=99)
    if steps is not None:
        source.reset()
        for _ in range(steps):
            source.step(source.sample_actions()) if len(source.observe().running) else None
    target.load_state_dict(source.state_dict())
    on_both(both, "reset" if steps is None else "observe")
    on_both(both, "get_attr", name)
    agree(both, 20)
    assert backend_of(both[0]) == "compiled"


@pytest.mark.parametrize("steps", [0, 13])
@pytest.mark.parametrize("env_id", [*STOCK, "FrozenLake-v1", "Taxi-v4"])
def test_untouched_envs_are_saved_and_loaded_without_real_ones(pair, auto, env_id, steps):
    both = pair(env_id, 5)
    on_both(both, "reset", options=NARROW)
    agree(both, steps)
    on_both(both, "set_attr", "_max_episode_steps", 4, [3])
    later = auto(env_id, 5, env_kwargs=SHORT)
    later.reset()
    later.set_attr("_max_episode_steps", 2)  # which the load must undo
    with calls_of(ReferenceEnvs.build) as built:
        later.load_state_dict(both[0].state_dict())
        state = later.state_dict()
    assert len(built) == 1  # for env 3
    python = auto(env_id, 5, backend="serial", kernels=False, env_kwargs=SHORT)
    python.load_state_dict(state)
    core = gym.make(env_id).unwrapped
    core.reset()
    for name in vars(core).keys() - {"_np_random", "spec"}:
        values = {repr(envs.get_attr(name)) for envs in (both[1], later, python)}
        assert len(values) == 1, name
    agree((later, both[1]), 12)
    agree((python, both[0]), 12)
    later.load_state_dict(python.state_dict())
    agree((later, python), 12)


@pytest.mark.filterwarnings("ignore")
def test_one_unsupported_env_takes_the_untouched_ones_of_its_checkpoint_along(pair):
    both = pair(check_nan=False)
    on_both(both, "reset")
    with np.errstate(all="ignore"):
        on_both(both, "set_attr", "total_mass", 0.0, [2])
        on_both(both, "step", [0] * 4)
        both[0].load_state_dict(both[0].state_dict())
        assert backend_of(both[0]) == "serial"
        for _ in range(12):
            on_both(both, "step", [0, 1, 1], [0, 1, 3])


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Walk-v0"])
def test_a_checkpoint_goes_to_processes_and_back(auto, tmp_path, env_id):
    register_walk()
    first, last = (auto(env_id, 3, seed=seed, env_kwargs=SHORT) for seed in (0, 1))
    middle = auto(env_id, 3, backend="process", workers=1, env_kwargs=SHORT)
    first.reset()
    first.step(first.sample_actions())
    for source, target in ((first, middle), (middle, last)):
        source.save(tmp_path / "saved")
        target.load(tmp_path / "saved")
        agree((source, target), 12)


@pytest.mark.parametrize("mass", [2.0, np.float32(2)], ids=["compiled", "turned serial"])
def test_a_checkpoint_after_setting_what_only_a_reset_makes(pair, mass):
    both = pair("Pendulum-v1", 2)
    both[0].reset()
    both[0].set_attr("state", np.array([0.1, 0.2]))
    both[0].set_attr("m", mass)
    both[0].step(both[0].sample_actions())
    state = both[0].state_dict()
    for envs in both:
        envs.load_state_dict(state)
    agree(both, 12)


def test_an_episode_stays_one_file_when_the_batch_turns_serial(auto, tmp_path):
    with auto("CartPole-v1", 2, seed=0, record=envloom.Record(tmp_path, format="png")) as envs:
        envs.reset()
        envs.step([0, 0])
        envs.set_attr("x_threshold", np.float32(2.4))
        envs.step([1, 1])
        assert backend_of(envs) == "serial"
    assert [len(list(folder.iterdir())) for folder in tmp_path.iterdir()] == [3]


def test_a_checkpoint_with_an_unsupported_state(pair, auto):
    both = pair()
    both[1].reset()
    both[1].set_attr("gravity", np.float32(3.3), [2])
    state = both[1].state_dict()
    demanded = auto("CartPole-v1", 4, backend="compiled", env_kwargs=SHORT)
    with pytest.raises(CheckpointError, match=r'env 2 cannot be loaded.*backend="process"'):
        demanded.load_state_dict(state)
    assert len(demanded.reset()) == 4
    both[0].load_state_dict(state)
    agree(both, 13)
    assert backend_of(both[0]) == "serial"
    both[1].reset()
    both[1].load_state_dict(both[0].state_dict())
    agree(both)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.needs_linux("fork")
def test_threads_end_with_the_batch_and_a_forked_child_needs_none(monkeypatch):
    monkeypatch.setattr(thread_pool, "SECONDS_PER_THREAD", 1e-9)
    before = set(threading.enumerate())
    for close in (True, False):
        envs = envloom.make_vec("CartPole-v1", 64, backend="compiled", workers=3)
        envs.reset()
        for _ in range(20):
            envs.step(envs.sample_actions())
        assert len(set(threading.enumerate()) - before) == 2
        if close and not (child := os.fork()):
            try:
                os._exit(sum(len(envs.step(envs.sample_actions())) for _ in range(99)) // 64)
            finally:
                os._exit(1)
        if close:
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 99
            envs.close()
        else:
            del envs
            gc.collect()
        assert set(threading.enumerate()) <= before
