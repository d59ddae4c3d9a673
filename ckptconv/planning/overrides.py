"""Matching `--rule` and `--keep` to layers, and refusing those that match nothing or split a fused group."""

from __future__ import annotations

import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, Fault
from ckptconv.formats.catalog import FORMATS
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import DecoderLayer, decoder_layer, scheme_group
from ckptconv.model.roles import pattern_of
from ckptconv.planning.draft import Why
from ckptconv.planning.recipe import Override
from ckptconv.storage.headers import Tensor


class Guard(NamedTuple):
    """Why a layer is unquantized by default."""

    why: Why
    word: str  # of its name, which a rule must spell out to quantize it all the same


class Overrides:
    def __init__(self, source: Checkpoint, overrides: tuple[Override, ...]) -> None:
        self._source, self._overrides = source, overrides
        self._last_first = [(each, re.compile(fnmatch.translate(each.glob)).match) for each in reversed(overrides)]
        self._in_reach = functools.cache(self._reaching)
        self._matched: set[Override] = set()
        self._held_back: dict[Override, tuple[str, Guard]] = {}
        self._faults: dict[str, Fault] = {}  # one for each pattern of names

    def of(self, layer: Layer, guard: Guard | None) -> Override | None:
        """The last that matches. A stack answers to its own name and to its experts'."""
        winners = {self._winner(layer, piece.name, guard) for piece in layer.linears()} if self._overrides else set()
        winner = next(filter(None, winners), None)
        if winner and (None in winners or any(other and other.format != winner.format for other in winners)):
            self._add(split_group(scheme_group(layer.name), winner, [f"some of {layer.name}"]))
        return winner

    def keeps(self, tensor: str) -> bool:
        module = tensor.removesuffix(".weight")
        return any(override.format is None and match(module) for override, match in self._last_first)

    def refuse(self, override: Override, layer: Layer, objection: str) -> None:
        hint = f"narrow the glob, or add --keep '{pattern_of(layer.name)}'"
        self._add(Fault(Code.BAD_RULE, layer.name, f"{override} cannot apply to {layer.name}: {objection}", hint))

    def faults(self) -> Iterator[Fault]:
        """Ask once every layer has been matched."""
        yield from self._faults.values()
        for override in self._overrides:
            if override not in self._matched:
                yield from self._idle(override)

    def _add(self, fault: Fault) -> None:
        self._faults[pattern_of(fault.subject)] = fault

    def _reaching(self, place: DecoderLayer | None) -> list[tuple[Override, Callable[[str], object]]]:
        """Without those that spell out another decoder layer, of which `--size` makes hundreds."""
        spelled = (decoder_layer(re.split(r"[*?[]", override.glob)[0]) for override, _ in self._last_first)
        return [it for it, own in zip(self._last_first, spelled, strict=True) if None in (place, own) or own == place]

    def _winner(self, layer: Layer, linear: str, guard: Guard | None) -> Override | None:
        winner, place = None, decoder_layer(layer.name)
        is_alike = decoder_layer(linear) == decoder_layer(layer.stored_name) == place
        for override, match in self._in_reach(place if is_alike else None):
            if match(layer.name) or match(linear) or match(layer.stored_name):
                if override.format in FORMATS and guard and guard.word not in re.split("[.*]", override.glob):
                    self._held_back.setdefault(override, (layer.name, guard))
                    continue
                self._matched.add(override)
                winner = winner or override
        return winner

    def _idle(self, override: Override) -> Iterator[Fault]:
        source, glob, is_keep = self._source, override.glob, override.format is None
        if override in self._held_back:
            name, guard = self._held_back[override]
            message = f"{override} matches only layers that stay unquantized, such as {name}: {guard.why.text}"
            hint = f"to quantize it all the same, spell out `{guard.word}` in the glob"
        elif is_keep and any(fnmatch.fnmatchcase(name, glob) for name in _names_of(source.others)):
            return  # a norm, say, which stays unquantized anyway
        elif "lm_head" in glob and source.config.ties_head:
            if is_keep:
                return
            message, hint = f"{override} cannot apply: the head is tied to the embedding", "leave that rule out"
        else:
            patterns = {pattern_of(name) for name in source.layers}
            tails = {f"*.{pattern.rpartition('.')[2]}" for pattern in patterns}
            nearest = difflib.get_close_matches(glob, patterns | tails, n=1)
            message = f"{override} matches no layer"
            hint = f"did you mean '{nearest[0]}'? " if nearest else ""
            hint += "A glob matches a whole layer name, without `.weight`; `ckptconv inspect` lists them"
        yield Fault(Code.BAD_RULE, glob, message, hint)


def _names_of(tensors: list[Tensor]) -> Iterator[str]:
    return (
        name for tensor in tensors for name in (tensor.name.rpartition(".")[0], tensor.name.removesuffix(".weight"))
    )


def split_group(group: str, override: Override, covered: list[str], rest: list[str] | None = None) -> Fault:
    shown = ", ".join(covered[:3]) + (" and more" if len(covered) > 3 else "")
    message = f"{override} splits {group}, which engines load as one: it covers only {shown}"
    if group.endswith("experts"):
        hint = f"cover all of a layer's experts: '{pattern_of(group)}.*'"
    elif rest:
        parent = override.glob.rpartition(".")[0] if "." in override.glob else "*"
        hint = f"add {' '.join(str(override._replace(glob=parent + '.' + name.rpartition('.')[2])) for name in rest)}"
    else:
        hint = "give its other members the same rule"
    return Fault(Code.SPLIT_GROUP, group, message, hint)
