"""An env's ``P`` and ``initial_state_distrib`` as arrays, from which compiled code draws."""

from __future__ import annotations

import marshal
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from envloom._data.layout import Array
from envloom._kernels.intrinsics import array_at
from envloom._kernels.kernel import Unsupported
from envloom._kernels.stock import number

# `bound` is the sum of the probabilities so far. `is_numpy` is the type of the env's next `s`.
_OUTCOME = np.dtype(
    [
        *[(name, np.float64) for name in ("bound", "prob", "reward")],
        ("state", np.int32),
        *[(name, np.bool_) for name in ("terminated", "is_numpy")],
    ],
    align=True,
)
INTEGERS = (int, np.int64)
START = 0  # the choice of an episode's first state


class Table:
    """Holds *choices*, which are lists of outcomes: ``START``, then one for each state and action.

    Attributes:
        firsts: Where each choice begins in ``outcomes``, and where the last one ends.
        masks: For each state, its ``action_mask``, if the env has those.
    """

    def __init__(self, env: Any, actions: int, starts: Array, mask: Any) -> None:
        states = len(starts)
        if len(env.P) != states:
            raise Unsupported(f"P must have {states} states, got {len(env.P)}")
        bounds = np.cumsum(starts).tolist()
        # A state with no chance is never drawn, except that the first is taken if no other is.
        possible = sorted({0, *starts.nonzero()[0].tolist()})
        rows = [(bounds[state], 1.0, 0.0, state, False, True) for state in possible]
        firsts = [0, len(rows)]
        for state in range(states):
            for action in range(actions):
                rows += _outcomes(env.P[state][action], states)
                firsts.append(len(rows))
        self.outcomes, self.firsts = np.array(rows, _OUTCOME), np.array(firsts, np.int64)
        self.masks = np.array([mask(state) for state in range(states) if mask], np.int8)


_by_content: weakref.WeakValueDictionary[Hashable, Table] = weakref.WeakValueDictionary()
# A record holds only addresses, so a table must live as long as the env that it was last read from.
_by_env: weakref.WeakKeyDictionary[Any, Table] = weakref.WeakKeyDictionary()


def table_of(
    env: Any, actions: int, mask: Callable[[int], Array] | None = None, mask_inputs: Hashable = None
) -> Table:
    """The env's table as it is now, which all equal envs share. Raises ``Unsupported``.

    The env's previous table may be freed, so nothing may fail between this call and the change of
    the record.

    Args:
        mask_inputs: All that ``mask`` depends on, besides its argument.
    """
    starts, states = np.asarray(env.initial_state_distrib), int(env.observation_space.n)
    if starts.dtype not in (np.float64, np.int64) or starts.shape != (states,):
        given = f"{starts.dtype} {list(starts.shape)}"
        raise Unsupported(f"initial_state_distrib must be {states} float64 values, got {given}")
    try:
        # This is the fastest way to see an edit anywhere in P. Version 2 writes equal values as
        # equal bytes, whichever objects they share, and it tells 1 from 1.0 and from True.
        content = marshal.dumps(env.P, 2)
    except ValueError:
        raise Unsupported("P must hold only plain dicts, lists, tuples and numbers") from None
    key = content, starts.dtype, starts.tobytes(), actions, mask_inputs
    if (table := _by_content.get(key)) is None:
        table = _by_content[key] = Table(env, actions, starts, mask)
    _by_env[env] = table
    return table


def _outcomes(choice: Any, states: int) -> list[Any]:
    rows, bound = [], 0.0
    for prob, state, reward, terminated in choice:
        if type(prob) is not float:  # the info would have its type
            raise Unsupported(f"a probability in P must be a Python float, got {prob!r:.80}")
        if type(state) not in INTEGERS or not 0 <= state < states:
            raise Unsupported(f"a state in P must be an int below {states}, got {state!r:.80}")
        if type(terminated) not in (bool, np.bool_):
            raise Unsupported(f"an end flag in P must be a bool, got {terminated!r:.80}")
        bound += prob
        value = number(reward, "a reward in P")
        rows.append((bound, prob, value, state, terminated, type(state) is not int))
    if not rows:
        raise Unsupported("P has an action with no outcome")
    return rows


def draw(env: Any, choice: int, rng: Any) -> Any:
    """Compiled: moves the env to one outcome of a choice, and returns that outcome."""
    firsts = array_at(env.firsts_at + 8 * choice, (2,), np.int64)
    outcomes = array_at(env.outcomes_at, (firsts[1],), _OUTCOME)
    # Probabilities may add up to less than the number drawn, and then the first outcome is taken.
    chosen, drawn = firsts[0], rng.random()
    for index in range(firsts[0], firsts[1]):
        if outcomes[index].bound > drawn:
            chosen = index
            break
    outcome = outcomes[chosen]
    env.s, env.is_numpy, env.info.prob = outcome.state, outcome.is_numpy, outcome.prob
    return outcome
