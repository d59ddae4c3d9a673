"""Which of a folder's files are the checkpoint's shards, and whether they agree with its index."""

from __future__ import annotations

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, Fault, refusal
from ckptconv.storage.file_kinds import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DCP_FOLDERS,
    DCP_METADATA,
    DCP_SUFFIX,
    INDEX_SUFFIX,
    PICKLES,
    SUFFIX,
    FileKind,
    kind_of_file,
)
from ckptconv.storage.files import File, Folder
from ckptconv.storage.headers import Header, Tensor, read_header
from ckptconv.storage.jsonfile import Json, read_json
from ckptconv.storage.no_weights import no_weights, only_an_adapter
from ckptconv.storage.stopping import stopped_by

# Releases ship these beside the model: the same weights under other names, or an adapter.
_COMPANIONS = ("consolidated", "adapter_model")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)(\.safetensors|\.bin)")
# What torch.compile, DDP, FSDP, PEFT, TRL and Lightning add to the names of a model that they wrap.
_INNER_WRAPPER = re.compile(
    r"(?<![^.])_(?:orig_mod|(?:forward|fsdp_wrapped|checkpoint_wrapped)_module)\.|^pretrained_model\."
)
_OUTER_WRAPPERS = ("module.", "base_model.model.")
MERGE_IT = "save the adapter alone, with PEFT's `save_pretrained`, and give it to --adapter"
_RANK = re.compile(r"(?:rank_?|consolidated\.)(\d{1,6})")
_DAMAGE = (Code.BAD_HEADER, Code.LFS_POINTER, Code.TRUNCATED, Code.PICKLE)  # any other error ends the run
_HEADER_REQUESTS = 16
_REBUILD = "the index and the shards are from different saves: download the checkpoint again, or fix the index"


class Shards(NamedTuple):
    tensors: dict[str, Tensor]  # in the order of their data
    files: list[str]
    faults: list[Fault]
    unreadable: set[str]  # tensors that the index lists and a reported fault hides
    index_name: str | None = None
    metadata: Json | None = None  # the index's
    wrapped: tuple[str, str] | None = None  # a tensor's stored name and its true one, if a trainer changed any

    @property
    def hides_unknown_tensors(self) -> bool:
        """Whether a shard is bad or absent, and no index says what it held."""
        return bool(self.faults) and not self.index_name

    @property
    def is_pickled(self) -> bool:
        return any(name.endswith((*PICKLES, DCP_METADATA)) for name in self.files[:1])


