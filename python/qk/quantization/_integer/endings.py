"""Where an integer op's result goes: to a per-tensor quantizer, perhaps through a clamp."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import fx, nn

from qk.quantization._graph import ops
from qk.quantization._graph.module import ANCHOR, PreparedGraph, fetch
from qk.quantization._integer.grid import Grid
from qk.quantization._integer.patterns import TABLES, clamp_of, sole_user
from qk.quantization._integer.quantizers import activation_grid, why_not_per_tensor
from qk.quantization.spec import FakeQuantizeImplBase


class Ending(NamedTuple):
    nodes: list[fx.Node]  # those that the op replaces, from itself to the quantizer
    grid: Grid
    clamped: Grid  # the same steps, with the clamp as their bounds
    suffix: str  # for the report, such as " + relu"


class Endings:
    def __init__(self, prepared: PreparedGraph, target: str) -> None:
        self.grids: dict[nn.Module, Grid] = {}  # by quantizer: tensors that share one can be concatenated
        self._prepared, self._target = prepared, target

    def after(self, node: fx.Node) -> Ending | None:
        if (user := sole_user(node)) is None:
            return None
        if ops.name_of(user) in TABLES and self._target != "ascend" and self.after(user):
            # Training put no grid before the table. Q3.12 reaches ±8, past where sigmoid and tanh saturate
            # in 8 bits, and rounding to it moves their results by at most 1/64 of a step.
            scale = torch.tensor(2.0**-12, device=fetch(self._prepared, ANCHOR).device)
            grid = Grid(scale, torch.zeros_like(scale), torch.int16)
            return Ending([node], grid, grid, "")
        ending = self.starting_at(user)
        return ending and ending._replace(nodes=[node, *ending.nodes])

    def starting_at(self, node: fx.Node) -> Ending | None:
        """None unless the node is a per-tensor quantizer, or a clamp that leads to one."""
        nodes, (low, high), suffix = [node], (-math.inf, math.inf), ""
        if (bounds := clamp_of(node)) and (user := sole_user(node)):
            (low, high), suffix = bounds, " + relu6" if bounds == (0, 6) else f" + {ops.name_of(node)}"
            nodes.append(node := user)
        quantizer = fetch(self._prepared, node.target) if node.op == "call_module" else None
        if not isinstance(quantizer, FakeQuantizeImplBase) or why_not_per_tensor(quantizer):
            return None
        if quantizer.relu or node.kwargs.get("relu"):
            low, high, suffix = max(low, 0), max(high, 0), suffix + " + relu"
        grid = self.grids.setdefault(quantizer, activation_grid(quantizer, rank=0))
        return Ending(nodes, grid, grid.narrowed(low, high), suffix)
