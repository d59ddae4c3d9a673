"""Valid numbers that no trained model has: long runs of zeros, and layers of a wildly wrong size."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, Fault
from ckptconv.formats.layer import Layer
from ckptconv.kernels.interface import BITS, HostArray
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import pattern_of
from ckptconv.schemes import Element
from ckptconv.storage.files import File
from ckptconv.storage.headers import Tensor
from ckptconv.units import show_size

_WORD = 8
_PROBE_WORDS = 64  # a run of zeros this long is always found
_PAGE = 4096  # bytes, the least that a disk or a download loses
_SAMPLED_SIZES = 200
_LARGEST_TYPICAL = 16.0  # trained linears are under 2; codes without their scales are larger
_SMALLEST_PEAK = 5e-4  # of a usual linear; trained ones reach 0.01
_MOST_ABOVE, _MOST_BELOW = 50, 1000  # times the same linear of the other layers
_GET_IT_AGAIN = "download or convert it again"


class _Size(NamedTuple):
    typical: float  # the median magnitude
    largest: float


class _Zeros(NamedTuple):
    """Zeros within one tensor, by their offsets in its file."""

    tensor: Tensor
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Plausibility:
    """Collects what the pass over the values sees, from any thread, and then judges it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._zeros: dict[File, list[_Zeros]] = {}
        self._weights: dict[str, list[_Size]] = {}  # by layer, as stored
        self._scales: dict[str, list[_Size]] = {}
        self._wiped: set[str] = set()  # the layers and tensors that `faults` reported

    def see_bytes(self, tensor: Tensor, start: int, data: HostArray) -> None:
        words = data[: len(data) // _WORD * _WORD].view(np.int64)
        if tensor.file and len(words) and not (words[::_PROBE_WORDS].all() and words[-1]):
            edges = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2)
            is_kept = (edges[:, 1] - edges[:, 0] >= _PROBE_WORDS) | (edges[:, 0] == 0) | (edges[:, 1] == len(words))
            bounds = (edges[is_kept] * _WORD + tensor.offset + start).tolist()
            self._zeros.setdefault(tensor.file, []).extend([_Zeros(tensor, *pair) for pair in bounds])

    def see_weights(self, layer: Layer, data: HostArray) -> None:
        if layer.scheme and layer.scheme.packing:
            size = _Size(2, 6)
        else:
            element, bits = layer.element, data.view(BITS[layer.element.itemsize])
            sample = bits[:: len(bits) // _SAMPLED_SIZES | 1].astype(np.int32)
            codes = np.sort(np.abs(sample) if element.is_integer else sample & ((1 << (element.bits - 1)) - 1))
            size = _Size(_magnitude(element, int(codes[len(codes) // 2])), _magnitude(element, int(codes[-1])))
        self._weights.setdefault(layer.name, []).append(size)

    def see_scales(self, layer: Layer, scales: HostArray) -> None:
        sizes = np.sort(np.abs(scales.reshape(-1)[:: scales.size // _SAMPLED_SIZES | 1]))
        self._scales.setdefault(layer.name, []).append(_Size(float(sizes[len(sizes) // 2]), float(sizes[-1])))

    def faults(self) -> Iterator[Fault]:
        if self._checkpoint.config.describes_a_model:  # else the tensors may be anything
            yield from self._zeroed()
            yield from self._misscaled()

    def explains(self, fault: Fault) -> bool:
        """Whether it is one more sign of zeros that `faults` reported."""
        is_wiped = fault.subject in self._wiped or fault.subject.rpartition(".")[0] in self._wiped
        return is_wiped and fault.code in (Code.VALUE_MISMATCH, Code.ZERO_SCALE, Code.QUANT_BIAS)

    def _zeroed(self) -> Iterator[Fault]:
        """One finding for each file, however many tensors a hole in it covers."""
        layers = {layer.weight.name: layer for layer in self._checkpoint.layers.values()}
        norms = {tensor.name for tensor in self._checkpoint.others if tensor.name.endswith("norm.weight")}
        for file, runs in sorted(self._zeros.items(), key=lambda item: item[0].label):
            found: dict[Code, list[_Zeros]] = {}
            for hole in _holes(runs):
                verdicts = {
                    self._verdict(layers[run.tensor.name], run, hole) for run in hole if run.tensor.name in layers
                }
                if any(run.tensor.name in norms and run.size >= run.tensor.nbytes / 4 for run in hole):
                    verdicts.add(None if self._has_zero_norms(norms) else Code.ZEROED)
                for verdict in filter(None, verdicts):
                    found.setdefault(verdict, []).extend(hole)
            code = Code.ZEROED if Code.ZEROED in found else Code.IDLE_LAYER
            if runs := found.get(code, []):
                names = list(dict.fromkeys(run.tensor.name for run in runs))
                if code == Code.ZEROED:
                    self._wiped |= {*names, *(layers[name].name for name in names if name in layers)}
                where = f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]
                message = f"{file.label} has {show_size(sum(run.size for run in runs))} of zeros in {where}"
                yield Fault(code, names[0], message, _GET_IT_AGAIN)

    def _has_zero_norms(self, norms: set[str]) -> bool:
        """Some norms multiply by `1 + weight`, and are all zeros until they are trained."""
        zeroed = {run.tensor.name for runs in self._zeros.values() for run in runs}
        return len(norms & zeroed) > len(norms) / 2

    def _is_vocabulary(self, layer: Layer) -> bool:
        """Whether it has a row for each token. More rows than tokens are padding."""
        is_large_enough = layer.rows >= (self._checkpoint.config.number("vocab_size") or 0)
        return is_large_enough and self._checkpoint.role(layer.name).kind in ("embedding", "head")

    def _verdict(self, layer: Layer, run: _Zeros, hole: list[_Zeros]) -> Code | None:
        """Padding and dead neurons are whole rows. A hole in a file starts or ends anywhere."""
        tensor, checkpoint = layer.weight, self._checkpoint
        pitch, kind = tensor.nbytes // math.prod(tensor.shape[:-1]), checkpoint.role(layer.name).kind
        start, stop = run.start - tensor.offset, run.stop - tensor.offset
        ends_the_file = tensor.file is not None and hole[-1].stop > tensor.file.size - _WORD
        is_long = sum(each.size for each in hole) >= (_PROBE_WORDS * _WORD if ends_the_file else max(2 * pitch, _PAGE))
        if is_long and any(_WORD < edge % pitch < pitch - _WORD for edge in (start, stop)):
            return Code.ZEROED
        is_table = self._is_vocabulary(layer)
        used = (checkpoint.config.number("vocab_size") or layer.rows) * pitch if is_table else tensor.nbytes
        if min(stop, used) - start < used / 4 or not (is_table or kind in ("linear", "tower")):
            return None
        may_be_idle = kind == "tower" or "norm" in layer.name or expert_of(layer.name) or checkpoint.is_mtp(layer.name)
        return Code.IDLE_LAYER if may_be_idle and not ends_the_file else Code.ZEROED

    def _misscaled(self) -> Iterator[Fault]:
        siblings: dict[str, dict[str, _Size]] = {}
        for name, layer in self._checkpoint.layers.items():
            if name in self._weights and name not in self._wiped and self._checkpoint.role(name).kind == "linear":
                weights, scales = (_overall(seen.get(name, [_Size(1, 1)])) for seen in (self._weights, self._scales))
                size = _Size(weights.typical * scales.typical, weights.largest * scales.largest)
                siblings.setdefault(pattern_of(name), {})[name] = size
            elif name in self._weights and name not in self._wiped and self._is_vocabulary(layer) and not layer.scheme:
                size = _overall(self._weights[name])
                if size.largest < _SMALLEST_PEAK / 100 or size.largest == size.typical:
                    message = f"{layer.weight.name} is dead: its weights are all near zero, or all of one size"
                    yield Fault(Code.IMPLAUSIBLE_SIZE, layer.weight.name, message, _GET_IT_AGAIN)
        for sizes in siblings.values():
            usual = _Size(*map(statistics.median_low, zip(*sizes.values(), strict=True)))
            for name, size in sizes.items():
                if size.typical > _LARGEST_TYPICAL or 0 < usual.largest < _SMALLEST_PEAK:
                    cause = "which no trained layer has"
                elif len(sizes) > 2 and _is_far(size, usual, may_be_dead=expert_of(name) is not None):
                    cause = f"and the same linear of other layers {usual.typical:.2g}"
                else:
                    continue
                message = f"{name} has weights of about {size.typical:.2g}, {cause}"
                yield Fault(
                    Code.IMPLAUSIBLE_SIZE, name, message, f"its scales may be inverted or lost: {_GET_IT_AGAIN}"
                )


def _is_far(size: _Size, usual: _Size, *, may_be_dead: bool) -> bool:
    """Most of a sound layer's rows may be dead, so only its largest weights can show that it is too small."""
    is_small = size.largest < usual.largest / _MOST_BELOW and not may_be_dead
    return is_small or 0 < usual.typical < size.typical / _MOST_ABOVE


def _magnitude(element: Element, code: int) -> float:
    if element.is_integer:
        return code
    return element.value(code) if code >> element.mantissa_bits else code * element.min_value


def _overall(sizes: list[_Size]) -> _Size:
    return _Size(statistics.median_low(size.typical for size in sizes), max(size.largest for size in sizes))


def _holes(runs: list[_Zeros]) -> list[list[_Zeros]]:
    """A file's runs in groups that touch, with one run for each tensor of a group."""
    holes: list[list[_Zeros]] = []
    for run in sorted(runs, key=lambda run: run.start):
        if not holes or holes[-1][-1].stop < run.start:
            holes.append([run])
        elif holes[-1][-1].tensor.name == run.tensor.name:
            holes[-1][-1] = holes[-1][-1]._replace(stop=run.stop)
        else:
            holes[-1].append(run)
    return holes
