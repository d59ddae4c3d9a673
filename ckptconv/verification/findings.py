"""Findings, and the table of their codes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ckptconv.errors import Code, Fault


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"

    @property
    def rank(self) -> int:
        """The gravest sorts first."""
        return list(Severity).index(self)


class Meaning(NamedTuple):
    severity: Severity
    text: str


ERROR, WARNING, INFO = Severity.ERROR, Severity.WARNING, Severity.INFO

# Codes are stable: scripts may rely on them.
MEANINGS = {
    Code.NO_WEIGHTS: Meaning(ERROR, "The folder holds no safetensors file."),
    Code.PICKLE: Meaning(ERROR, "The weights are pickled, and not in safetensors files."),
    Code.PAST_LIMIT: Meaning(ERROR, "A file or count is past one of the [limits](large-jobs.md#limits)."),
    Code.BAD_JSON: Meaning(ERROR, "The config, index, description or tokenizer is not valid JSON."),
    Code.BAD_CONFIG: Meaning(ERROR, "A setting in the config has an impossible value."),
    Code.BAD_HEADER: Meaning(ERROR, "A shard's header is not valid safetensors."),
    Code.TRUNCATED: Meaning(ERROR, "A shard is shorter than its header says, or a tokenizer's file is cut short."),
    Code.LFS_POINTER: Meaning(ERROR, "A Git LFS pointer stands in for a shard or a tokenizer."),
    Code.MISSING_SHARD: Meaning(ERROR, "A shard that the index or the file names promise is absent."),
    Code.INDEX_MISMATCH: Meaning(ERROR, "The index and the shards disagree."),
    Code.INDEX_ESCAPES: Meaning(ERROR, "The index points outside its folder."),
    Code.NO_INDEX: Meaning(WARNING, "There are several shards and no index, which some loaders need."),
    Code.INDEX_SIZE: Meaning(WARNING, "The index's `metadata` is absent, or its `total_size` is wrong."),
    Code.RIVAL_WEIGHTS: Meaning(
        ERROR, "A `model.safetensors` that the index omits, so that loaders disagree on the weights."
    ),
    Code.TRAINER_PREFIX: Meaning(ERROR, "Names carry a wrapper's prefix, such as `_orig_mod.` or `module.`."),
    Code.ADAPTER: Meaning(ERROR, "The weights are an adapter, or hold one that is not merged."),
    Code.MISSING_FILE: Meaning(ERROR, "A tokenizer, chat template or other file that the model needs is absent."),
    Code.DUPLICATE_TENSOR: Meaning(ERROR, "One name is in two shards."),
    Code.NO_CONFIG: Meaning(WARNING, "There is no config.json."),
    Code.UNSUPPORTED: Meaning(ERROR, "A tensor is in a format that cannot be read, and so not checked."),
    Code.NOT_CONVERTIBLE: Meaning(WARNING, "The checkpoint needs a step at run time that only its own engine has."),
    Code.AMBIGUOUS_GRID: Meaning(
        WARNING, "Stacked experts' scales can be read in two ways; `--expert-grid` picks one."
    ),
    Code.MISSING_SCALE: Meaning(ERROR, "A quantized weight has no [scale](glossary.md#scale)."),
    Code.ORPHAN_SCALE: Meaning(ERROR, "A scale has no quantized weight."),
    Code.RIVAL_SCALES: Meaning(ERROR, "A weight has two scales."),
    Code.SCALE_SHAPE: Meaning(ERROR, "A scale's shape does not fit its weight and block."),
    Code.MISSING_ZERO_POINT: Meaning(ERROR, "A weight has no zero point, which its asymmetric format needs."),
    Code.MISSING_PART: Meaning(ERROR, "A tensor that the layer's format needs is absent."),
    Code.CONFIG_MISMATCH: Meaning(ERROR, "The quantization config contradicts the tensors."),
    Code.SKIP_LIST: Meaning(ERROR, "The config and the tensors disagree on whether a layer is quantized."),
    Code.SKIP_LIST_OPTIONAL: Meaning(
        WARNING,
        "The config and tensors disagree on whether an optional tower or [MTP](glossary.md#mtp) layer is quantized.",
    ),
    Code.DESCRIPTION_MISMATCH: Meaning(ERROR, "ModelSlim's description lacks a tensor, or gives it the wrong type."),
    Code.MIXED_GROUP: Meaning(
        ERROR, "The linears of one [fused group](glossary.md#fused-group) have different formats."
    ),
    Code.MISSING_LAYER: Meaning(ERROR, "A decoder layer is absent."),
    Code.EXTRA_LAYER: Meaning(WARNING, "A decoder layer lies past the config's count, so engines leave it out."),
    Code.MISSING_EXPERT: Meaning(ERROR, "A routed expert, or one of its linears, is absent."),
    Code.MISSING_TENSOR: Meaning(ERROR, "A tensor is absent that the config, the other layers or the source have."),
    Code.MISSING_MTP: Meaning(WARNING, "The config declares an MTP layer that is absent."),
    Code.SHAPE_MISMATCH: Meaning(ERROR, "A shape contradicts the config or the source."),
    Code.DEQ_SCALE_DTYPE: Meaning(ERROR, "`deq_scale` has the wrong dtype for the model's."),
    Code.F16_SCALE: Meaning(WARNING, "The weight scales are F16, which an Ascend NPU can reject."),
    Code.NON_FINITE: Meaning(ERROR, "A weight or scale holds NaN or infinity."),
    Code.BAD_SCALE: Meaning(
        ERROR, "A scale is absurdly large, negative by mistake, or zero over a nonzero [code](glossary.md#code)."
    ),
    Code.UNSCALED_CODES: Meaning(ERROR, "A float matrix holds 8-bit codes that have lost their scales."),
    Code.IMPLAUSIBLE_SIZE: Meaning(ERROR, "A linear's weights are far too large or small, as under inverted scales."),
    Code.ZEROED: Meaning(ERROR, "A matrix or norm is largely zeros, or a file has a hole of zeros."),
    Code.IDLE_LAYER: Meaning(WARNING, "An expert, tower or draft layer is largely zeros, as in some releases."),
    Code.ZERO_SCALE: Meaning(WARNING, "A scale is zero, over codes that are all zero."),
    Code.UNSCALED_CACHE: Meaning(WARNING, "The config declares an FP8 KV cache, and no layer has scales for it."),
    Code.NOT_POWER_OF_TWO: Meaning(ERROR, "The config claims `ue8m0`, but a scale is not a power of two."),
    Code.DEQ_SCALE: Meaning(ERROR, "`deq_scale` is not `input_scale * weight_scale`."),
    Code.QUANT_BIAS: Meaning(ERROR, "`quant_bias` contradicts the weights and bias."),
    Code.SCALE_BIAS: Meaning(ERROR, "W4A8's `scale_bias` contradicts the weights."),
    Code.IGNORED_OFFSET: Meaning(ERROR, "`weight_offset` is not zero in a layer whose kernel ignores it."),
    Code.ASYMMETRIC_W8A16: Meaning(WARNING, "W8A16 has offsets, whose sign msmodelslim and the NPU read differently."),
    Code.UNEQUAL_GLOBAL_SCALES: Meaning(ERROR, "Fused NVFP4 linears differ in a global scale that they must share."),
    Code.UNEQUAL_INPUT_SCALES: Meaning(ERROR, "Fused Ascend linears differ in the input scale that they must share."),
    Code.UNEQUAL_SCALES: Meaning(
        WARNING, "Fused linears have different per-tensor scales, so engines requantize them."
    ),
    Code.VALUE_MISMATCH: Meaning(
        ERROR, "Values differ from the source's by more than their [bound](verifying.md#bounds)."
    ),
    Code.FAR_ROW: Meaning(WARNING, "A few rows of a GPTQ or AutoRound file are far from the source's, as can happen."),
    Code.UPDATE_ERASED: Meaning(ERROR, "The source is a light fine-tune, and rounding has undone it."),
    Code.CONFIG_DIFFERS: Meaning(ERROR, "A setting of the source's config, such as RoPE's, is changed or lost."),
    Code.CONFIG_TUNED: Meaning(WARNING, "A token id, the context length or a possible default is not the source's."),
    Code.FILE_DIFFERS: Meaning(ERROR, "The tokenizer, a chat template or a processor is not the source's."),
    Code.FILE_TUNED: Meaning(
        WARNING, "Sampling settings, or parts of a file that saving rewrites, are not the source's."
    ),
    Code.ADDED_MTP: Meaning(INFO, "There are draft (MTP) layers that the source lacks."),
    Code.EXTRA_TENSOR: Meaning(WARNING, "A tensor is not in the source."),
    Code.NOT_COMPARABLE: Meaning(
        ERROR, "The checkpoint cannot be compared with its source, as one is rotated or unreadable."
    ),
    Code.BAD_CALIBRATION: Meaning(ERROR, "The record of the [smoothing](glossary.md#smoothing) is damaged."),
    Code.ENGINE_FORMAT: Meaning(ERROR, "The engine or the card refuses the checkpoint, or misreads it."),
    Code.ENGINE_CAVEAT: Meaning(
        WARNING, "The checkpoint needs a flag or certain hardware, or it is not known to load."
    ),
    Code.ENGINE_FALLBACK: Meaning(WARNING, "The model runs, but with unquantized activations or a slower kernel."),
    Code.ENGINE_UNKNOWN: Meaning(WARNING, "The engine has no code for this architecture, or was never run on it."),
    Code.ENGINE_PARALLEL: Meaning(ERROR, "Heads, experts or widths do not divide among the ranks."),
    Code.SPLIT_CUTS_BLOCK: Meaning(ERROR, "A tensor-parallel split falls inside a scale block."),
    Code.SPLIT_REFINES_BLOCK: Meaning(WARNING, "A split falls inside a scale block; the engine copes, but is slower."),
    Code.KV_DTYPE: Meaning(ERROR, "The engine cannot keep this model's KV cache in that type on that GPU."),
    Code.KV_REPLICATED: Meaning(INFO, "There are fewer KV heads than ranks, so ranks hold copies."),
    Code.NO_ROOM: Meaning(ERROR, "The weights do not fit the ranks that you named, or eight if you named none."),
    Code.LITTLE_ROOM: Meaning(WARNING, "The weights leave under 15% of a rank's memory, or need more than one rank."),
}


@dataclass(frozen=True)
class Finding:
    code: Code
    severity: Severity
    tensor: str | None  # or the file or layer that it is about
    message: str
    hint: str
    check: str  # structure, values, against or engine

    def fails(self, strict: bool) -> bool:
        return self.severity is ERROR or (strict and self.severity is WARNING)

    @classmethod
    def of(cls, fault: Fault, check: str) -> Finding:
        return cls(fault.code, MEANINGS[fault.code].severity, fault.subject or None, fault.message, fault.hint, check)
