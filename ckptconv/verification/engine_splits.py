"""Whether a checkpoint's heads, experts and scale blocks survive a split across ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Fault
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.parallel import Parallel, norm_ways, split_of
from ckptconv.schemes import WHOLE
from ckptconv.verification.engine_formats import convert_command
from ckptconv.verification.engine_table import VERSIONS

_FINEST_REFINEMENT = 32
_FUSED_BY_HEADS_OR_HALVES = ("qkv_proj", "gate_up_proj", "w13", "wqkv")


def check_splits(checkpoint: Checkpoint, layers: list[Layer], engine: str, parallel: Parallel) -> Iterator[Fault]:
    faults = list(_faults(checkpoint, layers, engine, parallel))
    hint = _nearest(checkpoint, layers, engine, parallel) if faults else ""
    yield from (fault._replace(hint=hint) for fault in faults)
    yield from _replicated_heads(checkpoint, parallel.tp)


def _replicated_heads(checkpoint: Checkpoint, tp: int) -> Iterator[Fault]:
    config, heads = checkpoint.config, checkpoint.config.kv_heads
    if not heads or heads >= tp or tp % heads or config.number("kv_lora_rank"):
        return
    message = f"{heads} KV heads on {tp} ranks: each head, and its cache, is copied to {tp // heads} of them"
    norm = next((tensor for tensor in checkpoint.others if tensor.name.endswith("k_norm.weight")), None)
    if norm and norm_ways(norm.name, norm.numel, config, tp) > 1:
        message += f"; k_norm spans them, and shards likewise, in {heads} slices of {norm.numel // heads}"
    hint = f"the cache for a token is no smaller than at --tp {heads}"
    yield Fault("kv-replicated", "num_key_value_heads", message, hint)


def _nearest(checkpoint: Checkpoint, layers: list[Layer], engine: str, parallel: Parallel) -> str:
    """The closest layout that fits, and a format that would, as a hint."""
    has_experts = any(expert_of(layer.name) for layer in layers)
    sizes = sorted({parallel.tp, *(1 << power for power in range(parallel.tp.bit_length()))}, reverse=True)
    others = (Parallel(size, ep) for size in sizes for ep in ((1, size) if has_experts else (1,)))
    ways_out = []
    if other := next((other for other in others if not any(_faults(checkpoint, layers, engine, other))), None):
        ways_out.append(f"--tp {other.tp} --ep {other.ep} fits" if other.ep > 1 else f"--tp {other.tp} fits")
    if all(fault.code.startswith("split") for fault in _faults(checkpoint, layers, engine, parallel)):
        target = {"tokenspeed": "bf16", "vllm-ascend": "ascend-w8a8-dynamic"}.get(engine, "fp8-channel")
        ways_out.append(f"`{convert_command(checkpoint, target)}` has no blocks to cut")
    return "; or ".join(ways_out) or "choose a number of ranks that divides it"


def _faults(checkpoint: Checkpoint, layers: list[Layer], engine: str, parallel: Parallel) -> Iterator[Fault]:
    for text in _uneven_counts(checkpoint.config, engine, parallel):
        yield Fault("engine-parallel", "config.json", f"{VERSIONS[engine]}: {text}", "")
    for layer in layers:
        if verdict := _verdict(checkpoint, layer, engine, parallel):
            yield Fault(verdict[0], layer.name, f"{VERSIONS[engine]}: {layer.name} {verdict[1]}", "")


def _uneven_counts(config: ModelConfig, engine: str, parallel: Parallel) -> Iterator[str]:
    (tp, ep), is_vllm = parallel, engine.startswith("vllm")
    heads, kv_heads, experts = config.heads, config.kv_heads, config.expert_count
    if heads and heads % tp:
        yield f"{heads} attention heads do not divide among {tp} ranks"
    if kv_heads and max(kv_heads, tp) % min(kv_heads, tp) and not config.number("kv_lora_rank"):
        yield f"{kv_heads} KV heads neither divide among {tp} ranks nor copy evenly"
    if not parallel.is_even:
        yield f"{tp} ranks do not form {ep} expert groups"
    if experts and experts % ep and not is_vllm:
        yield f"{experts} experts do not divide into {ep} groups"
    if ep > 1 and parallel.expert_tp > 1 and (is_vllm or engine == "tokenspeed"):
        yield f"experts cannot be both split {parallel.expert_tp} ways and grouped"


def _verdict(checkpoint: Checkpoint, layer: Layer, engine: str, parallel: Parallel) -> tuple[str, str] | None:
    if checkpoint.role(layer.name).kind != "linear":
        return None  # embeddings are padded to fit
    split = split_of(layer.name, layer.shape[-2], layer.cols, checkpoint.config, parallel)
    for size, ways in split.parts:
        if size % ways:
            return "engine-parallel", f"has {size} {split.axis}, which do not divide among {ways} ranks"
    side = WHOLE if layer.scheme is None else getattr(layer.scheme.block, split.axis)
    is_fused = split.axis == "rows" and fused_name(layer.name).endswith(_FUSED_BY_HEADS_OR_HALVES)
    is_expert = expert_of(layer.name) is not None
    checks_whole = is_fused and engine in (("vllm", "sglang") if is_expert else ("sglang", "tokenspeed"))
    cut = next(((size, ways) for size, ways in split.parts if size // ways % side and (ways > 1 or checks_whole)), None)
    if side == WHOLE or cut is None:
        return None
    size, own = cut[0], cut[0] // cut[1]
    found = f"has {own} {split.axis} on each rank, not a multiple of its {side}-wide blocks"
    if is_expert and checkpoint.dialect.name == "fp8" and engine in ("vllm", "sglang"):
        hidden = layer.cols if split.axis == "rows" else layer.shape[-2]
        finer = math.gcd(side, own, hidden)
        if finer >= _FINEST_REFINEMENT and (engine == "vllm" or size % side == hidden % side == 0):
            return "split-refines-block", f"{found}; the engine refines them to {finer}, on its Triton kernels only"
    return "split-cuts-block", found
