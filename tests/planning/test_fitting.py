"""`convert --engine`, `--gpu`, `--tp` and `--ep`, and what is written when none of them is given."""

import build
import pytest
from build import read, read_json, refused

from ckptconv import convert, verify


def method(folder):
    return read_json(folder)["quantization_config"]["quant_method"]


@pytest.mark.parametrize(
    ("architecture", "engine", "expected"),
    [
        ("Qwen3ForCausalLM", None, "fp8"),
        ("LlamaForCausalLM", "vllm", "fp8"),
        ("LlamaForCausalLM", None, "compressed-tensors"),  # SGLang drops its weight_scale_inv
        ("Mistral3ForConditionalGeneration", "vllm", "compressed-tensors"),  # its loader renames weight_scale_inv
    ],
)
def test_the_dialect_is_one_that_the_engines_read_right(tiny, out, architecture, engine, expected):
    convert(tiny(architecture), out, "fp8-block", engine=engine)
    assert method(out) == expected


def test_an_engine_that_would_raise_is_not_said_to_misread(source, out):
    tensors, config = build.model(layers=1, hidden=576)
    tensors |= {name: it[:192] for name, it in tensors.items() if "k_proj" in name or "v_proj" in name}
    build.write(source, tensors, config | {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64})
    sglang = next(it for it in convert(source, out, "fp8-block").engines if it.engine == "sglang")
    assert sglang.loads is False and "does not load" in sglang.remarks[0]


def test_a_card_alone_does_not_give_up_an_engine(tiny, out):
    result = convert(tiny("LlamaForCausalLM"), out, "fp8-block", gpu="h100", tp=2)
    assert method(out) == "compressed-tensors"
    assert "The dialect is compressed-tensors, because otherwise SGLang" in " ".join(result.notes)


def test_a_split_of_an_npus_format_is_one_for_its_engine(tiny, out):
    result = convert(tiny("LlamaForCausalLM"), out, "ascend-w8a8-dynamic", tp=2)
    assert [outcome.engine for outcome in result.engines] == ["vllm-ascend"]
    assert verify(out, tp=2).ok


def test_the_suggested_command_keeps_the_overrides(tiny, out):
    options = {"to": "w8a8", "gpu": "b200", "keep": ["*.o_proj"], "rules": ["lm_head=w8a8"]}
    refused(tiny("Qwen3ForCausalLM"), out, "fp8-channel --rule 'lm_head=fp8-channel' --keep '*.o_proj'", **options)


def test_stacks_keep_their_names_if_no_server_was_seen_to_load_others(tiny, out, tmp_path):
    source = tiny("AriaForConditionalGeneration")
    convert(source, tmp_path / "fp8", "fp8-channel")
    assert convert(tmp_path / "fp8", out, "bf16").engines[0].loads is None
    assert {name: it.shape for name, it in read(out).items()} == {name: it.shape for name, it in read(source).items()}


def test_experts_are_laid_out_as_the_engine_loads_them(tiny, out, tmp_path):
    stacked = tmp_path / "stacked"
    refused(tiny("MixtralForCausalLM"), stacked, "misreads", "--engine transformers", experts="stacked")
    convert(tiny("MixtralForCausalLM"), stacked, "bf16", experts="stacked", engine="transformers")
    assert not verify(stacked, engine="vllm").ok
    convert(stacked, out, "bf16")
    assert read(out).keys() == read(tiny("MixtralForCausalLM")).keys()


@pytest.mark.parametrize(
    ("sizes", "options", "cause"),
    [
        ("aligned", {"to": "w8a8", "gpu": "b200"}, "before Blackwell"),
        ("cut by ranks", {"to": "fp8-block", "tp": 2}, "not a multiple of its 128-wide blocks"),
        ("aligned", {"to": "ascend-mxfp8", "gpu": "910b"}, "needs an Ascend 950"),
        ("aligned", {"to": "fp8-block", "block": "64x64", "engine": "vllm"}, "128x128"),
    ],
)
def test_a_plan_that_would_not_load_there_is_refused_with_one_that_does(tiny, out, sizes, options, cause):
    source = tiny("Qwen3ForCausalLM", sizes)
    hint = refused(source, out, cause, **options).faults[0].hint
    build.cli("convert", source, out, *hint.partition(" out/ ")[2].partition("`")[0].split())
    assert verify(out, **{key: options[key] for key in options.keys() - {"to", "block"}}).ok


def test_the_summary_says_which_engines_load_it(tiny, out):
    printed = " ".join(build.cli("convert", tiny("Qwen3MoeForCausalLM"), out, "--to", "w8a8").output.split())
    assert "vLLM 0.36.0" in printed and "--quantization w8a8_int8" in printed
    result = convert(tiny("Qwen3MoeForCausalLM"), out, "w8a8", overwrite=True)
    assert [(it.engine, it.loads) for it in result.engines] == [
        ("vllm", True),
        ("sglang", True),
        ("transformers", False),
    ]


def test_a_recipe_can_name_where_it_is_served(tiny, out, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('to = "fp8-block"\nengine = "vllm"\ngpu = "h100"\ntp = 2\n')
    assert [outcome.engine for outcome in convert(tiny("LlamaForCausalLM"), out, recipe=recipe).engines] == ["vllm"]
    assert method(out) == "fp8"
    recipe.write_text('to = "w8a8"\ngpu = 950\n')
    for gpu, engine in ((None, "vllm-ascend"), ("a100", "vllm")):
        assert (
            convert(tiny("LlamaForCausalLM"), out, recipe=recipe, gpu=gpu, overwrite=True).engines[0].engine == engine
        )
