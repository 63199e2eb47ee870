"""Pictures as text, show(), and `envloom watch` in a real terminal."""

import io
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from oracle import derived_seed, same

from envloom import UsageError
from envloom._cli.watch import _ticks
from envloom._render import terminal
from envloom._render.pixels import resized
from envloom._render.terminal import to_text

COMMAND = Path(sys.executable).with_name("envloom")
NOISE = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)


def cells(text):
    """The colour codes of each pixel, read as a terminal reads them."""
    pixels = []
    for line in text.split("\n"):
        state, upper, lower = {}, [], []
        for layer, code, block in re.findall(r"\x1b\[(38|48);[25];([\d;]+)m|(▀)", line):
            if block:
                upper.append(state["38"])
                lower.append(state.get("48"))
            else:
                state[layer] = [int(number) for number in code.split(";")]
        pixels += [upper] if None in lower else [upper, lower]
    return np.array(pixels, np.uint8)


@pytest.mark.parametrize("frame", [NOISE, NOISE[:5], NOISE[:1, :1], NOISE // 128 * 255])
def test_true_colour_is_exact(frame):
    text = to_text(frame, scale=1)
    same(cells(text), frame)
    assert all(line.endswith("\x1b[0m") for line in text.split("\n"))


def test_256_colours_are_the_nearest():
    levels = [0, 95, 135, 175, 215, 255]
    cube = [(r, g, b) for r in levels for g in levels for b in levels]
    palette = np.array(cube + [(8 + 10 * i,) * 3 for i in range(24)])
    frame = np.random.default_rng(1).integers(0, 256, (20, 20, 3), np.uint8)
    frame[0] = frame[0, :, :1]  # greys
    errors = np.square(frame[:, :, None] - palette).sum(-1)
    chosen = cells(to_text(frame, "256", scale=1)) - 16
    same(np.take_along_axis(errors, chosen, 2)[..., 0], errors.min(-1))


@pytest.mark.parametrize(("paper", "ink"), [(0, 255), (255, 0), ((0, 130, 0), (255, 0, 0))])
def test_plain_text_shows_the_figure_and_not_the_background(paper, ink):
    frame = np.empty((6, 5, 3), np.uint8)
    frame[:], frame[2:4, 1:3] = paper, ink
    assert re.fullmatch(r" {5}\n [*#%@]{2}  \n {5}", to_text(frame, "none", scale=1))


@pytest.mark.parametrize(
    ("shape", "room", "size"),
    [
        ((400, 600), {"columns": 60, "rows": 50}, (40, 60)),
        ((400, 600), {"columns": 200, "rows": 10}, (20, 30)),
        ((7, 7), {"columns": 80, "rows": 24}, (42, 42)),  # whole multiples
        ((1, 900), {"columns": 9, "rows": 1}, (1, 9)),
        ((400, 600), {"scale": 0.25}, (100, 150)),
        ((400, 600), {"scale": 1e-9}, (1, 1)),
    ],
)
def test_sizes(shape, room, size):
    assert cells(to_text(np.zeros((*shape, 3), np.uint8), **room)).shape[:2] == size


def test_shrinking_averages_and_growing_repeats():
    same(resized(NOISE, 12, 15), NOISE.repeat(2, 0).repeat(3, 1))
    same(resized(NOISE, 3, 1), NOISE.reshape(3, 1, 10, 3).mean(2).round().astype(np.uint8))


@pytest.mark.parametrize("scale", [0, -1, float("nan"), float("inf"), "2", True, 1000])
def test_a_bad_scale(scale):
    with pytest.raises(UsageError, match="scale"):
        to_text(NOISE, scale=scale)


@pytest.mark.parametrize(
    ("variables", "encoding", "colours"),
    [
        ({"COLORTERM": "truecolor"}, "utf-8", "true"),
        ({"TERM": "xterm-direct"}, "utf-8", "true"),
        ({"TERM": "tmux-256color", "NO_COLOR": ""}, "utf-8", "256"),
        ({"COLORTERM": "truecolor", "NO_COLOR": "1"}, "utf-8", "none"),
        ({"COLORTERM": "truecolor"}, "ascii", "none"),
        ({"TERM": "dumb"}, "utf-8", "none"),
        ({"TERM": "vt100"}, "utf-8", "none"),
    ],
)
def test_the_colours_are_those_that_the_terminal_has(monkeypatch, variables, encoding, colours):
    monkeypatch.setattr(os, "environ", variables)
    master, slave = os.openpty()
    with open(master), open(slave, "w", encoding=encoding) as screen:
        assert terminal.colours_of(screen) == colours
    assert terminal.colours_of(io.StringIO()) == "none"


def test_show_into_a_pipe_is_plain_text(build, capsys):
    envs = build("FrozenLake-v1", 2, backend="serial", env_kwargs={"is_slippery": False})
    envs.reset()
    envs.step([0, 1])
    envs.show(1, scale=0.25)
    first, second = (to_text(frame, "none", scale=0.25) + "\n" for frame in envs.render())
    assert first != second == capsys.readouterr().out
    with pytest.raises(UsageError, match="2"):
        envs.show(2)


# envloom watch


def watch(folder, line):
    (folder / "mine.py").write_text("def left(step): print('noise'); return [0]")
    command = f"{COMMAND} watch {line}"
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)


def test_watch_into_a_pipe_plays_one_episode_to_its_last_frame(build, tmp_path):
    result = watch(tmp_path, "CartPole-v1 --policy mine:left --seed 1 --scale 0.1 --fps 1000")
    envs = build("CartPole-v1", seed=[derived_seed(1, 0)], autoreset=False)
    step, expected = envs.reset(), ""
    while True:
        n = step.episode_length[0]
        expected += to_text(envs.render()[0], "none", scale=0.1)
        expected += f"\nCartPole-v1  episode 1  step {n}  return {n}\n"
        if step.done[0]:
            break
        step = envs.step([0])
    assert result.stdout == f"{expected}episodes 1  mean return {n}\n"


def test_watch_ends_quietly_when_its_reader_does(tmp_path):
    result = watch(tmp_path, "CartPole-v1 --episodes 9999 --fps 1000 | head -1")
    assert (len(result.stdout.splitlines()), result.stderr) == (1, "")


@pytest.mark.parametrize("option", ["--fps 0", "--scale -1"])
def test_a_mistake_gets_one_line(tmp_path, option):
    result = watch(tmp_path, f"CartPole-v1 {option}")
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(rf"envloom: .*{option[2:5]}.*\n", result.stderr)


def test_the_pace_allows_for_the_work_and_never_hurries(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    times = []
    for work, _ in zip([0.25, 3, 0, 0], _ticks(2), strict=False):
        times.append(clock[0])
        clock[0] += work
    assert times == [0, 0.5, 3.5, 4]


class Pane:
    """A shell in a tmux of its own."""

    def __init__(self, socket):
        self.socket = socket
        shell = "env -u NO_COLOR COLORTERM=truecolor PYTHONUTF8=1 PS1=ready: bash --norc"
        self("new-session", "-d", "-x", "60", "-y", "20", shell)

    def __call__(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", self.socket, *arguments]
        return subprocess.check_output(command, encoding="utf-8")

    def until(self, pattern):
        deadline = time.monotonic() + 40
        while not re.search(pattern, text := self("capture-pane", "-p")):
            assert time.monotonic() < deadline, text
            time.sleep(0.05)
        return text

    def ask(self, question):
        return self("display-message", "-p", question).strip()

    def is_taken(self):
        return {"1 0": True, "0 1": False}[self.ask("#{alternate_on} #{cursor_flag}")]


@pytest.fixture
def pane(tmp_path_factory):
    if not shutil.which("tmux"):
        pytest.skip("the system lacks tmux")
    pane = Pane(tmp_path_factory.mktemp("tmux") / "s")
    yield pane
    pane("kill-server")


def test_watch_fits_the_terminal_and_gives_it_back(pane):
    pane("send-keys", f"clear; echo before; {COMMAND} watch CartPole-v1 --fps 20", "Enter")
    pane.until(r"\A(▀{57}\n){19}CartPole-v1  episode \d+  step [2-9]")
    assert pane.is_taken()
    assert "\x1b[48;2;255;255;255m" in pane("capture-pane", "-p", "-e")
    pane("resize-window", "-x", "45", "-y", "20")
    pane.until(r"\A(▀{45}\n){15}CartPole-v1 .*\n+\Z")
    pane("send-keys", "C-z")
    pane.until("Stopped")
    assert not pane.is_taken()
    pane("send-keys", "clear; echo before; fg; echo code $?", "Enter")
    pane.until("▀")
    assert pane.is_taken()
    pane("send-keys", "C-c")
    text = pane.until(r"before\n(.*\n)+ready:\s*\Z")
    assert not pane.is_taken()
    assert "▀" not in text
    assert "Traceback" not in text


def test_watch_gives_the_terminal_back_when_it_is_terminated(pane):
    pane("send-keys", f"{COMMAND} watch FrozenLake-v1 --scale 1; echo code $?", "Enter")
    pane.until(r"\A(▀{60}\n){19}FrozenLake")  # too large, so cut
    [command] = psutil.Process(int(pane.ask("#{pane_pid}"))).children()
    command.send_signal(signal.SIGTERM)
    pane.until("code 143")
    assert not pane.is_taken()


def test_show_redraws_in_place_and_keeps_what_was_on_the_screen(pane, tmp_path):
    (tmp_path / "loop.py").write_text(
        "import envloom._render.terminal\n"
        "envloom._render.terminal._PAUSE = 600\n"
        "env = envloom.make('CartPole-v1'); env.reset(); print('kept')\n"
        "for i in range(5): env.show(); print('step', i)\n"
    )
    pane("send-keys", f"{sys.executable} {tmp_path / 'loop.py'}", "Enter")
    pane.until(r"\A(▀{54}\n){18}step 4\nready:")
    history = pane("capture-pane", "-p", "-S", "-")
    assert (history.count("kept"), history.count("▀")) == (1, 54 * 18)
