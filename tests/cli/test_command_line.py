"""The command line's own promises: streams, exit codes, terminals and start-up."""

import json
import os
import pty
import re
import subprocess
import sys

import build
import pytest
from build import FP8, base, cli, write

COMMANDS = ("fp8-to-bf16", "convert", "inspect", "verify", "calibrate", "eval", "formats")


def on_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    variables = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    variables |= {"COLUMNS": "80", "TERM": "xterm"} | environment
    shown = b""
    with subprocess.Popen([sys.executable, "-m", "ckptconv", *arguments], stdout=theirs, stderr=theirs, env=variables):
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
    return shown.decode()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example_and_fits_80_columns(command):
    shown = cli(command, "--help").stdout
    assert f"  ckptconv {command}" in shown.partition("Example")[2]
    assert max(map(len, shown.splitlines())) <= 80


def test_json_is_all_that_stdout_holds_and_a_pipe_gets_no_progress(source, out):
    result = cli("fp8-to-bf16", write(source, base(), quantization=FP8), out, "--json")
    assert (json.loads(result.stdout)["tensors"], result.stderr) == (1, "")
    result = cli("fp8-to-bf16", source, out, "--json", code=2)
    assert json.loads(result.stdout)["errors"][0]["code"] == "output-exists"
    assert re.fullmatch(r"error: .* is not empty\nhint: .*--overwrite.*\n", result.stderr)


def test_a_dry_run_shows_reasons_and_space_and_writes_nothing(source, out):
    shown = cli("convert", write(source, *build.model()), out, "--to", "w8a8", "--dry-run").stdout
    assert re.search(r"lm_head +1 +bf16 +bf16 +an output head", shown)
    assert re.search(r"Would write .*: 1\.09 MB in 1 shard; .* is free", shown)
    assert list(out.parent.iterdir()) == [source]


def test_a_terminal_gets_a_progress_bar_and_80_columns(source, out, monkeypatch):
    tensors, config = build.model(experts=2)
    write(source, build.as_fp8(tensors), config, quantization=FP8)
    assert re.search(r"Converting.*MB.*Wrote", on_a_terminal("fp8-to-bf16", source, out), re.DOTALL)
    monkeypatch.chdir(source.parent)  # a path is never cut, and the temporary folder's may be long
    for arguments in (
        ["inspect", source.name],
        ["inspect", source.name, "--tp", "2"],
        ["verify", source.name, "--tp", "4"],
        ["formats"],
    ):
        shown = on_a_terminal(*arguments, NO_COLOR="1")
        assert not re.search(r"\x1b\[[\d;]*3\dm", shown)
        lines = re.sub(r"\x1b\[[\d;?]*\w", "", shown).splitlines()
        assert all(len(line) <= 80 or line.lstrip().startswith("`ckptconv ") for line in lines)  # kept whole


def test_a_dry_run_of_mixed_formats_fits_a_terminal(source, out):
    write(source, *build.model(experts=2))
    rule = "model.layers.0.mlp.experts.*=w8a8"
    shown = on_a_terminal("convert", source, out, "--to", "int4", "--rule", rule, "--dry-run")
    lines = re.sub(r"\x1b\[[\d;]*m", "", shown).splitlines()
    table = lines[: lines.index("")]
    parents = [line for line in table if line.startswith("model.layers.")]
    assert max(map(len, table)) <= 80 and len(parents) == len(set(parents)) == 4


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ver", "verify"), ("convert --to w4", "w4afp8"), ("verify --engine sg", "sglang"), ("verify --gpu t", "t4")],
)
def test_shell_completion(typed, offered):
    variables = os.environ | {
        "_CKPTCONV_COMPLETE": "complete_bash",
        "COMP_WORDS": f"ckptconv {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert subprocess.check_output([sys.executable, "-m", "ckptconv"], env=variables, text=True).split() == [offered]


def loaded_by(*arguments):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ckptconv", *arguments], capture_output=True, text=True, check=True
    )
    return {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}


def test_only_what_a_command_needs_is_imported(source, out):
    assert not (loaded_by("--help") | loaded_by("convert", "--help")) & {"numpy", "rich"}
    assert not loaded_by("inspect", write(source, base())) & {"numba", "torch"}
    assert not loaded_by("convert", source, out, "--to", "w8a8") & {"torch", "triton", "huggingface_hub"}


@pytest.mark.parametrize(
    ("extra", "options"), [("triton", ["--device", "cuda"]), ("ray", ["--ray", "local"]), ("transformers", None)]
)
def test_a_missing_extra_says_how_to_install_it(source, out, monkeypatch, extra, options):
    text = build.with_tokenizer(write(source, *build.model(layers=1)))
    monkeypatch.setitem(sys.modules, extra, None)
    arguments = ["fp8-to-bf16", source, out, *options] if options else ["calibrate", source, out, "--text", text]
    assert f"pip install {extra}" in cli(*arguments, code=2).stderr


def test_a_failure_to_run_never_looks_like_a_verdict(source, tmp_path):
    cli("verify", write(source, base(), quantization=FP8), "--junit", report := tmp_path / "report.xml")
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "ckptconv", "verify", source], stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert (done.returncode, b"Traceback" in done.stderr) == (2, False)
    cli("verify", tmp_path / "mistyped", "--junit", report, code=2)
    assert 'errors="1"' in report.read_text()
    (source / "config.json").unlink()
    assert "needs a config.json" in cli("verify", source, "--engine", "vllm", code=1).stdout


@pytest.mark.parametrize(("error", "code"), [("KeyboardInterrupt", 130), ("RuntimeError", 2)])
def test_an_early_interrupt_is_quiet_and_a_bug_is_no_verdict(tmp_path, error, code):
    (tmp_path / "typer.py").write_text(f"raise {error}")
    command = [sys.executable, "-m", "ckptconv", "verify", "model"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, check=False)
    assert (done.returncode, b"Traceback" in done.stderr) == (code, code == 2)


def test_closed_streams_are_no_error(source, out):
    command = f"{sys.executable} -m ckptconv fp8-to-bf16 {write(source, base())} {out} <&- >&- 2>&-"
    assert subprocess.run(command, shell=True, check=False).returncode == 0
    assert (out / "config.json").exists()


@pytest.mark.parametrize("name", ["::error::boom", "  ::error::boom", "a ##[error]boom", "a ##vso[task.complete]"])
def test_a_name_is_never_a_command_to_a_ci_runner(source, out, name):
    write(source, {key.replace("model", name): tensor for key, tensor in base().items()})
    for arguments in (("inspect", source), ("convert", source, out, "--to", "w8a8", "--dry-run")):
        for more in ((), ("--json",)):
            assert not re.search(r"^\s*::|##\w*\[", shown := cli(*arguments, *more).stdout, re.MULTILINE)
        assert name in str(json.loads(shown))
