"""A checkpoint, as its headers and config describe it."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

from ckptconv.checkpoint.pairing import pair
from ckptconv.errors import Code, Fault, raise_if_any
from ckptconv.formats.catalog import dialect_of, format_of
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import FrozenParts, Layer, Piece
from ckptconv.formats.modelslim import MTP_ROTATION, ROTATION_FILE
from ckptconv.formats.rounding_record import ROTATION_RECORD
from ckptconv.model.config import DRAFT_KEYS, PARAMS_NAME, ModelConfig
from ckptconv.model.groups import DecoderLayer, decoder_layer, expert_of, same_expert
from ckptconv.model.mistral import config_in
from ckptconv.model.roles import Role, role_of
from ckptconv.schemes import BF16, FLOATS, Element
from ckptconv.storage.files import Folder, Location, open_folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.shards import MERGE_IT, Shards, read_shards

_DIFFUSERS_STEM = "diffusion_pytorch_model"


class Merged(NamedTuple):
    """The adapter that a checkpoint's layers include."""

    folder: Folder
    tensors: tuple[Tensor, ...]
    layers: int  # that it changes
    is_untied: bool  # it took the head and the embedding apart


class Outline(NamedTuple):
    """What was left out of a checkpoint, so that drafts of it are quick."""

    experts: int = 1  # how many routed experts each one that is left stands for
    layers: Mapping[DecoderLayer | None, int] = MappingProxyType({})  # likewise
    has_values: bool = True  # if not, a draft must choose without a look at the weights

    def layers_like(self, name: str) -> int:
        return self.layers.get(decoder_layer(name), 1) if self.layers else 1

    def copies_of(self, module: str) -> int:
        expert = expert_of(module) if self.experts > 1 else None
        return self.layers_like(module) * (self.experts if expert and expert.number is not None else 1)


_WHOLE = Outline()


@dataclass(frozen=True)
class Checkpoint:
    folder: Folder
    config: ModelConfig
    dialect: Dialect
    shards: Shards
    layers: dict[str, Layer]  # every matrix, quantized or not
    others: list[Tensor]  # norms, biases and the rest
    cache_scales: list[Tensor]
    faults: list[Fault]  # what is damaged
    obstacles: list[Fault]  # what is sound in its own engine, but cannot be converted exactly
    merged: Merged | None = None
    outline: Outline = _WHOLE

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.shards.tensors

    @property
    def shard_bytes(self) -> int:
        return sum(self.folder.files[name].size for name in self.shards.files if name in self.folder.files)

    @property
    def own_stem(self) -> str | None:
        """How its shards' names start, if its loaders look for no others."""
        if self.config.file_name == PARAMS_NAME:
            return "consolidated"
        return _DIFFUSERS_STEM if self.shards.files[0].startswith(_DIFFUSERS_STEM) else None

    @cached_property
    def bare_matrices(self) -> list[Layer]:
        """Plain parameters of a block. None is ever quantized, but an engine may load one into a linear."""
        found = (t for t in self.others if len(t.shape) == 2 and t.dtype in FLOATS and decoder_layer(t.name))
        return [Layer(tensor.name, FrozenParts({"weight": tensor}), tensor.shape) for tensor in found]

    def role(self, module: str) -> Role:
        return role_of(module, self.config.family)

    def format_of(self, layer: Layer) -> str:
        return format_of(layer, type(self.dialect))

    def is_mtp(self, name: str) -> bool:
        """Whether it belongs to a multi-token-prediction layer, which only speculative decoding runs."""
        place, count = decoder_layer(name), self.config.layer_count
        is_past = bool(place and count and place.number >= count and self.config.number(*DRAFT_KEYS))
        is_past = is_past and self.role(name).kind != "tower"
        return is_past or name.startswith("mtp.") or ".mtp." in name

    @property
    def is_as_stored(self) -> bool:
        """Whether its dialect takes the tensors as they are, and shows no others in their place."""
        found = {it.name: it for layer in self.layers.values() for it in layer.parts.values()}
        return found | {it.name: it for it in (*self.others, *self.cache_scales)} == self.tensors

    @cached_property
    def has_draft_layers(self) -> bool:
        return any(map(self.is_mtp, self.tensors))

    @cached_property
    def is_quantized(self) -> bool:
        return any(layer.scheme for layer in self.layers.values())

    @cached_property
    def dtype(self) -> Element:
        """The model's float type. Where the config's is not that of any matrix, the matrices win."""
        sizes: Counter[Element] = Counter()
        for layer in self.layers.values():
            if layer.scheme is None and self.role(layer.name).kind not in ("router", "sensitive"):
                sizes[layer.element] += layer.weight.numel
        declared = self.config.dtype
        if sizes and declared not in sizes:
            return sizes.most_common(1)[0][0]
        return declared or BF16

    @cached_property
    def linears(self) -> dict[str, Piece]:
        """Every matrix by its per-expert name, which is the same in any layout."""
        return {piece.name: piece for layer in self.layers.values() for piece in layer.linears()}

    def linears_named_as(self, other: Checkpoint) -> dict[str, Piece]:
        """`linears`, with an expert's `gate_proj` as its `w1` if that is what the other has, and the reverse."""
        if self.linears.keys() <= other.linears.keys():
            return self.linears
        theirs = {same_expert(name): name for name in other.linears.keys() - self.linears.keys()}
        return {theirs.get(same_expert(name), name): piece for name, piece in self.linears.items()}

    @property
    def rotation(self) -> str | None:
        """It is "offline" if the weights are an equivalent, rotated model; "online" if they need a transform to run."""
        is_marked = (
            ROTATION_FILE in self.folder.files or ROTATION_RECORD in self.folder.files or MTP_ROTATION in self.tensors
        )
        return self.dialect.rotation or ("offline" if is_marked else None)


