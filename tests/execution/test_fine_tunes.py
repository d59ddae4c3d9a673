"""A fine-tune of a quantized release keeps what it learned when it is quantized again."""

import shutil

import build
import oracle
import pytest
import torch
from build import FP8, L, P, cli, edit_json, files, random, read, read_json, refused, write
from oracle import E4M3, assert_same_bits, assert_same_tensors

from ckptconv import calibrate, convert, iter_tensors, quantize, verify
from ckptconv.kernels.rounding import Dither

W = f"{P}.weight"
SHAPE = (512, 768)
FORMATS = ["fp8-block", "fp8-block-ue8m0", "fp8-channel", "fp8-tensor", "mxfp8", "w8a8"]


def noise(shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def decoded(folder, dtype=torch.float32):
    return dict(iter_tensors(folder, dtype))


def share(found, base, tuned):
    update = tuned.double() - base.double()
    return float(((found.double() - base.double()) * update).sum() / update.square().sum())


def codes_of(result):
    return [finding.code for finding in result.findings]


@pytest.fixture
def release(tmp_path):
    """A release of one matrix in some format, and its weights as floats."""

    def make(name, dtype=torch.bfloat16):
        convert(write(tmp_path / "original", {W: random(*SHAPE)}), tmp_path / "release", name, overwrite=True)
        return tmp_path / "release", decoded(tmp_path / "release", dtype)[W]

    return make


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [2e-5, 1e-4, 3e-4, 6e-4, 1e-3, 4e-3])
@pytest.mark.parametrize("has_reference", [True, False])
def test_an_update_of_any_size_survives(release, source, out, name, size, has_reference):
    reference, base = release(name)
    tuned = (base + noise(SHAPE) * size).bfloat16()
    result = convert(write(source, {W: tuned}), out, **({"like": reference} if has_reference else {"to": name}))
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)
    if size <= 1e-4:
        assert result.formats[0].tuned_layers == 1
        assert result.formats[0].update_kept in (None, pytest.approx(1, abs=0.1))
    assert verify(out, against=source).findings == []


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [1e-4, 2e-4, 3e-4, 4e-4, 7e-4, 1.5e-3])
@pytest.mark.parametrize("has_reference", [True, False])
def test_an_update_of_one_size_throughout_survives(release, source, out, name, size, has_reference):
    """Adam's first steps are like that."""
    reference, base = release(name)
    tuned = (base + noise(SHAPE).sign() * size).bfloat16()
    convert(write(source, {W: tuned}), out, **({"like": reference} if has_reference else {"to": name}))
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)
    assert verify(out, against=source).findings == []


@pytest.mark.parametrize("origin", FORMATS)
@pytest.mark.parametrize("name", FORMATS)
def test_an_update_survives_a_change_of_format(release, source, out, origin, name):
    base = release(origin)[1]
    tuned = (base + noise(SHAPE) * 1.5e-4).bfloat16()
    convert(write(source, {W: tuned}), out, name)
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)
    assert verify(out, against=source).findings == []


def test_an_update_that_is_uneven_only_row_by_row_survives(release, source, out):
    """Each row moves by its own share of a step, so that over all rows the weights are spread evenly."""
    reference, base = release("w8a8", torch.float32)
    sizes = torch.linspace(0, 0.5, SHAPE[0])[:, None] * read(reference)[f"{W}_scale"]
    convert(write(source, {W: (tuned := base + noise(SHAPE).sign() * sizes)}), out, like=reference)
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)


def test_an_update_survives_in_narrow_blocks(source, tmp_path, out):
    convert(write(source, {W: random(*SHAPE)}), tmp_path / "release", "fp8-block", block="8x8")
    base = decoded(tmp_path / "release", torch.bfloat16)[W]
    convert(write(source, {W: (tuned := (base + noise(SHAPE) * 6e-5).bfloat16())}), out, like=tmp_path / "release")
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("saved", [torch.float16, torch.float32])
@pytest.mark.parametrize("loaded", [torch.bfloat16, None])
def test_an_update_finer_than_bf16_survives(release, source, out, saved, loaded):
    reference, base = release("fp8-block", loaded or saved)
    tuned = (base.float() + noise(SHAPE) * 3e-5).to(saved)
    convert(write(source, {W: tuned}), out, like=reference)
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)
    convert(write(source, {W: base.to(saved)}), out, like=reference, overwrite=True)
    assert_same_bits(read(out)[W], read(reference)[W])


