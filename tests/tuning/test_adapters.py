"""`--adapter`, judged by PEFT: its own merge, and the logits of the model with the adapter still apart."""

import build
import foreign
import oracle
import pytest
import torch
import transformers
from build import FP8, L, edit_json, files, read, read_json, refused, write
from oracle import assert_same_tensors
from safetensors.torch import load_file, save_file

import ckptconv

peft = pytest.importorskip("peft")  # a machine that only runs `make test-gpu` may lack it

LINEARS = {"target_modules": "all-linear"}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOKENS = torch.arange(0, 60, 3)[None]
WEIGHTS = "adapter_model.safetensors"


def load(folder):
    generates = "Conditional" not in read_json(folder)["architectures"][0]
    auto = transformers.AutoModelForCausalLM if generates else transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def train(base, *, size=0.05, tokens=None, safe=True, **settings):
    """The model with an adapter that is saved beside it, as `lora`."""
    torch.manual_seed(0)
    model = load(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained(base.with_name("lora"), safe_serialization=safe)
    return model.eval()


@pytest.fixture
def lora(source):
    return source.with_name("lora")


def dense(source, *, tied=False, dtype=torch.float32, **options):
    tensors, config = build.model(hidden=64, size=96, dtype=dtype, **options)
    if tied:
        del tensors["lm_head.weight"]
    return write(source, tensors, config | {"tie_word_embeddings": tied})


def assert_same_logits(out, model):
    with torch.no_grad():
        torch.testing.assert_close(load(out)(TOKENS).logits, model(input_ids=TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        LINEARS,
        LINEARS | {"use_rslora": True, "safe": False},
        LINEARS | {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^model.layers.0.*": 3}},
        LINEARS | {"use_dora": True},
        {"target_modules": [], "target_parameters": ["q_proj.weight"], "alpha_pattern": {"q_proj.weight": 60}},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "o_proj"], "use_dora": True},
        {"target_modules": ["q_proj"], "lora_bias": True},
        {"target_modules": ["q_proj"], "bias": "all"},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm", "down_proj"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens"], "tokens": 101},
        {"target_modules": ["v_proj"], "trainable_token_indices": [9, 3], "tokens": 101},
        {"target_modules": ["v_proj"], "trainable_token_indices": {"embed_tokens": [3], "lm_head": [5, 6]}},
    ],
    ids=str,
)
def test_the_weights_are_those_of_pefts_merge(source, lora, out, settings, small_bands):
    model = train(dense(source, bias=True), **settings)
    ckptconv.convert(source, out, "fp32", adapter=lora)
    assert_same_logits(out, model)
    torch.testing.assert_close(read(out), model.merge_and_unload().state_dict(), rtol=1e-6, atol=1e-7)
    assert ckptconv.verify(out, against=source, adapter=lora).ok
    assert not ckptconv.verify(out, against=source).ok


