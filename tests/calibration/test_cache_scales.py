"""FP8 KV-cache scales: measured, written, carried, verified and emulated. The oracle is transformers, run whole."""

import json
from pathlib import Path

import build
import pytest
import torch
import transformers
from build import L, edit_json, read, read_json, refused
from oracle import assert_same_tensors
from random_models import MLA, MOE, save_random
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ckptconv import CkptconvError, calibrate, convert, diff, evaluate, verify
from ckptconv.calibration import architecture
from ckptconv.checkpoint.opening import open_checkpoint

A = f"{L}.self_attn"
STEP = 2 / 448
RELEASED = Path(__file__).parents[1] / "released" / "3e7005f"
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
KINDS = {"llama": {}, "qwen3": {"head_dim": 16}, "phi3": {}, "qwen3_5_text": HYBRID}


class Cache(transformers.DynamicCache):
    """Stores what `change` makes of each layer's keys and values."""

    def __init__(self, model, change):
        super().__init__(config=model.config)
        self._change = change

    def update(self, keys, values, layer, *more, **named):
        return super().update(*self._change(layer, keys, values), layer, *more, **named)


def run_whole(folder, text, change=lambda _, *cached: cached):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = architecture.token_batch(open_checkpoint(folder), text, 2048)
    with torch.no_grad():
        return model(tokens, cache=Cache(model, change)).logits[:, :-1].log_softmax(-1)


def peaks_of(folder, text):
    peaks = {}

    def see(layer, *cached):
        peaks.update({(layer, side): float(it.abs().max()) for side, it in zip("kv", cached, strict=True)})
        return cached

    run_whole(folder, text, see)
    return peaks


def scales_of(folder):
    found = {name: it for name, it in read(folder).items() if name.endswith((".k_scale", ".v_scale"))}
    return {(int(name.split(".")[2]), name[-7]): float(it) for name, it in found.items()}


def without_scales(folder):
    return {name: it for name, it in read(folder).items() if not name.endswith((".k_scale", ".v_scale"))}


def codes(folder, **options):
    return [finding.code for finding in verify(folder, **options).findings]


