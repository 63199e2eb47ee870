"""The options, the policy loader and the output helpers that several commands share."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from envloom._batch.vec_env import VecEnv
from envloom._data.step import Step
from envloom._util.errors import UsageError, summary

EnvId = Annotated[str, typer.Argument(metavar="ID", help="An env's name, as in `envloom list`.")]
NumEnvs = Annotated[int, typer.Option(min=1, help="The number of envs in the batch.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
EnvKwargs = Annotated[
    str, typer.Option(metavar="JSON", help="Keyword arguments for the env, as a JSON object.")
]
Backend = Annotated[
    str | None,
    typer.Option(metavar="auto|serial|process|compiled|ray", help="Where the envs run."),
]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Worker processes. The default is one per core.")
]
Seed = Annotated[int | None, typer.Option(min=0, help="A seed, to make the run repeatable.")]
Policy = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION",
        help="A function that takes a Step and returns actions. The default is random actions.",
    ),
]

Actor = Callable[[VecEnv, Step], Any]  # returns the actions that follow a step of this batch


def parse_kwargs(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text)
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise UsageError(f'--env-kwargs must be a JSON object such as {{"g": 9.8}}, got {text}')
    return kwargs


def load_policy(name: str | None) -> Actor:
    """Imports the function that ``--policy`` names. With no name, the actions are random."""
    if name is None:
        return lambda envs, step: envs.sample_actions()
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise UsageError(f"--policy must have the form module:function, got {name!r}")
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UsageError(f"cannot load the policy {name}: {summary(error)}") from error
    if not callable(function):
        raise UsageError(f"the policy {name} is not a function")

    def act(envs: VecEnv, step: Step) -> Any:
        running = step.running
        try:
            return function(running)
        except Exception as error:
            raise UsageError(
                f"the policy {name}, which is given a Step, raised {summary(error)}"
            ) from error

    return act


def progress_bar() -> Progress:
    """A bar on standard error, which is drawn only if that is a terminal."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what envs print, in this process or in a worker, out of the command's own output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def mean_text(total: float, episodes: int) -> str:
    return f"{total / episodes:.6g}" if episodes else "none: no episode ended"


def print_json(report: dict[str, Any]) -> None:
    """Prints strict JSON, in which a number that is not finite has to be written as text."""
    strict = {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in report.items()
    }
    print(json.dumps(strict, default=str))


def print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {' '.join(str(value).split())}")
