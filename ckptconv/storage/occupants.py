"""What a folder already holds, and which of that a new checkpoint may replace."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptconv.errors import CkptconvError, Code, Fault, raise_if_any, refusal
from ckptconv.storage.file_kinds import INDEX_SUFFIX, SUFFIX, TENSOR_SUFFIXES, FileKind, kind_of_file
from ckptconv.storage.files import File, LocalFile, have_same_bytes, is_visible, sha256
from ckptconv.storage.headers import read_header
from ckptconv.storage.jsonfile import Json
from ckptconv.storage.shards import read_index

# Left over from another checkpoint, any of these would change what the new one loads as.
_OWN = (FileKind.WEIGHTS, FileKind.INDEX, FileKind.DESCRIPTION, FileKind.PREPROCESSING, FileKind.SETTINGS)
_COPIES_KEY = "ckptconv_copied"
_TOOLS_OWN_WORDS = re.compile(
    rb'"n_layers"|Modifier:|apiversion: *modelslim'
)  # Mistral's, llm-compressor's, msmodelslim's
_MOVE_IT = "move it out of the folder, or name another output"


class Incoming(NamedTuple):
    """The checkpoint that is to be written."""

    files: Mapping[str, File | None]  # with the original of each that is a copy
    tensor_roots: frozenset[str]  # the first words of its tensors' names


class Occupants(NamedTuple):
    replaced: list[str]  # the old checkpoint's own files, in the order in which they must go
    kept: list[str]  # the user's files, which stand in for the incoming ones of the same name
    differing: list[str]  # those of them that are not the same


def is_vacant(folder: Path) -> bool:
    """Hidden files, such as `.git` or `.DS_Store`, do not count."""
    return not folder.is_dir() or all(name.startswith(".") or name == "lost+found" for name in os.listdir(folder))


def holds_checkpoint(folder: Path) -> bool:
    return any(kind_of_file(name) in (FileKind.WEIGHTS, FileKind.INDEX) for name in _files(folder, ""))


def occupants_of(folder: Path, incoming: Incoming) -> Occupants:
    """Raises unless every file can either be replaced or safely stay."""
    if not folder.is_dir():
        return Occupants([], [], [])
    copies = _earlier_copies(folder)
    replaced = _own_files(folder) | {
        name for name in copies if name.endswith(TENSOR_SUFFIXES) or name in incoming.files
    }
    kept, differing, faults = [], [], []
    for name, original in incoming.files.items():
        path, kind = folder / name, kind_of_file(name)
        if obstacle := _obstacle(folder, name):
            faults.append(_in_the_way(obstacle, f"stands where the output needs {name}"))
        elif name in replaced or not os.path.lexists(path):
            continue
        elif original and path.is_file() and have_same_bytes(original, LocalFile.at(path)):
            kept.append(name)
        elif kind is FileKind.CODE:
            replaced.add(name)
        elif kind is FileKind.DOCUMENT:
            kept.append(name)
            differing.append(name)
        else:
            faults.append(_in_the_way(path, "is not a checkpoint's own file, and the source has another of that name"))
    for name in _files(folder, ""):
        if name not in replaced and name not in incoming.files and _would_load_too(folder / name, incoming):
            faults.append(_in_the_way(folder / name, "would be loaded together with the new weights"))
    raise_if_any(dict.fromkeys(faults))
    _check_permissions(folder, replaced, incoming.files.keys() - kept)
    # Without config.json nothing loads the folder; without its index, a stopped run could not tell the shards.
    order = sorted(replaced, key=lambda name: (name != "config.json", kind_of_file(name) is FileKind.INDEX, name))
    return Occupants(order, kept, differing)


def _in_the_way(path: Path, cause: str) -> Fault:
    return Fault(Code.OUTPUT_EXISTS, str(path), f"{path} {cause}", _MOVE_IT)


def _files(folder: Path, prefix: str) -> Iterator[str]:
    return (prefix + path.name for path in (folder / prefix).iterdir() if not path.is_dir())


def _own_files(folder: Path) -> set[str]:
    subfolders = [f"{path.name}/" for path in folder.iterdir() if path.is_dir() and not path.is_symlink()]
    places = ["", *(name for name in subfolders if kind_of_file(name) in _OWN)]
    present = {name for place in places for name in _files(folder, place)}
    own = {name for name in present if kind_of_file(name) in _OWN}
    for weight_map, _ in _indexes(folder):
        own |= {name for name in present.intersection(weight_map.values()) if name.endswith(SUFFIX)}
    return own | {name for name in present if kind_of_file(name) is FileKind.OTHER_TOOLS and _is_a_tools(folder / name)}


def _is_a_tools(path: Path) -> bool:
    """Users give their own files these names too, so what it holds must tell."""
    with suppress(OSError), path.open("rb") as file:
        return bool(_TOOLS_OWN_WORDS.search(file.read(1 << 16)))
    return False


def _indexes(folder: Path) -> Iterator[tuple[dict[str, str], Json | None]]:
    for name in _files(folder, ""):
        if name.endswith(INDEX_SUFFIX) and kind_of_file(name) is FileKind.INDEX:
            with suppress(CkptconvError, FileNotFoundError):  # a damaged index names no files
                yield read_index(LocalFile.at(folder / name))


def record_of_copies(digests: dict[str, str]) -> Json:
    """For an index's metadata: the copied files that a later `--overwrite` could not tell from the user's by name."""
    recorded = {name: digest for name, digest in digests.items() if kind_of_file(name) not in _OWN}
    return {_COPIES_KEY: recorded} if recorded else {}


def _earlier_copies(folder: Path) -> set[str]:
    """The files that an earlier conversion copied here, and that nobody has changed since."""
    records = ((metadata or {}).get(_COPIES_KEY) for _, metadata in _indexes(folder))
    listed = {name: digest for record in records if isinstance(record, dict) for name, digest in record.items()}
    inside = (name for name in listed if is_visible(name) and os.path.isfile(folder / name))
    return {
        name for name in inside if not _obstacle(folder, name) and sha256(LocalFile.at(folder / name)) == listed[name]
    }


def _obstacle(folder: Path, name: str) -> Path | None:
    """A folder in the file's place, or a file or link in the place of one of its folders."""
    parents = [folder / parent for parent in Path(name).parents[:-1]]
    blocked = [path for path in parents if path.is_symlink() or path.is_file()]
    return folder / name if (folder / name).is_dir() else next(iter(blocked), None)


