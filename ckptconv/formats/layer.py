"""A layer as it is stored, and the matrices that it holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple, NoReturn

from ckptconv.kernels.rounding import Dither
from ckptconv.model.groups import expert_leaves, expert_of, input_group
from ckptconv.model.projections import GATE_UP
from ckptconv.schemes import FLOATS, PER_TENSOR, Block, Element, Packing, Scheme, SecondScale
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Window

Part = Literal[
    "weight",
    "scale",
    "zero_point",
    "second_scale",
    "input_scale",
    "input_zero_point",
    "deq_scale",  # Ascend: input_scale * scale
    "quant_bias",  # Ascend: the bias and the input's zero point, in the integer product's units
    "shape",
    "scale_bias",  # Ascend's W4A8: what its kernel adds back after it has shifted the inputs
]
Parts = Mapping[Part, Tensor]


class FrozenParts(dict[Part, Tensor]):
    """Plans hold layers, and no plan may change. Unlike a `MappingProxyType`, this can be sent to a cluster."""

    __slots__ = ()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a layer's parts cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[type[FrozenParts], tuple[dict[Part, Tensor]]]:
        return FrozenParts, (dict(self),)


NO_PARTS = FrozenParts()


class MatrixScale(NamedTuple):
    """One number that all of a matrix's scales are multiplied or divided by."""

    tensor: Tensor
    position: int
    effect: SecondScale


class Scaling(NamedTuple):
    """Multiply each row, or each column, by a factor of its own."""

    axis: Literal["rows", "cols"]
    factors: Tensor


class Factor(NamedTuple):
    """One of an update's two matrices, however it lies in its tensor. `start` and `steps` count elements."""

    tensor: Tensor
    start: int
    shape: tuple[int, int]
    steps: tuple[int, int]

    def flipped(self) -> Factor:
        return self._replace(shape=self.shape[::-1], steps=self.steps[::-1])

    def rows(self, first: int, count: int) -> Factor:
        return self._replace(start=self.start + first * self.steps[0], shape=(count, self.shape[1]))


class Update(NamedTuple):
    """An adapter adds `scale * (left @ right)` to the rows from `start` on, and may then rescale them."""

    start: int
    left: Factor
    right: Factor
    scale: float
    then: Scaling | None = None

    @property
    def stop(self) -> int:
        return self.start + self.left.shape[0]


class Matrix(NamedTuple):
    """`[out, in]` weights under one scale grid, which starts at their top left corner."""

    name: str  # of the stored weight, for messages
    rows: int
    cols: int
    element: Element
    weight: Window
    block: Block = PER_TENSOR
    scale: Window | None = None
    zero_point: Window | None = None
    second_scale: MatrixScale | None = None
    scheme: Scheme | None = None
    updates: tuple[Update, ...] = ()

    @property
    def packing(self) -> Packing | None:
        return self.scheme.packing if self.scheme else None

    def flipped(self) -> Matrix:
        """The transposed matrix, over the same bytes."""

        def flip(window: Window) -> Window:
            return window._replace(transposed=not window.transposed)

        return self._replace(
            rows=self.cols,
            cols=self.rows,
            weight=flip(self.weight),
            block=self.block.transposed,
            scale=self.scale and flip(self.scale),
            zero_point=self.zero_point and flip(self.zero_point),
        )


