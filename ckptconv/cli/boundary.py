"""The one place where errors become messages and exit codes, and the progress bar."""

from __future__ import annotations

import datetime
import functools
import logging
import math
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import typer

from ckptconv.cli import COULD_NOT_RUN, INTERRUPTED
from ckptconv.cli.text import console, print_json, say
from ckptconv.errors import SHOWN_FAULTS, CkptconvError, Fault

_SHOWN_ALIKE = 2
_SECONDS_BETWEEN_LINES = 60


class _Warnings(logging.Handler):
    """Shows what the library logs, such as why it waits for a server."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            say(record.getMessage(), "warning:", "bold yellow", stderr=True)


_WARNINGS = _Warnings(logging.WARNING)


@contextmanager
def reporting(*, as_json: bool = False, resumes: bool = False) -> Iterator[None]:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # a pre-empted machine gets a last flush
    log = logging.getLogger("ckptconv")
    log.addHandler(_WARNINGS)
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
    finally:
        log.removeHandler(_WARNINGS)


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


class _Bars:
    """Draws on stderr, one step of the work after another."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._description = stack, ""

    def __call__(self, description: str, done: int, total: int, *, in_bytes: bool = False) -> None:
        from rich import progress

        if description != self._description:
            self._stack.close()
            sizes = progress.DownloadColumn(), progress.TransferSpeedColumn()
            amounts: tuple[progress.ProgressColumn, ...] = sizes if in_bytes else (progress.MofNCompleteColumn(),)
            bar = progress.Progress(
                description,
                progress.BarColumn(),
                *amounts,
                progress.TimeRemainingColumn(),
                console=console(stderr=True),
                transient=True,
                redirect_stdout=False,
                speed_estimate_period=30 if in_bytes else math.inf,  # one layer may take an hour
            )
            self._bar, self._description = self._stack.enter_context(bar), description
            self._task = bar.add_task(description, total=total, completed=done)  # so that the rate leaves that out
        self._bar.update(self._task, completed=done, total=total)


class _Lines:
    """For a log: a line now and then, through work that is counted in layers and may take hours."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[float, int]] = {}
        self._latest = time.monotonic()

    def __call__(self, description: str, done: int, total: int, *, in_bytes: bool = False) -> None:
        now = time.monotonic()
        started, first = self._starts.setdefault(description, (now, done))
        if not in_bytes and first < done < total and now - self._latest >= _SECONDS_BETWEEN_LINES:
            left = datetime.timedelta(seconds=round((now - started) / (done - first) * (total - done)))
            say(f"{description}: {done} of {total} layers, {left} left.", stderr=True)
            self._latest = now


@contextmanager
def progress_bars() -> Iterator[_Bars | _Lines]:
    with ExitStack() as stack:
        yield _Bars(stack) if sys.stderr.isatty() else _Lines()


@contextmanager
def progress_bar(description: str, *, in_bytes: bool = True) -> Iterator[Callable[[int, int], None]]:
    with progress_bars() as bars:
        yield functools.partial(bars, description, in_bytes=in_bytes)
