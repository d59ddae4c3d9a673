"""The other names that loaders know a module by.

A config's lists are matched against a loader's own module names, and not the stored ones. A float linear that a skip
list misses is built as a quantized one, with scales that are never filled.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ckptconv.engines.architectures import Architecture, architectures_of, module_of
from ckptconv.engines.matching import runs_of
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Dialect
from ckptconv.model.config import ModelConfig
from ckptconv.model.roles import HEAD_WORDS, TOWER_WORDS, any_of, is_common_linear, pattern_of, role_of

_LANGUAGE_MODEL = re.compile(r"^(?:language_model\.model|model)\.(?=layers\.)")


@dataclass(frozen=True)
class LoaderNames:
    """The `Aliases` of an output with these modules. Only transformers needs the patterns."""

    config: ModelConfig
    dialect: type[Dialect]
    quantized: list[str]
    unquantized: list[str]

    def of(self, modules: list[str]) -> list[str]:
        found = []
        if renamed := self.config.family.renamed:
            found += [name.replace(renamed.stored, renamed.loaded, 1) for name in modules if renamed.stored in name]
        if self.config.is_multimodal:  # transformers nests the language model anew
            found += [_LANGUAGE_MODEL.sub("model.language_model.", m) for m in modules if _LANGUAGE_MODEL.match(m)]
        own = {module_of(module) for module in modules}
        found += [name for module in sorted(own) for each in self._architectures for name in self._names(module, each)]
        taken = set().union(*(self._reach[module] for module in self._reach.keys() - own))
        return sorted(name for name in set(found).difference(modules) if name.removeprefix("model.") not in taken)

    @cached_property
    def _architectures(self) -> list[Architecture]:
        return architectures_of(self.config)

    def _names(self, module: str, architecture: Architecture) -> Iterator[str]:
        asked, row = architecture.place_of(module, self.dialect)
        if row is None or not asked:
            return
        members = architecture.members_of(asked)
        usual = [asked, *(f"{asked.rpartition('.')[0]}.{member}" for member in members)]
        if architecture.renamed(module) not in usual:
            # An engine may rewrite the start of an entry, and not that of its own names.
            ends = (asked.split(".", count)[-1] for count in range(asked.count(".")))
            yield next((name for name in ends if architecture.renamed(name) == name), asked)
        if module.endswith("experts") and self.dialect is CompressedTensors:
            yield from (f"{asked}.0.{leaf}" for leaf in architecture.expert_leaves)

    @cached_property
    def _reach(self) -> dict[str, set[str]]:
        """For each quantized module, the entries that some engine would take to mean it."""
        reach = {}
        for module in {module_of(name) for name in self.quantized}:
            asked = {each.place_of(module, self.dialect).asked or module for each in self._architectures}
            reach[module] = set().union(*map(runs_of, asked))
        return reach

    def head_patterns(self) -> list[str]:
        has_usual_names = any(module.startswith("model.layers.") for module in self.quantized)
        if not self.config.model_type or self.config.ties_head is False or has_usual_names:
            return []
        return self._sparing([rf"(?:.*[.])?{HEAD_WORDS}(?=[.]|$)"])

    def float_patterns(self) -> list[str]:
        family = self.config.family
        dense = (module for module in self.unquantized if not module_of(module).endswith("experts"))
        kinds = {module: role_of(module, family).kind for module in dense}
        patterns = []
        if "tower" in kinds.values():
            patterns.append(rf"(?:.*[.])?{TOWER_WORDS}(?:[.]|$)")
        leaves = {module.rpartition(".")[2] for module, kind in kinds.items() if kind in ("unknown", "sensitive")}
        leaves -= {module.rpartition(".")[2] for module in self.quantized}
        if own := sorted(leaf for leaf in leaves if leaf.isidentifier() and not is_common_linear(leaf)):
            patterns.append(rf".*[.]{any_of(own)}$")
        return self._sparing(patterns)

    def _sparing(self, patterns: list[str]) -> list[str]:
        """Those that match no quantized module."""
        kinds = {pattern_of(module) for module in self.quantized} if patterns else set()
        return [pattern for pattern in patterns if not any(map(re.compile(pattern).match, kinds))]
