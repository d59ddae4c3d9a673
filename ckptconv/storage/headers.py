"""Safetensors headers. The library gives no offsets and cannot stream a write, so these are read and built here."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal, show_shape
from ckptconv.storage.files import File, read_range
from ckptconv.storage.jsonfile import LFS_POINTER, check_depth, check_value_count

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E4M3FNUZ F8_E5M2 F8_E5M2FNUZ F8_E8M0",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}
_LENGTH_BYTES = 8
_LARGEST_COUNT = 1 << 56
_FIRST_READ = 16384  # holds a small header whole, which saves a request on the hub
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_NEGATIVE_ZERO = re.compile(rb"-0[\s,\]]")
_DOWNLOAD_AGAIN = "download or copy the file again"


class Tensor(NamedTuple):
    """A stored tensor, or with no file, one that is planned."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: File | None = None
    offset: int = 0  # from the start of the file

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8

    @property
    def itemsize(self) -> int:
        return DTYPE_BITS[self.dtype] // 8

    def planned(self) -> Tensor:
        """One like it that is still to be written."""
        return Tensor(self.name, self.dtype, self.shape)


class Header(NamedTuple):
    tensors: list[Tensor]  # in the order of their data
    metadata: dict[str, str]


def read_header(file: File) -> Header:
    """Every tensor of a file whose data is exactly as long as they need."""
    label = file.label
    start = read_range(file, 0, min(file.size, _FIRST_READ))
    check_not_a_pointer(label, start)
    if file.size < _LENGTH_BYTES:
        raise _truncated(label, _LENGTH_BYTES - file.size, at_least=True)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > limits.HEADER_BYTES:
        raise _malformed(label, f"it claims a header of {length:,} bytes, over the limit of {limits.HEADER_BYTES:,}")
    data_start = _LENGTH_BYTES + length
    if data_start > file.size:
        raise _truncated(label, data_start - file.size, at_least=True)
    raw = start[_LENGTH_BYTES:data_start] if data_start <= len(start) else read_range(file, _LENGTH_BYTES, length)
    check_value_count(label, raw)
    try:
        header, end = _parse(raw, file, data_start)
    except RecursionError:
        raise _malformed(label, f"its header nests deeper than {limits.JSON_DEPTH} levels") from None
    except ValueError as error:
        raise _malformed(label, str(error)) from None
    if end > file.size:
        raise _truncated(label, end - file.size)
    if end < file.size:
        raise _malformed(label, f"{file.size - end:,} bytes follow its last tensor")
    return header


def check_not_a_pointer(label: str, start: bytearray) -> None:
    if start.startswith(LFS_POINTER):
        raise refusal(Code.LFS_POINTER, label, f"{label} is a Git LFS pointer, not the weights", "run `git lfs pull`")


def _truncated(label: str, missing: int, *, at_least: bool = False) -> CkptconvError:
    count = f"{'at least ' if at_least else ''}{missing:,} byte{'s are' if missing > 1 else ' is'}"
    return refusal(Code.TRUNCATED, label, f"{label} is truncated: {count} missing", _DOWNLOAD_AGAIN)


def _malformed(label: str, cause: str) -> CkptconvError:
    return refusal(Code.BAD_HEADER, label, f"{label} is not a valid safetensors file: {cause}", _DOWNLOAD_AGAIN)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise ValueError(f"its header names {Counter(key for key, _ in pairs).most_common(1)[0][0]} twice")
    return entries


def _parse(raw: bytearray, file: File, data_start: int) -> tuple[Header, int]:
    # To safetensors -0 is a float, and so no size.
    parse_int = (lambda text: -0.0 if text == "-0" else int(text)) if _NEGATIVE_ZERO.search(raw) else None
    entries = json.loads(raw.decode(), object_pairs_hook=_without_duplicates, parse_int=parse_int)
    if not isinstance(entries, dict):
        raise ValueError("its header is not a JSON object")
    if _SURROGATE.search(raw):
        json.dumps(entries, ensure_ascii=False).encode()  # raises on half a pair
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its __metadata__ must map names to strings")
    end, tensors = 0, []
    for begin, next_end, name, dtype, shape in sorted(map(_span, entries.items())):
        if begin != end:
            raise ValueError(f"{name} {'overlaps' if begin < end else 'leaves a gap after'} the data before it")
        tensors.append(Tensor(name, dtype, shape, file, data_start + begin))
        end = next_end
    return Header(tensors, metadata), data_start + end


def _span(item: tuple[str, Any]) -> tuple[int, int, str, str, tuple[int, ...]]:
    name, entry = item
    if len(name) > limits.NAME_LENGTH:
        raise ValueError(f"the name {name[:40]}... is longer than {limits.NAME_LENGTH} characters")
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        bits = DTYPE_BITS[dtype]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{name} needs a known dtype, a shape and two data_offsets") from None
    if type(shape) is not list or len(shape) > limits.TENSOR_RANK or type(begin) is not int or type(end) is not int:
        raise ValueError(f"{name} needs whole-number offsets and a shape of at most {limits.TENSOR_RANK} sides")
    extent = 1
    for side in shape:
        if type(side) is not int or side < 0 or (extent := extent * (side or 1)) > _LARGEST_COUNT:
            raise ValueError(f"{name} has an impossible shape")
    if (0 if 0 in shape else extent) * bits != (end - begin) * 8:
        raise ValueError(f"{name} is {dtype} {show_shape(shape)}, which is not the {end - begin:,} bytes it is given")
    if len(entry) > 3:
        check_depth(entry)
        # Raises on numbers that safetensors cannot parse.
        json.dumps(json.loads(json.dumps(entry), parse_int=float), allow_nan=False)
    return begin, end, name, dtype, tuple(shape)


class Layout(NamedTuple):
    header: bytes
    offsets: dict[str, int]  # of each tensor in the file
    size: int


def lay_out(tensors: Iterable[Tensor], metadata: dict[str, str]) -> Layout:
    """Wider dtypes go first, so that all are aligned."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    starts, end = {}, 0
    for tensor in sorted(tensors, key=lambda tensor: -DTYPE_BITS[tensor.dtype]):
        starts[tensor.name] = begin = end
        end += tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (begin, end)}
    text = json.dumps(entries, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return Layout(header, {name: len(header) + start for name, start in starts.items()}, len(header) + end)
