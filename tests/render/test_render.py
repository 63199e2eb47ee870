"""render() on every source with no display, and render_mode="human" on a real X server."""

import ctypes.util
import os
import random
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gym
import gymnasium
import numpy as np
import pytest
from envs import Counter
from oracle import row_of, same

import envloom
from envloom import UsageError
from envloom._render.picture import frame_rate, require_picture

CHOICES = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM", "SDL_", "PYGAME_")
BARE_MACHINE = {name: value for name, value in os.environ.items() if not name.startswith(CHOICES)}
NO_EGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": os.devnull}


def needs(*, libraries=(), programs=()):
    missing = [f"lib{name}" for name in libraries if not ctypes.util.find_library(name)]
    missing += [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"the system lacks {', '.join(missing)}")


def run(source, **variables):
    """OpenGL and SDL are set up once in a process, so each case has its own."""
    source = "import envloom, numpy as np\n" + textwrap.dedent(source)
    result = subprocess.run(
        [sys.executable, "-c", source], env=BARE_MACHINE | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


class Draws(Counter):
    """Declares no render mode, and draws whatever it was given."""

    def __init__(self, frame):
        super().__init__()
        self.frame = frame

    def render(self):
        return self.frame


# Each source


@pytest.mark.parametrize(
    "name",
    [
        "Pendulum-v1",
        "FrozenLake-v1",
        "Blackjack-v1",
        "LunarLander-v3",
        "CarRacing-v3",
        "MiniGrid-DoorKey-8x8-v0",
        "ALE/Pong-v5",
    ],
)
def test_the_picture_is_the_bare_envs_and_the_trajectory_is_unchanged(build, name):
    envs = build(name, seed=[3])
    plain, drawn = gymnasium.make(name), gymnasium.make(name, render_mode="rgb_array")
    envs.reset(), plain.reset(seed=3), drawn.reset(seed=3)
    for _ in range(5):
        same(envs.render()[0], drawn.render())
        assert envs.get_attr("render_mode") == [None]  # or it might draw at every step
        actions = envs.sample_actions() * (name != "LunarLander-v3")  # exhaust needs a mode
        step = envs.step(actions)
        obs, reward, *_ = plain.step(actions[0])
        drawn.step(actions[0])
        np.testing.assert_equal(row_of(plain.observation_space, step.final_obs, 0), obs)
        assert step.reward[0] == np.float32(reward)
        if step.done[0]:
            plain.reset(), drawn.reset()


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("atari/Breakout", (210, 160, 3)),
        ("procgen/coinrun", (512, 512, 3)),
        ("BipedalWalker-v3", (400, 600, 3)),
        (lambda: gym.make("Blackjack-v1"), (500, 600, 3)),  # its render uses the dealer's generator
    ],
)
def test_a_watched_batch_goes_the_way_of_an_unwatched_one(build, source, shape):
    watched, unwatched = (build(source, seed=0) for _ in range(2))
    watched.reset(), unwatched.reset()
    for _ in range(12):
        frames = watched.render()
        assert (frames.shape, frames.dtype) == ((1, *shape), np.uint8)
        assert frames.std() > 10
        actions = watched.sample_actions()
        np.testing.assert_equal(watched.step(actions).obs, unwatched.step(actions).obs)


def test_a_render_that_uses_global_generators_changes_nothing():
    source = """
        import random
        from envs import Counter
        class Noisy(Counter):
            def render(self):
                return np.full((2, 2, 3), np.random.randint(9) + random.randrange(9))
        env = envloom.make(Noisy)
        env.reset()
        np.random.seed(0), random.seed(0)
        env.render()
        print(np.random.rand(), random.random())
    """
    printed = run(source, PYTHONPATH=str(Path(__file__).parents[1] / "support")).stdout.split()
    assert printed == [str(np.random.RandomState(0).rand()), str(random.Random(0).random())]


def test_old_gym_envs_do_not_share_a_canvas(build):
    pole, lake = (build(lambda n=n: gym.make(n), seed=0) for n in ("CartPole-v1", "FrozenLake-v1"))
    pole.reset(), lake.reset()
    first, ice = pole.render(), lake.render()
    same(pole.render(), first)
    pole.close()  # and with it, pygame
    same(lake.render(), ice)


def test_pygame_is_not_loaded_until_needed_and_then_says_nothing_and_leaves_sigterm():
    source = """
        import os, signal, sys
        envs = envloom.make_vec("FrozenLake-v1", 2, backend="serial")
        envs.reset(), envs.step([0, 1])
        assert not {"pygame", "av", "PIL", "OpenGL"} & set(sys.modules)
        before = dict(os.environ)
        assert envs.render().std() > 10
        assert not [name for name in os.environ.keys() - before if name.endswith("DRIVER")]
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
    """
    result = run(source, PYTHONWARNINGS="ignore")
    assert (result.stdout, result.stderr) == ("-15\n", "")


