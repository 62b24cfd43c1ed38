"""What placement knows of each op, in both modes: where its operands are, and which keep their input's range.

Ops go by name, which is the same for a function, its tensor method and its ATen op.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from qk._capture.aten import REARRANGING, in_each_rank


class Axes(NamedTuple):
    """What a spec's omitted axis stands for: per channel, and per block."""

    channel: int | None = None
    reduction: int | None = None
    weight_rank: int | None = None  # None for an activation


@dataclass(frozen=True)
class OpSchema:
    kind: str
    # Each operand's position and keyword, in the order of `op_input_spec`'s indices.
    operands: tuple[tuple[int, str], ...] = ()
    # For the operands that a layer has its weights in: the axis of the output channels, and the summed one.
    weights: dict[int, tuple[int, int]] = field(default_factory=dict)
    bias: int | None = None
    divisor: int | None = None
    target: int | None = None  # the operand that it overwrites

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(keyword) for at, keyword in self.operands]

    def write(
        self, operands: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with these operands in place of theirs."""
        new_args, new_kwargs = list(args), dict(kwargs)
        for (at, keyword), operand in zip(self.operands, operands, strict=True):
            if at < len(args):
                new_args[at] = operand
            elif keyword in kwargs:
                new_kwargs[keyword] = operand
        return new_args, new_kwargs

    def weight_axes(self, index: int, rank: int, transposed: bool = False) -> Axes:
        """For a parameter in that operand, as it is stored."""
        if rank < 2 or index not in self.weights:
            return Axes(0, rank - 1, rank)
        channel, reduction = (axis % rank for axis in self.weights[index])
        return Axes(reduction, channel, rank) if transposed else Axes(channel, reduction, rank)

    def activation_axes(self, weight_rank: int) -> Axes:
        """They count from the end, since the batch is optional."""
        axis = 1 - weight_rank if self.kind.startswith("conv") else -1 if self.weights else None
        return Axes(axis, axis)


def _in_order(*keywords: str) -> tuple[tuple[int, str], ...]:
    return tuple(enumerate(keywords))


def _product(*operands: tuple[int, str]) -> OpSchema:
    return OpSchema("matmul", operands, {0: (-2, -1), 1: (-1, -2)}, bias=2 if len(operands) == 3 else None)


_LINEAR = OpSchema("linear", _in_order("input", "weight", "bias"), {1: (0, 1)}, bias=2)
_ADD, _SUB, _MUL = (OpSchema(kind, _in_order("input", "other")) for kind in ("add", "sub", "mul"))
_DIV = OpSchema("div", _in_order("input", "other"), divisor=1)
_PROJECTIONS = {5: "in", 11: "out", 18: "q", 19: "k", 20: "v"}
_ATTENTION = OpSchema(
    "attention",
    (
        *_in_order("query", "key", "value"),
        *((at, f"{name}_proj_weight") for at, name in _PROJECTIONS.items()),
    ),
    dict.fromkeys(range(3, 8), (0, 1)),
)
EMBEDDING = OpSchema("embedding", _in_order("input", "weight"), {1: (0, 1)})
OTHER = OpSchema("other")  # has no weights

OP_SCHEMAS = {
    "linear": _LINEAR,
    **dict.fromkeys(in_each_rank("conv"), replace(_LINEAR, kind="conv")),
    **dict.fromkeys(
        in_each_rank("conv_transpose"), replace(_LINEAR, kind="conv_transpose", weights={1: (1, 0)})
    ),
    **dict.fromkeys(["matmul", "linalg_matmul", "__matmul__"], _product(*_in_order("input", "other"))),
    **dict.fromkeys(["mm", "bmm"], _product(*_in_order("input", "mat2"))),
    "mv": _product(*_in_order("input", "vec")),
    "addmm": _product((1, "mat1"), (2, "mat2"), (0, "input")),
    "baddbmm": _product((1, "batch1"), (2, "batch2"), (0, "input")),
    "multi_head_attention_forward": _ATTENTION,
    "embedding": EMBEDDING,
    # Python hands `2 + x` and `2 * x` to torch with the tensor first, so these are not reflected.
    **dict.fromkeys(["add", "__add__", "__radd__"], _ADD),
    **dict.fromkeys(["mul", "multiply", "__mul__", "__rmul__"], _MUL),
    **dict.fromkeys(["sub", "subtract", "__sub__"], _SUB),
    **dict.fromkeys(["div", "divide", "true_divide", "__truediv__"], _DIV),
    **dict.fromkeys(["rsub", "__rsub__"], replace(_SUB, operands=_SUB.operands[::-1])),
    **dict.fromkeys(["__rdiv__", "__rtruediv__"], replace(_DIV, operands=_DIV.operands[::-1])),
}
OP_SCHEMAS |= {
    f"__i{name[2:]}" if name.startswith("__") else f"{name}_": replace(op, target=op.bias or 0)
    for name, op in OP_SCHEMAS.items()
    if op in (_ADD, _SUB, _MUL, _DIV) or name in ("addmm", "baddbmm")
}


def schema_of_named(name: str, inputs: int = 1) -> OpSchema:
    """For a function that is quantized only because a config names it. Its first arguments are its inputs."""
    if inputs > 1:
        return OpSchema(name, _in_order("query", "key", "value", *[""] * inputs)[:inputs])
    return OpSchema(name, ((1, ""), (2, "")) if name == "einsum" else _in_order("input"))


# Products that a reader of the summary would otherwise take to be quantized.
FLOAT_PRODUCTS = ("scaled_dot_product_attention", "einsum", "tensordot", "dot", "outer", "addcmul", "addbmm")

MAX_POOLS = in_each_rank("max_pool", "adaptive_max_pool") | {
    f"{pool}_with_indices" for pool in in_each_rank("max_pool")
}
_SLICING = {"slice", "select", "narrow", "split", "split_with_sizes", "chunk", "unbind"}

# Every value of the output is in the input, or is a 0 that pads it.
MOVING = REARRANGING | MAX_POOLS | _SLICING | {"amax", "amin"}

# The output is within the input's range, but between the points of its grid.
AVERAGING = in_each_rank("avg_pool", "adaptive_avg_pool") | {
    *("mean", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
}

CONCATENATING = frozenset({"cat", "stack", "hstack", "vstack"})
