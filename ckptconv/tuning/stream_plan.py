"""A conversion's plan, arranged by the parameters that each job waits for. It is made once for many steps."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptconv.checkpoint.opening import Checkpoint, described, examine, without_collection
from ckptconv.checkpoint.side_files import missing_files
from ckptconv.errors import Code, raise_if_any, refusal
from ckptconv.formats.calibration_file import SMOOTHING_RECORD
from ckptconv.formats.catalog import WRITERS
from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.modelslim import ROTATION_FILE
from ckptconv.formats.rounding_record import ROTATION_RECORD, SMOOTHED_MARK, is_smoothed_by_another_tool
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import decoder_layer
from ckptconv.planning.draft import Draft
from ckptconv.planning.fitting import best_draft, require_loading
from ckptconv.planning.jobs import linears_of
from ckptconv.planning.like import draft_like
from ckptconv.planning.plan import Job, LayerJob, TensorJob
from ckptconv.planning.recipe import Recipe
from ckptconv.schemes import BF16
from ckptconv.storage.file_kinds import FileKind, kind_of_file
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader
from ckptconv.tensors.torch_types import TORCH_DTYPES, describe
from ckptconv.tuning.names import StoredNames

_MARKS = (SMOOTHING_RECORD, SMOOTHED_MARK, ROTATION_RECORD, ROTATION_FILE)


class Unit(NamedTuple):
    """Jobs that share their scales, and so wait for each other's weights."""

    linears: frozenset[str]
    jobs: list[Job]
    constants: list[tuple[str, torch.Tensor]]  # the reference's own, such as input scales


class StreamPlan:
    """`model` stands in for the trainer's: only the names and shapes of its layers count."""

    def __init__(self, model: Checkpoint, draft: Draft, *, is_reference: bool) -> None:
        self.model, self.is_reference, self.names = model, is_reference, StoredNames(model)
        self.writer = WRITERS.get(draft.dialect.name)
        self.layers = {model.dialect.float_form(layer).name: layer for layer in model.layers.values()}
        self.has_static_inputs = is_reference and any("input_scale" in it.parts for it in model.layers.values())
        self.units: dict[str, Unit] = {}  # by each linear that it waits for
        self.plain: dict[str, TensorJob] = {}
        owners = {tensor.name: layer for layer in model.layers.values() for tensor in layer.parts.values()}
        firsts = {decoder_layer(name): layer for name, layer in reversed(model.layers.items())}
        owners |= {it.name: firsts[place] for it in model.cache_scales if (place := decoder_layer(it.name)) in firsts}
        copies: list[tuple[Layer, Tensor]] = []
        for job in draft.jobs:
            if isinstance(job, LayerJob):
                self._add(
                    job, (*job.pieces, *(job.scales.shared_by + job.scales.second_scale_spans if job.scales else ()))
                )
            elif (owner := owners.get(job.source.name)) is None:
                self.plain[job.source.name] = job
            elif owner.weight.name == job.source.name:
                self._add(job, (owner.whole(),))
            else:
                copies.append((owner, job.source))
        with Reader(sequential=False) as reader:
            for owner, tensor in copies:
                values = torch.from_numpy(reader.bits(tensor)).view(TORCH_DTYPES[tensor.dtype]).view(tensor.shape)
                self.units[owner.linears()[0].name].constants.append((tensor.name, values))

    def _add(self, job: Job, pieces: Iterable[Piece]) -> None:
        names = {linear.name for piece in pieces for linear in linears_of((piece,))}
        joined = list({id(unit): unit for name in names if (unit := self.units.get(name))}.values())
        unit = Unit(
            frozenset(names.union(*(it.linears for it in joined))), [*(j for it in joined for j in it.jobs), job], []
        )
        self.units |= dict.fromkeys(unit.linears, unit)


def plan_like(folder: Folder) -> StreamPlan:
    files: tuple[Any, ...] = tuple(folder.files.items())
    plan = _plan_like(folder.location, files, folder.only, folder.root)
    # A record that cannot be read would pass for none at all. A stream needs no tokenizer, nor any code.
    records = {name: gap for name, gap in folder.gaps.items() if _tells_of_weights(name)}
    raise_if_any(missing_files(plan.model, records))
    return plan


def _tells_of_weights(name: str) -> bool:
    """`name` may be that of a record's folder."""
    return kind_of_file(name) is FileKind.DESCRIPTION or any(mark.startswith(name) for mark in _MARKS)


@functools.lru_cache(maxsize=2)
def _plan_like(location: str, files: tuple[tuple[str, Any], ...], only: str | None, root: Path | None) -> StreamPlan:
    """A file that has changed is another `File`, and so makes another plan."""
    reference = examine(Folder(location, dict(files), only, root))
    raise_if_any(reference.obstacles + reference.faults)
    is_foreign = is_smoothed_by_another_tool(reference.folder, reference.dialect.settings)
    if SMOOTHING_RECORD in reference.folder.files or reference.rotation or is_foreign:
        message = f"{location} is smoothed or rotated, and a stream cannot tell whether the trainer's weights are too"
        hint = "make the reference from the float model, with --no-smooth and no --rotate"
        raise refusal(Code.UNSUPPORTED, location, message, hint)
    with without_collection():
        return StreamPlan(reference, draft_like(reference, reference), is_reference=True)


@functools.lru_cache(maxsize=2)
def plan_to(recipe: Recipe, config: str) -> StreamPlan:
    """For the checkpoint that the model's own library would save."""
    from ckptconv.calibration.architecture import model_failures, saved_tensors

    settings = ModelConfig(json.loads(config))
    empty = described("the config", ModelConfig(settings.rewritten(settings.dtype or BF16, None)), [])
    with model_failures(empty):
        saved = saved_tensors(empty)
    model = described(empty.folder.location, empty.config, [describe(name, tensor) for name, tensor in saved.items()])
    with without_collection():
        fitted = best_draft(model, recipe)
        require_loading(model, fitted, recipe)
        return StreamPlan(model, fitted.draft, is_reference=False)
