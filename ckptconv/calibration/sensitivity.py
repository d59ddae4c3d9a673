"""The KL that quantizing each linear would cost by itself, from one pass forward and one back.

To second order, an error `e` in a linear's output costs `(g . e)^2 / 2` on average, where `g` is the gradient there of
a random score whose covariance is the curvature of the KL. One such gradient serves every linear at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ckptconv.calibration.streamed import AroundLayer, StreamedModel, counting, plain_linear, wrapped
from ckptconv.errors import Code, refusal
from ckptconv.formats.layer import Piece
from ckptconv.model.groups import expert_of

# What one stored linear would output in each format that it may get: from its input, its exact weight and its bias.
Trial = Callable[[Piece, torch.Tensor, torch.Tensor, torch.Tensor | None], dict[str, torch.Tensor]]
_BATCH_TOKENS = 2048  # every decoder layer's input is kept for these


def layer_costs(
    model: StreamedModel, tokens: torch.Tensor, trial: Trial, progress: Callable[[int, int], None] | None = None
) -> dict[tuple[str, str], float]:
    """The mean KL of a token, by the source's layer and its format. A layer that no token reached is absent."""
    batches = torch.split(tokens, max(_BATCH_TOKENS // tokens.shape[1], 1))
    meter = _Meter(model, trial, counting(progress, 2 * len(batches) * len(model.layers)))
    for batch in batches:
        meter.add(batch)
    if not torch.tensor(list(meter.sums.values())).isfinite().all():
        location = model.checkpoint.folder.location
        message = f"the gradients of {location} are not finite, so its layers cannot be ranked"
        raise refusal(Code.NON_FINITE, location, message, "check it with `ckptconv verify`")
    return {key: total / tokens[:, 1:].numel() / 2 for key, total in meter.sums.items()}


class _Meter:
    def __init__(self, model: StreamedModel, trial: Trial, counted: AroundLayer) -> None:
        self._model, self._trial, self._counted = model, trial, counted
        self._random = torch.Generator().manual_seed(0)
        self._anchor = torch.zeros((), requires_grad=True)  # so that even the first linears are gone back to
        self.sums: dict[tuple[str, str], float] = defaultdict(float)

    def add(self, tokens: torch.Tensor) -> None:
        model = self._model
        with ExitStack() as stack, torch.enable_grad():
            stack.enter_context(model.outer_modules())
            for name, layer in model.layers.items():
                stack.enter_context(wrapped(layer, partial(self._forgetting, name)))
            output = model.base(input_ids=tokens.to(model.device), use_cache=False)
            output.last_hidden_state.backward(self._gradient_of_scores(tokens, output))

    def _forgetting(self, layer: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only a layer's input is kept. It is loaded and run again on the way back."""
        model = self._model

        def run() -> Any:
            with model.holding(layer), model.intercepting(self._linear, with_gradients=True):
                return self._counted(model.layers[layer], partial(forward, *args, **kwargs))

        return checkpoint(run, use_reentrant=False, early_stop=False)

    def _gradient_of_scores(self, tokens: torch.Tensor, output: Any) -> torch.Tensor:
        """One sequence at a time, since logits are large."""
        model, hidden = self._model, output.last_hidden_state.detach().requires_grad_()
        with model.outer_modules(head_only=True), model.intercepting(self._linear, with_gradients=True):
            for sequence in range(len(tokens)):
                logits = model.logits(tokens, type(output)(last_hidden_state=hidden), sequence)
                with torch.no_grad():
                    signs = torch.randint(2, logits.shape, generator=self._random, dtype=torch.int8).mul_(2).sub_(1)
                    chances = logits.softmax(-1)
                    noise = chances.sqrt().mul_(signs.to(logits.device))
                    noise -= chances.mul_(noise.sum(-1, keepdim=True))
                    noise[-1] = 0  # nothing follows the last token
                logits.backward(noise)  # type: ignore[no-untyped-call]
        return hidden.grad  # type: ignore[no-any-return]

    def _linear(
        self, pieces: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return _Watched.apply(inputs, self._anchor, weight, bias, pieces, self)  # type: ignore[no-any-return]

    def go_back(
        self,
        pieces: Sequence[Piece],
        inputs: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        gradient: torch.Tensor,
    ) -> torch.Tensor:
        """Adds the linear's costs, and returns the gradient at its input."""
        weight, top = self._model.weight_of(pieces) if weight is None else weight, 0
        for piece in pieces:
            rows = slice(top, top := top + piece.rows)
            own = inputs, weight[rows], None if bias is None else bias[rows]
            if inputs.numel() and (outputs := self._trial(piece, *own)):
                exact = plain_linear((), *own)
                for format, output in outputs.items():
                    # A row's error acts on all tokens alike, but rows err independently. Leaving out their products
                    # takes most of the noise out of the estimate.
                    by_row = ((output - exact) * gradient[..., rows]).sum(-2)
                    self.sums[piece.layer.name, format] += float(by_row.square().sum())
        return gradient @ weight


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Any, _: Any, weight: Any, bias: Any, pieces: Any, meter: _Meter) -> Any:
        is_read_again = expert_of(pieces[0].name)  # or a layer's experts would all be held at once
        context.save_for_backward(inputs, None if is_read_again else weight, bias)
        context.go_back = partial(meter.go_back, pieces)
        return plain_linear(pieces, inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.go_back(*context.saved_tensors, gradient), None, None, None, None, None
