"""A folder of torch's distributed checkpoint (DCP), where each rank saved its own chunk of each tensor."""

from __future__ import annotations

import functools
import io
import math
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.computed import computed
from ckptconv.storage.file_kinds import DCP_METADATA
from ckptconv.storage.files import File, Folder, read_bytes
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import check_size
from ckptconv.storage.torch_files import DTYPE_OF, Saved, Strided, matrices_in, model_among
from ckptconv.storage.windows import Reader

_SAVE_AGAIN = "copy the whole folder again, once every rank has finished saving"
_BY_TORCH = "turn it into one file with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`"


class _Record:
    """Stands for an object of any class, and does nothing but keep what it is given."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertUnpickler(pickle._Unpickler):  # the one in C lets a damaged index claim any amount of memory
    """It imports nothing, and calls nothing that the file names."""

    dispatch = {code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]}  # noqa: RUF012

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return tuple if name == "Size" else name
        return dict if name == "OrderedDict" else type("Record", (_Record,), {})


@dataclass(frozen=True)
class _Chunk:
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    file: File
    start: int
    size: int


@functools.lru_cache(maxsize=4096)
def _located(chunk: _Chunk, name: str, dtype: str) -> Strided:
    """Each chunk is a whole `torch.save` of its own."""
    saved = Saved(chunk.file, chunk.start, chunk.size)
    found = saved.locate(name, saved.value) if hasattr(saved.value, "untyped_storage") else None
    if found is None or (found.tensor.dtype, found.tensor.shape) != (dtype, chunk.shape):
        message = f"{chunk.file.label} does not hold the part of {name} that {DCP_METADATA} says"
        raise refusal(Code.INDEX_MISMATCH, chunk.file.label, message, _SAVE_AGAIN)
    return found


@dataclass(frozen=True)
class _Assembled:
    whole: Tensor
    chunks: tuple[_Chunk, ...]

    def __call__(self, rows: range) -> NDArray[Any]:
        name, dtype, shape, *_ = self.whole
        out = np.zeros((len(rows), (1, *shape)[-1]), f"i{self.whole.itemsize}")
        with Reader(sequential=False) as reader:
            for matrix, own, place in matrices_in(shape, rows):
                for chunk in self.chunks:
                    (top, left), (height, width) = (0, 0, *chunk.corner)[-2:], (1, 1, *chunk.shape)[-2:]
                    within = tuple(at - first for at, first in zip(matrix, chunk.corner, strict=False))
                    shared = range(max(own.start, top) - top, min(own.stop, top + height) - top)
                    if shared and all(0 <= at < side for at, side in zip(within, chunk.shape, strict=False)):
                        found = _located(chunk, name, dtype).read(reader, within, shared)
                        out[place][shared.start + top - own.start :][: len(shared), left : left + width] = found
        return out


def read_dcp(folder: Folder, metadata: str) -> tuple[list[Tensor], list[str]]:
    """The model's tensors, and the files that they lie in."""
    file = folder.files[metadata]
    check_size(file.label, file.size, limits.PICKLE_BYTES)
    raw = read_bytes(file)
    try:
        return _Metadata(folder, metadata, _InertUnpickler(io.BytesIO(raw)).load().state).tensors()
    except CkptconvError:
        raise
    except Exception as error:  # any byte may be wrong, and so any value of any type
        message = f"{file.label} is damaged, or laid out in a way that is not known ({type(error).__name__})"
        raise refusal(Code.PICKLE, file.label, message, f"{_SAVE_AGAIN}; or if you trust it, {_BY_TORCH}") from None


def _sizes(values: Any) -> tuple[int, ...]:
    if len(values) > limits.TENSOR_RANK or not all(type(it) is int and 0 <= it < 1 << 56 for it in values):
        raise ValueError
    return tuple(values)


class _Metadata:
    def __init__(self, folder: Folder, name: str, state: dict[str, Any]) -> None:
        self._folder, self._prefix, self._label = folder, name.removesuffix(DCP_METADATA), folder.files[name].label
        self._entries = {key: it.state for key, it in state["state_dict_metadata"].items() if it.state}
        self._paths = state.get("planner_data") or {}
        self._places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in state["storage_data"].items()
        }
        self._files = {name: None}

    def tensors(self) -> tuple[list[Tensor], list[str]]:
        keys = {tuple(self._paths.get(key, (key,))): key for key in self._entries}
        tensors = [self._tensor(name, keys[path]) for path, name in model_among(self._label, keys).items()]
        return tensors, list(self._files)

    def _tensor(self, name: str, key: str) -> Tensor:
        entry = self._entries[key]
        properties = entry["properties"].state
        dtype = DTYPE_OF[properties["dtype"] if isinstance(properties, dict) else properties[0]]
        whole = Tensor(name, dtype, _sizes(entry["size"]))
        boxes = {(_sizes(it.state["offsets"]), _sizes(it.state["sizes"])) for it in entry["chunks"]}
        chunks = tuple(self._chunk(key, corner, shape) for corner, shape in sorted(boxes) if 0 not in shape)
        ends = (zip(chunk.corner, chunk.shape, whole.shape, strict=True) for chunk in chunks)
        is_inside = all(first + side <= limit for own in ends for first, side, limit in own)
        is_whole = sum(math.prod(it.shape) for it in chunks) == whole.numel and len(
            {it.corner for it in chunks}
        ) == len(chunks)
        if not (is_inside and is_whole and whole.nbytes <= sum(it.size for it in chunks)):
            message = f"the chunks of {name} in {self._label} do not make up the whole tensor"
            raise refusal(Code.MISSING_TENSOR, name, message, _SAVE_AGAIN)
        first = whole._replace(file=chunks[0].file if chunks else self._folder.files[self._prefix + DCP_METADATA])
        return computed(whole, first, _Assembled(whole, chunks))

    def _chunk(self, key: str, corner: tuple[int, ...], shape: tuple[int, ...]) -> _Chunk:
        place = self._places[key, corner]
        name, (start, size) = self._prefix + place["relative_path"], _sizes((place["offset"], place["length"]))
        file = self._folder.files.get(name)
        if place.get("transform_descriptors"):
            raise refusal(Code.PICKLE, name, f"{name} is compressed or encrypted", f"if you trust it, {_BY_TORCH}")
        if file is None:
            raise refusal(Code.MISSING_SHARD, name, f"{name} is absent, though {self._label} lists it", _SAVE_AGAIN)
        if start + size > file.size:
            raise refusal(Code.TRUNCATED, file.label, f"{file.label} is truncated", _SAVE_AGAIN)
        self._files[name] = None
        return _Chunk(corner, shape, file, start, size)
