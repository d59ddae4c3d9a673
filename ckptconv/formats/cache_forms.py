"""How dialects declare an FP8 KV cache, and what they call its scales."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

from ckptconv.model.config import word
from ckptconv.storage.jsonfile import Json

SIDES = ("k", "v")
SCHEME_KEY, ALGORITHM_KEY = "kv_cache_scheme", "kv_cache_quant_algo"
FP8_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
FP8_ALGORITHM = "FP8"
# The linears that make keys. A module that has one of them is an attention layer.
KEY_LEAVES = ("k_proj", "qkv_proj", "kv_b_proj", "query_key_value", "W_pack", "wqkv", "Wqkv", "wk", "c_attn")
_NAMES = (
    re.compile(r"(.*)\.(?:qkv|k|v)_proj\.(k|v)_scale"),
    re.compile(r"(.*)\.(k|v)_proj\.output_scale"),
    re.compile(r"(.*\.self_attn)\.attn\.(k|v)_scale"),  # as a server's own modules name them
    re.compile(r"(.*)\.(k|v|kv)_scale"),
)
_OF_KEYS_OR_VALUES = re.compile(r"\.(?:(?:k|v|kv)_(?:scale|zero_point|cache|fake)|[kv]_proj\.output_|fa_[kv]\.)")


class Declared(Enum):
    """What a config says of the KV cache."""

    NOTHING = auto()
    FP8 = auto()  # with fixed scales and no zero points
    OTHER = auto()


def declared_by(settings: Json) -> Declared:
    scheme = settings.get(SCHEME_KEY)
    if isinstance(scheme, dict):
        is_fp8 = word(scheme.get("type")) == "float" and scheme.get("num_bits") == 8
        is_plain = scheme.get("symmetric") is not False and not scheme.get("dynamic")
        return Declared.FP8 if is_fp8 and is_plain else Declared.OTHER
    name = word(settings.get(ALGORITHM_KEY) or scheme)
    if name in ("", "none", "auto", "static"):  # the last is AutoFP8's, and no engine heeds it
        return Declared.NOTHING
    return Declared.FP8 if name == word(FP8_ALGORITHM) else Declared.OTHER


class Place(NamedTuple):
    attention: str
    sides: str  # "k", "v", or "kv" for one scale that serves both


def is_of_keys_or_values(scale: str) -> bool:
    """In a cache of any type. Queries, probabilities and the outputs of other linears have scales beside these."""
    return _OF_KEYS_OR_VALUES.search(scale) is not None


def place_of(scale: str) -> Place | None:
    """None for any tensor but a scale of keys or values."""
    match = next(filter(None, (pattern.fullmatch(scale) for pattern in _NAMES)), None)
    return Place(match[1], match[2]) if match else None
