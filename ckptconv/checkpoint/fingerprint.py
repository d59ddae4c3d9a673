"""Telling a model from its fine-tunes without reading it all."""

from __future__ import annotations

import hashlib

import numpy as np

from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.workers import Workers
from ckptconv.model.groups import expert_of
from ckptconv.storage.headers import Tensor

_SAMPLE_BYTES = 8192
_EXPERT_SAMPLES = 2048


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of every name and shape, and of a sample of each tensor but routed experts, which are thinned out.

    Training moves nearly every weight of a matrix that it touches. Sharding and file names play no part.
    """
    added = checkpoint.merged.tensors if checkpoint.merged else ()
    tensors = sorted((*checkpoint.tensors.values(), *added), key=lambda tensor: tensor.name)
    digest = hashlib.sha256(repr([(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors]).encode())
    stored = {layer.stored_name: layer.weight for layer in checkpoint.layers.values()}
    experts = [weight for name, weight in sorted(stored.items()) if expert_of(name)]
    common = [tensor for tensor in tensors if not expert_of(tensor.name.rpartition(".")[0])]

    def sample(reader: BandReader, tensor: Tensor) -> bytes:
        data = np.empty(min(tensor.nbytes, _SAMPLE_BYTES), np.uint8)
        reader.files.read_flat(tensor, (tensor.nbytes - len(data)) // 2, data)
        return data.tobytes()

    with Workers(sequential=False) as workers:
        for data in workers.map(sample, common + experts[:: len(experts) // _EXPERT_SAMPLES | 1]):
            digest.update(data)
    return digest.hexdigest()
