"""A rank's bytes: against what the engines' loaders allocate, and of a plan against its output."""

import shutil
from dataclasses import replace

import build
import foreign
import pytest
import torch
from loaders import audit, tiny_models
from loaders.comparing import CACHE_SCALE
from loaders.judge import Judge

from ckptconv import convert
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.engines.cards import card_named
from ckptconv.engines.catalog import ENGINES
from ckptconv.engines.deployment import Deployment, stands_for_its_kind
from ckptconv.engines.rank import rank_of
from ckptconv.model.parallel import Parallel
from ckptconv.planning import fitting
from ckptconv.planning.recipe import Recipe

DENSE, MOE, MLA = "Qwen2ForCausalLM", "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM"
WHOLE, SPLIT, BY_EXPERTS = Parallel(), Parallel(2), Parallel(2, 2)
STATIC = ("fp8-static", "w8a8-static", "nvfp4", "ascend-w8a8", "ascend-w8a8-mix")
EIGHT_BIT = ("fp8-block", "fp8-channel", "fp8-tensor", "fp8-static", "mxfp8", "w8a8", "w8a8-static")
FOUR_BIT = ("int4", "nvfp4", "nvfp4a16", "mxfp4")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


def converted(work, judge, name, sizes, to, **options):
    source = tiny_models.cached(name, sizes, work)
    if to in STATIC:
        options["calibration"] = audit.made_up_calibration(source, work / "ranges" / "ranges.safetensors")
    out = work / "-".join(map(str, (judge.engine, judge.card, name, sizes, to, options.get("dialect"))))
    convert(source, out, to, engine=judge.engine, gpu=judge.card, **options)
    return out


def check(judge, folder, parallel, *, is_finished=True):
    """Attention's cache scales are a few bytes, which an engine allocates whether or not they are stored."""
    answer = judge.measure(folder, "allocated", parallel.tp, parallel.ep > 1)
    assert "error" not in answer, (folder, answer["error"])
    allocated, resident = (
        sum(size for name, (size, *_) in answer[key].items() if not CACHE_SCALE.search(name))
        for key in ("allocated", "resident")
    )
    rank = rank_of(Deployment.of(open_checkpoint(folder), card_named(judge.card)), ENGINES[judge.engine], parallel)
    assert rank.weight_bytes == allocated, (folder, parallel)
    if is_finished:
        assert rank.weight_bytes + rank.extra_bytes == pytest.approx(resident, rel=0.005), (folder, parallel)
    return rank


@pytest.mark.engines
@pytest.mark.xdist_group("vllm")
def test_each_format_and_kind_of_model_takes_what_vllm_allocates(work):
    with Judge("vllm", "h100") as judge:
        for number, to in enumerate((*EIGHT_BIT, *FOUR_BIT, "w4afp8", "fp32")):
            check(judge, converted(work, judge, MLA, "four heads", to), (SPLIT, BY_EXPERTS, WHOLE)[number % 3])
        for to in FOUR_BIT:  # which a MoE's other linears do not get
            check(judge, converted(work, judge, DENSE, "aligned", to), SPLIT)
        check(judge, converted(work, judge, DENSE, "aligned", "nvfp4a16", dialect="modelopt"), SPLIT)
        check(judge, converted(work, judge, MOE, "cut by ranks", "fp8-block", keep=["*self_attn*"]), SPLIT)
        for name in ("FalconH1ForCausalLM", "Qwen3_5MoeForConditionalGeneration", "Gemma3ForConditionalGeneration"):
            check(judge, tiny_models.cached(name, "aligned", work), SPLIT)
        check(judge, tiny_models.cached("GptOssForCausalLM", "aligned", work), BY_EXPERTS)

        padded = shutil.copytree(tiny_models.cached(DENSE, "aligned", work), work / "odd vocabulary")
        ends = ("model.embed_tokens.weight", "lm_head.weight")
        build.rewrite(padded, lambda it: it.update({name: it[name][:450] for name in ends}))
        build.edit_json(padded, "config.json", lambda config: config.update(vocab_size=450))
        check(judge, padded, SPLIT)


@pytest.mark.engines
@pytest.mark.xdist_group("vllm")
def test_marlins_scales_and_padding_are_counted(work):
    with Judge("vllm", "a100") as judge:
        assert check(judge, converted(work, judge, MOE, "aligned", "fp8-block"), BY_EXPERTS).extra_bytes
        for to in ("mxfp8", "int4", "nvfp4a16"):
            assert check(judge, converted(work, judge, MOE, "ragged", to), SPLIT).extra_bytes
        check(judge, converted(work, judge, MOE, "ragged", "mxfp4"), SPLIT)


