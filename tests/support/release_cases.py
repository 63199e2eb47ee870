"""What the files in data/release_1 were made from. They depend on it, so do not change it."""

import argparse
import contextlib
import enum
import functools
import hashlib
import importlib
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

import envloom
from envloom import compiled

FOLDER = Path(__file__).parents[1] / "stored/release_1"
PAST, FUTURE = 608, 60  # steps; the journal asks for restore points every 256


class Pace(enum.Enum):
    SLOW = 1
    FAST = 2


class Market(gymnasium.Env):
    """Its arguments are not plain data. Its observation is nested, and its infos are mixed."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, 255, (24, 24), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(99), spaces.Text(9)]),
    )
    action_space = spaces.Discrete(3)

    def __init__(self, fee=Decimal(0), pace=Pace.SLOW, ledger=None, settings=None):
        self.fee, self.pace, self.ledger, self.settings = fee, pace, ledger, settings
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.day, self.days = 0, int(self.np_random.integers(3, 12))
        return self.observe(), {"days": [self.days]}

    def step(self, action):
        self.day += 1
        bonus = self.settings.bonus if self.settings else 0
        reward = float(int(action) * self.pace.value - self.fee) + bonus + self.episodes
        return self.observe(), reward, self.day == self.days, False, {"day": self.day}

    def observe(self):
        stock = np.full((24, 24), self.np_random.integers(256), np.uint8)
        return {"stock": stock, "rest": (self.day, f"day{self.day}")}


def old_cartpole():
    return importlib.import_module("gym").make("CartPole-v1")


def _hop_reset(env, options, rng, obs):
    env.place = rng.integers(0, options.width)
    obs[0] = env.place


def _hop_step(env, action, rng, obs):
    env.place += env.stride * action + rng.integers(0, 2)
    obs[0] = env.place
    return 0.5 * env.place, env.place > 60


def register_hop():
    compiled.register(
        "ReleasedHop-v0",
        reset=_hop_reset,
        step=_hop_step,
        observation_space=spaces.Box(0, 99, (1,), np.int64),
        action_space=spaces.Discrete(2),
        state={"place": 0},
        params={"stride": 1},
        options={"width": 9},
        max_episode_steps=37,
    )


class Case(NamedTuple):
    """A batch of two envs. ``bare`` is a Gymnasium id with the same floating-point arithmetic."""

    env: Any
    arguments: Mapping[str, Any] = {}
    bare: str | None = None
    backend: str = "serial"

    def build(self, seed=None, **changes):
        if self.env == "ReleasedHop-v0":
            register_hop()
        arguments = {"backend": self.backend, **self.arguments, **changes}
        return envloom.make_vec(self.env, 2, seed=seed, **arguments)


STACK = [
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    functools.partial(wrappers.FrameStackObservation, stack_size=3),
    functools.partial(wrappers.TimeLimit, max_episode_steps=23),
]
UNPLAIN = {
    "fee": Decimal("0.25"),
    "pace": Pace.FAST,
    "ledger": Path("books/ledger.csv"),
    "settings": argparse.Namespace(bonus=3),
}
SHORT = {"env_kwargs": {"max_episode_steps": 47}}
CASES = {
    "plain": Case("Taxi-v4", SHORT, backend="process"),
    "wrapped": Case("Pendulum-v1", {"wrappers": STACK}, "Pendulum-v1"),
    "mujoco": Case("HalfCheetah-v5", SHORT, "HalfCheetah-v5"),
    "old_gym": Case(old_cartpole, bare="CartPole-v1"),
    "stock_kernel": Case("CartPole-v1", bare="CartPole-v1", backend="compiled"),
    "own_kernel": Case("ReleasedHop-v0", {"env_kwargs": {"stride": 2}}, backend="compiled"),
    "atari": Case("atari/Breakout"),
    "procgen": Case("procgen/bigfish", {"levels": range(50)}),
    "arguments": Case(Market, {"env_kwargs": UNPLAIN}),
}


def play(envs, steps):
    return [envs.step(envs.sample_actions()) for _ in range(steps)]


def live(envs):
    """Gives a seeded batch the past of the stored checkpoints, with a few events near its end."""
    envs.reset()
    play(envs, PAST - 3)
    if envs.describe()["env"] == "Market":
        envs.set_attr("episodes", 1000, env_ids=[1])
        envs.call("observe")
        envs.set_options({"unused": 1})
    play(envs, 3)
    return envs


def make_splits(seed=None):
    return envloom.make_splits(
        "Taxi-v4", 2, train=20, valid=5, test=5, seed=seed, backend="serial", **SHORT
    )


def live_splits(splits):
    """The test split stays unbuilt."""
    live(splits.train)
    splits.valid.reset()
    play(splits.valid, 5)
    return splits


def future_of_splits(splits):
    return [*play(splits.train, FUTURE), *play(splits.valid, FUTURE), splits.test.reset()]


def corner(obs):
    return obs["stock"][:, :2, :2] / 2


def by_day(step):
    return envloom.Decision(step.episode_length % 3, value=step.episode_return * 2)


def by_state(step):
    return step.obs % 6


def made_objects():
    """What the stored pickles hold. One field of each has been read, and the others have not."""
    found = {}
    with contextlib.ExitStack() as stack:

        def started(env=Market, **arguments):
            envs = envloom.make_vec(env, 3, seed=1, **{"backend": "serial", **arguments})
            stack.enter_context(envs).reset()
            return envs

        def ending(envs):
            return next(step for step in play(envs, 40) if step.done.any())

        found["step"] = ending(started(backend="process", workers=1))
        found["step_running"] = ending(started()).running
        found["step_replaced"] = ending(started()).replace(reward=np.ones(3, np.float32))
        register_hop()
        found["step_compiled"] = ending(started("ReleasedHop-v0", backend="compiled"))
        torch = {"array": "torch", "obs_dtype": "float32", "transform": corner}
        found["step_torch"] = ending(started(**torch))
        found["step_jax"] = ending(started("ReleasedHop-v0", backend="compiled", array="jax"))
        env = stack.enter_context(envloom.make(Market))
        env.reset(seed=1)
        found["single_step"] = env.step(2)
        found["rollout"] = envloom.rollout(started(), by_day, 12)
        found["rollout_padded"] = envloom.rollout(started(autoreset=False), by_day)
        found["rollout_torch"] = envloom.rollout(started(**torch), by_day, 4)
        hop = started("ReleasedHop-v0", backend="compiled")
        found["rollout_small"] = envloom.rollout(hop, lambda step: step.env_id % 2, 40)
        for made in found.values():
            _ = made.reward
        found["evaluation"] = envloom.evaluate(started(), by_day, 7, max_steps=8)
        found["splits_evaluation"] = stack.enter_context(make_splits(1)).evaluate(by_state, 3)
    return found


def contents(value):
    """All that a user can read from a result, as lists and text that JSON can hold."""
    if isinstance(value, envloom.Step):
        return contents({name: getattr(value, name) for name in STEP})
    if isinstance(value, envloom.Rollout):
        return contents({name: getattr(value, name) for name in ROLLOUT})
    if isinstance(value, envloom.Evaluation):
        names = ("returns", "lengths", "seeds", "levels", "stopped")
        return contents({name: getattr(value, name) for name in names})
    if isinstance(value, envloom.SplitsEvaluation):
        return contents([value.train, value.valid, value.test])
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [contents(item) for item in value]
    if not hasattr(value, "shape"):
        return repr(value)
    array = np.asarray(value)
    if array.dtype == object:
        return contents(array.tolist())
    library = type(value).__module__.partition(".")[0].removesuffix("lib")
    return f"{library} {array.dtype} {array.shape} {_hash(array.tobytes())}"


_SHARED = (
    *("obs", "info", "first", "action", "reward", "terminated", "truncated", "done", "final_obs"),
    *("final_info", "episode_return", "episode_length", "episode_over", "level", "fault"),
)
STEP = (*_SHARED, "env_id", "prev_obs")
ROLLOUT = (*_SHARED, "mask", "extras", "last", "shape")


def digest(value):
    return _hash(repr(contents(value)).encode())


def arithmetic(env_id):
    """A digest of a bare env's trajectory, which tells whether two machines round alike."""
    with contextlib.closing(gymnasium.make(env_id)) as env:
        env.action_space.seed(0)
        seen = [env.reset(seed=0)[0]]
        for _ in range(2000):
            obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            seen += [obs, float(reward), env.reset()[0] if terminated or truncated else None]
    return digest(seen)


def _hash(data):
    return hashlib.sha256(data).hexdigest()[:16]