def test_a_sixteen_bit_model_is_rounded_once(source, lora, out):
    model = train(dense(source, dtype=torch.bfloat16), modules_to_save=["norm", "lm_head"], **LINEARS)
    ckptconv.convert(source, out, "bf16", adapter=lora)
    for name, wanted in model.merge_and_unload().state_dict().items():
        assert (read(out)[name] != wanted.bfloat16()).float().mean() < 1e-3  # sums may end in another last bit


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        (LINEARS, True),
        (LINEARS | {"tokens": 101}, True),
        (LINEARS | {"trainable_token_indices": [3, 9]}, True),
        (LINEARS | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        (LINEARS | {"modules_to_save": ["embed_tokens"]}, False),
        (LINEARS | {"modules_to_save": ["embed_tokens"], "tokens": 101}, False),
        (LINEARS | {"trainable_token_indices": {"lm_head": [6, 9]}}, False),
        (LINEARS | {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [6, 9]}}, False),
        (LINEARS | {"modules_to_save": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
    ],
    ids=str,
)
def test_a_tied_head_is_untied_only_if_training_took_it_apart(source, lora, out, settings, stays_tied):
    model = train(dense(source, tied=True), **settings)
    result = ckptconv.convert(source, out, "fp32", adapter=lora)
    assert_same_logits(out, model)
    assert read_json(out)["tie_word_embeddings"] == stays_tied != ("lm_head.weight" in read(out))
    assert any("no longer tied" in note for note in result.notes) != stays_tied


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("Qwen3MoeForCausalLM", STACKS | {"rank_pattern": {"down_proj": 2}}),
        ("Qwen3MoeForCausalLM", STACKS | {"target_parameters": ["experts.down_proj", "mlp.gate.weight"]}),
        ("MixtralForCausalLM", STACKS | {"target_parameters": ["experts.gate_up_proj", "mlp.gate.weight"]}),
        ("GraniteMoeForCausalLM", STACKS),
        ("GptOssForCausalLM", STACKS),
        ("Llama4ForCausalLM", STACKS),
        ("GPT2LMHeadModel", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
        ("Gemma3ForConditionalGeneration", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_families_with_other_names_and_layouts(tiny, source, lora, out, architecture, settings):
    ckptconv.convert(tiny(architecture), source, "fp32")
    model = train(source, size=0.01, **settings)
    ckptconv.convert(source, out, "fp32", adapter=lora)
    assert_same_logits(out, model)


@pytest.mark.parametrize("layout", ["split", "stacked"])
@pytest.mark.parametrize("is_old", [False, True])
def test_square_stacks_either_way_round(source, lora, out, layout, is_old):
    original = write(source.with_name("original"), *build.model(experts=3, hidden=64, size=64, dtype=torch.float32))
    ckptconv.convert(original, source, "fp32", experts=layout, engine="transformers")
    model = train(source, target_modules=[], target_parameters=["experts.down_proj"])
    if is_old:  # its update is the transpose
        tensors = load_file(lora / WEIGHTS)
        for name in [name for name in tensors if "lora_A" in name]:
            down, up = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = up.view(64, 4, 3).permute(2, 1, 0).reshape(12, 64).contiguous()
            tensors[other] = down.view(3, 4, 64).permute(2, 1, 0).reshape(64, 12).contiguous()
        save_file(tensors, lora / WEIGHTS)
        edit_json(lora, "adapter_config.json", lambda it: it.update(peft_version="0.18.1"))
    ckptconv.convert(source, out, "fp32", adapter=lora, engine="transformers")
    assert_same_logits(out, model)


@pytest.fixture
def release(source):
    """An FP8 release, and a light adapter that was trained on its decoded weights."""
    tensors, config = build.model()
    write(source, build.as_fp8(tensors), config, quantization=FP8 | {"ignored_layers": ["lm_head"]})
    ckptconv.convert(source, decoded := source.with_name("decoded"), "fp32")
    model = train(decoded, size=2e-4, target_modules=["q_proj", "down_proj"])
    return read(decoded), model.merge_and_unload().state_dict()


@pytest.mark.parametrize("target", ["like", "fp8-block", "w8a8"])
def test_a_light_update_survives_in_eight_bits(source, lora, out, release, target):
    before, after = release
    result = ckptconv.convert(
        source, out, adapter=lora, **({"like": source} if target == "like" else {"to": target, "engine": "vllm"})
    )
    found = dict(ckptconv.iter_tensors(out, torch.float32))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    update, kept = (torch.cat([(it[name] - before[name]).flatten() for name in changed]) for it in (after, found))
    assert update.abs().mean() < 0.1 * before[changed[0]].abs().mean() / 16  # a tenth of a step
    assert float(kept @ update / (update @ update)) == pytest.approx(1, abs=0.1)
    assert any("merged into 4 of the layers" in note for note in result.notes)
    assert ckptconv.verify(out, against=source, adapter=lora).ok
    if target != "w8a8":
        untouched = (name for name in read(source) if "q_proj" not in name and "down_proj" not in name)
        for name in untouched:
            oracle.assert_same_bits(read(out)[name], read(source)[name], name)


@pytest.mark.parametrize("target", ["int4", "nvfp4a16", "ascend-w8a8-dynamic"])
def test_any_target_gets_the_bytes_of_a_merged_float32_copy(source, lora, out, target, device):
    train(dense(source, dtype=torch.bfloat16), **LINEARS)
    ckptconv.convert(source, out, target, adapter=lora, device=device)
    ckptconv.convert(source, merged := out.with_name("merged"), "fp32", adapter=lora)
    wide = {name: it if "_proj" in name else it.bfloat16() for name, it in read(merged).items()}
    ckptconv.convert(write(merged, wide, read_json(source)), copy := out.with_name("copy"), target)
    assert_same_tensors(read(out), read(copy))


def test_the_tokenizer_is_the_adapters_and_an_adapter_beside_the_weights_merges(source, lora, out):
    model = train(dense(source), **LINEARS)
    build.fill(source, ["tokenizer.json", "special_tokens_map.json", "chat_template.jinja", "LICENSE"], "base")
    build.fill(lora, ["tokenizer.model", "tokenizer_config.json", "optimizer.pt"], "tuned")
    ckptconv.convert(source, out, "fp32", adapter=lora)
    copied = {name: data for name, data in files(out).items() if not name.startswith(("model", "config"))}
    kept = dict.fromkeys(("chat_template.jinja", "LICENSE"), b"base")
    assert copied == kept | dict.fromkeys(("tokenizer.model", "tokenizer_config.json"), b"tuned")
    for name in (WEIGHTS, "adapter_config.json"):
        (lora / name).rename(source / name)
    refused(source, beside := out.with_name("beside"), f"--adapter {source}")
    ckptconv.convert(source, beside, "fp32", adapter=source)
    assert not list(beside.glob("adapter*"))
    assert_same_logits(beside, model)


def test_a_link_in_the_adapters_folder_leaks_nothing(source, lora, out, tmp_path):
    train(dense(source), **LINEARS)
    (lora / "tokenizer.json").symlink_to(build.fill(tmp_path, ["secret"]) / "secret")
    refused(source, out, "tokenizer.json", "leaves the checkpoint", adapter=lora)


Q = f"base_model.model.{L}.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"next_years_config": {"a": 1}}, {}, "next_years_config"),
        ({"use_dora": True}, {}, "not what its settings call for"),
        ({"r": 5}, {}, "needs 5x64"),
        ({"lora_alpha": "a lot"}, {}, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, {}, "bad regex"),
        ({}, {f"{Q}.lora_B.weight": None}, "not what its settings call for"),
        ({}, {f"{Q}.lora_B.weight": torch.zeros(0)}, "gather"),
        ({}, {f"{Q}.lora_B.weight": torch.full((64, 4), torch.nan)}, "lora_B.weight holds NaN"),
        ({}, {f"{Q}.lora_B.bias": torch.zeros(64)}, "which has none"),
        ({}, {f"{Q}.lora_E": torch.zeros(4)}, "lora_E belongs to nothing"),
        ({}, {"base_model.model.score.weight": torch.zeros(2, 64)}, "score.weight belongs to nothing"),
        ({}, {"base_model.model.lm_head.weight": torch.zeros(99, 64)}, "lm_head has 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_merged_is_refused_by_name(source, lora, out, settings, tensors, words):
    train(dense(source), target_modules=["q_proj"])
    edit_json(lora, "adapter_config.json", lambda it: it.update(settings))
    changed = load_file(lora / WEIGHTS) | tensors
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, lora / WEIGHTS)
    refused(source, out, words, adapter=lora)


def test_wrong_folders_say_what_to_do(source, lora, out):
    train(dense(source), **LINEARS)
    refused(lora, out, f"its base is {source}", f"--adapter {lora}")
    refused(source, out, "has no adapter_model.safetensors", adapter=source)
    refused(source, lora / "merged", "lies inside", adapter=lora)


def test_a_smoothed_base_or_the_bases_calibration_is_refused(source, lora, out, tmp_path):
    text = build.with_tokenizer(dense(source, dtype=torch.bfloat16))
    train(source, **LINEARS)
    ckptconv.calibrate(source, calibration := tmp_path / "calibration", text)
    refused(source, out, "calibration", to="w8a8-static", adapter=lora, calibration=calibration)
    ckptconv.convert(source, smoothed := tmp_path / "smoothed", "w8a8-static", calibration=calibration)
    refused(smoothed, out, "is smoothed", adapter=lora)
    assert ckptconv.convert(source, out, "int4", adapter=lora, text=text).rounding.fitted
    assert ckptconv.verify(out, against=source, adapter=lora).ok


@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_stored_head_keeps_its_values_under_a_config_that_ties_it(source, lora, out, is_a_copy):
    tensors, config = build.model(hidden=64, size=96, dtype=torch.float32)
    tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"]} if is_a_copy else {}
    model = train(write(source, tensors, config | {"tie_word_embeddings": True}), target_modules=["q_proj"])
    assert "merged into 2 of" in ckptconv.convert(source, out, "fp32", adapter=lora).notes[0]
    assert_same_logits(out, model)


def test_awqs_smoothing_is_remembered_through_conversions(source, lora, out, tmp_path):
    train(dense(source, dtype=torch.bfloat16), **LINEARS)
    awq, floats = tmp_path / "awq" / source.name, tmp_path / "floats"
    foreign.release(awq, "awq", read(source), read_json(source))
    ckptconv.convert(awq, repacked := tmp_path / "repacked", "int4")
    ckptconv.convert(repacked, floats, "bf16")
    recipe = build.fill(dense(tmp_path / "recipe"), ["recipe.yaml"], "AWQModifier: {}")
    for base in (awq, repacked, floats, recipe):
        refused(base, out, "is smoothed", adapter=lora)
    edit_json(lora, "adapter_config.json", lambda it: it.update(base_model_name_or_path=str(awq)))
    ckptconv.convert(awq, out, "int4", adapter=lora)
    assert ckptconv.verify(out, against=awq, adapter=lora).ok


@pytest.mark.parametrize(
    "settings",
    [
        {"transform_config": {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}},
        {"spinquant_config": {"r1": True, "r2": True, "online_r1_rotation": False}},
        {"algo_config": [{"name": "rotation"}]},
    ],
    ids=str,
)
def test_another_tools_folded_rotation_is_remembered_too(source, lora, out, tmp_path, settings):
    train(dense(source, dtype=torch.bfloat16), **LINEARS)
    foreign.release(base := tmp_path / "base", "compressed-tensors", read(source), read_json(source))
    edit_json(base, "config.json", lambda it: it["quantization_config"].update(settings))
    ckptconv.convert(base, floats := tmp_path / "floats", "bf16")
    for each in (base, floats):
        refused(each, out, "or rotated", adapter=lora)


def test_an_update_to_four_bits_stays_on_their_grid(source, lora, out):
    tensors, config = build.model(hidden=64, size=96, dtype=torch.float16)
    before = foreign.release(source, "gptq", tensors, config, symmetric=True)
    train(write(source.with_name("floats"), before, config), size=2e-4, **LINEARS)
    result = ckptconv.convert(source, out, "int4", adapter=lora)
    assert torch.equal(read(out)[f"{L}.mlp.up_proj.weight_scale"], read(source)[f"{L}.mlp.up_proj.scales"].T)
    assert next(it for it in result.formats if it.format == "int4").tuned_layers == 14


def test_a_state_dict_that_is_still_wrapped_is_refused(source, out):
    state = train(dense(source), **LINEARS).base_model.model.state_dict()
    refused(write(source, state, read_json(source)), out, "base_layer.weight", "--adapter")
    assert not ckptconv.verify(source).ok
