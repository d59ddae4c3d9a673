"""`verify` on what surrounds the arithmetic: settings, tokenizers, and valid numbers that are no model."""

import json
import os
import shutil
from xml.etree import ElementTree

import build
import oracle
import pytest
import torch
import transformers
from build import FP8, L, P, cli, edit_json, rewrite, write

from ckptconv import convert, verify

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
OLD_SPELLING = {
    "rope_theta": 1e5,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def found(*arguments, **options):
    return [(finding.code, finding.tensor) for finding in verify(*arguments, **options).findings]


def without(mapping, *words):
    return {key: value for key, value in mapping.items() if not any(word in key for word in words)}


class TestSettings:
    @pytest.fixture
    def compare(self, source, out):
        tensors, config = build.model(layers=1)

        def run(theirs, ours, dropped=()):
            write(source, tensors, config | theirs)
            return found(write(out, tensors, without(config, *dropped) | ours), against=source, headers_only=True)

        return run

    @pytest.mark.parametrize(
        ("theirs", "ours"),
        [
            (OLD_SPELLING, {"rope_parameters": YARN | {"rope_theta": 100000}}),
            ({"rope_theta": 1e4, "rope_scaling": None}, {}),
            ({"rotary_pct": 0.5}, {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
            (
                OLD_SPELLING | {"rope_local_base_freq": 10},
                {
                    "rope_parameters": {
                        "full_attention": YARN | {"rope_theta": 1e5},
                        "sliding_attention": {"rope_theta": 10},
                    }
                },
            ),
            ({"num_experts": 0, "attention_dropout": 0.1}, {"num_local_experts": 0}),
            ({"hidden_act": "gelu"}, {"text_config": {"hidden_act": "gelu"}}),
            ({"sliding_window": 9, "use_sliding_window": False}, {"sliding_window": None, "use_sliding_window": False}),
        ],
    )
    def test_another_spelling_is_no_difference(self, compare, theirs, ours):
        assert compare(theirs, ours) == compare(ours, theirs) == []

    @pytest.mark.parametrize("version", [{}, {"transformers_version": "9"}])
    @pytest.mark.parametrize(
        ("theirs", "ours", "key"),
        [
            (OLD_SPELLING, {"rope_parameters": YARN | {"rope_theta": 500}}, "rope_parameters.rope_theta"),
            (OLD_SPELLING, {"rope_parameters": YARN | {"rope_theta": 1e5, "factor": 2}}, "rope_parameters.factor"),
            (OLD_SPELLING, {"rope_theta": 1e5}, "rope_parameters.rope_type"),
            (OLD_SPELLING, {"rope_scaling": YARN}, "rope_parameters.rope_theta"),
            ({"rope_theta": 1e5}, OLD_SPELLING, "rope_parameters.rope_type"),
            (
                {"vision_config": {"rope_theta": 5}},
                {"vision_config": {"rope_theta": 6}},
                "vision_config.rope_parameters.rope_theta",
            ),
            ({"norm_topk_prob": False}, {}, "norm_topk_prob"),
            ({"sliding_window": None}, {"sliding_window": 16}, "sliding_window"),
            ({"final_logit_softcapping": 30}, {}, "final_logit_softcapping"),
            ({"sliding_window": 512}, {"sliding_window": None}, "sliding_window"),
            ({"num_experts_per_tok": 2}, {"num_experts_per_tok": 1}, "num_experts_per_tok"),
            ({}, {"tie_word_embeddings": True, "text_config": {"tie_word_embeddings": False}}, "tie_word_embeddings"),
        ],
    )
    def test_a_changed_or_lost_setting_fails(self, compare, theirs, ours, key, version):
        assert ("config-differs", key) in compare(theirs, ours | version)

    def test_any_lost_setting_is_reported(self, compare):
        assert compare({"some_gain": 2}, {}) == [("config-differs", "some_gain")]
        assert compare({"some_gain": 2}, {"transformers_version": "9"}) == [("config-differs", "some_gain")]
        assert compare({"old_name": 7}, {"transformers_version": "9", "new_name": 7}) == [("config-tuned", "old_name")]
        assert compare({}, {}, dropped=["rms_norm_eps"]) == [("config-differs", "rms_norm_eps")]

    def test_real_configs_pass_once_transformers_has_saved_them(self, fixtures, source, out):
        for path in sorted((fixtures / "configs").glob("*[0-9B8bh].json")):
            shutil.copy(path, write(source, {"a": build.random(1)}) / "config.json")
            transformers.AutoConfig.from_pretrained(source).save_pretrained(write(out, {"a": build.random(1)}))
            assert "config-differs" not in dict(found(out, against=source, headers_only=True)), path.name


class TestTokenizer:
    @pytest.fixture
    def converted(self, source, out):
        build.with_tokenizer(write(source, *build.model(layers=1)))
        edit_json(source, "tokenizer_config.json", lambda config: config.update(chat_template=TEMPLATE, eos_token="!"))
        (source / "generation_config.json").write_text('{"eos_token_id": [0, 5], "temperature": 0.6}')
        (source / "preprocessor_config.json").write_text('{"size": 224}')
        convert(source, out, "w8a8")
        return out

    @pytest.mark.parametrize(
        "name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "preprocessor_config.json"]
    )
    def test_a_file_that_is_cut_or_lost_is_one_finding(self, source, converted, name):
        os.truncate(converted / name, 9)
        assert found(converted) == found(converted, against=source) == [("bad-json", name)]
        (converted / name).unlink()
        assert (found(converted), found(converted, against=source)) == ([], [("missing-file", name)])

    def test_a_large_file_that_is_cut_is_found_without_parsing_it(self, converted):
        (converted / "tokenizer.json").write_text(json.dumps({"vocab": ["word"] * 300_000})[:-9])
        assert found(converted) == [("truncated", "tokenizer.json")]

    @pytest.mark.parametrize(
        ("name", "change", "expected"),
        [
            ("tokenizer.json", lambda it: it["model"]["vocab"].update(a=1, b=0), ("file-differs", "tokenizer.json")),
            (
                "tokenizer.json",
                lambda it: it.update(normalizer={"type": "Lowercase"}),
                ("file-differs", "tokenizer.json"),
            ),
            ("tokenizer_config.json", lambda it: it.pop("chat_template"), ("missing-file", "chat_template")),
            ("tokenizer_config.json", lambda it: it.update(chat_template="{{ 1 }}"), ("file-differs", "chat_template")),
            ("tokenizer_config.json", lambda it: it.update(eos_token="#"), ("file-differs", "tokenizer_config.json")),
            (
                "generation_config.json",
                lambda it: it.update(eos_token_id=0),
                ("file-differs", "generation_config.json"),
            ),
            (
                "tokenizer_config.json",
                lambda it: it.update(split_special_tokens=True),
                ("file-differs", "tokenizer_config.json"),
            ),
            ("generation_config.json", lambda it: it.update(temperature=1), ("file-tuned", "generation_config.json")),
            ("preprocessor_config.json", lambda it: it.update(size=448), ("file-differs", "preprocessor_config.json")),
        ],
    )
    def test_a_change_of_meaning_is_found(self, source, converted, name, change, expected):
        edit_json(converted, name, lambda _: None)
        assert found(converted, against=source) == []
        edit_json(converted, name, change)
        assert found(converted, against=source) == [expected]

    def test_a_real_tokenizer_passes_once_transformers_has_saved_it(self, small_model, out):
        transformers.AutoTokenizer.from_pretrained(small_model).save_pretrained(out)
        transformers.AutoConfig.from_pretrained(small_model).save_pretrained(out)
        (out / "model.safetensors").symlink_to(small_model / "model.safetensors")
        assert (out / "chat_template.jinja").exists() and not (out / "merges.txt").exists()
        assert verify(out, against=small_model).ok


@pytest.fixture
def release(source):
    tensors, config = build.model(layers=4)
    return write(source, build.as_fp8(tensors), config, quantization=FP8)


@pytest.mark.parametrize("factor", [0.94, 0.98, 1.02, 1.04])
@pytest.mark.parametrize("name", ["fp8-block", "fp8-channel", "fp8-tensor", "w8a8"])
@pytest.mark.parametrize("against", ["original", "release", "decoded"])
def test_scales_that_are_all_a_little_off_are_found(tmp_path, out, name, against, factor):
    convert(write(tmp_path / "original", *build.model(layers=1)), tmp_path / "release", name)
    convert(tmp_path / "release", tmp_path / "decoded", "bf16")
    shutil.copytree(tmp_path / "release", out)
    assert found(out, against=tmp_path / against) == []
    rewrite(out, lambda tensors: [tensor.mul_(factor) for key, tensor in tensors.items() if "_scale" in key])
    assert ("value-mismatch", P) in found(out, against=tmp_path / against)


def scaled(suffix, change, words=(P,)):
    def apply(tensors):
        chosen = [name for name in tensors if name.endswith(suffix) and any(word in name for word in words)]
        tensors.update({name: change(tensors[name]) for name in chosen})

    return apply


def zeroed(tensor, start=0):
    tensor.view(torch.uint8)[start:] = 0
    return tensor


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (scaled("weight", zeroed, ["lm_head"]), ("zeroed", "lm_head.weight")),
        (
            scaled("weight", lambda weight: zeroed(weight, 48), ["embed_tokens"]),
            ("zeroed", "model.embed_tokens.weight"),
        ),
        (scaled("weight", zeroed), ("zeroed", f"{P}.weight")),
        (scaled("weight", zeroed, ["model.norm"]), ("zeroed", "model.norm.weight")),
        (scaled("weight", lambda weight: weight * 0, ["lm_head"]), ("implausible-size", "lm_head.weight")),
        (scaled("weight", torch.ones_like, ["lm_head"]), ("implausible-size", "lm_head.weight")),
        (scaled("_inv", torch.reciprocal), ("implausible-size", P)),
        (scaled("_inv", torch.ones_like), ("implausible-size", P)),
        (scaled("_inv", lambda scale: scale * 128), ("implausible-size", P)),
        (scaled("_inv", torch.square), ("implausible-size", P)),
    ],
)
def test_gross_damage_is_found_with_no_source(release, change, expected):
    assert found(release) == []
    rewrite(release, change)
    assert found(release) == [expected]


@pytest.mark.parametrize("change", [torch.reciprocal, lambda scale: scale / 448])
def test_scales_that_are_all_far_off_are_found(release, change):
    rewrite(release, scaled("_inv", change, [""]))
    assert {code for code, _ in found(release)} == {"implausible-size"}


def test_padding_dead_neurons_and_a_dead_expert_pass(source):
    tensors, config = build.model(experts=2, layers=3)
    tensors["lm_head.weight"] = torch.cat([tensors["lm_head.weight"], torch.zeros(64, 256).bfloat16()])
    tensors[f"{L}.self_attn.o_proj.weight"][:40] = 0
    tensors[f"{L}.self_attn.q_proj.weight"][torch.arange(256) % 4 > 0] *= 1e-6
    tensors[f"{L}.mlp.experts.0.up_proj.weight"] *= 1e-20
    assert (
        found(write(source, tensors, config))
        == found(write(source, build.as_fp8(tensors), config, quantization=FP8))
        == []
    )
    tensors[f"{L}.mlp.experts.0.up_proj.weight"].zero_()
    assert [code for code, _ in found(write(source, tensors, config))] == ["idle-layer"]


def zero_bytes(path, start, count):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(count))


