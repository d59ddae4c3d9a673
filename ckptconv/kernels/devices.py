"""From a `--device` value to kernels. Torch and Triton are imported only if a GPU is asked for."""

from __future__ import annotations

import functools
import re
import threading
from typing import TYPE_CHECKING

from ckptconv.errors import Code, refusal, require_extra
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import Device

if TYPE_CHECKING:
    import torch

_OLDEST_TRITON = (3, 6)  # before it, exact division flushes denormals


def resolve(name: object) -> str:
    """`cpu` or `cuda:N`, known to work. `auto` is the CPU: files move no faster than it converts them."""
    spelled = str(name).strip().lower()
    if spelled in ("auto", "cpu"):
        return "cpu"
    match = re.fullmatch(r"cuda(?::(\d+))?", spelled)
    if not match:
        raise refusal(Code.BAD_OPTION, name, f"unknown device {name!r}", "use auto, cpu, cuda or cuda:N (AMD GPUs too)")
    require_extra(f"device {spelled}", "triton")
    _check_triton_version()
    if _interpreted():
        return "cuda:0"
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = int(match[1]) if match[1] else torch.cuda.current_device() if count else 0
    if index >= count:
        message = f"device {spelled} is not there: torch {torch.__version__} sees {count} GPUs"
        raise refusal(Code.NO_GPU, name, message, "use --device cpu")
    return f"cuda:{index}"


def _check_triton_version() -> None:
    """torch brings its own Triton, which may be older than our extra asks for."""
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        message = f"the GPU kernels need Triton {'.'.join(map(str, _OLDEST_TRITON))}, and this is {triton.__version__}"
        raise refusal(Code.MISSING_EXTRA, "triton", message, "upgrade torch and triton, or use --device cpu")


def _interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def torch_device(resolved: str) -> torch.device:
    """Where tensors for a resolved device live: under Triton's interpreter, on the host."""
    import torch

    return torch.device("cpu" if resolved == "cpu" or _interpreted() else resolved)


def for_this_thread(resolved: str) -> Device:
    """Kernels for a worker thread. On a GPU it gets its own stream, so its copies overlap other threads' kernels."""
    if resolved == "cpu":
        return Cpu()
    import torch

    from ckptconv.kernels.gpu import Gpu

    device = torch_device(resolved)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(_stream(device, threading.current_thread().name))
    return Gpu(device)


@functools.cache
def _stream(device: torch.device, worker: str) -> torch.cuda.Stream:
    """Kept from one job to the next: torch reuses freed memory only on the stream that it came from."""
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
