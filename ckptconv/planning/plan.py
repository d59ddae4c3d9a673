"""The plan: a frozen value that gives every output tensor its source, shard and offset before any is written."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ckptconv.checkpoint.workers import batches
from ckptconv.formats.calibration_file import FactorPair
from ckptconv.formats.dialect import InputScale
from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.rounding_record import ROUNDING_RECORD
from ckptconv.storage.file_kinds import INDEX_SUFFIX
from ckptconv.storage.files import File
from ckptconv.storage.headers import Layout, Tensor, lay_out
from ckptconv.storage.occupants import Incoming


class ScalesFrom(StrEnum):
    PEAKS = "peaks"  # the smallest that clip nothing
    SEARCH = "search"  # for 4 bits: the best of a few, which may clip
    REFERENCE = "reference"  # those of the same layer in another checkpoint, wherever they still fit
    SOURCE = "source"  # its own, and so its own codes too


class ScalePolicy(NamedTuple):
    """How a job gets its scales."""

    origin: ScalesFrom
    reference: Layer | None = None
    shared_by: tuple[Piece, ...] = ()  # if it has one scale throughout, all that this spans
    shared_in_reference: tuple[Piece, ...] = ()  # the reference's own weights under that one scale, or second scale
    second_scale_spans: tuple[Piece, ...] = ()  # all that shares its second scale, if it has one
    signed: bool = False  # a search may give negative scales


FROM_PEAKS, COPIED = ScalePolicy(ScalesFrom.PEAKS), ScalePolicy(ScalesFrom.SOURCE)


class LayerJob(NamedTuple):
    """Write `target` from `pieces`, whose rows laid end to end are its rows."""

    target: Layer
    pieces: tuple[Piece, ...]
    format: str
    scales: ScalePolicy | None = None  # a float target has none
    inputs: InputScale | None = None
    bias: TensorJob | None = None

    @property
    def weight(self) -> Tensor:
        return self.target.weight

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.target.parts.values())


class TensorJob(NamedTuple):
    """Copy a tensor, cast if the target's dtype differs and multiplied if it has factors."""

    target: Tensor
    source: Tensor
    factors: Tensor | None = None

    @classmethod
    def unchanged(cls, tensor: Tensor) -> TensorJob:
        return cls(tensor.planned(), tensor)

    @property
    def weight(self) -> Tensor:
        return self.target

    @property
    def outputs(self) -> list[Tensor]:
        return [self.target]


Job = LayerJob | TensorJob


class Shard(NamedTuple):
    name: str
    jobs: tuple[Job, ...]
    metadata: tuple[tuple[str, str], ...] = (("format", "pt"),)

    @property
    def tensors(self) -> Iterator[Tensor]:
        return (tensor for job in self.jobs for tensor in job.outputs)

    def lay_out(self) -> Layout:
        return lay_out(self.tensors, dict(self.metadata))


class Document(NamedTuple):
    name: str
    content: bytes


class Copy(NamedTuple):
    name: str
    source: File


@dataclass(frozen=True)
class Outcome:
    """What becomes of one of the source's layers."""

    name: str
    source_format: str
    format: str
    reason: str
    error: float | None = None  # once it has been rounded: relative RMS, over a sample of its rows


@dataclass(frozen=True)
class EngineOutcome:
    """What an engine will make of the output."""

    engine: str  # as `--engine` takes it
    release: str
    loads: bool | None  # None if that is not known
    remarks: tuple[str, ...]  # why not, or on what terms


class Plan(NamedTuple):
    shard_stem: str
    model_shards: tuple[Shard, ...]  # those that the index lists
    records: tuple[Shard, ...]  # ckptconv's own, such as that of smoothing
    documents: tuple[Document, ...]  # the config, and any sidecar
    copies: tuple[Copy, ...]  # the tokenizer and the like
    dialect: str | None
    outcomes: tuple[Outcome, ...]
    engines: tuple[EngineOutcome, ...]
    notes: tuple[str, ...]
    data_bytes: int  # in the model's shards
    factors: tuple[tuple[str, FactorPair], ...]  # the smoothing that the jobs apply
    text: str | None  # a hash of the tokens that the codes are then fitted on

    @property
    def shards(self) -> tuple[Shard, ...]:
        return self.model_shards + self.records

    @property
    def index_name(self) -> str:
        return self.shard_stem + INDEX_SUFFIX

    @property
    def weight_map(self) -> dict[str, str]:
        return dict(sorted((tensor.name, shard.name) for shard in self.model_shards for tensor in shard.tensors))

    @property
    def tensor_count(self) -> int:
        return sum(len(job.outputs) for shard in self.shards for job in shard.jobs)

    @property
    def output_bytes(self) -> int:
        return self.data_bytes + sum(copy.source.size for copy in self.copies)

    @property
    def weight_bytes(self) -> int:
        """What the tasks' steps add up to: everything but scales."""
        return sum(job.weight.nbytes for shard in self.shards for job in shard.jobs)

    @property
    def searches(self) -> bool:
        """Whether some 4-bit scales are searched for, which takes far longer than moving their bytes."""
        policies = (job.scales for shard in self.shards for job in shard.jobs if isinstance(job, LayerJob))
        return any(policy and policy.origin is ScalesFrom.SEARCH for policy in policies)

    @property
    def incoming(self) -> Incoming:
        written = (*(shard.name for shard in self.shards), self.index_name, *(each.name for each in self.documents))
        written += (ROUNDING_RECORD,) if self.text else ()
        roots = frozenset(job.target.name.partition(".")[0] for shard in self.shards for job in shard.jobs)
        return Incoming({**dict(self.copies), **dict.fromkeys(written)}, roots)

    def fingerprint(self, version: str) -> str:
        """Covers each job and the size and times, or commit and ETag, of each file that it reads."""
        digest = hashlib.sha256()
        documents = [(name, content.decode()) for name, content in self.documents]
        jobs = ((shard.name, shard.metadata, run) for shard in self.shards for run in batches(shard.jobs, len, 4096))
        for value in itertools.chain([version, self.text, self.copies, documents], jobs):
            digest.update(json.dumps(value, check_circular=False, default=vars).encode())
        return digest.hexdigest()
