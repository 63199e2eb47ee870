import pytest

import envloom


@pytest.fixture
def multi():
    """make_multi, on the serial back end by default, with every batch closed after the test."""
    made = []

    def multi(*args, backend="serial", **kwargs):
        workers = {"workers": 2} if backend == "process" else {}
        made.append(envloom.make_multi(*args, backend=backend, **workers | kwargs))
        return made[-1]

    yield multi
    for envs in made:
        envs.close()
