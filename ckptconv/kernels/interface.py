"""What a device must offer. Arrays are contiguous and 2-D; weights and codes are their bits, as signed integers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ckptconv.kernels.search import Search
from ckptconv.schemes import PER_TENSOR, WHOLE, Block, Element, Packing, Scheme

HostArray = NDArray[Any]
DeviceArray = Any  # a NumPy array on the CPU, a torch tensor on a GPU

# No buffer holds more weights than this, whatever the tensor: 128 rows of the widest matrices in use.
LARGEST_BAND = 128 * 20480
SEARCH_LANES = 64  # groups that the CPU searches side by side
BITS: dict[int, np.dtype[Any]] = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


class Grid(NamedTuple):
    """The float32 scales of a band: element (i, j) uses `scales[(first_row + i) // block.rows, j // block.cols]`."""

    scales: DeviceArray
    block: Block
    first_row: int = 0
    zero_points: DeviceArray | None = None


UNIT_GRID = Grid(np.ones((1, 1), np.float32), PER_TENSOR)


class Scaled(NamedTuple):
    """Says that a band holds codes, which a kernel decodes to float32 as it meets them. `grid` is on the host."""

    element: Element
    grid: Grid


Source = Element | Scaled  # what a band of weights is held as


class Cells(NamedTuple):
    """Runs of a row in which neither the source's scale nor the target's changes. A loop is compiled for each kind."""

    width: int  # 0 for any
    in_block: int = 1  # how many share a scale of the target; 0 for all
    in_source_block: int | None = None  # likewise, if the source has scales


@functools.cache
def can_stay_codes(element: Element, own: Block, target: Block) -> bool:
    """Whether codes order as their bits do, and the narrower blocks fill the wider ones exactly."""
    narrow, wide = sorted((own.cols, target.cols))
    return element.is_code and not (element.is_integer or element.fnuz) and (wide == WHOLE or wide % narrow == 0)


class Device(Protocol):
    """Kernels and their buffers, for one thread. Every device gives the same bytes."""

    band_elements: int  # how many weights one round of kernels should take

    def host_buffer(self, slot: str, shape: tuple[int, int], element: Element) -> HostArray:
        """Memory to read into. Each slot is reused by the next call that names it."""

    def buffer(self, slot: str, shape: tuple[int, int], element: Element) -> DeviceArray:
        """Memory for a kernel to write into, reused likewise."""

    def upload(self, array: HostArray, slot: str | None = None) -> DeviceArray:
        """The array on the device; large arrays name a slot to arrive in."""

    def download(self, array: DeviceArray, slot: str | None = None) -> HostArray:
        """The array's finished contents, likewise."""

    def runs(self, array: DeviceArray, places: HostArray, length: int) -> tuple[HostArray, HostArray]:
        """A host array with the `length` elements from each flat position `places[0]`, and `places` for that array."""

    def unpack(self, packed: DeviceArray, packing: Packing, out: DeviceArray) -> None:
        """Give each 4-bit code a byte of its own."""

    def multiply(self, values: DeviceArray, factors: HostArray) -> None:
        """Multiply float32 values, in place, by a row or a column of factors."""

    def add_product(self, values: DeviceArray, left: HostArray, right: HostArray, scale: float) -> None:
        """Add `scale * (left @ right)` to float32 values, in place."""

    def decode(self, codes: DeviceArray, source: Element, grid: Grid, out: DeviceArray, target: Element) -> None:
        """`out = (codes - zero_point) * scale`, in float32, rounded once to the target."""

    def encode(self, values: DeviceArray, source: Source, grid: Grid, out: DeviceArray, target: Element) -> None:
        """`out = values / scale`, in float32, rounded to nearest even and saturated. Only `peaks` finds NaN."""

    def peaks(self, values: DeviceArray, source: Source, block: Block, *, side: int = 0) -> DeviceArray:
        """Each block's largest magnitude, as float32. A `side` of 1 or -1 counts only the weights of that sign."""

    def search(
        self, groups: DeviceArray, source: Element, search: Search, peaks: DeviceArray, multiplier: float
    ) -> None:
        """Replace the peak of each row of `groups` by its best stored scale, of the peak's sign.

        `multiplier` is what a second scale multiplies the stored ones by.
        """

    def quantize(self, values: DeviceArray, source: Source, scheme: Scheme, out: DeviceArray) -> DeviceArray:
        """Choose each block's scale from its peak, encode with it, and return the float32 scales."""

    def stayed_finite(self) -> bool:
        """Whether every input and result since the last call was free of NaN and infinity."""


class Slots:
    """Named buffers that only ever grow, so that a steady stream of bands allocates nothing."""

    def __init__(self, allocate: Callable[[int], Any], bits: dict[int, Any], fewest: int = 0) -> None:
        self._allocate = allocate
        self._bits = bits
        self._fewest = fewest  # elements; for an allocator that would hoard each outgrown buffer
        self._buffers: dict[str, Any] = {}
        self._latest: dict[str, Any] = {}  # each slot's last view, since most bands have the shape of the one before

    def __call__(self, slot: str, shape: tuple[int, ...], itemsize: int) -> Any:
        view = self._latest.get(slot)
        if view is None or view.shape != shape or view.itemsize != itemsize:
            size, buffer = math.prod(shape) * itemsize, self._buffers.get(slot)
            if buffer is None or len(buffer) < size:
                buffer = self._buffers[slot] = self._allocate(max(size, self._fewest * itemsize))
            view = self._latest[slot] = buffer[:size].view(self._bits[itemsize]).reshape(shape)
        return view
