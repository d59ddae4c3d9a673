"""Other tools' layouts, built here. `test_beside_the_peers.py` has the tools themselves write them."""

import json
import random
from contextlib import suppress

import build
import foreign
import oracle
import pytest
import torch
from build import FP8, L, P, edit_json, read, read_json, refused, rewrite, write
from oracle import E4M3, assert_same_tensors
from safetensors.torch import save_file

import ckptconv
from ckptconv.formats import presenting

A = f"{L}.self_attn"


def values(folder, **options):
    return dict(ckptconv.iter_tensors(folder, torch.float32, **options))


@pytest.fixture
def floats():
    return build.model(hidden=128, size=192, layers=1, dtype=torch.float16)


@pytest.fixture(autouse=True)
def few_rows_together(monkeypatch, small_bands):
    monkeypatch.setattr(presenting, "_WEIGHTS_TOGETHER", 5000)


LOSSLESS = [
    ("awq", {}),
    ("awq", {"size": -1}),
    ("awq", {"symmetric": True}),
    ("gptq", {"symmetric": True, "size": 64}),
    ("gptq", {}),
    ("gptq_v2", {}),
    ("compressed-tensors", {}),
]
OTHERS = [
    ("gptq", {"reordered": True}),
    ("gptq", {"reordered": True, "symmetric": True, "bits": 8}),
    ("gptq_v2", {"bits": 8, "size": 128}),
    ("gptq", {"size": 128, "symmetric": True, "bits": 8}),
    ("compressed-tensors", {"bits": 8, "symmetric": True}),
    ("compressed-tensors", {"bits": 8}),
]


@pytest.mark.parametrize(("layout", "options"), LOSSLESS + OTHERS, ids=str)
def test_packed_integers_decode_exactly(source, out, floats, layout, options):
    wanted = foreign.release(source, layout, *floats, **options)
    assert_same_tensors(values(source), wanted)
    assert not ckptconv.verify(source).findings
    assert ckptconv.verify(source, against=write(source.with_name("floats"), *floats)).ok
    ckptconv.convert(source, out, "w8a8")
    assert ckptconv.verify(out, against=source).ok
    stored = sum(tensor.nbytes for name, tensor in read(source).items() if "_proj" in name and "g_idx" not in name)
    assert ckptconv.inspect(source, scales=True).formats[0].bytes == pytest.approx(stored, rel=0.04)
    refused(source.with_name("floats"), out.with_name("like"), "choose a format", to=None, like=source)


