"""Matrix products over many tokens, which take most of a fit's time.

They are in BF16 wherever the hardware is several times faster in it. Engines run in BF16 too, and its noise is far
below that of any quantized format.
"""

from __future__ import annotations

import functools
import os

import torch


@functools.cache
def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
        # oneDNN keeps a kernel for each shape, and every expert has its own number of tokens: by default, 1 GB of them.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY") if is_native else ():
            os.environ.setdefault(cache, "32")
    return torch.bfloat16 if is_native else torch.float32


def operand(values: torch.Tensor) -> torch.Tensor:
    return values.to(_fastest_dtype(values.device))


def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In the type of an operand. Add it to a float32 sum."""
    return operand(left) @ operand(right)
