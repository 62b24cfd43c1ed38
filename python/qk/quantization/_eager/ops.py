"""The torch functions that eager mode quantizes, and where their operands are.

They are known by name, which is the same for a function and its tensor method, and under `torch.compile`.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Op:
    kind: str
    # Each operand's position and keyword, in the order of `op_input_spec`'s indices.
    operands: tuple[tuple[int, str], ...]
    # For the operands that a layer has its weights in: the axis of the output channels, and the summed one.
    weight_axes: dict[int, tuple[int, int]] = field(default_factory=dict)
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


def _in_order(*keywords: str) -> tuple[tuple[int, str], ...]:
    return tuple(enumerate(keywords))


def _reflected(op: Op) -> Op:
    return replace(op, operands=op.operands[::-1])


def _matmul(other: str) -> Op:
    return Op("matmul", _in_order("input", other), {0: (-2, -1), 1: (-1, -2)})


def _matmul_with_bias(left: str, right: str) -> Op:
    return Op("matmul", ((1, left), (2, right), (0, "input")), {0: (-2, -1), 1: (-1, -2)}, bias=2)


_LINEAR = Op("linear", _in_order("input", "weight", "bias"), {1: (0, 1)}, bias=2)
_CONV = replace(_LINEAR, kind="conv")
_CONV_TRANSPOSE = replace(_LINEAR, kind="conv_transpose", weight_axes={1: (1, 0)})
_ADD, _SUB, _MUL = (Op(kind, _in_order("input", "other")) for kind in ("add", "sub", "mul"))
_DIV = Op("div", _in_order("input", "other"), divisor=1)
_ATTENTION = Op(
    "attention",
    (
        *_in_order("query", "key", "value"),
        (5, "in_proj_weight"),
        (11, "out_proj_weight"),
        (18, "q_proj_weight"),
        (19, "k_proj_weight"),
        (20, "v_proj_weight"),
    ),
    dict.fromkeys(range(3, 8), (0, 1)),
)
EMBEDDING = Op("embedding", _in_order("input", "weight"), {1: (0, 1)})

OPS = {
    "linear": _LINEAR,
    **{f"conv{rank}d": _CONV for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _CONV_TRANSPOSE for rank in (1, 2, 3)},
    **dict.fromkeys(["matmul", "linalg_matmul", "__matmul__"], _matmul("other")),
    **dict.fromkeys(["mm", "bmm"], _matmul("mat2")),
    "mv": _matmul("vec"),
    "addmm": _matmul_with_bias("mat1", "mat2"),
    "baddbmm": _matmul_with_bias("batch1", "batch2"),
    "multi_head_attention_forward": _ATTENTION,
    "embedding": EMBEDDING,
    # Python hands `2 + x` and `2 * x` to torch with the tensor first, so these are not reflected.
    **dict.fromkeys(["add", "__add__", "__radd__"], _ADD),
    **dict.fromkeys(["mul", "multiply", "__mul__", "__rmul__"], _MUL),
    **dict.fromkeys(["sub", "subtract", "__sub__"], _SUB),
    **dict.fromkeys(["div", "divide", "true_divide", "__truediv__"], _DIV),
    **dict.fromkeys(["rsub", "__rsub__"], _reflected(_SUB)),
    **dict.fromkeys(["__rdiv__", "__rtruediv__"], _reflected(_DIV)),
}
OPS |= {
    f"{name}_": replace(OPS[name], target=0)
    for name in ("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide")
}
OPS |= {f"__i{name}__": replace(OPS[f"__{name}__"], target=0) for name in ("add", "sub", "mul", "truediv")}
OPS |= {f"{name}_": replace(OPS[name], target=2) for name in ("addmm", "baddbmm")}

# They return an argument that needs no change, so the example may not show that a weight goes through one.
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous")

# Products that a reader of the summary would otherwise take to be quantized.
FLOAT_PRODUCTS = ("scaled_dot_product_attention", "einsum", "tensordot", "dot", "outer", "addcmul", "addbmm")

_LAYERS: dict[Any, Op] = {
    nn.Linear.forward: _LINEAR,
    **{layer.forward: _CONV for layer in (nn.Conv1d, nn.Conv2d, nn.Conv3d)},
    **{
        layer.forward: _CONV_TRANSPOSE
        for layer in (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    },
    nn.Embedding.forward: EMBEDDING,
}


def layer_op(module: nn.Module) -> Op | None:
    """The op of a module whose forward is known to be that op alone, on its input, `weight` and `bias`."""
    forward = inspect.getattr_static(module, "forward")
    home, name = getattr(forward, "__module__", None) or "", getattr(forward, "__qualname__", None)
    if name == "Conv1D.forward" and home.startswith("transformers."):
        return OPS["addmm"]
    return _LAYERS.get(forward)
