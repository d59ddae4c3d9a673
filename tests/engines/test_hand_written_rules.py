"""For each rule that is written by hand: a layer that breaks it, and a change after which that layer does not."""

from typing import NamedTuple

import build
import pytest
from build import L

from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.engines.cards import card_named
from ckptconv.engines.catalog import ENGINES
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.rules import CACHE_RULES, DERIVED_RULES, RULES
from ckptconv.engines.verdicts import check_formats
from ckptconv.formats.catalog import FORMATS
from ckptconv.formats.compressed_tensors import CompressedTensors as CT
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.formats.w4afp8 import W4afp8
from ckptconv.schemes import BF16, F32, Block
from ckptconv.storage.headers import Tensor

SCHEMES = {name: found.scheme_for(BF16) for name, found in FORMATS.items()} | {"float": None}
SCHEMES |= {
    "asymmetric": SCHEMES["w8a8"]._replace(zero_point=True),
    "awq": SCHEMES["int4"]._replace(zero_point=True),
    "w8a16": SCHEMES["w8a8"]._replace(activations="float"),
    "64x64": SCHEMES["fp8-block"]._replace(block=Block(64, 64)),
}
DOWN, EXPERT, STACK = "mlp.down_proj", "mlp.experts.0.down_proj", "mlp.experts.down_proj"
GATE_UP, QUERY, KEY = "mlp.gate_proj mlp.up_proj", "self_attn.q_proj", "self_attn.indexer.wk"
LLAMA4, V4 = {"model_type": "llama4", "head_dim": 128}, {"model_type": "deepseek_v4"}
MIMO = {"attention_projection_layout": "fused_qkv", "num_key_value_heads": 2}


class Model(NamedTuple):
    engine: str
    dialect: type
    format: str
    names: str = DOWN
    shape: tuple = (256, 256)
    gpu: str | None = None
    config: dict | None = None
    beside: tuple | None = None  # another layer's name and format
    settings: dict | None = None
    dtype: object = BF16
    scale: str = "weight_scale_inv"


def row(reason, model, **mended):
    return pytest.param(reason, model, model._replace(**mended), id=f"{model.engine}: {reason}")


def vllm(*fields, **more):
    return Model("vllm", *fields, **more)


def sglang(*fields, **more):
    return Model("sglang", *fields, **more)


def tokenspeed(*fields, **more):
    return Model("tokenspeed", *fields, **more)


def ascend(*fields, **more):
    return Model("vllm-ascend", *fields, **more)


def library(*fields, **more):
    return Model("transformers", *fields, **more)


