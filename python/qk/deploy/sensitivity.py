"""What each quantizer costs the model's output, when it is the only one that rounds."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qk._text import format_table
from qk._torch import pytree
from qk.deploy.evaluation import batches_of, count_changed, decibels, predictions_in, progress_bar
from qk.deploy.extras import require
from qk.deploy.quantizers import frozen_copy
from qk.quantization._running import copy_of
from qk.quantization.spec import FakeQuantizeImplBase

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ALL = "(all together)"


@dataclass(frozen=True)
class Cost:
    """Both figures are against the same model with no quantizer on."""

    name: str
    spec: str
    snr_db: float
    changed: int  # predictions


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """The cost of each quantizer, the worst first."""

    quantizers: dict[str, Cost]
    together: Cost
    predictions: int

    def __repr__(self) -> str:
        rows = [["quantizer", "spec", "SNR (dB)", f"changed of {self.predictions:,} predictions"]]
        costs = self.together, *self.quantizers.values()
        rows += ([cost.name, cost.spec, f"{cost.snr_db:.1f}", f"{cost.changed:,}"] for cost in costs)
        return format_table(rows if self.predictions else [row[:-1] for row in rows])

    def plot(self, worst: int = 30) -> Figure:
        """Draws that many of the table's rows as bars. Save the figure with its `savefig`."""
        pyplot = require("matplotlib.pyplot", "plot()")
        costs = [cost for cost in self.quantizers.values() if math.isfinite(cost.snr_db)][:worst]
        figure: Figure = pyplot.figure(figsize=(8, 1.5 + 0.3 * len(costs)), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh([c.name for c in costs], [c.snr_db for c in costs]), fmt="%.1f", padding=3)
        axes.axvline(self.together.snr_db, color="black", linestyle="--", label="all together")
        axes.set_xlabel("SNR of the output with this quantizer alone (dB); lower is worse")
        axes.invert_yaxis()
        axes.legend(loc="upper right")
        return figure


@torch.no_grad()
def sensitivity(prepared: nn.Module, inputs: Any) -> Sensitivity:
    model = frozen_copy(prepared)
    quantizers = [module for module in model.modules() if isinstance(module, FakeQuantizeImplBase)]
    for quantizer in quantizers:
        quantizer.disable_fake_quant()
    trials = {_ALL: quantizers} | {each.name: [each] for each in quantizers}
    signal, predictions, noise, changed = 0.0, 0, dict.fromkeys(trials, 0.0), Counter[str]()
    with progress_bar("sensitivity", inputs, len(trials)) as bar:
        for batch in batches_of(inputs):
            exact, classes = _run(model, batch, [])
            signal, predictions = signal + _energy(exact, exact), predictions + classes.numel()
            for name, rounding in trials.items():
                values, predicted = _run(model, batch, rounding)
                # Rounding may change how many values there are, as in a detector.
                noise[name] += _energy(values - exact, exact) if values.shape == exact.shape else math.inf
                changed[name] += count_changed(predicted, classes)
                bar.update()
    if not (quantizers and signal):
        raise ValueError("sensitivity needs a quantizer, and inputs that give a float output other than 0")

    def cost(name: str, spec: str) -> Cost:
        return Cost(name, spec, decibels(signal, noise[name]), changed[name])

    ranked = sorted((cost(each.name, str(each.spec)) for each in quantizers), key=lambda cost: cost.snr_db)
    return Sensitivity({cost.name: cost for cost in ranked}, cost(_ALL, ""), predictions)


def _run(
    model: nn.Module, batch: tuple[Any, ...], rounding: list[FakeQuantizeImplBase]
) -> tuple[Tensor, Tensor]:
    """All of the output's floats, and its predictions."""
    for quantizer in rounding:
        quantizer.enable_fake_quant()
    output = model(*copy_of(batch))
    for quantizer in rounding:
        quantizer.disable_fake_quant()
    floats = [
        y.flatten() for y in pytree.tree_leaves(output) if isinstance(y, Tensor) and y.is_floating_point()
    ]
    return torch.cat(floats or [torch.empty(0)]).float(), predictions_in(output)


def _energy(values: Tensor, exact: Tensor) -> float:
    """Masked scores and the like are left out. Any other value that is not finite counts as infinite."""
    total = float(torch.linalg.vector_norm(values.where(exact.isfinite(), 0), dtype=torch.float64)) ** 2
    return math.inf if math.isnan(total) else total
