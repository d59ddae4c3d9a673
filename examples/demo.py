"""Take a small real model to FP8 and back, and to 4 bits, and let transformers talk with the results."""

import subprocess
import sys
import tempfile

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer


def ckptconv(*arguments: str) -> None:
    print("\n$ ckptconv", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "ckptconv", *arguments], check=True)


def ask(checkpoint: str) -> None:
    question = "What is the capital of France?"
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = AutoModelForCausalLM.from_pretrained(checkpoint).generate(**prompt, max_new_tokens=16, do_sample=False)
    print(f"\n{question}\n{tokenizer.decode(tokens[0, prompt['input_ids'].shape[1] :], skip_special_tokens=True)}")


model = snapshot_download(
    "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
)
with tempfile.TemporaryDirectory() as folder:
    fp8, bf16, int4 = (f"{folder}/{name}" for name in ("fp8", "bf16", "int4"))
    ckptconv("convert", model, fp8, "--to", "fp8-block")
    ckptconv("inspect", fp8)
    ckptconv("fp8-to-bf16", fp8, bf16)
    ckptconv("verify", bf16, "--against", fp8)

    ask(bf16)

    ckptconv("convert", model, int4, "--to", "int4", "--block", "1x32")
    ckptconv("verify", int4, "--against", model)
    ask(int4)
