"""`make audit`: convert a tiny model of every architecture, and hold `verify`'s verdicts against the engines' own.

Each architecture is tried in whole blocks and in one of the ragged sizes, and takes its turn on the cards and splits.
`--exhaustive` tries every size on every card and split, which takes hours.
"""

import argparse
import itertools
import json
import re
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from safetensors.torch import save_file

from ckptconv import CkptconvError, convert, verify
from ckptconv.checkpoint.fingerprint import fingerprint
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.engines.architectures import DATA
from ckptconv.formats.calibration_file import CALIBRATION, metadata_for
from ckptconv.model.groups import expert_of, input_group
from ckptconv.model.roles import pattern_of
from ckptconv.planning import planner
from loaders import tiny_models
from loaders.judge import Judge

_CT = "compressed-tensors"
CARDS = {
    "vllm": ("h100", "a100", "b200"),
    "sglang": ("h100", "a100", "b200"),
    "vllm-ascend": ("910b", "950"),
    "transformers": (None,),
}
_FOR_GPUS = ("fp8-block", "fp8-channel", "fp8-tensor", "w8a8", "mxfp8")
_FOR_NPUS = ("ascend-w8a8-dynamic", "ascend-mxfp8", "ascend-w8a16", "w8a8", "fp8-block")
_STATIC, _STATIC_FOR_NPUS = ("w8a8-static", "fp8-static"), ("ascend-w8a8", "ascend-w8a8-mix", "w8a8-static")
_NUMBERS = itertools.count()  # engines remember a config by its path
FAULTS = ("false pass", "false alarm", "default misread")


class Setting(NamedTuple):
    sizes: str
    card: str | None
    tp: int = 1
    ep: bool = False


