"""``atari/<Game>``, against Gymnasium's wrappers and the bare emulator."""

import collections
import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import envloom
from envloom._envs import atari

ale_py = pytest.importorskip("ale_py")
pytest.importorskip("cv2")

backends = pytest.mark.parametrize("backend", ["serial", "process"])
DATA = Path(__file__).parents[1] / "stored"
SPARE = collections.defaultdict(list)
PLAIN = {"fire_reset": False, "episodic_life": False, "clip_reward": False}


@pytest.fixture(autouse=True)
def used_consoles(monkeypatch):
    """Loading a ROM takes 0.1 s. So a test gets the consoles of earlier ones, made as new."""
    from envloom._envs.atari import console, env

    lent = []

    def lend(*key):
        one = SPARE[key].pop() if SPARE[key] else console.Console(*key)
        one.new_game(clear_memory=True)
        lent.append((key, one))
        return one

    monkeypatch.setattr(env, "Console", lend)
    yield
    for key, one in lent:
        SPARE[key].append(one)


def engine(game, **kwargs):
    return atari.recipe(game, kwargs, True, None).build()


def reference(game, frame_stack=4, size=84, grayscale=True, episodic_life=False, **kwargs):
    env = gymnasium.make(
        f"ALE/{game}-v5",
        frameskip=1,
        repeat_action_probability=0.0,
        full_action_space=kwargs.pop("full_action_space", False),
        max_num_frames_per_episode=kwargs.pop("max_frames", 108_000),
        render_mode="rgb_array",
    )
    env = AtariPreprocessing(
        env,
        screen_size=size,
        grayscale_obs=grayscale,
        terminal_on_life_loss=episodic_life,
        **kwargs,
    )
    return FrameStackObservation(env, frame_stack)


def random_actions(env, count, seed=0):
    return np.random.default_rng(seed).integers(env.action_space.n, size=count)


def play(env, actions):
    """All that an engine shows, with resets as the stepping loop makes them."""
    seen = []
    for action in actions:
        obs, *rest = env.step(action)
        seen.append((obs.tobytes(), *rest, env.score, env.render().tobytes()))
        if rest[1] or rest[2]:
            env.resume = env.game_goes_on
            seen.append(env.reset()[0].tobytes())
    return seen


def run_script(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def run_scripts(scripts):
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_script, scripts))


# Frames


