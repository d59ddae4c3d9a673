"""The cards that engines run on."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.errors import unknown_name

FIRST_BF16_GPU, FIRST_FP8_GPU, FIRST_BLACKWELL = 80, 89, 100
FIRST_INT4_NPU, FIRST_FP8_NPU = 910, 950
_AMD_LEVELS = {"gfx90a": 80, "gfx942": 90, "gfx950": 100, "gfx1250": 100}


class Card(NamedTuple):
    name: str
    sm: int | None = None  # NVIDIA's compute capability
    gfx: str | None = None  # AMD's architecture
    npu: int | None = None  # Ascend's generation
    memory: int | None = None  # the bytes of one rank; an architecture has no one size

    @property
    def level(self) -> int:
        """AMD's generations, beside NVIDIA's with the same number formats."""
        return self.sm or self.npu or _AMD_LEVELS[self.gfx or ""]

    def generation(self, level: int) -> str:
        if self.gfx:
            return next(gfx for gfx, own in _AMD_LEVELS.items() if own >= level)
        return f"an Ascend {level}" if self.npu else f"sm_{level}"


# Each has the whole GiB that its usual variant shows a program. Where a card is two devices, that is for one of them.
_MODELS: dict[int | str, dict[str, int]] = {
    70: {"v100": 32},
    75: {"t4": 15},
    80: {"a100": 80, "a800": 80, "a30": 24},
    86: {"a10": 22, "a40": 45, "a6000": 48, "rtx3090": 24},
    89: {"l4": 22, "l20": 45, "l40": 45, "l40s": 45, "rtx4090": 24},
    90: {"h100": 79, "h200": 140, "h800": 79, "h20": 95, "gh200": 95},
    100: {"b100": 179, "b200": 179, "gb200": 185},
    103: {"b300": 268, "gb300": 277},
    120: {"rtx5090": 31},
    "gfx90a": {"mi210": 64, "mi250": 64, "mi250x": 64},
    "gfx942": {"mi300a": 128, "mi300x": 192, "mi325x": 256},
    "gfx950": {"mi350x": 288, "mi355x": 288},
    "gfx1250": {},
}
_NPUS = {"310p": 43, "910b": 61, "910c": 61, "950": 112}
_GIB = 1 << 30


def _gpus() -> Iterator[Card]:
    for kind, models in _MODELS.items():
        architecture = Card(f"sm{kind}", sm=kind) if isinstance(kind, int) else Card(kind, gfx=kind)
        yield from (architecture._replace(name=name, memory=size * _GIB) for name, size in models.items())
        yield architecture


CARDS = {card.name: card for card in _gpus()} | {
    name: Card(name, npu=int(name[:3]), memory=size * _GIB) for name, size in _NPUS.items()
}


def card_named(typed: str) -> Card:
    """A variant is named by its size, as in a100-40gb."""
    if variant := re.fullmatch(r"(.+?)[\s_-]+([1-9]\d{0,3}) ?gb?", typed.strip().lower()):
        card, size = card_named(variant[1]), int(variant[2])
        is_usual = card.memory and abs(card.memory / _GIB / size - 1) < 0.1
        return card if is_usual else card._replace(name=f"{card.name}-{size}gb", memory=size * _GIB)
    name = re.sub(r"[\s_-]|nvidia|amd|ascend", "", typed.lower())
    if match := re.fullmatch(r"sm([1-9]\d{1,2})a?", name):
        return Card(typed, int(match[1]))
    if name not in CARDS:
        raise unknown_name("GPU", typed, CARDS)
    return CARDS[name]
