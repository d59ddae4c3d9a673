"""The bytes that each layer's caches take on one rank, in an engine's layout."""

from __future__ import annotations

import re
from collections import Counter

from ckptconv.engines.cache_pool import Held, Page
from ckptconv.engines.catalog import SGLANG, TOKENSPEED, VLLM, VLLM_ASCEND, Engine
from ckptconv.engines.shares import rounded_up
from ckptconv.model.config import ModelConfig, word
from ckptconv.model.layer_kinds import Kind, NotModelled, needed, refuse_signs, window_of
from ckptconv.model.states import STATE_SIGNS, may_have_state, state_of

KV_BYTES = {"bf16": 2, "fp8": 1}
_BF16, _FLOAT32 = 2, 4
_SCALE_GROUP = 128  # FP8 values to one float32 scale
_HEAD_KEYS = frozenset(("head_dim", "v_head_dim", "num_key_value_heads", "num_attention_heads"))
_INDEXER_SIGNS = re.compile("^index_")


def is_sparse(config: ModelConfig) -> bool:
    return bool(config.number("kv_lora_rank")) and "index_head_dim" in config.text


def keeps_latents(config: ModelConfig, engine: Engine) -> bool:
    """vLLM has no kernel for MiniCPM3's narrow latents, and caches the keys and values that they expand to."""
    is_expanded = config.model_type == "minicpm3" and engine in (VLLM, VLLM_ASCEND)
    return bool(config.number("kv_lora_rank")) and not is_expanded


def kv_heads(config: ModelConfig) -> int | None:
    if config.text.get("multi_query") and not config.text.get("new_decoder_architecture"):
        return 1
    others = ("num_attention_groups", "num_query_groups", "multi_query_group_num", "n_head_kv")
    return config.number("num_key_value_heads", "num_kv_heads", *others) or config.heads


def layer_caches(config: ModelConfig, kinds: list[Kind], engine: Engine, dtype: str, tp: int) -> Counter[Held]:
    """How many layers hold each."""
    if not may_have_state(config):
        refuse_signs(config, STATE_SIGNS)
    if not is_sparse(config):
        refuse_signs(config, _INDEXER_SIGNS)
    if config.number("kv_lora_rank") and not {Kind.FULL, *([] if is_sparse(config) else [Kind.STATE])} >= set(kinds):
        raise NotModelled("it mixes latent attention with layers of another kind")
    # The last layers may read the caches of earlier ones. SGLang is not known to save that memory.
    sharing = 0 if engine is SGLANG else config.number("num_kv_shared_layers") or 0
    caches: Counter[Held] = Counter()
    for kind, own in zip(kinds[: max(len(kinds) - sharing, 0)], _own_settings(config, kinds), strict=False):
        if kind in (Kind.STATE, Kind.FULL_AND_STATE):
            caches[Held(Kind.STATE, _state_bytes(config, engine, tp))] += 1
        if kind not in (Kind.STATE, Kind.NOTHING):
            row = _latent_row(own, engine, dtype) if keeps_latents(own, engine) else _row(own, dtype, tp)
            reach = _reach(config, kind)
            caches[Held(kind, row, reach) if reach else Held(Kind.FULL, row)] += 1
    if is_sparse(config):
        caches[Held(Kind.FULL, _index_row(config, engine))] += _indexers(config, len(kinds), engine)
    if not (caches and all(held.size for held in caches)):
        raise NotModelled("its layers keep nothing")
    return caches


def _reach(config: ModelConfig, kind: Kind) -> int | None:
    if kind is Kind.WINDOW:
        needed(config, "sliding_window", "sliding_window_size")
        return window_of(config)
    return config.number("attention_chunk_size") if kind is Kind.CHUNK else None


def _own_settings(config: ModelConfig, kinds: list[Kind]) -> list[ModelConfig]:
    """The config as each layer reads it: some have other heads."""
    text, listed = config.text, config.text.get("per_layer_config")
    if listed:
        if not isinstance(listed, dict) or not all(
            key.isdecimal() and isinstance(own, dict) and own.keys() <= _HEAD_KEYS for key, own in listed.items()
        ):
            raise NotModelled("its `per_layer_config` changes more than the heads")
        by_layer = {key.lstrip("0"): own for key, own in listed.items()}
        heads = {key: text[key] for key in (*_HEAD_KEYS, "hidden_size", "kv_lora_rank") if key in text}
        changes = (by_layer.get(str(layer).lstrip("0")) for layer in range(len(kinds)))
        return [ModelConfig(heads | own) if own else config for own in changes]
    full = {}
    if config.model_type.startswith("gemma4") and listed is None:
        full["head_dim"] = needed(config, "global_head_dim")
        if text.get("attention_k_eq_v") and text.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = needed(config, "num_global_key_value_heads")
    elif config.model_type == "zamba2":
        full["head_dim"] = needed(config, "attention_head_dim")
    elif config.model_type == "mimo_v2_flash":
        needed(config, "swa_num_key_value_heads")  # transformers doubles them without saying so
    windowed = {key: text[f"swa_{key}"] for key in _HEAD_KEYS if text.get(f"swa_{key}")}
    with_window, without = ModelConfig(text | windowed), ModelConfig(text | full)
    return [with_window if kind is Kind.WINDOW else without for kind in kinds]


