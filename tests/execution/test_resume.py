"""Kills, failed reads and writes, and two runs on one output."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import build
import pytest
from build import files, refused, write

from ckptconv import CkptconvError, convert

OPTIONS = {"max_shard_size": "600KB", "overwrite": True}


@pytest.fixture
def clean(source, tmp_path, small_bands):
    write(source, *build.model())
    (source / "tokenizer.json").write_text("{}")
    convert(source, tmp_path / "clean", "fp8-block", **OPTIONS)
    return files(tmp_path / "clean")


def fail_after(monkeypatch, name, calls, error):
    real, counter = getattr(os, name), itertools.count()

    def failing(*arguments):
        if next(counter) >= calls:
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, name, failing)


def interrupt(source, out, to="fp8-block"):
    def progress(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, to, progress=progress, **OPTIONS)


def assert_finishes(source, out, clean):
    result = convert(source, out, "fp8-block", **OPTIONS)
    assert files(out) == clean
    assert not list(out.parent.rglob("*ckptconv-partial*"))
    return result


@pytest.mark.parametrize(("call", "code"), [("pwrite", errno.ENOSPC), ("preadv", errno.EIO)])
def test_an_io_error_keeps_what_was_written(source, out, clean, monkeypatch, call, code):
    with monkeypatch.context() as patch:
        fail_after(patch, call, 40, OSError(code, os.strerror(code)))
        with pytest.raises(CkptconvError, match=os.strerror(code)):
            convert(source, out, "fp8-block", threads=1, **OPTIONS)
    assert not out.exists()
    assert assert_finishes(source, out, clean).bytes_resumed > 0


def test_nothing_is_journalled_unless_it_was_flushed(source, out, clean, monkeypatch):
    with monkeypatch.context() as patch:
        fail_after(patch, "fsync", 2, OSError(errno.EIO, "flush failed"))
        with pytest.raises(CkptconvError, match="flush failed"):
            convert(source, out, "fp8-block", **OPTIONS)
    assert assert_finishes(source, out, clean).bytes_resumed == 0


def test_short_reads_and_writes_are_completed(source, out, clean, monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:1001], offset))
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:999]], offset))
    assert_finishes(source, out, clean)


def test_a_resumed_run_skips_finished_work_and_reports_the_same_errors(source, out, clean):
    interrupt(source, out)
    resumed = assert_finishes(source, out, clean)
    assert resumed.bytes_resumed > resumed.bytes_written / 3
    assert resumed.formats == convert(source, out, "fp8-block", **OPTIONS).formats


@pytest.mark.parametrize("to", ["int4", "nvfp4a16", "ascend-w4a8"])
def test_a_four_bit_run_resumes_to_the_same_bytes(source, out, clean, tmp_path, to):
    convert(source, tmp_path / "whole", to, **OPTIONS)
    interrupt(source, out, to)
    assert convert(source, out, to, **OPTIONS).bytes_resumed > 0
    assert files(out) == files(tmp_path / "whole")


@pytest.mark.parametrize("change", ["target", "source", "source with its old time", "version", "lost shard"])
def test_old_work_is_never_mixed_with_new(source, out, clean, monkeypatch, change):
    interrupt(source, out, "fp8-block-ue8m0" if change == "target" else "fp8-block")
    if change == "source":
        os.utime(source / "model.safetensors", ns=(1, 1))
    elif change == "source with its old time":
        shutil.copy2(source / "model.safetensors", source / "copy").replace(source / "model.safetensors")
    elif change == "version":
        monkeypatch.setattr("ckptconv.execution.run.__version__", "99")
    elif change == "lost shard":
        next(out.parent.glob(".*/new/*.safetensors")).unlink()
    assert assert_finishes(source, out, clean).bytes_resumed == 0


@pytest.mark.parametrize("line", [b"12\n", b"\0\0\0\n", b'00000000 ["model.safetensors", 0, 1, {}]\n', b"cut sh"])
def test_a_journal_line_that_we_did_not_write_is_passed_over(source, out, clean, line):
    interrupt(source, out)
    journal = next(out.parent.glob(".*/journal"))
    journal.write_bytes(journal.read_bytes() + line)
    assert assert_finishes(source, out, clean).bytes_resumed > 0


def test_two_runs_on_one_output_exclude_each_other(source, out, clean):
    rivals = []

    def progress(*_):
        rivals.append(rivals or refused(source, out, "another ckptconv", to="fp8-block", **OPTIONS))

    convert(source, out, "fp8-block", progress=progress, **OPTIONS)
    assert rivals
    assert files(out) == clean


def test_a_source_that_changes_mid_run_is_refused(source, out, clean):
    with pytest.raises(CkptconvError, match="changed while in use"):
        convert(source, out, "bf16", progress=lambda *_: os.truncate(source / "model.safetensors", 9000))
    assert not out.exists()


def assert_old_new_or_unloadable(out, old, new):
    visible = build.published(out)
    assert visible in (old, new) or "config.json" not in visible


class Killed(BaseException):
    pass


@pytest.mark.parametrize("exists", [False, True])
def test_a_stop_at_any_step_of_publishing_loses_neither_output(source, out, clean, monkeypatch, exists):
    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if exists:
            convert(source, out, "w8a8")
        old = files(out)
        with monkeypatch.context() as patch:
            fail_after(patch, "rename", step, Killed())
            try:
                convert(source, out, "fp8-block", **OPTIONS)
                break
            except Killed:
                pass
        assert_old_new_or_unloadable(out, old, clean)
        assert_finishes(source, out, clean)
    assert step >= 2


def test_an_output_that_is_a_mount_point(source, out, clean):
    out.mkdir()
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, check=False).returncode:
        pytest.skip("cannot make a mount namespace here")
    command = f"{sys.executable} -m ckptconv convert {source} {out} --to fp8-block --max-shard-size 600KB"
    script = f"mount -t tmpfs none {out} && {command} && {command} --overwrite && cp -r {out} {out}-copy"
    subprocess.run(["unshare", "-rm", "sh", "-c", script], check=True, capture_output=True)
    assert files(Path(f"{out}-copy")) == clean


# Dies at a chosen one of the calls that change the disk, with tasks small and journalled often.
VICTIM = """
import itertools, os, signal, sys
from ckptconv import convert
from ckptconv.execution import tasks
from ckptconv.storage import journal

tasks.TASK_BYTES, journal.SECONDS_BETWEEN_FLUSHES, calls = 40_000, 0.002, itertools.count()

def deadly(real, weight):
    def call(*arguments, **options):
        if max(next(calls) for _ in range(weight)) >= int(sys.argv[3]):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **options)
    return call

for name, weight in dict(pwrite=1, fsync=2, ftruncate=2, rename=6, mkdir=4, unlink=4, rmdir=4).items():
    setattr(os, name, deadly(getattr(os, name), weight))
convert(sys.argv[1], sys.argv[2], "fp8-block", max_shard_size="600KB", overwrite=True)
"""


def test_killed_at_random_points(source, out, clean):
    chance, kills = random.Random(0), 0
    while kills < int(os.environ.get("CKPTCONV_KILLS", 6)):
        convert(source, out, "w8a8", overwrite=True)
        old = files(out)
        while (
            code := subprocess.run(
                [sys.executable, "-c", VICTIM, source, out, str(chance.randrange(330))], check=False
            ).returncode
        ) != 0:
            assert code == -signal.SIGKILL
            assert_old_new_or_unloadable(out, old, clean)
            kills += 1
            if chance.random() < 0.3:
                assert_finishes(source, out, clean)
                break
        assert files(out) == clean
        assert not list(out.parent.rglob("*ckptconv-partial*"))
