"""Copies a MuJoCo env, by the one block of memory that holds the arrays of its ``MjData``.

MuJoCo's own ``mj_getState`` would not do. Some tasks read positions that the last step left
behind, and ``mj_forward`` gives those of a moment later.
"""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any

import gymnasium
import mujoco
import numpy as np

from envloom._kernels.copier import StockCopier
from envloom._kernels.kernel import Unsupported

# These must lie in the block: all that a step starts from, and all that a task reads before it.
_NEEDED = (
    *("qpos", "qvel", "act", "qacc_warmstart", "ctrl", "qfrc_applied", "xfrc_applied"),
    *("mocap_pos", "mocap_quat", "userdata", "xpos", "xipos", "site_xpos", "cfrc_ext"),
)
_FROM_THE_MODEL = ("init_qpos", "init_qvel")


class MujocoCopier(StockCopier):
    """It serves one env, for as long as that keeps its model and its data."""

    def __init__(self, env: Any) -> None:
        model, data = self._model, self._data = env.model, env.data
        sleep = int(getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0))
        if model.nplugin or model.opt.enableflags & sleep:
            raise Unsupported("plugins and sleeping bodies keep state outside the block")
        start, size = data.qpos.ctypes.data, data.nbuffer
        arrays = [array for name in _NEEDED if (array := getattr(data, name)).size]
        if not all(0 <= array.ctypes.data - start <= size - array.nbytes for array in arrays):
            raise Unsupported(f"the data of MuJoCo {mujoco.__version__} has an unknown layout")
        self._block = memoryview((ctypes.c_ubyte * size).from_address(start)).cast("B")
        self.form = "mujoco", mujoco.__version__, gymnasium.__version__, size, _digest(model)

    def dumps(self, env: Any) -> tuple[bytes, float, dict[str, Any]]:
        # A reset leaves arrays such as Reacher's goal, which only get_attr would miss.
        arrays = {
            name: value.copy()
            for name, value in vars(env).items()
            if type(value) is np.ndarray and name[0] != "_" and name not in _FROM_THE_MODEL
        }
        return self._block.tobytes(), self._data.time, arrays

    def loads(self, env: Any, data: tuple[bytes, float, dict[str, Any]]) -> None:
        self._block[:], self._data.time, arrays = data
        vars(env).update({name: value.copy() for name, value in arrays.items()})


def _digest(model: Any) -> str:
    """Tells apart the models from a file that was rewritten. Textures do not reach a step."""
    digest = hashlib.sha256()
    for part in (model, model.opt):
        for name in dir(part):
            value = None if name.startswith(("_", "tex_")) else getattr(part, name)
            if isinstance(value, np.ndarray | float | int):
                digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()[:16]
