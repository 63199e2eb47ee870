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


def test_highway_env_and_minatar_give_the_bare_envs_pictures(tmp_path):
    source = f"""
        import os, gymnasium
        from highway_env.envs import MergeEnv
        from PIL import Image
        pictures = []
        for driver in ("", "dummy"):  # many scripts set the second
            os.environ["SDL_VIDEODRIVER"] = driver
            record = envloom.Record({str(tmp_path)!r} + "/" + driver, format="png")
            with envloom.make_vec(MergeEnv, seed=[0], record=record) as envs:
                envs.reset(), envs.step([1])
                pictures.append(envs.render()[0])
            pictures.append(Image.open(record.folder / "env0-episode00000/000001.png"))
        os.environ["SDL_VIDEODRIVER"] = "offscreen"
        bare = MergeEnv(render_mode="rgb_array")
        bare.reset(seed=0), bare.step(1)
        assert bare.render().std() > 10
        assert all((np.asarray(picture) == bare.render()).all() for picture in pictures)

        with envloom.make_vec("MinAtar/Breakout-v1", seed=[0]) as env:  # from an entry point
            env.reset()
            bare = gymnasium.make("MinAtar/Breakout-v1", render_mode="rgb_array")
            bare.reset(seed=0)
            assert env.render().max() > 200
            assert abs(env.render() - bare.render() * 255).max() <= 0.5
    """
    run(source)


# Modes and frames


@pytest.mark.parametrize("mode", ["rgb_array", "rgb_array_list", "ansi"])
def test_any_mode_has_a_picture_and_keeps_its_own_output(build, mode):
    envs = build("FrozenLake-v1", seed=0, env_kwargs={"render_mode": mode})
    plain, bare = build("FrozenLake-v1", seed=0), gymnasium.make("FrozenLake-v1", render_mode=mode)
    envs.reset(), plain.reset(), bare.reset()
    same(envs.render(), plain.render())
    np.testing.assert_equal(envs.call("render")[0], bare.render())


class HoldsAnEnv(Counter):
    def __init__(self, name, render_mode=None):
        super().__init__()
        self.inner = gymnasium.make(name, render_mode=render_mode)

    def render(self):
        self.inner.reset(seed=0)
        return self.inner.render()

    def inner_mode(self):
        return self.inner.render_mode


def test_an_inner_env_gets_the_mode_for_the_picture_alone(build):
    envs = build(HoldsAnEnv, env_kwargs={"name": "CartPole-v1"})
    envs.reset()
    same(envs.render()[0], HoldsAnEnv("CartPole-v1", "rgb_array").render())
    assert envs.call("inner_mode") == [None]


def test_a_wrapper_may_change_the_picture(build):
    class Corner(gymnasium.Wrapper):
        def render(self):
            return self.env.render()[:10, :20]

    envs = build("CartPole-v1", wrappers=[Corner])
    envs.reset()
    assert envs.render().shape == (1, 10, 20, 3)


@pytest.mark.parametrize(
    "frame",
    [
        *(np.full((2, 4), 7), np.full((2, 4, 1), 7), np.full((2, 4, 4), 7, np.uint8)),
        *(np.full((2, 4, 3), 6.8 / 255), np.full((2, 4), 7, np.float32)),
    ],
)
def test_grey_rgba_wide_integers_and_floats_become_rgb(build, frame):
    envs = build(lambda: Draws(frame))
    envs.reset()
    same(envs.render(), np.full((1, 2, 4, 3), 7, np.uint8))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Counter, "Counter has no picture: it does not implement render"),
        (lambda: gym.make("Taxi-v3"), r"TaxiEnv has no picture.*'ansi', 'human'"),
        (lambda: Draws(None), "returned None.*render_mode"),
        (lambda: Draws(np.full((2, 2, 3), 1.5)), r"drew float64 \[2, 2, 3\].*floats from 0 to 1"),
        (lambda: Draws(np.full((2, 2, 3), -0.5)), "drew float64"),
        (lambda: Draws(np.full((2, 2, 3), np.nan)), "drew float64"),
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


@needs(libraries=["EGL", "EGL_mesa"])
def test_every_way_of_drawing_with_mujoco_gets_opengl():
    source = """
    import gc, os, gymnasium, gymnasium_robotics, mujoco, shimmy
    from gymnasium.envs.mujoco.mujoco_rendering import OffScreenViewer

    class Box(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)
        drawer = None
        def __init__(self, colour, render_mode=None):
            self.model = mujoco.MjModel.from_xml_string(
                f"<mujoco><asset><texture name='t' builtin='flat' rgb1='{colour}' width='8'/>"
                "<material name='m' texture='t'/></asset><visual><quality offsamples='0'/></visual>"
                "<worldbody><geom type='box' size='1 1 1' material='m'/></worldbody></mujoco>"
            )
            self.data = mujoco.MjData(self.model)
            mujoco.mj_forward(self.model, self.data)
        def reset(self, seed=None, options=None):
            return 0, {}
        def step(self, action): ...

    class WithRenderer(Box):
        def render(self):
            self.drawer = self.drawer or mujoco.Renderer(self.model, 24, 32)
            self.drawer.update_scene(self.data)
            return self.drawer.render()

    class WithViewer(Box):
        def render(self):
            self.drawer = self.drawer or OffScreenViewer(self.model, self.data, 32, 24)
            return self.drawer.render("rgb_array")

    size = {"width": 32, "height": 24}
    cases = [
        *((kind, {"colour": x}) for kind in (WithViewer, WithRenderer) for x in ("1 0 0", "0 0 1")),
        ("PointMaze_UMaze-v3", size),
        ("dm_control/cartpole-swingup-v0", {"render_kwargs": size}),
    ]
    batches, first = [], []
    for env, kwargs in cases:
        batches.append(envloom.make_vec(env, seed=[0], backend="serial", env_kwargs=kwargs))
        batches[-1].reset()
        first.append(batches[-1].render()[0])
    np.testing.assert_equal([envs.render()[0] for envs in batches], first)
    batches[1].render(), batches.pop(0).close(), gc.collect()
    np.testing.assert_equal([envs.render()[0] for envs in batches], first[1:])
    assert "MUJOCO_GL" not in os.environ

    os.environ["MUJOCO_GL"] = "egl"
    bares = []
    for (env, kwargs), picture in zip(cases, first):
        make = env if callable(env) else lambda **given: gymnasium.make(env, **given)
        bares.append(make(render_mode="rgb_array", **kwargs))
        bares[-1].reset(seed=0)
        assert picture.std() > 5 and (picture == bares[-1].render()).all(), env
    """
    run(source)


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
    with pytest.raises(envloom.EnvError, match="no display"):
        build(HoldsAnEnv, env_kwargs=human | {"name": "InvertedPendulum-v5"})
    with pytest.raises(UsageError, match='"human" or "rgb_array"'):
        build("atari/Pong", env_kwargs={"render_mode": "ansi"})