def settings_for(engine, turn, *, has_experts, exhaustive):
    cards, (aligned, *ragged) = CARDS[engine], tiny_models.SIZES
    splits = [(1, False)] if engine == "transformers" else [(1, False), (2, False), (2, True)][: 2 + has_experts]
    if exhaustive:
        return [Setting(sizes, card, *split) for sizes in (aligned, *ragged) for card in cards for split in splits]
    card, other = cards[turn // 3 % len(cards)], cards[(turn // 3 + 1) % len(cards)]
    found = [Setting(aligned, cards[0]), Setting(aligned, other, *splits[-1])]
    found += [Setting(ragged[turn % 3], card), Setting(ragged[turn % 3], other, *splits[: 2 + turn % 2][-1])]
    return list(dict.fromkeys(found))


def conversions(engine, source, *, with_rules):
    """Options for `convert`. With `bare`, the skip list has only the stored names, as other tools write it."""
    checkpoint, is_for_npu = open_checkpoint(source), engine == "vllm-ascend"
    found = [{"to": name} for name in (_FOR_NPUS if is_for_npu else _FOR_GPUS)]
    found += [] if is_for_npu else [{"to": "fp8-block", "dialect": dialect} for dialect in ("fp8", _CT)]
    found += _four_bit(is_for_npu=is_for_npu, is_for_server=engine != "transformers", with_rules=with_rules)
    if not with_rules:
        return found
    found += [{"to": name} for name in (_STATIC_FOR_NPUS if is_for_npu else (*_STATIC, "fp8-block-ue8m0"))]
    roles = {name: checkpoint.role(name).kind for name in checkpoint.layers}
    linears = [name for name, kind in roles.items() if kind == "linear" and not expert_of(name)]
    experts = next((f"{pattern_of(expert.parent)}.*" for name in roles if (expert := expert_of(name))), None)
    plain, other = ("ascend-w8a8-dynamic", "ascend-w8a16") if is_for_npu else ("fp8-channel", "w8a8")
    keeps = (
        [[re.sub(r"(\.\d+\.).*", r"\1*", linears[-1])], [pattern_of(max(linears, key=_is_output))]] if linears else []
    )
    for keep in [*keeps, *([[experts]] if experts else [])]:
        found += [{"to": to, "keep": keep} for to in ("fp8-block", plain)]
    for keep in keeps[:1]:
        found += [{"to": to, "keep": keep, "bare": True} for to in ("fp8-block", "fp8-channel")]
    found += [{"to": plain, "rules": {keep[0]: other}} for keep in keeps[1:]]
    for kind in ("head", "tower"):
        if name := next(
            (name for name in reversed(roles) if roles[name] == kind and _is_large(checkpoint, name)), None
        ):
            found.append({"to": plain, "rules": {pattern_of(name): plain}})
    if experts:
        found += [{"to": to, "experts": layout} for to in ("bf16", "fp8-block") for layout in ("split", "stacked")]
        found += [{"to": "bf16"}, {"to": other, "rules": {experts: plain}}]
    return found


def _four_bit(*, is_for_npu, is_for_server, with_rules):
    """With `via`, the source is first converted to that format, so that a MoE's other linears keep 8 bits."""
    if is_for_npu:
        return [{"to": "ascend-w4a8"}, {"to": "ascend-mxfp4"}]
    found = [{"to": "int4"}, {"to": "nvfp4"}, {"to": "mxfp4"}]
    found += [{"to": "nvfp4", "dialect": "modelopt"}, {"to": "w4afp8"}] if is_for_server else []
    if with_rules:
        found += [{"to": "nvfp4a16"}, {"to": "int4", "via": "fp8-block"}]
        mixed = {"to": "nvfp4", "dialect": "modelopt", "rules": {"*": "nvfp4", "*.layers.0.*": "nvfp4a16"}}
        found += [mixed] if is_for_server else []
    return found


def _is_output(name):
    return name.endswith(("o_proj", "out_proj", "dense"))


def _is_large(checkpoint, name):
    return all(side % 128 == 0 for side in checkpoint.layers[name].shape)


def made_up_calibration(source, path):
    """Every input has one range. Nothing is smoothed, so the weights stay comparable."""
    checkpoint = open_checkpoint(source)
    ranges = dict.fromkeys(("smoothed", "plain"), dict.fromkeys(("int8", "int8-asymmetric", "fp8"), (-3, 4, 0)))
    inputs = {input_group(name): ranges for name in checkpoint.layers}
    content = {"fingerprint": fingerprint(checkpoint), "factors": {}, "inputs": inputs}
    path.parent.mkdir(exist_ok=True)
    save_file({}, path, metadata_for(CALIBRATION, content))
    return path


def written(source, folder, options):
    """The output even if `convert` would refuse it for an engine's sake, and whether it would; None if it has none."""
    refusals, require = [], planner.require_loading

    def noting(*arguments):
        try:
            require(*arguments)
        except CkptconvError as error:
            refusals.append(error)

    options = dict(options)
    is_bare = options.pop("bare", False)
    if via := options.pop("via", None):
        between = written(source, folder.with_name(f"{folder.name}-via"), {"to": via})
        if between is None:
            return None
        source = between[0]
    if options["to"] in (*_STATIC, *_STATIC_FOR_NPUS, "nvfp4"):
        options["calibration"] = made_up_calibration(source, folder.with_name("calibration"))
    try:
        with mock.patch.object(planner, "require_loading", noting):
            convert(source, folder, threads=1, **options)
    except CkptconvError:
        return None
    if is_bare:
        config, stored = tiny_models.config_of(folder), open_checkpoint(folder)
        floats = {"lm_head"} | {layer.stored_name for layer in stored.layers.values() if layer.scheme is None}
        for key in {"ignore", "ignored_layers", "modules_to_not_convert"} & config["quantization_config"].keys():
            config["quantization_config"][key] = sorted(floats)
        (folder / "config.json").write_text(json.dumps(config))
    return folder, bool(refusals) or is_bare


def trial(judge, source, folder, setting, *, is_default):
    """How `verify` did, and what it and the engine said."""
    engine, ep = judge.engine, setting.tp if setting.ep else 1
    with mock.patch("ckptconv.verification.api.working_command", lambda *_: None):  # which takes most of its time
        result = verify(folder, engine=engine, gpu=setting.card, tp=setting.tp, ep=ep, headers_only=True)
    hints = " ".join(finding.hint for finding in result.findings)
    flags = {"quantization": "w8a8_int8"} if "--quantization w8a8_int8" in hints else {}
    if engine == "sglang" and "--disable-shared-experts-fusion" not in hints:
        flags["disable_shared_experts_fusion"] = False
    answer = judge.check(folder, source, setting.tp, setting.ep, flags)
    if any("as from the source" in why for why in answer.get("wrong", {}).values()) and engine == "sglang":
        flags.pop("disable_shared_experts_fusion", None)  # it chose not to fuse them itself
        answer = judge.check(folder, source, setting.tp, setting.ep, flags)
    outcome, errors = answer["outcome"], [found.message for found in result.findings if found.severity == "error"]
    said = [*errors[:1], answer.get("error") or str(list(answer["wrong"].items())[:1])]
    is_unseen = partial(_is_unseen, is_finished=answer.get("is_finished", True))
    if outcome == "no verdict" or (outcome == "loads" and errors and all(map(is_unseen, errors))):
        return "not judged", said
    if outcome == "misreads" and is_default and engine != "transformers":
        return "default misread", said
    if (outcome == "loads") != result.ok:
        return "false pass" if result.ok else "false alarm", said
    return "both pass" if result.ok else "both fail", said


def _is_unseen(error, is_finished):
    """No kernel runs here, nor vllm-ascend's own attention, nor the forward pass of a model that takes no text."""
    unseen = (
        "that needs",
        "need sm_",
        "requires kv_b_proj",
        "kernel for ascend",
        *(() if is_finished else ("cannot quantize inputs",)),
    )
    return any(words in error for words in unseen)


def audit(engine, work, only=(), formats=(), *, exhaustive=False):
    """Yields each trial's architecture, how `verify` did, and the details."""
    lines = map(json.loads, (DATA / f"{engine}.jsonl").read_text().splitlines())
    traced = [line for line in lines if "modules" in line]
    with ExitStack() as stack:
        judges = {card: stack.enter_context(Judge(engine, card, work / "answers")) for card in CARDS[engine]}
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for turn, line in enumerate(traced):
            if (name := line["architecture"]) in only or not only:
                settings = settings_for(engine, turn, has_experts="expert_layouts" in line, exhaustive=exhaustive)
                for found in _trials(engine, judges, name, settings, formats, work, scratch / "outputs"):
                    yield name, *found
                shutil.rmtree(scratch / "outputs", ignore_errors=True)


def _trials(engine, judges, name, settings, formats, work, scratch):
    outputs = {}
    for setting in settings:
        source = tiny_models.cached(name, setting.sizes, work)
        judge = judges[setting.card]
        if source is None or judge.check(source, source, setting.tp, setting.ep)["outcome"] != "loads":
            continue
        for options in conversions(engine, source, with_rules=setting == settings[0]):
            if formats and options["to"] not in formats:
                continue
            key = setting.sizes, json.dumps(options)
            outputs[key] = outputs.get(key) or written(source, scratch / str(next(_NUMBERS)), options)
            if outputs[key]:
                folder, is_unusual = outputs[key]
                is_for_it = options["to"].startswith("ascend") == (engine == "vllm-ascend")
                is_default = is_for_it and setting.tp == 1 and not (is_unusual or "dialect" in options)
                result, said = trial(judge, source, folder, setting, is_default=is_default)
                yield result, [*setting, options, *said]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(CARDS))
    parser.add_argument("--only", nargs="+", default=[], metavar="ARCHITECTURE")
    parser.add_argument("--formats", nargs="+", default=[], metavar="FORMAT")
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("build/engines"), help="for tiny models, and answers so far")
    arguments, faults = parser.parse_args(), 0
    for engine in arguments.engines:
        counts, names = Counter(), set()
        for name, result, details in audit(
            engine, arguments.work, arguments.only, arguments.formats, exhaustive=arguments.exhaustive
        ):
            counts[result] += 1
            names.add(name)
            if result in FAULTS:
                print(json.dumps([engine, name, result, *details]), flush=True)
        print(
            f"{engine}: {len(names)} architectures;", ", ".join(f"{count} {it}" for it, count in counts.most_common())
        )
        faults += sum(counts[result] for result in FAULTS)
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