@pytest.mark.parametrize("dtype", oracle.FP8_TYPES)
def test_each_weight_becomes_one_of_its_two_neighbours(source, tmp_path, out, dtype):
    scale = torch.full((4, 6), 2.0**-9 * 1.1)
    codes = oracle.encode(random(*SHAPE), scale, (128, 128), dtype)
    reference = write(tmp_path / "release", {W: codes, f"{W}_scale_inv": scale}, quantization=FP8)
    tuned = (oracle.dequantize(codes, scale) + noise(SHAPE) * 1e-4).bfloat16()
    convert(write(source, {W: tuned}), out, like=reference)
    levels = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    levels = levels[levels.isfinite()].unique()
    above = torch.searchsorted(levels, tuned.float() / scale[0, 0])
    found = read(out)[W].float()
    assert ((found == levels[above]) | (found == levels[above - 1])).all()
    assert share(found * scale[0, 0], oracle.dequantize(codes, scale), tuned) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("has_reference", [True, False])
def test_untouched_rows_keep_their_nearest_codes(release, source, out, name, has_reference):
    reference, base = release(name)
    tuned, is_touched = base.clone(), torch.arange(SHAPE[0]) % 5 == 0
    tuned[is_touched] += (noise(SHAPE) * 1e-4).bfloat16()[is_touched]
    convert(write(source, {W: tuned}), out, **({"like": reference} if has_reference else {"to": name}))
    found = read(out)
    scale = found.get(f"{W}_scale_inv", found.get(f"{W}_scale"))
    nearest = oracle.encode(tuned, scale, oracle.BLOCKS[name], found[W].dtype)
    assert_same_bits(found[W][~is_touched], (read(reference)[W] if has_reference else nearest)[~is_touched])
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)


def test_a_sparse_update_survives(release, source, out):
    reference, base = release("fp8-block")
    is_moved = (noise(SHAPE, 2) > 2.3).short()
    tuned = (base.view(torch.int16) + is_moved * noise(SHAPE).sign().short()).view(torch.bfloat16)
    for options in ({"like": reference}, {"to": "fp8-block"}):
        convert(write(source, {W: tuned}), out, overwrite=True, **options)
        assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.2)


def test_weight_decay_survives_like(release, source, out):
    reference, base = release("fp8-block")
    convert(write(source, {W: (tuned := (base.float() * 0.995).bfloat16())}), out, like=reference)
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_a_round_trip_keeps_the_codes_however_it_was_decoded(source, tmp_path, out, has_reference, scale_dtype):
    release = build.as_fp8({W: random(*SHAPE, dtype=torch.float32)})
    options = {"like": write(tmp_path / "release", release, quantization=FP8)} if has_reference else {"to": "fp8-block"}
    base = oracle.dequantize(release[W], release[f"{W}_scale_inv"].to(scale_dtype))
    result = convert(write(source, {W: base}), out, **options)
    assert_same_bits(read(out)[W], release[W])
    assert (result.formats[0].update_kept, verify(out, against=source).findings) == (None, [])


@pytest.mark.parametrize("origin", FORMATS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_decoded_release_is_rounded_to_nearest_in_any_format(release, source, out, origin, name):
    base = release(origin)[1]
    convert(write(source, {W: base}), out, name)
    nearest = oracle.encode(base, oracle.scales(base, name), oracle.BLOCKS[name], read(out)[W].dtype)
    assert_same_bits(read(out)[W], nearest)
    assert verify(out, against=source).findings == []


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "kind", ["outlier columns", "half pruned", "heavy tails", "few values", "clipped", "INT8 in groups"]
)
def test_ordinary_weights_are_rounded_to_nearest(source, out, name, kind):
    weight = random(*SHAPE).float()
    step = oracle.peaks(weight, (1, 128)) / 127
    weight = {
        "outlier columns": weight * (1 + 60 * (torch.arange(SHAPE[1]) % 97 == 0)),
        "half pruned": weight * (noise(SHAPE) > 0),
        "heavy tails": weight * noise(SHAPE).exp(),
        "clipped": weight.clamp(-7 / 256, 7 / 256),
        "INT8 in groups": oracle.dequantize(oracle.encode(weight, step, (1, 128), torch.int8), step, (1, 128)),
        "few values": weight.sign() * (1 + (noise(SHAPE) > 0) / 2) / 64,
    }[kind].bfloat16()
    convert(write(source, {W: weight}), out, name)
    nearest = oracle.encode(weight, oracle.scales(weight, name), oracle.BLOCKS[name], read(out)[W].dtype)
    assert_same_bits(read(out)[W], nearest)
    assert verify(out, against=source).findings == []


