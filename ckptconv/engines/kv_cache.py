"""The KV cache that an engine keeps for a config: whether it can, and how much a sequence needs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ckptconv.engines.cache_layers import KV_BYTES, compressed_pages, is_sparse, keeps_latents, kv_heads, layer_caches
from ckptconv.engines.cache_pool import Held, Share, equal_pages, packed_pages, tokens_in_flight
from ckptconv.engines.cards import FIRST_BLACKWELL, FIRST_FP8_NPU, Card
from ckptconv.engines.catalog import SGLANG, TOKENSPEED, TRANSFORMERS, VLLM, VLLM_ASCEND, Engine
from ckptconv.errors import Code, Fault, unknown_name
from ckptconv.model.config import ModelConfig, word
from ckptconv.model.layer_kinds import Kind, NotModelled, language_model, layer_kinds
from ckptconv.units import show_size

_PAGE_TOKENS, _WIDE_PAGE_TOKENS = 64, 128
_SGLANG_STATE_RATIO = 0.9  # of the memory for states to that for tokens
_SGLANG_STATE_SLOTS = 5  # for each running sequence


@dataclass
class KvCache:
    attention: str | None  # MHA, GQA, MLA, DSA, compressed, or none for a model that has only states
    engine: str
    dtype: str
    bytes_per_token: int | None  # one more, once all windows are full; one rank; no MTP layers or page padding
    not_modelled: str | None = None  # why there is no figure
    tokens: int | None = None  # that fit in the memory given
    shares: tuple[Share, ...] = ()  # what a sequence takes, where that is more than its tokens' bytes

    def bytes_for(self, context: int) -> int | None:
        """What the engine needs on one rank for one sequence of that many tokens."""
        if self.bytes_per_token is None:
            return None
        return sum(share.bytes_for(context) for share in self.shares) or self.bytes_per_token * context

    def tokens_in(self, room: int, context: int) -> int | None:
        """How many tokens fit in `room` bytes, as sequences of `context` tokens."""
        each = self.bytes_for(context)
        return max(room, 0) * context // each if each else None

    def summary(self) -> str:
        if self.bytes_per_token is None:
            return f"not modelled: {self.not_modelled}"
        bounded = [share for share in self.shares if share.most_tokens is not None]
        fixed = show_size(sum(share.bytes_for(share.most_tokens or 0) for share in bounded))
        if any(share.most_tokens for share in bounded):
            fixed = f"up to {fixed}"
        if not self.bytes_per_token:
            return f"{fixed} a sequence on each rank, however long"
        return f"{self.bytes_per_token:,} bytes a token on each rank" + (
            f", plus {fixed} a sequence" if bounded else ""
        )


def kv_dtype_name(typed: str) -> str:
    name = {"bfloat16": "bf16", "fp8_e4m3": "fp8"}.get(word(typed), word(typed))
    if name not in KV_BYTES:
        raise unknown_name("KV dtype", typed, KV_BYTES)
    return name


def check_cache(config: ModelConfig, engine: Engine, dtype: str, card: Card | None) -> Iterator[Fault]:
    if engine is TOKENSPEED and dtype == "fp8" and is_sparse(config):
        message = f"{engine} keeps an FP8 KV cache for sparse attention only on Blackwell or CDNA4"
        if card is None:
            yield Fault(Code.ENGINE_CAVEAT, "kv_cache", message, "pass --gpu to check yours")
        elif card.level < FIRST_BLACKWELL:
            yield Fault(Code.KV_DTYPE, "kv_cache", f"{message}, which {card.name} is not", "use --kv-dtype bf16")
    if engine is VLLM_ASCEND and dtype == "fp8" and card and card.npu and card.npu < FIRST_FP8_NPU:
        message = f"{engine} keeps an FP8 KV cache only from the Ascend {FIRST_FP8_NPU} on, not on the {card.name}"
        yield Fault(Code.KV_DTYPE, "kv_cache", message, "use --kv-dtype bf16")


def kv_cache(config: ModelConfig, engine: Engine, dtype: str, tp: int, card: Card | None = None) -> KvCache:
    """The card sets how many tokens are in flight, which windows must hold too. With none, the most is assumed."""
    try:
        if config.family.unmodelled_cache:
            raise NotModelled(config.family.unmodelled_cache)
        if config.text.get("is_encoder_decoder"):
            raise NotModelled("it is an encoder-decoder")
        return _modelled(language_model(config), engine, dtype, tp, tokens_in_flight(card))
    except NotModelled as why:
        return KvCache(None, engine.name, dtype, None, str(why))


def _modelled(config: ModelConfig, engine: Engine, dtype: str, tp: int, in_flight: int) -> KvCache:
    kinds = layer_kinds(config)
    if config.model_type == "deepseek_v4" or Kind.COMPRESSED in kinds or Kind.COMPRESSED_SPARSE in kinds:
        if engine is not VLLM:
            raise NotModelled(f"{engine.name}'s compressed cache has a layout of its own")
        pages, per_token = compressed_pages(config, kinds)
        return KvCache("compressed", engine.name, "fp8", per_token, shares=tuple(packed_pages(pages, in_flight)))
    caches = layer_caches(config, kinds, engine, dtype, tp)
    attention = _attention(config, engine, caches)
    if attention == "none" and "mamba" not in config.model_type:  # vLLM would still keep a hybrid's copies
        raise NotModelled("it is a hybrid with no attention layer")
    if _has_own_layout(engine, attention, dtype):
        raise NotModelled(f"{engine.name}'s {dtype} {attention} cache has a layout of its own")
    per_token = _total(caches, Kind.FULL)
    if all(held.kind is Kind.FULL for held in caches):
        shares = []
    elif engine is SGLANG:
        per_token += _total(caches, Kind.WINDOW) + _total(caches, Kind.CHUNK)
        shares = _sglang_pools(per_token, _total(caches, Kind.STATE))
    elif engine in (VLLM, VLLM_ASCEND):
        is_wide = engine is VLLM_ASCEND or attention == "MLA"
        shares = equal_pages(caches, _WIDE_PAGE_TOKENS if is_wide else _PAGE_TOKENS, in_flight)
    else:
        raise NotModelled(f"how {engine.name} keeps windows and recurrent states is not known")
    return KvCache(attention, engine.name, dtype, per_token, shares=tuple(shares))


def _total(caches: Counter[Held], kind: Kind) -> int:
    return sum(held.size * count for held, count in caches.items() if held.kind is kind)


def _attention(config: ModelConfig, engine: Engine, caches: Counter[Held]) -> str:
    if all(held.kind is Kind.STATE for held in caches):
        return "none"
    if keeps_latents(config, engine):
        return "DSA" if is_sparse(config) else "MLA"
    return "MHA" if kv_heads(config) == config.heads else "GQA"


def _has_own_layout(engine: Engine, attention: str, dtype: str) -> bool:
    if engine is TRANSFORMERS:
        return dtype == "fp8" or attention in ("DSA", "MLA")
    return engine is VLLM_ASCEND and dtype == "fp8" and attention != "DSA"


def _sglang_pools(per_token: int, state: int) -> list[Share]:
    """An upper bound. SGLang cuts its memory into pools by fixed ratios, so even a window's grows with the context."""
    if not state:
        return []
    slots = _SGLANG_STATE_SLOTS + 1  # one is spare
    return [
        Share(Kind.FULL.value, round(per_token * (1 + _SGLANG_STATE_RATIO))),
        Share(Kind.STATE.value, round(state * (1 + 1 / _SGLANG_STATE_RATIO)), most_tokens=0, extra_steps=slots),
    ]
