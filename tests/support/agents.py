"""Envs with several agents, and a plain loop over bare ones that says what a batch must give."""

import copy
import os
import time
from collections import Counter

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from envloom._envs.several_agents import factory_of

EXAMPLES = "pettingzoo.test.example_envs.generated_agents_"
# Each has its arguments, and enough steps for every env to end an episode.
REAL = {
    "mpe2.simple_spread_v4": ({"max_cycles": 6}, 14),
    "mpe2.simple_tag_v4": ({"max_cycles": 6, "continuous_actions": True}, 14),
    "mpe2.simple_speaker_listener_v4": ({"max_cycles": 6}, 14),
    "pettingzoo.butterfly.knights_archers_zombies_v11": ({"max_cycles": 10}, 12),
    "pettingzoo.butterfly.pistonball_v6": ({"max_cycles": 3, "n_pistons": 4}, 4),
    "pettingzoo.sisl.multiwalker_v10": ({"max_cycles": 10}, 12),
    "pettingzoo.sisl.pursuit_v6": ({"max_cycles": 3, "n_evaders": 4, "n_pursuers": 3}, 5),
    "pettingzoo.classic.tictactoe_v3": ({}, 25),
    "pettingzoo.classic.connect_four_v3": ({}, 45),
    "pettingzoo.classic.chess_v6": ({}, 8),
    "pettingzoo.classic.leduc_holdem_v4": ({}, 40),
    EXAMPLES + "parallel_v0": ({"max_cycles": 25}, 30),
    EXAMPLES + "parallel_cust_agentid_v0": ({"max_cycles": 25}, 30),
    EXAMPLES + "env_v0": ({}, 120),
    EXAMPLES + "env_cust_agentid_v0": ({}, 60),
    EXAMPLES + "env_action_mask_info_v0": ({}, 60),
    EXAMPLES + "env_action_mask_obs_v0": ({}, 60),
}


