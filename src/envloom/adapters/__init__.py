"""Wraps a batch as the vector env of Gymnasium, Stable-Baselines3 or TorchRL.

An adapter follows that library's rules for seeds and resets, so its training code runs unchanged.
The adapter takes the batch over: step and reset it only through the adapter. The batch is the
adapter's attribute `batch`, and closing the adapter closes it.

`to_minari` is no vector env: it writes the episodes that you play as a Minari dataset.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from envloom._util.errors import UsageError
from envloom._util.machine import installed
from envloom._util.old_versions import GYMNASIUM_0

if TYPE_CHECKING:
    from gymnasium import Space
    from gymnasium.vector import AutoresetMode

    from envloom._batch.vec_env import VecEnv
    from envloom._multi.multi_env import MultiEnv
    from envloom.adapters._gymnasium import GymnasiumAdapter
    from envloom.adapters._minari import MinariWriter
    from envloom.adapters._sb3 import SB3Adapter
    from envloom.adapters._torchrl import TorchRLAdapter

__all__ = ["to_gymnasium", "to_minari", "to_sb3", "to_torchrl"]


def to_gymnasium(
    envs: VecEnv,
    autoreset_mode: AutoresetMode | str = "SameStep" if GYMNASIUM_0 else "NextStep",
    *,
    observation_space: Space[Any] | None = None,
) -> GymnasiumAdapter:
    """Wraps a batch as a `gymnasium.vector.VectorEnv`, which gives what `SyncVectorEnv` gives.

    Args:
        envs: A batch with one agent in each env. The adapter returns NumPy arrays, whatever the
            batch's `array` is.
        autoreset_mode: When an env whose episode has ended is reset: an `AutoresetMode`, or its
            value `"NextStep"`, `"SameStep"` or `"Disabled"`. `"SameStep"` is the fastest. The other
            two turn off the batch's own `autoreset`. The default is that of the installed
            Gymnasium: `"NextStep"`, or `"SameStep"` with Gymnasium 0.29.
        observation_space: The space of one env's observations after the batch's `obs_dtype` and
            `transform`. By default, each array that a transform returns is described by a `Box`
            over the whole range of its dtype.

    Returns:
        A `VectorEnv`, with the batch as its attribute `batch`.

    Raises:
        UsageError: The mode is unknown, `observation_space` does not fit the observations, or the
            batch is from `make_multi`.

    Example:
        >>> envs = envloom.adapters.to_gymnasium(envloom.make_vec("Taxi-v4", 2, backend="serial"))
        >>> obs, info = envs.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = envs.step([0, 1])
        >>> reward
        array([-1., -1.])
        >>> envs.close()
    """
    from envloom.adapters._gymnasium import GymnasiumAdapter
    from envloom.adapters._gymnasium_0 import Gymnasium0Adapter

    kind = Gymnasium0Adapter if GYMNASIUM_0 else GymnasiumAdapter
    return kind(envs, autoreset_mode, observation_space)


def to_sb3(envs: VecEnv | MultiEnv, *, observation_space: Space[Any] | None = None) -> SB3Adapter:
    """Wraps a batch as a Stable-Baselines3 `VecEnv`, which gives what `DummyVecEnv` gives.

    The adapter writes `info["episode"]` itself, so the envs need no `Monitor`.

    A batch from `make_multi` gives one of SB3's envs for each agent, in the order of env and then
    agent. It must have one group, whose agents all act at every step. If an agent ends before the
    others, or is missing at a reset, that call raises a `UsageError`.

    Args:
        envs: Any batch. The adapter returns NumPy arrays, whatever the batch's `array` is.
        observation_space: The space of one env's observations after the batch's `obs_dtype` and
            `transform`, as for `to_gymnasium`.

    Returns:
        An SB3 `VecEnv`, with the batch as its attribute `batch`.

    Raises:
        UsageError: The extra `envloom[sb3]` is not installed, `observation_space` does not fit the
            observations, or the agents take turns, form several groups or are not declared.

    Example:
        >>> envs = envloom.adapters.to_sb3(envloom.make_vec("CartPole-v1", 2, backend="serial"))
        >>> obs = envs.reset()
        >>> obs, reward, done, infos = envs.step(np.array([0, 1]))
        >>> obs.shape, done.tolist()
        ((2, 4), [False, False])
        >>> envs.close()
    """
    _require("stable_baselines3", "sb3")
    from envloom.adapters._sb3 import SB3Adapter

    return SB3Adapter(envs, observation_space)


def to_torchrl(
    envs: VecEnv | MultiEnv,
    *,
    categorical_action_encoding: bool | None = None,
    observation_space: Space[Any] | Mapping[str, Space[Any]] | None = None,
    return_state: bool = False,
) -> TorchRLAdapter:
    """Wraps a batch as a TorchRL `EnvBase`, which gives what `SerialEnv` over `GymEnv`s gives.

    It turns off the batch's own `autoreset`, because TorchRL asks for each reset.

    A batch from `make_multi` has the layout of `PettingZooWrapper` with `use_mask=True`: a nested
    tensordict of the shape `[num_envs, agents]` for each group. `done` at the root is set when the
    last agent of an env has ended.

    Args:
        envs: Any batch. The tensors are on the batch's device if it has `array="torch"`, and
            otherwise on the CPU.
        categorical_action_encoding: As in `GymEnv`, discrete actions and observations are indices
            if this is true, and one-hot vectors if it is false or `None`. With several agents, as
            in `PettingZooWrapper`, it holds only for actions, and `None` means true.
        observation_space: The space of one env's observations after the batch's `obs_dtype` and
            `transform`, as for `to_gymnasium`. With several agents, it may be a dict by group.
        return_state: Adds each PettingZoo env's `state()` under `"state"`. To learn its shape, the
            adapter resets env 0 if no env has been reset. That uses up no seed.

    Returns:
        An `EnvBase` whose `batch_size` is `[num_envs]`, with the batch as its attribute `batch`.

    Raises:
        UsageError: The extra `envloom[torchrl]` is not installed, `observation_space` does not fit
            the observations, a key of a `Dict` space or a group's name clashes with another in the
            tensordict, the agents are not declared, or there is no state to return.

    Example:
        >>> env = envloom.adapters.to_torchrl(envloom.make_vec("CartPole-v1", 2, backend="serial"))
        >>> env.rollout(3)["next", "reward"].shape
        torch.Size([2, 3, 1])
        >>> env.close()
    """
    _require("torchrl", "torchrl")
    from envloom.adapters._torchrl import TorchRLAdapter

    return TorchRLAdapter(envs, categorical_action_encoding, observation_space, return_state)


def to_minari(
    envs: VecEnv, dataset_id: str, *, infos: bool = True, **metadata: Any
) -> MinariWriter:
    """Creates a Minari dataset, and returns a context manager that writes episodes to it.

    Pass the result of each `reset`, `step` or `rollout` to its `add`. Each episode is written as
    soon as it has ended, with the envs' own observations and rewards, and pictures without loss.

    Args:
        envs: A batch with one agent in each env. You step it yourself, and it stays open.
        dataset_id: A name with a version, such as `"cartpole/random-v0"`.
        infos: Whether to store the numbers and text that are in every info of an episode.
        **metadata: Arguments of `minari.create_dataset_from_buffers`, such as `author`,
            `algorithm_name` and `description`. By default, `env` is the envs' own spec.

    Returns:
        A writer with the methods `add(step_or_rollout)` and `close()`, and the count `episodes`.

    Raises:
        UsageError: The extra `envloom[minari]` is not installed, the dataset already exists,
            Minari cannot store a space, or the batch is from `make_multi`.

    Example:
        >>> import os
        >>> os.environ["MINARI_DATASETS_PATH"] = os.path.abspath("datasets")
        >>> with envloom.make_vec("CartPole-v1", 4, seed=0, autoreset=False) as envs:
        ...     step = envs.reset()
        ...     with envloom.adapters.to_minari(envs, "cartpole/random-v0") as dataset:
        ...         dataset.add(envloom.rollout(envs, lambda step: envs.sample_actions()))
        >>> dataset.episodes
        4
    """
    _require("minari", "minari")
    from envloom.adapters._minari import MinariWriter

    return MinariWriter(envs, dataset_id, infos, metadata)


def _require(module: str, extra: str) -> None:
    if not installed(module):
        raise UsageError(f"to_{extra} needs {module}: install the extra envloom[{extra}]")
