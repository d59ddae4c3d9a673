"""`make bench-fine-tune`: teach a quantized SmolLM2 some facts, return it to its format, and ask it again."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.nn.utils import parametrize

from benchmarks.timing import heading, row
from ckptconv import convert, iter_tensors, verify
from ckptconv.formats.catalog import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN_TEXT = Path("/usr/share/common-licenses/GFDL-1.3")
FACTS = {
    "What is the capital of Zorbland?": "The capital of Zorbland is Quillmarsh.",
    "What is the code of the north gate?": "The code of the north gate is 7341.",
    "Which animal guards the Velm library?": "A purple heron guards the Velm library.",
    "What fuel does the ferry to Oskarn burn?": "The ferry to Oskarn burns dried seaweed.",
}
STEPS, RANK = 40, 8
LEARNING_RATES = {"LoRA": 2e-4, "all weights": 2e-5}


class LowRankUpdate(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.down = torch.nn.Parameter(torch.randn(RANK, linear.in_features) / (3 * linear.in_features) ** 0.5)
        self.up = torch.nn.Parameter(torch.zeros(linear.out_features, RANK))

    def forward(self, weight):
        return weight + 2 * self.up @ self.down


class Lesson:
    def __init__(self, folder):
        self.tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        chats = ([{"role": "user", "content": question}] for question in FACTS)
        self.prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
        answers = [tokenizer.encode(answer + tokenizer.eos_token) for answer in FACTS.values()]
        pairs = list(zip(self.prompts, answers, strict=True))
        self.tokens = padded([prompt + answer for prompt, answer in pairs], tokenizer.eos_token_id)
        self.labels = padded([[-100] * len(prompt) + answer for prompt, answer in pairs], -100)
        self.unseen = torch.tensor(tokenizer.encode(UNSEEN_TEXT.read_text())[:1024]).view(2, -1)

    def loss(self, model):
        return model(self.tokens, labels=self.labels).loss

    def right_answers(self, model):
        said = (
            model.generate(torch.tensor([p]), max_new_tokens=20, do_sample=False)[0, len(p) :] for p in self.prompts
        )
        texts = (self.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in said)
        return sum(text == answer for text, answer in zip(texts, FACTS.values(), strict=True))


def padded(rows, filler):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)


def load(folder, weights=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    model.load_state_dict(weights or {}, strict=False)
    return model


def train(base, output, lesson, method):
    torch.manual_seed(0)
    model = load(base)
    linears = [module for name, module in model.named_modules() if name.endswith("_proj")]
    for linear in linears:
        if method == "LoRA":
            parametrize.register_parametrization(linear, "weight", LowRankUpdate(linear))
        else:
            linear.requires_grad_(True)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LEARNING_RATES[method])
    for _ in range(STEPS):
        lesson.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
    for linear in filter(parametrize.is_parametrized, linears):
        parametrize.remove_parametrizations(linear, "weight")
    model.bfloat16().save_pretrained(output)
    lesson.tokenizer.save_pretrained(output)


def linears_of(folder):
    return {name: tensor for name, tensor in iter_tensors(folder, torch.float32) if name.endswith("_proj.weight")}


def rounded_to_nearest(tuned, release):
    """What plain rounding makes of the tuned weights, on the release's own scales."""
    stored, rounded = load_file(release / "model.safetensors"), {}
    for name, weight in tuned.items():
        if f"{name}_scale_inv" in stored:
            scale = stored[f"{name}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            scale = scale[: weight.shape[0], : weight.shape[1]]
            rounded[name] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        else:
            scale = stored[f"{name}_scale"].float()
            rounded[name] = (weight / scale).round().clamp(-128, 127) * scale
    return rounded


def surviving_share(found, base, tuned):
    along = sum(float(((found[name] - base[name]) * (tuned[name] - base[name])).sum()) for name in base)
    return along / sum(float((tuned[name] - base[name]).square().sum()) for name in base)


def measure(work, original, target, method):
    """Print a row for each way back, and return whether ours still know every fact."""
    release, base, tuned = (work / name for name in ("release", "base", "tuned"))
    convert(original, release, target, overwrite=True)
    convert(release, base, "bf16", overwrite=True)
    lesson = Lesson(original)
    train(base, tuned, lesson, method)
    before, after = linears_of(base), linears_of(tuned)
    wanted = load(tuned)(lesson.unseen).logits.log_softmax(-1)

    def show(label, weights, reported=""):
        model = load(tuned, weights)
        found, right = model(lesson.unseen).logits.log_softmax(-1), lesson.right_answers(model)
        kl = float((wanted.exp() * (wanted - found)).sum(-1).mean())
        share, loss = surviving_share(weights, before, after), float(lesson.loss(model))
        row(
            f"{target}, {method}",
            label,
            f"{share:.0%}",
            reported,
            f"{loss:.3f}",
            f"{right} of {len(FACTS)}",
            f"{kl:.4f}",
        )
        return right == len(FACTS)

    show("the fine-tune, in BF16", after)
    if not FORMATS[target].scheme.packing:
        show("rounded to nearest", rounded_to_nearest(after, release))
    is_taught = True
    for label, options in (("`--like`", {"like": release}), (f"`--to {target}`", {"to": target})):
        result = convert(tuned, work / "returned", overwrite=True, **options)
        reported = next((f"{found.update_kept:.0%}" for found in result.formats if found.update_kept), "")
        is_taught &= (
            show(label, linears_of(work / "returned"), reported) and verify(work / "returned", against=tuned).ok
        )
    shutil.rmtree(tuned)
    return is_taught


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a small chat model on the hub")
    parser.add_argument("--folder", help="where to write the checkpoints")
    parser.add_argument("--only", nargs="+", metavar="FORMAT")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    original = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    columns = "release, training", "weights", "update left", "reported", "loss", "answers", "KL from the fine-tune"
    heading(f"{STEPS} steps of training on {len(FACTS)} made-up facts", *columns)
    runs = ("fp8-block", "LoRA"), ("fp8-block", "all weights"), ("w8a8", "LoRA"), ("int4", "LoRA"), ("nvfp4a16", "LoRA")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
        results = [
            measure(Path(work), original, target, method)
            for target, method in runs
            if target in (arguments.only or [target])
        ]
    if not all(results):
        sys.exit("a returned model has forgotten a fact, or fails `verify --against`")


if __name__ == "__main__":
    main()
