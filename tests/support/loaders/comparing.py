"""Whether the parameters that an engine loaded are, within rounding, those that it loaded from the source."""

import re

import torch

E4M3 = torch.float8_e4m3fn
POISON = {E4M3: 0x7F, torch.uint8: 0xFF, torch.int8: 0x80}  # NaN, NaN as e8m0, and -128
CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
SCALE = re.compile(r"((weight|input|proj)_(scale(_inv)?|offset)|deq_scale|quant_bias)$")
MAX_RELATIVE_RMS = 0.04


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


def decoded(model, name):
    """A parameter's values, and the scale of each if it is quantized."""
    parameter = model.get_parameter(name)
    if parameter.dtype not in (E4M3, torch.int8):
        return parameter.data, None
    parent, _, leaf = name.rpartition(".")
    scale = _scale_of_each_element(model.get_submodule(parent), leaf)
    return _floats(parameter) * scale, scale


def weights_of(model):
    """Those that the checkpoint filled."""
    found = {
        name: decoded(model, name)[0].float().clone() for name in stored_parameters(model) if not SCALE.search(name)
    }
    return {name: values for name, values in found.items() if not values.isnan().all()}


def differences(model, source):
    """Each parameter that is wrong, and how. Codes must be within a step of the source's values."""
    parameters = stored_parameters(model)
    if absent := source.keys() - parameters.keys():
        raise LookupError(f"the engine built another model than for the source, with no {min(absent)}")
    for name, parameter in parameters.items():
        if name.endswith("input_scale") and parameter.data.float().isnan().any():
            yield name, "it was never loaded"
        if name.endswith("input_offset") and (parameter.data.float().nan_to_num(-128) == -128).all():
            yield name, "it was never loaded"
    for name, expected in source.items():
        if parameters[name].shape != expected.shape:
            yield name, f"it is not {list(expected.shape)} as from the source"
            continue
        found, _ = decoded(model, name)
        found = found.float()
        if torch.equal(found, expected):
            continue
        is_filled = ~expected.isnan()  # the rest is padding
        error = torch.where(is_filled, found - expected, 0)
        sizes = torch.linalg.vector_norm(expected.nan_to_num(), dim=-1, keepdim=True) if error.ndim else expected.abs()
        rows = torch.linalg.vector_norm(error, dim=-1, keepdim=True) if error.ndim else error.abs()
        relative = rows.norm() / sizes.norm()
        if rows.isnan().any():
            yield name, f"{error.isnan().float().mean():.0%} of it was never loaded"
        elif relative > MAX_RELATIVE_RMS or (rows > 2 * MAX_RELATIVE_RMS * sizes).any():
            yield (
                name,
                f"its relative RMS error is {relative:.3f}, and {(rows / sizes).nan_to_num().max():.3f} in a row",
            )
