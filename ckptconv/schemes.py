"""The vocabulary of quantization: element types, block shapes and schemes, all as plain data."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import Literal, NamedTuple


class Element(NamedTuple):
    """A number type, described well enough for a kernel to decode and encode its bits."""

    dtype: str  # as safetensors spells it
    name: str  # as torch and ml_dtypes spell it
    bits: int
    mantissa_bits: int  # 0 for an integer
    bias: int
    max_code: int  # the bits of the largest finite value
    fnuz: bool = False  # the bits of -0 mean NaN

    @property
    def itemsize(self) -> int:
        """As kernels hold it. A 4-bit code takes a byte there, with its sign extended."""
        return max(self.bits // 8, 1)

    @property
    def is_code(self) -> bool:
        return self.bits <= 8

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits == 0

    @property
    def max_value(self) -> float:
        """The magnitude that a block's largest weight is scaled to: 448 for e4m3."""
        # -128..127 covers +-127.5 to within half a step, so no code is wasted.
        return self.max_code + 0.5 if self.is_integer else self.value(self.max_code)

    @property
    def overflow_value(self) -> float:
        """Half a step past the largest finite value: 464 for e4m3."""
        return self.max_value if self.is_integer else self.value(self.max_code + 0.5)

    @property
    def min_value(self) -> float:
        """The smallest value above zero."""
        return 1.0 if self.is_integer else math.ldexp(1, 1 - self.bias - self.mantissa_bits)

    def value(self, code: float) -> float:
        """The value of a positive, normal code."""
        exponent, fraction = divmod(code / (1 << self.mantissa_bits), 1)
        return math.ldexp(1 + fraction, int(exponent) - self.bias)


F32 = Element("F32", "float32", 32, 23, 127, 0x7F7FFFFF)
BF16 = Element("BF16", "bfloat16", 16, 7, 127, 0x7F7F)
F16 = Element("F16", "float16", 16, 10, 15, 0x7BFF)
E4M3 = Element("F8_E4M3", "float8_e4m3fn", 8, 3, 7, 0x7E)
E4M3FNUZ = Element("F8_E4M3FNUZ", "float8_e4m3fnuz", 8, 3, 8, 0x7F, fnuz=True)
E5M2 = Element("F8_E5M2", "float8_e5m2", 8, 2, 15, 0x7B)
E5M2FNUZ = Element("F8_E5M2FNUZ", "float8_e5m2fnuz", 8, 2, 16, 0x7F, fnuz=True)
INT8 = Element("I8", "int8", 8, 0, 0, 0x7F)
FP4 = Element("F4", "float4_e2m1fn", 4, 1, 1, 0x7)
INT4 = Element("I4", "int4", 4, 0, 0, 0x7)  # safetensors has no such dtype, so it is always packed into another
# bitsandbytes' codes pick entries of a table, from -1 to 1. Kernels are given those entries.
TABLES = {kind: F32._replace(name=name, max_code=0x3F800000) for kind, name in (("nf4", "nf4"), ("fp4", "bnb-fp4"))}

FLOATS = {element.dtype: element for element in (BF16, F16, F32)}
FP8 = {element.dtype: element for element in (E4M3, E4M3FNUZ, E5M2, E5M2FNUZ)}
CODES = FP8 | {INT8.dtype: INT8}
ELEMENTS = FLOATS | CODES


class Packing(NamedTuple):
    """How 4-bit codes lie in bytes: two to each, the even one in the low half."""

    along_rows: bool  # a byte holds two rows of one column, not two columns of one row
    offset: bool = False  # each is stored plus 8, and not as its own four bits


COLUMN_PAIRS = Packing(along_rows=False)
OFFSET_COLUMN_PAIRS = Packing(along_rows=False, offset=True)
ROW_PAIRS = Packing(along_rows=True)

WHOLE = 1 << 62  # a block side longer than any tensor's


class Block(NamedTuple):
    """The weights that share one scale. Blocks start at the top left corner; those on an edge may be short."""

    rows: int
    cols: int

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """The shape of the scales: 576x7168 weights in 128x128 blocks have 5x56."""
        return -(-rows // self.rows), -(-cols // self.cols)

    @property
    def transposed(self) -> Block:
        return Block(self.cols, self.rows)

    def __str__(self) -> str:
        return {PER_TENSOR: "per tensor", PER_ROW: "per row"}.get(self, f"{self.rows}x{self.cols}")


PER_TENSOR = Block(WHOLE, WHOLE)
PER_ROW = Block(1, WHOLE)
DEFAULT_BLOCK = Block(128, 128)
MX_BLOCK = Block(1, 32)
NV_BLOCK = Block(1, 16)

SMALLEST_SCALE = 2.0**-126  # no scale that we choose is a denormal

# Scale types that hold only an exponent: the byte b means 2^(b-127).
EXPONENT_DTYPES = ("F8_E8M0", "U8")

# "mix" keeps both a static and a dynamic way to quantize a layer's input; "float" leaves the input alone.
Activations = Literal["dynamic", "static", "mix", "float"]


class SecondScale(StrEnum):
    """What one more number for the whole matrix does to each block's scale."""

    MULTIPLIES = "multiplies"
    DIVIDES = "divides"


class Scheme(NamedTuple):
    """How a layer is quantized. Always `weight = (code - zero_point) * scale`."""

    element: Element
    block: Block
    scale_dtype: str = "F32"
    power_of_two: bool = False
    zero_point: bool = False
    activations: Activations = "dynamic"
    packing: Packing | None = None
    second_scale: SecondScale | None = None
    input_element: Element | None = None  # what inputs are quantized to, if that is not `element`

    def checked(self) -> Scheme:
        """Itself, unless its fields contradict each other, which is a bug in the dialect that made it."""
        if (self.element.bits < 8) != (self.packing is not None):
            raise ValueError(f"4-bit elements need a packing, and no others take one: {self}")
        return self

    @property
    def can_be_encoded(self) -> bool:
        """Whether the kernels write it. They read every scheme."""
        is_two_level = self.scale_dtype == E4M3.dtype
        if self.packing:
            return not self.zero_point and self.block.rows == 1 and is_two_level == bool(self.second_scale)
        return not (self.zero_point or self.second_scale or is_two_level)

    @property
    def unit(self) -> Block:
        """The weights that must be written together: a block, or the two rows that share their bytes."""
        return Block(2, self.block.cols) if self.packing and self.packing.along_rows else self.block

    @property
    def inputs_as(self) -> Element:
        return self.input_element or self.element

    @property
    def is_static(self) -> bool:
        return self.activations in ("static", "mix")

    @property
    def scale_rounding(self) -> tuple[int, float]:
        """How many low float32 bits a stored scale lacks, and the step that it moves in near zero, if that matters."""
        stored = ELEMENTS.get(self.scale_dtype, F32)
        kept = 0 if self.power_of_two or self.scale_dtype in EXPONENT_DTYPES else stored.mantissa_bits
        return F32.mantissa_bits - kept, stored.min_value if stored in (F16, E4M3) else 0.0
