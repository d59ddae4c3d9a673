"""`make engine-data`: write `ckptconv/engines/data/`, from what each engine does with a tiny model of an architecture.

A trace shows where the engine puts each stored matrix, and what it calls it. Probes then show which of those load
quantized, in each format and each layout of experts.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ckptconv.engines.architectures import DATA, EVERY_LINEAR, FLOAT, TIED_HEAD, UNDER_EP, UNDER_TP, layer_pattern
from loaders import tiny_models
from loaders.judge import Judge
from loaders.packing import FOUR_BIT
from loaders.probes import Model

_CT = "compressed-tensors"
_FOR_GPUS = [
    ("fp8", "fp8-block"),
    *((_CT, name) for name in ("fp8-block", "fp8-channel", "fp8-tensor", "w8a8", "mxfp8")),
    (_CT, "fp8-static"),
    (_CT, "w8a8-static"),
]
_FOUR_BIT = [(_CT, name) for name in ("int4", "mxfp4", "nvfp4", "nvfp4a16")]
_FOR_SERVERS = [("modelopt", "nvfp4"), ("modelopt", "nvfp4a16"), ("w4afp8", "w4afp8")]
_FOR_NPUS = [("modelslim", f"ascend-{name}") for name in ("w8a8-dynamic", "mxfp8", "w4a8", "mxfp4")]
_FOR_NPUS += [("fp8", "fp8-block"), *((_CT, name) for name in ("fp8-channel", "w8a8"))]
CARDS = {"vllm": "h100", "sglang": "h100", "vllm-ascend": "950", "transformers": None}
_WHOLE_BLOCK = 128


class Study:
    """Of one architecture in one engine."""

    def __init__(self, judges, model):
        self._judges, self._model = judges, model
        self._engine = judges[None].engine
        for_servers = [
            it for it in _FOR_SERVERS if self._engine != "transformers" and (model.experts or "w4afp8" not in it)
        ]
        self._formats = _FOR_NPUS if self._engine == "vllm-ascend" else _FOR_GPUS + _FOUR_BIT + for_servers

    def facts(self):
        """None if the engine does not load the tiny model as transformers saved it."""
        model, judge = self._model, self._judges[None]
        if judge.check(model.folder, model.folder)["outcome"] != "loads":
            return None
        self._traces = {dialect: self._trace(dialect) for dialect in ("fp8", _CT)}
        usual = self._traces[_CT] or self._traces["fp8"] or self._trace(None)
        if not usual or any(usual["places"].get(name, {}).get("kind") != "experts" for name in model.experts):
            return None
        self._traces = {dialect: self._traces.get(dialect.removeprefix("w4a")) or usual for dialect, _ in self._formats}
        names = {dialect: _by_pattern(self._names(trace)) for dialect, trace in self._traces.items()}
        experts = [place for place in usual["places"].values() if place["kind"] == "experts"]
        fails, cuts = self._fails(), self._cuts()
        for subject, probe, outcome in list(self._failures_when_split(fails, cuts)) if cuts else ():
            fails.setdefault(subject, {})[probe] = outcome
        return {
            "model_type": model.config["model_type"],
            "renames": usual["renames"],
            "later_renames": usual.get("later_renames"),
            "packed": usual["packed"],
            "packed_otherwise": _packed_otherwise(usual),
            "modules": names[_CT],
            "modules_under_fp8": {key: name for key, name in names["fp8"].items() if names[_CT].get(key, "") != name},
            "fused": sorted({tuple(map(layer_pattern, group)) for group in usual["groups"] if len(group) > 1}),
            "cut_up": self._cut_up(usual),
            "expert_leaves": experts[0]["leaves"] if experts else [],
            "expert_layouts": model.layouts if experts else [],
            "cuts": cuts,
            "fails": fails,
        }

    def _trace(self, dialect, tp=1):
        folder, marks = self._model.marked(None if self._engine == "transformers" else dialect)
        trace = self._judges[None].trace(folder, self._model.folder, tp)
        if "places" not in trace:
            return None
        places, groups = {}, []
        for parameter, place in trace["places"].items():
            found = [marks[mark] for mark in place["marks"] if mark in marks]
            groups.append(found)
            for module in found:
                known = places.get(module)
                if known is None or (known["kind"] != "table" and not known["asked"]):
                    places[module] = place | {"parameters": [], "every name": []}
                places[module]["parameters"].append(parameter)
                places[module]["every name"].append(place["asked"])  # it may be cut into several linears
        return trace | {"places": places, "groups": groups, "all": list(trace["places"].values())}

    def _names(self, trace):
        def is_of_interest(module, place):
            if module in self._model.bare:
                return place["kind"] == "linear" and place["asked"]
            return place["kind"] != "table"

        return {module: place["asked"] for module, place in trace["places"].items() if is_of_interest(module, place)}

    def _cut_up(self, trace):
        """Unless it cuts them as well when they are not quantized."""
        rows = sorted({layer_pattern(name) for name, place in trace["places"].items() if _is_cut_up(place)})
        return rows if rows and self._probe((), _CT, "fp8-channel") != "loads" else []

    def _cuts(self):
        trace = self._engine != "transformers" and (self._trace(_CT, tp=2) or self._trace(None, tp=2))
        places = trace["places"] if trace else {}
        cuts = {name: place["cut"] for name, place in places.items() if place["kind"] == "linear"}
        cuts = {name: cut for name, cut in cuts.items() if name not in self._model.bare}
        members = {name for group in (trace["groups"] if trace else ()) if len(group) > 1 for name in group}
        return {layer_pattern(name): "rows" if cut and name in members else cut for name, cut in cuts.items()}

    def _fails(self):
        fails = {}
        tied = self._engine in ("vllm", "vllm-ascend") and self._model.with_its_tied_head()
        if tied and self._judges[None].check(tied, self._model.folder)["outcome"] == "refuses":
            fails[TIED_HEAD] = {FLOAT: "refuses"}
        for layout in self._model.layouts[1:]:
            if (outcome := self._probe((), None, FLOAT, layout)) != "loads":
                fails.setdefault(layout, {})[FLOAT] = outcome
        for dialect, format in self._formats:
            if format == "nvfp4a16" and not any(f"{dialect} nvfp4" in found for found in fails.values()):
                continue  # it has some of the same tensors, and no others
            for subject, outcome in self._failures(dialect, format):
                fails.setdefault(subject, {})[f"{dialect} {format}"] = outcome
        return fails

    def _failures(self, dialect, format):
        groups, heads = self._dense_groups(self._traces[dialect])
        dense = [module for group in groups for module in group] if format != "w4afp8" else []
        if format != "w4afp8" and (outcome := self._probe(dense, dialect, format)) != "loads":
            failed = {}
            if self._probe((), dialect, format) == "loads":
                # One that fails alone may only need its neighbours quantized too.
                sound = [
                    module for group in groups if self._probe(group, dialect, format) == "loads" for module in group
                ]
                failed = {it: self._probe([*sound, *it], dialect, format) for it in groups if it[0] not in sound}
                failed = {group: found for group, found in failed.items() if found != "loads"}
            if not failed or len(failed) == len(groups):
                yield EVERY_LINEAR, outcome
            else:
                yield from ((layer_pattern(module), found) for group, found in failed.items() for module in group)
            dense = [module for group in groups if failed and group not in failed for module in group]
        if format.endswith("static"):  # routed experts never are
            return
        for head in heads if format != "w4afp8" else ():
            if (outcome := self._probe([*dense, head], dialect, format)) != "loads":
                yield head, outcome
        experts = [module for module in self._model.experts if self._traces[dialect]["places"][module]["asked"]]
        for layout in self._model.layouts if experts else ():
            if format in FOUR_BIT and not layout.is_split:
                continue
            if (outcome := self._probe([*dense, *experts], dialect, format, layout)) != "loads":
                yield layout, outcome

    def _failures_when_split(self, fails, cuts):
        """Models bring their own code for two cases: matrices of uneven parts, and experts of other ranks."""
        model, judge = self._model, self._judges[None]
        for row in sorted(row for row, cut in cuts.items() if cut == "uneven"):
            modules = [module for module in model.modules if layer_pattern(module) == row]
            for dialect, format in self._formats:
                probe = f"{dialect} {format}"
                is_sound = not any(probe in fails.get(subject, {}) for subject in (EVERY_LINEAR, row))
                if (
                    is_sound
                    and format != "w4afp8"
                    and (outcome := self._probe(modules, dialect, format, tp=2)) != "loads"
                ):
                    yield row, f"{probe} {UNDER_TP}", outcome
        if model.experts and judge.check(model.folder, model.folder, 2, ep=True)["outcome"] == "loads":
            for layout in model.layouts[1:]:
                is_sound = FLOAT not in fails.get(layout, {})
                if is_sound and (outcome := self._probe((), None, FLOAT, layout, tp=2, ep=True)) != "loads":
                    yield layout, UNDER_EP, outcome

    def _dense_groups(self, trace):
        """The linears that it asks about, with those of every layer that must have one format; and the heads."""
        places, modules = trace["places"], self._model.modules
        asked = [module for module, place in places.items() if place["asked"] is not None and place["kind"] == "linear"]
        asked = [module for module in asked if module not in self._model.bare]
        heads = [module for module in places if self._model.checkpoint.role(module).kind == "head"]
        heads = [
            module for module in heads if places[module]["asked"] is not None and places[module]["kind"] != "table"
        ]
        groups = []
        for module in (module for module in asked if module not in heads):
            keys = {layer_pattern(module), ("asked", places[module]["asked"]), *places[module]["parameters"]}
            joined = [group for group in groups if group[0] & keys]
            groups = [group for group in groups if group not in joined]
            groups.append((keys.union(*(g[0] for g in joined)), (*(m for g in joined for m in g[1]), module)))

        def is_large(module):  # what an engine does with small or ragged matrices is a matter of sizes, not of names
            *_, rows, cols = modules[module][0].shape
            step = _WHOLE_BLOCK if self._engine == "transformers" else 64  # servers fuse DeepSeek's 576 rows last
            return rows >= _WHOLE_BLOCK and rows % step == cols % _WHOLE_BLOCK == 0

        return [group for _, group in groups if all(map(is_large, group))], list(filter(is_large, heads))

    def _probe(self, modules, dialect, format, layout=None, **split):
        model, floats, flags = self._model, set(), {}
        if dialect and dialect != "modelslim":  # whose description names every tensor
            trace = self._traces[dialect]
            floats = {"lm_head", *(place["asked"] for place in trace["all"])} - {None}
            floats -= {name for module in modules for name in trace["places"][module]["every name"]}
        if self._engine == "sglang" and format == "w8a8" and model.experts & set(modules):
            flags = {"quantization": "w8a8_int8"}
        skipped = sorted(floats) if self._engine == "transformers" else []
        folder = model.quantized(set(modules), dialect, format, layout, skipped)
        judge = self._judges.get(format, self._judges[None])
        answer = judge.check(folder, model.folder, flags=flags, floats=floats, **split)
        if answer["outcome"] != "loads":
            said = answer.get("error") or next(iter(answer["wrong"].items()))
            what = f"{len(modules)} from {min(modules, default='')}"
            print(self._engine, model.folder.parent.name, dialect, format, layout, what, answer["outcome"], repr(said))
        return "loads" if answer["outcome"] == "no verdict" else answer["outcome"]


def _is_cut_up(place):
    return place["kind"] == "linear" and len(set(place["every name"]) - {None}) > 1


def _packed_otherwise(trace):
    """An engine may build a tower before it has learned which linears it fuses."""
    asked = (place for place in trace["places"].values() if place["asked"] and "members" in place)
    usual = trace["packed"]
    odd = (place for place in asked if place["members"] != usual.get(place["asked"].rpartition(".")[2], []))
    return {layer_pattern(place["asked"]): place["members"] for place in odd}


def _by_pattern(names):
    """With `*` for the layer's number, wherever all layers agree."""
    patterns = {}
    for stored, asked in names.items():
        number = layer_pattern(stored) != stored and stored.split(".")[layer_pattern(stored).split(".").index("*")]
        is_numbered_alike = asked and number and layer_pattern(asked).replace("*", number) == asked
        patterns.setdefault(layer_pattern(stored), {})[stored] = layer_pattern(asked) if is_numbered_alike else asked
    found = {}
    for pattern, members in patterns.items():
        agree = len(set(members.values())) == 1
        found |= {pattern: next(iter(members.values()))} if agree else {stored: names[stored] for stored in members}
    return found