@pytest.mark.parametrize(
    ("game", "kwargs", "steps"),
    [
        ("Breakout", {}, 350),
        ("Breakout", {"episodic_life": True}, 200),
        ("Breakout", {"frame_skip": 1, "frame_stack": 1, "noop_max": 0, "max_frames": 150}, 320),
        ("SpaceInvaders", {"max_frames": 403, "full_action_space": True}, 300),
        ("Seaquest", {"grayscale": False, "max_frames": 300}, 150),
        ("Pong", {"size": 64, "frame_skip": 3, "frame_stack": 2, "max_frames": 200}, 150),
        ("AirRaid", {"size": 100, "max_frames": 300}, 150),  # a taller screen
        ("Carnival", {"size": 256, "frame_skip": 2, "max_frames": 90}, 60),
    ],
)
def test_equals_gymnasium_across_episodes(game, kwargs, steps):
    ours, theirs = engine(game, **PLAIN | kwargs), reference(game, **kwargs)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    np.testing.assert_array_equal(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    episodes = 0
    for action in random_actions(ours, steps):
        (obs, *result, info), (obs2, *result2, info2) = ours.step(action), theirs.step(action)
        assert np.array_equal(obs, obs2)
        assert np.array_equal(ours.render(), theirs.render())
        assert result == result2
        assert info.items() <= info2.items()
        if result[1] or result[2]:
            episodes += 1
            np.testing.assert_array_equal(ours.reset()[0], theirs.reset()[0])
    assert episodes


@backends
def test_a_batch_equals_gymnasium(backend):
    kwargs = PLAIN | {"max_frames": 250}
    theirs = [reference("Breakout", max_frames=250) for _ in range(2)]
    with envloom.make_vec(
        "atari/breakout", 2, seed=[4, 5], backend=backend, env_kwargs=kwargs
    ) as envs:
        first = [env.reset(seed=seed)[0] for env, seed in zip(theirs, [4, 5], strict=True)]
        np.testing.assert_array_equal(envs.reset().obs, first)
        for _ in range(130):
            step = envs.step(envs.sample_actions())
            for i, env in enumerate(theirs):
                obs, reward, terminated, truncated, _ = env.step(step.action[i])
                assert np.array_equal(step.final_obs[i], obs)
                assert step.reward[i] == reward
                assert (step.terminated[i], step.truncated[i]) == (terminated, truncated)
                assert np.array_equal(step.obs[i], env.reset()[0] if step.done[i] else obs)
        np.testing.assert_array_equal(envs.render(), [env.render() for env in theirs])


@pytest.mark.parametrize(
    ("game", "kwargs"),
    [
        ("Breakout", {}),
        ("Breakout", {"frame_skip": 2, "frame_stack": 1, "fire_reset": False, "max_frames": 101}),
        ("Asteroids", {"max_frames": 160, "noop_max": 3}),  # it flickers
        ("Enduro", {"frame_skip": 3, "max_frames": 120}),  # most of the screen moves
    ],
)
def test_tiles_give_what_whole_screens_give(game, kwargs, monkeypatch):
    from envloom._envs.atari import tiles

    tiled = engine(game, **kwargs)
    monkeypatch.setattr("envloom._envs.atari.env.can_tile", lambda *_: False)
    whole = engine(game, **kwargs)
    assert isinstance(tiled._frames, tiles.TiledFrames)
    np.testing.assert_array_equal(tiled.reset(seed=0)[0], whole.reset(seed=0)[0])
    for turn in range(4):
        actions = random_actions(tiled, 25, turn)
        assert play(tiled, actions) == play(whole, actions)
        for env in (tiled, whole):
            while not any(env.step(1)[2:4]):
                pass
        assert tiled._frames.save() == whole._frames.save()
        if turn % 2:
            tiled.set_state(whole.get_state())
        np.testing.assert_array_equal(tiled.step(0)[0], whole.step(0)[0])  # past the end


def test_another_palette_is_noticed(monkeypatch):
    from envloom._envs.atari import tiles

    monkeypatch.setattr(tiles, "_GREYS", tiles._GREYS // 2)
    ours, theirs = engine("Pong", **PLAIN), reference("Pong")
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])


def test_an_observation_is_the_callers_own():
    env, twin = engine("Pong"), engine("Pong")
    env.reset(seed=0)[0].fill(7)
    twin.reset(seed=0)
    env.step(2)[0].fill(7)
    twin.step(2)
    assert play(env, [3]) == play(twin, [3])


# Lives, scores and limits


@backends
def test_reset_after_a_lost_life_is_a_new_game(backend):
    with envloom.make_vec("atari/Breakout", 1, seed=0, backend=backend) as envs:
        step = envs.reset()
        assert step.info[0]["lives"] == 5
        for _ in range(100):  # with no FIRE of ours: the reset must have served the ball
            step = envs.step([0])
            if step.done[0]:
                break
        assert (step.terminated[0], step.first[0], step.episode_over[0]) == (True, True, False)
        assert step.info[0]["lives"] == 4
        step = envs.reset()
        assert (step.info[0]["lives"], step.episode_return[0]) == (5, 0)
        steps = (envs.step([0]) for _ in range(200))
        ends = list(itertools.islice((s for s in steps if s.done[0]), 5))
        assert [s.final_info[0]["lives"] for s in ends] == [4, 3, 2, 1, 0]
        assert [s.episode_over[0] for s in ends] == [False] * 4 + [True]


@backends
def test_the_return_is_the_raw_score_of_the_whole_game(backend):
    def one_game(backend, **kwargs):
        steps, rng = [], np.random.default_rng(0)
        with envloom.make_vec(
            "atari/SpaceInvaders", seed=[1], backend=backend, env_kwargs=kwargs
        ) as envs:
            envs.reset()
            while not (steps and steps[-1].episode_over[0]):
                steps.append(envs.step([rng.integers(6)]))
        return envloom.Step.concat(steps)

    clipped = one_game(backend, fire_reset=False)
    raw = one_game("serial", fire_reset=False, clip_reward=False)
    assert clipped.terminated.sum() == 3
    np.testing.assert_array_equal(clipped.reward, np.sign(raw.reward))
    np.testing.assert_array_equal(clipped.episode_return, np.cumsum(raw.reward))
    assert clipped.episode_return[-1] > clipped.reward.sum() > 0