def _would_load_too(path: Path, incoming: Incoming) -> bool:
    kind = kind_of_file(path.name)
    if kind is FileKind.ADAPTER:  # loaders apply an adapter that they find beside a model
        return True
    if not path.name.endswith(SUFFIX):
        return False
    if f"model{INDEX_SUFFIX}" not in incoming.files:  # with no index of this name, a loader may read every such file
        return True
    try:
        tensors = read_header(LocalFile.at(path)).tensors
    except (CkptconvError, FileNotFoundError):
        return False
    return any(tensor.name.partition(".")[0] in {*incoming.tensor_roots, "mtp"} for tensor in tensors)


def check_writable(folder: Path) -> None:
    """The folder, or else the nearest one above it, in which it would be made."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        hint = "make it a folder that you can write to, or name another output"
        raise refusal(Code.IO_ERROR, existing, f"cannot write to {existing}", hint)


def _check_permissions(folder: Path, replaced: set[str], added: set[str]) -> None:
    for parent in {(folder / name).parent for name in replaced | added}:
        check_writable(parent)
    for path in (folder / name for name in replaced):
        home = path.parent.stat()
        if home.st_mode & stat.S_ISVTX and os.geteuid() not in (0, home.st_uid, path.lstat().st_uid):
            message = f"{path} is another user's, in a folder where only owners may remove files"
            raise refusal(Code.IO_ERROR, path, message, "ask its owner to remove it, or name another output")
