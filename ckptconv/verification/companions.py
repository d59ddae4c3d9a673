"""The files beside the weights: whether they are whole, and whether they still mean what the source's do.

transformers rewrites a tokenizer whenever it saves one, and moves its parts between files. So the files are first
compared by their bytes, and where those differ, by what they hold.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.side_files import side_files
from ckptconv.errors import CkptconvError, Fault, refusal
from ckptconv.formats.calibration_file import SMOOTHING_RECORD
from ckptconv.storage.file_kinds import TENSOR_SUFFIXES, FileKind, kind_of_file
from ckptconv.storage.files import File, Folder, have_same_bytes, read_bytes, read_chunks
from ckptconv.storage.jsonfile import LFS_POINTER, Json, read_json
from ckptconv.verification.settings import ABSENT, Difference, differences

_READ_BY_LOADERS = (FileKind.PREPROCESSING, FileKind.SETTINGS)
_SMALL_BYTES = 1 << 20  # parsing a large vocabulary would take more memory than all the other checks
_TOKENIZER, _TOKENIZER_CONFIG, _GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TEMPLATE_FOLDER = "additional_chat_templates/"
_NOT_THE_TOKENIZERS_OWN = ("truncation", "padding")  # left behind by whatever last called it
_HOW_TEXT_IS_CUT = ("split_special_tokens", "add_prefix_space", "add_bos_token", "add_eos_token", "do_lower_case")
_GENERIC_CLASSES = ("TokenizersBackend", "PreTrainedTokenizer")
_STAGES = ("normalizer", "pre_tokenizer", "decoder")
_COPY_IT = "copy the source's, unless the change is meant"


def check_companions(folder: Folder, *, reads_values: bool) -> Iterator[Fault]:
    for name, file in folder.files.items():
        is_small = file.size <= _SMALL_BYTES
        if kind_of_file(name) in _READ_BY_LOADERS and not name.endswith(TENSOR_SUFFIXES) and (is_small or reads_values):
            try:
                _check_whole(name, file)
            except CkptconvError as error:
                if error.faults[0].code not in ("bad-json", "lfs-pointer", "truncated"):
                    raise
                yield error.faults[0]._replace(subject=name)


def _check_whole(name: str, file: File) -> None:
    if name.endswith(".json") and file.size <= _SMALL_BYTES and name != "modules.json":  # that one is a list
        read_json(file)
        return
    end, has_hole = b"", False
    for at, chunk in enumerate(read_chunks(file)):
        if at == 0 and chunk.startswith(LFS_POINTER):
            raise refusal("lfs-pointer", name, f"{file.label} is a Git LFS pointer", "run `git lfs pull`")
        end, has_hole = bytes(chunk.rstrip()[-1:]) or end, has_hole or b"\0" in chunk
    if not file.size or (name.endswith(".json") and (has_hole or end not in (b"}", b"]"))):
        raise refusal("truncated", name, f"{file.label} is cut short, or has a hole", "download or copy it again")


def compare_companions(
    checkpoint: Checkpoint, source: Checkpoint, damaged: set[str], *, reads_values: bool
) -> list[Fault]:
    """`damaged` are the checkpoint's files that are already reported."""
    ours, theirs = checkpoint.folder, source.folder
    if ours.only or theirs.only:
        return []
    faults: list[Fault] = []
    wanted = [name for name in side_files(source).copied if name not in (*damaged, SMOOTHING_RECORD)]
    for name in wanted:
        if name not in ours.files:
            faults += _lost(name, checkpoint, source)
    shared = [
        name for name in wanted if name in ours.files and kind_of_file(name) in (*_READ_BY_LOADERS, FileKind.CODE)
    ]
    read = [name for name in shared if reads_values or theirs.files[name].size <= _SMALL_BYTES]
    changed = [name for name in read if not have_same_bytes(ours.files[name], theirs.files[name])]
    try:
        # Each version of transformers saves a tokenizer with other keys.
        is_whole = _TOKENIZER_CONFIG in ours.files and _TOKENIZER_CONFIG not in damaged
        is_resaved = is_whole and _json(ours, _TOKENIZER_CONFIG).keys() != _json(theirs, _TOKENIZER_CONFIG).keys()
        for name in changed:
            faults += _changed(name, ours, theirs, is_resaved=is_resaved)
        if not any(map(_may_hold_a_template, damaged | {fault.subject for fault in faults})):
            faults += _templates_differ(ours, theirs)
    except CkptconvError as error:  # one of the source's, since the checkpoint's were found whole
        faults += [fault._replace(code="not-comparable") for fault in error.faults]
    return faults


def _may_hold_a_template(name: str) -> bool:
    return name == _TOKENIZER_CONFIG or "chat_template" in name


def _lost(name: str, checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Fault]:
    files, kind = checkpoint.folder.files, kind_of_file(name)
    if "chat_template" in name:
        return  # it may have moved, so the templates themselves are compared
    if name.endswith("processor_config.json"):
        is_needed = name == "processor_config.json" or "processor_config.json" not in files
    elif kind is FileKind.PREPROCESSING:  # tokenizer.json holds all that the older files did
        has_moved = _TOKENIZER in files or (
            name in (_SPECIAL_TOKENS, "added_tokens.json") and _TOKENIZER_CONFIG in files
        )
        is_needed = name in (_TOKENIZER, _TOKENIZER_CONFIG) or not has_moved
    elif kind is FileKind.CODE:
        is_needed = f"{name.removesuffix('.py')}." in str(checkpoint.config.raw.get("auto_map"))
    else:
        is_needed = kind is FileKind.SETTINGS and not (name == _GENERATION and _stops_alike(checkpoint, source))
    if is_needed:
        yield Fault("missing-file", name, f"{name} is in the source, but was dropped", _COPY_IT)
    elif name == _GENERATION or kind is FileKind.CODE or (kind is FileKind.OTHER and name.endswith(TENSOR_SUFFIXES)):
        yield Fault("file-tuned", name, f"{name} is in the source, but was dropped", _COPY_IT)


