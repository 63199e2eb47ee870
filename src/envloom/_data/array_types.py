"""Tells a type checker which library's arrays a batch gives.

A batch, and each of its steps and rollouts, is generic in the *name* that was given as ``array=``.
``Typed`` turns that name into the library's class when a field is read. If they were generic in the
class itself, each function that makes a batch would need its whole signature once for each library.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, Never, TypeAlias, cast, overload

from typing_extensions import TypeVar

if TYPE_CHECKING:
    import jax
    import torch
    from numpy.typing import NDArray

ArrayName: TypeAlias = Literal["numpy", "torch", "jax"]

# The parameters of the classes. `Obs` is the type of observations, or the library's name if they
# are one array. With the default of Any, a plain `VecEnv` or `Step` takes every kind.
Library = TypeVar("Library", bound=ArrayName, covariant=True, default=Any)
Obs = TypeVar("Obs", covariant=True, default=Library)

# The same for functions, whose `array` is "numpy" if the caller gives none.
NewLibrary = TypeVar("NewLibrary", bound=ArrayName, default=Literal["numpy"])
NewObs = TypeVar("NewObs", default=NewLibrary)

_T_co = TypeVar("_T_co", covariant=True)
_T = TypeVar("_T")


class Typed(Generic[_T_co]):
    """The type of a field. It reads as an array if ``_T_co`` is a library's name."""

    if TYPE_CHECKING:
        # Only Any matches the first signature. Without it, pyright would take Any for NumPy.
        @overload
        def __get__(self: Typed[Never], of: Any, owner: Any, /) -> Any: ...
        @overload
        def __get__(self: Typed[Literal["numpy"]], of: Any, owner: Any, /) -> NDArray[Any]: ...
        @overload
        def __get__(self: Typed[Literal["torch"]], of: Any, owner: Any, /) -> torch.Tensor: ...
        @overload
        def __get__(self: Typed[Literal["jax"]], of: Any, owner: Any, /) -> jax.Array: ...
        @overload
        def __get__(self: Typed[str], of: Any, owner: Any, /) -> Any: ...
        @overload
        def __get__(self: Typed[_T], of: Any, owner: Any, /) -> _T: ...
        def __get__(self, of: Any, owner: Any, /) -> Any: ...


def lazy(make: Callable[[Any], Any]) -> Typed[Any]:
    """A ``cached_property`` that can be annotated as ``Typed``."""
    return cast("Typed[Any]", functools.cached_property(make))
