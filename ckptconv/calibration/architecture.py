"""transformers' own model and tokenizer for a checkpoint, with no weights and none of the checkpoint's code."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ckptconv import limits
from ckptconv.calibration.text import read_text
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.catalog import TRANSFORMERS
from ckptconv.errors import CkptconvError, Code, refusal, require_extra
from ckptconv.model.config import CONFIG_NAME
from ckptconv.storage.files import Location, io_failure, read_bytes
from ckptconv.storage.jsonfile import encode_json

_TOKENIZER_FILES = ("tokenizer", "special_tokens", "added_tokens", "vocab", "merges", "spiece", "tekken")
_SEQUENCE_LENGTH = 512
_FEWEST_TOKENS = 16
_CHARACTERS_PER_TOKEN = 12  # at most, in any text worth calibrating on
_PIECE_CHARACTERS = 100_000  # a tokenizer takes over 100 bytes for each character that it is given at once
PASS_TOKENS = 8192  # about as many go through the model together
WITHOUT_RUNNING = "use a dynamic format, and check it with `ckptconv verify --against`"
_TESTED_RELEASE = f"run `pip install transformers=={TRANSFORMERS.version}`, which this ckptconv was tested with"


def _transformers() -> Any:
    require_extra("running a model", "transformers")
    import transformers

    return transformers


@contextmanager
def _internals() -> Iterator[None]:
    """Around each use of what transformers does not promise to keep."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        release = f"transformers {_transformers().__version__}"
        message = f"{release} has changed internals that ckptconv relies on; the checkpoint is not at fault: {error}"
        raise refusal(Code.MISSING_EXTRA, "transformers", message, f"upgrade ckptconv, or {_TESTED_RELEASE}") from error


@contextmanager
def model_failures(checkpoint: Checkpoint) -> Iterator[None]:
    """Around all that runs a model: transformers may reject its config, or be unable to run it a layer at a time."""
    try:
        yield
    except CkptconvError:
        raise
    except OSError as error:
        raise io_failure("use", error.filename or checkpoint.folder.location, error) from error
    except Exception as error:
        location, version = checkpoint.folder.location, _transformers().__version__
        message = f"transformers {version} cannot run {location}: {type(error).__name__}: {error!s:.300}"
        hint = f"check config.json, and that one decoder layer fits in memory; or {WITHOUT_RUNNING}"
        if version != TRANSFORMERS.version:
            hint = f"{_TESTED_RELEASE}; if that fails too, {hint}"
        raise refusal(Code.CANNOT_RUN, location, message, hint) from error


def _config(checkpoint: Checkpoint) -> Any:
    transformers, kind = _transformers(), checkpoint.config.model_type
    if kind not in transformers.CONFIG_MAPPING:
        release = f"transformers {transformers.__version__}"
        message = f"{release} has no model_type {kind!r}, and a checkpoint's own code is never run"
        hint = "upgrade transformers, or use a dynamic format, which needs no calibration"
        raise refusal(Code.UNSUPPORTED, CONFIG_NAME, message, hint)
    text = encode_json(checkpoint.config.rewritten(checkpoint.dtype, None))
    # transformers saves infinity as {"__float__": "Infinity"}.
    settings = json.loads(text, object_hook=lambda it: float(it["__float__"]) if it.keys() == {"__float__"} else it)
    return transformers.CONFIG_MAPPING[kind].from_dict(settings)


def empty_model(checkpoint: Checkpoint, device: torch.device) -> Any:
    """A float32 model whose parameters take no memory. Its computed buffers, such as rotary tables, are real."""
    transformers, config = _transformers(), _config(checkpoint)
    sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_decoder = sees_images or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_decoder or config.is_encoder_decoder or checkpoint.config.family.is_encoder:
        message = f"{checkpoint.config.model_type} is not a causal language model"
        raise refusal(Code.UNSUPPORTED, CONFIG_NAME, message, WITHOUT_RUNNING)
    auto = transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    with torch.device("meta"):  # eager experts are plain linears, which can be watched one by one
        model = auto.from_config(config, dtype=torch.float32, experts_implementation="eager", trust_remote_code=False)
    _compute_buffers(model, model, device)
    return model.eval().requires_grad_(False)


