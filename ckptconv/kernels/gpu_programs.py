"""The Triton kernels. They give the same bytes as `cpu_loops`.

FP8 is decoded and encoded with integer operations: cards before Ada have no e4m3 type. Each program takes a tile of
`[ROWS, SEGMENTS, WIDTH]`, where a segment is a run of columns within one block, so one scale load serves a whole run.
An element type arrives as its MANTISSA bits (0 for int8), BIAS and FNUZ, and a code's SIGN bit; its size is the
pointer's.
"""

# Triton reads annotations as its own types, and only `tl.constexpr` is one.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(value):
    return value.to(tl.int32, bitcast=True)


@triton.jit
def _to_float(stored, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    size: tl.constexpr = stored.dtype.primitive_bitwidth
    bits = stored.to(tl.int32)
    if MANTISSA == 0:
        value = bits.to(tl.float32)
    elif BIAS == 127:
        value = _as_float(bits << (32 - size))
    elif size == 16:
        value = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif BIAS <= 15:
        # Such a code fits inside a float16, whose subnormals every GPU widens exactly.
        kept: tl.constexpr = 0x7 if MANTISSA == 1 else 0x7F
        half = (stored.to(tl.int16) << (10 - MANTISSA)) & (-0x8000 | (kept << (10 - MANTISSA)))
        value = half.to(tl.float16, bitcast=True).to(tl.float32) * (1 << (15 - BIAS))
    else:
        normal = _as_float(((bits & 0x7F) << (23 - MANTISSA)) + ((127 - BIAS) << 23))
        magnitude = tl.minimum(normal, normal - 2.0 ** (1 - BIAS) + normal)
        value = _as_float(_as_bits(magnitude) | (bits & -0x80000000))
    return value


@triton.jit
def _to_wide(value, size: tl.constexpr, BIAS: tl.constexpr):
    """The bits of a float32 rounded to F32, BF16 or F16."""
    bits = _as_bits(value)
    if size == 32:
        code = bits
    elif BIAS != 127:
        code = value.to(tl.float16).to(tl.int16, bitcast=True)
    elif _INTERPRETED:  # the interpreter's own cast truncates
        code = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    else:
        code = value.to(tl.bfloat16).to(tl.int16, bitcast=True)
    return code


@triton.jit
def _fma(a, b, c):
    if _INTERPRETED:  # the interpreter's own rounds twice
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def divide(value, scale):
    """IEEE `value / scale` in four operations an element, where `tl.div_rn` takes a dozen and a branch.

    A product with the rounded reciprocal, corrected once by its exact remainder, is correctly rounded; a GPU test
    tries every pair of significands. The quotient must not overflow, and loses the sign of a zero.
    """
    # Keeps the reciprocal normal and the remainder exact at either end of float32's range.
    lift = tl.where(scale < 1.0, 2.0**60, 2.0**-30)
    value, scale = value * lift, scale * lift
    reciprocal = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    value, opposite = tl.broadcast(value, -scale)
    value, reciprocal = tl.broadcast(value, reciprocal)
    estimate = value * reciprocal
    return _fma(_fma(estimate, opposite, value), reciprocal, estimate)


@triton.jit
def _to_code(value, scale, MANTISSA: tl.constexpr, BIAS: tl.constexpr, FNUZ: tl.constexpr, SIGN: tl.constexpr):
    """`value / scale` as a code, for a value within half a step of the codes' range."""
    quotient = divide(value, scale)
    if MANTISSA == 0:
        code = _as_bits(tl.minimum(tl.maximum(quotient, -1.0 * SIGN), SIGN - 1.0) + 12582912.0)
    else:
        exponent = tl.maximum(_as_bits(quotient) & 0x7F800000, (128 - BIAS) << 23)
        # Only the low byte is kept, so the anchor's own low bits can carry the exponent's offset.
        anchor: tl.constexpr = ((1 << 23) + (-((128 - BIAS) << MANTISSA) & 0xFF)) / (1 << MANTISSA)
        rounded = tl.fma(_as_float(exponent), tl.full(exponent.shape, anchor, tl.float32), tl.abs(quotient))
        code = _as_bits(rounded) + (exponent >> (23 - MANTISSA))
        sign = (_as_bits(value) >> 31) & -SIGN
        if FNUZ:
            sign = tl.where((code & 0x7F) == 0, 0, sign)
        code = code | sign
    return code.to(tl.int8)


@triton.jit
def _corner(cols, height, width):
    """The top left corner of this program's share of the matrix."""
    across = tl.cdiv(cols, width)
    return tl.program_id(0) // across * height, tl.program_id(0) % across * width


@triton.jit
def _elements(
    top, left, rows, cols, ROWS: tl.constexpr, SEGMENTS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """Where the tile's first row starts, its elements' offsets from there, and which of them exist."""
    down = tl.arange(0, ROWS)[:, None, None]
    # Eight columns a thread suit both the narrow and the wide side, so no data passes through shared memory.
    within = tl.max_contiguous(tl.arange(0, WIDTH), 8 if WIDTH > 8 else WIDTH)[None, None, :]
    col = left + tl.arange(0, SEGMENTS)[None, :, None] * STEP + within
    mask = (top + down < rows) & (col < cols)
    if STEP != WIDTH:
        mask &= within < STEP
    return top.to(tl.int64) * cols, down * cols + col, mask


@triton.jit
def _scales(
    top,
    left,
    rows,
    cols,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLS: tl.constexpr,
    STEP: tl.constexpr,
):
    """The offsets of the tile's scales, and which of them exist."""
    row = top + tl.arange(0, SCALE_ROWS)[:, None, None]
    col = left + tl.arange(0, SCALE_COLS)[None, :, None] * STEP
    return (row // BLOCK_ROWS).to(tl.int64) * tl.cdiv(cols, BLOCK_COLS) + col // BLOCK_COLS, (row < rows) & (col < cols)


@triton.jit(do_not_specialize=["rows", "first_row"])
def rescale(
    data_ptr,
    scale_ptr,
    zero_ptr,
    out_ptr,
    fault_ptr,
    rows,
    cols,
    first_row,
    IN_MANTISSA: tl.constexpr,
    IN_BIAS: tl.constexpr,
    IN_FNUZ: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    FNUZ: tl.constexpr,
    SIGN: tl.constexpr,
    SATURATION: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLS: tl.constexpr,
):
    """Multiply by the scales if the target is a float type, else divide."""
    size: tl.constexpr = out_ptr.dtype.element_ty.primitive_bitwidth
    top, left = _corner(cols, ROWS, SEGMENTS * STEP)
    start, at, mask = _elements(top, left, rows, cols, ROWS, SEGMENTS, WIDTH, STEP)
    scale_at, scale_mask = _scales(
        first_row + top, left, first_row + rows, cols, BLOCK_ROWS, BLOCK_COLS, SCALE_ROWS, SCALE_COLS, STEP
    )
    stored = tl.load(data_ptr + start + at, mask, other=0)
    scale = tl.load(scale_ptr + scale_at, scale_mask, other=1.0)
    value = _to_float(stored, IN_MANTISSA, IN_BIAS)
    if zero_ptr is not None:
        value = tl.where(mask, value - tl.load(zero_ptr + scale_at, scale_mask, other=0.0), 0.0)
    if size == 8:
        magnitude = tl.abs(value)
        if SIGN == 8 and MANTISSA == 0:  # only INT4 is written with negative scales
            value, scale = tl.where(scale < 0, -value, value), tl.abs(scale)
        bound = scale * SATURATION
        result = _to_code(tl.minimum(tl.maximum(value, -bound), bound), scale, MANTISSA, BIAS, FNUZ, SIGN)
    else:
        product = value * scale
        magnitude = tl.abs(product)
        # Other types' NaN and infinity reach the product by themselves.
        if IN_FNUZ:
            magnitude = tl.where(stored == -128, float("inf"), magnitude)
        elif IN_MANTISSA == 3:  # NaN was decoded as 480; this is past the limit for it and not for 448
            magnitude = tl.maximum(magnitude, tl.abs(value) * (LIMIT / 464), propagate_nan=tl.PropagateNan.ALL)
        result = _to_wide(product, size, BIAS)
    tl.store(out_ptr + start + at, result, mask)
    # As unsigned integers, magnitudes keep their order and NaN comes last.
    if tl.max(magnitude.to(tl.uint32, bitcast=True)) > tl.full((), LIMIT, tl.float32).to(tl.uint32, bitcast=True):
        tl.store(fault_ptr, 1)


@triton.jit
def _choose_scale(peak, MAX_VALUE: tl.constexpr, DROPPED_BITS: tl.constexpr, SCALE_STEP: tl.constexpr):
    dropped: tl.constexpr = (1 << DROPPED_BITS) - 1
    exact = tl.div_rn(peak, tl.full(peak.shape, MAX_VALUE, tl.float32))
    scale = _as_float(tl.maximum(_as_bits(exact), 0x00800000))  # SMALLEST_SCALE
    if SCALE_STEP > 0:
        anchor: tl.constexpr = SCALE_STEP * (1 << 23)  # adding it rounds a smaller number to whole steps
        nearest = scale + anchor - anchor
        scale = tl.where(scale < anchor, tl.where(nearest < scale, nearest + SCALE_STEP, nearest), scale)
    bits = (_as_bits(scale) + dropped) & (-1 - dropped)
    return tl.where(_as_bits(peak) == 0, 1.0, _as_float(bits))


@triton.jit(do_not_specialize=["count"])
def choose_scales(
    grid_ptr, count, MAX_VALUE: tl.constexpr, DROPPED_BITS: tl.constexpr, SCALE_STEP: tl.constexpr, WIDTH: tl.constexpr
):
    """Turn peaks into scales, in place."""
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    peak = tl.load(grid_ptr + at, at < count, other=0.0)
    tl.store(grid_ptr + at, _choose_scale(peak, MAX_VALUE, DROPPED_BITS, SCALE_STEP), at < count)


@triton.jit(do_not_specialize=["rows"])
def measure(
    data_ptr,
    grid_ptr,
    out_ptr,
    fault_ptr,
    rows,
    cols,
    IN_MANTISSA: tl.constexpr,
    IN_BIAS: tl.constexpr,
    SIDE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    FNUZ: tl.constexpr,
    SIGN: tl.constexpr,
    MAX_VALUE: tl.constexpr,
    DROPPED_BITS: tl.constexpr,
    SCALE_STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLS: tl.constexpr,
):
    """Raise each block's peak in the grid or, given `out_ptr`, quantize.

    A program takes DOWN x ACROSS tiles with the same scales; to quantize, they must be whole blocks. It reads
    them twice, the second time from cache, which is faster than holding them in registers.
    """
    top, left = _corner(cols, DOWN * ROWS, ACROSS * SEGMENTS * STEP)
    keep: tl.constexpr = "evict_last" if out_ptr is not None else ""
    peak = tl.zeros((ROWS, SEGMENTS, WIDTH), tl.int32)
    for tile in tl.range(DOWN * ACROSS, loop_unroll_factor=1):
        start, at, mask = _elements(
            top + tile // ACROSS * ROWS,
            left + tile % ACROSS * (SEGMENTS * STEP),
            rows,
            cols,
            ROWS,
            SEGMENTS,
            WIDTH,
            STEP,
        )
        stored = tl.load(data_ptr + start + at, mask, other=0, eviction_policy=keep)
        bits = _as_bits(_to_float(stored, IN_MANTISSA, IN_BIAS))
        peak = tl.maximum(peak, bits & 0x7FFFFFFF if SIDE == 0 else bits if SIDE > 0 else bits ^ -0x80000000)
    if SCALE_ROWS * SCALE_COLS == 1:
        peak = tl.max(peak) + tl.zeros((1, 1, 1), tl.int32)
    else:
        peak = tl.max(peak, 2, keep_dims=True)
        if SCALE_COLS < SEGMENTS:
            peak = tl.max(peak, 1, keep_dims=True)
        if SCALE_ROWS < ROWS:
            peak = tl.max(peak, 0, keep_dims=True)
    tl.store(fault_ptr + tl.zeros_like(peak), 1, peak >= 0x7F800000)
    grid_at, grid_mask = _scales(top, left, rows, cols, BLOCK_ROWS, BLOCK_COLS, SCALE_ROWS, SCALE_COLS, STEP)
    if out_ptr is None:
        tl.atomic_max(grid_ptr.to(tl.pointer_type(tl.int32)) + grid_at, peak, grid_mask, sem="relaxed")
    else:
        scale = _choose_scale(_as_float(peak), MAX_VALUE, DROPPED_BITS, SCALE_STEP)
        tl.store(grid_ptr + grid_at, scale, grid_mask)
        for tile in range(DOWN * ACROSS):
            start, at, mask = _elements(
                top + tile // ACROSS * ROWS,
                left + tile % ACROSS * (SEGMENTS * STEP),
                rows,
                cols,
                ROWS,
                SEGMENTS,
                WIDTH,
                STEP,
            )
            stored = tl.load(data_ptr + start + at, mask, other=0, eviction_policy="evict_first")
            codes = _to_code(_to_float(stored, IN_MANTISSA, IN_BIAS), scale, MANTISSA, BIAS, FNUZ, SIGN)
            tl.store(out_ptr + start + at, codes, mask, eviction_policy="evict_first")


@triton.jit
def _nearest(value):
    return value + 12582912.0 - 12582912.0


@triton.jit(do_not_specialize=["count"])
def search(
    data_ptr,
    peak_ptr,
    share_ptr,
    offset_ptr,
    count,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TRIALS: tl.constexpr,
    IN_MANTISSA: tl.constexpr,
    IN_BIAS: tl.constexpr,
    IS_INTEGER: tl.constexpr,
    EMPHASIS: tl.constexpr,
    LAST_BIT: tl.constexpr,
    SCALE_STEP: tl.constexpr,
    LOWEST: tl.constexpr,
    HIGHEST: tl.constexpr,
    LEVELS: tl.constexpr,
    SMALLEST_PEAK: tl.constexpr,
    RUN: tl.constexpr,
):
    """As `cpu_search`, on `[GROUPS, TRIALS, RUN]`. The multiplier follows the shares; the limits come as their bits."""
    group, trial = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS), tl.arange(0, TRIALS)
    peak = _as_bits(tl.load(peak_ptr + group, group < count, other=0.0))
    sign, peak, multiplier = peak & -0x80000000, peak & 0x7FFFFFFF, tl.load(share_ptr + TRIALS)
    unit = tl.div_rn(tl.full((GROUPS,), LEVELS, tl.float32), _as_float(tl.maximum(peak, SMALLEST_PEAK)))
    wanted = _as_bits(_as_float(peak)[:, None] * tl.load(share_ptr + trial)[None, :])
    scale = _as_float(((wanted + LAST_BIT // 2) & -LAST_BIT) + tl.load(offset_ptr + trial)[None, :] * LAST_BIT)
    if SCALE_STEP > 0:
        whole_steps: tl.constexpr = SCALE_STEP * (1 << 23)
        scale = tl.where(scale < whole_steps, scale + whole_steps - whole_steps, scale)
    scale = _as_float(tl.minimum(tl.maximum(_as_bits(scale), LOWEST), HIGHEST))
    size = scale * multiplier * unit[:, None]
    inverse = tl.div_rn(tl.full(size.shape, 1.0, tl.float32), size)
    unit = _as_float(_as_bits(unit) | sign)
    squares = tl.zeros((GROUPS, 1), tl.float32)
    products, code_squares = tl.zeros(size.shape, tl.float32), tl.zeros(size.shape, tl.float32)
    for left in range(0, SIZE, RUN):
        col = left + tl.arange(0, RUN)[None, :]
        stored = tl.load(data_ptr + group[:, None] * SIZE + col, (group[:, None] < count) & (col < SIZE), other=0)
        level = _nearest(_to_float(stored, IN_MANTISSA, IN_BIAS) * unit[:, None])[:, None, :]
        if IS_INTEGER:
            code = _nearest(tl.minimum(tl.maximum(level * inverse[:, :, None], -8.0), 7.0))
        else:
            level = tl.abs(level)
            quotient = tl.minimum(level * inverse[:, :, None], 6.0)
            anchor = tl.maximum(quotient, 1.0) * 2.0**22
            code = quotient + anchor - anchor
        squares += tl.sum(level * level, 2)
        products += tl.sum(code * level, 2)
        code_squares += tl.sum(code * code, 2)
    along = squares - size * products
    cost = (along - size * (products - size * code_squares)) * squares + EMPHASIS * along * along
    best = tl.argmin(tl.where(cost < float("inf"), cost, float("inf")), 1, tie_break_left=True)
    chosen = tl.max(tl.where(trial[None, :] == best[:, None], _as_bits(scale), 0), 1)
    tl.store(peak_ptr + group, _as_float(chosen | sign), group < count)


@triton.jit
def unpack(
    packed_ptr,
    out_ptr,
    count,
    cols,
    FLIP: tl.constexpr,
    ALONG_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    start = tl.program_id(0).to(tl.int64) * WIDTH
    at = start + tl.arange(0, WIDTH)
    packed = tl.load(packed_ptr + at, at < count, other=0).to(tl.int32)
    low, high = (((packed & 15) ^ FLIP) - 8).to(tl.int8), ((((packed >> 4) & 15) ^ FLIP) - 8).to(tl.int8)
    if ALONG_ROWS:
        even_ptr = out_ptr + at + at // cols * cols
        tl.store(even_ptr, low, at < count)
        tl.store(even_ptr + cols, high, at < count)
    else:
        both = 2 * start + tl.arange(0, 2 * WIDTH)
        tl.store(out_ptr + both, tl.interleave(low, high), both < 2 * tl.cast(count, tl.int64))
