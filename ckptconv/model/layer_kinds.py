"""What each decoder layer keeps of the tokens before, as the config tells it."""

from __future__ import annotations

import re
from enum import StrEnum

from ckptconv.model.config import TEXT_KEYS, ModelConfig, word

_MOST_LAYERS = 2000


class NotModelled(Exception):
    """Why a config's cache has no figure."""


class Kind(StrEnum):
    FULL = "full"
    WINDOW = "window"
    CHUNK = "chunk"
    STATE = "state"  # of Mamba, linear attention or a short convolution
    FULL_AND_STATE = "full and state"
    COMPRESSED = "compressed"  # a window, and a row for every 128 tokens
    COMPRESSED_SPARSE = "compressed sparse"  # a window, and an indexed row for every 4 tokens
    NOTHING = "nothing"


_NAMED = {
    **dict.fromkeys(("full_attention", "attention", "indexed_attention", "deepseek_sparse_attention"), Kind.FULL),
    **dict.fromkeys(("linear_attention", "mamba", "conv"), Kind.STATE),
    **dict.fromkeys(("mlp", "moe"), Kind.NOTHING),
    "sliding_attention": Kind.WINDOW,
    "chunked_attention": Kind.CHUNK,
    "hybrid": Kind.FULL_AND_STATE,
    "heavily_compressed_attention": Kind.COMPRESSED,
    "compressed_sparse_attention": Kind.COMPRESSED_SPARSE,
}
# Settings with an entry for each layer. The first that a config has is read.
_LISTS = {
    "layer_types": _NAMED,
    "layers_block_type": _NAMED,
    "hybrid_override_pattern": {"*": Kind.FULL, "M": Kind.STATE, "-": Kind.NOTHING, "E": Kind.NOTHING},
    "hybrid_layer_pattern": {"0": Kind.FULL, "1": Kind.WINDOW},
    "attn_type_list": {"0": Kind.STATE, "1": Kind.FULL},
    "compress_ratios": {"0": Kind.WINDOW, "4": Kind.COMPRESSED_SPARSE, "128": Kind.COMPRESSED},
}
# Where layers are not listed, every nth is full: the kind of the others, the usual n, and the setting that changes it.
_PERIODS = {
    **dict.fromkeys(("gemma2", "gpt_oss", "vaultgemma"), (Kind.WINDOW, 2, "")),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), (Kind.STATE, 4, "full_attention_interval")),
    "cohere2": (Kind.WINDOW, 4, "sliding_window_pattern"),
    "gemma3_text": (Kind.WINDOW, 6, "sliding_window_pattern"),
    "gemma3n_text": (Kind.WINDOW, 5, ""),
    "llama4_text": (Kind.CHUNK, 4, "no_rope_layer_interval"),
    "olmo3": (Kind.WINDOW, 4, ""),
}
_ALIKE = {"falcon_h1": Kind.FULL_AND_STATE, **dict.fromkeys(("mamba", "mamba2", "falcon_mamba"), Kind.STATE)}
_WINDOW_ON_EVERY_LAYER = ("mistral", "mixtral", "ministral", "ministral3", "phi3", "phi3_v", "phimoe", "starcoder2")
# Gemma's multimodal releases leave out what equals these.
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_DEFAULTS = {
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "llama4_text": {"attention_chunk_size": 8192},
}
# Signs of a cache that no kind describes; and of a window, which count only if no layer is found to have one.
_UNKNOWN = re.compile(
    "loop|recurren|_cycles$|_ut_steps$|cross_att|^block_configs|^block_types|^sparse_(attention|config)|^attention_other_setting"
    "|^param_sink|^rswa|^index_(kpool|block|layers|compress)|^indexer_(?!types|rope)|^kv_source|^share_kv|^kv_shar"
)
_WINDOWED = re.compile(
    "^swa_|^attention_chunk_size|^(sliding_|attention_|keep_)?window_size|^local_att|^interleaved_slid"
)


