"""A plan while it is being made: the format that each layer gets, why, and the jobs that follow."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.formats.calibration_file import Factors
from ckptconv.formats.dialect import Dialect, InputScale
from ckptconv.planning.plan import Job, LayerJob, Outcome
from ckptconv.schemes import Element, Scheme
from ckptconv.storage.files import File
from ckptconv.storage.jsonfile import Json


class Reason(Enum):
    """Why a layer has its format. Each value is how a dry run words it."""

    TARGET = "the target"
    OVERRIDE = "{rule}"
    SIZE = "chosen for --size"
    AS_REFERENCE = "as in the reference"

    EMBEDDING = "an embedding"
    HEAD = "an output head"
    ROUTER = "a router"
    TOWER = "part of a vision or audio tower"
    SENSITIVE = "engines expect it unquantized"
    CONV1D = "a Conv1D, which engines cannot load quantized"
    UNKNOWN_ROLE = "not known to be a linear layer"
    UNKNOWN_STACK = "a stack of experts in a layout that is not known"
    FLOAT_IN_SOURCE = "the source left it unquantized"
    FUSED_WITH_FLOAT = "fused with {leaf}, which stays unquantized"
    MAY_BE_FUSED = "engines may fuse it with {leaf}, which is not known"
    OTHER_PART = "not part of the language model"
    OBJECTION = "{objection}"
    ENGINE_FAILS = "{failure}"

    REST_OF_MOE = "in a MoE, only routed experts get 4 bits"
    DRAFT_EXPERT = "draft (MTP) layers do not get 4 bits"

    ROUTED_EXPERT = "engines run routed experts dynamic"
    NO_STATIC_SCALE = "the source has no static scale of this type"
    NO_TOKENS = "no token came this way in calibration"
    STATIC_ERROR = "the static error is over {limit:.3g}"

    def told(self, **details: object) -> Why:
        return Why(self, self.value.format(**details))


class Why(NamedTuple):
    reason: Reason
    text: str


class Decision(NamedTuple):
    """All that is chosen for one of the source's layers."""

    format: str
    why: Why
    scheme: Scheme | None = None  # None for a float format
    inputs: InputScale | None = None
    fused_group: str | None = None  # given where the linears of one must share a second scale


@dataclass
class Draft:
    dialect: type[Dialect]
    dtype: Element
    jobs: list[Job] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    whys: dict[Why, list[str]] = field(default_factory=dict)  # the layers that each explains
    factors: Factors = field(default_factory=dict)  # the smoothing that the jobs apply
    settings: Json = field(default_factory=dict)  # as the dialect will read them back
    documents: dict[str, Json] = field(default_factory=dict)
    copies: dict[str, File] = field(default_factory=dict)  # beyond the source's own side files
    notes: list[str] = field(default_factory=list)

    def sizes(self, source: Checkpoint) -> Counter[str]:
        """The bytes that are written for each of the source's layers, and under "" for all else."""
        layers, sizes = {layer.weight.name: name for name, layer in source.layers.items()}, Counter[str]()
        for job in self.jobs:
            origin = job.pieces[0].layer.name if isinstance(job, LayerJob) else layers.get(job.source.name, "")
            copies = source.outline.copies_of(job.weight.name.rpartition(".")[0])
            sizes[origin] += copies * sum(tensor.nbytes for tensor in job.outputs)
        return sizes

    def record(self, layer: str, source_format: str, decision: Decision) -> None:
        self.outcomes.append(Outcome(layer, source_format, decision.format, decision.why.text))
        self.whys.setdefault(decision.why, []).append(layer)
