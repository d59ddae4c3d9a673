"""The GPU device: its buffers, and the launchers of the Triton kernels."""

from __future__ import annotations

import functools
import threading
from typing import Any

import numpy as np
import torch

from ckptconv.kernels import gpu_programs, gpu_tiles
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import BITS, LARGEST_BAND, Grid, HostArray, Scaled, Slots, Source
from ckptconv.kernels.search import LEVELS, RUN, SMALLEST_PEAK, Search
from ckptconv.schemes import E4M3, F32, Block, Element, Packing, Scheme

_BITS = {size: getattr(torch, dtype.name) for size, dtype in BITS.items()}
_FLAT_TILE = 1024
_launching = threading.Lock()  # Triton's compiler and interpreter keep global state


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    with _launching:
        # A fused multiply-add would round differently from the CPU.
        kernel[(programs,)](*args, **constants, enable_fp_fusion=False)


@functools.cache
def _elements(source: Element, target: Element) -> dict[str, Any]:
    return {
        "IN_MANTISSA": source.mantissa_bits,
        "IN_BIAS": source.bias,
        "MANTISSA": target.mantissa_bits,
        "BIAS": target.bias,
        "FNUZ": target.fnuz,
        "SIGN": 1 << (min(target.bits, 8) - 1),
    }


@functools.cache
def _limits(source: Element, target: Element) -> dict[str, Any]:
    """LIMIT is the largest float32 that the target rounds, or saturates, to a finite value."""
    limit = F32.max_value
    if target.bits == 16:
        limit = float(np.nextafter(np.float32(target.overflow_value), np.float32(0)))
    return {"IN_FNUZ": source.fnuz, "SATURATION": target.max_value + target.is_integer, "LIMIT": limit}


@functools.cache
def _scale_rule(scheme: Scheme) -> dict[str, Any]:
    dropped_bits, step = scheme.scale_rounding
    return {"MAX_VALUE": scheme.element.max_value, "DROPPED_BITS": dropped_bits, "SCALE_STEP": step}


@functools.cache
def _search_rule(search: Search) -> dict[str, Any]:
    return {
        "IS_INTEGER": search.element.is_integer,
        "EMPHASIS": float(search.emphasis),
        "LAST_BIT": 1 << search.dropped_bits,
        "SCALE_STEP": search.step,
        "LOWEST": _bits_of(search.lowest),
        "HIGHEST": _bits_of(search.highest),
        "LEVELS": LEVELS,
        "SMALLEST_PEAK": _bits_of(SMALLEST_PEAK),
        "RUN": RUN,
    }


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


