"""From a module's name in a trainer's memory to its name in a checkpoint. For most models they are the same."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import CkptconvError, Code
from ckptconv.formats.layer import NO_PARTS, Layer, Piece
from ckptconv.model.groups import expert_of, same_expert
from ckptconv.model.projections import DOWN


class StoredNames:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.advice = ""  # the end of a hint, for a name that was not found

    def linear(self, module: str) -> Piece | None:
        """A matrix, or one expert's part of a stack."""
        linears = self._checkpoint.linears
        if module in linears:
            return linears[module]
        if (expert := expert_of(module)) and expert.part:
            return self.experts(expert.parent).get(
                same_expert(f"{self._parent(expert.parent)}.{expert.number}.{expert.leaf}")
            )
        return linears.get(self._stored(f"{module}.weight").removesuffix(".weight"))

    def experts(self, parent: str) -> dict[object, Piece]:
        """The linears of a module of routed experts, by `same_expert`."""
        return self._experts.get(self._parent(parent), {})

    def stack(self, name: str, count: int) -> tuple[str, list[Piece]]:
        """The usual name of a stack of that many experts, and its linears in order; none if it is not the whole."""
        expert = expert_of(name)
        if expert is None:
            return name, []
        members, usual = self.experts(expert.parent), f"{self._parent(expert.parent)}.{expert.leaf}"
        keys = [same_expert(it.name) for it in Layer(usual, NO_PARTS, (count, 2, 1)).linears()]
        is_whole = (
            members.keys() >= set(keys) and same_expert(f"{self._parent(expert.parent)}.{count}.{DOWN}") not in members
        )
        return usual, [members[key] for key in keys] if is_whole else []

    def tensor(self, name: str) -> str | None:
        """One that is no matrix."""
        found = name if name in self._others else self._stored(name)
        return found if found in self._others else None

    def is_plain(self, name: str) -> bool:
        return name in self._others

    def _parent(self, parent: str) -> str:
        return parent if parent in self._experts else self._aliases.get(parent, parent)

    def _stored(self, name: str) -> str:
        return self._aliases.get(name) or self._rename(name)

    @cached_property
    def _others(self) -> set[str]:
        return {tensor.name for tensor in self._checkpoint.others}

    @cached_property
    def _experts(self) -> dict[str, dict[object, Piece]]:
        found: dict[str, dict[object, Piece]] = {}
        for name, piece in self._checkpoint.linears.items():
            if expert := expert_of(name):
                found.setdefault(expert.parent, {})[same_expert(name)] = piece
        return found

    @cached_property
    def _aliases(self) -> dict[str, str]:
        checkpoint, rename = self._checkpoint, self._rename
        names = [*self._others, *(f"{name}.weight" for name in checkpoint.layers if not expert_of(name))]
        aliases = {rename(name): name for name in names}
        for parent, members in self._experts.items():
            stored = checkpoint.dialect.float_form(next(iter(members.values())).layer).name
            if expert := expert_of(rename(stored).removesuffix(".weight")):
                aliases[expert.parent] = parent
        return aliases

    @cached_property
    def _rename(self) -> Callable[[str], str]:
        """The model's own library knows, and is slow to import."""
        import torch

        from ckptconv.calibration.architecture import empty_model, model_failures, renamer

        try:
            with model_failures(self._checkpoint):
                return renamer(empty_model(self._checkpoint, torch.device("cpu")))
        except CkptconvError as error:
            if error.faults[0].code is Code.MISSING_EXTRA:
                self.advice = f"; if the model has other names once it is loaded, {error.faults[0].hint}"
            return str
