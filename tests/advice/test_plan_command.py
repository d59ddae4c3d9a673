"""`plan`, against what `convert`, `verify` and `inspect` then find."""

import json
import shlex

import build
import pytest
from build import FP8, cli, write

import ckptconv
from benchmarks import checkpoints
from ckptconv import CkptconvError, convert, inspect, plan
from ckptconv.advice.quality import REFERENCE_KL
from ckptconv.engines.room import resident_bytes
from ckptconv.formats.catalog import FORMATS
from ckptconv.storage.windows import Reader

ROUTERS = {"modules_to_not_convert": ["lm_head", *(f"model.layers.{number}.mlp.gate" for number in range(3))]}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return checkpoints.full_deepseek_headers(tmp_path_factory.mktemp("deepseek") / "model")


def small_moe(folder, *, fp8=False):
    tensors, config = build.model(experts=4, hidden=512, size=512, layers=3)
    return write(folder, build.as_fp8(tensors) if fp8 else tensors, config, quantization=FP8 | ROUTERS if fp8 else None)


def option(advice, format):
    return next(it for it in advice.options if it.format == format)


def run(command):
    return cli(*shlex.split(command)[1:])


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "910b", "mi300x"])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_the_printed_commands_run_and_give_the_sizes_that_were_said(tmp_path, monkeypatch, gpu, fp8):
    monkeypatch.chdir(tmp_path)
    source = small_moe(tmp_path / "my model", fp8=fp8).name
    printed = [line.strip() for line in cli("plan", source, "--gpu", gpu, "--cards", 2).stdout.splitlines()]
    advice = plan(source, gpu, 2)
    assert set(option(advice, advice.recommended).commands.values()) < set(printed)
    assert sum(it.fits for it in advice.options) > 4
    for found in advice.options:
        serving = {"gpu": gpu, "engine": advice.engine, "tp": 2}
        if found.fits and not found.needs_text:
            *ours, serve = found.commands.values()
            assert "Passed" in [run(command) for command in ours][-1].stdout
            written = inspect(shlex.split(serve)[2], **serving | {"tp": found.tp, "ep": found.ep})
            assert found.rank_bytes == resident_bytes(written.rank)
            assert found.bytes == pytest.approx(written.bytes, rel=0.005)
        elif not found.loads and "was not read" not in found.reason:  # `convert` then only warns
            with pytest.raises(CkptconvError):
                convert(source, "refused", found.format, **serving, dry_run=True)


@pytest.mark.parametrize("name", ["GraniteMoeForCausalLM", "Qwen3VLMoeForConditionalGeneration", "Gemma3ForCausalLM"])
def test_sizes_hold_for_stacked_experts_and_towers(tiny, tmp_path, name):
    for found in plan(tiny(name), "h100", 2).options:
        if found.loads and found.format in ("fp8-block", "w8a8", "int4"):
            serving = {"engine": "vllm", "gpu": "h100", "tp": found.tp, "ep": found.ep}
            convert(tiny(name), tmp_path / found.format, found.format, **serving)
            written = inspect(tmp_path / found.format, **serving)
            assert found.rank_bytes == resident_bytes(written.rank)
            assert found.bytes == pytest.approx(written.bytes, rel=0.01)


def test_less_memory_gets_fewer_bits_and_then_more_cards(source):
    small_moe(source)
    roomy = plan(source, "h100", context=64)
    assert (roomy.recommended, roomy.options[0].is_source, roomy.reserve) == ("bf16", True, round(roomy.memory * 0.15))
    cache = 64 * 3 * 2 * 2 * 128 * 2
    for format in ("fp8-block", "nvfp4a16"):
        memory = int((option(roomy, format).rank_bytes + cache) / 0.85)
        assert not option(plan(source, "h100", context=64, memory=memory - 100), format).fits
        tight = plan(source, "h100", context=64, memory=memory + 100)
        assert (tight.recommended, option(tight, format).kv_tokens) == (format, 64)
    least = min(it.rank_bytes for it in roomy.options if it.loads)
    command = "plan", source, "--gpu", "h100", "--context", 64, "--memory", least
    shown = json.loads(cli(*command, "--json", code=1).stdout)
    assert (shown["ok"], shown["cards_needed"], any(it["fits"] for it in shown["options"])) == (False, 2, False)
    assert "2 cards would do" in cli(*command, code=1).stdout


