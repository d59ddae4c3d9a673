"""Whether the parameters that an engine loaded are, within rounding, those that it loaded from the source."""

import re

import torch

E4M3 = torch.float8_e4m3fn
POISON = {E4M3: 0x7F, torch.uint8: 0xFF, torch.int8: 0x80}  # NaN, NaN as e8m0, and -128
CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
SCALE = re.compile(r"((weight|input|proj)_(scale(_inv|_2)?|global_scale|offset)|deq_scale|quant_bias|scale_bias)$")
_INPUT_SCALES = ("input_scale", "input_global_scale")
MAX_RELATIVE_RMS = {8: 0.04, 4: 0.17}  # by the bits of a code
_WHOLE_ROWS_RMS = 0.32  # in four bits, a rank's share of a row can be much smaller than the rest
_E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored_parameters(model):
    """All but attention's own cache scales, which have defaults."""
    return {name: found for name, found in model.named_parameters() if not CACHE_SCALE.search(name)}


def poison(model):
    for parameter in stored_parameters(model).values():
        if parameter.dtype in POISON:
            parameter.data.view(torch.uint8).fill_(POISON[parameter.dtype])
        elif parameter.is_floating_point():
            parameter.data.fill_(torch.nan)


_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(E4M3).float()


def _floats(tensor):
    if tensor.dtype == E4M3:  # several times faster than torch's cast
        return _E4M3_VALUES.index_select(0, tensor.data.view(torch.uint8).flatten().int()).view(tensor.shape)
    return (tensor.data.view(torch.float8_e8m0fnu) if tensor.dtype == torch.uint8 else tensor.data).float()


def _block_of(module):
    method = getattr(module, "quant_method", None)
    holders = (method, module, getattr(module, "scheme", None), getattr(method, "quant_config", None))
    found = (getattr(holder, key, None) for holder in holders for key in ("scale_block_size", "weight_block_size"))
    weights = getattr(getattr(module, "quantization_scheme", None), "weights", None)
    return next(filter(None, found), None) or getattr(weights, "block_structure", None)


