"""Calibrated rounding by llm-compressor and AutoRound. This runs in the peers' own Python.

Arguments: the method, the format, the source, the output, and a JSON file of the sequences' tokens.
"""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP = 32
OBSERVERS = {"mse": "mse", "minmax": "memoryless_minmax"}  # by default, it searches with an importance matrix
IGNORED = ["lm_head", r"re:.*\.(gate|router(\.layer)?)$"]


def llm_compressor(model, tokenizer, sequences, output, target, steps):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins memory, which fails without a GPU
    scheme = preset_name_to_scheme({"int4": "W4A16", "nvfp4a16": "NVFP4A16"}[target], ["Linear"])
    changes = {"group_size": GROUP} if target == "int4" else {}
    if observer := OBSERVERS.get(steps[-1]):
        changes["observer"] = observer
    scheme.weights = scheme.weights.model_copy(update=changes)
    recipe = [*([AWQModifier()] if "awq" in steps else []), GPTQModifier(config_groups={"all": scheme}, ignore=IGNORED)]
    dataset = Dataset.from_dict({"input_ids": sequences, "attention_mask": [[1] * len(it) for it in sequences]})
    sizes = {"num_calibration_samples": len(sequences), "max_seq_length": len(sequences[0])}
    # As in ckptconv, an expert gets the tokens that are routed to it.
    options = {"moe_calibrate_all_experts": False, **sizes}
    oneshot(model=model, processor=tokenizer, dataset=dataset, recipe=recipe, output_dir=output, **options)


def auto_round(model, tokenizer, sequences, output):
    from auto_round import AutoRound

    samples = {"dataset": [torch.tensor([it]) for it in sequences], "nsamples": len(sequences)}
    options = {"group_size": GROUP, "seqlen": len(sequences[0]), "device_map": "cpu"}
    rounder = AutoRound(
        model, scheme="W4A16", tokenizer=tokenizer, amp=model.dtype != torch.float32, **samples, **options
    )
    rounder.quantize_and_save(output, format="llm_compressor")


def main():
    method, target, source, output, tokens = sys.argv[1:]
    # Without BF16 instructions, a product in BF16 is seven times slower than one in float32.
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype=dtype), AutoTokenizer.from_pretrained(source)
    sequences = json.loads(Path(tokens).read_text())
    if method == "autoround":
        auto_round(model, tokenizer, sequences, output)
    else:
        llm_compressor(model, tokenizer, sequences, output, target, method.split("+"))


if __name__ == "__main__":
    main()