def language_model(config: ModelConfig) -> ModelConfig:
    """Its settings, without those of a tower or a projector."""
    inner = next((config.raw[key] for key in TEXT_KEYS if config.raw.get(key)), config.raw)
    model_type = word(inner.get("model_type")) or config.model_type
    return ModelConfig({**_DEFAULTS.get(model_type, {}), **inner, "model_type": model_type})


def needed(config: ModelConfig, *keys: str) -> int:
    if number := config.number(*keys):
        return number
    raise NotModelled(f"the config does not give its `{keys[0]}`")


def refuse_signs(config: ModelConfig, signs: re.Pattern[str]) -> None:
    for key, value in config.text.items():
        if value and signs.search(key):
            raise NotModelled(f"`{key:.60}` in its config points to a kind of cache that is not known")


def window_of(config: ModelConfig) -> int | None:
    """None also if no sequence can outgrow it."""
    window = config.number("sliding_window_size", "sliding_window")
    return window if window and window < (config.number("max_position_embeddings") or window + 1) else None


def layer_kinds(config: ModelConfig) -> list[Kind]:
    """One for each layer of a `language_model`."""
    refuse_signs(config, _UNKNOWN)
    kinds = _listed(config) or _implied(config, _checked(config.layer_count))
    if Kind.WINDOW not in kinds and Kind.CHUNK not in kinds:
        refuse_signs(config, _WINDOWED)
    return kinds


def _checked(count: int | None) -> int:
    if not count:
        raise NotModelled("the config does not give its layers and heads")
    if count > _MOST_LAYERS:
        raise NotModelled(f"it has over {_MOST_LAYERS:,} layers")
    return count


def _listed(config: ModelConfig) -> list[Kind] | None:
    key = next((key for key in _LISTS if config.text.get(key)), None)
    if key is None:
        return None
    entries = config.text[key]
    if not isinstance(entries, list | str) or len(entries) < (config.layer_count or 0):
        raise NotModelled(f"its `{key}` does not list every layer")
    names = [str(entry) for entry in entries[: _checked(config.layer_count or len(entries))]]  # MTP layers may follow
    if unknown := [name for name in names if name not in _LISTS[key]]:
        raise NotModelled(f"its `{key}` has {unknown[0]!r:.60}, a kind of layer that is not known")
    if "indexed_attention" in names and not config.number("kv_lora_rank"):
        raise NotModelled("its sparse attention is not DeepSeek's")
    return [_LISTS[key][name] for name in names]


def _implied(config: ModelConfig, count: int) -> list[Kind]:
    model_type, text = config.model_type, config.text

    def full_at(layers: object, others: Kind, first: int = 0) -> list[Kind]:
        if not isinstance(layers, list | range):
            raise NotModelled("the config does not say which layers have attention")
        return [Kind.FULL if first + layer in layers[:count] else others for layer in range(count)]

    if model_type in _ALIKE:
        return [_ALIKE[model_type]] * count
    if model_type == "llama4_text" and isinstance(has_rope := text.get("no_rope_layers"), list) and has_rope:
        return full_at([layer for layer, flag in enumerate(has_rope[:count]) if not flag], Kind.CHUNK)
    if model_type in _PERIODS:
        others, usual, key = _PERIODS[model_type]
        period = needed(config, key) if key and text.get(key) else usual
        return full_at(range(period - 1, count, period), others)
    if isinstance(linear := text.get("linear_attn_config"), dict):
        return full_at(linear.get("full_attn_layers"), Kind.STATE, first=1)
    if "attn_layer_period" in text:
        offset = config.number("attn_layer_offset") or 0
        return full_at(range(offset, count, needed(config, "attn_layer_period")), Kind.STATE)
    if model_type == "bamba":
        return full_at(text.get("attn_layer_indices") or [], Kind.STATE)
    if "full_attn_idxs" in text:
        return full_at(text["full_attn_idxs"], Kind.STATE)
    if not window_of(config) or text.get("use_sliding_window") is False:
        return [Kind.FULL] * count
    if model_type in _WINDOW_ON_EVERY_LAYER:
        return [Kind.WINDOW] * count
    raise NotModelled("the config does not say which layers have its sliding window")