def test_deepseek_on_real_machines(deepseek, monkeypatch):
    monkeypatch.setattr(Reader, "__init__", None)  # no tensor's data may be read
    on_h200 = plan(deepseek, "h200", 8)
    assert (on_h200.recommended, on_h200.options[0].is_source) == ("fp8-block", True)
    assert on_h200.options[0].rank_bytes == pytest.approx(673e9 / 8, rel=0.05)
    on_a100 = plan(deepseek, "a100", 8)
    assert option(on_a100, on_a100.recommended).loss == "clear"
    assert (option(on_a100, "fp8-block").runs, option(on_a100, "w8a8").runs) == ("weight-only", "native")
    assert "sm_90" in option(on_a100, "w4afp8").reason
    assert plan(deepseek, "910b", 16).recommended == "ascend-w8a8-dynamic"
    too_few = plan(deepseek, "rtx4090", 8)
    assert (too_few.ok, too_few.cards_needed) == (False, 32)


def test_experts_are_shared_out_whole_where_thin_slices_would_be_padded(deepseek):
    advice = plan(deepseek, "t4", 64)
    assert advice.ok and option(advice, advice.recommended).ep == 64


def test_a_source_is_offered_as_it_is_only_where_it_is_known_to_load(source, out):
    convert(small_moe(source), out, "nvfp4a16")
    assert plan(out, "h100").options[0].is_source
    on_npu = plan(out, "910b")
    assert on_npu.recommended == "bf16" and not option(on_npu, "nvfp4a16").loads
    build.edit_json(source, "config.json", lambda it: it.update(moe_intermediate_size=1024, intermediate_size=1024))
    assert "the config makes it" in cli("plan", source, "--gpu", "h100", code=2).stderr


@pytest.mark.parametrize("name", ["PhimoeForCausalLM", "Llama4ForConditionalGeneration"])
def test_a_models_own_norm_biases_are_not_taken_for_smoothing(tiny, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    commands = option(plan(tiny(name), "910b"), "ascend-w8a8-dynamic").commands
    assert run(commands["convert"]) and "Passed" in run(commands["verify"]).stdout


def test_verify_and_inspect_know_a_cards_memory(deepseek, source):
    def codes(checkpoint, **options):
        result = ckptconv.verify(checkpoint, headers_only=True, **options)
        return [it.code for it in result.findings if it.code.endswith("room")]

    assert codes(deepseek, gpu="rtx4090") == ["no-room"]
    held = resident_bytes(inspect(small_moe(source), tp=2, gpu="h100").rank)
    assert codes(source, gpu="h100", tp=2) == []
    assert codes(source, gpu="h100", tp=2, memory=held - 1) == codes(source, tp=1, memory=held + 1) == ["no-room"]
    assert codes(source, gpu="h100", tp=2, memory=held + 1) == ["little-room"]
    assert codes(source, gpu="h100", memory=held + 1) == ["little-room"]  # no ranks were named, and two would do
    assert "no: the weights take" in cli("inspect", source, "--tp", 2, "--memory", held - 1, code=1).stdout
    assert inspect(source, gpu="A100 40GB").memory * 2 == inspect(source, gpu="a100-80gb").memory == 80 << 30


def test_a_split_that_does_not_divide_takes_fewer_cards(source):
    advice = plan(small_moe(source), "h100", 6, engine="sglang", kv_dtype="fp8", context="2k")
    assert advice.options[0].tp == 4 and "4 of the 6" in advice.notes[0]
    assert advice.options[0].commands["serve"].endswith("--tp-size 4 --context-length 2048 --kv-cache-dtype fp8_e4m3")
    assert option(advice, "w8a8").commands["serve"].endswith("--quantization w8a8_int8")


def test_the_output_is_never_inside_the_source(source, monkeypatch):
    monkeypatch.chdir(small_moe(source))
    run(option(plan(".", "h100"), "w8a8").commands["convert"])
    assert (source.parent / "source-w8a8" / "config.json").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--gpu", "sm_90"), "--memory"),
        (("--gpu", "h1000"), "h100"),
        (("--gpu", "h100", "--cards", 0), "1 to 1,024"),
        (("--gpu", "h100", "--context", "lots"), "32k"),
        (("--gpu", "h100", "--context", "8k"), "4,096 positions"),
        (("--gpu", "h100", "--memory", 80), "80GB"),
        (("--gpu", "910b", "--engine", "sglang"), "vllm-ascend"),
    ],
)
def test_bad_options_are_named(source, options, words):
    tensors, config = build.model()
    write(source, tensors, config | {"max_position_embeddings": 4096})
    assert words in cli("plan", source, *options, code=2).stderr


def test_every_format_for_dense_models_has_a_measured_kl():
    assert FORMATS.keys() - REFERENCE_KL.keys() == {"w4afp8"}
