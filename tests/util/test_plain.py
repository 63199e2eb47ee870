"""Plain data comes back from its bytes exactly, and nothing else goes in."""

import argparse
import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import importlib.util
import json
import pathlib
import random
import sys
import uuid

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from envloom._util import plain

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
def test_python_values_come_back_equal(value):
    back = plain.loads(plain.dumps(value))
    assert plain.dumps(back) == plain.dumps(value)
    # NaN equals nothing, and the order of a set in its repr differs between runs.
    assert back == value or sorted(repr(back)) == sorted(repr(value))


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_come_back_in_every_bit(array):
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


class Move(enum.IntEnum):
    LEFT = 0


class Walls(enum.Flag):
    NORTH, SOUTH = 1, 2


@dataclasses.dataclass(frozen=True, slots=True)
class Task:
    goal: object


Point = collections.namedtuple("Point", "x y")


def test_value_types_come_back_as_they_were():
    import pandas

    moment = pandas.Timestamp("2024-10-27 00:30:00.000000001", tz="UTC")
    for value in (
        *(Move.LEFT, Walls.NORTH | Walls.SOUTH, Point(1, Move.LEFT), slice(1, None), uuid.uuid4()),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), pathlib.Path("a/b"), np.dtype(">f2")),
        *(array.array("h", [1, -2]), datetime.time(1, 2), pandas.Timedelta(seconds=1.5)),
        *(moment, moment.tz_convert("Europe/Oslo"), moment.tz_localize(None)),
    ):
        back = plain.loads(plain.dumps(value))
        assert (type(back), repr(back)) == (type(value), repr(value))


def test_records_are_plain_only_where_identity_does_not_matter():
    for value in (Task([Move.LEFT]), argparse.Namespace(level=2)):
        assert plain.loads(plain.dumps(value, scope=plain.Scope.RECORDS)) == value
        with pytest.raises(plain.NotPlain):
            plain.dumps(value)


def test_a_class_is_never_imported_or_called_for_the_data():
    for module, name in (("this", "Anything"), ("subprocess", "Popen")):
        data = json.dumps({"instance": [module, name, ["true"]]}).encode() + b"\n"
        with pytest.raises(ValueError, match=name):
            plain.loads(data)
    assert importlib.util.find_spec("this")
    assert "this" not in sys.modules


def test_anything_else_is_refused():
    cycle = []
    cycle.append(cycle)
    subclass = type("Count", (int,), {})(1)
    for value in (print, object(), [subclass], cycle, np.zeros(1, "i4,i4"), np.ma.zeros(1)):
        with pytest.raises(plain.NotPlain):
            plain.dumps(value)
    for data, words in (
        (b"", "Expecting value"),
        (b'{"eval":["1"]}\n', "malformed data.*eval"),
        (b'{"array":["O",[1],0,8]}\n12345678', "OBJECT array"),
    ):
        with pytest.raises(ValueError, match=words):
            plain.loads(data)