@pytest.mark.engines
@pytest.mark.xdist_group("vllm-ascend")
def test_ascend_formats_take_what_vllm_ascend_allocates(work):
    with Judge("vllm-ascend", "950") as judge:
        for to in ("ascend-w8a8-mix", "ascend-w8a16", "ascend-w4a8", "ascend-mxfp8", "ascend-mxfp4"):
            check(judge, converted(work, judge, MLA, "four heads", to), SPLIT, is_finished=False)


def written(folder, **options):
    build.write(folder, *build.model(**options))
    return folder


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize(
    "to", ["fp32", "fp8-block", "fp8-tensor", "mxfp8", "int4", "nvfp4a16", "ascend-w8a8-dynamic", "ascend-w4a8"]
)
def test_a_plan_takes_what_its_output_takes(source, out, to, experts):
    checkpoint = open_checkpoint(written(source, experts=experts, size=512, bias=not experts))
    recipe, engine = Recipe(to), ENGINES["vllm-ascend" if to.startswith("ascend") else "vllm"]
    planned = fitting.deployment_of(checkpoint, fitting.best_draft(checkpoint, recipe).draft, recipe.serving)
    thinned = {name: layer for name, layer in checkpoint.layers.items() if stands_for_its_kind(name)}
    planned = replace(planned, origin=replace(checkpoint, layers=thinned))
    convert(source, out, to)
    for parallel in (WHOLE, SPLIT, BY_EXPERTS):
        ours, its = (rank_of(it, engine, parallel) for it in (planned, Deployment.of(open_checkpoint(out))))
        assert (ours.weight_bytes, ours.extra_bytes) == (its.weight_bytes, its.extra_bytes)


def test_decoder_layers_in_different_formats_are_sized_apart(source, out):
    convert(written(source), out, "fp8-channel", keep=["*.layers.0.*"])
    rank = rank_of(Deployment.of(open_checkpoint(out)), ENGINES["vllm"], WHOLE)
    found = {it.name: (it.format, it.bytes) for it in rank.tensors if it.name.endswith("o_proj")}
    assert found == {
        "model.layers.0.self_attn.o_proj": ("bf16", 256 * 256 * 2),
        "model.layers.1.self_attn.o_proj": ("fp8-channel", 256 * (256 + 4)),
    }


@pytest.mark.parametrize(("is_tied", "tables"), [(False, 2), (True, 1)])
def test_the_vocabulary_is_padded_and_a_tied_head_counts_once(source, is_tied, tables):
    build.edit_json(written(source), "config.json", lambda config: config.update(tie_word_embeddings=is_tied))
    rank = rank_of(Deployment.of(open_checkpoint(source)), ENGINES["vllm"], SPLIT)
    assert [it.shape for it in rank.tensors if "layers" not in it.name] == [[64, 256]] * tables


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("symmetric", [False, True])
def test_gptq_with_its_columns_in_another_order_has_no_more_scales(source, out, experts, symmetric):
    for folder in (source, out):
        foreign.release(folder, "gptq", *build.model(experts=experts), symmetric=symmetric, reordered=folder is out)
    plain, reordered = (rank_of(Deployment.of(open_checkpoint(it)), ENGINES["vllm"], SPLIT) for it in (source, out))
    assert (reordered.weight_bytes, reordered.extra_bytes) == (plain.weight_bytes, plain.extra_bytes)


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_transformers_keeps_awq_and_gptq_packed(source, layout):
    foreign.release(source, layout, *build.model())
    assert not rank_of(Deployment.of(open_checkpoint(source)), ENGINES["transformers"], WHOLE).extra_bytes


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_bitsandbytes_takes_what_it_stores(source, engine):
    state = foreign.as_bytes({"shape": [64, 128], "blocksize": 64})
    parts = {"": torch.zeros(64 * 64, 1, dtype=torch.uint8), ".absmax": torch.ones(128), ".quant_map": torch.ones(16)}
    parts[".quant_state.bitsandbytes__nf4"] = state
    tensors = {f"{build.P}.weight{end}": it for end, it in parts.items()}
    build.write(source, tensors, quantization={"quant_method": "bitsandbytes"})
    rank = rank_of(Deployment.of(open_checkpoint(source)), ENGINES[engine], WHOLE)
    assert (rank.weight_bytes, rank.extra_bytes) == (64 * 64 + 128 * 4, 0)


def test_transformers_keeps_gpt_osss_experts_packed(source):
    experts = f"{build.L}.mlp.experts.down_proj"
    shapes = {f"{experts}_blocks": (2, 64, 2, 16), f"{experts}_scales": (2, 64, 2)}
    tensors = {name: torch.ones(shape, dtype=torch.uint8) for name, shape in shapes.items()}
    build.write(source, tensors, quantization={"quant_method": "mxfp4"})
    rank = rank_of(Deployment.of(open_checkpoint(source)), ENGINES["transformers"], WHOLE)
    assert (rank.weight_bytes, rank.extra_bytes) == (2 * 64 * (32 + 2), 0)
