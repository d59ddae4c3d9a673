"""Compile every kernel for a GPU that is not here, with the very constants that the launchers choose."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from ckptconv.formats.catalog import FORMATS
from ckptconv.kernels import gpu, gpu_tiles
from ckptconv.kernels.interface import Grid
from ckptconv.kernels.search import search_for
from ckptconv.schemes import BF16, CODES, COLUMN_PAIRS, DEFAULT_BLOCK, F16, F32, INT8, ROW_PAIRS
from ckptconv.tensors.torch_types import TORCH_BITS

POINTERS = {torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32", torch.float32: "*fp32"}
backend, architecture, warp = sys.argv[1:]
target = GPUTarget(backend, int(architecture) if architecture.isdecimal() else architecture, int(warp))


def compile_instead(kernel, _, *args, **constants):
    options = {"num_warps": constants.pop("num_warps", 4), "enable_fp_fusion": False}
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    for name, value in zip(kernel.arg_names, args, strict=False):
        if value is None:
            constants[name] = None
        else:
            signature[name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target=target, options=options)
    assert compiled.asm["cubin" if backend == "cuda" else "hsaco"]
    if backend == "cuda":
        assert not any(word in compiled.asm["ptx"] for word in (".ftz", "div.full", "div.approx", "e4m3"))
    else:
        assert "float_denorm_mode_32 3" in compiled.asm["amdgcn"]
    print(kernel.__name__)


def zeros(element):
    return torch.zeros(256, 512, dtype=TORCH_BITS[element.itemsize])


gpu.launch = compile_instead
# Host memory would get the interpreter's tile, which takes minutes to compile.
gpu_tiles.groups_to_search = lambda size, tile=gpu_tiles.groups_to_search, **_: tile(size, is_interpreted=False)
device, scales = gpu.Gpu(torch.device("cpu")), torch.ones(2, 4)
for element, wide in zip(CODES.values(), (BF16, F16, F32, BF16, BF16), strict=True):
    device.decode(
        zeros(element), element, Grid(scales, DEFAULT_BLOCK, 0, scales if element == INT8 else None), zeros(wide), wide
    )
for name, wide in (("fp8-block", BF16), ("w8a8", F16), ("mxfp8", F32), ("fp8-tensor", BF16)):
    device.quantize(zeros(wide), wide, FORMATS[name].scheme_for(wide), zeros(INT8))
for packing in (COLUMN_PAIRS, ROW_PAIRS):
    device.unpack(zeros(INT8), packing, zeros(INT8))
for name, wide in (("int4", F16), ("nvfp4", BF16), ("mxfp4", F32), ("ascend-w4a8", BF16)):
    scheme = FORMATS[name].scheme_for(wide)
    peaks = device.peaks(zeros(wide), wide, scheme.block, side=-1)
    device.search(zeros(wide).view(peaks.numel(), -1), wide, search_for(scheme), peaks, 1.0)
    device.encode(zeros(wide), wide, Grid(peaks, scheme.block), zeros(INT8), scheme.element)
    device.decode(zeros(INT8), scheme.element, Grid(peaks, scheme.block), zeros(wide), wide)
