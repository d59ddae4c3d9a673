"""Whether a model's heads, experts and scale blocks survive a split across ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from ckptconv.engines.cards import FIRST_FP8_GPU
from ckptconv.engines.case import MARLIN_ROWS, Case
from ckptconv.engines.catalog import SGLANG, TOKENSPEED, VLLM, VLLM_ASCEND, Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.tiles import misfit_of_tiles
from ckptconv.errors import Code, Fault
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.modelslim import BIAS_SLICES
from ckptconv.model.config import ModelConfig
from ckptconv.model.parallel import Parallel, norm_ways
from ckptconv.schemes import WHOLE
from ckptconv.storage.headers import Tensor

_FINEST_REFINEMENT = 32


def check_splits(deployment: Deployment, engine: Engine, parallel: Parallel) -> list[Fault]:
    faults = list(_faults(deployment, engine, parallel))
    if not faults:
        return []
    hint = _nearest_layout(deployment, engine, parallel) or "use another format, since fewer ranks would not help"
    return [fault._replace(hint=hint) for fault in faults]


def replicated_heads(config: ModelConfig, vectors: Iterable[Tensor], tp: int) -> Iterator[Fault]:
    heads = config.kv_heads
    if not heads or heads >= tp or tp % heads or config.number("kv_lora_rank"):
        return
    message = f"{heads} KV heads on {tp} ranks: each head, and its cache, is copied to {tp // heads} of them"
    norm = next((tensor for tensor in vectors if tensor.name.endswith("k_norm.weight")), None)
    if norm and norm_ways(norm.name, norm.numel, config, tp) > 1:
        message += f"; k_norm spans them, and shards likewise, in {heads} slices of {norm.numel // heads}"
    hint = f"the cache for a token is no smaller than at --tp {heads}"
    yield Fault(Code.KV_REPLICATED, "num_key_value_heads", message, hint)


def _nearest_layout(deployment: Deployment, engine: Engine, parallel: Parallel) -> str | None:
    sizes = sorted({parallel.tp, *(1 << power for power in range(parallel.tp.bit_length()))}, reverse=True)
    for other in (Parallel(size, ep) for size in sizes for ep in ((1, size) if deployment.routed_formats else (1,))):
        if not any(_faults(deployment, engine, other)):
            return f"--tp {other.tp} --ep {other.ep} fits" if other.ep > 1 else f"--tp {other.tp} fits"
    return None


def _faults(deployment: Deployment, engine: Engine, parallel: Parallel) -> Iterator[Fault]:
    for text in uneven_counts(deployment.config, engine, parallel):
        yield Fault(Code.ENGINE_PARALLEL, "config.json", f"{engine} cannot split it: {text}", "")
    groups = deployment.config.mamba_groups
    if engine is SGLANG and groups and groups % parallel.tp and _may_quantize_mamba(deployment, engine):
        message = f"{engine} cannot split it quantized: {groups} Mamba groups do not divide among {parallel.tp} ranks"
        yield Fault(Code.ENGINE_PARALLEL, "config.json", message, "")
    for layer in deployment.layers:
        if found := _misfit(Case(deployment, layer, engine), parallel):
            code, text = found
            outcome = "is slow on" if code is Code.SPLIT_REFINES_BLOCK else "does not load"
            yield Fault(code, layer.name, f"{engine} {outcome} {layer.stored_name}: it {text}", "")


def _may_quantize_mamba(deployment: Deployment, engine: Engine) -> bool:
    inputs = (Case(deployment, layer, engine) for layer in deployment.layers if layer.name.endswith(".in_proj"))
    return any(layer.scheme for layer in deployment.layers) and not all(case.is_always_float for case in inputs)


def uneven_counts(config: ModelConfig, engine: Engine, parallel: Parallel) -> Iterator[str]:
    tp, ep = parallel.tp, parallel.ep
    heads, kv_heads, experts = config.heads, config.kv_heads, config.expert_count
    if heads and heads % tp:
        yield f"{heads} attention heads do not divide among {tp} ranks"
    if kv_heads and max(kv_heads, tp) % min(kv_heads, tp) and not config.number("kv_lora_rank"):
        yield f"{kv_heads} KV heads neither divide among {tp} ranks nor copy evenly"
    if not parallel.is_even:
        yield f"{tp} ranks do not form {ep} expert groups"
    if experts and experts % ep and engine not in (VLLM, VLLM_ASCEND):
        yield f"{experts} experts do not divide into {ep} groups"
    if ep > 1 and parallel.expert_tp > 1 and engine in (VLLM, VLLM_ASCEND, TOKENSPEED):
        yield f"experts cannot be both split {parallel.expert_tp} ways and grouped"


def _misfit(case: Case, parallel: Parallel) -> tuple[Code, str] | None:
    layer, engine, split = case.layer, case.engine, case.split(parallel)
    if case.fails_under(parallel):
        return Code.ENGINE_PARALLEL, f"is stored in a way ({case.format}) that this model's loader cannot split"
    if split is None or (len(layer.shape) == 2 and layer.chunks > 1 and layer.chunks % parallel.tp == 0):
        return None  # embeddings are padded to fit, and a rank takes whole chunks with their own scales
    for size, ways in split.parts:
        if size % ways:
            return Code.ENGINE_PARALLEL, f"has {size} {split.axis}, which do not divide among {ways} ranks"
    if engine is VLLM_ASCEND and layer.scheme and layer.scheme.packing and split.axis == "cols":
        ways = split.parts[0][1]
        if "scale_bias" in layer.parts and BIAS_SLICES % ways:
            return Code.ENGINE_PARALLEL, f"has a scale_bias in {BIAS_SLICES} slices, which {ways} ranks cannot share"
    if layer.scheme and layer.scheme.packing and (misfit := misfit_of_tiles(case, parallel, split)):
        return Code.ENGINE_PARALLEL, misfit
    if engine is SGLANG and layer.scheme and parallel.tp > 1 and case.misses_marlins_tiles(parallel):
        return Code.ENGINE_PARALLEL, f"has rows on each rank that are no multiple of {MARLIN_ROWS}, as FP8 needs here"
    side = WHOLE if layer.scheme is None else getattr(layer.scheme.block, split.axis)
    is_fused = split.axis == "rows" and not case.is_copied_to_each_rank and (case.has_several_parts or case.is_expert)
    checks_whole = is_fused and engine in ((VLLM, SGLANG, VLLM_ASCEND) if case.is_expert else (SGLANG, TOKENSPEED))
    part = next(
        ((size, ways) for size, ways in split.parts if size // ways % side and (ways > 1 or checks_whole)), None
    )
    if side == WHOLE or part is None:
        return None
    size, ways = part
    where = " on each rank" if ways > 1 else ""
    found = f"has {size // ways} {split.axis}{where}, not a multiple of its {side}-wide blocks"
    if case.is_expert and case.deployment.dialect is Fp8 and engine in (VLLM, SGLANG):
        hidden = layer.cols if split.axis == "rows" else layer.shape[-2]
        finer, card = math.gcd(side, size // ways, hidden), case.deployment.card
        has_kernel = card is None or card.level >= FIRST_FP8_GPU
        if has_kernel and finer >= _FINEST_REFINEMENT and size % side == hidden % side == 0:
            return Code.SPLIT_REFINES_BLOCK, f"{found}; the engine refines them to {finer}, on its Triton kernels only"
    return Code.SPLIT_CUTS_BLOCK, found
