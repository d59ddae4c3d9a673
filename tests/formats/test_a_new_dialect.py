"""A dialect needs no more than `docs/architecture.md` says."""

from typing import ClassVar

import build
import pytest
import torch
from build import P, read, write
from oracle import assert_same_bits

from ckptconv import convert, verify
from ckptconv.formats import catalog
from ckptconv.formats.dialect import Description, Dialect, Writer
from ckptconv.schemes import INT8, PER_ROW, Scheme
from ckptconv.storage.headers import Tensor


class Toy(Dialect):
    name = "toy"
    suffixes: ClassVar = {"codes": "weight", "step": "scale"}

    @classmethod
    def is_used_by(cls, config, folder):
        return config.quantization.get("quant_method") == cls.name

    def scheme(self, module, parts):
        return Scheme(INT8, PER_ROW, parts["scale"].dtype)

    def claim(self, module):
        return "float" if module in self.settings["float_layers"] else "int8"


class ToyWriter(Writer):
    dialect = Toy

    def parts(self, layer, scheme, model_dtype):
        return {
            "weight": Tensor(f"{layer.name}.codes", "I8", layer.shape),
            "scale": Tensor(f"{layer.name}.step", "F32", layer.grid_shape(scheme.block)),
        }

    def describe(self, output):
        return Description({"quant_method": "toy", "float_layers": output.unquantized}, sidecars={})


@pytest.fixture(autouse=True)
def in_the_catalog(monkeypatch):
    monkeypatch.setattr(catalog, "DIALECTS", (Toy, *catalog.DIALECTS))
    monkeypatch.setitem(catalog.WRITERS, "toy", ToyWriter())
    monkeypatch.setitem(catalog.FORMATS, "toy8", catalog.Format(Scheme(INT8, PER_ROW), (Toy,)))


def test_it_is_written_verified_and_read_back(source, out, tmp_path):
    convert(write(source, *build.model(layers=1)), out, "toy8")
    assert verify(out, against=source).findings == []
    convert(out, tmp_path / "back", "bf16")
    stored, back = read(out), read(tmp_path / "back")
    assert back.keys() == read(source).keys()
    assert_same_bits(back[f"{P}.weight"], (stored[f"{P}.codes"] * stored[f"{P}.step"]).to(torch.bfloat16))
