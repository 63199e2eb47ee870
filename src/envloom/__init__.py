"""Any reinforcement-learning environment as a batch of NumPy, torch or JAX arrays.

The names in ``__all__`` are the public interface. Every module with an underscore is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from envloom import adapters, compiled
    from envloom._collect.decision import Decision
    from envloom._collect.evaluate import Evaluation, evaluate
    from envloom._collect.gap import SplitsEvaluation
    from envloom._collect.rollout import Rollout, rollout
    from envloom._env import Env
    from envloom._errors import CheckpointError, EnvError, UsageError
    from envloom._make import make, make_vec
    from envloom._server.connect import connect
    from envloom._sources.catalogue import list_envs, register
    from envloom._splits import Splits, make_splits
    from envloom._step import Step
    from envloom._vec_env import VecEnv
    from envloom._viewing.recording import Record

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Decision",
    "Env",
    "EnvError",
    "Evaluation",
    "Record",
    "Rollout",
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
    "make_splits",
    "make_vec",
    "register",
    "rollout",
]

# Each is imported when it is first used, so that a worker pays only for what steps envs.
_HOMES = {
    "_collect.decision": ("Decision",),
    "_collect.evaluate": ("Evaluation", "evaluate"),
    "_collect.gap": ("SplitsEvaluation",),
    "_collect.rollout": ("Rollout", "rollout"),
    "_env": ("Env",),
    "_errors": ("CheckpointError", "EnvError", "UsageError"),
    "_make": ("make", "make_vec"),
    "_server.connect": ("connect",),
    "_sources.catalogue": ("list_envs", "register"),
    "_splits": ("Splits", "make_splits"),
    "_step": ("Step",),
    "_vec_env": ("VecEnv",),
    "_viewing.recording": ("Record",),
}

if not TYPE_CHECKING:  # or a checker would take any misspelt name

    def __getattr__(name: str) -> object:
        if name in ("adapters", "compiled"):
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
