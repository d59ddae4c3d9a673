"""The sizes of windows, states and compressed caches. `test_caches.py` has vLLM judge the same configs."""

import json

import pytest
import torch
import transformers
from cache_configs import CONFIGS

from ckptconv.engines.cards import CARDS
from ckptconv.engines.catalog import SGLANG, TOKENSPEED, TRANSFORMERS, VLLM, VLLM_ASCEND
from ckptconv.engines.kv_cache import check_cache, kv_cache
from ckptconv.errors import Code
from ckptconv.model.config import ModelConfig
from ckptconv.model.states import state_of

PLAIN = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 4}
SPARSE = PLAIN | {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}


def sized(config, engine=VLLM, dtype="bf16", tp=1, card="h100"):
    return kv_cache(ModelConfig(config), engine, dtype, tp, CARDS.get(card))


@pytest.mark.parametrize(
    ("name", "per_token"),
    {
        "Mistral 7B": 0,
        "Gemma 3 12B": 8 * 8 * 512 * 2,
        "Gemma 4 E4B": 4 * 2 * 1024 * 2,
        "Gemma 4 31B": 10 * 4 * 1024 * 2,
        "MiMo V2 Flash": 9 * 4 * 320 * 2,
        "Llama 4 Scout": 12 * 8 * 256 * 2,
        "Qwen3-Next 80B": 12 * 2 * 512 * 2,
        "Kimi Linear 48B": 7 * 576 * 2,
        "Nemotron 3 Nano": 6 * 2 * 256 * 2,
        "Falcon-H1 34B": 72 * 4 * 256 * 2,
        "Codestral Mamba": 0,
        "MiniCPM3": 62 * 40 * 192 * 2,
        "Falcon 7B": 32 * 128 * 2,
    }.items(),
)
def test_only_full_layers_cost_for_every_token(name, per_token):
    assert sized(CONFIGS[name]).bytes_per_token == per_token
    assert sized({"text_config": CONFIGS[name], "window_size": 15}) == sized(CONFIGS[name])


@pytest.mark.parametrize("engine", [VLLM, VLLM_ASCEND, SGLANG], ids=str)
@pytest.mark.parametrize("name", sorted(CONFIGS.keys() - {"DeepSeek V4"}))
def test_a_sequence_fits_in_its_own_bytes_and_no_fewer(name, engine):
    cache = sized(CONFIGS[name], engine)
    needed = cache.bytes_for(5000)
    assert needed >= 5000 * cache.bytes_per_token
    assert cache.tokens_in(needed - 1, 5000) < cache.tokens_in(needed, 5000) == 5000
    assert json.loads(json.dumps(cache, default=vars))["bytes_per_token"] == cache.bytes_per_token


def test_windows_hold_the_tokens_that_the_card_has_in_flight():
    held = {card: sized(CONFIGS["Mistral 7B"], card=card).bytes_for(10**5) for card in ("a100", "h100", "b200", None)}
    expected = [(4096 + in_flight + 2 * 64) * 131_072 for in_flight in (4096, 16384, 32768, 32768)]
    assert list(held.values()) == expected


def test_summaries():
    assert sized(PLAIN).summary() == "8,192 bytes a token on each rank"
    assert sized(CONFIGS["Qwen3-Next 80B"]).summary() == "24,576 bytes a token on each rank, plus 142 MB a sequence"
    assert sized(CONFIGS["Mistral 7B"]).summary() == "up to 2.7 GB a sequence on each rank, however long"


def test_sparse_attention_on_ascend_has_a_bf16_indexer():
    assert sized(SPARSE, VLLM_ASCEND).bytes_per_token == 61 * (1152 + 256)
    assert sized(SPARSE, VLLM_ASCEND, "fp8").bytes_per_token == 61 * (656 + 256)
    for card, codes in {"910b": [Code.KV_DTYPE], "950": []}.items():
        assert [fault.code for fault in check_cache(ModelConfig(SPARSE), VLLM_ASCEND, "fp8", CARDS[card])] == codes


@pytest.mark.parametrize(
    "more",
    [
        {"layer_types": ["full_attention"]},
        {"layer_types": ["hybrid_sliding"] * 4},
        {"layer_types": ["linear_attention"] * 4, "model_type": "new"},
        {"layer_types": ["sliding_attention"] * 4},
        {"layer_types": ["indexed_attention"] * 4},
        {"sliding_window": 128},
        {"compress_ratios": [4] * 4},
        {"index_head_dim": 128},
        {"mamba_d_state": 16},
        {"loop_num": 2},
        {"cross_attention_layers": [1]},
        {"per_layer_config": {"1": {"kv_lora_rank": 64}}},
        {"num_kv_shared_layers": 4},
        {"num_hidden_layers": 2**31 - 1},
    ],
    ids=str,
)
def test_what_is_not_understood_has_no_figure(more):
    cache = sized(PLAIN | more)
    assert (cache.bytes_for(100), cache.tokens_in(10**9, 100)) == (None, None)
    assert cache.summary().startswith("not modelled: ")


def test_pools_that_were_not_read_have_no_figure():
    assert all(sized(CONFIGS["DeepSeek V4"], engine).not_modelled for engine in (SGLANG, VLLM_ASCEND))
    assert all(sized(CONFIGS["Gemma 3 27B"], engine).not_modelled for engine in (TOKENSPEED, TRANSFORMERS))


@pytest.mark.parametrize("name", CONFIGS)
def test_any_value_of_any_setting_gives_an_answer(name):
    for key in (*CONFIGS[name], "per_layer_config", "layer_types", "attn_layer_period"):
        for value in (None, 0, 1, -1, 2**31 - 1, 0.5, "x", [], [[]] * 80, {"1": 1}, True):
            assert sized(CONFIGS[name] | {key: value}, tp=8).summary()


@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("mamba", {}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False, "num_experts": 2}),
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8}),
    ],
)
def test_states_that_vllm_has_dropped_are_those_of_transformers(model_type, more):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 32}
    if model_type != "mamba":
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **more)
    output = transformers.AutoModelForCausalLM.from_config(config)(torch.ones(1, 8, dtype=torch.long), use_cache=True)
    layer = (output.get("cache_params") or output.past_key_values).layers[0]
    state = state_of(ModelConfig(config.to_dict()), 1)
    assert state.recurrent == layer.recurrent_states[0].numel()
    assert state.convolution == layer.conv_states[0][..., 1:].numel()  # engines do not keep the oldest input
