"""Procgen: the real engine, first by itself and then through ``make_vec`` and ``make``."""

import copy
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import FrameStackObservation

import envloom
from envloom import UsageError
from envloom._envs import procgen
from envloom._envs.procgen import fetch
from envloom._envs.procgen.binding import ASSETS, LIBRARY, Handle
from envloom._envs.procgen.edits import without_time_limit
from envloom._envs.procgen.locate import engine_folder
from envloom._envs.procgen.options import GAMES, checked
from envloom._util.machine import resident_memory

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="the reference frames are those of the x86-64 Linux engine",
)

DATA = Path(__file__).parents[1] / "stored"
REFERENCE = json.loads((DATA / "procgen_reference.json").read_text())
IDLE, UP, RIGHT = 4, 5, 7
REPEATED = "last_frame_repeated"
GENERATED = {"use_generated_assets": True}


@pytest.fixture(scope="module")
def folder():
    return engine_folder()


def build(game, **kwargs):
    return procgen.recipe(game, kwargs, True, None).build()


def begin(env, level):
    env.next_level = level
    return env.reset()[0]


def bare(folder, game, level, **kwargs):
    """The oracle: a new handle of the engine, on one level."""
    only = {"start_level": level, "num_levels": 1}
    return Handle(folder, checked(game, kwargs).for_engine() | only)


def act(handle, action):
    handle.action[0] = action
    handle.act()


def actions(count, seed=0):
    return np.random.default_rng(seed).integers(15, size=count).tolist()


def play(env, moves):
    """All that the env shows, across episodes."""
    seen = []
    for action in moves:
        obs, *rest = env.step(action)
        seen.append((obs.tobytes(), *rest, env.level))
        if rest[1] or rest[2]:
            seen.append((env.reset()[0].tobytes(), env.level))
    return seen


def finish(env, action):
    """Repeats an action to the episode's end; returns its length, and the last two results."""
    length, before, result = 1, None, env.step(action)
    while not (result[2] or result[3]):
        length, before, result = length + 1, result, env.step(action)
    return length, before, result


# Frames


