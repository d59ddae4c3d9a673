"""NVIDIA ModelOpt's FP8, INT8 and NVFP4. Only NVFP4 is written."""

from __future__ import annotations

from typing import ClassVar

from ckptconv.errors import Code, Fault
from ckptconv.formats.cache_forms import ALGORITHM_KEY, FP8_ALGORITHM, FP8_SCHEME, SCHEME_KEY
from ckptconv.formats.compressed_tensors import describe_group
from ckptconv.formats.dialect import (
    SEE_FORMATS,
    Description,
    Dialect,
    Output,
    Writer,
    code_element,
    config_block,
    evident_block,
    group_size,
    packed_weight,
    settings_in,
    unsupported,
)
from ckptconv.formats.fp8 import SkipList
from ckptconv.formats.fp8_variants import with_shared_scales
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.formats.presenting import Presented
from ckptconv.model.config import ModelConfig, names, section, word
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.schemes import (
    COLUMN_PAIRS,
    DEFAULT_BLOCK,
    E4M3,
    EXPONENT_DTYPES,
    FP4,
    INT8,
    MX_BLOCK,
    NV_BLOCK,
    Activations,
    Block,
    Element,
    Scheme,
    SecondScale,
)
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

_SIDECAR = "hf_quant_config.json"
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}  # engines know the layout by it
_MIXED = "MIXED_PRECISION"
_CLAIMS = {
    **dict.fromkeys(("fp8", "mxfp8", "fp8_per_channel_per_token", "fp8_pb_wo", "fp8_block_scales", "w8a16_fp8"), "fp8"),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), "fp4"),
    "int8_pb_wo": "int8",
}


class ModelOpt(Dialect):
    name = "modelopt"
    sidecars = (_SIDECAR,)
    has_fp8_cache_scales = True
    suffixes: ClassVar[dict[str, Part]] = {
        "weight": "weight",
        "weight_scale": "scale",
        "weight_scale_inv": "scale",
        "scale": "scale",  # on the FP8 layers that it left as they were
        "weight_scale_2": "second_scale",
        "input_scale": "input_scale",
    }

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        self._has_earlier_fp8 = word(self.settings.get("quant_method")) == "fp8"
        self.settings = self.settings | section(settings_in(folder, _SIDECAR), "quantization")
        self._algorithm = word(self.settings.get("quant_algo"))
        self._skipped = SkipList(names(self.settings, "exclude_modules") + names(self.settings, "ignore"))

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        method = word(config.quantization.get("quant_method"))
        return (
            method.startswith("modelopt")
            or "quant_algo" in config.quantization
            or (_SIDECAR in folder.files and not method)
        )

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        """The scales of its blocks have a side of one after each of their own."""
        found = (it for name, it in tensors.items() if len(it.shape) == 4 and name.endswith("weight_scale"))
        grids = {it.name: it._replace(shape=it.shape[::2]) for it in found if it.shape[1::2] == (1, 1)}
        for name, tensor in tensors.items():  # some algorithms keep their scales among the codes
            if tensor.dtype == "U8" and name.endswith(".weight") and f"{name}_scale" not in tensors:
                algorithm = self._algorithm_of(name.removesuffix(".weight"))
                if algorithm and algorithm not in (*_CLAIMS, _MIXED.lower()):
                    raise unsupported(name, f"ModelOpt {algorithm.upper():.40}")
        return Presented(with_shared_scales(tensors) | grids, [])

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        activations: Activations = "static" if "input_scale" in parts else "dynamic"
        is_exponent = scale.dtype in EXPONENT_DTYPES
        second = SecondScale.MULTIPLIES if "second_scale" in parts else None
        if weight.dtype == "U8" and scale.dtype == E4M3.dtype:
            activations = "float" if self._algorithm_of(module).startswith("w4a16") else "static"
            return Scheme(FP4, NV_BLOCK, scale.dtype, False, False, activations, COLUMN_PAIRS, second)
        algorithm = self._algorithm_of(module)
        if weight.dtype == "I8" and algorithm == "int8_pb_wo":
            size = group_size(self.settings | self._entry_of(module), "group_size")
            return Scheme(INT8, Block(1, size), scale.dtype, activations="float")
        if weight.dtype in ("U8", "I8"):
            raise unsupported(weight.name, f"ModelOpt {algorithm.upper()}")
        if scale.name.endswith(".scale"):
            block = config_block(self.settings, "weight_block_size") or DEFAULT_BLOCK
        else:
            block = MX_BLOCK if is_exponent else evident_block(weight, scale) or DEFAULT_BLOCK
        activations = "float" if algorithm == "w8a16_fp8" else activations
        return Scheme(
            code_element(weight), block, scale.dtype, is_exponent, activations=activations, second_scale=second
        )

    def claim(self, module: str) -> str | None:
        if self._has_earlier_fp8 and not self._entry_of(module):
            return None
        return "float" if module in self._skipped else _CLAIMS.get(self._algorithm_of(module))

    def _entry_of(self, module: str) -> Json:
        layers, expert = section(self.settings, "quantized_layers"), expert_of(module)
        return section(layers, module) or section(layers, expert.parent if expert else fused_name(module))

    def _algorithm_of(self, module: str) -> str:
        return word(self._entry_of(module).get("quant_algo")) or self._algorithm

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        found = [name for name in tensors if name.endswith("pre_quant_scale")][:1]
        return [
            Fault(Code.UNSUPPORTED, name, f"{name} scales inputs at run time, which is not supported", SEE_FORMATS)
            for name in found
        ]


