"""`quantize_stream` gives what `convert` writes for the same model, once transformers has saved it."""

import weakref

import build
import pytest
import torch
import transformers
from build import L, read, write
from oracle import assert_same_tensors

import ckptconv
from ckptconv.tuning import stream_plan

GATE = f"{L}.mlp.gate_proj.weight"


def tuned(folder, saved, device="cpu"):
    """A trainer's model after a light step from that checkpoint, which is also saved."""
    ckptconv.convert(folder, decoded := saved.with_name("decoded"), "bf16", overwrite=True)
    sees_images = "Conditional" in build.read_json(folder)["architectures"][0]
    auto = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(decoded)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 2e-4 * torch.randn_like(parameter)
    model.save_pretrained(saved)
    return model.to(device)


def streamed(pairs, **options):
    return {name: tensor.cpu() for name, tensor in ckptconv.quantize_stream(pairs, **options)}


@pytest.mark.parametrize(
    ("architecture", "target"),
    [
        *(("LlamaForCausalLM", it) for it in ("fp8-tensor", "w8a8", "int4", "nvfp4a16", "ascend-w4a8")),
        *(("Qwen3MoeForCausalLM", it) for it in ("fp8-block", "nvfp4a16")),
        ("MixtralForCausalLM", "fp8-channel"),
        ("DeepseekV3ForCausalLM", "fp8-block"),
        ("GraniteMoeForCausalLM", "w8a8"),
        ("Llama4ForCausalLM", "fp8-channel"),
        ("Gemma3ForConditionalGeneration", "w8a8"),
    ],
)
def test_the_bytes_are_those_of_convert(tiny, source, out, tmp_path, architecture, target, small_bands):
    ckptconv.convert(tiny(architecture), release := tmp_path / "release", target)
    model = tuned(release, source)
    ckptconv.convert(source, out, like=release)
    found = streamed(model.state_dict(), like=release)
    assert_same_tensors({name: found[name] for name in read(out)}, read(out))
    assert all(name.endswith("lm_head.weight") for name in found.keys() - read(out).keys())
    block = (1, 32) if target == "int4" else None
    ckptconv.convert(source, out, target, block=block, overwrite=True)
    found = streamed(model.state_dict(), to=target, block=block, config=model.config.to_dict())
    wanted = {name: it for name, it in read(out).items() if "vision_tower" not in name}  # saved as it was loaded
    assert_same_tensors({name: found[name] for name in wanted}, wanted)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU: `make test-gpu`")
@pytest.mark.parametrize("target", ["fp8-block", "w8a8", "nvfp4a16"])
def test_a_gpu_gives_the_same_bytes_and_keeps_them(source, out, target):
    tensors, config = build.model(experts=2)
    ckptconv.convert(write(source, tensors, config), out, target)
    found = dict(ckptconv.quantize_stream({name: it.cuda() for name, it in tensors.items()}, like=out))
    assert all(tensor.is_cuda for tensor in found.values())
    assert_same_tensors({name: it.cpu() for name, it in found.items()}, streamed(tensors, like=out))


@pytest.fixture
def tensors(source, out):
    """Those of a dense model, whose release is `out`."""
    tensors, config = build.model()
    ckptconv.convert(write(source, tensors, config), out, "nvfp4", input_scale=1)
    return tensors


def test_an_iterator_may_reuse_its_buffer_and_is_read_only_as_needed(tensors, out):
    buffer, taken, found = torch.empty(1 << 20, dtype=torch.bfloat16), [], {}

    def gathered():
        for name, tensor in tensors.items():
            taken.append(name)
            gathered = buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
            yield f"module._orig_mod.{name}", torch.nn.Parameter(gathered)

    for name, tensor in ckptconv.quantize_stream(gathered(), like=out):
        found[name] = tensor.clone()
        assert name.startswith(taken[-1].rsplit(".", 2)[0])
    assert_same_tensors(found, streamed(tensors, like=out))
    assert found.keys() == read(out).keys()


