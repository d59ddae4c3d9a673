"""What every dialect answers. A dialect that only reads leaves out the `Writer`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from ckptconv.errors import CkptconvError, Fault, refusal, show_shape
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.kernels.interface import HostArray
from ckptconv.model.config import ModelConfig, whole_number
from ckptconv.schemes import CODES, DEFAULT_BLOCK, PER_ROW, PER_TENSOR, Block, Element, Scheme
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

_LARGEST_BLOCK_SIDE = 1 << 20
SEE_FORMATS = "`ckptconv formats` lists what can be read"


class Dialect:
    """How one family of tools names and describes quantized layers."""

    name: ClassVar[str]
    suffixes: ClassVar[dict[str, Part]]
    shard_stems: ClassVar[tuple[str, ...]] = ("model",)
    sidecars: ClassVar[tuple[str, ...]] = ()  # files beside config.json that describe the quantization

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        self.config = config
        self.settings: Json = config.quantization
        self.rotation: str | None = None  # how the weights were rotated, if they were

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        raise NotImplementedError

    def scheme(self, module: str, parts: Parts) -> Scheme:
        """The scheme of a weight that has a scale. Shapes are checked by the caller."""
        raise NotImplementedError

    def claim(self, module: str) -> str | None:
        """What the config says this linear is: "fp8", "int8", "fp4", "int4" or "float". None if it does not say."""
        return None

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        """What is sound in its own engine, but cannot be converted exactly."""
        return []

    def lint(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> list[Fault]:
        """Where its own description contradicts the tensors, beyond `claim`."""
        return []


class InputScale(NamedTuple):
    """A static layer's input is `(code - zero_point) * scale`."""

    scale: float
    zero_point: int = 0


class Output(NamedTuple):
    """What a writer describes."""

    config: ModelConfig
    source: Dialect
    layers: Sequence[Layer]  # the quantized ones
    unquantized: list[str]  # every linear left in float, by its full module name
    tensors: list[Tensor]


class Writer:
    """The writing half of a dialect."""

    name: ClassVar[str]
    shard_stem: ClassVar[str] = "model"
    stacks_experts: ClassVar[bool] = False
    mixes_schemes: ClassVar[bool] = True
    asymmetric_inputs: ClassVar[bool] = False
    stores_tied_head: ClassVar[bool] = False
    bias_dtype: ClassVar[str | None] = None  # of a quantized linear, if not the source's
    float_modules: ClassVar[dict[str, str]] = {}  # name components that its engines want unquantized, and why

    def objection(self, layer: Layer, scheme: Scheme) -> str | None:
        """Why this layer cannot take the scheme, if it cannot."""
        if layer.name.endswith("indexer.wk") and scheme.block != DEFAULT_BLOCK:
            return "SGLang expands it as it loads, and takes its scales for 128x128 blocks"
        return None

    def scale_dtype(self, scheme: Scheme, source: Scheme) -> str:
        """The dtype that keeps a copied layer's scales exact."""
        return scheme.scale_dtype

    def parts(self, layer: Layer, model_dtype: Element) -> Parts:
        """The tensors to write for a layer that has its shape and scheme, and no parts yet."""
        raise NotImplementedError

    def derive(
        self, layer: Layer, scales: HostArray, row_sums: HostArray, bias: HostArray, inputs: InputScale | None
    ) -> dict[Part, HostArray]:
        """The stored values of its other per-row tensors, for a band of rows."""
        return {}

    def describe(self, output: Output) -> tuple[Json | None, dict[str, Json]]:
        """The `quantization_config`, and any other files."""
        raise NotImplementedError


def unsupported(subject: str, what: str) -> CkptconvError:
    return refusal("unsupported", subject, f"{subject} is {what}, which is not supported", SEE_FORMATS)


def code_element(weight: Tensor) -> Element:
    if weight.dtype not in CODES:
        raise unsupported(weight.name, f"{weight.dtype} {show_shape(weight.shape)} in an unknown packing")
    return CODES[weight.dtype]


def config_block(settings: Json, key: str) -> Block | None:
    sides = settings.get(key)
    if sides is None:
        return None
    listed = sides.split("x") if isinstance(sides, str) else sides if isinstance(sides, list | tuple) else []
    found = [whole_number(side) or 0 for side in listed]
    if len(found) != 2 or not all(0 < side <= _LARGEST_BLOCK_SIDE for side in found):
        raise refusal("bad-config", key, f"`{key}` is {sides!r:.60}", "write it like [128, 128]")
    return Block(*found)


def evident_block(weight: Tensor, scale: Tensor) -> Block | None:
    """Per tensor or per row, where the shapes alone leave no doubt."""
    stack, rows = weight.shape[:-2], weight.shape[:-1]
    if scale.numel == 1 or (stack and scale.shape in (stack, (*stack, 1), (*stack, 1, 1), (*stack, 2))):
        return PER_TENSOR
    return PER_ROW if scale.shape in (rows, (*rows, 1)) else None


def weight_name(layer: Layer, suffix: str = "weight") -> str:
    """A stack of experts is a bare parameter: `gate_up_proj`, `gate_up_proj_scale_inv`."""
    return f"{layer.name}.{suffix}" if len(layer.shape) == 2 else layer.name + suffix.removeprefix("weight")


def kind_of(scheme: Scheme | None) -> str:
    """A scheme as `Dialect.claim` names it."""
    if scheme is None:
        return "float"
    return scheme.packing.name if scheme.packing else "int8" if scheme.element.is_integer else "fp8"
