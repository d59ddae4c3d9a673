"""Whether the config, the index and the tensors tell one story."""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.checkpoint.cache_scales import fp8_scales, lacking_scales
from ckptconv.checkpoint.completeness import Inventory
from ckptconv.checkpoint.layer_gaps import has_uniform_layers
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.side_files import missing_files
from ckptconv.errors import Code, Fault
from ckptconv.formats.cache_forms import Declared
from ckptconv.formats.dialect import CONVERT_AGAIN, kind_of
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of, fused_name, scheme_group
from ckptconv.verification.shapes import check_shapes


def check_structure(checkpoint: Checkpoint) -> Iterator[Fault]:
    yield from checkpoint.faults
    yield from (fault._replace(code=Code.NOT_CONVERTIBLE) for fault in checkpoint.obstacles)
    yield from _files(checkpoint)
    yield from _empty_weights(checkpoint)
    hidden = checkpoint.shards.unreadable | {fault.subject for fault in checkpoint.faults}
    linted = checkpoint.dialect.lint(checkpoint.layers, checkpoint.tensors)
    if checkpoint.shards.hides_unknown_tensors:
        linted = [fault for fault in linted if fault.code != Code.MISSING_TENSOR]
    yield from (fault for fault in linted if fault.subject not in hidden)
    yield from _claims(checkpoint)
    yield from _groups(checkpoint)
    yield from _cache_scales(checkpoint)
    for layer in checkpoint.layers.values():
        if layer.scheme:
            yield from checkpoint.dialect.lint_layer(layer, layer.scheme, checkpoint.dtype)
    inventory = Inventory(checkpoint)
    yield from inventory.absences()
    yield from inventory.oddities()
    if inventory.main_stack and has_uniform_layers(checkpoint.config):
        yield from check_shapes(checkpoint, inventory.main_stack)


def _files(checkpoint: Checkpoint) -> Iterator[Fault]:
    shards, index = checkpoint.shards, checkpoint.shards.index_name
    if not checkpoint.config.exists:
        message = "there is no config.json, so no engine can load this"
        yield Fault(Code.NO_CONFIG, "config.json", message, "copy it from the source")
    if shards.is_pickled:
        message = f"the weights are pickled ({shards.files[0]}), and a loader that opens a pickle may run its code"
        yield Fault(Code.PICKLE, shards.files[0], message, "`ckptconv convert` writes them as safetensors")
    if shards.wrapped:
        stored, name = shards.wrapped
        message = f"{stored} has a trainer's prefix, so loaders will not take it for {name}"
        yield Fault(Code.TRAINER_PREFIX, stored, message, "`ckptconv convert` takes the prefix off every name")
    yield from missing_files(checkpoint, checkpoint.folder.gaps)
    if not (index or shards.faults) and len(shards.files) > 1 and shards.files[0].startswith("model"):
        message = "there is no model.safetensors.index.json, without which some loaders do not find the shards"
        yield Fault(Code.NO_INDEX, "model.safetensors.index.json", message, "download it, or convert the checkpoint")
    if index and not (shards.faults or shards.is_pickled):
        total = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        hint = f'set "metadata": {{"total_size": {total}}}'
        if shards.metadata is None:
            yield Fault(Code.INDEX_SIZE, index, f"{index} has no `metadata`, which some loaders need", hint)
        elif (claimed := shards.metadata.get("total_size", total)) != total:
            yield Fault(Code.INDEX_SIZE, index, f"{index} claims {claimed!r:.30} bytes of {total:,}", hint)


def _empty_weights(checkpoint: Checkpoint) -> Iterator[Fault]:
    weights = (tensor for tensor in checkpoint.others if not tensor.numel and tensor.name.endswith(".weight"))
    for tensor in weights:
        if checkpoint.role(tensor.name.removesuffix(".weight")).kind in ("linear", "embedding", "head"):
            hint = "a sharded trainer saved it without gathering its weights; gather them, and save it again"
            yield Fault(Code.SHAPE_MISMATCH, tensor.name, f"{tensor.name} holds no values", hint)


