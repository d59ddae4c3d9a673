"""`convert --text`, judged by transformers running the source and the decoded output."""

import gc
import json
import shutil

import build
import pytest
import torch
import transformers
from build import L, cli, files, layout_of, read, refused, rewrite, write
from oracle import assert_same_tensors
from random_models import MLA, MOE, save_random

from ckptconv import convert, evaluate, verify
from ckptconv.compensation import run, stage, statistics
from ckptconv.compensation.outcomes import Fallback
from ckptconv.compensation.spill import Spill
from ckptconv.formats.catalog import FORMATS

RECORD = "ckptconv/rounding.json"
INT4 = {"to": "int4", "block": "1x32", "rules": ["*=int4"]}
UNSEEN = torch.randint(94, (2, 300), generator=torch.Generator().manual_seed(1))
SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 32,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "phi3": {},  # fused linears
    "gemma2": {"head_dim": 16, "sliding_window": 64},  # a norm before each sum, and two kinds of mask
    "gemma4_text": SHARED_KEYS,  # layers pass keys on, and each has inputs of its own
    "cohere": {},  # attention and MLP side by side
    "granitemoe": {"num_local_experts": 4, "residual_multiplier": 0.25, "intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": MLA | MOE | {"q_lora_rank": 64},
}


def true_kl(out, source, tokens=UNSEEN):
    convert(out, decoded := out.with_name(f"{out.name}-fp32"), "fp32", engine="transformers")
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        wanted, found = (
            load(it, dtype=torch.float32)(tokens).logits[:, :-1].log_softmax(-1) for it in (source, decoded)
        )
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.fixture
def text(source):
    return build.with_tokenizer(write(source, *build.model(hidden=128, size=128)), 1536)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_it_beats_plain_rounding_on_unseen_tokens(source, out, tmp_path, kind):
    text = build.with_tokenizer(save_random(source, kind, ARCHITECTURES[kind]), 3072)
    rounding = convert(source, out, text=text, **INT4).rounding
    convert(source, tmp_path / "plain", **INT4)
    assert layout_of(out) == layout_of(tmp_path / "plain")
    assert true_kl(out, source) < 0.9 * true_kl(tmp_path / "plain", source)
    assert set(rounding.fallbacks) <= {Fallback.LOST} and rounding.fitted >= 7
    assert [finding for finding in verify(out, against=source).findings if finding.check == "against"] == []


def test_the_summary_gives_the_true_kl_of_the_held_back_tokens(source, out, tmp_path, text):
    shown = json.loads(cli("convert", source, out, "--to", "int4", "--text", text, "--json").stdout)
    convert(source, tmp_path / "plain", "int4")
    middle = torch.tensor([[ord(character) - 33 for character in text.read_text()[512:1024]]])
    assert (shown["rounding"]["tokens"], shown["rounding"]["held_back"]) == (1024, 512)
    assert shown["rounding"]["kl"] == pytest.approx(true_kl(out, source, middle), rel=0.05)
    assert shown["rounding"]["plain_kl"] == pytest.approx(true_kl(tmp_path / "plain", source, middle), rel=0.05)
    assert [found["error"] for found in shown["formats"]] == [None, None]
    printed = cli("convert", source, out, "--to", "int4", "--text", text, "--overwrite").stdout
    assert f"KL {shown['rounding']['kl']:.3g} on 512 held-back tokens" in printed
    assert "Only 1,024 tokens" in printed and "error" not in printed


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gains_from_an_fp8_release(source, out, name):
    tensors, config = build.model(experts=3, size=256, layers=1)
    is_fp8 = name == "fp8-block"  # which would only be copied
    write(source, tensors if is_fp8 else build.as_fp8(tensors), config, quantization=None if is_fp8 else build.FP8)
    engine = "vllm" if name == "mxfp4" else None
    rounding = convert(source, out, name, text=build.with_tokenizer(source, 1536), engine=engine).rounding
    assert rounding.kl < rounding.plain_kl and rounding.fitted and rounding.experts == 3
    assert verify(out, against=source).findings == []
    assert any("input_" in key and "norm" not in key for key in read(out)) == (
        FORMATS[name].scheme.is_static or name == "w4afp8"
    )


