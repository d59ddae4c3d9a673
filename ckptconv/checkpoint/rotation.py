"""A checkpoint as it is once its residual stream has been rotated. Its tensors are computed as they are read.

Each run of `block` channels of the stream is multiplied by a Hadamard matrix, which spreads a large channel over all
of them. An RMS norm is blind to that, once its weights have moved into the linears that it feeds. So the rotation
folds into every matrix that reads or writes the stream, and the model computes the same with nothing left to do.
"""

from __future__ import annotations

import dataclasses
import functools
from contextlib import closing, suppress
from enum import StrEnum

import numpy as np

from ckptconv.checkpoint.bands import BandReader, segments_of
from ckptconv.checkpoint.damage import overflow
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.fp8 import Undeclared
from ckptconv.formats.layer import FrozenParts, Layer
from ckptconv.formats.rounding_record import ROTATION_RECORD, encode_rotation
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.scales import all_finite, narrow
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import decoder_layer
from ckptconv.model.projections import Cut, projection_of
from ckptconv.schemes import F32, FLOATS, Element
from ckptconv.storage.computed import computed, text_file
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128
_HEAD = "lm_head"
_AFTER_A_LATENT = ("q_b_proj", "kv_b_proj", "wq_b", "wkv_b")  # whose inputs may be as wide as the stream by chance


class _Change(StrEnum):
    NONE = "none"
    COLUMNS = "columns"  # of what reads the stream, or holds vectors of it
    ROWS = "rows"  # of what writes to it
    ONES = "ones"  # a norm's weights


@functools.cache
def _hadamard(size: int) -> HostArray:
    numbers = np.arange(size)
    signs = np.where(np.bitwise_count(numbers[:, None] & numbers) % 2, -1, 1)
    return np.asarray(signs / size**0.5, np.float32)


@dataclasses.dataclass(frozen=True)
class _Rotated:
    """Gives the rows of one tensor."""

    source: Layer
    element: Element
    change: _Change
    block: int
    gains: Tensor | None  # of the norm before it

    def __call__(self, rows: range) -> HostArray:
        stored = narrow(self._rows(rows), self.element.dtype)
        if not all_finite(stored, self.element):
            raise overflow(self.source.weight.name, self.element)
        return stored

    def _rows(self, rows: range) -> HostArray:
        layer, shape = self.source, (len(rows), self.source.cols)
        if self.change is _Change.ONES:
            return np.ones(shape, np.float32)
        with closing(BandReader(Cpu(), sequential=False)) as reader:
            segments = segments_of([layer.whole()], rows.start, rows.stop)
            ((_, _, bits),) = reader.decoded(segments, range(len(rows)), shape, F32)
            values: HostArray = bits.view(np.float32) * (reader.floats(self.gains) if self.gains else 1)
            reader.files.confirm()
        # Many small products, each the same however the tensor is cut into reads.
        if self.change is _Change.COLUMNS:
            values = values.reshape(len(rows), -1, self.block) @ _hadamard(self.block)
        elif self.change is _Change.ROWS:
            values = _hadamard(self.block) @ values.reshape(-1, self.block, layer.cols)
        return values.reshape(shape)


def cannot_rotate(source: Checkpoint, cause: str) -> CkptconvError:
    location = source.folder.location
    return refusal(Code.UNSUPPORTED, location, f"{location} cannot be rotated: {cause}", "leave --rotate out")


def rotated_like(source: Checkpoint, converted: Folder) -> Checkpoint:
    """The source, rotated if its conversion records a rotation."""
    if ROTATION_RECORD in converted.files and not source.rotation:
        with suppress(CkptconvError):  # it is then some other model, which comparing the two will say
            return rotated(source)
    return source


def rotated(source: Checkpoint, dtype: Element | None = None) -> Checkpoint:
    """A float checkpoint. Names tell what reads and writes the stream, and only running both models proves it right."""
    hidden = source.config.hidden_size or 0
    block = min(hidden & -hidden, _LARGEST_BLOCK)
    obstacles = {
        "it is rotated already": source.rotation,
        f"its hidden size is no multiple of {_SMALLEST_BLOCK}": block < _SMALLEST_BLOCK,
        "its draft (MTP) layers would need a rotation at run time": source.has_draft_layers,
        "it has a vision or audio tower": source.config.is_multimodal,
        "its weights are stored transposed": any(layer.transposed for layer in source.layers.values()),
    }
    if cause := next((cause for cause, holds in obstacles.items() if holds), None):
        raise cannot_rotate(source, cause)
    return _Rotator(source, hidden, block, dtype).checkpoint()


