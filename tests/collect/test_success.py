"""An evaluation keeps each episode's last info, and reports the share of successes."""

import functools
import pickle

import numpy as np
import pytest
from agents import Team
from envs import Counter

import envloom


class Task(Counter):
    """The last info of an episode has the entry of `infos` that its seed chooses."""

    def __init__(self, infos):
        super().__init__(2)
        self.infos, self.index = infos, 0

    def reset(self, *, seed=None, options=None):
        self.index = (seed or 0) % len(self.infos)
        return super().reset(seed=seed)

    def step(self, action):
        *result, _ = super().step(action)
        return *result, self.infos[self.index] if self.count == 2 else {"count": self.count}


def evaluated(make, infos, seeds=range(8), max_steps=None, **arguments):
    envs = make(functools.partial(Task, infos), 3, **arguments)
    return envloom.evaluate(envs, lambda step: [0] * len(step), seeds=seeds, max_steps=max_steps)


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial")


@pytest.mark.parametrize("autoreset", [True, False])
def test_it_is_the_share_of_last_infos_that_say_so(batch, autoreset):
    infos = [{"is_success": np.float32(1)}, {"is_success": False}, {"success": 1.0}, {}]
    result = evaluated(batch, infos, autoreset=autoreset)
    assert list(result.final_info) == infos * 2
    assert "success_rate=0.5, success_ci95=(0.215, 0.785), episodes=8" in repr(result)


@pytest.mark.parametrize("wins", [0, 1, 8])
def test_the_interval_is_wilsons(serial, wins):
    from scipy.stats import binomtest

    result = evaluated(serial, [{"success": seed < wins} for seed in range(8)])
    assert result.success_rate == wins / 8
    assert result.success_ci95 == pytest.approx(binomtest(wins, 8).proportion_ci(method="wilson"))


def test_episodes_of_one_seed_are_one_sample(serial):
    infos = [{"success": True}, {"success": False}]
    once, thrice = (evaluated(serial, infos, [0, 1, 2] * count) for count in (1, 3))
    assert thrice.success_ci95 == pytest.approx(once.success_ci95)


def test_without_a_verdict_there_is_no_rate(serial):
    stopped = evaluated(serial, [{"success": True}], max_steps=1)
    assert stopped.final_info[0] == {"count": 1}
    for result in (stopped, evaluated(serial, [{"success": {"door": True}}, {"success": [1, 0]}])):
        assert result.success_rate is result.success_ci95 is None
        assert "success" not in repr(result)


@pytest.mark.parametrize("winner", ["mate_0", "mate_2"])
def test_a_groups_rate_is_the_mean_over_its_agents(multi, winner):
    class Racing(Team):
        def observed(self):
            obs, infos = super().observed()
            return obs, {a: {"is_success": a == winner} if a != "mate_1" else {} for a in infos}

    result = envloom.evaluate(multi(Racing, 2), lambda step: [0] * len(step), 4)["mate"]
    assert pickle.loads(pickle.dumps(result)).success_rate == pytest.approx(1 / 3)
