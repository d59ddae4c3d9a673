"""Will it load there? One layer at the sizes of real releases, as sparse files."""

import build
import pytest

from benchmarks import checkpoints
from ckptconv import convert, inspect, verify
from ckptconv.storage.headers import Tensor

L = build.L
PASS, REFUSED, CAVEAT, SLOW = "pass", "engine-format", "engine-caveat", "engine-fallback"
UNEVEN, CUTS, REFINES = "engine-parallel", "split-cuts-block", "split-refines-block"


def release(folder, hidden, heads, kv_heads, size, experts=0, extra=()):
    shapes = {
        "q": (heads * 128, hidden),
        "k": (kv_heads * 128, hidden),
        "v": (kv_heads * 128, hidden),
        "o": (hidden, heads * 128),
    }
    shapes = {f"self_attn.{leaf}_proj": shape for leaf, shape in shapes.items()}
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        shapes |= {
            f"{mlp}.gate_proj": (size, hidden),
            f"{mlp}.up_proj": (size, hidden),
            f"{mlp}.down_proj": (hidden, size),
        }
    config = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "num_hidden_layers": 1,
    }
    config |= {"num_experts": experts, "moe_intermediate_size": size, "quantization_config": checkpoints.FP8_CONFIG}
    tensors = [tensor for leaf, shape in shapes.items() for tensor in checkpoints.linear(f"{L}.{leaf}", shape, True)]
    return checkpoints.write(folder, [*tensors, *extra], config, sparse=True)


MODELS = {
    "Qwen3-32B": lambda folder: release(folder, 5120, 64, 8, 25600),
    "Qwen3-30B-A3B": lambda folder: release(folder, 2048, 32, 4, 768, 16),
    "DeepSeek-V3": lambda folder: checkpoints.deepseek(folder, fp8=True, moe_layers=1, sparse=True),
    "384 wide": lambda folder: release(folder, 256, 2, 2, 384, 2),
}


def verdict(folder, **options):
    """The codes of its errors and warnings."""
    findings = verify(folder, headers_only=True, **options).findings
    return "+".join(sorted({finding.code for finding in findings if finding.severity != "info"})) or PASS


@pytest.mark.parametrize(
    ("model", "tp", "ep", "verdicts"),
    [
        ("Qwen3-32B", 8, 1, [PASS] * 3),
        ("Qwen3-32B", 16, 1, [CUTS] * 3),
        ("Qwen3-32B", 3, 1, [UNEVEN] * 3),
        ("DeepSeek-V3", 16, 1, [PASS] * 3),
        ("DeepSeek-V3", 32, 1, [f"{CUTS}+{REFINES}", f"{CUTS}+{REFINES}", CUTS]),
        ("Qwen3-30B-A3B", 2, 1, [PASS] * 3),
        ("Qwen3-30B-A3B", 4, 1, [REFINES, REFINES, CUTS]),
        ("Qwen3-30B-A3B", 8, 1, [REFINES, REFINES, CUTS]),
        ("Qwen3-30B-A3B", 16, 1, [CUTS] * 3),
        ("Qwen3-30B-A3B", 8, 8, [PASS] * 3),
        ("Qwen3-30B-A3B", 8, 4, [UNEVEN, PASS, UNEVEN]),
        ("384 wide", 2, 1, [REFINES, REFINES, CUTS]),
    ],
)
def test_splits(source, model, tp, ep, verdicts):
    MODELS[model](source)
    assert [verdict(source, engine=engine, tp=tp, ep=ep) for engine in ("vllm", "sglang", "tokenspeed")] == verdicts


def test_a_failure_suggests_what_works(source):
    findings = verify(MODELS["Qwen3-30B-A3B"](source), headers_only=True, tp=16).findings
    command = f"ckptconv convert {source} out/ --to fp8-channel --engine vllm --tp 16"
    assert findings[0].hint == f"--tp 16 --ep 16 fits; or run `{command}`"


def test_replicated_kv_heads_shard_a_norm_that_spans_them(source):
    release(source, 3072, 48, 8, 1536, 16, [Tensor(f"{L}.self_attn.k_norm.weight", "BF16", (1024,))])
    (finding,) = verify(source, headers_only=True, engine="sglang", tp=16, ep=16).findings
    assert (finding.code, finding.severity) == ("kv-replicated", "info")
    assert "8 slices of 128" in finding.message


