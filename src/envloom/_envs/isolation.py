"""``isolate_random=True``: an env's own states of ``random``, ``np.random`` and torch's generator.

Around each call of the env, the process's global generators are given the env's states, and
afterwards the caller's again. NumPy's ``get_state`` and ``set_state`` take 110 us for that, and
Python's take 13 us. So the states are swapped as raw memory, in under 1 us.

That memory's layout is private to CPython and NumPy. Only ``_state_memory`` knows it, and finds it
by experiment. If it does not, the public functions are used.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from envloom._util import imports, plain
from envloom._util.pickling import global_generators

_T = TypeVar("_T")

_WORDS = 624  # of a Mersenne Twister, which also has a position among them

_running: list[OwnGenerators] = []  # those whose states are in place, innermost last


class OwnGenerators:
    """One env's states of the global generators.

    Attributes:
        build_seed: The seed that they had in the env's constructor.
    """

    def __init__(self, seed: int) -> None:
        self.build_seed = self._seed = seed
        self._python, self._numpy = global_generators()
        self._bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._memory = _state_memory(self._bits)  # which points into _bits, so that is kept
        _watch_for_torch()
        self._torch: Any = None  # torch's generator, once torch has been imported
        self._torch_state: Any = None
        self._states = self._swap(None)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """As ``random.seed``, ``np.random.seed`` and ``torch.manual_seed`` would."""
        self._seed = seed
        self.run(self._seed_all)

    def run(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Calls ``function`` with this env's states in the global generators."""
        if self._torch is None and "torch" in sys.modules:
            self._adopt_torch()
        torch, callers = self._torch, self._swap(self._states)
        if torch is not None:
            callers_torch = torch.get_state()
            torch.set_state(self._torch_state)
        _running.append(self)
        try:
            return function(*args, **kwargs)
        finally:
            _running.pop()
            self._states = self._swap(callers)
            if self._torch is not None:
                self._torch_state = self._torch.get_state()
                self._torch.set_state(self._callers_torch_state if torch is None else callers_torch)

    def dumps(self) -> bytes:
        """The states, in a form that any version of these libraries can load."""
        states = self.run(lambda: (random.getstate(), np.random.get_state(legacy=False)))
        fresh = self._torch is None or self._torch_state.equal(self._seeded_torch_state())
        return plain.dumps((*states, self._seed, None if fresh else self._torch_state.numpy()))

    def load(self, data: bytes) -> None:
        python, numpy, seed, tensor = plain.loads(data)
        self.seed(seed)
        self.run(lambda: (random.setstate(python), np.random.set_state(numpy)))
        if tensor is not None:
            import torch

            self._torch, self._torch_state = torch.default_generator, torch.from_numpy(tensor)

    def _seed_all(self) -> None:
        random.seed(self._seed)
        words = np.random.SeedSequence(self._seed).generate_state(4)
        np.random.seed(self._seed if self._seed < 2**32 else words)
        if self._torch is not None:
            self._torch.manual_seed(self._seed % 2**64)

    def _seeded_torch_state(self) -> Any:
        return sys.modules["torch"].Generator().manual_seed(self._seed % 2**64).get_state()

    def _adopt_torch(self) -> None:
        self._torch = sys.modules["torch"].default_generator
        self._torch_state = self._seeded_torch_state()

    def torch_has_loaded(self) -> None:
        """Puts the env's state in place in mid-call, as the env itself has just imported torch."""
        self._adopt_torch()
        self._callers_torch_state = self._torch.get_state()
        self._torch.set_state(self._torch_state)

    def _swap(self, states: Any) -> Any:
        """Puts these states in place, if any are given. Returns those that were there."""
        python = self._python
        if self._memory is None:
            before: Any = python.getstate(), self._numpy.get_state(legacy=False)
            if states is not None:
                python.setstate(states[0])
                self._numpy.set_state(states[1])
            return before
        words, bits, gauss = self._memory
        before = words.tobytes(), bits.tobytes(), gauss.tobytes(), python.gauss_next
        if states is not None:
            words[:], bits[:], gauss[:], python.gauss_next = states
        return before


@functools.cache
def _watch_for_torch() -> None:
    """Adds an import hook to the process, since an env may import torch and draw in one call."""

    def on_import(_: object) -> None:
        if _running:
            _running[-1].torch_has_loaded()

    if "torch" not in sys.modules:
        imports.after_import("torch", on_import)


@functools.lru_cache(maxsize=1)
def _state_memory(bits: Any) -> tuple[memoryview, memoryview, memoryview] | None:
    """Writable views of the global generators' states, or ``None`` if they cannot be found.

    They are Python's twister, NumPy's twister, and the normal number that NumPy keeps for its next
    draw. Two spare generators are given known states, and searched for those bytes.
    """
    if type(bits) is not np.random.MT19937 or not hasattr(random.Random(1), "gauss_next"):
        return None
    python, numpy = random.Random(1), np.random.RandomState(1)
    *words, position = python.getstate()[1]
    numpy.set_state({**numpy.get_state(legacy=False), "has_gauss": 1, "gauss": 0.12345})
    layouts = (struct.pack(f"i{_WORDS}I", position, *words), struct.pack("id", 1, 0.12345))
    offsets = [
        ctypes.string_at(id(probe), type(probe).__basicsize__).find(layout)
        for probe, layout in zip((python, numpy), layouts, strict=True)
    ]
    state = bits.state["state"]
    twister = state["key"].tobytes() + struct.pack("i", state["pos"])
    address = bits.ctypes.state_address
    if min(offsets) < 0 or ctypes.string_at(address, len(twister)) != twister:
        return None
    shared_python, shared_numpy = global_generators()
    return (
        _view(id(shared_python) + offsets[0], len(layouts[0])),
        _view(address, len(twister)),
        _view(id(shared_numpy) + offsets[1], len(layouts[1])),
    )


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
