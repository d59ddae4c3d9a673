"""What a matrix is for, from its module's name."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ckptconv.model.families import Family
from ckptconv.model.projections import Use, leaves_used_as

Kind = Literal["linear", "embedding", "head", "router", "tower", "sensitive", "conv1d", "unknown"]

_LINEARS, _ATTENTION_LINEARS = leaves_used_as(Use.LINEAR), leaves_used_as(Use.LINEAR_IN_ATTENTION)
_SENSITIVE = "|".join(sorted(leaves_used_as(Use.SENSITIVE)))
_TABLES = frozenset(
    """embed embed_in embed_tokens embed_positions tok_embeddings word_embeddings position_embeddings
    token_type_embeddings wte wpe shared relative_attention_bias""".split()  # noqa: SIM905
)
TOWER_WORDS = (
    r"(visual\w*|vision\w*|\w+_tower|\w*projector|audio_\w+|mlp1|merger|vpm|resampler|embed_(?:vision|audio)"
    r"|sam_model|perception|\w+_tokenizer_encoder)"
)
HEAD_WORDS = (
    r"(\w*lm_heads?|head|embed_out|proj_out|output_(?:layer|projection)|score|classifier|pooler|cls|qa_outputs|^output$"
    r"|\w*predictions|ctc_head)"
)
HEAD_LEAVES = ("lm_head", "embed_out")  # the heads that engines build as their `lm_head`
# Each pattern matches whole components of a name; the first that matches decides.
_PATTERNS: dict[Kind, str] = {
    "embedding": r"(\w*embed(?:dings?)?(?:_tokens\w*|_positions|_in)?|wte|wpe|shared|relative_attention_bias)"
    r"(?:\.shard_\d+)?$",
    "tower": TOWER_WORDS,
    "head": HEAD_WORDS,
    "router": r"(gate$|gate(?=\.wg)|router|shared_expert_gate)",
    "sensitive": rf"({_SENSITIVE}|compressor|mtp\.fc|DenseReluDense\.wo)",
}
_COMPILED = {kind: re.compile(rf"(?:^|\.){pattern}(?:\.|$)") for kind, pattern in _PATTERNS.items()}
INDEX = re.compile(r"(?<=\.)([0-9]{1,9})(?=\.|$)")


class Role(NamedTuple):
    kind: Kind
    word: str  # the part of the name that told


def pattern_of(name: str) -> str:
    """`model.layers.3.mlp.experts.7.w1` is `model.layers.*.mlp.experts.*.w1`."""
    return INDEX.sub("*", name)


def any_of(modules: Iterable[str]) -> str:
    """A regex for these names."""
    return f"(?:{'|'.join(map(re.escape, modules))})"


def role_of(module: str, family: Family) -> Role:
    return _role(pattern_of(module), family)


@functools.lru_cache(maxsize=4096)
def _role(pattern: str, family: Family) -> Role:
    for kind, compiled in _COMPILED.items():
        if match := compiled.search(pattern):
            return Role(kind, match[1])
    parent, _, leaf = pattern.rpartition(".")
    if family.conv1d:
        return Role("conv1d", leaf)
    in_attention = "attn" in parent or "attention" in parent
    known = leaf in _LINEARS or leaf in family.linears or (leaf in _ATTENTION_LINEARS and in_attention)
    return Role("linear" if known else "unknown", leaf)


def is_in_tower(module: str) -> bool:
    """Whatever its role there."""
    return _COMPILED["tower"].search(module) is not None


def is_common_linear(leaf: str) -> bool:
    return leaf in _LINEARS or leaf in _ATTENTION_LINEARS


def is_lookup_table(module: str) -> bool:
    """Other modules with `embed` in their names, such as a patch embedding, may be linears."""
    return module.rpartition(".")[2] in _TABLES


def is_learned(tensor: str) -> bool:
    """Weights and biases must be finite. Other tensors, such as masks and clipping bounds, may hold infinity."""
    return tensor.endswith(("weight", "_proj", "_proj.bias", "_bias")) and not tensor.endswith("masked_bias")
