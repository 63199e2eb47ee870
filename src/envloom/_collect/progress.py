"""The progress bar of an evaluation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the episodes and steps so far. Only a terminal gets a bar."""
    if not (shown and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda episodes, steps: None
        return
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("episodes, {task.fields[steps]:,} steps"),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,  # or what the policy prints would go to stderr
    )
    task = bar.add_task(label, total=total, steps=0)
    with bar:
        yield lambda episodes, steps: bar.update(task, completed=episodes, steps=steps)
