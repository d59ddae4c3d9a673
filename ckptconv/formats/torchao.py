"""torchao's FP8, as it flattens its tensors for safetensors. It is only read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from ckptconv.formats.dialect import Dialect, code_element, evident_block, unsupported
from ckptconv.formats.layer import Part, Parts
from ckptconv.formats.presenting import Members, Presented, replacing
from ckptconv.model.config import ModelConfig, word
from ckptconv.schemes import DEFAULT_BLOCK, FLOATS, FP8, Activations, Scheme
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor


class TorchAo(Dialect):
    name = "torchao"
    suffixes: ClassVar[dict[str, Part]] = {"weight": "weight", "_weight_scale": "scale"}

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")) == cls.name

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        others = (name for name in tensors if "._weight_" in name or name.endswith("_qdata"))
        if unknown := next((name for name in others if not name.endswith(("._weight_qdata", "._weight_scale"))), None):
            raise unsupported(unknown, "a part of another torchao scheme than FP8 linears")
        return replacing(tensors, ("._weight_qdata", "._weight_scale"), _linear)

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        activations: Activations = "float" if "WeightOnly" in str(self.settings.get("quant_type")) else "dynamic"
        return Scheme(
            code_element(weight), evident_block(weight, scale) or DEFAULT_BLOCK, scale.dtype, activations=activations
        )


def _linear(members: Members) -> Iterator[Tensor]:
    codes, scale = members["._weight_qdata"], members["._weight_scale"]
    if codes.dtype not in FP8 or scale.dtype not in FLOATS:  # its other scales may be stored in tiles
        raise unsupported(codes.name, f"torchao's {codes.dtype} with {scale.dtype} scales")
    yield codes._replace(name=f"{members.module}.weight")
    yield scale