def _stops_alike(checkpoint: Checkpoint, source: Checkpoint) -> bool:
    """Whether config.json alone ends a reply at the same tokens."""
    stops = _json(source.folder, _GENERATION).get("eos_token_id")
    return stops is None or _as_list(stops) == _as_list(checkpoint.config.text.get("eos_token_id"))


def _as_list(value: object) -> list[object]:
    return sorted(value, key=repr) if isinstance(value, list) else [value]


def _json(folder: Folder, name: str) -> Json:
    return read_json(folder.files[name]) if name in folder.files else {}


def _changed(name: str, ours: Folder, theirs: Folder, *, is_resaved: bool) -> Iterator[Fault]:
    """At most one error and one warning for the file."""
    is_tokenizers = kind_of_file(name) is FileKind.PREPROCESSING and not name.endswith("processor_config.json")
    mild: list[Difference] = []
    if "chat_template" in name:
        return  # the templates themselves are compared
    if name == _SPECIAL_TOKENS:
        grave = _special_tokens(ours, theirs)
    elif not name.endswith(".json") or name == "modules.json":
        contents = (read_bytes(folder.files[name]).replace(b"\r\n", b"\n").strip() for folder in (ours, theirs))
        if len(set(contents)) > 1:
            is_superseded = is_tokenizers and is_resaved and _TOKENIZER in ours.files
            yield Fault(
                "file-tuned" if is_superseded else "file-differs", name, f"{name} is not the source's", _COPY_IT
            )
        return
    elif name == _TOKENIZER:
        grave, mild = _tokenizer_differences(_json(ours, name), _json(theirs, name), is_resaved=is_resaved)
    else:
        found = list(differences(_json(ours, name), _json(theirs, name)))
        if name in (_TOKENIZER_CONFIG, _GENERATION):
            mild = [each for each in found if _is_a_changed_setting(each)]
            grave = _lost_stops(found)
            if name == _TOKENIZER_CONFIG:
                grave = _special_tokens(ours, theirs) + [each for each in mild if _changes_the_tokens(each)]
        else:  # a processor that is saved again gains its defaults, and may name another class
            stated = [
                each
                for each in found
                if type(each.found) is type(each.wanted) and not each.key.endswith(("_type", "_class"))
            ]
            grave, mild = (found if is_tokenizers else stated), [each for each in found if each.found is ABSENT]
    for code, listed in (("file-differs", grave), ("file-tuned", [] if grave else mild)):
        if listed:
            yield listed[0].fault(code, name)._replace(subject=name, hint=_COPY_IT)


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
        difference.wanted is not ABSENT or difference.key == _HOW_TEXT_IS_CUT[0]
    )


def _lost_stops(found: list[Difference]) -> list[Difference]:
    stops = (each for each in found if each.key == "eos_token_id" and each.wanted is not ABSENT)
    return [each for each in stops if any(stop not in _as_list(each.found) for stop in _as_list(each.wanted))]


def _special_tokens(ours: Folder, theirs: Folder) -> list[Difference]:
    """Versions of transformers disagree on which of the two files wins."""

    def named(folder: Folder, order: tuple[str, ...]) -> Json:
        stated = _json(folder, order[0]) | _json(folder, order[1])
        tokens = {key: stated.get(key) for key in ("bos_token", "eos_token", "unk_token")}
        return {key: token.get("content") if isinstance(token, dict) else token for key, token in tokens.items()}

    orders = itertools.permutations((_TOKENIZER_CONFIG, _SPECIAL_TOKENS))
    found = (each for order in orders for each in differences(named(ours, order), named(theirs, order)))
    return [each for each in found if each.wanted is not ABSENT]


def _tokenizer_differences(found: Json, wanted: Json, *, is_resaved: bool) -> tuple[list[Difference], list[Difference]]:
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
        return tokens + rest, []
    # Saving lists the special tokens as added ones, under the numbers that they already have.
    special = {f"added_tokens.{each.get('content')}" for each in _added_tokens(found) if each.get("special")}
    tokens = [each for each in tokens if not (each.key in special and each.wanted is ABSENT)]
    lost_stages = [each for each in rest if each.found is ABSENT and "." not in each.key]
    return tokens + lost_stages, [each for each in rest if ABSENT not in each or each.key in _STAGES]


def _added_tokens(tokenizer: Json) -> list[Json]:
    listed = tokenizer.get("added_tokens")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _templates(folder: Folder) -> dict[str, str]:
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


def _templates_differ(ours: Folder, theirs: Folder) -> Iterator[Fault]:
    found = _templates(ours)
    for name, wanted in _templates(theirs).items():
        which = "chat_template" if name == "default" else f"chat_template `{name}`"
        if name not in found:
            yield Fault("missing-file", which, f"the {which} is in the source, but was dropped", _COPY_IT)
        elif found[name] != wanted:
            yield Fault("file-differs", which, f"the {which} is not the source's", _COPY_IT)
