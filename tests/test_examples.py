"""Every example runs, PPO learns and resumes exactly, and truncation is bootstrapped."""

import functools
import importlib.util
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from envs import Counter
from scripts import output_of, started

import envloom

EXAMPLES = Path(__file__).parent.parent / "examples"
BRIEFLY = {
    "cem": "--episodes 1",
    "ppo": "--steps 2048",
    "ppo_minigrid": "--steps 200",
    "ppo_pixels": "--steps 128 --levels 3 --held-out 2",
    "ppo_spread": "--steps 200 --episodes 4",
    "reinforce": "--steps 600",
    "sac": "--steps 1100",
    "sarsa": "--steps 1500",
    "self_play": "--steps 256 --games 6",
}


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def mean_in(output):
    return float(re.search(r"^Evaluation\(mean=(\S+),", output, re.MULTILINE)[1])


def test_none_is_left_out():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == BRIEFLY.keys()


@pytest.mark.parametrize("name", ["ppo_pixels", "reinforce", "sac"])
def test_it_runs(capsys, monkeypatch, name):
    # Each worker of each split would load Procgen's images anew.
    serial = functools.partial(envloom.make_splits, backend="serial")
    monkeypatch.setattr(envloom, "make_splits", serial)
    monkeypatch.setattr(example(name), "NUM_ENVS", 4)
    example(name).main(BRIEFLY[name].split())
    output = capsys.readouterr().out
    assert np.isfinite(mean_in(output))
    assert ("gap=" in output) == (name == "ppo_pixels")


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("ppo_spread", r"random: Evaluation\(mean=-\d.*\ntrained: Evaluation\(mean=-\d.*\n"),
        ("self_play", r"as first player: won \d of 6 games\nas second player: won \d of 6 games\n"),
    ],
    ids=["ppo_spread", "self_play"],
)
def test_it_runs_with_several_agents(capsys, monkeypatch, name, ending):
    monkeypatch.setattr(example(name), "NUM_ENVS", 4)
    example(name).main(BRIEFLY[name].split())
    assert re.fullmatch(ending, capsys.readouterr().out)


def test_ppo_on_minigrid_learns_the_same_weights_as_on_gymnasiums_vector_env(monkeypatch):
    module = example("ppo_minigrid")
    monkeypatch.setattr(module, "NUM_ENVS", 2)
    ours, theirs, other = (
        module.main([*BRIEFLY["ppo_minigrid"].split(), more]).actor.weight
        for more in ("--seed=0", "--sync", "--seed=1")
    )
    assert ours.equal(theirs)
    assert not ours.equal(other)


def test_sarsa_runs_as_a_script_without_torch(tmp_path):
    source = f"""
        import runpy, sys
        sys.argv[1:] = {BRIEFLY["sarsa"].split()}
        runpy.run_path({str(EXAMPLES / "sarsa.py")!r}, run_name="__main__")
        assert "torch" not in sys.modules
    """
    assert 0 <= mean_in(output_of(tmp_path, source)) <= 1


def test_the_planner_swings_the_pendulum_up():
    [total] = example("cem").main(BRIEFLY["cem"].split())
    assert total > -400  # random actions get about -1200


def test_ppo_reaches_its_mark(capsys):
    example("ppo").main([])
    output = capsys.readouterr().out
    assert "episodes=100" in output
    assert mean_in(output) >= 475


def test_ppo_stops_and_resumes_to_the_same_weights(tmp_path, capsys):
    import torch

    def run(name, *more):
        example("ppo").main([*BRIEFLY["ppo"].split(), f"--checkpoint={tmp_path / name}", *more])
        return capsys.readouterr().out, torch.load(tmp_path / name)["agent"]

    output, weights = run("new/straight.pt")
    first_half, halfway = run("resumed.pt", "--stop-after=1")
    second_half, resumed = run("resumed.pt")
    assert first_half + second_half == output
    assert all(torch.equal(weights[name], resumed[name]) for name in weights)
    assert not any(torch.equal(weights[name], halfway[name]) for name in weights)
    with pytest.raises(SystemExit, match="with --seed 0"):
        run("resumed.pt", "--seed=7")


