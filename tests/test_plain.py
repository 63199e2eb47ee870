"""Plain data comes back from its bytes exactly, and nothing else goes in."""

import collections
import datetime
import enum
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from envloom import _plain as plain

KEYS = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.binary())
VALUES = st.recursive(
    KEYS | st.floats() | st.dates() | st.datetimes() | st.timedeltas() | st.frozensets(KEYS),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(lambda items: collections.deque(items, 99))
        | st.dictionaries(KEYS | st.tuples(KEYS), inner)
    ),
    max_leaves=10,
)


@given(VALUES)
def test_python_values(value):
    back = plain.loads(plain.dumps(value))
    assert plain.dumps(back) == plain.dumps(value)
    assert back == value or repr(back) == repr(value)  # NaN


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays(array):
    for value in (array, array.T, *array.ravel()[:1]):
        back = plain.loads(plain.dumps(value))
        assert (type(back), back.dtype, back.shape) == (type(value), value.dtype, value.shape)
        assert back.tobytes() == value.tobytes()


def test_generators_go_on_where_they_were():
    kinds = (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
    generators = [np.random.Generator(kind()) for kind in kinds]
    for generator in (*generators, np.random.RandomState(), random.Random()):
        generator.random()
        assert plain.loads(plain.dumps(generator)).random() == generator.random()
    generators[0].spawn(1)
    back = plain.loads(plain.dumps(generators[0]))
    assert back.spawn(1)[0].random() == generators[0].spawn(1)[0].random()


def test_containers_keep_their_type():
    for value in (
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.OrderedDict(a=1j),
        {range(3), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)},
    ):
        back = plain.loads(plain.dumps(value))
        assert (type(back), back) == (type(value), value)


def test_anything_else_is_refused():
    cycle = []
    cycle.append(cycle)
    subclass = enum.IntEnum("Move", "LEFT").LEFT
    for value in (print, object(), [subclass], cycle, np.zeros(1, "i4,i4"), np.ma.zeros(1)):
        with pytest.raises(plain.NotPlain):
            plain.dumps(value)
    for data in (b"", b'{"eval":["1"]}\n', b'{"array":["O",[1],0,8]}\n12345678'):
        with pytest.raises(ValueError, match=r"."):
            plain.loads(data)