def test_an_update_survives_a_stop_in_int8(release, source, tmp_path, out):
    reference, base = release("fp8-block")
    tuned = (base + noise(SHAPE) * 1e-4).bfloat16()
    convert(write(source, {W: tuned}), tmp_path / "int8", "w8a8")
    convert(tmp_path / "int8", out, like=reference)
    assert share(decoded(out)[W], base, tuned) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["fp8-block", "w8a8"])
@pytest.mark.parametrize(
    "update",
    [noise(SHAPE) * 5e-5, noise(SHAPE) * 2e-4, noise(SHAPE).sign() * 2e-4, noise(SHAPE) * (noise(SHAPE, 2) > 1) * 1e-4],
)
def test_verify_catches_an_update_that_was_rounded_away(release, source, name, update):
    reference, base = release(name)
    write(source, {W: (tuned := (base + update * (base.abs() < 0.02)).bfloat16())})
    stored = read(reference)
    scale = stored.get(f"{W}_scale_inv", stored.get(f"{W}_scale"))
    nearest = oracle.encode(tuned, scale, oracle.BLOCKS[name], stored[W].dtype)
    build.rewrite(reference, lambda tensors: tensors.update({W: nearest}))
    assert codes_of(verify(reference, against=source)) == ["update-erased"]


def test_verify_allows_the_far_neighbour_only_where_chance_chose_it(release, source, out):
    reference, base = release("fp8-block")
    convert(write(source, {W: (base + noise(SHAPE) * 1e-4).bfloat16()}), out, like=reference)

    def raise_one_row(tensors):
        row = tensors[W].view(torch.uint8)[7]
        row += (row & 0x7F) < 0x7E

    build.rewrite(out, raise_one_row)
    assert codes_of(verify(out, against=source)) == ["value-mismatch"]


@pytest.fixture
def tuned_moe(source, tmp_path):
    tensors, config = build.model(experts=2, size=256, layers=1)
    release = build.as_fp8(tensors)
    base = build.as_float(release)
    tuned = {name: (base[name] + noise(base[name].shape, at) * 1e-4).bfloat16() for at, name in enumerate(base)}
    return write(source, tuned, config), write(tmp_path / "release", release, config, quantization=FP8)


def test_the_bytes_depend_on_neither_threads_nor_device_nor_resuming(tuned_moe, tmp_path, out, small_bands, device):
    source, reference = tuned_moe
    wanted = convert(source, tmp_path / "clean", like=reference, threads=1)

    def stop(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, out, like=reference, threads=5, progress=stop)
    found = convert(source, out, like=reference, threads=3, device=device)
    assert found.bytes_resumed > 0 and found.formats[0].tuned_layers == 10
    assert (files(out), found.formats) == (files(tmp_path / "clean"), wanted.formats)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_vl_moe"])  # the second stacks its experts transposed
def test_an_expert_is_rounded_alike_in_every_layout(tuned_moe, tmp_path, out, kind):
    source = tuned_moe[0]
    edit_json(source, "config.json", lambda config: config.update(model_type=kind, architectures=None))
    convert(source, tmp_path / "split", "fp8-block", experts="split")
    convert(source, tmp_path / "floats", "bf16", experts="stacked")
    convert(tmp_path / "floats", tmp_path / "stacked", "fp8-block", experts="stacked")
    convert(tmp_path / "stacked", out, "fp8-block", experts="split")
    assert_same_tensors(read(out), read(tmp_path / "split"))
    for found in ("split", "stacked"):
        for against in (source, tmp_path / "floats"):
            assert verify(tmp_path / found, against=against).findings == []


@pytest.mark.parametrize("name", ["fp8-block", "fp8-tensor", "w8a8"])
def test_quantize_gives_the_codes_that_convert_writes(release, source, out, name, device):
    tuned = (release(name)[1] + noise(SHAPE) * 1e-4).bfloat16()
    convert(write(source, {W: tuned}), out, name)
    assert_same_bits(quantize(tuned, name, name=W, device=device)[0], read(out)[W])
    assert not torch.equal(quantize(tuned, name, name="other")[0].view(torch.int8), read(out)[W].view(torch.int8))


def test_the_chances_are_those_that_stored_checkpoints_were_rounded_with():
    rows, cols = Dither.of("model.layers.0.mlp.down_proj").at(5, 7).keys(3, 3)
    assert (rows.tolist(), cols.tolist()) == ([[2643, 19530, 58148]], [[59695, 51333, 52915]])


