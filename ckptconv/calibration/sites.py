"""Finding where smoothing is exact, by trying it.

A site divides a producer's output channels by factors, and multiplies the same input channels of its consumers.
Candidates come from which linears receive a norm's output, and from the usual v-to-o and up-to-down pairs. Each is
kept only if the layer's output survives wild factors, so no architecture needs a table, and none is assumed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptconv.calibration.streamed import StreamedModel, plain_linear
from ckptconv.formats.layer import Piece
from ckptconv.model.groups import expert_of
from ckptconv.model.projections import projection_of

_PROBE_TOKENS = 16
_PROBE_OCTAVES = 10  # wild enough to reach any clamp; powers of two change no rounding
_TOLERANCE = 1e-5


class Site(NamedTuple):
    """Modules are named from their decoder layer. The producer's last `channels` outputs are the ones divided."""

    producer: str
    consumers: tuple[str, ...]
    channels: int
    head_dim: int = 1  # with `repeats`: each head of the producer feeds that many of the consumer's
    repeats: int = 1

    def for_consumers(self, factors: torch.Tensor) -> torch.Tensor:
        return factors.view(-1, 1, self.head_dim).expand(-1, self.repeats, -1).flatten()

    def for_producer(self, per_input: torch.Tensor) -> torch.Tensor:
        """The largest of the consumer's values that share each of the producer's channels."""
        return per_input.view(-1, self.repeats, self.head_dim).amax(1).flatten()


Structure = tuple[tuple[str, tuple[int, ...]], ...]


def structure(layer: nn.Module) -> Structure:
    return tuple((name, tuple(parameter.shape)) for name, parameter in layer.named_parameters())


class _AllProbed(Exception):
    pass


def find_sites(model: StreamedModel, tokens: torch.Tensor) -> dict[Structure, list[Site]]:
    """The exact sites of each kind of decoder layer in the model."""
    found: dict[Structure, list[Site]] = {}
    wanted = {structure(layer) for layer in model.layers.values()}
    inputs: dict[int, torch.Tensor] = {}

    def linear(
        pieces: Sequence[Piece], given: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        if not expert_of(pieces[0].name):
            inputs[id(weight)] = given
        return plain_linear(pieces, given, weight, bias)

    def around(layer: nn.Module, run: Callable[[], Any]) -> Any:
        if structure(layer) in found:
            return run()
        inputs.clear()
        with _norm_outputs(layer) as outputs:
            result = run()
        candidates = [*_norm_sites(layer, outputs, inputs), *_linear_sites(layer, model)]
        found[structure(layer)] = [site for site in candidates if _is_exact(layer, site, run, result)]
        if found.keys() == wanted:
            raise _AllProbed
        return result

    with suppress(_AllProbed):
        model.hidden_states(tokens[:1, :_PROBE_TOKENS], linear, around)
    return found


@contextmanager
def _norm_outputs(layer: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    outputs: dict[str, torch.Tensor] = {}
    with ExitStack() as hooks:
        for name, module in layer.named_modules():
            if getattr(getattr(module, "weight", None), "ndim", 0) == 1:
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out}))
                )
        yield outputs


def _norm_sites(layer: nn.Module, outputs: dict[str, torch.Tensor], inputs: dict[int, torch.Tensor]) -> Iterator[Site]:
    linears = {name: module for name, module in layer.named_modules() if isinstance(module, nn.Linear)}
    for norm, output in outputs.items():
        if not isinstance(output, torch.Tensor):
            continue
        size = output.shape[-1]
        fitting = {
            name: inputs.get(id(module.weight)) for name, module in linears.items() if module.in_features == size
        }
        consumers = tuple(
            name for name, given in fitting.items() if given is not None and given.data_ptr() == output.data_ptr()
        )
        # A linear that sat idle, like a sparse-attention indexer on a short input, may be a consumer unseen.
        if consumers and all(given is not None for given in fitting.values()):
            yield Site(norm, consumers, size)


def _linear_sites(layer: nn.Module, model: StreamedModel) -> Iterator[Site]:
    linears = {name: module for name, module in layer.named_modules() if isinstance(module, nn.Linear)}
    config = model.checkpoint.config
    later_layers_read_values = config.text.get("num_kv_shared_layers")
    for name, module in linears.items():
        parent, dot, leaf = name.rpartition(".")
        producer = next(
            (found for sibling in projection_of(leaf).fed_by if (found := parent + dot + sibling) in linears), None
        )
        if producer is None or expert_of(name):
            continue
        if projection_of(leaf).part == "down":
            yield Site(producer, (name,), module.in_features)
        elif config.heads and config.kv_heads and not later_layers_read_values:
            repeats, inputs = config.heads // config.kv_heads, module.in_features
            if inputs % config.heads == 0 and inputs // repeats <= linears[producer].out_features:
                yield Site(producer, (name,), inputs // repeats, inputs // config.heads, repeats)


def _is_exact(layer: nn.Module, site: Site, run: Callable[[], Any], expected: Any) -> bool:
    wanted = expected[0] if isinstance(expected, tuple) else expected
    octaves = torch.randint(
        -_PROBE_OCTAVES, _PROBE_OCTAVES + 1, (site.channels,), generator=torch.Generator().manual_seed(0)
    )
    factors = torch.exp2(octaves.float()).to(wanted.device)
    _apply(layer, site, factors)
    try:
        result = run()
    finally:
        _apply(layer, site, 1 / factors)
    found = result[0] if isinstance(result, tuple) else result
    return bool(((found - wanted).norm(dim=-1) <= _TOLERANCE * wanted.norm(dim=-1)).all())


def _apply(layer: nn.Module, site: Site, factors: torch.Tensor) -> None:
    for parameter in layer.get_submodule(site.producer).parameters(recurse=False):
        parameter[-site.channels :] /= factors if parameter.ndim == 1 else factors[:, None]
    for name in site.consumers:
        layer.get_parameter(f"{name}.weight").mul_(site.for_consumers(factors))
