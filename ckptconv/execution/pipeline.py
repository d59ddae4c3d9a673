"""Carrying out tasks: read a band, run the kernels, write it at its final offset."""

from __future__ import annotations

import threading
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ckptconv.checkpoint.bands import BandReader, spans
from ckptconv.checkpoint.plain import CHUNK_BYTES, read_plain
from ckptconv.execution.band_loops import Decoding, Recoding
from ckptconv.execution.encoding import Encoding, ErrorSums
from ckptconv.execution.four_bit import FourBitEncoding
from ckptconv.execution.output import MatrixOutput, OpenOutput, ShardFile, TensorSink
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.execution.tasks import Step
from ckptconv.formats.dialect import Writer
from ckptconv.kernels.rounding import added
from ckptconv.planning.plan import LayerJob, ScalesFrom, TensorJob
from ckptconv.schemes import INT8
from ckptconv.storage.files import io_failure

Errors = dict[str, ErrorSums]  # by layer


class ShardWriter(NamedTuple):
    """Runs one shard's tasks, from any number of threads."""

    path: Path
    offsets: dict[str, int]
    writer: Writer | None
    peaks: SharedPeaks
    stopping: threading.Event

    def run(self, reader: BandReader, task: list[Step]) -> Errors:
        try:
            with ShardFile(self.path, self.offsets, self.stopping) as file:
                return run_steps(reader, file, task, self.writer, self.peaks)
        except OSError as error:
            raise io_failure("write", self.path, error) from error


def run_steps(
    reader: BandReader, sink: TensorSink, steps: list[Step], writer: Writer | None, peaks: SharedPeaks
) -> Errors:
    errors: Errors = {}
    output = partial(MatrixOutput, sink)
    for job, index, span, _ in steps:
        if isinstance(job, TensorJob):
            _copy(reader, sink, job, span)
        elif job.scales is None:
            Decoding(reader, output, job, index, span).run()
        elif job.scales.origin is ScalesFrom.SOURCE:
            Recoding(reader, output, job, index, span).run(writer)
        else:
            sums = encoding_of(reader, output, job, index, span, peaks).run(writer)
            errors[job.target.name] = added(sums, errors.get(job.target.name, ErrorSums()))
    return errors


def encoding_of(
    reader: BandReader, output: OpenOutput, job: LayerJob, index: int, rows: range, peaks: SharedPeaks
) -> Encoding:
    return (FourBitEncoding if job.target.element.bits == 4 else Encoding)(reader, output, job, index, rows, peaks)


def _copy(reader: BandReader, file: TensorSink, job: TensorJob, span: range) -> None:
    for chunk in spans(span, CHUNK_BYTES):
        data = reader.device.host_buffer("out", (1, len(chunk)), INT8)[0]
        read_plain(reader, job.source, job.target.dtype, chunk.start, data, job.factors)
        file.write_tensor(job.target, chunk.start, data)
