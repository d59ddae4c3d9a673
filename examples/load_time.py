"""Dequantize an FP8 checkpoint while an engine loads it:  python load_time.py model-fp8/"""

import json
import sys
from pathlib import Path

from safetensors import safe_open

import ckptconv


def weights_iterator(folder):
    """Stands for the engine's own iterator."""
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys())


folder = Path(sys.argv[1])
block = json.loads((folder / "config.json").read_text())["quantization_config"].get("weight_block_size")
for name, tensor in ckptconv.dequantize_stream(weights_iterator(folder), block=block):
    print(name, tensor.dtype, tuple(tensor.shape))
