"""Whether a set has been popped from is read from CPython's private layout, if that is known."""

import pytest
from oracle import resumes
from stateful import Walk

from envloom import CheckpointError
from envloom._state import set_order

START = "fork"


def test_a_popped_set_is_told_from_an_equal_one():
    popped = {0, 1, 2}
    popped.add(popped.pop())
    assert set_order.was_popped(popped)
    assert not set_order.was_popped({0, 1, 2})


def test_with_an_unknown_layout_an_env_that_holds_a_set_is_refused(build, monkeypatch):
    class Visiting(Walk):
        def __init__(self):
            super().__init__()
            self.visited = {1, 2}

    saved, loaded = (build(Visiting, backend="serial") for _ in range(2))
    saved.reset()
    resumes(saved, loaded)
    monkeypatch.setattr(set_order, "_LAYOUT_IS_KNOWN", False)
    with pytest.raises(CheckpointError, match=r"Visiting\.visited"):
        saved.state_dict()