class _Rotator:
    def __init__(self, source: Checkpoint, hidden: int, block: int, dtype: Element | None) -> None:
        self._source, self._hidden, self._block, self._dtype = source, hidden, block, dtype
        self._vectors: dict[str, _Change] = {}

    def checkpoint(self) -> Checkpoint:
        source = self._source
        layers = {
            name: self._layer(layer, source.dialect.float_form(layer).name) for name, layer in source.layers.items()
        }
        if not any(source.role(name).kind == "head" for name in layers):  # a tied one takes the last norm's weights
            embedding = next((it for it in source.layers.values() if source.role(it.name).kind == "embedding"), None)
            if embedding is None:
                raise cannot_rotate(source, "it has no embedding")
            layers[_HEAD] = self._layer(embedding._replace(name=_HEAD), f"{_HEAD}.weight")
        others = [self._vector(tensor) for tensor in source.others]
        tensors = {tensor.name: tensor for tensor in (*(layer.weight for layer in layers.values()), *others)}
        config = ModelConfig(source.config.rewritten(source.dtype, None) | {"tie_word_embeddings": False})
        record = {ROTATION_RECORD: text_file(ROTATION_RECORD, encode_rotation(self._block))}
        folder = source.folder._replace(files={**source.folder.files, **record})
        dialect, shards = Undeclared(config, folder), source.shards._replace(tensors=tensors)
        return dataclasses.replace(
            source, folder=folder, config=config, dialect=dialect, shards=shards, layers=layers, others=others
        )

    def _layer(self, layer: Layer, name: str) -> Layer:
        change, norm = self._change_of(layer)
        gains = self._source.tensors.get(norm) if norm else None
        if norm and not (gains and gains.shape == (self._hidden,) and gains.dtype in FLOATS):
            raise cannot_rotate(self._source, f"{layer.name} has no {norm} before it")
        if norm:
            self._vectors[norm] = _Change.ONES
        if change is _Change.ROWS:
            self._vectors[f"{layer.name}.bias"] = _Change.COLUMNS
        weight = self._tensor(name, layer.shape, layer, change, gains)
        return Layer(layer.name, FrozenParts({"weight": weight}), layer.shape)

    def _change_of(self, layer: Layer) -> tuple[_Change, str | None]:
        """And the norm whose weights it takes."""
        name, place, kind = layer.name, decoder_layer(layer.name), self._source.role(layer.name).kind
        if place is None:
            if kind not in ("embedding", "head") or layer.cols != self._hidden:
                raise cannot_rotate(self._source, f"it is not known what {name} does")
            return _Change.COLUMNS, "model.norm.weight" if kind == "head" else None
        if projection_of(name).cut is Cut.COLUMNS and layer.shape[-2] == self._hidden:
            return _Change.ROWS, None
        if layer.cols != self._hidden or name.endswith(_AFTER_A_LATENT):
            return _Change.NONE, None
        prefix = f"{place.stack}.{place.number}."
        part = name.removeprefix(prefix).partition(".")[0]
        norm = "input_layernorm" if "attn" in part or "attention" in part else "post_attention_layernorm"
        return _Change.COLUMNS, f"{prefix}{norm}.weight"

    def _vector(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self._vectors or tensor.shape != (self._hidden,) or tensor.dtype not in FLOATS:
            return tensor
        as_row = Layer(tensor.name, FrozenParts({"weight": tensor}), (1, self._hidden))
        return self._tensor(tensor.name, tensor.shape, as_row, self._vectors[tensor.name], None)

    def _tensor(self, name: str, shape: tuple[int, ...], layer: Layer, change: _Change, gains: Tensor | None) -> Tensor:
        element = self._dtype or (self._source.dtype if layer.scheme else layer.element)
        make, step = _Rotated(layer, element, change, self._block, gains), self._block if change is _Change.ROWS else 1
        return computed(Tensor(name, element.dtype, shape), layer.weight, make, step=step)