class Colony(ParallelEnv):
    """Ants and a queen. Ant `i` is born at step `i`, and lives `life` steps. All end at `steps`.

    An observation is the step, the agent's number and a draw. The reward is the action.
    """

    metadata = {"render_modes": []}  # noqa: RUF012

    def __init__(self, ants=3, life=2, steps=6, fail=None):
        self.possible_agents = ["queen", *(f"ant_{i}" for i in range(ants))]
        self.life, self.steps, self.fail = life, steps, fail
        self.rng, self.bonus = np.random.default_rng(0), 0.0

    def observation_space(self, agent):
        return spaces.Box(-1, 1000, (2,) if agent == "queen" else (3,))

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "queen" else 4)

    def state(self):
        return np.array([self.t, len(self.agents)])

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t, self.agents = (options or {}).get("t", 0), ["queen", "ant_0"]
        self.born = dict.fromkeys(self.agents, self.t)
        return self.observed(self.agents), {a: {"start": True} for a in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        if self.fail and self.t == self.fail[0]:
            {"exit": lambda: os._exit(3), "hang": lambda: time.sleep(60)}[self.fail[1]]()
        rewards = {a: float(action) + self.bonus for a, action in actions.items()}
        if f"ant_{self.t}" in self.possible_agents and self.t < self.steps:
            self.born[f"ant_{self.t}"] = self.t
            self.agents = [f"ant_{self.t}", *self.agents]
        listed, cut = self.agents, self.t >= self.steps
        dead = {a: a != "queen" and self.t - self.born[a] >= self.life for a in listed}
        self.agents = [a for a in listed if not (dead[a] or cut)]
        infos = {a: {"t": self.t, "who": a} for a in listed}
        return self.observed(listed), rewards, dead, dict.fromkeys(listed, cut), infos

    def observed(self, agents):
        draw = self.rng.random()
        return {a: [self.t, draw] if a == "queen" else [self.t, int(a[4:]), draw] for a in agents}


class Team(ParallelEnv):
    """Three mates. One earns 1 for the action that is its number. An observation shows that number.

    They end at `steps`: all truncated, or with `ends="mixed"` the first one terminated. The second
    is terminated at step `dies`, and step `fail` raises. A mask in the info forbids one action.
    """

    metadata = {"render_modes": []}  # noqa: RUF012
    state_space = spaces.Box(0, 100, (1,))

    def __init__(self, steps=4, ends="cut", dies=None, fail=None, strict=False):
        self.possible_agents, self.starters = [f"mate_{i}" for i in range(3)], 3
        self.steps, self.ends, self.dies, self.fail, self.strict = steps, ends, dies, fail, strict
        self.rng, self.render_mode = np.random.default_rng(0), None

    def observation_space(self, agent):
        return spaces.Box(0, 100, (5,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([self.t], np.float32)

    def lengthen(self):
        self.steps += 1
        return self.steps

    def allowed(self, agent):
        return np.arange(3) != (int(agent[-1]) + 1) % 3

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t, self.agents = (options or {}).get("t", 0), self.possible_agents[: self.starters]
        return self.observed()

    def step(self, actions):
        self.t += 1
        assert self.t != self.fail
        assert not self.strict or all(self.allowed(a)[x] for a, x in actions.items())
        (obs, infos), cut = self.observed(), self.t >= self.steps
        rewards = {a: float(actions[a] == int(a[-1])) for a in obs}
        dead = {"mate_0": cut and self.ends == "mixed", "mate_1": self.t == self.dies}
        dead = {a: dead.get(a, False) for a in obs}
        self.agents = [a for a in obs if not (dead[a] or cut)]
        return obs, rewards, dead, {a: cut and not dead[a] for a in obs}, infos

    def observed(self):
        rows = {a: [self.t, self.rng.random(), *np.eye(3)[int(a[-1])]] for a in self.agents}
        infos = {a: {"t": self.t, "action_mask": self.allowed(a)} for a in self.agents}
        return {a: np.array(row, np.float32) for a, row in rows.items()}, infos


class BareEnv:
    """Plays one env as PettingZoo's manual does, and lists each decision once its outcome is known.

    `turn` has the observation and the info of each agent that must act. `paid` is all the reward
    that the env has given to each.
    """

    def __init__(self, env, has_state=True):
        self.has_state = has_state and callable(env.unwrapped.state)
        self.env, self.turn_based, self.paid = env, hasattr(env, "agent_iter"), Counter()

    def reset(self, seed):
        result = self.env.reset(seed=seed)
        self.open, self.totals, self.lengths, self.unpaid = {}, Counter(), Counter(), Counter()
        self.turn, self.rows = {}, {}
        if self.turn_based:
            self.next_turn()
        for agent in () if self.turn_based else self.env.agents:
            self.give(agent, result[0][agent], 0, False, False, result[1][agent])

    def step(self, actions):
        self.open |= {agent: (self.turn[agent][0], action) for agent, action in actions.items()}
        self.turn, self.rows = {}, {}
        if self.turn_based:
            self.env.step(*actions.values())
            self.next_turn()
            return
        obs, rewards, *rest = self.env.step({agent: actions[agent] for agent in self.env.agents})
        for agent in obs:
            self.give(agent, obs[agent], rewards.get(agent, 0), *(x[agent] for x in rest))

    def next_turn(self):
        for agent in self.env.agent_iter():
            self.give(agent, *self.env.last())
            if self.turn:
                return
            self.env.step(None)

    def give(self, agent, obs, reward, terminated, truncated, info):
        obs, info, done = copy.deepcopy(obs), copy.deepcopy(info), terminated or truncated
        for sums in (self.paid, self.totals, self.unpaid):
            sums[agent] += float(reward)
        if not done:
            self.turn[agent] = obs, info
        acted = agent in self.open
        if acted or (done and self.unpaid[agent]):
            self.lengths[agent] += acted
            self.rows[agent] = {
                **dict(zip(("prev_obs", "action"), self.open.pop(agent, (obs,)), strict=False)),
                "acted": acted,
                "reward": np.float32(self.unpaid.pop(agent)),
                "terminated": terminated,
                "truncated": truncated,
                "final_obs": obs,
                "final_info": info,
                "episode_return": self.totals[agent],
                "episode_length": self.lengths[agent],
            }

    def state(self):
        try:
            return self.env.state() if self.has_state else None
        except NotImplementedError:
            return None


def row_of(value, index):
    if isinstance(value, dict):
        return {key: row_of(part, index) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(row_of(part, index) for part in value)
    return None if value is None else value[index]


def assert_same(ours, theirs, what):
    """An env may give a wider type than its space has, and is then rounded."""
    if isinstance(theirs, dict | tuple):
        assert len(ours) == len(theirs), what
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_same(ours[key], theirs[key], what)
    else:
        dtype = getattr(ours, "dtype", None)
        assert np.array_equal(ours, theirs if dtype is None else np.asarray(theirs, dtype)), what


def by_agent(steps):
    """Each row of these steps as a dict of fields, under its env and its agent's name."""
    rows = {}
    for step in steps:
        fields, places = step.as_dict(), list(zip(step.env_id, step.agent_id, strict=True))
        assert places == sorted(set(places))
        for index, key in enumerate(zip(step.env_id.tolist(), step.agent, strict=True)):
            rows[key] = {name: row_of(value, index) for name, value in fields.items()}
    return rows


def future(envs, steps):
    rows = []
    for _ in range(steps):
        result = envs.step(envs.sample_actions()).values()
        rows.append([by_agent(result), by_agent(step.running for step in result)])
    return rows


def play(envs, factory, steps, seed=3):
    """Compares a batch with bare envs under random actions. Returns the episodes ended."""
    autoreset = envs.describe()["autoreset"]
    bare = [BareEnv(factory(), envs.describe()["state"]) for _ in range(envs.num_envs)]
    result = envs.reset(seed=seed)
    for env, own in zip(bare, envs.seeds, strict=True):
        env.reset(own)
    paid, ended, seen = Counter(), 0, {}
    for _ in range(steps):
        running = by_agent(step.running for step in result.values())
        assert running.keys() == {(i, agent) for i, env in enumerate(bare) for agent in env.turn}
        if not running:
            break
        for (i, agent), row in running.items():
            assert row["first"] == (bare[i].lengths[agent] == 0)
            assert_same(row["info"], bare[i].turn[agent][1], "info")
            assert_same(row["obs"], bare[i].turn[agent][0], "obs")
            assert_same(row["state"], bare[i].state(), "state")
            seen[i, agent] = row["obs"]
        actions, given = envs.sample_actions(), [{} for _ in bare]
        for group, chosen in actions.items():
            acting = result[group].running
            for index, (i, agent) in enumerate(zip(acting.env_id, acting.agent, strict=True)):
                given[i][agent] = row_of(chosen, index)
        result = envs.step(actions)
        rows, places = by_agent(result.values()), by_agent(s.running for s in result.values())
        for i, env in enumerate(bare):
            if not given[i]:
                continue
            env.step(given[i])
            expected, state, is_over = env.rows, copy.deepcopy(env.state()), not env.turn
            ended += is_over
            if is_over and autoreset:
                env.reset(None)
            for agent, fields in expected.items():
                row = rows.pop((i, agent))
                paid[i, agent] += float(row["reward"])
                for name in fields:
                    assert_same(row[name], fields[name], name)
                assert row["env_done"] == is_over
                if row["acted"]:
                    assert_same(row["prev_obs"], seen[i, agent], "what the policy saw")
                assert_same(row["final_state"], state, "final_state")
                assert row["first"] == (is_over and (i, agent) in places)
                now = places.get((i, agent))
                for name in ("obs", "info", "state"):
                    assert_same(row[name], now[name] if now else row[f"final_{name}"], name)
        assert not rows
    for i, env in enumerate(bare):
        for agent, total in env.paid.items():
            assert np.isclose(paid[i, agent] + env.unpaid[agent], total, atol=1e-4)
    return ended


def repeatable(env):
    """PettingZoo's example envs draw observations and states that their seed does not decide."""
    core = env.unwrapped

    def observe(agent):
        space = core.observation_space(agent)
        space.seed(core.num_steps + len(core.agents))
        return space.sample()

    core.observe, core.state = observe, lambda: np.array([core.num_steps, len(core.agents)])
    return env


def play_real(make, name, **arguments):
    """`make` is `make_multi`, or something like it."""
    (kwargs, steps), wrap = REAL[name], repeatable if EXAMPLES in name else lambda env: env
    envs = make(name, 2, env_kwargs=kwargs, wrappers=[wrap], **arguments)
    return play(envs, lambda: wrap(factory_of(name)(**kwargs)), steps)
