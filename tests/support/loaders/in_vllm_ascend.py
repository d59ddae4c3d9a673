"""vllm-ascend's own config parsing, name matching and parameters, in vLLM's model classes.

Its layers, the few models that it overrides and its steps after loading need an NPU, and are not run.
"""

import sys
import types
from pathlib import Path
from unittest import mock

import torch

from loaders import in_vllm, pretence
from loaders.in_vllm import architectures, spy  # noqa: F401

DEVICES = {"910b": "A2", "910c": "A3", "950": "A5"}


def pose(card):
    in_vllm.pose("90")
    pretence.stand_in_for("torch_npu", "vllm_ascend.ops", "scipy", "numba")
    torch.npu = mock.MagicMock()
    sys.modules["vllm_ascend._build_info"] = built = types.ModuleType("_build_info")
    built.__device_type__ = DEVICES[card]

    import vllm_ascend

    vllm_ascend._build_info = built
    import vllm_ascend.ops.fused_moe.routed_experts as experts
    import vllm_ascend.ops.linear as linear
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    linear.AscendUnquantizedLinearMethod = UnquantizedLinearMethod
    experts.AscendUnquantizedFusedMoEMethod = UnquantizedFusedMoEMethod

    import vllm_ascend.ascend_config
    import vllm_ascend.distributed.parallel_state

    vllm_ascend.ascend_config.get_ascend_config = mock.MagicMock
    vllm_ascend.distributed.parallel_state.get_mc2_group = lambda: None
    from vllm_ascend.quantization import configs

    for name in configs.__all__:  # each registers itself, in place of vLLM's
        if isinstance(config := getattr(configs, name), type):
            config.get_min_capability = classmethod(lambda _: 0)


class Load(in_vllm.Load):
    def __init__(self, folder, place, flags):
        is_modelslim = Path(folder, "quant_model_description.json").exists()
        super().__init__(folder, place, flags | ({"quantization": "ascend"} if is_modelslim else {}))

    def finish(self, model):
        pass
