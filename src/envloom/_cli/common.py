"""The options, the policy loader and the output helpers that several commands share."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from envloom._batch.vec_env import VecEnv
from envloom._collect.decision import check_policy
from envloom._data.step import Step
from envloom._multi.agents import Steps
from envloom._multi.either import make_either
from envloom._multi.multi_env import MultiEnv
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
        help="A function that takes a Step and returns actions, or a dict of them by group. "
        "The default is random actions.",
    ),
]

# Returns the actions that follow a step of this batch.
Actor = Callable[[VecEnv | MultiEnv, Step | Steps], Any]

make_batch = functools.partial(make_either, may_import=True)


class ByGroup(dict[str, Any]):
    """A value for each group of agents. ``print_fields`` gives each a line."""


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
    by_group = isinstance(function, Mapping)
    if not all(map(callable, function.values() if by_group else [function])):
        raise UsageError(f"the policy {name} is not a function")

    def act(envs: VecEnv | MultiEnv, step: Step | Steps) -> Any:
        if by_group:
            check_policy(function, envs)
        if isinstance(step, Step):
            return ask(function, step.running)
        actions = {}
        for group, own in step.items():
            if len(own.running):
                if by_group and group not in function:  # which the env has only now made up
                    raise UsageError(f"there is no policy for the group {group!r}")
                actions[group] = ask(function[group] if by_group else function, own.running)
        return actions

    def ask(policy: Callable[[Step], Any], running: Step) -> Any:
        try:
            return policy(running)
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


def mean_text(mean: float | None) -> str:
    return "none: no episode ended" if mean is None else f"{mean:.6g}"


def print_json(report: dict[str, Any]) -> None:
    """Prints strict JSON, in which a number that is not finite has to be written as text."""
    print(json.dumps(_strict(report), default=str))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def print_fields(fields: dict[str, Any]) -> None:
    lines: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, ByGroup):
            lines |= {f"{name}[{group}]": own for group, own in value.items()}
        else:
            lines[name] = value
    width = max(map(len, lines))
    for name, value in lines.items():
        print(f"{name:{width}}  {' '.join(str(value).split())}")