def calibrated(folder, kind="llama", settings=None):
    text = build.with_tokenizer(save_random(folder, kind, KINDS[kind] if settings is None else settings))
    calibrate(folder, calibration := folder.with_suffix(".safetensors"), text)
    return text, calibration


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A float model, a text, its calibration, and its conversion with scales."""
    source, release = (tmp_path_factory.mktemp("cache") / name for name in ("source", "release"))
    text, calibration = calibrated(source)
    convert(source, release, "fp8-channel", calibration=calibration, smooth=False, kv_dtype="fp8")
    return source, text, calibration, release


@pytest.fixture
def release(llama, tmp_path):
    convert(llama[3], tmp_path / "release", "fp8-channel")
    return tmp_path / "release"


class TestMeasuring:
    @pytest.mark.parametrize("kind", KINDS)
    def test_scales_cover_what_is_cached_in_every_pass_with_and_without_smoothing(self, tmp_path, kind, monkeypatch):
        monkeypatch.setattr(architecture, "PASS_TOKENS", 100)
        text, calibration = calibrated(source := tmp_path / "source", kind)
        convert(source, plain := tmp_path / "plain", "w8a8", calibration=calibration, smooth=False, kv_dtype="fp8")
        wanted = peaks_of(source, text)
        assert scales_of(plain) == pytest.approx({key: peak * STEP for key, peak in wanted.items()}, rel=1e-3)
        assert codes(plain, against=source) == []

        convert(source, smoothed := tmp_path / "smoothed", "w8a8", calibration=calibration, kv_dtype="fp8")
        convert(smoothed, tmp_path / "floats", "fp32")
        moved = peaks_of(tmp_path / "floats", text)
        assert scales_of(smoothed) == pytest.approx({key: peak * STEP for key, peak in moved.items()}, rel=0.05)
        assert kind != "llama" or moved != pytest.approx(wanted, rel=0.1)

    @pytest.mark.parametrize("options", [{"to": "fp8-channel"}, {"to": "w8a8"}, {"to": "nvfp4a16", "rotate": True}])
    def test_a_text_gives_scales_and_changes_nothing_else(self, llama, tmp_path, options):
        source, text, *_ = llama
        convert(source, tmp_path / "plain", text=text, **options)
        convert(source, out := tmp_path / "scaled", text=text, kv_dtype="fp8", **options)
        assert_same_tensors(without_scales(out), read(tmp_path / "plain"))
        convert(out, tmp_path / "floats", "fp32")
        wanted = {key: peak * STEP for key, peak in peaks_of(tmp_path / "floats", text).items()}
        assert scales_of(out) == pytest.approx(wanted, rel=0.3)

    def test_a_dry_run_plans_them(self, llama, out):
        source, text, _, release = llama
        assert convert(source, out, "fp8-channel", text=text, kv_dtype="fp8", dry_run=True).tensors == len(
            read(release)
        )

    def test_a_latent_gets_1_unless_it_would_be_clipped(self, source, out, tmp_path):
        text, calibration = calibrated(source, "deepseek_v3", MLA | MOE)
        with safe_open(calibration, "pt") as file:
            measured = json.loads(file.metadata()["content"])["cache"][A]["plain"]
        assert measured == pytest.approx([peaks_of(source, text)[0, side] for side in "kv"], rel=1e-3)
        convert(source, out, "fp8-channel", calibration=calibration, kv_dtype="fp8")
        assert scales_of(out) == {(layer, side): 1 for layer in range(2) for side in "kv"}

        build.rewrite(source, lambda it: it[f"{A}.kv_a_layernorm.weight"].mul_(1000))
        calibrate(source, calibration, text)
        options = {"to": "fp8-channel", "calibration": calibration, "smooth": False, "kv_dtype": "fp8"}
        refused(source, tmp_path / "clipped", "clip it at 448", **options)

    def test_a_calibration_file_from_before_them_is_refused_only_for_them(self, out):
        options = {"to": "w8a8-static", "calibration": RELEASED / "calibration.safetensors", "kv_dtype": "fp8"}
        refused(RELEASED / "source", out, "did not measure them", "ckptconv calibrate", **options)

    @pytest.mark.parametrize("peaks", [[1], [-1, 1], [1, 1e300], ["a", 1]])
    def test_damaged_peaks_are_refused(self, llama, out, tmp_path, peaks):
        source, _, calibration, _ = llama
        with safe_open(calibration, "pt") as file:
            metadata = file.metadata()
        content = json.loads(metadata["content"])
        content["cache"][A]["plain"] = peaks
        save_file(load_file(calibration), tmp_path / "bad", metadata | {"content": json.dumps(content)})
        refused(source, out, "is damaged", to="fp8-channel", calibration=tmp_path / "bad", kv_dtype="fp8")

    @pytest.mark.parametrize(
        ("options", "words"),
        [
            ({"to": "fp8-channel"}, "pass --text FILE"),
            ({"to": "bf16"}, "only beside quantized weights"),
            ({"to": "ascend-w8a8-dynamic"}, "C8"),
            ({"to": "w8a8", "gpu": "910b"}, "C8"),
        ],
    )
    def test_refusals_name_the_way_out(self, llama, out, options, words):
        refused(llama[0], out, words, kv_dtype="fp8", **options)


class TestCarrying:
    def test_each_dialect_has_its_own_form(self, release, tmp_path):
        wanted, previous = scales_of(release), release
        forms = {"fp8": ("fp8-block", "k_scale", ()), "modelopt": ("nvfp4a16", "k_proj.k_scale", ())}
        for dialect, (to, name, shape) in (forms | {"compressed-tensors": ("w8a8", "k_scale", (1,))}).items():
            result = convert(previous, out := tmp_path / dialect, to, dialect=dialect)
            assert (scales_of(out), read(out)[f"{A}.{name}"].shape) == (wanted, shape)
            assert "vLLM keeps an FP8 cache" in " ".join(result.notes) and "not carried" not in " ".join(result.notes)
            assert verify(out, against=previous).ok
            previous = out
        assert read_json(tmp_path / "fp8")["quantization_config"]["kv_cache_quant_algo"] == "FP8"
        assert read_json(tmp_path / "modelopt", "hf_quant_config.json")["quantization"]["kv_cache_quant_algo"] == "FP8"
        assert read_json(previous)["quantization_config"]["kv_cache_scheme"]["strategy"] == "tensor"

    @pytest.mark.parametrize(
        "options",
        [
            {"to": "bf16"},
            {"to": "w8a8", "kv_dtype": "bf16"},
            {"to": "ascend-w8a8-dynamic"},
            {"to": "w8a8", "gpu": "a100"},
            {"to": "fp8-channel", "engine": "tokenspeed"},
        ],
        ids=str,
    )
    def test_they_are_dropped_with_a_note(self, release, out, options):
        assert "KV-cache scales are not carried over" in " ".join(convert(release, out, **options).notes)
        assert scales_of(out) == {} and not read_json(out).get("quantization_config", {}).get("kv_cache_scheme")
        assert verify(out, against=release).ok

    def test_a_gpu_without_fp8_gets_them_on_request_with_a_warning(self, release, out):
        (engine, *_) = convert(release, out, "w8a8", gpu="a100", kv_dtype="fp8").engines
        assert scales_of(out) == scales_of(release) and "FlashInfer" in " ".join(engine.remarks)

    def test_smoothing_has_them_measured_again(self, llama, release, out, tmp_path):
        calibrate(release, calibration := tmp_path / "calibration", llama[1])
        convert(release, out, "w8a8", calibration=calibration)
        convert(release, tmp_path / "asked", "w8a8", calibration=calibration, kv_dtype="fp8")
        assert scales_of(out) == scales_of(tmp_path / "asked") != scales_of(release)

    def test_scales_by_head_become_their_largest_and_other_types_are_dropped(self, release, out, tmp_path):
        build.rewrite(release, lambda it: it.update({f"{A}.k_scale": torch.tensor([0.25, 0.5]).view(2, 1, 1)}))
        convert(release, out, "fp8-block")
        assert scales_of(out)[0, "k"] == 0.5
        edit_json(release, "config.json", lambda it: it["quantization_config"]["kv_cache_scheme"].update(type="int"))
        convert(release, tmp_path / "from-int8", "fp8-block")
        assert scales_of(tmp_path / "from-int8") == {}

    def test_a_mixers_are_known_for_what_they_are(self, release, out):
        build.rewrite(release, lambda it: it.update({n.replace("self_attn", "mixer"): it.pop(n) for n in list(it)}))
        convert(release, out, "bf16")
        assert scales_of(out) == {}

    def test_an_output_scale_is_not_called_a_caches(self, release, out):
        build.rewrite(release, lambda it: it.update({f"{A}.o_proj.output_scale": torch.tensor(1.0)}))
        (note,) = (it for it in convert(release, out, "bf16").notes if "output_scale" in it)
        assert "KV" not in note

    @pytest.mark.parametrize("is_declared", [False, True])
    def test_output_scales_are_a_caches_only_if_the_config_has_one(self, release, out, is_declared):
        wanted = scales_of(release) if is_declared else {}
        renamed = {name: name.replace("k_scale", "k_proj.output_scale") for name in read(release)}
        renamed = {name: new.replace("v_scale", "v_proj.output_scale") for name, new in renamed.items()}
        build.rewrite(release, lambda it: it.update({new: it.pop(name) for name, new in renamed.items()}))
        if not is_declared:
            edit_json(release, "config.json", lambda it: it["quantization_config"].update(kv_cache_scheme=None))
        convert(release, out, "w8a8")
        assert scales_of(out) == wanted
        assert bool(read_json(out)["quantization_config"]["kv_cache_scheme"]) == is_declared

    def test_those_under_vllms_own_names_are_read(self, release, out):
        wanted, names = scales_of(release), read(release).keys() - without_scales(release).keys()
        build.rewrite(release, lambda it: it.update({n.replace("attn.", "attn.attn."): it.pop(n) for n in names}))
        assert verify(release).ok
        convert(release, out, "w8a8")
        assert scales_of(out) == wanted and f"{A}.k_scale" in read(out)

    def test_a_towers_are_left_behind(self, release, out):
        unused = {f"vision_tower.layers.0.self_attn.{side}_scale": torch.zeros(1) for side in "kv"}
        wanted = scales_of(release)
        build.rewrite(release, lambda it: it.update(unused))
        convert(release, out, "w8a8")
        assert scales_of(out) == wanted and not unused.keys() & read(out).keys()

    def test_like_and_diff(self, release, out, tmp_path):
        convert(release, tmp_path / "tuned", "bf16")
        convert(tmp_path / "tuned", out, like=release)
        assert_same_tensors(read(out), read(release))
        assert read_json(out) == read_json(release)
        build.rewrite(out, lambda it: it[f"{A}.v_scale"].mul_(2))
        assert [change.name for change in diff(release, out).changed] == [f"{A}.v_scale"]


class TestDamage:
    @pytest.mark.parametrize(("value", "code"), [(0, "bad-scale"), (-1, "bad-scale"), (torch.nan, "non-finite")])
    def test_a_bad_scale_is_found_and_not_carried(self, llama, release, out, value, code):
        build.rewrite(release, lambda it: it[f"{A}.k_scale"].fill_(value))
        assert code in codes(release)
        refused(release, out, f"{A}.k_scale", "--kv-dtype bf16", to="w8a8")
        with pytest.raises(CkptconvError, match="k_scale"):
            evaluate(release, llama[0], llama[1])

    def test_a_missing_scale_is_found_and_the_rest_are_not_carried(self, release, out, tmp_path):
        build.rewrite(release, lambda it: it.pop(f"{A}.v_scale"))
        assert "missing-part" in codes(release)
        refused(release, tmp_path / "asked", "no v_scale", to="w8a8", kv_dtype="fp8")
        convert(release, out, "w8a8")
        assert scales_of(out) == {}

    def test_a_cache_with_no_scales_at_all_is_a_warning(self, release):
        build.rewrite(release, lambda it: [it.pop(name) for name in list(it) if name.endswith(("k_scale", "v_scale"))])
        assert "unscaled-cache" in codes(release) and verify(release).ok


def round_to_e4m3(values):
    """By hand: three bits after the leading one, steps of no less than 2**-9, and nothing over 448."""
    step = (values.abs().clamp_min(2**-6).log2().floor() - 3).exp2()
    return ((values / step).round() * step).clamp(-448, 448)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_eval_rounds_the_cache_as_a_whole_model_does(source, out, tmp_path, kind):
    text, calibration = calibrated(source, kind, KINDS.get(kind, MLA | MOE))
    convert(source, out, "nvfp4a16", calibration=calibration, smooth=False, kv_dtype="fp8")
    # Half the keys' range is cut off, so that a scale in the wrong place would show.
    build.rewrite(out, lambda it: [it[name].div_(4) for name in it if name.endswith("k_scale")])
    convert(out, floats := tmp_path / "floats", "fp32")
    scales, sides = scales_of(out), "kk" if kind == "deepseek_v3" else "kv"

    def rounded(layer, *cached):
        own = [scales[layer, side] for side in sides]
        return [round_to_e4m3(it / scale) * scale for it, scale in zip(cached, own, strict=True)]

    exact, found = run_whole(floats, text), run_whole(floats, text, rounded)
    wanted = float((exact.exp() * (exact - found)).sum(-1).mean())
    result = evaluate(out, floats, text)
    assert (result.kv_dtype, result.kl) == ("fp8", pytest.approx(wanted, rel=0.1))
    convert(out, tmp_path / "plain", "nvfp4a16", kv_dtype="bf16")
    assert evaluate(tmp_path / "plain", floats, text).kv_dtype == "bf16"
