"""The cards that engines run on."""

from __future__ import annotations

import re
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

    @property
    def level(self) -> int:
        """AMD's generations, beside NVIDIA's with the same number formats."""
        return self.sm or self.npu or _AMD_LEVELS[self.gfx or ""]

    def generation(self, level: int) -> str:
        if self.gfx:
            return next(gfx for gfx, own in _AMD_LEVELS.items() if own >= level)
        return f"an Ascend {level}" if self.npu else f"sm_{level}"


_NAMES = {
    70: "v100",
    75: "t4",
    80: "a100 a800 a30",
    86: "a10 a40 a6000 rtx3090",
    89: "l4 l20 l40 l40s rtx4090",
    90: "h100 h200 h800 h20 gh200",
    100: "b100 b200 gb200",
    103: "b300 gb300",
    120: "rtx5090",
    "gfx90a": "mi210 mi250 mi250x",
    "gfx942": "mi300a mi300x mi325x",
    "gfx950": "mi350x mi355x",
    "gfx1250": "",
}
CARDS = {
    name: Card(name, kind, None) if isinstance(kind, int) else Card(name, None, str(kind))
    for kind, names in _NAMES.items()
    for name in (*names.split(), f"sm{kind}" if isinstance(kind, int) else str(kind))
} | {name: Card(name, npu=int(name[:3])) for name in ("310p", "910b", "910c", "950")}


def card_named(typed: str) -> Card:
    name = re.sub(r"[\s_-]|nvidia|amd|ascend", "", typed.lower())
    if match := re.fullmatch(r"sm([1-9]\d{1,2})a?", name):
        return Card(typed, int(match[1]))
    if name not in CARDS:
        raise unknown_name("GPU", typed, CARDS)
    return CARDS[name]
