"""What every dialect answers. A dialect that only reads leaves out the `Writer`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar, NamedTuple, Protocol

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, Fault, refusal, show_shape
from ckptconv.formats.cache_forms import Declared, declared_by
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.formats.presenting import Presented
from ckptconv.kernels.interface import HostArray
from ckptconv.model.config import ModelConfig, whole_number
from ckptconv.model.roles import role_of
from ckptconv.schemes import CODES, E4M3, FLOATS, PER_ROW, PER_TENSOR, WHOLE, Block, Element, Packing, Scheme
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json, read_json

_LARGEST_BLOCK_SIDE = 1 << 20
_CODES_IN_A_WORD = 8
_LONGEST_SEARCHED_ROW = 1 << 20
SEE_FORMATS = "`ckptconv formats` lists what can be read"
CONVERT_AGAIN = "convert it again from its source"


class FloatForm(NamedTuple):
    """How a layer's weight is stored when it is not quantized."""

    name: str
    transposed: bool


class Dialect:
    """How one family of tools names and describes quantized layers. Only `is_used_by` and `scheme` must be given."""

    name: ClassVar[str]
    suffixes: ClassVar[dict[str, Part]]  # the last word of each of a quantized layer's tensors, and what that is
    shard_stems: ClassVar[tuple[str, ...]] = ("model",)
    sidecars: ClassVar[tuple[str, ...]] = ()  # files beside config.json that describe the quantization
    run_time_tensors: ClassVar[dict[str, str]] = {}  # those that mean nothing in another dialect, and what each does
    is_for_npu: ClassVar[bool] = False  # its layers are laid out for the operators of Ascend's NPUs
    lists_every_module: ClassVar[bool] = False  # so a float layer cannot go by the name of its group
    quantizes_heads: ClassVar[bool] = False  # unless its skip list names them
    has_fp8_linears: ClassVar[bool] = False  # engines build them with their code for `quant_method: fp8`
    rounds_scales_down: ClassVar[bool] = False  # its tools do, to a power of two, which clips up to 512 to 448
    has_fp8_cache_scales: ClassVar[bool] = (
        False  # its KV-cache scales are for FP8, unless the config names another type
    )

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        self.config = config
        self.settings: Json = config.quantization
        self.rotation: str | None = None  # how the weights were rotated, if they were

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        """Whether the config, or a file beside it, declares this dialect."""
        raise NotImplementedError

    @classmethod
    def declared_cache(cls, settings: Json) -> Declared:
        return declared_by(settings) if cls.has_fp8_cache_scales else Declared.NOTHING

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        """The stored tensors in the usual form, if they have another. It is called once, before `scheme`."""
        return Presented(tensors, [])

    def scheme(self, module: str, parts: Parts) -> Scheme:
        """The scheme of a weight that has a scale. Shapes are checked by the caller."""
        raise NotImplementedError

    def owner_of(self, module: str, tensors: Collection[str]) -> str:
        """The linear that a module's tensors belong to, which is usually that module."""
        return module

    def unpacked_shape(self, parts: Parts, scheme: Scheme) -> tuple[int, ...]:
        """The shape in weights of a layer whose scheme has a packing."""
        return unpacked_shape(parts["weight"], scheme)

    def float_form(self, layer: Layer) -> FloatForm:
        """Whatever a module's codes are called, its floats are its `weight`. A bare parameter keeps its name."""
        stored = layer.weight.name
        return FloatForm(f"{layer.name}.weight" if stored.startswith(f"{layer.name}.") else stored, layer.transposed)

    def claim(self, module: str) -> str | None:
        """What the config says this linear is: "fp8", "int8", "fp4", "int4" or "float". None if it does not say."""
        return None

    def bears_out(self, claimed: str, actual: str) -> bool:
        """Whether a layer of the `actual` kind is what that claim means."""
        return claimed == actual

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        """What is sound in its own engine, but cannot be converted exactly."""
        return []

    def lint(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> list[Fault]:
        """Where its own description contradicts the tensors, beyond `claim`."""
        return []

    def lint_layer(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Iterator[Fault]:
        """What is amiss among the parts of one quantized layer."""
        absent = {
            "input_scale": scheme.is_static and "input_scale" not in layer.parts,
            "global scale": scheme.scale_dtype == E4M3.dtype and not scheme.second_scale,
        }
        for part in (part for part, is_absent in absent.items() if is_absent):
            message = f"{layer.name} has no {part}, which its scheme needs"
            yield Fault(Code.MISSING_PART, layer.name, message, CONVERT_AGAIN)


class InputScale(NamedTuple):
    """A static layer's input is `(code - zero_point) * scale`."""

    scale: float
    zero_point: int = 0


class Aliases(Protocol):
    """What a config's lists need beside the stored names, for loaders that know the modules by others."""

    def of(self, modules: list[str]) -> list[str]:
        """The other names of these modules."""

    def head_patterns(self) -> list[str]:
        """Regexes for a tied head, which is not stored. They match no quantized layer."""

    def float_patterns(self) -> list[str]:
        """Likewise for the other float linears, wherever a loader moves them."""


class Output(NamedTuple):
    """What a writer describes."""

    source: Dialect
    layers: Sequence[Layer]  # the quantized ones
    unquantized: list[str]  # every linear left in float, by its full module name
    tensors: list[Tensor]
    aliases: Aliases
    has_cache_scales: bool = False


class Description(NamedTuple):
    quantization_config: Json | None
    sidecars: dict[str, Json]


class Writer:
    """The writing half of a dialect. Only `dialect`, `parts` and `describe` must be given."""

    dialect: ClassVar[type[Dialect]]
    model_dtypes: ClassVar[tuple[Element, ...]] = tuple(FLOATS.values())
    stacks_experts: ClassVar[bool] = False  # quantized ones
    keeps_own_stacks: ClassVar[bool] = False  # those that a family names in its own way, if they cannot be split
    splits_float_experts: ClassVar[bool] = False
    mixes_schemes: ClassVar[bool] = True
    also_holds: ClassVar[tuple[str, ...]] = ()  # formats that it takes only beside one of its own
    holds_zero_points: ClassVar[bool] = False  # those of INT4 weights that keep their codes
    asymmetric_inputs: ClassVar[bool] = False
    stores_tied_head: ClassVar[bool] = False
    bias_dtype: ClassVar[str | None] = None  # of a quantized linear, if not the source's

    def objection(self, layer: Layer, scheme: Scheme) -> str | None:
        """Why the dialect cannot describe this layer in the scheme, if it cannot."""
        return packing_objection(layer, scheme)

    def as_stored(self, scheme: Scheme) -> Scheme:
        """A format's scheme, in this dialect's own form of it."""
        return scheme

    def scale_dtype(self, scheme: Scheme, source: Scheme) -> str:
        """The dtype that keeps a copied layer's scales exact."""
        return scheme.scale_dtype

    def parts(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Parts:
        """The tensors to write for a layer that has its name and shape, and no parts yet."""
        raise NotImplementedError

    def derive(
        self, layer: Layer, scales: HostArray, row_sums: HostArray, bias: HostArray, inputs: InputScale | None
    ) -> dict[Part, HostArray]:
        """The stored values of its other per-row tensors, for a band of rows."""
        return {}

    def cache_scale(self, attention: str, key_leaf: str, side: str) -> Tensor:
        """The scale of a layer's keys ("k") or values ("v"), in a dialect that has those of an FP8 cache."""
        return Tensor(f"{attention}.{side}_scale", "F32", ())

    def describe(self, output: Output) -> Description:
        """The `quantization_config`, with `output.unquantized` as its skip list, and any files beside the config."""
        raise NotImplementedError


def packing_objection(layer: Layer, scheme: Scheme) -> str | None:
    """4-bit codes are written only in whole groups and whole bytes."""
    if scheme.packing is None:
        return None
    step = scheme.block.cols if scheme.block != PER_ROW else 1 if scheme.packing.along_rows else _CODES_IN_A_WORD
    if layer.cols % step:
        return f"its {layer.cols} columns are not a multiple of {step}"
    if scheme.block == PER_ROW and layer.cols > _LONGEST_SEARCHED_ROW:
        return f"its rows are over {_LONGEST_SEARCHED_ROW:,} weights long"
    return "it has an odd number of rows" if layer.linears()[0].rows % scheme.unit.rows else None


def unpacked_shape(weight: Tensor, scheme: Scheme) -> tuple[int, ...]:
    *stack, rows, words = weight.shape
    if scheme.packing and scheme.packing.along_rows:
        return (*stack, 2 * rows, words)
    return (*stack, rows, words * weight.itemsize * 2)


def packed_weight(name: str, dtype: str, layer: Layer, packing: Packing) -> Tensor:
    rows, cols = layer.shape
    in_an_element = 2 * Tensor(name, dtype, ()).itemsize
    return Tensor(name, dtype, (rows // in_an_element, cols) if packing.along_rows else (rows, cols // in_an_element))


def unsupported(subject: str, what: str) -> CkptconvError:
    return refusal(Code.UNSUPPORTED, subject, f"{subject} is {what}, which is not supported", SEE_FORMATS)


def check_is_no_conv1d(module: str, config: ModelConfig) -> None:
    """Tools that swap a `Conv1D` for their own linear store it transposed."""
    if role_of(module, config.family).kind == "conv1d":
        raise unsupported(module, "a quantized Conv1D")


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
        raise refusal(Code.BAD_CONFIG, key, f"`{key}` is {sides!r:.60}", "write it like [128, 128]")
    return Block(*found)


def group_size(settings: Json, key: str) -> int:
    """-1 stands for a whole row."""
    if settings.get(key) == -1:
        return WHOLE
    size = whole_number(settings.get(key))
    if size is None:
        raise refusal(Code.BAD_CONFIG, key, f"`{key}` is {settings.get(key)!r:.60}", "write it like 128")
    return size


def settings_in(folder: Folder, sidecar: str) -> Json:
    return read_json(folder.files[sidecar], limits.CONFIG_BYTES) if sidecar in folder.files else {}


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
    return f"{'int' if scheme.element.is_integer else 'fp'}{scheme.element.bits}"
