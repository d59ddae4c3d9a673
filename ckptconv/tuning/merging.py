"""A checkpoint as it is once an adapter has been merged into it. No weight is read here.

A layer keeps its codes and scales, and gains updates that are added in float32 to each band that is decoded.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath
from typing import Literal

from ckptconv.checkpoint.opening import Checkpoint, Merged
from ckptconv.checkpoint.side_files import with_tokenizer_of
from ckptconv.errors import CkptconvError, Code, Fault, raise_if_any, refusal, show_shape
from ckptconv.formats.calibration_file import SMOOTHING_RECORD
from ckptconv.formats.layer import Factor, FrozenParts, Layer, Piece, Scaling, Update
from ckptconv.formats.rounding_record import is_smoothed_by_another_tool
from ckptconv.model.groups import expert_of
from ckptconv.model.projections import DOWN, GATE_UP
from ckptconv.model.roles import is_in_tower
from ckptconv.schemes import FLOATS
from ckptconv.storage.files import HUB_PREFIX, Folder, Location, hub_location
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader
from ckptconv.tuning import merged_tensors
from ckptconv.tuning.names import StoredNames
from ckptconv.tuning.peft_files import MERGE_IN_PEFT, Adapter, Changes

_ITS_BASE = "check that the source is the model that the adapter was trained on"
_NOT_REPLACED = f"If it is a new head or a whole stack of experts, {MERGE_IN_PEFT}"
_TOKEN_TABLES = ("embed_tokens", "wte", "word_embeddings", "embeddings", "embedding")
_TOKENS, _MAGNITUDES, _BIAS = "token_adapter.trainable_tokens_delta", "lora_magnitude_vector", "lora_B.bias"
_HEAD = "lm_head"
_TELLING = re.compile("(?i)awq|smooth|rotat|quarot")


def merged(base: Checkpoint, location: Location | Folder) -> Checkpoint:
    adapter = Adapter(location)
    _check_same_weights(base, adapter)
    return _Merger(base, adapter).checkpoint()


def _check_same_weights(base: Checkpoint, adapter: Adapter) -> None:
    """Smoothing and rotation give an equal model with other weights, which an adapter for the original does not fit."""
    folder = base.folder
    is_smoothed = SMOOTHING_RECORD in folder.files or is_smoothed_by_another_tool(folder, base.dialect.settings)
    if (is_smoothed or base.rotation) and not _names(adapter.base_name, folder):
        moved = "rotated" if base.rotation else "smoothed or rotated"
        named_base = adapter.base_name or "no model"
        message = f"{base.folder.location} is {moved}, and the adapter names {named_base} as its base"
        hint = (
            "merge it into that model; or, if it was trained on this one, set `base_model_name_or_path` to this folder"
        )
        raise refusal(Code.ADAPTER, base.folder.location, message, hint)


def _names(name: str, folder: Folder) -> bool:
    """Whether a path or a name on the hub is that folder's. The last word alone counts only if it tells the kind."""
    if not name or not name.isprintable():
        return False
    if folder.root is None:
        return folder.location.startswith(HUB_PREFIX) and hub_location(folder.location).repository == name
    root, last = folder.root.resolve(), PurePosixPath(name).name
    is_cached = f"models--{name.replace('/', '--')}" in root.parts
    return is_cached or os.path.realpath(name) == str(root) or (last == root.name and bool(_TELLING.search(last)))


def _whole(tensor: Tensor) -> Factor:
    rows, cols = tensor.shape
    return Factor(tensor, 0, (rows, cols), (cols, 1))


