"""A model that no engine was run on is quantized only where that is safe."""

import build
import oracle
import pytest
import torch
from build import L, random, read, refused, write

from ckptconv import convert, iter_tensors, verify

UNSEEN = {"model_type": "unseen", "architectures": ["UnseenForCausalLM"]}


def unseen(**sizes):
    tensors, config = build.model(layers=1, **sizes)
    return tensors, config | UNSEEN


def quantized(folder):
    return {name.removesuffix(".weight") for name, tensor in read(folder).items() if tensor.itemsize == 1}


def test_verify_and_the_summary_say_that_they_do_not_know_it(source, out):
    result = convert(write(source, *unseen()), out, "w8a8")
    assert {outcome.loads for outcome in result.engines} == {None}
    (finding,) = verify(out, engine="vllm").findings
    assert (finding.code, finding.severity) == ("engine-unknown", "warning")
    assert "UnseenForCausalLM" in finding.message


def test_only_the_language_model_of_several_parts_is_quantized(source, out):
    tensors, config = unseen()
    other = {name.replace("model.", "sonar."): tensor for name, tensor in tensors.items() if ".layers." in name}
    write(source, tensors | other | {"bridge.fc1.weight": random(256, 256)}, config | {"sonar_config": {"depth": 1}})
    convert(source, out, "w8a8")
    assert quantized(out) == {name.removesuffix(".weight") for name in tensors if "_proj" in name}


def test_what_may_be_fused_with_an_unknown_matrix_stays_float(source, out):
    tensors, config = unseen()
    convert(write(source, tensors | {f"{L}.self_attn.r_proj.weight": random(256, 256)}, config), out, "w8a8")
    assert {name.rpartition(".")[2] for name in quantized(out)} == {"o_proj", "gate_proj", "up_proj", "down_proj"}


def test_what_transformers_builds_does_not_show_what_servers_fuse(source, out):
    tensors, config = build.model(layers=1)
    more = {f"{L}.self_attn.b_proj.weight": random(2, 256), f"{L}.self_attn.f_a_proj.weight": random(256, 256)}
    for kind, name in (("glm5_next", "Glm5NextForCausalLM"), ("kimi_linear", "KimiLinearForCausalLM")):
        write(source, tensors | more, config | {"model_type": kind, "architectures": [name]})
        convert(source, out, "fp8-block", overwrite=True)
        assert len({read(out)[f"{L}.self_attn.{leaf}_proj.weight"].dtype for leaf in ("q", "v", "b", "f_a")}) == 1


def test_mostly_unknown_linears_are_refused_until_rules_name_them(source, out):
    tensors, config = unseen()
    write(
        source, {name.replace("_proj", "_map") if ".mlp." in name else name: t for name, t in tensors.items()}, config
    )
    refused(source, out, "would stay unquantized", "--rule 'model.layers.*.mlp.", to="w8a8")
    convert(source, out, "w8a8", rules=[f"*.{leaf}_map=w8a8" for leaf in ("gate", "up", "down")])
    assert len(quantized(out)) == 7


def with_stacks(stacks):
    tensors, config = unseen(experts=4)
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    return tensors | {f"{L}.mlp.{name}": random(4, *shape, seed=sum(shape)) for name, shape in stacks.items()}, config


@pytest.mark.parametrize(
    "stacks",
    [
        {"inner.weight": (768, 256), "outer.weight": (256, 384)},
        {"inner": (256, 768), "outer": (384, 256)},
        {"experts.w13": (768, 256), "experts.w_out": (256, 384)},
    ],
    ids=["modules", "transposed parameters", "under experts"],
)
def test_stacks_under_any_name_are_quantized_as_they_lie(source, out, stacks):
    tensors, config = with_stacks(stacks)
    convert(write(source, tensors, config), out, "w8a8")
    stored, expanded = read(out), dict(iter_tensors(out))
    for name in (f"{L}.mlp.{name}" for name in stacks):
        assert stored[name].dtype == torch.int8
        assert (expanded[name] - tensors[name]).float().norm() < 0.02 * tensors[name].float().norm()
    assert verify(out, against=source).ok


def test_a_stack_whose_gate_cannot_be_told_from_its_up_is_never_split(source, out):
    write(source, *with_stacks({"inner.weight": (768, 256), "outer.weight": (256, 384)}))
    refused(source, out, "which of its rows are the gate's is not known", experts="split")


@pytest.mark.parametrize("ending", ["", ".weight"])
def test_stacks_whose_sizes_settle_nothing_are_refused(source, out, ending):
    write(source, *with_stacks({f"moe_{side}{ending}": (256, 256) for side in ("a", "b", "c")}))
    refused(source, out, "would stay unquantized", to="w8a8")


def test_granites_stacks_become_the_experts_that_engines_load(tiny, out):
    source = tiny("GraniteMoeForCausalLM")
    convert(source, out, "bf16", experts="split")
    block, stored = f"{L}.block_sparse_moe", read(out)
    gate_up = torch.cat([stored[f"{block}.experts.2.{leaf}_proj.weight"] for leaf in ("gate", "up")])
    oracle.assert_same_bits(gate_up, read(source)[f"{block}.input_linear.weight"][2])
    convert(source, out, "w8a8", overwrite=True)
    assert f"{block}.experts.3.down_proj" in quantized(out)
    assert verify(out, against=source, engine="vllm").findings == []
