"""Where an engine puts each stored matrix, and by what name it asks the quantization config about it.

Each matrix of a traced checkpoint is filled with a value of its own, and its config claims a quantization.
"""

import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch


def renames_of(mapper):
    """A `WeightsMapper` as pairs of a regex and its replacement, in the order that it applies them."""
    regexes = [(found.pattern, new) for found, new in getattr(mapper, "orig_to_new_regex", {}).items()]
    forms = {"substr": "{}", "prefix": "^{}", "suffix": "{}$"}
    literals = [
        (form.format(re.escape(old)), new)
        for kind, form in forms.items()
        for old, new in getattr(mapper, f"orig_to_new_{kind}").items()
    ]
    return [[old, new] for old, new in regexes + literals if isinstance(new, str)]


def _subclasses(cls):
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


class Spy:
    """It sits between the layers and an engine's quantization configs."""

    def __init__(self, config_class, maps_names, unquantized_method, expert_leaves):
        self._config_class, self._maps_names = config_class, maps_names
        self._unquantized_method, self._expert_leaves = unquantized_method, expert_leaves
        self._asked, self._members, self._packed = {}, {}, {}
        self._renames, self._later_renames = [], []

    @contextmanager
    def watching(self, floats=None):
        """The layers that ask by these names are built unquantized; by default, all are."""

        def asking(own):
            def ask(config, layer, prefix, *more, **options):
                self._asked[id(layer)] = prefix
                members = (config.packed_modules_mapping or {}).get(leaf := prefix.rpartition(".")[2], [])
                self._members[id(layer)] = list(members)
                self._packed |= {leaf: list(members)} if members else {}
                if floats is None or prefix in floats:
                    return self._unquantized_method(layer)
                return own(config, layer, prefix, *more, **options)

            return ask

        def renaming(own):
            def rename(config, mapper):
                (self._later_renames if self._asked else self._renames).extend(renames_of(mapper))
                return own(config, mapper)

            return rename

        with ExitStack() as stack:
            for cls in set(_subclasses(self._config_class)):
                for name, wrap in (("get_quant_method", asking), (self._maps_names, renaming)):
                    if name in vars(cls):
                        stack.enter_context(mock.patch.object(cls, name, wrap(vars(cls)[name])))
            yield

    def report(self, model):
        places = {}
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                module = model.get_submodule(name.rpartition(".")[0])
                places[name] = {"marks": marks_in(parameter), **self._describe(module)}
        return {
            "places": places,
            "renames": self._renames,
            "later_renames": self._later_renames,
            "packed": self._packed,
        }

    def _describe(self, module):
        classes = [cls.__name__ for cls in type(module).__mro__]
        found = {"asked": self._asked.get(id(module)), "members": self._members.get(id(module), [])}
        if hasattr(module, "w2_weight"):
            return found | {"kind": "experts", "leaves": self._expert_leaves(module)}
        if "VocabParallelEmbedding" in classes:
            return found | {"kind": "head" if "ParallelLMHead" in classes else "table"}
        is_split = module.weight.numel() < module.input_size * module.output_size if "LinearBase" in classes else False
        return found | {"kind": "linear", "cut": _cut_of(module, classes) if is_split else None}


def _cut_of(linear, classes):
    if "RowParallelLinear" in classes:
        return "cols"
    if "QKVParallelLinear" in classes:
        return "qkv"
    if getattr(linear.weight.weight_loader, "__self__", None) is not linear:  # the model's own code cuts it
        return "uneven"
    sizes = getattr(linear, "output_sizes", None) or [0]
    return "rows" if len(sizes) == 1 else len(sizes) if len(set(sizes)) == 1 else "uneven"


def marks_in(parameter):
    bits = parameter.data.to(torch.bfloat16).view(torch.int16).flatten()
    return torch.unique_consecutive(bits).unique().tolist()
