"""A hub repository as a folder: pinned to one commit, and read in ranges, so that it never has to fit on disk."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.file_kinds import SUFFIX, FileKind, kind_of_file
from ckptconv.storage.files import (
    HUB_PREFIX,
    Buffer,
    File,
    Folder,
    Gap,
    Handle,
    LocalFile,
    is_visible,
    open_folder,
    repository_of,
)
from ckptconv.storage.jsonfile import read_json

CHUNK_BYTES = 16 << 20
FIRST_WAIT_SECONDS = 1.0
_TRIES = 6
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_HIDDEN = (401, 403, 404)
_CUT_OFF = ("EOFError", "RemoteProtocolError", "TimeoutException")
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SHA1_DIGITS = 40
_TOKENIZER = "tokenizer.json"
_LOG_IN = "accept its terms on its page, then run `hf auth login` or set HF_TOKEN"


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _failure(label: str, error: Exception) -> CkptconvError:
    """Never the library's own text: that can hold a signed URL, or a header with the token in it."""
    if isinstance(error, errors.GatedRepoError):
        cause, hint = "the repository is gated", _LOG_IN
    elif isinstance(error, errors.RevisionNotFoundError):
        cause, hint = "it has no such revision", "check what follows the @"
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or _status(error) in _HIDDEN:
        cause, hint = "it does not exist, or is private", f"check the name; if it is private or gated, {_LOG_IN}"
    elif constants.HF_HUB_OFFLINE:
        cause, hint = "it is not in the hub cache, and HF_HUB_OFFLINE is set", "unset that, or `hf download` it first"
    else:
        cause = f"HTTP {_status(error)}" if _status(error) else type(error).__name__
        hint = "check the connection and run the same command again; a conversion carries on where it stopped"
    return refusal(Code.HUB_ERROR, label, f"cannot read {label}: {cause}", hint)


def _retrying[T](label: str, request: Callable[[], T], is_passing: Callable[[Exception], bool]) -> T:
    for attempt in range(_TRIES):
        try:
            return request()
        except CkptconvError:
            raise
        except Exception as error:  # the HTTP client, and so its exceptions, differs between versions of the library
            if not is_passing(error) or attempt + 1 == _TRIES:
                raise _failure(label, error) from None
        time.sleep(FIRST_WAIT_SECONDS * min(2**attempt, 8))
    raise AssertionError


