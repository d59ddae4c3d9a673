"""The other names that loaders know a module by.

A config's lists are matched against a loader's own module names, and not the stored ones. A float linear that a skip
list misses is built as a quantized one, with scales that are never filled.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import HEAD_WORDS, TOWER_WORDS, any_of, is_common_linear, pattern_of, role_of

_LANGUAGE_MODEL = re.compile(r"^(?:language_model\.model|model)\.(?=layers\.)")


class LoaderNames(NamedTuple):
    """The `Aliases` of an output with these modules. Only transformers needs the patterns."""

    config: ModelConfig
    quantized: list[str]
    unquantized: list[str]

    def of(self, modules: list[str]) -> list[str]:
        found = []
        if renamed := self.config.family.renamed:
            found += [name.replace(renamed.stored, renamed.loaded, 1) for name in modules if renamed.stored in name]
        if self.config.is_multimodal:  # transformers nests the language model anew
            found += [_LANGUAGE_MODEL.sub("model.language_model.", m) for m in modules if _LANGUAGE_MODEL.match(m)]
        return found

    def head_patterns(self) -> list[str]:
        has_usual_names = any(module.startswith("model.layers.") for module in self.quantized)
        if not self.config.model_type or self.config.ties_head is False or has_usual_names:
            return []
        return self._sparing([rf"(?:.*[.])?{HEAD_WORDS}(?=[.]|$)"])

    def float_patterns(self) -> list[str]:
        family = self.config.family
        kinds = {module: role_of(module, family).kind for module in self.unquantized if not expert_of(module)}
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
