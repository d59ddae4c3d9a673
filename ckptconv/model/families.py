"""What is particular to a model family: one row each. A family with nothing unusual needs none."""

from __future__ import annotations

from typing import NamedTuple


class Renaming(NamedTuple):
    stored: str  # a part of its module names
    loaded: str  # what some loader has in its place


class Family(NamedTuple):
    model_types: tuple[str, ...] = ()  # as config.json spells them; the first names the family
    linears: tuple[str, ...] = ()  # last words of module names that are plain linears here, beyond `PROJECTIONS`
    conv1d: bool = False  # its "linears" are stored [in, out], which no quantized loader reads
    tied_heads: tuple[str, ...] = ()  # linears that the model may have and its checkpoint leaves out
    renamed: Renaming | None = None  # for one that the engines could not be run on
    transposed_experts: bool = False  # stacked experts are [E, in, out]
    batched_experts: bool = False  # its code multiplies by the whole stack, not by one expert at a time
    stacked_fp8: bool = False  # its own FP8 releases stack their experts
    reorders_qk: bool = False  # engines reorder the rows of each query and key head as they load it
    interleaves_qkv: bool = False  # its fused matrix holds Q, K and V of one head, then those of the next
    counted_per_layer: int = 1  # 2 if its config counts a stored layer's attention and MLP as a layer each
    varied_layers: bool = False  # their sizes differ, and its config need not say so
    blocks_by_head: bool = False  # its FP8 releases quantized the K and V of each head as one matrix
    has_layer_norms: bool = False  # with biases, though its config speaks of RMS norms
    is_encoder: bool = False
    declares_expert_dtype: bool = False
    unmodelled_cache: str | None = None  # why its KV cache cannot be sized

    @property
    def name(self) -> str | None:
        return next(iter(self.model_types), None)


_ENCODER_HEADS = (
    *("cls.predictions.decoder", "lm_head.decoder", "vocab_projector"),
    *("pooler.dense", "pre_classifier", "classifier", "qa_outputs"),
)


def _encoder(*model_types: str, linears: tuple[str, ...] = ("query", "key", "value", "dense")) -> Family:
    """Encoders are often loaded with no head, and then without the first word of their names."""
    return Family(
        model_types,
        linears,
        tied_heads=_ENCODER_HEADS,
        renamed=Renaming(f"{model_types[0]}.", ""),
        is_encoder=True,
        unmodelled_cache="an encoder keeps none",
    )


_ROWS = (
    _encoder("beit"),
    _encoder("bert"),
    Family(("bloom", "falcon", "gpt_neox", "persimmon"), interleaves_qkv=True),
    Family(
        ("deepseek_v4",),
        renamed=Renaming(".attn.", ".self_attn."),
        declares_expert_dtype=True,
    ),
    _encoder("deit"),
    _encoder("dinov2"),
    _encoder("distilbert", linears=("q_lin", "k_lin", "v_lin", "out_lin", "lin1", "lin2")),
    Family(("dory",), counted_per_layer=2),
    Family(("gpt2", "openai-gpt"), conv1d=True),
    Family(("gpt_bigcode",), linears=("c_attn", "c_proj", "c_fc")),
    Family(("gpt_oss",), transposed_experts=True, batched_experts=True),
    Family(
        ("llama4", "llama4_text"),
        transposed_experts=True,
        batched_experts=True,
        reorders_qk=True,
    ),
    Family(("mimo_v2_flash",), varied_layers=True, blocks_by_head=True),
    Family(("modernbert-decoder",), tied_heads=("decoder",)),
    Family(("phimoe",), has_layer_norms=True),
    Family(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")),
    Family(("qwen3_vl_moe", "qwen3_vl_moe_text"), transposed_experts=True, stacked_fp8=True),
    _encoder("roberta", "xlm-roberta"),
    Family(("starcoder2",), linears=("c_proj", "c_fc")),
    Family(("t5",), linears=("q", "k", "v", "o", "wi", "wi_0", "wi_1")),
    _encoder("vit"),
    Family(("whisper",), tied_heads=("proj_out",)),
)
FAMILIES = {model_type: family for family in _ROWS for model_type in family.model_types}
