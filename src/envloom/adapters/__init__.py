"""A batch as the vector env of another library, with that library's rules for seeds and resets.

An adapter takes the batch over: step and reset it through the adapter alone. Closing the adapter
closes the batch, which is its attribute ``batch``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from envloom._util.errors import UsageError
from envloom._util.machine import installed

if TYPE_CHECKING:
    from gymnasium import Space
    from gymnasium.vector import AutoresetMode

    from envloom._batch.vec_env import VecEnv
    from envloom.adapters._gymnasium import GymnasiumAdapter
    from envloom.adapters._sb3 import SB3Adapter
    from envloom.adapters._torchrl import TorchRLAdapter

__all__ = ["to_gymnasium", "to_sb3", "to_torchrl"]


def to_gymnasium(
    envs: VecEnv,
    autoreset_mode: AutoresetMode | str = "NextStep",
    *,
    observation_space: Space[Any] | None = None,
) -> GymnasiumAdapter:
    """The batch as a ``gymnasium.vector.VectorEnv``, equal to ``SyncVectorEnv`` step for step.

    Args:
        envs: Any batch. The adapter gives NumPy arrays, whatever its ``array``.
        autoreset_mode: An ``AutoresetMode``, or ``"NextStep"``, ``"SameStep"`` or ``"Disabled"``.
            The first and the last turn off the batch's own ``autoreset``.
        observation_space: One env's, after ``obs_dtype`` and ``transform``. By default, what a
            transform returns is described by boxes as wide as their dtypes.
    """
    from envloom.adapters._gymnasium import GymnasiumAdapter

    return GymnasiumAdapter(envs, autoreset_mode, observation_space)


def to_sb3(envs: VecEnv, *, observation_space: Space[Any] | None = None) -> SB3Adapter:
    """The batch as a Stable-Baselines3 ``VecEnv``, equal to ``DummyVecEnv`` over ``Monitor``s.

    Args:
        envs: Any batch. The adapter gives NumPy arrays, whatever its ``array``.
        observation_space: As for ``to_gymnasium``.
    """
    _require("stable_baselines3", "sb3")
    from envloom.adapters._sb3 import SB3Adapter

    return SB3Adapter(envs, observation_space)


def to_torchrl(
    envs: VecEnv,
    *,
    categorical_action_encoding: bool = False,
    observation_space: Space[Any] | None = None,
) -> TorchRLAdapter:
    """The batch as a TorchRL ``EnvBase``, equal to ``SerialEnv`` over ``GymEnv``s.

    It turns off the batch's own ``autoreset``, since TorchRL asks for each reset.

    Args:
        envs: Any batch. The tensors are on its device if it has ``array="torch"``, else on the CPU.
        categorical_action_encoding: As for ``GymEnv``: discrete actions and observations are
            indices if true, and one-hot if false.
        observation_space: As for ``to_gymnasium``.
    """
    _require("torchrl", "torchrl")
    from envloom.adapters._torchrl import TorchRLAdapter

    return TorchRLAdapter(envs, categorical_action_encoding, observation_space)


def _require(module: str, extra: str) -> None:
    if not installed(module):
        raise UsageError(f"to_{extra} needs {module}: install the extra envloom[{extra}]")
