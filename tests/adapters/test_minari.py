"""What `to_minari` writes opens in Minari, equals what was played, and replays from its seeds."""

import functools
import gc
import signal
import tracemalloc

import gymnasium as gym
import minari
import numpy as np
import pytest
from envs import Counter, Sampler
from gymnasium import spaces
from minari.dataset._storages.hdf5_storage import HDF5Storage
from oracle import same
from stateful import Cued, Walk

import envloom
from envloom.adapters import to_minari

NAME = "tests/played-v0"
PICTURE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
SHORT = {"max_episode_steps": 12}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial", kernels=False)


def written(name=NAME):
    """Each episode with its metadata."""
    dataset = minari.load_dataset(name)
    about = dataset.storage.get_episode_metadata(range(len(dataset)))
    return list(zip(dataset, about, strict=True))


def contents(name=NAME):
    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    return [([getattr(one, x) for x in names], about.get("seed")) for one, about in written(name)]


def assert_replays(env, episode, about):
    obs, _ = env.reset(seed=about["seed"], options=about.get("options"))
    results = [env.step(action) for action in episode.actions]
    same(episode.observations, np.array([obs, *(result[0] for result in results)]))
    for index, column in enumerate((episode.rewards, episode.terminations, episode.truncations)):
        assert column.tolist() == [result[index + 1] for result in results]


def random_policy(envs):
    return lambda step: envs.sample_actions()


def test_with_levels_every_episode_replays_and_has_its_infos(build):
    envs = build("Taxi-v4", 2, levels=range(1000), env_kwargs=SHORT, backend="compiled")
    envs.reset(seed=0)
    with to_minari(envs, NAME) as dataset:
        dataset.add(envloom.rollout(envs, random_policy(envs), 40))
    env = minari.load_dataset(NAME).recover_environment()
    assert len(written()) == 6
    for episode, about in written():
        assert_replays(env, episode, about)
        masks = np.array([env.unwrapped.action_mask(obs) for obs in episode.observations])
        same(episode.infos["action_mask"], masks)


def test_pictures_text_and_nested_spaces_are_stored_without_loss(serial):
    space = spaces.Dict(image=PICTURE, more=spaces.Tuple([spaces.Text(4), spaces.Discrete(5)]))
    envs = serial(functools.partial(Sampler, space, spaces.MultiBinary(2)), 2, autoreset=False)
    envs.reset(seed=0)
    with to_minari(envs, NAME) as dataset:
        data = envloom.rollout(envs, random_policy(envs))
        seen, reached = data.obs, data.final_obs  # after which the rollout has freed its frames
        dataset.add(data)
    lengths = data.mask.sum(0)
    for (episode, _), i in zip(written(), lengths.argsort(kind="stable"), strict=True):
        count = lengths[i]
        same(episode.observations["image"][1:], reached["image"][:count, i])
        same(episode.observations["image"][:-1], seen["image"][:count, i])
        assert episode.observations["more"][0][1:] == reached["more"][0][:count, i].tolist()
        same(episode.actions, data.action[:count, i])


@pytest.mark.parametrize("edited", [["obs"], ["final_obs"], ["obs", "final_obs"]], ids="+".join)
def test_frames_that_the_user_has_edited_are_refused(serial, edited):
    envs = serial(functools.partial(Sampler, PICTURE, spaces.Discrete(2)), 2)
    envs.reset(seed=0)
    with to_minari(envs, NAME) as dataset:
        data = envloom.rollout(envs, random_policy(envs), 10)
        for name in ("obs", "final_obs"):
            getattr(data, name)[...] //= 2 if name in edited else 1
        with pytest.raises(envloom.UsageError, match="one has been changed"):
            dataset.add(data)
    assert not written()


@pytest.mark.parametrize("late", [False, True])
def test_a_seed_is_stored_only_with_the_options_of_its_own_reset(serial, late):
    envs = serial("CartPole-v1", 2, levels=range(99), env_kwargs={"max_episode_steps": 3})
    envs.reset(seed=0)
    with to_minari(envs, NAME) as dataset:
        for bound in (0.01, 0.02):
            data = envloom.rollout(envs, random_policy(envs), 7)
            if late:
                envs.set_options({"low": -bound, "high": bound})
            dataset.add(data)
            envs.set_options({"low": -bound, "high": bound})
    seeded = [pair for pair in written() if "seed" in pair[1]]
    assert (len(seeded), len(written())) == (2 if late else 8, 8)
    for pair in seeded:
        assert_replays(gym.make("CartPole-v1", max_episode_steps=3), *pair)