def test_ppo_killed_as_it_saves_resumes_to_the_same_weights(tmp_path, monkeypatch):
    import torch

    module, arguments = example("ppo"), ["--env=Hopper-v5", "--steps=768", "--episodes=0"]
    source = f"""
        import os, signal, sys, torch
        sys.path.insert(0, {str(EXAMPLES)!r})
        import ppo

        def save(state, path, save=torch.save):
            save(state, path)
            if state["update"] == 2:
                os.truncate(path, 100)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.set_num_threads({torch.get_num_threads()})
        torch.save, ppo.NUM_ENVS, ppo.SAVE_EVERY = save, 4, 1
        ppo.main({arguments} + ["--checkpoint=killed.pt"])
    """

    def run(name):
        module.main([*arguments, f"--checkpoint={tmp_path / name}"])
        return torch.load(tmp_path / name)["agent"]

    monkeypatch.setattr(module, "NUM_ENVS", 4)
    with started(tmp_path, source) as process:
        _, errors = process.communicate(timeout=120)
    assert process.returncode == -signal.SIGKILL, errors
    assert torch.load(tmp_path / "killed.pt")["update"] == 1
    straight, resumed = run("straight.pt"), run("killed.pt")
    assert all(torch.equal(straight[name], resumed[name]) for name in straight)


class Appraiser:
    """An agent to which an observation is worth 10, plus its count."""

    def value(self, obs):
        return obs[..., 0] + 10

    def __call__(self, obs):
        return None, self.value(obs)

    def act(self, step):
        return envloom.Decision([0] * len(step), value=self.value(step.obs))


@pytest.fixture
def endings(build):
    """Two steps of three envs, which terminate, run out of time, and do both."""

    def endings(autoreset):
        flags = [(True, False), (False, True), (True, True)]
        envs = [functools.partial(Counter, 2, ending) for ending in flags]
        envs = build(envs, backend="serial", array="torch", autoreset=autoreset)
        envs.reset()
        return envloom.rollout(envs, Appraiser().act, 4)

    return endings


@pytest.mark.parametrize("name", ["ppo", "ppo_pixels"])
def test_ppo_bootstraps_from_the_true_last_observation_at_truncation_only(endings, name):
    module = example(name)
    _, target = module.advantages_and_targets(Appraiser(), endings(autoreset=True))
    for time in (1, 3):
        assert target[time].tolist() == pytest.approx([1, 1 + module.DISCOUNT * 12, 1])


def test_reinforce_bootstraps_at_truncation_only(endings):
    module = example("reinforce")
    returns = module.returns_to_go(lambda obs: obs + 10, endings(autoreset=False))
    reward = 1 - module.DISCOUNT
    last = np.array([reward, reward + module.DISCOUNT * 12, reward])
    np.testing.assert_allclose(returns[:2], [reward + module.DISCOUNT * last, last], 1e-5)
    assert not returns[2:].any()


def test_self_play_passes_each_players_result_back_over_the_rivals_turns():
    import torch

    module, columns = example("self_play"), iter([0, 1, 0, 1, 0, 1, 0] * 2)  # two wins for column 0

    def play(step):
        return envloom.Decision([next(columns)], value=torch.zeros(1))

    with envloom.make_multi(
        module.ENV, 1, backend="serial", array="torch", transform=module.planes
    ) as envs:
        envs.reset()
        data = envloom.rollout(envs, play, 14)["player"]
    advantage, _ = module.advantages_and_targets(lambda x: (None, torch.zeros(len(x))), data)
    decay = module.DISCOUNT * module.GAE_LAMBDA
    winner, loser = (advantage[:, 0, seat][data.mask[:, 0, seat]].tolist() for seat in (0, 1))
    assert winner == pytest.approx([decay**3, decay**2, decay, 1] * 2)
    assert loser == pytest.approx([-(decay**2), -decay, -1] * 2)