def _is_any(error: Exception, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _listing_may_pass(error: Exception) -> bool:
    """No connection at the very start is most likely no network, which should be said at once."""
    return _status(error) in _RETRIED_STATUSES or _is_any(error, "ReadError", *_CUT_OFF)


def _read_may_pass(error: Exception) -> bool:
    return _is_any(error, "NetworkError", *_CUT_OFF)


def open_repository(location: str) -> Folder:
    repository, revision = repository_of(location)
    if constants.HF_HUB_OFFLINE:
        return _cached_snapshot(location, repository, revision)
    api = huggingface_hub.HfApi()

    def listing() -> dict[str, File]:
        commit = api.model_info(repository, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT).sha or ""
        entries = api.list_repo_tree(repository, revision=commit, recursive=True)
        listed = sorted((entry for entry in entries if isinstance(entry, RepoFile)), key=lambda entry: entry.path)
        return {entry.path: HubFile.listed(repository, commit, entry) for entry in listed if is_visible(entry.path)}

    return Folder(location, _retrying(location, listing, _listing_may_pass))


def _cached_snapshot(location: str, repository: str, revision: str | None) -> Folder:
    """What the hub cache has of a repository, with a gap for each file that it is known to lack."""

    def locate() -> Path:
        found = huggingface_hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if not isinstance(found, str):
            raise FileNotFoundError
        return Path(found).parent

    snapshot = _retrying(location, locate, lambda _: False)
    folder = open_folder(snapshot)
    saved_listing = snapshot.parent.parent / "trees" / f"{snapshot.name}.json"
    if saved_listing.is_file():
        expected = list(filter(is_visible, read_json(LocalFile.at(saved_listing)).get("files", ())))
    else:  # older downloads kept no listing, but they did mark each file that they looked for and did not find
        own = {name for name in folder.files if kind_of_file(name) is FileKind.PREPROCESSING}
        has_vocabulary = any(not name.endswith(("_config.json", "_tokens.json", "_map.json")) for name in own)
        takes_no_text = own and "tokenizer_config.json" not in own
        is_marked = huggingface_hub.try_to_load_from_cache(repository, _TOKENIZER, revision=revision)
        expected = [] if has_vocabulary or takes_no_text or is_marked else [_TOKENIZER]
    lacking = {name: Gap.NOT_CACHED for name in expected if name not in folder.files}
    return folder._replace(location=location, gaps={**folder.gaps, **lacking})


@dataclass(frozen=True)
class HubFile:
    label: str
    repository: str
    commit: str
    name: str
    size: int
    content_hash: str  # as listed: SHA-256 for a large file, and git's SHA-1 for a small one
    listed_ids: tuple[str, ...]  # every hash of it in the listing
    # A mirror may make up ETags of its own. The first one seen then stands for the file.
    first_etag: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def listed(cls, repository: str, commit: str, entry: RepoFile) -> HubFile:
        content_hash = entry.lfs.sha256 if entry.lfs else entry.blob_id
        ids = tuple(filter(None, (entry.blob_id, content_hash, entry.xet_hash)))
        label = f"{HUB_PREFIX}{repository}/{entry.path}"
        return cls(label, repository, commit, entry.path, entry.size, content_hash, ids)

    def checked(self, chunks: Iterable[bytearray]) -> Iterator[bytearray]:
        is_git_blob = len(self.content_hash) == _SHA1_DIGITS
        digest = hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False) if is_git_blob else hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            yield chunk
        if _HASH.fullmatch(self.content_hash) and digest.hexdigest() != self.content_hash:
            raise self._other_contents("its contents do not have the hash that the repository lists")

    def open(self) -> Handle:
        cached = huggingface_hub.try_to_load_from_cache(self.repository, self.name, revision=self.commit)
        if isinstance(cached, str) and (local := LocalFile.at(cached)).size == self.size:
            return local.open()
        return self

    @property
    def read_ahead(self) -> int:
        return CHUNK_BYTES

    def confirm(self) -> None:
        """Each response was checked as it came."""

    def close(self) -> None:
        pass

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """One range, carried on from where any cut connection left it."""
        rest = memoryview(buffer).cast("B")
        url = huggingface_hub.hf_hub_url(self.repository, self.name, revision=self.commit)

        def request() -> None:
            nonlocal offset, rest
            headers = build_hf_headers() | {
                "Range": f"bytes={offset}-{offset + len(rest) - 1}",
                "Accept-Encoding": "identity",
            }
            options = {
                "base_wait_time": FIRST_WAIT_SECONDS,
                "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
                "follow_redirects": True,
            }
            # The library logs the text of what it retries, so it is left only the statuses, whose waits it knows.
            with http_stream_backoff("GET", url, headers=headers, retry_on_exceptions=(), **options) as response:  # type: ignore[arg-type]
                hf_raise_for_status(response)
                self._check_version(response)
                skip = self._bytes_before(offset, memoryview(buffer).nbytes, response)
                for data in response.iter_bytes():
                    wanted = data[skip : skip + len(rest)]
                    skip = max(skip - len(data), 0)
                    rest[: len(wanted)] = wanted
                    offset, rest = offset + len(wanted), rest[len(wanted) :]
                    if not rest and response.status_code != 206:
                        break
            if rest:
                raise EOFError

        if rest:
            _retrying(self.label, request, _read_may_pass)

    def _bytes_before(self, offset: int, size: int, response: Any) -> int:
        """How much of the body comes before the range. A server may ignore Range and send the whole file."""
        if response.status_code == 206:
            if re.fullmatch(rf"bytes {offset}-\d+/(?:{self.size}|\*)", response.headers.get("Content-Range", "")):
                return 0
        elif offset <= 4 * CHUNK_BYTES:
            length = response.headers.get("Content-Length")
            # A body of unknown length may be a proxy's own page, so it will do only where its hash is then checked.
            if length == str(self.size) or (length is None and size == self.size and not self.name.endswith(SUFFIX)):
                return offset
        message = f"cannot read {self.label} in pieces: the server does not send the byte ranges asked for"
        hint = f"check any proxy, or run `hf download {self.repository}`; cached files are then used"
        raise refusal(Code.HUB_ERROR, self.label, message, hint)

    def _check_version(self, response: Any) -> None:
        """A range has no hash of its own, so its ETag must show that it is from the same file as the others."""
        etag = _bare(response.headers.get("ETag", ""))
        claims = [etag, *(_bare(hop.headers.get("X-Linked-Etag", "")) for hop in (*response.history, response))]
        hashes = {claim for claim in claims if _HASH.fullmatch(claim) and len(claim) == len(self.content_hash)}
        if hashes and hashes.isdisjoint(self.listed_ids) and self.name.endswith(SUFFIX):
            raise self._other_contents("the server offers another file than the one that it lists")
        if etag:
            version = self.content_hash if etag in self.listed_ids else etag
            if not self.first_etag:
                self.first_etag.append(version)
            if version != self.first_etag[0]:
                raise self._other_contents("its ETag changed between two reads")

    def _other_contents(self, cause: str) -> CkptconvError:
        hint = "check HF_ENDPOINT, any proxy and any copy in the hub cache, and run the same command again"
        return refusal(Code.HUB_ERROR, self.label, f"cannot trust {self.label}: {cause}", hint)


def _bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')
