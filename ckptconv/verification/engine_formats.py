"""Whether an engine, on a GPU, loads a checkpoint's formats at all."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Fault
from ckptconv.formats.catalog import format_of
from ckptconv.formats.dialect import kind_of
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of
from ckptconv.model.kv_cache import is_sparse
from ckptconv.schemes import DEFAULT_BLOCK, E4M3, INT8, MX_BLOCK
from ckptconv.verification.deployment import Case, Deployment
from ckptconv.verification.engine_rules import RULES, Verdict
from ckptconv.verification.engine_table import FIRST_BF16_GPU, FIRST_BLACKWELL, SUPPORT, UNCHECKED, VERSIONS

_USUAL_GPU = 90
_OWN_LOADER = ("vllm-ascend", "deepseek_v4")  # which the table does not describe
_OUTCOMES = {"engine-format": "does not load", "engine-caveat": "may not load", "engine-fallback": "is slow on"}


def kind_of_layer(layer: Layer, dialect: str) -> str:
    is_mx = layer.scheme and layer.scheme.block == MX_BLOCK and not layer.scheme.packing and layer.element == E4M3
    return f"{dialect}/{'mxfp8' if is_mx else kind_of(layer.scheme)}"


def convert_command(checkpoint: Checkpoint, target: str) -> str:
    return f"ckptconv convert {shlex.quote(checkpoint.folder.location)} out/ --to {target}"


def _best_target(deployment: Deployment, engine: str) -> str:
    if engine == "vllm-ascend":
        return "ascend-w8a8-dynamic"
    if engine == "transformers":
        return "bf16" if deployment.routed_formats else "fp8-channel"
    level = deployment.gpu.level if deployment.gpu else _USUAL_GPU
    fp8, int8 = SUPPORT[engine]["fp8/fp8"], SUPPORT[engine].get("compressed-tensors/int8")
    if level >= max(fp8.lowest, fp8.native):
        is_block_fp8 = deployment.checkpoint.dialect.name == "fp8" and DEFAULT_BLOCK in deployment.dense_blocks
        return "fp8-channel" if is_block_fp8 and engine != "tokenspeed" else "fp8-block"
    if int8 and level >= int8.lowest:
        return "w8a8"
    return "bf16" if level >= FIRST_BF16_GPU else "fp16"


def check_formats(deployment: Deployment, engine: str, kv_dtype: str) -> Iterator[Fault]:
    checkpoint = deployment.checkpoint
    if not checkpoint.config.exists or (checkpoint.is_quantized and not checkpoint.dialect.settings):
        message = f"{VERSIONS[engine]} needs a config.json that describes the tensors"
        yield Fault("engine-format", "config.json", message, "restore the one that came with them")
        return
    hint = f"run `{convert_command(checkpoint, _best_target(deployment, engine))}`"
    first: dict[tuple[str, str], Fault] = {}
    for layer in deployment.layers:
        if layer.scheme and (verdict := _verdict(Case(deployment, layer, layer.scheme), engine)):
            name = format_of(layer, checkpoint.dialect.name)
            message = f"{VERSIONS[engine]} {_OUTCOMES[verdict.code]} {layer.name} ({name}): {verdict.reason}"
            first.setdefault((name, verdict.reason), Fault(verdict.code, layer.name, message, verdict.hint or hint))
    yield from first.values()
    if engine == "transformers":
        yield from _split_experts(deployment)
    if engine == "sglang":
        yield from _shared_experts(deployment)
    if engine == "tokenspeed" and kv_dtype == "fp8" and is_sparse(checkpoint.config):
        yield from _sparse_fp8_cache(deployment)


def _verdict(case: Case, engine: str) -> Verdict | None:
    kind, gpu = kind_of_layer(case.layer, case.dialect), case.deployment.gpu
    support = SUPPORT[engine].get(kind)
    if support is None and (kind in UNCHECKED.get(engine, ()) or (engine, case.model_type) == _OWN_LOADER):
        return Verdict("its code for this format was not read", "engine-caveat", "try it before you deploy")
    if support is None or case.scheme.element not in (E4M3, INT8):
        return Verdict(f"it has no such format in the {case.dialect} dialect")
    if gpu and gpu.level < support.lowest_for(gpu):
        return Verdict(f"that needs sm_{support.lowest} or later, which {gpu.name} is not")
    if gpu and (gpu.sm or 0) > support.highest_nvidia:
        return Verdict(f"that needs a GPU before Blackwell, which {gpu.name} is not")
    if verdict := next((verdict for applies, verdict in RULES[engine] if applies(case)), None):
        return verdict
    if gpu and gpu.level < support.native:
        return Verdict(
            f"on {gpu.name} its activations stay unquantized, which saves memory but not time", "engine-fallback"
        )
    return None


def _split_experts(deployment: Deployment) -> Iterator[Fault]:
    checkpoint = deployment.checkpoint
    split = [layer.name for layer in deployment.layers if len(layer.shape) == 2 and expert_of(layer.name)]
    if split and checkpoint.config.family.transposed_experts:
        message = f"{VERSIONS['transformers']} loads this model's experts only stacked, and would leave them random"
        hint = f"run `{convert_command(checkpoint, 'bf16')} --experts stacked`"
        yield Fault("engine-format", split[0], message, hint)


def _shared_experts(deployment: Deployment) -> Iterator[Fault]:
    for layer in deployment.layers:
        block, is_shared, _ = layer.name.partition(".shared_experts.")
        own = format_of(layer, deployment.checkpoint.dialect.name)
        if is_shared and (routed := deployment.routed_formats.get(f"{block}.experts", own)) != own:
            message = (
                f"{VERSIONS['sglang']} may load {layer.name} ({own}) as one more routed expert, which are {routed}"
            )
            yield Fault("engine-caveat", layer.name, message, "pass it --disable-shared-experts-fusion")
            return


def _sparse_fp8_cache(deployment: Deployment) -> Iterator[Fault]:
    message = f"{VERSIONS['tokenspeed']} keeps an FP8 KV cache for sparse attention only on Blackwell or CDNA4"
    if deployment.gpu is None:
        yield Fault("engine-caveat", "kv_cache", message, "pass --gpu to check yours")
    elif deployment.gpu.level < FIRST_BLACKWELL:
        yield Fault("kv-dtype", "kv_cache", f"{message}, which {deployment.gpu.name} is not", "use --kv-dtype bf16")
