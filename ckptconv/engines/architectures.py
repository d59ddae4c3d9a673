"""What each engine makes of each architecture that it implements.

None of it is written by hand. `make engine-data` builds each engine's own model, loads tiny checkpoints into it, and
writes what happened to `data/`, one line for each architecture.
"""

from __future__ import annotations

import functools
import json
import re
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from ckptconv.engines.catalog import ENGINES, Engine
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.model.families import Family
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.roles import INDEX, role_of

DATA = Path(__file__).with_name("data")
EVERY_LINEAR, TIED_HEAD = "every linear", "a stored copy of its tied head"  # what a probe may be about
FLOAT, UNDER_TP, UNDER_EP = "float", "under tp", "under ep"


class ExpertLayout(StrEnum):
    SPLIT = "split"  # experts.0.gate_proj
    NUMBERED = "numbered"  # experts.0.w1
    STACKED = "stacked"  # experts.gate_up_proj, [experts, out, in]
    TRANSPOSED = "transposed"  # the same, [experts, in, out]
    OWN = "own"  # stacked, under its family's own names

    @classmethod
    def of(cls, layer: Layer) -> ExpertLayout:
        if len(layer.shape) == 2:
            return cls.NUMBERED if layer.name.endswith(("w1", "w2", "w3")) else cls.SPLIT
        return cls.OWN if layer.stored_name != layer.name else cls.TRANSPOSED if layer.transposed else cls.STACKED

    @property
    def is_split(self) -> bool:
        return self in (ExpertLayout.SPLIT, ExpertLayout.NUMBERED)


class Failure(StrEnum):
    REFUSES = "refuses"
    MISREADS = "misreads"  # with no error


class Place(NamedTuple):
    """Where an engine puts a stored module. A layer's routed experts are one module."""

    asked: str | None  # the name that it looks up in the quantization config; None if it builds it unquantized anyway
    row: str | None  # the module's key in the data; None if the tiny model had no such module, and `asked` is a guess


def layer_pattern(name: str) -> str:
    """With `*` for the first number, which is the layer's."""
    return INDEX.sub("*", name, count=1)


def module_of(layer: str) -> str:
    expert = expert_of(layer)
    return expert.parent if expert else layer


