"""State dicts and DCP folders, as torch itself writes them."""

import argparse
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import build
import pytest
import torch
import torch.distributed.checkpoint as dcp
from build import files, fill, read, refused, write
from oracle import assert_same_tensors

import ckptconv

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def model(source):
    """The tensors of a model whose folder has only its config so far."""
    tensors, config = build.model(hidden=64, size=96)
    (write(source, tensors, config) / "model.safetensors").unlink()
    return tensors


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("name", "nest"),
    [
        ("pytorch_model.bin", lambda it: it),
        ("final.pt", lambda it: {f"module._orig_mod.{name}": torch.nn.Parameter(t) for name, t in it.items()}),
        ("last.ckpt", lambda it: {"state_dict": it, "epoch": 3, "optimizer_states": [{"state": it}]}),
        (
            "model.pth",
            lambda it: {"model": it | {"x._extra_state": None}, "optimizer": {"model": it}, "t": torch.ones(1)},
        ),
    ],
)
def test_a_state_dict_converts_as_its_safetensors_do(source, out, model, name, nest):
    torch.save(nest(model), source / name)
    fill(source, ["optimizer.pt", "training_args.bin", "tokenizer.json"], "{}")
    ckptconv.convert(source, out, "w8a8")
    plain = write(source.with_name("plain"), model, build.read_json(source))
    ckptconv.convert(plain, wanted := out.with_name("wanted"), "w8a8")
    assert_same_tensors(read(out), read(wanted))
    assert files(out).keys() == files(wanted).keys() | {"tokenizer.json"}
    assert ckptconv.verify(out, against=source).ok
    assert "pickle" in {finding.code for finding in ckptconv.verify(source).findings}


def test_shards_with_an_index_and_a_tied_head(source, out, model):
    model["lm_head.weight"] = model["model.embed_tokens.weight"]
    build.edit_json(source, "config.json", lambda it: it.update(tie_word_embeddings=True))
    homes = {name: f"pytorch_model-0000{1 + ('layers' in name)}-of-00002.bin" for name in model}
    for shard in set(homes.values()):
        torch.save({name: model[name] for name in model if homes[name] == shard}, source / shard)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    ckptconv.convert(source, out, "bf16")
    assert_same_tensors(read(out), {name: it for name, it in model.items() if name != "lm_head.weight"})
    (source / "pytorch_model-00002-of-00002.bin").unlink()
    refused(source, out.with_name("again"), "00002.bin is in the index")


def test_views_of_one_buffer_are_read_as_they_were_seen(tmp_path, out, small_bands):
    flat = build.random(4, 60, 70)
    views = {"t": flat[0].T, "part": flat[1, 5:, 3:-3], "apart": flat[2, ::2, ::3], "turned": flat.permute(2, 0, 1)}
    views |= {"column": flat[3, :, 1], "same": flat[0, 0].expand(3, 70), "one": flat[1, 1, 1], "none": flat[:0]}
    torch.save(views, tmp_path / "views.pt")
    ckptconv.convert(tmp_path / "views.pt", out, "bf16")
    assert_same_tensors(read(out), {name: view.contiguous() for name, view in views.items()})


def test_a_pickles_code_never_runs(source, out, model, tmp_path):
    torch.save(model | {"x": Touch(tmp_path / "ran")}, source / "pytorch_model.bin")
    refused(source, out, "pytorch_model.bin", "could run code")
    (source / "pytorch_model.bin").unlink()
    fill(source, ["__0_0.distcp"]).joinpath(".metadata").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    refused(source, out, ".metadata")
    assert not (tmp_path / "ran").exists()


