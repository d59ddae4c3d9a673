"""What the user asks for: a format, and rules that override it by glob."""

from __future__ import annotations

import itertools
import os
import shlex
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptconv import limits
from ckptconv.engines.kv_cache import kv_dtype_name
from ckptconv.engines.serving import Serving
from ckptconv.errors import CkptconvError, Code, refusal, unknown_name
from ckptconv.formats.catalog import FORMATS, WRITERS, Format, format_name
from ckptconv.schemes import Block
from ckptconv.storage.files import Location, io_failure, local_path
from ckptconv.storage.jsonfile import check_size
from ckptconv.storage.staging import write_whole
from ckptconv.units import parse_block, parse_size

RECIPE_VERSION = 1
EXPERT_LAYOUTS = ("split", "stacked")
_SAVED_MARK = b"# Written by `ckptconv convert --save-recipe`.\n"
_INPUT_SCALES = (1e-12, 1e12)
_KEYS: dict[str, tuple[type, ...]] = {
    "version": (int,),
    "to": (str,),
    "dialect": (str,),
    "block": (str, int, list),
    "experts": (str,),
    "engine": (str,),
    "gpu": (str, int),
    "tp": (int,),
    "ep": (int,),
    "signed_scales": (bool,),
    "input_scale": (int, float),
    "rotate": (bool,),
    "kv_dtype": (str,),
    "size": (str, int),
    "keep": (list, str),
    "rules": (dict,),
}
TypedRules = Mapping[str, str] | Iterable[str]


def _quoted(text: str) -> str:
    return shlex.quote(text) if "'" in text else f"'{text}'"


class Override(NamedTuple):
    """What `--rule` or `--keep` gives: another format for the layers that match."""

    glob: str
    format: str | None  # None leaves the layer unquantized
    is_for_size: bool = False  # the planner chose it

    def __str__(self) -> str:
        return f"--rule {_quoted(f'{self.glob}={self.format}')}" if self.format else f"--keep {_quoted(self.glob)}"


class Recipe(NamedTuple):
    to: str | None = None
    rules: tuple[Override, ...] = ()  # the last that matches wins
    dialect: str | None = None
    block: Block | None = None
    experts: str | None = None
    engine: str | None = None
    gpu: str | None = None
    tp: int = 1
    ep: int = 1
    signed_scales: bool = False
    input_scale: float | None = None
    rotate: bool = False
    kv_dtype: str | None = None  # if none is given, the source's KV-cache scales are carried over where they can be
    size: int | None = None  # the most bytes to write
    spares_rest: bool = True  # the planner's own choice: in a MoE, only routed experts get a 4-bit target
    float_rest: bool = False  # the planner's own choice: beside 4-bit experts, 8-bit linears are decoded

    @property
    def serving(self) -> Serving:
        return Serving.named(self.engine, self.gpu, self.tp, self.ep)

    @property
    def quantized_formats(self) -> dict[str, Format]:
        return {name: FORMATS[name] for name in (self.to, *(rule.format for rule in self.rules)) if name in FORMATS}

    def for_serving(self, serving: Serving) -> Recipe:
        engine, card, (tp, ep) = serving
        return self._replace(engine=engine.name if engine else None, gpu=card.name if card else None, tp=tp, ep=ep)

    def extended(
        self,
        to: str | None = None,
        keep: Iterable[str] = (),
        rules: TypedRules = (),
        dialect: str | None = None,
        block: object = None,
        experts: str | None = None,
        engine: str | None = None,
        gpu: str | None = None,
        tp: int | None = None,
        ep: int | None = None,
        signed_scales: bool = False,
        input_scale: float | None = None,
        rotate: bool = False,
        kv_dtype: str | None = None,
        size: int | str | None = None,
    ) -> Recipe:
        """This recipe, overridden by options as they were typed."""
        kept = [Override(glob.strip(), None) for glob in ([keep] if isinstance(keep, str) else keep)]
        sizes = self.tp if tp is None else tp, self.ep if ep is None else ep
        return Recipe(
            self.to if to is None else format_name(to),
            (*self.rules, *_parse_rules(rules), *kept),
            _choice("dialect", dialect, WRITERS) or self.dialect,
            self.block if block is None else parse_block(block),
            _choice("expert layout", experts, EXPERT_LAYOUTS) or self.experts,
            signed_scales=signed_scales or self.signed_scales,
            input_scale=self.input_scale if input_scale is None else _checked_input_scale(input_scale),
            rotate=rotate or self.rotate,
            kv_dtype=self.kv_dtype if kv_dtype is None else kv_dtype_name(kv_dtype),
            size=self.size if size is None else parse_size(size),
        ).for_serving(Serving.named(engine or self.engine, gpu or self.gpu, *sizes))


