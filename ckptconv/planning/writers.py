"""Which dialects can hold what a recipe asks for, and whether its options suit its formats."""

from __future__ import annotations

from ckptconv.errors import Code, refusal
from ckptconv.formats.catalog import WRITERS, Format, holds
from ckptconv.formats.dialect import Writer
from ckptconv.planning.recipe import Recipe


def able_writers(recipe: Recipe) -> list[Writer | None]:
    """The dialects that hold every format asked for, the usual one first. A float output has None."""
    asked = recipe.quantized_formats
    _check_options(recipe, list(asked.values()))
    if not asked:
        if recipe.dialect:
            raise refusal(Code.BAD_OPTION, "--dialect", "a float checkpoint has no dialect", "leave --dialect out")
        return [None]
    able = [
        name
        for name, writer in WRITERS.items()
        if all(holds(writer, format) for format in asked)
        and any(writer.dialect in found.dialects for found in asked.values())
        and (writer.mixes_schemes or len(asked) == 1)
    ]
    name = recipe.dialect or next(iter(asked.values())).dialects[0].name
    if name in able:
        return [WRITERS[each] for each in dict.fromkeys([name] if recipe.dialect else [name, *able])]
    hint = f"pass --dialect {able[0]}" if able else "use formats that `ckptconv formats` gives one dialect for"
    raise refusal(Code.BAD_MIX, name, f"the {name} dialect cannot hold {' with '.join(map(str, asked))}", hint)


def _check_options(recipe: Recipe, formats: list[Format]) -> None:
    """An option that no format would heed is a misunderstanding."""
    if recipe.block and not any(format.takes(recipe.block) for format in formats):
        if groups := next((format.groups for format in formats if format.groups), None):
            hint = f"use --block {', '.join(map(str, groups[:-1]))} or {groups[-1]}"
            raise refusal(Code.BAD_OPTION, "--block", f"engines take no {recipe.block} groups of int4", hint)
        message = "--block is only for fp8-block, fp8-block-ue8m0 and int4"
        raise refusal(Code.BAD_OPTION, "--block", message, "leave it out")
    if recipe.signed_scales and not any(format.groups for format in formats):
        raise refusal(Code.BAD_OPTION, "--signed-scales", "--signed-scales is only for int4", "leave it out")
    if recipe.input_scale and not any(
        it.scheme.packing and (it.scheme.is_static or it.may_be_static) for it in formats
    ):
        raise refusal(Code.BAD_OPTION, "--input-scale", "--input-scale is only for nvfp4 and w4afp8", "leave it out")
