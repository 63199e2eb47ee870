"""Options and output that several commands share."""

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

from envloom._data.step import Step
from envloom._util.errors import UsageError, summary

EnvId = Annotated[str, typer.Argument(metavar="ID", help="An env's name; see `envloom list`.")]
NumEnvs = Annotated[int, typer.Option(min=1, help="Envs in the batch.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
EnvKwargs = Annotated[
    str, typer.Option(metavar="JSON", help="Arguments for the env's constructor.")
]
Backend = Annotated[
    str | None,
    typer.Option(metavar="auto|serial|process|compiled|ray", help="Where the envs run."),
]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Worker processes; by default one for each core.")
]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes the run repeat.")]
Policy = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION",
        help="Called with step.running; returns actions. By default they are random.",
    ),
]


def parse_kwargs(text: str) -> dict[str, Any]:
    try:
        kwargs = json.loads(text)
    except ValueError:
        kwargs = None
    if not isinstance(kwargs, dict):
        raise UsageError(f'--env-kwargs must be a JSON object such as {{"g": 9.8}}, got {text}')
    return kwargs


def load_policy(name: str) -> Callable[[Step], Any]:
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise UsageError(f"--policy must have the form module:function, got {name!r}")
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UsageError(f"cannot load the policy {name}: {summary(error)}") from error
    if not callable(function):
        raise UsageError(f"the policy {name} is not a function")

    def act(running: Step) -> Any:
        try:
            return function(running)
        except Exception as error:
            raise UsageError(
                f"the policy {name}, which is given a Step, raised {summary(error)}"
            ) from error

    return act


def progress_bar() -> Progress:
    """On standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Keeps what envs print, here or in a worker, out of the command's output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def print_json(report: dict[str, Any]) -> None:
    """Strict JSON: a number that is not finite is written as text."""
    strict = {
        key: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in report.items()
    }
    print(json.dumps(strict, default=str))


def print_fields(fields: dict[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {' '.join(str(value).split())}")
