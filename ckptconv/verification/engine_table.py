"""What each engine can load, on which GPUs, as read from its source at the version named here."""

from __future__ import annotations

import re
from typing import NamedTuple

from ckptconv.errors import unknown_name

VERSIONS = {
    "vllm": "vLLM 0.36.0",
    "sglang": "SGLang 1.0.1",
    "tokenspeed": "TokenSpeed f4d8ec6e",
    "vllm-ascend": "vllm-ascend 182b75e",
    "transformers": "transformers 5.27.1",
}
FIRST_BF16_GPU, FIRST_FP8_GPU, FIRST_BLACKWELL = 80, 89, 100


class Gpu(NamedTuple):
    name: str
    sm: int | None = None  # NVIDIA's compute capability
    gfx: str | None = None  # AMD's architecture

    @property
    def level(self) -> int:
        """AMD's generations, beside NVIDIA's with the same number formats."""
        return self.sm or {"gfx950": 100, "gfx942": 90, "gfx90a": 80}[self.gfx or ""]


_CARDS = {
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
}
GPUS = {
    name: Gpu(name, kind, None) if isinstance(kind, int) else Gpu(name, None, str(kind))
    for kind, names in _CARDS.items()
    for name in (*names.split(), f"sm{kind}" if isinstance(kind, int) else str(kind))
}


def gpu_named(typed: str) -> Gpu:
    name = re.sub(r"[\s_-]|nvidia|amd", "", typed.lower())
    if match := re.fullmatch(r"sm([1-9]\d{1,2})a?", name):
        return Gpu(typed, int(match[1]))
    if name not in GPUS:
        raise unknown_name("GPU", typed, GPUS)
    return GPUS[name]


class Support(NamedTuple):
    lowest: int = 0  # the oldest GPU that loads it
    native: int = 0  # the oldest that runs it with quantized activations
    highest_nvidia: int = 999
    lowest_amd: int | None = None  # if not the same

    def lowest_for(self, gpu: Gpu) -> int:
        return self.lowest_amd if gpu.gfx and self.lowest_amd else self.lowest


# (engine, kind of layer): a kind that is absent is one that the engine does not load.
# The kinds are `dialect/elements`, as `kind_of_layer` gives them.
SUPPORT = {
    "vllm": {
        "fp8/fp8": Support(75, 89),
        "fp8/mxfp8": Support(80, 100),
        "fp8/fp4": Support(80, 100),
        "compressed-tensors/fp8": Support(75, 89),
        "compressed-tensors/int8": Support(75, 0, 99),
        "compressed-tensors/mxfp8": Support(75, 100),
        "compressed-tensors/fp4": Support(75, 100),
        "compressed-tensors/int4": Support(75),
        "modelopt/fp8": Support(80, 89),
        "modelopt/mxfp8": Support(80, 100),
        "modelopt/fp4": Support(75, 100),
        "mxfp4/fp4": Support(80),
    },
    "sglang": {
        "fp8/fp8": Support(80, 89),
        "fp8/mxfp8": Support(100, lowest_amd=90),
        "compressed-tensors/fp8": Support(80, 89),
        "compressed-tensors/int8": Support(80),
        "compressed-tensors/mxfp8": Support(100),
        "compressed-tensors/fp4": Support(80),
        "compressed-tensors/int4": Support(80),
        "modelopt/fp8": Support(89),
    },
    "tokenspeed": {"fp8/fp8": Support(90), "fp8/mxfp8": Support(90), "compressed-tensors/fp8": Support(90)},
    "vllm-ascend": {
        "modelslim/int8": Support(),
        "modelslim/mxfp8": Support(),
        "modelslim/int4": Support(),
        "compressed-tensors/int8": Support(),
        "compressed-tensors/fp8": Support(),
    },
    "transformers": {
        "fp8/fp8": Support(0, 89),
        "fp8/mxfp8": Support(),
        "fp8/fp4": Support(),
        "mxfp4/fp4": Support(),
        **{f"compressed-tensors/{kind}": Support() for kind in ("fp8", "int8", "mxfp8", "fp4", "int4")},
    },
}
# Where an engine's source was not read for a kind, there is no verdict either way.
_FOUR_BIT = ("fp8/fp4", "compressed-tensors/fp4", "compressed-tensors/int4", "modelopt/fp4", "mxfp4/fp4")
UNCHECKED = {"sglang": _FOUR_BIT, "tokenspeed": _FOUR_BIT, "vllm-ascend": (*_FOUR_BIT, "fp8/mxfp8", "modelopt/mxfp8")}
# The model types whose routed experts vllm-ascend finds in a ModelSlim description.
ASCEND_MOE_TYPES = frozenset(
    """bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 gemma4 gemma4_text glm4_moe glm4_moe_lite
    glm4v_moe glm4v_moe_text glm_moe_dsa kimi_k2 longcat_flash minimax_m2 minimax_m3 minimax_m3_vl pangu_ultra_moe
    qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe step3p5""".split()  # noqa: SIM905
)
