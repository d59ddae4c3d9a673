"""Ascend's ModelSlim. Both of its generations are read; the current one is written."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import ClassVar

import numpy as np

from ckptconv.errors import Code, Fault, refusal
from ckptconv.formats.dialect import (
    CONVERT_AGAIN,
    Description,
    Dialect,
    InputScale,
    Output,
    Writer,
    kind_of,
    packed_weight,
    unsupported,
)
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.kernels.interface import HostArray
from ckptconv.model.config import ModelConfig, section
from ckptconv.model.groups import expert_of
from ckptconv.model.projections import Cut, projection_of
from ckptconv.model.roles import is_in_tower
from ckptconv.schemes import (
    BF16,
    COLUMN_PAIRS,
    E4M3,
    F16,
    FP4,
    INT4,
    INT8,
    MX_BLOCK,
    PER_ROW,
    ROW_PAIRS,
    Element,
    Scheme,
)
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json, read_json

DESCRIPTION = "quant_model_description.json"
ROTATION_FILE = "optional/quarot.safetensors"
MTP_ROTATION = "rot.weight"

_MXFP4 = Scheme(FP4, MX_BLOCK, "U8", power_of_two=True, packing=COLUMN_PAIRS)
# In the order of precedence for `model_quant_type`.
TYPES = {
    "W4A8_DYNAMIC": Scheme(INT4, PER_ROW, packing=ROW_PAIRS, input_element=INT8),
    "W8A16": Scheme(INT8, PER_ROW, activations="float"),
    "W8A8_DYNAMIC": Scheme(INT8, PER_ROW),
    "W8A8_MIX": Scheme(INT8, PER_ROW, activations="mix"),
    "W8A8": Scheme(INT8, PER_ROW, activations="static"),
    "W8A8_MXFP8": Scheme(E4M3, MX_BLOCK, "U8", power_of_two=True),
    "W4A8_MXFP": _MXFP4._replace(input_element=E4M3),
    "W4A4_MXFP4": _MXFP4,
}
_WEIGHT_DTYPES = {INT4: "I8", FP4: "U8"}
BIAS_SLICES, INPUT_SHIFT = 16, 8  # W4A8's kernel takes that much off its inputs, and `scale_bias` puts it back
_SUFFIXES: dict[str, Part] = {
    "weight": "weight",
    "weight_scale": "scale",
    "weight_offset": "zero_point",
    "input_scale": "input_scale",
    "input_offset": "input_zero_point",
    "deq_scale": "deq_scale",
    "quant_bias": "quant_bias",
    "scale_bias": "scale_bias",
}
_SUFFIX_OF = {part: suffix for suffix, part in _SUFFIXES.items()}
_RUN_TIME = re.compile(r"\.(?:div\.mul_scale|heads_rotation|kronecker_rotation_[mn]|weight_(?:scale|offset)_second)$")
_NORM_BIAS = re.compile(r"(?:(?:input|post_attention)_layernorm|^model\.norm)\.(?:module\.)?bias$")
_MARKER_KEYS = {"quant_method", "model_quant_type"}
_FROM_THE_ORIGINAL = "convert the float model that this one was made from"
HARDWARE_DROPS = 0x1FFF  # the bits of an I64 deq_scale that the NPU ignores


def type_of(scheme: Scheme) -> str:
    kind = scheme.element, scheme.activations, scheme.input_element
    return next(
        name for name, known in TYPES.items() if (known.element, known.activations, known.input_element) == kind
    )


def _weight_dtype(scheme: Scheme) -> str:
    return _WEIGHT_DTYPES.get(scheme.element, scheme.element.dtype)


def _has_mx(kinds: Iterable[str]) -> bool:
    return any(TYPES[kind].block == MX_BLOCK for kind in TYPES.keys() & kinds)


def bias_slices(module: str) -> int:
    """A layer whose columns are split among ranks has a `scale_bias` for each share."""
    return BIAS_SLICES if projection_of(module).cut is Cut.COLUMNS else 1


def _deq_scale_dtype(module: str, model_dtype: Element) -> str:
    return "F32" if model_dtype == BF16 or expert_of(module) else "I64"


def _needed_parts(module: str, scheme: Scheme) -> list[Part]:
    if not scheme.element.is_integer:
        return ["scale"]
    dynamic: list[Part] = [] if scheme.activations == "static" else ["scale", "zero_point"]
    if not scheme.is_static:
        return [*dynamic, "scale_bias"] if scheme.packing else dynamic
    # Fused experts have a slot for only these two, and fail on any other.
    static: list[Part] = ["input_zero_point", "deq_scale"]
    return dynamic + static + ([] if dynamic and expert_of(module) else ["input_scale", "quant_bias"])


class ModelSlim(Dialect):
    name = "modelslim"
    suffixes = _SUFFIXES
    shard_stems = ("quant_model_weights", "quant_model_weight")
    sidecars = (DESCRIPTION,)
    run_time_tensors: ClassVar[dict[str, str]] = {MTP_ROTATION: "rotates the MTP layer's input"}
    is_for_npu = lists_every_module = rounds_scales_down = True

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        self._file = min(self._descriptions(folder), key=len)
        self._has_foreign_index = "model.safetensors.index.json" in folder.files
        self.settings = read_json(folder.files[self._file])
        if "quarot" in section(self.settings, "metadata"):
            self.rotation = "online"
        elif "quarot" in section(self.settings, "optional") or self.settings.get("is_rot_used"):
            self.rotation = "offline"

    @staticmethod
    def _descriptions(folder: Folder) -> list[str]:
        return [name for name in folder.files if name.startswith("quant_model_description") and name.endswith(".json")]

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        has_own_shards = any(name.startswith(cls.shard_stems) for name in folder.files)
        return bool(cls._descriptions(folder)) and (has_own_shards or not config.quantization)

    def _type(self, tensor: str) -> str | None:
        entry = self.settings.get(tensor)
        return entry.strip().upper() if isinstance(entry, str) else None

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, kind = parts["weight"], self._type(f"{module}.weight")
        if kind in (None, "FLOAT") or (kind in TYPES and weight.dtype != _weight_dtype(TYPES[kind])):
            message = f"{weight.name} is {weight.dtype}, but {self._file} lists it as {kind or 'nothing'}"
            raise refusal(Code.DESCRIPTION_MISMATCH, weight.name, message, "give it its type in the description")
        if kind not in TYPES:
            raise unsupported(weight.name, f"of ModelSlim type {kind}")
        scheme, scale = TYPES[kind], parts.get("scale")
        if scheme.block == PER_ROW and scale and len(scale.shape) == 2 and scale.shape[1] > 1:
            raise unsupported(weight.name, "quantized per group")
        return scheme._replace(scale_dtype=scale.dtype if scale else "F32", zero_point="zero_point" in parts)

    def claim(self, module: str) -> str | None:
        kind = self._type(f"{module}.weight")
        return "float" if kind == "FLOAT" else kind_of(TYPES[kind]) if kind in TYPES else None

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        faults = []
        run_time = [name for name in tensors if _RUN_TIME.search(name)]
        if run_time or self.rotation == "online":
            subject = run_time[0] if run_time else "metadata.quarot"
            message = f"{subject} is applied at run time, and the weights are wrong without it"
            faults.append(Fault(Code.UNSUPPORTED, subject, message, _FROM_THE_ORIGINAL))
        has_rms_norms = "rms_norm_eps" in self.config.text and not self.config.family.has_layer_norms
        if has_rms_norms and (biases := [it for it in tensors if _NORM_BIAS.search(it) and not is_in_tower(it)]):
            message = (
                f"{biases[0]} and {len(biases) - 1} more norm biases come from shifted "
                "smoothing; RMSNorm has no bias, and they do not fold away exactly"
            )
            faults.append(Fault(Code.UNSUPPORTED, biases[0], message, _FROM_THE_ORIGINAL))
        return faults

    def lint(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> list[Fault]:
        expected = dict.fromkeys(tensors, "")
        faults = []
        for layer in layers.values():
            if layer.scheme:
                expected |= {part.name: type_of(layer.scheme) for part in layer.parts.values()}
                for part in _needed_parts(layer.name, layer.scheme):
                    if part not in layer.parts:
                        name = f"{layer.name}.{_SUFFIX_OF[part]}"
                        message = f"{name} is missing, and the loader would use uninitialized memory for it"
                        faults.append(Fault(Code.MISSING_PART, name, message, CONVERT_AGAIN))
        for name, kind in expected.items():
            if self._type(name) is None and not _RUN_TIME.search(name):
                message = f"{name} has no entry in {self._file}"
                faults.append(Fault(Code.DESCRIPTION_MISMATCH, name, message, f'add "{name}": "{kind or "FLOAT"}"'))
            elif kind and self._type(name) != kind:
                message = f"{name} is listed as {self._type(name)}, but its weight as {kind}"
                faults.append(Fault(Code.DESCRIPTION_MISMATCH, name, message, "give a linear's tensors one type"))
        for name in self.settings:
            if name.endswith(".weight") and name not in tensors and not self._is_only_looked_up(name, tensors):
                message = f"{self._file} lists {name}, which no shard holds"
                faults.append(Fault(Code.MISSING_TENSOR, name, message, CONVERT_AGAIN))
        problems = self._loader_problems(tensors, has_mx=_has_mx(expected.values()))
        return faults + [Fault(Code.CONFIG_MISMATCH, self._file, text, "remove or correct it") for text in problems]

    def lint_layer(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Iterator[Fault]:
        deq_scale, wanted = layer.parts.get("deq_scale"), _deq_scale_dtype(layer.name, model_dtype)
        if deq_scale and deq_scale.dtype != wanted:
            message = f"{deq_scale.name} is {deq_scale.dtype}, but a {model_dtype.name} model needs {wanted}"
            hint = "serve it in the dtype that it was made for, and set that in config.json"
            yield Fault(Code.DEQ_SCALE_DTYPE, deq_scale.name, message, hint)
        if scheme.activations in ("dynamic", "mix") and scheme.scale_dtype == F16.dtype:
            name = layer.parts["scale"].name
            message = f"{name} is F16, which the NPU's matmul can reject"
            yield Fault(Code.F16_SCALE, name, message, "convert it to its own format again, which writes F32")

    def _is_only_looked_up(self, name: str, tensors: Collection[str]) -> bool:
        """The loader asks about a tied head, and about stacked experts one by one."""
        module = name.removesuffix(".weight")
        if expert := expert_of(module):
            return self._type(name) == "FLOAT" and f"{expert.parent}.0.{expert.leaf}.weight" not in tensors
        return module in ("lm_head", *self.config.family.tied_heads)

    def _loader_problems(self, tensors: dict[str, Tensor], *, has_mx: bool) -> Iterator[str]:
        declared = self.config.quantization
        if declared and not (declared.get("quant_method") == "ascend" and declared.keys() <= _MARKER_KEYS):
            yield "config.json has a quantization_config, which the loader would use instead"
        shards = {tensor.file.label for tensor in tensors.values() if tensor.file}
        if self._has_foreign_index and any(self.shard_stems[1] in shard for shard in shards):
            yield "model.safetensors.index.json is a leftover that hides the shards from the loader"
        if self._file != DESCRIPTION:
            yield f"the description is named {self._file}, and the loader looks only for {DESCRIPTION}"
        if has_mx and self.settings.get("group_size") == 0:
            yield "`group_size` is 0 beside MX layers"


class ModelSlimWriter(Writer):
    dialect = ModelSlim
    model_dtypes = (BF16, F16)
    splits_float_experts = asymmetric_inputs = stores_tied_head = True
    bias_dtype = "F32"

    def objection(self, layer: Layer, scheme: Scheme) -> str | None:
        if scheme.element == INT4 and layer.cols % (slices := bias_slices(layer.linears()[0].name)):
            return f"its {layer.cols} columns are not a multiple of {slices}"
        return super().objection(layer, scheme)

    def scale_dtype(self, scheme: Scheme, source: Scheme) -> str:
        return scheme.scale_dtype if scheme.power_of_two else "F32"

    def parts(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Parts:
        rows, grid = layer.rows, layer.grid_shape(scheme.block)
        layouts: dict[Part, tuple[str, tuple[int, ...]]] = {
            "weight": (scheme.element.dtype, layer.shape),
            "scale": ("U8" if scheme.power_of_two else "F32", grid),
            "zero_point": ("F32", grid),
            "input_scale": ("F32", (1,)),
            "input_zero_point": ("F32", (1,)),
            "deq_scale": (_deq_scale_dtype(layer.name, model_dtype), (rows,)),
            "quant_bias": ("I32", (rows,)),
            "scale_bias": ("F32", (rows, bias_slices(layer.name))),
        }
        if scheme.packing:
            packed = packed_weight(layer.name, _weight_dtype(scheme), layer, scheme.packing)
            layouts["weight"] = packed.dtype, packed.shape
        wanted: list[Part] = ["weight", *_needed_parts(layer.name, scheme)]
        return {part: Tensor(f"{layer.name}.{_SUFFIX_OF[part]}", *layouts[part]) for part in wanted}

    def derive(
        self, layer: Layer, scales: HostArray, row_sums: HostArray, bias: HostArray, inputs: InputScale | None
    ) -> dict[Part, HostArray]:
        derived: dict[Part, HostArray] = {"zero_point": np.zeros_like(scales)}
        if "scale_bias" in layer.parts:
            sums = row_sums.reshape(len(scales), -1).astype(np.float32)
            with np.errstate(all="ignore"):
                derived["scale_bias"] = INPUT_SHIFT * scales[:, None] * sums
            if not np.isfinite(derived["scale_bias"]).all():
                message = f"{layer.name}.scale_bias overflows float32"
                raise refusal(Code.OVERFLOW, layer.name, message, "its weights are damaged: get a sound copy")
        if inputs is None:
            return derived
        derived["deq_scale"] = deq_scale = scales * np.float32(inputs.scale)
        if layer.parts["deq_scale"].dtype == "I64":
            bits = (deq_scale.view(np.int32) + HARDWARE_DROPS // 2) & ~HARDWARE_DROPS
            deq_scale, derived["deq_scale"] = bits.view(np.float32), bits.astype(np.int64)
        with np.errstate(all="ignore"):
            quant_bias = np.rint(bias.astype(np.float64) / deq_scale) - inputs.zero_point * row_sums.astype(np.float64)
        if not (np.abs(quant_bias) < 2**31).all():
            message = f"{layer.name}.quant_bias does not fit 32 bits: a row is too small beside its bias"
            raise refusal(Code.OVERFLOW, layer.name, message, f"pass --rule '{layer.name}=ascend-w8a8-dynamic'")
        return derived | {"quant_bias": quant_bias.astype(np.int32)}

    def describe(self, output: Output) -> Description:
        entries = {tensor.name: "FLOAT" for tensor in output.tensors}
        for layer in output.layers:
            assert layer.scheme
            entries |= {part.name: type_of(layer.scheme) for part in layer.parts.values()}
        for module in output.unquantized:  # the loader looks up a tied head, and stacked experts one by one
            if not module.endswith(".experts"):
                entries.setdefault(f"{module}.weight", "FLOAT")
        used = set(entries.values())
        description: Json = {
            "version": "1.0.0",
            "model_quant_type": [kind for kind in TYPES if kind in used][-1],
            "metadata": {},
            "group_size": MX_BLOCK.cols if _has_mx(used) else 0,
            "optional": section(output.source.settings, "optional") if isinstance(output.source, ModelSlim) else {},
        }
        if MTP_ROTATION in entries:
            description["is_rot_used"] = True
        return Description(None, {DESCRIPTION: entries | description})
