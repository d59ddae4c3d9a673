"""A checkpoint's folder and files, wherever they are, and positional reads and writes."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from enum import Enum
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.file_kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DCP_FOLDERS, DCP_METADATA, DCP_SUFFIX
from ckptconv.storage.samples import samples

HUB_PREFIX = "hf://"
STORE_VARIABLES = {"s3://": "AWS_", "gs://": "GOOGLE_", "az://": "AZURE_"}  # how the names of their settings start
STORE_PREFIXES = tuple(STORE_VARIABLES)
_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)")
_URL = re.compile(r"([A-Za-z][\w+.-]+):/")  # `Path` drops the second slash
_WEIGHTS = (".safetensors", ".index.json", "pytorch_model.bin")
_BESIDE_A_FILE = (  # what describes its tensors
    *("config.json", "params.json", "hf_quant_config.json", "quant_model_description.json"),
    *("quantize_config.json", "quant_config.json", ADAPTER_CONFIG),
)
_CHUNK_BYTES = 512 << 10
Location = str | os.PathLike[str]
Buffer = Any  # a contiguous array, bytearray or memoryview


class Handle(Protocol):
    @property
    def read_ahead(self) -> int:
        """How many bytes make a read worth its delay; 0 where the operating system reads ahead.

        Above 0, its file is opened and read from several threads, and equal files must have the same contents.
        """

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """Fill the whole buffer."""

    def confirm(self) -> None:
        """Raise if the file has changed since it was listed, so that what was read may be a blend."""

    def close(self) -> None: ...


class File(Protocol):
    @property
    def label(self) -> str:
        """Its name in messages."""

    @property
    def size(self) -> int: ...

    def open(self) -> Handle: ...

    def checked(self, chunks: Iterable[bytearray]) -> Iterable[bytearray]:
        """Pass its whole contents on, and raise at their end if they are known to be wrong."""


class Gap(Enum):
    """Why a name in a folder has no contents to give."""

    DANGLING = "is a link to nothing"
    LINKED_FOLDER = "is a link to a folder"
    LEADS_ELSEWHERE = "is a link that leaves the checkpoint"
    LFS_POINTER = "is a Git LFS pointer"
    UNREADABLE = "cannot be read"
    NOT_CACHED = "is not in the hub cache"


class Folder(NamedTuple):
    location: str
    files: dict[str, File]  # by relative path, with forward slashes
    only: str | None = None  # the one file that the user named, if not the folder
    root: Path | None = None  # None on the hub, or in an object store
    gaps: Mapping[str, Gap] = MappingProxyType({})  # a folder's name ends in a slash

    @property
    def is_remote(self) -> bool:
        return self.root is None


class LocalFile(NamedTuple):
    """One version of a file."""

    label: str
    path: str
    size: int
    times_ns: tuple[int, int]  # a copy can restore the time of modification, but not that of the last change

    @classmethod
    def at(cls, path: Location) -> LocalFile:
        return cls(os.fspath(path), os.path.abspath(path), *_version(os.stat(path)))

    def open(self) -> Handle:
        return _LocalHandle(self)

    def checked(self, chunks: Iterable[bytearray]) -> Iterable[bytearray]:
        return chunks


def _version(status: os.stat_result) -> tuple[int, tuple[int, int]]:
    return status.st_size, (status.st_mtime_ns, status.st_ctime_ns)


class _LocalHandle:
    read_ahead = 0

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            raise io_failure("read", file.label, error) from error
        if self._has_changed():
            self.close()
            raise self._changed()
        if hasattr(os, "posix_fadvise"):  # a longer read-ahead keeps the disk busy while a band is computed
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def _has_changed(self) -> bool:
        return _version(os.fstat(self._descriptor)) != (self._file.size, self._file.times_ns)

    def _changed(self) -> CkptconvError:
        label, hint = self._file.label, "let whatever writes or moves it finish, and run again"
        return refusal(Code.FILE_CHANGED, label, f"{label} changed while in use", hint)

    def read_into(self, offset: int, buffer: Buffer) -> None:
        rest = memoryview(buffer).cast("B")
        try:
            while rest and (count := os.preadv(self._descriptor, [rest], offset)):
                offset, rest = offset + count, rest[count:]
        except OSError as error:
            raise io_failure("read", self._file.label, error) from error
        if rest:
            raise self._changed()

    def confirm(self) -> None:
        if self._has_changed():
            raise self._changed()

    def close(self) -> None:
        os.close(self._descriptor)


def io_failure(action: str, label: object, error: OSError) -> CkptconvError:
    hint = "fix the cause and run the same command again; a conversion carries on where it stopped"
    return refusal(Code.IO_ERROR, label, f"cannot {action} {label}: {error.strerror or error}", hint)


def write_at(descriptor: int, offset: int, buffer: Buffer) -> None:
    rest = memoryview(buffer).cast("B")
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        offset, rest = offset + count, rest[count:]


def read_range(file: File, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    with closing(file.open()) as handle:
        samples.read_into(file, handle, offset, data)
        handle.confirm()
    return data


def read_chunks(file: File) -> Iterable[bytearray]:
    """The whole file, a piece at a time."""

    def chunks() -> Iterator[bytearray]:
        with closing(file.open()) as handle:
            size = handle.read_ahead or _CHUNK_BYTES
            for start in range(0, file.size, size):
                data = bytearray(min(size, file.size - start))
                samples.read_into(file, handle, start, data, keep=file.size <= size)
                yield data
            handle.confirm()

    return file.checked(chunks())


def read_bytes(file: File) -> bytes:
    return b"".join(read_chunks(file))


def sha256(file: File) -> str:
    digest = hashlib.sha256()
    for chunk in read_chunks(file):
        digest.update(chunk)
    return digest.hexdigest()


def have_same_bytes(first: File, second: File) -> bool:
    return first.size == second.size and sha256(first) == sha256(second)


def is_visible(name: str) -> bool:
    """With no hidden or empty part, a relative name cannot climb out of its folder either."""
    return all(part and part[0] != "." for part in name.split("/"))


def local_path(location: Location) -> Path:
    """A path as the user typed it. A URL would otherwise pass for a folder named like `s3:`."""
    text = os.fspath(location)
    if url := _URL.match(text):
        stores = ", ".join(STORE_PREFIXES)
        hint = f"give a local path; only a checkpoint may be remote, as a string: {stores}, or to read, {HUB_PREFIX}"
        if repository := _REPOSITORY.fullmatch(text):
            hint = f"for that model on the hub, write {HUB_PREFIX}{repository[1]}"
        raise refusal(Code.BAD_OPTION, text, f"{text} is a URL, and {url[1]}:// is not supported here", hint)
    return Path(os.path.expanduser(text))


class HubLocation(NamedTuple):
    repository: str
    revision: str | None
    path: str  # of a folder or a file in it; empty for the whole


def hub_location(location: str) -> HubLocation:
    from huggingface_hub import parse_hf_uri

    hint = f"write {HUB_PREFIX}[models/]org/name[@revision][/path]"
    try:
        uri = parse_hf_uri(location)
    except ValueError:
        raise refusal(Code.NOT_FOUND, location, f"{location} is not a repository", hint) from None
    if uri.type != "model":
        message = f"{location} is in a {uri.type}, and only models are read from the hub"
        raise refusal(Code.NOT_FOUND, location, message, f"download it first, or {hint}")
    if any(part in (".", "..") for part in f"{uri.revision}/{uri.path_in_repo}".split("/")):
        raise refusal(Code.NOT_FOUND, location, f"{location} has . or .. in it", hint)
    return HubLocation(uri.id, uri.revision, uri.path_in_repo)


def with_companions(name: str) -> set[str]:
    """What counts of the folder, when one file in it is named."""
    return {name, *_BESIDE_A_FILE, *(ADAPTER_WEIGHTS if name == ADAPTER_CONFIG else ())}


def open_folder(location: Location) -> Folder:
    """List a folder, a file's folder, either of those on the hub, or a prefix in an object store."""
    text = os.fspath(location)
    if text.startswith(HUB_PREFIX):
        from ckptconv.storage.hub import open_repository

        return open_repository(text)
    if text.startswith(STORE_PREFIXES):
        from ckptconv.storage.buckets import open_prefix

        return open_prefix(text)
    path = local_path(text)
    try:
        if text and path.is_file():
            names = with_companions(path.name)
            found = {name: path.with_name(name) for name in names if path.with_name(name).is_file()}
            return Folder(text, {name: LocalFile.at(file) for name, file in found.items()}, path.name, path.parent)
        if text and path.is_dir():
            entries = sorted(_walk(path))
            files: dict[str, File] = {name: entry for name, entry in entries if isinstance(entry, LocalFile)}
            return Folder(text, files, None, path, {name: gap for name, gap in entries if isinstance(gap, Gap)})
    except OSError as error:
        raise io_failure("read", error.filename or text, error) from error
    hint = f"give a checkpoint's folder, a .safetensors file, or {HUB_PREFIX}org/name for a model on the hub"
    if repository := _REPOSITORY.fullmatch(text):
        hint = f"check the path; for that model on the hub, write {HUB_PREFIX}{repository[1]}"
    raise refusal(Code.NOT_FOUND, text, f"{text!r} does not exist", hint)


