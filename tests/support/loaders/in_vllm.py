"""vLLM's model classes and loader, on a CPU that poses as an NVIDIA GPU.

Kernels are chosen as if FlashInfer, DeepGEMM and Humming were absent.
"""

import sys
import types
from contextlib import contextmanager, suppress
from unittest import mock

import torch

from loaders import pretence
from loaders.tracing import Spy, renames_of

EXTENSIONS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)
LOOKED_UP = """silu_and_mul silu_and_mul_with_clamp mul_and_silu gelu_and_mul gelu_tanh_and_mul gelu_new gelu_fast
    gelu_quick relu_squared relu2_no_mul rotary_embedding fatrelu_and_mul swigluoai_and_mul"""


def pose(card):
    """vLLM's real CUDA platform, with its tensors on the CPU."""
    for name in EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    sys.modules["vllm.compilation.passes.pass_manager"] = mock.MagicMock()  # looks up every fused kernel
    sys.modules["vllm.v1.attention.backends.mla.cutlass_mla"] = None  # allocates on the GPU as it is imported
    pretence.import_torchvision()
    pretence.skip_triton_kernels()
    _define_operators()
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = lambda: None
    torch.cuda.Stream = torch.cuda.Event = mock.MagicMock
    torch.Tensor.cuda = lambda tensor: tensor

    import vllm.platforms
    from vllm.platforms.cuda import DeviceCapability, NonNvmlCudaPlatform

    def constant(value):
        return classmethod(lambda *_, **__: value)

    class Pretended(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        get_device_capability = constant(DeviceCapability(*divmod(int(card), 10)))
        get_device_name = constant(f"sm{card}")
        get_device_total_memory = constant(80 << 30)
        device_count = constant(8)
        num_compute_units = constant(132)
        is_integrated_gpu = is_pin_memory_available = constant(False)
        current_device = constant(torch.device("cpu"))

    vllm.platforms._current_platform = Pretended()

    import vllm.model_executor.layers.sparse_attn_indexer as indexer
    import vllm.model_executor.models.llama
    import vllm.model_executor.models.qwen3_vl_moe  # with what most models share, once, before any fork
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a8_fp8 as w4a8,
    )
    from vllm.model_executor.models import registry
    from vllm.v1.worker.workspace import init_workspace_manager

    get_quantization_config("fp8")
    w4a8.convert_to_w4a8_moe_kernel_format = lambda *_, **__: [torch.zeros(1)] * 8  # all of it runs on the GPU
    init_workspace_manager(torch.device("cpu"))
    pretence.stand_in_for("cutlass", "cuda", "quack")  # some models import their own kernels
    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would not have this platform
    GateLinear._register_sm90_bf16x3_warmup = lambda _: None  # imports CuTe
    indexer.has_deep_gemm = lambda: True  # it is in the wheel, but does not import here
    pretence.without(GroupCoordinator, "use_device_communicator", "use_message_queue_broadcaster")


def _define_operators():
    """The few compiled operators that loading calls, and those that layers only look up."""
    for name in LOOKED_UP.split():
        torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor values) -> ()")

    def define(name, schema, function):
        torch.library.define(f"_C::{name}", schema)
        torch.library.impl(f"_C::{name}", "CPU" if "Tensor" in schema else "CompositeExplicitAutograd", function)

    firsts = {"scaled_mm_supports_fp8": 89, "scaled_mm_supports_block_fp8": 90, "scaled_mm_supports_fp4": 100}
    for name, first in (firsts | {"group_gemm_supported": 90}).items():
        define(f"cutlass_{name}", "(int capability) -> bool", lambda capability, first=first: capability >= first)

    def quantize(out, values, scale, group_shape):
        out.copy_((values.float() / scale).clamp(-448, 448))

    def repack(packed, size_k, size_n, bits):
        """Only the shape is right. The values were compared before."""
        assert size_k % 16 == size_n % 64 == 0, f"Marlin has no tiles for k={size_k}, n={size_n}"
        return packed.reshape(size_k // 16, size_n * bits // 2)

    define("static_scaled_fp8_quant", "(Tensor(a!) out, Tensor values, Tensor scale, int[]? shape) -> ()", quantize)
    define("gptq_marlin_repack", "(Tensor packed, SymInt size_k, SymInt size_n, int bits) -> Tensor", repack)
    schema = "(Tensor packed, ScalarType inputs, int codes, ScalarType? scales) -> Tensor"
    define("machete_prepack_B", schema, lambda packed, *_: packed.clone())


def architectures():
    """Each that it implements, with what its class says of names before any model is built."""
    from vllm.model_executor.models import ModelRegistry

    found = {}
    for name, entry in ModelRegistry.models.items():
        found[name] = {}
        with suppress(Exception):  # it needs a library that is not installed
            cls = entry.load_model_cls()
            mapper = getattr(cls, "hf_to_vllm_mapper", None)
            renames = renames_of(mapper.get_rename_mapper()) if mapper else []
            found[name] = {"renames": renames, "packed": dict(getattr(cls, "packed_modules_mapping", {}))}
    return found


def spy():
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    return Spy(QuantizationConfig, "apply_vllm_mapper", _unquantized_method, _expert_leaves)


def _unquantized_method(layer):
    from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    if isinstance(layer, RoutedExperts):
        return UnquantizedFusedMoEMethod(layer.moe_config)
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _expert_leaves(layer):
    """The names by which it asks a compressed-tensors config about an expert."""
    return list(filter(None, (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)))


class Load:
    """The steps of `BaseModelLoader.load_model`."""

    def __init__(self, folder, place, flags):
        from vllm import config
        from vllm.model_executor.model_loader import get_model_loader

        tp, ep, self._rank = place
        model = config.ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True, max_model_len=64, **flags)
        parallel = config.ParallelConfig(
            tensor_parallel_size=tp, enable_expert_parallel=ep, distributed_executor_backend="mp"
        )
        self.config = config.VllmConfig(
            model_config=model,
            parallel_config=parallel,
            device_config=config.DeviceConfig("cpu"),
            load_config=config.LoadConfig(use_tqdm_on_load=False),
        )
        self._tp, self._loader = tp, get_model_loader(self.config.load_config)

    @contextmanager
    def scope(self):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_current_vllm_config(self.config), set_default_torch_dtype(self.config.model_config.dtype):
            if not torch.distributed.is_initialized():
                pretence.be_rank(self._rank, self._tp)
                distributed.parallel_state._node_count = lambda _: 1
                distributed.init_distributed_environment(self._tp, self._rank, "", self._rank, "fake")
                distributed.initialize_model_parallel(self._tp)
            yield

    def build(self):
        return self._loader.create_model(self.config, self.config.model_config)

    def fill(self, model):
        self._loader.load_weights(model, self.config.model_config)
        return model

    def finish(self, model):
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        process_weights_after_loading(model, self.config.model_config, torch.device("cpu"))
