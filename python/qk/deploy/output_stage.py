"""An integer op's output stage: the per-tensor quantizer that its result goes to, and any clamp before it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import fx, nn

from qk._capture import TrainableGraph, aten
from qk._capture.program import ANCHOR
from qk._formats import AffineFormat
from qk._paths import fetch
from qk.deploy.aten_forms import TABLES, clamp_of, sole_user
from qk.deploy.grid import Grid
from qk.deploy.quantizers import activation_grid, why_not_per_tensor
from qk.deploy.runtimes import Runtime
from qk.quantization.spec import FakeQuantizeImplBase


class OutputStage(NamedTuple):
    nodes: list[fx.Node]  # those that the op replaces, from itself to the quantizer
    grid: Grid
    clamped: Grid  # the same steps, with the clamp as their bounds
    suffix: str  # for the report, such as " + relu"


class OutputStages:
    def __init__(self, prepared: TrainableGraph, runtime: Runtime) -> None:
        self.grids: dict[nn.Module, Grid] = {}  # by quantizer: tensors that share one can be concatenated
        self._prepared, self._runtime = prepared, runtime

    def after(self, node: fx.Node) -> OutputStage | None:
        if (user := sole_user(node)) is None:
            return None
        if aten.name_of(user) in TABLES and torch.int16 in self._runtime.output_dtypes and self.after(user):
            # Training put no grid before the table. Q3.12 reaches ±8, past where sigmoid and tanh saturate
            # in 8 bits, and rounding to it moves their results by at most 1/64 of a step.
            scale = torch.tensor(2.0**-12, device=fetch(self._prepared, ANCHOR).device)
            grid = Grid(scale, torch.zeros_like(scale), AffineFormat.of(torch.int16, divide=True))
            return OutputStage([node], grid, grid, "")
        stage = self.starting_at(user)
        return stage and stage._replace(nodes=[node, *stage.nodes])

    def starting_at(self, node: fx.Node) -> OutputStage | None:
        """None unless the node is a per-tensor quantizer, or a clamp that leads to one."""
        nodes, (low, high), suffix = [node], (-math.inf, math.inf), ""
        if (bounds := clamp_of(node)) and (user := sole_user(node)):
            (low, high), suffix = bounds, " + relu6" if bounds == (0, 6) else f" + {aten.name_of(node)}"
            nodes.append(node := user)
        quantizer = fetch(self._prepared, node.target) if node.op == "call_module" else None
        if not isinstance(quantizer, FakeQuantizeImplBase) or why_not_per_tensor(quantizer):
            return None
        if node.kwargs.get("relu"):
            low, high, suffix = max(low, 0), max(high, 0), suffix + " + relu"
        grid = self.grids.setdefault(quantizer, activation_grid(quantizer, rank=0))
        return OutputStage(nodes, grid, grid._narrowed(low, high), suffix)