def test_reward_during_a_reset_counts_toward_the_score():
    env = engine("Skiing", noop_max=60)  # every frame costs time
    frames = env.reset(seed=0)[1]["episode_frame_number"]
    bare = gymnasium.make("ALE/Skiing-v5", frameskip=1)
    start = bare.reset(seed=0)[1]["episode_frame_number"]
    assert env.score == sum(bare.step(0)[1] for _ in range(frames - start)) < 0

    env = engine("Pong", frame_skip=400, noop_max=0)  # a FIRE so long that points are lost
    plain = engine("Pong", frame_skip=400, noop_max=0, **PLAIN)
    env.reset(seed=0)
    plain.reset(seed=0)
    assert env.score == plain.step(1)[1] < 0


def test_fire_never_swallows_the_end_of_a_game():
    def lose_a_life(env):
        env.reset(seed=0)
        while not (result := env.step(0))[2]:
            pass
        return result[4]["episode_frame_number"]

    frame = lose_a_life(engine("Breakout"))
    env = engine("Breakout", max_frames=frame + 2)
    assert lose_a_life(env) == frame
    screen, env.resume = env.render(), True
    assert env.reset()[1] == {"lives": 4, "episode_frame_number": frame}
    np.testing.assert_array_equal(env.render(), screen)
    assert env.step(0)[2:] == (False, True, {"lives": 4, "episode_frame_number": frame + 2})
    assert not env.game_goes_on


@backends
def test_an_episode_is_a_whole_game_without_autoreset(backend):
    with envloom.make("atari/Breakout", backend=backend) as env:
        step = env.reset(seed=0)
        while not step.done:
            step = env.step(1)
        assert (step.terminated, step.episode_over, step.info["lives"]) == (True, True, 0)
        assert env.render().shape == (210, 160, 3)


def test_sticky_actions_repeat_frames_at_the_given_rate():
    env = engine("Pong", preset="machado", frame_skip=1)
    env.reset(seed=0)
    inputs, repeats = env._console.inputs, 0
    env.step(0)
    for _ in range(2000):
        env.step(4 if inputs[-1] == 3 else 3)
        repeats += inputs[-1] == inputs[-2]
    assert repeats / 2000 == pytest.approx(0.25, abs=0.03)


# Seeds and states


@pytest.mark.parametrize("game", ["Qbert", "MsPacman"])
def test_a_seed_gives_one_game_whatever_came_before(game):
    env = engine(game, sticky=0.25)
    actions = random_actions(env, 200)
    games = []
    for seed in (1, 2, 1):
        env.reset(seed=seed)
        games.append(play(env, actions))
    assert games[0] == games[2] != games[1]


@backends
def test_a_level_is_a_reset_seed_and_describe_shows_the_settings(backend):
    kwargs = {"preset": "machado", "frame_skip": np.int64(5), "max_frames": 18_000, "noop_max": 30}
    with envloom.make_vec("atari/Pong", 2, levels=[7], backend=backend, env_kwargs=kwargs) as envs:
        step, described = envs.reset(), envs.describe()
        assert envs.action_size == 18
    assert step.level.tolist() == [7, 7]
    obs, info = engine("Pong", **kwargs).reset(seed=7)
    assert list(step.info) == [info] * 2
    np.testing.assert_array_equal(step.obs, [obs] * 2)
    expected = {"frame_skip": 5, "time_limit": 3600, "sticky": 0.25, "noop_max": 30} | PLAIN
    assert expected.items() <= described.items()


