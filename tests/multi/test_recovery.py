"""Checkpoints, restarts, timeouts and pictures of envs with several agents."""

import av
import numpy as np
import pytest
import supersuit
from agents import REAL, Colony, by_agent, future
from pettingzoo.utils import parallel_to_aec
from scripts import kill

import envloom

START = "fork"
SAVED = [name for name in REAL if "generated" not in name]


@pytest.mark.parametrize("name", SAVED)
def test_a_checkpoint_gives_the_same_future(multi, short_journal, name):
    kwargs, steps = REAL[name]
    envs = multi(name, 1, seed=1, env_kwargs=kwargs)
    envs.reset()
    future(envs, steps + 1)
    state, other = envs.state_dict(), multi(name, 1, env_kwargs=kwargs)
    other.load_state_dict(state)
    np.testing.assert_equal(by_agent(other.observe().values()), by_agent(envs.observe().values()))
    np.testing.assert_equal(future(other, steps), future(envs, steps))


def test_a_file_moves_between_back_ends_with_wrappers(multi, tmp_path):
    arguments = {"env_kwargs": {"max_cycles": 5}, "wrappers": [supersuit.frame_stack_v1]}
    envs = multi("mpe2.simple_tag_v4", 3, seed=1, backend="process", **arguments)
    envs.reset()
    future(envs, 7)
    envs.save(tmp_path / "tag.safetensors")
    other = multi("mpe2.simple_tag_v4", 3, **arguments)
    other.load(tmp_path / "tag.safetensors")
    np.testing.assert_equal(future(other, 6), future(envs, 6))
    groups = {"one": ["adversary_0"], "two": ["adversary_1", "adversary_2"], "prey": ["agent_0"]}
    with pytest.raises(envloom.CheckpointError, match="another kind of batch"):
        multi("mpe2.simple_tag_v4", 3, groups=groups, **arguments).load(
            tmp_path / "tag.safetensors"
        )


class Shifting(Colony):
    """It makes up its agents, and the size of an ant's observation changes with each episode."""

    def __init__(self):
        super().__init__(ants=0, steps=2)
        self.possible_agents, self.size = [], 0

    def observation_space(self, agent):
        from gymnasium.spaces import Box

        return Box(-np.inf, np.inf, (self.size,))

    def reset(self, seed=None, options=None):
        self.size = self.size % 3 + 1
        return super().reset(seed, options)

    def observed(self, agents):
        return {agent: self.rng.random(self.size) for agent in agents}


def test_made_up_groups_keep_their_names(multi):
    envs, other = multi(Shifting, 2, seed=0), multi(Shifting, 2)
    envs.reset()
    future(envs, 5)
    other.load_state_dict(envs.state_dict())
    assert other.obs_shape == envs.obs_shape
    assert [envs.obs_shape[name] for name in ("ant", "ant#2", "ant#3")] == [(1,), (2,), (3,)]
    np.testing.assert_equal(future(other, 5), future(envs, 5))


@pytest.mark.parametrize("name", ["mpe2.simple_tag_v4", "pettingzoo.classic.connect_four_v3"])
@pytest.mark.needs_linux("workers")
def test_a_killed_worker_changes_nothing(multi, short_journal, name):
    kwargs = {"env_kwargs": REAL[name][0], "seed": 0}
    envs, plain = (
        multi(name, 2, backend="process", on_fault="restart", **kwargs),
        multi(name, 2, **kwargs),
    )
    envs.reset()
    plain.reset()
    for steps in (3, 25, 8):
        np.testing.assert_equal(future(envs, steps), future(plain, steps))
        kill(envs)
    np.testing.assert_equal(future(envs, 3), future(plain, 3))


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("turns", [False, True])
def test_a_fault_cuts_every_open_decision(multi, turns, autoreset):
    def factory():
        env = Colony(ants=1, life=9, fail=(2, "exit"))
        return parallel_to_aec(env) if turns else env

    envs = multi(factory, 1, backend="process", on_fault="restart", autoreset=autoreset)
    steps = envs.reset()
    for _ in range(4 if turns else 2):
        steps = envs.step({group: [1] * len(step.running) for group, step in steps.items()})
    for group, step in steps.items():
        flags = step.fault, step.truncated, step.env_done, step.acted, step.terminated, step.reward
        assert [x.tolist() for x in flags] == [[True]] * 3 + [[0]] * 3
        assert (step.episode_return.tolist(), step.episode_length.tolist()) == ([1], [1])
        assert step.final_obs[0, 0] == step.prev_obs[0, 0] == 1
        assert "code 3" in step.final_info[0]["fault"]
        acts = autoreset and (group == "queen" or not turns)
        assert (len(step.running), step.first[0]) == (acts, acts)


def test_a_timeout(multi):
    envs = multi([Colony, lambda: Colony(fail=(1, "hang"))], backend="process", timeout=1.0)
    envs.reset()
    with pytest.raises(envloom.EnvError, match="env 1 passed the timeout"):
        envs.step(envs.sample_actions())


@pytest.mark.parametrize("name", [name for name in REAL if "generated" not in name])
def test_pictures_are_those_of_the_bare_env(multi, name):
    kwargs = REAL[name][0]
    early = {"render_mode": "rgb_array"} if "chess" in name else {}  # its constructor must know
    envs = multi(name, 1, seed=[4], env_kwargs=kwargs | early)
    bare = envloom._envs.several_agents.factory_of(name)(render_mode="rgb_array", **kwargs)
    envs.reset()
    bare.reset(seed=4)
    assert np.array_equal(envs.render()[0], bare.render())


def test_recording(multi, backend, tmp_path):
    record = envloom.Record(tmp_path, env_ids=[1])
    envs = multi(
        "pettingzoo.classic.tictactoe_v3", 2, backend=backend, record=record, autoreset=False
    )
    envs.reset()
    for square in [0, 3, 1, 4, 2]:
        envs.step({"player": [square] * 2})
    envs.close()
    [video] = tmp_path.iterdir()
    with av.open(video) as file:
        assert sum(1 for _ in file.decode(video=0)) == 6