@pytest.mark.parametrize(
    ("name", "engine", "gpu", "expected"),
    [
        ("fp8-block", "vllm", "H100", PASS),
        ("fp8-block", "vllm", "a100", SLOW),
        ("fp8-block", "vllm", "v100", REFUSED),
        ("fp8-block", "tokenspeed", "sm_89", REFUSED),
        ("fp8-block", "vllm-ascend", None, CAVEAT),
        ("fp8-block", "vllm-ascend", "910b", REFUSED),
        ("fp8-block", "vllm-ascend", "950", PASS),
        ("ascend-mxfp8", "vllm-ascend", "910c", REFUSED),
        ("ascend-mxfp8", "vllm-ascend", "950", PASS),
        ("ascend-w8a16", "vllm-ascend", "310p", REFUSED),
        ("ascend-w8a8-dynamic", "vllm-ascend", "310p", PASS),
        ("fp8-block", "transformers", None, PASS),
        ("w8a8", "vllm", "a100", PASS),
        ("w8a8", "vllm", "b200", REFUSED),
        ("w8a8", "tokenspeed", None, REFUSED),
        ("w8a8", "vllm-ascend", None, PASS),
        ("fp8-channel", "tokenspeed", "h200", CAVEAT),
        ("mxfp8", "sglang", "h100", REFUSED),
        ("mxfp8", "sglang", "gfx950", PASS),
        ("ascend-w8a16", "vllm", None, REFUSED),
        ("bf16", "tokenspeed", "mi355x", PASS),
    ],
)
def test_formats_and_the_suggested_conversion(source, out, name, engine, gpu, expected):
    convert(build.write(source, *build.model(layers=1, bias=True)), out, name)
    assert verdict(out, engine=engine, gpu=gpu) == expected
    if expected == REFUSED:
        hint = verify(out, engine=engine, gpu=gpu).findings[0].hint
        build.cli("convert", out, out.with_name("fixed"), *hint.strip("`").partition("out/ ")[2].split())
        assert verify(out.with_name("fixed"), engine=engine, gpu=gpu).ok


def test_transformers_fails_ragged_blocks(source):
    assert (
        verdict(
            build.write(source, build.base(weight=build.ones(192, 256)), quantization=build.FP8), engine="transformers"
        )
        == REFUSED
    )


def test_tokenspeed_needs_blackwell_for_an_fp8_sparse_cache(source):
    build.edit_json(MODELS["DeepSeek-V3"](source), "config.json", lambda config: config.update(index_head_dim=128))
    assert [
        verdict(source, engine="tokenspeed", kv_dtype="fp8", gpu=gpu) for gpu in ("h200", "b200", "mi355x", "mi300x")
    ] == ["kv-dtype", PASS, PASS, f"{REFUSED}+kv-dtype"]


def test_what_one_rank_holds(source):
    MODELS["Qwen3-30B-A3B"](source)
    found = {
        tensor.name.removeprefix(L): (tensor.shape, tensor.scale_shape)
        for tensor in inspect(source, tp=8, ep=4).rank.tensors
    }
    assert found == {
        ".self_attn.qkv_proj": ([512 + 128 + 128, 2048], [6, 16]),
        ".self_attn.o_proj": ([2048, 512], [16, 4]),
        ".mlp.experts.w13": ([4, 768, 2048], [4, 6, 16]),
        ".mlp.experts.w2": ([4, 2048, 384], [4, 16, 3]),
    }
    whole = inspect(source, memory="1GB")
    assert whole.rank.weight_bytes == sum(total.bytes for total in whole.formats)
    assert whole.kv_cache.tokens == (10**9 - whole.rank.weight_bytes) // (4 * 256 * 2)


def test_sglang_splits_a_quantized_mamba_only_by_its_groups(tiny, out):
    source = tiny("GraniteMoeHybridForCausalLM")
    convert(source, out, "fp8-channel")
    assert [verdict(folder, engine="sglang", tp=2) for folder in (source, out)] == [PASS, UNEVEN]
