"""Random spaces and calls, and ways to hold a batch to the plain loop of `oracle`."""

import copy

import pytest
from gymnasium import spaces
from hypothesis import strategies as st
from oracle import derived_seed, row_of

import envloom
from envloom._util.old_versions import GYMNASIUM_0, OneOf

N = 5


def play(envs, loop, seed, steps):
    """Checks are made at the end, which also shows that no later call changes a Step."""
    ids = range(envs.num_envs)
    checks = [(loop.expect([loop.reset(i, derived_seed(seed, i)) for i in ids]), envs.reset())]
    episodes = 0
    for _ in range(steps):
        if not loop.waiting:
            checks.append((loop.expect([loop.reset(i) for i in ids]), envs.reset()))
        actions = envs.sample_actions()
        rows = [
            loop.step(i, row_of(envs.single_action_space, actions, row))
            for row, i in enumerate(sorted(loop.waiting))
        ]
        episodes += sum(row["done"] for row in rows)
        checks.append((loop.expect(rows), envs.step(actions)))
    loop.expect(loop.latest)(envs.observe())
    envs.close()
    for check, step in checks:
        check(step)
    return episodes


def boxes():
    shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
    dtypes = st.sampled_from(["float16", "float32", "float64", "uint8", "int16", "int64"])
    return st.builds(lambda shape, dtype: spaces.Box(0, 9, shape, dtype), shapes, dtypes)


FIXED = st.one_of(
    boxes(),
    st.builds(
        lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 9), st.integers(-3, 3)
    ),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2], [3, 4], [[2, 3], [4, 5]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 4, (2, 3)])),
)
SHAPELESS = st.one_of(
    st.builds(lambda: spaces.Text(5, min_length=0)),
    st.builds(spaces.Sequence, FIXED, stack=st.booleans()),
    st.nothing() if GYMNASIUM_0 else st.builds(OneOf, st.lists(FIXED, min_size=1, max_size=3)),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
)
SPACES = st.recursive(
    FIXED | SHAPELESS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


SOME_IDS = st.lists(st.integers(0, N - 1), min_size=1, unique=True)
OPTIONS = st.sampled_from([None, {}, {"goal": 1}, {"goal": 2}])
CALLS = st.one_of(
    st.tuples(st.sampled_from(["step", "step", "send"]), st.none() | SOME_IDS),
    st.tuples(st.just("recv"), st.none() | st.integers(1, N)),
    st.tuples(st.just("reset"), st.none() | SOME_IDS, st.none() | st.integers(0, 9), OPTIONS),
    st.tuples(st.just("set_options"), st.none() | SOME_IDS, OPTIONS),
    st.tuples(st.just("observe")),
)


class Twin:
    """Makes each call on a batch and on the plain loop. A call that is not allowed must raise."""

    def __init__(self, envs, loop):
        self.envs, self.loop = envs, loop
        self.flying = {}
        self.action_space = copy.deepcopy(envs.single_action_space)
        self.action_space.seed(0)

    def make_calls(self, calls):
        """Plays a list from CALLS, and leaves no env in flight."""
        try:
            for name, *arguments in calls:
                getattr(self, name)(*arguments)
        finally:
            if self.flying:
                self.recv(None)

    def refused(self, call, *args):
        with pytest.raises(envloom.UsageError):
            call(*args)

    def step(self, given_ids, method="step"):
        ids = sorted(self.loop.waiting.keys() - self.flying) if given_ids is None else given_ids
        actions = [self.action_space.sample() for _ in ids]
        call = getattr(self.envs, method)
        if not ids or any(i in self.flying or i not in self.loop.waiting for i in ids):
            return self.refused(call, actions, given_ids)
        step = call(actions, given_ids)
        if method == "send":
            self.flying.update(zip(ids, actions, strict=True))
        else:
            self.loop.expect(list(map(self.loop.step, ids, actions)))(step)

    def send(self, given_ids):
        self.step(given_ids, "send")

    def recv(self, min_envs):
        if not self.flying or (min_envs or 0) > len(self.flying):
            return self.refused(self.envs.recv, min_envs)
        step = self.envs.recv(min_envs)
        ids = step.env_id.tolist()
        assert ids == sorted(ids)
        assert len(ids) >= (min_envs or len(self.flying))
        self.loop.expect([self.loop.step(i, self.flying.pop(i)) for i in ids])(step)

    def reset(self, given_ids, seed, options):
        ids = given_ids or range(N)
        if self.flying.keys() & ids:
            return self.refused(self.envs.reset, seed, options, given_ids)
        self.keep(ids, options)
        rows = [self.loop.reset(i, None if seed is None else derived_seed(seed, i)) for i in ids]
        self.loop.expect(rows)(self.envs.reset(seed, options, given_ids))

    def set_options(self, given_ids, options):
        ids = given_ids or range(N)
        if self.flying.keys() & ids:
            return self.refused(self.envs.set_options, options, given_ids)
        self.keep(ids, options)
        self.envs.set_options(options, given_ids)

    def observe(self):
        if self.flying:
            return self.refused(self.envs.observe)
        self.loop.expect(self.loop.latest)(self.envs.observe())

    def keep(self, ids, options):
        for i in ids if options is not None else ():
            self.loop.options[i] = options or None
