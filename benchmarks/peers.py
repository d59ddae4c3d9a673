"""The same conversions by compressed-tensors and llm-compressor, each as a command."""

import sys

from benchmarks.timing import python

WORKERS = 2
PRESETS = {"fp8-block": "FP8_BLOCK", "fp8-channel": "FP8_DYNAMIC", "w8a8": "W8A8", "mxfp8": "MXFP8"}
_FROM_FP8 = 'FP8BlockDequantizer(targets=["re:.*_proj(_with_mqa)?$"])'
_FROM_COMPRESSED = "CompressedTensorsDequantizer(sys.argv[1])"
_IMPORTS = "import sys; from compressed_tensors.entrypoints.convert import *"
_IGNORED = ["lm_head", "re:.*embed.*", r"re:.*\.gate$"]


def peer_command(source, output, kind, target, llm_compressor):
    """None where neither tool does the job. `llm_compressor` is a Python that has it."""
    converter = {"fp8": _FROM_FP8, "w8a8": _FROM_COMPRESSED, "mxfp8": _FROM_COMPRESSED, "bf16": "None"}.get(kind)
    options = f"converter={converter}, max_workers={WORKERS}"
    if converter and target == "bf16":
        call = f"convert_checkpoint(*sys.argv[1:], {options})"
        return python(f"{_IMPORTS}; {call}", source, output, interpreter=sys.executable)
    if converter and target in PRESETS and llm_compressor:
        call = f"model_free_ptq(*sys.argv[1:], ignore={_IGNORED}, device='cpu', {options})"
        code = f"{_IMPORTS}; from llmcompressor import model_free_ptq; {call}"
        return python(code, source, output, PRESETS[target], interpreter=llm_compressor)
    return None
