"""Any reinforcement-learning environment as a batch of NumPy, torch or JAX arrays.

The names in ``__all__`` are the public interface. Every module with an underscore is private.
"""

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
