"""Make an FP8 release of a small real model, convert it back to BF16, and let transformers talk with the result."""

import subprocess
import sys
import tempfile

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer


def ckptconv(*arguments: str) -> None:
    print("\n$ ckptconv", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "ckptconv", *arguments], check=True)


model = snapshot_download(
    "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]
)
with tempfile.TemporaryDirectory() as folder:
    fp8, bf16 = f"{folder}/fp8", f"{folder}/bf16"
    ckptconv("convert", model, fp8, "--to", "fp8-block")
    ckptconv("inspect", fp8)
    ckptconv("fp8-to-bf16", fp8, bf16)
    ckptconv("verify", bf16, "--against", fp8)

    question = "What is the capital of France?"
    tokenizer = AutoTokenizer.from_pretrained(bf16)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = AutoModelForCausalLM.from_pretrained(bf16).generate(**prompt, max_new_tokens=16, do_sample=False)
    print(f"\n{question}\n{tokenizer.decode(tokens[0, prompt['input_ids'].shape[1] :], skip_special_tokens=True)}")
