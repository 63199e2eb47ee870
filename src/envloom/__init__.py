"""Any reinforcement-learning environment as a batch of NumPy, torch or JAX arrays.

The names in `__all__` are the public interface. A module whose name begins with an underscore is
private.

Example:
    >>> with envloom.make_vec("CartPole-v1", 4, seed=0, backend="serial") as envs:
    ...     step = envs.reset()
    ...     step = envs.step(envs.sample_actions())
    >>> step.obs.shape
    (4, 4)
"""

import importlib
from typing import TYPE_CHECKING

from envloom._util.version import __version__

if TYPE_CHECKING:
    from envloom import adapters, compiled
    from envloom._batch.env import Env
    from envloom._batch.make import make, make_vec
    from envloom._batch.snapshots import Snapshot
    from envloom._batch.vec_env import VecEnv
    from envloom._collect.agent_rollout import AgentRollout
    from envloom._collect.collect import rollout
    from envloom._collect.decision import Decision
    from envloom._collect.evaluate import Evaluation, evaluate
    from envloom._collect.gap import SplitsEvaluation
    from envloom._collect.rollout import Rollout
    from envloom._collect.splits import Splits, make_splits
    from envloom._data.normalize.normalizer import Normalizer
    from envloom._data.normalize.settings import Normalize
    from envloom._data.step import Step
    from envloom._envs.catalogue import list_envs, register
    from envloom._http.client.connect import connect
    from envloom._multi.agent_step import AgentStep
    from envloom._multi.make import make_multi
    from envloom._multi.multi_env import MultiEnv
    from envloom._render.recording import Record
    from envloom._util.errors import CheckpointError, EnvError, UsageError

__all__ = [
    "AgentRollout",
    "AgentStep",
    "CheckpointError",
    "Decision",
    "Env",
    "EnvError",
    "Evaluation",
    "MultiEnv",
    "Normalize",
    "Normalizer",
    "Record",
    "Rollout",
    "Snapshot",
    "Splits",
    "SplitsEvaluation",
    "Step",
    "UsageError",
    "VecEnv",
    "__version__",
    "adapters",
    "compiled",
    "connect",
    "evaluate",
    "list_envs",
    "make",
    "make_multi",
    "make_splits",
    "make_vec",
    "register",
    "rollout",
]

# The module that defines each public name. It is imported when the name is first used, so that a
# worker process, which only steps envs, does not spend time and memory on the rest.
_MODULES = {
    "_collect.agent_rollout": ("AgentRollout",),
    "_multi.agent_step": ("AgentStep",),
    "_multi.make": ("make_multi",),
    "_multi.multi_env": ("MultiEnv",),
    "_collect.decision": ("Decision",),
    "_collect.evaluate": ("Evaluation", "evaluate"),
    "_collect.gap": ("SplitsEvaluation",),
    "_collect.collect": ("rollout",),
    "_collect.rollout": ("Rollout",),
    "_batch.env": ("Env",),
    "_util.errors": ("CheckpointError", "EnvError", "UsageError"),
    "_batch.make": ("make", "make_vec"),
    "_http.client.connect": ("connect",),
    "_envs.catalogue": ("list_envs", "register"),
    "_batch.snapshots": ("Snapshot",),
    "_collect.splits": ("Splits", "make_splits"),
    "_data.normalize.settings": ("Normalize",),
    "_data.normalize.normalizer": ("Normalizer",),
    "_data.step": ("Step",),
    "_batch.vec_env": ("VecEnv",),
    "_render.recording": ("Record",),
}

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name in ("adapters", "compiled"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
