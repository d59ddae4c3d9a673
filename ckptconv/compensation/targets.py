"""From the linears that the model runs to the matrices that a plan writes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ckptconv.calibration.emulation import rounded_inputs
from ckptconv.formats.layer import Piece
from ckptconv.planning.jobs import linears_of
from ckptconv.planning.plan import Job, LayerJob, ScalesFrom
from ckptconv.schemes import Scheme


class Target(NamedTuple):
    """One matrix of a job, and its rows in a product of the model's."""

    job: LayerJob
    index: int  # type: ignore[assignment]
    rows: slice

    @property
    def scheme(self) -> Scheme:
        assert self.job.target.scheme
        return self.job.target.scheme


def is_rounded(job: LayerJob) -> bool:
    """Any other keeps the codes that it has, or is a float."""
    return job.scales is not None and job.scales.origin in (ScalesFrom.PEAKS, ScalesFrom.SEARCH)


class Targets(NamedTuple):
    places: dict[str, tuple[LayerJob, int]]  # by the source's linear: its quantized job, and its first row there

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> Targets:
        places = {}
        for job in jobs:
            if isinstance(job, LayerJob) and job.target.scheme:
                top = 0
                for linear in linears_of(job.pieces):
                    places[linear.name] = job, top
                    top += linear.rows
        return cls(places)

    @property
    def rounded(self) -> list[str]:
        return [name for name, (job, _) in self.places.items() if is_rounded(job)]

    def only(self, pieces: Iterable[Piece]) -> Targets:
        return Targets({piece.name: self.places[piece.name] for piece in pieces if piece.name in self.places})

    def matrices(self, pieces: Sequence[Piece]) -> list[Target]:
        """Those that are rounded. One may span a gate and an up, or be a part of a fused linear."""
        found, top = [], 0
        for piece in pieces:
            job, start = self.places.get(piece.name, (None, 0))
            if job and is_rounded(job):
                height = job.target.matrix_rows
                for index in range(-(-start // height), -(-(start + piece.rows) // height)):
                    first = top + index * height - start
                    found.append(Target(job, index, slice(first, first + height)))
            top += piece.rows
        return found

    def rounded_inputs(self, linear: str, inputs: torch.Tensor) -> torch.Tensor:
        job, _ = self.places.get(linear, (None, 0))
        if job is None or job.target.scheme is None:
            return inputs
        is_dynamic = job.target.scheme.activations == "mix"  # as it is for a prompt
        return rounded_inputs(inputs, job.target.scheme, None if is_dynamic else job.inputs)
