"""isolate_random=True: each env has its own state of the global generators."""

import functools
import random
import sys

import numpy as np
import pytest
from oracle import fields, played, resumes, same
from scripts import kill, output_of
from stateful import Thing, Walk

from envloom import CheckpointError
from envloom._envs import isolation

START = "fork"


def draw():
    """An odd number of normal draws, so that each generator keeps one for the next call."""
    own = np.random.normal() + random.gauss(0, 1) + np.random.randint(9)
    return own + sys.modules["torch"].randn(1).item() if "torch" in sys.modules else own


class Global(Walk):
    def __init__(self):
        super().__init__()
        self.walls = [Thing()]  # not plain data, so only the constructor's seed can bring it back
        self.walls[0].wear = draw()

    def extra(self):
        return draw() + self.walls[0].wear

    def roll(self):
        return draw()


@pytest.fixture(autouse=True)
def torch():
    import torch

    return torch


def seed_all(seed):
    random.seed(seed), np.random.seed(seed), sys.modules["torch"].manual_seed(seed)


@pytest.mark.parametrize("raw_memory", [True, False])
def test_an_env_plays_as_it_would_alone_and_the_caller_is_left_alone(
    batch, monkeypatch, raw_memory
):
    if raw_memory:
        assert isolation._state_memory(np.random.get_bit_generator()) is not None
    else:
        monkeypatch.setattr(isolation, "_state_memory", lambda bits: None)
    seed_all(9)
    callers = [draw() for _ in range(13)]
    seed_all(9)
    envs, own = batch(Global, 3, seed=[4, 5, 6], isolate_random=True), [draw()]
    rows = [envs.reset().obs[1]]
    for _ in range(12):
        rows.append(envs.step([0, 0, 0]).obs[1])
        own.append(draw())
    assert own == callers
    seed_all(5)
    bare = Global()
    seed_all(5)
    expected = [bare.reset(seed=5)[0]]
    for _ in range(12):
        obs, _, done, *_ = bare.step(0)
        expected.append(bare.reset()[0] if done else obs)
    same(rows, expected)
    assert bare.roll() == envs.call("roll")[1]


@pytest.mark.usefixtures("short_journal")
@pytest.mark.needs_linux("workers")
def test_it_repeats_on_any_layout_and_can_be_saved_and_restarted(build):
    make = functools.partial(build, Global, 3, isolate_random=True, levels=range(1000))
    envs, calm = make(seed=0, on_fault="restart"), make(seed=0, backend="serial")
    same(fields(envs.reset()), fields(calm.reset()))
    same(played(envs, 31), played(calm, 31))
    assert envs.call("roll") == calm.call("roll")
    kill(envs)
    same(played(envs, 14), played(calm, 14))
    resumes(envs, make(seed=1, workers=1))


@pytest.mark.needs_linux("a fork, in which torch is imported already")
def test_without_it_the_refusal_names_it(batch):
    plain, isolated = batch(Global, 2), batch(Global, 2, isolate_random=True)
    plain.reset(), isolated.reset()
    with pytest.raises(CheckpointError, match="isolate_random=True"):
        plain.state_dict()
    with pytest.raises(CheckpointError, match="isolate_random"):
        plain.load_state_dict(isolated.state_dict())


def test_an_env_that_imports_torch_by_itself(tmp_path):
    source = """
        import envloom, stateful

        class Lazy(stateful.Walk):
            def extra(self):
                import torch
                return torch.rand(1).item()

        with envloom.make_vec(Lazy, 2, seed=[3, 4], backend="serial", isolate_random=True) as envs:
            drawn = envs.reset().obs[:, 1].tolist()
        import torch
        print(drawn == [torch.rand(1, generator=torch.manual_seed(s)).item() for s in (3, 4)])
    """
    assert output_of(tmp_path, source) == "True"