def test_pickles_that_cannot_be_read_say_why(source, out, model):
    path = source / "pytorch_model.bin"
    for value, words in (
        ({"model": model, "args": argparse.Namespace()}, "holds a argparse.Namespace"),
        ({"teacher": model, "student": model}, "under teacher, student"),
        ({"policy": model, "ref": {"model": model}}, "under policy, ref.model"),
        ({"model": model, "score.weight": torch.ones(1)}, "such as score.weight"),
        ({"w": torch.ones(2, 2).to_sparse()}, "cannot be read"),
        ([1, 2], "holds no tensors"),
    ):
        torch.save(value, path)
        refused(source, out, words)
    torch.save(model, path, _use_new_zipfile_serialization=False)
    refused(source, out, "zip format")
    torch.save(model, saved := out.with_name("saved.pt"))
    path.write_bytes(saved.read_bytes()[:-100])
    refused(source, out, "cut short")
    for compression, words in ((zipfile.ZIP_DEFLATED, "compressed"), (zipfile.ZIP_STORED, "not where torch puts it")):
        with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w", compression) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        refused(source, out, words)
    path.rename(source / "a.pt")
    shutil.copy(saved, source / "b.pt")
    refused(source, out, "which of a.pt, b.pt")
    ranks = [shutil.copy(saved, source / f"mp_rank_0{rank}_model_states.pt") for rank in (0, 1)]
    refused(ranks[0], out, "one rank's share")


def test_a_dcp_folder_of_four_ranks(source, out, tmp_path, small_bands):
    tensors, config = build.model(hidden=64, size=98, experts=3)
    ckptconv.convert(
        write(tmp_path / "split", tensors, config),
        stacked := tmp_path / "stacked",
        "bf16",
        experts="stacked",
        engine="transformers",
    )
    build.rewrite(stacked, lambda it: it.update(count=torch.tensor(7), tiny=torch.ones(1)))
    program, folder = Path(build.__file__).with_name("save_on_ranks.py"), source / "pytorch_model_fsdp_0"
    source.mkdir()
    subprocess.run([sys.executable, program, stacked / "model.safetensors", folder], check=True)
    shutil.copy(stacked / "config.json", source)
    assert len(list(folder.glob("*.distcp"))) == 4
    ckptconv.convert(source, out, "bf16", experts="stacked", engine="transformers")
    assert_same_tensors(read(out), read(stacked))
    assert not list(out.rglob("*.distcp"))
    assert dict(ckptconv.iter_tensors(folder)).keys() == read(stacked).keys()
    os.truncate(folder / "__2_0.distcp", 1000)
    refused(source, again := out.with_name("again"), "__2_0.distcp is truncated")
    (folder / "__2_0.distcp").unlink()
    refused(source, again, "__2_0.distcp is absent")
    (folder / ".metadata").unlink()
    refused(source, again, "hidden .metadata")


@pytest.mark.parametrize("name", ["pytorch_model.bin", ".metadata", "__0_0.distcp"])
def test_damaged_bytes_give_tensors_or_a_clear_error(source, name):
    source.mkdir()
    tensors, chance = {"a.weight": build.random(4, 6), "b": torch.arange(6).view(2, 3).T}, random.Random(0)
    if name.endswith(".bin"):
        torch.save(tensors, source / name)
    else:
        dcp.save(tensors, checkpoint_id=source)
    sound, read_whole = (source / name).read_bytes(), 0
    for _ in range(150):
        data = bytearray(sound)
        data[chance.randrange(len(data))] = chance.randrange(256)
        (source / name).write_bytes(data)
        with suppress(ckptconv.CkptconvError):
            read_whole += bool(dict(ckptconv.iter_tensors(source)))
    assert 0 < read_whole < 150


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["checkpoint-900/x", "checkpoint-1000/x", "runs/x"], "checkpoint-900, checkpoint-1000"),
        (["zero_to_fp32.py", "global_step5/x"], "zero_to_fp32.py"),
        (["model_index.json", "vae/x", "transformer/x"], "source/transformer"),
        (["model-q4.gguf"], "GGUF"),
    ],
)
def test_a_folder_with_no_model_says_what_it_holds(source, out, names, words):
    refused(fill(source, names), out, words)
