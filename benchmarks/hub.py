"""Streaming from a loopback hub that answers after a delay, against a plain parallel download of the same shards."""

import argparse
import mmap
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.timing import ROOT, ckptconv, heading, python, row, timed
from ckptconv.checkpoint.workers import thread_count
from ckptconv.storage.headers import Tensor

sys.path.append(str(ROOT / "tests" / "support"))
from mock_hub import COMMIT, serving

MODEL = "hf://org/model"
# With huggingface_hub's client: one /resolve/ request for each file, and then ranges of 16 MB, written to disk.
_DOWNLOAD = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from huggingface_hub import HfApi, get_session, hf_hub_url

out, commit, threads, size = sys.argv[1], sys.argv[2], int(sys.argv[3]), 16 << 20
os.mkdir(out)

def ranges(file):
    url = get_session().get(hf_hub_url("org/model", file.path, revision=commit), follow_redirects=False)
    descriptor = os.open(f"{out}/{file.path}", os.O_WRONLY | os.O_CREAT)
    return [(url.headers["Location"], descriptor, at, min(at + size, file.size)) for at in range(0, file.size, size)]

def fetch(url, descriptor, start, stop):
    with get_session().stream("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"}) as response:
        for data in response.iter_bytes():
            start += os.pwrite(descriptor, data, start)
    assert start == stop

files = [it for it in HfApi().list_repo_tree("org/model", revision=commit) if it.path.endswith(".safetensors")]
with ThreadPoolExecutor(threads) as pool:
    list(pool.map(lambda it: fetch(*it), [it for own in pool.map(ranges, files) for it in own]))
"""


def small_experts(folder, layers):
    """A Qwen3-MoE in BF16. Each of its experts' matrices takes 1 MB, and a layer takes 200 MB."""
    hidden, size, experts = 1024, 512, 64
    shapes = {"model.embed_tokens": (8192, hidden), "lm_head": (8192, hidden), "model.norm": (hidden,)}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.{norm}_layernorm": (hidden,) for norm in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{leaf}_proj": (hidden, hidden) for leaf in "qkvo"}
        shapes |= {f"{layer}.self_attn.{leaf}_norm": (128,) for leaf in "qk"} | {f"{layer}.mlp.gate": (experts, hidden)}
        for expert in (f"{layer}.mlp.experts.{number}" for number in range(experts)):
            shapes |= {f"{expert}.{leaf}_proj": (size, hidden) for leaf in ("gate", "up")}
            shapes[f"{expert}.down_proj"] = hidden, size
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 8192}
    config |= {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": 8, "num_key_value_heads": 8}
    config |= {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": size}
    tensors = [Tensor(f"{name}.weight", "BF16", shape) for name, shape in sorted(shapes.items())]
    return checkpoints.write(folder, tensors, config, shard_bytes=512 << 20)


def mapped(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def measure(folder, layers, delay, rate, repeats):
    source, out, converted = small_experts(folder / "source", layers), folder / "out", folder / "converted"
    timed(ckptconv("convert", source, converted, "--to", "w8a8"))
    files = {path.name: mapped(path) for path in source.iterdir()}
    size, threads = sum(map(len, files.values())), thread_count(None, mostly_waits=True)
    downloads = {
        f"plain download, {count} threads": python(_DOWNLOAD, out, COMMIT, count) for count in (threads, 2 * threads)
    }
    commands = downloads | {
        f"`convert --to {to}`": ckptconv("convert", MODEL, out, "--to", to)
        for to in ("w8a8", "fp8-block", "fp8-tensor")
    }
    commands["`verify --against`"] = ckptconv("verify", converted, "--against", MODEL)
    timings, traffic = {name: [] for name in commands}, {}
    with serving(files) as hub:
        hub.delay, hub.rate = delay, rate and rate * 1e6
        list(map(hub.hash_of, files))
        environment = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "0"}
        for name, command in list(commands.items()) * repeats:  # in turn, so that all meet the same noise
            hub.forget()
            timings[name].append(timed(command, output=out, needs=size, environment=environment))
            traffic[name] = max(hub.resolves.values()), hub.sent / len(hub.ranges) / 1e6, hub.sent_twice
    seconds = {name: statistics.median(it.seconds for it in own) for name, own in timings.items()}
    best = min(seconds[name] for name in downloads)
    columns = (
        "MB/s",
        "of the best download",
        "CPU s",
        "peak MB",
        "`/resolve/` for a shard",
        "mean range, MB",
        "bytes sent twice",
    )
    heading(f"{size / 1e9:.1f} GB with {delay * 1000:.0f} ms of delay; medians of {repeats}", "command", *columns)
    for name, own in timings.items():
        peak = round(max(it.megabytes for it in own))
        cpu = statistics.median(it.cpu_seconds for it in own)
        row(name, round(size / seconds[name] / 1e6), f"{best / seconds[name]:.0%}", cpu, peak, *traffic[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the checkpoints, which take 2.5 times the source's size")
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--delay", type=float, default=0.05, help="seconds before each answer")
    parser.add_argument("--rate", type=float, help="MB/s on each connection; by default there is no limit")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        measure(Path(folder), options.layers, options.delay, options.rate, options.repeats)


if __name__ == "__main__":
    main()
