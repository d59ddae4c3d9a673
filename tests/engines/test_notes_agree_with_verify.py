"""`convert` says of a plan what `verify` says of its output, and the advice of both works."""

import re
import shlex

import build
import pytest
from build import FP8, L, random, write

from ckptconv import convert, verify

SERVERS = ("vllm", "sglang", "transformers")
TARGETS = [
    *({"to": name} for name in ("bf16", "fp8-block", "fp8-channel", "fp8-tensor", "mxfp8", "w8a8")),
    {"to": "fp8-block", "dialect": "compressed-tensors"},
    {"to": "ascend-w8a8-dynamic"},
]


def stacked(kind):
    tensors, config = build.model(experts=2, layers=1)
    tensors = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    stacks = {f"{L}.mlp.experts.gate_up_proj": random(2, 256, 768), f"{L}.mlp.experts.down_proj": random(2, 384, 256)}
    return tensors | stacks, config | {"model_type": kind}


def ragged_release():
    tensors, config = build.model(size=224, layers=1)
    return build.as_fp8(tensors), config | {"quantization_config": FP8 | {"ignored_layers": ["lm_head"]}}


MODELS = {
    "dense": lambda: build.model(layers=1),
    "ragged": lambda: build.model(hidden=192, size=224, layers=1),
    "ragged release": ragged_release,
    "experts": lambda: build.model(experts=2, layers=1),
    "llama4": lambda: stacked("llama4_text"),
    "qwen3_vl_moe": lambda: stacked("qwen3_vl_moe"),
}


def verdicts(folder, engine):
    return [
        found for found in verify(folder, engine=engine, headers_only=True).findings if found.code.startswith("engine")
    ]


@pytest.mark.parametrize("options", TARGETS, ids=lambda options: " ".join(options.values()))
@pytest.mark.parametrize("model", MODELS)
def test_notes_are_the_verdicts_and_their_advice_loads(source, out, tmp_path, model, options):
    notes = convert(write(source, *MODELS[model]()), out, **options).notes
    engines = ["vllm-ascend"] if options["to"].startswith("ascend") else SERVERS
    findings = {engine: verdicts(out, engine) for engine in engines}
    noted = [re.fullmatch(r"(.*)\. For ([\w-]+), (.*)\.", note) for note in notes]
    assert sorted((match[1], match[3]) for match in noted if match) == sorted(
        (found.message, found.hint.replace(str(out), str(source))) for own in findings.values() for found in own
    )
    for engine, own in findings.items():
        for advice in {found.hint for found in own if found.code == "engine-format"}:
            for start in (source, out):
                fixed = tmp_path / "fixed"
                build.cli(
                    "convert", start, fixed, "--overwrite", *shlex.split(advice.strip("`").partition(" out/ ")[2])
                )
                assert [found.message for found in verdicts(fixed, engine) if found.code == "engine-format"] == []
