"""SGLang's model classes and loader, on a CPU that poses as an NVIDIA GPU."""

import sys
import types
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from loaders import pretence
from loaders.tracing import Spy, renames_of

ABSENT = """sgl_kernel sgl_fa3 flashinfer cutlass cuda quack deep_gemm tilelang triton_kernels flash_mla humming gguf
    pynvml setproctitle uvicorn torchaudio torchcodec soundfile decord av numba scipy pandas timm sentencepiece
    xxhash zstandard httpx interegular easydict dill"""

# Other backends shuffle the experts' rows as they load them, and are not installed.
_OPTIONS = {"device": "cuda", "skip_tokenizer_init": True, "moe_runner_backend": "triton"}
# Whether it takes a shared expert for one more routed one varies with the card and the split, so a caller must ask.
_OPTIONS["disable_shared_experts_fusion"] = True


def pose(card):
    pretence.import_torchvision()
    pretence.skip_triton_kernels()
    import compressed_tensors  # noqa: F401
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401  (they must not find the stand-ins)

    pretence.stand_in_for(*ABSENT.split())
    major, minor = divmod(int(card), 10)
    properties = types.SimpleNamespace(
        name=f"sm{card}", major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132, is_integrated=0
    )
    answers = {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (80 << 30, 80 << 30),
        "is_current_stream_capturing": False,
        **dict.fromkeys(("max_memory_allocated", "memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "_lazy_init")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.device = _Inert
    torch.version.cuda = "13.0"
    torch.compile = lambda function=None, **_: function or (lambda function: function)

    with _OnTheCpu():
        import sglang.srt.model_loader
        import sglang.srt.utils.device
        from sglang.srt.distributed.parallel_state import GroupCoordinator
        from sglang.srt.models.registry import ModelRegistry

        sglang.srt.utils.device.get_nvgpu_memory_capacity = lambda: 80 << 10  # it would run nvidia-smi
        ModelRegistry.get_supported_archs()  # imports every model, once, before any fork
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and "load_jit" in vars(module):
            module.load_jit = lambda *_, **__: mock.MagicMock(
                gptq_marlin_repack=_check_marlins_tiles
            )  # it would run nvcc
    options = ("pynccl", "mscclpp", "custom_allreduce", "torch_symm_mem_all_reduce", "message_queue_broadcaster")
    pretence.without(GroupCoordinator, *(f"use_{option}" for option in options))


def _check_marlins_tiles(packed, order, out, size_k, size_n, bits):
    assert size_k % 16 == size_n % 64 == 0, f"Marlin has no tiles for k={size_k}, n={size_n}"


class _Inert(mock.MagicMock):
    def __init__(self, *_, **__):
        super().__init__()


class _OnTheCpu(TorchFunctionMode):
    """Its layers name the device "cuda" outright."""

    def __torch_function__(self, function, _, arguments=(), options=None):
        options = dict(options or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return arguments[0]
        if getattr(function, "_qualified_op_name", "").startswith("sglang::"):
            return None  # a GPU kernel, which fills what it is handed
        if function is torch.Tensor.to:
            arguments = tuple(map(_cpu_for_gpu, arguments))
        if "device" in options:
            options["device"] = _cpu_for_gpu(options["device"])
        options.pop("pin_memory", None)
        return function(*arguments, **options)


def _cpu_for_gpu(device):
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "cpu" if is_gpu else device


def architectures():
    from sglang.srt.models.registry import ModelRegistry

    found = {}
    for name, cls in ModelRegistry.models.items():
        found[name] = {}
        with suppress(Exception):
            mapper = getattr(cls, "hf_to_sglang_mapper", None)
            packed = dict(getattr(cls, "packed_modules_mapping", {}))
            found[name] = {"renames": renames_of(mapper) if mapper else [], "packed": packed}
    return found


def spy():
    from sglang.srt.layers.quantization.base_config import QuantizationConfig

    return Spy(QuantizationConfig, "apply_weight_name_mapper", _unquantized_method, _expert_leaves)


def _unquantized_method(layer):
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod

    if isinstance(layer, FusedMoE):
        return UnquantizedFusedMoEMethod()
    return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


def _expert_leaves(_):
    return ["gate_proj", "up_proj", "down_proj"]


class Load:
    """What its scheduler and model runner do, up to the loaded model."""

    def __init__(self, folder, place, flags):
        from sglang.srt import runtime_context
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.configs.model_config import ModelConfig
        from sglang.srt.model_loader.loader import DefaultModelLoader
        from sglang.srt.server_args import ServerArgs

        tp, ep, self._rank = place
        self._tp, self._ep = tp, tp if ep else 1
        if Path(folder, "hf_quant_config.json").exists() and "expert" in Path(folder, "config.json").read_text():
            flags = flags | {
                "moe_runner_backend": "marlin"
            }  # of those for ModelOpt's experts, the one that is installed
        with _OnTheCpu():
            self._arguments = ServerArgs(model_path=folder, tp_size=tp, ep_size=self._ep, **_OPTIONS | flags)
            ranks = runtime_context.SpawnRanks(self._rank, gpu_id=0)
            runtime_context.publish(self._arguments, role="scheduler", ranks=ranks)
            self._config = ModelConfig.from_server_args(self._arguments)
        self._loader = DefaultModelLoader(LoadConfig())

    @contextmanager
    def scope(self):
        from sglang.srt import distributed, runtime_context
        from sglang.srt.configs import model_execution
        from sglang.srt.eplb import expert_location
        from sglang.srt.layers.dp_attention import initialize_dp_attention
        from sglang.srt.layers.moe import initialize_moe_config
        from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
        from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
        from sglang.srt.model_loader.utils import set_default_torch_dtype

        with _OnTheCpu(), set_default_torch_dtype(self._config.dtype):
            if not torch.distributed.is_initialized():
                pretence.be_rank(self._rank, self._tp)
                distributed.init_distributed_environment(self._tp, self._rank, "", 0, "fake")
                distributed.initialize_model_parallel("fake")
            initialize_dp_attention(server_args=self._arguments)
            initialize_moe_config()
            initialize_fp8_gemm_config()
            initialize_fp4_gemm_config()
            target = model_execution.ModelRole.TARGET
            configs = model_execution.resolve_model_execution_configs({target: self._config})
            runtime_context.install_model_execution_configs(configs)
            with model_execution.model_role_scope(target):
                rank = runtime_context.get_parallel().moe_ep_rank
                found = expert_location.compute_initial_expert_location_metadata(self._config, moe_ep_rank=rank)
                runtime_context.get_resources().expert_location_metadata = found
                yield

    def build(self):
        from sglang.srt.configs.device_config import DeviceConfig

        return self._loader.construct_model(model_config=self._config, device_config=DeviceConfig("cpu"))

    def fill(self, model):
        self._loader.load_weights_only(model, self._loader._get_all_weights(self._config, model), torch.device("cpu"))
        return model

    def finish(self, model):
        from sglang.srt.model_executor.model_runner_components.moe_ep_setup import check_quantized_moe_compatibility

        self._loader.postprocess_weights(model, torch.device("cpu"))
        check_quantized_moe_compatibility(
            model_config=self._config, tp_size=self._tp, moe_ep_size=self._ep, moe_dp_size=1
        )
