"""Whether the whole model is there, at the sizes that its config gives."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.pairing import part_of
from ckptconv.errors import Fault, show_shape
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.model.roles import pattern_of
from ckptconv.storage.headers import Tensor

_WHOLE_MODEL = "get the whole checkpoint, or convert it again from its source"
_MOST_LISTED = 100
_NORMS = ("input_layernorm", "post_attention_layernorm")
# With any of these in the config, layers differ from each other by design.
_VARIED = (
    "swa_",
    "global_",
    "num_global",
    "per_layer",
    "block_configs",
    "num_kv_shared",
    "attention_k_eq_v",
    "use_double_wide",
)


def check_completeness(checkpoint: Checkpoint) -> Iterator[Fault]:
    if checkpoint.folder.only or (checkpoint.shards.faults and not checkpoint.shards.index_name):
        return  # one file, or a bad shard of unknown content: absence proves nothing
    config, suffixes = checkpoint.config, checkpoint.dialect.suffixes
    modules = set(checkpoint.layers) | {tensor.name.removesuffix(".weight") for tensor in checkpoint.others}
    if checkpoint.faults:  # what is there but damaged is already reported
        names = checkpoint.tensors.keys() | checkpoint.shards.unreadable
        modules |= {part[0] if (part := part_of(Tensor(name, "", ()), suffixes)) else name for name in names}
    experts: dict[str, dict[int, set[str]]] = {}
    stacks: dict[str, dict[int, set[str]]] = {}
    for name in modules:
        expert = expert_of(name)
        if expert and expert.number is not None:
            experts.setdefault(expert.parent, {}).setdefault(expert.number, set()).add(expert.leaf)
        elif place := decoder_layer(name):
            stacks.setdefault(place[0], {}).setdefault(place[1], set()).add(
                name.removeprefix(f"{place[0]}.{place[1]}.")
            )
    for parent in experts:
        if place := decoder_layer(f"{parent}."):
            stacks.setdefault(place[0], {}).setdefault(place[1], set()).add(
                parent.removeprefix(f"{place[0]}.{place[1]}.")
            )
    text = [
        stack
        for stack in stacks
        if checkpoint.role(f"{stack}.0.x").kind != "tower" and not checkpoint.is_mtp(f"{stack}.0.x")
    ]
    main = text[0] if len(text) == 1 else None
    is_varied = any(key.startswith(_VARIED) and value for key, value in config.text.items())
    for stack, layers in sorted(stacks.items()):
        yield from _layers(checkpoint, stack, layers, is_main=stack == main)
        if not is_varied:
            yield from _odd_ones_out(checkpoint, stack, layers)
    for parent, members in sorted(experts.items()):
        yield from _experts(config, parent, members)
    yield from _ends(checkpoint, modules, main, stacks)
    if main and not is_varied:
        yield from _shapes(checkpoint, main)


def _absent(present: dict[int, set[str]], count: int) -> Iterator[int]:
    return itertools.islice((number for number in range(count) if number not in present), _MOST_LISTED)


def _layers(checkpoint: Checkpoint, stack: str, layers: dict[int, set[str]], *, is_main: bool) -> Iterator[Fault]:
    declared = checkpoint.config.layer_count if is_main else None
    for number in _absent(layers, declared or max(layers)) if declared or not stack.startswith("mtp") else ():
        yield Fault("missing-layer", f"{stack}.{number}", f"{stack}.{number} has no tensors", _WHOLE_MODEL)
    if (
        declared
        and checkpoint.config.number("num_nextn_predict_layers")
        and not any(map(checkpoint.is_mtp, checkpoint.layers))
    ):
        yield Fault(
            "missing-mtp",
            f"{stack}.{declared}",
            "the config declares an MTP layer, but none is stored",
            "speculative decoding needs it",
        )


def _odd_ones_out(checkpoint: Checkpoint, stack: str, layers: dict[int, set[str]]) -> Iterator[Fault]:
    """A module that alone of its kind lacks a linear, norm or bias."""
    kinds: dict[str, dict[int, frozenset[str]]] = {}
    for number, names in layers.items():
        for name in () if checkpoint.is_mtp(f"{stack}.{number}.") else names:
            module = name.removesuffix(".bias")
            parent, _, leaf = module.rpartition(".")
            is_routing = leaf in ("gate", "experts") or leaf == "e_score_correction_bias"
            if (
                leaf in _NORMS
                or leaf in ("q_norm", "k_norm")
                or is_routing
                or checkpoint.role(f"{stack}.0.{module}").kind == "linear"
            ):
                own = kinds.setdefault(parent, {})
                own[number] = own.get(number, frozenset()) | {name}
    for members in kinds.values():
        counts = Counter(members.values())
        for number, held in sorted(members.items()):
            fuller = [other for other in counts if other > held]
            if counts[held] == 1 and fuller:
                for name in sorted(min(fuller, key=len) - held):
                    full = f"{stack}.{number}.{name}"
                    yield Fault(
                        "missing-tensor", full, f"{full} is absent, though the other layers have it", _WHOLE_MODEL
                    )


def _experts(config: ModelConfig, parent: str, members: dict[int, set[str]]) -> Iterator[Fault]:
    for number in _absent(members, config.expert_count or max(members)):
        yield Fault("missing-expert", f"{parent}.{number}", f"{parent}.{number} has no tensors", _WHOLE_MODEL)
    leaves = set().union(*members.values())
    for number, own in members.items():
        for leaf in sorted(leaves - own):
            yield Fault(
                "missing-expert", f"{parent}.{number}.{leaf}", f"{parent}.{number}.{leaf} is absent", _WHOLE_MODEL
            )


def _ends(
    checkpoint: Checkpoint, modules: set[str], main: str | None, stacks: dict[str, dict[int, set[str]]]
) -> Iterator[Fault]:
    config = checkpoint.config
    if not (config.number("vocab_size") and "ForCausalLM" in str(config.raw.get("architectures"))):
        return
    outside = [name for name in modules if "experts." not in name and not decoder_layer(name)]
    kinds = {checkpoint.role(name).kind for name in outside}
    has_norms = main and any(_NORMS[0] in names for names in stacks[main].values())
    absent = {
        "embed_tokens": "embedding" not in kinds and not (config.ties_head and "head" in kinds),
        "lm_head": "head" not in kinds and config.ties_head is False,
        "the final norm": has_norms and not any("norm" in name or "ln_f" in name for name in outside),
    }
    yield from (
        Fault("missing-tensor", name, f"{name} is absent", _WHOLE_MODEL)
        for name, is_absent in absent.items()
        if is_absent
    )


def _shapes(checkpoint: Checkpoint, main: str) -> Iterator[Fault]:
    config, known = checkpoint.config, dict[str, tuple[set[int], set[int]]]()
    for name, layer in checkpoint.layers.items():
        pattern = pattern_of(name)
        if pattern not in known:
            is_own = name.startswith(f"{main}.") or not decoder_layer(name)
            known[pattern] = (
                _allowed(config, pattern, layer) if is_own and checkpoint.role(name).kind != "tower" else (set(), set())
            )
        rows, cols = known[pattern]
        is_short = len(layer.shape) == 3 and expert_of(name) and config.expert_count not in (None, layer.stack)
        if is_short or (rows and layer.shape[-2] not in rows) or (cols and layer.cols not in cols):
            sides = [" or ".join(map(str, sorted(side))) or "any" for side in (rows, cols)]
            stack = f"{config.expert_count} experts of " * (len(layer.shape) == 3)
            message = (
                f"{layer.weight.name} is {show_shape(layer.shape)}, but the "
                f"config makes it {stack}{sides[0]} by {sides[1]}"
            )
            yield Fault(
                "shape-mismatch", layer.weight.name, message, "the config and the weights are from different models"
            )


def _allowed(config: ModelConfig, pattern: str, layer: Layer) -> tuple[set[int], set[int]]:
    """The sizes that the config allows a matrix's rows and columns; empty where it does not say."""
    parent, _, leaf = pattern.rpartition(".")
    hidden = {config.hidden_size} if config.hidden_size else set()
    if leaf in ("embed_tokens", "lm_head"):
        vocabulary = config.number("vocab_size")
        return (
            {vocabulary} if vocabulary and layer.rows < vocabulary else set(),
            set() if "word_embed_proj_dim" in config.text else hidden,
        )
    if parent.endswith("self_attn") and config.heads and config.kv_heads and config.head_dim:
        if config.number("kv_lora_rank") or "linear_attn_config" in config.text:
            return (
                (hidden, set())
                if leaf == "o_proj"
                else (set(), hidden if leaf in ("q_a_proj", "kv_a_proj_with_mqa") else set())
            )
        queries, value_dim = config.heads * config.head_dim, config.number("v_head_dim") or config.head_dim
        return {
            "q_proj": ({queries, 2 * queries}, hidden),  # twice, with an output gate
            "k_proj": ({config.kv_heads * config.head_dim}, hidden),
            "v_proj": ({config.kv_heads * value_dim}, hidden),
            "o_proj": (hidden, {config.heads * value_dim}),
        }.get(leaf, (set(), set()))
    is_routed = parent.endswith(("experts", "experts.*")) and "shared" not in parent
    if parent.endswith(".mlp") or (is_routed and "latent" not in " ".join(config.text)):
        sizes = {
            size for key in config.text if ("intermediate_size" in key or "ffn" in key) and (size := config.number(key))
        }
        if isinstance(config.text.get("intermediate_size"), list):
            sizes = set()
        if leaf in ("gate_proj", "up_proj", "w1", "w3", "gate_up_proj"):
            return {size * (1 + (leaf == "gate_up_proj")) for size in sizes}, hidden
        if leaf in ("down_proj", "w2"):
            return hidden, sizes
    return set(), set()
