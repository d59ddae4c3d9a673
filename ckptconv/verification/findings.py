"""Findings, and the table of their codes."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.errors import Fault

SEVERITIES = ("error", "warning", "info")

# code: (severity, what it means). Codes are stable: scripts may rely on them.
CODES = {
    "no-weights": ("error", "The folder holds no safetensors file."),
    "pickle": ("error", "The weights are pickled, and are never loaded."),
    "past-limit": ("error", "A file or count is past a documented limit."),
    "bad-json": ("error", "The config, index, description or tokenizer is not valid JSON."),
    "bad-config": ("error", "A setting in the config has an impossible value."),
    "bad-header": ("error", "A shard's header is not valid safetensors."),
    "truncated": ("error", "A shard is shorter than its header says, or a tokenizer's file is cut short."),
    "lfs-pointer": ("error", "A Git LFS pointer stands in for a shard or a tokenizer."),
    "missing-shard": ("error", "A shard that the index or the file names promise is absent."),
    "index-mismatch": ("error", "The index and the shards disagree."),
    "index-escapes": ("error", "The index points outside its folder."),
    "no-index": ("warning", "There are several shards and no index, which transformers needs."),
    "index-size": ("warning", "The index's `metadata` is absent, or its `total_size` is wrong."),
    "rival-weights": ("error", "A `model.safetensors` that the index omits, so that loaders disagree on the weights."),
    "trainer-prefix": ("error", "Names carry a wrapper's prefix, such as `_orig_mod.` or `module.`."),
    "adapter": ("error", "The weights are an adapter, or hold one that is not merged."),
    "missing-file": ("error", "A tokenizer, chat template or other file that the model needs is absent."),
    "duplicate-tensor": ("error", "One name is in two shards."),
    "no-config": ("warning", "There is no config.json."),
    "unsupported": ("error", "A tensor is in a format that cannot be read, and so not checked."),
    "not-convertible": ("warning", "It needs a run-time step that only its own engine has."),
    "ambiguous-grid": ("warning", "Stacked experts' scales fit two grids; `--expert-grid` says which."),
    "missing-scale": ("error", "A quantized weight has no scale."),
    "orphan-scale": ("error", "A scale has no quantized weight."),
    "rival-scales": ("error", "A weight has two scales."),
    "scale-shape": ("error", "A scale's shape does not fit its weight and block."),
    "missing-zero-point": ("error", "An asymmetric weight has no zero point."),
    "missing-part": ("error", "A tensor that the layer's scheme needs is absent."),
    "config-mismatch": ("error", "The quantization config contradicts the tensors."),
    "skip-list": ("error", "The config and the tensors disagree on whether a layer is quantized."),
    "skip-list-optional": ("warning", "The same, for a tower or MTP layer, which not every deployment loads."),
    "description-mismatch": ("error", "ModelSlim's description lacks a tensor, or gives it the wrong type."),
    "mixed-group": ("error", "Linears that engines fuse have different schemes."),
    "missing-layer": ("error", "A decoder layer is absent."),
    "extra-layer": ("warning", "A decoder layer lies past the config's count, so engines leave it out."),
    "missing-expert": ("error", "A routed expert, or one of its linears, is absent."),
    "missing-tensor": ("error", "A tensor is absent that the config, the other layers or the source have."),
    "missing-mtp": ("warning", "The config declares an MTP layer that is absent."),
    "shape-mismatch": ("error", "A shape contradicts the config or the source."),
    "deq-scale-dtype": ("error", "`deq_scale` has the wrong dtype for the model's."),
    "f16-scale": ("warning", "F16 weight scales, which the NPU's matmul can reject."),
    "non-finite": ("error", "A weight or scale holds NaN or infinity."),
    "bad-scale": ("error", "A scale is absurdly large, negative by mistake, or zero over codes that are not."),
    "unscaled-codes": ("error", "A float matrix holds 8-bit codes that have lost their scales."),
    "implausible-size": ("error", "A linear's weights are far too large or small, as under inverted scales."),
    "zeroed": ("error", "A matrix or norm is largely zeros, or a file has a hole of zeros."),
    "idle-layer": ("warning", "An expert, tower or draft layer is largely zeros, which some releases have."),
    "zero-scale": ("warning", "A scale is zero, over codes that are all zero."),
    "not-power-of-two": ("error", "The config claims `ue8m0`, but a scale is no power of two."),
    "deq-scale": ("error", "`deq_scale` is not `input_scale * weight_scale`."),
    "quant-bias": ("error", "`quant_bias` contradicts the weights and bias."),
    "ignored-offset": ("error", "`weight_offset` is not zero in a layer whose kernel ignores it."),
    "asymmetric-w8a16": ("warning", "W8A16 has offsets, whose sign msmodelslim and the NPU read differently."),
    "unequal-input-scales": ("error", "Fused Ascend linears differ in the input scale that they must share."),
    "unequal-scales": ("warning", "Fused linears have different per-tensor scales, so engines requantize them."),
    "value-mismatch": ("error", "Values differ from the source's by more than the scheme allows."),
    "update-erased": ("error", "The source is a light fine-tune, and rounding has undone it."),
    "config-differs": ("error", "A setting of the source's config, such as RoPE's, is changed or lost."),
    "config-tuned": ("warning", "The same, for a token id, the context length, or a setting that may be a default."),
    "file-differs": ("error", "The tokenizer, a chat template or a processor is not the source's."),
    "file-tuned": ("warning", "The same, for sampling settings or for what transformers rewrites as it saves."),
    "added-mtp": ("info", "There are draft (MTP) layers that the source lacks."),
    "extra-tensor": ("warning", "A tensor is not in the source."),
    "not-comparable": ("error", "It cannot be compared with the source: it is rotated, or cannot be read."),
    "bad-calibration": ("error", "The record of its smoothing is damaged."),
    "engine-format": ("error", "The engine, or the GPU, cannot run this format."),
    "engine-caveat": (
        "warning",
        "It loads right only with a flag or on some hardware, or whether it does is not known.",
    ),
    "engine-fallback": ("warning", "It runs, but with unquantized activations or a slower kernel."),
    "engine-parallel": ("error", "Heads, experts or widths do not divide among the ranks."),
    "split-cuts-block": ("error", "A tensor-parallel split falls inside a scale block."),
    "split-refines-block": ("warning", "The same, where the engine copes, at a cost in speed."),
    "kv-dtype": ("error", "The engine cannot keep this model's KV cache in that type on that GPU."),
    "kv-replicated": ("info", "There are fewer KV heads than ranks, so ranks hold copies."),
}


@dataclass(frozen=True)
class Finding:
    code: str
    severity: str
    tensor: str | None  # or the file or layer that it is about
    message: str
    hint: str
    check: str  # structure, values, against or engine

    def fails(self, strict: bool) -> bool:
        return self.severity == "error" or (strict and self.severity == "warning")

    @classmethod
    def of(cls, fault: Fault, check: str) -> Finding:
        return cls(fault.code, CODES[fault.code][0], fault.subject or None, fault.message, fault.hint, check)
