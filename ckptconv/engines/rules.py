"""What engines do with particular layers of a format that they otherwise load: one row for each fact.

`verify` runs this table over a checkpoint, and `convert` over its plan.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from ckptconv.engines.catalog import SGLANG, TOKENSPEED, TRANSFORMERS, VLLM, VLLM_ASCEND, Engine
from ckptconv.engines.deployment import Case
from ckptconv.engines.misplaced import shifts_its_neighbour
from ckptconv.engines.model_types import ASCEND_MOE_TYPES, RENAMED_ON_LOAD
from ckptconv.errors import Code
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.model.groups import fused_name
from ckptconv.schemes import BF16, DEFAULT_BLOCK, MX_BLOCK, PER_ROW, PER_TENSOR, WHOLE


class Scope(Enum):
    LAYER = auto()  # it sees quantized layers, and for each of them only the first rule that applies is reported
    MODEL = auto()  # it sees every layer, and is reported once, beside any other


class Planned(Enum):
    """What `convert` does about a rule. One that it acts on may look at the layer, but not at the other layers."""

    NOTED = auto()
    KEPT_FLOAT = auto()  # and a `--rule` that would quantize the layer is refused
    REFUSED = auto()  # for a dense model, unless `--dialect` was given; else noted


class Rule(NamedTuple):
    engines: tuple[Engine, ...]
    reason: str
    applies: Callable[[Case], object]
    dialects: tuple[type[Dialect], ...] = ()  # none means any
    families: tuple[str, ...] = ()  # likewise
    code: Code = Code.ENGINE_FORMAT
    convert: str | None = None  # the options of a conversion that it loads, if its usual format would not do
    hint: str | None = None  # a way out that is no plain conversion
    scope: Scope = Scope.LAYER
    planned: Planned = Planned.NOTED


_SERVERS = (VLLM, SGLANG)
_FP8, _CT = (Fp8,), (CompressedTensors,)
_KEEP = "convert it again, and --keep that layer"

RULES = (
    Rule(
        _SERVERS,
        "its 8-bit kernels take symmetric weights only",
        lambda c: c.scheme.zero_point and c.scheme.activations != "float",
    ),
    Rule(
        _SERVERS,
        "it has a quantized head only under compressed-tensors",
        lambda c: c.is_named("lm_head"),
        _FP8,
        hint=_KEEP,
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (*_SERVERS, VLLM_ASCEND),
        "it takes experts with stacked biases, as gpt-oss has, only as MXFP4 or floats",
        lambda c: c.has_stacked_biases and c.is_8_bit,
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (VLLM,),
        "it reorders these rows, and not their block scales",
        lambda c: c.is_reordered and c.has_tall_blocks and (c.splits_a_head or c.deployment.dialect is not Fp8),
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (SGLANG,),
        "it reorders these rows, and not their scales",
        lambda c: c.is_reordered and (c.splits_a_head or c.deployment.dialect is not Fp8),
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it reorders these rows, and not all that is stored for each",
        lambda c: c.is_reordered,
        (ModelSlim,),
        planned=Planned.KEPT_FLOAT,
    ),
    # vLLM
    Rule((VLLM,), "it expands only FP8 there", lambda c: c.is_int8 and c.is_named("indexer.wk"), hint=_KEEP),
    Rule(
        (VLLM,),
        "it ends inside a block, so the fused scales are misplaced",
        lambda c: not c.is_expert and c.is_shifting,
        _FP8,
        convert="--to fp8-channel",
    ),
    Rule(
        (VLLM,),
        "under compressed-tensors, fused linears must be whole blocks",
        lambda c: c.is_8_bit and shifts_its_neighbour(c.layer),
        _CT,
        convert="--to fp8-channel",
    ),
    Rule(
        (VLLM,),
        "experts with dynamic per-tensor inputs run with unquantized activations",
        lambda c: c.is_8_bit and c.is_expert and c.scheme.block == PER_TENSOR and not c.scheme.is_static,
        _CT,
        code=Code.ENGINE_FALLBACK,
        convert="--to fp8-channel",
    ),
    # SGLang
    Rule(
        (SGLANG,),
        "it expands this layer as it loads, and takes its scales for 128x128 blocks",
        lambda c: c.is_named("indexer.wk") and c.scheme.block != DEFAULT_BLOCK and c.is_8_bit,
        hint=_KEEP,
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (SGLANG,),
        "it drops the block scales of this model's stacked experts",
        lambda c: c.is_stack,
        _FP8,
        ("llama4",),
        convert="--to fp8-block --experts split",
    ),
    Rule(
        (SGLANG,),
        "it builds this model's tower unquantized",
        lambda c: c.role == "tower",
        families=("qwen3_vl", "qwen3_vl_moe", "qwen3_5"),
        hint=_KEEP,
    ),
    Rule(
        (SGLANG,),
        "it has no MXFP8 experts under compressed-tensors",
        lambda c: c.is_8_bit and c.is_expert and c.scheme.block == MX_BLOCK,
        _CT,
    ),
    Rule(
        (SGLANG,),
        "it has room for only one static INT8 input scale in a fused layer",
        lambda c: c.is_int8 and c.scheme.is_static and fused_name(c.layer.name) != c.layer.name,
        _CT,
        convert="--to w8a8",
    ),
    Rule(
        (SGLANG,),
        "under compressed-tensors, its block scales need sm_89 or later",
        lambda c: c.is_8_bit and c.has_tall_blocks and c.deployment.card and c.deployment.lacks_fp8,
        _CT,
    ),
    Rule(
        (SGLANG,),
        "it finds the block size only in a checkpoint with one scheme",
        lambda c: (
            c.is_8_bit
            and c.has_tall_blocks
            and c.deployment.has_named_groups
            and (c.is_named("kv_b_proj") or c.config.family.name == "qwen3_5")
        ),
        _CT,
    ),
    Rule(
        (SGLANG,),
        "it loads INT8 experts on a GPU only with a flag",
        lambda c: c.is_int8 and c.is_expert,
        _CT,
        code=Code.ENGINE_CAVEAT,
        hint="pass it --quantization w8a8_int8",
    ),
    Rule(
        (SGLANG,),
        "it imports its INT8 kernel only on NVIDIA GPUs",
        lambda c: c.is_int8 and c.deployment.card and c.deployment.card.gfx,
        code=Code.ENGINE_CAVEAT,
    ),
    Rule(
        (SGLANG,),
        "it may take this for one more routed expert, and those are in another format",
        lambda c: c.differs_from_its_routed_experts,
        code=Code.ENGINE_CAVEAT,
        hint="pass it --disable-shared-experts-fusion",
        scope=Scope.MODEL,
    ),
    # TokenSpeed
    Rule(
        (TOKENSPEED,),
        "of compressed-tensors it takes only dense, per-channel FP8",
        lambda c: c.is_expert or c.scheme.block != PER_ROW,
        _CT,
    ),
    Rule((TOKENSPEED,), "its experts must be block-scaled", lambda c: c.is_expert and c.scheme.block == PER_TENSOR),
    Rule(
        (TOKENSPEED,),
        "it loads compressed-tensors only with a flag",
        lambda _: True,
        _CT,
        code=Code.ENGINE_CAVEAT,
        hint="pass it --quantization w8a8_fp8",
    ),
    # vllm-ascend
    Rule(
        (VLLM_ASCEND,),
        "it requires kv_b_proj unquantized",
        lambda c: c.is_named("kv_b_proj"),
        planned=Planned.KEPT_FLOAT,
    ),
    Rule((VLLM_ASCEND,), "it takes quantized experts only one by one", lambda c: c.is_stack),
    Rule(
        (VLLM_ASCEND,),
        "it takes compressed-tensors only if symmetric and per channel",
        lambda c: c.scheme.block != PER_ROW or c.scheme.zero_point or "input_zero_point" in c.layer.parts,
        _CT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "of compressed-tensors it takes only W8A8, and FP8 only if dynamic",
        lambda c: c.is_8_bit and (c.scheme.activations == "float" or (c.scheme.is_static and not c.is_int8)),
        _CT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "MIX experts load only up to v0.25.1rc1",
        lambda c: c.is_expert and c.scheme.activations == "mix",
    ),
    Rule(
        (VLLM_ASCEND,),
        "its experts must be dynamic",
        lambda c: c.is_expert and c.scheme.activations in ("static", "float"),
        planned=Planned.KEPT_FLOAT,
    ),
    Rule((VLLM_ASCEND,), "W4A8 linears load only up to v0.25.1rc1", lambda c: not (c.is_8_bit or c.is_expert)),
    Rule(
        (VLLM_ASCEND,),
        "it uses an input offset that compressed-tensors does not store, and leaves it uninitialized",
        lambda c: c.is_8_bit and c.scheme.is_static,
        _CT,
        convert="--to ascend-w8a8",
    ),
    Rule(
        (VLLM_ASCEND,),
        "only an NPU with FP8 instructions runs it",
        lambda c: c.is_8_bit and not c.is_int8,
        _CT,
        code=Code.ENGINE_CAVEAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "its table for finding experts in the description lacks this model type",
        lambda c: c.is_expert and c.config.model_type not in ASCEND_MOE_TYPES,
        (ModelSlim,),
        code=Code.ENGINE_CAVEAT,
        convert="--to w8a8",
    ),
    # transformers
    Rule(
        (TRANSFORMERS,),
        "without an FP8 GPU it takes the block size from the shapes, which is wrong for ragged blocks",
        lambda c: c.deployment.lacks_fp8 and c.is_misread_by_shape,
        _FP8,
    ),
    Rule(
        (TRANSFORMERS,),
        "without an FP8 GPU it ignores the scales of stacked experts",
        lambda c: c.is_stack and c.deployment.lacks_fp8,
        _FP8,
    ),
    Rule((TRANSFORMERS,), "it has no FP8 form of this model's experts", lambda c: c.is_stack, _FP8, ("llama4",)),
    Rule(
        (TRANSFORMERS,),
        "it ends inside a block, so the scales of the fused gate and up are misplaced",
        lambda c: c.is_expert and not c.deployment.lacks_fp8 and c.is_shifting,
        _FP8,
    ),
    Rule(
        (TRANSFORMERS,),
        "it drops a scale named weight_scale",
        lambda c: c.layer.parts["scale"].name.endswith("weight_scale") and c.role != "embedding",
        _FP8,
    ),
    Rule(
        (TRANSFORMERS,),
        "it cannot quantize inputs in groups that do not divide the columns",
        lambda c: (
            c.is_8_bit
            and c.scheme.activations != "float"
            and c.scheme.block.cols < c.layer.cols
            and c.layer.cols % c.scheme.block.cols
        ),
        _CT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it does not load unquantized experts beside compressed-tensors INT8",
        lambda c: c.is_int8 and c.deployment.has_float_experts,
        _CT,
    ),
    Rule(
        (TRANSFORMERS,),
        "of 8-bit compressed-tensors experts it reads only per-channel or per-tensor FP8",
        lambda c: c.is_8_bit and c.is_expert and (c.is_int8 or c.scheme.block.cols < WHOLE),
        _CT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it runs MXFP8 only in a BF16 model",
        lambda c: c.is_8_bit and c.scheme.block == MX_BLOCK and c.deployment.dtype != BF16,
        _CT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it renames this model's linears, and can then misread compressed-tensors",
        lambda c: c.config.model_type in RENAMED_ON_LOAD,
        _CT,
        code=Code.ENGINE_CAVEAT,
        hint="load it once, and see that no key is reported missing or unexpected",
        planned=Planned.REFUSED,
    ),
    Rule(
        (TRANSFORMERS,),
        "with `dequantize=True` it decodes every dense layer by the first scheme",
        lambda c: c.is_8_bit and c.scheme.block.cols < WHOLE and len(c.deployment.dense_blocks) > 1,
        _CT,
        code=Code.ENGINE_CAVEAT,
        hint="load it without that option",
    ),
    Rule(
        (TRANSFORMERS,),
        "it loads this model's experts only stacked, and would leave them random",
        lambda c: c.config.family.transposed_experts and c.is_expert and not c.is_stack,
        convert="--to bf16 --experts stacked",
        scope=Scope.MODEL,
    ),
)
