"""A second floor, with `floor.py`'s arguments: a thread copies a whole shard through one small buffer.

Which of the two is faster depends on the disk.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PIECE_BYTES, WRITE_BACK_BYTES = 512 << 10, 32 << 20


def main(threads, source, output, *sizes):
    shards = sorted(Path(source).glob("*.safetensors"))
    growth = sum(map(int, sizes)) / sum(shard.stat().st_size for shard in shards)
    os.makedirs(output, exist_ok=True)

    def move(shard):
        buffer, flushed = memoryview(bytearray(b"\x01") * int(PIECE_BYTES * max(growth, 1))), 0
        with shard.open("rb", buffering=0) as reader, Path(output, shard.name).open("wb", buffering=0) as writer:
            os.posix_fallocate(writer.fileno(), 0, int(shard.stat().st_size * growth))
            while count := reader.readinto(buffer[:PIECE_BYTES]):
                writer.write(buffer[: int(count * growth)])
                if (end := writer.tell()) - flushed > WRITE_BACK_BYTES:
                    os.posix_fadvise(writer.fileno(), flushed, end - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = end
            os.fsync(writer.fileno())

    with ThreadPoolExecutor(int(threads)) as pool:
        list(pool.map(move, shards))


if __name__ == "__main__":
    main(*sys.argv[1:])