def test_experts_get_the_same_codes_in_any_layout(tiny, tmp_path, source):
    text = build.with_tokenizer(shutil.copytree(tiny("Qwen3VLMoeForConditionalGeneration"), source), 1024)
    rewrite(source, lambda found: found["lm_head.weight"].mul_(50))  # or its KL is lost in float32's noise
    decoded = []
    for layout in ("split", "stacked"):
        result = convert(source, tmp_path / layout, "fp8-block", experts=layout, dialect="fp8", text=text)
        assert result.rounding.fitted > 2 * result.rounding.experts > 0
        assert verify(tmp_path / layout, against=source).ok
        convert(tmp_path / layout, tmp_path / f"{layout}-fp32", "fp32", experts="split", engine="vllm")
        decoded.append(read(tmp_path / f"{layout}-fp32"))
    first = [
        name for name in decoded[0] if "layers.0." in name and name.endswith(("q_proj.weight", "0.gate_proj.weight"))
    ]
    assert_same_tensors(*({name: tensors[name] for name in first} for tensors in decoded))


def test_experts_that_see_few_tokens_or_none_are_counted(source, out, tmp_path):
    settings = MLA | MOE | {"q_lora_rank": 64, "n_routed_experts": 8}
    text = build.with_tokenizer(save_random(source, "deepseek_v3", settings), 2048)
    bias = torch.tensor([9, 0, 0, 0, 0, 0, 0, -9]).float()
    rewrite(source, lambda found: found.update({"model.layers.1.mlp.gate.e_score_correction_bias": bias}))
    rounding = convert(source, out, text=text, **INT4).rounding
    assert (rounding.experts, rounding.experts_with_few_tokens, rounding.experts_with_no_tokens) == (8, 6, 1)
    unused = [f"model.layers.1.mlp.experts.7.{leaf}_proj" for leaf in ("down", "gate", "up")]
    assert sorted(rounding.fallbacks[Fallback.NO_TOKENS]) == unused
    convert(source, tmp_path / "plain", **INT4)
    found, plain = read(out), read(tmp_path / "plain")
    same = {name.rpartition(".")[0] for name in found if "packed" in name and torch.equal(found[name], plain[name])}
    assert same == {name for names in rounding.fallbacks.values() for name in names}


def assert_plain(out, source, names, to="int4"):
    convert(source, plain := out.with_name("plain"), to, smooth=False)
    assert_same_tensors(
        *({key: it for key, it in read(each).items() if key.startswith(names)} for each in (out, plain))
    )
    assert [finding for finding in verify(out, against=source).findings if finding.check == "against"] == []


@pytest.mark.parametrize("size", [0, 1e21])
def test_a_layer_with_no_usable_statistics_falls_back(source, out, text, size):
    def change(found):
        found[f"{L}.post_attention_layernorm.weight"] *= size
        for leaf in ("gate", "up") if size else ():
            found[f"{L}.mlp.{leaf}_proj.weight"] /= size

    rewrite(source, change)
    fallbacks = convert(source, out, "int4", text=text).rounding.fallbacks
    names = (f"{L}.mlp.gate_proj", f"{L}.mlp.up_proj")
    assert set(names) <= set(fallbacks[Fallback.NOT_FINITE if size else Fallback.SINGULAR])
    assert_plain(out, source, names)


@pytest.mark.parametrize(("factor", "why"), [(1.08, Fallback.LOST), (1.5, Fallback.STRAYED)])
def test_a_bad_fit_is_not_written(source, out, text, monkeypatch, factor, why):
    solved = statistics.Statistics.solved
    monkeypatch.setattr(statistics.Statistics, "solved", lambda it: (it._weights * factor, solved(it)[1]))
    rounding = convert(source, out, "fp8-channel", text=text).rounding
    assert (list(rounding.fallbacks), rounding.fitted, rounding.kl) == ([why], 0, rounding.plain_kl)
    assert_plain(out, source, ("",), "fp8-channel")


