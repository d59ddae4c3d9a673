"""What a layer lacks, going by the other layers and by the rest of itself."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from ckptconv.model.config import ModelConfig

Layers = dict[int, set[str]]  # the names of the modules within each layer
Lacking = dict[tuple[int, str], str]  # a layer and a name within it, and why that is expected

NORMS = ("input_layernorm", "post_attention_layernorm")
_ALIKE_IN_EACH_LAYER = (*NORMS, "q_norm", "k_norm", "gate", "experts", "e_score_correction_bias")
_BLOCKS = {"self_attn", "mlp", "block_sparse_moe"}
# A block that holds only these linears lacks the one that would take their output.
_OUTPUT_OF = {
    frozenset({"gate_proj", "up_proj"}): "down_proj",
    frozenset({"gate_up_proj"}): "down_proj",
    frozenset({"q_proj", "k_proj", "v_proj"}): "o_proj",
    frozenset({"qkv_proj"}): "o_proj",
}
# With any of these in the config, layers differ from each other by design.
_VARIED = (
    *("swa_", "global_", "num_global", "per_layer"),
    *("block_configs", "num_kv_shared", "attention_k_eq_v", "use_double_wide"),
)
_IN_OTHER_LAYERS = "other layers have it"


def has_uniform_layers(config: ModelConfig) -> bool:
    keys = (key for key, value in config.text.items() if value)
    return not (
        config.family.varied_layers or any(key.startswith(_VARIED) or key.endswith("_per_layer") for key in keys)
    )


def gaps_in(layers: Layers, config: ModelConfig, is_linear: Callable[[str], bool]) -> Lacking:
    lacking = _absent_outputs(layers) | _norms_with_no_block(layers)
    if has_uniform_layers(config):
        lacking |= _absent_blocks(layers) | _odd_ones_out(layers, is_linear)
    return lacking


def _shortfalls(members: dict[int, frozenset[str]]) -> Iterator[tuple[int, frozenset[str], bool]]:
    """Each member that has only part of what another has: what it lacks, and whether it is the only one like it."""
    counts = Counter(members.values())
    for number, held in members.items():
        if fuller := [other for other in counts if other > held]:
            yield number, min(fuller, key=len) - held, counts[held] == 1


def _odd_ones_out(layers: Layers, is_linear: Callable[[str], bool]) -> Lacking:
    by_parent: dict[str, dict[int, frozenset[str]]] = {}
    for number, names in layers.items():
        for name in names:
            module = name.removesuffix(".bias")
            parent, _, leaf = module.rpartition(".")
            if leaf in _ALIKE_IN_EACH_LAYER or is_linear(module):
                own = by_parent.setdefault(parent, {})
                own[number] = own.get(number, frozenset()) | {name}
    lacking: Lacking = {}
    for number, absent, is_alone in itertools.chain.from_iterable(map(_shortfalls, by_parent.values())):
        # By design, several layers may lack a norm or a bias, or use the keys and values of an earlier one.
        matrices = {name.rpartition(".")[2] for name in absent if is_linear(name) or name.endswith("experts")}
        if is_alone or matrices not in (set(), {"k_proj", "v_proj"}):
            lacking |= {(number, name): _IN_OTHER_LAYERS for name in absent}
    return lacking


def _absent_blocks(layers: Layers) -> Lacking:
    children = {number: frozenset(name.partition(".")[0] for name in names) for number, names in layers.items()}
    return {
        (number, name): _IN_OTHER_LAYERS for number, absent, _ in _shortfalls(children) for name in absent & _BLOCKS
    }


def _absent_outputs(layers: Layers) -> Lacking:
    """Found even if every layer lacks them."""
    lacking: Lacking = {}
    for (number, names), block in itertools.product(layers.items(), ("self_attn", "mlp")):
        held = {name.split(".")[1] for name in names if name.startswith(f"{block}.") and "norm" not in name}
        if output := _OUTPUT_OF.get(frozenset(held)):
            lacking[number, f"{block}.{output}"] = f"the rest of {block} is there"
    return lacking


def _norms_with_no_block(layers: Layers) -> Lacking:
    """A layer with a norm for its attention and one for its MLP, and only one of the two."""
    lacking: Lacking = {}
    for number, names in layers.items():
        blocks = {name.partition(".")[0] for name in names if "norm" not in name.partition(".")[0]}
        if len(blocks) < len(NORMS) and names.issuperset(NORMS):
            has_attention = any("attn" in block or "attention" in block for block in blocks)
            lacking[number, "mlp" if has_attention else "self_attn"] = "the layer has a norm for it"
    return lacking
