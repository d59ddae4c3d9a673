"""Whether a checkpoint's heads, experts and scale blocks survive a split across ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Fault
from ckptconv.formats.layer import Layer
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
    config = checkpoint.config
    kv_heads = config.kv_heads
    if kv_heads and kv_heads < parallel.tp and parallel.tp % kv_heads == 0 and not config.number("kv_lora_rank"):
        message = (
            f"{kv_heads} KV heads on {parallel.tp} ranks: each head, and its "
            f"cache, is copied to {parallel.tp // kv_heads} of them"
        )
        for norm in (t for t in checkpoint.others if t.name.endswith("k_norm.weight")):
            if norm_ways(norm.name, norm.numel, config, parallel.tp) > 1:
                message += f"; k_norm spans them, and shards likewise, in {kv_heads} slices of {norm.numel // kv_heads}"
            break
        yield Fault(
            "kv-replicated",
            "num_key_value_heads",
            message,
            f"the cache for a token is no smaller than at --tp {kv_heads}",
        )


def _nearest(checkpoint: Checkpoint, layers: list[Layer], engine: str, parallel: Parallel) -> str:
    tp = parallel.tp
    has_experts = any(expert_of(layer.name) for layer in layers)
    sizes = sorted({tp, *(1 << power for power in range(tp.bit_length()))}, reverse=True)
    for other in (Parallel(size, ep) for size in sizes for ep in ((1, size) if has_experts else (1,))):
        if other != parallel and not any(_faults(checkpoint, layers, engine, other)):
            layout = f"--tp {other.tp}" + f" --ep {other.ep}" * (other.ep > 1) + " fits"
            break
    else:
        layout = ""
    is_blocks = all(fault.code.startswith("split") for fault in _faults(checkpoint, layers, engine, parallel))
    target = {"tokenspeed": "bf16", "vllm-ascend": "ascend-w8a8-dynamic"}.get(engine, "fp8-channel")
    command = f"`{convert_command(checkpoint, target)}` has no blocks to cut" * is_blocks
    return "; or ".join(filter(None, (layout, command))) or "choose a number of ranks that divides it"


def _faults(checkpoint: Checkpoint, layers: list[Layer], engine: str, parallel: Parallel) -> Iterator[Fault]:
    config, version, (tp, ep) = checkpoint.config, VERSIONS[engine], parallel
    heads, kv_heads, experts = config.heads, config.kv_heads, config.expert_count
    is_vllm = engine.startswith("vllm")
    problems = {
        f"{heads} attention heads do not divide among {tp} ranks": heads and heads % tp,
        f"{kv_heads} KV heads neither divide among {tp} ranks nor copy evenly": kv_heads
        and max(kv_heads, tp) % min(kv_heads, tp)
        and not config.number("kv_lora_rank"),
        f"{tp} ranks do not form {ep} expert groups": not parallel.is_even,
        f"{experts} experts do not divide into {ep} groups": experts and experts % ep and not is_vllm,
        f"experts cannot be both split {parallel.expert_tp} ways and grouped": ep > 1
        and parallel.expert_tp > 1
        and (is_vllm or engine == "tokenspeed"),
    }
    yield from (
        Fault("engine-parallel", "config.json", f"{version}: {text}", "") for text, found in problems.items() if found
    )
    for layer in layers:
        if verdict := _verdict(checkpoint, layer, engine, parallel):
            yield Fault(verdict[0], layer.name, f"{version}: {layer.name} {verdict[1]}", "")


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
