"""Where two JSON objects differ."""

from __future__ import annotations

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from ckptconv.storage.jsonfile import Json


class _Unset(Enum):
    ABSENT = "absent"
    NULL = "null"

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return self.value


ABSENT, NULL = _Unset.ABSENT, _Unset.NULL


class Difference(NamedTuple):
    key: str  # dotted
    found: Any
    wanted: Any

    def told(self, file: str) -> str:
        found, wanted = f"{self.found!r:.40}", f"{self.wanted!r:.40}"
        if found == wanted:  # they differ further on
            return f"`{self.key}` in {file} is not the source's"
        return f"`{self.key}` is {found} in {file}, but {wanted} in the source's"


def differences(found: Json, wanted: Json, prefix: str = "") -> Iterator[Difference]:
    """A null counts as absent."""
    for key in {**wanted, **found}:
        ours, theirs = (ABSENT if side.get(key) is None else side[key] for side in (found, wanted))
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from differences(ours, theirs, f"{prefix}{key}.")
        elif ours != theirs and repr(ours) != repr(theirs):  # by its repr, NaN equals itself
            yield Difference(prefix + key, ours, theirs)
