"""A checkpoint's folder and files, wherever they are, and positional reads and writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ckptconv import limits
from ckptconv.errors import CkptconvError, refusal

HUB_PREFIX = "hf://"
_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)")
Location = str | os.PathLike[str]
Buffer = Any  # a contiguous array, bytearray or memoryview


class Handle(Protocol):
    @property
    def read_ahead(self) -> int:
        """How many bytes make a read worth its delay; 0 where the operating system reads ahead."""

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """Fill the whole buffer."""

    def close(self) -> None: ...


class File(Protocol):
    @property
    def label(self) -> str:
        """Its name in messages."""

    @property
    def size(self) -> int: ...

    def open(self) -> Handle: ...


class Folder(NamedTuple):
    location: str
    files: dict[str, File]  # by relative path, with forward slashes
    only: str | None = None  # the one file that the user named, if not the folder
    root: Path | None = None  # None on the hub
    linked: tuple[str, ...] = ()  # links to folders, which are not followed

    @property
    def is_remote(self) -> bool:
        return self.root is None


class LocalFile(NamedTuple):
    label: str
    path: str
    size: int
    modified_ns: int

    @classmethod
    def at(cls, path: Location) -> LocalFile:
        status = os.stat(path)
        return cls(os.fspath(path), os.path.abspath(path), status.st_size, status.st_mtime_ns)

    def open(self) -> Handle:
        return _LocalHandle(self)


class _LocalHandle:
    read_ahead = 0

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            raise io_failure("read", file.label, error) from error
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns):
            self.close()
            raise self._changed()
        if hasattr(os, "posix_fadvise"):  # a longer read-ahead keeps the disk busy while a band is computed
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def _changed(self) -> CkptconvError:
        label = self._file.label
        return refusal("file-changed", label, f"{label} changed while in use", "let it finish writing, and run again")

    def read_into(self, offset: int, buffer: Buffer) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            try:
                count = os.preadv(self._descriptor, [rest], offset)
            except OSError as error:
                raise io_failure("read", self._file.label, error) from error
            if not count:
                raise self._changed()
            offset, rest = offset + count, rest[count:]

    def close(self) -> None:
        os.close(self._descriptor)


def io_failure(action: str, label: object, error: OSError) -> CkptconvError:
    hint = "fix the cause and run the same command again; a conversion carries on where it stopped"
    return refusal("io-error", label, f"cannot {action} {label}: {error.strerror or error}", hint)


def write_at(descriptor: int, offset: int, buffer: Buffer) -> None:
    rest = memoryview(buffer).cast("B")
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        offset, rest = offset + count, rest[count:]


def read_bytes(file: File, offset: int = 0, size: int | None = None) -> bytearray:
    data = bytearray(file.size - offset if size is None else size)
    with closing(file.open()) as handle:
        handle.read_into(offset, data)
    return data


def open_folder(location: Location) -> Folder:
    """List a folder, a file's folder, or `hf://org/name[@revision]`."""
    text = os.fspath(location)
    if text.startswith(HUB_PREFIX):
        from ckptconv.storage.hub import open_repository

        return open_repository(text)
    path = Path(os.path.expanduser(text))
    try:
        if text and path.is_file():
            names = {path.name, "config.json", "params.json", "hf_quant_config.json", "quant_model_description.json"}
            found = {name: path.with_name(name) for name in names if path.with_name(name).is_file()}
            return Folder(text, {name: LocalFile.at(file) for name, file in found.items()}, path.name, path.parent)
        if text and path.is_dir():
            linked = tuple(entry.name for entry in path.iterdir() if entry.is_symlink() and entry.is_dir())
            return Folder(text, dict(sorted(_walk(path))), None, path, linked)
    except OSError as error:
        raise io_failure("read", error.filename or text, error) from error
    hint = f"give a checkpoint's folder, a .safetensors file, or {HUB_PREFIX}org/name for a model on the hub"
    if repository := _REPOSITORY.fullmatch(text):
        hint = f"check the path; for that model on the hub, write {HUB_PREFIX}{repository[1]}"
    raise refusal("not-found", text, f"{text!r} does not exist", hint)


def _walk(root: Path) -> Iterator[tuple[str, File]]:
    seen = 0
    for parent, folders, names in os.walk(root):
        # A folder with no weights of its own may be anything, such as a home folder.
        has_weights = parent != str(root) or any(name.endswith((".safetensors", ".index.json")) for name in names)
        folders[:] = [name for name in folders if has_weights and not name.startswith((".", "__pycache__"))]
        seen += len(names)
        if seen > limits.FOLDER_FILES:
            message = f"{root} holds over {limits.FOLDER_FILES:,} files"
            raise refusal("past-limit", root, message, "give a folder that holds one checkpoint")
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if path.is_file():
                yield path.relative_to(root).as_posix(), LocalFile.at(path)
