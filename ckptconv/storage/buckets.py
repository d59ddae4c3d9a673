"""A prefix in an object store: as a folder that is read in ranges, and as a place to upload to."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage import retrying
from ckptconv.storage.bucket_clients import Clients, clients_for, settings_for_workers
from ckptconv.storage.file_kinds import DCP_FOLDERS, DCP_METADATA
from ckptconv.storage.files import STORE_VARIABLES, Buffer, File, Folder, Handle, is_visible, with_companions

__all__ = ["Prefix", "StoredObject", "open_prefix", "settings_for_workers"]

RANGE_BYTES = 8 << 20
_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 9000, 8
_FIRST_DENIALS, _LATER_DENIALS = 3, 10  # one may come from a proxy, or from keys that ended a moment ago
_STATUS = re.compile(r"(?:status code:?|\(Status:?|\(code:) ?(\d{3})", re.IGNORECASE)
_CAUSE = re.compile(r"<Code>(\w{1,60})</Code>|(Connection refused|timed out|dns error|certificate|redirect)")
_UNSENDABLE = "HTTP error: builder error"  # the request never left this machine
_BAD_SETTINGS = ("InvalidPathError", "NotSupportedError", "UnauthenticatedError", "NoCredentialsError")
_KEYS = {"s3": "AWS_PROFILE or the AWS_ keys", "gs": "GOOGLE_APPLICATION_CREDENTIALS", "az": "the AZURE_STORAGE_ keys"}

_have_worked: dict[tuple[str, str], set[str]] = {}  # the actions, by the bucket


class Prefix(NamedTuple):
    scheme: str
    bucket: str
    path: str  # with no slash at either end

    @classmethod
    def at(cls, location: str) -> Prefix:
        scheme, _, rest = location.partition("://")
        bucket, _, path = rest.partition("/")
        parts = path.strip("/").split("/") if path.strip("/") else []
        if not re.fullmatch(r"[\w.-]+", bucket) or {"", ".", ".."} & set(parts) or not path.isprintable():
            shown = re.sub("://.*@", "://...@", location)  # people put keys there
            hint = f"write {scheme}://bucket/folder, and give any keys through {_KEYS[scheme]}"
            raise refusal(Code.BAD_OPTION, shown, f"{shown!r} is not a bucket and a path in it", hint)
        return cls(scheme, bucket, "/".join(parts))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.path}".rstrip("/")

    def key(self, name: str) -> str:
        return f"{self.path}/{name}".strip("/")

    def holds(self, other: Prefix) -> bool:
        return f"{other}/".startswith(f"{self}/")

    def call[T](self, action: str, name: str, request: Callable[[Clients], T]) -> T:
        """Where something has never worked, the settings are most likely wrong, which should be said soon."""
        tries, worked = itertools.count(1), _have_worked.setdefault((self.scheme, self.bucket), set())

        def may_pass(error: Exception) -> bool:
            status = _status(error)
            if not _is_the_stores(error) or type(error).__name__ in _BAD_SETTINGS or _UNSENDABLE in str(error):
                return False
            if status is None:  # a cut connection, or else an endpoint that is not there
                return bool(worked) or next(tries) < _FIRST_DENIALS
            is_lost_upload = status == 404 and action == "write" and "NoSuchBucket" not in str(error)
            if status in (400, 401, 403) or is_lost_upload:
                return next(tries) < (_LATER_DENIALS if action in worked else _FIRST_DENIALS)
            return status in (408, 429) or (status >= 500 and status != 501)

        def failure(error: Exception) -> CkptconvError:
            return _failure(action, f"{self}/{name}".rstrip("/"), self.scheme, error)

        try:
            clients = clients_for(self.scheme, self.bucket)
            found = retrying.patiently(
                lambda: request(clients), may_pass, cause=lambda it: failure(it).faults[0].message
            )
        except Exception as error:
            if not _is_the_stores(error):
                raise
            raise failure(error) from None
        worked.add(action)
        return found

    def objects(self) -> dict[str, StoredObject]:
        """Everything under it, by relative name."""

        def listed(clients: Clients) -> list[Any]:
            found = itertools.chain.from_iterable(clients.store.list(self.path or None, chunk_size=1000))
            return list(itertools.islice(found, limits.FOLDER_FILES + 1))

        entries = self.call("list", "", listed)
        if len(entries) > limits.FOLDER_FILES:
            message = f"{self} holds over {limits.FOLDER_FILES:,} objects"
            raise refusal(Code.PAST_LIMIT, str(self), message, "give a prefix that holds one checkpoint")
        found = {entry["path"][len(self.path) :].lstrip("/"): entry for entry in entries}
        folders = {name[:at] for name in found for at, character in enumerate(name) if character == "/"}
        # Consoles and mounts mark a folder with an empty object.
        names = sorted(found.keys() - folders - {""})
        return {name: self._object(name, found[name]) for name in names}

    def find(self, name: str) -> StoredObject | None:
        def look(clients: Clients) -> StoredObject | None:
            try:
                return self._object(name, clients.store.head(self.key(name)))
            except FileNotFoundError:
                return None

        return self.call("read", name, look)

    def _object(self, name: str, entry: Any) -> StoredObject:
        return StoredObject(f"{self}/{name}", self, name, entry["size"], entry["e_tag"])

    def put(self, name: str, size: int, chunks: Callable[[int], Iterable[bytes]]) -> None:
        """It appears whole or not at all. `chunks` gives its contents in pieces of a size, anew for each try."""
        part = max(_PART_BYTES, -(-size // _MOST_PARTS))

        def send(clients: Clients) -> None:
            if size <= part:
                clients.store.put(self.key(name), b"".join(chunks(part)), use_multipart=False)
            else:
                failures: list[Exception] = []
                try:
                    pieces = _noting(chunks(part), failures)
                    clients.store.put(self.key(name), pieces, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
                except Exception as error:  # obstore words the errors of our own code as if they were the store's
                    raise next(iter(failures), error) from None

        self.call("write", name, send)

    def delete(self, name: str) -> None:
        def remove(clients: Clients) -> None:
            try:
                clients.store.delete(self.key(name))
            except FileNotFoundError:
                return

        self.call("delete", name, remove)

    def drop_unfinished(self, names: Iterable[str]) -> None:
        """The parts of uploads to those names that were never completed, which are unseen but paid for."""
        keys = set(map(self.key, names))

        def abort(clients: Clients) -> None:
            pages = clients.s3.get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket, Prefix=self.path)
            for upload in [upload for page in pages for upload in page.get("Uploads", ()) if upload["Key"] in keys]:
                clients.s3.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        if self.scheme == "s3":
            self.call("tidy", "", abort)


class StoredObject(NamedTuple):
    """One version of an object."""

    label: str
    prefix: Prefix
    name: str
    size: int
    etag: str | None

    def open(self) -> Handle:
        return self

    def checked(self, chunks: Iterable[bytearray]) -> Iterable[bytearray]:
        return chunks

    @property
    def read_ahead(self) -> int:
        return RANGE_BYTES

    def confirm(self) -> None:
        """The store checked each request."""

    def close(self) -> None:
        pass

    def read_into(self, offset: int, buffer: Buffer) -> None:
        """One range, carried on from where any cut connection left it."""
        rest = memoryview(buffer).cast("B")
        version = {"if_match": self.etag if self.etag[-1] == '"' else f'"{self.etag}"'} if self.etag else {}

        def request(clients: Clients) -> None:
            nonlocal offset, rest
            options = {"range": (offset, offset + len(rest)), **version}
            for data in clients.store.get(self.prefix.key(self.name), options=options).stream(1 << 20):
                rest[: len(data)] = memoryview(data)
                offset, rest = offset + len(data), rest[len(data) :]

        if rest:
            self.prefix.call("read", self.name, request)
        if rest:
            raise _changed(self.label)


def open_prefix(location: str) -> Folder:
    """A folder, or a single object with what describes it."""
    prefix = Prefix.at(location)
    files: dict[str, File] = {name: it for name, it in prefix.objects().items() if _is_shown(name)}
    if files:
        return Folder(location, files)
    parent, _, only = prefix.path.rpartition("/")
    folder = prefix._replace(path=parent)
    if only and folder.find(only):
        return Folder(location, {it.name: it for it in _present(folder, sorted(with_companions(only)))}, only)
    raise refusal(Code.NOT_FOUND, location, f"{location} does not exist", "check the path within the bucket")


def _noting(chunks: Iterable[bytes], failures: list[Exception]) -> Iterator[bytes]:
    try:
        yield from chunks
    except Exception as error:
        failures.append(error)
        raise


def _present(folder: Prefix, names: Iterable[str]) -> Iterator[StoredObject]:
    return filter(None, map(folder.find, names))


def _is_shown(name: str) -> bool:
    return is_visible(name) or name in (f"{folder}{DCP_METADATA}" for folder in ("", *DCP_FOLDERS))


def _is_the_stores(error: Exception) -> bool:
    """obstore raises the built-in error for an object that is not there."""
    is_absent = type(error) is FileNotFoundError and error.errno is None
    return is_absent or any(word in type(error).__module__ for word in ("obstore", "object_store", "boto"))


def _status(error: Exception) -> int | None:
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
    found = _STATUS.search(str(error))
    kinds = {"FileNotFoundError": 404, "PermissionDeniedError": 403, "PreconditionError": 412}
    return int(found[1]) if found else kinds.get(type(error).__name__)


def _changed(label: str) -> CkptconvError:
    hint = "let whatever writes it finish, and run again"
    return refusal(Code.FILE_CHANGED, label, f"{label} changed while in use", hint)


def _summary(error: Exception) -> str:
    """Without the request's URL, which may hold a password or an Azure signature."""
    line = re.sub(r"\w+://\S+", "...", str(error).partition("\n")[0])
    return re.sub(r".*Error performing .*? - ", "", line)[:200] or type(error).__name__


def _failure(action: str, label: str, scheme: str, error: Exception) -> CkptconvError:
    """Never a server's own text, which can repeat the request with its keys."""
    status, found = _status(error), _CAUSE.search(str(error))
    if status == 412:
        return _changed(label)
    if _UNSENDABLE in str(error) and "BadScheme" in str(error):
        hint = f"use an https:// endpoint, or set {STORE_VARIABLES[f'{scheme}://']}ALLOW_HTTP=true"
        return refusal(Code.BAD_OPTION, label, f"cannot {action} {label}: the endpoint is not encrypted", hint)
    words = (f"HTTP {status}" if status else "", (found[1] or found[2]) if found else "")
    cause = ", ".join(filter(None, words)) or _summary(error)
    if status in (401, 403):
        hint = f"check {_KEYS[scheme]}, and that they may {action} there"
    elif status == 404:
        hint = "check the names of the bucket and the object"
    else:
        hint = "check the connection, the endpoint and the region; the same command carries on where it stopped"
    return refusal(Code.STORE_ERROR, label, f"cannot {action} {label}: {cause}", hint)