@pytest.mark.parametrize("name", ["bf16", "fp8-block", "w8a8", "ascend-w8a8-dynamic"])
@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda path, size: os.truncate(path, size // 2), "truncated"),
        (lambda path, _: path.unlink(), "missing-shard"),
        (lambda path, size: zero_bytes(path, size - 300_100, 300_100), "zeroed"),
        (lambda path, size: zero_bytes(path, size - 5100, 5100), "zeroed"),
        (lambda path, size: zero_bytes(path, size // 2 + 100, 20_000), "zeroed"),
    ],
)
def test_one_damaged_file_is_one_finding(source, out, name, has_index, damage, code):
    convert(write(source, *build.model(layers=4)), out, name, max_shard_size="1MB")
    if not has_index:
        next(out.glob("*.index.json")).unlink()
    damage(shard := sorted(out.glob("*.safetensors"))[1], shard.stat().st_size)
    for against in (None, source):
        assert [code for code, _ in found(out, against=against) if code != "no-index"] == [code]


def test_garbage_in_a_shard_is_one_finding(release):
    with open(release / "model.safetensors", "r+b") as file:
        file.seek(-900_000, os.SEEK_END)
        file.write(b"\xff" * 900_000)
    assert [code for code, _ in found(release)] == ["non-finite"]


def test_shards_with_no_index_get_a_warning(source):
    (write(source, *build.model(), shards=2) / "model.safetensors.index.json").unlink()
    assert [code for code, _ in found(source)] == ["no-index"]


def test_a_shard_from_another_save_is_one_finding(source, tmp_path):
    tensors, config = build.model()
    write(tmp_path / "other", {f"x{name}": tensor for name, tensor in tensors.items()}, shards=2)
    shutil.copy(tmp_path / "other/model-00002-of-00002.safetensors", write(source, tensors, config, shards=2))
    assert [code for code, _ in found(source)] == ["index-mismatch"]


def test_strict_fails_on_a_warning_everywhere(source, tmp_path):
    tensors, config = build.model()
    write(source, tensors, config | {"num_nextn_predict_layers": 1})
    cli("verify", source)
    assert "Failed" in cli("verify", source, "--strict", "--junit", tmp_path / "report.xml", code=1).stdout
    assert ElementTree.parse(tmp_path / "report.xml").find("testsuite").get("failures") == "1"
    assert json.loads(cli("verify", source, "--strict", "--json", code=1).stdout)["ok"] is False


@pytest.mark.parametrize("name", ["bf16", *oracle.BLOCKS])
def test_a_real_model_passes_strictly(small_model, tidy, name):
    convert(small_model, tidy / "out", name)
    assert found(tidy / "out", against=small_model) == []