@pytest.mark.parametrize(("layout", "options"), LOSSLESS, ids=str)
def test_plain_int4_repacks_without_loss(source, out, floats, layout, options):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    wanted = foreign.release(source, layout, *floats, **options)
    ckptconv.convert(source, out, "int4", block="1x32")
    assert_same_tensors(values(out), wanted)
    assert not ckptconv.verify(out, against=source, engine="vllm").findings
    stored, is_symmetric = read(out), options.get("symmetric", False)
    assert read_json(out)["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] == is_symmetric
    codes = unpack_from_int32(stored[f"{P}.weight_packed"], 4, (128, 192)).float()
    if not is_symmetric:
        codes -= unpack_from_int32(stored[f"{P}.weight_zero_point"], 4, (128, 6), packed_dim=0).repeat_interleave(32, 1)
    assert torch.equal(codes * stored[f"{P}.weight_scale"].repeat_interleave(32, 1), wanted[f"{P}.weight"])


def test_a_layer_that_is_rounded_anew_beside_asymmetric_ones_gets_zero_points_too(source, out, floats):
    wanted = foreign.release(source, "gptq", *floats)
    rewrite(source, lambda it: [it.pop(f"{A}.k_proj.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")])
    rewrite(source, lambda it: it.update({f"{A}.k_proj.weight": floats[0][f"{A}.k_proj.weight"]}))
    ckptconv.convert(source, out, "int4", rules={"*.self_attn.*": "int4"})
    assert (read(out)[f"{A}.k_proj.weight_zero_point"].view(torch.uint8) == 0x88).all()
    assert torch.equal(values(out)[f"{A}.q_proj.weight"], wanted[f"{A}.q_proj.weight"])
    assert not ckptconv.verify(out, against=source, engine="vllm").findings


def test_gptq_as_its_older_and_newer_writers_leave_it(source, floats):
    tensors, config = floats
    tensors[f"{P}.weight"][:3].abs_()  # so that their zero points are 0, and borrow from the next
    wanted = foreign.release(source, "gptq", tensors, config)
    eight = foreign.release(other := source.with_name("eight"), "gptq", tensors, config, bits=8, size=64)
    rewrite(source, lambda it: it.update({name: t for name, t in read(other).items() if "o_proj" in name}))
    rewrite(source, lambda it: it.update({f"{P}.bias": torch.zeros(128).half()}))
    settings = read_json(source)["quantization_config"] | {"dynamic": {r"+:.*\.o_proj": {"bits": 8, "group_size": 64}}}
    del settings["quant_method"]
    (source / "quantize_config.json").write_text(json.dumps(settings))
    edit_json(source, "config.json", lambda it: it.pop("quantization_config"))
    assert_same_tensors(values(source), wanted | {f"{A}.o_proj.weight": eight[f"{A}.o_proj.weight"]})


@pytest.mark.parametrize(
    ("layout", "options", "settings", "words"),
    [
        ("gptq", {"reordered": True}, {"desc_act": False}, "g_idx does not agree"),
        ("gptq", {}, {"sym": True}, "qzeros does not agree"),
        ("gptq", {"symmetric": True}, {"checkpoint_format": "gptq_v2"}, "qzeros does not agree"),
        ("gptq", {}, {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {}, {"group_size": 64}, "scales is F16"),
        ("awq", {}, {"version": "gemv"}, "gemv"),
        ("awq", {}, {"group_size": None}, "group_size"),
        ("gptq", {}, {"rotation_config": {"block_size": 32}}, "`rotation_config`, a rotation at run time"),
        ("awq", {}, {"spinquant_config": {"r1": True, "online_r1_rotation": True}}, "spinquant_config"),
        ("compressed-tensors", {}, {"spinquant_config": {"r4": True}}, "spinquant_config"),
    ],
)
def test_a_config_that_would_misread_the_tensors_is_refused(source, out, floats, layout, options, settings, words):
    foreign.release(source, layout, *floats, **options)
    edit_json(source, "config.json", lambda it: it["quantization_config"].update(settings))
    refused(source, out, words)


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_a_conv1d_is_not_taken_for_a_linear(source, out, layout):
    foreign.release(
        source, layout, {"transformer.h.0.attn.c_proj.weight": build.random(64, 64)}, {"model_type": "gpt2"}
    )
    refused(source, out, "a quantized Conv1D")


def bitsandbytes(source, rows, cols, *, nested):
    generator, count = torch.Generator().manual_seed(0), rows * cols
    table, codes = torch.linspace(-1, 1, 16) ** 3, torch.randint(16, (count + count % 2,), generator=generator)
    scales = torch.rand(-(-count // 64), generator=generator) + 0.1
    state, parts = {"shape": [rows, cols], "blocksize": 64}, {"quant_map": table, "absmax": scales}
    if nested:
        steps, outer = torch.randint(256, scales.shape, generator=generator), torch.rand(-(-len(scales) // 8))
        parts |= {"absmax": steps.byte(), "nested_quant_map": torch.linspace(-1, 1, 256), "nested_absmax": outer}
        state |= {"nested_blocksize": 8, "nested_offset": 1.25}
        scales = parts["nested_quant_map"][steps] * outer.repeat_interleave(8)[: len(scales)] + 1.25
    packed = (codes[::2] << 4 | codes[1::2]).byte()[:, None]
    parts |= {"quant_state.bitsandbytes__nf4": foreign.as_bytes(state)}
    tensors = {f"{P}.weight": packed.view(-1).view(torch.bfloat16)[:, None] if nested else packed}
    write(
        source,
        tensors | {f"{P}.weight.{name}": it for name, it in parts.items()},
        quantization={"quant_method": "bitsandbytes"},
    )
    return (table[codes[:count]] * scales.repeat_interleave(64)[:count]).view(rows, cols)


@pytest.mark.parametrize(("rows", "cols", "nested"), [(50, 128, False), (50, 96, True), (51, 77, False)])
def test_bitsandbytes_blocks_run_across_rows(source, out, rows, cols, nested, device):
    wanted = bitsandbytes(source, rows, cols, nested=nested)
    assert torch.equal(values(source, device=device)[f"{P}.weight"].cpu(), wanted)
    assert ckptconv.inspect(source, scales=True).formats[0].format == "nf4"
    rewrite(source, lambda it: it.pop(f"{P}.weight.quant_state.bitsandbytes__nf4"))
    refused(source, out, "no quant_state")


def quark(**weight):
    return {"quant_method": "quark", "layer_quant_config": {"*.down_proj": {"weight": weight}}}


def modelopt(algorithm, **more):
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {P: {"quant_algo": algorithm} | more},
    }


@pytest.mark.parametrize(
    ("settings", "dtype", "block", "names", "shape"),
    [
        (quark(dtype="fp8_e4m3", qscheme="per_channel"), E4M3, (1, 256), "weight weight_scale", (256,)),
        (quark(dtype="int8", qscheme="per_group", group_size=64), torch.int8, (1, 64), "weight weight_scale", None),
        ({"quant_method": "torchao"}, E4M3, (1, 256), "_weight_qdata _weight_scale", None),
        (
            {"quant_method": "blockwise_int8", "weight_block_size": [64, 64]},
            torch.int8,
            (64, 64),
            "weight weight_scale_inv",
            None,
        ),
        (None, torch.int8, (1, 256), "weight weight_scale", None),
        (None, E4M3, (256, 256), "weight scale_weight", ()),
        (modelopt("FP8_PB_WO"), E4M3, (128, 128), "weight weight_scale", (2, 1, 2, 1)),
        (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), E4M3, (1, 256), "weight weight_scale", (256,)),
        (modelopt("W8A16_FP8"), E4M3, (256, 256), "weight weight_scale", ()),
        (modelopt("INT8_PB_WO", group_size=16), torch.int8, (1, 16), "weight weight_scale", None),
        (FP8 | {"quant_algo": "MIXED_PRECISION", "weight_block_size": [32, 32]}, E4M3, (32, 32), "weight scale", None),
    ],
)
def test_eight_bit_codes_under_other_names(source, settings, dtype, block, names, shape):
    codes = (build.random(256, 256) * 600).clamp(-127, 127).to(dtype)
    scale = build.random(256 // block[0], 256 // block[1]).abs().float() + 0.01
    stored = zip(names.split(), (codes, scale if shape is None else scale.view(shape)), strict=True)
    write(source, {f"{P}.{name}": it for name, it in stored}, quantization=settings)
    assert_same_tensors(values(source), {f"{P}.weight": oracle.dequantize(codes, scale, block, torch.float32)})
    assert ckptconv.verify(source).ok == bool(settings)


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        (None, {"comfy_quant": foreign.as_bytes({"format": "mxfp8"})}, "ComfyUI's {'format': 'mxfp8'}"),
        (None, {"comfy_quant": foreign.as_bytes({"format": "float8_e4m3fn", "rotated": True})}, "rotated"),
        ({"quant_method": "torchao"}, {"_weight_act_pre_scale": torch.ones(256)}, "_weight_act_pre_scale"),
        (quark(dtype="int4", qscheme="per_tensor"), {}, "Quark's int4"),
        (quark(dtype="fp8_e4m3", qscheme="per_channel", ch_axis=1), {}, "along axis 1"),
        (quark(dtype="fp8_e4m3", qscheme="per_tensor"), {"input_rotation": torch.eye(4)}, "rotates at run time"),
        (quark(dtype="fp8_e4m3", qscheme="per_tensor"), {"bias_scale": torch.tensor(0.5)}, "a quantized bias"),
        (
            quark(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e5m3"),
            {"weight": torch.ones(8, 16).byte(), "weight_scale": torch.full((8, 1), 120).byte()},
            "fp4 with e5m3 scales",
        ),
    ],
)
def test_parts_that_change_the_meaning_are_refused(source, out, settings, tensors, words):
    parts = {"weight": build.ones(256, 256), "weight_scale": torch.tensor(0.5)} | tensors
    refused(write(source, {f"{P}.{name}": it for name, it in parts.items()}, quantization=settings), out, words)


def test_markers_and_shared_scales_are_used_up(source, out):
    table, codes = f"{L}.ple.ngram_embedding", (build.random(8, 64) * 600).to(E4M3)
    tensors = {f"{table}.shard_{at}.weight": codes for at in (0, 1)} | {f"{table}.weight_scale": torch.tensor([0.5])}
    tensors |= {f"{L}.engram.embed.weight": codes, f"{L}.engram.embed.scale": torch.full((8, 2), 0.5)}
    wanted = {name: codes.float() / 2 for name in tensors if name.endswith(".weight")}
    settings = FP8 | {"weight_block_size": [32, 32]}
    layer = {f"{P}.weight": build.ones(32, 32), f"{P}.weight_scale_inv": torch.ones(1, 1)}
    write(source, tensors | layer, {"ple_embedding_dtype": "float8_e4m3fn"}, quantization=settings)
    ckptconv.convert(source, out, "w8a8")
    assert_same_tensors({name: read(out)[name].float() for name in wanted}, wanted)
    assert "ple_embedding_dtype" not in read_json(out)
    marker = {f"{P}.comfy_quant": foreign.as_bytes({"format": "float8_e4m3fn"}), "scaled_fp8": build.ones(0)}
    assert values(write(source, build.base() | marker)).keys() == {f"{P}.weight"}


def test_keys_and_values_that_were_blocked_together(source):
    heads = (build.random(2, 320, 128) * 600).to(E4M3)
    scales = torch.arange(1.0, 7).view(2, 3, 1)
    parts = {"k_proj.weight": heads[:, :192], "v_proj.weight": heads[:, 192:]}
    parts |= {"k_proj.weight_scale_inv": scales[:, :2], "v_proj.weight_scale_inv": scales[:, 2:]}
    config = {"model_type": "mimo_v2_flash", "head_dim": 192, "v_head_dim": 128}
    write(source, {f"{A}.{name}": it.flatten(0, 1) for name, it in parts.items()}, config, quantization=FP8)
    wanted = heads.float() * scales.repeat_interleave(128, 1)[:, :320]
    found = values(source)
    assert torch.equal(torch.cat([found[f"{A}.{it}_proj.weight"].view(2, -1, 128) for it in "kv"], 1), wanted)
    assert ckptconv.verify(source).ok


@pytest.mark.parametrize("beside", [[], ["config.json"]])
def test_mistrals_own_layout_is_kept_there_and_back(source, out, tmp_path, beside):
    tensors = {"tok_embeddings.weight": build.random(64, 128), "output.weight": build.random(64, 128)}
    for at, leaf in enumerate(("attention.wq", "attention.wk", "attention.wv", "feed_forward.w2")):
        tensors[f"layers.0.{leaf}.weight"] = (build.random(128, 128, seed=at) * 3000).clamp(-448, 448).to(E4M3)
        tensors |= {f"layers.0.{leaf}.qscale_{of}": torch.tensor(2**-10).bfloat16() for of in ("weight", "act")}
    tensors["layers.0.attention.k_fake_quantizer.qscale_act"] = torch.tensor(0.5).bfloat16()
    params = {"dim": 128, "n_layers": 1, "n_heads": 1, "quantization": {"qformat_weight": "fp8_e4m3"}}
    (build.fill(source, [*beside, "tekken.json"], "{}") / "params.json").write_text(json.dumps(params))
    save_file(tensors, source / "consolidated.safetensors")
    assert ckptconv.verify(source, engine="vllm").ok
    ckptconv.convert(source, out, "bf16", max_shard_size="100KB")
    assert read_json(out, "params.json") == {"dim": 128, "n_layers": 1, "n_heads": 1}
    assert {name.split("-")[0].split(".")[0] for name in build.files(out)} == {"consolidated", "params", "tekken"}
    assert not [name for name in read(out) if "qscale" in name]
    ckptconv.convert(out, again := tmp_path / "again", like=source)
    assert ckptconv.diff(source, again).changed == []
    assert_same_tensors(read(again), tensors)
    assert read_json(again, "params.json") == params
    refused(out, tmp_path / "int8", "Mistral's own layout", to="w8a8")


def test_a_diffusers_component_keeps_its_file_names(source, out):
    write(source, build.base(), {"_class_name": "Model"}, quantization=FP8)
    (source / "model.safetensors").rename(source / "diffusion_pytorch_model.safetensors")
    ckptconv.convert(source, out, "bf16")
    assert {name.partition(".")[0] for name in build.files(out)} == {"config", "diffusion_pytorch_model"}
    assert read_json(out) == {"_class_name": "Model"}


@pytest.mark.parametrize("layout", ["awq", "gptq", "compressed-tensors", "bitsandbytes"])
def test_odd_settings_and_shapes_give_tensors_or_a_clear_error(source, layout):
    chance, read_whole = random.Random(0), 0
    odd = [None, 0, -1, 1, 3, 8, 16, 2**40, 1.5, "x", "", [], [1], {}, {"(": {}}, {".*": 1}, True, False]
    if layout == "bitsandbytes":
        bitsandbytes(source, 8, 64, nested=True)
    else:
        foreign.release(source, layout, {f"{P}.weight": build.random(16, 64)}, {}, reordered=layout == "gptq")
    tensors, settings = read(source), read_json(source)["quantization_config"]
    for _ in range(200):
        changed, name = dict(tensors), chance.choice(list(tensors))
        forms = [lambda it: it.flatten(), lambda it: it[:0], lambda it: it[None], lambda it: it[:-1], torch.neg]
        forms += [lambda it: it.float(), lambda it: it.byte(), lambda it: it.flatten()[0], lambda it: it + 9]
        key = chance.choice([*settings, "dynamic", "extra_config", "version"])
        changes = {key: chance.choice(odd)} if chance.random() < 0.4 else {}
        changed[name] = tensors[name] if changes else chance.choice(forms)(tensors[name])
        write(source, changed, quantization=settings | changes)
        with suppress(ckptconv.CkptconvError):
            ckptconv.verify(source)
            read_whole += bool(values(source))
    assert 0 < read_whole < 200


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_auto_round_overrides_a_linear_by_name_or_regex(source, floats, layout):
    wanted = foreign.release(source, layout, *floats, size=64)
    overrides = {".*self_attn.*": {"group_size": 64}} | {
        f"{L}.mlp.{it}_proj": {"group_size": 64} for it in ("gate", "up", "down")
    }
    settings = {"quant_method": "auto-round", "packing_format": f"auto_round:auto_{layout}", "group_size": 32}
    edit_json(source, "config.json", lambda it: it["quantization_config"].update(settings, extra_config=overrides))
    assert_same_tensors(values(source), wanted)


@pytest.mark.parametrize(
    ("config", "dtype", "words"),
    [
        ({"quantization": {"group_size": 64, "bits": 4}}, torch.uint32, "MLX's format, which is not supported"),
        ({}, torch.uint32, "U32, but has no scale"),
        ({"quantization_config": {"quant_method": "auto-round", "data_type": "mx_fp"}}, E4M3, "AutoRound's mx_fp"),
        ({"quantization_config": {"quant_algo": "IQ2_XS"}}, torch.uint8, "ModelOpt IQ2_XS, which is not supported"),
    ],
)
def test_layouts_that_are_not_read_are_named(source, out, config, dtype, words):
    refused(write(source, {f"{P}.weight": torch.ones(8, 8).to(dtype)}, config), out, words)


def test_mistrals_settings_are_not_taken_for_those_of_other_weights(source, floats):
    (write(source, *floats) / "model.safetensors").rename(source / "consolidated.safetensors")
    torch.save(floats[0], source / "pytorch_model.bin")
    (source / "params.json").write_text('{"dim": 128}')
    assert ckptconv.inspect(source).model_type == "llama"
