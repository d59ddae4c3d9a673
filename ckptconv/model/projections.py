"""What is known of each projection, by the last word of its module's name: one row each."""

from __future__ import annotations

from enum import Enum, auto
from typing import Literal, NamedTuple

ExpertPart = Literal["gate", "up", "down"]
GATE_UP, DOWN = "gate_up_proj", "down_proj"


class Use(Enum):
    LINEAR = auto()
    LINEAR_IN_ATTENTION = auto()  # elsewhere, as in Mamba, code may use the weight directly
    SENSITIVE = auto()  # a linear that engines expect unquantized


class Cut(Enum):
    """How tensor parallelism divides it among ranks."""

    NONE = auto()  # each rank has a copy
    ROWS = auto()
    KV_HEADS = auto()  # by rows, but fewer KV heads than ranks are copied, not cut
    HALVES = auto()  # by rows, within its gate half and within its up half
    QKV = auto()  # by rows, within each of its three parts
    COLUMNS = auto()


class Projection(NamedTuple):
    cut: Cut = Cut.NONE
    fused_into: str | None = None  # the matrix that engines load it into, with the others in this table's order
    part: ExpertPart | None = None  # which it is of an MLP's three
    fed_by: tuple[str, ...] = ()  # siblings whose outputs it takes channel by channel, so that smoothing can be tried
    use: Use = Use.LINEAR


PROJECTIONS = {
    # Attention
    "q_proj": Projection(Cut.ROWS, "qkv_proj"),
    "k_proj": Projection(Cut.KV_HEADS, "qkv_proj"),
    "v_proj": Projection(Cut.KV_HEADS, "qkv_proj"),
    "qkv_proj": Projection(Cut.QKV),
    "o_proj": Projection(Cut.COLUMNS, fed_by=("v_proj", "qkv_proj")),
    "wq": Projection(Cut.ROWS, "wqkv"),
    "wk": Projection(Cut.KV_HEADS, "wqkv"),
    "wv": Projection(Cut.KV_HEADS, "wqkv"),
    "wqkv": Projection(Cut.ROWS),
    "wo": Projection(Cut.COLUMNS),
    "query_key_value": Projection(Cut.ROWS),
    "W_pack": Projection(Cut.ROWS),
    "out_proj": Projection(Cut.COLUMNS, use=Use.LINEAR_IN_ATTENTION),
    "dense": Projection(Cut.COLUMNS, use=Use.LINEAR_IN_ATTENTION),
    # Latent and sparse attention
    "q_a_proj": Projection(Cut.NONE, "fused_qkv_a_proj"),
    "kv_a_proj_with_mqa": Projection(Cut.NONE, "fused_qkv_a_proj"),
    "q_b_proj": Projection(Cut.ROWS),
    "kv_b_proj": Projection(Cut.ROWS),
    "wq_a": Projection(Cut.NONE, "fused_wqa_wkv"),
    "wkv": Projection(Cut.NONE, "fused_wqa_wkv"),
    "wkv_a": Projection(Cut.NONE),
    "wq_b": Projection(Cut.ROWS),
    "wkv_b": Projection(Cut.ROWS),
    "wo_a": Projection(Cut.ROWS),
    "wo_b": Projection(Cut.COLUMNS),
    "weights_proj": Projection(use=Use.SENSITIVE),
    # Linear attention
    "in_proj_qkv": Projection(Cut.ROWS, "in_proj_qkvz"),
    "in_proj_z": Projection(Cut.ROWS, "in_proj_qkvz"),
    "in_proj_qkvz": Projection(Cut.ROWS),
    "in_proj_b": Projection(fused_into="in_proj_ba", use=Use.SENSITIVE),
    "in_proj_a": Projection(fused_into="in_proj_ba", use=Use.SENSITIVE),
    "in_proj_ba": Projection(use=Use.SENSITIVE),
    # MLPs and experts
    "gate_proj": Projection(Cut.ROWS, GATE_UP, "gate"),
    "up_proj": Projection(Cut.ROWS, GATE_UP, "up"),
    GATE_UP: Projection(Cut.HALVES),
    DOWN: Projection(Cut.COLUMNS, part="down", fed_by=("up_proj", GATE_UP)),
    "w1": Projection(Cut.ROWS, "w13", "gate"),
    "w3": Projection(Cut.ROWS, "w13", "up"),
    "w2": Projection(Cut.COLUMNS, part="down", fed_by=("w3",)),
    "fc1": Projection(Cut.ROWS),
    "fc2": Projection(Cut.COLUMNS),
    "dense_h_to_4h": Projection(Cut.ROWS),
    "dense_4h_to_h": Projection(Cut.COLUMNS),
    # Draft layers
    "eh_proj": Projection(use=Use.SENSITIVE),
}
_UNLISTED = Projection()


def projection_of(module: str) -> Projection:
    return PROJECTIONS.get(module.rpartition(".")[2], _UNLISTED)


def leaves_used_as(*uses: Use) -> frozenset[str]:
    return frozenset(leaf for leaf, projection in PROJECTIONS.items() if projection.use in uses)
