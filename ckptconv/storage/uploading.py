"""Output to a place that takes whole files and cannot rename them, and work there that survives a kill.

Files go straight to their names, and the index and the config go last, so nothing loads half a checkpoint. Until then,
a hidden folder beside them holds:

    plan.json     the plan's fingerprint, and the names that it will write; at the end, also the records below
    NAME.json     for each shard that has arrived: its version, and the results of its tasks
"""

from __future__ import annotations

import json
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.file_kinds import INDEX_SUFFIX
from ckptconv.storage.files import File, is_visible, read_bytes, read_range
from ckptconv.storage.jsonfile import Json
from ckptconv.storage.staging import CONFIGS, WORK_SUFFIX
from ckptconv.storage.stopping import stopped_by

_PLAN = f"{WORK_SUFFIX}/plan.json"
_SECONDS_TO_STOP, _SECONDS_TO_TIDY = 0.7, 30
_SAMPLED_BYTES = 1 << 20


class Store(Protocol):
    def objects(self) -> Mapping[str, File]: ...

    def find(self, name: str) -> File | None: ...

    def put(self, name: str, size: int, chunks: Callable[[int], Iterable[bytes]]) -> None: ...

    def delete(self, name: str) -> None: ...

    def drop_unfinished(self, names: Iterable[str]) -> None: ...


def holds_finished_files(store: Store) -> bool:
    present = store.objects()
    return _PLAN not in present and any(map(is_visible, present))


