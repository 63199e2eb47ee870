import os
import random
import sys

# Two test files run at once, so a pool's idle threads must sleep. If they spun, a small PPO run
# would take several times as long. The libraries read these as they load.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import hypothesis
import numpy as np
import pytest
import serving

import envloom
from envloom._state import journal

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

pytest.register_assert_rewrite("conformance", "oracle", "originals")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    """Seeds the global generators, from which TorchRL, SB3 and some envs draw."""
    seed = int(os.environ.get("SEED") or 0)
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@pytest.fixture(params=["serial", "process"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One `envloom serve` for all tests that need no flags of their own."""
    with serving.running(tmp_path_factory.mktemp("server"), "--workers", "1") as running:
        yield running


@pytest.fixture
def build(request):
    """make_vec, with every batch closed after the test.

    Once a test has used JAX or OpenGL, "auto" no longer forks. A module that sets START does not
    depend on which tests ran before it.
    """
    made, defaults = [], {"workers": 2}
    if hasattr(request.module, "START"):
        defaults["start"] = request.module.START

    def build(*args, **kwargs):
        made.append(envloom.make_vec(*args, **defaults | kwargs))
        return made[-1]

    yield build
    for envs in made:
        envs.close()


@pytest.fixture
def batch(build, backend):
    """As `build`, on each back end in turn."""
    return lambda *args, **kwargs: build(*args, backend=backend, **kwargs)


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


@pytest.fixture
def short_journal(monkeypatch):
    """New restore points every few calls, so that a short test has many."""
    monkeypatch.setattr(journal, "PERIOD", 5)
    monkeypatch.setattr(journal, "PATIENCE", 0)
