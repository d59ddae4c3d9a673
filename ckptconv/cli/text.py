"""Printing. Everything that came from a checkpoint goes through `plain`, so it is never markup or an escape code."""

from __future__ import annotations

import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


# How a line of a log tells GitHub Actions, Azure Pipelines or TeamCity to do something.
_CI_COMMAND = re.compile(r"^\s*::|##(?=\w*\[)")


def plain(text: object) -> str:
    shown = str(text)
    shown = shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return _CI_COMMAND.sub(lambda match: f"{match[0][:-1]}\\x{ord(match[0][-1]):x}", shown)


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", label: str = "", style: str = "bold", *, stderr: bool = False) -> None:
    """One paragraph, after a styled label."""
    stream = sys.stderr if stderr else sys.stdout
    label = f"{plain(label)} " if label and text else plain(label)
    if not stream.isatty():
        print(label + plain(text), file=stream)
        return
    from rich.text import Text

    console(stderr=stderr).print(Text.assemble((label, style), plain(text)))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Aligned columns. A row of one cell is a subheading, and so is a name too long for the terminal."""
    cells = [list(headings), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*(row for row in cells if len(row) > 1), strict=True)]
    if sys.stdout.isatty():
        widths[0] = min(widths[0], max(shutil.get_terminal_size().columns - sum(widths[1:]) - 2 * len(widths[1:]), 2))
    for row in cells:
        if len(row) == 1 or len(row[0]) > widths[0]:
            print(row[0])
        if len(row) > 1:
            shown = ["" if len(row[0]) > widths[0] else row[0], *row[1:]]
            padded = (c.rjust(w) if h in right else c.ljust(w) for c, w, h in zip(shown, widths, headings, strict=True))
            line = "  ".join(padded).rstrip()
            if row is cells[0]:
                say(label=line)
            else:
                print(line)


def print_json(value: object) -> None:
    print(_CI_COMMAND.sub(r"#\\u0023", json.dumps(value, default=vars, allow_nan=False)))


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
