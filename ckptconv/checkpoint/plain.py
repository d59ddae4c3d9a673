"""Reading a tensor that has no scales: as it is, or cast."""

from __future__ import annotations

import numpy as np

from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.damage import CODE_SAMPLE, check_not_codes, not_finite, overflow
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import BITS, UNIT_GRID, HostArray
from ckptconv.kernels.scales import all_finite, narrow, widen
from ckptconv.model.roles import is_learned
from ckptconv.schemes import FLOATS, INT8
from ckptconv.storage.headers import Tensor

CHUNK_BYTES = 512 << 10
_SMALL = 16384  # NumPy casts this few elements sooner than a kernel loads


def read_plain(
    reader: BandReader, source: Tensor, dtype: str, start: int, out: HostArray, factors: Tensor | None = None
) -> None:
    """Fill `out`, a flat byte array, with the tensor as `dtype`, from `start` bytes into the result."""
    element = FLOATS.get(source.dtype)
    if dtype == source.dtype and factors is None:
        reader.files.read_flat(source, start, out)
        if element and is_learned(source.name):
            if not all_finite(out.view(BITS[element.itemsize]), element):
                raise not_finite(source.name)
            _check_start(source, start, out)
        return
    assert element
    target = FLOATS[dtype]
    result = out.view(BITS[target.itemsize])
    first, count = start // target.itemsize, len(result)
    bits = reader.device.host_buffer("in", (1, count * element.itemsize), INT8).view(BITS[element.itemsize])
    reader.files.read_flat(source, first * element.itemsize, bits)
    _check_start(source, start, bits[0])
    if factors is None and source.numel > _SMALL:
        cpu = Cpu()
        cpu.decode(bits, element, UNIT_GRID, result[None], target)
        if cpu.stayed_finite():
            return
    if is_learned(source.name) and not all_finite(bits, element):
        raise not_finite(source.name)
    values = widen(bits[0], source.dtype)
    result[:] = narrow(values if factors is None else values * reader.floats(factors, first, count), dtype)
    if not all_finite(result[np.isfinite(values)], target):
        raise overflow(source.name, target)


def _check_start(tensor: Tensor, start: int, data: HostArray) -> None:
    if start == 0 and data.size and len(tensor.shape) > 1 and is_learned(tensor.name):
        check_not_codes(tensor.name, data.view(BITS[tensor.itemsize])[:CODE_SAMPLE], FLOATS[tensor.dtype])
