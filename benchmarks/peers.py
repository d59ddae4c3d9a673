"""The same conversions by compressed-tensors and llm-compressor, each as a command."""

import sys
from importlib.util import find_spec

from benchmarks.timing import python

WORKERS = 2
PLAIN = "memoryless_minmax"  # left to itself, llm-compressor searches the scales of FP4
MSE = {"observer": "memoryless_mse"}
PRESETS = {"fp8-block": "FP8_BLOCK", "fp8-channel": "FP8_DYNAMIC", "w8a8": "W8A8", "mxfp8": "MXFP8"}
FOUR_BIT_PRESETS = {"int4": "W4A16", "nvfp4a16": "NVFP4A16", "mxfp4": "MXFP4A16"}
_SCHEME = """
from compressed_tensors.quantization import preset_name_to_scheme
scheme = preset_name_to_scheme(sys.argv[3], ["Linear"])
scheme.weights = scheme.weights.model_copy(update={})
"""
_FROM_FP8 = 'FP8BlockDequantizer(targets=["re:.*_proj(_with_mqa)?$"])'
_FROM_COMPRESSED = "CompressedTensorsDequantizer(sys.argv[1])"
_IMPORTS = "import sys; from compressed_tensors.entrypoints.convert import *"
_IGNORED = ["lm_head", "re:.*embed.*", r"re:.*\.(gate|router\.layer)$"]


def peer_command(source, output, kind, target, llm_compressor, observer=PLAIN, **weights):
    """None where no installed tool does the job. `llm_compressor` is a Python that has it; `weights` change its preset.

    With no `observer`, the peer chooses scales in its default way.
    """
    weights |= {"observer": observer} if observer else {}
    converter = {"fp8": _FROM_FP8, "w8a8": _FROM_COMPRESSED, "mxfp8": _FROM_COMPRESSED, "bf16": "None"}.get(kind)
    options = f"converter={converter}, max_workers={WORKERS}"
    if converter and target == "bf16" and find_spec("compressed_tensors"):
        call = f"convert_checkpoint(*sys.argv[1:], {options})"
        return python(f"{_IMPORTS}; {call}", source, output, interpreter=sys.executable)
    if converter and llm_compressor and (preset := (PRESETS | FOUR_BIT_PRESETS).get(target)):
        call = f"model_free_ptq(*sys.argv[1:3], scheme, ignore={_IGNORED}, device='cpu', {options})"
        code = f"{_IMPORTS}; from llmcompressor import model_free_ptq{_SCHEME.format(weights)}{call}"
        return python(code, source, output, preset, interpreter=llm_compressor)
    return None
