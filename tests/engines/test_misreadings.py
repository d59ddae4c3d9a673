"""Defaults and names that keep a loader from misreading what we write, and the verdicts on what would be misread."""

import re

import build
import oracle
import pytest
import torch
import transformers
from build import FP8, L, random, read, read_json, refused, write

from ckptconv import convert, iter_tensors, verify

CT = "compressed-tensors"


def settings(folder):
    return read_json(folder)["quantization_config"]


def engine_findings(folder, engine, **options):
    found = verify(folder, engine=engine, headers_only=True, **options).findings
    return [(finding.code, finding.message) for finding in found if finding.check == "engine"]


def codes(folder, engine, **options):
    return sorted({code for code, _ in engine_findings(folder, engine, **options)})


def qwen2(**sizes):
    return build.model(bias=True, **sizes)


class TestRaggedBlocks:
    def test_transformers_reads_exactly_the_weights_that_were_written(self, source, out):
        """It cuts 192 rows into two blocks of 96."""
        result = convert(write(source, *qwen2(hidden=192, size=256)), out, "fp8-block", engine="transformers")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
        oracle.assert_same_tensors(loaded, dict(iter_tensors(out)))
        assert result.formats[0].error < 0.028
        assert verify(out, against=source, engine="transformers").findings == []

    def test_a_fused_matrix_is_right_under_one_continuous_grid(self, source, out, small_bands):
        """vLLM concatenates the members' grids, so with 224 + 224 rows, up starts inside the gate's last block."""
        convert(write(source, *qwen2(size=224, layers=1)), out, "fp8-block")
        stored, expanded = read(out), dict(iter_tensors(out))
        names = [f"{L}.mlp.{leaf}_proj.weight" for leaf in ("gate", "up")]
        fused = torch.cat([stored[name].view(torch.uint8) for name in names]).view(oracle.E4M3)
        grid = torch.cat([stored[f"{name}_scale_inv"] for name in names])
        oracle.assert_same_bits(oracle.dequantize(fused, grid), torch.cat([expanded[name] for name in names]))
        assert codes(out, "vllm") == []
        assert len(stored[f"{L}.self_attn.q_proj.weight_scale_inv"].unique()) == 4

    def test_a_ragged_last_member_keeps_its_own_scales(self, source, out):
        """As in DeepSeek's releases; transformers raises on 576 rows."""
        weights = {
            f"{L}.self_attn.q_a_proj.weight": random(256, 256),
            f"{L}.self_attn.kv_a_proj_with_mqa.weight": random(576, 256),
        }
        convert(write(source, weights, {"architectures": ["DeepseekV3ForCausalLM"]}), out, "fp8-block")
        oracle.assert_same_tensors(
            {name: tensor for name, tensor in read(out).items() if name.endswith("_inv")},
            {f"{name}_scale_inv": oracle.scales(weight, "fp8-block") for name, weight in weights.items()},
        )
        assert ["engine-format" in codes(out, "transformers", gpu=gpu) for gpu in (None, "a100", "h100")] == [
            True,
            True,
            False,
        ]

    def test_like_keeps_one_scale_when_a_fine_tune_outgrows_it(self, source, out, tmp_path):
        tensors, config = qwen2(size=224, layers=1)
        convert(write(source, tensors, config), reference := tmp_path / "reference", "fp8-block")
        tuned = {name: tensor * 1.1 if ".mlp." in name else tensor for name, tensor in tensors.items()}
        convert(write(source, tuned, config), out, like=reference)
        assert verify(out, against=source, engine="vllm").findings == engine_findings(out, "transformers") == []

    def test_a_tiny_block_under_the_one_scale_is_no_damage(self, source, out):
        tensors, config = qwen2(size=224, layers=1)
        tensors[f"{L}.mlp.up_proj.weight"][128:] /= 20000
        convert(write(source, tensors, config), out, "fp8-block")
        assert verify(out, against=source).findings == []
        build.rewrite(out, lambda stored: stored[f"{L}.mlp.up_proj.weight"].view(torch.uint8).zero_())
        build.rewrite(out, lambda stored: stored[f"{L}.mlp.up_proj.weight_scale_inv"].fill_(1e6))
        assert not verify(out, against=source).ok

    def test_scales_that_differ_are_reported(self, source, out):
        tensors, config = qwen2(size=224, layers=1)
        write(source, build.as_fp8(tensors), config, quantization=FP8 | {"ignored_layers": ["lm_head"]})
        assert "fused scales are misplaced" in engine_findings(source, "vllm")[0][1]
        refused(source, out, "fused scales are misplaced", "--to fp8-channel", to="fp8-block", dialect="fp8")
        refused(source, out, "must be whole blocks", to="fp8-block", dialect=CT)

    @pytest.mark.parametrize("architecture", ["Glm4MoeForCausalLM", "Glm4ForCausalLM", "Lfm2ForCausalLM"])
    def test_halves_that_overrun_the_fused_grid_are_reported_however_they_are_stored(self, tiny, out, architecture):
        """448 rows have 4 rows of scales, and twice 448 have only 7."""
        source = tiny(architecture, "ragged")
        convert(source, out, "fp8-block", dialect="fp8", engine="transformers", gpu="h100", keep=self.kept(source))
        assert any("would end past" in message for _, message in engine_findings(out, "vllm"))

    def test_halves_that_the_engine_holds_as_one_linear_have_no_seam(self, tiny, out):
        convert(tiny("Phi3ForCausalLM", "ragged"), out, "fp8-block", engine="vllm")
        assert read(out)[f"{L}.mlp.gate_up_proj.weight"].itemsize == 1

    @staticmethod
    def kept(source):
        return ["*.experts.*"] if "n_routed_experts" in read_json(source) else []

    @pytest.mark.parametrize(("sizes", "is_quantized"), [("aligned", True), ("cut by ranks", False)])
    def test_interleaved_heads_are_quantized_only_if_each_has_its_own_blocks(self, tiny, out, sizes, is_quantized):
        convert(tiny("BloomForCausalLM", sizes), out, "fp8-block")
        assert read(out)["transformer.h.0.self_attention.query_key_value.weight"].itemsize == 2 - is_quantized