def _compute_buffers(module: Any, owner: Any, device: torch.device) -> None:
    """As in `from_pretrained`, each is filled by the nearest model above it. One that none fills is left as NaN."""
    owner = module if isinstance(module, _transformers().PreTrainedModel) else owner
    if any(True for _ in module.buffers()):
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(
                module, name, torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device=device)
            )
        for child in module.children():
            _compute_buffers(child, owner, device)
        with _internals():
            fill = owner._init_weights
        fill(module)


def empty_cache(model: Any) -> Any:
    return _transformers().DynamicCache(config=model.config)


def tied_weights(model: Any) -> dict[str, str]:
    """The name of the parameter that each tied one repeats."""
    with _internals():
        return dict(model.all_tied_weights_keys or {})


def saved_tensors(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would write for a model of that config, with no values."""
    model = empty_model(checkpoint, torch.device("cpu"))
    dtype, tied = getattr(torch, checkpoint.dtype.name), tied_weights(model)
    tensors = {
        name: it.to("meta", dtype if it.is_floating_point() else None)
        for name, it in model.state_dict().items()
        if name not in tied
    }
    with _internals():
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, tensors))


def renamer(model: Any) -> Callable[[str], str]:
    """From a stored name to the model's own."""
    with _internals():
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    known = model.state_dict().keys()

    def rename(name: str) -> str:
        with _internals():
            for renaming in renamings if name not in known else ():
                name, _ = renaming.rename_source_key(name)
        prefixed = f"{model.base_model_prefix}.{name}"
        return prefixed if name not in known and prefixed in known else name

    return rename


def token_batch(checkpoint: Checkpoint, text: Location, max_tokens: int) -> torch.Tensor:
    """The text's first tokens, cut into sequences of one length."""
    if not _FEWEST_TOKENS <= max_tokens <= limits.TOKENS:
        hint = f"give {_FEWEST_TOKENS} to {limits.TOKENS:,}"
        raise refusal(Code.BAD_OPTION, "--max-tokens", f"cannot run on {max_tokens:,} tokens", hint)
    content = read_text(text, max_tokens * _CHARACTERS_PER_TOKEN)
    tokenizer = _tokenizer(checkpoint)
    first = tokenizer("a")["input_ids"][:1]
    start = first if first == [tokenizer.bos_token_id] else []
    pieces = (content[at : at + _PIECE_CHARACTERS] for at in range(0, len(content), _PIECE_CHARACTERS))
    encoded = (tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"] for piece in pieces)
    ids = list(itertools.islice(itertools.chain.from_iterable(encoded), max_tokens))
    if len(ids) < _FEWEST_TOKENS:
        raise refusal(Code.BAD_TEXT, text, f"{text} holds only {len(ids)} tokens", "give some thousands of words")
    if max(ids) >= (checkpoint.config.number("vocab_size") or max(ids) + 1):
        message = f"the tokenizer gives token {max(ids)}, past the model's vocabulary"
        raise refusal(Code.BAD_CONFIG, "tokenizer", message, "put this model's own tokenizer files in its folder")
    longest = min(
        _SEQUENCE_LENGTH, checkpoint.config.number("max_position_embeddings", "n_positions") or _SEQUENCE_LENGTH
    )
    count = -(-len(ids) // max(longest - len(start), 1))
    length = len(ids) // count
    return torch.tensor([start + ids[at * length : (at + 1) * length] for at in range(count)])


def in_passes(tokens: torch.Tensor) -> list[torch.Tensor]:
    """The sequences in batches that bound the memory, each of them spread over the whole text."""
    count = -(-len(tokens) // (PASS_TOKENS // tokens.shape[1] + 1))
    return [tokens[first::count] for first in range(count)]


def _tokenizer(checkpoint: Checkpoint) -> Any:
    config, location = _config(checkpoint), checkpoint.folder.location
    files = {
        name: file
        for name, file in checkpoint.folder.files.items()
        if name.startswith(_TOKENIZER_FILES) and "/" not in name
    }
    hint = "put the model's tokenizer.json and tokenizer_config.json in its folder"
    if not files:
        raise refusal(Code.NO_TOKENIZER, location, f"{location} has no tokenizer files", hint)
    with tempfile.TemporaryDirectory() as folder:
        for name, file in files.items():
            Path(folder, name).write_bytes(read_bytes(file))
        Path(folder, CONFIG_NAME).write_bytes(encode_json({"model_type": config.model_type}))
        try:
            return _transformers().AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            message = f"the tokenizer of {location} does not load: {error!s:.200}"
            raise refusal(Code.NO_TOKENIZER, location, message, hint) from error
