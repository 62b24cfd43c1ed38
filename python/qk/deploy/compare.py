"""Runs the float, fake-quant and integer models side by side, and watches their layers through hooks."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qk import _torch
from qk.deploy.evaluation import batches_of, count_changed, decibels, predictions_in, progress_bar
from qk.deploy.grid import Grid
from qk.deploy.layers import IntegerLayer
from qk.deploy.program import Probe
from qk.deploy.report import Comparison, LayerComparison
from qk.quantization._running import copy_of
from qk.quantization.spec import FakeQuantizeImplBase
from qk.quantization.spec._formats import FormatQuantizer

Probes = dict[str, tuple[str, Probe]]  # by the name of a row: a module of the finalized model, and its probe

_PASSES = 4
_FLOAT_TOLERANCE = 1e-4  # of a tensor's largest value: what reordering a float sum cannot explain


@dataclass
class _Expected:
    """A tensor of the fake-quant model, and the grid to count its steps on, if it has one."""

    values: Tensor
    grid: Grid | None


@dataclass
class _Difference:
    count: int = 0
    differing: int = 0
    max_steps: int | None = None

    def add(self, values: Tensor, expected: _Expected) -> None:
        self.count += values.numel()
        if expected.grid is None:
            tolerance = _FLOAT_TOLERANCE * float(expected.values.nan_to_num(0, 0, 0).abs().max())
            self.differing += int((~values.isclose(expected.values, 0, tolerance, equal_nan=True)).sum())
        else:
            steps = (expected.grid._nearest(values).long() - expected.grid._nearest(expected.values)).abs()
            self.differing += int(steps.count_nonzero())
            self.max_steps = max(self.max_steps or 0, int(steps.max()))


@dataclass
class _Tally:
    total: _Difference = field(default_factory=_Difference)
    own: _Difference = field(default_factory=_Difference)
    signal: float = 0
    noise: float = 0
    quantized: int = 0
    clipped: int = 0

    def add_noise(self, values: Tensor, unquantized: Tensor) -> None:
        self.signal += float(unquantized.double().square().sum())
        self.noise += float((values.double() - unquantized).square().sum())

    def row(self, name: str, description: str) -> LayerComparison:
        total, own = self.total, self.own
        return LayerComparison(
            name,
            description,
            total.differing / total.count,
            total.max_steps,
            own.differing / max(own.count, 1),
            own.max_steps,
            decibels(self.signal, self.noise) if self.signal else None,
            self.clipped / self.quantized if self.quantized else None,
        )


class _Comparer:
    """Takes each batch through four passes: float, fake-quant, integer, and integer with forced values."""

    def __init__(self, reference: nn.Module, result: nn.Module, probes: Probes) -> None:
        self.reference, self.result, self.probes = reference, result, probes
        self.tallies: dict[str, _Tally] = defaultdict(_Tally)
        self.predictions = self.changed = self.changed_from_float = 0
        self.unquantized: dict[tuple[str, int], Tensor] = {}
        self.expected: dict[tuple[str, int], _Expected] = {}

    def add(self, batch: tuple[Any, ...]) -> None:
        self.unquantized, self.expected = {}, {}
        from_float = self._run_reference(batch, self._keep_unquantized, fake_quant=False)
        from_fake_quant = self._run_reference(batch, self._keep_expected, fake_quant=True)
        from_integers = self._run(batch, self._measure, reference=False)
        self._run(batch, self._measure_own, reference=False)

        self.predictions += from_integers.numel()
        self.changed += count_changed(from_integers, from_fake_quant)
        self.changed_from_float += count_changed(from_integers, from_float)

    def _run_reference(self, batch: tuple[Any, ...], watch: Callable[..., Any], fake_quant: bool) -> Tensor:
        for module in self.reference.modules():
            if isinstance(module, FakeQuantizeImplBase):
                module.enable_fake_quant(fake_quant)
        return self._run(batch, watch, reference=True)

    def _run(self, batch: tuple[Any, ...], watch: Callable[..., Any], reference: bool) -> Tensor:
        """Calls `watch(row, call, module, arguments, output)` for each probed tensor; gives predictions."""

        def hook(row: str, probe: Probe) -> Callable[..., Any]:
            calls = itertools.count(-probe.call if reference and probe.call else 0)

            def on_output(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
                call = next(calls)
                shown = isinstance(output, Tensor) and output.numel() and (probe.call is None or call == 0)
                with _torch.without_function_modes():  # eager mode would take these ops for the model's
                    return watch(row, call, module, (args, kwargs), output) if shown else None

            return on_output

        model = self.reference if reference else self.result
        with ExitStack() as hooks:
            for row, (path, probe) in self.probes.items():
                module = model.get_submodule(probe.path if reference else path)
                hooks.enter_context(module.register_forward_hook(hook(row, probe), with_kwargs=True))
            return predictions_in(model(*copy_of(batch)))

    def _keep_unquantized(self, row: str, call: int, module: nn.Module, _: Any, output: Tensor) -> None:
        self.unquantized[row, call] = output.clone()
        self.tallies.setdefault(row, _Tally())  # the rows come in the order in which they run

    def _keep_expected(self, row: str, call: int, module: nn.Module, arguments: Any, output: Tensor) -> None:
        grid: Grid | None
        if isinstance(module, FormatQuantizer):
            grid = None
        elif isinstance(module, FakeQuantizeImplBase):
            (x, *_), options = arguments
            x = x.relu() if options.get("relu") else x
            scale, zero_point = module.qparams_for(x)
            grid = (unclamped := Grid(scale, zero_point, module._step_for(x).format.widened()))
            steps, tally = unclamped.quantize(x), self.tallies[row]
            tally.quantized += steps.numel()
            tally.clipped += int(((steps < module.quant_min) | (steps > module.quant_max)).sum())
        else:
            grid = _output_grid(self.result.get_submodule(self.probes[row][0]))
        self.expected[row, call] = _Expected(output.clone(), grid)

    def _measure(self, row: str, call: int, module: nn.Module, _: Any, output: Tensor) -> None:
        if expected := self._counterpart(row, call, output):
            values, tally = _as_floats(module, output), self.tallies[row]
            tally.total.add(values, expected)
            unquantized = self.unquantized.get((row, call))
            if unquantized is not None and unquantized.shape == values.shape:
                tally.add_noise(values, unquantized)

    def _measure_own(self, row: str, call: int, module: nn.Module, _: Any, output: Tensor) -> Tensor:
        if not (expected := self._counterpart(row, call, output)):
            return output
        self.tallies[row].own.add(_as_floats(module, output), expected)
        grid = _output_grid(module)
        return expected.values if grid is None else grid._nearest(expected.values)

    def _counterpart(self, row: str, call: int, output: Tensor) -> _Expected | None:
        """There may be none where control flow depends on the data."""
        expected = self.expected.get((row, call))
        return expected if expected is not None and expected.values.shape == output.shape else None


def _output_grid(module: nn.Module) -> Grid | None:
    if isinstance(module, IntegerLayer) and module.output_grid is None:
        return module.accumulator_grid()
    grid = getattr(module, "output_grid", None)
    return grid if isinstance(grid, Grid) else None  # in eager mode, the module is the user's


def _as_floats(module: nn.Module, output: Tensor) -> Tensor:
    grid = _output_grid(module)
    return output if grid is None else grid.dequantize(output)


def compare_models(
    reference: nn.Module,
    result: nn.Module,
    probes: Probes,
    float_ops: dict[str, str],
    inputs: Any,
    target: str,
) -> Comparison:
    """`reference` is a frozen copy of the prepared model."""
    comparer = _Comparer(reference, result, probes)
    with torch.no_grad(), progress_bar("compare", inputs, _PASSES) as bar:
        for batch in batches_of(inputs):
            comparer.add(batch)
            bar.update(_PASSES)
    layers = {
        row: tally.row(row, probes[row][1].description)
        for row, tally in comparer.tallies.items()
        if tally.total.count
    }
    if not layers:
        raise ValueError(
            "compare saw no quantized value: inputs is empty, or the config leaves the model float"
        )
    counts = comparer.predictions, comparer.changed, comparer.changed_from_float
    return Comparison(target, layers, float_ops, *counts)
