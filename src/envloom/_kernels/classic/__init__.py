"""Kernels for Gymnasium's classic control envs.

Each keeps the original's dtypes and order of operations, so that the results agree in every bit.
To add one, write a subclass of ``Classic`` and list it here.
"""

from __future__ import annotations

from typing import Any

from envloom._kernels.classic import acrobot, cartpole, mountain_car, pendulum
from envloom._kernels.classic.base import Classic
from envloom._kernels.resetting import Resetting, by_class

STOCK: dict[str, Classic] = {
    stock.kernel.name: stock
    for stock in (
        cartpole.CartPole(),
        pendulum.Pendulum(),
        mountain_car.MountainCar(),
        mountain_car.MountainCarContinuous(),
        acrobot.Acrobot(),
    )
}


def kernel_for(env: Any, wrappers: list[Any]) -> Resetting:
    return by_class(STOCK.values(), env)
