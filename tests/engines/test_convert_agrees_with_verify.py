"""`convert` says of a plan what `verify` says of its output, and the advice of both works."""

import re
import shlex

import build
import pytest
from build import FP8, write

from ckptconv import CkptconvError, convert, verify

TARGETS = [
    *({"to": name} for name in ("bf16", "fp8-block", "fp8-channel", "mxfp8", "w8a8", "ascend-w8a8-dynamic")),
    {"to": "fp8-block", "dialect": "compressed-tensors"},
    {"to": "fp8-block", "experts": "stacked"},
]
MODELS = [
    ("LlamaForCausalLM", "aligned"),
    ("LlamaForCausalLM", "ragged"),
    ("GraniteMoeForCausalLM", "aligned"),
    ("MixtralForCausalLM", "ragged hidden"),
    ("Qwen3VLMoeForConditionalGeneration", "aligned"),
]


def follow(hint, out):
    """Run the first command that it gives, and return the command's options."""
    _, _, source, _, *options = shlex.split(re.search("`(ckptconv convert .*?)`", hint)[1])
    build.cli("convert", source, out, "--overwrite", *options)
    return options


@pytest.mark.parametrize("options", TARGETS, ids=lambda options: " ".join(options.values()))
@pytest.mark.parametrize("model", MODELS, ids=" ".join)
def test_the_summary_is_what_verify_finds_and_the_advice_of_both_works(tiny, out, tmp_path, model, options):
    try:
        outcomes = convert(tiny(*model), out, **options).engines
    except CkptconvError as error:
        assert not out.exists()
        hint = error.faults[0].hint
        for engine in re.findall("`--engine (.*?)`", hint):
            convert(tiny(*model), out, engine=engine, overwrite=True, **options)
        if "run `" in hint:
            follow(hint, out)
            assert verify(out, engine="vllm", headers_only=True).ok
        assert out.exists()
        return
    assert outcomes
    for outcome in outcomes:
        result = verify(out, engine=outcome.engine, headers_only=True)
        assert result.ok == (outcome.loads is not False)
        assert all(any(remark.startswith(found.message) for found in result.findings) for remark in outcome.remarks)
        for hint in {found.hint for found in result.findings if found.severity == "error"}:
            assert outcome.engine in follow(hint, tmp_path / "fixed")
            assert verify(tmp_path / "fixed", engine=outcome.engine, headers_only=True).ok


def test_a_release_whose_codes_no_engine_reads_right_is_requantized_by_the_advice(source, out):
    tensors, config = build.model(size=224, layers=1)
    write(source, build.as_fp8(tensors), config, quantization=FP8 | {"ignored_layers": ["lm_head"]})
    follow(verify(source, engine="vllm").findings[0].hint, out)
    assert verify(out, against=source, engine="vllm").ok