def read_shards(folder: Folder, stems: tuple[str, ...], named: str | None = None) -> Shards:
    """Read every header.

    `stems` are how the dialect's shard names start, which tells them from leftovers. `named` is the one shard or index
    that the config picks.
    """
    names = _candidates(folder, SUFFIX, stems)
    indexes = [] if folder.only else _candidates(folder, INDEX_SUFFIX, stems)
    if not all(name.startswith(_COMPANIONS) for name in names):
        indexes = [name for name in indexes if not name.startswith(_COMPANIONS)]
    if named in folder.files and not folder.only:
        names, indexes = ([], [named]) if named.endswith(INDEX_SUFFIX) else ([named], [])
    if not (names or indexes):
        if metadata_name := _dcp_in(folder):
            from ckptconv.storage.dcp import read_dcp

            found, files = read_dcp(folder, metadata_name)
            return _unwrapped(Shards({tensor.name: tensor for tensor in found}, files, [], set()))
        names, indexes = _pickles(folder)
        _check_not_one_rank(folder, names)
    if len(indexes) > 1 and f"{stems[0]}{INDEX_SUFFIX}" not in indexes:
        message = f"{folder.location} has rival indexes: {', '.join(indexes)}"
        raise refusal(Code.INDEX_MISMATCH, folder.location, message, "move out those that are not this checkpoint's")
    index = min(indexes, key=lambda name: name != f"{stems[0]}{INDEX_SUFFIX}", default=None)
    weight_map, metadata = read_index(folder.files[index]) if index else ({}, None)
    listed = sorted(set(weight_map.values())) if index else names
    if not listed:
        raise no_weights(folder)
    if ADAPTER_CONFIG in folder.files and not folder.only and set(listed) <= set(ADAPTER_WEIGHTS):
        raise only_an_adapter(folder)

    faults = [
        _missing(name, f"is in the index but not in {folder.location}") for name in listed if name not in folder.files
    ]
    if not (index or folder.only):
        faults += [_missing(name, "is absent, though the other shards' names count it") for name in _uncounted(listed)]
    if rival := _rival(folder, index, listed, named):
        raise rival
    headers = _read_headers(folder, [name for name in listed if name in folder.files])
    tensors: dict[str, Tensor] = {}
    homes: dict[str, str] = {}
    doubled: dict[str, list[str]] = {}
    for name, header in headers.items():
        if isinstance(header, CkptconvError):
            faults += header.faults
            continue
        for tensor in header.tensors:
            if homes.setdefault(tensor.name, name) != name:
                doubled.setdefault(name, []).append(f"{tensor.name} is in both {homes[tensor.name]} and {name}")
            tensors[tensor.name] = tensor
    faults += _one_for_each_shard(Code.DUPLICATE_TENSOR, doubled, "move the stale file out of the folder")
    if index and homes != weight_map:
        faults += _disagreements(weight_map, homes, {name for name in headers if isinstance(headers[name], Header)})
    if index and index.endswith(INDEX_SUFFIX):
        faults += _unindexed(folder, index, set(listed), weight_map)
    shards = Shards(tensors, listed, faults, weight_map.keys() - tensors.keys(), index, metadata)
    is_lone_adapter = folder.only and kind_of_file(folder.only) is FileKind.ADAPTER
    return shards if is_lone_adapter else _unwrapped(shards)


def _rival(folder: Folder, index: str | None, listed: list[str], named: str | None) -> CkptconvError | None:
    """Saving a model whole into a folder of shards leaves both, and each loader then takes another."""
    single = index and index.removesuffix(".index.json")
    if single not in folder.files or single in listed or named == index:
        return None
    message = f"{folder.location} holds two models: transformers loads {single}, and vLLM the shards that {index} lists"
    return refusal(
        Code.RIVAL_WEIGHTS, single, message, f"move the stale one out: {single}, or the index and its shards"
    )


def without_inner_wrappers(name: str) -> str:
    return _INNER_WRAPPER.sub("", name)


def _unwrapped(shards: Shards) -> Shards:
    """The shards, with each tensor under the name that its model gives it."""
    first = next(iter(shards.tensors), "")
    if not (
        first.startswith(_OUTER_WRAPPERS) or any("_mod" in name or ".base_layer." in name for name in shards.tensors)
    ):
        return shards
    names = {name: without_inner_wrappers(name) for name in (*shards.tensors, *shards.unreadable)}
    while outer := next((p for p in _OUTER_WRAPPERS if all(name.startswith(p) for name in names.values())), None):
        if outer != _OUTER_WRAPPERS[0] and (part := next((name for name in names if ".lora_" in name), None)):
            message = f"{part} is part of an adapter that is not merged"
            return shards._replace(faults=[*shards.faults, Fault(Code.ADAPTER, part, message, MERGE_IT)])
        names = {stored: name.removeprefix(outer) for stored, name in names.items()}
    if not any(".lora_" in name for name in names.values()):  # an adapter that was merged, and not unloaded
        names = {stored: name.replace(".base_layer.", ".") for stored, name in names.items()}
    tensors: dict[str, Tensor] = {}
    for stored, tensor in shards.tensors.items():
        if names[stored] in tensors:
            message = f"{names[stored]} is stored twice, under names that differ by a trainer's prefix"
            raise refusal(Code.DUPLICATE_TENSOR, stored, message, "save the model again, unwrapped")
        tensors[names[stored]] = tensor._replace(name=names[stored])
    wrapped = next(((stored, name) for stored, name in names.items() if stored != name), None)
    return shards._replace(tensors=tensors, unreadable={names[name] for name in shards.unreadable}, wrapped=wrapped)


