"""How engines split a model's matrices across ranks."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ckptconv.errors import Code, refusal
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_of
from ckptconv.model.projections import Cut, projection_of
from ckptconv.model.roles import role_of

_LARGEST = 65536


class Parallel(NamedTuple):
    """As engines count: `tp` ranks in all, whose routed experts form `ep` groups. `ep` alone is `ep` ranks."""

    tp: int = 1
    ep: int = 1

    @classmethod
    def checked(cls, tp: int, ep: int) -> Parallel:
        if not (0 < tp <= _LARGEST and 0 < ep <= _LARGEST):
            raise refusal(Code.BAD_OPTION, "--tp", f"cannot split over tp={tp}, ep={ep}", f"give 1 to {_LARGEST} ranks")
        return cls(tp, ep)

    @property
    def is_even(self) -> bool:
        return self.tp == 1 or self.tp % self.ep == 0

    @property
    def expert_tp(self) -> int:
        """How many ways each routed expert is split."""
        return max(self.tp // self.ep, 1)


class Split(NamedTuple):
    """`parts` are the sizes along `axis` of the linears that it fuses, each with how many ways it is split."""

    axis: Literal["rows", "cols"]
    parts: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        return sum(-(-size // ways) for size, ways in self.parts)


def split_of(module: str, rows: int, cols: int, config: ModelConfig, parallel: Parallel) -> Split:
    if role_of(module, config.family).kind in ("embedding", "head") and rows >= (config.number("vocab_size") or 0):
        return Split("rows", ((rows, parallel.tp),))
    return split_by(usual_cut(module, config), module, rows, cols, config, parallel)


def usual_cut(module: str, config: ModelConfig) -> Cut:
    is_split = role_of(module, config.family).kind == "linear" and ".indexer." not in module
    return projection_of(module).cut if is_split else Cut.NONE


def split_by(cut: Cut, module: str, rows: int, cols: int, config: ModelConfig, parallel: Parallel) -> Split:
    ways = parallel.expert_tp if expert_of(module) else parallel.tp
    kv_ways = min(ways, config.kv_heads or ways)
    if cut is Cut.NONE:
        return Split("rows", ((rows, 1),))
    if cut is Cut.COLUMNS:
        return Split("cols", ((cols, ways),))
    if cut is Cut.HALVES:
        return Split("rows", ((rows // 2, ways),) * 2)
    if cut is Cut.QKV and config.heads and config.kv_heads and config.head_dim:
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        if rows > queries + keys:
            return Split("rows", ((queries, ways), (keys, kv_ways), (rows - queries - keys, kv_ways)))
    return Split("rows", ((rows, kv_ways if cut is Cut.KV_HEADS else ways),))


def norm_ways(name: str, size: int, config: ModelConfig, tp: int) -> int:
    """A q_norm or k_norm that spans all heads is split with them; any other norm is replicated."""
    heads = {"q_norm": config.heads, "k_norm": config.kv_heads}.get(name.removesuffix(".weight").rpartition(".")[2])
    return min(tp, heads) if heads and size == heads * (config.head_dim or 0) else 1
