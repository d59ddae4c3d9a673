"""`quant_method: fp8` and `mxfp8`, as DeepSeek, Qwen, GLM, MiniMax and Mistral release them."""

from __future__ import annotations

import fnmatch
import re
from functools import cached_property
from typing import ClassVar

from ckptconv.errors import Code, Fault, show_shape
from ckptconv.formats.cache_forms import ALGORITHM_KEY, FP8_ALGORITHM
from ckptconv.formats.dialect import (
    Description,
    Dialect,
    Output,
    Writer,
    code_element,
    config_block,
    evident_block,
    unsupported,
    weight_name,
)
from ckptconv.formats.fp8_variants import scales_blocked_by_head, with_shared_scales, without_comfy_markers
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.formats.presenting import Presented
from ckptconv.model.config import ModelConfig, names, word
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import role_of
from ckptconv.schemes import (
    COLUMN_PAIRS,
    DEFAULT_BLOCK,
    E4M3,
    EXPONENT_DTYPES,
    FLOATS,
    FP4,
    INT8,
    MX_BLOCK,
    PER_ROW,
    PER_TENSOR,
    Block,
    Element,
    Scheme,
)
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

SKIP_KEYS = ("modules_to_not_convert", "ignored_layers")


class SkipList:
    """Matches as the most generous engine does: any run of whole dotted components, or a glob."""

    def __init__(self, entries: list[str]) -> None:
        self._literal = {entry.removeprefix("model.") for entry in entries}
        globs = [fnmatch.translate(e + tail) for e in entries if "*" in e and e[:3] != "re:" for tail in ("", ".*")]
        self._glob = re.compile("|".join(globs)) if globs else None
        self._lengths = {entry.count(".") + 1 for entry in self._literal}

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[at : at + size]) for size in self._lengths for at in range(len(words) - size + 1))
        return not self._literal.isdisjoint(runs) or bool(self._glob and self._glob.match(module))


