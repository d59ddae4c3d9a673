"""`--device cuda` writes the CPU's bytes: on a GPU if there is one, else under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import build
import four_bit
import oracle
import pytest
import torch
import triton
import triton.language as tl
from build import FP8, P, files, refused, write
from oracle import assert_same_bits, assert_same_tensors
from safetensors.torch import save_file

import ckptconv
from ckptconv.checkpoint.fingerprint import fingerprint
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.formats.calibration_file import CALIBRATION, metadata_for
from ckptconv.kernels.gpu import Gpu
from ckptconv.kernels.gpu_programs import divide

pytestmark = pytest.mark.gpu
HAS_GPU = torch.cuda.is_available()
ROOT = Path(__file__).parents[2]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a real GPU: `make test-gpu`")


@pytest.fixture
def floats():
    shapes = {"mlp.down_proj": (200, 160), "self_attn.q_proj": (40, 288), "self_attn.k_proj": (7, 288)}
    tensors = {f"{build.L}.{leaf}.weight": build.random(*shape) for leaf, shape in shapes.items()}
    return tensors | {"model.norm.weight": build.random(288), f"{P}.bias": build.random(200)}


def assert_devices_agree(source, **options):
    outputs = {device: source.with_name(device) for device in ("cpu", "cuda")}
    results = [
        ckptconv.convert(source, out, device=device, overwrite=True, **options) for device, out in outputs.items()
    ]
    assert results[1].device.startswith("cuda")
    assert files(outputs["cuda"]) == files(outputs["cpu"])
    assert results[1].formats == results[0].formats


@pytest.mark.parametrize("target", ["fp16", "fp32", *oracle.BLOCKS])
def test_every_format_has_the_same_bytes_from_floats_and_from_fp8(source, floats, target, monkeypatch):
    monkeypatch.setattr(Gpu, "band_elements", 100 * 160)  # bands that start inside a block
    assert_devices_agree(write(source, floats), to=target)
    assert_devices_agree(write(source, build.as_fp8(floats), quantization=FP8), to=target)


@pytest.mark.parametrize("name", four_bit.NAMES)
def test_four_bit_sources_match_the_oracle(source, name):
    target, values = four_bit.build(source, name)
    assert_same_bits(dict(ckptconv.iter_tensors(source, device="cuda"))[target], values.bfloat16())
    assert_devices_agree(source, to="bf16" if name == "gpt-oss" else "w8a8")


@pytest.mark.parametrize("name", ["fp8-block", "w8a8", "fp8-tensor"])
def test_like_has_the_same_bytes(tmp_path, floats, name):
    ckptconv.convert(write(tmp_path / "original", floats), tmp_path / "reference", name)
    floats[f"{P}.weight"][5, 5] = 3
    assert_devices_agree(write(tmp_path / "tuned", floats), like=tmp_path / "reference")


def test_transposed_experts_have_the_same_bytes(source):
    stacks = {
        f"{build.L}.mlp.experts.{leaf}": build.random(2, *shape)
        for leaf, shape in (("gate_up_proj", (160, 192)), ("down_proj", (96, 160)))
    }
    for target in ("fp8-block", "w8a8"):
        assert_devices_agree(write(source, stacks, {"model_type": "qwen3_vl_moe"}), to=target)


@pytest.mark.parametrize("target", ["ascend-w8a8-mix", "fp8-static"])
def test_smoothed_static_layers_have_the_same_bytes(source, tmp_path, floats, target):
    write(source, floats)
    ranges = {"smoothed": dict.fromkeys(("int8-asymmetric", "fp8"), (-1.5, 2.5, 0.01))}
    content = {"fingerprint": fingerprint(open_checkpoint(source)), "factors": {P: ["r", "c"]}, "inputs": {P: ranges}}
    save_file(
        {"r": torch.linspace(0.3, 3, 200), "c": torch.linspace(2, 0.1, 160)},
        tmp_path / "calibration",
        metadata_for(CALIBRATION, content),
    )
    assert_devices_agree(source, to=target, calibration=tmp_path / "calibration")


def test_loading_expands_codes_on_the_device(source, floats):
    release = build.as_fp8(floats)
    loaded = dict(ckptconv.iter_tensors(write(source, release, quantization=FP8), device="cuda"))
    streamed = dict(ckptconv.dequantize_stream(release.items(), device="cuda"))
    for tensors in (loaded, streamed):
        assert_same_tensors(tensors, build.as_float(release))
        assert tensors[f"{P}.weight"].is_cuda == HAS_GPU


def test_bad_data_is_named_and_leaves_nothing(source, out):
    tensors = build.base()
    tensors[f"{P}.weight"].view(torch.uint8)[255, 255] = 0xFF
    for target in ("bf16", "w8a8"):
        refused(write(source, tensors, quantization=FP8), out, f"{P}.weight holds NaN", to=target, device="cuda")


def run_compiled(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True, check=False
    )


def test_asking_for_an_absent_gpu_is_an_error_and_not_a_fallback(source, out):
    done = run_compiled("-m", "ckptconv", "fp8-to-bf16", write(source, build.base()), out, "--device", "cuda")
    assert (done.returncode, out.exists()) == (2, False)
    assert "sees 0 GPUs" in done.stderr


@pytest.mark.parametrize("target", ["cuda 80 32", "cuda 90 32", "hip gfx942 64"])
def test_the_kernels_compile_ahead_of_time(target):
    done = run_compiled(ROOT / "tests" / "support" / "compile_ahead.py", *target.split())
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) == {"rescale", "measure", "choose_scales", "search", "unpack"}


@triton.jit(do_not_specialize=["first"])
def count_wrong_quotients(count_ptr, first, stride, WIDTH: tl.constexpr, SIGNIFICANDS: tl.constexpr):
    scale = (tl.full((1,), 0x3C000000, tl.int32) + first + tl.program_id(0) * stride).to(tl.float32, bitcast=True)
    wrong = tl.zeros((WIDTH,), tl.int32)
    for start in range(0, SIGNIFICANDS, WIDTH):
        value = (0x3FFFFFFF - (start + tl.arange(0, WIDTH)) * ((1 << 23) // SIGNIFICANDS)).to(tl.float32, bitcast=True)
        wrong += (divide(value, scale) != tl.div_rn(value, tl.broadcast_to(scale, (WIDTH,)))).to(tl.int32)
    tl.atomic_add(count_ptr, tl.sum(wrong).to(tl.int64))


def test_division_is_correctly_rounded():
    """On a GPU, for all 2^46 pairs of significands, in about a minute; else for a sample."""
    count = torch.zeros(1, dtype=torch.int64, device="cuda" if HAS_GPU else "cpu")
    if HAS_GPU:
        for first in range(0, 1 << 23, 1 << 17):
            count_wrong_quotients[(1 << 17,)](count, first, 1, 2048, 1 << 23, enable_fp_fusion=False)
    else:
        count_wrong_quotients[(50,)](count, (1 << 23) - 1, -167_771, 1 << 15, 1 << 15)
    assert count.item() == 0


@needs_gpu
def test_many_threads_and_streams_agree_with_the_cpu(source):
    tensors, config = build.model(experts=6, hidden=2048, size=2560)
    release = build.as_fp8(tensors)
    write(source, release, config, quantization=FP8, shards=3)
    for target in ("bf16", "w8a8", "mxfp8", "fp8-tensor"):
        assert_devices_agree(source, to=target, max_shard_size="100MB")
    assert_same_tensors(dict(ckptconv.iter_tensors(source, device="cuda")), build.as_float(release))


@needs_gpu
def test_offsets_past_two_billion_elements():
    weight = torch.randn(2**16 + 128, 2**15, device="cuda", dtype=torch.bfloat16)
    for name in ("fp8-block", "w8a8"):
        codes, scale = ckptconv.quantize(weight, name)
        expected = ckptconv.quantize(weight[-128:].cpu(), name)
        assert_same_bits(codes[-128:], expected[0])
        assert_same_bits(ckptconv.dequantize(codes, scale)[-128:], ckptconv.dequantize(*expected))


@needs_gpu
def test_calibrate_and_eval_agree_with_the_cpu(source, tmp_path, out):
    pytest.importorskip("transformers")
    text = build.with_tokenizer(write(source, *build.model(experts=2, size=128)))
    assert ckptconv.calibrate(source, tmp_path / "calibration", text, device="cuda").smoothed == 4
    ckptconv.convert(source, out, "ascend-w8a8-mix", calibration=tmp_path / "calibration")
    on_gpu, on_cpu = (ckptconv.evaluate(out, source, text, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.source_perplexity == pytest.approx(on_cpu.source_perplexity, rel=1e-4)
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.3)
    assert on_gpu.kl < 0.002


@needs_gpu
@pytest.mark.parametrize("to", ["int4", "nvfp4", "w8a8"])
def test_a_fit_gains_as_much_as_on_the_cpu(source, tmp_path, to):
    pytest.importorskip("transformers")
    text = build.with_tokenizer(write(source, *build.model(experts=3, size=128)), 2048)
    on_gpu, on_cpu = (ckptconv.convert(source, tmp_path / it, to, text=text, device=it) for it in ("cuda", "cpu"))
    assert on_gpu.rounding.kl < on_gpu.rounding.plain_kl
    assert on_gpu.rounding.kl == pytest.approx(on_cpu.rounding.kl, rel=0.3)
    assert ckptconv.verify(tmp_path / "cuda", against=source).ok
