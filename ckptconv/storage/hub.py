"""A hub repository, or a part of one, as a folder that is pinned to one commit."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.hf_api import RepoFile

from ckptconv.errors import Code, refusal
from ckptconv.storage.file_kinds import FileKind, kind_of_file
from ckptconv.storage.files import (
    File,
    Folder,
    Gap,
    HubLocation,
    LocalFile,
    hub_location,
    is_visible,
    open_folder,
    with_companions,
)
from ckptconv.storage.hub_failures import BadStatus, asking, is_any, may_pass
from ckptconv.storage.hub_files import HubFile
from ckptconv.storage.hub_requests import get
from ckptconv.storage.jsonfile import read_json

_TOKENIZER = "tokenizer.json"
_FIRST_TIMEOUTS = 3


class _Listing:
    """The library's own has no timeout, and waits in a way that cannot be stopped."""

    def __init__(self, location: str, repository: str) -> None:
        self._location, self._api = location, f"{constants.ENDPOINT}/api/models/{repository}"
        self._has_answered, self._timeouts = False, 0

    def commit(self, revision: str | None) -> str:
        url = f"{self._api}/revision/{quote(revision, safe='')}" if revision else self._api
        return self._page(url, lambda model: str(model["sha"]))[0]

    def files(self, commit: str, folder: str) -> Iterator[RepoFile]:
        def parse(entries: Any) -> list[RepoFile]:
            return [RepoFile(**entry) for entry in entries if entry["type"] == "file"]  # type: ignore[no-untyped-call]

        url: str | None = f"{self._api}/tree/{commit}/{quote(folder, safe='')}".rstrip("/") + "?recursive=true"
        while url:
            found, url = self._page(url, parse)
            yield from found

    def _page[T](self, url: str, parse: Callable[[Any], T]) -> tuple[T, str | None]:
        """What it holds, and the next one's address."""

        def request() -> tuple[T, str | None]:
            with closing(get(url)) as response:
                self._has_answered = True
                response.read()
                return parse(response.json()), response.links.get("next", {}).get("url")

        return asking(self._location, request, self._may_pass)

    def _may_pass(self, error: Exception) -> bool:
        """Silence at the very start is most likely no network, which should be said soon."""
        self._has_answered |= isinstance(error, BadStatus)
        self._timeouts += is_any(error, "TimeoutException")
        is_silent = is_any(error, "ConnectError", "ConnectTimeout", "ProxyError") or self._timeouts >= _FIRST_TIMEOUTS
        return may_pass(error) and (self._has_answered or not is_silent)


def open_repository(location: str) -> Folder:
    place = repository, revision, path = hub_location(location)
    if constants.HF_HUB_OFFLINE:
        return _cached_snapshot(location, place)
    listing = _Listing(location, repository)
    commit = listing.commit(revision)
    # Its parent's listing tells whether the path is a file or a folder, and has what lies beside a file.
    entries = {entry.path: entry for entry in listing.files(commit, posixpath.dirname(path))}
    folder, only = posixpath.split(path) if path in entries else (path, None)
    files: dict[str, File] = {
        name: HubFile.listed(repository, commit, entries[posixpath.join(folder, name)])
        for name in _names_in(folder, only, entries)
    }
    if path and not files:
        message = f"{location} does not exist: {repository} has no file or folder {path}"
        raise refusal(Code.NOT_FOUND, location, message, "check the path; in a revision, write a / as %2F")
    return Folder(location, files, only)


def _names_in(folder: str, only: str | None, paths: Iterable[str]) -> list[str]:
    """Those of a repository's paths that count, relative to the folder."""
    prefix = posixpath.join(folder, "")
    names = sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return list(filter(with_companions(only).__contains__ if only else is_visible, names))


def _cached_snapshot(location: str, place: HubLocation) -> Folder:
    """What the hub cache has of a repository, with a gap for each file that it is known to lack."""
    repository, revision, path = place

    def cached(name: str) -> object:
        return huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)

    for name in filter(None, (posixpath.join(path, "config.json"), path, "config.json")):
        found = cached(name)
        if isinstance(found, str) and ((snapshot := Path(found).parents[name.count("/")]) / path).exists():
            break
    else:
        message = f"cannot read {location}: it is not in the hub cache, and HF_HUB_OFFLINE is set"
        raise refusal(Code.HUB_ERROR, location, message, "unset that, or `hf download` it first")
    folder = open_folder(snapshot / path)
    inside = posixpath.dirname(path) if folder.only else path
    saved_listing = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"
    if saved_listing.is_file():
        expected = _names_in(inside, folder.only, read_json(LocalFile.at(saved_listing)).get("files", ()))
    else:  # older downloads kept no listing, but they did mark each file that they looked for and did not find
        own = {name for name in folder.files if kind_of_file(name) is FileKind.PREPROCESSING}
        has_vocabulary = any(not name.endswith(("_config.json", "_tokens.json", "_map.json")) for name in own)
        takes_no_text = own and "tokenizer_config.json" not in own
        expected = [] if path or has_vocabulary or takes_no_text or cached(_TOKENIZER) else [_TOKENIZER]
    lacking = {name: Gap.NOT_CACHED for name in expected if name not in folder.files}
    return folder._replace(location=location, gaps={**folder.gaps, **lacking})
