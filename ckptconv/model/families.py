"""What is particular to a model family: one row each, by `model_type`."""

from __future__ import annotations

from typing import NamedTuple


class Family(NamedTuple):
    linears: tuple[str, ...] = ()  # module names that are plain linears here, beyond the common ones
    conv1d: bool = False  # its "linears" are stored [in, out], which no quantized loader reads
    tied_heads: tuple[str, ...] = ()  # linears that the model may have and its checkpoint leaves out
    renamed: tuple[str, str] | None = None  # a part of its module names, and what some loader has in its place
    transposed_experts: bool = False  # stacked experts are [E, in, out], and transformers loads no other layout
    batched_experts: bool = False  # transformers multiplies by the whole stack, not by one expert at a time
    stacked_fp8: bool = False  # engines load its block-FP8 experts stacked, as its own releases have them
    reorders_qk: bool = False  # engines reorder the rows of each query and key head as they load it
    counted_per_layer: int = 1  # 2 if its config counts a stored layer's attention and MLP as a layer each
    varied_layers: bool = False  # their sizes differ, and its config need not say so
    is_encoder: bool = False
    declares_expert_dtype: bool = False
    unmodelled_cache: str | None = None  # why its KV cache has no one size per token


_ENCODER_HEADS = (
    *("cls.predictions.decoder", "lm_head.decoder", "vocab_projector"),
    *("pooler.dense", "pre_classifier", "classifier", "qa_outputs"),
)


def _encoder(prefix: str, *linears: str) -> Family:
    """Encoders are often loaded with no head, and then without the first word of their names."""
    return Family(
        linears=linears or ("query", "key", "value", "dense"),
        tied_heads=_ENCODER_HEADS,
        renamed=(f"{prefix}.", ""),
        is_encoder=True,
        unmodelled_cache="an encoder keeps none",
    )


_BATCHED = Family(transposed_experts=True, batched_experts=True)
_LLAMA4 = _BATCHED._replace(reorders_qk=True, unmodelled_cache="it uses chunked attention")
# SGLang rewrites the longer prefix in a config's lists, but not in its own module names.
_QWEN3_VL = Family(renamed=("model.language_model.", "language_model."))
_QWEN3_VL_MOE = _QWEN3_VL._replace(transposed_experts=True, stacked_fp8=True)

FAMILIES = {
    "beit": _encoder("beit"),
    "bert": _encoder("bert"),
    "deepseek_v4": Family(declares_expert_dtype=True, unmodelled_cache="it is compressed"),
    "deit": _encoder("deit"),
    "dinov2": _encoder("dinov2"),
    "distilbert": _encoder("distilbert", "q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2"),
    "dory": Family(counted_per_layer=2),
    "gpt2": Family(conv1d=True),
    "gpt_bigcode": Family(linears=("c_attn", "c_proj", "c_fc")),
    "gpt_oss": _BATCHED,
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "mimo_v2_flash": Family(varied_layers=True),
    "minimax_m2": Family(renamed=("block_sparse_moe", "mlp")),  # in vLLM
    "nemotron_h": Family(renamed=("backbone.", "model.")),
    "openai-gpt": Family(conv1d=True),
    "modernbert-decoder": Family(tied_heads=("decoder",)),
    "phimoe": Family(renamed=("block_sparse_moe.gate", "mlp.router")),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL_MOE,
    "qwen3_vl_moe_text": _QWEN3_VL_MOE,
    "roberta": _encoder("roberta"),
    "starcoder2": Family(linears=("c_proj", "c_fc")),
    "t5": Family(linears=("q", "k", "v", "o", "wi", "wi_0", "wi_1")),
    "vit": _encoder("vit"),
    "whisper": Family(tied_heads=("proj_out",)),
    "xlm-roberta": _encoder("roberta"),
}
