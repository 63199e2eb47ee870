"""Classes that are pickled by value, and what that relies on in other libraries."""

import multiprocessing
import random

import numpy as np
import pytest
from scripts import output_of

from envloom._util import pickling
from envloom._util.shared_memory import is_shared


def test_loading_an_instance_does_not_reset_its_class(tmp_path):
    class Tally:
        count = 1

    data = pickling.dumps(Tally())
    Tally.count = 2
    assert type(pickling.loads(data)) is Tally
    assert Tally.count == 2

    (tmp_path / "data").write_bytes(data)
    source = """
        import pathlib
        from envloom._util import pickling

        data = pathlib.Path("data").read_bytes()
        type(pickling.loads(data)).count += 10
        print(pickling.loads(data).count)
    """
    assert output_of(tmp_path, source) == "11"


@pytest.mark.parametrize(
    ("preparation", "is_the_same"),
    [
        ("pickling.share_classes()", True),
        ("del cloudpickle.cloudpickle; pickling.share_classes()", True),
        ("", False),
    ],
    ids=["shared", "shared without the private function", "not shared"],
)
@pytest.mark.needs_linux("fork")
def test_a_forked_child_sends_back_the_scripts_own_enum(tmp_path, preparation, is_the_same):
    source = f"""
        import enum, os, pathlib, cloudpickle
        from envloom._util import pickling

        class Mode(enum.Enum):
            EASY = 1

        {preparation}
        if not os.fork():
            pathlib.Path("data").write_bytes(pickling.dumps(Mode.EASY))
            os._exit(0)
        os.wait()
        print(pickling.loads(pathlib.Path("data").read_bytes()) is Mode.EASY)
    """
    assert output_of(tmp_path, source) == str(is_the_same)


def test_the_global_generators_are_not_copied():
    for function in (random.random, np.random.rand):
        assert pickling.loads(pickling.dumps(function)).__self__ is function.__self__


def test_a_numpy_that_hides_its_global_generator_is_named(monkeypatch):
    monkeypatch.setattr(np.random, "rand", lambda: 0.5)
    with pytest.raises(RuntimeError, match=f"NumPy {np.__version__}"):
        pickling.global_generators.__wrapped__()


def test_an_array_of_multiprocessing_is_known_to_be_shared():
    shared = multiprocessing.RawArray("d", 2)
    assert is_shared(np.frombuffer(shared))
    assert not is_shared(np.frombuffer(type(shared)()))
