"""Between torch's dtypes and ours."""

from __future__ import annotations

import numpy as np
import torch

from ckptconv.errors import Code, refusal
from ckptconv.schemes import FLOATS, Element
from ckptconv.storage.headers import Tensor
from ckptconv.storage.torch_files import TORCH_NAMES

TORCH_DTYPES: dict[str, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in TORCH_NAMES.items()}
DTYPES = {torch_dtype: dtype for dtype, torch_dtype in TORCH_DTYPES.items()}
TORCH_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def describe(name: str, tensor: torch.Tensor) -> Tensor:
    return Tensor(name, DTYPES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))


def float_element(dtype: torch.dtype) -> Element:
    if DTYPES.get(dtype) not in FLOATS:
        message = f"{dtype} is not a float type for weights"
        raise refusal(Code.BAD_OPTION, dtype, message, "use torch.bfloat16, float16 or float32")
    return FLOATS[DTYPES[dtype]]


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages and torch does not; page faults would otherwise cost more than the kernels.
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)
