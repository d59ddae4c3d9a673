"""Whether the config, the index and the tensors tell one story."""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Fault
from ckptconv.formats.catalog import format_of
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import kind_of
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.model.groups import expert_of, fused_name, scheme_group
from ckptconv.schemes import BF16, F16
from ckptconv.storage.shards import missing_numbers

CONVERT_AGAIN = "convert it again from its source"


def check_structure(checkpoint: Checkpoint) -> Iterator[Fault]:
    yield from checkpoint.faults
    yield from (fault._replace(code="not-convertible") for fault in checkpoint.obstacles)
    yield from _files(checkpoint)
    hidden = checkpoint.shards.unreadable | {fault.subject for fault in checkpoint.faults}
    linted = checkpoint.dialect.lint(checkpoint.layers, checkpoint.tensors)
    yield from (fault for fault in linted if fault.subject not in hidden)
    yield from _claims(checkpoint)
    yield from _groups(checkpoint)
    for layer in checkpoint.layers.values():
        if layer.scheme:
            yield from _parts(checkpoint, layer)


def _files(checkpoint: Checkpoint) -> Iterator[Fault]:
    shards = checkpoint.shards
    if not checkpoint.config.exists:
        yield Fault(
            "no-config", "config.json", "there is no config.json, so no engine can load this", "copy it from the source"
        )
    if shards.index_name is None and not checkpoint.folder.only:
        for name in missing_numbers(shards.files):
            yield Fault(
                "missing-shard",
                name,
                f"{name} is absent, though the other shards' names count it",
                "finish the download",
            )
    if shards.index_name and not shards.faults:
        total = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
        claimed = (shards.metadata or {}).get("total_size", total)
        if shards.metadata is None or claimed != total:
            found = (
                "has no `metadata`, which transformers needs"
                if shards.metadata is None
                else f"claims {claimed!r:.30} bytes of {total:,}"
            )
            yield Fault(
                "index-size",
                shards.index_name,
                f"{shards.index_name} {found}",
                f'set "metadata": {{"total_size": {total}}}',
            )


def _claims(checkpoint: Checkpoint) -> Iterator[Fault]:
    dialect, is_declared = checkpoint.dialect, bool(checkpoint.dialect.settings)
    if is_declared != checkpoint.is_quantized and not (is_declared and checkpoint.faults):
        if is_declared:
            message, hint = (
                f"the config claims {dialect.name} quantization, but no tensor is quantized",
                "remove the stale quantization settings",
            )
        else:
            message, hint = (
                "tensors are quantized, but config.json has no quantization_config",
                "restore the one that came with them",
            )
        yield Fault("config-mismatch", "config.json", message, hint)
        return
    # compressed-tensors quantizes whatever it is not told to leave; other dialects' engines know better.
    expected = ("linear", "tower", "head") if dialect.name == CompressedTensors.name else ("linear", "tower")
    for name, layer in checkpoint.layers.items() if is_declared else ():
        claimed, actual, kind = dialect.claim(name), kind_of(layer.scheme), checkpoint.role(name).kind
        if claimed in (None, actual) or (actual, claimed, dialect.name) == ("fp4", "fp8", "fp8"):
            continue
        if actual == "float":
            expert = expert_of(name)
            aliases = (fused_name(name), *((expert.parent, layer.linears()[0].name) if expert else ()))
            is_listed = dialect.name != ModelSlim.name and any(dialect.claim(alias) == "float" for alias in aliases)
            if kind not in expected or is_listed or (kind == "head" and not name.endswith("lm_head")):
                continue
        code = "skip-list-optional" if kind == "tower" or checkpoint.is_mtp(name) else "skip-list"
        if actual == "float":
            yield Fault(
                code,
                name,
                f"{name} is unquantized, but engines will expect {claimed}: no skip list names it",
                "add its full name to the config's skip list",
            )
        elif claimed == "float":
            yield Fault(
                code,
                name,
                f"{name} is {actual}, but the config says to leave it unquantized",
                "take it off the config's skip list",
            )
        else:
            yield Fault("config-mismatch", name, f"{name} is {actual}, but the config says {claimed}", CONVERT_AGAIN)


def _groups(checkpoint: Checkpoint) -> Iterator[Fault]:
    kinds: dict[str, dict[object, Layer]] = {}
    for name, layer in checkpoint.layers.items():
        scheme = layer.scheme
        kind = scheme and (scheme.element, scheme.block, scheme.activations, scheme.packing)
        kinds.setdefault(scheme_group(name), {}).setdefault(kind, layer)
    for group, members in kinds.items():
        if len(members) > 1:
            found = " and ".join(
                f"{layer.name} is {format_of(layer, checkpoint.dialect.name)}" for layer in members.values()
            )
            yield Fault(
                "mixed-group",
                group,
                f"engines load {group} as one, but {found}",
                f"{CONVERT_AGAIN}, with one format for the group",
            )


def _parts(checkpoint: Checkpoint, layer: Layer) -> Iterator[Fault]:
    assert layer.scheme
    parts = layer.parts
    if checkpoint.dialect.name != ModelSlim.name:
        needed = {"input_scale": layer.scheme.is_static and "input_scale" not in parts}
        needed["global scale"] = layer.scheme.scale_dtype == "F8_E4M3" and not layer.matrix(0).second_scale
        for part in (part for part, is_absent in needed.items() if is_absent):
            yield Fault(
                "missing-part", layer.name, f"{layer.name} has no {part}, which its scheme needs", CONVERT_AGAIN
            )
        return
    wanted = "F32" if checkpoint.dtype == BF16 or expert_of(layer.name) else "I64"
    if (deq_scale := parts.get("deq_scale")) and deq_scale.dtype != wanted:
        message = f"{deq_scale.name} is {deq_scale.dtype}, but a {checkpoint.dtype.name} model needs {wanted}"
        yield Fault(
            "deq-scale-dtype",
            deq_scale.name,
            message,
            "serve it in the dtype that it was made for, and set that in config.json",
        )
    if layer.scheme.activations in ("dynamic", "mix") and layer.scheme.scale_dtype == F16.dtype:
        name = parts["scale"].name
        yield Fault(
            "f16-scale",
            name,
            f"{name} is F16, which the NPU's matmul can reject",
            "convert it to its own format again, which writes F32",
        )
