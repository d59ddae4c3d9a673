"""Small checkpoints, written and read with the safetensors library."""

import json
import os
from pathlib import Path

import oracle
import pytest
import torch
from oracle import E4M3
from safetensors.torch import load_file, save_file

import ckptconv

L = "model.layers.0"
P = f"{L}.mlp.down_proj"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TILES = torch.tensor([[0.5, 1], [2, 4]])
# Root ignores permissions unless it gives these up.
AS_USER = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", "--inh-caps=-all"] * (os.getuid() == 0)


def fill(folder, names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write(folder, tensors, config=None, *, shards=1, quantization=None):
    """`shards` is a count, or each shard's names."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.safetensors*"):
        old.unlink()
    groups = [list(tensors)[at::shards] for at in range(shards)] if isinstance(shards, int) else shards
    weight_map = {}
    for number, names in enumerate(groups, 1):
        file = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        save_file({name: tensors[name].contiguous().clone() for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    if len(groups) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(
        json.dumps((config or {}) | ({"quantization_config": quantization} if quantization else {}))
    )
    return folder


def read(folder):
    return {
        name: tensor.clone()
        for file in sorted(Path(folder).glob("*.safetensors"))
        for name, tensor in load_file(file).items()
    }


def layout_of(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read(folder).items()}


def read_json(folder, name="config.json"):
    return json.loads((Path(folder) / name).read_text())


def edit_json(folder, name, change):
    value = read_json(folder, name)
    change(value)
    (Path(folder) / name).write_text(json.dumps(value))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def published(folder):
    """Its files, less those of a run that has not ended."""
    return {name: data for name, data in files(folder).items() if "ckptconv-partial" not in name}


def ones(*shape):
    return torch.ones(shape).to(E4M3)


def base(**replaced):
    """One FP8 layer of ones, whose four tiles are 0.5, 1, 2 and 4."""
    parts = {"weight": ones(256, 256), "weight_scale_inv": TILES.clone()} | replaced
    return {f"{P}.{suffix}": tensor for suffix, tensor in parts.items() if tensor is not None}


def tiles(rows=256, cols=256):
    return TILES.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols].bfloat16()


def random(*shape, seed=0, dtype=torch.bfloat16):
    """Weights whose rows and columns differ in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = [torch.rand(side, generator=generator) + 0.5 for side in ((*shape[:-1], 1), shape[-1:])]
    return (torch.randn(shape, generator=generator) * 0.02 * sizes[0] * sizes[1]).to(dtype)


def model(*, experts=0, hidden=256, size=384, layers=2, bias=False, dtype=torch.bfloat16):
    """The tensors and config of a small Qwen2 or Qwen3-MoE."""
    shapes = {"model.embed_tokens.weight": (96, hidden), "lm_head.weight": (96, hidden), "model.norm.weight": (hidden,)}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.{norm}_layernorm.weight": (hidden,) for norm in ("input", "post_attention")}
        for leaf, rows in (("q", hidden), ("k", hidden // 2), ("v", hidden // 2), ("o", hidden)):
            shapes[f"{layer}.self_attn.{leaf}_proj.weight"] = (rows, hidden)
            if bias and leaf != "o":
                shapes[f"{layer}.self_attn.{leaf}_proj.bias"] = (rows,)
        for mlp in [f"{layer}.mlp.experts.{number}" for number in range(experts)] or [f"{layer}.mlp"]:
            shapes |= {f"{mlp}.{leaf}_proj.weight": (size, hidden) for leaf in ("gate", "up")}
            shapes[f"{mlp}.down_proj.weight"] = (hidden, size)
        if experts:
            shapes |= {f"{layer}.mlp.gate.weight": (experts, hidden)} | {
                f"{layer}.self_attn.{leaf}_norm.weight": (hidden // 4,) for leaf in "qk"
            }
    tensors = {name: random(*shape, seed=seed, dtype=dtype) for seed, (name, shape) in enumerate(shapes.items())}
    tensors |= {name: 1 + 8 * tensor for name, tensor in tensors.items() if "norm" in name}
    kind = "qwen3_moe" if experts else "qwen2" if bias else "llama"
    config = {
        "model_type": kind,
        "architectures": [{"qwen3_moe": "Qwen3Moe", "qwen2": "Qwen2", "llama": "Llama"}[kind] + "ForCausalLM"],
        "dtype": str(dtype).removeprefix("torch."),
        "hidden_size": hidden,
        "intermediate_size": size,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 96,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    return tensors, config | (
        {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": size} if experts else {}
    )


def as_fp8(tensors):
    """A block-FP8 release of float tensors, made by the oracle."""
    release = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            release[f"{name}_scale_inv"] = scale = oracle.scales(tensor, "fp8-block")
            tensor = oracle.encode(tensor, scale, (128, 128))
        release[name] = tensor
    return release


def as_float(release, dtype=torch.bfloat16):
    weights = {name: tensor for name, tensor in release.items() if not name.endswith("_scale_inv")}
    return {
        name: oracle.dequantize(t, release[f"{name}_scale_inv"], dtype=dtype) if t.dtype == E4M3 else t
        for name, t in weights.items()
    }


def refused(source, out, *words, to="bf16", **options):
    """Assert a refusal that names every word, leaves the source alone and nothing beside the output."""
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    before, neighbours = files(folder), set(Path(out).parent.iterdir())
    with pytest.raises(ckptconv.CkptconvError) as caught:
        ckptconv.convert(source, out, to, **options)
    for word in words:
        assert word in str(caught.value), caught.value
    assert all(fault.hint for fault in caught.value.faults)
    assert files(folder) == before
    assert set(Path(out).parent.iterdir()) == neighbours
    return caught.value


def cli(*arguments, code=0, environment=None):
    from typer.testing import CliRunner

    from ckptconv.cli.main import app

    result = CliRunner().invoke(
        app, list(map(str, arguments)), env=environment, catch_exceptions=False, prog_name="ckptconv"
    )
    assert result.exit_code == code, result.output
    return result


def with_tokenizer(folder, tokens=700):
    """Add a tokenizer whose token n is the character 33 + n, and return a text of those."""
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.BPE({chr(33 + number): number for number in range(94)}, []))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    words = torch.randint(94, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    (text := folder.with_name("text.txt")).write_text("".join(chr(33 + number) for number in words))
    return text


def rewrite(folder, change):
    """Edit a checkpoint's tensors in place, keeping its file names and a true index."""
    tensors, (first, *rest) = read(folder), sorted(Path(folder).glob("*.safetensors"))
    change(tensors)
    for shard in rest:
        shard.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, first)
    for index in Path(folder).glob("*.index.json"):
        index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, first.name)}))
