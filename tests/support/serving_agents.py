"""Envs with several agents for the server's tests."""

import numpy as np
from agents import EXAMPLES, repeatable
from gymnasium import spaces
from pettingzoo import ParallelEnv

from envloom._envs.several_agents import factory_of


class Awkward(ParallelEnv):
    """It has tuples for names, nested actions with text, and a state() that may raise."""

    possible_agents = (("bee", 0), ("bee", 1))

    def observation_space(self, agent):
        return spaces.Dict(heard=spaces.Text(3, min_length=0), lit=spaces.Box(0, 1, (), bool))

    def action_space(self, agent):
        return spaces.Dict(light=spaces.Box(0, 1, (), bool), say=spaces.Text(3))

    def state(self):
        assert self.said[0] != "bad", "no state now"
        return {"sizes": (np.array([len(x) for x in self.said]), np.ones(3, np.float32))}

    def reset(self, seed=None, options=None):
        self.agents, self.said = list(self.possible_agents), ["", ""]
        return dict.fromkeys(self.agents, {"heard": "", "lit": False}), {}  # noqa: RUF024

    def step(self, actions):
        self.said = [action["say"] for action in actions.values()]
        obs = {a: {"heard": x["say"], "lit": x["light"]} for a, x in actions.items()}
        return obs, {}, {}, {}, {}


def made_up():
    return repeatable(factory_of(EXAMPLES + "parallel_v0")())
