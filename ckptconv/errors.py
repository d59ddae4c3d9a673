"""The errors that ckptconv raises for bad input, as opposed to its own bugs."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable
from typing import NamedTuple

SHOWN_FAULTS = 20


class Fault(NamedTuple):
    """One thing that is wrong. The message names the tensor or file; the hint gives the way out."""

    code: str
    subject: str
    message: str
    hint: str


class CkptconvError(Exception):
    """The job cannot be done as asked. `faults` lists every cause that was found."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        lines = [f"{fault.message}\nhint: {fault.hint}" for fault in self.faults[:SHOWN_FAULTS]]
        if len(self.faults) > SHOWN_FAULTS:
            lines.append(f"... and {len(self.faults) - SHOWN_FAULTS} more")
        return "\n".join(lines)


def refusal(code: str, subject: object, message: str, hint: str) -> CkptconvError:
    """An error with a single cause."""
    return CkptconvError(Fault(code, str(subject), message, hint))


def raise_if_any(faults: Iterable[Fault]) -> None:
    if found := tuple(faults):
        raise CkptconvError(*found)


def require_extra(feature: str, extra: str) -> None:
    """Each extra is one package of the same name."""
    if importlib.util.find_spec(extra) is None:
        hint = f"run `pip install {extra}`, or install ckptconv with its `[{extra}]` extra"
        raise refusal("missing-extra", extra, f"{feature} needs {extra}, which is not installed", hint)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> CkptconvError:
    """A mistyped choice, with the nearest right one."""
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    guess = f"did you mean {nearest[0]}? " if nearest else ""
    return refusal("bad-option", name, f"unknown {kind} {name!r}", f"{guess}Choose from: {', '.join(choices)}")


def show_shape(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape)) or "a scalar"