class Gpu:
    """See `Device`. Work goes to the calling thread's current stream; under the interpreter, to host memory."""

    band_elements = LARGEST_BAND

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        self._fault = torch.zeros(1, dtype=torch.int32, device=device)
        self._slots = Slots(lambda size: torch.empty(size, dtype=torch.int8, device=device), _BITS, LARGEST_BAND)
        self._pinned = Slots(
            lambda size: torch.empty(size, dtype=torch.int8, pin_memory=self._is_cuda).numpy(), BITS, LARGEST_BAND
        )

    def _wait(self) -> None:
        if self._is_cuda:
            torch.cuda.current_stream(self._device).synchronize()

    def host_buffer(self, slot: str, shape: tuple[int, int], element: Element) -> HostArray:
        self._wait()  # an upload from this slot may still be under way
        return self._pinned(slot, shape, element.itemsize)  # type: ignore[no-any-return]

    def buffer(self, slot: str, shape: tuple[int, int], element: Element) -> torch.Tensor:
        return self._slots(slot, shape, element.itemsize)  # type: ignore[no-any-return]

    def upload(self, array: HostArray, slot: str | None = None) -> torch.Tensor:
        host = torch.from_numpy(array)
        if slot is None:
            return host.to(self._device, non_blocking=True)
        return self._slots(slot, array.shape, array.itemsize).copy_(host, non_blocking=True)  # type: ignore[no-any-return]

    def download(self, array: torch.Tensor, slot: str | None = None) -> HostArray:
        if slot is None:
            return array.cpu().numpy()
        host: HostArray = self._pinned(slot, array.shape, array.itemsize)
        torch.from_numpy(host).copy_(array, non_blocking=True)
        self._wait()
        return host

    def runs(self, array: torch.Tensor, places: HostArray, length: int) -> tuple[HostArray, HostArray]:
        gathered = self.download(array.view(-1).unfold(0, length, 1)[self.upload(places[0])])
        return gathered, np.stack([np.arange(0, gathered.size, length), places[1]])

    def unpack(self, packed: torch.Tensor, packing: Packing, out: torch.Tensor) -> None:
        count = packed.numel()
        launch(
            gpu_programs.unpack,
            -(-count // _FLAT_TILE),
            *(packed, out, count, packed.shape[1]),
            FLIP=0 if packing.offset else 8,
            ALONG_ROWS=packing.along_rows,
            WIDTH=_FLAT_TILE,
        )

    def multiply(self, values: torch.Tensor, factors: HostArray) -> None:
        values.view(torch.float32).mul_(self.upload(factors))

    def add_product(self, values: torch.Tensor, left: HostArray, right: HostArray, scale: float) -> None:
        """On the host, since a GPU's own product would round otherwise."""
        host = self.download(values, "product")
        Cpu().add_product(host, left, right, scale)
        values.copy_(torch.from_numpy(host))

    def decode(self, codes: torch.Tensor, source: Element, grid: Grid, out: torch.Tensor, target: Element) -> None:
        rows, cols = codes.shape
        tiling = gpu_tiles.for_rescaling(grid.block, cols, aligned=grid.first_row == 0, encoding=target.is_code)
        launch(
            gpu_programs.rescale,
            tiling.programs(rows, cols),
            *(codes, grid.scales, grid.zero_points, out, self._fault, rows, cols, grid.first_row),
            **_elements(source, target),
            **_limits(source, target),
            **tiling.constants,
        )

    def _floats(self, values: torch.Tensor, source: Source) -> tuple[torch.Tensor, Element]:
        """Here a pass of its own costs little beside the transfers."""
        if not isinstance(source, Scaled):
            return values, source
        out = self.buffer("values", (len(values), values.shape[1]), F32)
        self.decode(values, source.element, source.grid._replace(scales=self.upload(source.grid.scales)), out, F32)
        return out, F32

    def encode(self, values: torch.Tensor, source: Source, grid: Grid, out: torch.Tensor, target: Element) -> None:
        self.decode(*self._floats(values, source), grid, out, target)  # the kernel divides when the target is a code

    def _measure(
        self, values: torch.Tensor, source: Element, scheme: Scheme, out: torch.Tensor | None, *, side: int = 0
    ) -> torch.Tensor:
        rows, cols = values.shape
        tiling = gpu_tiles.for_measuring(scheme.block, cols)
        allocate = torch.zeros if out is None else torch.empty
        grid = allocate(scheme.block.grid(rows, cols), dtype=torch.float32, device=self._device)
        launch(
            gpu_programs.measure,
            tiling.programs(rows, cols),
            *(values, grid, out, self._fault, rows, cols),
            DOWN=tiling.down,
            ACROSS=tiling.across,
            SIDE=side,
            **_elements(source, scheme.element),
            **_scale_rule(scheme),
            **tiling.constants,
        )
        return grid

    def peaks(self, values: torch.Tensor, source: Source, block: Block, *, side: int = 0) -> torch.Tensor:
        return self._measure(*self._floats(values, source), Scheme(E4M3, block), None, side=side)

    def search(
        self, groups: torch.Tensor, source: Element, search: Search, peaks: torch.Tensor, multiplier: float
    ) -> None:
        count, size = groups.shape
        # A kernel takes a power of two of trials. A repeat of the first never wins.
        trials = search.trials + search.trials[:1] * (gpu_tiles.power_of_two(len(search.trials)) - len(search.trials))
        shares = np.array([1 / trial.divisor for trial in trials], np.float32) / np.float32(multiplier)
        offsets = np.array([trial.offset for trial in trials], np.int32)
        at_once = gpu_tiles.groups_to_search(size, is_interpreted=not self._is_cuda)
        launch(
            gpu_programs.search,
            -(-count // at_once),
            *(groups, peaks, self.upload(np.append(shares, np.float32(multiplier))), self.upload(offsets), count),
            SIZE=size,
            GROUPS=at_once,
            TRIALS=len(trials),
            IN_MANTISSA=source.mantissa_bits,
            IN_BIAS=source.bias,
            **_search_rule(search),
        )

    def quantize(self, values: torch.Tensor, source: Source, scheme: Scheme, out: torch.Tensor) -> torch.Tensor:
        values, source = self._floats(values, source)
        if gpu_tiles.for_measuring(scheme.block, values.shape[1]).whole_blocks:
            return self._measure(values, source, scheme, out)
        scales = self.peaks(values, source, scheme.block)
        count = scales.numel()
        launch(
            gpu_programs.choose_scales, -(-count // _FLAT_TILE), scales, count, WIDTH=_FLAT_TILE, **_scale_rule(scheme)
        )
        self.encode(values, source, Grid(scales, scheme.block), out, scheme.element)
        return scales

    def stayed_finite(self) -> bool:
        if not self._fault.item():
            return True
        self._fault.zero_()
        return False