def _algorithm(scheme: Scheme) -> str:
    return "NVFP4" if scheme.is_static else "W4A16_NVFP4"


class ModelOptWriter(Writer):
    """It has block FP8 and MXFP8 too, but engines look for their scales under different names."""

    dialect = ModelOpt

    def as_stored(self, scheme: Scheme) -> Scheme:
        return scheme._replace(second_scale=SecondScale.MULTIPLIES)

    def parts(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Parts:
        name = layer.name
        parts: dict[Part, Tensor] = {
            "weight": packed_weight(f"{name}.weight", "U8", layer, COLUMN_PAIRS),
            "scale": Tensor(f"{name}.weight_scale", scheme.scale_dtype, layer.grid_shape(scheme.block)),
            "second_scale": Tensor(f"{name}.weight_scale_2", "F32", ()),
        }
        if scheme.is_static:
            parts["input_scale"] = Tensor(f"{name}.input_scale", "F32", ())
        return parts

    def cache_scale(self, attention: str, key_leaf: str, side: str) -> Tensor:
        """It lies under `k_proj` or `v_proj`, even in latent attention, which has neither."""
        is_under_a_linear = key_leaf in ("k_proj", "kv_b_proj") and attention.endswith((".self_attn", ".mixer"))
        return super().cache_scale(f"{attention}.{side}_proj" if is_under_a_linear else attention, key_leaf, side)

    def describe(self, output: Output) -> Description:
        members: dict[Scheme, dict[str, None]] = {}
        for layer in output.layers:
            assert layer.scheme
            members.setdefault(layer.scheme, {})[_listed_name(layer.name)] = None
        own = list(dict.fromkeys(map(_listed_name, output.unquantized)))
        skipped = own + output.aliases.of(own)
        (first, *others), groups = members, dict[str, Json]()
        common: Json = {"quant_algo": _MIXED if others else _algorithm(first), "group_size": NV_BLOCK.cols}
        for scheme, modules in members.items():
            targets = [*modules, *output.aliases.of(list(modules))] if others else ["Linear"]
            groups[f"group_{len(groups)}"] = describe_group(scheme, targets)
            if others:
                entry = {"quant_algo": _algorithm(scheme), "group_size": scheme.block.cols}
                common.setdefault("quantized_layers", {}).update(dict.fromkeys(targets, entry))
        settings = {"quant_method": self.dialect.name, **common, "ignore": skipped, "config_groups": groups}
        settings |= {SCHEME_KEY: FP8_SCHEME} if output.has_cache_scales else {}
        sidecar = common | {
            ALGORITHM_KEY: FP8_ALGORITHM if output.has_cache_scales else None,
            "exclude_modules": skipped,
        }
        return Description(
            settings | {"producer": _PRODUCER}, {_SIDECAR: {"producer": _PRODUCER, "quantization": sidecar}}
        )


def _listed_name(module: str) -> str:
    expert = expert_of(module)
    return expert.parent if expert else module
