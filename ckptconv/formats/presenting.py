"""Showing another tool's tensors in the usual form: `[out, in]` codes, with a grid of scales and of zero points.

A dialect whose files lie otherwise replaces each linear's tensors by ones that are computed as they are read. No other
code then needs to know of its layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptconv.errors import CkptconvError, Code, Fault, refusal, show_shape
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import BITS, HostArray
from ckptconv.storage.computed import computed
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader, Window

WORD_BITS = 32
# A few columns of a stored matrix cost nearly as much to read as many, so those for this many weights are made at once.
_WEIGHTS_TOGETHER = 16 << 20


class Presented(NamedTuple):
    tensors: dict[str, Tensor]
    faults: list[Fault]


class Members(dict[str, Tensor]):
    """One linear's stored tensors, by the ends of their names."""

    def __init__(self, module: str, found: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__(found)
        self.module = module

    def __missing__(self, ending: str) -> Tensor:
        hint = "give the whole checkpoint, with every shard; if it is whole, its layout is not known"
        raise refusal(Code.MISSING_SCALE, self.module + ending, f"{self.module}{ending} is absent", hint)

    def checked(self, ending: str, dtypes: Iterable[str], shape: tuple[int, ...]) -> Tensor:
        tensor = self[ending]
        if tensor.dtype not in dtypes or tensor.shape != shape:
            found = f"{tensor.dtype} {show_shape(tensor.shape)}"
            message = f"{tensor.name} is {found}, but the config and the weight call for {show_shape(shape)}"
            hint = "check the quantization settings in config.json; if they are right, this layout is not known"
            raise refusal(Code.SCALE_SHAPE, tensor.name, message, hint)
        return tensor


def replacing(
    tensors: dict[str, Tensor], endings: tuple[str, ...], present: Callable[[Members], Iterable[Tensor]]
) -> Presented:
    """Each module that has a tensor with the first of the `endings` gets `present`'s, in place of all with any."""
    shown, faults = dict(tensors), list[Fault]()
    for module in [name.removesuffix(endings[0]) for name in tensors if name.endswith(endings[0])]:
        members = Members(module, ((it, shown.pop(module + it)) for it in endings if module + it in shown))
        try:
            shown.update({tensor.name: tensor for tensor in present(members)})
        except CkptconvError as error:
            faults += error.faults
    return Presented(shown, faults)


def rows_together(cols: int) -> int:
    return max(_WEIGHTS_TOGETHER // max(cols, 1), 1)


def read_rows(tensor: Tensor, rows: range, cols: int) -> HostArray:
    with Reader(sequential=False) as reader:
        return reader.bits(tensor, rows.start * cols, len(rows) * cols).reshape(len(rows), cols)


def read_columns(tensor: Tensor, cols: range, itemsize: int) -> HostArray:
    """Each as a row. A column is `itemsize` bytes wide, whatever the dtype."""
    height = tensor.shape[0]
    out = np.empty((len(cols), height), BITS[itemsize])
    with Reader(sequential=False) as reader:
        window = Window(tensor, 0, tensor.nbytes // height)
        for first, strip in reader.strips(window, 0, cols.start, (height, len(cols)), out.dtype):
            cpu.transpose(strip, out, first)
    return out


def fields_of(words: HostArray, bits: int) -> HostArray:
    """`[..., fields]`, from the lowest bits up."""
    shifts = np.arange(0, WORD_BITS, bits, dtype=np.int32)
    return (words[..., None] >> shifts & (1 << bits) - 1).astype(np.uint8)


def rows_of_fields(words: HostArray, bits: int) -> HostArray:
    """From words that hold one column of several rows."""
    return fields_of(words, bits).swapaxes(1, 2).reshape(-1, words.shape[1])


def signed(fields: HostArray, bits: int) -> HostArray:
    """All these tools store a code or a zero point plus half of its range."""
    return (fields - np.uint8(1 << bits - 1)).view(np.int8)


@dataclass(frozen=True)
class _SignedBytes:
    words: Tensor

    def __call__(self, rows: range) -> HostArray:
        return signed(read_rows(self.words, rows, self.words.shape[1]).view(np.uint8), 8)


def signed_bytes(words: Tensor) -> Tensor:
    """INT8 codes, from words that hold four each."""
    rows, cols = words.shape
    return computed(Tensor(words.name, "I8", (rows, cols * words.itemsize)), words, _SignedBytes(words))


@dataclass(frozen=True)
class Transposed:
    tensor: Tensor

    def __call__(self, rows: range) -> HostArray:
        return read_columns(self.tensor, rows, self.tensor.itemsize)


@dataclass(frozen=True)
class _Picked:
    tensors: tuple[Tensor, ...]
    places: tuple[tuple[int, int], ...]  # for each row: which tensor has it, and where

    def __call__(self, rows: range) -> HostArray:
        found = ((self.tensors[which], range(at, at + 1)) for which, at in self.places[rows.start : rows.stop])
        return np.concatenate([read_rows(tensor, row, tensor.shape[1]) for tensor, row in found])


def picked_rows(name: str, tensors: tuple[Tensor, ...], places: Iterable[tuple[int, int]]) -> Tensor:
    make = _Picked(tensors, tuple(places))
    planned = Tensor(name, tensors[0].dtype, (len(make.places), tensors[0].shape[1]))
    return computed(planned, tensors[0], make, ahead=len(make.places))
