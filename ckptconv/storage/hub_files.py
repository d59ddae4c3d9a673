"""A file on the hub, read in ranges that are checked to come from the listed file."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import huggingface_hub
from huggingface_hub.hf_api import RepoFile

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.file_kinds import SUFFIX
from ckptconv.storage.files import HUB_PREFIX, Buffer, Handle, LocalFile
from ckptconv.storage.hub_failures import asking, may_pass
from ckptconv.storage.hub_requests import Address, Response
from ckptconv.storage.samples import samples
from ckptconv.storage.stopping import check_not_stopping

CHUNK_BYTES = 8 << 20
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SHA1_DIGITS = 40


class _Learned:
    """What reading a file teaches. These are slots, and so not among the `vars` that a plan's fingerprint covers."""

    __slots__ = ("_address", "_first_etag")
    _address: Address
    _first_etag: list[str]  # a mirror may make up ETags of its own; the first one seen then stands for the file


@dataclass(frozen=True)
class _Listed:
    label: str
    repository: str
    commit: str
    name: str
    size: int
    content_hash: str  # as listed: SHA-256 for a large file, and git's SHA-1 for a small one
    listed_ids: tuple[str, ...]  # every hash of it in the listing


class HubFile(_Listed, _Learned):
    def __init__(self, *listed: Any) -> None:
        super().__init__(*listed)
        self._address, self._first_etag = Address(self.repository, self.commit, self.name), []

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine holds the file to the same ETag, and asks for a signed address of its own."""
        return HubFile, tuple(vars(self).values()), (None, {"_first_etag": self._first_etag})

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
        out, done = memoryview(buffer).cast("B"), 0

        def request() -> None:
            nonlocal done
            start = done
            try:
                for data in self._pieces(offset + start, offset + len(out), len(out)):
                    out[done : done + len(data)] = data
                    done += len(data)
                if done == start:
                    raise EOFError
            except Exception as error:
                if done == start or not may_pass(error):  # while bytes come, there is no outage
                    raise

        while done < len(out):
            asking(self.label, request)

    def _pieces(self, start: int, stop: int, whole: int) -> Iterator[bytes]:
        """Those bytes, which are the last of a read of `whole`."""
        with closing(self._address.open(start, stop - 1)) as response:
            self._check_version(response)
            skip, left = self._bytes_before(start, whole, response), stop - start
            # Only a body that is read to its end leaves its connection fit for the next range.
            ends_there = response.headers.get("Content-Range", "").startswith(f"bytes {start}-{stop - 1}/")
            for data in response.iter_bytes():
                check_not_stopping()
                wanted = data[skip : skip + left]
                skip, left = max(skip - len(data), 0), left - len(wanted)
                yield wanted
                if not left and not ends_there:
                    break

    def _bytes_before(self, offset: int, size: int, response: Response) -> int:
        """How much of the body comes before the range. A server may ignore Range and send the whole file."""
        if response.status_code == 206:
            if re.fullmatch(rf"bytes {offset}-\d+/(?:{self.size}|\*)", response.headers.get("Content-Range", "")):
                return 0
        elif offset <= 8 * CHUNK_BYTES:
            length = response.headers.get("Content-Length")
            # A body of unknown length may be a proxy's own page, so it will do only where its hash is then checked.
            if length == str(self.size) or (length is None and size == self.size and not self.name.endswith(SUFFIX)):
                return offset
        message = f"cannot read {self.label} in pieces: the server does not send the byte ranges asked for"
        hint = f"check any proxy, or run `hf download {self.repository}`; cached files are then used"
        raise refusal(Code.HUB_ERROR, self.label, message, hint)

    def _check_version(self, response: Response) -> None:
        """A range has no hash of its own, so its ETag must show that it is from the same file as the others."""
        etag = _bare(response.headers.get("ETag", ""))
        claims = etag, _bare(response.headers.get("X-Linked-Etag", "")), _bare(self._address.linked_etag)
        hashes = {claim for claim in claims if _HASH.fullmatch(claim) and len(claim) == len(self.content_hash)}
        if hashes and hashes.isdisjoint(self.listed_ids) and self.name.endswith(SUFFIX):
            raise self._other_contents("the server offers another file than the one that it lists")
        if etag:
            version = self.content_hash if etag in self.listed_ids else etag
            if not self._first_etag:
                self._first_etag.append(version)
            if version != self._first_etag[0]:
                raise self._other_contents("its ETag changed between two reads")

    def _other_contents(self, cause: str) -> CkptconvError:
        samples.forget()  # or the next try in this process would meet the same bytes
        hint = "check HF_ENDPOINT, any proxy and any copy in the hub cache, and run the same command again"
        return refusal(Code.HUB_ERROR, self.label, f"cannot trust {self.label}: {cause}", hint)


def _bare(etag: str) -> str:
    return etag.removeprefix("W/").strip('"')
