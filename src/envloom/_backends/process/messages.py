"""The first exchange between the caller and a worker: what to build, and what was built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envloom._backends.process.payload import Payload
from envloom._runner.plan import Plan


class Order(NamedTuple):
    """What a worker is to build.

    Attributes:
        payload: ``None`` for a fork, which has the caller's program already.
        seeds: The envs' seeds, from which it seeds its global generators. If this is ``None``,
            it builds nothing and its envs start absent.
        entropy: Seeds its global generators if its envs have no seeds.
        sources: The text of the user's modules, as the first workers imported them.
        scratch: For a trial, the folder that takes all its writes.
    """

    ids: range
    plan: Plan
    payload: Payload | None = None
    seeds: Sequence[int | None] | None = None
    entropy: Sequence[int] = ()
    sources: Mapping[str, bytes] = {}
    scratch: str | None = None


class Report(NamedTuple):
    """What a worker says once it has built its envs.

    Attributes:
        spec: A pickled ``BatchSpec``, since its spaces may be of the script's own classes.
        unmatched: The names in modules that differ from the caller's.
        drawn_from: The global generators that the constructors drew from.
    """

    spec: bytes
    unmatched: list[str]
    drawn_from: list[str]