def _walk(root: Path) -> Iterator[tuple[str, LocalFile | Gap]]:
    # A folder with no weights of its own may be anything, such as a home folder, so it is not searched.
    has_weights = any(name.endswith(_WEIGHTS) or f"{name}/" in DCP_FOLDERS for name in os.listdir(root))
    waiting, seen = [""], 0
    while waiting:
        prefix = waiting.pop()
        entries = list((root / prefix).iterdir())
        paths = [path for path in entries if not path.name.startswith((".", "__pycache__"))]
        if prefix in ("", *DCP_FOLDERS) and any(path.name.endswith(DCP_SUFFIX) for path in paths):
            paths += [path for path in entries if path.name == DCP_METADATA]
        seen += len(paths)
        if seen > limits.FOLDER_FILES:
            message = f"{root} holds over {limits.FOLDER_FILES:,} files"
            raise refusal(Code.PAST_LIMIT, root, message, "give a folder that holds one checkpoint")
        for path in paths:
            name = prefix + path.name
            if os.path.isfile(path):
                yield name, LocalFile.at(path)
            elif path.is_symlink():
                yield (f"{name}/", Gap.LINKED_FOLDER) if os.path.isdir(path) else (name, Gap.DANGLING)
            elif path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
                yield f"{name}/", Gap.UNREADABLE
            elif path.is_dir() and has_weights:
                waiting.append(f"{name}/")