class Upload:
    def __init__(self, store: Store, fingerprint: str, names: Iterable[str], *, overwrite: bool) -> None:
        self.store, self._overwrite, self._fingerprint, self._names = store, overwrite, fingerprint, sorted(names)

    def check(self, *, may_change: bool = False) -> tuple[Mapping[str, File], Json]:
        """What is there, and the plan of any unfinished run. Raises unless all of that is this tool's to replace.

        `may_change` says that this plan is not final, so that an earlier run's may yet turn out to be the same.
        """
        present, place = self.store.objects(), str(self.store)
        earlier, visible = _read(present.get(_PLAN)), list(filter(is_visible, present))
        is_same = may_change or earlier.get("fingerprint") == self._fingerprint
        own = earlier.get("names", [])
        if (last := max(own, key=_lateness, default=None)) in present:  # it is whole, and may be anyone's by now
            shards = earlier.get("shards")
            own = own if is_same and shards and all(self._is_as_sent(*it) for it in shards.items()) else []
            visible.sort(key=lambda name: name != last)
        if foreign := [name for name in visible if name not in own]:
            hint = "name a new folder, or delete those files yourself; --overwrite cannot exchange them safely here"
            raise refusal(Code.OUTPUT_EXISTS, place, f"{place} is not empty: it holds {foreign[0]}", hint)
        if visible and not (is_same or self._overwrite):
            message = f"{place} holds the unfinished work of another conversion, which may still be running"
            raise refusal(Code.OUTPUT_BUSY, place, message, "if it has ended, pass --overwrite to start afresh")
        return present, earlier

    def begin(self, *, keeps_shards: bool) -> dict[str, Any]:
        """The results of each shard that an earlier run of this plan has sent."""
        present, earlier = self.check()
        is_carried_on = keeps_shards and earlier.get("fingerprint") == self._fingerprint
        records = self._records(present, earlier, self._names) if is_carried_on else {}
        sent = {name: it["results"] for name, it in records.items() if self._is_as_sent(name, it)}
        self._remove(name for name in present if _is_ours(name, earlier) and name not in {*sent, *map(_record, sent)})
        if not is_carried_on:
            self._put_plan({})
        self._drop_unfinished(earlier.get("names", []))
        return sent

    @property
    def is_begun(self) -> bool:
        return _read(self.store.find(_PLAN)).get("fingerprint") == self._fingerprint

    def send(self, name: str, path: Path, results: Any) -> None:
        """A shard, which a later run then does not need to send again."""
        self._send(name, path)
        self._put_json(_record(name), {"version": _version(self.store.find(name)), "results": results})

    def finish(self, folder: Path, shards: Collection[str]) -> None:
        """Send all that is in the folder. Any of the `shards` that are not there have gone before."""
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        for name in sorted(name for name in names if not _lateness(name)):
            if name in shards:
                self.send(name, folder / name, [])
            else:
                self._send(name, folder / name)
        present = self.store.objects()
        records = self._records(present, _read(present.get(_PLAN)), shards)
        if not (self.is_begun and all(name in records and self._is_as_sent(name, records[name]) for name in shards)):
            raise self._taken_over()
        self._put_plan(records)
        self._drop_unfinished(self._names)
        with suppress(CkptconvError):  # the keys may allow writing, and not deleting
            self._remove(name for name in present if _is_ours(name, {}))
        for name in sorted(filter(_lateness, names), key=_lateness):
            self._send(name, folder / name)
        with suppress(CkptconvError):
            self.store.delete(_PLAN)

    def break_off(self) -> None:
        """Drop half-sent files if the store answers at once. Otherwise the next run does."""
        with _briefly(_SECONDS_TO_STOP):
            if self.is_begun:
                self.store.drop_unfinished(self._names)

    def abandon(self) -> None:
        if self.is_begun:
            self._drop_unfinished(self._names)
            self._remove(name for name in self.store.objects() if _is_ours(name, {"names": self._names}))
            self.store.delete(_PLAN)

    def _send(self, name: str, path: Path) -> None:
        """Another run may have taken the place over. That is asked last of all, just before the file appears."""

        def chunks(size: int) -> Iterator[bytes]:
            with path.open("rb") as file:
                yield from iter(partial(file.read, size), b"")
            if not self.is_begun:
                raise self._taken_over()

        if not self.is_begun:
            raise self._taken_over()
        self.store.put(name, path.stat().st_size, chunks)

    def _taken_over(self) -> CkptconvError:
        message = f"another program changed {self.store} while this run was writing it"
        return refusal(Code.OUTPUT_BUSY, str(self.store), message, "let it end, and run the same command again")

    def _records(self, present: Mapping[str, File], plan: Json, names: Iterable[str]) -> dict[str, Json]:
        found = ((name, _read(present.get(_record(name))) or plan.get("shards", {}).get(name)) for name in names)
        return {name: record for name, record in found if record and name in present}

    def _is_as_sent(self, name: str, record: Json) -> bool:
        return "results" in record and _version(self.store.find(name)) == record.get("version")

    def _drop_unfinished(self, names: list[str]) -> None:
        with _briefly(_SECONDS_TO_TIDY):
            if names:
                self.store.drop_unfinished(names)

    def _remove(self, names: Iterable[str]) -> None:
        """What makes it loadable goes first. The plan stays, since it says that the rest is ours."""
        for name in sorted({*names} - {_PLAN}, key=lambda name: (-_lateness(name), name)):
            self.store.delete(name)

    def _put_plan(self, shards: dict[str, Json]) -> None:
        self._put_json(_PLAN, {"fingerprint": self._fingerprint, "names": self._names, "shards": shards})

    def _put_json(self, name: str, value: object) -> None:
        data = json.dumps(value).encode()
        self.store.put(name, len(data), lambda _: [data])


@contextmanager
def _briefly(seconds: float) -> Iterator[None]:
    """Around what may be left undone: the store or the keys may not allow it."""
    timer = threading.Timer(seconds, (out_of_time := threading.Event()).set)
    timer.start()
    try:
        with suppress(CancelledError, CkptconvError, OSError), stopped_by(out_of_time):
            yield
    finally:
        timer.cancel()


def _record(name: str) -> str:
    return f"{WORK_SUFFIX}/{name}.json"


def _is_ours(name: str, plan: Json) -> bool:
    return name in plan.get("names", ()) or name.startswith(f"{WORK_SUFFIX}/")


def _lateness(name: str) -> int:
    return 2 if name in CONFIGS else int(name.endswith(INDEX_SUFFIX))


def _version(file: File | None) -> list[object] | None:
    """A mount has no ETags, and its times may change as it uploads. Some bytes then tell one model from another."""
    if file is None:
        return None
    count = min(file.size, _SAMPLED_BYTES)
    return [file.size, getattr(file, "etag", None) or zlib.crc32(read_range(file, file.size - count, count))]


def _read(file: File | None) -> Json:
    """A mount may hold a record that a kill cut short."""
    with suppress(ValueError):
        if isinstance(found := file and json.loads(read_bytes(file)), dict):
            return found
    return {}
