"""`make bench-remote`: converting from and to an S3 server on loopback, beside obstore copying the same files."""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import s3_server
from obstore.store import S3Store

from benchmarks import checkpoints
from benchmarks.timing import heading, row
from ckptconv import convert

SHARD_BYTES = 128 << 20


def upload(store, folder, prefix):
    for path in sorted(folder.iterdir()):
        store.put(f"{prefix}/{path.name}", path)


def download(store, prefix, folder):
    def fetch(entry):
        with (folder / Path(entry["path"]).name).open("wb") as file:
            file.writelines(store.get(entry["path"]).stream())
            os.fsync(file.fileno())

    folder.mkdir()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, store.list(prefix).collect()))


def seconds(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to keep the server's data and the checkpoints")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        work, url = Path(name), f"s3://{s3_server.BUCKET}"
        source = checkpoints.repeated(work / "source", (2048, 7168), 32, fp8=True, shard_bytes=SHARD_BYTES)
        options = {"to": "w8a8", "max_shard_size": SHARD_BYTES}
        size = convert(source, work / "converted", **options).bytes_written / 1e6
        (work / "server").mkdir()
        with s3_server.serving(work / "server") as server:
            os.environ.update(s3_server.settings(server.endpoint))
            store = S3Store(s3_server.BUCKET, client_options={"allow_http": True})
            upload(store, source, "source")
            up, down = [], []
            for run in range(3):
                ours = seconds(convert, source, f"{url}/ours-{run}", work_dir=work, **options)
                up.append((ours, seconds(upload, store, work / "converted", f"theirs-{run}")))
                ours = seconds(convert, f"{url}/source", work / "ours", **options)
                down.append((ours, seconds(download, store, "source", work / "theirs")))
                for folder in ("ours", "theirs"):
                    shutil.rmtree(work / folder)
    heading(f"FP8 to w8a8, {size:.0f} MB, best of three", "direction", "ours, MB/s", "obstore, MB/s", "share")
    for label, runs in (("disk to S3", up), ("S3 to disk", down)):
        ours, theirs = map(min, zip(*runs, strict=True))
        row(label, round(size / ours), round(size / theirs), f"{theirs / ours:.0%}")


if __name__ == "__main__":
    main()
