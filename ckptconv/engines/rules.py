"""What engines do with particular layers of a format that they otherwise load: one row for each fact.

`verify` runs this table over a checkpoint, and `convert` over its plan.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from ckptconv.engines.architectures import Failure
from ckptconv.engines.cache_scales import Fate, caches_a_latent
from ckptconv.engines.cards import FIRST_FP8_NPU, FIRST_INT4_NPU
from ckptconv.engines.case import MARLIN_ROWS, Case
from ckptconv.engines.catalog import SGLANG, TOKENSPEED, TRANSFORMERS, VLLM, VLLM_ASCEND, Engine
from ckptconv.engines.matching import Built
from ckptconv.engines.model_types import RENAMED_ON_LOAD
from ckptconv.errors import Code
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.gpt_oss import GptOss
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.formats.w4afp8 import W4afp8
from ckptconv.model.config import whole_number, word
from ckptconv.model.groups import fused_name
from ckptconv.model.parallel import Parallel
from ckptconv.schemes import BF16, DEFAULT_BLOCK, INT4, MX_BLOCK, PER_ROW, PER_TENSOR, WHOLE


class Scope(Enum):
    LAYER = auto()  # it sees quantized layers, and for each of them only the first rule that applies is reported
    MODEL = auto()  # it sees every layer, and is reported once, beside any other


class Planned(Enum):
    """What `convert` does about a rule. One that it acts on cannot look at the config's lists, or at any scale."""

    NOTED = auto()
    KEPT_FLOAT = auto()  # and a `--rule` that would quantize the layer is refused
    KEPT_IF_FEW = auto()  # kept in float by default, if that leaves most of the model quantized
    REFUSED = auto()  # for a dense model, unless `--dialect` was given; else noted


class Harm(Enum):
    RAISES = auto()
    LACKS_FORMAT = auto()  # it raises on that format in any model, so no other dialect or layout would help
    SILENT = auto()  # it loads other weights than were stored, and raises no error


class Rule(NamedTuple):
    engines: tuple[Engine, ...]
    reason: str
    applies: Callable[[Case], object]
    dialects: tuple[type[Dialect], ...] = ()  # none means any
    families: tuple[str, ...] = ()  # likewise
    code: Code = Code.ENGINE_FORMAT
    hint: str | None = None  # a way out that is no plain conversion
    scope: Scope = Scope.LAYER
    planned: Planned = Planned.NOTED
    harm: Harm = Harm.RAISES


_SERVERS = (VLLM, SGLANG)
_RUN = (*_SERVERS, VLLM_ASCEND, TRANSFORMERS)
_FP8, _CT = (Fp8, W4afp8), (CompressedTensors,)
_KEEP = "convert it again, and --keep that layer"

