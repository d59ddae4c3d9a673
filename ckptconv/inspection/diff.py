"""`diff`: what differs between two checkpoints, whatever their formats, shards and layouts of experts."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint, without_collection
from ckptconv.checkpoint.side_files import side_files
from ckptconv.checkpoint.workers import thread_count
from ckptconv.formats.catalog import FLOAT_NAMES
from ckptconv.formats.layer import FrozenParts, Layer, Part, Piece
from ckptconv.inspection.changes import Change, changes
from ckptconv.model.folding import natural
from ckptconv.schemes import FLOATS
from ckptconv.storage.file_kinds import FileKind, kind_of_file
from ckptconv.storage.files import File, Location, have_same_bytes
from ckptconv.storage.headers import Tensor
from ckptconv.storage.json_differences import ABSENT, differences
from ckptconv.storage.windows import Reader

# What the weights' values do not show.
_INPUT_PARTS: tuple[Part, ...] = ("input_scale", "input_zero_point", "quant_bias")
_DESCRIBING = (FileKind.DESCRIPTION, FileKind.OTHER_TOOLS, FileKind.ADAPTER)


@dataclass(frozen=True)
class TensorChange:
    name: str  # a linear by its module, and an expert by its own name even in a stack
    change: float | None  # |B - A| / |A|; None if the shapes differ, they are no floats, or it is not finite
    values_changed: int | None
    formats: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class SettingChange:
    key: str
    a: Any  # None where it is absent
    b: Any


@dataclass(frozen=True)
class FileChange:
    name: str
    change: Literal["added", "lost", "changed"]


@dataclass(frozen=True)
class Diff:
    same: bool
    a: str
    b: str
    compared: int  # tensors that both have
    added: list[str]  # only in B
    lost: list[str]
    changed: list[TensorChange]  # the largest change first
    settings: list[SettingChange]
    files: list[FileChange]


class _Entry(NamedTuple):
    format: str
    shape: tuple[int, ...]
    stored: Piece | Tensor  # the second if it holds no floats


def diff(
    a: Location,
    b: Location,
    *,
    expert_grid: str | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Diff:
    """Compare every value, setting and side file. Raises `CkptconvError` if either cannot be read."""
    first, second = open_checkpoint(a, expert_grid), open_checkpoint(b, expert_grid)
    count = thread_count(threads, mostly_waits=first.folder.is_remote or second.folder.is_remote)
    with without_collection():
        before, after = _entries(first, first.linears), _entries(second, second.linears_named_as(first))
    shared = {name: (before[name], after[name]) for name in before if name in after}
    matrices = {
        name: (old.stored, new.stored)
        for name, (old, new) in shared.items()
        if old.shape == new.shape and isinstance(old.stored, Piece) and isinstance(new.stored, Piece)
    }
    moved, changed = changes(matrices, count, progress), []
    with Reader() as reader:
        for name, (old, new) in shared.items():
            sums = moved.get(name, Change(0, 0, 0)) if name in matrices else None
            if old[:2] != new[:2] or name in moved or not (sums or _is_same_tensor(reader, old, new)):
                differing = sums and int(sums.count)
                changed.append(
                    TensorChange(
                        name, sums and _relative(sums), differing, (old.format, new.format), (old.shape, new.shape)
                    )
                )
    changed.sort(key=lambda it: (it.change is not None, -(it.change or 0), natural(it.name)))
    added, lost = (
        sorted(ours.keys() - theirs.keys(), key=natural) for ours, theirs in ((after, before), (before, after))
    )
    found = differences(second.config.raw, first.config.raw)
    settings = [SettingChange(it.key, _plain(it.wanted), _plain(it.found)) for it in found]
    files = list(_file_changes(_files(first), _files(second))) if not (first.folder.only or second.folder.only) else []
    same = not (added or lost or changed or settings or files)
    return Diff(same, first.folder.location, second.folder.location, len(shared), added, lost, changed, settings, files)


def _entries(checkpoint: Checkpoint, linears: dict[str, Piece]) -> dict[str, _Entry]:
    found = {}
    for name, piece in linears.items():
        shape = (piece.rows, piece.layer.cols) if piece.layer.is_known_stack else piece.layer.shape
        found[name] = _Entry(checkpoint.format_of(piece.layer), shape, piece)
    inputs = (layer.parts[part] for layer in checkpoint.layers.values() for part in _INPUT_PARTS if part in layer.parts)
    for tensor in (*checkpoint.others, *checkpoint.cache_scales, *inputs):
        if tensor.dtype in FLOATS and tensor.numel:
            cols = (1, *tensor.shape)[-1]
            matrix = Layer(tensor.name, FrozenParts({"weight": tensor}), (tensor.numel // cols, cols))
            found[tensor.name] = _Entry(FLOAT_NAMES[matrix.element], tensor.shape, matrix.whole())
        else:
            found[tensor.name] = _Entry(tensor.dtype, tensor.shape, tensor)
    return found


def _is_same_tensor(reader: Reader, old: _Entry, new: _Entry) -> bool:
    return (
        isinstance(old.stored, Tensor)
        and isinstance(new.stored, Tensor)
        and reader.have_same_data(old.stored, new.stored)
    )


def _relative(sums: Change) -> float | None:
    if not sums.count:
        return 0.0
    ratio = math.sqrt(sums.squared_changes / sums.squared_weights) if sums.squared_weights > 0 else math.nan
    return float(f"{ratio:.5g}") if math.isfinite(ratio) else None  # the last digits follow the order of the sums


def _plain(value: object) -> Any:
    """JSON has no NaN, though a config may."""
    return None if value is ABSENT else json.loads(json.dumps(value), parse_constant=str)


def _files(checkpoint: Checkpoint) -> dict[str, File]:
    describing = {name: file for name, file in checkpoint.folder.files.items() if kind_of_file(name) in _DESCRIBING}
    describing.pop(checkpoint.config.file_name, None)
    found, files = side_files(checkpoint), checkpoint.folder.files
    return found.copied | {name: files[name] for name in found.gaps if name in files} | describing


def _file_changes(before: dict[str, File], after: dict[str, File]) -> Iterator[FileChange]:
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after:
            yield FileChange(name, "lost" if name in before else "added")
        elif not have_same_bytes(before[name], after[name]):
            yield FileChange(name, "changed")
