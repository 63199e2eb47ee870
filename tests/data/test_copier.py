"""Large observations are copied into memory that is used again, but never too soon."""

import gymnasium
import numpy as np
import pytest

import envloom
from envloom._data.copier import copier

SHAPE = (160, 256)


class Counter(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    count = 0

    def reset(self, *, seed=None, options=None):
        return np.full(SHAPE, self.count, np.uint8), {}

    def step(self, action):
        self.count += 1
        return np.full(SHAPE, self.count, np.uint8), 0.0, False, self.count % 7 == 0, {}


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[1:].reshape(-1)[::2], lambda a: a.view(np.int32), memoryview]
)
def test_a_block_is_used_again_only_when_nothing_refers_to_it(view):
    source = np.zeros(SHAPE, np.float32)
    copy = copier(source)
    kept = view(copy())
    source[...] = 1
    address = copy().ctypes.data
    others = [copy() for _ in range(9)]
    assert others[0].ctypes.data == address
    assert all(np.array_equal(other, source) for other in others)
    assert not np.any(kept)


@pytest.mark.parametrize("backend", ["serial", "process"])
def test_steps_that_are_kept_and_read_late_show_their_own_moment(backend):
    kept = {}
    with envloom.make_vec(Counter, 2, backend=backend) as envs:
        envs.reset()
        for count in range(1, 40):
            step = envs.step([0, 0])
            if count in (3, 14, 15, 30):
                kept[count] = step
            if count == 20:
                del kept[3]
    for count, step in kept.items():
        assert (step.obs == count).all()
        step.obs[...] = 0
        assert (step.prev_obs == count - 1).all()
        assert (step.final_obs == count).all()