class _Merger:
    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self._layers, self._others = dict(base.layers), {tensor.name: tensor for tensor in base.others}
        self._updates: dict[str, list[Update]] = {}
        self._embedding, self._head = self._ends()
        self._is_tied = self._head_follows_embedding()
        if self._is_tied and self._embedding:
            self._layers[self._head] = _renamed(self._layers[self._embedding], self._head)
        self._names = StoredNames(dataclasses.replace(base, layers=dict(self._layers)))

    def _ends(self) -> tuple[str | None, str]:
        """The names of the language model's table of tokens and of its head."""
        own = [name for name in self._layers if not (is_in_tower(name) or self._base.is_mtp(name))]
        embedding = next((name for name in own if name.rpartition(".")[2] in _TOKEN_TABLES), None)
        usual = f"language_model.{_HEAD}" if embedding and embedding.startswith("language_model.") else _HEAD
        return embedding, next((name for name in own if name.endswith(_HEAD)), usual)

    def _head_follows_embedding(self) -> bool:
        """Loaders leave a stored head untied if it has other values, whatever the config says."""
        config, head = self._base.config, self._layers.get(self._head)
        if config.ties_head is False or not (config.generates_text and self._embedding):
            return False
        with Reader() as reader:
            return not head or bool(
                config.ties_head and reader.have_same_data(head.weight, self._layers[self._embedding].weight)
            )

    def checkpoint(self) -> Checkpoint:
        base, adapter, faults = self._base, self._adapter, list[Fault]()
        # What changes one of a tied pair alone must come after what changes both.
        replaced = sorted(
            adapter.replaced.items(), key=lambda it: adapter.is_trained_apart(it[0].removesuffix(".weight"))
        )
        steps: list[Callable[[], None]] = [partial(self._replace, *item) for item in replaced]
        steps += [
            partial(self._change, changes)
            for changes in sorted(adapter.changes, key=lambda it: _TOKENS not in it.parts)
        ]
        for step in steps:
            try:
                step()
            except CkptconvError as error:
                faults += error.faults
        raise_if_any(faults)
        layers = self._layers | {
            name: self._layers[name]._replace(updates=tuple(updates)) for name, updates in self._updates.items()
        }
        settings = self._settle_ends(layers)
        others = list(self._others.values())
        stored = {layer.weight.name: layer.weight for layer in layers.values() if not layer.scheme} | self._others
        changed = sum(layer != base.layers.get(name) for name, layer in layers.items())
        record = Merged(adapter.folder, tuple(adapter.tensors), changed, is_untied="tie_word_embeddings" in settings)
        return dataclasses.replace(
            base,
            folder=with_tokenizer_of(base.folder, adapter.folder),
            config=base.config.changed(settings),
            shards=base.shards._replace(tensors=base.tensors | stored),
            layers=layers,
            others=others,
            merged=record,
        )

    def _settle_ends(self, layers: dict[str, Layer]) -> dict[str, object]:
        """The settings that change. A tied head gets weights of its own if training took the two apart."""
        if self._embedding is None:
            return {}
        embedding, head, settings = layers[self._embedding], layers.get(self._head), dict[str, object]()
        if embedding.rows != self._base.layers[self._embedding].rows:
            settings["vocab_size"] = embedding.rows
        was_alike = self._is_tied or (
            head and self._base.layers[self._head].rows == self._base.layers[self._embedding].rows
        )
        if head and was_alike and head.rows != embedding.rows:
            message = f"with the adapter, {embedding.name} has {embedding.rows} tokens and {head.name} has {head.rows}"
            raise refusal(Code.ADAPTER, head.name, message, "save the adapter with `save_embedding_layers=True`")
        if self._is_tied and head != _renamed(embedding, self._head):
            settings["tie_word_embeddings"] = False
        elif self._is_tied and self._head not in self._base.layers:
            del layers[self._head]
        elif self._is_tied and embedding == self._base.layers[self._embedding]:
            layers[self._head] = self._base.layers[self._head]
        return settings

    def _not_in_base(self, tensor: Tensor) -> CkptconvError:
        message = f"the adapter's {tensor.name} belongs to nothing in {self._base.folder.location}"
        return refusal(Code.ADAPTER, tensor.name, message, f"{_ITS_BASE}{self._names.advice}. {_NOT_REPLACED}")

    def _linear(self, module: str, tensor: Tensor) -> Piece:
        piece = self._names.linear(module)
        if piece is None:
            raise self._not_in_base(tensor)
        layer = self._layers[piece.layer.name]
        return layer.whole() if len(layer.shape) == 2 else piece

    def _set_weight(self, layer: Layer, weight: Tensor, *, with_its_twin: bool) -> None:
        twins = (self._embedding, self._head) if self._is_tied and with_its_twin else ()
        new = Layer(layer.name, FrozenParts({"weight": weight}), weight.shape)
        self._layers[layer.name] = new
        self._layers |= {name: _renamed(new, name) for name in twins if name and layer.name in twins}

    def _replace(self, name: str, tensor: Tensor) -> None:
        """A whole tensor was trained, or saved beside the update because the vocabulary grew."""
        module = name.removesuffix(".weight")
        if len(tensor.shape) == 2 and name not in self._others and self._names.linear(module):
            layer = self._linear(module, tensor).layer
            may_grow = self._base.role(layer.name).kind in ("embedding", "head")
            _check_shape(tensor, (tensor.shape[0] if may_grow else layer.rows, layer.cols), layer.name)
            dtype = self._base.dtype.dtype if layer.scheme else layer.weight.dtype
            weight = merged_tensors.in_place_of(self._base.dialect.float_form(layer).name, dtype, tensor)
            self._set_weight(layer, weight, with_its_twin=not self._adapter.is_trained_apart(module))
            return
        own = self._others.get(self._names.tensor(name) or "")
        if own is None or own.dtype not in FLOATS:
            raise self._not_in_base(tensor)
        _check_shape(tensor, tensor.shape[:1] if own.name == f"{self._head}.bias" else own.shape, own.name)
        self._others[own.name] = merged_tensors.in_place_of(own.name, own.dtype, tensor)

    def _change(self, changes: Changes) -> None:
        module, parts = changes.module, dict(changes.parts)
        if _TOKENS in parts:
            self._replace_tokens(module, parts.pop(_TOKENS))
        if not parts:
            return
        kind = "lora_embedding_" if "lora_embedding_A" in parts else "lora_"
        down, up, magnitudes, bias = (parts.pop(key, None) for key in (f"{kind}A", f"{kind}B", _MAGNITUDES, _BIAS))
        settings = self._adapter.settings
        if parts or not (down and up) or bool(magnitudes) != bool(settings.get("use_dora")):
            found = ", ".join(changes.parts)
            message = f"the adapter has {found} for {module}, which is not what its settings call for"
            raise refusal(Code.ADAPTER, module, message, "copy or save the adapter again")
        if len(down.shape) != 2 or len(up.shape) != 2:
            raise refusal(Code.ADAPTER, down.name, f"{down.name} belongs to a convolution", MERGE_IN_PEFT)
        if module.endswith("experts") and not (magnitudes or bias) and self._names.experts(module):
            self._update_experts(module, down, up)
            return
        linear = self._linear(module, down)
        rank, scale = self._adapter.rank_and_scale(self._adapter.key_of(module))
        self._update(linear, down, up, magnitudes, rank, scale, is_table=kind != "lora_")
        if bias:
            self._add_bias(linear, bias, scale)

    def _update(
        self,
        linear: Piece,
        down: Tensor,
        up: Tensor,
        magnitudes: Tensor | None,
        rank: int,
        scale: float,
        *,
        is_table: bool,
    ) -> None:
        layer, role = linear.layer, self._base.role(linear.name).kind
        is_flipped = is_table or role == "conv1d"  # stored [in, out]
        if self._adapter.settings.get("fan_in_fan_out") and role != "head":
            is_flipped |= (down.shape[1], up.shape[0]) == (linear.rows, layer.cols)
        outputs, inputs = (layer.cols, linear.rows) if is_flipped else (linear.rows, layer.cols)
        _check_shape(down, (rank, inputs), linear.name)
        _check_shape(up, (outputs, rank), linear.name)
        left, right = (_whole(down).flipped(), _whole(up).flipped()) if is_flipped else (_whole(up), _whole(down))
        update = Update(linear.start, left, right, scale)
        if magnitudes:
            _check_shape(magnitudes._replace(shape=(magnitudes.numel,)), (outputs,), linear.name)
            axis: Literal["rows", "cols"] = "cols" if is_flipped else "rows"
            updated = linear._replace(layer=layer._replace(updates=(update,)))
            update = update._replace(then=Scaling(axis, merged_tensors.ratios_to(magnitudes, updated, axis)))
        self._updates.setdefault(layer.name, []).append(update)

    def _add_bias(self, linear: Piece, added: Tensor, scale: float) -> None:
        own = self._others.get(f"{linear.name}.bias")
        if own is None or own.dtype not in FLOATS:
            message = f"the adapter adds a bias to {linear.name}, which has none"
            raise refusal(Code.ADAPTER, added.name, message, "serve it as an adapter: this model has no place for it")
        _check_shape(added, own.shape, own.name)
        self._others[own.name] = merged_tensors.with_added(own, added, scale)

    def _replace_tokens(self, module: str, rows: Tensor) -> None:
        layer, numbers = self._linear(module, rows).layer, self._adapter.trained_tokens(module)
        _check_shape(rows, (len(numbers), layer.cols), layer.name)
        if layer.scheme or max(numbers) >= layer.rows:
            cause = "is quantized" if layer.scheme else f"has only {layer.rows} tokens"
            message = f"the adapter trains token {max(numbers)} of {layer.name}, which {cause}"
            raise refusal(Code.ADAPTER, rows.name, message, _ITS_BASE)
        # A tied head follows the embedding's tokens, unless it has its own.
        has_own = any(_TOKENS in it.parts and it.module.endswith(_HEAD) for it in self._adapter.changes)
        self._set_weight(layer, merged_tensors.with_rows(layer.weight, numbers, rows), with_its_twin=not has_own)

    def _update_experts(self, parent: str, down: Tensor, up: Tensor) -> None:
        """The tensors do not say which of the module's two stacks they are for, but their sizes do."""
        members = {
            (it.number, it.part): piece
            for piece in self._names.experts(parent).values()
            if (it := expert_of(piece.name))
        }
        count, sides = 1 + max(number or 0 for number, _ in members), (up.shape[0], down.shape[1])
        stacks: dict[str, list[list[Piece]]] = {}
        for leaf, parts in ((GATE_UP, ("gate", "up")), (DOWN, ("down",))):
            found = [[members[key] for part in parts if (key := (number, part)) in members] for number in range(count)]
            if all(found) and sorted(_shape_of(found[0])) == sorted(sides):
                stacks[leaf if len(found[0]) == len(parts) else "up_proj"] = found
        if len(stacks) != 1:
            cause = "fits more than one" if stacks else "fits none"
            raise refusal(
                Code.ADAPTER,
                down.name,
                f"{down.name} {cause} of the stacks of {parent}",
                f"{_ITS_BASE}; or {MERGE_IN_PEFT}",
            )
        ((leaf, experts),) = stacks.items()
        rank, scale = self._adapter.rank_and_scale(f"{parent}.{leaf}")
        _check_shape(down, (count * rank, sides[1]), parent)
        _check_shape(up, (sides[0], count * rank), parent)
        is_swapped = sides != _shape_of(experts[0]) if sides[0] != sides[1] else self._is_square_swapped(parent, down)
        for number, pieces in enumerate(experts):
            # Each expert has a run of the first's rows, but every `count`th column of the second.
            right = Factor(down, number * rank * sides[1], (rank, sides[1]), (sides[1], 1))
            left = Factor(up, number, (sides[0], rank), (count * rank, count))
            left, right = (right.flipped(), left.flipped()) if is_swapped else (left, right)
            top = 0
            for piece in pieces:
                update = Update(piece.start, left.rows(top, piece.rows), right, scale)
                self._updates.setdefault(piece.layer.name, []).append(update)
                top += piece.rows

    def _is_square_swapped(self, parent: str, down: Tensor) -> bool:
        """Whether its update is transposed. A module's other stack is never square too, and so tells."""
        linear = next(piece for piece in self._names.experts(parent).values() if piece.name.endswith((DOWN, "w2")))
        upright = {(linear.rows, linear.layer.cols), (2 * linear.layer.cols, linear.rows)}
        for module, parts in self._adapter.changes:
            sides = (
                (parts["lora_B"].shape[0], parts["lora_A"].shape[-1])
                if {"lora_A", "lora_B"} <= parts.keys()
                else (0, 0)
            )
            if module == parent and sides[0] != sides[1]:
                return sides not in upright
        if self._base.config.family.transposed_experts:
            message = f"{down.name} is for a square stack, and nothing tells which way round it was trained"
            raise refusal(Code.ADAPTER, down.name, message, MERGE_IN_PEFT)
        return self._adapter.swaps_the_sides_of_stacks


def _shape_of(pieces: list[Piece]) -> tuple[int, int]:
    return sum(piece.rows for piece in pieces), pieces[0].layer.cols


def _renamed(layer: Layer, name: str) -> Layer:
    weight = layer.weight._replace(name=f"{name}.weight")
    return layer._replace(name=name, parts=FrozenParts({**layer.parts, "weight": weight}))


def _check_shape(tensor: Tensor, wanted: tuple[int, ...], target: str) -> None:
    if tensor.shape != wanted:
        message = f"the adapter's {tensor.name} is {show_shape(tensor.shape)}, but {target} needs {show_shape(wanted)}"
        raise refusal(Code.ADAPTER, tensor.name, message, f"{_ITS_BASE}, and that its config is its own")
