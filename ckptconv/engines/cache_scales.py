"""What engines do with the scales of an FP8 KV cache. Their loaders differ from one architecture to the next."""

from __future__ import annotations

import functools
import json
from enum import StrEnum

from ckptconv.engines.architectures import DATA
from ckptconv.engines.cards import Card
from ckptconv.engines.catalog import SGLANG, VLLM, VLLM_ASCEND, Engine
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.model.config import ModelConfig

FATES = DATA / "cache_scales.json"  # by engine, architecture and dialect
FLAGS = {VLLM: "--kv-cache-dtype fp8", SGLANG: "--kv-cache-dtype fp8_e4m3"}


class Fate(StrEnum):
    LOADED = "loads"
    IGNORED = "ignores"  # and an FP8 cache then has scales of 1
    FATAL = "refuses"
    UNKNOWN = "unknown"


@functools.cache
def _fates() -> dict[str, dict[str, dict[str, str]]]:
    return dict(json.loads(FATES.read_text()))


def caches_a_latent(config: ModelConfig) -> bool:
    """Engines store one unscaled, and some of SGLang's kernels still multiply by `k_scale`. So only 1 is right."""
    return bool(config.number("kv_lora_rank"))


def is_on_an_npu(engine: Engine | None, card: Card | None) -> bool:
    return engine is VLLM_ASCEND or bool(card and card.npu)


def fate_in(engine: Engine, config: ModelConfig, dialect: type[Dialect]) -> Fate:
    known = _fates().get(engine.name, {})
    found = next((known[name] for name in config.architectures if name in known), {})
    return Fate(found.get(dialect.name, Fate.UNKNOWN))


def is_fp8_by_default(engine: Engine, config: ModelConfig, dialect: type[Dialect]) -> bool:
    """Whether a config that declares an FP8 cache turns it on, with no flag."""
    if engine is VLLM:
        return dialect is ModelOpt or (dialect is CompressedTensors and not caches_a_latent(config))
    return engine is SGLANG and dialect in (ModelOpt, CompressedTensors, Fp8)


def conduct_of(engine: Engine, config: ModelConfig, dialect: type[Dialect]) -> str | None:
    """A sentence on the cache that it will keep. None if it will not start, or if that is not known."""
    fate = fate_in(engine, config, dialect)
    if engine not in FLAGS or fate is Fate.FATAL:
        return None
    when = "by default" if is_fp8_by_default(engine, config, dialect) else f"only with `{FLAGS[engine]}`"
    terms = {Fate.IGNORED: ", and takes 1 for these scales", Fate.UNKNOWN: ", but was not seen to load these scales"}
    return f"{engine.title} keeps an FP8 cache {when}{'' if caches_a_latent(config) else terms.get(fate, '')}."
