"""The copiers of the envs that have kernels. ``_runner/copies.py`` says what they are for."""

from __future__ import annotations

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envloom._kernels.env import KernelEnv
from envloom._kernels.gymnasium_internals import get_generator, set_generator
from envloom._kernels.resetting import Resetting
from envloom._runner.copies import is_usual, with_state


class Saved(NamedTuple):
    """What a ``StockCopier`` saves. It is plain data, of which ``data`` may be a pickle."""

    data: Any
    generator: Any  # the state of its bit generator
    seed: int | None
    is_pickle: bool


class StockCopier:
    """Copies the env's generator. A subclass copies the rest, and sets ``form``."""

    form: Hashable
    pickles = False

    def save(self, env: Any) -> Saved | None:
        generator, seed = get_generator(env)
        if not is_usual(generator) or (data := self.dumps(env)) is None:
            return None
        return Saved(data, generator.bit_generator.state, seed, self.pickles)

    def load(self, env: Any, saved: Saved) -> None:
        self.loads(env, saved.data)
        set_generator(env, with_state(get_generator(env)[0], saved.generator), saved.seed)

    def dumps(self, env: Any) -> Any:
        raise NotImplementedError

    def loads(self, env: Any, data: Any) -> None:
        raise NotImplementedError


class AttributeCopier(StockCopier):
    """For classic control and toy text, whose ``write`` sets all the attributes that change."""

    def __init__(self, stock: Resetting) -> None:
        stock.write(stock.kernel.new_record()[0], written := SimpleNamespace())
        self.names = tuple(vars(written))
        self.form = stock.name, gymnasium.__version__

    def dumps(self, env: Any) -> dict[str, Any]:
        return {name: _copied(getattr(env, name)) for name in self.names if hasattr(env, name)}

    def loads(self, env: Any, data: dict[str, Any]) -> None:
        for name, value in data.items():
            setattr(env, name, _copied(value))


class RecordCopier(StockCopier):
    """For a user's kernel, whose env keeps its whole state in a record."""

    def __init__(self, env: KernelEnv) -> None:
        self.form = str(env.envloom_record.dtype)

    def dumps(self, env: KernelEnv) -> bytes:
        return env.envloom_record.tobytes()

    def loads(self, env: KernelEnv, data: bytes) -> None:
        env.envloom_record[:] = np.frombuffer(data, env.envloom_record.dtype)


def _copied(value: Any) -> Any:
    """The value is a number, or an array, a list or a tuple of numbers."""
    return value.copy() if isinstance(value, np.ndarray | list) else value
