"""The one place where errors become messages and exit codes, and the progress bar."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from ckptconv.cli import COULD_NOT_RUN, INTERRUPTED
from ckptconv.cli.text import console, print_json, say
from ckptconv.errors import SHOWN_FAULTS, CkptconvError, Fault

_SHOWN_ALIKE = 2


@contextmanager
def reporting(*, as_json: bool = False, resumes: bool = False) -> Iterator[None]:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a pre-empted machine gets a last flush
    try:
        yield
    except CkptconvError as error:
        shown = _varied(error)
        for at, fault in enumerate(shown):
            say(fault.message, "error:", "bold red", stderr=True)
            if at + 1 == len(shown) or shown[at + 1].hint != fault.hint:
                say(fault.hint, "hint:", "bold cyan", stderr=True)
        if len(shown) < len(error.faults):
            say(f"... and {len(error.faults) - len(shown):,} more like these; --json lists them all", stderr=True)
        if as_json:
            print_json({"ok": False, "errors": [fault._asdict() for fault in error.faults]})
        raise typer.Exit(COULD_NOT_RUN) from None
    except KeyboardInterrupt:
        say("Interrupted. The same command carries on from here." if resumes else "Interrupted.", stderr=True)
        raise typer.Exit(INTERRUPTED) from None


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """A closed pipe or a full disk under stdout must not exit 1, which means a fault in the checkpoint."""

    @functools.wraps(command)
    def run(**options: object) -> None:
        try:
            try:
                command(**options)
            finally:
                sys.stdout.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # else the flush at exit fails again
            if isinstance(error, BrokenPipeError):
                raise typer.Exit(128 + signal.SIGPIPE) from None
            say(str(error), "error:", "bold red", stderr=True)
            raise typer.Exit(COULD_NOT_RUN) from None

    return run


def _varied(error: CkptconvError) -> list[Fault]:
    """Every bad file, and the first few of each other kind of fault, with only a few for like layers and experts."""
    from ckptconv.model.roles import pattern_of

    seen: Counter[object] = Counter()
    shown = []
    for fault in error.faults:
        kind = fault.code, pattern_of(fault.subject)
        seen[kind] += 1
        is_new = seen[kind] <= _SHOWN_ALIKE or kind[1] == fault.subject
        seen[fault.code] += is_new
        if (is_new and seen[fault.code] <= SHOWN_FAULTS) or fault.subject.endswith(".safetensors"):
            shown.append(fault)
    return shown


@contextmanager
def progress_bar(description: str, *, in_bytes: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that draws on stderr; None where that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    amounts: tuple[progress.ProgressColumn, ...] = (
        (progress.DownloadColumn(), progress.TransferSpeedColumn()) if in_bytes else (progress.MofNCompleteColumn(),)
    )
    columns = (progress.BarColumn(), *amounts, progress.TimeRemainingColumn())
    with progress.Progress(
        description, *columns, console=console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        tasks: list[progress.TaskID] = []

        def advance(done: int, total: int) -> None:
            if not tasks:  # starting from what was resumed keeps the rate true
                tasks.append(bar.add_task(description, total=total, completed=done))
            else:
                bar.update(tasks[0], completed=done, total=total)

        yield advance
