"""What each engine does with particular layers of a format that it otherwise loads: one row for each rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.misplaced import shifts_its_neighbour
from ckptconv.model.groups import fused_name
from ckptconv.model.renamed import RENAMED_ON_LOAD
from ckptconv.schemes import BF16, DEFAULT_BLOCK, MX_BLOCK, PER_ROW, PER_TENSOR, WHOLE
from ckptconv.verification.deployment import Case
from ckptconv.verification.engine_table import ASCEND_MOE_TYPES

_FP8, _CT = Fp8.name, CompressedTensors.name


class Verdict(NamedTuple):
    reason: str
    code: str = "engine-format"
    hint: str | None = None  # by default, a conversion that the engine loads


Condition = Callable[[Case], object]
Rule = tuple[Condition, Verdict]


def _fails(applies: Condition, reason: str, hint: str | None = None) -> Rule:
    return applies, Verdict(reason, "engine-format", hint)


def _caveat(applies: Condition, reason: str, hint: str | None = None) -> Rule:
    return applies, Verdict(reason, "engine-caveat", hint)


def _slow(applies: Condition, reason: str, hint: str) -> Rule:
    return applies, Verdict(reason, "engine-fallback", hint)


_KEEP = "convert it again, and --keep that layer"
_SERVER_RULES = (
    _fails(
        lambda c: c.scheme.zero_point and c.scheme.activations != "float",
        "its 8-bit kernels take symmetric weights only",
    ),
    _fails(lambda c: c.dialect == _FP8 and c.is_named("lm_head"), "its `fp8` method has no quantized head", _KEEP),
)

# For each layer, the first rule that applies is reported.
RULES: dict[str, tuple[Rule, ...]] = {
    "vllm": (
        *_SERVER_RULES,
        _fails(lambda c: c.is_reordered and c.has_tall_blocks, "it reorders these rows, and not their block scales"),
        _fails(lambda c: c.is_int8 and c.is_named("indexer.wk"), "it expands only FP8 there", _KEEP),
        _fails(
            lambda c: c.is_shifting and not c.is_expert, "it ends inside a block, so the fused scales are misplaced"
        ),
        _fails(
            lambda c: c.is_ct8 and shifts_its_neighbour(c.layer),
            "under compressed-tensors, fused linears must be whole blocks",
        ),
        _slow(
            lambda c: c.is_ct8 and c.is_expert and c.scheme.block == PER_TENSOR and not c.scheme.is_static,
            "experts with dynamic per-tensor inputs run with unquantized activations",
            "convert it --to fp8-channel",
        ),
    ),
    "sglang": (
        *_SERVER_RULES,
        _fails(lambda c: c.is_reordered, "it reorders these rows, and not their scales"),
        _fails(
            lambda c: c.is_named("indexer.wk") and c.scheme.block != DEFAULT_BLOCK and not c.scheme.packing,
            "it takes those scales for 128x128 blocks",
            _KEEP,
        ),
        _fails(
            lambda c: c.is_stack and c.dialect == _FP8 and c.model_type.startswith("llama4"),
            "it drops the block scales of this model's stacked experts",
            "convert it --to fp8-block --experts split",
        ),
        _fails(
            lambda c: c.role == "tower" and c.model_type.startswith(("qwen3_vl", "qwen3_5")),
            "it builds this model's tower unquantized",
            _KEEP,
        ),
        _fails(
            lambda c: c.is_ct8 and c.is_expert and c.scheme.block == MX_BLOCK,
            "it has no MXFP8 experts under compressed-tensors",
        ),
        _fails(
            lambda c: c.is_ct8 and c.is_int8 and c.scheme.is_static and fused_name(c.layer.name) != c.layer.name,
            "it has room for only one static INT8 input scale in a fused layer",
            "convert it --to w8a8",
        ),
        _fails(
            lambda c: c.is_ct8 and c.has_tall_blocks and c.deployment.gpu and c.deployment.lacks_fp8,
            "under compressed-tensors, its block scales need sm_89 or later",
        ),
        _fails(
            lambda c: (
                c.is_ct8
                and c.has_tall_blocks
                and c.deployment.has_named_groups
                and (c.is_named("kv_b_proj") or c.model_type.startswith("qwen3_5"))
            ),
            "it finds the block size only in a checkpoint with one scheme",
        ),
        _caveat(
            lambda c: c.is_ct8 and c.is_int8 and c.is_expert,
            "it loads INT8 experts on a GPU only with a flag",
            "pass it --quantization w8a8_int8",
        ),
        _caveat(
            lambda c: c.is_int8 and c.deployment.gpu and c.deployment.gpu.gfx,
            "it imports its INT8 kernel only on NVIDIA GPUs",
        ),
    ),
    "tokenspeed": (
        _fails(
            lambda c: c.dialect == _CT and (c.is_expert or c.scheme.block != PER_ROW),
            "of compressed-tensors it takes only dense, per-channel FP8",
        ),
        _fails(lambda c: c.is_expert and c.scheme.block == PER_TENSOR, "its experts must be block-scaled"),
        _caveat(
            lambda c: c.dialect == _CT,
            "it loads compressed-tensors only with a flag",
            "pass it --quantization w8a8_fp8",
        ),
    ),
    "vllm-ascend": (
        _fails(lambda c: c.is_named("kv_b_proj"), "it requires kv_b_proj unquantized"),
        _fails(lambda c: c.is_stack, "it takes quantized experts only one by one"),
        _fails(
            lambda c: (
                c.dialect == _CT
                and (c.scheme.block != PER_ROW or c.scheme.zero_point or "input_zero_point" in c.layer.parts)
            ),
            "it takes compressed-tensors only if symmetric and per channel",
        ),
        _fails(
            lambda c: c.is_ct8 and (c.scheme.activations == "float" or (c.scheme.is_static and not c.is_int8)),
            "of compressed-tensors it takes only W8A8, and FP8 only if dynamic",
        ),
        _fails(lambda c: c.is_expert and c.scheme.activations == "mix", "MIX experts load only up to v0.25.1rc1"),
        _fails(lambda c: c.is_expert and c.scheme.activations != "dynamic", "its experts must be dynamic"),
        _fails(lambda c: c.scheme.packing and not c.is_expert, "W4A8 linears load only up to v0.25.1rc1"),
        _fails(
            lambda c: c.is_ct8 and c.scheme.is_static,
            "it uses an input offset that compressed-tensors does not store, and leaves it uninitialized",
            "convert it --to ascend-w8a8",
        ),
        _caveat(lambda c: c.is_ct8 and not c.is_int8, "only an NPU with FP8 instructions runs it"),
        _caveat(
            lambda c: c.is_expert and c.dialect == "modelslim" and c.model_type not in ASCEND_MOE_TYPES,
            "its table for finding experts in the description lacks this model type",
            "convert it --to w8a8, which needs no such table",
        ),
    ),
    "transformers": (
        _fails(
            lambda c: c.dialect == _FP8 and c.deployment.lacks_fp8 and c.is_misread_by_shape,
            "without an FP8 GPU it takes the block size from the shapes, which is wrong for ragged blocks",
        ),
        _fails(
            lambda c: c.dialect == _FP8 and c.is_stack and c.deployment.lacks_fp8,
            "without an FP8 GPU it ignores the scales of stacked experts",
        ),
        _fails(
            lambda c: c.dialect == _FP8 and c.is_stack and c.model_type.startswith("llama4"),
            "it has no FP8 form of this model's experts",
        ),
        _fails(
            lambda c: c.is_expert and not c.deployment.lacks_fp8 and c.is_shifting,
            "it ends inside a block, so the scales of the fused gate and up are misplaced",
        ),
        _fails(
            lambda c: (
                c.dialect == _FP8 and c.role != "embedding" and c.layer.parts["scale"].name.endswith("weight_scale")
            ),
            "it drops a scale named weight_scale",
        ),
        _fails(
            lambda c: (
                c.is_ct8
                and c.scheme.activations != "float"
                and c.scheme.block.cols < c.layer.cols
                and c.layer.cols % c.scheme.block.cols
            ),
            "it cannot quantize inputs in groups that do not divide the columns",
        ),
        _fails(
            lambda c: c.is_ct8 and c.is_int8 and c.deployment.has_float_experts,
            "it does not load unquantized experts beside compressed-tensors INT8",
        ),
        _fails(
            lambda c: c.is_ct8 and c.is_expert and (c.is_int8 or c.scheme.block.cols < WHOLE),
            "of 8-bit compressed-tensors experts it reads only per-channel or per-tensor FP8",
        ),
        _fails(
            lambda c: c.is_ct8 and c.scheme.block == MX_BLOCK and c.deployment.checkpoint.dtype != BF16,
            "it runs MXFP8 only in a BF16 model",
        ),
        _caveat(
            lambda c: c.is_ct8 and c.model_type in RENAMED_ON_LOAD,
            "it renames this model's linears, and `ignore` and `targets` must have its names",
            "load it once, and see that no key is reported missing or unexpected",
        ),
        _caveat(
            lambda c: c.is_ct8 and c.scheme.block.cols < WHOLE and len(c.deployment.dense_blocks) > 1,
            "with `dequantize=True` it decodes every dense layer by the first scheme",
            "load it without that option",
        ),
    ),
}
