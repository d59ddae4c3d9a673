"""A checkpoint's attention layers that keep a KV cache, and the scales that it stores for an FP8 one."""

from __future__ import annotations

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, refusal
from ckptconv.formats.cache_forms import KEY_LEAVES, SCHEME_KEY, SIDES, Declared, place_of
from ckptconv.formats.layer import Layer
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.scales import widen
from ckptconv.model.groups import decoder_layer
from ckptconv.model.roles import is_in_tower
from ckptconv.schemes import F32, FLOATS
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader

StoredScales = dict[str, dict[str, Tensor]]  # by attention layer, and then "k" or "v"
_UNCACHED = ("indexer", "linear_attn", "cross_att", "encoder_attn")
_RECURRENT_TYPES = ("linear", "mamba", "conv", "recurrent")


def attention_layers(checkpoint: Checkpoint) -> dict[str, Layer]:
    """Those that cache keys and values, draft layers' too, as far as names tell. Each has its linear for keys."""
    found = {}
    for name, layer in checkpoint.layers.items():
        module, _, leaf = name.rpartition(".")
        if leaf in KEY_LEAVES and decoder_layer(name) and _keeps_a_cache(checkpoint, module):
            found[module] = layer
    return found


def _keeps_a_cache(checkpoint: Checkpoint, module: str) -> bool:
    if is_in_tower(module) or any(word in module for word in _UNCACHED):
        return False
    place, text = decoder_layer(f"{module}."), checkpoint.config.text
    types = text.get("layer_types") or text.get("attn_type_list")
    if place and isinstance(types, list) and place.number < len(types) and not checkpoint.is_mtp(module):
        kind = types[place.number]
        if kind == 0 or any(word in str(kind) for word in _RECURRENT_TYPES):
            return False
    return f"{module}.A_log" not in checkpoint.tensors


def fp8_scales(checkpoint: Checkpoint) -> StoredScales:
    """Empty if its scales are for a cache of another type. Tools also give some to towers, which keep no cache."""
    dialect, found = checkpoint.dialect, StoredScales()
    declared = dialect.declared_cache(dialect.settings)
    if not dialect.has_fp8_cache_scales or declared is Declared.OTHER:
        return found
    names_a_cache = declared is Declared.FP8 or dialect.settings.get(SCHEME_KEY)
    for tensor in checkpoint.cache_scales:
        if tensor.name.endswith(".output_scale") and not names_a_cache:  # a linear's own, perhaps for INT8
            continue
        place = place_of(tensor.name)
        if place and tensor.dtype in FLOATS and _keeps_a_cache(checkpoint, place.attention):
            found.setdefault(place.attention, {}).update(dict.fromkeys(place.sides, tensor))
    return found


def lacking_scales(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each attention layer and side that has none. Draft layers need none, since no text runs them."""
    stored = fp8_scales(checkpoint)
    modules = (module for module in attention_layers(checkpoint) | stored if not checkpoint.is_mtp(module))
    return [(module, side) for module in modules for side in SIDES if side not in stored.get(module, ())]


def read_scale(tensor: Tensor, hint: str) -> HostArray:
    """Its one value, or one for each head."""
    with Reader(sequential=False) as reader:
        values = widen(reader.bits(tensor), tensor.dtype)
    if not ((values > 0) & (values <= F32.max_value)).all():
        raise refusal(Code.BAD_SCALE, tensor.name, f"{tensor.name} is zero, negative or not finite", hint)
    return values