def test_a_model_that_loses_as_a_whole_is_rounded_plainly(source, out, text, monkeypatch):
    solved = statistics.Statistics.solved
    monkeypatch.setattr(statistics.Statistics, "solved", lambda it: (it._weights * 1.3, solved(it)[1]))
    monkeypatch.setattr(stage, "_objection", lambda *_: None)
    rounding = convert(source, out, "int4", text=text).rounding
    assert (list(rounding.fallbacks), rounding.kl) == ([Fallback.MODEL_LOST], rounding.plain_kl)
    assert_plain(out, source, ("",))


def test_a_light_fine_tune_keeps_the_rounding_that_spares_it(source, out):
    tensors, config = build.model(layers=1)
    tuned = build.as_float(build.as_fp8(tensors))
    tuned[f"{build.P}.weight"] += build.random(256, 384, seed=99) / 100
    text = build.with_tokenizer(write(source, tuned, config))
    assert build.P in convert(source, out, "fp8-block", text=text).rounding.fallbacks[Fallback.FINE_TUNE]
    assert_plain(out, source, (build.P,), "fp8-block")


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("name", "writes"), [("int4", 0), ("int4", 13), ("w8a8-static", 20), ("w8a8-static", 38)])
def test_it_resumes_from_the_last_finished_layer_with_the_same_bytes(source, out, tmp_path, monkeypatch, name, writes):
    text = build.with_tokenizer(write(source, *build.model(experts=3, hidden=128, size=128, layers=3)), 1024)
    wanted, write_codes, written, steps = convert(source, tmp_path / "whole", name, text=text), run.write_codes, [], []

    def dies(reader, work, job, index, codes):
        if len(written) == writes:
            write_codes(reader, work, job, index, codes._replace(bits=codes.bits * 0))
            raise Killed
        written.append(write_codes(reader, work, job, index, codes))

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(run, "write_codes", dies)
        convert(source, out, name, text=text)
    assert not out.exists()
    result = convert(source, out, name, text=text, layer_progress=lambda *step: steps.append(step))
    assert (files(out), result.rounding) == (files(tmp_path / "whole"), wanted.rounding)
    assert steps == [("Fitting", done, 3) for done in range(writes // (9 if name == "int4" else 13), 4)]
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("has_text", [True, False])
def test_another_text_or_none_starts_again(source, out, tmp_path, text, has_text):
    def interrupt(_, done, __):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, "int4", text=text, layer_progress=interrupt)
    text.write_text(text.read_text()[::-1])
    for folder in (out, tmp_path / "whole"):
        convert(source, folder, "int4", text=text if has_text else None)
    assert files(out) == files(tmp_path / "whole")


def test_activations_are_freed_without_a_garbage_collection(source, out):
    text = build.with_tokenizer(write(source, *build.model(experts=3, hidden=128, size=128)), 1536)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        convert(source, out, text=text, **INT4)
        gc.collect()
        shapes = [it.shape for it in gc.garbage if isinstance(it, torch.Tensor) and not it.is_meta]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert [shape for shape in shapes if 512 in shape or 1024 in shape] == []


def test_it_runs_on_either_device(source, out, text, device):
    rounding = convert(source, out, "w8a8", text=text, device=device).rounding
    assert rounding.kl < rounding.plain_kl and verify(out, against=source).ok


def test_a_calibration_file_gives_the_input_scales(source, out, tmp_path, text):
    cli("calibrate", source, calibration := tmp_path / "calibration.safetensors", "--text", text, "--max-tokens", 100)
    options = {"to": "fp8-static", "calibration": calibration, "max_static_error": 1}
    convert(source, out, text=text, **options)
    convert(source, tmp_path / "plain", **options)
    assert_same_tensors(*({k: v for k, v in read(it).items() if "input_" in k} for it in (out, tmp_path / "plain")))
    assert evaluate(out, source, text).kl < evaluate(tmp_path / "plain", source, text).kl


def test_the_record_goes_with_the_codes_that_it_describes(source, out, tmp_path, text):
    convert(source, out, "int4", text=text)
    convert(out, tmp_path / "onward", "w8a8")
    assert RECORD in files(out) and RECORD not in files(tmp_path / "onward")
    assert verify(tmp_path / "onward", against=out).findings == []
    convert(source, out, "int4", overwrite=True)
    assert RECORD not in files(out)


def test_experts_that_run_in_one_product_are_rounded_plainly(source, out, tmp_path):
    settings = {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 96}
    options = {
        "to": "int4",
        "block": "1x32",
        "text": build.with_tokenizer(save_random(source, "llama4_text", settings)),
    }
    assert "in one product" in convert(source, tmp_path / "experts", **options).notes[-1]
    rounding = convert(source, out, rules=["*.shared_expert.*=int4"], **options).rounding
    assert rounding.fitted and len(rounding.fallbacks[Fallback.NOT_RUN]) == 2 * 4 * 3
    assert 0 < rounding.kl < rounding.plain_kl


def test_codes_that_are_only_copied_are_not_fitted(source, out, tmp_path, text):
    convert(source, first := tmp_path / "first", "int4")
    result = convert(first, out, "int4", text=text)
    assert result.rounding is None and "Nothing was fitted" in result.notes[-1]
    assert_same_tensors(read(out), read(first))


def test_a_text_that_repeats_itself_is_pointed_out(source, out, text):
    text.write_text(text.read_text()[:100] * 15)
    assert "repeats itself" in convert(source, out, "int4", text=text).notes[-1]


def test_rows_are_found_in_a_table_of_several_gigabytes(tmp_path):
    with open(tmp_path / "table", "wb") as file:
        file.seek(150_000 * 7168 * 4)
        file.write(torch.ones(7168).numpy())
    found = Spill(tmp_path, torch.device("cpu")).rows("table", torch.tensor([80_000, 150_000]).int(), 7168)
    assert found.mean(1).tolist() == [0, 1]


def test_a_model_that_cannot_run_is_refused_before_anything_is_written(source, out, tmp_path, text, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", lambda *_, **__: 1 / 0)
    refused(source, out, "cannot run", to="int4", text=text)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "text.txt"}


def test_a_dry_run_writes_nothing(source, out, tmp_path, text):
    result = convert(source, out, "nvfp4", text=text, dry_run=True)
    assert (result.formats[0].format, result.rounding) == ("nvfp4", None)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "text.txt"}


