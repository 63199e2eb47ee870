"""Draws levels in compiled code, and seeds a generator with each as ``reset(seed=level)`` would.

NumPy takes 10 us to make a generator, which is as long as 500 steps of CartPole. So each env has a
*stand-in* here: a PCG64 in plain memory, laid out as NumPy's C code expects it. It becomes a real
generator only when Python needs one. ``why_not`` compares all this with the installed NumPy.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium.utils import seeding

from envloom._data.layout import Array
from envloom._data.rows import FIRST
from envloom._kernels.intrinsics import array_at, generator_at
from envloom._kernels.state_arrays import generator_address

# The 64-bit words of a stand-in. First come NumPy's `bitgen_t`, which is a pointer and four
# functions, and what it points to: a pointer to the state, and the unused half of a draw. The state
# and the increment have 128 bits each, so they must start at a multiple of 16 bytes.
_POINTER, _SPARE, _STATE, _INCREMENT, _WORDS = 5, 6, 8, 10, 12
# The cells of the control block. All but the last three hold addresses of arrays.
_STAND_INS, _IN_USE, _DRAWS, _LEVELS, _LISTED, _COUNT, _START, _STEP = range(8)

_U64, _LOW, _HALF = np.uint64, np.uint64(2**32 - 1), np.uint64(32)
_PCG_HIGH, _PCG_LOW = map(np.uint64, divmod(0x2360ED051FC65DA44385DF649FCCF645, 2**64))


def _powers(first: int, factor: int, count: int) -> Array:
    return np.array([first * factor**n % 2**32 for n in range(count + 1)], np.uint64)


# The keys with which a SeedSequence hashes words into its pool, and out of it.
_KEYS_IN, _KEYS_OUT = _powers(0x43B0D7E5, 0x931E8875, 16), _powers(0x8B51F9DD, 0x58F38DED, 8)


class CompiledLevels:
    """Begins the next level of each env whose row has the flag ``FIRST``.

    Args:
        current: Each env's level, which it updates.
        in_use: The address of the generator that each env draws from, which it updates.
    """

    def __init__(self, levels: Sequence[int], current: Array, in_use: Array) -> None:
        count = len(current)
        self._current, self._in_use, self._run = current, in_use, _compiled()
        memory = np.zeros(count * _WORDS + 1, np.uint64)
        words = memory[memory.ctypes.data % 16 // 8 :][: count * _WORDS]
        self._addresses = words.ctypes.data + 8 * _WORDS * np.arange(count)
        self._stand_ins = rows = words.reshape(count, _WORDS)
        model = np.random.default_rng(0)
        rows[:, :_POINTER] = _words_at(generator_address(model), _POINTER)
        rows[:, 0], rows[:, _POINTER] = self._addresses + 8 * _POINTER, self._addresses + 8 * _STATE
        self._draws = np.zeros(count, np.int64)
        self._control = control = np.zeros(_STEP + 1, np.int64)
        control[:_LISTED] = [x.ctypes.data for x in (words, in_use, self._draws, current)]
        control[_COUNT] = len(levels)
        if isinstance(levels, range):
            control[_START], control[_STEP] = levels[0], levels[:2][-1] - levels[0]
        else:
            self._listed = np.array(levels, np.int64)
            control[_LISTED] = self._listed.ctypes.data

    def draw_with(self, env_id: int, generator: np.random.Generator) -> None:
        """The caller must keep this generator alive."""
        self._draws[env_id] = generator_address(generator)

    def begin(self, ids: Array, flags: Array) -> Array:
        """Returns two rows: the levels of these envs before, and after."""
        levels = np.empty((2, len(ids)), np.int64)
        self._run(self._control, ids, flags, levels)
        return levels

    def real_generator(self, env_id: int) -> np.random.Generator | None:
        """A generator equal to the env's stand-in, or ``None`` if the env is not using that."""
        if self._in_use[env_id] != self._addresses[env_id]:
            return None
        generator, _ = seeding.np_random(self._current.item(env_id))
        spare, _, low, high = self._stand_ins[env_id, _SPARE:_INCREMENT].tolist()
        state = dict(generator.bit_generator.state)
        state["state"]["state"] = high << 64 | low
        state["uinteger"], state["has_uint32"] = divmod(spare, 2**32)
        generator.bit_generator.state = state
        return generator


@functools.cache
def why_not() -> str | None:
    """Why ``CompiledLevels`` would not give the numbers of the installed libraries, if so."""
    if not _has_known_layout():
        return f"the generators of NumPy {np.__version__} have an unknown layout"
    for levels in (range(3), range(5, 3 * 2**30), range(3 * 2**61), range(2**63 - 2, 0, -3)):
        current, in_use = np.zeros((2, 1), np.int64)
        compiled = CompiledLevels(levels, current, in_use)
        ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
        compiled.draw_with(0, ours)
        for _ in range(8):
            compiled.begin(np.zeros(1, np.int64), np.full(1, FIRST, np.uint8))
            level = levels[int(theirs.integers(len(levels)))]
            expected = _state_words(seeding.np_random(level)[0])
            if current[0] != level or _words_at(in_use.item() + 8 * _STATE, 4) != expected:
                return f"NumPy {np.__version__} draws or seeds in an unknown way"
    return None


