"""The plan: a frozen value that gives every output tensor its source, shard and offset before any is written."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptconv.checkpoint.workers import batches
from ckptconv.errors import refusal
from ckptconv.formats.dialect import InputScale
from ckptconv.formats.layer import Layer, Piece
from ckptconv.storage.file_kinds import INDEX_SUFFIX, SUFFIX
from ckptconv.storage.files import File
from ckptconv.storage.headers import Layout, Tensor, lay_out
from ckptconv.storage.jsonfile import Json
from ckptconv.storage.occupants import Incoming

_HEADER_BYTES = 20_000_000  # huggingface_hub's parser stops at 25 MB
_ENTRY_BYTES = 120  # a header entry, less its name, at most

Mode = Literal["decode", "encode", "recode"]  # "recode" keeps the codes and scales as they are


class LayerJob(NamedTuple):
    """Write `target` from `pieces`, whose rows laid end to end are its rows."""

    target: Layer
    pieces: tuple[Piece, ...]
    mode: Mode
    format: str
    shares_scale_with: tuple[Piece, ...] = ()  # all that its one scale spans
    prior: Layer | None = None  # whose scales to reuse
    shared_priors: tuple[Piece, ...] = ()  # the reference's own weights under that one scale
    inputs: InputScale | None = None
    bias: TensorJob | None = None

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
        return cls(Tensor(*tensor[:3]), tensor)

    @property
    def outputs(self) -> list[Tensor]:
        return [self.target]


Job = LayerJob | TensorJob


class Shard(NamedTuple):
    name: str
    jobs: list[Job]
    metadata: dict[str, str]

    @property
    def tensors(self) -> Iterator[Tensor]:
        return (tensor for job in self.jobs for tensor in job.outputs)

    def lay_out(self) -> Layout:
        return lay_out(self.tensors, self.metadata)


@dataclass
class Outcome:
    """What becomes of one of the source's layers."""

    name: str
    source_format: str
    format: str
    reason: str


@dataclass
class Draft:
    """A plan before it is cut into shards."""

    jobs: list[Job] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    documents: dict[str, Json] = field(default_factory=dict)
    extra_files: dict[str, File] = field(default_factory=dict)
    extra_shards: list[Shard] = field(default_factory=list)
    shard_stem: str = "model"
    dialect: str | None = None


class Plan(NamedTuple):
    shards: list[Shard]
    documents: dict[str, Json]  # the index, the config and any description
    side_files: dict[str, File]
    dialect: str | None
    outcomes: list[Outcome]
    notes: list[str]
    data_bytes: int

    @property
    def tensor_count(self) -> int:
        return sum(len(job.outputs) for shard in self.shards for job in shard.jobs)

    @property
    def output_bytes(self) -> int:
        return self.data_bytes + sum(file.size for file in self.side_files.values())

    @property
    def weight_bytes(self) -> int:
        """What the tasks' steps add up to: everything but scales."""
        return sum(job.outputs[0].nbytes for shard in self.shards for job in shard.jobs)

    @property
    def incoming(self) -> Incoming:
        written: dict[str, File | None] = dict.fromkeys((*(shard.name for shard in self.shards), *self.documents))
        roots = frozenset(job.target.name.partition(".")[0] for shard in self.shards for job in shard.jobs)
        return Incoming({**self.side_files, **written}, roots)

    def fingerprint(self, version: str) -> str:
        """Covers each job and the size and times, or commit and ETag, of each file that it reads."""
        digest = hashlib.sha256()
        jobs = ((shard.name, shard.metadata, run) for shard in self.shards for run in batches(shard.jobs, len, 4096))
        for value in itertools.chain([version, self.side_files, self.documents], jobs):
            digest.update(json.dumps(value, check_circular=False, default=vars).encode())
        return digest.hexdigest()


def _data_bytes(job: Job) -> int:
    return sum(tensor.nbytes for tensor in job.outputs)


def _header_bytes(job: Job) -> int:
    return sum(len(tensor.name) + _ENTRY_BYTES for tensor in job.outputs)


def cut_into_shards(draft: Draft, side_files: dict[str, File], max_shard_size: int) -> Plan:
    """A layer stays in one shard with its scales, even if it is larger than the limit."""
    by_size = batches(draft.jobs, _data_bytes, max_shard_size)
    runs = [run for jobs in by_size for run in batches(jobs, _header_bytes, _HEADER_BYTES)]
    stem, count = draft.shard_stem, len(runs)
    names = [f"{stem}-{n:05}-of-{count:05}{SUFFIX}" for n in range(1, count + 1)] if count > 1 else [stem + SUFFIX]
    shards = [Shard(name, jobs, {"format": "pt"}) for name, jobs in zip(names, runs or [[]], strict=True)]
    index, total = _index(shards)
    rewritten = {shard.name for shard in draft.extra_shards}
    files = {name: file for name, file in side_files.items() if name not in rewritten} | draft.extra_files
    # With no index of the usual name, vLLM takes every safetensors file beside the shards for weights.
    strays = [name for name in files if name.endswith(SUFFIX) and "/" not in name and stem != Draft.shard_stem]
    for name in strays:
        del files[name]
        draft.notes.append(f"Not copied: {name}, which engines would load as more of this model's weights.")
    documents = {stem + INDEX_SUFFIX: index} | draft.documents
    return Plan(shards + draft.extra_shards, documents, files, draft.dialect, draft.outcomes, draft.notes, total)


def _index(shards: list[Shard]) -> tuple[Json, int]:
    weight_map: dict[str, str] = {}
    total = 0
    for shard in shards:
        for tensor in shard.tensors:
            if tensor.name in weight_map:
                message = f"the source already has a tensor named {tensor.name}, which the conversion must write"
                raise refusal("duplicate-tensor", tensor.name, message, "remove the stale one")
            weight_map[tensor.name] = shard.name
            total += tensor.nbytes
    return {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}, total