# Modes and frames


@pytest.mark.parametrize("mode", ["rgb_array", "rgb_array_list", "ansi"])
def test_any_mode_has_a_picture_and_keeps_its_own_output(build, mode):
    envs = build("FrozenLake-v1", seed=0, env_kwargs={"render_mode": mode})
    plain, bare = build("FrozenLake-v1", seed=0), gymnasium.make("FrozenLake-v1", render_mode=mode)
    envs.reset(), plain.reset(), bare.reset()
    same(envs.render(), plain.render())
    np.testing.assert_equal(envs.call("render")[0], bare.render())


def test_a_wrapper_may_change_the_picture(build):
    class Corner(gymnasium.Wrapper):
        def render(self):
            return self.env.render()[:10, :20]

    envs = build("CartPole-v1", wrappers=[Corner])
    envs.reset()
    assert envs.render().shape == (1, 10, 20, 3)


@pytest.mark.parametrize(
    "frame", [np.full((2, 4), 7), np.full((2, 4, 1), 7), np.full((2, 4, 4), 7, np.uint8)]
)
def test_grey_rgba_and_wide_integers_become_rgb(build, frame):
    envs = build(lambda: Draws(frame))
    envs.reset()
    same(envs.render(), np.full((1, 2, 4, 3), 7, np.uint8))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Counter, "Counter has no picture: it does not implement render"),
        (lambda: gym.make("Taxi-v3"), r"TaxiEnv has no picture.*'ansi', 'human'"),
        (lambda: Draws(None), "returned None.*render_mode"),
        (lambda: Draws(np.ones((2, 2, 3))), r"drew float64 \[2, 2, 3\]"),
        (lambda: Draws(np.full((2, 2, 3), 256)), "from 0 to 255"),
        (lambda: Draws(np.ones((0, 2, 3), np.uint8)), r"drew uint8 \[0, 2, 3\]"),
        (lambda: Draws("text"), "Draws drew"),
    ],
)
def test_no_picture_is_a_clear_error_and_no_fault(build, source, message):
    envs = build(source)
    envs.reset()
    with pytest.raises(UsageError, match=message):
        envs.render()
    assert envs.step([0]).episode_length[0] == 1


def test_what_is_known_before_a_reset():
    require_picture(gymnasium.make("CartPole-v1"))
    with pytest.raises(UsageError, match="no picture"):
        require_picture(Counter())
    assert (frame_rate(gymnasium.make("CartPole-v1")), frame_rate(Counter())) == (50, 30)


# MuJoCo

MUJOCO = """
    from envloom._render import mujoco_viewer, opengl
    mujoco_viewer._MOST_KEPT = 2
    def made(name, **more):
        kwargs = {"width": 64, "height": 48}
        envs = envloom.make_vec(name, seed=0, backend="serial", env_kwargs=kwargs, **more)
        envs.reset()
        return envs
"""


@pytest.mark.parametrize(
    ("backend", "variables"),
    [
        pytest.param("egl", {}, marks=needs(libraries=["EGL", "EGL_mesa"])),
        pytest.param("osmesa", NO_EGL, marks=needs(libraries=["OSMesa"])),
    ],
)
def test_mujoco_envs_each_draw_their_own_picture(backend, variables):
    source = """
    import gc, os
    hopper, poles = made("Hopper-v5"), made("InvertedPendulum-v5", num_envs=2)
    alone, first = hopper.render(), poles.render()
    assert alone.shape == (1, 48, 64, 3) and alone.std() > 10 and first[1].std() > 1
    assert (hopper.render() == alone).all()
    hopper.set_attr("render_mode", "rgb_array")
    assert (hopper.call("render") == alone).all()
    assert (poles.render() == first).all() and len(mujoco_viewer._kept) == 2
    unwatched = made("InvertedPendulum-v5", num_envs=2)
    for _ in range(2):
        assert (poles.step([[1], [-1]]).obs == unwatched.step([[1], [-1]]).obs).all()
    assert (poles.render([0]) != first[0]).any()
    poles.close()
    del poles
    gc.collect()
    assert (hopper.render() == alone).all() and "MUJOCO_GL" not in os.environ
    print(opengl.backend())
    """
    result = run(MUJOCO + source, **variables)
    assert result.stdout.split() == [backend]
    assert "Exception ignored" not in result.stderr


def test_a_renderer_without_gymnasiums_private_members_draws_unaided(build):
    class OtherRenderer(Draws):
        mujoco_renderer = object()

    envs = build(lambda: OtherRenderer(np.full((2, 4, 3), 7, np.uint8)))
    envs.reset()
    same(envs.render(), np.full((1, 2, 4, 3), 7, np.uint8))


