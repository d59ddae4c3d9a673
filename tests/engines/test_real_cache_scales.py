"""The engines' own loaders say whether our KV-cache scales reach their attention layers, and turn the FP8 cache on."""

import json

import pytest
from loaders import tiny_models
from loaders.derive_cache_scales import ENGINES, FORMATS, fates_in, with_made_up_scales
from loaders.judge import Judge

from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.engines.cache_scales import FATES, is_fp8_by_default
from ckptconv.engines.catalog import engine_named

pytestmark = pytest.mark.engines

# The dialects to try, and how many layers have scales other than 1.
SAMPLE = {
    "LlamaForCausalLM": (["compressed-tensors", "modelopt"], 2),
    "Gemma2ForCausalLM": (["fp8"], 2),
    "DeepseekV3ForCausalLM": (list(FORMATS), 0),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("cache-scales")


@pytest.mark.parametrize("engine", [pytest.param(it, marks=pytest.mark.xdist_group(it)) for it in ENGINES])
def test_a_server_does_what_the_summary_says(engine, work, tmp_path):
    with Judge(engine, "h100") as judge:
        for name, (dialects, scaled_layers) in SAMPLE.items():
            source = tiny_models.cached(name, "four heads", work)
            for dialect in dialects:
                wanted = with_made_up_scales(source, out := tmp_path / f"{name}-{dialect}", dialect, engine=engine)
                written = open_checkpoint(out)
                is_fp8 = is_fp8_by_default(engine_named(engine), written.config, type(written.dialect))
                assert len(wanted) == scaled_layers
                answer = judge.measure(out, "cache_scales", tp=2)
                assert answer == {"outcome": "loads", "is_fp8": is_fp8, "layers": wanted}, (name, dialect)
        name = "MixtralForCausalLM"
        assert fates_in(judge, tiny_models.cached(name, "aligned", work)) == json.loads(FATES.read_text())[engine][name]


@pytest.mark.xdist_group("transformers")
def test_transformers_passes_over_them(work, tmp_path):
    source = tiny_models.cached("LlamaForCausalLM", "four heads", work)
    with Judge("transformers") as judge:
        for dialect in ("compressed-tensors", "fp8"):
            with_made_up_scales(source, tmp_path / dialect, dialect)
            answer = judge.check(tmp_path / dialect, source)
            assert (answer["outcome"], answer["is_finished"]) == ("loads", True)
            assert not judge.measure(tmp_path / dialect, "cache_scales")["is_fp8"]
