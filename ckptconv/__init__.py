"""Convert LLM safetensors checkpoints between BF16, FP8, INT8, 4-bit and Ascend formats; inspect and verify them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ckptconv.advice.api import plan
    from ckptconv.calibration.calibrate import calibrate
    from ckptconv.calibration.evaluate import evaluate
    from ckptconv.conversion import convert
    from ckptconv.errors import CkptconvError
    from ckptconv.inspection.api import inspect
    from ckptconv.inspection.diff import diff
    from ckptconv.tensors.dequantizing import dequantize
    from ckptconv.tensors.fused import fused_experts
    from ckptconv.tensors.loading import iter_tensors
    from ckptconv.tensors.quantizing import quantize
    from ckptconv.tensors.stream import dequantize_stream
    from ckptconv.tuning.stream import quantize_stream
    from ckptconv.verification.api import verify

__all__ = [
    "CkptconvError",
    "calibrate",
    "convert",
    "dequantize",
    "dequantize_stream",
    "diff",
    "evaluate",
    "fused_experts",
    "inspect",
    "iter_tensors",
    "plan",
    "quantize",
    "quantize_stream",
    "verify",
]

# Imported on first use: torch takes over a second to load, and a conversion needs none of it.
_HOMES = {
    "CkptconvError": "errors",
    "calibrate": "calibration.calibrate",
    "convert": "conversion",
    "dequantize": "tensors.dequantizing",
    "dequantize_stream": "tensors.stream",
    "diff": "inspection.diff",
    "evaluate": "calibration.evaluate",
    "fused_experts": "tensors.fused",
    "inspect": "inspection.api",
    "iter_tensors": "tensors.loading",
    "plan": "advice.api",
    "quantize": "tensors.quantizing",
    "quantize_stream": "tuning.stream",
    "verify": "verification.api",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # so that a type checker still flags a mistyped name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