BLOCK, CHANNEL, DYNAMIC = "fp8-block", "fp8-channel", "ascend-w8a8-dynamic"
ROWS = [
    row("symmetric weights only", vllm(CT, "asymmetric"), format="w8a8"),
    row("only if it has no zero points", sglang(CT, "awq", "self_attn.kv_b_proj"), format="int4"),
    row("INT4 experts only with no zero points", sglang(CT, "awq", EXPERT, gpu="mi300x"), gpu="h100"),
    row("head only under compressed-tensors", vllm(Fp8, BLOCK, "lm_head"), dialect=CT),
    row("experts with stacked biases", vllm(Fp8, BLOCK, "biased.experts.down_proj", (2, 256, 256)), names=STACK),
    row("not their block scales", vllm(CT, BLOCK, QUERY, config=LLAMA4), dialect=Fp8),
    row("and not their scales", sglang(CT, CHANNEL, QUERY, config=LLAMA4), format="fp8-tensor"),
    row(
        "a block covers several heads",
        vllm(Fp8, BLOCK, "query_key_value", config={"model_type": "bloom", "head_dim": 64}),
        config={"model_type": "bloom", "head_dim": 128},
    ),
    row(
        "fails on its one input scale",
        ascend(ModelSlim, "ascend-w8a8", "query_key_value", config={"model_type": "bloom"}),
        format=DYNAMIC,
    ),
    row("not all that is stored for each", ascend(ModelSlim, DYNAMIC, QUERY, config=LLAMA4), names=DOWN),
    row("no INT8 scale", vllm(CT, "w8a8", "attn.wo_a", config=V4), format=BLOCK),
    row("chunks of Q, K and V", vllm(CT, "w8a8", "self_attn.qkv_proj", config=MIMO), dialect=Fp8, format=BLOCK),
    row("only for NVIDIA's Hopper", vllm(W4afp8, "w4afp8", EXPERT, gpu="mi300x"), gpu="h100"),
    row("every routed expert for INT4", vllm(W4afp8, "float", EXPERT), format="w4afp8"),
    row(
        "INT4 experts only in a checkpoint", sglang(CT, "int4", EXPERT, beside=(QUERY, BLOCK)), beside=(QUERY, "float")
    ),
    row("drops the global scales", library(CT, "nvfp4a16", EXPERT), names=DOWN),
    row("tied head quantized", sglang(ModelOpt, "nvfp4", config={"model_type": "whisper"}), dialect=CT),
    row("would end past", vllm(Fp8, BLOCK, GATE_UP, (448, 256)), shape=(480, 256)),
    row("other blocks than 128x128", vllm(Fp8, "64x64"), format=BLOCK),
    row("expands only FP8 there", vllm(CT, "w8a8", KEY), format=BLOCK),
    row("so the fused scales are misplaced", vllm(Fp8, BLOCK, GATE_UP, (480, 256)), names="self_attn.gate_proj"),
    row("must be whole blocks", vllm(CT, BLOCK, "mlp.gate_up_proj", (960, 256)), shape=(1024, 256)),
    row("dynamic per-tensor inputs", vllm(CT, "fp8-tensor", EXPERT), format=CHANNEL),
    row("scales as 128x128 blocks", sglang(CT, CHANNEL, "attn.wo_a", config=V4), format=BLOCK),
    row("every layer for dynamic INT8", sglang(CT, "w8a8", EXPERT, beside=(QUERY, CHANNEL)), beside=(QUERY, "w8a8")),
    row("INT8 experts on a GPU only with a flag", sglang(CT, "w8a8", EXPERT), names=DOWN),
    row("expands this layer as it loads", sglang(CT, CHANNEL, KEY), format=BLOCK),
    row("drops the block scales", sglang(Fp8, BLOCK, STACK, (2, 256, 256), config=LLAMA4), config=None),
    row("no MXFP8 experts", sglang(CT, "mxfp8", EXPERT), names=DOWN),
    row("only one static INT8 input scale", sglang(CT, "w8a8-static", QUERY), names=DOWN),
    row("need sm_89 or later", sglang(CT, BLOCK, gpu="a100"), gpu="h100"),
    row("multiples of 64 rows", sglang(CT, CHANNEL, shape=(288, 256), gpu="a100"), gpu="h100"),
    row("with one scheme", sglang(CT, BLOCK, "self_attn.kv_b_proj", beside=(DOWN, "w8a8")), beside=None),
    row("only on NVIDIA GPUs", sglang(CT, "w8a8", gpu="mi300x"), gpu="a100"),
    row(
        "one more routed expert",
        sglang(Fp8, BLOCK, EXPERT, beside=("mlp.shared_experts.down_proj", "float")),
        beside=("mlp.shared_experts.down_proj", BLOCK),
    ),
    row("only dense, per-channel FP8", tokenspeed(CT, CHANNEL, EXPERT), names=DOWN),
    row("128x128 blocks, or MXFP8", tokenspeed(Fp8, "64x64", EXPERT), format=BLOCK),
    row("gfx950 and gfx1250 only", tokenspeed(Fp8, BLOCK, gpu="mi300x"), gpu="mi355x"),
    row("ignore the skip list", tokenspeed(CT, CHANNEL, beside=(QUERY, "float")), beside=None),
    row("compressed-tensors only with a flag", tokenspeed(CT, CHANNEL), dialect=Fp8, format=BLOCK),
    row("kv_b_proj unquantized", ascend(ModelSlim, DYNAMIC, "self_attn.kv_b_proj"), format="float"),
    row("only one by one", ascend(ModelSlim, DYNAMIC, STACK, (2, 256, 256)), names=EXPERT, shape=(256, 256)),
    row("symmetric and per channel", ascend(CT, BLOCK), format=CHANNEL),
    row("only W8A8, and FP8 only if dynamic", ascend(CT, "w8a16"), format="w8a8"),
    row("MIX experts", ascend(ModelSlim, "ascend-w8a8-mix", EXPERT), names=DOWN),
    row("experts must be dynamic", ascend(ModelSlim, "ascend-w8a8", EXPERT), format=DYNAMIC),
    row("an input offset", ascend(CT, "w8a8-static"), format="w8a8"),
    row("only in blocks", ascend(Fp8, "fp8-tensor"), format=BLOCK),
    row("a 310P", ascend(ModelSlim, "ascend-w8a16", gpu="310p"), gpu="910b"),
    row(
        "positive `group_size`",
        ascend(ModelSlim, "ascend-w4a8", settings={"group_size": 128}),
        settings={"group_size": 0},
    ),
    row(
        "scale_bias in slices",
        ascend(ModelSlim, "ascend-w4a8", "laurel.linear_right", config={"architectures": ["Gemma3nForCausalLM"]}),
        format=DYNAMIC,
    ),
    row("no `version`", ascend(ModelSlim, "ascend-w4a8"), settings={"version": "1.0.0"}),
    row("only an Ascend 950", ascend(CT, CHANNEL), gpu="950"),
    row(
        "no lm_head.weight",
        ascend(ModelSlim, "float", "embed_tokens", config={"tie_word_embeddings": True}),
        settings={"lm_head.weight": "FLOAT"},
    ),
    row("config of mixed precision", ascend(CT, "mxfp8", gpu="950"), beside=(QUERY, "w8a8")),
    row("block size from the shapes", library(Fp8, BLOCK, shape=(576, 256)), gpu="h100"),
    row("ignores the scales of stacked experts", library(Fp8, BLOCK, STACK, (2, 256, 256)), gpu="h100"),
    row("no FP8 form", library(Fp8, BLOCK, STACK, (2, 256, 256), "h100", LLAMA4), config=None),
    row(
        "fused gate and up are misplaced",
        library(Fp8, BLOCK, "mlp.experts.0.gate_proj mlp.experts.0.up_proj", (192, 256), "h100"),
        shape=(256, 256),
    ),
    row("drops a scale named weight_scale", library(Fp8, BLOCK, scale="weight_scale"), scale="weight_scale_inv"),
    row("do not divide the columns", library(CT, BLOCK, shape=(256, 320)), shape=(320, 256)),
    row("unquantized experts beside", library(CT, "w8a8", beside=(EXPERT, "float")), format=CHANNEL),
    row("only per-channel or per-tensor FP8", library(CT, "w8a8", EXPERT), format=CHANNEL),
    row("only in a BF16 model", library(CT, "mxfp8", dtype=F32), dtype=BF16),
    row("renames this model's linears", library(CT, "w8a8", config={"model_type": "swin"}), config=None),
    row("by the first scheme", library(CT, "mxfp8", beside=(QUERY, CHANNEL)), beside=None),
    row("only stacked", library(Fp8, "float", EXPERT, config={"model_type": "llama4_text"}), config=None),
]


