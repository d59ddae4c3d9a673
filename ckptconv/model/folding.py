"""Folding repeated layers and experts into one line each."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable

from ckptconv.model.roles import INDEX

_MOST_RUNS, _MOST_LABELS = 3, 7
_LAST_DOT = re.compile(r"(.*)\.(?![\d,.-]*\})(.*)", re.DOTALL)  # not one of those in `{0,2,..,8}`
_FIRST_OF_RUNS = re.compile(r"^\{(\d+)[,-].*")


def natural(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10, and layers `{3-9}` between them."""
    parts = (_FIRST_OF_RUNS.sub(r"\1", part) for part in name.split("."))
    return [part.zfill(12) if part.isdecimal() else part for part in parts]


def fold[Item](
    items: Iterable[Item], name: Callable[[Item], str], kind: Callable[[Item], Hashable]
) -> list[tuple[str, list[Item]]]:
    """Items of one kind whose names differ only in numbers, under a name like `layers.{3-60}.experts.{0-255}.w1`.

    Names with one parent, such as `layers.{0-2}.mlp`, come together.
    """
    groups: dict[Hashable, tuple[list[Item], list[list[str]]]] = {}
    for item in items:
        pieces = INDEX.split(name(item))
        members, numbers = groups.setdefault((*pieces[::2], kind(item)), ([], []))
        members.append(item)
        numbers.append(pieces)
    folded = []
    for members, numbers in groups.values():
        columns = enumerate(zip(*numbers, strict=True))
        label = "".join(_runs(column) if at % 2 else column[0] for at, column in columns)
        parent, leaf = parent_and_leaf(label)
        parent_pattern = parent_and_leaf("0".join(numbers[0][::2]))[0]
        folded.append(((natural(parent_pattern), natural(parent), natural(leaf)), label, members))
    return [(label, members) for _, label, members in sorted(folded, key=lambda group: group[0])]


def parent_and_leaf(label: str) -> tuple[str, str]:
    """A name, folded or not, cut before its last part."""
    found = _LAST_DOT.fullmatch(label)
    return (found[1], found[2]) if found else ("", label)


def folded_list(names: Iterable[str]) -> str:
    labels = [label for label, _ in fold(names, str, lambda _: None)]
    return ", ".join(labels[:_MOST_LABELS]) + (" and more" if len(labels) > _MOST_LABELS else "")


def _runs(spelled: Iterable[str]) -> str:
    numbers = sorted(map(int, set(spelled)))
    present = set(numbers)
    starts, ends = ([n for n in numbers if n + step not in present] for step in (-1, 1))
    runs = [str(first) if first == last else f"{first}-{last}" for first, last in zip(starts, ends, strict=True)]
    if len(runs) > _MOST_RUNS:
        runs = [*runs[:2], "..", runs[-1]]
    return runs[0] if len(numbers) == 1 else f"{{{','.join(runs)}}}"
