"""Whatever an env holds, a late save or restart gives the same future, or says that it cannot."""

import copy
import functools

import generated_envs
import gymnasium as gym
import pytest
from generated_envs import KINDS, Generated, Trait, random_traits
from oracle import fields, played, same
from scripts import kill
from stateful import Walk

from envloom import CheckpointError
from envloom._runner import restore_points
from envloom._state import journal

START = "fork"

EVERY_KIND = {name: [Trait(name, "directly", 1, 5, "reset")] for name in KINDS}
EVERY_KIND["deleted"] = [Trait("int", "until deleted", 3, 3, "step")]
CASES = EVERY_KIND | {f"seed {seed}": random_traits(seed, seed % 3 == 0) for seed in range(16)}


@pytest.fixture(params=["restore points", "sketches"])
def long_run(request, short_journal, monkeypatch):
    """Imitates a long run: many restore points, or an early one and then many sketches."""
    if request.param == "sketches":
        monkeypatch.setattr(journal, "PATIENCE", 10**9)
        monkeypatch.setattr(restore_points, "_SKETCH_PATIENCE", 0)


@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize("name", CASES)
def test_a_save_and_a_restart_are_exact_or_say_that_they_are_not(build, name):
    traits, steps = CASES[name], 70 + len(name) % 7 + sum(map(ord, name)) % 11
    must_be_exact = all(trait.saveable for trait in traits) or name == "deleted"
    constants = copy.deepcopy((generated_envs.MAPS, generated_envs.PRESETS))
    make = functools.partial(build, functools.partial(Generated, traits), 2, seed=0)
    envs, control = make(workers=1, backend="process", on_fault="restart"), make(backend="serial")
    envs.reset(), control.reset()
    same(played(envs, steps), played(control, steps))
    try:
        state = envs.state_dict()
    except CheckpointError:
        assert not must_be_exact
        state = None
    future = played(control, 60)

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


@pytest.mark.parametrize("long_run", ["sketches"], indirect=True)
def test_a_sketch_spares_a_save_most_of_its_replay(batch, long_run):
    wrappers = [gym.wrappers.NormalizeObservation, gym.wrappers.RecordEpisodeStatistics]
    saved, loaded = (batch(Walk, 2, seed=0, wrappers=wrappers, levels=range(99)) for _ in range(2))
    saved.reset()
    played(saved, 200)
    saved.call("push", 1)
    loaded.load_state_dict(saved.state_dict())
    assert (
        loaded._core.records.journal.history(0).steps
        < 30
        < saved._core.records.journal.history(0).steps
    )
    same([row["obs"] for row in played(loaded, 40)], [row["obs"] for row in played(saved, 40)])
