"""Which differences between two models' tokenizers, templates and processors matter.

transformers rewrites a tokenizer whenever it saves one, and moves its parts between files.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from ckptconv.model.config import ModelConfig
from ckptconv.storage.file_kinds import TENSOR_SUFFIXES, FileKind, kind_of_file
from ckptconv.storage.files import Folder, read_bytes
from ckptconv.storage.json_differences import ABSENT, Difference, differences
from ckptconv.storage.jsonfile import Json, read_json

_TOKENIZER, _TOKENIZER_CONFIG, _GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE_FOLDER = "additional_chat_templates/"
_NOT_THE_TOKENIZERS_OWN = ("truncation", "padding")  # left behind by whatever last called it
_HOW_TEXT_IS_CUT = ("split_special_tokens", "add_prefix_space", "add_bos_token", "add_eos_token", "do_lower_case")
_GENERIC_CLASSES = ("TokenizersBackend", "PreTrainedTokenizer")
_STAGES = ("normalizer", "pre_tokenizer", "decoder")


class Changes(NamedTuple):
    grave: list[Difference]  # they change the tokens, or where a reply ends
    mild: list[Difference]


def is_template(name: str) -> bool:
    """Templates move between files, so they are compared by `templates`, and not file by file."""
    return "chat_template" in name


def may_hold_a_template(name: str) -> bool:
    return name == _TOKENIZER_CONFIG or is_template(name)


def was_resaved(ours: Folder, theirs: Folder, damaged: set[str]) -> bool:
    """Each version of transformers saves a tokenizer with other keys."""
    is_whole = _TOKENIZER_CONFIG in ours.files and _TOKENIZER_CONFIG not in damaged
    return is_whole and _json(ours, _TOKENIZER_CONFIG).keys() != _json(theirs, _TOKENIZER_CONFIG).keys()


def is_needed(name: str, ours: Folder, theirs: Folder, config: ModelConfig) -> bool:
    """Whether our model is another one without this file of theirs."""
    files, kind = ours.files, kind_of_file(name)
    if name.endswith("processor_config.json"):
        return name == "processor_config.json" or "processor_config.json" not in files
    if kind is FileKind.PREPROCESSING:  # tokenizer.json holds all that the older files did
        is_in_its_config = name in (_SPECIAL_TOKENS, "added_tokens.json") and _TOKENIZER_CONFIG in files
        return name in (_TOKENIZER, _TOKENIZER_CONFIG) or not (_TOKENIZER in files or is_in_its_config)
    if kind is FileKind.CODE:
        return f"{name.removesuffix('.py')}." in str(config.raw.get("auto_map"))
    if name == _GENERATION:  # unless config.json alone ends a reply at the same tokens
        stops = _json(theirs, name).get("eos_token_id")
        return stops is not None and _as_list(stops) != _as_list(config.text.get("eos_token_id"))
    return kind is FileKind.SETTINGS


def may_be_missed(name: str) -> bool:
    """Whether a file that is not needed may still matter."""
    kind = kind_of_file(name)
    return name == _GENERATION or kind is FileKind.CODE or (kind is FileKind.OTHER and name.endswith(TENSOR_SUFFIXES))


def is_superseded(name: str, ours: Folder) -> bool:
    """Whether loaders read tokenizer.json in its place."""
    return _is_the_tokenizers(name) and _TOKENIZER in ours.files


def changes_in(name: str, ours: Folder, theirs: Folder, *, is_resaved: bool) -> Changes:
    """Those in a JSON object that both have."""
    if name == _SPECIAL_TOKENS:
        return Changes(_special_tokens(ours, theirs), [])
    if name == _TOKENIZER:
        return _tokenizer_differences(_json(ours, name), _json(theirs, name), is_resaved=is_resaved)
    found = list(differences(_json(ours, name), _json(theirs, name)))
    if name in (_TOKENIZER_CONFIG, _GENERATION):
        mild = [each for each in found if _is_a_changed_setting(each)]
        if name == _GENERATION:
            return Changes(_lost_stops(found), mild)
        return Changes(_special_tokens(ours, theirs) + [each for each in mild if _changes_the_tokens(each)], mild)
    # A processor that is saved again gains its defaults, and may name another class.
    stated = [each for each in found if type(each.found) is type(each.wanted)]
    stated = [each for each in stated if not each.key.endswith(("_type", "_class"))]
    return Changes(found if _is_the_tokenizers(name) else stated, [each for each in found if each.found is ABSENT])


def _is_the_tokenizers(name: str) -> bool:
    return kind_of_file(name) is FileKind.PREPROCESSING and not name.endswith("processor_config.json")


def _as_list(value: object) -> list[object]:
    return sorted(value, key=repr) if isinstance(value, list) else [value]


def _json(folder: Folder, name: str) -> Json:
    return read_json(folder.files[name]) if name in folder.files else {}


def _is_a_changed_setting(difference: Difference) -> bool:
    key, found, wanted = difference
    if key in _HOW_TEXT_IS_CUT:
        return bool(found) != bool(wanted) and found is not ABSENT  # saving moves some into tokenizer.json
    if key == "tokenizer_class":
        classes = {name.removesuffix("Fast") for name in (found, wanted) if isinstance(name, str)}
        return len(classes.difference(_GENERIC_CLASSES)) > 1
    is_bookkeeping = key.endswith(
        ("_version", "_class", "name_or_path", "_file", "_tokens", "is_local", "chat_template")
    )
    return ABSENT not in difference and not is_bookkeeping and not key.partition(".")[0].endswith("_token")


def _changes_the_tokens(difference: Difference) -> bool:
    """A setting that only one side states may be its class's default, as `split_special_tokens` never is."""
    return difference.key in _HOW_TEXT_IS_CUT and (
        difference.wanted is not ABSENT or difference.key == "split_special_tokens"
    )


