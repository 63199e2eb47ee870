"""The built-in kernels: Gymnasium's classic control envs.

Each keeps the original's dtypes and order of operations, so that the results agree in every bit.
To add one, write a subclass of ``Stock`` and list it here.
"""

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
