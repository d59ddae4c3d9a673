"""Running a part of the model, by its own code, as far as one of its linears.

A block is a decoder layer or one routed expert. It runs on two streams of the same tokens: the source model's, and the
rounded model's. Its linears are fitted in the order that they run, so it is run once for each. What a run has finished
is kept on disk, and the next one starts from there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptconv.calibration.streamed import Linear, StreamedModel, plain_linear, wrapped
from ckptconv.compensation.products import product
from ckptconv.compensation.spill import Kept, Spill, with_tensors
from ckptconv.compensation.targets import Targets
from ckptconv.formats.layer import Piece
from ckptconv.model.groups import expert_of

HELD_BACK = 0  # the batch that nothing is fitted on
_SAME_VALUES = ("view", "reshape", "contiguous", "to", "type_as", "dropout")


class Stream(StrEnum):
    EXACT = "exact"
    ROUNDED = "rounded"


class Call(NamedTuple):
    """One product in the model's code. It stands for several stored matrices if the model fuses them."""

    pieces: Sequence[Piece]
    weight: torch.Tensor

    @property
    def name(self) -> str:
        return self.pieces[0].name


class Stage(NamedTuple):
    """Linears that share an input, and so are fitted together."""

    calls: list[Call]
    joins_a_sum: bool = False  # the output of its one linear is added to something, such as the residual stream


class Routed(NamedTuple):
    """A module of routed experts. Each is a block of its own."""

    module: str


class Seen(NamedTuple):
    """What reached a stage, with a row for each token."""

    inputs: torch.Tensor
    total: torch.Tensor | None  # the sum that it joins. On the rounded stream, its own product is left out.


class Remembered(NamedTuple):
    """A module's output, and the dicts that it was given: through those, some models pass keys on to later layers."""

    output: Any
    dicts: list[dict[Any, Any]]

    @classmethod
    def of(cls, output: Any, args: Any, kwargs: Any) -> Remembered:
        return cls(output, [dict(found) for found in _dicts(args, kwargs)])

    def replay(self, args: Any, kwargs: Any) -> Any:
        for found, content in zip(_dicts(args, kwargs), self.dicts, strict=False):
            found.update(content)
        return self.output


def _dicts(args: Any, kwargs: Any) -> list[MutableMapping[Any, Any]]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, MutableMapping)]


class Stop(Exception):
    """A run has gone as far as it must."""


class _Sum(TorchFunctionMode):
    """Follows a linear's output through constant factors, and into the sums that it joins."""

    def __init__(self) -> None:
        super().__init__()
        self.follow(None)

    def follow(self, output: torch.Tensor | None) -> None:
        self._value, self._gain, self.was_added = output, 1.0, False

    @property
    def total(self) -> torch.Tensor | None:
        """In the units of the output."""
        return self._value / self._gain if self._value is not None and self.was_added else None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, value = function(*args, **(kwargs or {})), self._value
        if value is None or not any(arg is value for arg in args) or not isinstance(result, torch.Tensor):
            return result
        name, others = function.__name__.strip("_"), [arg for arg in args if arg is not value]
        other = others[0] if len(others) == 1 and not kwargs else None
        if name in ("add", "iadd") and isinstance(other, torch.Tensor) and other.shape == value.shape:
            self._value, self.was_added = result, True
        elif name in ("mul", "rmul", "imul") and isinstance(other, int | float) and other:
            self._value, self._gain = result, self._gain * other
        elif name in _SAME_VALUES and args[0] is value and result.numel() == value.numel():
            self._value = result
        return result


