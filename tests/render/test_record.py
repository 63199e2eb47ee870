"""Recordings, read back with the decoders that players use."""

import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
from envs import Counter
from oracle import same
from PIL import Image, ImageSequence
from scripts import output_of, started

import envloom
from envloom import Record, UsageError
from envloom._render.recording import Recorder, checked_record

every_format = pytest.mark.parametrize("format", ["mp4", "gif", "png"])


class Lamp(Counter):
    """Its picture, always in one buffer, has the colour of its step count."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    drawn = 0

    def render(self):
        self.drawn += 1
        buffer = vars(self).setdefault("buffer", lamp(0))
        buffer[:] = lamp(self.count)
        return buffer


def lamp(count, size=(17, 23)):
    return np.full((*size, 3), (20 * count, 200, 30), np.uint8)


def frames_of(path):
    if path.suffix == ".mp4":
        with av.open(path) as video:
            return [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    return [np.array(Image.open(file)) for file in sorted(path.glob("*.png"))]


def counts(folder):
    """The step counts that each recording shows."""
    return {
        path.stem: [round(frame[..., 0].mean() / 20) for frame in frames_of(path)]
        for path in sorted(folder.iterdir())
    }


def record_episode(recorder, frames):
    recorder.start(frames[0])
    for frame in frames[1:]:
        recorder.add(frame)
    recorder.finish()


# Through a batch


@pytest.mark.parametrize(
    ("backend", "format"), [("serial", "mp4"), ("serial", "gif"), ("process", "png")]
)
def test_each_episode_of_the_chosen_envs_from_first_frame_to_last(build, tmp_path, backend, format):
    folder = tmp_path / "new/50%: é"
    sources = [lambda k=k: Lamp(k) for k in (2, 2, 3)]
    envs = build(sources, backend=backend, record=Record(folder, [2, 0], format))
    envs.reset()
    for _ in range(4):
        envs.step([0, 0, 0])
    assert envs.get_attr("drawn")[1] == 0
    envs.close()
    assert counts(folder) == {
        "env0-episode00000": [0, 1, 2],
        "env0-episode00001": [0, 1, 2],
        "env2-episode00000": [0, 1, 2, 3],
        "env2-episode00001": [0, 1],  # cut by close
    }


def test_a_reset_ends_a_file_and_a_finished_one_is_complete_at_once(tmp_path):
    with envloom.make(lambda: Lamp(2), record=Record(tmp_path)) as env:
        env.reset(), env.reset(), env.step(0), env.reset(), env.step(0), env.step(0)
        assert list(counts(tmp_path).values()) == [[0, 1], [0, 1, 2]]


def test_recording_changes_no_trajectory_and_shows_the_bare_envs_frames(build, tmp_path):
    envs = build("CartPole-v1", seed=[1], record=Record(tmp_path, format="png"))
    bare = gym.make("CartPole-v1", render_mode="rgb_array")
    same(envs.reset().obs[0], bare.reset(seed=1)[0])
    frames, done = [bare.render()], False
    while not done:
        obs, _, done, _, _ = bare.step(1)
        same(envs.step([1]).final_obs[0], obs)
        frames.append(bare.render())
    same(np.stack(frames_of(tmp_path / "env0-episode00000")), np.stack(frames))


def test_an_atari_game_is_one_file_across_its_lives(build, tmp_path):
    envs = build("atari/Breakout", seed=0, record=Record(tmp_path))
    step, lives = envs.reset(), 0
    while not step.episode_over[0]:
        step = envs.step([3])
        lives += step.done[0]
    [file] = tmp_path.iterdir()
    assert lives == 5
    assert len(frames_of(file)) == step.episode_length[0] + 1


@pytest.mark.needs_linux("workers")
def test_a_restarted_worker_goes_on_in_a_new_file_and_records_no_replay(build, tmp_path):
    envs = build(lambda: Lamp(5), on_fault="restart", record=Record(tmp_path, format="gif"))
    envs.reset(), envs.step([0]), envs.step([0])
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    assert [envs.step([0]).done[0] for _ in range(3)] == [False, False, True]
    assert list(counts(tmp_path).values()) == [[0, 1, 2], [2, 3, 4, 5]]


def test_an_env_with_no_picture_is_refused_when_it_is_made(batch, tmp_path):
    with pytest.raises(UsageError, match="no picture"):
        batch(Counter, 2, record=Record(tmp_path))


@pytest.mark.needs_linux("the installed command")
def test_the_command(tmp_path):
    line = "run CartPole-v1 --num-envs 1 --steps 60 --seed 0 --record out --json"
    command = [Path(sys.executable).with_name("envloom"), *line.split()]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path))
    lengths = [len(frames_of(file)) - 1 for file in sorted(tmp_path.glob("out/*.mp4"))]
    assert sum(lengths) == 60
    assert np.mean(lengths[: report["episodes"]]) == report["mean_return"]


# Files


@every_format
def test_nothing_is_overwritten(tmp_path, format):
    record = Record(tmp_path, format=format)
    one, other = Recorder(record, 1, 30), Recorder(record, 1, 30)
    for recorder, count in [
        (one, 1),
        (other, 2),
        (one, 3),
        (Recorder(record, 1, 30), 4),
        (other, 5),
    ]:
        record_episode(recorder, [lamp(0), lamp(count)])
    assert counts(tmp_path) == {f"env1-episode0000{i}": [0, i + 1] for i in range(5)}


@every_format
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (33, 65)])
def test_any_size_and_its_colours(tmp_path, format, size):
    frames = [lamp(0, size), lamp(12, size), lamp(12, size), lamp(5, (8, 8))]
    record_episode(Recorder(Record(tmp_path, format=format), 0, 30), frames)
    [path] = tmp_path.iterdir()
    seen = frames_of(path)
    padded = tuple(side + side % 2 for side in size) if format == "mp4" else size
    assert [frame.shape[:2] for frame in seen[:3]] == [padded] * 3
    for got, given in zip(seen, frames, strict=True):
        assert np.abs(got - given[0, 0].astype(int)).max() <= (5 if format == "mp4" else 0)


def test_a_gif_is_exact_up_to_256_colours_a_frame(tmp_path):
    rng = np.random.default_rng(0)
    frames = [rng.integers(0, 256, (16, 16, 3), np.uint8)]
    for top, left in rng.integers(0, 14, (9, 2)):
        frames.append(frames[-1].copy())
        frames[-1][top : top + 3, left : left + 2] = rng.integers(0, 256, (3, 2, 3))
    record_episode(Recorder(Record(tmp_path, format="gif"), 0, 30), frames)
    same(np.stack(frames_of(tmp_path / "env0-episode00000.gif")), np.stack(frames))


@pytest.mark.parametrize(("fps", "gif_seconds"), [(30, 1), (7.5, 4), (125, 0.6)])
def test_the_rate_is_the_envs(tmp_path, fps, gif_seconds):
    for format in ("mp4", "gif"):
        record_episode(Recorder(Record(tmp_path, format=format), 0, fps), [lamp(0)] * 30)
    with av.open(tmp_path / "env0-episode00000.mp4") as video:
        assert (video.streams[0].frames, video.duration / 1e6) == (30, pytest.approx(30 / fps))
    with Image.open(tmp_path / "env0-episode00001.gif") as gif:
        delays = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert sum(delays) == 1000 * gif_seconds


RECORDERS = """
    import os, signal, numpy as np, psutil
    from envloom._render.recording import Record, Recorder
    recorders = [Recorder(Record("out", format=f), 0, 30) for f in ("mp4", "gif", "png")]
    def add(count, size):
        for recorder in recorders:
            recorder.add(np.full((size, size, 3), 20 * count % 256, np.uint8))
