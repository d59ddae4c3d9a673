"""Calling one decoder layer as the model would, with the stored output of the layer before it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ckptconv.calibration.streamed import StreamedModel, wrapped
from ckptconv.compensation.blocks import Remembered, Stream
from ckptconv.compensation.spill import Spill


class _Ran(Exception):
    pass


class LayerCalls:
    """The model's own code runs each time, so a layer gets its masks and positions however its family makes them."""

    def __init__(self, model: StreamedModel, batches: list[torch.Tensor], spill: Spill) -> None:
        self._model, self._batches, self._spill = model, batches, spill
        self._embedded = spill.within("embedded")
        self._embedded.clear()

    def outputs(self, number: int) -> Spill:
        """Where that layer's are kept, each under `name_of`."""
        return self._spill.within(f"after-{number}")

    @staticmethod
    def name_of(stream: Stream, batch: int) -> str:
        return f"{stream}-{batch}"

    def call(self, number: int, stream: Stream, batch: int) -> Remembered:
        model, layers = self._model, list(self._model.layers.values())
        before = Remembered(*self.outputs(number - 1).load(self.name_of(stream, batch))) if number else None

        def earlier(_: Any, *args: Any, **kwargs: Any) -> Any:
            assert before
            return before.replay(args, kwargs)

        def own(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            raise _Ran(Remembered.of(forward(*args, **kwargs), args, kwargs))

        with ExitStack() as stack:
            stack.enter_context(wrapped(model.model.get_input_embeddings(), partial(self._embed, batch)))
            for at, layer in enumerate(layers[: number + 1]):
                stack.enter_context(wrapped(layer, own if at == number else earlier))
            try:
                model.base(input_ids=self._batches[batch].to(model.device), use_cache=False)
            except _Ran as ran:
                return ran.args[0]  # type: ignore[no-any-return]
        raise RuntimeError(f"it never calls layer {number}")

    def _embed(self, batch: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The table is too large to read for each call."""
        if not self._embedded.has(str(batch)):
            self._embedded.save(str(batch), forward(*args, **kwargs))
        return self._embedded.load(str(batch))
