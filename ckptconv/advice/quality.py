"""What each format costs in quality, as far as that can be said without running the user's model."""

from __future__ import annotations

from enum import StrEnum

from ckptconv.formats.catalog import FORMATS

REFERENCE_MODEL = "SmolLM2-135M"
# From `make bench-quality BENCH="--only formats"`. w4afp8 is absent, since that model has no experts.
REFERENCE_KL = {
    "fp8-block": 0.0213,
    "fp8-block-ue8m0": 0.0321,
    "fp8-channel": 0.0282,
    "fp8-tensor": 0.0323,
    "fp8-static": 0.0326,
    "mxfp8": 0.0328,
    "w8a8": 0.0303,
    "w8a8-static": 0.0157,
    "int4": 0.312,
    "nvfp4": 0.245,
    "nvfp4a16": 0.165,
    "mxfp4": 0.365,
    "ascend-w8a8-dynamic": 0.0312,
    "ascend-w8a8": 0.0157,
    "ascend-w8a8-mix": 0.0157,
    "ascend-w8a16": 0.0029,
    "ascend-mxfp8": 0.0328,
    "ascend-w4a8": 0.631,
    "ascend-mxfp4": 0.392,
}


class Loss(StrEnum):
    NONE = "none"
    SLIGHT = "slight"
    CLEAR = "clear"

    @classmethod
    def of(cls, format: str) -> Loss:
        if format not in FORMATS:
            return cls.NONE
        return cls.CLEAR if FORMATS[format].scheme.packing else cls.SLIGHT