def test_mujoco_with_no_opengl_says_what_to_install(tmp_path):
    for version in ("", *(f".{number}" for number in range(10))):
        (tmp_path / f"libOSMesa.so{version}").touch()  # found first, and cannot be loaded
    source = """
    import os
    envs = made("InvertedPendulum-v5")
    for choice in ("", "glfw"):
        os.environ["MUJOCO_GL"] = choice
        try:
            envs.render()
        except envloom.UsageError as error:
            print(error)
    print(envs.step([[0]]).episode_length[0])
    """
    result = run(MUJOCO + source, LD_LIBRARY_PATH=str(tmp_path), **NO_EGL)
    neither, chosen, length = result.stdout.splitlines()
    assert "needs EGL or OSMesa" in neither
    assert "apt-get install libosmesa6" in neither
    assert "cannot draw with MUJOCO_GL=glfw" in chosen
    assert length == "1"


# Windows


@pytest.fixture
def display():
    read, write = os.pipe()
    command = ["Xvfb", "-displayfd", str(write), "-screen", "0", "800x600x24", "-nolisten", "tcp"]
    with subprocess.Popen([*command, "-noreset"], pass_fds=[write]) as server, open(read) as answer:
        os.close(write)
        yield f":{answer.readline().strip()}"
        server.terminate()


@needs(programs=["Xvfb", "xwininfo"], libraries=["GLX_mesa"])
@pytest.mark.parametrize(
    ("name", "backend", "size"),
    [
        ("CartPole-v1", "process", "600x400"),
        ("atari/Pong", "serial", "160x210"),
        ("InvertedPendulum-v5", "process", "480x480"),
    ],
)
def test_human_mode_opens_a_window_and_still_has_pictures(display, name, backend, size):
    source = f"""
        import subprocess
        from PIL import ImageGrab
        def windows():
            return subprocess.check_output(["xwininfo", "-root", "-tree"], text=True)
        human = dict(render_mode="human")
        with envloom.make({name!r}, backend={backend!r}, env_kwargs=human) as env:
            env.reset()
            for _ in range(3):
                assert env.render().std() > 1
                env.step(env.sample_action())
            assert {size!r} in windows(), windows()
            assert len(ImageGrab.grab().getcolors(2**24)) > 3
        assert {size!r} not in windows()
    """
    run(source, DISPLAY=display)


@needs(programs=["Xvfb"], libraries=["GLX_mesa"])
@pytest.mark.parametrize(("name", "variables"), [("CartPole-v1", {}), ("Reacher-v5", NO_EGL)])
def test_mujoco_draws_beside_another_envs_window(display, name, variables):
    source = f"""
    hopper = made("Hopper-v5")
    alone = hopper.render()
    with envloom.make({name!r}, env_kwargs=dict(render_mode="human")) as env:
        env.reset()  # the window has an OpenGL context too
        assert (hopper.render() == alone).all()
    assert (hopper.render() == alone).all()
    hopper.close()
    """
    run(MUJOCO + source, DISPLAY=display, **variables)


@needs(programs=["Xvfb"], libraries=["GLX_mesa"])
def test_glfw_stays_the_programs_own_and_pictures_survive_its_end(display):
    source = """
    import gc, glfw, gymnasium
    terminate = glfw.terminate
    hopper, pole = made("Hopper-v5"), made("InvertedPendulum-v5")
    first = hopper.render(), pole.render()
    assert first[0].std() > 10 and opengl.backend() == "glfw"

    window = glfw.create_window(32, 32, "the program's", None, None)
    assert glfw.get_window_attrib(window, glfw.VISIBLE)
    glfw.terminate()
    np.testing.assert_equal((hopper.render(), pole.render()), first)

    with gymnasium.make("Reacher-v5", render_mode="rgb_array") as bare:  # its close terminates
        bare.reset(), bare.render()
    del bare
    gc.collect()
    hopper.set_attr("render_mode", "rgb_array")
    np.testing.assert_equal(hopper.call("render")[0], first[0][0])

    window = glfw.create_window(32, 32, "the program's", None, None)
    pole.close()  # its context was destroyed
    del pole
    gc.collect()
    np.testing.assert_equal(hopper.render(), first[0])
    hopper.close()  # its context was not
    assert tuple(glfw.get_window_size(window)) == (32, 32)
    assert glfw.terminate is terminate
    """
    stderr = run(MUJOCO + source, DISPLAY=display, MUJOCO_GL="glfw").stderr
    assert "GLFWError" not in stderr
    assert "Exception ignored" not in stderr


def test_human_mode_with_no_display_says_so(build, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    human = {"render_mode": "human"}
    with pytest.warns(RuntimeWarning, match="no display"):
        build("CartPole-v1", env_kwargs=human)
    with pytest.raises(envloom.EnvError, match="no display"):
        build("InvertedPendulum-v5", env_kwargs=human)
    with pytest.raises(UsageError, match='"human" or "rgb_array"'):
        build("atari/Pong", env_kwargs={"render_mode": "ansi"})
