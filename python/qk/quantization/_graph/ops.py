"""What placement knows of each ATen op. Ops go by name, which covers all their overloads."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

from torch import fx
from torch._ops import OpOverload


def _in_each_rank(*stems: str) -> frozenset[str]:
    return frozenset(f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))


CONVOLUTIONS = _in_each_rank("conv")
TRANSPOSED_CONVOLUTIONS = _in_each_rank("conv_transpose")
WEIGHTED = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {"linear"}
MATRIX_PRODUCTS = frozenset({"matmul", "mm", "bmm", "addmm", "baddbmm"})

ACTIVATIONS = (
    *("relu", "relu6", "leaky_relu", "elu", "silu", "gelu"),
    *("hardtanh", "hardswish", "hardsigmoid", "sigmoid", "tanh"),
)

# The identity in eval mode, which is the one that is deployed.
DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})

# Every value of the input is in the output, with at most zeros besides.
REARRANGING = DROPOUTS | {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"),
    *("permute", "transpose", "t", "numpy_T", "mT", "swapaxes", "swapdims", "movedim", "moveaxis"),
    *("contiguous", "clone", "detach", "alias", "expand", "expand_as", "repeat", "tile", "flip", "roll"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "pad"),
    *_in_each_rank("upsample_nearest", "_upsample_nearest_exact"),
}

MAX_POOLS = _in_each_rank("max_pool", "adaptive_max_pool") | {
    f"{pool}_with_indices" for pool in _in_each_rank("max_pool")
}

# Every value of the output is in the input.
SELECTING = MAX_POOLS | {
    "amax",
    "amin",
    "slice",
    "select",
    "narrow",
    "split",
    "split_with_sizes",
    "chunk",
    "unbind",
}

# The output is within the input's range, but between the points of its grid.
AVERAGING = _in_each_rank("avg_pool", "adaptive_avg_pool") | {
    *("mean", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"),
}

CONCATENATING = frozenset({"cat", "stack", "hstack", "vstack"})

# Other spellings of the same op, in ATen and in Python.
_SPELLINGS = {
    "add": ["iadd"],
    "sub": ["subtract", "isub", "rsub"],
    "mul": ["multiply", "imul"],
    "div": ["divide", "truediv", "true_divide", "itruediv"],
    "floor_divide": ["floordiv"],
    "remainder": ["mod"],
    "neg": ["negative"],
    "abs": ["absolute"],
    "clamp": ["clip"],
    "sigmoid": ["special_expit"],
    "cat": ["concat", "concatenate"],
}
_SYNONYMS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}


@cache
def canonical(name: str) -> str:
    """One name for an op's spellings, in place or not."""
    name = name.removesuffix("_") if not name.endswith("__") else name.strip("_")
    return _SYNONYMS.get(name, name)


def name_of(node: fx.Node) -> str:
    """The op that a node calls, or "" if it calls none."""
    return canonical(node.target.overloadpacket.__name__) if isinstance(node.target, OpOverload) else ""


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return {
        argument.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for i, argument in enumerate(node.target._schema.arguments)
    }


def is_float(node: Any) -> bool:
    """Whether it is a node whose value is one floating-point tensor."""
    return isinstance(node, fx.Node) and "dtype" in node.meta and node.meta["dtype"].is_floating_point


def range_source(node: fx.Node) -> fx.Node | None:
    """The one tensor whose range this node keeps, if there is one."""
    if not is_float(node):
        return None
    op = node.args[0] if node.target is operator.getitem else node
    assert isinstance(op, fx.Node)
    if name_of(op) not in REARRANGING | SELECTING | AVERAGING:
        return None
    arguments, source = arguments_of(op), op.args[0]
    if arguments.get("value") or arguments.get("divisor_override"):
        return None  # padding with another value than 0, or a sum in place of an average
    assert isinstance(source, fx.Node)
    return source if source.meta.get("dtype") == node.meta["dtype"] else None


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes among its arguments, in order and with repeats."""
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), operands.append)
    return operands


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The users of its values, and not merely of its size."""
    return [user for user in node.users if name_of(user) not in ("sym_size", "sym_numel")]


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(node.target._schema.is_mutable)


def matches(node: fx.Node, name: str) -> bool:
    """Whether it can be this op of a pattern. Arithmetic on the weights alone is done before deployment."""
    is_relu6 = name == "relu6" and name_of(node) == "hardtanh" and node.args[1:] == (0, 6)  # as nn.ReLU6 is
    is_named = name_of(node) == name or is_relu6
    return is_named and is_float(node) and not node.meta["constant"] and not is_in_place(node)


def kept_inputs(node: fx.Node) -> list[fx.Node]:
    """The tensors whose range this node keeps: none for most ops, and several for a concatenation."""
    if name_of(node) in CONCATENATING and is_float(node):
        return node.all_input_nodes
    return [source] if (source := range_source(node)) else []
