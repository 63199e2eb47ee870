"""Batches of envs with several agents, on top of the batch for one.

The runner sees each PettingZoo env as one ordinary env, a ``JointEnv``. Its observation is a
*packet* with a record for each live agent, and its action holds the actions of all who must act.
So back ends, restarts, checkpoints and pictures know nothing of agents.

- ``groups``: sorts agents into groups, and is the ``JointEnv``'s observation space.
- ``packets``: the format of a packet, and of a joint action.
- ``joint_env``: plays a parallel or a turn-based env, beside the runner.
- ``shortcuts``: the work in PettingZoo's own wrappers that a joint env leaves out.
- ``entities``: lets restore points see the objects in such an env's lists.
- ``outcome``: reads the packets of one call into rows for each group, in the caller.
- ``agent_step``: ``AgentStep``, and the rows behind it.
- ``agents`` and ``actions``: the caller's groups, and the way from their actions to joint ones.
- ``scaler``: normalises each group.
- ``multi_env`` and ``make``: the batch that users hold, and ``make_multi``.
"""
