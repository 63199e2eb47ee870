"""The two ways to start a worker: as a fork of the caller, or as a fresh interpreter.

Each way has a *launcher*. Its ``spawn`` starts a process, in a group of its own, that runs
``worker.serve`` with the same arguments. Its ``payload`` gives what that process must be sent in
order to build some envs; a fork needs nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from envloom._backends.process.fork_cleanup import thread_limits
from envloom._backends.process.fork_safety import why_not_fork
from envloom._backends.process.payload import Payload, Payloads, can_be_pickled
from envloom._backends.process.template import Child, Template
from envloom._envs.recipe import Recipe
from envloom._envs.references import References
from envloom._runner.plan import Start
from envloom._util.affinity import unbinding, unbound
from envloom._util.pickling import GENERATORS

_log = logging.getLogger("envloom")

# What a fresh interpreter runs. It has the caller's sys.path, but does not run the caller's script.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "__import__('envloom._backends.process.worker', fromlist=['main']).main(sys.argv[1])"
)

Launcher: TypeAlias = "Fresh | Forks"


def launcher_for(
    recipes: Sequence[Recipe],
    references: References,
    start: Start,
    threads: int | None,
    for_trial: bool = False,
) -> Launcher:
    """Chooses between forks and fresh interpreters. For forks, it forks the template at once.

    Args:
        threads: The size of the workers' thread pools; ``None`` leaves it as it is here.
        for_trial: The live envs are in this process, where ``worker_init`` has therefore run.
    """
    why = why_not_fork(references) if start == "auto" else None
    if why is not None and sys.platform == "linux" and not can_be_pickled(recipes):
        if not for_trial:
            warnings.warn(
                f"{recipes[0].name} cannot be pickled, so its workers are forks, although {why}: "
                "an env that uses that will fail or hang",
                RuntimeWarning,
                stacklevel=1,
            )
    elif why is not None or start == "fresh":
        _log.info("%s starts in fresh interpreters: %s", recipes[0].name, why or "as was asked")
        return Fresh(Payloads(recipes, references), threads)
    from envloom._backends.process import worker  # only here, since it imports this module

    if for_trial:
        recipes = [dataclasses.replace(recipe, worker_init=None) for recipe in recipes]
    generators = [value for _, value in references.held() if issubclass(type(value), GENERATORS)]

    def main(numbers: list[int], fds: list[int], template: Template) -> None:
        os.environ.update(unbinding())
        worker.serve(numbers, fds, Forks(template, recipes, generators, None))

    with unbound():
        return Forks(Template.fork(main, threads), recipes, generators, threads)


class Fresh:
    """Starts each interpreter with the path, folder and variables that the caller had at first."""

    name = "fresh"

    def __init__(self, payload: Callable[[range], Payload | None], threads: int | None) -> None:
        self.payload = payload
        self._path = list(map(str, sys.path))
        self._variables = {
            **os.environ,
            **unbinding(),
            **(thread_limits(threads) if threads else {}),
        }
        self._folder = ""
        with contextlib.suppress(OSError):
            self._folder = os.getcwd()

    @unbound()
    def spawn(self, numbers: Sequence[int], fds: Sequence[int]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, ",".join(map(str, (*numbers, *fds))), *self._path],
            stdin=subprocess.DEVNULL,
            pass_fds=fds,
            process_group=0,
            env=self._variables,
            cwd=self._folder if os.path.isdir(self._folder) else None,
        )

    def close(self) -> None:
        self.payload = lambda ids: None


class Forks:
    """Forks each process from a template.

    Attributes:
        recipes: One for all envs of the batch, or one for each.
        generators: The random generators that the env's modules hold. Every fork starts with the
            same copy of each, so it must give them streams of its own.
    """

    def __init__(
        self,
        template: Template,
        recipes: Sequence[Recipe],
        generators: list[Any],
        threads: int | None,
    ) -> None:
        self.recipes, self.generators = recipes, generators
        self._template, self._threads = template, threads
        self._successor: Launcher | None = None  # takes over if the template is lost

    @property
    def name(self) -> str:
        return "fork" if self._successor is None else self._successor.name

    def spawn(self, numbers: Sequence[int], fds: Sequence[int]) -> Child | subprocess.Popen[bytes]:
        if self._successor is None:
            try:
                return self._template.spawn(numbers, fds)
            except OSError:
                self._template.close()
            _log.warning("the template process was lost: new workers see the program as it is now")
            self._successor = launcher_for(
                self.recipes, References(self.recipes), "auto", self._threads
            )
        return self._successor.spawn(numbers, fds)

    def payload(self, ids: range) -> Payload | None:
        return None if self._successor is None else self._successor.payload(ids)

    def close(self) -> None:
        self._template.close()
        self.recipes, self.generators = [], []
        if self._successor is not None:
            self._successor.close()
