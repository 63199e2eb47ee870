"""The built-in kernels that have a compiled ``reset`` too, and so suit the compiled back end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from envloom._kernels.kernel import Kernel, Unsupported
from envloom._kernels.stock import Stock


class Resetting(Stock):
    """A batch of these can run with no real envs at all.

    Its ``write`` must only set attributes, and set all that a step or a reset changes. A checkpoint
    of an env that nobody has touched holds just those, and ``read_episode`` reads them back.

    Attributes:
        entry_point: The class, as Gymnasium's registry spells it.
        queries: The methods of the env that change nothing, so that no ``read`` need follow a call.
    """

    kernel: Kernel
    entry_point: str
    queries: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.name = self.kernel.name

    def read_reset(self, env: Any, record: Any) -> bool:
        return True

    def require_alike(self, kwargs: Mapping[str, Any]) -> None:
        """Raises ``Unsupported`` if two envs that are built with these arguments may differ."""


def by_class(stocks: Iterable[Resetting], env: Any) -> Resetting:
    """The kernel for exactly the class of this unwrapped env. Raises ``Unsupported``."""
    kind = type(env)
    entry_points = [f"{base.__module__}:{base.__name__}" for base in kind.__mro__]
    for stock in stocks:
        if stock.entry_point == entry_points[0]:
            return stock
        if stock.entry_point in entry_points:
            raise Unsupported(f"{kind.__name__} is a subclass, which may have another step")
    raise Unsupported(f"there is no kernel for {kind.__name__}")
