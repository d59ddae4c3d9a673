"""A checkpoint without what repeats itself. A draft of that takes a thousandth of the time, and chooses the same."""

from __future__ import annotations

import dataclasses
from collections import Counter

from ckptconv.checkpoint.opening import Checkpoint, Outline
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import DecoderLayer, decoder_layer, expert_of
from ckptconv.storage.headers import Tensor


def with_one_expert(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint itself, unless it has as many experts as its config says, and each is like its layer's first."""
    if checkpoint.outline.experts > 1:
        return checkpoint
    count, kept, alike = checkpoint.config.expert_count, {}, Counter[object]()
    for name, layer in checkpoint.layers.items():
        expert = expert_of(name)
        if expert and expert.number is not None:
            alike[expert.parent, expert.leaf, layer.shape, layer.scheme, layer.weight.dtype] += 1
        elif expert and layer.is_known_stack:
            alike[name] += layer.stack
        if not (expert and expert.number):
            kept[name] = layer
    if not count or set(alike.values()) != {count}:
        return checkpoint
    others = [it for it in checkpoint.others if not ((of := expert_of(it.name.rpartition(".")[0])) and of.number)]
    return _cut_down(checkpoint, kept, others, checkpoint.cache_scales, Outline(count))


def with_one_layer_of_each_kind(checkpoint: Checkpoint) -> Checkpoint:
    """Its drafts read no weights."""
    contents: dict[DecoderLayer, set[object]] = {}
    for name, tensor in checkpoint.tensors.items():
        if place := decoder_layer(name):
            layer, within = checkpoint.layers.get(name.rpartition(".")[0]), name.split(f".{place.number}.", 1)[-1]
            traits = within, tensor.dtype, tensor.shape, layer and layer.scheme, checkpoint.is_mtp(name)
            contents.setdefault(place, set()).add(traits)
    kinds: dict[object, list[DecoderLayer]] = {}
    for place in sorted(contents):
        kinds.setdefault((place.stack, frozenset(contents[place])), []).append(place)
    dropped = {place for _, *rest in kinds.values() for place in rest}
    layers = {name: layer for name, layer in checkpoint.layers.items() if decoder_layer(name) not in dropped}
    others, scales = (
        [it for it in tensors if decoder_layer(it.name) not in dropped]
        for tensors in (checkpoint.others, checkpoint.cache_scales)
    )
    outline = Outline(checkpoint.outline.experts, {own[0]: len(own) for own in kinds.values()}, has_values=False)
    return _cut_down(checkpoint, layers, others, scales, outline)


def _cut_down(
    checkpoint: Checkpoint, layers: dict[str, Layer], others: list[Tensor], scales: list[Tensor], outline: Outline
) -> Checkpoint:
    tensors = (*(part for layer in layers.values() for part in layer.parts.values()), *others, *scales)
    shards = checkpoint.shards._replace(tensors={tensor.name: tensor for tensor in tensors})
    return dataclasses.replace(
        checkpoint, shards=shards, layers=layers, others=others, cache_scales=scales, outline=outline
    )
