"""The `envloom` command on envs with several agents."""

import json
import subprocess
import sys

import pytest
from agents import EXAMPLES
from PIL import Image
from scripts import ENVIRONMENT

MINE = """
import agents, envloom
envloom.register("colony", agents.Colony)
def parallel_env(): return Drawn()  # it takes no render_mode
class Drawn(agents.Colony):
    def render(self): return [[[0, 0, 0]]]
def most(step): return [{"queen": 1, "ant": 3}[step.group]] * len(step)
def first_legal(step): return step.action_mask.argmax(1)
each = {"queen": most, "ant": lambda step: step.agent_id}
half = {"queen": most}
"""


@pytest.fixture
def envloom(tmp_path):
    (tmp_path / "my").mkdir()
    (tmp_path / "my" / "envs.py").write_text(MINE)

    def run(line, code=0):
        command = [sys.executable, "-m", "envloom", *line.split()]
        environment = {**ENVIRONMENT, "SDL_VIDEODRIVER": "dummy"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return run


def fields(text):
    return {name: value.strip() for name, _, value in (x.partition("  ") for x in text.split("\n"))}


def test_run_reports_returns_by_group(envloom):
    """The queen lives six steps and an ant two, and each is paid its action."""
    line = "run colony --num-envs 2 --steps 13 --policy my.envs:each --backend process --json"
    report = json.loads(envloom(line))
    assert (report["episodes"], report["mean_return"]) == (4, {"queen": 6, "ant": 2})
    shown = fields(envloom("run my.envs --steps 2 --policy my.envs:most --backend serial"))
    assert (shown["episodes"], shown["mean return[ant]"]) == ("0", "6")
    assert shown["mean return[queen]"] == "none: no episode ended"


def test_a_recorded_game_is_resumed(envloom, tmp_path):
    line = "run pettingzoo.classic.tictactoe_v3 --num-envs 1 --policy my.envs:first_legal --json"
    early = envloom(f"{line} --steps 6 --save game --record films --record-format gif")
    assert json.loads(early)["mean_return"] == {"player": None}
    with Image.open(next((tmp_path / "films").glob("*.gif"))) as film:
        assert film.n_frames == 7
    report = json.loads(envloom(f"{line} --steps 1 --resume game"))
    assert (report["episodes"], report["mean_return"]) == (1, {"player": 0})


def test_list_and_info(envloom):
    assert envloom("list chess_").split() == ["pettingzoo.classic.chess_v6"]
    report = json.loads(envloom("info mpe2.simple_tag_v4 --json"))
    assert report["obs_shape"] == {"adversary": [16], "agent": [14]}
    assert report["action_space"] == {"adversary": "Discrete(5)", "agent": "Discrete(5)"}
    assert (report["agents"]["agent"], report["turn_based"]) == (["agent_0"], False)
    made_up = fields(envloom(f"info {EXAMPLES}env_v0"))
    assert made_up["turn_based"] == "True"
    assert any(name.startswith("action_space[type") for name in made_up)


def test_watch_shows_each_group_s_return(envloom):
    lines = envloom("watch my.envs --policy my.envs:most --fps 1000 --episodes 2").splitlines()
    captions = [line.removeprefix("my.envs  ") for line in lines if line.startswith("my.envs")]
    assert len(captions) == 14
    assert captions[1] == "episode 1  step 1  return queen 1, ant 1.5"
    assert captions[7] == "episode 2  step 0  return queen 0, ant 0  last queen 6, ant 6"
    assert lines[-1] == "episodes 2  mean return queen 6, ant 6"


def test_watch_draws_chess(envloom):
    text = envloom("watch pettingzoo.classic.chess_v6 --steps 1 --fps 1000 --scale 0.05")
    before, after, _ = text.split("pettingzoo.classic.chess_v6  episode 1")
    assert before.strip()
    assert after.partition("\n")[2] != before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info mpe2.simple_tagg_v4", "the nearest are mpe2.simple_tag_v4"),
        ("run colony --policy my.envs:half --backend serial", "no policy for the group 'ant'"),
    ],
)
def test_a_mistake_names_its_cause(envloom, line, message):
    assert message in envloom(line, code=2)
