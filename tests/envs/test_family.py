"""A new family, added as ``catalogue.py`` says, gets all that ``Engine`` promises."""

import types

import numpy as np
import pytest
from gymnasium import spaces

import envloom
from envloom._envs import catalogue
from envloom._envs.engine import Engine
from envloom._envs.recipe import Recipe


class Plain(Engine):
    """Counts its steps. It has only what an engine must have."""

    observation_space, action_space = spaces.Box(0, 99, (1,), np.int64), spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([0]), {}

    def step(self, action):
        self.steps += 1
        return np.array([self.steps]), 1.0, False, False, {}

    def settings(self):
        return {"time_limit": 9, "frame_skip": 1, "clip_reward": False}


class Lives(Plain):
    """Has two lives of two steps each, a score, levels, a state and a picture."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    render_mode, level, score = "rgb_array", -1, 0.0

    def reset(self, *, seed=None, options=None):
        if not self.resume:
            self.steps, self.score, self.level = 0, 0.0, self.next_level or 0
        self.resume, self.next_level = False, None
        return np.array([self.steps]), {}

    def step(self, action):
        obs, reward, *_ = super().step(action)
        self.score, self.game_goes_on = 10.0 * self.steps, self.steps == 2
        return obs, reward, self.steps % 2 == 0, False, {}

    def render(self):
        return np.full((2, 2, 3), self.steps, np.uint8)

    def get_state(self):
        return bytes([self.steps, self.level, self.game_goes_on])

    def set_state(self, state):
        self.steps, self.level, self.game_goes_on = state
        self.score = 10.0 * self.steps


@pytest.fixture(autouse=True)
def family(monkeypatch):
    games = {"Plain": Plain, "Lives": Lives}
    module = types.SimpleNamespace(
        names=lambda: [f"toy/{game}" for game in games],
        recipe=lambda game, kwargs, autoreset, levels: Recipe(f"toy/{game}", games[game]),
    )
    monkeypatch.setitem(catalogue.FAMILIES, "toy", module)


def test_its_names_are_listed_and_reserved():
    assert envloom.list_envs(tag="toy") == ["toy/Lives", "toy/Plain"]
    with pytest.raises(envloom.UsageError, match="built-in"):
        envloom.register("toy/Other", Plain)


def test_the_loop_reads_its_score_lives_and_level(batch):
    envs = batch("toy/Lives", 1, levels=[7], seed=0)
    envs.reset()
    steps = [envs.step([0]) for _ in range(4)]
    assert [step.obs.item() for step in steps] == [1, 2, 3, 0]
    assert [step.terminated[0] for step in steps] == [False, True, False, True]
    assert [step.episode_over[0] for step in steps] == [False, False, False, True]
    last = steps[-1]
    assert (last.episode_return[0], last.episode_length[0], last.level[0]) == (40, 4, 7)
    assert envs.render().shape == (1, 2, 2, 3)
    assert envs.describe()["time_limit"] == 9


@pytest.mark.parametrize("game", ["Plain", "Lives"])
def test_it_can_be_saved_with_or_without_a_state_of_its_own(batch, game):
    envs, other = (batch(f"toy/{game}", 1, seed=0) for _ in range(2))
    envs.reset(), envs.step([0]), envs.step([0])
    other.load_state_dict(envs.state_dict())
    assert other.step([0]).obs.item() == 3
