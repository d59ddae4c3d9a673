"""Synthetic checkpoints to time: Gaussian weights, written a piece at a time."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import torch

from ckptconv.storage.files import LocalFile
from ckptconv.storage.headers import Tensor, lay_out, read_header

FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
_POOL_ELEMENTS = (1 << 22) + 4099  # repeats off any block's beat


@functools.cache
def _pools():
    normal = torch.randn(_POOL_ELEMENTS, generator=torch.Generator().manual_seed(0))
    tensors = {
        "BF16": (normal * 0.02).bfloat16(),
        "F32": normal.abs() * 1e-5 + 1.5e-4,
        "F8_E4M3": (normal * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "F8_E8M0": (normal.sign() + 118).to(torch.uint8),
        "U8": (normal.sign() + 118).to(torch.uint8),
        "I8": (normal * 30).clamp(-127, 127).to(torch.int8),
        "I32": normal.view(torch.int32),
    }
    return {dtype: tensor.view(torch.uint8).numpy() for dtype, tensor in tensors.items()}


def write(folder, tensors, config, shard_bytes=1 << 30, *, sparse=False):
    """`sparse` leaves the weights as holes, and only writes their scales."""
    folder = Path(folder)
    folder.mkdir(parents=True)
    shards, size = [[]], 0
    for tensor in tensors:
        if size + tensor.nbytes > shard_bytes and shards[-1] and "scale" not in tensor.name:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.nbytes
    pools, weight_map = _pools(), {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        header, offsets, total = lay_out(shard, {"format": "pt"})
        with open(folder / name, "wb") as file:
            file.write(header)
            file.truncate(total)
            for tensor in (tensor for tensor in shard if not sparse or tensor.name.endswith("_scale_inv")):
                pool = pools[tensor.dtype]
                file.seek(offsets[tensor.name])
                for start in range(0, tensor.nbytes, len(pool)):
                    file.write(np.ascontiguousarray(pool[: tensor.nbytes - start]))
            file.flush()
            os.fsync(file.fileno())
        weight_map |= dict.fromkeys(offsets, name)
    index = {"metadata": {"total_size": sum(t.nbytes for shard in shards for t in shard)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    return folder


def tune_lightly(folder):
    """Move half of a BF16 checkpoint's weights by their last bit, in place."""
    nudges = np.random.default_rng(0).integers(2, size=_POOL_ELEMENTS, dtype=np.int16)
    for path in Path(folder).glob("*.safetensors"):
        weights = np.memmap(path, np.int16, "r+", read_header(LocalFile.at(path)).tensors[0].offset)
        for start in range(0, len(weights), len(nudges)):
            weights[start : start + len(nudges)] ^= nudges[: len(weights) - start]
        weights.flush()


def linear(name, shape, fp8):
    weight, scale = (f"{name}.weight", f"{name}.weight_scale_inv") if len(shape) == 2 else (name, f"{name}_scale_inv")
    if not fp8:
        return [Tensor(weight, "BF16", shape)]
    grid = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    return [Tensor(weight, "F8_E4M3", shape), Tensor(scale, "F32", grid)]


def deepseek(folder, *, fp8, dense_layers=1, moe_layers=2, experts=32, vocabulary=8192, **options):
    """DeepSeek-V3's matrices, with fewer layers, experts and tokens. The defaults make 4 GB as FP8."""
    hidden = 7168
    attention = {
        "q_a_proj": (1536, hidden),
        "q_b_proj": (24576, 1536),
        "kv_a_proj_with_mqa": (576, hidden),
        "kv_b_proj": (32768, 512),
        "o_proj": (hidden, 16384),
    }
    norms = {"input": hidden, "post_attention": hidden, "self_attn.q_a": 1536, "self_attn.kv_a": 512}

    def mlp(prefix, size):
        shapes = {"gate_proj": (size, hidden), "up_proj": (size, hidden), "down_proj": (hidden, size)}
        return [tensor for leaf, shape in shapes.items() for tensor in linear(f"{prefix}.{leaf}", shape, fp8)]

    tensors = [Tensor("model.embed_tokens.weight", "BF16", (vocabulary, hidden))]
    for number in range(dense_layers + moe_layers):
        layer = f"model.layers.{number}"
        tensors += [Tensor(f"{layer}.{norm}_layernorm.weight", "BF16", (size,)) for norm, size in norms.items()]
        tensors += [t for leaf, shape in attention.items() for t in linear(f"{layer}.self_attn.{leaf}", shape, fp8)]
        if number < dense_layers:
            tensors += mlp(f"{layer}.mlp", 18432)
            continue
        tensors.append(Tensor(f"{layer}.mlp.gate.weight", "BF16", (experts, hidden)))
        tensors.append(Tensor(f"{layer}.mlp.gate.e_score_correction_bias", "F32", (experts,)))
        for expert in ("shared_experts", *(f"experts.{expert}" for expert in range(experts))):
            tensors += mlp(f"{layer}.mlp.{expert}", 2048)
    tensors += [Tensor("model.norm.weight", "BF16", (hidden,)), Tensor("lm_head.weight", "BF16", (vocabulary, hidden))]
    config = {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": dense_layers + moe_layers,
        "first_k_dense_replace": dense_layers,
        "n_routed_experts": experts,
        "num_attention_heads": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "vocab_size": vocabulary,
    }
    return write(folder, tensors, config | ({"quantization_config": FP8_CONFIG} if fp8 else {}), **options)


def full_deepseek_headers(folder):
    """The real release's 90,000 tensors in 163 shards, as sparse files."""
    sizes = {"dense_layers": 3, "moe_layers": 58, "experts": 256, "vocabulary": 129280}
    return deepseek(folder, fp8=True, shard_bytes=4_145_000_000, sparse=True, **sizes)


def repeated(folder, shape, count, *, fp8, leaf="mlp.down_proj", config=None, **options):
    tensors = [tensor for number in range(count) for tensor in linear(f"model.layers.{number}.{leaf}", shape, fp8)]
    return write(folder, tensors, (config or {}) | ({"quantization_config": FP8_CONFIG} if fp8 else {}), **options)
