"""Reading a graph of ATen calls. Ops go by name, which covers all their overloads."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import fx

from qk._torch import OpOverload, schema_of


def in_each_rank(*stems: str) -> frozenset[str]:
    return frozenset(f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))


LAYERS = in_each_rank("conv", "conv_transpose") | {"linear"}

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
    *in_each_rank("upsample_nearest", "_upsample_nearest_exact"),
}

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
        for i, argument in enumerate(schema_of(node.target).arguments)
    }


def hardtanh_bounds(node: fx.Node) -> tuple[float, ...] | None:
    """Those of a hardtanh or a ReLU6, if they are constants that float32 can hold."""
    if name_of(node) not in ("hardtanh", "relu6"):
        return None
    bounds = [*arguments_of(node).values()][1:] or [0, 6]
    usable = all(isinstance(bound, int | float) and abs(bound) < 1e38 for bound in bounds)
    return tuple(map(float, bounds)) if usable else None


def is_float(node: Any) -> bool:
    """Whether it is a node whose value is one floating-point tensor."""
    return isinstance(node, fx.Node) and "dtype" in node.meta and node.meta["dtype"].is_floating_point


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes among its arguments, in order and with repeats."""
    operands: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), operands.append)
    return operands


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The users of its values, and not merely of its size."""
    return [user for user in node.users if name_of(user) not in ("sym_size", "sym_numel")]


def is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(schema_of(node.target).is_mutable)


def replace(node: fx.Node, by: fx.Node) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)
