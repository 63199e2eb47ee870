"""The adapter for Gymnasium 0.29, whose ``VectorEnv`` splits each call and has flat infos."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from envloom._util.errors import UsageError
from envloom.adapters._gymnasium import GymnasiumAdapter
from envloom.adapters._gymnasium_infos import merge_flat
from envloom.adapters._stepper import Infos


class Gymnasium0Adapter(GymnasiumAdapter):
    """As in that release's `SyncVectorEnv`, the work is done in the second half of a split call."""

    is_vector_env = True
    viewer = None
    _pending: tuple[str, Callable[[], Any]] | None = None

    def reset_async(self, seed: Any = None, options: Any = None) -> None:
        """Does nothing, since `reset_wait` is given the arguments again."""

    def reset_wait(self, seed: Any = None, options: Any = None) -> Any:
        return self.reset(seed=seed, options=options)

    def step_async(self, actions: Any) -> None:
        self._pending = "step", functools.partial(self.step, actions)

    def step_wait(self) -> Any:
        return self._finish("step")

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self._pending = "call", functools.partial(self.call, name, *args, **kwargs)

    def call_wait(self) -> Any:
        return self._finish("call")

    def _finish(self, name: str) -> Any:
        if self._pending is None or self._pending[0] != name:
            raise UsageError(f"{name}_wait needs a {name}_async before it")
        (_, work), self._pending = self._pending, None
        return work()

    def _merged(self, infos: Infos) -> dict[str, Any]:
        return merge_flat(infos, self.num_envs)

    def _with_final(self, info: dict[Any, Any], obs: Any, final_info: Any) -> dict[Any, Any]:
        return {**info, "final_observation": obs, "final_info": final_info}
