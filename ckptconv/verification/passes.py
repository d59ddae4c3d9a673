"""Running checks that read weights, in threads, with one progress count."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.workers import Workers, batches
from ckptconv.errors import CkptconvError, Code, Fault
from ckptconv.verification.findings import MEANINGS

UNIT_BYTES = 32 << 20
_UNIT_COST = 64 << 10


class Unit(NamedTuple):
    """A check of about `nbytes` of stored data."""

    check: str
    nbytes: int
    run: Callable[[BandReader], Iterable[Fault]]


def run_units(
    units: list[Unit], threads: int | None, progress: Callable[[int, int], None] | None
) -> Iterator[tuple[str, Fault]]:
    def run(reader: BandReader, batch: list[Unit]) -> tuple[int, list[tuple[str, Fault]]]:
        found = []
        for unit in batch:
            try:
                found += [(unit.check, fault) for fault in unit.run(reader)]
            except CkptconvError as error:
                faults = [
                    fault._replace(code=Code.VALUE_MISMATCH) if fault.code == Code.OVERFLOW else fault
                    for fault in error.faults
                ]
                if any(fault.code not in MEANINGS for fault in faults):
                    raise  # an I/O error says nothing about the checkpoint
                found += [(unit.check, fault) for fault in faults]
        return sum(unit.nbytes for unit in batch), found

    done, total = 0, sum(unit.nbytes for unit in units)
    with Workers(threads=threads) as workers:
        for size, found in workers.map(run, batches(units, lambda unit: unit.nbytes + _UNIT_COST, UNIT_BYTES)):
            yield from found
            done += size
            if progress:
                progress(done, total)
