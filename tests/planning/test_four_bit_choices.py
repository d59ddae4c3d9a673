"""Which layers get 4 bits, in what groups, and with which input scales."""

import build
import pytest
from build import L, read, read_json, refused, write
from loaders.audit import made_up_calibration

from ckptconv import calibrate, convert, evaluate, iter_tensors, verify

QUERY, EXPERT = f"{L}.self_attn.q_proj", f"{L}.mlp.experts.1.down_proj"


def formats(result):
    return {layer.name: layer.format for layer in result.layers}


def moe(folder, **sizes):
    return write(folder, *build.model(experts=2, layers=1, **{"size": 256} | sizes))


@pytest.mark.parametrize(
    ("start", "options", "rest"),
    [
        ("bf16", {"to": "int4"}, "bf16"),
        ("fp8-block", {"to": "int4"}, "fp8-block"),
        ("fp8-channel", {"to": "mxfp4", "engine": "vllm"}, "fp8-channel"),
        ("ascend-w8a8-dynamic", {"to": "int4"}, "w8a8"),
        ("fp8-block", {"to": "nvfp4a16", "dialect": "modelopt"}, "bf16"),
        ("bf16", {"to": "w4afp8"}, "fp8-block"),
        ("int4", {"to": "ascend-w4a8"}, "ascend-w8a8-dynamic"),
        ("fp8-block", {"to": "ascend-mxfp4"}, "ascend-mxfp8"),
        ("bf16", {"to": "int4", "rules": {"*": "int4"}}, "int4"),
    ],
)
def test_a_moe_gets_four_bits_in_its_routed_experts(source, tmp_path, out, start, options, rest):
    convert(moe(source), first := tmp_path / "first", start)
    found = formats(convert(first, out, **options))
    assert (found[EXPERT], found[QUERY], found[f"{L}.mlp.gate"]) == (options["to"], rest, "bf16")
    assert verify(out, against=first).ok
    if rest == start or start.startswith("ascend"):
        before, after = (dict(iter_tensors(folder))[f"{QUERY}.weight"] for folder in (first, out))
        assert before.equal(after)


def test_the_rest_is_decoded_for_an_engine_that_takes_no_such_mix(tiny, tmp_path, out):
    convert(tiny("DeepseekV3ForCausalLM"), release := tmp_path / "release", "fp8-block")
    assert "fp8-block" in formats(convert(release, out, "int4", dry_run=True)).values()
    result = convert(release, out, "int4", engine="sglang", gpu="a100")
    assert "fp8-block" not in formats(result).values()
    assert "linears are decoded to floats" in result.notes[0] and "because SGLang" in result.notes[1]


def test_another_dialects_static_rest_becomes_dynamic(source, tmp_path, out):
    calibration = made_up_calibration(moe(source), tmp_path / "calibration")
    convert(source, tmp_path / "static", "ascend-w8a8", calibration=calibration)
    assert formats(convert(tmp_path / "static", out, "int4"))[QUERY] == "w8a8"


def test_draft_layers_stay_out_of_four_bits(source, out):
    tensors, config = build.model(experts=2, size=256)
    write(source, tensors, config | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1})
    found = formats(convert(source, out, "ascend-w4a8", dry_run=True))
    assert (found[EXPERT], found[EXPERT.replace("0", "1", 1)]) == ("ascend-w4a8", "ascend-w8a8-dynamic")


@pytest.mark.parametrize(
    ("size", "options", "group"),
    [
        (512, {}, 128),  # four heads, so four ranks
        (768, {}, 64),
        (384, {}, 32),
        (192, {}, 32),  # no group survives four ranks, but 32 does two
        (768, {"tp": 2}, 128),
        (384, {"tp": 2, "ep": 2}, 128),
        (512, {"block": "1x32"}, 32),
    ],
)
def test_groups_are_the_largest_that_survive_the_usual_splits(source, out, size, options, group):
    convert(moe(source, size=size), out, "int4", **options)
    assert read_json(out)["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] == group


def test_a_layer_that_is_no_whole_number_of_groups_stays_in_float(source, out):
    result = convert(write(source, *build.model(size=200)), out, "int4")
    down = next(layer for layer in result.layers if layer.name.endswith("down_proj"))
    assert (down.format, down.reason) == ("bf16", "its 200 columns are not a multiple of 32")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "nvfp4"}, ("ckptconv calibrate", "--input-scale 1", "nvfp4a16")),
        ({"to": "int4", "block": "32"}, ("32x32", "--block 1x128, 1x64 or 1x32")),
        ({"to": "mxfp4", "block": "1x32"}, ("--block is only for",)),
        ({"to": "nvfp4a16", "signed_scales": True}, ("only for int4",)),
        ({"to": "int4", "input_scale": 1}, ("only for nvfp4 and w4afp8",)),
        ({"to": "nvfp4", "input_scale": 0}, ("no input scale",)),
        ({"to": "nvfp4", "input_scale": float("nan")}, ("no input scale",)),
        ({"to": "int4", "dialect": "modelopt"}, ("--dialect compressed-tensors",)),
        ({"to": "w4afp8"}, ("routed experts only", "use --to int4")),
    ],
)
def test_options_that_do_not_go_together_are_refused(source, out, options, words):
    refused(write(source, *build.model(layers=1)), out, *words, **options)


