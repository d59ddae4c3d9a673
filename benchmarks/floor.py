"""The floor: read a checkpoint's bytes and write as many as a conversion does, flushed, with no math.

    python floor.py THREADS SOURCE[,SOURCE...] [OUTPUT SHARD_SIZE...]

It uses the converter's own tricks for I/O: threads, cache-sized pieces, one writer to a file, long read-ahead,
early write-back.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TASK_BYTES, PIECE_BYTES = 32 << 20, 512 << 10


def main(threads, sources, output=None, *sizes):
    paths = [path for source in sources.split(",") for path in sorted(Path(source).glob("*.safetensors"))]
    inputs = [(os.open(path, os.O_RDONLY), path.stat().st_size) for path in paths]
    for file, _ in inputs:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_SEQUENTIAL)
    outputs = []
    for number, size in enumerate(map(int, sizes)):
        os.makedirs(output, exist_ok=True)
        outputs.append((os.open(f"{output}/{number}", os.O_WRONLY | os.O_CREAT), size))
        os.ftruncate(outputs[-1][0], size)
    reads, writes = (
        [(start, file, min(TASK_BYTES, size - start)) for file, size in files for start in range(0, size, TASK_BYTES)]
        for files in (inputs, outputs)
    )
    writes.sort()
    tasks = sorted([(at / len(kind), kind is writes, task) for kind in (reads, writes) for at, task in enumerate(kind)])

    def move(task):
        _, is_write, (start, file, size) = task
        piece = memoryview(bytearray(b"\x01") * PIECE_BYTES)
        for done in range(0, size, PIECE_BYTES):
            (os.pwritev if is_write else os.preadv)(file, [piece[: size - done]], start + done)
        if is_write:
            os.posix_fadvise(file, start, size, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(int(threads)) as pool:
        list(pool.map(move, tasks))
    for file, _ in outputs:
        os.fsync(file)


if __name__ == "__main__":
    main(*sys.argv[1:])
