"""What is particular to a model family: one row each, by `model_type`."""

from __future__ import annotations

from typing import NamedTuple


class Family(NamedTuple):
    linears: tuple[str, ...] = ()  # module names that are plain linears here, beyond the common ones
    conv1d: bool = False  # its "linears" are stored [in, out], which no quantized loader reads
    tied_heads: tuple[str, ...] = ()  # linears that the model may have and its checkpoint leaves out
    transposed_experts: bool = False  # stacked experts are [E, in, out]
    is_encoder: bool = False
    declares_expert_dtype: bool = False
    unmodelled_cache: str | None = None  # why its KV cache has no one size per token


_TRANSPOSED = Family(transposed_experts=True)
_BERT = Family(
    linears=("query", "key", "value", "dense"),
    tied_heads=("cls.predictions.decoder", "lm_head.decoder", "pooler.dense", "classifier", "qa_outputs"),
    is_encoder=True,
    unmodelled_cache="an encoder keeps none",
)

FAMILIES = {
    "bert": _BERT,
    "deepseek_v4": Family(declares_expert_dtype=True, unmodelled_cache="it is compressed"),
    "gpt2": Family(conv1d=True),
    "gpt_bigcode": Family(linears=("c_attn", "c_proj", "c_fc")),
    "gpt_oss": _TRANSPOSED,
    "llama4": Family(transposed_experts=True, unmodelled_cache="it uses chunked attention"),
    "llama4_text": Family(transposed_experts=True, unmodelled_cache="it uses chunked attention"),
    "openai-gpt": Family(conv1d=True),
    "qwen3_vl_moe": _TRANSPOSED,
    "qwen3_vl_moe_text": _TRANSPOSED,
    "roberta": _BERT,
    "starcoder2": Family(linears=("c_proj", "c_fc")),
    "t5": Family(linears=("q", "k", "v", "o", "wi", "wi_0", "wi_1")),
    "whisper": Family(tied_heads=("proj_out",)),
}