def _checked_input_scale(scale: float) -> float:
    lowest, highest = _INPUT_SCALES
    if not (isinstance(scale, int | float) and lowest <= scale <= highest):
        hint = f"give a number from {lowest:g} to {highest:g}; NVIDIA's recipes use 1"
        raise refusal(Code.BAD_OPTION, "--input-scale", f"{scale!r} is no input scale", hint)
    return float(scale)


def _choice(kind: str, typed: str | None, known: Iterable[str]) -> str | None:
    name = typed and typed.strip().lower().replace("_", "-")
    if name is not None and name not in known:
        raise unknown_name(kind, typed or "", known)
    return name


def _parse_rules(rules: TypedRules) -> list[Override]:
    if isinstance(rules, Mapping):
        return [Override(glob.strip(), format_name(name)) for glob, name in rules.items()]
    parsed = []
    for rule in [rules] if isinstance(rules, str) else rules:
        glob, equals, name = rule.rpartition("=")
        if not equals:
            raise refusal(
                Code.BAD_OPTION, rule, f"the rule {rule!r} has no format", "write GLOB=FORMAT: '*.o_proj=w8a8'"
            )
        parsed.append(Override(glob.strip(), format_name(name)))
    return parsed


def _bad_recipe(label: str, cause: str, hint: str) -> CkptconvError:
    return refusal(Code.BAD_RECIPE, label, f"{label} is not a valid recipe: {cause}", hint)


def read_recipe(path: Location) -> Recipe:
    label = os.fspath(path)
    try:
        with local_path(path).open("rb") as file:
            raw = file.read(limits.RECIPE_BYTES + 1)
    except OSError as error:
        raise io_failure("read", label, error).with_hint("give --recipe the path of a TOML file") from error
    check_size(label, len(raw), limits.RECIPE_BYTES)
    return parse_recipe(raw, label)


def parse_recipe(raw: bytes, label: str) -> Recipe:
    try:
        typed = tomllib.loads(raw.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise _bad_recipe(label, str(error), "save it as TOML in UTF-8, with globs and formats in quotes") from None
    table: dict[str, Any] = {key.lower().replace("-", "_"): value for key, value in typed.items()}
    if (version := table.get("version", RECIPE_VERSION)) != RECIPE_VERSION:
        raise _bad_recipe(label, f"it has version {version!r:.20}, not {RECIPE_VERSION}", "upgrade ckptconv")
    for key, value in table.items():
        if key not in _KEYS:
            raise unknown_name(f"key in {label}:", key, _KEYS)
        inner = (
            value.values() if isinstance(value, dict) else value if key == "keep" and isinstance(value, list) else ()
        )
        if not isinstance(value, _KEYS[key]) or not all(isinstance(item, str) for item in inner):
            hint = 'write `keep = ["GLOB"]`, and last, under `[rules]`, lines of "GLOB" = "FORMAT" with the quotes'
            raise _bad_recipe(label, f"`{key}` has a value of the wrong type", hint)
    table.pop("version", None)
    table |= {"gpu": str(table["gpu"])} if "gpu" in table else {}  # an Ascend 950 may be typed as a number
    return Recipe().extended(**table)


def check_can_save(recipe: Recipe, path: Location) -> None:
    """Only a recipe that was itself saved is replaced."""
    label, file = os.fspath(path), local_path(path)
    try:
        if file.exists():
            with file.open("rb") as stream:
                if stream.read(len(_SAVED_MARK)) != _SAVED_MARK:
                    message = f"{label} exists, and was not written by --save-recipe"
                    raise refusal(Code.OUTPUT_EXISTS, label, message, "name a new file")
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise io_failure("write", label, error).with_hint("name a file that you can write") from error
    if any(first.format is None and second.format for first, second in itertools.pairwise(recipe.rules)):
        message = "a --rule follows the recipe's `keep`, and in a recipe file `keep` always wins"
        raise refusal(Code.BAD_OPTION, "--save-recipe", message, "move the rule into the recipe, and narrow its `keep`")


def save_recipe(recipe: Recipe, path: Location) -> None:
    import tomli_w

    options = {key: getattr(recipe, key) for key in _KEYS if key in Recipe._fields and key != "rules"}
    table = {"version": RECIPE_VERSION} | {key: it for key, it in options.items() if it != getattr(Recipe(), key)}
    rules: dict[str, str] = {}
    for glob, format, _ in recipe.rules:
        rules.pop(glob, None)  # a repeated glob takes its later place
        rules |= {glob: format} if format else {}
    more = {
        "block": recipe.block and str(recipe.block),
        "keep": [rule.glob for rule in recipe.rules if rule.format is None],
        "rules": rules,
    }
    try:
        content = tomli_w.dumps(table | {key: value for key, value in more.items() if value})
        write_whole(local_path(path), _SAVED_MARK + content.encode())
    except OSError as error:
        raise io_failure("write", path, error).with_hint("name a file that you can write") from error
