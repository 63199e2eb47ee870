"""MiniGrid's kernel and compiled view, held to the real envs by an agent that gets things done."""

import collections
import copy
import functools
import logging

import gymnasium
import numpy as np
import originals
import pytest
from minigrid.core.grid import Grid
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall, WorldObj
from minigrid.envs import DoorKeyEnv, FetchEnv
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import FullyObsWrapper, ImgObsWrapper, NoDeath
from originals import Originals, calls_of

import envloom
from envloom._kernels.kernel import Unsupported
from envloom._kernels.minigrid import kernel_for, trials
from envloom._state.fingerprint import alike

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
AHEAD = [(1, 0), (0, 1), (-1, 0), (0, -1)]
DOOR_KEY = "MiniGrid-DoorKey-6x6-v0"


@pytest.fixture
def serial(build):
    return functools.partial(build, backend="serial", workers=None)


class Explorer:
    """Walks up to a random object and uses it, again and again. So it solves most small tasks."""

    def __init__(self, seed=0):
        self.rng, self.plans = np.random.default_rng(seed), {}

    def __call__(self, env):
        env = env.unwrapped
        if env.step_count == 0 or not self.plans.get(id(env)):
            self.plans[id(env)] = self._plan(env)
        return self.plans[id(env)].pop(0) % env.action_space.n

    def _plan(self, env):
        start = (*map(int, env.agent_pos), int(env.agent_dir))
        routes, todo, plans = {start: []}, collections.deque([start]), {}
        while todo:
            x, y, direction = here = todo.popleft()
            front = x + AHEAD[direction][0], y + AHEAD[direction][1]
            thing = env.grid.get(*front)
            moves = {LEFT: (x, y, (direction - 1) % 4), RIGHT: (x, y, (direction + 1) % 4)}
            if thing is None or thing.type == "floor" or getattr(thing, "is_open", False):
                moves[FORWARD] = (*front, direction)
            elif front not in plans and (use := self._use(env, thing)):
                plans[front] = routes[here] + use
            for action, there in moves.items():
                if there not in routes:
                    routes[there] = [*routes[here], action]
                    todo.append(there)
        if not plans or self.rng.random() < 0.15:
            return self.rng.integers(7, size=3).tolist()
        return list(plans.values())[self.rng.integers(len(plans))]

    def _use(self, env, thing):
        if thing.type == "wall" or (thing.type == "lava" and self.rng.random() < 0.9):
            return None
        if hasattr(env, "target_pos") and not hasattr(env, "move_pos"):
            return [DONE]
        if thing.type == "door" or (thing.contains and self.rng.random() < 0.7):
            return [TOGGLE]
        if thing.can_pickup():
            swap = [LEFT, DROP, LEFT, DROP, RIGHT, RIGHT, PICK_UP]
            return swap if env.carrying else [PICK_UP]
        return [FORWARD]