def test_what_cannot_be_fitted_is_refused_before_any_work(source, out, tmp_path, text):
    refused(source, out, "float target", text=text)
    refused(source, out, "--like", to=None, like=source, text=text)
    refused(source, out, "absent.txt", to="int4", text=tmp_path / "absent.txt")
    refused(source, out, "no text to limit", to="int4", max_tokens=20)
    refused(source, out, "only 20 tokens", to="int4", text=text, max_tokens=20)
    (source / "tokenizer.json").unlink(), (source / "tokenizer_config.json").unlink()
    refused(source, out, "no tokenizer", to="int4", text=text)


def test_a_model_whose_layers_cannot_run_alone_is_refused(source, out, text, monkeypatch):
    layer, earlier = transformers.models.llama.modeling_llama.LlamaDecoderLayer, {}
    forward = layer.forward

    def remembers(self, hidden, *args, **kwargs):
        if self.self_attn.layer_idx == 0:
            earlier["hidden"] = hidden
        return forward(self, hidden + 9 * earlier["hidden"].mean(0, keepdim=True), *args, **kwargs)

    monkeypatch.setattr(layer, "forward", remembers)
    with pytest.raises(Exception, match=r"layers\.1 gives other outputs"):
        convert(source, out, "int4", text=text)
    assert not out.exists()