@dataclass(frozen=True, eq=False)
class Architecture:
    """One line of the data. For one that was not traced, only `renames` and `packed` may be known."""

    architecture: str
    model_type: str | None = None
    renames: list[list[str]] = field(default_factory=list)  # regexes that it applies to the entries of a config's lists
    later_renames: list[list[str]] = field(default_factory=list)  # and those that it applies once its towers are built
    packed: dict[str, list[str]] = field(default_factory=dict)  # a fused linear's last word, and its members'
    packed_otherwise: dict[str, list[str]] = field(default_factory=dict)  # by the engine's name, where that is not so
    modules: dict[str, str | None] = field(default_factory=dict)  # as in `Place`
    modules_under_fp8: dict[str, str | None] = field(default_factory=dict)  # where that dialect makes a difference
    fused: list[list[str]] = field(default_factory=list)  # the modules that it loads into one matrix
    cut_up: list[str] = field(default_factory=list)  # modules that it loads into several linears, if not in float
    # Under tensor parallelism: by "rows" or "cols"; or by rows within "qkv", "uneven" or so many equal parts.
    cuts: dict[str, str | int | None] = field(default_factory=dict)
    expert_leaves: list[str] = field(default_factory=list)  # by which it asks about an expert
    expert_layouts: list[str] = field(default_factory=list)  # those that were tried
    fails: dict[str, dict[str, str]] = field(default_factory=dict)  # by module or layout, then by dialect and format

    @property
    def is_traced(self) -> bool:
        return bool(self.modules)

    def renamed(self, entry: str) -> str:
        for pattern, replacement in self._renames:
            entry = pattern.sub(replacement, entry, count=1)
        return entry

    def past_its_towers(self) -> Architecture:
        return replace(self, renames=self.renames + self.later_renames) if self.later_renames else self

    def members_of(self, asked: str) -> list[str]:
        """The last words that it also looks a fused linear up by."""
        usual = self.packed.get(asked.rpartition(".")[2], [])
        return self.packed_otherwise.get(layer_pattern(asked), usual) if self.packed_otherwise else usual

    def row_of(self, module: str) -> str | None:
        """Releases nest their models in several ways, so a module is also known by the end of its name."""
        pattern = layer_pattern(module)
        if module in self.modules or pattern in self.modules:
            return module if module in self.modules else pattern
        return self._rows_by_tail.get(_tail(pattern))

    def place_of(self, module: str, dialect: type[Dialect]) -> Place:
        row = self.row_of(module)
        if row is None:
            return Place(self._guess(module), None)
        asked = self.modules_under_fp8.get(row, self.modules[row]) if dialect.has_fp8_linears else self.modules[row]
        return Place(asked and _numbered_as(asked, module), row)

    def fused_with(self, module: str) -> tuple[int, str] | None:
        """Equal for the modules that it loads into one matrix."""
        group = self._groups.get(self.row_of(module) or "")
        return None if group is None else (group, _numbered_as("*", module))

    def failure(self, subject: str | None, probe: str) -> Failure | None:
        """What it did when that row, or that layout of experts, was in the format of the probe."""
        found = self.fails.get(subject or "", {}).get(probe)
        return Failure(found) if found else None

    def _guess(self, module: str) -> str:
        """Beside a sibling that was traced, and fused as its class or most engines would."""
        parent, dot, leaf = module.rpartition(".")
        leaf = next((fused for fused, members in self.packed.items() if leaf in members), fused_name(leaf))
        if sibling := self._parents.get(_tail(layer_pattern(f"{parent}.x"))):
            return f"{_numbered_as(sibling, module)}.{leaf}"
        return self.renamed(module).rpartition(".")[0] + dot + leaf

    @functools.cached_property
    def _renames(self) -> list[tuple[re.Pattern[str], str]]:
        return [(re.compile(pattern), replacement) for pattern, replacement in self.renames]

    @functools.cached_property
    def _groups(self) -> dict[str, int]:
        return {row: number for number, rows in enumerate(self.fused) for row in rows}

    @functools.cached_property
    def _rows_by_tail(self) -> dict[tuple[bool, str], str | None]:
        rows: dict[tuple[bool, str], str | None] = {}
        for row in self.modules:
            rows[_tail(row)] = None if _tail(row) in rows else row
        return rows

    @functools.cached_property
    def _parents(self) -> dict[tuple[bool, str], str]:
        pairs = ((row.rpartition(".")[0], asked.rpartition(".")[0]) for row, asked in self.modules.items() if asked)
        return {_tail(f"{stored}.x"): asked for stored, asked in pairs if "*" in stored}


@functools.lru_cache(maxsize=4096)
def _tail(pattern: str) -> tuple[bool, str]:
    """Whether it is a tower's, and its name within its layer or, outside the layers, its last word."""
    _, star, within = pattern.partition("*")
    return role_of(pattern, Family()).kind == "tower", within if star else pattern.rpartition(".")[2]


def _numbered_as(pattern: str, module: str) -> str:
    number = INDEX.search(module)
    return pattern.replace("*", number[0]) if number else pattern


def architecture_in(engine: Engine, config: ModelConfig) -> Architecture | None:
    """None if the engine has no code of its own for this model, or if there is no data on the engine."""
    if config.architectures:
        found = (_first(engine.name, "architecture", name) for name in config.architectures)
        return next(filter(None, found), None)
    return _first(engine.name, "model_type", config.model_type)


def architectures_of(config: ModelConfig, *, servers_only: bool = False) -> list[Architecture]:
    engines = (engine for engine in ENGINES.values() if engine.is_server or not servers_only)
    return list(filter(None, (architecture_in(engine, config) for engine in engines)))


@functools.lru_cache(maxsize=256)
def _first(engine: str, key: str, value: str) -> Architecture | None:
    path, wanted = DATA / f"{engine}.jsonl", f'"{key}":{json.dumps(value)}'
    lines = path.read_text().splitlines() if path.exists() else []
    return next((Architecture(**json.loads(line)) for line in lines if wanted in line), None)
