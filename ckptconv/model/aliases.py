"""The other names that loaders know a module by.

A config's lists are matched against a loader's own module names, and not the stored ones. A float linear that a skip
list misses is built as a quantized one, with scales that are never filled.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import HEAD_WORDS, TOWER_WORDS, is_common_linear, pattern_of, role_of

_LANGUAGE_MODEL = re.compile(r"^(?:language_model\.model|model)\.(?=layers\.)")


def any_of(modules: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, modules))})"


def aliases(modules: list[str], config: ModelConfig) -> list[str]:
    found = []
    if renamed := config.family.renamed:
        found += [module.replace(*renamed, 1) for module in modules if renamed[0] in module]
    if config.is_multimodal:  # transformers nests the language model anew
        found += [_LANGUAGE_MODEL.sub("model.language_model.", m) for m in modules if _LANGUAGE_MODEL.match(m)]
    return found


def float_patterns(unquantized: list[str], quantized: list[str], config: ModelConfig) -> list[str]:
    """Regexes that find float linears wherever transformers moves them, and that match no quantized one."""
    kinds = {module: role_of(module, config.family).kind for module in unquantized if not expert_of(module)}
    patterns = []
    if "tower" in kinds.values():
        patterns.append(rf"(?:.*[.])?{TOWER_WORDS}(?:[.]|$)")
    leaves = {module.rpartition(".")[2] for module, kind in kinds.items() if kind in ("unknown", "sensitive")}
    leaves -= {module.rpartition(".")[2] for module in quantized}
    if own := sorted(leaf for leaf in leaves if leaf.isidentifier() and not is_common_linear(leaf)):
        patterns.append(rf".*[.]{any_of(own)}$")
    return _sparing(patterns, quantized) + tied_head_patterns(quantized, config)


def tied_head_patterns(quantized: list[str], config: ModelConfig) -> list[str]:
    """A tied head is not stored, so but for the usual `lm_head` its name is not known."""
    if not config.model_type or config.ties_head is False or any(m.startswith("model.layers.") for m in quantized):
        return []
    return _sparing([rf"(?:.*[.])?{HEAD_WORDS}(?=[.]|$)"], quantized)


def _sparing(patterns: list[str], quantized: list[str]) -> list[str]:
    kinds = {pattern_of(module) for module in quantized} if patterns else set()
    return [pattern for pattern in patterns if not any(map(re.compile(pattern).match, kinds))]
