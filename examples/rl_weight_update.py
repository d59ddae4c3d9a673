"""Keep an FP8 engine in step with a BF16 trainer:  python rl_weight_update.py model-bf16/ model-fp8/"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ckptconv


class Engine:
    """Stands for one that serves the FP8 checkpoint. vLLM's and SGLang's models have a `load_weights` like this."""

    def __init__(self, folder):
        self.weights = {name: it for shard in folder.glob("*.safetensors") for name, it in load_file(shard).items()}

    def load_weights(self, pairs):
        changed = 0
        for name, tensor in pairs:
            changed += int((self.weights[name].float() != tensor.float()).sum())
            self.weights[name].copy_(tensor)
        return changed


trained, served = map(Path, sys.argv[1:])
model, engine = AutoModelForCausalLM.from_pretrained(trained), Engine(served)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    rollout = torch.randint(model.config.vocab_size, (1, 32))
    model(rollout, labels=rollout).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    changed = engine.load_weights(ckptconv.quantize_stream(model.named_parameters(), like=served))
    print(f"step {step}: {changed} values changed in the engine")