"""


def test_a_killed_process_leaves_files_that_play(tmp_path):
    source = """
    for count in range(6):
        add(count, 32)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    with started(tmp_path, RECORDERS + source) as process:
        assert process.wait() == -signal.SIGKILL
    mp4, gif, png = counts(tmp_path / "out").values()
    assert mp4[:5] == [0, 1, 2, 3, 4]
    assert gif == png == [0, 1, 2, 3, 4, 5]


@pytest.mark.needs_linux("Linux's measures of memory")
def test_memory_is_flat(tmp_path):
    source = """
    sizes = []
    for count in range(300):
        add(count, 200)
        sizes.append(psutil.Process().memory_info().rss)
    print(sizes[-1] - sizes[50])
    """
    assert int(output_of(tmp_path, RECORDERS + source)) < 250 * 200 * 200 / 4  # of one byte a pixel


# Arguments


def test_a_record_is_a_frozen_value():
    record = Record("videos", np.array([2, 1]))
    assert record == Record(Path("videos"), (2, 1), "mp4") == pickle.loads(pickle.dumps(record))
    assert dataclasses.replace(record, format="gif").format == "gif"
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.format = "gif"


@pytest.mark.parametrize(
    "wrong",
    [
        *({"folder": folder} for folder in ("", None, 3)),
        *({"env_ids": ids} for ids in (0, [], [-1], [1, 1], [0.5], [True], "0", None)),
        *({"format": format} for format in ("avi", None, ["mp4"])),
    ],
)
def test_a_wrong_field_is_named(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        Record(**{"folder": "videos", **wrong})


def test_make_vec_checks_the_record(build, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for record, message in [
        ("videos", r"envloom\.Record"),
        (Record(tmp_path / "new", [2]), "env 2, but the ids are 0 to 1"),
        (Record(tmp_path / "file"), "it is a file"),
        (Record(tmp_path / "file/below"), "cannot record into"),
    ]:
        with pytest.raises(UsageError, match=message):
            build(Lamp, 2, record=record)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UsageError, match=r"envloom\[video\]"):
        build(Lamp, record=Record(tmp_path / "new"))
    assert os.listdir(tmp_path) == ["file"]


def test_the_folder_does_not_follow_a_later_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checked_record(Record("videos"), 1).folder == tmp_path / "videos"
