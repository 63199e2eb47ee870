"""Whatever an env holds, a late save or restart gives the same future, or says that it cannot."""

import copy
import functools

import generated_envs
import pytest
from generated_envs import KINDS, Generated, Trait, random_traits
from oracle import fields, played, same
from test_restarts import kill

from envloom import CheckpointError

START = "fork"
pytestmark = pytest.mark.usefixtures("short_journal")

EVERY_KIND = {name: [Trait(name, "directly", 1, 5, "reset")] for name in KINDS}
EVERY_KIND["deleted"] = [Trait("int", "until deleted", 3, 3, "step")]
CASES = EVERY_KIND | {f"seed {seed}": random_traits(seed, seed % 3 == 0) for seed in range(60)}


@pytest.mark.parametrize("name", CASES)
def test_exact_or_said(build, name):
    traits, steps = CASES[name], 70 + len(name) % 7 + sum(map(ord, name)) % 11
    must_be_exact = all(trait.carried for trait in traits) or name == "deleted"
    constants = copy.deepcopy((generated_envs.MAPS, generated_envs.PRESETS))
    make = functools.partial(build, functools.partial(Generated, traits), 2, seed=0)
    envs, calm = make(workers=1, backend="process", on_fault="restart"), make(backend="serial")
    envs.reset(), calm.reset()
    same(played(envs, steps), played(calm, steps))
    try:
        state = envs.state_dict()
    except CheckpointError:
        assert not must_be_exact
        state = None
    future = played(calm, 60)

    if state is not None:
        loaded = make(backend="serial")
        loaded.load_state_dict(state)
        same(played(loaded, 60), future)
        assert constants == (generated_envs.MAPS, generated_envs.PRESETS)

    kill(envs)
    step = envs.step(envs.sample_actions())
    assert not (must_be_exact and step.fault.any())
    if not step.fault.any():
        same([fields(step), *played(envs, 59)], future)