def test_a_lost_life_is_an_episode_with_no_seed(serial):
    envs = serial("atari/Breakout", 1)
    with to_minari(envs, NAME) as dataset:
        first = envs.reset(seed=[3])
        for _ in range(80):  # so that some rollout begins just after a lost life
            dataset.add(envloom.rollout(envs, lambda step: [1], 1))
    (one, about), (two, later), *_ = written()
    assert (about["seed"], later.get("seed")) == (3, None)
    assert (one.infos["lives"][0], two.infos["lives"][0]) == (5, 4)
    same(one.observations[0], first.obs[0])


def test_only_whole_episodes_are_written_and_a_fault_truncates(serial, tmp_path):
    envs = serial(functools.partial(Cued, tmp_path / "cue", where=4), 1, on_fault="restart")
    envs.reset(seed=0)
    envs.step([0])
    with to_minari(envs, NAME) as dataset:

        def play(steps):
            dataset.add(envloom.rollout(envs, random_policy(envs), steps))

        play(8 + 2)  # the rest of an episode whose start is unknown, and one that a reset cuts
        dataset.add(envs.reset())
        (tmp_path / "cue").write_text("xx")
        play(4 + 9 + 3)
    found = [(len(x), x.terminations[-1], x.truncations[-1]) for x, _ in written()]
    assert found == [(3, False, True), (9, True, False)]


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_restore_begins_an_episode_that_has_no_seed(serial, autoreset):
    normalize = envloom.Normalize() if autoreset else None
    envs = serial(Walk, 2, levels=range(9), autoreset=autoreset, normalize=normalize)
    envs.reset(seed=0)
    snapshots, played = envs.snapshot([0]), []
    envs.step([1, 1])
    snapshots += envs.snapshot([1])
    with to_minari(envs, NAME) as dataset:
        for reseed in range(3):
            start = envs.restore(snapshots, reseed=reseed)
            if reseed == 1:  # it need not be added
                dataset.add(start)
            if reseed == 2:
                dataset.add(envs.step([1, 1]))
            dataset.add(data := envloom.rollout(envs, lambda step: [1] * len(step), 11))
            ends = data.raw.final_obs[data.done.argmax(0), [0, 1]]
            played += [(start.raw.obs[i], ends[i]) for i in (1, 0)]
    episodes = written()
    assert [(len(x), about.get("seed")) for x, about in episodes] == [(8, None), (9, None)] * 3
    same([(x.observations[0], x.observations[-1]) for x, _ in episodes], played)


def test_a_planners_own_episode_is_whole(serial):
    envs = serial(Walk, 1)
    with to_minari(envs, NAME) as dataset:
        dataset.add(envs.reset(seed=0))
        dataset.add(envs.step([1]))
        taken = envs.snapshot()
        envs.step([0])
        envs.restore(taken)
        dataset.add(envloom.rollout(envs, random_policy(envs), 8))
    [(episode, _)] = written()
    assert_replays(Walk(), episode, {"seed": envs.seeds[0]})


