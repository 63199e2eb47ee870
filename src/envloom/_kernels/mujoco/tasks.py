"""What each of Gymnasium's MuJoCo envs observes, rewards and reports, in v4 and in v5.

A task fills in a ``Program`` from the env's attributes. Indexing as ``array[i, ...]`` gives a view
of one number, and fails if another ``xml_file`` has too few.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from envloom._data.infos import FloatOrInt
from envloom._data.layout import Array
from envloom._kernels.kernel import Unsupported
from envloom._kernels.mujoco import step
from envloom._kernels.mujoco.program import ANYWHERE, Part, Program

_SPEEDS = (-10.0, 10.0)  # to which some envs clip what they observe


def half_cheetah(p: Program, v5: bool) -> None:
    p.obs += [_pose(p, 1), p.data.qvel]
    forward, control = _run(p, p.data.qpos), _action_cost(p, "_ctrl_cost_weight")
    p.info = {"x_position": p.data.qpos[0, ...], "x_velocity": p.term("velocity")[0, ...]}
    p.info |= {"reward_forward" if v5 else "reward_run": forward, "reward_ctrl": control}


def swimmer(p: Program, v5: bool) -> None:
    p.obs += [_pose(p, 2), p.data.qvel]
    forward, control = _run(p, p.data.qpos), _action_cost(p, "_ctrl_cost_weight")
    motion = _place(p.data.qpos) | _velocity(p)
    if v5:
        p.info = {**motion, "reward_forward": forward, "reward_ctrl": control}
    else:
        p.info = {"reward_fwd": forward, "reward_ctrl": control, **motion}
        p.info["forward_reward"] = forward


def walker2d(p: Program, v5: bool, truth: type = np.bool_) -> None:
    qpos = p.data.qpos
    p.obs += [_pose(p, 1), Part(p.data.qvel, step.CLIP, bounds=_SPEEDS)]
    p.limits += [
        Part(qpos[1, ...], bounds=p.bounds("_healthy_z_range")),
        Part(qpos[2, ...], bounds=p.bounds("_healthy_angle_range")),
    ]
    forward, control = _run(p, qpos), _action_cost(p, "_ctrl_cost_weight")
    survive = _survival(p, v5, truth)
    p.info = {"x_position": qpos[0, ...], **(_rise(p, 1) if v5 else {})}
    p.info["x_velocity"] = p.term("velocity")[0, ...]
    if v5:
        p.info |= {"reward_forward": forward, "reward_ctrl": control, "reward_survive": survive}


def hopper(p: Program, v5: bool) -> None:
    walker2d(p, v5, bool)
    bounds = p.bounds("_healthy_state_range")
    p.limits += [Part(p.data.qpos[2:], bounds=bounds), Part(p.data.qvel, bounds=bounds)]


def ant(p: Program, v5: bool) -> None:
    data, (low, high) = p.data, p.bounds("_healthy_z_range")
    closed = math.nextafter(low, -math.inf), math.nextafter(high, math.inf)  # the ends are healthy
    p.limits += [Part(data.qpos), Part(data.qvel), Part(data.qpos[2, ...], bounds=closed)]
    p.obs += [_pose(p, 2), data.qvel]
    forces, weight = p.bounds("_contact_force_range"), "_contact_cost_weight"
    feels = p.flag("_include_cfrc_ext_in_observation" if v5 else "_use_contact_forces")
    if feels:
        p.obs.append(Part(data.cfrc_ext[1:] if v5 else data.cfrc_ext, step.CLIP, bounds=forces))
    torso = data.body(p.attribute("_main_body", int, str, np.int64) if v5 else "torso").xpos
    forward, survive = _run(p, torso, weighted=v5), _survival(p, v5)
    control = _action_cost(p, "_ctrl_cost_weight")
    if v5:
        p.info = {**_place(data.qpos), **_velocity(p), "reward_forward": forward}
        p.info |= {"reward_ctrl": control, "reward_contact": _contact_cost(p, weight, forces)}
        p.info["reward_survive"] = survive
    else:
        reported = _contact_cost(p, weight, forces) if feels else control
        p.info = {"reward_forward": forward, "reward_ctrl": reported, "reward_survive": survive}
        p.info |= {**_place(torso), **_velocity(p), "forward_reward": forward}


def humanoid(p: Program, v5: bool) -> None:
    data = p.data
    p.obs += [_pose(p, 2), data.qvel, *_body_state(p, v5)]
    p.limits.append(Part(data.qpos[2, ...], bounds=p.bounds("_healthy_z_range")))
    p.set(masses=p.model.body_mass, bodies=p.model.nbody)
    for after in (False, True):
        p.add_up("mass", Part(p.model.body_mass), after=after)
    forward, survive = _run(p, data.xipos[0]), _survival(p, v5)
    control = _ctrl_cost(p, "_ctrl_cost_weight")
    if v5:
        weight, costs = "_contact_cost_weight", p.bounds("_contact_cost_range")
        p.info = {**_place(data.qpos, **_tendons(p)), **_velocity(p), "reward_survive": survive}
        p.info |= {"reward_forward": forward, "reward_ctrl": control}
        p.info["reward_contact"] = _contact_cost(p, weight, costs=costs)
    else:
        p.info = {"reward_linvel": forward, "reward_quadctrl": control, "reward_alive": survive}
        p.info |= {**_place(p.term("place")), **_velocity(p), "forward_reward": forward}


def humanoidstandup(p: Program, v5: bool) -> None:
    qpos = p.data.qpos
    p.set(task=step.STAND, position=qpos[2, ...])
    p.obs += [_pose(p, 2) if v5 else qpos[2:], p.data.qvel, *_body_state(p, v5)]
    control = _ctrl_cost(p, "_ctrl_cost_weight" if v5 else 0.1)
    if v5:
        weight, costs = "_impact_cost_weight", p.bounds("_impact_cost_range")
        impact = _contact_cost(p, weight, costs=costs)
        p.info = {"x_position": qpos[0, ...], "y_position": qpos[1, ...]}
        p.info |= _rise(p, 2) | _tendons(p)
    else:
        _contact_cost(p, 5e-7, costs=(-math.inf, 10))
        impact = Part(p.term("contact"), kind=FloatOrInt)  # at its cap, it is that int
    p.info |= {"reward_linup": p.term("forward"), "reward_quadctrl": control}
    p.info["reward_impact"] = impact


def inverted_pendulum(p: Program, v5: bool) -> None:
    qpos, qvel, most = p.data.qpos, p.data.qvel, math.nextafter(0.2, 1)
    p.set(task=step.BALANCE, may_end=True, if_healthy=1, if_not=0 if v5 else 1)
    p.obs += [qpos, qvel]
    p.limits += [Part(qpos), Part(qvel), Part(qpos[1, ...], bounds=(-most, most))]
    p.reward_type = int if v5 else float
    if v5:
        p.info = {"reward_survive": Part(p.term("survive"), kind=int)}


def inverted_double_pendulum(p: Program, v5: bool) -> None:
    data, bonus = p.data, p.number("_healthy_reward") if v5 else 10
    p.set(task=step.BALANCE_TWO, position=data.site_xpos[0], speeds=_first(data.qvel, 3))
    p.set(may_end=True, if_healthy=bonus, if_not=bonus * 0 if v5 else bonus)
    forces = data.qfrc_constraint[:1] if v5 else data.qfrc_constraint
    p.obs += [data.qpos[:1], Part(data.qpos[1:], step.SINE), Part(data.qpos[1:], step.COSINE)]
    p.obs += [Part(values, step.CLIP, bounds=_SPEEDS) for values in (data.qvel, forces)]
    if v5:
        p.info = {"reward_survive": Part(p.term("survive"), kind=type(bonus * 1))}
        p.info |= {"distance_penalty": p.term("distance"), "velocity_penalty": p.term("spin")}


def reacher(p: Program, v5: bool) -> None:
    qpos, (tip, goal) = p.data.qpos, (p.data.body(name).xpos for name in ("fingertip", "target"))
    p.obs += [Part(qpos[:2], step.COSINE), Part(qpos[:2], step.SINE), qpos[2:], p.data.qvel[:2]]
    p.obs.append(Part(tip[:2] if v5 else tip, step.MINUS, goal))
    _reach(p, v5, tip, goal, 1)


def pusher(p: Program, v5: bool) -> None:
    hand, puck, goal = (p.data.body(name).xpos for name in ("tips_arm", "object", "goal"))
    p.obs += [p.data.qpos[:7], p.data.qvel[:7], hand, puck, goal]
    p.set(hand=hand)
    p.weight("hand_weight", "_reward_near_weight" if v5 else 0.5)
    _reach(p, v5, puck, goal, 0.1)
    if v5:
        p.info["reward_near"] = p.term("to_hand")


_ALL: tuple[Callable[[Program, bool], None], ...] = (
    *(half_cheetah, swimmer, walker2d, hopper, ant, humanoid, humanoidstandup),
    *(inverted_pendulum, inverted_double_pendulum, reacher, pusher),
)
# By the module of the env's class. Each task is named after that module.
TASKS = {f"gymnasium.envs.mujoco.{task.__name__}_v{n}": task for task in _ALL for n in (4, 5)}
# The envs that fall within tens of steps, and whose reset is compiled, with the keys of its info.
_KEYS = {
    hopper: "x_position z_distance_from_origin",
    walker2d: "x_position z_distance_from_origin",
    humanoid: "x_position y_position tendon_length tendon_velocity distance_from_origin",
    inverted_pendulum: "",
}
RESET_INFOS = {
    module: _KEYS[task].split() if module.endswith("_v5") else []
    for module, task in TASKS.items()
    if task in _KEYS
}


def _first(values: Array, count: int) -> Array:
    return values[:count].reshape(count)  # which fails if there are too few


def _pose(p: Program, hidden: int) -> Any:
    """The positions, less the first few if the env hides where it is."""
    return p.data.qpos[hidden if p.flag("_exclude_current_positions_from_observation") else 0 :]


def _body_state(p: Program, v5: bool) -> list[Array]:
    """In v5, each array is optional, and lacks the rows that are always zero."""
    skipped = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
    return [
        getattr(p.data, name)[rows if v5 else 0 :]
        for name, rows in skipped.items()
        if not v5 or p.flag(f"_include_{name}_in_observation")
    ]


def _run(p: Program, position: Array, weighted: bool = True) -> Array:
    """Rewards the speed of this position along the x axis."""
    p.weight("forward_weight", "_forward_reward_weight" if weighted else 1)
    p.set(task=step.RUN, position=_first(position, 2))
    return p.term("forward")


def _survival(p: Program, v5: bool, truth: type = np.bool_) -> Part:
    """Rewards health. ``truth`` is the type of ``is_healthy``, which the term's type depends on."""
    bonus, may_end = p.number("_healthy_reward"), p.flag("_terminate_when_unhealthy")
    yes, no = (truth(True), truth(False)) if v5 else (1.0, float(may_end))
    p.set(may_end=may_end, if_healthy=yes * bonus, if_not=no * bonus)
    return Part(p.term("survive"), kind=type(yes * bonus))


