"""Work on a small tile in vector registers, which LLVM does not find for itself."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

from typing import Any

import numba
from llvmlite.ir import FloatType, FunctionType, IntType, VectorType
from numba.core import cgutils
from numba.extending import intrinsic

TILE_BYTES = 16  # of one row of a square that is transposed
PRODUCT_TILE = (4, 16)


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


@intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once on every CPU."""
    return a(a, a, a), lambda _, builder, __, args: builder.fma(*args)


@intrinsic
def add_product_tile(_: Any, values: Any, left: Any, right: Any, scale: Any, top: Any, first: Any) -> Any:
    """The tile of `values` at (top, first) gains `scale` times that of `left @ right`, summed in order."""
    height, width = PRODUCT_TILE
    vector = VectorType(FloatType(), width)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        arrays = [
            context.make_array(kind)(context, builder, it)
            for kind, it in zip((values, left, right), args, strict=False)
        ]
        fma = cgutils.get_or_insert_function(
            builder.module, FunctionType(vector, [vector] * 3), f"llvm.fma.v{width}f32"
        )
        rows = [builder.add(args[4], args[4].type(at)) for at in range(height)]

        def address(array: Any, row: Any, col: Any) -> Any:
            return builder.gep(array.data, [builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), col)])

        def run(array: Any, row: Any) -> Any:
            return builder.bitcast(address(array, row, args[5]), vector.as_pointer())

        def spread(number: Any) -> Any:
            one = builder.insert_element(vector(None), number, IntType(32)(0))
            return builder.shuffle_vector(one, one, VectorType(IntType(32), width)(None))

        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(arrays[2].shape, 0)) as loop:
            across = builder.load(run(arrays[2], loop.index), align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = spread(builder.load(address(arrays[1], row, loop.index)))
                builder.store(builder.call(fma, [factor, across, builder.load(total)]), total)
        for row, total in zip(rows, sums, strict=True):
            place, added = run(arrays[0], row), builder.fmul(builder.load(total), spread(args[3]))
            builder.store(builder.fadd(builder.load(place, align=4), added), place, align=4)

    return numba.void(values, left, right, numba.float32, numba.int64, numba.int64), generate
