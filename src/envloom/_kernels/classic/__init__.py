"""Gymnasium's classic control envs as kernels, each with its dtypes and order of operations."""

from __future__ import annotations

from envloom._kernels.classic import acrobot, cartpole, mountain_car, pendulum
from envloom._kernels.classic.stock import Stock

STOCK: dict[str, Stock] = {
    stock.kernel.name: stock
    for stock in (
        cartpole.CartPole(),
        pendulum.Pendulum(),
        mountain_car.MountainCar(),
        mountain_car.MountainCarContinuous(),
        acrobot.Acrobot(),
    )
}
