"""The documented commands and the examples run, and the reference pages are current."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import build
import pytest
import torch
from build import FP8, cli, read, write
from oracle import assert_same_tensors
from safetensors.torch import save_file

import ckptconv
from ckptconv.formats.catalog import FORMATS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATOR = runpy.run_path(str(ROOT / "docs" / "generate.py"))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    tensors, config = build.model(experts=2, hidden=512, size=256)
    release = build.as_fp8(tensors)
    write(tmp_path / "model", tensors, config)
    write(tmp_path / "tuned", build.as_float(release), config)
    settings = FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]}
    text = build.with_tokenizer(write(tmp_path / "model-fp8", release, config, quantization=settings))
    for name in ("samples.txt", "held-out.txt"):
        shutil.copy(text, tmp_path / name)
    shapes = {"lora_A": (4, 512), "lora_B": (512, 4)}
    lora = {f"base_model.model.{build.L}.self_attn.q_proj.{it}.weight": build.random(*shapes[it]) for it in shapes}
    build.fill(tmp_path / "lora", ["adapter_config.json"], '{"peft_type": "LORA", "r": 4, "lora_alpha": 1}')
    save_file(lora, tmp_path / "lora" / "adapter_model.safetensors")
    saved = write(tmp_path / "run" / "checkpoint-500", {}, config, shards=[])
    torch.save(tensors, saved / "pytorch_model.bin")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:sh|python)")], ids=lambda page: page.name)
def test_documented_commands_run(page, workplace, request):
    for line in "".join(blocks(page, "sh")).splitlines():
        if "hf://" in line:
            request.getfixturevalue("small_model")
        if line.startswith("ckptconv "):
            assert cli(*shlex.split(line, comments=True)[1:], code=int(line.startswith("ckptconv diff"))).stdout
    for number, recipe in enumerate(blocks(page, "toml")):
        Path("recipe.toml").write_text(recipe)
        cli("convert", write(Path("dense"), *build.model()), f"recipe-{number}", "--recipe", "recipe.toml")
    exec("\n".join(blocks(page, "python")), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_pages_are_current():
    for name, text in GENERATOR["pages"]().items():
        if name == "cli.md":  # its layout follows typer's version, so compare the options
            assert set(re.findall(r"--[\w-]+", (ROOT / "docs" / name).read_text())) == set(
                re.findall(r"--[\w-]+", text)
            )
        else:
            assert (ROOT / "docs" / name).read_text() == text
    assert [name for name in FORMATS if f"`{name}`" not in (ROOT / "docs" / "formats.md").read_text()] == []


def test_the_examples(workplace):
    subprocess.run(["examples/fine_tune_to_fp8.sh", "tuned", "model-fp8", "again"], check=True)
    assert_same_tensors(read("again"), read("model-fp8"))
    subprocess.run(["examples/lora_to_fp8.sh", "model-fp8", "lora", "merged"], check=True)
    assert [it.name for it in ckptconv.diff("model-fp8", "merged").changed] == [f"{build.L}.self_attn.q_proj"]
    steps = subprocess.check_output([sys.executable, "examples/rl_weight_update.py", "tuned", "model-fp8"], text=True)
    assert len(re.findall(r": [1-9]\d* values changed", steps)) == 3
    assert "w8a8: 20 layers" in cli("convert", "model-fp8", "int8", "--recipe", "examples/fp8_to_int8.toml").stdout
    shown = subprocess.check_output([sys.executable, "examples/load_time.py", "model-fp8"], text=True)
    assert shown.count("torch.bfloat16") == len(read("model")) == len(shown.splitlines())
    for job in ("github-actions.yml", "gitlab-ci.yml"):
        command = re.search(r"ckptconv (verify .*)", Path("examples", job).read_text())[1]
        assert "Passed" in cli(*shlex.split(command.replace("$MODEL", "model-fp8").replace("$SOURCE", "model"))).stdout


def test_the_demo_answers_sensibly(small_model):
    assert subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True).count("is Paris") == 2