def test_the_summary_reports_the_surviving_share(tuned_moe, out):
    shown = cli("convert", tuned_moe[0], out, "--like", tuned_moe[1]).stdout
    assert "10 layers with a light fine-tune" in shown and "% of the update" in shown


@pytest.fixture(scope="module")
def smoothed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoothed")
    tensors, config = build.model(bias=True)
    tensors["model.embed_tokens.weight"][:, ::16] *= 20
    source = write(folder / "original", tensors, config)
    calibrate(source, folder / "calibration", build.with_tokenizer(source))
    convert(source, folder / "release", "w8a8-static", calibration=folder / "calibration", max_static_error=1)
    return source, folder / "release"


class TestLikeASmoothedRelease:
    @pytest.mark.parametrize("has_record", [False, True])
    def test_the_original_is_smoothed(self, smoothed, source, out, has_record):
        original, release = smoothed
        shutil.copytree(original, source)
        if has_record:
            shutil.copytree(release / "ckptconv", source / "ckptconv")
        convert(source, out, like=release)
        assert_same_tensors(read(out), read(release))
        assert verify(out, against=source).findings == []

    @pytest.mark.parametrize("has_record", [False, True])
    def test_a_model_that_came_from_the_release_is_not_smoothed_twice(self, smoothed, source, out, has_record):
        release = smoothed[1]
        convert(release, source, "bf16")
        if not has_record:
            shutil.rmtree(source / "ckptconv")
        convert(source, out, like=release)
        assert_same_tensors(read(out), read(release))
        assert verify(out, against=source).findings == []

    def test_smoothing_with_no_record_is_refused(self, smoothed, tmp_path, out):
        original, release = smoothed
        bare = shutil.copytree(release, tmp_path / "bare", ignore=shutil.ignore_patterns("ckptconv"))
        refused(original, out, "smoothing", "ckptconv calibrate", to=None, like=bare)


class TestDraftLayers:
    @pytest.fixture(params=["model.layers.2", "mtp.layers.0"])
    def release(self, request, tmp_path):
        tensors, config = build.model()
        draft = {name.replace(L, request.param): tensor for name, tensor in tensors.items() if name.startswith(L)}
        draft[f"{request.param}.embed_tokens.weight"] = random(96, 256)
        stored = build.as_fp8(tensors | draft)
        return write(tmp_path / "release", stored, config | {"num_nextn_predict_layers": 1}, quantization=FP8)

    @pytest.mark.parametrize("declared", [{}, {"num_nextn_predict_layers": 0}, {"num_nextn_predict_layers": 1}])
    def test_they_come_from_the_reference(self, release, source, out, declared):
        tensors, config = build.model()
        result = convert(write(source, build.as_float(build.as_fp8(tensors)), config | declared), out, like=release)
        assert_same_tensors(read(out), read(release))
        assert read_json(out) == read_json(release)
        assert any("draft (MTP)" in note for note in result.notes)
        found = verify(out, against=source, strict=True)
        assert (found.ok, codes_of(found)) == (True, ["added-mtp"])

    def test_a_deep_tower_is_not_taken_for_them(self, release, source, out):
        tensors, config = build.model()
        tower = {f"visual.blocks.{number}.norm.weight": random(8) for number in range(4)}
        build.rewrite(release, lambda found: found.update(tower))
        convert(write(source, build.as_float(build.as_fp8(tensors)) | tower, config), out, like=release)
        assert_same_tensors(read(out), read(release))

    def test_damaged_ones_stop_the_run(self, release, source, out):
        build.rewrite(release, lambda found: found[max(name for name in found if "_inv" in name)].zero_())
        refused(write(source, *build.model()), out, "holds a zero", to=None, like=release)

    def test_those_for_another_vocabulary_are_left_out(self, release, source, out):
        tensors, config = build.model()
        tensors |= {name: random(100, 256) for name in ("model.embed_tokens.weight", "lm_head.weight")}
        result = convert(write(source, tensors, config | {"vocab_size": 100}), out, like=release)
        assert {name for name, tensor in read(out).items() if tensor.dtype == E4M3} < tensors.keys()
        assert any("not in the source, nor in the output" in note for note in result.notes)


def test_a_search_over_short_rows_is_not_taken_for_a_fine_tune(source, out):
    tensors, config = build.model(experts=64, hidden=128, size=128, layers=6)
    generator = torch.Generator().manual_seed(0)
    for name in (name for name in tensors if ".experts." in name):
        tensors[name].normal_(std=0.02, generator=generator)
    write(source, tensors, config)
    assert [found.tuned_layers for found in convert(source, out, "ascend-w4a8").formats if found.tuned_layers] == []