@contextmanager
def without_collection() -> Iterator[None]:
    """Building 100,000 acyclic records would otherwise trigger full collections that double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def examine(location: Location | Folder, expert_grid: str | None = None) -> Checkpoint:
    """Read headers and config, collecting every structural fault."""
    folder = location if isinstance(location, Folder) else open_folder(location)
    config = config_in(folder)
    dialect = dialect_of(config, folder)
    with without_collection():
        shards = read_shards(folder, dialect.shard_stems, config.weights_file)
        shards = _without_tied_head(shards) if shards.is_pickled and config.ties_head else shards
        tensors, misfits = dialect.presented(shards.tensors)
        layers, others, cache_scales, faults = pair(tensors, dialect, expert_grid, shards.unreadable)
    faults += _unmerged_adapter(shards, config)
    faults += [fault for fault in misfits if fault.subject not in shards.unreadable]
    if shards.hides_unknown_tensors:  # any tensor's partner among them
        faults = [fault for fault in faults if fault.code not in (Code.MISSING_SCALE, Code.ORPHAN_SCALE)]
    obstacles = dialect.obstacles(shards.tensors)
    return Checkpoint(folder, config, dialect, shards, layers, others, cache_scales, shards.faults + faults, obstacles)


def _unmerged_adapter(shards: Shards, config: ModelConfig) -> Iterator[Fault]:
    """A few models have adapters of their own, which their configs describe."""
    wrapped = next((name for name in shards.tensors if ".base_layer." in name), None)
    is_own = any("lora" in key and not key.endswith("_lora_rank") for key in config.raw)
    if wrapped and not (is_own or shards.faults):
        yield Fault(Code.ADAPTER, wrapped, f"{wrapped} is wrapped in an adapter that is not merged", MERGE_IT)


def described(label: str, config: ModelConfig, tensors: list[Tensor]) -> Checkpoint:
    """A float model that is in no file."""
    folder, shards = Folder(label, {}), Shards({tensor.name: tensor for tensor in tensors}, [], [], set())
    dialect = dialect_of(config, folder)
    return Checkpoint(folder, config, dialect, shards, *pair(shards.tensors, dialect, None, set()), [])


def _without_tied_head(shards: Shards) -> Shards:
    """A state dict lists the embedding once more as the head, which a saved model leaves out."""
    tensors = shards.tensors
    tables = {(it.file, it.offset) for name, it in tensors.items() if not name.endswith("lm_head.weight")}
    heads = [name for name, it in tensors.items() if name.endswith("lm_head.weight") and (it.file, it.offset) in tables]
    return shards._replace(tensors={name: tensor for name, tensor in tensors.items() if name not in heads})


def open_checkpoint(location: Location, expert_grid: str | None = None) -> Checkpoint:
    """A checkpoint whose every weight can be read exactly."""
    checkpoint = examine(location, expert_grid)
    raise_if_any(checkpoint.obstacles + checkpoint.faults)
    return checkpoint
