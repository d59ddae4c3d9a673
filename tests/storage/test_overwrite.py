"""An output folder that exists: what may be replaced in it, and what must stay."""

import errno
import os
import subprocess
import sys

import build
import pytest
import torch
from build import AS_USER, base, files, fill, random, read, refused, write
from safetensors.torch import save_file

from ckptconv import CkptconvError, convert

USERS_WORK = (
    *(".git/HEAD", ".gitattributes", "train.py", "notes.md", "tokenizer_study.txt", "optimizer.pt", "model.gguf"),
    *("checkpoint-500/model.safetensors", "checkpoint-500/config.json", "other-model/model.safetensors"),
    *("ckptconv/my-notes.txt", "calibration.safetensors", "model.h5", "params.json", "recipe.yaml"),
)
STALE = (
    *("model-00001-of-00009.safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "hf_quant_config.json"),
    *("quant_model_weights.safetensors", "quant_model_description.json", "tokenizer.model", "chat_template.jinja"),
    *("generation_config.json", "optional/quarot.safetensors", "additional_chat_templates/tools.jinja"),
)


@pytest.fixture
def old(source, out):
    convert(write(source, base()), out, "fp32")
    return out


def test_only_the_checkpoints_own_files_are_replaced(source, old, tmp_path):
    fill(fill(old, USERS_WORK), (*STALE, "ckptconv/smoothing.safetensors"))
    convert(source, tmp_path / "clean", "bf16")
    convert(source, old, "bf16", overwrite=True)
    assert files(old) == files(tmp_path / "clean") | dict.fromkeys(USERS_WORK, b"mine")
    assert not (old / "optional").exists()


def test_what_an_earlier_run_copied_is_ours_until_it_is_edited(source, out):
    copies = ["README.md", "LICENSE", "trainer_log.jsonl", "spk_dict.pt", "train.py"]
    convert(fill(write(source, base()), copies, "first"), out, "bf16")
    fill(out, ["LICENSE"])
    (out / "recipe.yaml").write_text("default_stage: {default_modifiers: {QuantizationModifier: {}}}")
    for name in copies[3:]:
        (source / name).unlink()
    convert(fill(source, copies[:3], "second"), out, "bf16", overwrite=True)
    found = {name: data for name, data in files(out).items() if not name.startswith(("model", "config"))}
    assert found == {"README.md": b"second", "trainer_log.jsonl": b"second", "LICENSE": b"mine", "train.py": b"first"}


def test_shards_of_any_name_go_with_their_index_and_links_are_not_followed(source, out, tmp_path):
    elsewhere = write(tmp_path / "elsewhere", base())
    before = files(elsewhere)
    fill(out, ["part-a.safetensors", "sub/part-b.safetensors"])
    weight_map = '{"a": "part-a.safetensors", "b": "sub/part-b.safetensors"}'
    (out / "model.safetensors.index.json").write_text(f'{{"weight_map": {weight_map}}}')
    (out / "config.json").symlink_to(elsewhere / "config.json")
    convert(write(source, base()), out, "bf16", overwrite=True)
    assert set(files(out)) == {
        "model.safetensors",
        "model.safetensors.index.json",
        "config.json",
        "sub/part-b.safetensors",
    }
    assert files(elsewhere) == before


@pytest.mark.parametrize(
    "names",
    [
        ["thesis.docx", "notes.md"],
        ["config.json", "main.py", "model.h5", "model.bin", "vocab.txt"],
        ["calibration.safetensors", "llama/model.safetensors"],
        ["checkpoint-500/model.safetensors", "training_args.bin"],
    ],
)
def test_a_folder_that_is_no_checkpoint_is_refused(source, out, names):
    before = files(fill(out, names))
    for options in ({}, {"overwrite": True}, {"overwrite": True, "dry_run": True}):
        refused(write(source, base()), out, "holds no checkpoint", **options)
    assert files(out) == before


def test_a_file_that_both_have_is_kept_replaced_or_refused_by_its_kind(source, old):
    fill(source, ["README.md", "modeling_x.py", "helper.py", "same.dat"], "theirs")
    fill(fill(old, ["README.md", "modeling_x.py", "helper.py"]), ["same.dat"], "theirs")
    before = files(old)
    refused(source, old, "helper.py", "move it out", overwrite=True)
    assert files(old) == before
    (old / "helper.py").unlink()
    assert any("README.md" in note for note in convert(source, old, "bf16", overwrite=True).notes)
    assert [(old / name).read_text() for name in ("README.md", "modeling_x.py", "helper.py")] == [
        "mine",
        "theirs",
        "theirs",
    ]


@pytest.mark.parametrize(
    ("name", "tensor", "to"),
    [
        ("model-best.safetensors", "model.norm.weight", "bf16"),
        ("adapter_model.safetensors", "base_model.x", "bf16"),
        ("value_head.safetensors", "v_head.weight", "ascend-w8a8-dynamic"),
    ],
)
def test_weights_that_loaders_would_mix_in_are_neither_deleted_nor_left(source, old, name, tensor, to):
    save_file({tensor: random(4)}, old / name)
    before = files(old)
    refused(source, old, name, "loaded together", to=to, overwrite=True)
    assert files(old) == before


def test_nothing_is_written_through_a_link(source, old, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (old / "1_Pooling").symlink_to(tmp_path / "elsewhere")
    refused(fill(source, ["1_Pooling/config.json"]), old, "1_Pooling", overwrite=True)
    assert not files(tmp_path / "elsewhere")


def test_a_prepared_folder_is_filled_and_passes_on_its_group(source, out):
    fill(out, [".gitkeep"])
    group = 4321 if os.getuid() == 0 else os.getgroups()[-1]
    os.chown(out, -1, group)
    out.chmod(0o2770)
    before = out.stat()
    for options in ({}, {"overwrite": True}):
        convert(write(source, base()), out, "bf16", **options)
        assert (out.stat().st_ino, out.stat().st_mode) == (before.st_ino, before.st_mode)
        assert {path.stat().st_gid for path in out.glob("[!.]*")} == {group}


def test_a_dry_run_names_what_would_be_replaced(source, old):
    notes = convert(source, fill(old, ["train.py"]), "bf16", overwrite=True, dry_run=True).notes
    assert "config.json, model.safetensors, model.safetensors.index.json." in notes[-1]


@pytest.mark.parametrize("locked", ["", "ckptconv"])
def test_a_folder_that_cannot_be_written_is_found_before_converting(source, old, locked):
    before = files(fill(old, ["ckptconv/smoothing.safetensors"]))
    write(source, {build.P + ".weight": torch.full((4, 4), torch.nan)})  # converting would find this
    (old / locked).chmod(0o555)
    command = [*AS_USER, sys.executable, "-m", "ckptconv", "fp8-to-bf16", source, old, "--overwrite"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    (old / locked).chmod(0o755)
    assert (done.returncode, files(old)) == (2, before)
    assert f"cannot write to {old / locked}" in done.stderr


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_system_that_cannot_rename_is_found_before_converting(source, out, monkeypatch, exists):
    def fail(*_):
        raise OSError(errno.ENOTSUP, "no renaming here")

    if exists:
        out.mkdir()
    monkeypatch.setattr(os, "rename", fail)
    refused(write(source, base()), out, "no renaming here", progress=pytest.fail)
    assert not files(out)


def test_the_old_checkpoint_is_put_back_if_part_of_it_cannot_be_moved(source, old, monkeypatch):
    before, rename = files(old), os.rename

    def stubborn(origin, destination):
        if origin == old / "model.safetensors":
            raise PermissionError(errno.EPERM, "immutable")
        rename(origin, destination)

    with monkeypatch.context() as patch, pytest.raises(CkptconvError, match="immutable"):
        patch.setattr(os, "rename", stubborn)
        convert(source, old, "bf16", overwrite=True)
    assert build.published(old) == before
    assert convert(source, old, "bf16", overwrite=True).bytes_resumed > 0
    assert {tensor.dtype for tensor in read(old).values()} == {torch.bfloat16}


def test_a_file_saved_during_the_run_is_not_lost(source, out):
    out.mkdir()
    with pytest.raises(CkptconvError, match="not empty"):
        convert(write(source, base()), out, "bf16", progress=lambda *_: fill(out, ["model.safetensors"]))
    assert build.published(out) == {"model.safetensors": b"mine"}
