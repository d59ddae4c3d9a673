"""The engines load what `plan` recommends and what `--size` mixes, and their own parsers take the serving commands."""

import json
import shlex

import pytest
from build import cli
from loaders.judge import Judge

from ckptconv import convert, plan

pytestmark = pytest.mark.engines

HARDWARE = [("vllm", "a100"), ("vllm", "h100"), ("vllm", "b200"), ("sglang", "h100"), ("vllm-ascend", "910b")]
EACH = [pytest.param(*it, marks=pytest.mark.xdist_group(it[0])) for it in HARDWARE]


@pytest.mark.parametrize(("engine", "card"), EACH)
def test_the_best_of_each_width_and_a_mix_load_on_every_rank(tiny, tmp_path, monkeypatch, engine, card):
    monkeypatch.chdir(tmp_path)
    source = tiny("Qwen3MoeForCausalLM", "four heads")
    options = [it for it in plan(source, card, 2, engine=engine, context=64).options if it.fits]
    fine, coarse = (next(it for it in options if it.loss == loss) for loss in ("slight", "clear"))
    with Judge(engine, card) as judge:

        def check(folder, ep):
            convert(folder, floats := folder.with_name(f"{folder.name}-bf16"), "bf16", engine=engine)
            answers = judge.check_every_rank(folder, floats, 2, ep)
            assert [answer["outcome"] for answer in answers] == ["loads"] * 2, (folder, answers)

        for option in (fine, coarse):
            for command in ("convert", "verify"):
                cli(*shlex.split(option.commands[command])[1:])
            name, (_, _, *words) = shlex.split(option.commands["convert"])[3], shlex.split(option.commands["serve"])
            check(tmp_path / name, option.ep > 1)
            (tmp_path / "serve.json").write_text(json.dumps(words))
            parsed = judge.measure(tmp_path / name, "serve_options", 2, option.ep > 1)
            assert parsed == [name, 2, option.ep > 1, 64]
        size = (fine.bytes + coarse.bytes) // 2
        mixed = convert(source, tmp_path / "mixed", size=size, engine=engine, gpu=card, tp=2)
        assert len(mixed.formats) > 2
        check(tmp_path / "mixed", ep=False)