def _has_known_layout() -> bool:
    """Follows a pointer only once it is known to lead into the generator's own object."""
    generator = seeding.np_random(7)[0]
    bits = generator.bit_generator
    if type(bits) is not np.random.PCG64:
        return False
    generator.integers(3)  # which leaves half a draw
    [outer] = _words_at(generator_address(generator), 1)
    own = range(id(bits), id(bits) + type(bits).__basicsize__ - 15)
    inner, spare = _words_at(outer, 2) if outer in own else (0, 0)
    is_known = inner in own and inner + 16 in own and spare == bits.state["uinteger"] << 32 | 1
    return is_known and _words_at(inner, 4) == _state_words(generator)


def _words_at(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _state_words(generator: np.random.Generator) -> list[int]:
    state = generator.bit_generator.state["state"]
    return [word for name in ("state", "inc") for word in divmod(state[name], 2**64)[::-1]]


@functools.cache
def _compiled() -> Callable[..., None]:
    from envloom._kernels.jit import compile_function  # imports Numba

    ints = np.zeros(1, np.int64)
    return compile_function(_begin, ints, ints, np.zeros(1, np.uint8), np.zeros((2, 2), np.int64))


# The rest is compiled.


def _begin(control: Array, ids: Array, flags: Array, levels: Array) -> None:
    current = array_at(control[_LEVELS], (0,), np.int64)  # no index is checked, so any size will do
    for row in range(_U64(len(ids))):
        levels[0, row] = levels[1, row] = current[_U64(ids[row])]
    for row in range(_U64(len(ids))):
        if flags[row] & FIRST:
            i = ids[row]
            draws = generator_at(array_at(control[_DRAWS], (0,), np.int64)[i])
            # With signed bounds, Numba rejects other draws than NumPy does.
            index = np.int64(draws.integers(_U64(0), _U64(control[_COUNT]), dtype=np.uint64))
            if control[_LISTED]:
                level = array_at(control[_LISTED], (0,), np.int64)[index]
            else:
                level = control[_START] + index * control[_STEP]
            levels[1, row] = current[i] = level
            address = control[_STAND_INS] + 8 * _WORDS * i
            array_at(control[_IN_USE], (0,), np.int64)[i] = address
            _seed(array_at(address, (_WORDS,), np.uint64), _U64(level))


def _seed(words: Array, seed: np.uint64) -> None:
    """Gives a stand-in the state of ``PCG64(SeedSequence(seed))``."""
    pool, zero, one = words[_STATE:], _U64(0), _U64(1)  # the pool borrows the result's memory
    pool[0], pool[1], pool[2], pool[3] = seed & _LOW, seed >> _HALF, zero, zero
    for index in range(4):
        pool[index] = _hashed(pool[index], _KEYS_IN, index)
    for turn in range(12):  # each word is mixed into each of the other three
        source, other = turn // 3, turn % 3
        target, hashed = other + (other >= source), _hashed(pool[source], _KEYS_IN, 4 + turn)
        pool[target] = _folded(_U64(0xCA01F9DD) * pool[target] - _U64(0x4973F715) * hashed)
    high, low = _output(pool, 0), _output(pool, 2)
    stream_high, stream_low = _output(pool, 4), _output(pool, 6)
    # PCG64 starts at (increment + seed) * multiplier + increment, with an odd increment.
    add_high, add_low = stream_high << one | stream_low >> _U64(63), stream_low << one | one
    low += add_low
    high += add_high + _U64(low < add_low)
    high = high * _PCG_LOW + low * _PCG_HIGH + _high_product(low, _PCG_LOW)
    low = low * _PCG_LOW + add_low
    words[_STATE], words[_STATE + 1] = low, high + add_high + _U64(low < add_low)
    words[_INCREMENT], words[_INCREMENT + 1], words[_SPARE] = add_low, add_high, zero


def _hashed(word: np.uint64, keys: Array, index: int) -> np.uint64:
    return _folded((word ^ keys[index]) * keys[index + 1])


def _folded(word: np.uint64) -> np.uint64:
    return (word & _LOW) ^ (word & _LOW) >> _U64(16)


def _output(pool: Array, index: int) -> np.uint64:
    low = _hashed(pool[index % 4], _KEYS_OUT, index)
    return low | _hashed(pool[index % 4 + 1], _KEYS_OUT, index + 1) << _HALF


def _high_product(a: np.uint64, b: np.uint64) -> np.uint64:
    """The upper 64 bits of ``a * b``."""
    middle = (a >> _HALF) * (b & _LOW) + ((a & _LOW) * (b & _LOW) >> _HALF)
    other = (a & _LOW) * (b >> _HALF) + (middle & _LOW)
    return (a >> _HALF) * (b >> _HALF) + (middle >> _HALF) + (other >> _HALF)
