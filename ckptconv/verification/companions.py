"""The config and the other files beside the weights: whether they are whole, and still mean what the source's do.

Saving a model rewrites them. So they are first compared by their bytes, and where those differ, by what they hold.
"""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.side_files import side_files
from ckptconv.engines import saved_tokenizers
from ckptconv.engines.saved_configs import changed_settings
from ckptconv.errors import CkptconvError, Code, Fault, refusal
from ckptconv.formats.calibration_file import SMOOTHING_RECORD
from ckptconv.model.config import CONFIG_NAME, DRAFT_KEYS, ModelConfig
from ckptconv.storage.file_kinds import TENSOR_SUFFIXES, FileKind, kind_of_file
from ckptconv.storage.files import File, Folder, have_same_bytes, read_bytes, read_chunks
from ckptconv.storage.jsonfile import LFS_POINTER, read_json

_READ_BY_LOADERS = (FileKind.PREPROCESSING, FileKind.SETTINGS)
_SMALL_BYTES = 1 << 20  # parsing a large vocabulary would take more memory than all the other checks
_RESTORE = "restore it, unless the change is meant"
_COPY_IT = "copy the source's, unless the change is meant"


def check_companions(folder: Folder, *, reads_values: bool) -> Iterator[Fault]:
    for name, file in folder.files.items():
        is_small = file.size <= _SMALL_BYTES
        if kind_of_file(name) in _READ_BY_LOADERS and not name.endswith(TENSOR_SUFFIXES) and (is_small or reads_values):
            try:
                _check_whole(name, file)
            except CkptconvError as error:
                if error.faults[0].code not in (Code.BAD_JSON, Code.LFS_POINTER, Code.TRUNCATED):
                    raise
                yield error.faults[0]._replace(subject=name)


def _check_whole(name: str, file: File) -> None:
    if name.endswith(".json") and file.size <= _SMALL_BYTES and name != "modules.json":  # that one is a list
        read_json(file)
        return
    end, has_hole = b"", False
    for at, chunk in enumerate(read_chunks(file)):
        if at == 0 and chunk.startswith(LFS_POINTER):
            raise refusal(Code.LFS_POINTER, name, f"{file.label} is a Git LFS pointer", "run `git lfs pull`")
        end, has_hole = bytes(chunk.rstrip()[-1:]) or end, has_hole or b"\0" in chunk
    if not file.size or (name.endswith(".json") and (has_hole or end not in (b"}", b"]"))):
        raise refusal(Code.TRUNCATED, name, f"{file.label} is cut short, or has a hole", "download or copy it again")


def compare_settings(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Fault]:
    if not (checkpoint.config.exists and source.config.exists):
        if source.config.exists:
            yield Fault(Code.MISSING_FILE, CONFIG_NAME, "the source has a config.json, and this has none", _RESTORE)
        return
    found, wanted = (ModelConfig(each.config.rewritten(source.dtype, None)) for each in (checkpoint, source))
    for code, difference in changed_settings(found, wanted):
        is_restored = difference.key in DRAFT_KEYS and checkpoint.has_draft_layers and not source.has_draft_layers
        if not is_restored:
            yield Fault(code, difference.key, difference.told(CONFIG_NAME), _RESTORE)


def compare_companions(
    checkpoint: Checkpoint, source: Checkpoint, damaged: set[str], *, reads_values: bool
) -> list[Fault]:
    """`damaged` are the checkpoint's files that are already reported."""
    ours, theirs = checkpoint.folder, source.folder
    if ours.only or theirs.only:
        return []
    faults: list[Fault] = []
    wanted = [name for name in side_files(source).copied if name not in (*damaged, SMOOTHING_RECORD)]
    wanted = [name for name in wanted if not saved_tokenizers.is_template(name)]
    for name in wanted:
        if name not in ours.files:
            faults += _lost(name, checkpoint, source)
    shared = [
        name for name in wanted if name in ours.files and kind_of_file(name) in (*_READ_BY_LOADERS, FileKind.CODE)
    ]
    read = [name for name in shared if reads_values or theirs.files[name].size <= _SMALL_BYTES]
    changed = [name for name in read if not have_same_bytes(ours.files[name], theirs.files[name])]
    try:
        is_resaved = saved_tokenizers.was_resaved(ours, theirs, damaged)
        for name in changed:
            faults += _changed(name, ours, theirs, is_resaved=is_resaved)
        if not any(map(saved_tokenizers.may_hold_a_template, damaged | {fault.subject for fault in faults})):
            faults += _templates_differ(ours, theirs)
    except CkptconvError as error:  # one of the source's, since the checkpoint's were found whole
        faults += [fault._replace(code=Code.NOT_COMPARABLE) for fault in error.faults]
    return faults


def _lost(name: str, checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Fault]:
    message = f"{name} is in the source, but was dropped"
    if saved_tokenizers.is_needed(name, checkpoint.folder, source.folder, checkpoint.config):
        yield Fault(Code.MISSING_FILE, name, message, _COPY_IT)
    elif saved_tokenizers.may_be_missed(name):
        yield Fault(Code.FILE_TUNED, name, message, _COPY_IT)


def _changed(name: str, ours: Folder, theirs: Folder, *, is_resaved: bool) -> Iterator[Fault]:
    """At most one finding for the file."""
    if name.endswith(".json") and name != "modules.json":
        grave, mild = saved_tokenizers.changes_in(name, ours, theirs, is_resaved=is_resaved)
        if listed := grave or mild:
            yield Fault(Code.FILE_DIFFERS if grave else Code.FILE_TUNED, name, listed[0].told(name), _COPY_IT)
    elif len({read_bytes(folder.files[name]).replace(b"\r\n", b"\n").strip() for folder in (ours, theirs)}) > 1:
        is_superseded = is_resaved and saved_tokenizers.is_superseded(name, ours)
        code = Code.FILE_TUNED if is_superseded else Code.FILE_DIFFERS
        yield Fault(code, name, f"{name} is not the source's", _COPY_IT)


def _templates_differ(ours: Folder, theirs: Folder) -> Iterator[Fault]:
    found = saved_tokenizers.templates(ours)
    for name, wanted in saved_tokenizers.templates(theirs).items():
        which = "chat_template" if name == "default" else f"chat_template `{name}`"
        if name not in found:
            yield Fault(Code.MISSING_FILE, which, f"the {which} is in the source, but was dropped", _COPY_IT)
        elif found[name] != wanted:
            yield Fault(Code.FILE_DIFFERS, which, f"the {which} is not the source's", _COPY_IT)
