"""How Gymnasium 0.29 and NumPy 1 differ from their later releases, where envloom must know."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gymnasium
import numpy as np
from gymnasium import spaces

from envloom._util.errors import UsageError

GYMNASIUM_0 = gymnasium.__version__.startswith("0.")

# In NumPy 1, a float32 scalar that meets a Python number becomes a float64, and a Python int that
# is stored in too narrow an array wraps around. NumPy 2 keeps the float32, and refuses the int.
NUMPY_1 = np.__version__.startswith("1.")

if TYPE_CHECKING or not GYMNASIUM_0:
    OneOf = spaces.OneOf
else:

    class OneOf(spaces.Space):
        """Lets code test for a space that this Gymnasium lacks. Only a server can ask for one."""

        def __init__(self, parts):
            raise UsageError(f"a OneOf space needs Gymnasium 1, not {gymnasium.__version__}")
