"""How each engine reads a config's skip list and targets, and so what it builds a module as.

A float linear that is built as a quantized one gets scales that are never filled, and raises no error.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import cache, cached_property
from types import MappingProxyType

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.architectures import Architecture, Place, architecture_in, module_of
from ckptconv.engines.catalog import SGLANG, TOKENSPEED, TRANSFORMERS, VLLM, VLLM_ASCEND, Engine
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.fp8 import SKIP_KEYS, Fp8
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.formats.w4afp8 import W4afp8
from ckptconv.model.config import names, section, word
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import HEAD_LEAVES, is_lookup_table
from ckptconv.storage.jsonfile import Json

_USUAL_LEAVES = ["gate_proj", "up_proj", "down_proj"]
_SGLANG_PACKED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_SGLANG_LATENTS = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}


class Built(Enum):
    FLOAT = auto()
    QUANTIZED = auto()
    MIXED = auto()  # it raises: the members of one matrix are listed differently
    UNLISTED = auto()  # it raises: no target matches


class Kind(Enum):
    LINEAR = auto()
    EXPERTS = auto()
    HEAD = auto()


def runs_of(name: str) -> set[str]:
    """Every run of its dotted words."""
    words = name.split(".")
    return {".".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1)}


def _ends_of(name: str) -> set[str]:
    words = name.split(".")
    return {".".join(words[start:]) for start in range(len(words))}


def _alone(name: str) -> set[str]:
    return {name}


class _Entries:
    """Names, and regexes after `re:`. `forms` gives the parts of a name that an entry may equal."""

    def __init__(self, entries: Iterable[str], forms: Callable[[str], set[str]] = _alone, *, regexes: bool = True):
        self.order = {entry: at for at, entry in enumerate(dict.fromkeys(entries))}
        self._forms = forms
        marked = (entry for entry in self.order if regexes and entry.startswith("re:"))
        self._regexes = [(entry, pattern) for entry in marked if (pattern := _compiled(entry[3:]))]

    def first(self, name: str, stored: str | None = None) -> str | None:
        """A regex may also match by the `stored` name."""
        found = [form for form in self._forms(name) if form in self.order]
        found += [entry for entry, regex in self._regexes if regex.match(name) or (stored and regex.match(stored))]
        return min(found, key=self.order.__getitem__, default=None)

    def __contains__(self, name: str) -> bool:
        return self.first(name) is not None


def _compiled(pattern: str) -> re.Pattern[str] | None:
    try:
        return re.compile(pattern)
    except re.error:
        return None


def _agreed(answers: Iterable[Built | Json]) -> Built | Json:
    first, *others = answers
    return first if all(other == first for other in others) else Built.MIXED


def _skipped(is_listed: bool) -> Built:
    return Built.FLOAT if is_listed else Built.QUANTIZED


class Reading:
    """One engine's reading of one config."""

    _always_packed: Mapping[str, list[str]] = MappingProxyType({})  # in any model

    def __init__(self, settings: Json, architecture: Architecture) -> None:
        self._settings, self._architecture = settings, architecture

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json | None:
        """Under compressed-tensors, a quantized module has its entry of `config_groups`."""
        raise NotImplementedError

    def _members(self, asked: str) -> list[str]:
        leaf = asked.rpartition(".")[2]
        members = self._architecture.members_of(asked) or self._always_packed.get(leaf, [])
        return [asked.replace(leaf, member) for member in members]


class _VllmFp8(Reading):
    """Whole names only."""

    @cached_property
    def _listed(self) -> _Entries:
        entries = next(filter(None, (names(self._settings, key) for key in reversed(SKIP_KEYS))), [])
        return _Entries(map(self._architecture.renamed, entries), self._forms, regexes=False)

    _forms = staticmethod(_alone)

    @cached_property
    def _about_experts(self) -> str:
        return "\n".join(entry for entry in self._listed.order if "experts" in entry)

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        if kind is Kind.HEAD or asked in self._listed:
            return Built.FLOAT
        if members := self._members(asked):
            return _agreed(_skipped(member in self._listed) for member in members)
        return _skipped("experts" in asked and asked in self._about_experts)


class _AscendFp8(_VllmFp8):
    """The end of a name will do."""

    _forms = staticmethod(_ends_of)


class _SglangFp8(_VllmFp8):
    """Any run of a name's words will do, with or without `model.` before it."""

    @cached_property
    def _listed(self) -> _Entries:
        key = next((key for key in reversed(SKIP_KEYS) if key in self._settings), SKIP_KEYS[0])
        bare = [entry.removeprefix("model.") for entry in names(self._settings, key)]
        entries = (self._architecture.renamed(each) for entry in bare for each in (entry, f"model.{entry}"))
        return _Entries((entry.rstrip(".") for entry in entries), runs_of, regexes=False)

    _always_packed = _SGLANG_PACKED


