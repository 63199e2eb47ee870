"""Every back end against a plain loop over bare envs, step for step.

Each test takes the fixture `layout`. `ray_cases.py` calls them with its own.
Where a layout only carries the same rows another way, it gets half of the cases.
"""

import functools
import sys

import gymnasium as gym
import numpy as np
import pytest
from conformance import CALLS, SPACES, N, Twin, play
from envs import Sampler
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import PlainLoop

import envloom
from envloom._backends.process import mailbox

# A new back end is held to all of this by one more line here. Ray's workers are fresh
# interpreters, so these can be forks, which start in a tenth of the time.
LAYOUTS = {
    "serial": {"backend": "serial"},
    "2 workers": {"backend": "process", "workers": 2, "start": "fork"},
    "3 workers, pipes only": {"backend": "process", "workers": 3, "start": "fork"},
    "connect": {"backend": "remote"},
}
ENVS = [
    "CartPole-v1",
    "Pendulum-v1",
    "Blackjack-v1",
    "Taxi-v4",
    "MiniGrid-DoorKey-8x8-v0",
    "LunarLander-v3",
    "Hopper-v5",
]
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (9, 9, 3), np.uint8),
    more=spaces.Tuple([spaces.Text(4), spaces.Box(0, 1, (), np.float16), spaces.Discrete(3)]),
)
# Each example of test_random_spaces needs a new batch, which takes seconds on Ray.
EXAMPLES = {"serial": 80, "process": 10, "remote": 5, "ray": 1}
EVERY_CASE = ("serial", "2 workers")


def across_layouts(name, cases):
    """Gives a test each layout and case, with and without `autoreset`, or else with it by turns."""
    rows = [
        (layout, case, autoreset)
        for turn, layout in enumerate(LAYOUTS)
        for index, case in enumerate(cases, turn)
        for autoreset in ((True, False) if layout in EVERY_CASE else (index % 2 == 0,))
    ]
    return pytest.mark.parametrize(("layout", name, "autoreset"), rows, indirect=["layout"])


@pytest.fixture(params=LAYOUTS)
def layout(request, monkeypatch):
    if "pipes only" in request.param:  # as on a processor that may reorder stores
        monkeypatch.setattr(mailbox, "USABLE", False)
    if request.param == "connect":
        monkeypatch.setattr(envloom, "make_vec", request.getfixturevalue("server").make_vec)
    return LAYOUTS[request.param]


@across_layouts("env_id", ENVS)
def test_real_envs(build, layout, env_id, autoreset):
    rounds = env_id in ("Pendulum-v1", "LunarLander-v3", "Hopper-v5")
    if rounds and layout["backend"] == "remote" and sys.platform == "win32":
        pytest.skip("the server runs on Linux, whose floats differ in the last bits")
    kwargs = {"max_episode_steps": 40}
    envs = build(env_id, N, seed=7, autoreset=autoreset, env_kwargs=kwargs, **layout)
    module = "minigrid:" if env_id.startswith("MiniGrid") else ""
    loop = PlainLoop(lambda: gym.make(module + env_id, **kwargs), N, autoreset)
    assert play(envs, loop, 7, 90) >= 2 * N


def test_random_spaces(layout):
    @settings(max_examples=EXAMPLES[layout["backend"]])
    @example(NESTED, NESTED, True, 0)
    @given(SPACES, SPACES, st.booleans(), st.integers(0, 2**40))
    def check(observation_space, action_space, autoreset, seed):
        factory = functools.partial(Sampler, observation_space, action_space)
        with envloom.make_vec(factory, 3, seed=seed, autoreset=autoreset, **layout) as envs:
            assert envs.single_observation_space == observation_space
            play(envs, PlainLoop(factory, 3, autoreset), seed, 12)

    check()


CALLED = {
    "flat": (spaces.Box(0, 1, (3,)), spaces.Discrete(4)),
    "image": (spaces.Box(0, 255, (70, 70, 3), np.uint8), spaces.Box(-1, 1, (2,))),
    "nested": (
        spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), text=spaces.Text(4)),
        spaces.Dict(move=spaces.Box(-1, 1, (2,)), say=spaces.Text(3)),
    ),
}


@across_layouts("kind", CALLED)
def test_random_calls(build, layout, kind, autoreset):
    factory = functools.partial(Sampler, *CALLED[kind], quiet=True)
    envs = build(factory, N, autoreset=autoreset, **layout)
    envs.single_action_space.seed(0)

    @settings(max_examples=20)
    @given(st.lists(CALLS, min_size=15, max_size=30))
    def check(calls):
        twin = Twin(envs, PlainLoop(factory, N, autoreset))
        twin.reset(None, 0, {})
        twin.make_calls(calls)

    check()


@pytest.mark.parametrize("num_envs", [1, 3, 256, 257])
def test_any_size(build, layout, num_envs):
    envs = build("CartPole-v1", num_envs, seed=1, **layout)
    if "workers" in layout:
        assert len(envs.worker_pids) == min(num_envs, layout["workers"])
    assert play(envs, PlainLoop(lambda: gym.make("CartPole-v1"), num_envs, True), 1, 30) > 0