def _claims(checkpoint: Checkpoint) -> Iterator[Fault]:
    dialect = checkpoint.dialect
    if not dialect.settings:
        if checkpoint.is_quantized:
            message = "tensors are quantized, but config.json has no quantization_config"
            yield Fault(Code.CONFIG_MISMATCH, "config.json", message, "restore the one that came with them")
    elif not (checkpoint.is_quantized or checkpoint.faults):
        message = f"the config claims {dialect.name} quantization, but no tensor is quantized"
        yield Fault(Code.CONFIG_MISMATCH, "config.json", message, "remove the stale quantization settings")
    else:
        for layer in checkpoint.layers.values():
            yield from _claim(checkpoint, layer)


def _claim(checkpoint: Checkpoint, layer: Layer) -> Iterator[Fault]:
    name, dialect = layer.name, checkpoint.dialect
    claimed, actual = dialect.claim(layer.stored_name), kind_of(layer.scheme)
    if claimed is None or dialect.bears_out(claimed, actual):
        return
    is_optional = checkpoint.role(name).kind == "tower" or checkpoint.is_mtp(name)
    code = Code.SKIP_LIST_OPTIONAL if is_optional else Code.SKIP_LIST
    if actual == "float":
        if not _engines_leave_alone(checkpoint, layer):
            message = f"{name} is unquantized, but engines will expect {claimed}: no skip list names it"
            yield Fault(code, name, message, "add its full name to the config's skip list")
    elif claimed == "float":
        message = f"{name} is {actual}, but the config says to leave it unquantized"
        yield Fault(code, name, message, "take it off the config's skip list")
    else:
        yield Fault(Code.CONFIG_MISMATCH, name, f"{name} is {actual}, but the config says {claimed}", CONVERT_AGAIN)


def _engines_leave_alone(checkpoint: Checkpoint, layer: Layer) -> bool:
    """Whether a float layer that no skip list names in full is safe all the same."""
    name, dialect, kind = layer.name, checkpoint.dialect, checkpoint.role(layer.name).kind
    is_exposed_head = name.endswith("lm_head") and dialect.quantizes_heads
    if kind not in ("linear", "tower") and not is_exposed_head:
        return True
    aliases = [fused_name(name)]
    if expert := expert_of(name):
        aliases += [expert.parent, layer.linears()[0].name]
    return not dialect.lists_every_module and any(dialect.claim(alias) == "float" for alias in aliases)


def _cache_scales(checkpoint: Checkpoint) -> Iterator[Fault]:
    dialect, shards = checkpoint.dialect, checkpoint.shards
    if (
        dialect.declared_cache(dialect.settings) is not Declared.FP8
        or shards.unreadable
        or shards.hides_unknown_tensors
    ):
        return
    lacking, hint = lacking_scales(checkpoint), f"{CONVERT_AGAIN}, with --kv-dtype fp8 and --text FILE"
    if fp8_scales(checkpoint):
        for module, side in lacking:
            message = f"the config declares an FP8 KV cache, but {module} has no {side}_scale with one value"
            yield Fault(Code.MISSING_PART, module, message, hint)
    elif lacking:  # some releases are meant so
        message = "the config declares an FP8 KV cache with no scales, so engines take 1, which clips values over 448"
        yield Fault(Code.UNSCALED_CACHE, "config.json", message, hint)


def _groups(checkpoint: Checkpoint) -> Iterator[Fault]:
    kinds: dict[str, dict[object, Layer]] = {}
    for name, layer in checkpoint.layers.items():
        scheme = layer.scheme
        kind = scheme and (scheme.element, scheme.block, scheme.activations)
        kinds.setdefault(scheme_group(name), {}).setdefault(kind, layer)
    for group, members in kinds.items():
        if len(members) > 1:
            found = [f"{layer.name} is {checkpoint.format_of(layer)}" for layer in members.values()]
            message = f"engines load {group} as one, but {' and '.join(found)}"
            yield Fault(Code.MIXED_GROUP, group, message, f"{CONVERT_AGAIN}, with one format for the group")
