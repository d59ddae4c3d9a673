"""Elements, schemes and the table of formats."""

import pytest

from ckptconv.formats.catalog import Format
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.schemes import COLUMN_PAIRS, DEFAULT_BLOCK, E4M3, FP4, INT4, INT8, MX_BLOCK, PER_ROW, Scheme, SecondScale


def test_four_bit_elements_have_their_own_ranges():
    assert [FP4.min_value, *map(FP4.value, range(2, FP4.max_code + 1))] == [0.5, 1, 1.5, 2, 3, 4, 6]
    assert (INT4.max_value, INT4.is_integer, FP4.overflow_value) == (7.5, True, 7)


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(FP4, DEFAULT_BLOCK, "U8", power_of_two=True, packing=COLUMN_PAIRS),
        Scheme(INT8, PER_ROW, zero_point=True),
        Scheme(E4M3, MX_BLOCK, second_scale=SecondScale.DIVIDES),
    ],
)
def test_a_format_that_no_kernel_writes_cannot_be_added(scheme):
    with pytest.raises(NotImplementedError):
        Format(scheme, (CompressedTensors,))


@pytest.mark.parametrize("scheme", [Scheme(FP4, MX_BLOCK), Scheme(E4M3, MX_BLOCK, packing=COLUMN_PAIRS)])
def test_a_packing_goes_with_four_bits_alone(scheme):
    with pytest.raises(ValueError, match="packing"):
        Format(scheme, (CompressedTensors,))