def _uncounted(files: list[str]) -> list[str]:
    """Shards that the names `-0000i-of-0000N` promise and `files` lacks; at most the first 100."""
    matches = [match for name in files if (match := _NUMBERED.fullmatch(name))]
    if not matches or len(matches) >= (count := int(matches[0][2][:9])):
        return []
    stem, digits, suffix = matches[0].groups()
    width = len(matches[0][0]) - len(f"{stem}--of-{digits}{suffix}")
    promised = (f"{stem}-{n:0{width}}-of-{digits}{suffix}" for n in range(1, min(count, len(files) + 100) + 1))
    present = set(files)
    return [name for name in promised if name not in present]


def _candidates(folder: Folder, suffix: str, stems: tuple[str, ...]) -> list[str]:
    if folder.only:
        return [] if folder.only.endswith((*PICKLES, ".json", ".gguf")) else [folder.only]
    names = [name for name in folder.files if name.endswith(suffix) and "/" not in name]
    own = [name for name in names if name.startswith(stems)]
    if own and (suffix == INDEX_SUFFIX or stems != ("model",)):
        return own
    if any(kind_of_file(name) is FileKind.WEIGHTS for name in folder.files if name.endswith(PICKLES)):
        return [name for name in names if kind_of_file(name) in (FileKind.WEIGHTS, FileKind.INDEX)]
    plain = [name for name in names if not name.startswith(_COMPANIONS)]
    return plain or [name for name in names if name not in ADAPTER_WEIGHTS] or names


def _dcp_in(folder: Folder) -> str | None:
    names = (prefix + DCP_METADATA for prefix in ("", *DCP_FOLDERS))
    found = next((name for name in names if name in folder.files), None)
    if not found and any(name.endswith(DCP_SUFFIX) for name in folder.files if not name.startswith("optimizer")):
        message = f"{folder.location} holds the files of a distributed checkpoint, but not its hidden {DCP_METADATA}"
        hint = "copy that file too, into a local folder; it is written last, so the save may not have finished"
        raise refusal(Code.MISSING_FILE, DCP_METADATA, message, hint)
    return found


def _pickles(folder: Folder) -> tuple[list[str], list[str]]:
    """The pickled shards, and their index."""
    if folder.only:
        return [folder.only] if folder.only.endswith(PICKLES) else [], []
    top = [name for name in folder.files if "/" not in name]
    names = [name for name in top if name.endswith(PICKLES) and kind_of_file(name) is not FileKind.TRAINING]
    usual = [name for name in names if kind_of_file(name) is FileKind.WEIGHTS]
    alone = [name for name in names if name not in ADAPTER_WEIGHTS] or names
    indexes = [name for name in top if name.endswith("pytorch_model.bin.index.json")]
    return usual or (alone if len(alone) == 1 else []), indexes[:1]


def _check_not_one_rank(folder: Folder, names: list[str]) -> None:
    if len(names) == 1 and (rank := _RANK.search(name := names[0])):
        second = name[: rank.start(1)] + "1".zfill(len(rank[1])) + name[rank.end(1) :]
        if int(rank[1]) or second in folder.files or (folder.root and (folder.root / second).exists()):
            message = f"{name} is one rank's share of a model"
            raise refusal(
                Code.PICKLE, name, message, "join the ranks' files with the trainer's own tool, or save a DCP"
            )


def read_tensors(file: File) -> list[Tensor]:
    """Those of a safetensors file, or of a pickle."""
    if not file.label.endswith(PICKLES):
        return read_header(file).tensors
    from ckptconv.storage.torch_files import read_state_dict  # torch is slow to import

    return read_state_dict(file)


