"""Kernels for the toy-text envs that step from a table: FrozenLake, CliffWalking and Taxi.

``tables`` turns an env's table into arrays, ``walks`` draws from those, and ``taxi`` adds its own
rules.
"""

from __future__ import annotations

from typing import Any

from envloom._kernels.resetting import Resetting, by_class
from envloom._kernels.toy_text.taxi import Taxi
from envloom._kernels.toy_text.walks import CliffWalking, FrozenLake

STOCK: dict[str, Resetting] = {
    **dict.fromkeys(("FrozenLake-v1", "FrozenLake8x8-v1"), FrozenLake()),
    **dict.fromkeys(("CliffWalking-v1", "CliffWalkingSlippery-v1"), CliffWalking()),
    "Taxi-v4": Taxi(),
}


def kernel_for(env: Any, wrappers: list[Any]) -> Resetting:
    return by_class(STOCK.values(), env)
