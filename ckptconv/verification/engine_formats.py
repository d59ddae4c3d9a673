"""Whether an engine, on a GPU, loads a checkpoint's formats at all."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.conversion.notes import is_ragged
from ckptconv.errors import Fault
from ckptconv.formats.catalog import format_of
from ckptconv.formats.dialect import kind_of
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of
from ckptconv.model.kv_cache import is_sparse
from ckptconv.schemes import E4M3, MX_BLOCK, PER_ROW, PER_TENSOR, WHOLE
from ckptconv.verification.engine_table import SUPPORT, UNCHECKED, VERSIONS, Gpu

_BLACKWELL = 100


def kind_of_layer(layer: Layer, dialect: str) -> str:
    is_mx = layer.scheme and layer.scheme.block == MX_BLOCK and not layer.scheme.packing and layer.element == E4M3
    return f"{dialect}/{'mxfp8' if is_mx else kind_of(layer.scheme)}"


def convert_command(checkpoint: Checkpoint, target: str) -> str:
    return f"ckptconv convert {shlex.quote(checkpoint.folder.location)} out/ --to {target}"


def _way_out(checkpoint: Checkpoint, engine: str, gpu: Gpu | None) -> str:
    level = gpu.level if gpu else 90
    if engine == "vllm-ascend":
        target = "ascend-w8a8-dynamic"
    elif engine == "transformers":
        has_experts = any(expert_of(name) for name in checkpoint.layers)
        target = "bf16" if has_experts else "fp8-channel"
    else:
        int8 = SUPPORT[engine].get("compressed-tensors/int8")
        fp8 = SUPPORT[engine]["fp8/fp8"]
        target = (
            "fp8-block"
            if level >= max(fp8.lowest, fp8.native)
            else "w8a8"
            if int8 and level >= int8.lowest
            else "fp16"
            if level < 80
            else "bf16"
        )
    return f"run `{convert_command(checkpoint, target)}`"


def check_formats(
    checkpoint: Checkpoint, layers: list[Layer], engine: str, gpu: Gpu | None, kv_dtype: str
) -> Iterator[Fault]:
    dialect, version, hint = checkpoint.dialect.name, VERSIONS[engine], _way_out(checkpoint, engine, gpu)
    if not checkpoint.config.exists or (checkpoint.is_quantized and not checkpoint.dialect.settings):
        yield Fault(
            "engine-format",
            "config.json",
            f"{version} needs a config.json that describes the tensors",
            "restore the one that came with them",
        )
        return
    seen: set[tuple[str, str | None]] = set()
    for layer in (layer for layer in layers if layer.scheme):
        kind, name = kind_of_layer(layer, dialect), format_of(layer, dialect)
        support, objection = SUPPORT[engine].get(kind), _objection(checkpoint, layer, engine)
        if (name, objection) in seen:
            continue
        seen.add((name, objection))
        what = f"{name} in the {dialect} dialect, as {layer.name} is"
        is_unchecked = kind.partition("/")[2] in UNCHECKED.get(engine, ()) and dialect != "modelslim"
        if support is None and (
            is_unchecked or (engine, checkpoint.config.model_type) == ("vllm-ascend", "deepseek_v4")
        ):
            yield Fault(
                "engine-fallback",
                layer.name,
                f"it is not known whether {version} loads {what}",
                "try it before you deploy",
            )
        elif support is None or layer.element not in (E4M3, layer.element.is_integer and layer.element):
            yield Fault("engine-format", layer.name, f"{version} does not load {what}", hint)
        elif objection:
            yield Fault("engine-format", layer.name, f"{version} does not load {layer.name}: {objection}", hint)
        elif gpu and (gpu.level < support.lowest or (gpu.sm or 0) > support.highest_nvidia):
            needs = f"sm_{support.lowest} or later" if gpu.level < support.lowest else "a GPU before Blackwell"
            yield Fault(
                "engine-format", layer.name, f"{version} needs {needs} for {name}, which {gpu.name} is not", hint
            )
        elif gpu and gpu.level < support.native:
            message = (
                f"on {gpu.name}, {version} runs {name} with unquantized activations, so it saves memory but not time"
            )
            yield Fault("engine-fallback", layer.name, message, hint)
        elif (engine, dialect) == ("tokenspeed", "compressed-tensors"):
            yield Fault(
                "engine-fallback",
                layer.name,
                f"{version} loads {name} only with a flag",
                "pass it --quantization w8a8_fp8",
            )
    if engine == "vllm-ascend" and any(len(layer.shape) == 3 and layer.scheme for layer in layers):
        yield Fault("engine-format", "experts", f"{version} does not load quantized, stacked experts", hint)
    if engine == "tokenspeed" and kv_dtype == "fp8" and is_sparse(checkpoint.config):
        message = f"{version} keeps an FP8 KV cache for sparse attention only on Blackwell or CDNA4"
        if gpu is None:
            yield Fault("engine-fallback", "kv_cache", message, "pass --gpu to check yours")
        elif gpu.level < _BLACKWELL:
            yield Fault("kv-dtype", "kv_cache", f"{message}, which {gpu.name} is not", "use --kv-dtype bf16")


def _has_float_experts(checkpoint: Checkpoint) -> bool:
    first = next((layer for name, layer in checkpoint.layers.items() if expert_of(name)), None)
    return first is not None and first.scheme is None


def _objection(checkpoint: Checkpoint, layer: Layer, engine: str) -> str | None:
    """A rule that holds for some layers of a kind that the engine loads."""
    scheme, dialect, is_expert = layer.scheme, checkpoint.dialect.name, expert_of(layer.name) is not None
    assert scheme
    scale_name = layer.parts["scale"].name if "scale" in layer.parts else ""
    if engine == "transformers" and dialect == "fp8":
        if is_ragged(layer) and WHOLE not in scheme.block:
            return "it takes the block size from the shapes, and so misreads ragged blocks"
        if len(layer.shape) == 3:
            return "when it dequantizes, it ignores the scales of stacked experts"
        return "it drops a scale named weight_scale" if scale_name.endswith("weight_scale") else None
    if engine == "transformers" and dialect == "compressed-tensors" and not scheme.packing:
        if scheme.activations != "float" and scheme.block.cols < layer.cols and layer.cols % scheme.block.cols:
            return "it cannot quantize inputs in groups that do not divide the columns"
        if not is_expert and _has_float_experts(checkpoint):
            return (
                "it does not load unquantized experts under compressed-tensors" if scheme.element.is_integer else None
            )
    if engine == "transformers" and is_expert and dialect == "compressed-tensors" and not scheme.packing:
        is_read = not scheme.element.is_integer and scheme.block.cols == WHOLE
        return None if is_read else "of 8-bit compressed-tensors experts it reads only per-channel or per-tensor FP8"
    if engine == "tokenspeed":
        if dialect == "compressed-tensors" and (is_expert or scheme.block != PER_ROW):
            return "of compressed-tensors it takes only dense, per-channel FP8"
        return "its experts must be block-scaled" if is_expert and scheme.block == PER_TENSOR else None
    if engine == "vllm-ascend":
        if layer.name.endswith("kv_b_proj"):
            return "it requires kv_b_proj unquantized"
        if dialect == "compressed-tensors" and (
            scheme.block != PER_ROW or scheme.zero_point or "input_zero_point" in layer.parts
        ):
            return "it takes compressed-tensors only if symmetric and per channel"
        if is_expert and scheme.activations != "dynamic":
            return (
                "MIX experts load only up to v0.25.1rc1"
                if scheme.activations == "mix"
                else "its experts must be dynamic"
            )
        return "W4A8 linears load only up to v0.25.1rc1" if scheme.packing and not is_expert else None
    is_asymmetric = scheme.zero_point and engine != "transformers"
    return "its 8-bit kernels take symmetric weights only" if is_asymmetric and scheme.activations != "float" else None
