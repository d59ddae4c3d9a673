"""What each format costs in quality, as far as that can be said without running the user's model."""

from __future__ import annotations

from enum import StrEnum

from ckptconv.formats.catalog import FORMATS

REFERENCE_MODEL = "SmolLM2-135M"
# From `make bench-quality BENCH="--only formats"`. w4afp8 is absent, since that model has no experts.
REFERENCE_KL: dict[str, float] = {}


class Loss(StrEnum):
    NONE = "none"
    SLIGHT = "slight"
    CLEAR = "clear"

    @classmethod
    def of(cls, format: str) -> Loss:
        if format not in FORMATS:
            return cls.NONE
        return cls.CLEAR if FORMATS[format].scheme.packing else cls.SLIGHT