def test_experts_that_cannot_have_four_bits_are_refused_rather_than_left(source, out, tiny):
    refused(moe(source, size=192), out, "192 columns are not a multiple of 128", to="w4afp8")
    refused(tiny("GptOssForCausalLM"), out, "stacked biases", "--like", to="mxfp4")


def test_a_recipe_holds_the_four_bit_options(source, tmp_path, out):
    (recipe := tmp_path / "recipe.toml").write_text(
        'to = "int4"\nblock = "1x32"\nsigned-scales = true\ninput_scale = 2\n[rules]\n"*.o_proj" = "nvfp4"\n'
    )
    convert(write(source, *build.model(layers=1)), out, recipe=recipe)
    stored = read(out)
    assert stored[f"{QUERY}.weight_scale"].shape == (256, 8) and stored[f"{QUERY}.weight_scale"].min() < 0
    assert stored[f"{L}.self_attn.o_proj.input_global_scale"] == 0.5


def test_measured_input_scales_reach_every_expert(source, tmp_path):
    calibration = made_up_calibration(moe(source), tmp_path / "calibration")  # whose inputs reach 4
    convert(source, tmp_path / "nvfp4", "nvfp4", calibration=calibration)
    scales = [it.item() for name, it in read(tmp_path / "nvfp4").items() if name.endswith("input_global_scale")]
    assert scales == [pytest.approx(6 * 448 / 4)] * 6
    result = convert(source, tmp_path / "w4afp8", "w4afp8", calibration=calibration)
    assert read(tmp_path / "w4afp8")[f"{EXPERT}.input_scale"].item() == pytest.approx(4 / 448, rel=0.01)
    assert result.notes == [] and "--calibration" in convert(source, tmp_path / "bare", "w4afp8").notes[0]


@pytest.mark.parametrize(
    ("experts", "start", "is_smoothed"), [(0, "bf16", True), (0, "mxfp4", False), (2, "fp8-block", False)]
)
def test_smoothing_is_left_out_where_it_would_only_round_again(source, tmp_path, out, experts, start, is_smoothed):
    text = build.with_tokenizer(write(source, *build.model(experts=experts, layers=1)))
    convert(source, first := tmp_path / "first", start)
    calibrate(first, tmp_path / "calibration", text)
    convert(first, out, "nvfp4", calibration=tmp_path / "calibration")
    before, after = (dict(iter_tensors(folder))[f"{QUERY}.weight"] for folder in (first, out))
    assert (out / "ckptconv" / "smoothing.safetensors").exists() == is_smoothed != before.equal(after)
    assert verify(out, against=first).ok


@pytest.mark.parametrize(
    ("experts", "to", "is_fitted", "is_smoothed"),
    [
        (0, "int4", False, True),
        (0, "int4", True, False),
        (0, "nvfp4", True, True),
        (0, "ascend-w4a8", False, False),
        (2, "ascend-w4a8", True, True),  # its dense linears have eight bits
    ],
)
def test_smoothing_is_left_out_where_four_bits_lose_by_it(source, tmp_path, out, experts, to, is_fitted, is_smoothed):
    text = build.with_tokenizer(write(source, *build.model(experts=experts, layers=1)))
    calibrate(source, tmp_path / "calibration", text)
    convert(source, out, to, calibration=tmp_path / "calibration", text=text if is_fitted else None)
    assert (out / "ckptconv" / "smoothing.safetensors").exists() == is_smoothed


def test_eval_gives_nvfp4_its_four_bit_inputs(source, tmp_path):
    text, scores = build.with_tokenizer(write(source, *build.model(layers=1))), {}
    for name, options in {
        "float": {"to": "nvfp4a16"},
        "divides": {"to": "nvfp4", "input_scale": 0.125},
        "multiplies": {"to": "nvfp4", "input_scale": 0.125, "dialect": "modelopt"},
        "clipped": {"to": "nvfp4", "input_scale": 1e-5},
    }.items():
        convert(source, tmp_path / name, **options)
        scores[name] = evaluate(tmp_path / name, source, text, max_tokens=256).kl
    assert (
        1.3 * scores["float"]
        < scores["divides"]
        == scores["multiplies"]
        < min(3 * scores["float"], scores["clipped"] / 3)
    )


def test_a_w4afp8_release_with_input_scales_under_other_names_is_read(source, tmp_path, out):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith("input_scale")]:
            other = name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")
            tensors[other] = tensors.pop(name)

    convert(moe(source), release := tmp_path / "release", "w4afp8", input_scale=2)
    build.rewrite(release, rename)
    convert(release, out, "bf16")
    assert read(out).keys() == read(source).keys()