def test_an_interrupt_in_a_write_keeps_every_finished_episode(serial, monkeypatch):
    envs, write = serial(Counter, 2), HDF5Storage.update_episodes

    def interrupted(storage, episodes):
        if storage.total_episodes == 2:
            signal.raise_signal(signal.SIGINT)
        write(storage, episodes)

    def record():
        with to_minari(envs, NAME) as dataset:
            dataset.add(envs.reset())
            for _ in range(100):
                dataset.add(envs.step([0, 0]))

    monkeypatch.setattr(HDF5Storage, "update_episodes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        record()
    assert [episode.rewards.tolist() for episode, _ in written()] == [[1, 1, 1]] * 4


def test_memory_holds_only_the_unfinished_episodes(serial):
    envs = serial(functools.partial(Sampler, PICTURE, spaces.Discrete(2)), 2, seed=0)
    envs.reset()
    with to_minari(envs, NAME, infos=False) as dataset:
        dataset.add(envloom.rollout(envs, random_policy(envs), 20))
        tracemalloc.start()
        dataset.add(envloom.rollout(envs, random_policy(envs), 100))  # 600 kB of pictures
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 150_000


def test_mistakes_are_refused_and_lose_nothing(serial, folder):
    envs, other = serial(Counter, 1), serial(Walk, 1)
    with to_minari(envs, NAME) as dataset:
        dataset.add(envs.reset())
        steps = [envs.step([0]) for _ in range(3)]
        dataset.add(steps[0])
        for message, data in {
            "at step 1 of an episode, which does not follow step 1": steps[0][:],
            "at step 3": steps[2],
            "at step 1": envloom.rollout(envs, random_policy(envs), 2),
            "several rows of one env": envloom.Step.concat(steps[1:]),
            r"other values in \['reward'\]": steps[1].replace(reward=steps[1].reward * 2),
            r"obs float64\[2\]": other.reset(),
            "a Step or a Rollout": {},
        }.items():
            with pytest.raises(envloom.UsageError, match=message):
                dataset.add(data)
        for step in steps[1:]:
            dataset.add(step)
    with pytest.raises(envloom.UsageError, match="has been closed"):
        dataset.add(steps[0])
    graphs = serial(functools.partial(Sampler, spaces.Sequence(PICTURE), spaces.Discrete(2)), 1)
    for message, call in {
        "already exists": lambda: to_minari(envs, NAME),
        "with a version": lambda: to_minari(envs, "../new"),
        r"got \['colour'\]": lambda: to_minari(envs, "new-v0", colour=1),
        "could not create": lambda: to_minari(envs, "new-v0", code_permalink=1),
        "obs is a Sequence": lambda: to_minari(graphs, "new-v0"),
        "needs a batch": lambda: to_minari(gym.make("Taxi-v4"), "new-v0"),
    }.items():
        with pytest.raises(envloom.UsageError, match=message):
            call()
    assert [path.name for path in folder.iterdir()] == ["tests"]
    assert [episode.observations.ravel().tolist() for episode, _ in written()] == [[0, 1, 2, 3]]


def test_a_served_batch_gives_a_dataset_too(server):
    with server.make_vec(Walk, 2) as envs, to_minari(envs, NAME) as dataset:
        dataset.add(envs.reset(seed=0))
        dataset.add(envloom.rollout(envs, random_policy(envs), 9))
    assert len(written()) == 2
    for pair in written():
        assert_replays(Walk(), *pair)


def test_steps_and_rollouts_of_any_array_give_the_envs_own_episodes(build, serial):
    plain = serial("CartPole-v1", 3, env_kwargs=SHORT)
    with to_minari(plain, NAME, author="A. N. Other") as dataset:
        dataset.add(plain.reset(seed=0, options={"low": -0.1, "high": 0.1}))
        steps = [plain.step(plain.sample_actions()) for _ in range(40)]
        for step in steps:
            dataset.add(step)
    ends = envloom.Step.concat([step[step.done] for step in steps])
    episodes, env = written(), minari.load_dataset(NAME).recover_environment()
    assert dataset.episodes == len(episodes) == len(ends) > 8
    assert [len(episode) for episode, _ in episodes] == ends.episode_length.tolist()
    same(np.array([episode.observations[-1] for episode, _ in episodes]), ends.final_obs)
    same(np.array([episode.terminations[-1] for episode, _ in episodes]), ends.terminated)
    same(np.array([episode.truncations[-1] for episode, _ in episodes]), ends.truncated)
    seeded = [pair for pair in episodes if "seed" in pair[1]]
    assert sorted(about["seed"] for _, about in seeded) == sorted(plain.seeds)
    for pair in seeded:
        assert_replays(env, *pair)
    assert minari.load_dataset(NAME).storage.metadata["author"] == {"A. N. Other"}

    others = [
        {"array": "torch", "transform": lambda obs: obs + 1, "backend": "process"},
        {"array": "jax", "normalize": envloom.Normalize(), "backend": "serial"},
    ]
    for index, arguments in enumerate(others):
        envs = build("CartPole-v1", 3, env_kwargs=SHORT, kernels=False, **arguments)
        with to_minari(envs, f"other-v{index}") as dataset:
            envs.reset(seed=0, options={"low": -0.1, "high": 0.1})  # which need not be added
            for count in (1, 17, 1, 21)[:: 1 - 2 * index]:
                policy = random_policy(envs)
                step = count == 1 and envs.step(policy(None))
                dataset.add(step or envloom.rollout(envs, policy, count))
        same(contents(f"other-v{index}"), contents())


def test_what_would_lose_or_repeat_episodes_is_refused(serial):
    envs = serial(functools.partial(Counter, 3), 2)
    envs.reset()
    envs.load_state_dict(envs.state_dict())
    with to_minari(envs, NAME) as dataset:
        dataset.add(envs.observe())
        dataset.add(data := envloom.rollout(envs, random_policy(envs), 5))
        with pytest.raises(envloom.UsageError, match="added already"):
            dataset.add(data)
        last = envs.step([0, 0])
        with pytest.raises(envloom.UsageError, match=r"step\.running"):
            dataset.add(last.running)
        dataset.add(last)
        with pytest.raises(envloom.UsageError, match=r"step\.running"):
            envloom.evaluate(envs, dataset.add, 2)
    assert len(written()) == 4


def test_a_spec_that_would_move_a_time_limit_is_not_stored(serial):
    skipping = functools.partial(gym.wrappers.MaxAndSkipObservation, skip=4)
    limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=20)
    for name, wrappers in {"a-v0": [skipping], "b-v0": [skipping, limit], "c-v0": [limit]}.items():
        to_minari(serial("Pendulum-v1", 1, wrappers=wrappers), name).close()
        assert (minari.load_dataset(name).env_spec is None) == (limit in wrappers)
