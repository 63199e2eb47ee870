"""The `envloom` command, run as a user runs it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from oracle import derived_seed
from scripts import output_of

COMMAND = [Path(sys.executable).with_name("envloom")]
if sys.platform == "win32":  # under Wine, envloom is on the path but not installed
    COMMAND = [sys.executable, "-m", "envloom"]
POLICIES = """
import gymnasium as gym
print("noise")
gym.register("Broken-v0", lambda: 1 / 0)
def left(step): return [0] * len(step)
def stray(step): return [5] * len(step)
def broken(step): return step.observations
"""


@pytest.fixture
def envloom(tmp_path):
    (tmp_path / "mine.py").write_text(POLICIES)

    def run(line):
        return subprocess.run(
            [*COMMAND, *line.split()], cwd=tmp_path, capture_output=True, text=True
        )

    return run


def test_run_reports_what_a_plain_loop_finds(envloom):
    result = envloom("run CartPole-v1 --num-envs 3 --steps 50 --seed 2 --policy mine:left --json")
    returns = []
    for i in range(3):
        env, total = gym.make("CartPole-v1"), 0
        env.reset(seed=derived_seed(2, i))
        for _ in range(50):
            total += 1
            if env.step(0)[2]:
                returns.append(total)
                total = 0
                env.reset()
    report = json.loads(result.stdout)
    assert (report["episodes"], report["mean_return"]) == (len(returns), np.mean(returns))
    assert report["steps_per_second"] == pytest.approx(150 / report["seconds"])


def test_run_with_no_finished_episode(envloom):
    result = envloom("run Pendulum-v1 --num-envs 1 --steps 5")
    assert "no episode ended" in result.stdout
    assert result.stderr == ""


@pytest.mark.needs_linux("a terminal")
def test_run_shows_a_bar_on_a_terminal():
    reader, terminal = os.openpty()
    line = [*COMMAND, "run", "CartPole-v1", "--num-envs", "1", "--steps", "300"]
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(line, stderr=terminal, stdout=subprocess.DEVNULL, env=environment, check=True)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        assert b"/300" in screen.read(4096)


def test_list_and_info(envloom):
    assert envloom("list mountaincar").stdout.split() == [
        "MountainCar-v0",
        "MountainCarContinuous-v0",
    ]
    assert "Discrete(500)" in envloom("info Taxi-v4").stdout
    report = json.loads(
        envloom('info CartPole-v1 --json --env-kwargs {"max_episode_steps":7}').stdout
    )
    assert (report["time_limit"], report["obs_shape"], report["action_size"]) == (7, [4], 2)


def test_bench_times_every_back_end_and_peer(envloom):
    result = envloom("bench CartPole-v1 --num-envs 2 --rounds 1 --seconds 0.02 --json")
    rates = json.loads(result.stdout)["steps_per_second"]
    peers = ["Gymnasium sync", "Gymnasium async"]
    process = [] if sys.platform == "win32" else ["envloom process"]
    assert list(rates) == ["envloom compiled", *process, "envloom serial", *peers, "limit"]
    assert min(rates.values()) > 0
    assert json.loads(result.stdout)["network"] == "torch"


@pytest.mark.parametrize("env", ["Blackjack-v1", "Pendulum-v1"])
@pytest.mark.needs_linux("workers")
def test_bench_of_one_back_end(envloom, env):
    flags = "--num-envs 2 --rounds 1 --seconds 0.02 --backend process --workers 1 --network numpy"
    output = envloom(f"bench {env} {flags}").stdout
    assert "a numpy policy" in output
    assert "envloom process" in output
    assert "envloom serial" not in output
    assert "cannot run" not in output


@pytest.mark.needs_linux("workers")
def test_run_takes_a_back_end_and_workers(envloom):
    line = "run CartPole-v1 --seed 0 --steps 50 --json"
    flags = ("--backend serial", "--backend process --workers 3")
    serial, process = (json.loads(envloom(f"{line} {own}").stdout) for own in flags)
    assert (serial["backend"], process["backend"], process["workers"]) == ("serial", "process", 3)
    assert serial["mean_return"] == process["mean_return"]


@pytest.mark.needs_linux("the installed command")
def test_version(envloom):
    result = envloom("--version")
    assert (result.returncode, result.stdout) == (0, f"envloom {metadata.version('envloom')}\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run Cartpole-v1", "nearest are CartPole-v1"),
        ("run CartPole-v1 --num-envs 0", "--num-envs"),
        ("run CartPole-v1 --stepz 3", "--stepz"),
        ("run CartPole-v1 --policy mine", "module:function"),
        ("run CartPole-v1 --policy mine:absent", "absent"),
        ("run CartPole-v1 --policy mine:stray", "Discrete(2), got 5"),
        ("run CartPole-v1 --policy mine:broken", "observations"),
        ("info CartPole-v1 --env-kwargs nonsense", "JSON"),
        ("bench mine:Broken-v0", "ZeroDivisionError"),
        ("run CartPole-v1 --backend fibres", "backend must be"),
        ("bench CartPole-v1 --network keras", "--network must be"),
        ("list zzzz", "no env matches"),
        ("fly", "fly"),
    ],
)
def test_a_mistake_gets_one_line(envloom, line, message):
    result = envloom(line)
    [error] = [text for text in result.stderr.splitlines() if text.startswith("envloom: ")]
    assert result.returncode != 0
    assert message in error
    assert result.stderr.endswith(error + "\n")
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


def test_import_and_help_load_no_extra(tmp_path):
    source = """
        import contextlib, sys
        import envloom
        assert "typer" not in sys.modules
        from envloom._cli.app import main

        sys.argv[1:] = ["--help"]
        with contextlib.suppress(SystemExit):
            main()
        print({"torch", "jax", "ale_py", "cv2", "minigrid", "gym", "mujoco"} & set(sys.modules))
    """
    output = output_of(tmp_path, source)
    assert "bench" in output
    assert output.endswith("set()")
