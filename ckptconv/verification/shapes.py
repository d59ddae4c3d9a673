"""Whether each matrix has a size that the config allows."""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, Fault, show_shape
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.model.projections import Cut, Projection, projection_of
from ckptconv.model.roles import pattern_of

Allowed = tuple[set[int], set[int]]  # rows and columns; empty where the config does not say
_ANY: Allowed = set(), set()


def check_shapes(checkpoint: Checkpoint, main: str) -> Iterator[Fault]:
    """`main` names the language model's stack of layers."""
    config, known = checkpoint.config, dict[str, Allowed]()
    for name, layer in checkpoint.layers.items():
        pattern = pattern_of(name)
        if pattern not in known:
            is_own = (name.startswith(f"{main}.") or not decoder_layer(name)) and checkpoint.role(name).kind != "tower"
            known[pattern] = _allowed(config, pattern, layer) if is_own else _ANY
        rows, cols = known[pattern]
        is_short = len(layer.shape) == 3 and expert_of(name) and config.expert_count not in (None, layer.stack)
        if is_short or (rows and layer.shape[-2] not in rows) or (cols and layer.cols not in cols):
            wanted = " by ".join(" or ".join(map(str, sorted(side))) or "any" for side in (rows, cols))
            if len(layer.shape) == 3:
                wanted = f"{config.expert_count} experts of {wanted}"
            message = f"{layer.weight.name} is {show_shape(layer.shape)}, but the config makes it {wanted}"
            hint = "the config and the weights are from different models"
            yield Fault(Code.SHAPE_MISMATCH, layer.weight.name, message, hint)


def _allowed(config: ModelConfig, pattern: str, layer: Layer) -> Allowed:
    parent, _, leaf = pattern.rpartition(".")
    hidden = {config.hidden_size} if config.hidden_size else set()
    if leaf in ("embed_tokens", "lm_head"):
        vocabulary = config.number("vocab_size") or 0
        rows = {vocabulary} if layer.rows < vocabulary else set()  # more rows are padding
        return rows, set() if "word_embed_proj_dim" in config.text else hidden
    if parent.endswith("self_attn"):
        return _attention(config, hidden).get(leaf, _ANY)
    is_routed = parent.endswith(("experts", "experts.*")) and "shared" not in parent
    if parent.endswith(".mlp") or (is_routed and "latent" not in " ".join(config.text)):
        return _feed_forward(config, hidden, projection_of(leaf))
    return _ANY


def _attention(config: ModelConfig, hidden: set[int]) -> dict[str, Allowed]:
    heads, kv_heads, head_dim = config.heads, config.kv_heads, config.head_dim
    if not (heads and kv_heads and head_dim):
        return {}
    if config.number("kv_lora_rank") or "linear_attn_config" in config.text:
        return {"o_proj": (hidden, set()), "q_a_proj": (set(), hidden), "kv_a_proj_with_mqa": (set(), hidden)}
    value_dim = config.number("v_head_dim") or head_dim
    return {
        "q_proj": ({heads * head_dim, 2 * heads * head_dim}, hidden),  # twice, with an output gate
        "k_proj": ({kv_heads * head_dim}, hidden),
        "v_proj": ({kv_heads * value_dim}, hidden),
        "o_proj": (hidden, {heads * value_dim}),
    }


def _feed_forward(config: ModelConfig, hidden: set[int], projection: Projection) -> Allowed:
    keys = [key for key in config.text if "intermediate_size" in key or "ffn" in key]
    varies = any(isinstance(config.text[key], list) for key in keys)
    sizes = set() if varies else set(filter(None, map(config.number, keys)))
    if projection.cut is Cut.HALVES:
        return {2 * size for size in sizes}, hidden
    if projection.part == "down":
        return hidden, sizes
    return (sizes, hidden) if projection.part else _ANY