def read_index(file: File) -> tuple[dict[str, str], Json | None]:
    index = read_json(file)
    weight_map, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(weight_map, dict) or not all(type(shard) is str for shard in weight_map.values()):
        raise refusal(Code.BAD_JSON, file.label, f"{file.label} has no weight_map of tensors to files", _REBUILD)
    for shard in set(weight_map.values()):
        if shard.startswith("/") or ".." in shard.replace("\\", "/").split("/"):
            message = f"{file.label} points outside its folder, to {shard}"
            raise refusal(Code.INDEX_ESCAPES, file.label, message, "keep the shards beside the index, and list them so")
    weight_map = {name: shard.removeprefix("./") for name, shard in weight_map.items()}
    return weight_map, metadata if isinstance(metadata, dict) else None


def _missing(name: str, cause: str) -> Fault:
    return Fault(Code.MISSING_SHARD, name, f"{name} {cause}", "finish the download")


def _read_headers(folder: Folder, names: list[str]) -> dict[str, Header | CkptconvError]:
    count, stopping = 0, threading.Event()

    def read(name: str) -> Header | CkptconvError:
        nonlocal count
        if count > limits.TENSORS:
            return Header([], {})
        try:
            with stopped_by(stopping):
                header = Header(read_tensors(folder.files[name]), {})
        except CkptconvError as error:
            if error.faults[0].code not in _DAMAGE:
                raise
            return error
        count += len(header.tensors)
        return header

    with ThreadPoolExecutor(_HEADER_REQUESTS) as pool:
        try:
            headers = dict(zip(names, (pool.map if folder.is_remote else map)(read, names), strict=True))
        finally:
            stopping.set()
    if count > limits.TENSORS:
        message = f"{folder.location} holds over {limits.TENSORS:,} tensors"
        raise refusal(Code.PAST_LIMIT, folder.location, message, "give a folder that holds one checkpoint")
    return headers


def _disagreements(weight_map: dict[str, str], homes: dict[str, str], readable: set[str]) -> list[Fault]:
    by_shard: dict[str, list[str]] = {}
    for name in sorted(homes.keys() - weight_map.keys()):
        by_shard.setdefault(homes[name], []).append(f"{name} is in {homes[name]} but not in the index")
    for name, shard in weight_map.items():
        if shard in readable and homes.get(name) != shard:
            found = f"it is in {homes[name]}" if name in homes else "no shard holds it"
            by_shard.setdefault(shard, []).append(f"the index puts {name} in {shard}, but {found}")
    return _one_for_each_shard(Code.INDEX_MISMATCH, by_shard, _REBUILD)


def _one_for_each_shard(code: Code, messages: dict[str, list[str]], hint: str) -> list[Fault]:
    return [
        Fault(code, shard, f"{first} (and {len(rest):,} more like it)" if rest else first, hint)
        for shard, (first, *rest) in messages.items()
    ]


def _unindexed(folder: Folder, index: str, listed: set[str], weight_map: dict[str, str]) -> list[Fault]:
    """Files that engines would skip although they hold more of this model, such as its MTP layer."""
    others = [n for n in folder.files if n.endswith(SUFFIX) and "/" not in n and n not in listed]
    headers = _read_headers(folder, [name for name in others if not name.startswith(_COMPANIONS)])
    roots = {name.partition(".")[0] for name in weight_map} | {"mtp"} if headers else set()
    faults = []
    for name, header in headers.items():
        held = [] if isinstance(header, CkptconvError) else [tensor.name for tensor in header.tensors]
        if lost := [tensor for tensor in held if tensor not in weight_map and tensor.partition(".")[0] in roots]:
            message = f"{name} holds {len(lost)} tensors that {index} does not list, such as {lost[0]}"
            faults.append(Fault(Code.INDEX_MISMATCH, name, message, "add them to the index, or move a stale file out"))
    return faults