class TestLlama4:
    @pytest.mark.parametrize(
        ("options", "is_quantized"),
        [
            ({"to": "fp8-block"}, True),
            ({"to": "fp8-tensor"}, True),
            ({"to": "fp8-block", "dialect": CT}, False),
            ({"to": "fp8-channel"}, False),
        ],
        ids=str,
    )
    def test_queries_and_keys_are_quantized_only_if_scales_survive_reordering(self, tiny, out, options, is_quantized):
        convert(tiny("Llama4ForConditionalGeneration"), out, **options)
        sizes = {read(out)[f"language_model.{L}.self_attn.{leaf}_proj.weight"].itemsize for leaf in "qkv"}
        assert sizes == {2 - is_quantized}
        assert verify(out, engine="vllm").ok

    def test_row_scales_from_elsewhere_fail_only_sglang(self, source, out):
        convert(write(source, *build.model(layers=1)), out, "fp8-channel")
        build.edit_json(out, "config.json", lambda config: config.update(model_type="llama4_text"))
        assert (codes(out, "vllm"), codes(out, "sglang")) == ([], ["engine-format"])

    def test_experts_are_split_for_the_servers(self, tiny, out):
        result = convert(tiny("Llama4ForConditionalGeneration"), out, "fp8-block")
        assert "language_model.model.layers.1.feed_forward.experts.1.up_proj.weight_scale_inv" in read(out)
        assert [outcome.engine for outcome in result.engines if outcome.loads is False] == ["transformers"]


def matches(targets, name):
    return any(re.match(target[3:], name) if target[:3] == "re:" else target == name for target in targets)


class TestNames:
    def test_targets_name_fused_matrices_and_a_quantized_head(self, source, out):
        convert(write(source, *build.model(layers=1)), out, "w8a8", rules=["*.self_attn.*=fp8-channel"])
        groups = {group["weights"]["type"]: group["targets"] for group in settings(out)["config_groups"].values()}
        assert f"{L}.self_attn.qkv_proj" in groups["float"]
        assert f"{L}.mlp.gate_up_proj" in groups["int"]
        convert(source, out, "w8a8", rules=["lm_head=w8a8"], overwrite=True)
        assert settings(out)["config_groups"]["group_0"]["targets"] == ["Linear", "re:.*lm_head$"]
        refused(
            source, out.with_name("fp8"), "only under compressed-tensors", to="fp8-block", rules=["lm_head=fp8-block"]
        )

    def test_numbered_experts_are_listed_as_engines_ask_for_them(self, tiny, out):
        source = tiny("MiniMaxM2ForCausalLM")
        convert(source, out, "w8a8", keep=["*.experts.*"])
        assert {f"{L}.mlp.experts.0.up_proj", f"{L}.block_sparse_moe.experts.0.w3"} <= set(settings(out)["ignore"])
        convert(source, out, "fp8-block", keep=["*.experts.*"], overwrite=True)
        assert f"{L}.mlp.experts" in settings(out)["ignored_layers"]
        convert(source, out, "w8a8", rules=["*.experts.*=fp8-channel"], overwrite=True)
        groups = {group["weights"]["type"]: group["targets"] for group in settings(out)["config_groups"].values()}
        assert [matches(groups[kind], f"{L}.mlp.experts.0.gate_proj") for kind in ("float", "int")] == [True, False]
        assert verify(out, against=source).findings == []

    def test_no_regex_for_float_layers_matches_a_quantized_one(self, source, out):
        expert = f"{L}.mlp.vision_moe.experts.0.down_proj"
        tensors = build.as_fp8({f"{expert}.weight": random(128, 128)}) | {"visual.fc1.weight": random(8, 8)}
        convert(write(source, tensors, quantization=FP8), out, "fp8-channel")
        assert not matches(settings(out)["ignore"], expert)

    @pytest.mark.parametrize(
        ("architecture", "name"),
        [
            ("Gemma3ForConditionalGeneration", "encoder.layers.0.self_attn.proj"),
            ("Glm4vForConditionalGeneration", "visual.blocks.0.attn.qkv_proj"),
        ],
    )
    def test_a_float_tower_is_listed_by_sglangs_names_too(self, tiny, out, architecture, name):
        convert(tiny(architecture), out, "fp8-block", dialect="fp8")
        assert any(entry.endswith(name) for entry in settings(out)["ignored_layers"])
        assert verify(out, engine="sglang").ok

    def test_a_bare_matrix_that_an_engine_builds_as_a_linear_is_listed(self, tiny, out):
        convert(tiny("ErgoForCausalLM"), out, "fp8-channel", keep=["*.experts.*"])
        assert "model.layers.1.feed_forward.shared_expert.up_proj" in settings(out)["ignore"]

    @pytest.mark.parametrize(
        ("entries", "loads_in"),
        [([f"{L}.mlp.down_proj"], {"vllm", "sglang"}), (["down_proj"], {"sglang"}), ([f"{L}.mlp.down*"], set())],
    )
    def test_each_engine_matches_a_skip_list_in_its_own_way(self, source, out, entries, loads_in):
        convert(write(source, *qwen2(layers=1)), out, "fp8-block", keep=["*.down_proj"])
        lists = {key: ["lm_head", *entries] for key in ("ignored_layers", "modules_to_not_convert")}
        build.edit_json(out, "config.json", lambda config: config["quantization_config"].update(lists))
        assert {engine for engine in ("vllm", "sglang") if not codes(out, engine)} == loads_in


