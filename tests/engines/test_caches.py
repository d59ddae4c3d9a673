"""vLLM builds full-sized models with no weights, and says how much cache it needs before it will start."""

import json

import pytest
from cache_configs import CONFIGS
from loaders import tiny_models
from loaders.judge import Judge

from ckptconv.engines.cards import CARDS
from ckptconv.engines.catalog import VLLM
from ckptconv.engines.kv_cache import kv_cache
from ckptconv.model.config import ModelConfig

pytestmark = [pytest.mark.engines, pytest.mark.xdist_group("vllm")]

CONTEXTS = [1000, 8192, 30_000, 131_072]
ON_FOUR_RANKS = ["Gemma 4 31B", "MiMo V2 Flash", "Qwen3.5 27B", "Kimi Linear 48B", "Granite 4 H Small"]


@pytest.fixture(scope="module")
def agrees(tmp_path_factory):
    folder = tiny_models.cached("MixtralForCausalLM", "four heads", tmp_path_factory.mktemp("caches"))
    (served := folder / "served").mkdir()

    def check(config, dtype, tp):
        (served / "config.json").write_text(json.dumps(config))
        (served / "asked.json").write_text(json.dumps({"dtype": dtype, "contexts": CONTEXTS}))
        theirs = judge.measure(folder, "caches", tp)
        assert "error" not in theirs
        cache = kv_cache(ModelConfig(config), VLLM, dtype, tp, CARDS["h100"])
        uncounted = 0 if cache.shares else 2 * theirs["block"]  # plain attention is given without its page padding
        for context, needed in zip(CONTEXTS, theirs["bytes"], strict=True):
            assert needed - uncounted <= cache.bytes_for(context) <= needed, theirs

    with Judge("vllm", "h100") as judge:
        yield check


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sequence_takes_what_vllm_asks_for(agrees, name):
    agrees(CONFIGS[name], "bf16", 1)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "DeepSeek-V4-Flash", "GLM-5.2-FP8"])
def test_real_releases(agrees, fixtures, name):
    config = json.loads((fixtures / "configs" / f"{name}.json").read_text())
    if name != "DeepSeek-V4-Flash":  # which vLLM builds only as it was released
        del config["quantization_config"]
    agrees(config, "bf16", 1)


@pytest.mark.parametrize("name", ON_FOUR_RANKS)
def test_an_fp8_cache_on_four_ranks(agrees, name):
    agrees(CONFIGS[name], "fp8", 4)