class Block:
    """`call` runs it on one batch of one stream. `parts` are modules whose outputs are worth keeping between runs."""

    def __init__(
        self,
        model: StreamedModel,
        targets: Targets,
        spill: Spill,
        call: Callable[[Stream, int], Any],
        parts: Mapping[str, nn.Module] = {},
        experts: Sequence[str] = (),
    ) -> None:
        self._model, self._targets, self._call = model, targets, call
        self._kept = cache(lambda stream, batch: Kept(spill.within(f"{stream}-{batch}")))
        self._parts, self._experts = parts, experts
        self._repeated: set[str] = set()
        self.rounded: dict[str, torch.Tensor] = {}  # the weight of each call that is settled
        self.routed: dict[str, Callable[[Stream, int], torch.Tensor]] = {}  # and the output of each module of experts

    def stages(self, *, is_expert: bool = False) -> list[Stage | Routed]:
        """What is to be fitted, in the order that it runs."""
        found: list[Stage | Routed] = []
        counts, total = Counter[str](), _Sum()
        latest: torch.Tensor | None = None

        def close() -> None:
            if total.was_added and isinstance(found[-1], Stage):
                found[-1] = found[-1]._replace(joins_a_sum=True)
            total.follow(None)

        def linear(pieces: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
            nonlocal latest
            close()
            output, call = plain_linear(pieces, inputs, weight, bias), Call(pieces, weight)
            counts[call.name] += 1
            # Within a whole layer, an expert gets other tokens on each stream.
            if self._targets.matrices(pieces) and bool(expert_of(call.name)) == is_expert:
                if inputs is latest and isinstance(found[-1], Stage) and not found[-1].joins_a_sum:
                    found[-1].calls.append(call)
                else:
                    found.append(Stage([call]))
                    total.follow(output)
                latest = inputs
            return output

        def experts(name: str, _: Any, hidden: torch.Tensor, *__: Any, **___: Any) -> torch.Tensor:
            close()
            found.append(Routed(name))
            return torch.zeros_like(hidden)

        with self._watched(linear, experts, total):
            self._call(Stream.EXACT, HELD_BACK)
        close()
        self._repeated = {name for name, count in counts.items() if count > 1}
        return [it for it in found if isinstance(it, Routed) or self._repeated.isdisjoint(c.name for c in it.calls)]

    def inputs_of(self, stage: Stage, stream: Stream, batch: int) -> Seen:
        run = _Run(self, stream, batch, stage)
        run.go()
        inputs, total = run.arguments[0], run.sum.total
        inputs = inputs.reshape(-1, inputs.shape[-1])
        if stream is Stream.ROUNDED:
            inputs = self._targets.rounded_inputs(stage.calls[0].name, inputs)
        if total is None:
            return Seen(inputs, None)
        return Seen(inputs, total.reshape(len(inputs), -1))

    def arguments_of(self, experts: Routed, stream: Stream, batch: int) -> Sequence[torch.Tensor]:
        """Each token's hidden state, its experts' numbers and their weights."""
        run = _Run(self, stream, batch, experts)
        run.go()
        return run.arguments

    def output(self, stream: Stream, batch: int) -> Any:
        """Once every stage is settled."""
        return _Run(self, stream, batch, None).go()

    @contextmanager
    def _watched(self, linear: Linear, experts: Callable[..., Any], total: _Sum) -> Iterator[None]:
        with ExitStack() as stack:
            for name in self._experts:
                stack.enter_context(wrapped(self._model.model.get_submodule(name), partial(experts, name)))
            stack.enter_context(total)
            stack.enter_context(self._model.intercepting(linear))
            yield


class _Run:
    """One batch of one stream, as far as `goal`."""

    def __init__(self, block: Block, stream: Stream, batch: int, goal: Stage | Routed | None) -> None:
        self._block, self._stream, self._batch, self._goal = block, stream, batch, goal
        self._kept = block._kept(stream, batch)
        self._finished: dict[str, Any] = {}
        self._is_true = True  # until a product is left out
        self.arguments: Sequence[torch.Tensor] = ()
        self.sum = _Sum()

    def go(self) -> Any:
        block, output = self._block, None
        with ExitStack() as stack, suppress(Stop):
            for name, module in block._parts.items():
                stack.enter_context(wrapped(module, partial(self._part, name)))
            stack.enter_context(block._watched(self._linear, self._experts, self.sum))
            output = block._call(self._stream, self._batch)
        for name, value in self._finished.items() if self._goal else ():
            self._kept.save(name, value)
        return output

    def _part(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._kept.has(name):
            return Remembered(*self._kept.load(name)).replay(args, kwargs)
        earlier = dict(self._finished)
        output = forward(*args, **kwargs)
        if self._is_true:  # it stands for all the products inside it
            self._finished = earlier | {name: with_tensors(Remembered.of(output, args, kwargs), torch.clone)}
        return output

    def _experts(self, name: str, _: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.arguments or name not in self._block.routed:
            self.arguments = self.arguments or (*args, *kwargs.values())
            raise Stop
        return self._block.routed[name](self._stream, self._batch).view(args[0].shape)

    def _linear(self, pieces: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        name, goal = pieces[0].name, self._goal
        if self.arguments:
            raise Stop
        if not (isinstance(goal, Stage) and name == goal.calls[0].name):
            return self._product(name, inputs, weight, bias)
        self.arguments = (inputs,)
        if not goal.joins_a_sum:
            raise Stop
        if self._stream is Stream.EXACT:
            output = self._product(name, inputs, weight, bias)
        else:
            self._is_true, output = False, inputs.new_zeros(*inputs.shape[:-1], len(weight))
            output += 0 if bias is None else bias
        self.sum.follow(output)
        return output

    def _product(self, name: str, inputs: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        block = self._block
        if self._kept.has(name):
            output: torch.Tensor = self._kept.load(name)
        else:
            if self._stream is Stream.ROUNDED:
                inputs, weight = block._targets.rounded_inputs(name, inputs), block.rounded.get(name, weight)
            # That one is checked against a run of the whole model.
            is_precise = self._stream is Stream.EXACT and self._batch == HELD_BACK
            output = inputs @ weight.T if is_precise else product(inputs, weight.T)
            if self._goal and name not in block._repeated:
                self._finished[name] = output
        # A copy, since the model's code may change it in place.
        return output.to(inputs.dtype, copy=True) if bias is None else output + bias