@pytest.mark.parametrize(("name", "size"), [("fp8-block", 1), ("fp8-tensor", 2), ("fp8-channel", 2), ("w8a8", 2)])
def test_an_indexers_keys_are_quantized_only_in_blocks(source, out, name, size):
    key = f"{L}.self_attn.indexer.wk.weight"
    convert(write(source, {key: random(128, 256), f"{build.P}.weight": random(128, 256)}), out, name)
    assert read(out)[key].itemsize == size


@pytest.mark.parametrize(
    ("options", "engine", "gpu", "expected"),
    [
        ({"to": "w8a8"}, "sglang", "a100", ["engine-caveat"]),
        ({"to": "w8a8"}, "vllm", "a100", []),
        ({"to": "mxfp8"}, "sglang", "b200", ["engine-format"]),
        ({"to": "fp8-tensor"}, "vllm", "h100", ["engine-fallback"]),
        ({"to": "fp8-channel"}, "sglang", "a100", ["engine-fallback"]),
        ({"to": "fp8-block", "dialect": CT}, "sglang", "a100", ["engine-format"]),
        ({"to": "fp8-block", "keep": ["*.shared_experts.*"]}, "sglang", "h100", ["engine-caveat"]),
        ({"to": "fp8-block", "experts": "stacked"}, "transformers", "a100", ["engine-fallback", "engine-format"]),
        ({"to": "fp8-block", "experts": "stacked"}, "transformers", "h100", []),
        ({"to": "fp8-channel", "rules": ["*.o_proj=mxfp8"]}, "transformers", None, ["engine-caveat"]),
        ({"to": "fp8-channel"}, "vllm-ascend", None, ["engine-caveat"]),
        ({"to": "mxfp8"}, "vllm-ascend", None, ["engine-format"]),
        ({"to": "ascend-w8a8-dynamic"}, "vllm-ascend", None, []),
    ],
    ids=str,
)
def test_verdicts_on_a_mixture_of_experts(source, out, options, engine, gpu, expected):
    tensors, config = build.model(experts=2, layers=1)
    shared = {name.replace("experts.0", "shared_experts"): t for name, t in tensors.items() if "experts.0" in name}
    write(source, tensors | shared, {key: value for key, value in config.items() if key != "architectures"})
    convert(source, out, **options)
    assert codes(out, engine, gpu=gpu) == expected


def test_static_int8_loads_in_vllm_alone(source, out, tmp_path):
    build.cli(
        "calibrate", write(source, *build.model(layers=1)), tmp_path / "ranges", "--text", build.with_tokenizer(source)
    )
    convert(source, out, "w8a8-static", calibration=tmp_path / "ranges", max_static_error=1)
    assert [codes(out, engine) for engine in ("vllm", "sglang", "vllm-ascend")] == [
        [],
        ["engine-format"],
        ["engine-format"],
    ]


@pytest.mark.parametrize(("architecture", "is_stored"), [("Gemma2ForCausalLM", False), ("GemmaForCausalLM", True)])
def test_a_tied_head_is_stored_for_ascend_only_where_the_loader_has_a_place_for_it(tiny, out, architecture, is_stored):
    convert(tiny(architecture), out, "ascend-w8a8-dynamic")
    assert ("lm_head.weight" in read(out)) == is_stored
    assert verify(out, engine="vllm-ascend").findings == []


@pytest.mark.parametrize("architecture", ["GptOssForCausalLM", "ModernBertDecoderForCausalLM"])
def test_a_description_may_list_what_the_loader_only_looks_up(tiny, out, architecture):
    convert(tiny(architecture), out, "ascend-w8a8-dynamic")
    assert verify(out).ok
