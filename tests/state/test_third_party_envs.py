"""Other people's envs, each in a script of its own: stepped, saved late, loaded and killed."""

import pytest
from scripts import output_of

SHORT = {"max_episode_steps": 6}
RESUME = """
    import os, signal, envloom
    from envloom._state import journal
    from oracle import fields, played

    journal.PERIOD, journal.PATIENCE = 16, 0
    {imports}

    def make(**arguments):
        return envloom.make_vec({env}, 4, seed=0, **arguments, **{more})

    def future(envs):
        return repr(played(envs, 25))

    with make(workers=2, on_fault="restart") as envs, make(workers=1) as loaded:
        envs.reset()
        played(envs, {steps})
        state = envs.state_dict()
        expected = future(envs)
        loaded.load_state_dict(state)
        print("load", future(loaded) == expected)
        envs.load_state_dict(state)
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        print("restart", future(envs) == expected)
"""

BULLET = """import gymnasium as gym, numpy as np, pybullet

    class Ball(gym.Env):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
        action_space = gym.spaces.Box(-9, 9, (3,))

        def __init__(self):
            self.client = pybullet.connect(pybullet.DIRECT)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            pybullet.resetSimulation(physicsClientId=self.client)
            shape = pybullet.createCollisionShape(pybullet.GEOM_SPHERE, physicsClientId=self.client)
            start = self.np_random.random(3)
            self.ball = pybullet.createMultiBody(1, shape, -1, start, physicsClientId=self.client)
            self.count = 0
            return start, {}

        def step(self, action):
            pybullet.resetBaseVelocity(self.ball, action, physicsClientId=self.client)
            pybullet.stepSimulation(physicsClientId=self.client)
            self.count += 1
            place, _ = pybullet.getBasePositionAndOrientation(self.ball, self.client)
            return place, 0.0, self.count == 10, False, {}
"""


@pytest.mark.parametrize(
    ("imports", "env", "steps", "more"),
    [
        (BULLET, "Ball", 45, {}),
        (BULLET, "Ball", 40, {}),
        # It draws each episode's goal from a new generator, so every episode needs a seed.
        ("", "'panda_gym:PandaReach-v3'", 70, {"levels": range(10**6)}),
        ("", "'panda_gym:PandaReach-v3'", 9, {"levels": range(10**6), "env_kwargs": SHORT}),
        ("", "'gym_anytrading:stocks-v0'", 40, {"env_kwargs": {"frame_bound": (30, 60)}}),
        (
            "import gymnasium as gym",
            "lambda: gym.make('shimmy:dm_control/cartpole-swingup-v0', max_episode_steps=20)",
            50,
            {},
        ),
    ],
    ids=["PyBullet", "PyBullet at a reset", "panda", "short panda", "anytrading", "dm_control"],
)
def test_a_load_and_a_restart_give_the_same_future(tmp_path, imports, env, steps, more):
    lines = output_of(tmp_path, RESUME.format(**locals())).splitlines()
    assert [x for x in lines if x.startswith(("load", "restart"))] == ["load True", "restart True"]


def test_an_env_that_cannot_be_replayed_restarts_on_a_connection_of_its_own(tmp_path):
    source = f"""
        import gc, os, signal, gymnasium as gym, numpy as np, envloom
        from gymnasium.wrappers import TransformReward
        from oracle import played

        def make():
            env = gym.make("panda_gym:PandaPush-v3", **{SHORT})
            env.unwrapped.collect = gc.collect
            return TransformReward(env, lambda x: x + np.random.default_rng().random())

        with envloom.make_vec(make, 3, seed=0, workers=1, on_fault="restart") as envs:
            envs.reset()
            played(envs, 9)
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            cuts = envs.step(envs.sample_actions()).fault.astype(int)
            envs.call("collect")  # a dropped instance disconnects whichever number it holds
            cuts += sum(envs.step(envs.sample_actions()).fault for _ in range(8))
            print(cuts)
    """
    assert output_of(tmp_path, source).endswith("[1 1 1]")


def test_crafter_saves(tmp_path):
    source = """
        import crafter, envloom
        from oracle import played, same

        def make():
            return envloom.make_vec(lambda: crafter.Env(area=(24, 24), seed=1))

        with make() as envs, make() as loaded:
            envs.reset()
            played(envs, 5)
            loaded.load_state_dict(envs.state_dict())
            same(played(loaded, 4), played(envs, 4))
            print("the same")
    """
    assert output_of(tmp_path, source).endswith("the same")


def test_sb3s_hindsight_replay_can_be_saved_at_any_time(tmp_path):
    source = """
        import envloom
        from stable_baselines3 import DQN, HerReplayBuffer
        from stable_baselines3.common.envs import BitFlippingEnv
        from envloom._state import journal

        journal.BATCH_CAP = 0
        envs = envloom.make_vec(lambda: BitFlippingEnv(12, max_steps=20), 2, seed=0)
        model = DQN(
            "MultiInputPolicy", envloom.adapters.to_sb3(envs), replay_buffer_class=HerReplayBuffer,
            buffer_size=999, learning_starts=50, batch_size=1024, train_freq=1, gradient_steps=2,
        )
        for _ in range(3):
            model.learn(130, reset_num_timesteps=False)
            print(len(envs.state_dict()["content"]) < 2_000_000)
    """
    assert output_of(tmp_path, source).split() == ["True"] * 3
