"""The output is the source: all of it, one version of it, and never a damaged one made to look sound."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import build
import four_bit
import oracle
import pytest
import torch
from build import AS_USER, FP8, L, P, base, cli, files, fill, random, read, refused, write
from oracle import assert_same_bits, assert_same_tensors
from safetensors.torch import save_file

from ckptconv import CkptconvError, calibrate, convert, dequantize_stream, iter_tensors, verify

W = f"{P}.weight"


def errors_of(folder):
    return [finding.code for finding in verify(folder).findings if finding.severity == "error"]


def without(tensors, *words):
    return {name: tensor for name, tensor in tensors.items() if not any(word in name for word in words)}


def test_a_source_rewritten_in_place_is_not_blended(source, tmp_path, out, monkeypatch):
    shard = write(source, {W: torch.ones(2048, 1024)}) / "model.safetensors"
    newer, before, preadv = write(tmp_path / "newer", {W: 2 * torch.ones(2048, 1024)}), shard.stat(), os.preadv

    def read_then_rewrite(descriptor, buffers, offset):
        if offset > 1 << 20:
            shutil.copyfile(newer / shard.name, shard)
            os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", read_then_rewrite)
    for run in (lambda: convert(source, out, "bf16"), lambda: dict(iter_tensors(source))):
        with pytest.raises(CkptconvError, match="changed while in use"):
            run()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["newer", "source"]


@pytest.mark.parametrize(
    "lost",
    [
        *(["layers.1."], ["layers.0.mlp."], ["down_proj"], ["o_proj"], ["lm_head"], ["experts.1."], ["layers."]),
        *(["0.mlp.up", "1.mlp.up"], ["0.mlp.experts", "1.mlp.experts"], ["0.mlp", "0.post", "1.mlp", "1.post"]),
    ],
)
def test_less_than_the_config_describes_must_be_asked_for(source, out, lost):
    tensors, config = build.model(experts=2 * ("experts" in lost[0]), layers=3)
    write(source, kept := without(tensors, *lost), config)
    refused(source, out, "--partial")
    with pytest.raises(CkptconvError, match="partial"):
        iter_tensors(source)
    assert {"missing-layer", "missing-tensor", "missing-expert"} & set(errors_of(source))
    assert "--partial" in cli("fp8-to-bf16", source, out, "--partial").stdout
    assert_same_tensors(read(out), kept)
    assert_same_tensors(dict(iter_tensors(source, partial=True)), kept)


@pytest.mark.parametrize("has_index", [False, True])
def test_an_absent_shard_is_one_fault(source, tmp_path, out, has_index):
    tensors, config = build.model()
    last = [name for name in tensors if "layers.1." in name]
    write(source, tensors, config, shards=[[name for name in tensors if name not in last], last])
    (source / "model-00002-of-00002.safetensors").unlink()
    if not has_index:
        (source / "model.safetensors.index.json").unlink()
    assert [fault.code for fault in refused(source, out, "model-00002-of-00002").faults] == ["missing-shard"]
    assert errors_of(source) == ["missing-shard"]
    convert(source, out, "bf16", partial=True)
    assert_same_tensors(read(out), without(tensors, "layers.1."))


def test_a_dropped_draft_layer_needs_no_asking(source, out):
    tensors, config = build.model()
    convert(write(source, tensors, config | {"num_nextn_predict_layers": 1}), out, "bf16")
    assert_same_tensors(read(out), tensors)


def test_a_model_that_sees_needs_its_tower(source, out):
    tensors, config = build.model()
    config |= {"architectures": ["XForConditionalGeneration"], "vision_config": {"depth": 4}}
    refused(write(source, tensors, config), out, "vision tower")
    tower = {f"visual.blocks.{number}.attn.qkv.weight": random(8, 8) for number in range(4)}
    refused(write(source, without(tensors, "embed") | tower, config), out, "embed_tokens")
    convert(write(source, tensors | tower, config), out, "bf16")


@pytest.mark.parametrize(
    ("lost", "settings", "prefix"),
    [
        (["layers.1."], {"block_configs": [{}, {"attention": {"no_op": True}, "ffn": {"no_op": True}}]}, "model."),
        (["lm_head"], {}, ""),
        (["embed", "model.norm"], {"architectures": ["LlamaForCausalLMEagle3"]}, "model."),
    ],
    ids=["pruned", "embeddings", "draft"],
)
def test_what_a_model_lacks_by_design_needs_no_asking(source, out, lost, settings, prefix):
    tensors, config = build.model()
    kept = {name.replace("model.", prefix): tensor for name, tensor in without(tensors, *lost).items()}
    convert(write(source, kept, config | settings), out, "bf16")
    assert errors_of(out) == []


def test_gaps_between_convolutions_are_no_missing_layers(source, out):
    tensors, config = build.model()
    tensors |= {f"audio_tower.layers.{number}.conv.weight": random(4, 4, 3) for number in (0, 2, 5)}
    convert(write(source, tensors, config), out, "w8a8")
    assert errors_of(out) == []


def test_two_saves_in_one_folder_are_refused(source, out):
    tensors, config = build.model()
    save_file(tensors, write(source, tensors, config, shards=2) / "model.safetensors")
    refused(source, out, "two models", "model.safetensors.index.json")
    assert errors_of(source) == ["rival-weights"]


@pytest.mark.parametrize("to", ["bf16", "fp8-block", "w8a8"])
@pytest.mark.parametrize("value", [0, -1])
def test_a_scale_that_wipes_or_turns_its_block_stops_the_run(source, out, to, value):
    tensors = base(weight_scale_inv=torch.tensor([[1, 1], [1.0, value]]))
    refused(write(source, tensors, quantization=FP8), out, f"{W}_scale_inv", to=to)
    assert errors_of(source) == ["bad-scale"]
    with pytest.raises(CkptconvError, match="scale_inv holds"):
        dict(dequantize_stream(tensors))


def test_a_zero_scale_over_zeros_converts(source, out):
    tensors = base(weight=torch.zeros(256, 256).to(oracle.E4M3), weight_scale_inv=torch.zeros(2, 2))
    convert(write(source, tensors, quantization=FP8), out, "bf16")
    assert not read(out)[W].any() and not dict(dequantize_stream(tensors))[W].any()


@pytest.mark.parametrize("name", ["compressed-mxfp4", "compressed-nvfp4"])
def test_one_byte_scales_that_are_all_zeroed_stop_the_run(source, out, name):
    four_bit.build(source, name)
    build.rewrite(source, lambda tensors: tensors[f"{W}_scale"].view(torch.uint8).zero_())
    refused(source, out, f"{W}_scale holds a zero")
    assert errors_of(source) == ["bad-scale"]


def test_int4_scales_may_have_either_sign(source, out):
    target, values = four_bit.build(source, "kimi-int4")
    signs = random(four_bit.ROWS, four_bit.COLS // 32).sign()
    build.rewrite(source, lambda tensors: tensors[f"{W}_scale"].mul_(signs))
    convert(source, out, "bf16")
    assert_same_bits(read(out)[target], (values * signs.repeat_interleave(32, 1)).bfloat16())
    assert errors_of(source) == []


@pytest.mark.parametrize("to", ["bf16", "fp16", "fp8-block", "w8a8"])
@pytest.mark.parametrize("origin", ["fp8-block", "w8a8"])
def test_codes_that_were_cast_without_their_scales_stop_the_run(source, out, to, origin):
    weight, dtype = random(256, 256), torch.int8 if origin == "w8a8" else oracle.E4M3
    codes = oracle.encode(weight, oracle.scales(weight, origin), oracle.BLOCKS[origin], dtype)
    refused(write(source, {W: codes.bfloat16()}), out, W, "without their scales", to=to)
    assert errors_of(source) == ["unscaled-codes"]
    refused(write(source, {W: codes.float() + weight / 100}), out, "without their scales", to=to)
    convert(write(source, {W: weight * 2000}), out, to)


def test_an_outlier_may_not_wipe_out_the_matrices_that_share_its_scale(source, out):
    tensors, config = build.model()
    tensors[f"{L}.self_attn.q_proj.weight"][3, 5] = 3e4
    refused(write(source, tensors, config), out, "wiped out", "fp8-channel", to="fp8-tensor")
    convert(source, out, "fp8-channel")
    assert verify(out, against=source).ok


def test_a_weight_that_would_come_back_as_infinity_is_refused(source, out):
    weight = torch.full((4, 64), torch.finfo(torch.bfloat16).max).bfloat16()
    refused(write(source, {W: weight}), out, W, "overflow", to="mxfp8")


@pytest.mark.parametrize(
    "wrap",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "_forward_module.{}".format,
        lambda name: name.replace("q_proj.", "q_proj.base_layer."),
        "module._orig_mod.module.{}".format,
        lambda name: name.replace(".mlp", "._checkpoint_wrapped_module.mlp"),
    ],
)
def test_a_trainers_prefix_is_taken_off(source, tmp_path, out, wrap):
    tensors, config = build.model()
    convert(write(source, tensors, config), tmp_path / "clean", "w8a8")
    write(source, {wrap(name): tensor for name, tensor in tensors.items()}, config, shards=2)
    assert errors_of(source) == ["trainer-prefix"]
    assert "trainer's prefix" in convert(source, out, "w8a8").notes[-1]
    assert_same_tensors(read(out), read(tmp_path / "clean"))
    assert verify(out, against=source).findings == []


def test_an_unmerged_adapter_within_the_weights_is_refused(source, out):
    tensors, config = build.model()
    wrapped = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    refused(write(source, wrapped | {f"base_model.model.{P}.lora_A.weight": random(4, 384)}, config), out, "not merged")
    assert "adapter" in errors_of(source)
    convert(write(source, wrapped, config), out, "bf16")
    assert_same_tensors(read(out), tensors)


def test_a_pointer_in_place_of_the_tokenizer_stops_the_run(source, out):
    refused(
        fill(write(source, base()), ["tokenizer.json"], "version https://git-lfs.github.com/spec/v1"), out, "lfs pull"
    )


def test_a_file_of_any_name_is_copied_unless_it_is_another_copy_or_training_state(source, out):
    tensors, config = build.model()
    needed = ["spk_dict.pt", "2_Dense/model.safetensors", "speech_tokenizer/model.safetensors", "campplus.onnx"]
    left = ["optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "pytorch_model.bin", "q4.gguf"]
    fill(write(source, tensors, config, shards=2), [*needed, *left, "onnx/model.onnx", "checkpoint-9/config.json"])
    write(source / "earlier", tensors, config)
    save_file({"v_head.weight": random(4)}, source / "value_head.safetensors")
    save_file({W: tensors[W]}, source / "backup.safetensors")
    note = convert(source, out, "bf16").notes[-1]
    written = {"config.json", "model.safetensors", "model.safetensors.index.json"}
    assert set(files(out)) == {*needed, "value_head.safetensors", *written}
    assert "value_head" in " ".join(convert(source, out, "ascend-w8a16", overwrite=True).notes)
    assert [path.name for path in out.glob("*.safetensors")] == ["quant_model_weights.safetensors"]
    assert all(name in note for name in (*left, "onnx/", "checkpoint-9/", "earlier/", "backup.safetensors"))


@pytest.mark.parametrize(
    ("name", "target"),
    [("tokenizer.json", "nothing"), ("tokenizer.model", "secret"), ("additional_chat_templates", "folder")],
)
def test_a_needed_file_behind_a_link_that_is_not_followed_stops_the_run(source, tmp_path, out, name, target):
    fill(tmp_path, ["secret", "folder/tools.jinja"])
    (write(source, base()) / name).symlink_to(tmp_path / target)
    refused(source, out, name, "is a link")
    assert any(name in note for note in convert(source, out, "bf16", partial=True).notes)
    assert not (out / name).exists()


def test_an_unreadable_folder_stops_the_run(source, out):
    (fill(write(source, base()), ["extras/a.json"]) / "extras").chmod(0)
    command = [*AS_USER, sys.executable, "-m", "ckptconv", "fp8-to-bf16", source, out]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    (source / "extras").chmod(0o755)
    assert (done.returncode, "extras/" in done.stderr) == (2, True)


def test_an_adapter_is_not_dropped_unasked(source, out):
    fill(write(source, base()), ["adapter_config.json", "adapter_model.safetensors"])
    refused(source, out, "adapter", "merge")
    convert(source, out, "bf16", partial=True)
    assert not list(out.glob("adapter*"))
    convert(
        fill(write(source, base(), {"has_lora_adapter": True}), ["adapter_model.safetensors"]),
        out,
        "bf16",
        overwrite=True,
    )
    assert len(list(out.glob("adapter*"))) == 2


@pytest.mark.parametrize("url", ["oss://bucket/out", Path("gs://bucket/out"), "hf://org/name", "file:///out"])
def test_a_url_never_becomes_a_folder(source, tmp_path, monkeypatch, url):
    write(source, *build.model(layers=1))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for run in (lambda: convert(source, url, "bf16"), lambda: calibrate(source, url, "text.txt")):
        with pytest.raises(CkptconvError, match="is a URL"):
            run()
    for command in (("verify", source, "--junit"), ("inspect", source, "--html")):
        assert "is a URL" in cli(*command, url, code=2).stderr
    assert not os.listdir()
