"""A model that holds one decoder layer's weights at a time, and one routed expert's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptconv.calibration.architecture import WITHOUT_RUNNING, empty_model, renamer, tied_weights
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, refusal, show_shape
from ckptconv.formats.calibration_file import Factors
from ckptconv.formats.layer import NO_PARTS, Layer, Piece
from ckptconv.kernels import devices
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.planning import layouts
from ckptconv.planning.jobs import float_job, smoothed, tensor_job
from ckptconv.planning.plan import Job
from ckptconv.schemes import F32, FLOATS
from ckptconv.tensors.loading import load

# Computes a linear: the stored matrices that it stands for, its input, its float32 weight and its bias.
Linear = Callable[[Sequence[Piece], torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
# Runs a loaded decoder layer: the layer, and a function that computes its output and may be called again.
AroundLayer = Callable[[nn.Module, Callable[[], Any]], Any]
_Watched = tuple[Sequence[Piece], torch.Tensor]  # the stored matrices behind a linear's weight, and its values
_RESIDENT_ELEMENTS = 1 << 20  # outside the layers, smaller parameters simply stay loaded


def plain_linear(
    _: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return nn.functional.linear(inputs, weight, bias)


def counting(progress: Callable[[int, int], None] | None, total: int) -> AroundLayer:
    """Reports each layer that has run, out of `total`."""
    done = itertools.count(1)

    def counted(_: nn.Module, run: Callable[[], Any]) -> Any:
        output = run()
        if progress:
            progress(next(done), total)
        return output

    return counted


@contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within this, calling the module calls `wrapper`, with what it would have called and the arguments."""
    earlier = vars(module).get("forward")
    module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


def _headless(model: Any, stack: str) -> Any:
    """The outermost module that holds the decoder layers, and not the head."""
    module, head = model, model.get_output_embeddings()
    for name in stack.split(".")[:-1]:
        if head not in set(module.modules()):
            break
        module = getattr(module, name)
    return module if head else model.base_model


class _Interception(TorchFunctionMode):
    def __init__(self, watched: Callable[[torch.Tensor], _Watched | None], linear: Linear) -> None:
        super().__init__()
        self._watched, self._linear = watched, linear

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and len(args) > 1 and (found := self._watched(args[1])):
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return self._linear(found[0], args[0], found[1], bias)
        return function(*args, **(kwargs or {}))


