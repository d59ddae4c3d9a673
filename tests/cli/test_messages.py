"""How messages are laid out, and whether a hint fits its cause."""

import re
import sys

import build
import pytest
from build import FP8, base, cli, write

from ckptconv.cli import text, verify_view
from ckptconv.errors import Code, Fault
from ckptconv.model.folding import fold, parent_and_leaf
from ckptconv.verification.api import Verification
from ckptconv.verification.findings import Finding


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Runs a function on a terminal of 40 columns, and returns the lines."""

    def run(function, *arguments):
        monkeypatch.setenv("COLUMNS", "40")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        function(*arguments)
        return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out).splitlines()

    return run


@pytest.mark.parametrize(("label", "start", "indent"), [("note:", "", 6), ("error[no-room]", "", 4), ("", "  ", 4)])
def test_a_paragraph_wraps_with_indentation(terminal, label, start, indent):
    first, *rest = terminal(text.say, start + "word " * 20 + "end", label)
    assert rest and {len(line) - len(line.lstrip()) for line in rest} == {indent}
    assert all(len(line) <= 40 and line == line.rstrip() for line in (first, *rest))
    assert " ".join((first, *rest)).split() == [*label.split(), *["word"] * 20, "end"]


def test_a_name_or_a_command_is_never_cut(terminal):
    name, command = "model.layers.{3-60}.mlp.experts.{0-255}.down_proj", "`ckptconv convert model/ out/ --to fp8-block`"
    lines = terminal(text.say, f"for {name} run {command}", "hint:")
    assert lines == ["hint: for", f"      {name}", "      run", f"      {command}"]


def test_wrapping_starts_no_line_with_a_command_to_a_ci_runner(terminal):
    assert not any(line.lstrip().startswith("::") for line in terminal(text.say, "a" * 38 + " ::error::boom"))


def test_a_pipe_gets_a_paragraph_on_one_line(capsys):
    text.say("word " * 40, "note:")
    assert capsys.readouterr().out.count("\n") == 1


def test_a_long_last_column_wraps_in_its_place(terminal):
    lines = terminal(text.table, ("name", "why"), [("down_proj", "in a MoE, only routed experts get 4 bits")])
    assert lines == ["name       why", "down_proj  in a MoE, only routed experts", "           get 4 bits"]


def test_the_names_under_one_folded_parent_stay_together():
    dense = [f"model.layers.{n}.mlp.{leaf}_proj" for n in range(2) for leaf in ("down", "gate", "up")]
    sparse = [f"model.layers.{n}.mlp.{leaf}" for n in range(2, 12) for leaf in ("gate", "experts.0.w1", "shared.w1")]
    parents = [parent_and_leaf(label)[0] for label, _ in fold(sparse + dense, str, lambda _: None)]
    moe = "model.layers.{2-11}.mlp"
    assert parents == ["model.layers.{0-1}.mlp"] * 3 + [moe, f"{moe}.experts.0", f"{moe}.shared"]
    assert parent_and_leaf("tower.mlp.{0,2,..,8}") == ("tower.mlp", "{0,2,..,8}")


def test_findings_with_different_ways_out_are_not_folded(capsys):
    hints = ("convert it again", "convert it again", "add a flag")
    faults = [Fault(Code.ENGINE_FORMAT, f"model.layers.{n}.mlp", "no", hint) for n, hint in enumerate(hints)]
    verify_view.show(Verification(False, "model", ["engine"], [Finding.of(it, "engine") for it in faults], [], False))
    assert re.findall("hint: (.*)", capsys.readouterr().out) == ["convert it again", "add a flag"]


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--to awq", "use int4"),
        ("--to fp8", "did you mean fp8-block?"),
        ("--recipe absent", "give --recipe"),
        ("--to int4 --text absent", "give --text"),
        ("--to w8a8-static --calibration absent", "`ckptconv calibrate`"),
    ],
)
def test_a_hint_fits_its_cause(source, out, options, hint):
    build.with_tokenizer(write(source, *build.model(layers=1)))
    assert hint in cli("convert", source, out, *options.split(), code=2).stderr.partition("hint:")[2]


def test_verify_suggests_no_conversion_that_would_be_refused(source):
    tensors, config = build.model()
    write(source, build.as_fp8(tensors), config, quantization=FP8 | {"modules_to_not_convert": ["lm_head"]})
    shown = cli("verify", source, "--headers-only", "--engine", "sglang", "--tp", 3, code=1).stdout
    assert "`ckptconv plan`" in shown and "--tp 3`" not in shown


def test_inspect_gives_a_way_out_and_says_why_there_are_no_scales(source):
    assert "\nhint: " in cli("inspect", write(source, base(weight_scale_inv=None), quantization=FP8)).stdout
    assert "none of these layers is quantized" in cli("inspect", write(source, *build.model()), "--scales").stdout


def test_diff_gives_a_shared_format_once(source, out):
    cli("convert", write(source, *build.model()), out, "--to", "w8a8")
    assert cli("diff", source, out, code=1).stdout.count("bf16 to w8a8") == 1


def test_every_option_of_convert_is_under_a_heading():
    shown = cli("convert", "--help").stdout
    assert "What to write:\n  --to " in shown and "\nOptions:" not in shown


def test_no_summary_of_a_command_is_cut_short():
    assert "..." not in cli("--help", environment={"COLUMNS": "80"}).stdout.partition("Commands:")[2]
