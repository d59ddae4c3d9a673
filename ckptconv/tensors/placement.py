"""Where the work on a caller's tensors is done: all at once on a GPU, or in bands and threads on the CPU."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch

from ckptconv.checkpoint.bands import spans
from ckptconv.checkpoint.workers import Workers, core_count
from ckptconv.errors import Code, refusal, show_shape
from ckptconv.formats.layer import Layer
from ckptconv.kernels import devices
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import Device, DeviceArray
from ckptconv.schemes import WHOLE, Block
from ckptconv.tensors.torch_types import TORCH_BITS

DeviceName = str | torch.device | None
_THREAD_ELEMENTS = 2 << 20  # less than this is done before a thread has started
_gpus = threading.local()


class Placement:
    def __init__(self, device: DeviceName, tensor: torch.Tensor) -> None:
        asked = tensor.device if device is None else device
        self.is_cpu = str(asked).strip().lower() in ("cpu", "auto")
        self.device = (
            tensor.device if device is None and tensor.is_cuda else devices.torch_device(devices.resolve(asked))
        )

    def array(self, tensor: torch.Tensor) -> DeviceArray:
        return tensor.numpy() if self.is_cpu else tensor

    def bits(self, tensor: torch.Tensor) -> DeviceArray:
        """The tensor's bits on the device, with all its rows in one dimension."""
        moved = tensor.detach().to(self.device).contiguous()
        return self.array(moved.view(TORCH_BITS[tensor.itemsize]).view(-1, tensor.shape[-1]))

    def floats(self, scales: torch.Tensor) -> torch.Tensor:
        scales = scales.detach().to(self.device)
        return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()

    def kernels(self) -> Device:
        if self.is_cpu:
            return Cpu()
        from ckptconv.kernels.gpu import Gpu

        key = str(self.device)
        return vars(_gpus).get(key) or vars(_gpus).setdefault(key, Gpu(self.device))  # type: ignore[no-any-return]

    def in_shares[Result](
        self, work: Callable[[Device, range, int], Result], rows: int, cols: int, side: int
    ) -> list[Result]:
        """Give each thread's `work` some rows, and a height for its bands that is a multiple of `side`."""
        if not self.is_cpu:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                return [work(self.kernels(), range(rows), rows)]
        side = side if side < WHOLE else 1
        height = max(Cpu.band_elements // cols // side, 1) * side
        shares = list(spans(range(rows), max(_THREAD_ELEMENTS // cols // height, 1) * height))
        if len(shares) == 1:
            return [work(Cpu(), range(rows), height)]
        with Workers(threads=min(core_count(), len(shares))) as workers:
            return list(workers.map(lambda reader, share: work(reader.device, share, height), shares))

    def in_bands(self, work: Callable[[Device, range], object], rows: int, cols: int, side: int) -> bool:
        """Call `work` on each band's rows. Whether everything stayed finite."""

        def each_band(kernels: Device, share: range, height: int) -> bool:
            for band in spans(share, height):
                work(kernels, band)
            return bool(kernels.stayed_finite())

        return all(self.in_shares(each_band, rows, cols, side))


def matrix_count(layer: Layer, block: Block) -> int:
    """A stack whose grids line up is one tall matrix."""
    return 1 if layer.matrix_rows % block.rows == 0 else layer.stack * layer.chunks


def check_matrix(name: str, tensor: torch.Tensor) -> None:
    if tensor.ndim < 2 or not tensor.numel():
        raise refusal(
            Code.BAD_OPTION, name, f"{name} is {show_shape(tensor.shape)}", "give a matrix or a stack of them"
        )
