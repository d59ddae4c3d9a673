"""Output to a place that takes whole files and cannot rename them, and work there that survives a kill.

Files go straight to their names, and the index and the config go last, so nothing loads half a checkpoint. Until then,
a hidden folder beside them holds:

    plan.json     the plan's fingerprint, and the names that it will write
    NAME.json     for each shard that has arrived: its version, and the results of its tasks
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.file_kinds import INDEX_SUFFIX
from ckptconv.storage.files import File, is_visible, read_bytes
from ckptconv.storage.staging import CONFIGS, WORK_SUFFIX
from ckptconv.storage.stopping import stopped_by

_PLAN = f"{WORK_SUFFIX}/plan.json"
_SECONDS_TO_TIDY = 0.5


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
        self.store, self._overwrite = store, overwrite
        self._plan: dict[str, Any] = {"fingerprint": fingerprint, "names": sorted(names)}

    def check(self) -> tuple[Mapping[str, File], dict[str, Any]]:
        """What is there, and the plan of any unfinished run. Raises unless all of that is this tool's to replace."""
        present, place = self.store.objects(), str(self.store)
        earlier = _read(present.get(_PLAN)) or {}
        if foreign := [name for name in present if is_visible(name) and name not in earlier.get("names", ())]:
            hint = (
                "name a new prefix, or delete those files yourself: --overwrite cannot exchange them in one step here"
            )
            raise refusal(Code.OUTPUT_EXISTS, place, f"{place} is not empty: it holds {foreign[0]}", hint)
        if earlier and earlier != self._plan and not self._overwrite:
            message = f"{place} holds the unfinished work of another conversion, which may still be running"
            raise refusal(Code.OUTPUT_BUSY, place, message, "if it has ended, pass --overwrite to start afresh")
        return present, earlier

    def begin(self, *, keeps_shards: bool) -> dict[str, Any]:
        """The results of each shard that an earlier run of this plan has sent."""
        present, earlier = self.check()
        records = {name: _read(present.get(_record(name))) for name in self._plan["names"] if name in present}
        is_carried_on = earlier == self._plan and keeps_shards
        sent = {
            name: it["results"] for name, it in records.items() if is_carried_on and it and self._is_as_sent(name, it)
        }
        kept = {_PLAN, *sent, *map(_record, sent)}
        self._remove([name for name in present if _is_ours(name, earlier) and name not in kept])
        if earlier:
            self._drop_unfinished(earlier["names"])
        if earlier != self._plan:
            self._put_json(_PLAN, self._plan)
        return sent

    def send(self, name: str, path: Path, results: Any = None) -> None:
        """With `results`, a later run does not need to send it again."""
        self.store.put(name, path.stat().st_size, partial(_chunks, path))
        if results is not None:
            self._put_json(_record(name), {"version": _version(self.store.find(name)), "results": results})

    def finish(self, folder: Path, sizes: Mapping[str, int]) -> None:
        """Send all that is in the folder. `sizes` are those of the shards, which may have gone before."""
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        last = sorted(filter(_lateness, names), key=_lateness)
        for name in sorted({*names} - {*last}):
            self.send(name, folder / name)
        present = self.store.objects()
        is_whole = all(name in present and present[name].size == size for name, size in sizes.items())
        if not is_whole or _read(present.get(_PLAN)) != self._plan:
            message = f"another program changed {self.store} while this run was writing it"
            raise refusal(Code.OUTPUT_BUSY, str(self.store), message, "let it end, and run the same command again")
        for name in last:
            self.send(name, folder / name)
        self._drop_unfinished(self._plan["names"])
        self._remove([name for name in present if name.startswith(f"{WORK_SUFFIX}/")])

    @property
    def is_begun(self) -> bool:
        return _read(self.store.find(_PLAN)) == self._plan

    def break_off(self) -> None:
        """Drop half-sent files if the store answers at once. Otherwise the next run does."""
        timer = threading.Timer(_SECONDS_TO_TIDY, (out_of_time := threading.Event()).set)
        timer.start()
        with suppress(CancelledError, CkptconvError, OSError), stopped_by(out_of_time):
            if self.is_begun:
                self._drop_unfinished(self._plan["names"])
        timer.cancel()

    def abandon(self) -> None:
        present = self.store.objects()
        if _read(present.get(_PLAN)) == self._plan:
            self._drop_unfinished(self._plan["names"])
            self._remove([name for name in present if _is_ours(name, self._plan)])

    def _is_as_sent(self, name: str, record: dict[str, Any]) -> bool:
        return "results" in record and _version(self.store.find(name)) == record.get("version")

    def _drop_unfinished(self, names: list[str]) -> None:
        with suppress(CkptconvError):  # the keys may allow writing, and not this
            self.store.drop_unfinished(names)

    def _remove(self, names: list[str]) -> None:
        """What makes it loadable goes first, and what says that the rest is ours goes last."""
        for name in sorted(names, key=lambda name: (name == _PLAN, -_lateness(name))):
            self.store.delete(name)

    def _put_json(self, name: str, value: object) -> None:
        data = json.dumps(value).encode()
        self.store.put(name, len(data), lambda _: [data])


def _record(name: str) -> str:
    return f"{WORK_SUFFIX}/{name}.json"


def _is_ours(name: str, plan: dict[str, Any]) -> bool:
    return name in plan.get("names", ()) or name.startswith(f"{WORK_SUFFIX}/")


def _lateness(name: str) -> int:
    return 2 if name in CONFIGS else int(name.endswith(INDEX_SUFFIX))


def _version(file: File | None) -> list[object] | None:
    return [file.size, getattr(file, "etag", None)] if file else None


def _read(file: File | None) -> dict[str, Any] | None:
    """A mount may hold a record that a kill cut short."""
    with suppress(ValueError):
        if isinstance(found := file and json.loads(read_bytes(file)), dict):
            return found
    return None


def _chunks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while data := file.read(size):
            yield data