@pytest.mark.parametrize("case", REFERENCE["cases"], ids="{0[game]}-{0[mode]}-{0[level]}".format)
def test_reference_case(case):
    env = build(case["game"], distribution_mode=case["mode"])
    first = begin(env, case["level"])
    digest, frames, total, length = hashlib.sha256(first), 1, 0.0, None
    for t in range(REFERENCE["max_steps"]):
        obs, reward, terminated, truncated, _ = env.step((t * 7 + t // 5) % 15)
        total += reward
        if terminated or truncated:
            length = t + 1
            break
        digest.update(obs)
        frames += 1
    assert case == case | {
        "first_frame_sha256": hashlib.sha256(first).hexdigest(),
        "frames_sha256": digest.hexdigest(),
        "num_frames": frames,
        "steps_until_done": length,
        "reward_sum": total,
    }


def test_the_reference_covers_every_game():
    assert len(REFERENCE["cases"]) == 96
    assert sorted({f"procgen/{case['game']}" for case in REFERENCE["cases"]}) == procgen.names()


@pytest.mark.parametrize(
    ("game", "kwargs"),
    [*((game, {}) for game in GAMES), ("dodgeball", GENERATED), ("starpilot", GENERATED)],
)
def test_every_episode_is_that_of_a_new_handle(folder, game, kwargs):
    env = build(game, **kwargs)
    env.reset(seed=1)
    for episode, level in enumerate([None, None, 7, 7, None, 2**31 - 2]):
        obs = begin(env, level)
        assert level in (None, env.level)
        oracle = bare(folder, game, env.level, **kwargs)
        for action in [IDLE, 9, *actions(80, episode)]:
            assert np.array_equal(obs, oracle.frames[0])
            obs, reward, terminated, _, _ = env.step(action)
            act(oracle, action)
            assert (reward, terminated) == (oracle.reward[0], oracle.ended[0])
            if terminated:
                break


def test_miner_does_not_remember_the_diamonds_of_the_last_episode(folder):
    oracle = bare(folder, "miner", 5)  # the exit is next to the start
    act(oracle, UP)
    env = build("miner", start_level=5, num_levels=1)
    env.reset(seed=0)
    env.step(IDLE)
    env.reset()
    assert env.step(UP)[1] == oracle.reward[0] == 10


def test_gymnasium_accepts_the_env():
    env = build("coinrun")
    check_env(env, skip_render_check=True, skip_close_check=True)
    assert (env.observation_space.shape, env.action_space.n) == ((64, 64, 3), 15)


# Endings


def test_an_ending_repeats_the_frame_before_and_says_so():
    env = build("ninja")
    begin(env, 0)
    while True:
        obs, _, terminated, truncated, info = env.step(RIGHT)
        if terminated:
            break
        assert info == {}
        before = obs.copy()
        obs[:] = 0
    assert np.array_equal(obs, before)
    assert (truncated, info) == (False, {REPEATED: True, "level_complete": False})
    assert env.level == 0


@pytest.mark.parametrize(
    ("game", "mode", "limit"),
    [("maze", "easy", 500), ("leaper", "easy", 500), ("jumper", "memory", 2000)],
)
def test_a_time_out_is_truncated_when_the_engine_would_end(folder, game, mode, limit):
    env, oracle = build(game, distribution_mode=mode), bare(folder, game, 3, distribution_mode=mode)
    for step in range(1, limit + 1):
        act(oracle, IDLE)
        assert oracle.ended[0] == (step == limit)
    for _ in range(2):
        begin(env, 3)
        length, _, (_, *rest) = finish(env, IDLE)
        assert (length, rest) == (limit, [0, False, True, {}])
    assert env.settings()["time_limit"] == limit


@pytest.mark.parametrize("game", GAMES)
def test_the_time_limit_is_the_engines(folder, game):
    state = bare(folder, game, 0).get_state()
    lifted = without_time_limit(state)
    at = lifted.index(b"\xff\xff\xff\x7f")
    assert int.from_bytes(state[at : at + 4], "little") == checked(game, {}).time_limit


def test_a_time_out_has_its_true_last_frame_and_picture():
    early, late = build("maze"), build("maze")
    begin(early, 14)
    begin(late, 14)
    before = play(late, [IDLE] * 499)[-1][0]
    obs, _, _, truncated, _ = late.step(UP)
    assert truncated
    assert obs.tobytes() == early.step(UP)[0].tobytes() != before
    assert np.array_equal(late.render(), early.render())


@pytest.mark.parametrize("kwargs", [{}, GENERATED])
def test_a_win_on_the_very_last_step_is_terminated(kwargs):
    env = build("maze", **kwargs)
    level = next(n for n in range(200) if begin(env, n) is not None and env.step(UP)[2])
    begin(env, level)
    play(env, [IDLE] * 499)
    assert env.step(UP)[1:] == (10, True, False, {REPEATED: True, "level_complete": True})


def test_a_death_on_the_very_last_step_is_terminated():
    env = build("ninja")
    begin(env, 9)
    play(env, [IDLE] * 30)
    run, _, _ = finish(env, RIGHT)
    begin(env, 9)
    play(env, [IDLE] * (1000 - run))
    length, _, (_, *rest) = finish(env, RIGHT)
    assert (length, rest) == (run, [0, True, False, {REPEATED: True, "level_complete": False}])


def test_with_generated_assets_a_time_out_repeats_the_frame_before():
    env = build("leaper", **GENERATED)
    begin(env, 3)
    length, before, (obs, _, terminated, truncated, info) = finish(env, IDLE)
    assert (length, terminated, truncated, info[REPEATED]) == (500, False, True, True)
    assert np.array_equal(obs, before[0])


def test_misuse_is_refused_before_it_reaches_the_engine():
    env = build("maze")
    for call in (lambda: env.step(0), env.render, env.get_state):
        with pytest.raises(UsageError, match="reset"):
            call()
    with pytest.raises(UsageError, match="level must be"):
        begin(env, 2**31)
    begin(env, 0)
    for action in (-1, 15):
        with pytest.raises(UsageError, match="from 0 to 14"):
            env.step(action)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(env)
    state = env.get_state()
    assert env.step(UP)[2]
    with pytest.raises(UsageError, match="reset"):
        env.step(0)
    env.close()
    env.close()
    for call in (lambda: env.step(0), env.reset, env.render, lambda: env.set_state(state)):
        with pytest.raises(UsageError, match="closed"):
            call()


def test_drawing_into_a_row_changes_nothing():
    plain, lent = build("starpilot"), build("starpilot")
    row = np.zeros((64, 64, 3), np.uint8)
    lent.draw_into(row)
    assert lent.reset(seed=0)[0] is row
    assert np.array_equal(plain.reset(seed=0)[0], row)
    assert play(lent, actions(300)) == play(plain, actions(300))


# Levels


@pytest.mark.parametrize("seed", [0, 2**32 - 1])
@pytest.mark.parametrize("kwargs", [{}, {"start_level": 50, "num_levels": 20}])
def test_levels_are_the_engines_for_the_seed_however_episodes_end(folder, seed, kwargs):
    rand_seed = int(np.uint32(seed).view(np.int32))
    oracle = Handle(folder, checked("leaper", kwargs).for_engine() | {"rand_seed": rand_seed})
    env = build("leaper", **kwargs)
    env.reset(seed=seed)
    for action in (UP, None, IDLE, UP, None, None):  # an ending, none, and a time-out
        assert env.level == oracle.level[0]
        if action is not None:
            finish(env, action)
            assert env.level == oracle.level[0]
        env.reset()
        act(oracle, -1)


def test_seeds_repeat_and_differ():
    env = build("starpilot")
    assert env.level == -1
    runs = []
    for seed in (3, 3, 4, 2**32 + 3):
        env.reset(seed=seed)
        runs.append(play(env, actions(200)))
    assert runs[0] == runs[1]
    assert len({run[0][-1] for run in runs}) == 3
    unseeded = [build("starpilot") for _ in range(3)]
    assert len({env.reset() and env.level for env in unseeded}) == 3


def test_sequential_levels_go_on_after_a_win_with_a_new_time_limit(folder):
    env = build("maze", use_sequential_levels=True, num_levels=1)
    env.reset(seed=0)
    obs, *rest = env.step(UP)
    assert (rest, env.level) == ([10, False, False, {}], 997)
    assert np.array_equal(obs, bare(folder, "maze", 997).frames[0])
    assert finish(env, IDLE)[0] == 500
    env.reset()
    assert env.level == 0


# Options


@pytest.mark.parametrize(
    ("game", "kwargs"),
    [
        ("coinrun", {"distribution_mode": "hard"}),
        ("starpilot", {"distribution_mode": "extreme"}),
        ("heist", {"distribution_mode": "memory"}),
        ("coinrun", {"center_agent": False}),
        ("coinrun", {"use_backgrounds": np.False_}),
        ("coinrun", {"use_monochrome_assets": True}),
        ("coinrun", GENERATED),
        ("coinrun", {"paint_vel_info": True}),
        ("coinrun", {"debug_mode": 14}),
        ("coinrun", {"restrict_themes": True}),
    ],
)
def test_an_option_reaches_the_engine(game, kwargs):
    plain, changed = build(game), build(game, **kwargs)
    plain.reset(seed=0)
    changed.reset(seed=0)
    assert play(plain, [RIGHT] * 100) != play(changed, [RIGHT] * 100)
    assert kwargs.items() <= changed.settings().items()


def test_every_mode_that_is_accepted_runs():
    accepted = 0
    for game in GAMES:
        for mode in ("extreme", "memory", "exploration"):
            try:
                env = build(game, distribution_mode=mode)
            except UsageError:
                continue
            env.reset(seed=0)
            accepted += len(env.step(IDLE)) == 5
    assert accepted == 4 + 6 + 8


def test_exploration_is_one_hard_level(folder):
    env = build("maze", distribution_mode="exploration")
    oracle = bare(folder, "maze", 158988835, distribution_mode="hard")
    for seed in (0, 1):
        assert np.array_equal(env.reset(seed=seed)[0], oracle.frames[0])


@pytest.mark.parametrize(
    ("game", "kwargs", "levels", "message"),
    [
        ("coinrum", {}, None, "nearest is procgen/coinrun"),
        ("coinrun_old", {}, None, "no env named"),
        ("coinrun,maze", {}, None, "no env named"),
        ("coinrun", {"distribution_mode": "memory"}, None, "must be one of"),
        ("bigfish", {"distribution_mode": "exploration"}, None, "must be one of"),
        ("coinrun", {"distribution_mode": 0}, None, "must be a str"),
        ("coinrun", {"use_background": False}, None, "nearest is use_backgrounds"),
        ("coinrun", {"game": "maze"}, None, "no option 'game'"),
        ("coinrun", {"rand_seed": 1}, None, "seed="),
        ("coinrun", {"center_agent": "no"}, None, "must be a bool"),
        ("coinrun", {"num_levels": -1}, None, "from 0 to"),
        ("coinrun", {"num_levels": 200.0}, None, "must be an int"),
        ("coinrun", {"start_level": 5}, None, "would ignore start_level"),
        ("coinrun", {"start_level": 2**31 - 2, "num_levels": 2}, None, "from 0 to"),
        ("coinrun", {"num_levels": 5}, range(5), "only one"),
        ("coinrun", {"distribution_mode": "exploration"}, [1], "only one"),
        ("coinrun", {"use_sequential_levels": True}, range(5), "outside levels"),
        ("coinrun", {}, range(2**40), "from 0 to"),
        ("coinrun", {}, [1, 2**31 - 1, 2], "from 0 to"),
    ],
)
def test_a_bad_argument_is_refused(game, kwargs, levels, message):
    with pytest.raises(UsageError, match=message):
        envloom.make_vec(f"procgen/{game}", 2, env_kwargs=kwargs, levels=levels)


# Pictures


@pytest.mark.parametrize(
    ("game", "kwargs"), [("starpilot", {}), ("dodgeball", {}), ("bigfish", GENERATED)]
)
def test_render_shows_this_moment_and_changes_nothing(folder, game, kwargs):
    watched, unwatched = build(game, **kwargs), build(game, **kwargs)
    watched.reset(seed=0)
    unwatched.reset(seed=0)
    large = checked(game, kwargs).for_engine() | {"rand_seed": 0, "render_human": True}
    for episode in range(3):
        oracle = Handle(folder, large | {"start_level": watched.level, "num_levels": 1})
        for t, action in enumerate(actions(12, episode)):
            if t in (0, 1, 9):
                assert np.array_equal(watched.render(), oracle.picture())
            assert play(watched, [action]) == play(unwatched, [action])
            act(oracle, action)
            if oracle.ended[0]:
                break
        assert np.array_equal(watched.reset()[0], unwatched.reset()[0])


def test_render_after_an_ending_does_not_show_the_next_episode():
    env = build("ninja")
    begin(env, 9)
    length, _, _ = finish(env, RIGHT)
    last = env.render()
    begin(env, 9)
    play(env, [RIGHT] * (length - 1))
    assert np.array_equal(last, env.render())


# States


@pytest.mark.parametrize("game", GAMES)
def test_a_state_gives_the_same_future(game):
    env, other = build(game), build(game)
    env.reset(seed=5)
    play(env, actions(60))
    other.set_state(env.get_state())
    assert other.level == env.level
    assert np.array_equal(other.render(), env.render())
    assert play(other, actions(150, 1)) == play(env, actions(150, 1))
    assert np.array_equal(other.reset()[0], env.reset()[0])


@pytest.mark.parametrize(
    "moves", [[UP], [IDLE] * 499, [IDLE] * 500], ids=["won", "nearly timed out", "timed out"]
)
def test_a_state_at_the_edge_of_an_episode(moves):
    env, other = build("maze"), build("maze")
    begin(env, 0)
    ended = any(any(env.step(action)[2:4]) for action in moves)
    other.set_state(env.get_state())
    assert np.array_equal(other.render(), env.render())
    if ended:
        with pytest.raises(UsageError, match="reset"):
            other.step(IDLE)
        assert np.array_equal(other.reset()[0], env.reset()[0])
    assert play(other, [IDLE] * 3) == play(env, [IDLE] * 3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_of_each_format_loads(version):
    env, twin = build("starpilot"), build("starpilot")
    env.set_state((DATA / f"procgen_state_{version}.bin").read_bytes())
    twin.reset(seed=0)
    play(twin, [IDLE] * 30)
    assert play(env, actions(200)) == play(twin, actions(200))


def test_a_bad_state_is_refused_and_changes_nothing(folder):
    env, maze, hard = build("coinrun"), build("maze"), build("coinrun", distribution_mode="hard")
    for each in (env, maze, hard):
        each.reset(seed=0)
    good = env.get_state()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (30, 99, 20_000)]
    for state, message in [
        (b"", "not from get_state"),
        (bare(folder, "coinrun", 0).get_state(), "not from get_state"),
        ("text", "expected bytes"),
        *((damaged, "damaged") for damaged in (good[:-1], good[:40], good + b"\0", *flipped)),
        (maze.get_state(), "game='maze'"),
        (hard.get_state(), "distribution_mode='hard'"),
    ]:
        with pytest.raises(UsageError, match=message):
            env.set_state(state)
    assert env.get_state() == good


def test_generated_assets_have_no_state():
    env = build("coinrun", **GENERATED)
    env.reset(seed=0)
    for call in (env.get_state, lambda: env.set_state(b"")):
        with pytest.raises(UsageError, match="use_generated_assets"):
            call()


def test_memory_stays_flat():
    miner, starpilot, closed = build("miner"), build("starpilot"), []
    recipe = procgen.recipe("coinrun", {}, True, None)

    def churn(rounds):
        for seed in range(rounds):
            for env in (miner, starpilot):
                env.reset(seed=seed)
                for level in range(4):
                    begin(env, level)
                    env.step(IDLE)
            env = recipe.build()
            env.reset()
            closed.append(env._game.handle)  # or the collector would free what close() did not
            env.close()

    churn(20)
    before = resident_memory()
    churn(120)
    assert resident_memory() - before < 6 * 2**20  # 2 MiB are the closed handles' buffers


# Through the public interface


# A worker takes seconds to read the images. The next test has levels in one.
@pytest.mark.parametrize(
    ("levels", "backends"), [(None, ["serial", "process"]), (range(100, 110), ["serial"] * 2)]
)
def test_both_back_ends_give_the_engines_episodes(folder, levels, backends):
    runs = []
    for backend in backends:
        arguments = {"seed": 0, "levels": levels, "backend": backend}
        with envloom.make_vec("procgen/dodgeball", 3, **arguments) as envs:
            steps = [envs.reset()]
            steps += [envs.step(row) for row in np.reshape(actions(600), (-1, 3))]
            runs.append((np.stack([step.obs for step in steps]), envs.render()))
        oracles = [None] * 3
        for step in steps[1:]:
            for i, level in enumerate(step.level.tolist()):
                assert levels is None or level in levels
                oracles[i] = oracle = oracles[i] or bare(folder, "dodgeball", level)
                assert np.array_equal(step.prev_obs[i], oracle.frames[0])
                act(oracle, int(step.action[i]))
                assert (step.reward[i], step.terminated[i]) == (oracle.reward[0], oracle.ended[0])
                assert (REPEATED in step.final_info[i], step.info[i]) == (step.done[i], {})
                if step.done[i]:
                    assert np.array_equal(step.final_obs[i], step.prev_obs[i])
                    oracles[i] = None
        assert sum(step.done.sum() for step in steps) >= 3
    assert runs[0][1].shape == (3, 512, 512, 3)
    assert all(map(np.array_equal, *runs))


@pytest.mark.parametrize("backend", ["serial", "process"])
def test_one_env_with_a_wrapper_and_a_state(folder, backend):
    arguments = {
        "levels": [3],
        "env_kwargs": {"distribution_mode": "hard"},
        "wrappers": [lambda env: FrameStackObservation(env, 2)],
    }
    with envloom.make("procgen/maze", backend=backend, **arguments) as env:
        step = env.reset(seed=0)
        oracle = bare(folder, "maze", 3, distribution_mode="hard")
        assert np.array_equal(step.obs[1], oracle.frames[0])
        state = env.call("get_state")
        with pytest.raises(UsageError, match="damaged"):
            env.call("set_state", state[:-1])
        while not step.done:
            step = env.step(IDLE)
        assert (step.truncated, step.terminated, step.episode_length) == (True, False, 500)
        assert step.level == 3
        assert {"time_limit": 500, "distribution_mode": "hard"}.items() <= env.describe().items()


def test_splits_play_their_own_levels():
    with envloom.make_splits("procgen/coinrun", 4, backend="serial", seed=0) as splits:
        assert (splits.obs_shape, splits.action_size) == ((64, 64, 3), 15)
        assert all(1024 <= level < 1152 for level in splits.valid.reset().level)
        assert all(1152 <= level < 1280 for level in splits.test.reset().level)


# Finding the engine


@pytest.fixture(scope="module")
def wheel(folder, tmp_path_factory):
    """The engine packed again, so that these tests need no index."""
    name = f"procgen-{fetch.VERSION}"
    path = tmp_path_factory.mktemp("wheels") / f"{name}-cp310-cp310-manylinux2014_x86_64.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for file in (folder / LIBRARY, folder / "version.txt", *(folder / ASSETS).rglob("*.png")):
            archive.write(file, "procgen" / file.relative_to(folder))
        for file, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: procgen\nVersion: {fetch.VERSION}\n",
            "WHEEL": "Wheel-Version: 1.0\n",
            "LICENSE": "",
        }.items():
            archive.writestr(f"{name}.dist-info/{file}", text)
    return path


@pytest.fixture
def cache(folder, tmp_path, monkeypatch):
    """An empty cache, and a pip that finds nothing."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv(fetch.VARIABLE, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/envloom"


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "site/procgen")


def held(cache):
    return [path.name for path in cache.iterdir() if path.is_dir()]


FETCH = """
import contextlib, sys
from envloom._envs.procgen import fetch
from envloom._envs.procgen import locate
key = ("linux", "x86_64")
fetch.WHEELS[key] = fetch.WHEELS[key]._replace(sha256=sys.argv[1])
if sys.argv[2] == "no locks":
    locate._locked = lambda path: contextlib.nullcontext()
print(locate.engine_folder())
"""


@pytest.mark.parametrize("locks", ["locks", "no locks"])
def test_processes_that_fetch_at_once_all_get_the_engine(folder, wheel, cache, monkeypatch, locks):
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    command = [sys.executable, "-c", FETCH, fetch.sha256(wheel), locks]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen(command, **pipes) for _ in range(2)]
    outputs, notices = zip(*(racer.communicate() for racer in racers), strict=True)
    assert [racer.returncode for racer in racers] == [0, 0], notices
    fetches = sum("fetching the Procgen engine" in notice for notice in notices)
    assert fetches == 1 or (fetches == 2 and locks == "no locks")
    found = engine_folder()
    assert set(outputs) == {f"{found}\n"}
    assert held(cache) == [found.name]
    assert fetch.sha256(found / LIBRARY) == fetch.sha256(folder / LIBRARY)


def test_a_damaged_cache_is_fetched_again(wheel, cache, copied, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    repacked = fetch.official_wheel()._replace(sha256=fetch.sha256(wheel))
    monkeypatch.setitem(fetch.WHEELS, ("linux", "x86_64"), repacked)
    cache.mkdir(parents=True)
    stored = copied.rename(cache / f"procgen-{fetch.VERSION}-{repacked.tag}")
    image = next(stored.rglob("*.png"))
    image.unlink()
    assert engine_folder() == stored
    assert image.exists()


def test_a_wheel_with_another_hash_is_refused(wheel, cache, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheel.parent))
    with pytest.raises(UsageError, match=f"SHA-256 {fetch.sha256(wheel)}"):
        envloom.make("procgen/maze")
    assert held(cache) == []


def test_a_failed_fetch_says_what_to_do(cache):
    with pytest.raises(UsageError, match=f"(?s)No matching.*pip download.*{fetch.VARIABLE}"):
        envloom.make("procgen/maze")
    assert held(cache) == []


def test_no_pip_says_what_to_do(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setenv("PATH", str(cache))
    with pytest.raises(UsageError, match="ensurepip"):
        envloom.make("procgen/maze")


def test_a_cache_that_cannot_be_written_says_what_to_do(cache):
    cache.parent.touch()
    with pytest.raises(UsageError, match="XDG_CACHE_HOME"):
        envloom.make("procgen/maze")


def test_a_platform_without_the_engine_says_what_to_do(cache, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(UsageError, match=r"aarch64.*from source"):
        envloom.make("procgen/maze")
    assert envloom.list_envs(tag="procgen") == procgen.names()


def test_an_installed_procgen_is_used_without_importing_it(cache, copied, monkeypatch):
    (copied / "__init__.py").write_text("raise ImportError('needs gym3')")
    monkeypatch.syspath_prepend(copied.parent)
    assert engine_folder() == copied
    assert not cache.exists()


def test_the_variable_names_a_copy_which_must_be_whole(cache, copied, monkeypatch):
    for given in (copied, copied.parent):
        monkeypatch.setenv(fetch.VARIABLE, str(given))
        assert engine_folder() == copied
    next(copied.rglob("*.png")).unlink()
    with pytest.raises(UsageError, match="1287 of 1288 images"):
        envloom.make("procgen/maze")
    (copied / "version.txt").write_text("0.9.4")
    with pytest.raises(UsageError, match=r"version 0\.9\.4"):
        envloom.make("procgen/maze")
    monkeypatch.setenv(fetch.VARIABLE, str(copied / "elsewhere"))
    with pytest.raises(UsageError, match=f"{fetch.VARIABLE} is .*there is no"):
        envloom.make("procgen/maze")
    assert not cache.exists()


def test_another_build_warns_and_a_missing_system_library_is_named(copied, monkeypatch):
    library = copied / LIBRARY
    library.write_bytes(library.read_bytes().replace(b"libgthread-2.0.so", b"libmissing-2.0.so"))
    monkeypatch.setenv(fetch.VARIABLE, str(copied))
    with (
        pytest.warns(RuntimeWarning, match="not OpenAI's own build"),
        pytest.raises(UsageError, match=r"libmissing.*apt-get install libglib"),
    ):
        envloom.make("procgen/maze")
