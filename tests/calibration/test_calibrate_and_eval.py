"""`calibrate`, smoothing and `eval`, against transformers run the ordinary way."""

import json
import sys

import build
import pytest
import torch
import transformers
from build import L, cli, read, read_json, refused, write
from random_models import MLA, MOE, SIZES, save_random
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ckptconv import CkptconvError, calibrate, convert, evaluate, iter_tensors, verify
from ckptconv.calibration import architecture
from ckptconv.calibration.streamed import StreamedModel, plain_linear
from ckptconv.calibration.text import read_text
from ckptconv.checkpoint.opening import open_checkpoint

TOKENS = torch.arange(80).view(2, 40)
# The settings, and the producers that must be smoothed in the first layer.
ARCHITECTURES = {
    "llama": ({"tie_word_embeddings": True}, {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"}),
    "qwen2": ({}, {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"}),
    "phi3": ({}, {"input_layernorm", "post_attention_layernorm", "qkv_proj", "gate_up_proj"}),
    "gemma2": ({"head_dim": 16}, {"v_proj", "up_proj"}),  # its norms multiply by 1 + weight
    "cohere": ({}, {"input_layernorm", "v_proj", "up_proj"}),  # one norm feeds attention and MLP
    "falcon_h1": (
        {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "head_dim": 16},
        {"pre_ff_layernorm", "v_proj", "up_proj"},
    ),
    "mixtral": ({"num_local_experts": 4}, {"input_layernorm", "v_proj"}),
    "deepseek_v3": (
        MLA | MOE,
        {"input_layernorm", "post_attention_layernorm", "q_a_layernorm", "kv_a_layernorm", "up_proj"},
    ),
}


def logits(folder, weights=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if weights:
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
    with torch.no_grad():
        return model(TOKENS).logits


def content(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["content"])


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_streaming_gives_transformers_logits_and_smoothing_keeps_them(source, out, tmp_path, kind):
    settings, producers = ARCHITECTURES[kind]
    wanted = logits(save_random(source, kind, settings))
    model = StreamedModel(open_checkpoint(source), "cpu")
    hidden = model.hidden_states(TOKENS, plain_linear)
    with model.running(plain_linear, head_only=True):
        torch.testing.assert_close(model.logits(TOKENS, hidden, 1), wanted[1], atol=1e-4, rtol=1e-4)

    text = build.with_tokenizer(source)
    calibrate(source, calibration := tmp_path / "calibration.safetensors", text)
    factors, tensors = content(calibration)["factors"], load_file(calibration)
    assert {
        name.removesuffix(".weight").rpartition(".")[2]
        for name, (rows, _) in factors.items()
        if rows and name.startswith(L) and "bias" not in name
    } == producers
    weights = {name: tensor.float() for name, tensor in read(source).items()}
    for name, (rows, cols) in factors.items():
        weight = weights.get(name, weights.get(f"{name}.weight"))
        weight *= (tensors[rows].view(-1, *[1] * (weight.ndim - 1)) if rows else 1) * (tensors[cols] if cols else 1)
    torch.testing.assert_close(
        logits(write(tmp_path / "smoothed", weights, read_json(source))), wanted, atol=2e-4, rtol=1e-3
    )

    for_npus = [] if read_json(source)["model_type"] == "falcon_h1" else ["ascend-w8a8-mix"]  # which cannot load it
    for target in (*for_npus, "w8a8-static", "fp8-static", "w8a8"):
        convert(source, out, target, calibration=calibration, overwrite=True)
        assert verify(out, against=source).findings == []
        assert 0 < evaluate(out, source, text, max_tokens=128).kl < (0.05 if "fp8" in target else 0.01)
    assert [path.name for path in out.glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("embedding_width", [64, 32])
def test_a_head_that_calls_the_decoder_inside_its_base_is_scored(source, out, embedding_width):
    wanted = logits(save_random(source, "opt", {"ffn_dim": 96, "word_embed_proj_dim": embedding_width}))
    model = StreamedModel(open_checkpoint(source), "cpu")
    hidden = model.hidden_states(TOKENS, plain_linear)
    with model.running(plain_linear, head_only=True):
        torch.testing.assert_close(model.logits(TOKENS, hidden, 1), wanted[1], atol=1e-4, rtol=1e-4)
    text = build.with_tokenizer(source)
    for options in ({}, {"text": text, "max_tokens": 256}):
        convert(source, out, "w8a8", overwrite=True, **options)
        assert 0 < evaluate(out, source, text, max_tokens=128).kl < 0.01


def test_only_one_layer_and_no_stack_of_experts_is_ever_loaded(source):
    model = StreamedModel(open_checkpoint(write(source, *build.model(experts=4, layers=3))), "cpu")
    loaded = []

    def around(_, run):
        loaded.append(
            {name for name, parameter in model.model.named_parameters() if not parameter.is_meta and "layers" in name}
        )
        return run()

    model.hidden_states(TOKENS, plain_linear, around)
    assert [{name.split(".")[2] for name in names} for names in loaded] == [{"0"}, {"1"}, {"2"}]
    assert not any("experts" in name for names in loaded for name in names)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    tensors, config = build.model(experts=3, size=128)
    mtp = {"model.layers.2.self_attn.o_proj.weight": build.random(256, 256)}
    source = write(
        folder / "source", build.as_fp8(tensors | mtp), config | {"num_nextn_predict_layers": 1}, quantization=build.FP8
    )
    text = build.with_tokenizer(source)
    assert "Wrote" in cli("calibrate", source, folder / "calibration.safetensors", "--text", text).stdout
    return source, folder / "calibration.safetensors", text


def test_what_is_unsafe_or_unseen_is_left_dynamic_and_the_summary_says_why(calibrated, out):
    source, calibration, _ = calibrated
    errors = {
        group: found["smoothed"]["int8-asymmetric"][2]
        for group, found in content(calibration)["inputs"].items()
        if "attn" in group
    }
    limit = sorted(errors.values())[1]
    result = convert(source, out, "ascend-w8a8-mix", calibration=calibration, max_static_error=limit)
    static = {layer.name for layer in result.layers if layer.format == "ascend-w8a8-mix"}
    assert static == {
        name
        for group, error in errors.items()
        if error <= limit
        for name in {group.replace("qkv", leaf) for leaf in "qkv"}
    }
    for reason in (
        "static error is over",
        "no token came this way in calibration: model.layers.2.self_attn.o_proj",
        "routed experts",
    ):
        assert reason in " ".join(result.notes)


def test_mix_experts_get_only_what_their_loader_takes(calibrated, out):
    source, calibration, _ = calibrated
    result = convert(source, out, "ascend-w8a8-mix", calibration=calibration, rules=["*.experts.*=ascend-w8a8-mix"])
    suffixes = {name.rpartition(".")[2] for name in read(out) if f"{L}.mlp.experts.2.up_proj" in name}
    assert suffixes == {"weight", "weight_scale", "weight_offset", "deq_scale", "input_offset"}
    assert "v0.25.1rc1" in result.engines[0].remarks[0]
    assert verify(out, against=source).ok


def test_a_static_target_needs_this_models_calibration(calibrated, tmp_path, out):
    source, calibration, _ = calibrated
    refused(source, out, f"ckptconv calibrate {source}", to="w8a8-static")
    resharded = write(tmp_path / "resharded", read(source), read_json(source), shards=3)
    convert(resharded, tmp_path / "fine", "w8a8-static", calibration=calibration)
    build.rewrite(resharded, lambda tensors: tensors[f"{L}.self_attn.v_proj.weight_scale_inv"].mul_(1.001))
    refused(resharded, out, "other weights", "ckptconv calibrate", to="w8a8-static", calibration=calibration)
    refused(source, out, "not a ckptconv-calibration file", to="w8a8-static", calibration=source / "model.safetensors")
    save_file({}, tmp_path / "newer", {"format": "ckptconv-calibration", "version": "2"})
    refused(source, out, "upgrade", to="w8a8-static", calibration=tmp_path / "newer")


def test_a_static_source_changes_dialect_without_calibration(calibrated, tmp_path, out):
    source, calibration, _ = calibrated
    convert(source, tmp_path / "gpu", "w8a8-static", calibration=calibration)
    convert(tmp_path / "gpu", out, "ascend-w8a8")
    name = f"{L}.self_attn.q_proj"
    assert read(out)[f"{name}.input_scale"] == read(tmp_path / "gpu")[f"{name}.input_scale"]
    assert torch.equal(*(dict(iter_tensors(path, torch.float32))[f"{name}.weight"] for path in (out, tmp_path / "gpu")))
    assert verify(out, against=source).ok
    assert verify(out, against=tmp_path / "gpu").ok


def test_calibrate_never_replaces_another_file(calibrated):
    source, _, text = calibrated
    for output, word in ((source / "new.safetensors", "inside the source"), (text, "not a calibration file")):
        with pytest.raises(CkptconvError, match=word):
            calibrate(source, output, text)


def test_eval_is_a_gate_that_sees_a_wrong_static_scale_on_the_decode_path_only(calibrated, out):
    source, calibration, text = calibrated
    assert evaluate(source, source, text).source_perplexity == pytest.approx(96, rel=0.1)
    convert(source, out, "ascend-w8a8-mix", calibration=calibration)
    sound = json.loads(cli("eval", out, "--against", source, "--text", text, "--max-kl", 0.002, "--json").stdout)
    build.rewrite(out, lambda tensors: tensors[f"{L}.self_attn.v_proj.quant_bias"].add_(100_000))
    assert "Failed" in cli("eval", out, "--against", source, "--text", text, "--max-kl", 0.002, code=1).stdout
    prefill, decode = evaluate(out, source, text).paths
    assert prefill.kl == sound["paths"][0]["kl"] < decode.kl / 10


def test_eval_agrees_with_a_direct_computation(source, out):
    write(source, *build.model(layers=1))
    text = build.with_tokenizer(source)
    text.write_text("".join(chr(33 + token) for token in range(40)))
    convert(source, out, "ascend-w8a16")
    wanted, found = (
        logits(source, weights)[0, :-1].log_softmax(-1) for weights in (None, dict(iter_tensors(out, torch.float32)))
    )
    result = evaluate(out, source, text)
    assert result.kl == pytest.approx((wanted.exp() * (wanted - found)).sum(-1).mean().item(), rel=0.3)
    assert result.source_perplexity == pytest.approx(
        torch.nn.functional.nll_loss(wanted, TOKENS[0, 1:]).exp().item(), rel=1e-4
    )


def quantized_inputs(inputs, name, scale):
    """What an engine makes of a linear's input, as floats."""
    if "w8a8" in name:
        step = inputs.abs().amax(-1, keepdim=True) / 127 if scale is None else scale.float()
        return (inputs / step).round().clamp(-128, 127) * step
    width = {"fp8-block": 128, "mxfp8": 32, "fp8-channel": inputs.shape[-1]}.get(name, inputs.numel())
    groups = inputs.reshape(-1, width)
    step = groups.abs().amax(1, keepdim=True) / 448 if scale is None else scale.float()
    step = step.log2().ceil().exp2() if name == "mxfp8" else step
    return ((groups / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step).view(inputs.shape)


@pytest.mark.parametrize(
    "name",
    ["w8a8", "ascend-w8a8-dynamic", "w8a8-static", "fp8-block", "fp8-channel", "fp8-tensor", "fp8-static", "mxfp8"],
)
def test_eval_quantizes_inputs_as_an_engine_would(source, tmp_path, out, name):
    tensors, config = build.model(layers=1)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:  # every format holds these all but exactly
        tensors[key] = tensors[key].sign() * 448 * 2**-13
    tensors[f"{L}.input_layernorm.weight"][::64] *= 8
    text = build.with_tokenizer(write(source, tensors, config))
    text.write_text("".join(chr(33 + token) for token in range(80)))
    options = (
        {"calibration": tmp_path / "calibration", "smooth": False, "max_static_error": 1} if "static" in name else {}
    )
    if options:
        calibrate(source, tmp_path / "calibration", text)
    convert(source, out, name, **options)
    exact = write(tmp_path / "exact", dict(iter_tensors(out, torch.float32)), config)
    build.with_tokenizer(exact).write_text("".join(chr(33 + token) for token in range(80)))

    model = transformers.AutoModelForCausalLM.from_pretrained(exact, dtype=torch.float32).requires_grad_(False)
    wanted, stored = model(TOKENS.view(1, -1)).logits[0, :-1].log_softmax(-1), read(out)
    for key, module in model.named_modules():
        if key.endswith("_proj"):
            scale = stored.get(f"{key}.input_scale")
            module.register_forward_pre_hook(lambda _, given, scale=scale: quantized_inputs(given[0], name, scale))
            module.register_forward_hook(lambda _, __, output: output.bfloat16().float())
    found = model(TOKENS.view(1, -1)).logits[0, :-1].log_softmax(-1)
    kl = (wanted.exp() * (wanted - found)).sum(-1).mean().item()
    assert evaluate(out, exact, text).kl == pytest.approx(kl, rel=0.1)


def test_a_sub_models_own_buffers_are_computed(source):
    text = SIZES | {"model_type": "gemma", "head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.PaliGemmaConfig(
        text_config=text, vision_config=vision, projection_dim=64, image_token_index=95
    )
    torch.manual_seed(0)
    transformers.PaliGemmaForConditionalGeneration(config).save_pretrained(source)
    whole = transformers.PaliGemmaForConditionalGeneration.from_pretrained(source).requires_grad_(False)
    found = StreamedModel(open_checkpoint(source), "cpu").hidden_states(TOKENS, plain_linear).last_hidden_state
    torch.testing.assert_close(found, whole.model(input_ids=TOKENS, use_cache=False).last_hidden_state)


def test_a_long_text_goes_through_in_passes_and_all_of_it_counts(source, tmp_path, out, monkeypatch):
    tensors, config = build.model(layers=1)
    tensors["model.embed_tokens.weight"][93, 7] = 10  # the one token that sets the range
    text = build.with_tokenizer(write(source, tensors, config | {"max_position_embeddings": 32}))
    text.write_text("~" + text.read_text().replace("~", "!"))
    convert(source, out, "w8a8")
    whole, batches, run = evaluate(out, source, text), [], StreamedModel.hidden_states

    def watched(model, tokens, *rest):
        batches.append(tokens.numel())
        return run(model, tokens, *rest)

    monkeypatch.setattr(architecture, "PASS_TOKENS", 100)
    monkeypatch.setattr(StreamedModel, "hidden_states", watched)
    assert calibrate(source, tmp_path / "calibration", text).tokens == whole.tokens > 600
    assert content(tmp_path / "calibration")["inputs"][f"{L}.self_attn.qkv_proj"]["plain"]["int8"][1] > 12
    found = evaluate(out, source, text)
    assert (found.kl, found.source_perplexity) == pytest.approx((whole.kl, whole.source_perplexity), rel=0.01)
    assert max(batches) <= 128


def test_a_checkpoints_own_code_is_never_run(source, tmp_path):
    tensors, config = build.model(layers=1)
    write(source, tensors, config | {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}})
    (source / "code.py").write_text("raise SystemExit")
    with pytest.raises(CkptconvError, match="own code is never run"):
        calibrate(source, tmp_path / "calibration", build.with_tokenizer(source))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.txt", "one\n\ntwo é"),
        ("a.txt", "\ufeffone\r\n\r\ntwo é\r\n"),
        ("a.jsonl", '{"text": "one"}\n{"text": "two \\u00e9"}'),
        ("a.txt", '\ufeff{"Text": "one"}\r\n\r\n{ "text" : "two é", "id": 1 }\r\n'),
        (
            "a.JSONL",
            '{"messages": [{"role": "user", "content": "one"}, {"content": [{"type": "text", "text": "two é"}]}]}',
        ),
        ("a.json", '[\n "one",\n "two é"\n]'),
    ],
)
def test_text_as_people_save_it(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved.encode())
    assert read_text(tmp_path / name, 1000) == "one\n\ntwo é"


QUESTION, ANSWER = {"role": "user", "content": "Which one?"}, {"role": "assistant", "content": "That one."}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Which one?", "prompt_id": "a1", "messages": [QUESTION, ANSWER]},
        {"completion": "That one.", "prompt": "Which one?"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
        {"prompt": "Which one?", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION]},
        {"instruction": "Which one?", "input": "", "output": "That one."},
        {"instruction": "Which one?", "output": "That one.", "text": "Which one?\n\nThat one."},
        {"question": "Which one?", "id": "a1", "reply": "That one."},
        {"messages": [QUESTION], "generation": "That one.", "model_name": "some model", "time": "2020-01-01 10:00"},
        {"messages": [{"parts": [{"text": "Which one?"}]}, ANSWER]},
        {"conversations": [{"from": "human", "value": "Which one?"}, {"from": "gpt", "value": "That one."}]},
        {"messages": [{"content": [{"type": "image_url", "image_url": {"url": "a"}}, {"text": "Which one?"}]}, ANSWER]},
        {"messages": [QUESTION, {"role": "assistant", "content": None}, ANSWER]},
    ],
)
def test_a_record_gives_its_question_and_its_answer_once_each(tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_text(tmp_path / "a.jsonl", 1000) == "Which one?\n\nThat one."


def test_a_tool_call_is_text_too(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [QUESTION, call]}))
    assert '"weather", "arguments": {"city": "Oslo"}' in read_text(tmp_path / "a.jsonl", 1000)


@pytest.mark.parametrize(
    ("saved", "word"),
    [("é".encode("utf-16"), "not UTF-8"), (b'{"text": "a"}\n{"text"', "line 2"), (b'{"body": "a"}', "only body")],
)
def test_bad_text_is_named(tmp_path, saved, word):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(CkptconvError, match=word):
        read_text(tmp_path / "a.txt", 1000)


def test_a_real_model_keeps_its_quality_only_with_the_safe_defaults(small_model, tidy):
    import pydoc_data.topics

    topics = pydoc_data.topics.topics
    (tidy / "a.txt").write_text(topics["specialnames"])
    (tidy / "b.txt").write_text(topics["debugger"])
    calibrate(small_model, tidy / "calibration", tidy / "a.txt", max_tokens=2048)
    scores = []
    for options in ({}, {"smooth": False, "max_static_error": float("inf")}):
        convert(small_model, tidy / "out", "ascend-w8a8", calibration=tidy / "calibration", overwrite=True, **options)
        scores.append(evaluate(tidy / "out", small_model, tidy / "b.txt", max_tokens=256).kl)
    assert scores[0] < 0.04 < 0.15 < scores[1]


@pytest.mark.parametrize(
    "internal",
    ["transformers.core_model_loading.WeightRenaming", "transformers.conversion_mapping.get_model_conversion_mapping"],
)
def test_moved_internals_are_not_blamed_on_the_config(source, tmp_path, monkeypatch, internal):
    text = build.with_tokenizer(write(source, *build.model(layers=1)))
    calibrate(source, tmp_path / "before.safetensors", text)
    module, _, name = internal.rpartition(".")
    monkeypatch.delattr(sys.modules[module], name)
    with pytest.raises(CkptconvError, match=r"has changed internals(.|\n)*pip install transformers==") as caught:
        calibrate(source, tmp_path / "after.safetensors", text)
    assert "config.json" not in str(caught.value)
