"""Conversions give the same bytes under qemu on aarch64 as here. Only `make test-arm` runs this file."""

import json
import platform
import subprocess
from pathlib import Path

import build
import foreign
import four_bit
import pytest
import torch
from build import FP8, write

from ckptconv import calibrate, convert
from ckptconv.formats.catalog import FORMATS

ARM_PYTHON = Path(__file__).parents[2] / ".arm" / "python"
STATIC = ("fp8-static", "w8a8-static", "nvfp4", "ascend-w8a8", "ascend-w8a8-mix", "ascend-w8a16")
CASES = {
    **{f"bf16-to-{to}": ("bf16", {"to": to}) for to in FORMATS if to not in STATIC},
    **{f"bf16-to-{to}": ("bf16", {"to": to, "calibration": "calibration", "max_static_error": 1}) for to in STATIC},
    # Not every engine loads these experts in that format.
    "bf16-to-mxfp4": ("bf16", {"to": "mxfp4", "engine": "vllm"}),
    **{f"fp8-to-{to}": ("fp8", {"to": to}) for to in ("bf16", "fp16", "w8a8")},
    **{f"{name}-to-bf16": (name, {"to": "bf16"}) for name in (*four_bit.NAMES, "awq", "gptq")},
    **{f"tiny-values-to-{to}": ("tiny-values", {"to": to}) for to in ("bf16", "fp16", "fp8-block", "w8a8", "int4")},
    **{f"every-fp16-to-{to}": ("every-fp16", {"to": to}) for to in ("bf16", "fp32")},
    "adapter": ("bf16", {"to": "bf16", "adapter": "adapter"}),
    "like": ("bf16", {"like": "fp8"}),
}
CONVERT_ALL = """
import json, platform, sys
from ckptconv import convert
assert platform.machine() == "aarch64"
for name, (source, options) in json.load(sys.stdin).items():
    convert(source, f"arm/{name}", **options)
"""


def write_sources(folder):
    tensors, config = build.model(experts=2, layers=1, size=256)
    source = write(folder / "bf16", tensors, config)
    calibrate(source, folder / "calibration", build.with_tokenizer(source))
    write(folder / "fp8", build.as_fp8(tensors), config, quantization=FP8 | {"ignored_layers": ["lm_head"]})
    for name in four_bit.NAMES:
        four_bit.build(folder / name, name)
    for layout in ("awq", "gptq"):
        foreign.release(folder / layout, layout, *build.model(layers=1))

    tensors, config = build.model(layers=1, dtype=torch.float32)
    shrunk = torch.logspace(0, -140, 256, base=2, dtype=torch.float64)[:, None]  # down into float32's denormals
    tensors[f"{build.P}.weight"] = (tensors[f"{build.P}.weight"] * shrunk).float()
    write(folder / "tiny-values", tensors, config)
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(torch.float16)
    write(folder / "every-fp16", {f"{build.P}.weight": every[every.isfinite()].view(-1, 128), "model.mask": every})

    module = f"base_model.model.{build.L}.self_attn.q_proj"
    (adapter := folder / "adapter").mkdir()
    factors = {f"{module}.lora_A.weight": build.random(24, 256), f"{module}.lora_B.weight": build.random(256, 24)}
    build.save_file(factors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 24, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    assert platform.machine() == "x86_64"
    write_sources(folder := tmp_path_factory.mktemp("same-bytes"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", str(ARM_PYTHON.parents[1]))
        for name, (source, options) in CASES.items():
            convert(source, f"x86/{name}", **options)
        subprocess.run([ARM_PYTHON, "-c", CONVERT_ALL], input=json.dumps(CASES), text=True, check=True)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_arm_writes_the_bytes_of_x86(converted, name):
    arm, x86 = (build.files(converted / machine / name) for machine in ("arm", "x86"))
    assert x86 and [file for file in arm | x86 if arm.get(file) != x86.get(file)] == []
