"""A small room with one of everything, in which the compiled code is tried against MiniGrid's."""

# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava
from minigrid.envs.empty import EmptyEnv
from minigrid.wrappers import ImgObsWrapper

from envloom._data.layout import Array
from envloom._kernels import probe
from envloom._kernels.kernel import Unsupported
from envloom._kernels.kernel_step import KernelStep
from envloom._kernels.minigrid import tasks
from envloom._kernels.minigrid.walls import reusing_walls
from envloom._kernels.stock import Stock
from envloom._state.fingerprint import alike

# The agent fetches the key, opens the door, unpacks the box, and carries the ball to the far side.
# It goes on after each end of the episode, so that one route meets the rules of every task.
_ACTIONS = "lrfpdtx"  # left, right, forward, pick up, drop, toggle, done
_ROUTE = "tfx lp rttt lxd ll pdtp ld fx f ltt rr t lt ll d p rr fx fdpf lf lf lf rrf".replace(
    " ", ""
)


def compare_views(image_of: Callable[[Any], Array]) -> None:
    env = _room(EmptyEnv, 7)
    for index, position in enumerate([(1, 2), (2, 2), (3, 2), (5, 4), (0, 0), (3, 5)] * 4):
        env.agent_pos, env.agent_dir, env.agent_view_size = position, index // 6, 3 + index % 4 * 2
        env.see_through_walls, env.carrying = index % 5 == 0, Key() if index % 2 else None
        ours = {"image": image_of(env), "direction": env.agent_dir, "mission": env.mission}
        if not probe.same(env.gen_obs(), ours):
            raise Unsupported("this version of MiniGrid has another view")


def compare_steps(stock: Stock, kind: type, view_size: int) -> None:
    env, twin, step = _room(kind, view_size), _room(kind, view_size, True), KernelStep(stock).step
    for action in map(_ACTIONS.index, _ROUTE):
        (obs, reward, *flags), ours = env.step(action), step(twin, action)
        obs = obs if isinstance(ours[0], dict) else obs["image"]
        if not probe.same((obs, float(reward), *flags), ours):
            raise Unsupported(f"this version of {kind.__name__} has another step")
    for one in (env, twin):
        del one.observation_space, one.action_space  # which take long to compare
    if not alike(vars(env), vars(twin)):
        raise Unsupported(f"this version of {kind.__name__} keeps other state")


def compare_resets(stock: Stock, kind: type, view_size: int) -> None:
    env, twin = (kind(agent_view_size=view_size) for _ in range(2))
    outer = ImgObsWrapper(env)
    outer.reset(seed=0)
    for seed in range(8):
        if kind is EmptyEnv and seed == 2:
            env.agent_start_pos = twin.agent_start_pos = None
        record = probe.require_same_reset(stock, outer if stock.folds(outer) else env, seed)
        stock.write(record, twin)
        if not probe.same(*([x.grid.encode(), *x.agent_pos, x.agent_dir] for x in (env, twin))):
            raise Unsupported(f"this version of {kind.__name__} draws its levels in another way")


def _room(kind: Any, view_size: int, reuses_walls: bool = False) -> Any:
    """An env of this class, with the attributes of every task. Some classes take long to reset."""
    env: Any = EmptyEnv(7, (1, 2), max_steps=len(_ROUTE) - 3, agent_view_size=view_size)
    env.reset(seed=0)
    if reuses_walls:
        reusing_walls(env)(env, env.width, env.height)
    env.obj, env.obstacles = Ball("blue"), [Ball("red"), Ball("grey")]
    env.door = env.red_door = Door("yellow", is_locked=True)
    env.blue_door = Door("purple")
    env.targetType, env.targetColor = env.move_type, env.moveColor = "ball", "blue"
    env.target_pos, env.success_pos, env.failure_pos = (2, 3), (2, 2), (5, 2)
    things = {
        (1, 1): Key("yellow"),
        (3, 1): env.blue_door,
        (2, 2): env.door,
        (3, 2): Floor(),
        (4, 2): Goal(),
        (5, 2): Lava(),
        (1, 3): Box("green", env.obj),
        (1, 5): env.obstacles[0],
        (4, 4): env.obstacles[1],
    }
    for position, thing in things.items():
        env.put_obj(thing, *position)
    if tasks.task_of(kind) == tasks.OBSTACLES:
        env.action_space = spaces.Discrete(3)
    env.__class__ = kind
    return env