class _TokenSpeedFp8(Reading):
    """Whole names and regexes. It asks about routed experts by the block that holds them."""

    @cached_property
    def _listed(self) -> _Entries:
        return _Entries(next(filter(None, (names(self._settings, key) for key in SKIP_KEYS)), []))

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        spellings = [asked.removesuffix(".experts")] if kind is Kind.EXPERTS else [asked, stored]
        return _skipped(kind is Kind.HEAD or any(name in self._listed for name in spellings))


class _CompressedTensors(Reading):
    """As the library itself, and so transformers, has it: whole names and regexes, and then the class."""

    _ignored_forms = staticmethod(_alone)

    def _entry(self, entry: str) -> str:
        return self._architecture.renamed(entry)

    @cached_property
    def _ignored(self) -> _Entries:
        return _Entries(map(self._entry, names(self._settings, "ignore")), self._ignored_forms)

    @cached_property
    def _groups(self) -> dict[str, Json]:
        groups = section(self._settings, "config_groups")
        found = (section(groups, name) for name in groups)
        return {self._entry(target): group for group in found for target in names(group, "targets")}

    @cached_property
    def _targets(self) -> _Entries:
        return _Entries(self._groups)

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json | None:
        if kind is Kind.EXPERTS:
            return None  # it goes by their tensors
        if asked in self._ignored:
            return Built.FLOAT
        return self._groups.get(self._targets.first(asked) or "Linear", Built.FLOAT)

    def _first_expert(self, asked: str) -> list[str]:
        return [f"{asked}.0.{leaf}" for leaf in self._architecture.expert_leaves or _USUAL_LEAVES]

    def _by_members(self, asked: str, stored: str | None = None) -> str | None:
        found = [self._targets.first(member, stored) for member in self._members(asked)]
        return found[0] if found and all(found) else None


