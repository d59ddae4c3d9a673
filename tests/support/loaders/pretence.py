"""What lets an engine build and load a model with no accelerator and no other rank."""

import importlib.abc
import importlib.machinery
import ipaddress
import os
import sys
import types
from unittest import mock

SETTINGS = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_PLUGINS": "",  # vllm-ascend is installed beside it
    "VLLM_USE_DEEP_GEMM": "0",  # else it depends on whether this machine has nvcc
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, and so its Triton MoE backend, with no driver
    "OMP_NUM_THREADS": "1",  # each model is loaded in a fork
}


def stay_on_this_machine():
    """Turn off all that an engine reports, and fail any look-up or connection that would still leave the machine."""
    os.environ.update(SETTINGS)

    def check(event, arguments):
        if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            _require_loopback(arguments[1][0])
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            _require_loopback(arguments[0])

    sys.addaudithook(check)


def _require_loopback(host):
    try:
        is_local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = False
    if not is_local:
        raise PermissionError(f"an engine tried to reach {host}")


def is_about_what_is_absent(error):
    """A stand-in, or a kernel that is picked only because FlashInfer is not installed."""
    return any(words in str(error) for words in (_AnyClass.__name__, "VLLM_CUTLASS", "got marlin"))


class _AnyClass(type):
    """Its instances stand for classes, functions and decorators alike."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _anything(name)

    def __call__(cls, *arguments, **_):
        return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], types.FunctionType) else cls

    def __getitem__(cls, _):
        return cls

    def __floordiv__(cls, _):
        return 1

    __rfloordiv__ = __floordiv__

    def __iter__(cls):
        return iter(())


def _anything(name):
    return _AnyClass(name, (), {})


class _AnyModule(types.ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, found := _anything(name))
        return found


class _Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, *_):
        if f"{name}.".startswith(self._prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _AnyModule(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(*packages):
    """Compiled kernels and what only a server needs can be imported, and do nothing."""
    sys.meta_path.insert(0, _Absent(packages))


def import_torchvision():
    """PyPI's build cannot load its operators beside a CPU torch."""
    import torch

    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import torchvision  # noqa: F401


def skip_triton_kernels():
    import triton

    triton.JITFunction.run = triton.runtime.Autotuner.run = lambda *_, **__: None


def be_rank(rank, count):
    """Loading needs no collective, so the other ranks need not exist."""
    import torch.distributed as distributed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=rank, world_size=count, store=FakeStore())
    new_group = distributed.new_group
    distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")


def without(cls, *options):
    """Have these options of its constructor off."""
    construct = cls.__init__
    mock.patch.object(
        cls, "__init__", lambda self, *given, **named: construct(self, *given, **named | dict.fromkeys(options, False))
    ).start()
