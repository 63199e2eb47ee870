"""What a fresh interpreter needs in order to build the caller's envs."""

from __future__ import annotations

import multiprocessing
import pickle
import sys
import warnings
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from envloom._backends.process import module_settings, registry
from envloom._backends.process.module_settings import ModuleMatcher, Settings
from envloom._envs.recipe import Recipe, recipes_of
from envloom._envs.references import References
from envloom._util import imports, pickling
from envloom._util.errors import UsageError, summary


class _SharedTensors(list[Any]):
    """Tensors in shared memory. Each pickle of this hands their memory to one process."""

    def __reduce__(self) -> tuple[Any, ...]:
        key = bytes(multiprocessing.current_process().authkey)
        return _received, (key, bytes(ForkingPickler.dumps(list(self))))


def _received(key: bytes, data: bytes) -> _SharedTensors:
    multiprocessing.current_process().authkey = key  # a manager's proxies need it as well
    return _SharedTensors(pickle.loads(data))


class Payload(NamedTuple):
    """The caller's program, as far as it can be sent.

    Attributes:
        recipes: Those of one shard, pickled without the tensors that are in ``shared``.
        names: The ids that are registered with Gymnasium, old Gym and envloom.
        settings: What the env's modules hold in the caller.
    """

    recipes: bytes
    shared: _SharedTensors
    names: registry.Packed
    settings: Settings
    argv: list[str]
    default_dtype: str | None  # torch's

    def install(self) -> ModuleMatcher:
        """Makes this process like the caller's. Call it before any import of the env's code."""
        sys.argv[:] = self.argv
        pickling.shared_tensors[:] = self.shared
        if (name := self.default_dtype) is not None:
            imports.after_import("torch", lambda x: x.set_default_dtype(getattr(x, name)))
        registry.unpack(self.names)
        return ModuleMatcher(self.settings)


def can_be_pickled(recipes: Sequence[Recipe]) -> bool:
    try:
        pickling.Pickler([]).dumps(recipes)
    except Exception:
        return False
    return True


class Payloads:
    """Gives the payload of a shard. It is packed once, so a replacement worker gets the same.

    Args:
        local: The workers are on this machine, where they can share memory with the caller.
    """

    def __init__(
        self, recipes: Sequence[Recipe], references: References, local: bool = True
    ) -> None:
        self._recipes, self._references, self._local = recipes, references, local
        self._packed: dict[range, Payload] = {}

    def __call__(self, ids: range) -> Payload:
        if ids not in self._packed:
            recipes, shared = self._pickled(recipes_of(self._recipes, ids))
            first = next(iter(self._packed.values()), None)
            whole = first or self._whole(recipes, shared)
            self._packed[ids] = whole._replace(recipes=recipes, shared=shared)
        return self._packed[ids]

    def _whole(self, recipes: bytes, shared: _SharedTensors) -> Payload:
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else None
        settings = module_settings.collect(self._references)
        return Payload(recipes, shared, registry.pack(), settings, list(sys.argv), dtype)

    def _pickled(self, recipes: list[Recipe]) -> tuple[bytes, _SharedTensors]:
        shared, name = _SharedTensors(), recipes[0].name
        try:
            data = pickling.Pickler(shared).dumps(recipes)
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to a fresh interpreter: its factory, env_kwargs, wrappers "
                f'and worker_init must be picklable ({summary(error)}); backend="serial" and '
                'start="fork" need no pickling'
            ) from error
        if shared and not self._local:
            message = f"{name} holds a tensor in shared memory, but on Ray each worker gets a copy"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return pickling.dumps(recipes), _SharedTensors()
        return data, shared
