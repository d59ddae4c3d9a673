"""`make fuzz`: whatever the bytes of any file that is parsed, the result is a plan or our own error."""

import functools
import json
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

JSON_KINDS = ("header", "index", "config", "description", "adapter")
KINDS = (*JSON_KINDS, "recipe", "state dict", "dcp")


class Memory(NamedTuple):
    label: str
    data: bytes
    read_ahead = 0

    @property
    def size(self):
        return len(self.data)

    def open(self):
        return self

    def read_into(self, offset, buffer):
        view = memoryview(buffer).cast("B")
        view[:] = self.data[offset : offset + len(view)]

    def checked(self, chunks):
        return chunks

    def confirm(self):
        pass

    def close(self):
        pass


def framed(header, data=48):
    return len(header).to_bytes(8, "little") + header + bytes(data)


LINEAR = "model.layers.0.mlp.experts.0.up_proj"
ENTRIES = {
    f"{LINEAR}.weight_scale": {"dtype": "F32", "shape": [4, 1], "data_offsets": [0, 16]},
    f"{LINEAR}.weight": {"dtype": "F8_E4M3", "shape": [4, 8], "data_offsets": [16, 48]},
}
UPDATE = {
    f"base_model.model.{LINEAR}.lora_A.weight": {"dtype": "BF16", "shape": [2, 8], "data_offsets": [0, 32]},
    f"base_model.model.{LINEAR}.lora_B.weight": {"dtype": "BF16", "shape": [4, 2], "data_offsets": [32, 48]},
}
GROUP = {
    "targets": ["Linear", "re:.*"],
    "weights": {"type": "float", "num_bits": 8, "strategy": "channel", "group_size": 4},
    "input_activations": {"dynamic": True},
}
SIZES = {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "num_experts": 1,
    "vocab_size": 4,
    "dtype": "bfloat16",
}
SEEDS = {
    "header": [ENTRIES | {"__metadata__": {"a": "b"}}],
    "index": [{"metadata": {"total_size": 48}, "weight_map": dict.fromkeys(ENTRIES, "model.safetensors")}],
    "config": [
        SIZES
        | {
            "quantization_config": {
                "quant_method": "fp8",
                "weight_block_size": [1, 8],
                "ignored_layers": ["a*"],
                "activation_scheme": "static",
            }
        },
        {
            "text_config": SIZES
            | {
                "quantization_config": {
                    "quant_method": "compressed-tensors",
                    "config_groups": {"g": GROUP},
                    "ignore": ["x"],
                }
            }
        },
        SIZES
        | {
            "kv_lora_rank": 128,
            "index_head_dim": 128,
            "indexer_types": ["full"],
            "layer_types": ["full_attention"],
            "quantization_config": {"quant_algo": "FP8"},
        },
    ],
    "description": [dict.fromkeys(ENTRIES, "W8A8_MXFP8") | {"optional": {}, "metadata": {}, "group_size": 32}],
    "adapter": [
        {
            "peft_type": "LORA",
            "peft_version": "0.19.0",
            "r": 2,
            "lora_alpha": 4,
            "rank_pattern": {"x": 1},
            "alpha_pattern": {"up_proj": 2},
            "init_lora_weights": True,
            "modules_to_save": ["x"],
            "base_model_name_or_path": "org/name",
        }
    ],
    "recipe": [
        (
            'version = 1\nto = "fp8-block"\nblock = [64, 64]\nexperts = '
            '"split"\nkeep = ["*.x"]\n[rules]\n"*.up_proj" = "fp8-block"\n'
        )
    ],
}


@functools.cache
def saved_by_torch():
    """The files of a state dict, and of a DCP folder."""
    import torch
    import torch.distributed.checkpoint as dcp

    tensors = {"model": {f"{LINEAR}.weight": torch.ones(8, 4).T}}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        dcp.save(tensors, checkpoint_id=folder)
        distributed = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
        torch.save(tensors, path := Path(folder, "pytorch_model.bin"))
        return {"state dict": {path.name: path.read_bytes()}, "dcp": distributed}


def seeds(kind):
    if kind not in SEEDS:
        return list(saved_by_torch()[kind].values())[:1]
    return [(seed if isinstance(seed, str) else json.dumps(seed)).encode() for seed in SEEDS[kind]]


def check(kind, data):
    import safetensors

    from ckptconv.checkpoint.opening import examine
    from ckptconv.engines.catalog import VLLM
    from ckptconv.engines.deployment import Deployment
    from ckptconv.engines.kv_cache import kv_cache
    from ckptconv.engines.rank import rank_of
    from ckptconv.errors import CkptconvError, raise_if_any
    from ckptconv.model.parallel import Parallel
    from ckptconv.planning.planner import Request, make_plan
    from ckptconv.planning.recipe import Recipe, parse_recipe
    from ckptconv.storage.files import Folder
    from ckptconv.storage.headers import read_header
    from ckptconv.tuning.merging import merged
    from ckptconv.verification.structure import check_structure

    names = {
        "index": "model.safetensors.index.json",
        "config": "config.json",
        "description": "quant_model_description.json",
    }
    contents = {"model.safetensors": framed(data if kind == "header" else seeds("header")[0])} | (
        {names[kind]: data} if kind in names else {}
    )
    if kind not in SEEDS:
        contents = saved_by_torch()[kind] | {next(iter(saved_by_torch()[kind])): data}
    files = {name: Memory(name, content) for name, content in contents.items()}
    with suppress(CkptconvError):
        if kind == "header":
            read_header(files["model.safetensors"])
            safetensors.deserialize(contents["model.safetensors"])  # we accept nothing that it rejects
        recipe = parse_recipe(data, "recipe") if kind == "recipe" else Recipe("w8a8")
        checkpoint = examine(Folder("fuzz", files))
        kv_cache(checkpoint.config, VLLM, "fp8", 2)
        rank_of(Deployment.of(checkpoint), VLLM, Parallel(2, 1))
        for fault in check_structure(checkpoint):
            assert fault.hint
        raise_if_any(checkpoint.faults + checkpoint.obstacles)
        if kind == "adapter":
            adapter = {"adapter_config.json": data, "adapter_model.safetensors": framed(json.dumps(UPDATE).encode())}
            checkpoint = merged(checkpoint, Folder("adapter", {name: Memory(name, it) for name, it in adapter.items()}))
        make_plan(checkpoint, Request(recipe))


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["ckptconv"]):
        check("header", b"")
    with tempfile.TemporaryDirectory() as corpus:
        for number, name in enumerate(KINDS):
            for at, seed in enumerate(seeds(name)):
                Path(corpus, f"{name}{at}").write_bytes(bytes([number]) + seed)
        arguments = [*sys.argv, "-timeout=5", "-rss_limit_mb=2000", "-max_len=4000", corpus]
        atheris.Setup(arguments, lambda data: check(KINDS[data[0] % len(KINDS)], data[1:]) if data else None)
        atheris.Fuzz()
