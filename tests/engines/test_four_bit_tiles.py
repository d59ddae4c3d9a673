"""The sizes that 4-bit kernels take. The engines' own loaders raise on each of these, but for the NPU's last step."""

import build
import pytest
from build import write

from ckptconv import convert, verify


@pytest.mark.parametrize(
    ("to", "experts", "size", "engine", "gpu", "tp", "words"),
    [
        (
            "w4afp8",
            2,
            256,
            "vllm",
            "h100",
            2,
            "has 128 cols on each rank, and the kernel for w4afp8 takes multiples of 256",
        ),
        (
            "nvfp4a16",
            2,
            192,
            "sglang",
            "b200",
            2,
            "has 96 cols on each rank, and the kernel for nvfp4a16 takes multiples of 64",
        ),
        (
            "int4",
            0,
            448,
            "sglang",
            "a100",
            2,
            "has 224 cols on each rank, and the kernel for int4 takes multiples of 64",
        ),
        ("ascend-mxfp4", 0, 448, "vllm-ascend", "950", 2, "has 224 cols on each rank"),
    ],
)
def test_a_split_can_leave_a_rank_with_a_size_that_its_kernel_lacks(
    source, out, to, experts, size, engine, gpu, tp, words
):
    convert(write(source, *build.model(experts=experts, layers=1, size=size)), out, to)
    assert verify(out, engine=engine, gpu=gpu).ok
    found = verify(out, engine=engine, gpu=gpu, tp=tp).findings
    assert any(words in finding.message and finding.severity == "error" for finding in found)
