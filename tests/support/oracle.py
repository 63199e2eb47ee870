"""What every back end must equal: a plain loop over bare envs, written without envloom."""

import copy

import numpy as np
from gymnasium import spaces

ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
DTYPES = {
    **dict.fromkeys(("env_id", "episode_length", "level"), np.int64),
    **dict.fromkeys(("terminated", "truncated", "done", "first", "episode_over", "fault"), bool),
    "reward": np.float32,
    "episode_return": np.float64,
}


def derived_seed(seed, env_id):
    return int(np.random.SeedSequence(seed, spawn_key=(env_id,)).generate_state(1)[0])


class PlainLoop:
    def __init__(self, factory, num_envs, autoreset):
        self.envs = [factory() for _ in range(num_envs)]
        self.autoreset = autoreset
        self.options = [None] * num_envs
        self.latest = [None] * num_envs
        self.waiting = {}  # the row of each env that awaits an action, as a policy sees it

    def reset(self, i, seed=None):
        obs, info = copy.deepcopy(self.envs[i].reset(seed=seed, options=self.options[i]))
        self.latest[i] = self.waiting[i] = {
            **dict.fromkeys(DTYPES, 0),
            **dict.fromkeys(("prev_obs", "final_obs", "obs"), obs),
            **dict.fromkeys(("final_info", "info"), info),
            "env_id": i,
            "action": zeros(self.envs[i].action_space),
            "first": True,
            "level": -1,
        }
        return self.latest[i]

    def step(self, i, action):
        before = self.waiting.pop(i)
        result = self.envs[i].step(copy.deepcopy(action))
        obs, reward, terminated, truncated, info = copy.deepcopy(result)
        done = terminated or truncated
        row = {
            **before,
            **dict.fromkeys(("final_obs", "obs"), obs),
            **dict.fromkeys(("final_info", "info"), info),
            **dict.fromkeys(("done", "episode_over"), done),
            "prev_obs": before["obs"],
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "first": False,
            "episode_return": before["episode_return"] + float(reward),
            "episode_length": before["episode_length"] + 1,
        }
        if not done:
            self.waiting[i] = row
        elif self.autoreset:
            fresh = self.reset(i)
            row.update(obs=fresh["obs"], info=fresh["info"], first=True)
        self.latest[i] = row
        return row

    def expect(self, rows):
        """A check of a Step against these rows, which may be made later."""
        running = [self.waiting[r["env_id"]] for r in rows if r["env_id"] in self.waiting]

        def check(step):
            self._compare(step, rows)
            self._compare(step.running, running)

        return check

    def _compare(self, step, rows):
        assert len(step) == len(rows)
        for name, dtype in DTYPES.items():
            same(getattr(step, name), np.array([row[name] for row in rows], dtype), name)
        for name in ("info", "final_info"):
            same(list(getattr(step, name)), [row[name] for row in rows], name)
        for name in ("prev_obs", "final_obs", "obs", "action"):
            env = self.envs[0]
            space = env.action_space if name == "action" else env.observation_space
            same(getattr(step, name), stack(space, [row[name] for row in rows]), name)


def zeros(space):
    if isinstance(space, spaces.Dict):
        return {key: zeros(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(zeros, space))
    return np.zeros(space.shape, space.dtype) if isinstance(space, ARRAYS) else None


def stack(space, values):
    if isinstance(space, spaces.Dict):
        return {key: stack(part, [v[key] for v in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(part, [v[k] for v in values]) for k, part in enumerate(space))
    if isinstance(space, ARRAYS):
        return np.array(values, space.dtype).reshape(len(values), *space.shape)
    return tuple(values)


def row_of(space, batch, row):
    if isinstance(space, spaces.Dict):
        return {key: row_of(part, batch[key], row) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(row_of(part, batch[k], row) for k, part in enumerate(space))
    return batch[row]


def same(actual, expected, where="value"):
    """Equal in every bit, type and key."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert isinstance(actual, type(expected)), where
        assert len(actual) == len(expected), where
        for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
            same(a, e, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        if actual.tobytes() != expected.tobytes():  # NumPy's test takes a hundred times as long
            np.testing.assert_array_equal(actual, expected, where)
    else:
        assert type(actual) is type(expected), where
        assert actual == expected, where


def fields(step):
    """Every field, in a form for `same`."""
    return {k: list(v) if "info" in k else v for k, v in step.as_dict().items()}


def played(envs, steps):
    """The fields of the next steps, with the batch's own random actions."""
    found = []
    for _ in range(steps):
        actions = envs.sample_actions()
        found.append(fields(envs.step(actions) if len(envs.observe().running) else envs.reset()))
    return found


def resumes(saved, loaded, steps=40):
    loaded.load_state_dict(saved.state_dict())
    same(fields(loaded.observe()), fields(saved.observe()))
    assert loaded.seeds == saved.seeds
    same(played(loaded, steps), played(saved, steps))
