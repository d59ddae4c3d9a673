"""`make test-peers`: other quantizers write a small model, and their own code decodes what we write."""

import json
import os
import subprocess
from pathlib import Path

import build
import pytest
import torch
from build import layout_of, read_json, write
from loaders.pretence import SETTINGS
from oracle import assert_same_tensors
from safetensors.torch import load_file

from ckptconv import convert, iter_tensors, verify

pytestmark = pytest.mark.peers

ROOT = Path(__file__).parents[2]
MODELOPT_WRITES = """
import sys, torch, transformers, modelopt.torch.quantization as mtq
from modelopt.torch.export import export_hf_checkpoint
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
mtq.quantize(model, getattr(mtq, sys.argv[3]), lambda model: model(torch.arange(64)[None]))
export_hf_checkpoint(model, export_dir=sys.argv[2])
"""
MODELOPT_READS = """
import sys, torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file
stored, decoded = load_file(sys.argv[1] + "/model.safetensors"), {}
for name, codes in stored.items():
    if codes.dtype == torch.uint8:
        packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
        scales = {"scale": stored[name + "_scale"], "double_scale": stored[name + "_scale_2"]}
        decoded[name] = packed.dequantize(block_sizes={-1: 16}, **scales)
save_file(decoded, sys.argv[2])
"""
MODELSLIM_RECIPE = """
apiversion: modelslim_v1
spec:
  process:
    - type: linear_quant
      qconfig: {{act: {inputs}, weight: {weights}}}
      include: ["*"]
      exclude: [lm_head]
  save: [{{type: ascendv1_saver, part_file_size: 4}}]
  dataset: {dataset}
"""


def run(peer, program, *arguments):
    done = subprocess.run(
        [ROOT / f".venv-{peer}" / "bin" / program, *arguments],
        env=os.environ | SETTINGS | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def values(folder, names=None):
    return {name: it for name, it in iter_tensors(folder, torch.float32) if names is None or name in names}


@pytest.mark.parametrize(
    ("preset", "options"),
    [("NVFP4_DEFAULT_CFG", {"to": "nvfp4", "input_scale": 1}), ("W4A16_NVFP4_CFG", {"to": "nvfp4a16"})],
)
def test_modelopts_files_and_ours_have_one_layout_and_one_meaning(source, tmp_path, out, preset, options):
    write(source, *build.model())
    run("modelopt", "python", "-c", MODELOPT_WRITES, source, theirs := tmp_path / "theirs", preset)
    convert(source, out, dialect="modelopt", **options)
    assert layout_of(out) == layout_of(theirs)
    ours, wanted = (read_json(it, "hf_quant_config.json")["quantization"] for it in (out, theirs))
    assert ours | {"exclude_modules": None} == wanted | {"exclude_modules": None}
    assert set(ours["exclude_modules"]) <= set(wanted["exclude_modules"])
    for folder in (out, theirs):
        run("modelopt", "python", "-c", MODELOPT_READS, folder, tmp_path / "decoded")
        decoded = load_file(tmp_path / "decoded")
        assert len(decoded) == 14
        torch.testing.assert_close(values(folder, decoded), decoded, rtol=0, atol=0)
    convert(theirs, tmp_path / "bf16", "bf16")
    convert(tmp_path / "bf16", tmp_path / "again", like=theirs)
    assert_same_tensors(build.read(tmp_path / "again"), build.read(theirs))


def _settings(scope, dtype):
    return json.dumps({"scope": scope, "dtype": dtype, "symmetric": True, "method": "minmax"})


@pytest.mark.parametrize(
    ("target", "inputs", "weights"),
    [
        ("ascend-w4a8", _settings("per_token", "int8"), _settings("per_channel", "int4")),
        ("ascend-mxfp4", _settings("per_block", "mxfp8"), _settings("per_block", "mxfp4")),
    ],
    ids=["w4a8", "mxfp4"],
)
def test_msmodelslims_files_and_ours_have_one_layout_and_one_meaning(source, tmp_path, out, target, inputs, weights):
    build.with_tokenizer(write(source, *build.model()))
    build.edit_json(source, "tokenizer_config.json", lambda config: config.update(pad_token="!", eos_token="!"))
    dataset, recipe, theirs = (tmp_path / name for name in ("dataset.json", "recipe.yaml", "theirs"))
    dataset.write_text('["Hello."]')
    recipe.write_text(MODELSLIM_RECIPE.format(inputs=inputs, weights=weights, dataset=dataset))
    paths = "--model_path", source, "--save_path", theirs, "--config_path", recipe
    run("msmodelslim", "msmodelslim", "quant", "--device", "cpu", "--model_type", "default", *paths)
    assert verify(theirs, against=source).ok
    convert(source, out, target)
    assert layout_of(out) == layout_of(theirs)
    ours, wanted = (read_json(folder, "quant_model_description.json") for folder in (out, theirs))
    overall = {"model_quant_type": None} if target == "ascend-w4a8" else {}  # it calls a model of only these FLOAT
    assert ours | overall == wanted | overall
    convert(theirs, tmp_path / "floats", "fp32")
    convert(tmp_path / "floats", tmp_path / "again", like=theirs)
    assert_same_tensors(values(tmp_path / "again"), values(theirs))


@pytest.mark.parametrize(
    ("tool", "settings"),
    [
        ("bitsandbytes", "nf4,nf4-nested,fp4,int8"),
        ("torchao", "row,tensor"),
        ("auto_round", "auto_awq-4-asymmetric,auto_round-4-symmetric,auto_gptq-4-asymmetric,auto_gptq-8-symmetric"),
        ("llm_compressor", "W4A16_ASYM,W8A16"),
        ("quark", "fp8,ptpc_fp8,int8,mxfp4"),
        ("modelopt", "FP8_PER_CHANNEL_PER_TOKEN_CFG,FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,FP8_DEFAULT_CFG"),
    ],
)
def test_what_other_tools_write_is_read_as_they_read_it(source, tmp_path, out, tool, settings):
    build.with_tokenizer(write(source, *build.model()))
    program = Path(build.__file__).with_name("other_tools.py")
    run(tool if tool == "modelopt" else "writers", "python", program, tool, settings, source, tmp_path)
    for setting in settings.split(","):
        folder = next((tmp_path / setting).rglob("config.json")).parent
        theirs, ours = load_file(tmp_path / f"{setting}.safetensors"), values(folder)
        assert ours.keys() == build.read(source).keys()
        assert len(theirs) == (0 if tool == "modelopt" else 14)
        for name, wanted in theirs.items():  # they decode to BF16
            torch.testing.assert_close(ours[name], wanted, rtol=2**-7, atol=0, msg=f"{setting} {name}")
        found = {finding.code for finding in verify(folder, against=source).findings}
        assert found <= {"unequal-scales", "missing-file", "file-tuned", "config-tuned"}, setting
        convert(folder, out, "int4", overwrite=True)
        assert verify(out, against=folder).ok, setting