class Fp8(Dialect):
    name = "fp8"
    has_fp8_linears = has_fp8_cache_scales = True
    suffixes: ClassVar[dict[str, Part]] = {
        "weight": "weight",
        "weight_scale_inv": "scale",  # a multiplier, despite its name
        "weight_scale": "scale",
        "scale": "scale",
        "qscale_weight": "scale",
        "scale_weight": "scale",
        "input_scale": "input_scale",
        "scale_input": "input_scale",
        "activation_scale": "input_scale",
        "qscale_act": "input_scale",
    }

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        is_mx = word(self.settings.get("quant_method")) == "mxfp8"
        self.block = config_block(self.settings, "weight_block_size") or (MX_BLOCK if is_mx else None)
        self._power_of_two = word(self.settings.get("scale_fmt")) == "ue8m0"
        self._static = word(self.settings.get("activation_scheme")) == "static"
        self._own_blocks: dict[str, Block] = {}  # by the name of a scale

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")) in (
            "fp8",
            "mxfp8",
            "fbgemm_fp8",
            "w8a8_fp8",
            "deepseek_v4_fp8",
        )

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        shown = with_shared_scales(tensors)
        if found := list(scales_blocked_by_head(shown, self.config, self.block or DEFAULT_BLOCK)):
            self._own_blocks = {scale.name: block for scale, block in found}
            shown = shown | {scale.name: scale for scale, _ in found}
        return Presented(shown, [])

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        is_exponent = scale.dtype in EXPONENT_DTYPES
        if weight.dtype in ("I8", "U8"):  # DeepSeek V4's experts: two e2m1 codes to a byte
            if not is_exponent:
                raise unsupported(weight.name, f"{weight.dtype} with no config that says how to read it")
            return Scheme(FP4, MX_BLOCK, scale.dtype, power_of_two=True, packing=COLUMN_PAIRS, input_element=E4M3)
        evident = evident_block(weight, scale)
        is_scalar = evident == PER_TENSOR and len(scale.shape) < len(weight.shape)
        block = PER_TENSOR if is_scalar else self.block or evident or DEFAULT_BLOCK
        if scale.shape[:1] == weight.shape[:1] and role_of(module, self.config.family).kind == "embedding":
            block = evident or Block(1, block.cols)  # a table is looked up by rows, so each has its own scales
        block = self._own_blocks.get(scale.name, block)
        static = self._static or "input_scale" in parts
        element = code_element(weight)
        return Scheme(
            element, block, scale.dtype, self._power_of_two or is_exponent, False, "static" if static else "dynamic"
        )

    @cached_property
    def _skipped(self) -> SkipList:
        return SkipList([entry for key in SKIP_KEYS for entry in names(self.settings, key)])

    def claim(self, module: str) -> str | None:
        if module in self._skipped:
            return "float"
        expert_dtype = word(self.settings.get("expert_dtype") or self.config.raw.get("expert_dtype"))
        return "fp4" if expert_dtype == "fp4" and expert_of(module) else "fp8"

    def bears_out(self, claimed: str, actual: str) -> bool:
        """Not every config with FP4 experts has an `expert_dtype`."""
        return claimed == actual or (claimed, actual) == ("fp8", "fp4")

    def lint(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> list[Fault]:
        faults = []
        if self.settings and word(self.settings.get("quant_method")) == "fp8":
            if word(self.settings.get("activation_scheme")) not in ("static", "dynamic"):
                message = "quantization_config has no `activation_scheme`, which engines require"
                faults.append(Fault(Code.CONFIG_MISMATCH, "config.json", message, 'add "activation_scheme": "dynamic"'))
            elif self._static and self.block:
                message = "quantization_config has static activations with blocks, which engines refuse"
                faults.append(Fault(Code.CONFIG_MISMATCH, "config.json", message, 'set "activation_scheme": "dynamic"'))
            for layer in layers.values():
                is_other = (
                    layer.scheme and not layer.scheme.packing and layer.scheme.block != (self.block or PER_TENSOR)
                )
                # An FP8 embedding is scaled per tensor or by rows, whatever the block.
                if is_other and role_of(layer.name, self.config.family).kind != "embedding":
                    scale = layer.parts["scale"]
                    if scale.name in self._own_blocks:
                        continue
                    claimed = f"{self.block} blocks" if self.block else "no `weight_block_size`"
                    message = f"{scale.name} is {show_shape(scale.shape)}, but the config has {claimed}"
                    faults.append(Fault(Code.CONFIG_MISMATCH, scale.name, message, "set `weight_block_size` to match"))
        return faults


class Undeclared(Fp8):
    """No quantization in the config. FP8 weights with scales beside them are still read."""

    name = "none"
    has_fp8_linears = has_fp8_cache_scales = False

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return not config.quantization

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        return without_comfy_markers(super().presented(tensors).tensors)

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        is_by_rows = scale.name.endswith(".weight_scale") and scale.shape == (*weight.shape[:-1], 1)
        # Some engines are told of this format on their command line. Half the hidden size would mean packed codes.
        hidden = self.config.hidden_size
        is_unpacked = not hidden or weight.shape[-1] * 2 != hidden or weight.shape[-2] == hidden or "_b_proj" in module
        if weight.dtype == INT8.dtype and scale.dtype in FLOATS and is_by_rows and is_unpacked and self.config.exists:
            return Scheme(INT8, PER_ROW, scale.dtype)
        return super().scheme(module, parts)

    def claim(self, module: str) -> str | None:
        return "float"


class Fp8Writer(Writer):
    dialect: ClassVar[type[Dialect]] = Fp8
    stacks_experts = keeps_own_stacks = True
    mixes_schemes = False

    def parts(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Parts:
        # DeepSeek V4 has no `model.` prefix, and its loaders want `.scale`.
        native = layer.name.startswith(("layers.", "mtp.")) and (".attn." in layer.name or ".ffn." in layer.name)
        scale = weight_name(layer, "scale" if native and len(layer.shape) == 2 else "weight_scale_inv")
        return {
            "weight": Tensor(weight_name(layer), scheme.element.dtype, layer.oriented(*layer.shape[-2:])),
            "scale": Tensor(scale, "F32", layer.grid_shape(scheme.block)),
        }

    def describe(self, output: Output) -> Description:
        scheme = output.layers[0].scheme
        assert scheme
        settings: Json = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": list(scheme.block),
        }
        if scheme.power_of_two:
            settings["scale_fmt"] = "ue8m0"
        if grid := next(filter(None, (layer.expert_grid for layer in output.layers)), None):
            settings["expert_grid"] = grid
        return Description(settings | cache_settings(output) | skip_lists(output), {})


def cache_settings(output: Output) -> Json:
    return {ALGORITHM_KEY: FP8_ALGORITHM} if output.has_cache_scales else {}


def skip_lists(output: Output) -> Json:
    # Loaders differ in how they mark a regex, and each takes the others' for names that match nothing.
    skipped = output.unquantized + output.aliases.of(output.unquantized) + output.aliases.head_patterns()
    for module in output.unquantized:
        if module.endswith(".experts"):  # a loader may ask about the block that holds the experts
            skipped.append(f"re:{re.escape(module.removesuffix('.experts'))}$")
    return dict.fromkeys(SKIP_KEYS, skipped)
