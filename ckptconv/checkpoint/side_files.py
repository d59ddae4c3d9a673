"""Which of a checkpoint's other files belong in its conversion.

A file is copied unless it is known not to belong: a model may need a file of any name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import CkptconvError, Code, Fault
from ckptconv.model.config import CONFIG_NAME, ModelConfig
from ckptconv.storage.file_kinds import SUFFIX, TENSOR_SUFFIXES, FileKind, kind_of_file
from ckptconv.storage.files import File, Folder, Gap, read_bytes
from ckptconv.storage.headers import read_header
from ckptconv.storage.jsonfile import LFS_POINTER

_REWRITTEN = (FileKind.DESCRIPTION, FileKind.INDEX, FileKind.OTHER_TOOLS)
_NEVER_COPIED = (FileKind.WEIGHTS, FileKind.ADAPTER, FileKind.EXPORT, FileKind.TRAINING)
_NEEDED = (FileKind.DESCRIPTION, FileKind.PREPROCESSING, FileKind.SETTINGS, FileKind.CODE)
_TEMPLATES = ("chat_template.", "additional_chat_templates/")
_VOCABULARY = re.compile(r"tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|spiece\.model")
_POINTER_BYTES = 200
_SMALL_BYTES = 64 << 20
_HUB_BLOB = re.compile(r"/blobs/(?:[^/]+|[0-9a-f]{2}/[0-9a-f]{64})$")  # of one repository, or shared by the cache
_TEXT_AND_VOCABULARY = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken")
_FOLLOW_LINKS = "if you trust its links, copy the folder with `cp -rL`, and convert the copy"
_WAYS_OUT = {
    Gap.DANGLING: "finish the download, or restore what it points to",
    Gap.LINKED_FOLDER: _FOLLOW_LINKS,
    Gap.LEADS_ELSEWHERE: _FOLLOW_LINKS,
    Gap.LFS_POINTER: "run `git lfs pull`",
    Gap.UNREADABLE: "make it readable",
    Gap.NOT_CACHED: "run `hf download` on the repository while online",
}


class SideFiles(NamedTuple):
    copied: dict[str, File]
    left: list[str]  # not this model's to keep: other copies of its weights, and training state
    gaps: dict[str, Gap]  # what would be copied, and cannot be


def side_files(checkpoint: Checkpoint) -> SideFiles:
    folder, found = checkpoint.folder, SideFiles({}, [], {})
    if folder.only:
        return found
    shards = set(checkpoint.shards.files)
    kinds = {name: kind_of_file(name) for name in folder.files if name not in shards}
    if checkpoint.config.runs_its_adapter:
        kinds |= {name: FileKind.SETTINGS for name, kind in kinds.items() if kind is FileKind.ADAPTER}
    copies, homes = _other_copies(checkpoint, kinds), _homes(checkpoint)
    for name, kind in kinds.items():
        if kind in _REWRITTEN or (kind is FileKind.ADAPTER and checkpoint.merged):
            continue
        if kind in _NEVER_COPIED or _top_level(name) in copies:
            found.left.append(name)
        elif folder.root and _leads_elsewhere(folder.root / name, homes):
            found.gaps[name] = Gap.LEADS_ELSEWHERE
        elif (
            folder.root
            and folder.files[name].size < _POINTER_BYTES
            and read_bytes(folder.files[name]).startswith(LFS_POINTER)
        ):
            found.gaps[name] = Gap.LFS_POINTER
        else:
            found.copied[name] = folder.files[name]
    unwanted = (*_NEVER_COPIED, FileKind.OTHER_TOOLS)
    found.gaps.update((name, gap) for name, gap in folder.gaps.items() if kind_of_file(name) not in unwanted)
    return found


def with_tokenizer_of(base: Folder, adapter: Folder) -> Folder:
    """Training may have added tokens or a chat template, and saves the tokenizer beside the adapter."""
    if adapter.only or adapter.location == base.location:
        return base
    homes = {adapter.root.resolve()} if adapter.root else set()
    own = {name: file for name, file in adapter.files.items() if kind_of_file(name) is FileKind.PREPROCESSING}
    own |= {
        name: file for name, file in adapter.files.items() if name.startswith((*_TEMPLATES, "generation_config.json"))
    }
    strays = {
        name: Gap.LEADS_ELSEWHERE for name in own if adapter.root and _leads_elsewhere(adapter.root / name, homes)
    }
    files = {name: file for name, file in base.files.items() if not _is_superseded(name, own)} | own
    return base._replace(files={n: file for n, file in files.items() if n not in strays}, gaps={**base.gaps, **strays})


def _is_superseded(name: str, newer: dict[str, File]) -> bool:
    """Loaders would take it in place of what the newer tokenizer's files say."""
    config = newer.get("tokenizer_config.json")
    if name.startswith(_TEMPLATES):
        return any(it.startswith(_TEMPLATES) for it in newer) or bool(
            config and b'"chat_template"' in read_bytes(config)
        )
    if name in ("special_tokens_map.json", "added_tokens.json"):
        return config is not None
    return bool(_VOCABULARY.fullmatch(name)) and any(map(_VOCABULARY.fullmatch, newer))


