"""A gauge for `Judge.measure`: the memory that a rank's weights take, as they are loaded and once they are ready."""

import torch

_ABSORBED = ("w_kc", "w_vc")  # SGLang makes its copies of kv_b_proj as it loads


def measure(load, model):
    """`resident` is None where the steps after loading do not run without a GPU."""
    found = {"allocated": _by_storage(model.named_parameters()), "resident": None}
    not_weights = _by_storage(_tensors_of(model)).keys() - found["allocated"].keys()  # such as rotary tables
    not_weights = {name for name in not_weights if not name.endswith(_ABSORBED)}
    _answer_for_kernels(model)
    try:
        load.finish(model)
    except Exception as error:
        return found | {"error": repr(error)}
    resident = _by_storage(_tensors_of(model))
    return found | {"resident": {name: size for name, size in resident.items() if name not in not_weights}}


def _by_storage(tensors):
    """Each storage once, under its first name: its bytes, its dtype and its shape."""
    found = {}
    for name, tensor in tensors:
        if not tensor.is_meta and (storage := tensor.untyped_storage()).nbytes():
            found.setdefault(storage.data_ptr(), (name, [storage.nbytes(), str(tensor.dtype), list(tensor.shape)]))
    return dict(found.values())


def _tensors_of(model):
    yield from model.named_parameters()
    yield from model.named_buffers()
    for name, module in model.named_modules():
        for holder in (module, getattr(module, "impl", None)):
            held = getattr(holder, "__dict__", {}).items()
            yield from ((f"{name}.{key}", value) for key, value in held if isinstance(value, torch.Tensor))


def _answer_for_kernels(model):
    """MLA expands a quantized kv_b_proj in a GPU kernel. Only the shape of its answer matters here."""
    for name, module in model.named_modules():
        if name.endswith("kv_b_proj") and hasattr(module, "quant_method"):
            module.quant_method.apply = lambda layer, x, bias=None: x.new_zeros(len(x), layer.output_size_per_partition)
