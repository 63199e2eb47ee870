"""Every id that has a kernel, beside `gymnasium.make`, through all that can happen to a batch."""

import os
import signal
import sys

import gymnasium
import minigrid  # noqa: F401 (registers its ids)
import mujoco
import pytest
from minigrid.wrappers import ImgObsWrapper
from originals import Originals

from envloom._kernels.toy_text import STOCK

START = "fork"
pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

SHORT = {"max_episode_steps": 5}
MUJOCO = [
    name
    for name, spec in gymnasium.registry.items()
    if "gymnasium.envs.mujoco" in str(spec.entry_point) and spec.version >= 4
]
# MiniGrid's wheel lacks the patterns of its WFC levels, so the originals of those cannot be reset.
MINIGRID = [name for name in gymnasium.registry if "MiniGrid-" in name and "WFC" not in name]


def live_through_everything(build, names, edit, **same):
    """Several episodes, a `set_attr`, a killed worker, and a checkpoint to Python and back."""
    real = Originals(names[0], len(names), SHORT, **same)
    real.envs = [Originals(name, 1, SHORT, **same).envs[0] for name in names]
    envs = build(names, workers=1, on_fault="restart", env_kwargs=SHORT, **same)
    python = build(names, backend="serial", kernels=False, env_kwargs=SHORT, **same)
    assert envs.describe()["kernel"], envs.describe()["kernel_reason"]
    real.reset(envs)
    real.play(envs, 12)
    real.set_attr(envs, *edit)
    real.play(envs, 4)
    if sys.platform != "win32":  # which has no workers
        os.kill(envs.worker_pids[0], signal.SIGKILL)
    real.play(envs, 6)
    for source, target in ((envs, python), (python, envs)):
        target.load_state_dict(source.state_dict())
        real.play(target, 6)


@pytest.mark.parametrize("name", MUJOCO)
def test_mujoco(build, monkeypatch, name):
    if name == "Pusher-v4" and not hasattr(os, "fork"):
        pytest.skip("a save is verified in a new interpreter, which sees MuJoCo's true version")
    monkeypatch.setattr(mujoco, "__version__", "2.3.7")  # or Pusher-v4 refuses to be made
    live_through_everything(build, [name] * 2, ("frame_skip", 3))


@pytest.mark.parametrize("name", STOCK)
def test_toy_text(build, name):
    live_through_everything(build, [name] * 2, ("s", 1))


@pytest.mark.parametrize("obstacles", [False, True])
def test_minigrid(build, obstacles):
    """Without their missions, all ids with the same actions fit one batch."""
    names = [name for name in MINIGRID if ("Obstacles" in name) == obstacles]
    live_through_everything(build, names, ("see_through_walls", True), wrappers=[ImgObsWrapper])


def test_minigrid_with_missions(build):
    for name in MINIGRID:
        real = Originals(name, 2, SHORT, seed=len(name))
        with build(name, 2, backend="serial", env_kwargs=SHORT) as envs:
            assert envs.describe()["kernel"] == "MiniGrid", name
            real.reset(envs)
            real.play(envs, 12)
