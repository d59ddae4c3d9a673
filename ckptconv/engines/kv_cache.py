"""The KV cache that an engine keeps for a config: whether it can, and its bytes per token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ckptconv.engines.cards import FIRST_BLACKWELL, Card
from ckptconv.engines.catalog import TOKENSPEED, TRANSFORMERS, VLLM_ASCEND, Engine
from ckptconv.errors import Code, Fault, unknown_name
from ckptconv.model.config import ModelConfig, word

KV_BYTES = {"bf16": 2, "fp8": 1}
_OWN_LAYOUTS = {TRANSFORMERS: ("DSA", "MLA"), VLLM_ASCEND: ("DSA",)}
_SCALE_GROUP = 128  # FP8 values to one float32 scale
_HYBRID_KEYS = (
    "hybrid_layer_pattern hybrid_override_pattern full_attention_interval linear_attn_config compress_ratios "
    "num_kv_shared_layers attention_chunk_size mamba_d_state state_size block_configs"
)


@dataclass
class KvCache:
    attention: str | None  # MHA, GQA, MLA or DSA
    engine: str
    dtype: str
    bytes_per_token: int | None  # all layers, one rank; no MTP layers or page padding
    not_modelled: str | None = None  # why there is no figure
    tokens: int | None = None  # that fit in the memory given

    def bytes_for(self, context: int) -> int | None:
        """What one sequence of that many tokens holds on one rank."""
        return None if self.bytes_per_token is None else self.bytes_per_token * context

    def tokens_in(self, room: int, context: int) -> int | None:
        """How many tokens fit in `room` bytes, as sequences of `context` tokens."""
        each = self.bytes_for(context)
        return max(room, 0) * context // each if each else None

    def summary(self) -> str:
        if self.bytes_per_token is None:
            return f"not modelled: {self.not_modelled}"
        return f"{self.bytes_per_token:,} bytes a token on each rank"


def kv_dtype_name(typed: str) -> str:
    name = {"bfloat16": "bf16", "fp8_e4m3": "fp8"}.get(word(typed), word(typed))
    if name not in KV_BYTES:
        raise unknown_name("KV dtype", typed, KV_BYTES)
    return name


def _is_sparse(config: ModelConfig) -> bool:
    return bool(config.number("kv_lora_rank")) and "index_head_dim" in config.text


def check_cache(config: ModelConfig, engine: Engine, dtype: str, card: Card | None) -> Iterator[Fault]:
    if engine is TOKENSPEED and dtype == "fp8" and _is_sparse(config):
        message = f"{engine} keeps an FP8 KV cache for sparse attention only on Blackwell or CDNA4"
        if card is None:
            yield Fault(Code.ENGINE_CAVEAT, "kv_cache", message, "pass --gpu to check yours")
        elif card.level < FIRST_BLACKWELL:
            yield Fault(Code.KV_DTYPE, "kv_cache", f"{message}, which {card.name} is not", "use --kv-dtype bf16")


def kv_cache(config: ModelConfig, engine: Engine, dtype: str, tp: int) -> KvCache:
    layers, latent, size = config.layer_count, config.number("kv_lora_rank"), KV_BYTES[dtype]
    attention = (
        "DSA" if _is_sparse(config) else "MLA" if latent else "MHA" if config.kv_heads == config.heads else "GQA"
    )
    if why := _why_not_modelled(config, attention, engine, dtype):
        return KvCache(None, engine.name, dtype, None, why)
    assert layers and config.kv_heads and config.head_dim
    if not latent:
        width = config.head_dim + (config.number("v_head_dim") or config.head_dim)
        return KvCache(attention, engine.name, dtype, layers * max(config.kv_heads // tp, 1) * width * size)
    rope = config.number("qk_rope_head_dim") or 0
    row, index = (latent + rope) * size, 0
    if attention == "DSA":
        if (
            dtype == "fp8" and engine is not TOKENSPEED
        ):  # FlashMLA keeps scales with the codes, and the rope part in BF16
            row = latent + latent // _SCALE_GROUP * 4 + rope * 2
        width = config.number("index_head_dim") or 0
        index = (width + width // _SCALE_GROUP * 4) * (layers if engine is TOKENSPEED else _indexers(config, layers))
    return KvCache(attention, engine.name, dtype, layers * row + index)


def _indexers(config: ModelConfig, layers: int) -> int:
    types, pattern = config.text.get("indexer_types"), config.text.get("index_topk_pattern")
    if isinstance(types, list):
        return types[:layers].count("full")
    if isinstance(pattern, list | str):
        return layers - pattern[:layers].count("S")
    stated = config.text.get("index_skip_topk_offset")
    offset, frequency = stated if type(stated) is int else 2, config.number("index_topk_freq") or 1
    first = min(max(offset, 0), layers)  # these all own one
    return first + (layers - offset) // frequency - (first - offset) // frequency


def _why_not_modelled(config: ModelConfig, attention: str, engine: Engine, dtype: str) -> str | None:
    text, types = config.text, config.text.get("layer_types")
    window = config.number("sliding_window")
    slides = (
        window
        and text.get("use_sliding_window") is not False
        and window < (config.number("max_position_embeddings") or window + 1)
    )
    if config.family.unmodelled_cache:
        return config.family.unmodelled_cache
    if text.get("is_encoder_decoder"):
        return "it is an encoder-decoder"
    mixed = isinstance(types, list) and any(kind != "full_attention" and "sparse" not in str(kind) for kind in types)
    if mixed or (slides and not isinstance(types, list)) or any(text.get(key) for key in _HYBRID_KEYS.split()):
        return "it has sliding-window, linear or compressed attention, with no one size per token"
    if not (config.layer_count and config.kv_heads and config.head_dim):
        return "the config does not give its layers and heads"
    if attention == "DSA" and (config.number("index_head_dim") or 1) % _SCALE_GROUP:
        return f"index_head_dim is not a positive multiple of {_SCALE_GROUP}"
    if attention in _OWN_LAYOUTS.get(engine, ()) or (engine in _OWN_LAYOUTS and dtype == "fp8"):
        return f"{engine.name}'s {dtype} {attention} cache has a layout of its own"
    return None