def _row(config: ModelConfig, dtype: str, tp: int) -> int:
    if config.number("kv_lora_rank"):  # values are padded to the width of keys
        width = needed(config, "qk_nope_head_dim") + needed(config, "qk_rope_head_dim")
        return max(needed(config, "num_attention_heads") // tp, 1) * 2 * width * KV_BYTES[dtype]
    heads, size = kv_heads(config), config.number("head_dim", "kv_channels") or config.head_dim
    if not (heads and size):
        raise NotModelled("the config does not give its layers and heads")
    return max(heads // tp, 1) * (size + (config.number("v_head_dim") or size)) * KV_BYTES[dtype]


def _latent_row(config: ModelConfig, engine: Engine, dtype: str) -> int:
    latent, rope = needed(config, "kv_lora_rank"), config.number("qk_rope_head_dim") or 0
    if is_sparse(config) and dtype == "fp8" and engine is not TOKENSPEED:
        return _scaled(latent) + rope * _BF16
    return (latent + rope) * KV_BYTES[dtype]


def _scaled(width: int) -> int:
    return width + width // _SCALE_GROUP * _FLOAT32


def _index_row(config: ModelConfig, engine: Engine) -> int:
    width = config.number("index_head_dim")
    if not width or width % _SCALE_GROUP:
        raise NotModelled(f"index_head_dim is not a positive multiple of {_SCALE_GROUP}")
    return width * _BF16 if engine is VLLM_ASCEND else _scaled(width)


def _indexers(config: ModelConfig, layers: int, engine: Engine) -> int:
    types, pattern = config.text.get("indexer_types"), config.text.get("index_topk_pattern")
    if engine is TOKENSPEED:
        return layers
    if isinstance(types, list) and engine is not VLLM_ASCEND:
        return types[:layers].count("full")
    if isinstance(pattern, list | str):
        return layers - pattern[:layers].count("S")
    stated = config.text.get("index_skip_topk_offset")
    offset, frequency = stated if type(stated) is int else 2, config.number("index_topk_freq") or 1
    return sum(max(layer - offset + 1, 0) % frequency == 0 for layer in range(layers))


def _state_bytes(config: ModelConfig, engine: Engine, tp: int) -> int:
    state = state_of(config, tp)
    is_float32 = state.is_float32
    if engine is SGLANG:
        is_float32 = word(config.text.get("mamba_ssm_dtype")) not in ("bfloat16", "float16")
    return state.convolution * _BF16 + state.recurrent * (_FLOAT32 if is_float32 else _BF16)


def compressed_pages(config: ModelConfig, kinds: list[Kind]) -> tuple[Counter[Page], int]:
    """DeepSeek V4's pages in vLLM, whose kernels fix their sizes; and the bytes of a token."""
    rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
    width, index_width = config.number("head_dim"), config.number("index_head_dim")
    if (
        (config.model_type, width, index_width) != ("deepseek_v4", 512, 128)
        or config.text.get("compress_rates", rates) != rates
        or not {Kind.COMPRESSED_SPARSE} <= set(kinds) <= {Kind.WINDOW, Kind.COMPRESSED, Kind.COMPRESSED_SPARSE}
    ):
        raise NotModelled("its compressed layers are not those of DeepSeek V4")
    row, index_row, block = 584, _scaled(128), 256  # a row is 448 FP8 codes, 8 bytes of scales and 64 values in BF16
    light, heavy = kinds.count(Kind.COMPRESSED_SPARSE), kinds.count(Kind.COMPRESSED)

    def page(reach: int, tokens: int, size: int) -> Page:
        return Page(Kind.WINDOW if reach else Kind.FULL, reach, tokens, rounded_up(size, 576))

    pages = Counter(
        {
            page(needed(config, "sliding_window"), 64, 64 * row): len(kinds),
            page(0, block, block // 4 * row): light,
            page(0, block, block // 4 * index_row): light,
            page(0, block, block // 128 * row): heavy,
            # A compressor keeps a value and a score for each token that waits. The light ones overlap, so keep two.
            page(8, 4, 4 * 4 * 512 * _FLOAT32): light,
            page(8, 4, 4 * 4 * 128 * _FLOAT32): light,
            page(128, 8, 8 * 2 * 512 * _FLOAT32): heavy,
        }
    )
    return +pages, light * (row + index_row) // 4 + heavy * row // 128
