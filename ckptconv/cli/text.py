"""Printing. Everything that came from a checkpoint goes through `plain`, so it is never markup or an escape code."""

from __future__ import annotations

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


# How a line of a log tells GitHub Actions, Azure Pipelines or TeamCity to do something.
_CI_COMMAND = re.compile(r"^\s*::|##(?=\w*\[)")
# A command in backticks counts as one word, so that it can be copied.
_WORD = re.compile(r" *(?:`[^`]*`|[^ ])+")
_LONGEST_HANGING_LABEL = 10
_NARROWEST_PROSE = 18


def plain(text: object) -> str:
    shown = str(text)
    shown = shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return _CI_COMMAND.sub(lambda match: f"{match[0][:-1]}\\x{ord(match[0][-1]):x}", shown)


def console(*, stderr: bool = False) -> Console:
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str = "", label: str = "", style: str = "bold", *, stderr: bool = False) -> None:
    """One paragraph, after a styled label. A terminal gets it wrapped, and a pipe gets one line, for grep."""
    stream = sys.stderr if stderr else sys.stdout
    label = f"{plain(label)} " if label and text else plain(label)
    paragraph = label + plain(text)
    if not stream.isatty():
        print(paragraph, file=stream)
        return
    from rich.text import Text

    terminal = console(stderr=stderr)
    if label:
        indent = len(label) if len(label) <= _LONGEST_HANGING_LABEL else 4
    else:
        indent = len(text) - len(text.lstrip(" ")) + 2
    shown = Text("\n".join(map(plain, wrapped(paragraph, terminal.width, indent))))
    if label and (styled := re.match(r"\s*" + r"\s+".join(map(re.escape, label.split())), shown.plain)):
        shown.stylize(style, 0, styled.end())
    terminal.print(shown, soft_wrap=True)


def wrapped(paragraph: str, width: int, indent: int) -> list[str]:
    """Lines, of which all but the first are indented. A name, path or command that is too long overflows, whole."""
    lines = [""]
    for word in _WORD.findall(paragraph):
        if len(lines[-1]) > indent and len(lines[-1]) + len(word) > width:
            lines.append(" " * indent + word.lstrip(" "))
        else:
            lines[-1] += word
    return lines


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Aligned columns. A row of one cell is a subheading, and so is a name too long for the terminal."""
    cells = [list(headings), *([plain(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*(row for row in cells if len(row) > 1), strict=True)]
    widths, gap = _narrowed(widths, shutil.get_terminal_size().columns) if sys.stdout.isatty() else (widths, 2)
    for row in cells:
        if len(row) == 1 or len(row[0]) > widths[0]:
            print(row[0])
        if len(row) == 1:
            continue
        last, *overflow = textwrap.wrap(row[-1], widths[-1], break_long_words=False, break_on_hyphens=False) or [""]
        shown = ["" if len(row[0]) > widths[0] else row[0], *row[1:-1], last]
        padded = (c.rjust(w) if h in right else c.ljust(w) for c, w, h in zip(shown, widths, headings, strict=True))
        line = (" " * gap).join(padded).rstrip()
        if row is cells[0] and sys.stdout.isatty():
            console().print(line, style="bold", soft_wrap=True)
        else:
            print(line)
        for more in overflow:
            print(plain(" " * (sum(widths[:-1]) + gap * (len(widths) - 1)) + more))


def _narrowed(widths: list[int], columns: int) -> tuple[list[int], int]:
    """Widths and a gap that fit. A long last column wraps, then the gaps shrink, and then the names give way."""
    first, *middle, last = widths
    gaps = len(widths) - 1
    last = min(last, max(columns - first - sum(middle) - 2 * gaps, _NARROWEST_PROSE))
    room = columns - sum(middle) - last
    gap = 2 if first + 2 * gaps <= room else 1
    return [min(first, max(room - gap * gaps, 2)), *middle, last], gap


def layer_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """On a terminal, a parent that several rows share gets a line of its own, so that names fit 80 columns."""
    from ckptconv.model.folding import parent_and_leaf

    if not sys.stdout.isatty():
        table(headings, rows, right)
        return
    shown: list[Sequence[object]] = []
    current = None
    for name, *cells in rows:
        parent, leaf = parent_and_leaf(str(name))
        is_nested = parent.count(".") > 1
        if is_nested and parent != current:
            shown.append([parent])
        current = parent
        shown.append([f"  .{leaf}" if is_nested else name, *cells])
    table(headings, shown, right)


def print_json(value: object) -> None:
    print(_CI_COMMAND.sub(r"#\\u0023", json.dumps(value, default=vars, allow_nan=False)))


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