def _lost_stops(found: list[Difference]) -> list[Difference]:
    stops = (each for each in found if each.key == "eos_token_id" and each.wanted is not ABSENT)
    return [each for each in stops if any(stop not in _as_list(each.found) for stop in _as_list(each.wanted))]


def _special_tokens(ours: Folder, theirs: Folder) -> list[Difference]:
    """Versions of transformers disagree on which of the two files wins."""

    def named(folder: Folder, loser: str, winner: str) -> Json:
        stated = _json(folder, loser) | _json(folder, winner)
        tokens = {key: stated.get(key) for key in ("bos_token", "eos_token", "unk_token")}
        return {key: token.get("content") if isinstance(token, dict) else token for key, token in tokens.items()}

    orders = itertools.permutations((_TOKENIZER_CONFIG, _SPECIAL_TOKENS))
    found = (each for order in orders for each in differences(named(ours, *order), named(theirs, *order)))
    return [each for each in found if each.wanted is not ABSENT]


def _tokenizer_differences(found: Json, wanted: Json, *, is_resaved: bool) -> Changes:
    """Those in its tokens, and those in how text is cut up, which transformers may rebuild as it saves."""

    def parts(tokenizer: Json) -> tuple[Json, Json]:
        model = dict(tokenizer["model"]) if isinstance(tokenizer.get("model"), dict) else {}
        merges = model.pop("merges", None) or []
        tokens = {
            "vocab": model.pop("vocab", None),
            "merges": [" ".join(map(str, pair)) if isinstance(pair, list) else pair for pair in merges],
            "added_tokens": {str(each.get("content")): each.get("id") for each in _added_tokens(tokenizer)},
        }
        rest = {key: value for key, value in tokenizer.items() if key not in (*_NOT_THE_TOKENIZERS_OWN, "added_tokens")}
        return tokens, rest | {"model": {key: value for key, value in model.items() if value}}

    (our_tokens, our_rest), (their_tokens, their_rest) = parts(found), parts(wanted)
    tokens, rest = list(differences(our_tokens, their_tokens)), list(differences(our_rest, their_rest))
    if not is_resaved:
        return Changes(tokens + rest, [])
    # Saving lists the special tokens as added ones, under the numbers that they already have.
    special = {f"added_tokens.{each.get('content')}" for each in _added_tokens(found) if each.get("special")}
    tokens = [each for each in tokens if not (each.key in special and each.wanted is ABSENT)]
    lost_stages = [each for each in rest if each.found is ABSENT and "." not in each.key]
    return Changes(tokens + lost_stages, [each for each in rest if ABSENT not in each or each.key in _STAGES])


def _added_tokens(tokenizer: Json) -> list[Json]:
    listed = tokenizer.get("added_tokens")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def templates(folder: Folder) -> dict[str, str]:
    """Each chat template by its name, from whichever file transformers would take it."""
    found: dict[str, object] = {}
    for name in (_TOKENIZER_CONFIG, "chat_template.json"):
        stated = _json(folder, name).get("chat_template")
        if isinstance(stated, list):
            stated = {each.get("name"): each.get("template") for each in stated if isinstance(each, dict)}
        found |= stated if isinstance(stated, dict) else {"default": stated} if stated else {}
    for name, file in folder.files.items():
        if name == "chat_template.jinja" or (name.startswith(_TEMPLATE_FOLDER) and name.endswith(".jinja")):
            own = name.removeprefix(_TEMPLATE_FOLDER).removesuffix(".jinja") if "/" in name else "default"
            found[own] = read_bytes(file).decode(errors="replace")
    return {str(name): str(text).replace("\r\n", "\n").strip() for name, text in found.items()}
