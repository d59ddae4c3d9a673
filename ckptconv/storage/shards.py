"""Which of a folder's files are the checkpoint's shards, and whether they agree with its index."""

from __future__ import annotations

import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ckptconv import limits
from ckptconv.errors import CkptconvError, Fault, refusal
from ckptconv.storage.files import File, Folder
from ckptconv.storage.headers import Header, Tensor, read_header
from ckptconv.storage.jsonfile import Json, read_json

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# Releases ship these beside the model: the same weights under other names, or an adapter.
_COMPANIONS = ("consolidated", "adapter_model")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
_HEADER_REQUESTS = 16
_REBUILD = "the index and the shards are from different saves: download the checkpoint again, or fix the index"


class Shards(NamedTuple):
    tensors: dict[str, Tensor]  # in the order of their data
    files: list[str]
    faults: list[Fault]
    unreadable: set[str]  # tensors that the index lists and a reported fault hides
    index_name: str | None = None
    metadata: Json | None = None  # the index's


def read_shards(folder: Folder, stems: tuple[str, ...], named: str | None = None) -> Shards:
    """Read every header.

    `stems` are how the dialect's shard names start, which tells them from leftovers. `named` is the one shard or index
    that the config picks.
    """
    names = _candidates(folder, SUFFIX, stems)
    indexes = [] if folder.only else _candidates(folder, INDEX_SUFFIX, stems)
    if named in folder.files and not folder.only:
        names, indexes = ([], [named]) if named.endswith(INDEX_SUFFIX) else ([named], [])
    if len(indexes) > 1 and f"{stems[0]}{INDEX_SUFFIX}" not in indexes:
        message = f"{folder.location} has rival indexes: {', '.join(indexes)}"
        raise refusal("index-mismatch", folder.location, message, "move out those that are not this checkpoint's")
    index = min(indexes, key=lambda name: name != f"{stems[0]}{INDEX_SUFFIX}", default=None)
    weight_map, metadata = _read_index(folder.files[index]) if index else ({}, None)
    listed = sorted(set(weight_map.values())) if index else names
    if not listed:
        raise _no_weights(folder)

    faults = [_missing(folder, name) for name in listed if name not in folder.files]
    headers = _read_headers(folder, [name for name in listed if name in folder.files])
    tensors: dict[str, Tensor] = {}
    homes: dict[str, str] = {}
    for name, header in headers.items():
        if isinstance(header, CkptconvError):
            faults += header.faults
            continue
        for tensor in header.tensors:
            if homes.setdefault(tensor.name, name) != name:
                message = f"{tensor.name} is in both {homes[tensor.name]} and {name}"
                faults.append(Fault("duplicate-tensor", tensor.name, message, "move the stale file out of the folder"))
            tensors[tensor.name] = tensor
    if index and homes != weight_map:
        faults += _disagreements(weight_map, homes, {name for name in headers if isinstance(headers[name], Header)})
    if index:
        faults += _unindexed(folder, index, set(listed), weight_map)
    return Shards(tensors, listed, faults, weight_map.keys() - tensors.keys(), index, metadata)


def missing_numbers(files: list[str]) -> list[str]:
    """Shards that the names `-0000i-of-0000N` promise and `files` lacks; at most the first 100."""
    matches = [match for name in files if (match := _NUMBERED.fullmatch(name))]
    if not matches or len(matches) >= (count := int(matches[0][2][:9])):
        return []
    stem, digits = matches[0].groups()
    width = len(matches[0][0]) - len(f"{stem}--of-{digits}{SUFFIX}")
    promised = (f"{stem}-{n:0{width}}-of-{digits}{SUFFIX}" for n in range(1, min(count, len(files) + 100) + 1))
    present = set(files)
    return [name for name in promised if name not in present]


def _candidates(folder: Folder, suffix: str, stems: tuple[str, ...]) -> list[str]:
    if folder.only:
        return [] if folder.only.endswith((*PICKLES, ".json")) else [folder.only]
    names = [name for name in folder.files if name.endswith(suffix) and "/" not in name]
    own = [name for name in names if name.startswith(stems)]
    if own and (suffix == INDEX_SUFFIX or stems != ("model",)):
        return own
    return [name for name in names if not name.startswith(_COMPANIONS)] or (names if suffix == SUFFIX else [])


def _no_weights(folder: Folder) -> CkptconvError:
    if pickles := [name for name in folder.files if name.endswith(PICKLES)]:
        message = f"{folder.location} holds pickled weights ({pickles[0]}), and loading a pickle can run its code"
        hint = "if you trust it, load it with transformers and `save_pretrained` it, which writes safetensors"
        return refusal("pickle", pickles[0], message, hint)
    hint = "give the folder that holds config.json and the shards; in a hub cache that is snapshots/<commit>"
    message = f"{folder.location} {'is' if folder.only else 'holds'} no {SUFFIX} file"
    return refusal("no-weights", folder.location, message, hint)


def _read_index(file: File) -> tuple[dict[str, str], Json | None]:
    index = read_json(file)
    weight_map, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(weight_map, dict) or not all(type(shard) is str for shard in weight_map.values()):
        raise refusal("bad-json", file.label, f"{file.label} has no weight_map of tensors to files", _REBUILD)
    for shard in set(weight_map.values()):
        if shard.startswith("/") or ".." in shard.replace("\\", "/").split("/"):
            message = f"{file.label} points outside its folder, to {shard}"
            raise refusal("index-escapes", file.label, message, "keep the shards beside the index, and list them so")
    weight_map = {name: shard.removeprefix("./") for name, shard in weight_map.items()}
    return weight_map, metadata if isinstance(metadata, dict) else None


def _missing(folder: Folder, name: str) -> Fault:
    return Fault("missing-shard", name, f"{name} is in the index but not in {folder.location}", "finish the download")


def _read_headers(folder: Folder, names: list[str]) -> dict[str, Header | CkptconvError]:
    count = 0

    def read(name: str) -> Header | CkptconvError:
        nonlocal count
        if count > limits.TENSORS:
            return Header([], {})
        try:
            header = read_header(folder.files[name])
        except CkptconvError as error:
            if error.faults[0].code in ("io-error", "hub-error"):
                raise
            return error
        count += len(header.tensors)
        return header

    with ThreadPoolExecutor(_HEADER_REQUESTS) as pool:
        headers = dict(zip(names, (pool.map if folder.is_remote else map)(read, names), strict=True))
    if count > limits.TENSORS:
        message = f"{folder.location} holds over {limits.TENSORS:,} tensors"
        raise refusal("past-limit", folder.location, message, "give a folder that holds one checkpoint")
    return headers


def _disagreements(weight_map: dict[str, str], homes: dict[str, str], readable: set[str]) -> list[Fault]:
    messages = {name: f"{name} is in {homes[name]} but not in the index" for name in homes.keys() - weight_map.keys()}
    for name, shard in weight_map.items():
        if shard in readable and homes.get(name) != shard:
            found = f"it is in {homes[name]}" if name in homes else "no shard holds it"
            messages[name] = f"the index puts {name} in {shard}, but {found}"
    return [Fault("index-mismatch", name, messages[name], _REBUILD) for name in sorted(messages)]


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
            faults.append(Fault("index-mismatch", name, message, "add them to the index, or move a stale file out"))
    return faults
