"""Wherever Ctrl-C lands in a kernel's bookkeeping, a reset gives the originals' episodes again."""

import contextlib
import itertools
import os
import sys

import gymnasium
import minigrid  # noqa: F401 (registers its ids)
import pytest
from originals import Originals

START = "fork"
BELOW_THE_BATCH = tuple(os.path.join("envloom", x) for x in ("_kernels", "_runner", "_backends"))
DOOR_KEY = "MiniGrid-DoorKey-5x5-v0"


@contextlib.contextmanager
def interrupt_at_a_new_place(seen):
    """Raises where Python runs signal handlers: as a function starts, and after a call into C."""

    def note(frame, event, _):
        code = frame.f_code
        if event in ("call", "c_return") and any(x in code.co_filename for x in BELOW_THE_BATCH):
            caller = frame.f_back.f_code, frame.f_back.f_lasti
            if (place := (code, frame.f_lasti, caller)) not in seen:
                seen.add(place)
                raise KeyboardInterrupt

    sys.setprofile(note)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from generators
@pytest.mark.parametrize(
    ("name", "backend", "wrappers", "attribute", "values"),
    [
        (DOOR_KEY, "serial", [], "see_through_walls", (True, False)),
        (DOOR_KEY, "serial", [gymnasium.Wrapper], "see_through_walls", (True, False)),
        ("Hopper-v5", "serial", [], "_ctrl_cost_weight", (0.5, 2.0)),
        ("Hopper-v5", "serial", [gymnasium.Wrapper], "_ctrl_cost_weight", (0.5, 2.0)),
        ("CartPole-v1", "serial", [], "gravity", (5.0, 9.0)),
        ("Blackjack-v1", "serial", [], "natural", (True, False)),  # which has no kernel
        ("Hopper-v5", "threads", [], "_ctrl_cost_weight", (0.5, 2.0)),
        ("CartPole-v1", "compiled", [], "gravity", (5.0, 9.0)),
    ],
)
def test_at_every_place(build, name, backend, wrappers, attribute, values):
    same = {"env_kwargs": {"max_episode_steps": 3}, "wrappers": wrappers}
    envs, real = build(name, 2, backend=backend, **same), Originals(name, 2, **same)
    real.reset(envs)
    real.play(envs, 20)
    actions, seen = envs.sample_actions(), set()
    for turn in itertools.count():
        with interrupt_at_a_new_place(seen):
            envs.get_attr(attribute)
            for _ in range(9):
                envs.step(actions)
            envs.reset()
            envs.get_attr(attribute)
            break
        real.reset(envs)
        real.play(envs, 10)
        real.set_attr(envs, attribute, values[turn % 2])
        real.play(envs, 9)
    assert turn > 30
    envs.state_dict()  # which a method that was left on an env would spoil
