"""Files that `torch.save` wrote. torch's weights-only loader finds where their tensors lie, and reads none of them."""

from __future__ import annotations

import io
import math
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.schemes import ELEMENTS
from ckptconv.storage.computed import computed
from ckptconv.storage.files import Buffer, File, read_range
from ckptconv.storage.headers import Tensor, check_not_a_pointer
from ckptconv.storage.samples import samples
from ckptconv.storage.windows import Reader, Window

TORCH_NAMES = {element.dtype: element.name for element in ELEMENTS.values()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    "F64": "float64",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_OF = {name: dtype for dtype, name in TORCH_NAMES.items()}
SAVE_AGAIN = "if you trust it, load it yourself and write it out with `save_pretrained`"
Path = tuple[object, ...]  # the keys that lead to a value in nested dicts
# Under these, trainers keep the model apart from the optimizer.
_MODEL_KEYS = ("state_dict", "model", "module", "model_state_dict", "model_state")
_LEARNED = re.compile(r"(weight|bias)$|lora_")
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: it ends with the lengths of its name and its padding
_DEEPEST = 4  # dicts within dicts, one of which may be itself
_ROWS_TOGETHER = 4 << 20  # elements


class Strided(NamedTuple):
    """A tensor that starts where `tensor` does, with its elements any number apart."""

    tensor: Tensor
    steps: tuple[int, ...]

    @property
    def is_contiguous(self) -> bool:
        shape = self.tensor.shape
        usual = (math.prod(shape[at + 1 :]) for at in range(len(shape)))
        return 0 in shape or all(side == 1 or a == b for side, a, b in zip(shape, self.steps, usual, strict=True))

    def read(self, reader: Reader, matrix: tuple[int, ...], rows: range) -> NDArray[Any]:
        """Some rows of the matrix that those numbers pick along its first sides."""
        tensor, size = self.tensor, self.tensor.itemsize
        (*outer, down, across), cols = (0, 0, *self.steps)[-len(matrix) - 2 :], (1, *tensor.shape)[-1]
        start = sum(at * step for at, step in zip(matrix, outer, strict=True)) + rows.start * down
        if across == 1 or cols == 1:
            out = np.empty((len(rows), cols), f"i{size}")
            reader.read(Window(tensor, start * size, down * size), 0, 0, out)
            return out
        if down == 1:
            out = np.empty((cols, len(rows)), f"i{size}")
            reader.read(Window(tensor, start * size, across * size), 0, 0, out)
            return out.T
        runs = (reader.bits(tensor, start + at * down, 1 + (cols - 1) * across) for at in range(len(rows)))
        return np.stack([run[np.arange(cols) * across] for run in runs])


def matrices_in(shape: tuple[int, ...], rows: range) -> Iterator[tuple[tuple[int, ...], range, slice]]:
    """For some rows of a tensor: each matrix that has any, which of its rows they are, and their place among all."""
    height = (1, 1, *shape)[-2]
    for number in range(rows.start // height, -(-rows.stop // height)):
        first, last = max(rows.start, number * height), min(rows.stop, (number + 1) * height)
        matrix = tuple(map(int, np.unravel_index(number, shape[:-2])))
        yield (
            matrix,
            range(first - number * height, last - number * height),
            slice(first - rows.start, last - rows.start),
        )


@dataclass(frozen=True)
class _InOrder:
    stored: Strided

    def __call__(self, rows: range) -> NDArray[Any]:
        with Reader(sequential=False) as reader:
            found = matrices_in(self.stored.tensor.shape, rows)
            return np.concatenate([self.stored.read(reader, matrix, own) for matrix, own, _ in found])


class _Span(io.RawIOBase):
    """Some of a `File`, as a Python file."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._handle, self._start, self._size, self._position = file, file.open(), start, size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it is cut short")
        self._position = position
        return position

    def readinto(self, buffer: Buffer) -> int:
        out = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        samples.read_into(self._file, self._handle, self._start + self._position, out)
        self._position += len(out)
        return len(out)

    def close(self) -> None:
        if not self.closed:
            self._handle.close()
        super().close()


def _unreadable(file: File, cause: str, hint: str = SAVE_AGAIN) -> CkptconvError:
    return refusal(Code.PICKLE, file.label, f"{file.label} cannot be read: {cause}", hint)


def _records(span: _Span, file: File) -> dict[int, int]:
    """The size of each of the archive's entries, by where its data starts."""
    sizes = {}
    with zipfile.ZipFile(span) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith("/data.pkl") and entry.file_size > limits.PICKLE_BYTES:
                raise _unreadable(file, f"all but its tensors take over {limits.PICKLE_BYTES:,} bytes")
            if entry.compress_type != zipfile.ZIP_STORED:
                raise _unreadable(file, "it was compressed after it was saved")
            if entry.filename.endswith("/constants.pkl"):
                raise _unreadable(file, "it is a TorchScript program")
            if entry.filename.endswith("/byteorder") and archive.read(entry) != b"little":
                raise _unreadable(file, "it was saved on a big-endian machine")
            span.seek(entry.header_offset)
            lengths = _LOCAL_HEADER.unpack(span.read(_LOCAL_HEADER.size))
            sizes[entry.header_offset + _LOCAL_HEADER.size + sum(lengths)] = entry.file_size
    return sizes


class Saved:
    """One saved object, whose tensors hold no data."""

    def __init__(self, file: File, start: int, size: int) -> None:
        import torch

        self._file, self._start, self._size = file, start, size
        try:
            with _Span(file, start, size) as span, warnings.catch_warnings(action="ignore"):
                self._sizes = _records(span, file)
                span.seek(0)
                self.value = torch.load(span, map_location="meta", weights_only=True)  # type: ignore[arg-type]
        except CkptconvError:
            raise
        except pickle.UnpicklingError as error:
            needed = re.search(r"GLOBAL ([\w.]+)|DTensor", str(error))
            cause = f"it holds a {needed[1] or needed[0]:.100}" if needed else "it holds more than tensors"
            raise _unreadable(file, f"{cause}, and loading that could run code") from None
        except Exception as error:  # a damaged archive makes both readers raise errors of every kind
            raise _unreadable(
                file, f"it is damaged or cut short ({error!s:.100})", "download or copy it again"
            ) from None

    def locate(self, name: str, tensor: Any) -> Strided:
        import torch

        dtype = DTYPE_OF.get(str(tensor.dtype).removeprefix("torch."))
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (dtype and is_plain and tensor.ndim <= limits.TENSOR_RANK) or tensor.is_neg() or tensor.is_conj():
            raise _unreadable(self._file, f"{name} is no plain tensor of a known dtype")
        described, steps = Tensor(name, dtype, tuple(tensor.shape), self._file), tuple(tensor.stride())
        if not described.numel:
            return Strided(described, steps)
        offset, first = getattr(tensor.untyped_storage(), "_checkpoint_offset", None), tensor.storage_offset()
        if offset is None:
            raise _unreadable(self._file, f"it holds no data for {name}")
        # torch works the offset out from how it would have laid the archive out.
        end = (
            first + 1 + sum((side - 1) * step for side, step in zip(tensor.shape, steps, strict=True))
        ) * described.itemsize
        if not end <= self._sizes.get(offset, 0) <= self._size - offset or described.nbytes > max(
            end, limits.PICKLE_BYTES
        ):
            raise _unreadable(self._file, f"the data of {name} is not where torch puts it")
        return Strided(described._replace(offset=self._start + offset + first * described.itemsize), steps)


def model_among(label: str, paths: Collection[Path]) -> dict[Path, str]:
    """Which of some nested tensors are the model's, with their names."""
    own = [path for path in paths if "optim" not in str(path[:-1])]
    parents = list(dict.fromkeys(path[:-1] for path in own))
    named = [parent for parent in parents if parent and parent[-1] in _MODEL_KEYS]
    plain = [parent for parent in named if all(key in _MODEL_KEYS for key in parent)]
    found = plain or ([()] if () in parents and not named else parents)
    hint = "save the model's `state_dict()` by itself"
    if len(found) != 1:
        places = ", ".join(".".join(map(str, parent)) for parent in found[:5])
        cause = f"its tensors lie under {places:.200}" if parents else "it holds no tensors"
        raise refusal(Code.PICKLE, label, f"{label} does not hold one model: {cause}", hint)
    names = {path: str(path[-1]) for path in own if path[:-1] == found[0]}
    taken = set(names.values())  # another copy of those, such as their running average, is no loss
    if lost := next((path for path in own if _LEARNED.search(str(path[-1])) and str(path[-1]) not in taken), None):
        message = f"{label} holds weights apart from its model, such as {'.'.join(map(str, lost)):.200}"
        raise refusal(Code.PICKLE, label, message, hint)
    if bad := next((name for name in names.values() if len(name) > limits.NAME_LENGTH or not name.isprintable()), None):
        raise refusal(Code.PICKLE, label, f"{label} has a tensor named {bad!a:.60}", "download or copy it again")
    return names


def _nested_tensors(value: object) -> Iterator[tuple[Path, Any]]:
    import torch

    waiting: list[tuple[Path, object]] = [((), value)]
    for path, item in waiting:
        if isinstance(item, torch.Tensor) and path:
            yield path, item
        elif isinstance(item, Mapping) and len(path) < _DEEPEST and len(waiting) < limits.TENSORS:
            waiting += [((*path, key), inner) for key, inner in item.items()]


def read_state_dict(file: File) -> list[Tensor]:
    """The model's tensors, in the order of their data."""
    start = read_range(file, 0, min(file.size, 64))
    check_not_a_pointer(file.label, start)
    if not start.startswith(b"PK"):
        raise _unreadable(file, "it is not in the zip format that torch has saved pickles in since 1.6")
    saved = Saved(file, 0, file.size)
    nested = dict(_nested_tensors(saved.value))
    located = (saved.locate(name, nested[path]) for path, name in model_among(file.label, nested).items())
    return [_as_tensor(it) for it in sorted(located, key=lambda it: it.tensor.offset)]


def _as_tensor(stored: Strided) -> Tensor:
    tensor = stored.tensor
    if stored.is_contiguous:
        return tensor
    return computed(tensor.planned(), tensor, _InOrder(stored), ahead=_ROWS_TOGETHER // tensor.shape[-1])