_WRITTEN = (
    Rule(
        _SERVERS,
        "its 8-bit kernels take symmetric weights only",
        lambda c: c.scheme.zero_point and c.scheme.activations != "float",
        harm=Harm.LACKS_FORMAT,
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
        "it takes experts with stacked biases only as floats, or in the MXFP4 layout of gpt-oss",
        lambda c: c.has_stacked_biases and c.deployment.dialect is not GptOss,
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (VLLM,),
        "it reorders these rows, and not their block scales",
        lambda c: (
            c.is_reordered and c.has_tall_blocks and (c.splits_a_head or not c.deployment.dialect.has_fp8_linears)
        ),
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        (SGLANG,),
        "it reorders these rows, and not their scales",
        lambda c: c.is_reordered and (c.splits_a_head or not c.deployment.dialect.has_fp8_linears),
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        (*_SERVERS, VLLM_ASCEND),
        "it sorts these rows into Q, K and V head by head, and a block covers several heads",
        lambda c: c.has_blocks_across_heads,
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it sorts all of this layer's tensors head by head, and fails on its one input scale",
        lambda c: c.config.model_type == "bloom" and c.is_named("query_key_value") and c.scheme.is_static,
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it reorders these rows, and not all that is stored for each",
        lambda c: c.is_reordered,
        (ModelSlim,),
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        (*_SERVERS, VLLM_ASCEND),
        "it multiplies by these codes with no INT8 scale",
        lambda c: c.is_named(".wo_a") and c.is_int8,
        families=("deepseek_v4",),
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        _SERVERS,
        "its kernel for these experts is only for NVIDIA's Hopper GPUs",
        lambda c: not c.is_8_bit and c.deployment.card and c.deployment.card.gfx,
        (W4afp8,),
        harm=Harm.LACKS_FORMAT,
    ),
    # vLLM
    Rule(
        (VLLM,),
        "it puts these chunks of Q, K and V in order only if they are block FP8",
        lambda c: (
            c.config.qkv_chunks(c.layer.name) > 1
            and not (c.layer.scheme and c.has_tall_blocks and c.deployment.dialect.has_fp8_linears)
        ),
        scope=Scope.MODEL,
        harm=Harm.SILENT,
    ),
    Rule(
        (VLLM, VLLM_ASCEND),
        "its scales would end past those of its fused matrix",
        lambda c: c.has_tall_blocks and not c.is_expert and c.overruns_its_fused_grid,
        _FP8,
        planned=Planned.KEPT_IF_FEW,
    ),
    Rule(
        (VLLM,),
        "the kernel that it picks for other blocks than 128x128 reads only those",
        lambda c: c.is_8_bit and c.has_tall_blocks and c.scheme.block != DEFAULT_BLOCK and not c.is_expert,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (VLLM,),
        "in this dialect it takes every routed expert for INT4, whatever the skip list says",
        lambda c: c.is_expert and c.layer.scheme is None,
        (W4afp8,),
        scope=Scope.MODEL,
    ),
    Rule((VLLM,), "it expands only FP8 there", lambda c: c.is_int8 and c.is_named("indexer.wk"), hint=_KEEP),
    Rule(
        (VLLM, VLLM_ASCEND),
        "it ends inside a block, so the fused scales are misplaced",
        lambda c: not c.is_expert and c.is_shifting,
        _FP8,
        harm=Harm.SILENT,
    ),
    Rule(
        (VLLM,),
        "under compressed-tensors, fused linears must be whole blocks",
        lambda c: c.has_a_ragged_seam,
        _CT,
    ),
    Rule(
        (VLLM,),
        "experts with dynamic per-tensor inputs run with unquantized activations",
        lambda c: c.is_8_bit and c.is_expert and c.scheme.block == PER_TENSOR and not c.scheme.is_static,
        _CT,
        code=Code.ENGINE_FALLBACK,
    ),
    # SGLang
    Rule(
        (SGLANG,),
        "it reads this layer's scales as 128x128 blocks",
        lambda c: c.is_named(".wo_a") and c.is_8_bit and not c.has_tall_blocks,
        families=("deepseek_v4",),
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        (SGLANG,),
        "on a GPU it has INT8 experts only under a flag, which takes every layer for dynamic INT8",
        lambda c: c.is_int8 and c.is_expert and not c.deployment.is_all_dynamic_int8,
        _CT,
        harm=Harm.LACKS_FORMAT,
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
        "it expands this layer as it loads, and takes its scales for 128x128 blocks",
        lambda c: c.is_named("indexer.wk") and c.scheme.block != DEFAULT_BLOCK and c.is_8_bit,
        hint=_KEEP,
        planned=Planned.KEPT_FLOAT,
        harm=Harm.SILENT,
    ),
    Rule(
        (SGLANG,),
        "it drops the block scales of this model's stacked experts",
        lambda c: c.is_stack,
        _FP8,
        ("llama4",),
        harm=Harm.SILENT,
    ),
    Rule(
        (SGLANG,),
        "it has no MXFP8 experts under compressed-tensors",
        lambda c: c.is_8_bit and c.is_expert and c.scheme.block == MX_BLOCK,
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (SGLANG,),
        "in this dialect it builds this model's tied head quantized, whatever the skip list says",
        lambda _: True,
        (ModelOpt,),
        ("whisper",),
    ),
    Rule(
        (SGLANG,),
        "it takes INT4 experts only in a checkpoint with no other format",
        lambda c: c.is_expert and c.scheme.element == INT4 and c.deployment.has_named_groups,
        _CT,
    ),
    Rule(
        (SGLANG,),
        "it decodes this linear as it loads it, and only if it has no zero points",
        lambda c: c.scheme.element == INT4 and c.scheme.zero_point and c.is_named("kv_b_proj"),
        _CT,
        hint="for it, add --keep '*.kv_b_proj'",
    ),
    Rule(
        (SGLANG,),
        "on AMD's cards it takes INT4 experts only with no zero points",
        lambda c: c.is_expert and c.scheme.zero_point and c.deployment.card and c.deployment.card.gfx,
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (SGLANG,),
        "it has room for only one static INT8 input scale in a fused layer",
        lambda c: c.is_int8 and c.scheme.is_static and fused_name(c.layer.name) != c.layer.name,
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (SGLANG,),
        "under compressed-tensors, its block scales need sm_89 or later",
        lambda c: c.is_8_bit and c.has_tall_blocks and c.deployment.card and c.deployment.lacks_fp8,
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (SGLANG,),
        f"before sm_89 its FP8 kernel takes only multiples of {MARLIN_ROWS} rows",
        lambda c: c.misses_marlins_tiles(Parallel()),
        planned=Planned.KEPT_IF_FEW,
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
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (TOKENSPEED,),
        "its experts must be in 128x128 blocks, or MXFP8",
        lambda c: c.is_expert and c.scheme.block != DEFAULT_BLOCK and c.scheme.block != MX_BLOCK,
    ),
    Rule(
        (TOKENSPEED,),
        "of AMD's GPUs it runs on gfx950 and gfx1250 only",
        lambda c: c.deployment.card and c.deployment.card.gfx not in (None, "gfx950", "gfx1250"),
        scope=Scope.MODEL,
        hint="choose another engine or card",
    ),
    Rule(
        (TOKENSPEED,),
        "the flag that it needs for compressed-tensors makes it ignore the skip list",
        lambda c: c.layer.scheme is None and c.role in ("linear", "tower"),
        _CT,
        scope=Scope.MODEL,
        harm=Harm.SILENT,
    ),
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
    Rule(
        (VLLM_ASCEND,),
        "it takes quantized experts only one by one",
        lambda c: c.is_stack and not c.was_traced,
        (ModelSlim,),
    ),
    Rule(
        (VLLM_ASCEND,),
        "it takes compressed-tensors only if symmetric and per channel",
        lambda c: (
            c.scheme.block not in (PER_ROW, MX_BLOCK) or c.scheme.zero_point or "input_zero_point" in c.layer.parts
        ),
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "of compressed-tensors it takes only W8A8, and FP8 only if dynamic",
        lambda c: c.is_8_bit and (c.scheme.activations == "float" or (c.scheme.is_static and not c.is_int8)),
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "MIX experts load only up to v0.25.1rc1",
        lambda c: c.is_expert and c.scheme.activations == "mix",
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "its experts must be dynamic",
        lambda c: c.is_expert and c.scheme.activations in ("static", "float"),
        planned=Planned.KEPT_FLOAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it uses an input offset that compressed-tensors does not store, and leaves it uninitialized",
        lambda c: c.is_8_bit and c.scheme.is_static,
        _CT,
        harm=Harm.SILENT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it takes this dialect only in blocks, with dynamic inputs",
        lambda c: not c.has_tall_blocks or c.scheme.is_static,
        _FP8,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "a 310P runs only W8A8 and W8A8_DYNAMIC",
        lambda c: (
            c.deployment.card and c.deployment.card.level < FIRST_INT4_NPU and c.scheme.activations in ("mix", "float")
        ),
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it splits this layer by columns, and so wants its scale_bias in slices",
        lambda c: c.scheme.element == INT4 and c.seen_cut == "cols" and c.bias_slices == 1,
        (ModelSlim,),
        planned=Planned.KEPT_IF_FEW,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it refuses W4A8 beside a positive `group_size`",
        lambda c: c.scheme.element == INT4 and whole_number(c.deployment.settings.get("group_size")),
        (ModelSlim,),
        hint="set `group_size` to 0 in the description",
    ),
    Rule(
        (VLLM_ASCEND,),
        "with no `version` in the description, 0.23 and older take W4A8 codes for unpacked ones",
        lambda c: c.scheme.element == INT4 and "version" not in c.deployment.settings,
        (ModelSlim,),
        code=Code.ENGINE_CAVEAT,
        hint='add "version": "1.0.0"',
    ),
    Rule(
        (VLLM_ASCEND,),
        f"only an Ascend {FIRST_FP8_NPU} runs it",
        lambda c: c.is_8_bit and not c.is_int8 and c.deployment.card is None,
        (*_FP8, *_CT),
        code=Code.ENGINE_CAVEAT,
        hint="pass --gpu to check yours",
    ),
    Rule(
        (VLLM_ASCEND,),
        "the description has no lm_head.weight, which older releases look up even if it is tied",
        lambda c: (
            c.is_named("embed_tokens")
            and c.config.ties_head
            and not any(key.endswith("lm_head.weight") for key in c.deployment.settings)
        ),
        (ModelSlim,),
        code=Code.ENGINE_CAVEAT,
        hint='add "lm_head.weight": "FLOAT"',
        scope=Scope.MODEL,
    ),
    Rule(
        (VLLM_ASCEND,),
        "it finds MXFP8's inputs only in a config of mixed precision",
        lambda c: c.is_8_bit and c.scheme.block == MX_BLOCK and not c.deployment.has_named_groups,
        _CT,
        harm=Harm.LACKS_FORMAT,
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
        harm=Harm.SILENT,
    ),
    Rule((TRANSFORMERS,), "it has no FP8 form of this model's experts", lambda c: c.is_stack, _FP8, ("llama4",)),
    Rule(
        (TRANSFORMERS,),
        "it ends inside a block, so the scales of the fused gate and up are misplaced",
        lambda c: c.is_expert and not c.deployment.lacks_fp8 and c.is_shifting,
        _FP8,
        harm=Harm.SILENT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it drops a scale named weight_scale",
        lambda c: (
            c.layer.parts["scale"].name.endswith("weight_scale")
            and c.role != "embedding"
            and word(c.deployment.settings.get("quant_method")) != "fbgemm_fp8"
        ),
        _FP8,
        harm=Harm.SILENT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it cannot quantize inputs in groups that do not divide the columns",
        lambda c: (
            c.is_8_bit
            and c.scheme.activations != "float"
            and c.scheme.block.cols < WHOLE
            and c.layer.cols % c.scheme.block.cols
        ),
        _CT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it does not load unquantized experts beside compressed-tensors INT8",
        lambda c: c.is_int8 and c.deployment.has_float_experts and not c.was_traced,
        _CT,
    ),
    Rule(
        (TRANSFORMERS,),
        "of 8-bit compressed-tensors experts it reads only per-channel or per-tensor FP8",
        lambda c: c.is_8_bit and c.is_expert and (c.is_int8 or c.scheme.block.cols < WHOLE),
        _CT,
        harm=Harm.LACKS_FORMAT,
    ),
    Rule(
        (TRANSFORMERS,),
        "it drops the global scales of NVFP4 experts",
        lambda c: c.is_expert and c.scheme.second_scale,
        hint="for it, convert the source --to int4",
        harm=Harm.SILENT,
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
        lambda c: c.config.model_type in RENAMED_ON_LOAD and not c.was_traced,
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
        lambda c: c.config.family.transposed_experts and c.is_expert and not (c.is_stack or c.was_traced),
        scope=Scope.MODEL,
        harm=Harm.SILENT,
    ),
)
DERIVED_RULES = (
    # What each engine's loader did with a tiny model of this architecture
    Rule(
        _RUN,
        "it builds this layer unquantized, whatever the config says",
        lambda c: c.is_always_float,
        planned=Planned.KEPT_IF_FEW,
        harm=Harm.SILENT,
    ),
    Rule(
        _RUN,
        "its loader for this model gets this layer wrong in this format",
        lambda c: c.failure is Failure.MISREADS,
        planned=Planned.KEPT_IF_FEW,
        harm=Harm.SILENT,
    ),
    Rule(
        _RUN,
        "its loader for this model fails on this layer in this format",
        lambda c: c.failure is Failure.REFUSES,
        planned=Planned.KEPT_IF_FEW,
    ),
    Rule(
        _RUN,
        "its loader for this model gets every linear wrong in this format and dialect",
        lambda c: c.failure_of_every_linear is Failure.MISREADS,
        harm=Harm.SILENT,
    ),
    Rule(
        _RUN,
        "its loader for this model fails on this format in this dialect",
        lambda c: c.failure_of_every_linear is Failure.REFUSES,
    ),
    Rule(
        _RUN,
        "its loader for this model does not take experts in this layout and format",
        lambda c: c.failure_of_layout is Failure.MISREADS,
        scope=Scope.MODEL,
        harm=Harm.SILENT,
    ),
    Rule(
        _RUN,
        "its loader for this model fails on experts in this layout and format",
        lambda c: c.failure_of_layout is Failure.REFUSES,
        scope=Scope.MODEL,
    ),
    Rule(
        _RUN,
        "its loader for this model was never tried on experts in this layout",
        lambda c: c.has_an_untried_layout,
        code=Code.ENGINE_CAVEAT,
        scope=Scope.MODEL,
    ),
    Rule(
        _RUN,
        "this model's head is tied to its embedding, and it has no place for a stored copy",
        lambda c: c.is_an_unwanted_head,
        hint="remove that tensor",
        scope=Scope.MODEL,
    ),
    Rule(
        (TRANSFORMERS,),
        "it cuts this matrix into several linears, which it can only if they have the model's one scheme",
        lambda c: c.is_cut_up and (c.layer.scheme is None or c.deployment.has_named_groups),
        _CT,
        scope=Scope.MODEL,
    ),
    # How each engine reads the config's lists
    Rule(
        _RUN,
        "by its own name for this layer, the config calls for another format",
        lambda c: c.was_traced and c.listing in (Built.FLOAT, Built.QUANTIZED),
        scope=Scope.MODEL,
        harm=Harm.SILENT,
    ),
    Rule(
        _RUN,
        "under its own names for the parts of this matrix, the config gives them no one format",
        lambda c: c.was_traced and c.listing in (Built.MIXED, Built.UNLISTED),
        scope=Scope.MODEL,
    ),
    Rule(
        (*_RUN, TOKENSPEED),
        "if it names this layer as most models do, the config's lists miss it",
        lambda c: not c.was_traced and c.listing,
        code=Code.ENGINE_CAVEAT,
        scope=Scope.MODEL,
    ),
)
_NO_FP8_CACHE = "convert it with --kv-dtype bf16"
_BF16_CACHE = f"serve it with `--kv-cache-dtype bfloat16`, or {_NO_FP8_CACHE}"
CACHE_RULES = (
    Rule(
        _SERVERS,
        "its loader for this model fails on KV-cache scales in this dialect",
        lambda c: c.fate_of_cache_scales is Fate.FATAL,
        hint=_NO_FP8_CACHE,
        scope=Scope.MODEL,
    ),
    Rule(
        (VLLM,),
        "the config turns on an FP8 KV cache, which for latent attention needs a GPU with FP8",
        lambda c: c.is_on_a_gpu_without_fp8 and c.starts_an_fp8_cache and caches_a_latent(c.config),
        hint=_BF16_CACHE,
        scope=Scope.MODEL,
    ),
    Rule(
        _SERVERS,
        "the config turns on an FP8 KV cache, which few attention backends have on a GPU without FP8",
        lambda c: c.is_on_a_gpu_without_fp8 and c.starts_an_fp8_cache,
        code=Code.ENGINE_CAVEAT,
        hint=f"install FlashInfer, or {_BF16_CACHE}",
        scope=Scope.MODEL,
    ),
    Rule(
        _SERVERS,
        "its loader for this model passes over KV-cache scales, and the FP8 cache that the config turns on takes 1",
        lambda c: c.fate_of_cache_scales is Fate.IGNORED and c.starts_an_fp8_cache,
        code=Code.ENGINE_CAVEAT,
        hint=_BF16_CACHE,
        scope=Scope.MODEL,
    ),
    Rule(
        (*_SERVERS, VLLM_ASCEND, TOKENSPEED),
        "its loader for this model was never tried on KV-cache scales",
        lambda c: c.fate_of_cache_scales is Fate.UNKNOWN,
        code=Code.ENGINE_CAVEAT,
        hint=f"try it before you deploy, or {_NO_FP8_CACHE}",
        scope=Scope.MODEL,
    ),
)
RULES = (*_WRITTEN, *DERIVED_RULES, *CACHE_RULES)
