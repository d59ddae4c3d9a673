"""The part of each stored tensor that one rank takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ckptconv.engines.architectures import layer_pattern
from ckptconv.engines.case import Case
from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of
from ckptconv.model.parallel import Parallel, Split, norm_ways, split_by
from ckptconv.model.projections import Cut, projection_of
from ckptconv.model.roles import role_of
from ckptconv.storage.headers import Tensor

VOCABULARY_STEP = 64
_CONVOLUTIONS = ("conv1d.weight", ".conv.conv.weight")


class Share(NamedTuple):
    """Of one linear, or of one expert's."""

    heights: tuple[int, ...]  # of each part that the engine loads by itself
    cols: int

    @property
    def rows(self) -> int:
        return sum(self.heights)


def rounded_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Shares:
    """Of neighbouring tensors, such as a decoder layer's. The vectors follow the linears that they work with."""

    def __init__(
        self,
        deployment: Deployment,
        engine: Engine,
        parallel: Parallel,
        layers: Mapping[str, Layer],
        vectors: Iterable[Tensor],
    ) -> None:
        self._deployment, self._engine, self._parallel, self._layers = deployment, engine, parallel, layers
        self._config, self._architecture = deployment.config, deployment.architecture(engine)
        # Mamba and linear attention convolve each channel by itself, and are split by heads as attention is.
        convolutions = (it for it in vectors if it.name.endswith(_CONVOLUTIONS) and it.shape[1:-1] == (1,))
        self._channels = {it.name.rsplit(".", 2)[0]: it.shape[0] for it in convolutions}
        self._of_layers = {name: self._share(layer) for name, layer in layers.items()}

    def of_layer(self, layer: Layer) -> Share:
        return self._of_layers[layer.name]

    def of_vector(self, tensor: Tensor) -> int:
        """How many of its elements."""
        module, _, leaf = tensor.name.rpartition(".")
        if leaf == "bias" and (layer := self._layers.get(module)):
            if self._config.family.conv1d and tensor.numel == layer.cols:
                return self.of_layer(layer).cols
            if tensor.numel == layer.rows:
                return self.of_layer(layer).rows
        tp, size = self._parallel.tp, tensor.shape[0] if tensor.shape else 1
        owner = module.rpartition(".")[0] if leaf in ("weight", "bias") else module
        if owner in self._channels and size:
            return self._of_mixer(owner, module, size) * (tensor.numel // size)
        if leaf in ("sinks", "sink", "attention_sink_bias") and tensor.numel == self._config.heads:
            return -(-size // tp)
        return tensor.numel // norm_ways(tensor.name, tensor.numel, self._config, tp)

    def _share(self, layer: Layer) -> Share:
        rows = layer.shape[-2] if expert_of(layer.name) else layer.rows
        split = self._split(layer, rows)
        if split is None:
            return Share((rows,), layer.cols)
        if split.axis == "cols":
            return Share((rows,), split.size)
        return Share(tuple(-(-size // ways) for size, ways in split.parts), layer.cols)

    def _split(self, layer: Layer, rows: int) -> Split | None:
        config, parallel, name = self._config, self._parallel, layer.name
        if expert_of(name):
            return split_by(projection_of(name).cut, name, rows, layer.cols, config, parallel)
        case = Case(self._deployment, layer, self._engine)
        kind, cuts = role_of(name, config.family).kind, self._architecture.cuts if self._architecture else {}
        row = layer_pattern(self._deployment.place(layer, self._engine).row or "")
        if row not in cuts:
            if kind in ("embedding", "head") and rows >= (config.number("vocab_size") or 0):
                step = VOCABULARY_STEP if self._engine.is_server else 1
                return Split("rows", ((rounded_up(rows, step), parallel.tp),))
            if name.rpartition(".")[0] not in self._channels or case.role == "linear":
                return case.split(parallel)
        seen = cuts.get(row, "cols" if name.endswith("out_proj") else "rows")
        if seen is None:
            return None
        if config.family.conv1d:  # stored [in, out]
            return (
                Split("rows", ((rows, parallel.tp),)) if seen == "cols" else Split("cols", ((layer.cols, parallel.tp),))
            )
        if seen == "cols":
            return Split("cols", ((layer.cols, parallel.tp),))
        if isinstance(seen, int):
            return Split("rows", ((rows // seen, parallel.tp),) * seen)
        if (mixer := name.rpartition(".")[0]) in self._channels and rows > self._channels[mixer]:
            return self._around_groups(mixer, rows)
        if kind == "tower":  # the config's heads are the language model's
            parts = 3 if seen == "qkv" else 1
            return Split("rows", ((rows // parts, parallel.tp),) * parts)
        cut = Cut.QKV if seen == "qkv" else Cut.KV_HEADS if projection_of(name).cut is Cut.KV_HEADS else Cut.ROWS
        return split_by(cut, name, rows, layer.cols, config, parallel)

    def _inner_width(self, mixer: str) -> int:
        output = self._layers.get(f"{mixer}.out_proj")
        return output.cols if output else 0

    def _around_groups(self, mixer: str, rows: int) -> Split:
        """Mamba's B and C have a part for each group, which is copied if there are fewer groups than ranks."""
        tp, groups = self._parallel.tp, self._config.mamba_groups
        grouped = max(self._channels[mixer] - self._inner_width(mixer), 0) if groups else 0
        if not (groups and grouped):
            return Split("rows", ((rows, tp),))
        return Split("rows", ((rows - grouped, tp), (grouped, math.gcd(groups, tp))))

    def _of_mixer(self, mixer: str, module: str, size: int) -> int:
        if module.endswith("conv1d"):
            return self._around_groups(mixer, size).size
        is_of_one_head = "norm" in module.removeprefix(mixer) and size != self._inner_width(mixer)
        return size if is_of_one_head else -(-size // self._parallel.tp)