class Scored(Originals):
    """It notes the sign of each episode's return."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.outcomes = collections.Counter()

    def _step(self, step, row, i, action):
        super()._step(step, row, i, action)
        if step.terminated[row]:
            self.outcomes[int(np.sign(step.reward[row]))] += 1


class Penalty(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward - 0.01


def assert_same_state(envs, real):
    """In values and in types, and in which attributes are one object."""
    skipped = {"spec", "observation_space", "action_space"}
    for ours, theirs in zip(envs.get_attr("unwrapped"), real.envs, strict=True):
        a, b = (
            {k: v for k, v in vars(x).items() if k not in skipped} for x in (ours, theirs.unwrapped)
        )
        assert a.keys() == b.keys()
        assert alike(a, {key: b[key] for key in a}), [key for key in a if not alike(a[key], b[key])]


def python_calls(envs, function, steps=5):
    """The number of calls in some steps, once the kernel has had time to take the envs back."""
    actions, counts = np.zeros(envs.num_envs, int), []
    for _ in range(6):
        with calls_of(function) as calls:
            for _ in range(steps):
                envs.step(actions)
        counts.append(len(calls))
    return min(counts)


def start(serial, name, count=2, **same):
    envs, real = serial(name, count, **same), Scored(name, count, **same)
    real.reset(envs)
    return envs, real


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("DoorKey-6x6-v0", {1}),
        ("FourRooms-v0", {1}),
        ("LavaCrossingS9N2-v0", {0, 1}),
        ("MultiRoom-N2-S4-v0", {1}),
        ("BlockedUnlockPickup-v0", {1}),
        ("KeyCorridorS3R1-v0", {1}),
        ("ObstructedMaze-1Dlh-v0", {1}),
        ("UnlockPickup-v0", {1}),
        ("Unlock-v0", {1}),
        ("Fetch-6x6-N2-v0", {0, 1}),
        ("GoToDoor-6x6-v0", {0, 1}),
        ("GoToObject-6x6-N2-v0", {0, 1}),
        ("MemoryS7-v0", {0, 1}),
        ("PutNear-6x6-N2-v0", {0, 1}),
        ("RedBlueDoors-6x6-v0", {0, 1}),
        ("Dynamic-Obstacles-Random-6x6-v0", {-1, 1}),
    ],
)
def test_each_task_equals_the_original(serial, name, outcomes):
    (envs, real), policy = start(serial, f"MiniGrid-{name}", 3), Explorer()
    assert envs.describe()["kernel"] == "MiniGrid"
    for _ in range(3):
        real.play(envs, 60, policy)
        assert_same_state(envs, real)
    assert real.outcomes.keys() >= outcomes
    assert python_calls(envs, MiniGridEnv.step) == 0


def test_every_id_has_the_whole_kernel():
    names = [name for name in gymnasium.registry if name.startswith("MiniGrid-")]
    envs = [gymnasium.make(gymnasium.spec(name)) for name in names]
    assert len(names) > 70
    assert {kernel_for(env.unwrapped, [env]).name for env in envs} == {"MiniGrid"}


def test_the_image_wrapper_is_folded_in_with_another_view_size(serial):
    env_kwargs = {"agent_view_size": 5, "size": 7, "max_steps": 18}
    envs, real = start(serial, DOOR_KEY, env_kwargs=env_kwargs, wrappers=[ImgObsWrapper])
    real.play(envs, 150, Explorer())
    assert real.episodes > real.outcomes[1] > 0
    assert python_calls(envs, ImgObsWrapper.observation) == 0


def test_a_time_limit_of_gymnasiums_is_kept():
    assert originals.check(DOOR_KEY, 40, env_kwargs={"max_episode_steps": 13}) == 6


def test_different_ids_share_a_batch(serial):
    names = ["MiniGrid-DoorKey-5x5-v0", "MiniGrid-DoorKey-16x16-v0"]
    envs, real = serial(names), Originals(names[0], 2)
    real.envs[1] = gymnasium.make(names[1])
    real.reset(envs)
    real.play(envs, 100, Explorer())
    assert real.episodes > 0
    assert python_calls(envs, MiniGridEnv.step) == 0


@pytest.mark.parametrize("name", ["ObstructedMaze-1Dlhb-v0", "Dynamic-Obstacles-16x16-v0"])
def test_a_checkpoint_moves_between_kernel_and_python(serial, name):
    name, policy, saved = f"MiniGrid-{name}", Explorer(), None
    real = Originals(name, 2)
    for kernels in (True, False, True):
        envs = serial(name, 2, kernels=kernels)
        real.reset(envs) if saved is None else envs.load_state_dict(saved)
        real.play(envs, 35, policy)
        saved = envs.state_dict()


def test_workers_keep_the_kernel(short_journal):
    originals.check_killed_worker("MiniGrid-Fetch-5x5-N2-v0", 30)


def furnished(*things):
    """A grid of 6 by 6 with these objects, whose cell (1, 1) is free."""
    grid = Grid(6, 6)
    grid.wall_rect(0, 0, 6, 6)
    places = [(3, 1), (1, 3), (4, 4), (4, 2), (2, 4), (3, 3), (2, 2), (1, 4)]
    for place, thing in zip(places, things, strict=False):
        grid.set(*place, thing)
    return grid


def edited(serial, grid, **attributes):
    envs, real = start(serial, DOOR_KEY)
    real.play(envs, 8)
    for name, value in {"grid": grid, "agent_pos": (1, 1), "carrying": None, **attributes}.items():
        real.set_attr(envs, name, value)
    return envs, real


def test_the_kernel_follows_edits(serial):
    boxes = Box("red", Box("blue", Key("green"))), Box("grey", Floor()), Box("purple")
    doors = Door("green", is_locked=True), Door("green", is_open=True, is_locked=True)
    grid = furnished(*boxes, *doors, Wall("red"), Floor("red"))
    envs, real = edited(serial, grid, carrying=Ball(), max_steps=500, mission="play", agent_dir=2)
    # It puts the ball down, unpacks the key from two boxes, and unlocks a door with it.
    for letter in "ld l f ttp ff rt".replace(" ", ""):
        real.play(envs, 1, lambda env, letter=letter: "lrfpdt".index(letter))
    assert real.envs[0].unwrapped.grid.get(4, 2).is_open
    policy = Explorer()
    for see_through in (True, False):
        real.set_attr(envs, "see_through_walls", see_through)
        real.play(envs, 70, policy)
        assert_same_state(envs, real)
    assert real.episodes == 0
    assert python_calls(envs, MiniGridEnv.step) == 0


class Boulder(WorldObj):
    """It looks like a ball, but cannot be picked up."""

    def __init__(self):
        super().__init__("ball", "grey")


class Beacon(Boulder):
    """Its look changes whenever it is seen."""

    seen = 0

    def encode(self):
        self.seen += 1
        return 6, self.seen % 6, 0


def with_attributes(thing, **attributes):
    vars(thing).update(attributes)
    return thing


@pytest.mark.parametrize(
    ("things", "attributes", "reason"),
    [
        ([Boulder()], {}, "holds a Boulder"),
        ([Ball(), Ball(), Beacon(), Wall(), Wall(), Wall()], {}, "holds a Beacon"),
        ([Door("red")] * 2, {}, "in two places"),
        ([with_attributes(Wall(), see_behind=Goal().see_behind)], {}, "see_behind has been"),
        ([with_attributes(Wall(), type="lava")], {}, "is a grey lava"),
        ([Goal()], {"max_steps": 300.5}, "max_steps must be an int"),
        ([Door("red", is_open=1)], {}, "must be bools"),
    ],
)
def test_python_steps_what_the_kernel_cannot_follow(serial, caplog, things, attributes, reason):
    envs, real = edited(serial, furnished(*things), **attributes)
    with caplog.at_level(logging.WARNING, "envloom"):
        real.play(envs, 40, Explorer())
    assert reason in caplog.text
    assert_same_state(envs, real)


def test_facing_the_edge_of_the_grid_fails_as_in_the_original(serial):
    envs, real = edited(serial, Grid(6, 6), agent_dir=0)
    real.play(envs, 4, lambda env: FORWARD)
    with pytest.raises(envloom.EnvError, match="AssertionError"):
        envs.step([LEFT, LEFT])


@pytest.mark.parametrize(
    ("name", "same"),
    [
        (DOOR_KEY, {"wrappers": [Penalty]}),
        (DOOR_KEY, {"wrappers": [Penalty], "env_kwargs": {"agent_view_size": 11}}),
        (DOOR_KEY, {"wrappers": [FullyObsWrapper, ImgObsWrapper]}),
        ("MiniGrid-LavaGapS6-v0", {"wrappers": [lambda env: NoDeath(env, ("lava",))]}),
        ("MiniGrid-LavaGapS6-v0", {"env_kwargs": {"obstacle_type": Boulder}}),
        ("MiniGrid-Dynamic-Obstacles-6x6-v0", {"wrappers": [Penalty]}),
        ("BabyAI-PickupLoc-v0", {}),
        ("BabyAI-OpenDoor-v0", {"wrappers": [ImgObsWrapper]}),
    ],
)
def test_the_view_alone_equals_the_original(serial, name, same):
    envs, real = start(serial, name, **same)
    assert envs.describe()["kernel"] == "MiniGrid view"
    real.play(envs, 90, Explorer())
    assert real.outcomes[1] > 0
    assert python_calls(envs, MiniGridEnv.gen_obs) == 0


def test_a_grid_that_is_too_large_for_a_record_gets_the_view(serial):
    envs, real = start(serial, "MiniGrid-Empty-5x5-v0", 1, env_kwargs={"size": 129})
    real.play(envs, 20)
    assert envs.describe()["kernel"] == "MiniGrid view"


class Windy(DoorKeyEnv):
    def step(self, action):
        assert type(action) is np.int64
        self.grid.set(1, 1, Lava() if self.step_count % 2 else None)
        return super().step(action)


class Blind(DoorKeyEnv):
    def gen_obs_grid(self, agent_view_size=None):
        grid, visible = super().gen_obs_grid(agent_view_size)
        return grid, visible & False


class Foreseeing(DoorKeyEnv):
    """Its info has what a copy of itself sees after a turn."""

    copier = staticmethod(copy.copy)

    def step(self, action):
        twin = self.copier(self)
        twin.agent_dir = (twin.agent_dir + 1) % 4
        return *super().step(action)[:4], {"right": twin.gen_obs()["image"]}


class ForeseeingDeeply(Foreseeing):
    copier = staticmethod(copy.deepcopy)


class ForeseeingByHand(Foreseeing):
    def copier(self, env):
        twin = object.__new__(type(env))
        twin.__dict__.update(env.__dict__)
        return twin


@pytest.mark.parametrize("kind", [Foreseeing, ForeseeingDeeply, ForeseeingByHand])
def test_a_subclass_may_copy_itself_in_its_step(serial, monkeypatch, kind):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", kind, kwargs={"size": 5})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    envs, real = start(serial, spec.id)
    real.play(envs, 20)
    reason = envs.describe()["kernel_reason"]
    assert "copier uses a __dict__" in reason if kind is ForeseeingByHand else reason is None


@pytest.mark.parametrize(("kind", "kernel"), [(Windy, "MiniGrid view"), (Blind, None)])
def test_a_subclass_gets_the_view_unless_it_has_its_own(serial, monkeypatch, kind, kernel):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", kind, kwargs={"size": 6})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    envs, real = start(serial, spec.id)
    real.play(envs, 60, Explorer())
    assert envs.describe()["kernel"] == kernel
    assert kernel or "Blind has its own gen_obs_grid" in envs.describe()["kernel_reason"]
    assert (python_calls(envs, MiniGridEnv.gen_obs) == 0) == bool(kernel)


class LooksAhead(gymnasium.Wrapper):
    """Its info has what a copy of the env would see after a turn."""

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"left": copy.deepcopy(self.unwrapped).step(LEFT)[0]["image"]}


def test_a_copy_of_a_patched_env_has_its_own_view():
    originals.check_checkpoints(DOOR_KEY, 12, wrappers=[LooksAhead])


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (Grid, "process_vis", lambda self, agent_pos: np.ones((7, 7), bool)),
        (MiniGridEnv, "get_view_exts", lambda self, size=None: (0, 0, 7, 7)),
        (Wall, "see_behind", lambda self: True),
    ],
)
def test_the_view_gives_way_to_a_patch_in_mid_episode(serial, monkeypatch, owner, name, patch):
    envs, real = start(serial, DOOR_KEY, wrappers=[Penalty])
    real.play(envs, 20)
    monkeypatch.setattr(owner, name, patch)
    real.play(envs, 5)


@pytest.mark.parametrize(
    ("owner", "name"), [(Door, "toggle"), (MiniGridEnv, "_reward"), (ImgObsWrapper, "observation")]
)
def test_a_patched_class_gets_no_kernel(serial, monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: original(*arguments))
    same = {"env_kwargs": {"agent_view_size": 5}, "wrappers": [ImgObsWrapper]}
    reason = serial(DOOR_KEY, 2, **same).describe()["kernel_reason"]
    assert f"{owner.__name__} has been patched" in reason


def test_the_trial_notices_another_rule(monkeypatch):
    env, step = gymnasium.make("MiniGrid-Fetch-5x5-N2-v0"), FetchEnv.step
    stock = kernel_for(env.unwrapped, [env])
    trials.compare_steps(stock, FetchEnv, 7)

    def generous(self, action):
        obs, reward, *rest = step(self, action)
        return obs, float(reward > 0), *rest

    monkeypatch.setattr(FetchEnv, "step", generous)
    with pytest.raises(Unsupported, match="has another step"):
        trials.compare_steps(stock, FetchEnv, 7)


@pytest.mark.parametrize(
    ("name", "env_kwargs", "wrappers"),
    [
        ("Empty-6x6", {"agent_start_pos": (2, 3), "agent_start_dir": 1}, []),
        ("Empty-Random-5x5", {}, [ImgObsWrapper]),
        ("DoorKey-5x5", {}, []),
        ("DoorKey-8x8", {}, [ImgObsWrapper]),
        ("FourRooms", {}, []),
    ],
)
def test_the_kernel_makes_the_levels_that_the_env_would(serial, name, env_kwargs, wrappers):
    same = {"env_kwargs": {"max_steps": 13, **env_kwargs}, "wrappers": wrappers}
    (envs, real), policy = start(serial, f"MiniGrid-{name}-v0", 3, **same), Explorer()
    real.play(envs, 20, policy)
    for steps in (19, 26, 33):
        before = real.episodes
        with calls_of(MiniGridEnv.reset) as calls:
            real.play(envs, steps, policy)
        assert len(calls) == real.episodes - before > 0  # those of the real envs
        assert_same_state(envs, real)
    real.set_attr(envs, "mission", "rest")
    real.play(envs, 30, policy)
    real.set_attr(envs, "width", real.envs[0].unwrapped.width + 1)
    real.play(envs, 60, policy)
    assert_same_state(envs, real)


def test_resets_reuse_walls_but_none_that_the_user_has_set(serial):
    env_kwargs = {"max_steps": 10, "goal_pos": (3, 3)}  # so that Python makes the levels
    envs, real = start(serial, "MiniGrid-FourRooms-v0", env_kwargs=env_kwargs)
    real.play(envs, 45)
    grid = real.envs[0].unwrapped.grid.copy()
    for thing in filter(None, grid.grid):
        thing.color = "red"
    real.set_attr(envs, "grid", grid)
    real.play(envs, 45)
    assert_same_state(envs, real)
    real.play(envs, 30)
    assert python_calls(envs, Wall.__init__, 10) == 0


def test_the_view_stays_after_short_first_episodes(serial):
    envs, real = start(serial, "BabyAI-GoToObjS4-v0")
    real.play(envs, 40, Explorer())
    with calls_of(MiniGridEnv.gen_obs) as calls:
        for _ in range(60):
            envs.step([LEFT, LEFT])
    assert len(calls) < 20