def missing_files(checkpoint: Checkpoint, gaps: Mapping[str, Gap]) -> Iterator[Fault]:
    """Those of the gaps that the model needs, or may need."""
    for name, gap in gaps.items():
        kind = kind_of_file(name)
        may_be_needed = kind is FileKind.OTHER and (gap is Gap.UNREADABLE or name.endswith(TENSOR_SUFFIXES))
        may_be_imported = name.endswith(".py") and "/" not in name and "auto_map" in checkpoint.config.raw
        if kind in _NEEDED or may_be_needed or may_be_imported:
            yield Fault(Code.MISSING_FILE, name, f"{name} of {checkpoint.folder.location} {gap.value}", _WAYS_OUT[gap])


def real_paths(folder: Folder) -> list[Path]:
    """Where its files truly are, behind any links."""
    return [(folder.root / name).resolve() for name in folder.files] if folder.root else []


def _top_level(name: str) -> str:
    return "".join(name.partition("/")[:2])


def _other_copies(checkpoint: Checkpoint, kinds: dict[str, FileKind]) -> set[str]:
    """The files and folders that hold this model once more, such as an earlier save or another conversion."""
    names = (name for name, kind in kinds.items() if kind is FileKind.OTHER and name.endswith(TENSOR_SUFFIXES))
    return {_top_level(name) for name in names if _is_a_copy(checkpoint, name)}


def _is_a_copy(checkpoint: Checkpoint, name: str) -> bool:
    folder, config = checkpoint.folder, _top_level(name) + CONFIG_NAME
    with suppress(CkptconvError):
        if config in folder.files:
            return ModelConfig.read(folder, config).model_type == checkpoint.config.model_type != ""
        if name.endswith(SUFFIX):
            return any(tensor.name in checkpoint.tensors for tensor in read_header(folder.files[name]).tensors)
    # Opening a pickle takes torch, so its size must tell.
    return "/" not in name and folder.files[name].size > max(checkpoint.shard_bytes // 2, _SMALL_BYTES)


def _homes(checkpoint: Checkpoint) -> set[Path]:
    root = checkpoint.folder.root
    if root is None:
        return set()
    return {root.resolve()} | {(root / name).resolve().parent for name in checkpoint.shards.files}


def _leads_elsewhere(path: Path, homes: set[Path]) -> bool:
    """A cloned repository can link to any of the user's files, and the output may well be published."""
    real = path.resolve()
    if not homes.isdisjoint(real.parents) or _HUB_BLOB.search(real.as_posix()):
        return False
    return not (real.name == path.name and real.suffix in _TEXT_AND_VOCABULARY and (real.parent / CONFIG_NAME).exists())