def _scale_of_each_element(module, leaf):
    """Scales laid over the weight as kernels lay them: one grid from its first row, whatever was fused into it."""
    weight = getattr(module, leaf)
    stored = (getattr(module, leaf + end, None) for end in ("_scale_inv", "_scale"))
    if hasattr(module, "deq_scale"):  # a static Ascend layer multiplies by the product of its two scales
        return (module.deq_scale.data / module.input_scale.data.float().max()).view(-1, 1)
    if (scale := next((found for found in stored if found is not None), None)) is None:
        return torch.ones(())
    is_mx, scale = scale.dtype == torch.uint8, _floats(scale)
    *stack, rows, cols = weight.shape
    if scale.ndim < weight.ndim:  # one for each fused member, or for each row
        scale = scale.reshape(*stack, -1)
        widths = getattr(module, "logical_widths", None) or []
        if len(widths) != scale.shape[-1]:
            widths = [rows // scale.shape[-1]] * scale.shape[-1]
        return scale.repeat_interleave(torch.tensor(widths), -1).unsqueeze(-1)
    if scale.shape == (*stack, rows, 1):
        return scale
    tall, wide = (1, 32) if is_mx else _block_of(module) or (128, 128)
    grid = scale.repeat_interleave(tall, -2).repeat_interleave(wide, -1)
    return torch.nn.functional.pad(grid, (0, cols - grid.shape[-1], 0, rows - grid.shape[-2]))  # crops, or leaves 0


def _beside(module, leaf, *ends):
    return next((found.data for end in ends if (found := getattr(module, leaf + end, None)) is not None), None)


def _nibbles(packed):
    data = packed.contiguous().view(torch.uint8).int()
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _four_bit(module, leaf):
    """Its values as the kernel takes them, if the parameter holds 4-bit codes."""
    packed, scale = _beside(module, leaf, "_packed", ""), _beside(module, leaf, "_scale", "_scale_inv")
    if scale is None or packed.dtype not in (torch.int32, torch.uint8, torch.int8):
        return None
    if packed.dtype == torch.int8 and scale.shape[-2:] == (2 * packed.shape[-2], 1):  # Ascend pairs rows
        codes = (_nibbles(packed.mT).mT ^ 8) - 8
    elif packed.dtype == torch.int8 and (scale.ndim < packed.ndim or scale.shape[-1] * 64 != packed.shape[-1]):
        return None
    elif packed.dtype == torch.int8:
        codes = (_nibbles(packed) ^ 8) - 8
    elif packed.dtype == torch.uint8:
        codes = _E2M1_VALUES[_nibbles(packed)]
    else:
        zeros = _beside(module, leaf, "_zero_point")
        if packed.shape[-2] != scale.shape[-2]:  # some hold their experts [in, out]
            packed, scale, zeros = packed.mT, scale.mT, None if zeros is None else zeros.mT
        codes = _nibbles(packed)
        codes -= 8 if zeros is None else _nibbles(zeros.mT).mT.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    values = codes * _floats(scale).repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    for end, apply in (("_global_scale", torch.div), ("_scale_2", torch.mul)):
        if (overall := _beside(module, leaf, end)) is not None:  # of a fused matrix's, kernels get only one
            one = overall.reshape(len(values), -1)[:, :1, None] if values.ndim == 3 else overall.max()
            values = apply(values, one)
    methods = getattr(module, "scheme", None), getattr(module, "quant_method", None)
    if leaf == "w13_weight" and any(getattr(method, "load_up_proj_weight_first", False) for method in methods):
        values = values.roll(values.shape[1] // 2, 1)
    return values


def _has_a_wrong_scale_bias(module, leaf, values):
    stored = _beside(module, leaf.removesuffix("weight"), "scale_bias")
    if stored is None:
        return False
    return not ((stored.sum(-1) - 8 * values.sum(-1)).abs() <= values.norm(dim=-1) / 100).all()


def decoded(model, name):
    """A parameter's values, and the bits of its codes if it is quantized."""
    parent, _, leaf = name.rpartition(".")
    if (values := _four_bit(model.get_submodule(parent), leaf)) is not None:
        return values, 4
    parameter = model.get_parameter(name)
    if parameter.dtype not in (E4M3, torch.int8):
        return parameter.data, None
    return _floats(parameter) * _scale_of_each_element(model.get_submodule(parent), leaf), 8


def weights_of(model):
    """Those that the checkpoint filled."""
    found = {
        name: decoded(model, name)[0].float().clone() for name in stored_parameters(model) if not SCALE.search(name)
    }
    return {name: values for name, values in found.items() if not values.isnan().all()}


def _layer_number(name):
    return next(iter(re.findall(r"\.(\d+)\.", name)), None)


def _is_four_bit(model, name):
    parent, _, leaf = name.rpartition(".")
    return _four_bit(model.get_submodule(parent), leaf.partition("input_")[0] + "weight") is not None


def _without_padding(experts, shape, halves):
    """Some kernels round the sizes of experts up."""
    _, rows, cols = shape
    return experts.unflatten(1, (halves, -1))[:, :, : rows // halves, :cols].flatten(1, 2)


def differences(model, source, stored, limit=None):
    """Each parameter that is wrong, and how. Codes must be within a step of the source's values, or within `limit`.

    `stored` are the names of the checkpoint's tensors.
    """
    # In any other decoder layer, a 4-bit linear needs no input scale, or has a default.
    static = {_layer_number(name) for name in stored if name.endswith(_INPUT_SCALES)}
    has_packed_experts = any(".experts." in name and name.endswith("_packed") for name in stored)
    parameters = stored_parameters(model)
    if absent := source.keys() - {name.removesuffix("_packed") for name in parameters}:
        raise LookupError(f"the engine built another model than for the source, with no {min(absent)}")
    for name, parameter in parameters.items():
        if (
            name.endswith(_INPUT_SCALES)
            and parameter.data.float().isnan().any()
            and (_layer_number(name) in static or not _is_four_bit(model, name))
        ):
            yield name, "it was never loaded"
        if name.endswith("input_offset") and (parameter.data.float().nan_to_num(-128) == -128).all():
            yield name, "it was never loaded"
    for name, expected in source.items():
        found, bits = decoded(model, name)
        if bits == 4 and found.ndim == 3 and len(found) == len(expected):
            is_gated = expected.shape[1] == 2 * source.get(name.replace("w13", "w2"), expected).shape[2]
            found = _without_padding(found, expected.shape, halves=2 if "w13" in name and is_gated else 1)
        if found.shape != expected.shape:
            yield name, f"it is not {list(expected.shape)} as from the source"
            continue
        was_packed = has_packed_experts and ".experts." in name  # transformers decodes them as it loads
        found, most = found.float(), limit or MAX_RELATIVE_RMS[bits or (4 if was_packed else 8)]
        parent, _, leaf = name.rpartition(".")
        if bits == 4 and not limit and any(each.endswith("scale_bias") for each in stored):
            most = _WHOLE_ROWS_RMS
        if bits == 4 and _has_a_wrong_scale_bias(model.get_submodule(parent), leaf, found):
            yield name, "its scale_bias is not that of its weights"
        if torch.equal(found, expected):
            continue
        is_filled = ~expected.isnan()  # the rest is padding
        error = torch.where(is_filled, found - expected, 0)
        sizes = torch.linalg.vector_norm(expected.nan_to_num(), dim=-1, keepdim=True) if error.ndim else expected.abs()
        rows = torch.linalg.vector_norm(error, dim=-1, keepdim=True) if error.ndim else error.abs()
        relative = rows.norm() / sizes.norm()
        if rows.isnan().any():
            yield name, f"{error.isnan().float().mean():.0%} of it was never loaded"
        elif relative > most or (rows > 2 * most * sizes).any():
            yield (
                name,
                f"its relative RMS error is {relative:.3f}, and {(rows / sizes).nan_to_num().max():.3f} in a row",
            )
