"""The integer forms that only a config with a `runtime` gets.

Without one these ops run in float, as the finalized models that were stored under such configs have them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from qk._capture import aten
from qk._formats import AffineFormat
from qk.deploy.assembly import Integers
from qk.deploy.grid import Grid
from qk.deploy.ops import Add, Binary, Constant, Mul, Softmax, Sub, Table
from qk.deploy.output_stage import OutputStage
from qk.deploy.pooling import Resize

if TYPE_CHECKING:
    from qk.deploy.assembly import Assembly
    from qk.deploy.runtimes import Runtime

_BINARY: dict[str, type[Binary]] = {"add": Add, "sub": Sub, "mul": Mul}
NAMES = frozenset({*_BINARY, "hardsigmoid", "hardswish", "leaky_relu", "softmax", "upsample_bilinear2d"})


class RuntimeForms:
    def __init__(self, out: Assembly, runtime: Runtime) -> None:
        self._out, self._runtime = out, runtime

    def call(
        self, node: fx.Node, label: str, arguments: dict[str, Any], stage: OutputStage
    ) -> fx.Node | None:
        """`arguments` are the node's, with Integers for its tensors. None if the op has no form with them."""
        name, x, grid, runtime = (
            aten.name_of(node),
            next(iter(arguments.values())),
            stage.clamped,
            self._runtime,
        )
        is_size = isinstance(arguments.get("other"), fx.Node)  # and so is not known yet
        if name in _BINARY and arguments.get("alpha", 1) == 1 and not is_size:
            operands = [x, arguments["other"]][:: -1 if "rsub" in str(node.target) else 1]
            return self._binary(_BINARY[name], label, operands, grid)
        if name == "hardsigmoid":
            # x + 3 saturates at 0 and 6 on this grid. The product then only relabels the codes.
            sixfold = grid._rescaled(6)._narrowed(0, 6)
            shifted = Integers(self._binary(Add, f"{label}_shift", [x, 3], sixfold), sixfold)
            return self._binary(Mul, label, [shifted, 1 / 6], grid)
        if name in ("hardswish", "leaky_relu"):
            return self._out.call(
                label, Table(name, x.grid, grid, runtime, arguments.get("negative_slope", 0)), x.node
            )
        if name == "softmax" and arguments["dtype"] is None:
            return self._out.call(label, Softmax(arguments["dim"], x.grid, grid, runtime), x.node)
        if name == "upsample_bilinear2d" and x.grid is stage.grid and not stage.suffix:
            # With another factor, torch's positions are not those that the two sizes imply.
            factors = arguments.get("scale_factors") or [arguments.get("scales_h"), arguments.get("scales_w")]
            if all(factor is None or factor == int(factor) for factor in factors):
                whole = None if arguments["output_size"] else tuple(map(int, factors))
                resize = Resize(whole, arguments["align_corners"], x.grid, runtime)
                return self._out.call(label, resize, x.node, arguments["output_size"])
        return None

    def _binary(self, op: type[Binary], label: str, operands: list[Any], grid: Grid) -> fx.Node:
        a, b = (each if isinstance(each, Integers) else self._number(label, each, grid) for each in operands)
        return self._out.call(label, op(a.grid, b.grid, grid, self._runtime), a.node, b.node)

    def _number(self, label: str, value: float, like: Grid) -> Integers:
        """On a grid of its own, it is 64 steps exactly."""
        format = AffineFormat.of(like.dtype, divide=True)
        scale, middle = like.scale.new_tensor(abs(value) / 64 or 1), 128 * (like.dtype == torch.uint8)
        grid = Grid(scale, torch.full_like(like.zero_point, middle), format)
        return Integers(self._out.call(f"{label}_operand", Constant(scale.new_tensor(value), grid)), grid)
