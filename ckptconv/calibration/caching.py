"""What a model's attention layers put in the KV cache: its peaks, and its rounding to FP8.

Each layer is handed a cache that shows what is stored in it. So the model's own code says what is cached, after any
norm and rotary embedding, and no architecture needs a table.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptconv.calibration.architecture import empty_cache
from ckptconv.calibration.emulation import rounded_inputs
from ckptconv.calibration.streamed import StreamedModel, wrapped
from ckptconv.checkpoint.cache_scales import attention_layers, fp8_scales, read_scale
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.cache_forms import SIDES, Declared
from ckptconv.formats.calibration_file import CachePeaks
from ckptconv.formats.dialect import InputScale
from ckptconv.schemes import E4M3, PER_TENSOR, Scheme

Cached = tuple[torch.Tensor, ...]  # keys and values, `[batch, heads, tokens, width]`; or the two parts of a latent
Store = Callable[
    [str, Cached], Cached
]  # from an attention layer's stored name and what it caches, to what it reads back
_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")
_FP8 = Scheme(E4M3, PER_TENSOR, activations="static")


def _cache_argument(module: nn.Module) -> str | None:
    """Other modules take the cache too, but only to pass it on or to keep a recurrent state in it."""
    forward = inspect.unwrap(type(module).forward)
    if "update" not in forward.__code__.co_names or not any(_linears_of(module)):
        return None
    return next((name for name in inspect.signature(forward).parameters if name in _CACHE_ARGUMENTS), None)


def _linears_of(module: nn.Module) -> Iterator[Any]:
    return (child for child in module.children() if getattr(getattr(child, "weight", None), "ndim", 0) == 2)


def _call_with_cache(
    model: StreamedModel, store: Store, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    name = model.stored_name(next(_linears_of(module)).weight).rpartition(".")[0]
    cache, argument = empty_cache(model.model), _cache_argument(module)
    assert argument
    update = cache.update
    cache.update = lambda keys, values, *more, **named: update(*store(name, (keys, values)), *more, **named)
    place = list(inspect.signature(type(module).forward).parameters).index(argument) - 1
    try:
        if place < len(args):
            return forward(*args[:place], cache, *args[place + 1 :], **kwargs)
        return forward(*args, **kwargs | {argument: cache})
    finally:
        del cache.update  # a cycle would keep every layer's keys until the next collection


@contextmanager
def _wrapping_attention(model: StreamedModel, wrapper: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.layers.values():
            for module in filter(_cache_argument, layer.modules()):
                stack.enter_context(wrapped(module, partial(wrapper, module)))
        yield


class _AllSeen(BaseException):
    """Ends a run of a layer once its attention is done."""


class CacheRecorder:
    """Keeps the peak of each channel that is cached, since smoothing multiplies each by a factor of its own."""

    def __init__(self, model: StreamedModel) -> None:
        self._model, self._has_failed = model, False
        self._channels: dict[str, Cached] = {}  # over all passes
        self._latest: dict[str, Cached] = {}  # in the latest run of the latest decoder layer
        self._gains: dict[str, Cached] = {}
        self._awaited: set[str] = set()

    def recording(self) -> AbstractContextManager[None]:
        return _wrapping_attention(self._model, self._call)

    def _call(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A model whose cache cannot be watched must still give its input scales."""
        if not self._has_failed:
            try:
                return _call_with_cache(self._model, self._see, module, forward, *args, **kwargs)
            except CkptconvError:
                raise
            except Exception:
                self._has_failed = True
        return forward(*args, **kwargs)

    def _see(self, name: str, cached: Cached) -> Cached:
        peaks = tuple(it.abs().amax((0, -2)) for it in cached)
        if name in self._awaited:
            self._gains[name] = tuple(
                torch.where(plain > 0, smoothed / plain, 1)
                for smoothed, plain in zip(peaks, self._latest[name], strict=True)
            )
            self._awaited.remove(name)
            if not self._awaited:
                raise _AllSeen
        else:
            self._latest[name] = peaks
            self._channels[name] = tuple(map(torch.maximum, peaks, self._channels.get(name, peaks)))
        return cached

    def start_layer(self) -> None:
        self._latest.clear()

    def see_smoothed(self, run: Callable[[], Any]) -> None:
        """`run` runs the latest decoder layer again, now with smoothed weights."""
        if self._latest and not self._has_failed:
            self._awaited = set(self._latest)
            with suppress(_AllSeen):
                run()

    def peaks(self) -> dict[str, dict[str, CachePeaks]]:
        """Empty if some layer's could not be measured."""
        found = {}
        for name, plain in self._channels.items():
            smoothed = map(torch.mul, plain, self._gains[name]) if name in self._gains else plain
            found[name] = {"plain": _peaks_of(plain), "smoothed": _peaks_of(tuple(smoothed))}
        is_finite = all(peak < torch.inf for states in found.values() for peaks in states.values() for peak in peaks)
        return found if is_finite and not self._has_failed else {}


def _peaks_of(channels: Cached) -> CachePeaks:
    return CachePeaks(*(float(it.max()) for it in channels))


class EmulatedCache:
    """The KV cache that the checkpoint has scales for, or declares."""

    def __init__(self, model: StreamedModel) -> None:
        checkpoint, hint = model.checkpoint, "check it with `ckptconv verify`"
        self._model, self._rounded = model, set[str]()
        self._scales = {
            module: {side: torch.tensor(read_scale(it, hint), device=model.device) for side, it in own.items()}
            for module, own in fp8_scales(checkpoint).items()
            if not checkpoint.is_mtp(module)
        }
        is_declared = checkpoint.dialect.declared_cache(checkpoint.dialect.settings) is Declared.FP8
        self.dtype = "fp8" if self._scales or is_declared else "bf16"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within this, the model attends to keys and values as it would read them back."""
        if self.dtype != "fp8":
            yield
            return
        with _wrapping_attention(self._model, partial(_call_with_cache, self._model, self._round)):
            yield
        checkpoint = self._model.checkpoint
        missed = [it for it in attention_layers(checkpoint) if not (it in self._rounded or checkpoint.is_mtp(it))]
        if missed or not self._rounded:  # it would flatter the score
            name = next(iter(missed), checkpoint.folder.location)
            message = f"the model's code keeps no usual KV cache for {name}, so an FP8 one cannot be emulated"
            raise refusal(Code.UNSUPPORTED, name, message, "score a conversion that was made with --kv-dtype bf16")

    def _round(self, name: str, cached: Cached) -> Cached:
        self._rounded.add(name)
        own = self._scales.get(name, {})
        sides = ("k", "k") if self._model.checkpoint.config.number("kv_lora_rank") else SIDES  # a latent has one scale
        scales = (own[side].view(-1, 1, 1) if side in own else 1.0 for side in sides)
        return tuple(rounded_inputs(it / by, _FP8, InputScale(1)) * by for it, by in zip(cached, scales, strict=True))
