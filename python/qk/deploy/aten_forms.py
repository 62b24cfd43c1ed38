"""Which ATen calls have an integer form."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import fx

from qk._capture import aten
from qk.deploy.pooling import Window
from qk.quantization._op_schemas import AVERAGING, MAX_POOLS, MOVING

TABLES = frozenset({"sigmoid", "tanh"})

# Both kinds keep values on their grid. Shaping ops take integers as they are, in torch and in ONNX.
# A dropout that is still in the graph is one that stays on in eval mode, and it scales what it keeps.
_KEEPING = MOVING - aten.DROPOUTS
SELECTIONS = MAX_POOLS | {
    name for name in _KEEPING if name in ("pad", "amax", "amin") or "shuffle" in name or "upsample" in name
}
SHAPING = _KEEPING - SELECTIONS


class Reduction(NamedTuple):
    dims: tuple[int, ...]
    keepdim: bool
    least_count: int  # of values in each average, taking a dynamic size as 1


def is_written(node: fx.Node) -> bool:
    """Whether an op writes to its value. A quantizer has its input's mark, although its result is new."""
    readers = (user for user in node.users if user.op != "call_module")
    return bool(node.meta.get("mutated")) and any(user.meta.get("mutated") for user in readers)


def sole_user(node: fx.Node) -> fx.Node | None:
    """The one node that reads its values."""
    users = aten.readers_of(node)
    return users[0] if len(users) == 1 and not is_written(node) else None


def clamp_of(node: fx.Node) -> tuple[float, float] | None:
    name = aten.name_of(node)
    if name in ("relu", "relu6"):
        return 0, 6 if name == "relu6" else math.inf
    if name not in ("hardtanh", "clamp") or len(node.all_input_nodes) > 1:
        return None
    _, low, high = aten.arguments_of(node).values()
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return (low, high) if low <= high else None


def average_of(node: fx.Node) -> Window | Reduction | None:
    name = aten.name_of(node)
    if name not in AVERAGING or len(node.all_input_nodes) > 1:
        return None
    arguments, shape = aten.arguments_of(node), node.all_input_nodes[0].meta["shape"]

    def reduction(dims: tuple[int, ...], keepdim: bool) -> Reduction:
        return Reduction(dims, keepdim, math.prod(shape[dim] or 1 for dim in dims))

    if name == "mean" and shape and arguments["dtype"] is None:
        return reduction(tuple(arguments.get("dim") or range(len(shape))), arguments.get("keepdim", False))
    if not name.endswith(("pool1d", "pool2d")) or arguments.get("divisor_override"):
        return None
    rank = int(name[-2])

    def for_each_dim(value: int | list[int]) -> tuple[int, ...]:
        sizes = (value,) if isinstance(value, int) else tuple(value)
        return sizes * (rank // len(sizes))

    if name.startswith("avg"):
        size = arguments["kernel_size"]
        geometry = map(for_each_dim, (size, arguments["stride"] or size, arguments["padding"]))
        return Window(*geometry, arguments["ceil_mode"], arguments["count_include_pad"])  # type: ignore[call-arg, arg-type]
    outputs = for_each_dim(arguments["output_size"])
    if set(outputs) == {1}:
        return reduction(tuple(range(-rank, 0)), keepdim=True)
    sizes = list(zip(shape[-rank:], outputs, strict=True))
    if any(size is None or size % output for size, output in sizes):
        return None
    window = tuple(size // output for size, output in sizes)
    return Window(window, window, (0,) * rank)