class _VllmCompressedTensors(_CompressedTensors):
    """It also rewrites the names within a regex, which comes to matching the stored name."""

    def _entry(self, entry: str) -> str:
        return super()._entry(entry) if "." in entry and not entry.startswith("re:") else entry

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        if kind is Kind.EXPERTS:
            return _agreed(
                self._one(name, stored + name.removeprefix(asked), kind) for name in self._first_expert(asked)
            )
        return self._one(asked, stored, kind)

    def _one(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        spellings = [asked, *self._members(asked)]
        rewritten = stored if self._architecture.renamed(stored) in spellings else None
        if asked in self._ignored:
            return Built.FLOAT
        listed = {name in self._ignored for name in spellings[1:]}
        if self._ignored.first("", rewritten) and rewritten not in spellings:
            listed = {True}
        if True in listed:
            return Built.FLOAT if len(listed) == 1 else Built.MIXED
        target = self._targets.first(asked, rewritten if len(spellings) == 1 else None)
        by_class = "ParallelLMHead" if kind is Kind.HEAD else "Linear"
        return self._groups.get(target or self._by_members(asked, rewritten) or by_class, Built.FLOAT)


class _AscendCompressedTensors(_VllmCompressedTensors):
    def _entry(self, entry: str) -> str:
        return self._architecture.renamed(entry)

    def _first_expert(self, asked: str) -> list[str]:
        return [f"{asked}.0.gate_proj"]

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        return Built.FLOAT if kind is Kind.HEAD else super().built(asked, asked, kind)


class _SglangCompressedTensors(_CompressedTensors):
    """The end of a name will do in the skip list. The class comes before a fused linear's members."""

    _ignored_forms = staticmethod(_ends_of)
    _always_packed = _SGLANG_PACKED

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        if kind is Kind.EXPERTS:
            return _agreed(self.built(name, stored, Kind.LINEAR) for name in self._first_expert(asked))
        if asked in self._ignored:
            return Built.FLOAT
        members = self._members(asked)
        listed = {member in self._ignored or f"{member}.linear" in self._ignored for member in members}
        if True in listed:
            return Built.FLOAT if len(listed) == 1 else Built.MIXED
        if kind is Kind.HEAD:
            return self._groups.get(self._targets.first(asked) or "", Built.FLOAT)
        by_class = "Linear" if "Linear" in self._groups else None
        return self._groups.get(self._targets.first(asked) or by_class or self._by_members(asked) or "", Built.UNLISTED)


class _SglangW4afp8(Reading):
    """It reads no skip list."""

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        return _skipped(kind is Kind.HEAD)


class _VllmModelOpt(Reading):
    """Any part of a name will do in the skip list, or a glob. A mixed config also lists the quantized layers."""

    @cached_property
    def _excluded(self) -> list[str]:
        entries = names(self._settings, "ignore") or names(self._settings, "exclude_modules")
        return [self._architecture.renamed(entry) for entry in entries]

    @cached_property
    def _globs(self) -> re.Pattern[str]:
        return re.compile("|".join(fnmatch.translate(entry) for entry in self._excluded if "*" in entry) or "(?!)")

    @cached_property
    def _quantized(self) -> set[str] | None:
        """With the modules that hold them, since routed experts are looked up so."""
        entries = [self._architecture.renamed(entry) for entry in section(self._settings, "quantized_layers")]
        return {*entries, *map(module_of, entries)} or None

    def _is_excluded(self, name: str, kind: Kind) -> bool:
        return any(entry in name for entry in self._excluded) or bool(self._globs.match(name))

    def built(self, asked: str, stored: str, kind: Kind) -> Built | Json:
        members = self._members(asked)
        listed = {self._is_excluded(member, kind) for member in members}
        if self._is_excluded(asked, kind) or listed == {True}:
            return Built.FLOAT
        if len(listed) > 1:
            return Built.MIXED
        return _skipped(self._quantized is not None and self._quantized.isdisjoint([asked, *members]))


class _SglangModelOpt(_VllmModelOpt):
    """Whole words, or a glob. An entry for one of MLA's projections counts for that of every layer."""

    _always_packed = _SGLANG_PACKED

    @cached_property
    def _entries(self) -> set[str]:
        return {*self._excluded, *(entry.removeprefix("language_model.") for entry in self._excluded)}

    @cached_property
    def _latents(self) -> set[str]:
        return {entry.rpartition(".")[2] for entry in self._excluded} & _SGLANG_LATENTS

    def _is_excluded(self, name: str, kind: Kind) -> bool:
        forms = {name, name.removeprefix("language_model."), *name.split(".")}
        is_named = not self._entries.isdisjoint(forms if kind is Kind.EXPERTS else runs_of(name))
        is_latent = any(leaf in name.rpartition(".")[2] for leaf in self._latents)
        return is_named or is_latent or any(map(self._globs.match, forms))


READINGS: dict[tuple[Engine, type[Dialect]], type[Reading]] = {
    (VLLM, Fp8): _VllmFp8,
    (VLLM, CompressedTensors): _VllmCompressedTensors,
    (SGLANG, Fp8): _SglangFp8,
    (SGLANG, CompressedTensors): _SglangCompressedTensors,
    (VLLM, W4afp8): _VllmFp8,
    (SGLANG, W4afp8): _SglangW4afp8,
    (VLLM, ModelOpt): _VllmModelOpt,
    (SGLANG, ModelOpt): _SglangModelOpt,
    (VLLM_ASCEND, Fp8): _AscendFp8,
    (VLLM_ASCEND, CompressedTensors): _AscendCompressedTensors,
    (TOKENSPEED, Fp8): _TokenSpeedFp8,
    (TRANSFORMERS, CompressedTensors): _CompressedTensors,
}


class EngineView:
    """One engine's view of one model: where it puts each layer, and what the config makes it build there."""

    def __init__(self, engine: Engine, model: Checkpoint, dialect: type[Dialect], settings: Json) -> None:
        self._model, self._dialect = model, dialect
        self.architecture = architecture_in(engine, model.config)
        self._known = self.architecture or Architecture("")
        # Other methods that share the fp8 dialect's tensors have readers of their own.
        is_usual = dialect is not Fp8 or word(settings.get("quant_method")) == "fp8"
        reading = READINGS.get((engine, dialect)) if is_usual and settings else None
        self._reading = reading(settings, self._known.past_its_towers()) if reading else None
        self._reading_for_towers = reading(settings, self._known) if reading else None
        self.place, self.built = cache(self._place), cache(self._built)

    def _place(self, layer: str) -> Place:
        if self._model.is_mtp(layer):  # a draft model, with names of its own, loads these
            return Place(layer, None)
        return self._known.place_of(module_of(layer), self._dialect)

    def _built(self, layer: str) -> Built | Json | None:
        """None where the config has no say, or where it is not known how the engine asks."""
        (asked, row), role = self.place(layer), self._model.role(layer).kind
        if is_lookup_table(layer):  # a tied head may hold the same weights, and is asked about by its own name
            return None
        reading = self._reading_for_towers if role == "tower" else self._reading
        if not reading or asked is None or (row is None and (role != "linear" or self._model.is_mtp(layer))):
            return None
        kind = Kind.EXPERTS if expert_of(layer) else Kind.HEAD if layer.endswith(HEAD_LEAVES) else Kind.LINEAR
        return reading.built(asked, module_of(layer), kind)
