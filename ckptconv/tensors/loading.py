"""A float conversion into memory, one tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ckptconv.checkpoint.bands import BandReader, band_shape, spans
from ckptconv.checkpoint.completeness import open_whole
from ckptconv.checkpoint.opening import without_collection
from ckptconv.checkpoint.plain import read_plain
from ckptconv.checkpoint.workers import Workers, thread_count
from ckptconv.execution.tasks import Step, oriented, tasks_of
from ckptconv.formats.catalog import FLOAT_NAMES
from ckptconv.formats.dialect import unsupported
from ckptconv.kernels import devices
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import DeviceArray
from ckptconv.planning.plan import Job, LayerJob, TensorJob
from ckptconv.planning.recipe import Recipe
from ckptconv.planning.to_format import draft_to_format
from ckptconv.schemes import INT8
from ckptconv.storage.files import Location
from ckptconv.tensors.torch_types import TORCH_BITS, TORCH_DTYPES, empty, float_element


class _Load(NamedTuple):
    steps: list[tuple[Step, torch.Tensor]]
    allocated: torch.cuda.Event | None  # until then, the memory may be in use on the caller's stream


def iter_tensors(
    path: Location,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    *,
    threads: int | None = None,
    expert_grid: str | None = None,
    partial: bool = False,
) -> Iterator[tuple[str, torch.Tensor]]:
    """The `(name, tensor)` pairs that converting to `dtype` would write; by default, to the model's own dtype.

    Structural faults are raised at once, and the next tensors are read while the caller uses one. For a GPU `device`,
    the 8-bit codes are moved and then expanded there. `partial` allows a checkpoint that is only part of its model.
    """
    resolved = devices.resolve(device)
    checkpoint = open_whole(path, expert_grid, partial=partial)
    recipe = Recipe(FLOAT_NAMES[float_element(dtype) if dtype else checkpoint.dtype])
    with without_collection():
        jobs = draft_to_format(checkpoint, recipe, writer=None).jobs
    return load(jobs, resolved, thread_count(threads, mostly_waits=checkpoint.folder.is_remote))


def load(jobs: list[Job], device: str, threads: int | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    place = devices.torch_device(device)

    def loads() -> Iterator[_Load]:
        job, out = None, torch.empty(0)
        for task in tasks_of(jobs):
            placed = []
            for step in task:
                if step.job is not job:
                    job, target = step.job, step.job.weight
                    if target.dtype not in TORCH_DTYPES:
                        raise unsupported(target.name, f"{target.dtype}, a dtype that torch lacks")
                    out = empty(target.shape, TORCH_DTYPES[target.dtype], place)
                placed.append((step, out))
            yield _Load(placed, torch.cuda.current_stream(place).record_event() if place.type == "cuda" else None)

    filled = 0
    with Workers(device, threads) as workers:
        for finished in workers.map(_fill, loads(), ahead=1):
            for step, out in finished.steps:
                filled += step.nbytes
                if filled == out.nbytes:
                    filled = 0
                    yield step.job.weight.name, out


def _fill(reader: BandReader, load: _Load) -> _Load:
    if load.allocated:
        torch.cuda.current_stream().wait_event(load.allocated)
    for step, out in load.steps:
        flat = out.view(-1).view(TORCH_BITS[out.itemsize])
        if isinstance(step.job, TensorJob):
            _copy(reader, step.job, step.span, flat.view(torch.int8))
        else:
            _decode(reader, step.job, step, flat)
    return load


def _copy(reader: BandReader, job: TensorJob, span: range, out: torch.Tensor) -> None:
    for chunk in spans(span, 2 * reader.device.band_elements):
        place = out[chunk.start : chunk.stop]
        data = reader.device.host_buffer("out", (1, len(chunk)), INT8)[0] if out.is_cuda else place.numpy()
        read_plain(reader, job.source, job.target.dtype, chunk.start, data, job.factors)
        if out.is_cuda:
            place.copy_(torch.from_numpy(data))


def _decode(reader: BandReader, job: LayerJob, step: Step, out: torch.Tensor) -> None:
    device = reader.device
    target, segments = oriented(job, step.matrix)
    window, element = target.weight, target.element
    pitch = window.pitch // element.itemsize
    matrix = out.as_strided(
        (target.rows, target.cols), (1, pitch) if window.transposed else (pitch, 1), window.start // element.itemsize
    )

    def own(rows: range, cols: range) -> torch.Tensor:
        return matrix[rows.start : rows.stop, cols.start : cols.stop]

    def place(rows: range, cols: range) -> DeviceArray:
        """Kernels write straight into the result, unless the band's rows lie apart there."""
        band = own(rows, cols)
        if not band.is_contiguous():
            return device.buffer("out", (len(rows), len(cols)), element)
        return band.numpy() if isinstance(device, Cpu) else band

    shape = band_shape([segment.matrix for segment in segments], None, device.band_elements)
    for rows, cols, band in reader.decoded(segments, step.span, shape, element, place):
        if not (result := own(rows, cols)).is_contiguous():
            result.copy_(torch.as_tensor(band))