class Layer(NamedTuple):
    """A weight with its scales: one linear, or a stack of experts. Its rows run on through the stack."""

    name: str
    parts: Parts
    shape: tuple[int, ...]  # [out, in] or [experts, out, in], whatever the packing or orientation
    scheme: Scheme | None = None
    transposed: bool = False  # stored [experts, in, out]
    chunks: int = 1  # equal runs of an expert's rows, each with a grid of its own
    updates: tuple[Update, ...] = ()  # its weights are the stored ones with these

    @property
    def weight(self) -> Tensor:
        return self.parts["weight"]

    @property
    def stored_name(self) -> str:
        """Its `name`, unless it is a stack of experts that its family calls otherwise."""
        weight = self.parts.get("weight")
        return weight.name.removesuffix(".weight") if weight and not weight.name.startswith(self.name) else self.name

    @property
    def element(self) -> Element:
        return self.scheme.element if self.scheme else FLOATS[self.weight.dtype]

    @property
    def stack(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def matrix_rows(self) -> int:
        return self.shape[-2] // self.chunks

    @property
    def is_known_stack(self) -> bool:
        """Whether it stacks experts under a name that tells which projections they are."""
        expert = expert_of(self.name) if len(self.shape) == 3 else None
        return bool(expert and expert.number is None and (expert.part or expert.leaf == GATE_UP))

    @property
    def is_gate_up_stack(self) -> bool:
        return len(self.shape) == 3 and self.name.endswith(GATE_UP)

    @property
    def expert_grid(self) -> str | None:
        """Whether its scales restart at the up half, where that makes a difference."""
        if not (self.scheme and self.is_gate_up_stack) or self.scheme.block == PER_TENSOR:
            return None
        if self.shape[1] // 2 % self.scheme.block.rows == 0:
            return None
        return "per-half" if self.chunks == 2 else "continuous"

    def oriented(self, rows: int, cols: int) -> tuple[int, ...]:
        """The stored shape of a tensor that has `rows` x `cols` for each expert."""
        return (*self.shape[:-2], *((cols, rows) if self.transposed else (rows, cols)))

    def grid_shape(self, block: Block) -> tuple[int, ...]:
        """The stored shape of its scales: 4 chunks of 3392 rows have 4 * 27 rows of 128x128 blocks, not 106."""
        rows, cols = block.grid(self.matrix_rows, self.cols)
        return self.oriented(self.chunks * rows, cols)

    def matrix(self, index: int) -> Matrix:
        """One of its `stack * chunks` matrices."""
        scheme, parts = self.scheme, self.parts
        rows, cols, weight = self.matrix_rows, self.cols, parts["weight"]
        updates = self.updates and self._updates_of(index * rows, (index + 1) * rows)
        if scheme is None:
            window = self._window(weight, index, rows, cols, weight.itemsize)
            return Matrix(weight.name, rows, cols, FLOATS[weight.dtype], window, updates=updates)
        if scheme.packing is None:
            window = self._window(weight, index, rows, cols, scheme.element.itemsize)
        else:
            stored_rows = rows // 2 if scheme.packing.along_rows else rows
            window = self._window(weight, index, stored_rows, weight.nbytes // (self.stack * stored_rows), 1)

        def grid(tensor: Tensor | None) -> Window | None:
            if tensor is None:
                return None
            if scheme.block == PER_TENSOR:  # one for all, one for each expert, or one for each chunk
                return Window(
                    tensor, index * tensor.numel // (self.stack * self.chunks) * tensor.itemsize, tensor.itemsize
                )
            return self._window(tensor, index, *scheme.block.grid(rows, cols), tensor.itemsize)

        scale, second, effect = parts.get("scale"), parts.get("second_scale"), scheme.second_scale
        if scale is None:  # a static Ascend layer stores only the product of its two scales
            scale, second, effect = parts["deq_scale"], parts["input_scale"], SecondScale.DIVIDES
        second_scale = None
        if second and effect:
            second_scale = MatrixScale(second, index * second.numel // (self.stack * self.chunks), effect)
        zero_point = grid(parts.get("zero_point")) if scheme.zero_point else None
        scales = scheme.block, grid(scale), zero_point, second_scale
        return Matrix(weight.name, rows, cols, scheme.element, window, *scales, scheme, updates)

    def _updates_of(self, top: int, bottom: int) -> tuple[Update, ...]:
        return tuple(it._replace(start=it.start - top) for it in self.updates if top < it.stop and it.start < bottom)

    def dither(self, index: int) -> Dither:
        """That of one of its matrices. An expert's weight has the same chance whether it is stacked or split."""
        member, chunk = divmod(index, self.chunks)
        expert, top = expert_of(self.name), chunk * self.matrix_rows
        if expert is None:
            return Dither.of(self.name).at(index * self.matrix_rows)
        below_gate = self.shape[-2] if expert.part == "up" else 0
        return Dither.of(f"{input_group(self.name)}.{expert.number or member}").at(below_gate + top)

    def _window(self, tensor: Tensor, index: int, rows: int, cols: int, itemsize: int) -> Window:
        if not self.transposed:
            return Window(tensor, index * rows * cols * itemsize, cols * itemsize)
        expert, chunk = divmod(index, self.chunks)
        length = self.chunks * rows
        return Window(tensor, (expert * cols * length + chunk * rows) * itemsize, length * itemsize, transposed=True)

    @property
    def row_slices(self) -> int:
        """The equal slices of each row that have their own `scale_bias`."""
        return self.parts["scale_bias"].numel // self.rows if "scale_bias" in self.parts else 1

    def whole(self) -> Piece:
        return Piece(self.name, self, 0, self.rows)

    def linears(self) -> list[Piece]:
        """Its linears under their per-expert names, in row order."""
        expert = expert_of(self.name) if self.is_known_stack else None
        if expert is None:
            return [self.whole()]
        leaves = expert_leaves(expert.parent)
        own = [leaves["gate"], leaves["up"]] if expert.leaf == GATE_UP else [leaves[expert.part]]
        rows = self.shape[1] // len(own)
        names = (f"{expert.parent}.{number}.{leaf}" for number in range(self.stack) for leaf in own)
        return [Piece(name, self, position * rows, rows) for position, name in enumerate(names)]


Transform = Scaling  # what may happen to values between decoding and encoding; `Bands` carries each out


class Piece(NamedTuple):
    """A run of a layer's rows."""

    name: str
    layer: Layer
    start: int
    rows: int
    transforms: tuple[Transform, ...] = ()  # in the order that they are applied

    @property
    def is_as_stored(self) -> bool:
        return not (self.transforms or self.layer.updates)
