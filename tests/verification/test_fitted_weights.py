"""Weights that calibrated rounding has moved pass `verify --against`, and faults among them do not."""

import shutil

import build
import pytest
import torch
from build import edit_json, rewrite, write

from ckptconv import convert, verify

P = f"{build.L}.mlp.up_proj"
RECORD = "ckptconv/rounding.json"
SIGNS = {
    "GPTQ's recipe": lambda out: (out / "recipe.yaml").write_text("default_modifiers:\n  GPTQModifier:\n"),
    "GPTQ's order": lambda out: edit_json(
        out,
        "config.json",
        lambda it: it["quantization_config"]["config_groups"]["group_0"]["weights"].update(actorder="static"),
    ),
    "AutoRound": lambda out: edit_json(
        out, "config.json", lambda it: it["quantization_config"].update(provider="auto-round")
    ),
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    text = build.with_tokenizer(write(root / "source", *build.model()), 1536)
    for name in ("int4", "nvfp4a16", "fp8-channel"):
        convert(root / "source", root / name, name, text=text)
        assert P in build.read_json(root / name, RECORD)["fitted"]
    return root


def codes(found):
    return next(it for name, it in found.items() if name in (f"{P}.weight", f"{P}.weight_packed")).view(torch.uint8)


def scales(found):
    return found[f"{P}.weight_scale"]


def rescale(factor, rows=slice(None)):
    return lambda found: scales(found)[rows].copy_(scales(found)[rows].float() * factor)


def swap_layers(found):
    for name in [name for name in found if name.startswith(P)]:
        other = name.replace("layers.0", "layers.1")
        found[name], found[other] = found[other], found[name]


def zero_row(found):
    codes(found)[77] = 0x88 if f"{P}.weight_shape" in found else 0


LARGE = {
    "a zeroed row": zero_row,
    "swapped layers": swap_layers,
    "rows out of order": lambda found: codes(found)[:2].copy_(codes(found)[:2].flip(0)),
    "columns out of order": lambda found: codes(found).copy_(codes(found).roll(1, 1)),
    "one row's scales quartered": rescale(0.25, 5),
    "all scales a fifth too small": rescale(0.8),
}
SMALL = {
    "one wrong code": lambda found: codes(found)[3, 4].bitwise_xor_(1),
    "one wrong scale": rescale(0.85, (9, 0)),
}


def mismatches(out, source):
    return [finding.tensor for finding in verify(out, against=source).findings if finding.code == "value-mismatch"]


@pytest.mark.parametrize("name", ["int4", "nvfp4a16", "fp8-channel"])
@pytest.mark.parametrize("fault", LARGE | SMALL)
def test_any_change_to_our_own_output_is_caught(fitted, out, name, fault):
    rewrite(shutil.copytree(fitted / name, out), (LARGE | SMALL)[fault])
    assert P in mismatches(out, fitted / "source")


@pytest.mark.parametrize("name", ["int4", "nvfp4a16", "fp8-channel"])
@pytest.mark.parametrize("sign", SIGNS)
def test_another_tools_output_gets_the_bound_if_it_says_how_it_was_made(fitted, out, tmp_path, name, sign):
    (shutil.copytree(fitted / name, out) / RECORD).unlink()
    assert P in mismatches(out, fitted / "source")
    SIGNS[sign](out)
    assert verify(out, against=fitted / "source").findings == []
    for fault, plant in LARGE.items():
        rewrite(shutil.copytree(out, tmp_path / fault), plant)
        assert P in mismatches(tmp_path / fault, fitted / "source"), fault


@pytest.mark.parametrize(("rows", "code"), [(3, "far-row"), (5, "value-mismatch")])
def test_another_tool_may_move_a_few_rows_far_sideways(fitted, out, rows, code):
    def move(found):
        row = found[f"{P}.weight"][:rows].float()
        sideways = torch.stack([-row[:, 1::2], row[:, ::2]], -1).flatten(1)
        found[f"{P}.weight"][:rows] = ((row + sideways) / 2).to(torch.float8_e4m3fn)
        scales(found)[:rows] *= 2

    (shutil.copytree(fitted / "fp8-channel", out) / RECORD).unlink()
    SIGNS["GPTQ's recipe"](out)
    rewrite(out, move)
    assert [(it.code, it.tensor) for it in verify(out, against=fitted / "source").findings] == [(code, P)]


def test_another_source_is_caught(fitted, source):
    rewrite(shutil.copytree(fitted / "source", source), swap_layers)
    assert P in mismatches(fitted / "int4", source)


@pytest.mark.parametrize(
    ("change", "words"), [({"version": 2}, "upgrade"), ({"fitted": [1]}, "damaged"), ({"format": 3}, "damaged")]
)
def test_a_record_that_cannot_be_read_is_named(fitted, out, change, words):
    edit_json(shutil.copytree(fitted / "int4", out), RECORD, lambda record: record.update(change))
    (finding,) = verify(out, against=fitted / "source").findings
    assert finding.code == "not-comparable" and words in finding.message + finding.hint