# ale-py's own restoreState is inexact in all of these but Breakout.
@pytest.mark.parametrize(
    "game", ["Breakout", "Qbert", "Tetris", "YarsRevenge", "TicTacToe3D", "MiniatureGolf"]
)
def test_a_state_has_the_same_future_in_another_env(game):
    kwargs = {"sticky": 0.25, "noop_max": 0, "fire_reset": game == "Breakout", "max_frames": 501}
    env, other = engine(game, **kwargs), engine(game, **kwargs)
    env.reset(seed=0)
    for turn, count in enumerate([1, 3, 11, 20, 30, 30, 29, 1, 9, 40]):
        other.set_state(env.get_state())
        other.set_state(other.get_state())
        assert np.array_equal(other.render(), env.render())
        actions = random_actions(env, count, turn)
        assert play(other, actions) == play(env, actions)
        other.reset()


def test_a_state_saved_at_a_lost_life_goes_on_with_the_game():
    env, other = engine("Breakout"), engine("Breakout")
    env.reset(seed=0)
    while not env.step(0)[2]:
        pass
    other.set_state(env.get_state())
    other.resume = other.game_goes_on
    assert other.reset()[1]["lives"] == 4


@backends
def test_states_through_a_batch(backend):
    with envloom.make_vec(
        "atari/Pong", 1, seed=0, backend=backend, env_kwargs={"preset": "machado"}
    ) as envs:
        envs.reset()
        assert envs.describe()["noop_max"] == 0
        actions = np.random.default_rng(0).integers(18, size=(60, 1))
        for action in actions:
            envs.step(action)
        (state,), picture = envs.call("get_state"), envs.render()
        future = [envs.step(action).obs for action in actions]
        envs.call("set_state", state)
        np.testing.assert_array_equal(envs.render(), picture)
        np.testing.assert_array_equal([envs.step(action).obs for action in actions], future)


@pytest.mark.skipif(ale_py.__version__ != "0.12.1", reason="a state is for one version of ale-py")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.needs_linux("the C++ library that the states were saved with")
def test_a_stored_state_of_each_format_loads(version):
    env, twin = engine("Pong", sticky=0.25), engine("Pong", sticky=0.25)
    env.set_state((DATA / f"atari_state_{version}.bin").read_bytes())
    twin.reset(seed=0)
    play(twin, [t % 6 for t in range(70)])
    assert play(env, random_actions(env, 20)) == play(twin, random_actions(env, 20))


def test_a_bad_state_is_refused_and_changes_nothing():
    env, twin = engine("Pong", sticky=0.25), engine("Pong", sticky=0.25)
    env.reset(seed=0)
    twin.reset(seed=0)
    state = env.get_state()
    for bad, message in [
        (b"", "not from get_state"),
        (pickle.dumps({}), "not from get_state"),
        ("text", "expected bytes"),
        (state[:-9], "damaged"),
        (state.replace(b"state 2", b"state 3", 1), "newer envloom"),
        ((DATA / "procgen_state_1.bin").read_bytes(), "saved by procgen/starpilot"),
        (state[:99] + bytes([state[99] ^ 1]) + state[100:], "damaged"),
        (engine("Boxing", sticky=0.25).get_state(), "game='Boxing', not 'Pong'"),
        (engine("Pong").get_state(), "sticky=0.0, not 0.25"),
    ]:
        with pytest.raises(envloom.UsageError, match=message):
            env.set_state(bad)
        assert play(env, [2, 3, 2]) == play(twin, [2, 3, 2])


def test_a_replay_that_misses_its_moment_is_undone():
    env, twin = engine("Pong"), engine("Pong")
    env.reset(seed=0)
    twin.reset(seed=0)
    snapshot = env._console.snapshot()
    with pytest.raises(envloom.UsageError, match="does not lead"):
        env._console.restore(snapshot._replace(inputs=snapshot.inputs + b"\3" * 40))
    assert play(env, [2, 3, 2]) == play(twin, [2, 3, 2])


# Names and settings


def test_every_game_of_ale_py_loads_and_steps():
    ids = {id_[4:-3] for id_ in gymnasium.registry if id_.startswith("ALE/")}
    assert set(atari.names()) == {f"atari/{id_}" for id_ in ids}
    assert set(atari.names()) <= set(envloom.list_envs(tag="atari"))
    script = """
import numpy as np
from envloom._envs import atari
from envloom._envs.atari import tiles
for game in {}:
    env = atari.recipe(game, dict(), True, None).build()
    assert env.reset(seed=0)[0] in env.observation_space, game
    assert env.step(0)[0] in env.observation_space, game
    if env.render().shape[0] == 210:
        assert isinstance(env._frames, tiles.TiledFrames), game
        grey = env._ale.getScreenGrayscale()
        assert np.array_equal(tiles._grey(env._ale.getScreen()), grey), game
"""
    run_scripts(script.format(sorted(ids)[half::2]) for half in range(2))


