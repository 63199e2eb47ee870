"""The arguments of `make_vec`, the catalogue, and the machine's limits."""

import functools
import importlib.util
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
from envs import Counter, Returns, Sampler
from gymnasium import spaces
from scripts import output_of

import envloom
from envloom import EnvError, UsageError
from envloom._envs import catalogue
from envloom._util import machine


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "Cartpole-v1"}, "nearest are CartPole-v1"),
        ({"env": "nowhere:Thing-v0"}, "needs the module nowhere"),
        ({"env": Counter()}, "instance of Counter"),
        ({"env": 5}, "a name, a callable"),
        ({"env": []}, "empty"),
        ({"env": [Counter] * 2, "num_envs": 3}, "list has 2"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"num_envs": 2.0}, "num_envs must be"),
        ({"workers": 0}, "workers must be"),
        ({"backend": "fibres"}, "backend must be"),
        ({"array": "cupy"}, "array must be"),
        ({"device": "cuda"}, 'needs array="torch"'),
        ({"array": "torch", "device": "gpu7"}, "torch cannot use"),
        ({"array": "jax", "device": "cpu:9"}, "JAX cannot use"),
        ({"obs_dtype": "text"}, "obs_dtype must be"),
        ({"obs_dtype": complex}, "obs_dtype must be"),
        ({"obs_dtype": "uint8"}, "would drop the fractions"),
        ({"seed": 1.5}, "seed must be"),
        ({"seed": [1, 2]}, "list of 1"),
        ({"timeout": 0}, "timeout must be"),
        ({"timeout": 1, "backend": "serial"}, 'needs backend="process"'),
        ({"autoreset": "no"}, "True or False"),
        ({"transform": 3}, "callable"),
        ({"wrappers": ["TimeLimit"]}, "wrappers must be"),
        ({"env_kwargs": [1]}, "must be a dict"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(arguments, message):
    with pytest.raises(UsageError, match=message):
        envloom.make_vec(**{"env": Counter, **arguments})


def test_auto_chooses_the_back_end(build):
    assert build(Counter).describe()["backend"] == "serial"
    assert build(Counter, timeout=5).describe()["backend"] == "process"
    settings = build(Counter, 64, workers=None).describe()
    assert (settings["backend"], settings["workers"]) == ("process", machine.usable_cores())


def test_a_batch_describes_its_settings_and_shapes(batch):
    clip = functools.partial(gym.wrappers.ClipReward, min_reward=-1, max_reward=1)
    envs = batch("HalfCheetah-v5", 2, wrappers=[clip], env_kwargs={"max_episode_steps": 9})
    settings = envs.describe()
    assert (settings["time_limit"], settings["frame_skip"], settings["clip_reward"]) == (9, 5, True)
    assert (envs.obs_shape, envs.action_size) == ((17,), 6)
    assert (envs.observation_space.shape, envs.action_space.shape) == ((2, 17), (2, 6))


def test_spaces_must_be_equal(batch):
    with pytest.raises(UsageError, match=r"equal spaces.*env 0 .* env 1 "):
        batch(["CartPole-v1", "Acrobot-v1"])


def test_a_factory_must_build_a_new_env(build):
    env = Counter()
    with pytest.raises(UsageError, match="same object"):
        build(lambda: env, 2, backend="serial")
    with pytest.raises(EnvError, match=r"expected one env.*NoneType"):
        build(lambda: None)


def test_each_env_has_its_own_kwargs(batch):
    envs = batch(lambda config: Counter(config.pop("k")), 4, env_kwargs={"config": {"k": 7}})
    assert envs.get_attr("length") == [7] * 4


def test_envs_are_registered_listed_and_found_by_name_or_tag(build, monkeypatch):
    monkeypatch.setattr(catalogue, "_registered", {})
    envloom.register("toy/counter", Counter, tags=["toy"])
    assert envloom.list_envs(tag="toy") == envloom.list_envs("COUNTER") == ["toy/counter"]
    assert envloom.list_envs("Cart*-v1") == ["CartPole-v1"]
    assert build("toy/counter", env_kwargs={"length": 9}).get_attr("length") == [9]
    assert build("CartPole").describe()["env"] == "CartPole-v1"
    for tag, member in {
        "classic_control": "CartPole-v1",
        "toy_text": "Taxi-v4",
        "box2d": "LunarLander-v3",
        "mujoco": "Ant-v5",
        "minigrid": "MiniGrid-DoorKey-8x8-v0",
        "atari": "atari/Pong",
        "procgen": "procgen/coinrun",
    }.items():
        assert member in envloom.list_envs(tag=tag)
        assert "toy/counter" not in envloom.list_envs(tag=tag)
    for name, words in (("CartPole-v1", "Gymnasium id"), ("atari/Mine", "built-in"), ("", "empty")):
        with pytest.raises(UsageError, match=words):
            envloom.register(name, Counter)


def test_a_missing_extra_is_named(tmp_path):
    source = """
        import sys
        sys.modules.update(torch=None, jax=None, ale_py=None, minigrid=None)
        import envloom

        for name, array in [("CartPole-v1", "torch"), ("CartPole-v1", "jax"),
                            ("ALE/Pong-v5", "numpy"), ("MiniGrid-Empty-5x5-v0", "numpy")]:
            try:
                envloom.make_vec(name, array=array)
            except envloom.UsageError as error:
                print(error)
    """
    advice = ["envloom[torch]", "envloom[jax]", "envloom[atari]", "pip install minigrid"]
    for line, expected in zip(output_of(tmp_path, source).splitlines(), advice, strict=True):
        assert expected in line


def test_a_batch_that_cannot_fit_is_refused_with_the_figure(batch):
    class Heavy(Counter):
        def __init__(self):
            super().__init__()
            self.ballast = np.ones(40 * 2**20, np.uint8)

    image = functools.partial(Returns, spaces.Box(0, 255, (2048, 2048, 3), np.uint8))
    for env, count in ((Counter, 10**12), (image, 100_000), (Heavy, 100_000)):
        with pytest.raises(UsageError, match=rf"{count:,} envs need at least [\d.,]+ TiB .* avail"):
            batch(env, count)
    assert batch([Counter, Heavy, Heavy, *[Counter] * 2000]).num_envs == 2003


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/cpu.max": "max 100000",
                "job/cpu.max": "250000 100000",
                "job/memory.max": "5000",
                "job/memory.stat": "file 900\nanon 1000",
            },
        ),
        (
            "4:cpu,cpuacct:/box\n3:memory:/box",
            {
                "cpu,cpuacct/box/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/box/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "5000",
                "memory/memory.stat": "total_rss 1000",
            },
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
@pytest.mark.needs_linux("Linux's measures of memory")
def test_a_containers_limits_on_cores_and_memory_are_read(tmp_path, monkeypatch, membership, files):
    for name, text in {**files, "self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_PROCESSES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert (machine.usable_cores(), machine.available_memory()) == (3, 4000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    assert machine.usable_cores() == 2


def test_every_public_name_can_be_imported():
    assert dir(envloom) == sorted(envloom.__all__)
    assert {"make_vec", "Step", "adapters"} <= set(dir(envloom))
    assert [name for name in dir(envloom) if not hasattr(envloom, name)] == []
    assert not hasattr(envloom, "make_vector")


def test_a_fresh_worker_imports_only_what_steps_envs(build):
    class Modules(Counter):
        def loaded(self):
            return list(sys.modules)

    [loaded] = build(Modules, backend="process", start="fresh").call("loaded")
    assert "envloom._runner.loop" in loaded
    for name in ("envloom._batch", "envloom._collect", "torch", "numba", "safetensors"):
        assert importlib.util.find_spec(name), f"{name} does not exist, so it proves nothing"
        assert name not in loaded


def test_a_folder_is_not_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "only_a_folder").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert machine.installed("numpy")
    assert not machine.installed("only_a_folder")


@pytest.mark.parametrize(("name", "near"), [("Taxi-v44", True), ("Zzzzqqq", False)])
def test_an_unknown_id_keeps_the_hint_to_import_its_package(server, name, near):
    with pytest.raises(envloom.UsageError, match="registers it, import that first") as caught:
        envloom.make_vec(name)
    served = server.ask("POST", "/v1/envs", {"id": name}).message
    assert served.endswith("the server's operator can add one with --import or --env")
    assert "import that first" not in served
    assert ("nearest are Taxi-v4" in str(caught.value)) == ("nearest are Taxi-v4" in served) == near


def test_observations_may_differ_in_their_bounds(batch):
    def space(size):
        parts = {"at": spaces.Box(-size, size, (2,)), "room": spaces.Discrete(size, start=size)}
        return spaces.Dict(**parts, keys=spaces.MultiDiscrete([size, 2]))

    envs = batch([functools.partial(Sampler, space(n), spaces.Discrete(2)) for n in (2, 5, 3)])
    assert envs.single_observation_space == spaces.Dict(
        at=spaces.Box(-5, 5, (2,)),
        room=spaces.Discrete(8, start=2),
        keys=spaces.MultiDiscrete([5, 2]),
    )
    assert envs.reset(seed=0).obs in envs.observation_space
    envs.load_state_dict(envs.state_dict())
    with pytest.raises(UsageError, match="action space"):
        batch([functools.partial(Sampler, space(2), spaces.Discrete(n)) for n in (2, 3)])


def test_a_reset_whose_options_default_to_a_dict(batch):
    class Loose(Counter):
        def reset(self, seed=None, options={}):  # noqa: B006
            self.length = options.get("length", 1)
            return super().reset(seed=seed)

    envs = batch(Loose, 2)
    envs.reset(options=[None, {"length": 2}])
    assert envs.step([0, 0]).done.tolist() == [True, False]
    envs.load_state_dict(envs.state_dict())
