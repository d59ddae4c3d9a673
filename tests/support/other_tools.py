"""Run as a program, in the tools' own Python: one of them quantizes a model and saves it.

Arguments: the tool, its setting, the source and the output. Beside the output goes what the tool itself makes of it.
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = torch.arange(64)[None]


def load(source, **options):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **options)


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def bitsandbytes(setting, source, out):
    from bitsandbytes import functional
    from transformers import BitsAndBytesConfig

    kind, _, nested = setting.partition("-")
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": bool(nested)}
    four |= {"bnb_4bit_quant_storage": torch.bfloat16 if nested else torch.uint8}
    settings = BitsAndBytesConfig(**({"load_in_8bit": True} if kind == "int8" else four))
    model = load(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(out)
    if kind == "int8":
        return {
            n: functional.int8_vectorwise_dequant(it.weight.data, it.weight.SCB) for n, it in linears(model).items()
        }
    return {n: functional.dequantize_4bit(it.weight.data, it.weight.quant_state) for n, it in linears(model).items()}


def torchao(setting, source, out):
    from torchao import quantization
    from transformers import TorchAoConfig

    granularity = {"row": quantization.PerRow(), "tensor": quantization.PerTensor()}[setting]
    settings = TorchAoConfig(quantization.Float8WeightOnlyConfig(granularity=granularity))
    model = load(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(out)
    return {name: it.weight.dequantize() for name, it in linears(model).items()}


def auto_round(setting, source, out):
    from auto_round import AutoRound

    layout, bits, symmetry = setting.split("-")
    model, options = load(source), {"bits": int(bits), "sym": symmetry == "symmetric", "group_size": 32, "iters": 0}
    rounder = AutoRound(
        model, tokenizer=AutoTokenizer.from_pretrained(source), disable_opt_rtn=True, device_map="cpu", **options
    )
    rounded = {name: it.weight.clone() for name, it in linears(rounder.quantize()[0]).items()}
    rounder.save_quantized(out, format=layout)
    return rounded


def llm_compressor(setting, source, out):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    oneshot(
        model=load(source),
        recipe=QuantizationModifier(targets="Linear", scheme=setting, ignore=["lm_head"]),
        output_dir=out,
    )
    decoded = load(out, quantization_config=CompressedTensorsConfig(run_compressed=False))
    decoded(TOKENS)
    return {name: it.weight for name, it in linears(decoded).items()}


def quark(setting, source, out):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config(scheme=setting))
    model = quantizer.quantize_model(load(source), torch.utils.data.DataLoader(TOKENS))
    rounded = {name: it.weight_quantizer(it.weight).clone() for name, it in linears(model).items()}
    export_safetensors(quantizer.freeze(model), out)
    return rounded


def modelopt(setting, source, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = mtq.quantize(load(source), getattr(mtq, setting), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=out)
    return {}  # its own rounding needs a GPU


if __name__ == "__main__":
    tool, settings, source, folder = sys.argv[1:]
    for setting in settings.split(","):
        weights = globals()[tool](setting, source, f"{folder}/{setting}")
        tensors = {f"{name}.weight": it.detach().float().contiguous() for name, it in weights.items()}
        save_file(tensors, f"{folder}/{setting}.safetensors")