def test_no_tensor_is_kept_after_its_turn(tensors, out):
    seen = []

    def gathered():
        for name, tensor in tensors.items():
            assert sum(it() is not None for it in seen) <= 3
            copy = tensor.clone()
            seen.append(weakref.ref(copy.untyped_storage()))
            yield name, copy

    assert sum(1 for _ in ckptconv.quantize_stream(gathered(), like=out)) == len(read(out))


def test_the_plan_is_made_once_and_again_if_the_reference_changes(tensors, source, out, monkeypatch):
    drafts, draft_like = [], stream_plan.draft_like
    monkeypatch.setattr(stream_plan, "draft_like", lambda *it: drafts.append(it) or draft_like(*it))
    buckets = [{name: it for name, it in tensors.items() if (".mlp." in name) == side} for side in (True, False)]
    assert_same_tensors(streamed(buckets[0], like=out) | streamed(buckets[1], like=out), streamed(tensors, like=out))
    assert len(drafts) == 1
    ckptconv.convert(source, out, "w8a8", overwrite=True)
    assert_same_tensors(streamed({name: it.float() for name, it in tensors.items()}, like=out), read(out))


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (lambda it: {GATE: it[GATE]}, "without model.layers.0.mlp.up_proj"),
        (lambda it: {GATE: it[GATE][:100]}, "is 100x256, where the model has 384x256"),
        (lambda it: {GATE: it[GATE].to("meta")}, "full_tensor"),
        (lambda it: {GATE: it[GATE].to(torch.int8)}, "not a float type"),
        (lambda it: it | {GATE: it[GATE] * torch.nan}, "gate_proj.weight holds NaN"),
        (lambda it: {"lm_head.weight": it["lm_head.weight"] * torch.nan}, "lm_head.weight holds NaN"),
        (lambda it: {f"{L}.mlp.gate_proj.lora_A.weight": it[GATE]}, "merge the adapter"),
        (lambda it: {"model.norm.weight": it["model.norm.weight"] * 3}, "as after smoothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_wrong_is_refused_by_name(tensors, out, pairs, words):
    with pytest.raises(ckptconv.CkptconvError, match=words):
        streamed(pairs(tensors), like=out)


@pytest.mark.parametrize("record", ["ckptconv/smoothing.safetensors", "ckptconv/rotation.json"])
def test_a_record_that_cannot_be_read_is_not_taken_for_none(tensors, out, record):
    (out / "tokenizer.json").symlink_to(out / "gone")
    assert streamed(tensors, like=out).keys() == read(out).keys()
    (out / record).parent.mkdir(exist_ok=True)
    (out / record).symlink_to(out / "gone")
    with pytest.raises(ckptconv.CkptconvError, match=f"{record} of .* is a link to nothing"):
        streamed(tensors, like=out)


def test_a_reference_that_another_tool_smoothed_is_refused(source, out):
    tensors, config = build.model()
    ckptconv.convert(write(source, tensors, config), out, "w8a8")
    (out / "recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: {smoothing_strength: 0.8}\n")
    with pytest.raises(ckptconv.CkptconvError, match="is smoothed or rotated"):
        streamed({GATE: tensors[GATE]}, like=out)


def test_one_ranks_share_of_a_stack_is_not_taken_for_the_first_experts(source, out):
    ckptconv.convert(write(source, *build.model(experts=4, size=128)), out, "w8a8")
    with pytest.raises(ckptconv.CkptconvError, match="down_proj is not in"):
        streamed({f"{L}.mlp.experts.down_proj": build.random(2, 256, 128)}, like=out)


@pytest.mark.parametrize("options", [{}, {"to": "w8a8"}, {"like": ".", "to": "w8a8"}])
def test_options_that_name_no_one_target_are_refused_at_once(options):
    with pytest.raises(ckptconv.CkptconvError, match="`like"):
        ckptconv.quantize_stream({}, **options)
