"""File systems that lack something: locks, renaming or syncing a folder, modes, or a figure for free space."""

import builtins
import errno
import fcntl
import io
import os
import shutil
import stat
import subprocess
import sys
from collections import Counter

import build
import pytest
from build import files, refused, write

from ckptconv import CkptconvError, convert
from ckptconv.storage import mounts


class Stop(BaseException):
    pass


def stop_late(done, total):
    if done > 0.9 * total:
        raise Stop


def unsupported(*_, **__):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.fixture
def expected(source, tmp_path):
    convert(write(source, *build.model(layers=3)), tmp_path / "ordinary", "w8a8", max_shard_size="500KB")
    return files(tmp_path / "ordinary")


def run(source, out, **options):
    return convert(source, out, "w8a8", max_shard_size="500KB", **options)


@pytest.mark.parametrize("exists", [False, True])
def test_all_that_may_be_missing_is_done_without(source, out, expected, monkeypatch, exists):
    rename, fsync, usage = os.rename, os.fsync, shutil.disk_usage(source)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "rename", lambda old, new: unsupported() if os.path.isdir(old) else rename(old, new))
    monkeypatch.setattr(os, "fsync", lambda it: unsupported() if stat.S_ISDIR(os.fstat(it).st_mode) else fsync(it))
    for name in ("chmod", "fchmod", "utime"):
        monkeypatch.setattr(os, name, unsupported)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    if exists:
        convert(source, out, "bf16")
    with pytest.raises(Stop):
        run(source, out, overwrite=exists, progress=stop_late)
    result = run(source, out, overwrite=exists)
    assert files(out) == expected and result.bytes_resumed and result.bytes_free is None
    assert not list(out.parent.rglob(".*"))


def test_without_flock_runs_still_exclude_each_other(source, out, expected, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", unsupported)
    lock, signatures = out.with_name(".out.ckptconv-partial") / "lock", []

    def intrude(*_):
        signatures.append(lock.read_text())
        with pytest.raises(CkptconvError, match="another ckptconv is writing"):
            run(source, out)
        raise Stop

    with pytest.raises(Stop):
        run(source, out, progress=intrude)
    lock.parent.mkdir(exist_ok=True)
    lock.write_text("another-host/1 1\n")
    refused(source, out, f"delete {lock}", to="w8a8")
    with subprocess.Popen([sys.executable, "-c", ""]) as killed:
        lock.write_text(f"{signatures[0].split()[0]} {killed.pid}\n")
    run(source, out)
    assert files(out) == expected


@pytest.fixture
def mount(tmp_path, monkeypatch):
    (place := tmp_path / "my bucket").mkdir()
    escaped = str(place.resolve()).replace(" ", "\\040")
    table = f"/dev/vda / ext4 rw 0 0\nbucket {escaped} fuse.gcsfuse rw 0 0\nx {escaped}/inner fuse.juicefs rw 0 0\n"
    (tmp_path / "mounts").write_text(table)
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    return place.resolve()


def test_a_mounted_store_gets_each_file_once_and_the_config_last(source, expected, mount, tmp_path, monkeypatch):
    assert [mounts.is_object_mount(it) for it in (mount / "a" / "b", mount / "inner", tmp_path)] == [True, False, False]
    written, plain_open, low_open = [], io.open, os.open

    def opening(path, mode="r", *more, **named):
        written.extend([os.path.basename(path)] if str(path).startswith(str(mount)) and "r" not in mode else [])
        return plain_open(path, mode, *more, **named)

    def opening_in_place(path, flags, *more, **named):
        assert not (str(path).startswith(str(mount)) and flags & (os.O_WRONLY | os.O_RDWR))
        return low_open(path, flags, *more, **named)

    for home in (io, builtins):
        monkeypatch.setattr(home, "open", opening)
    monkeypatch.setattr(os, "open", opening_in_place)
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda old, new: unsupported() if str(mount) in str(new) else rename(old, new))
    run(source, mount / "out", work_dir=tmp_path / "work")
    assert files(mount / "out") == expected and sorted(os.listdir(mount / "out")) == sorted(expected)
    assert {Counter(written)[name] for name in expected} == {1} and written[-1] == "config.json"


def test_work_on_a_mount_is_carried_on_and_a_finished_one_is_replaced_by_renaming(source, expected, mount, tmp_path):
    options = {"work_dir": tmp_path / "work"}
    with pytest.raises(Stop):
        run(source, mount / "out", progress=stop_late, **options)
    assert not (mount / "out" / "config.json").exists()
    assert run(source, mount / "out", **options).bytes_resumed and files(mount / "out") == expected
    refused(source, mount / "out", "--overwrite", **options)
    assert convert(source, mount / "out", "bf16", overwrite=True, **options).dialect is None
