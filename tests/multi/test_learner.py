"""Normalisation and snapshots of envs with several agents."""

import pickle

import numpy as np
import pytest
from agents import Colony, by_agent, future
from pettingzoo.utils import parallel_to_aec
from stable_baselines3.common.running_mean_std import RunningMeanStd

import envloom

START = "fork"
NORMALIZE = envloom.Normalize(gamma=0.9, clip=3.0)


def turns():
    return parallel_to_aec(Colony(ants=1, life=9))


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("env", [Colony, turns])
def test_each_group_has_the_statistics_of_its_own_rows(multi, env, autoreset):
    envs = multi(env, 3, seed=0, normalize=NORMALIZE, autoreset=autoreset)
    plain = multi(env, 3, seed=0, autoreset=autoreset)
    moments = {g: (RunningMeanStd(shape=x), RunningMeanStd()) for g, x in plain.obs_shape.items()}
    returns, seen, steps, raws = {}, {}, envs.reset(), plain.reset()
    for time in range(20):
        for group, step in steps.items():
            raw, (of_obs, of_return) = raws[group], moments[group]
            np.testing.assert_equal(by_agent([step.raw]), by_agent([raw]))
            np.testing.assert_equal(by_agent([step.raw.running]), by_agent([raw.running]))
            if len(raw.running):
                of_obs.update(raw.running.obs)
            rows = {key: row for key, row in by_agent([raw]).items() if row["acted"]}
            for key, row in rows.items():
                returns[key] = returns.get(key, 0) * 0.9 + row["reward"]
            if rows:
                of_return.update(np.array([returns[key] for key in rows]))
            returns |= {key: 0 for key, row in rows.items() if row["done"]}
            for ours, theirs in [
                (step.running.obs, raw.running.obs),
                (step.final_obs, raw.final_obs),
            ]:
                expected = (theirs - of_obs.mean) / np.sqrt(of_obs.var + 1e-8)
                np.testing.assert_allclose(ours, expected.clip(-3, 3), atol=1e-4)
            expected = raw.reward / np.sqrt(of_return.var + 1e-8)
            np.testing.assert_allclose(step.reward, expected.clip(-3, 3), atol=1e-5)
            for key, row in by_agent([step]).items():
                assert not row["acted"] or np.array_equal(row["prev_obs"], seen[key])
            seen |= {key: row["obs"] for key, row in by_agent([step.running]).items()}
        actions = envs.sample_actions()
        if not actions or time == 14:
            returns, steps, raws = {}, envs.reset(), plain.reset()
        else:
            steps, raws = envs.step(actions), plain.step(actions)


def test_statistics_are_saved_shared_and_kept_out_of_evaluations(multi, backend):
    envs = multi(turns, 2, seed=0, normalize={"ant": NORMALIZE}, backend=backend)
    envs.reset()
    data = envloom.rollout(envs, lambda step: [1] * len(step), 9)
    assert data["queen"].raw is data["queen"]
    ants = pickle.loads(pickle.dumps(data["ant"]))
    assert ants.raw.reward[ants.mask].tolist() == [1] * 8 != ants.reward[ants.mask].tolist()
    assert ants.raw.obs[ants.mask][::2, 0].tolist() == [0, 1, 2, 3]
    other = multi(turns, 2, normalize={"ant": NORMALIZE})
    other.load_state_dict(envs.state_dict())
    np.testing.assert_equal(future(other, 9), future(envs, 9))
    before = envs.normalizer["ant"].state_dict()
    viewer = multi(turns, 1, normalize={"ant": envs.normalizer["ant"].frozen()})
    viewer.reset()
    running = viewer.step({"queen": [0]})["ant"].running
    assert np.array_equal(running.obs, envs.normalizer["ant"].normalize_obs(running.raw.obs))
    assert envloom.evaluate(envs, lambda step: [1] * len(step), 2)["ant"].mean == 6
    assert envs.normalizer["ant"].state_dict() == before
    with pytest.raises(envloom.UsageError, match=r"normalize has \['bee'\]"):
        multi(turns, normalize={"bee": NORMALIZE})


@pytest.mark.parametrize("normalize", [None, NORMALIZE])
@pytest.mark.parametrize("env", [Colony, "pettingzoo.classic.connect_four_v3"])
def test_a_snapshot_goes_into_any_env(multi, backend, env, normalize):
    def play():
        for _ in range(9):
            running = {group: step.running for group, step in envs.observe().items()}
            yield envs.step({g: step.episode_length % 2 for g, step in running.items()}).values()

    def of_env(steps, env_id):
        rows = by_agent(step.raw for step in steps).items()
        return {agent: row | {"env_id": 0} for (i, agent), row in rows if i == env_id}

    envs = multi(env, 2, seed=0, backend=backend, normalize=normalize)
    envs.reset()
    future(envs, 3)
    [snapshot], then = pickle.loads(pickle.dumps(envs.snapshot([1]))), envs.observe().values()
    expected = [of_env(steps, 1) for steps in (then, *play())]
    now = envs.restore(snapshot).values()
    np.testing.assert_equal([of_env(steps, 0) for steps in (now, *play())], expected)
