"""The entry point. It lists the commands, and prints an error as one line with an exit code."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

import envloom
from envloom._cli.bench.command import bench
from envloom._cli.catalogue import info, list_
from envloom._cli.run import run
from envloom._cli.serve import serve
from envloom._cli.watch import watch
from envloom._util.errors import CheckpointError, EnvError, UsageError

app = typer.Typer(
    help="Run, watch, time and serve batches of reinforcement-learning environments.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run)
app.command("list")(list_)
app.command()(info)
app.command()(bench)
app.command()(watch)
app.command()(serve)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"envloom {envloom.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    # Lets a policy or an env be imported from the current folder, as `python -m` would.
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="envloom", standalone_mode=False))
    except UsageError as error:
        _fail(str(error), 2)
    except (CheckpointError, FileNotFoundError, PermissionError, NotADirectoryError) as error:
        _fail(str(error), 1)
    except EnvError as error:
        if os.environ.get("ENVLOOM_TRACEBACK"):
            raise
        hint = " (ENVLOOM_TRACEBACK=1 shows where)" if error.traceback else ""
        _fail(f"env {error.env_id} {error.cause}{hint}", 1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        # A parser error is known by this method, because its class differs between Typer releases.
        if not hasattr(error, "format_message"):
            raise
        _fail(f"{error.format_message()} (see --help)", 2)


def _fail(message: str, code: int) -> None:
    print("envloom:", " ".join(message.split()), file=sys.stderr)
    sys.exit(code)