class StreamedModel:
    def __init__(self, checkpoint: Checkpoint, device: str, factors: Factors | None = None) -> None:
        """With `factors`, it has the weights that smoothing gives it."""
        self.checkpoint, self.device_name, self._factors = checkpoint, device, factors or {}
        self.device = devices.torch_device(device)
        self.model = empty_model(checkpoint, self.device)
        self._blank = dict(self.model.state_dict(keep_vars=True))
        self._jobs: dict[str, Job] = {}
        self._pieces: dict[str, tuple[Piece, ...]] = {}
        self._index(renamer(self.model))
        # By `id` of a parameter: what it is in the checkpoint. A stack of experts is never loaded whole.
        self._loaded: dict[int, str] = {}
        self._stacks = {id(self._blank[name]): name for name in self._pieces if self._is_lazy(name)}
        self._last_expert: dict[tuple[str, int], torch.Tensor] = {}
        modules = dict(self.model.named_modules())
        stack = self._decoder_stack(modules)
        self.layers = {f"{stack}.{name}": layer for name, layer in modules[stack].named_children()}
        self.base = _headless(self.model, stack)
        outside = (name for name in modules if not name.startswith(f"{stack}.") and not self._is_tower(name))
        self._outer = {name: modules[name] for name in outside if self._names(name, recurse=False)}
        for name, buffer in self.model.named_buffers():
            if name not in self._jobs and not self._is_tower(name) and buffer.isnan().any():
                message = f"the model's {name} is not stored, and its code does not compute it"
                raise refusal(Code.UNSUPPORTED, name, message, WITHOUT_RUNNING)

    def _is_tower(self, module: str) -> bool:
        return self.checkpoint.role(module).kind == "tower"

    def _decoder_stack(self, modules: dict[str, nn.Module]) -> str:
        """The name of the language model's list of layers: the largest that is no tower's."""
        sizes = {
            name: (not self._is_tower(f"{name}.0.x"), sum(parameter.numel() for parameter in module.parameters()))
            for name, module in modules.items()
            if isinstance(module, nn.ModuleList) and decoder_layer(f"{name}.0.")
        }
        if not sizes:
            raise refusal(Code.UNSUPPORTED, "layers", "the model has no list of decoder layers", WITHOUT_RUNNING)
        return max(sizes, key=sizes.__getitem__)

    def _index(self, rename: Callable[[str], str]) -> None:
        checkpoint = self.checkpoint
        arranged, per_expert = [], dict[str, list[Layer]]()
        for name, layer in checkpoint.layers.items():
            expert = expert_of(name)
            as_it_is = layouts.as_it_is(checkpoint, layer)
            if expert and expert.number is not None and rename(as_it_is.float_name) not in self._blank:
                per_expert.setdefault(expert.parent, []).append(layer)
            else:
                arranged.append(as_it_is)
        for parent, members in per_expert.items():
            arranged += [] if checkpoint.is_mtp(parent) else layouts.stacked(checkpoint, parent, members, to_run=True)
        for found in arranged:
            if (name := rename(found.float_name)) in self._blank:
                self._jobs[name] = float_job(found._replace(pieces=smoothed(found.pieces, self._factors)), F32)
                self._pieces[name] = tuple(linear for piece in found.pieces for linear in piece.layer.linears())
        for tensor in checkpoint.others:
            dtype = F32.dtype if tensor.dtype in FLOATS else tensor.dtype
            self._jobs[rename(tensor.name)] = tensor_job(tensor, dtype, self._factors)
        for tied, original in tied_weights(self.model).items():
            if tied not in self._jobs and original in self._jobs:
                self._jobs[tied] = self._jobs[original]

    def _is_lazy(self, name: str) -> bool:
        """Whether the model takes these experts one at a time, as `[out, in]` matrices."""
        blank, first = self._blank[name], self._pieces[name][0]
        if blank.ndim != 3 or self.checkpoint.config.family.batched_experts:
            return False
        return blank.shape[2] == first.layer.cols and expert_of(first.name) is not None

    def _names(self, prefix: str, *, recurse: bool) -> list[str]:
        module, start = self.model.get_submodule(prefix), f"{prefix}." if prefix else ""
        direct = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        own = module.state_dict(prefix=start) if recurse else [start + name for name, _ in direct]
        return [name for name in own if name in self._blank and id(self._blank[name]) not in self._stacks]

    def stored_name(self, parameter: torch.Tensor) -> str:
        """The checkpoint's name for a loaded parameter; for a matrix, that of its layer."""
        name = self._loaded[id(parameter)]
        return self._pieces[name][0].name if name in self._pieces else self._jobs[name].weight.name

    def read(self, jobs: list[Job]) -> list[torch.Tensor]:
        return [tensor for _, tensor in load(jobs, self.device_name)]

    def weight_of(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Those stored matrices in float32, one below the other."""
        layer = Layer(pieces[0].name, NO_PARTS, (sum(piece.rows for piece in pieces), pieces[0].layer.cols))
        arranged = layouts.Arranged(layer, smoothed(tuple(pieces), self._factors), layer.name)
        return self.read([float_job(arranged, F32)])[0]

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(owner), leaf, tensor)

    @contextmanager
    def _holding(self, names: list[str]) -> Iterator[None]:
        if missing := [name for name in names if name not in self._jobs and self._blank[name].is_meta]:
            message = f"{self.checkpoint.folder.location} has no tensor for the model's {missing[0]}"
            raise refusal(Code.MISSING_TENSOR, missing[0], message, "check it with `ckptconv verify`")
        names, held = [name for name in names if name in self._jobs], []
        try:
            for name, tensor in zip(names, self.read([self._jobs[name] for name in names]), strict=True):
                blank = self._blank[name]
                if tensor.shape != blank.shape:
                    message = f"{name} is {show_shape(tensor.shape)}, but the config makes it {show_shape(blank.shape)}"
                    raise refusal(Code.SHAPE_MISMATCH, name, message, "check it with `ckptconv verify`")
                held.append(nn.Parameter(tensor, requires_grad=False) if isinstance(blank, nn.Parameter) else tensor)
                self._loaded[id(held[-1])] = name
                self._set(name, held[-1])
            yield
        finally:
            for name, tensor in zip(names, held, strict=False):
                del self._loaded[id(tensor)]
                self._set(name, self._blank[name])

    def holding(self, module: str) -> AbstractContextManager[None]:
        """Within this, the module has its weights, but for stacks of experts."""
        return self._holding(self._names(module, recurse=True))

    def expert_modules(self, layer: str) -> dict[str, list[Piece]]:
        """The layer's modules that run routed experts one at a time, and the stored matrices of each."""
        found: dict[str, list[Piece]] = {}
        for name in self._stacks.values():
            if name.startswith(f"{layer}."):
                found.setdefault(name.rpartition(".")[0], []).extend(self._pieces[name])
        return found

    def _streaming(
        self, module: nn.Module, names: list[str], around: AroundLayer | None
    ) -> AbstractContextManager[None]:
        def streamed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._holding(names):
                return around(module, lambda: forward(*args, **kwargs)) if around else forward(*args, **kwargs)

        return wrapped(module, streamed)

    def _watched(self, weight: torch.Tensor) -> _Watched | None:
        if (name := self._loaded.get(id(weight))) is not None:
            return (self._pieces[name], weight) if name in self._pieces else None
        if (name := self._stacks.get(id(weight._base))) is None:
            return None
        count = len(self._pieces[name]) // len(self._blank[name])
        expert = int(weight.storage_offset()) // weight.numel()
        pieces = self._pieces[name][expert * count : (expert + 1) * count]
        if (name, expert) not in self._last_expert:  # calibrated rounding runs one expert many times in a row
            self._last_expert = {
                key: values
                for key, values in self._last_expert.items()
                if key[1] == expert and key[0].rpartition(".")[0] == name.rpartition(".")[0]
            }
            self._last_expert[name, expert] = self.weight_of(pieces)
        return pieces, self._last_expert[name, expert]

    @contextmanager
    def intercepting(self, linear: Linear, *, with_gradients: bool = False) -> Iterator[None]:
        """Within this, every stored linear goes through `linear`."""
        with torch.set_grad_enabled(with_gradients), _Interception(self._watched, linear):
            yield

    @contextmanager
    def outer_modules(self, *, head_only: bool = False) -> Iterator[None]:
        """Within this, the modules outside the decoder layers can be called."""
        with ExitStack() as stack:
            base = set(self.base.modules())
            for name, module in self._outer.items():
                names = self._names(name, recurse=False)
                if head_only and module in base:
                    continue
                if head_only or sum(self._blank[name].numel() for name in names) < _RESIDENT_ELEMENTS:
                    stack.enter_context(self._holding(names))
                else:
                    stack.enter_context(self._streaming(module, names, None))
            yield

    @contextmanager
    def running(self, linear: Linear, around: AroundLayer | None = None, *, head_only: bool = False) -> Iterator[None]:
        """Within this, the model can be called. Every stored linear goes through `linear`."""
        with ExitStack() as stack:
            stack.enter_context(self.outer_modules(head_only=head_only))
            for name, layer in () if head_only else self.layers.items():
                stack.enter_context(self._streaming(layer, self._names(name, recurse=True), around))
            stack.enter_context(self.intercepting(linear))
            yield

    def hidden_states(self, tokens: torch.Tensor, linear: Linear, around: AroundLayer | None = None) -> Any:
        """The base model's output for a batch of sequences."""
        with self.running(linear, around):
            return self.base(input_ids=tokens.to(self.device), use_cache=False)

    def logits(self, tokens: torch.Tensor, output: Any, sequence: int) -> torch.Tensor:
        """One sequence's logits, by the model's own head with any scaling or capping. Call it within `running`."""
        own, inside = slice(sequence, sequence + 1), list(self.base.children())
        known = type(output)(last_hidden_state=output.last_hidden_state[own])
        with ExitStack() as stack:
            # A base that only wraps a decoder may be passed over by the head, which then calls the decoder itself.
            for module in (self.base, *inside) if len(inside) == 1 else (self.base,):
                stack.enter_context(wrapped(module, lambda *_, **__: known))
            return self.model(input_ids=tokens[own].to(self.device), use_cache=False).logits[0]  # type: ignore[no-any-return]
