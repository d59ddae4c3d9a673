import json

import build
import pytest
import torch
from build import FP8, L, P, cli, fill, write

import ckptconv
from ckptconv.inspection import changes


def relative(before, after):
    return float((after.double() - before.double()).norm() / before.double().norm())


def test_shards_and_layouts_of_experts_make_no_difference(source, out):
    tensors, config = build.model(experts=3, size=128)
    del config["architectures"]  # so that no engine has a say in the layout
    write(source, build.as_fp8(tensors), config, quantization=FP8, shards=3)
    for target in ("bf16", "fp8-block"):
        ckptconv.convert(source, split := out.with_name("split"), target, overwrite=True)
        ckptconv.convert(source, out, target, experts="stacked", overwrite=True)
        found = ckptconv.diff(split, out)
        assert (found.added, found.lost, found.changed, found.compared) == ([], [], [], len(tensors))
    assert (
        "The same"
        in cli("diff", source, write(out.with_name("one"), build.as_fp8(tensors), config, quantization=FP8)).stdout
    )


def test_every_kind_of_difference_is_found_and_ranked(source, out, monkeypatch):
    monkeypatch.setattr(changes, "_UNIT_WEIGHTS", 10_000)
    before, config = build.model()
    before |= {"steps": torch.tensor([1, 2]), "mask": torch.tensor([-torch.inf, 0]), "old": torch.ones(1)}
    after = {name: tensor.clone() for name, tensor in before.items() if name != "old"} | {"new": torch.ones(1)}
    after[f"{P}.weight"][200, 7] += 0.01
    after["model.layers.1.mlp.down_proj.weight"] *= 1.5
    after["model.norm.weight"] = after["model.norm.weight"].float()
    after["lm_head.weight"] = build.random(100, 256)
    after[f"{L}.input_layernorm.weight"][3] = torch.nan
    after["steps"][1] = 3
    fill(write(source, before, config), ["tokenizer.json", "LICENSE", "optimizer.pt"], "a")
    fill(write(out, after, config | {"rope_theta": 5}), ["tokenizer.json", "chat_template.jinja"], "b")
    found = json.loads(cli("diff", source, out, "--json", code=1).stdout)
    assert (found["same"], found["added"], found["lost"]) == (False, ["new"], ["old"])
    assert [(it["name"], it["change"], it["values_changed"]) for it in found["changed"]] == [
        ("lm_head", None, None),
        (f"{L}.input_layernorm.weight", None, 1),
        ("steps", None, None),
        ("model.layers.1.mlp.down_proj", pytest.approx(0.5, rel=1e-2), 256 * 384),
        (P, pytest.approx(relative(before[f"{P}.weight"], after[f"{P}.weight"]), rel=1e-4), 1),
        ("model.norm.weight", 0, 0),
    ]
    assert found["settings"] == [{"key": "rope_theta", "a": None, "b": 5}]
    files = {it["name"]: it["change"] for it in found["files"]}
    assert files == {"LICENSE": "lost", "chat_template.jinja": "added", "tokenizer.json": "changed"}
    shown = cli("diff", source, out, code=1).stdout
    assert "model.layers.{0-1}.mlp.down_proj" in shown and "96x256 to 100x256" in shown and "bf16 to fp32" in shown


@pytest.mark.parametrize("target", ["fp8-block", "int4", "nvfp4a16", "ascend-w4a8"])
def test_quantized_layers_are_compared_by_their_values(source, out, target):
    tensors, config = build.model()
    ckptconv.convert(write(source, tensors, config), out, target)
    decoded = dict(ckptconv.iter_tensors(out, torch.float32))
    found = {it.name: it for it in ckptconv.diff(source, out).changed}
    assert found[P].change == pytest.approx(relative(tensors[f"{P}.weight"], decoded[f"{P}.weight"]), rel=1e-4)
    assert found[P].formats == ("bf16", target)
    assert ckptconv.diff(out, out).same
    ckptconv.convert(
        write(source, tensors | {f"{P}.weight": tensors[f"{P}.weight"] * 2}, config),
        twice := out.with_name("twice"),
        target,
    )
    assert [(it.name, it.change) for it in ckptconv.diff(out, twice).changed] == [(P, 1)]


def test_a_checkpoint_that_cannot_be_read_is_no_difference(source, out):
    cli("diff", write(source, build.base()), out, code=2)


def test_a_side_file_behind_a_link_is_compared_too(source, out, tmp_path):
    for folder in (source, out):
        (write(folder, build.base()) / "tokenizer.json").symlink_to(
            fill(tmp_path, [f"{folder.name}.txt"], folder.name) / f"{folder.name}.txt"
        )
    assert [(it.name, it.change) for it in ckptconv.diff(source, out).files] == [("tokenizer.json", "changed")]