def lines_for(engine, work, only=()):
    """The lines of the data, by architecture."""
    with ExitStack() as stack:
        judges = {None: stack.enter_context(Judge(engine, CARDS[engine], work / "answers"))}
        if engine == "sglang":
            judges["mxfp8"] = judges["nvfp4"] = stack.enter_context(Judge(engine, "b200", work / "answers"))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()), "probe")
        implemented = {name: {} for name in only} or judges[None].architectures()
        if engine == "transformers":  # it implements hundreds that no server does
            served = "".join((DATA / f"{server}.jsonl").read_text() for server in ("vllm", "sglang"))
            implemented = {name: {} for name in implemented if f'"{name}"' in served}
        lines = {}
        for name, known in sorted(implemented.items()):
            folder = tiny_models.cached(name, "aligned", work)
            facts = (folder and Study(judges, Model(folder, scratch)).facts()) or known
            kept = {key: value for key, value in facts.items() if value}
            lines[name] = json.dumps({"architecture": name, **kept}, separators=(",", ":"))
        return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(CARDS))
    parser.add_argument("--only", nargs="+", default=[], metavar="ARCHITECTURE")
    parser.add_argument("--work", type=Path, default=Path("build/engines"), help="for tiny models, and answers so far")
    arguments = parser.parse_args()
    for engine in arguments.engines:
        path, lines = DATA / f"{engine}.jsonl", {}
        if arguments.only:
            lines = {json.loads(line)["architecture"]: line for line in path.read_text().splitlines()}
        only = [name for name in arguments.only if name in lines]
        lines |= lines_for(engine, arguments.work, only) if only or not arguments.only else {}
        path.write_text("".join(f"{line}\n" for line in lines.values()))


if __name__ == "__main__":
    main()
