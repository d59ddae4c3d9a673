"""`iter_tensors` and `dequantize_stream`."""

import random as shuffling

import build
import oracle
import pytest
import torch
from build import FP8, L, P, base, random, write
from oracle import assert_same_tensors

from ckptconv import CkptconvError, dequantize_stream, iter_tensors


@pytest.fixture
def release():
    extras = {
        f"{L}.norm.scale": random(4),
        f"{L}.count": torch.tensor(3),
        f"{L}.empty": torch.zeros(0),
        f"{L}.flags": torch.ones(3).bool(),
    }
    return build.as_fp8(build.model(experts=2, size=200)[0]) | extras


def test_iter_tensors_gives_what_a_conversion_writes(source, release, small_bands):
    write(source, release, quantization=FP8, shards=3)
    assert_same_tensors(dict(iter_tensors(source)), build.as_float(release))
    wide = {
        name: t.float() if t.dtype == torch.bfloat16 else t
        for name, t in build.as_float(release, torch.float32).items()
    }
    assert_same_tensors(dict(iter_tensors(source, dtype=torch.float32)), wide)


def test_iter_tensors_refuses_before_the_first_tensor(source):
    with pytest.raises(CkptconvError, match="no scale"):
        iter_tensors(write(source, base(weight_scale_inv=None)))


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_pairs_in_any_order(release, seed):
    pairs = [*release.items(), (f"{L}.self_attn.o_proj.input_scale", torch.ones(1))]
    shuffling.Random(seed).shuffle(pairs)
    assert_same_tensors(dict(dequantize_stream(pairs)), build.as_float(release))


def test_a_stream_is_lazy_and_survives_a_reused_buffer():
    def pairs():
        tensors = base()
        yield f"{P}.weight", tensors[f"{P}.weight"]
        tensors[f"{P}.weight"].zero_()
        yield f"{P}.weight_scale_inv", tensors[f"{P}.weight_scale_inv"]
        raise AssertionError("read too far")

    assert_same_tensors(dict([next(dequantize_stream(pairs()))]), {f"{P}.weight": build.tiles()})


def test_a_stream_takes_its_block_and_stacked_experts():
    name, scale = f"{L}.mlp.experts.gate_up_proj", torch.arange(1.0, 9).view(2, 2, 2)
    pairs = {f"{name}_scale_inv": scale, name: build.ones(2, 128, 128)}
    assert_same_tensors(
        dict(dequantize_stream(pairs.items(), block=(64, 64))), {name: oracle.dequantize(pairs[name], scale, (64, 64))}
    )
    with pytest.raises(CkptconvError, match="fit 64x64"):
        list(dequantize_stream(pairs.items()))


def test_a_stream_ends_by_naming_what_stayed_unpaired():
    with pytest.raises(CkptconvError) as caught:
        list(
            dequantize_stream(
                {"a.weight": build.ones(2, 2), "b.weight_scale_inv": torch.ones(1), "c.weight": random(2, 2)}.items()
            )
        )
    assert [fault.subject for fault in caught.value.faults] == ["a.weight", "b.weight_scale_inv"]


def test_a_stream_takes_transposed_experts_from_the_config():
    name = f"{L}.mlp.experts.gate_up_proj"
    pairs = {name: build.ones(1, 128, 448), f"{name}_scale_inv": torch.tensor([[[1.0, 2, 3, 4]]])}
    found = dict(dequantize_stream(pairs.items(), config={"model_type": "qwen3_vl_moe"}, expert_grid="per-half"))
    assert found[name][0, 0, [223, 224, 351, 352]].tolist() == [2, 3, 3, 4]


def test_a_stream_takes_a_dict_and_names_a_config_that_it_cannot_use():
    assert_same_tensors(dict(dequantize_stream(build.base())), {f"{build.P}.weight": build.tiles()})
    other = {"quantization_config": {"quant_method": "compressed-tensors"}}
    for config, cause in ((other, "only `fp8`"), (object(), "not a mapping")):
        with pytest.raises(CkptconvError, match=cause):
            dequantize_stream(build.base(), config=config)
