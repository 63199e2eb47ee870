"""``isolate_random=True``: an env's own states of ``random``, ``np.random`` and torch's generator.

Around each call of the env, the process's generators are given the env's states, and afterwards
their own again. NumPy's ``get_state`` and ``set_state`` take 110 us for that and Python's 13 us, so
the states are exchanged as raw memory, in under 1 us. Where each lies in memory is found by
experiment, and the public functions serve if it is not found.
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

_running: list[OwnGenerators] = []  # whose states are in place, innermost last


class OwnGenerators:
    """The states of one env.

    Attributes:
        build_seed: The seed that they had in the env's constructor.
    """

    def __init__(self, seed: int) -> None:
        self.build_seed = self._seed = seed
        self._python, self._numpy = global_generators()
        self._bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._memory = _state_memory(self._bits)
        self._torch: Any = None  # its generator, once it has been imported
        self._tensor: Any = None
        self._states = self._exchange(None)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """As ``random.seed``, ``np.random.seed`` and ``torch.manual_seed`` would."""
        self._seed = seed
        self.run(self._seed_all)

    def run(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        if self._torch is None and "torch" in sys.modules:
            self._adopt_torch()
        torch, theirs = self._torch, self._exchange(self._states)
        if torch is not None:
            tensor = torch.get_state()
            torch.set_state(self._tensor)
        _running.append(self)
        try:
            return function(*args, **kwargs)
        finally:
            _running.pop()
            self._states = self._exchange(theirs)
            if self._torch is not None:
                self._tensor = self._torch.get_state()
                self._torch.set_state(self._unseeded if torch is None else tensor)

    def dumps(self) -> bytes:
        """The states, in a form that any version of these libraries can load."""
        states = self.run(lambda: (random.getstate(), np.random.get_state(legacy=False)))
        fresh = self._torch is None or self._tensor.equal(self._seeded_tensor())
        return plain.dumps((*states, self._seed, None if fresh else self._tensor.numpy()))

    def load(self, data: bytes) -> None:
        python, numpy, seed, tensor = plain.loads(data)
        self.seed(seed)
        self.run(lambda: (random.setstate(python), np.random.set_state(numpy)))
        if tensor is not None:
            import torch

            self._torch, self._tensor = torch.default_generator, torch.from_numpy(tensor)

    def _seed_all(self) -> None:
        random.seed(self._seed)
        words = np.random.SeedSequence(self._seed).generate_state(4)
        np.random.seed(self._seed if self._seed < 2**32 else words)
        if self._torch is not None:
            self._torch.manual_seed(self._seed % 2**64)

    def _seeded_tensor(self) -> Any:
        return sys.modules["torch"].Generator().manual_seed(self._seed % 2**64).get_state()

    def _adopt_torch(self) -> None:
        self._torch, self._tensor = sys.modules["torch"].default_generator, self._seeded_tensor()

    def torch_has_loaded(self) -> None:
        """The env has imported torch just now, and is about to draw from it."""
        self._adopt_torch()
        self._unseeded = self._torch.get_state()
        self._torch.set_state(self._tensor)

    def _exchange(self, states: Any) -> Any:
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


def _on_torch(_: object) -> None:
    if _running:
        _running[-1].torch_has_loaded()


@functools.lru_cache(maxsize=1)
def _state_memory(bits: Any) -> tuple[memoryview, memoryview, memoryview] | None:
    """Python's words, NumPy's words, and the normal number that NumPy keeps for its next draw."""
    if "torch" not in sys.modules:
        imports.after_import("torch", _on_torch)
    if type(bits) is not np.random.MT19937:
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
