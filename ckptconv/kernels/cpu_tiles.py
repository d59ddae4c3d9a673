"""Transposing a square of elements in vector registers, which LLVM does not find for itself."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

from typing import Any

import numba
from llvmlite.ir import IntType, VectorType
from numba.extending import intrinsic

TILE_BYTES = 16  # of one row of the square


@intrinsic
def transpose_tile(_: Any, data: Any, out: Any, top: Any, left: Any, first: Any) -> Any:
    """The square of `data` at (top, left) goes to (left, first + top) of `out`."""
    side = TILE_BYTES * 8 // data.dtype.bitwidth
    vector = VectorType(IntType(data.dtype.bitwidth), side)
    zipped = [lane + other for lane in range(side) for other in (0, side)]
    halves = [VectorType(IntType(32), side)(lanes) for lanes in (zipped[:side], zipped[side:])]

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        def addresses(kind: Any, value: Any, row: Any, col: Any) -> list[Any]:
            array = context.make_array(kind)(context, builder, value)
            pitch = builder.extract_value(array.shape, 1)
            starts = (builder.mul(builder.add(row, row.type(at)), pitch) for at in range(side))
            pointers = (builder.gep(array.data, [builder.add(start, col)]) for start in starts)
            return [builder.bitcast(pointer, vector.as_pointer()) for pointer in pointers]

        rows = [builder.load(address, align=1) for address in addresses(data, args[0], args[2], args[3])]
        # Zipping the upper rows with the lower ones, log2(side) times over, is a transpose.
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            rows = [builder.shuffle_vector(upper, lower, half) for upper, lower in pairs for half in halves]
        for row, address in zip(rows, addresses(out, args[1], args[3], builder.add(args[4], args[2])), strict=True):
            builder.store(row, address, align=1)

    return numba.void(data, out, *[numba.int64] * 3), generate