def messages(folder, model):
    def layer(name, format):
        parts = {"weight": Tensor(f"{L}.{name}.weight", "BF16", model.shape)}
        parts["scale"] = Tensor(f"{L}.{name}.{model.scale}", "F32", (2, 2))
        return Layer(f"{L}.{name}", parts, model.shape, SCHEMES[format])

    config = {"architectures": ["UnseenForCausalLM"]} | (model.config or {})
    origin = open_checkpoint(build.write(folder, {f"{L}.biased.experts.down_proj_bias": build.random(2, 8)}, config))
    layers = [layer(name, model.format) for name in model.names.split()]
    layers += [layer(*model.beside)] if model.beside else []
    card = model.gpu and card_named(model.gpu)
    deployment = Deployment(origin, model.dialect, model.dtype, model.settings or {}, layers, lambda _: False, card)
    return " ".join(verdict.message for verdict in check_formats(deployment, ENGINES[model.engine]))


@pytest.mark.parametrize(("reason", "broken", "mended"), ROWS)
def test_a_rule_tells_the_two_apart(source, reason, broken, mended):
    assert reason in messages(source, broken)
    assert reason not in messages(source, mended)


def test_every_rule_has_a_row():
    tested = [each.values[0] for each in ROWS]
    written = [rule.reason for rule in RULES if rule not in (*DERIVED_RULES, *CACHE_RULES)]  # see test_cache_rules.py
    assert [reason for reason in written if not any(words in reason for words in tested)] == []