@pytest.mark.parametrize("name", ["SpaceInvaders", "space_invaders", "spaceinvaders"])
def test_spellings(name):
    assert atari.recipe(name, {}, True, None).name == "atari/SpaceInvaders"


@pytest.mark.parametrize(
    ("game", "kwargs", "message"),
    [
        ("Brekout", {}, "nearest are atari/Breakout"),
        ("PongNoFrameskip-v4", {}, "nearest are atari/Pong"),
        ("", {}, "no Atari game"),
        ("Warlords", {}, "two players"),
        ("maze_craze", {}, "two players"),
        ("Pong", {"frameskip": 4}, "did you mean 'frame_skip'"),
        ("Pong", {"repeat_action_probability": 0.25}, "did you mean 'sticky'"),
        ("Pong", {"preset": "nature"}, "'deepmind' or 'machado'"),
        ("Pong", {"frame_skip": 0}, "frame_skip must be an int from 1"),
        ("Pong", {"frame_stack": True}, "frame_stack must be an int"),
        ("Pong", {"size": 84.0}, "size must be an int"),
        ("Pong", {"noop_max": -1}, "noop_max must be an int from 0"),
        ("Pong", {"max_frames": 2**31}, "or None for no limit"),
        ("Pong", {"max_frames": 30}, "more than noop_max"),
        ("Pong", {"sticky": True}, "sticky must be a probability"),
        ("Pong", {"sticky": float("nan")}, "sticky must be a probability"),
        ("Pong", {"grayscale": "no"}, "grayscale must be True or False"),
    ],
)
def test_bad_names_and_settings(game, kwargs, message):
    with pytest.raises(envloom.UsageError, match=message):
        envloom.make_vec(f"atari/{game}", 2, env_kwargs=kwargs)


def test_a_bad_action_from_a_wrapper_is_refused():
    env = engine("Pong")
    frame = env.reset(seed=0)[1]["episode_frame_number"]
    for action in (-1, 6, 0.5, np.array([1, 2])):
        with pytest.raises(envloom.UsageError, match="from 0 to 5"):
            env.step(action)
    assert env.step(np.array(2))[4]["episode_frame_number"] == frame + 4


# Fresh interpreters


def test_gymnasium_ids_need_no_import_and_keep_their_meaning():
    cases = list(itertools.product(["ALE/Pong-v5", "PongNoFrameskip-v4"], ["process", "serial"]))
    script = """
import sys, envloom, gymnasium, numpy as np
assert "ale_py" not in sys.modules
for name, backend in {}:
    with envloom.make(name, backend=backend) as ours:
        theirs = gymnasium.make(name)
        assert np.array_equal(ours.reset(seed=1).obs, theirs.reset(seed=1)[0])
        for action in np.random.default_rng(0).integers(6, size=80):
            step, (obs, reward, _, _, info) = ours.step(action), theirs.step(action)
            assert np.array_equal(step.obs, obs) and (step.reward, step.info) == (reward, info)
"""
    # Each id, and each back end, is once the first thing that is asked for.
    run_scripts(map(script.format, (cases[:2], cases[:1:-1])))


def test_it_is_quiet_and_leaves_opencv_alone():
    done = run_script("""
import os, sys, envloom
from envloom._envs import atari
assert atari.names() and not {"ale_py", "cv2"} & set(sys.modules)
import ale_py, cv2
cv2.setNumThreads(3)
threads = lambda: len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
before = threads()
env = atari.recipe("Pong", {"size": 256, "grayscale": False}, True, None).build()
env.reset(seed=0)
env.step(0)
assert (cv2.getNumThreads(), threads()) == (3, before)
with envloom.make_vec("atari/Pong", 2, backend="process") as envs:
    envs.reset()
""")
    assert (done.stdout, done.stderr) == ("", "")