def _action_cost(p: Program, weight: str | float) -> Part:
    """Charges for the float32 action, which ``ctrl`` holds before the simulation."""
    kind = type(p.weight("control_weight", weight) * np.float32(0))
    p.set(narrow_cost=kind is np.float32)
    p.add_up("control_sum", Part(p.data.ctrl, step.SQUARE, kind=np.float32), after=False)
    return Part(p.term("control"), kind=kind)


def _ctrl_cost(p: Program, weight: str | float) -> Array:
    """Charges for ``ctrl`` as the simulation leaves it, which is zero after a blow-up."""
    p.weight("control_weight", weight)
    p.add_up("control_sum", Part(p.data.ctrl, step.SQUARE))
    return p.term("control")


def _contact_cost(
    p: Program,
    weight: str | float,
    forces: tuple[float, float] = ANYWHERE,
    costs: tuple[float, float] = ANYWHERE,
) -> Array | Part:
    """``forces`` are the bounds of each force, and ``costs`` those of the result."""
    p.add_up("contact_sum", Part(p.data.cfrc_ext, step.SQUARE, bounds=forces))
    p.weight("contact_weight", weight)
    p.set(has_contact=True, cost_low=costs[0], cost_high=costs[1])
    return p.term("contact")[0, ...]


def _reach(p: Program, v5: bool, thing: Array, goal: Array, v4_weight: float) -> None:
    """v4 scores the state before the step, and reports the action's cost without its weight."""
    p.weight("goal_weight", "_reward_dist_weight" if v5 else 1)
    p.set(task=step.REACH, position=thing, goal=goal, scores_first=not v5)
    control = _action_cost(p, "_reward_control_weight" if v5 else v4_weight)
    effort = Part(p.term("effort"), kind=np.float32)
    p.info = {"reward_dist": p.term("to_goal"), "reward_ctrl": control if v5 else effort}


def _place(position: Array, **between: Array) -> dict[str, Array | Part]:
    x, y = position[0, ...], position[1, ...]
    return {
        "x_position": x,
        "y_position": y,
        **between,
        "distance_from_origin": Part(x, step.LENGTH),
    }


def _velocity(p: Program) -> dict[str, Array | Part]:
    return {"x_velocity": p.term("velocity")[0, ...], "y_velocity": p.term("velocity")[1, ...]}


def _rise(p: Program, index: int) -> dict[str, Array | Part]:
    start = p.attribute("init_qpos", np.ndarray)[index, ...]
    if start.shape:
        raise Unsupported("init_qpos must be a vector")
    return {"z_distance_from_origin": Part(p.data.qpos[index, ...], step.MINUS, start)}


def _tendons(p: Program) -> dict[str, Array]:
    return {"tendon_length": p.data.ten_length, "tendon_velocity": p.data.ten_velocity}
