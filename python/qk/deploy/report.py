"""What `compare` returns, as a table and as a figure."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qk._text import format_table
from qk.deploy.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class LayerComparison:
    """One tensor of the integer model. Shares run from 0 to 1, and a figure that does not apply is None."""

    name: str
    op: str
    differing: float  # from the fake-quant model's values, with all that earlier layers passed on
    max_steps: int | None
    own_differing: float  # when every earlier layer is given the fake-quant model's values
    own_max_steps: int | None
    snr_db: float | None  # against the same weights with no quantization
    clipped: float | None  # in the fake-quant model; what a ReLU removes does not count


@dataclass(frozen=True, repr=False)
class Comparison:
    """How far the integer model is from the fake-quant one."""

    target: str
    layers: dict[str, LayerComparison]
    float_ops: dict[str, str]  # from each op that does not run in integers to the reason
    predictions: int
    changed: int  # predictions that differ from the fake-quant model's
    changed_from_float: int

    def __repr__(self) -> str:
        rows = [("layer", "op", "differing", "max steps", "own differing", "own max", "SNR (dB)", "clipped")]
        rows += [
            (
                layer.name,
                layer.op,
                _percent(layer.differing),
                _format(layer.max_steps, "d"),
                _percent(layer.own_differing),
                _format(layer.own_max_steps, "d"),
                _format(layer.snr_db, ".1f"),
                _percent(layer.clipped),
            )
            for layer in self.layers.values()
        ]
        parts = [format_table(rows)]
        if self.float_ops:
            parts.append(format_table([("runs in float", "because"), *self.float_ops.items()]))
        return "\n\n".join([*parts, self._verdict()])

    def plot(self) -> Figure:
        """Draws the table as bars, one row for each layer. Save the figure with its `savefig`."""
        pyplot = require("matplotlib.pyplot", "plot()")
        panels = {
            "differing (%)": (100, ["differing", "own_differing"]),
            "largest difference (steps)": (1, ["max_steps", "own_max_steps"]),
            "SNR against float (dB)": (1, ["snr_db"]),
            "clipped (%)": (100, ["clipped"]),
        }
        size = (12, 1.8 + 0.3 * len(self.layers))
        figure: Figure = pyplot.figure(figsize=size, layout="constrained")
        axes = figure.subplots(1, len(panels), sharey=True)
        for panel, (title, (factor, fields)) in zip(axes, panels.items(), strict=True):
            for field, height, label in zip(fields, (0.8, 0.4), ("with inherited", "own"), strict=False):
                values = [getattr(layer, field) for layer in self.layers.values()]
                lengths = [0 if value is None or math.isinf(value) else value * factor for value in values]
                panel.barh(list(self.layers), lengths, height, label=label)
            panel.set_xlabel(title)
            panel.set_xlim(left=min(0, panel.dataLim.x0))
        axes[0].invert_yaxis()
        axes[1].locator_params(axis="x", integer=True)
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower left", ncols=2)
        figure.suptitle(self._verdict())
        return figure

    def _verdict(self) -> str:
        if not self.predictions:
            return f"{self.target}: the output holds no class scores, so no predictions were counted"
        return (
            f"{self.target}: {self.changed:,} of {self.predictions:,} predictions differ from the fake-quant "
            f"model's, and {self.changed_from_float:,} from float"
        )


def _format(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _percent(share: float | None) -> str:
    """A rare difference must not read as none."""
    if share == 0:
        return "0"
    return "<0.001%" if share is not None and share < 1e-5 else _format(share, ".3%")
