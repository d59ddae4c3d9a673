"""A folder in an object store that is mounted as a file system.

Such a mount uploads a whole file each time that it is closed or synced, and may refuse to rename. So files are written
elsewhere, and then copied there once, from start to end.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckptconv.storage.files import LocalFile

MOUNT_TABLE = Path("/proc/self/mounts")
# FUSE file systems that do write in place.
_ORDINARY = (
    "overlayfs",
    "juicefs",
    "glusterfs",
    "ceph",
    "bindfs",
    "mergerfs",
    "sshfs",
    "daos",
    "weka",
    "quobyte",
    "lxcfs",
)
_COPIED_BYTES = 8 << 20


def is_object_mount(path: Path) -> bool:
    kinds = {}
    with suppress(OSError):
        for _, place, kind, *_ in map(str.split, MOUNT_TABLE.read_text(errors="surrogateescape").splitlines()):
            kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place))] = kind
    kind = next((kinds[place] for place in (path, *path.parents) if place in kinds), "")
    return kind.partition(".")[0] == "fuse" and not any(word in kind for word in _ORDINARY)


class MountedFolder(NamedTuple):
    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def objects(self) -> dict[str, LocalFile]:
        paths = (path for path in sorted(self.root.rglob("*")) if path.is_file())
        return {path.relative_to(self.root).as_posix(): LocalFile.at(path) for path in paths}

    def find(self, name: str) -> LocalFile | None:
        return LocalFile.at(self.root / name) if (self.root / name).is_file() else None

    def put(self, name: str, size: int, chunks: Callable[[int], Iterable[bytes]]) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).unlink(missing_ok=True)  # some mounts take only new files
        with (self.root / name).open("wb") as file:
            file.writelines(chunks(min(size, _COPIED_BYTES)))

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):  # it stays if anything else is in it
                (self.root / parent).rmdir()

    def drop_unfinished(self, names: Iterable[str]) -> None:
        """The mount sees to its own uploads."""
