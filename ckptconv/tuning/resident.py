"""Running a plan's jobs from torch tensors into torch tensors, with no file between."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack

import numpy as np
import torch

from ckptconv.checkpoint.bands import BandReader, band_shape, spans
from ckptconv.checkpoint.workers import Workers, core_count
from ckptconv.execution.output import TensorSink
from ckptconv.execution.pipeline import run_steps
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.execution.tasks import Step, oriented, steps_of
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix
from ckptconv.kernels import devices
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import BITS, DeviceArray, HostArray
from ckptconv.planning.plan import LayerJob
from ckptconv.schemes import Element
from ckptconv.storage.files import Buffer, Handle
from ckptconv.storage.headers import Tensor
from ckptconv.tensors.torch_types import TORCH_BITS, TORCH_DTYPES, describe


class Resident:
    """A `File` that is one contiguous tensor, and its own `Handle`."""

    read_ahead = 0

    def __init__(self, label: str, tensor: torch.Tensor) -> None:
        self.label, self.size, self.tensor = label, tensor.nbytes, tensor
        self.data = tensor.view(-1).view(torch.int8)
        self.on_host = self.data.numpy() if tensor.is_cpu else None  # NumPy slices several times faster

    def open(self) -> Handle:
        return self

    def checked(self, chunks: Iterable[bytearray]) -> Iterable[bytearray]:
        return chunks

    def read_into(self, offset: int, buffer: Buffer) -> None:
        out = torch.frombuffer(memoryview(buffer).cast("B"), dtype=torch.int8)
        out.copy_(self.data[offset : offset + len(out)])

    def confirm(self) -> None:
        """It is the caller's to keep still."""

    def close(self) -> None:
        """Nothing is held open."""


def resident(name: str, tensor: torch.Tensor) -> Tensor:
    return describe(name, tensor)._replace(file=Resident(name, tensor))


def values_of(tensor: Tensor) -> torch.Tensor:
    assert isinstance(tensor.file, Resident)
    return tensor.file.tensor


class _InPlaceReader(BandReader):
    """Kernels take whole rows where they lie."""

    def _bits(self, matrix: Matrix, rows: range, cols: range, element: Element) -> DeviceArray:
        window, file = matrix.weight, matrix.weight.tensor.file
        if isinstance(file, Resident) and not window.transposed and len(cols) * element.itemsize == window.pitch:
            run = slice(window.start + rows.start * window.pitch, window.start + rows.stop * window.pitch)
            if isinstance(self.device, Cpu):
                if file.on_host is not None:
                    return file.on_host[run].view(BITS[element.itemsize]).reshape(len(rows), len(cols))
            elif file.data.device == torch.device("cuda", torch.cuda.current_device()):
                return file.data[run].view(TORCH_BITS[element.itemsize]).view(len(rows), len(cols))
        return super()._bits(matrix, rows, cols, element)


class _Outputs(TensorSink):
    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors, self._data = tensors, {tensor.name: np.empty(tensor.nbytes, np.uint8) for tensor in tensors}

    def write_tensor(self, tensor: Tensor, start: int, data: HostArray) -> None:
        written = np.frombuffer(data.data.cast("B") if isinstance(data, np.ndarray) else data, np.uint8)
        self._data[tensor.name][start : start + len(written)] = written

    def on(self, device: torch.device) -> list[tuple[str, torch.Tensor]]:
        found = ((it, torch.from_numpy(self._data[it.name]).view(TORCH_DTYPES[it.dtype])) for it in self._tensors)
        return [(it.name, flat.view(it.shape).to(device)) for it, flat in found]


class Started:
    """A job whose steps are with the threads."""

    def __init__(self, outputs: _Outputs, steps: list[Future[object]], device: torch.device) -> None:
        self._outputs, self._device, self.steps = outputs, device, steps

    def result(self) -> list[tuple[str, torch.Tensor]]:
        for step in self.steps:
            step.result()
        return self._outputs.on(self._device)


class Runner(ExitStack):
    """Threads for each device that it meets."""

    def __init__(self, writer: Writer | None, threads: int | None) -> None:
        super().__init__()
        self.threads = threads or core_count()
        self._writer, self._workers = writer, dict[torch.device, Workers]()

    def start(self, job: LayerJob, peaks: SharedPeaks) -> Started:
        device, outputs = values_of(job.pieces[0].layer.weight).device, _Outputs(job.outputs)
        if device not in self._workers:
            self._workers[device] = self.enter_context(
                Workers(devices.resolve(device), self.threads, reader=_InPlaceReader)
            )
        if device.type == "cuda":  # each thread has a stream of its own
            torch.cuda.current_stream(device).synchronize()

        def run(reader: BandReader, step: Step) -> object:
            try:
                return run_steps(reader, outputs, [step], self._writer, peaks)
            finally:  # an open file would keep the caller's tensor alive
                reader.files.confirm()
                reader.files.close()

        steps = [self._workers[device].submit(run, step) for step in _shares(job, self.threads)]
        return Started(outputs, steps, device)


def _shares(job: LayerJob, threads: int) -> Iterator[Step]:
    """Its steps, cut for each thread but only between bands, since the rounding is chosen band by band."""
    for step in steps_of(job):
        target, segments = oriented(job, step.matrix)
        unit = target.scheme.unit if target.scheme and target.packing else target.block
        height, _ = band_shape([target, *(it.matrix for it in segments)], unit, Cpu.band_elements)
        bands = math.ceil(len(step.span) / height / threads)
        yield from (step._replace(span=span) for span in spans(step.span, bands * height))
