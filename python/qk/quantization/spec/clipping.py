"""Range calculators that give up a few extreme values, for finer steps among the rest."""

from __future__ import annotations

import math
from abc import abstractmethod
from itertools import product
from typing import Any

import torch
from torch import Tensor

from qk._formats import AffineFormat
from qk._ops.functions import fake_quant
from qk._training import qparams_of
from qk.quantization.spec import _histogram
from qk.quantization.spec._groups import as_rows, group_shape
from qk.quantization.spec.qparams_calculator import QParamsCalculatorBase
from qk.quantization.spec.range_calculator import RangeCalculatorBase

# Each round of the search tries the best end so far times these powers of two.
_ROUNDS = ((-1, -2, -3, -4, -5), (-0.5, -0.25, 0.25, 0.5), (-0.125, -0.0625, 0.0625, 0.125))


class _ClippingRangeCalculator(RangeCalculatorBase):
    _IN_KERNEL = False

    def generate_min_max(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        groups, (low, high) = self._groups(tensor), super().generate_min_max(tensor)
        ends = self._of_rows(as_rows(groups, tensor.float()), low.view(-1, 1), high.view(-1, 1))
        shape, has_values = group_shape(groups, tensor), low <= high
        return ends[0].view(shape).where(has_values, low), ends[1].view(shape).where(has_values, high)

    @abstractmethod
    def _of_rows(self, rows: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The range of each row's finite values, given their extremes, as a column."""

    @abstractmethod
    def _of_histogram(self, edges: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]: ...


@RangeCalculatorBase.register("percentile")
class PercentileRangeCalculator(_ClippingRangeCalculator):
    """From the percentile `100 - percentile` to the percentile `percentile`."""

    def __init__(self, *args: Any, percentile: float = 99.99, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.percentile = percentile

    def _of_rows(self, rows: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """As `torch.nanquantile` has it, but only the tails are sorted."""
        finite, tail, length = rows.isfinite(), 1 - self.percentile / 100, rows.shape[1]
        last = (finite.sum(1, keepdim=True) - 1).clamp(min=0)
        rank = last.double() * tail
        before = rank.long()

        def from_top(values: Tensor) -> Tensor:
            top = values.where(finite, -torch.inf).topk(min(math.floor(tail * length) + 2, length)).values
            return top.gather(1, before).lerp(
                top.gather(1, last.minimum(before + 1)), (rank - before).float()
            )

        return -from_top(-rows), from_top(rows)

    def _of_histogram(self, edges: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return _central(edges, weights, self.percentile / 100)


@RangeCalculatorBase.register("mse")
class MSERangeCalculator(_ClippingRangeCalculator):
    """The range that rounds the values with the least squared error, of those that a search tries."""

    def _of_rows(self, rows: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return _search(self._format, rows.nan_to_num(0, 0, 0), None, low, high)

    def _of_histogram(self, edges: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (end.view(1, 1) for end in _central(edges, weights, 1))
        centres = torch.lerp(edges[:-1], edges[1:], 0.5).where(weights > 0, 0)
        return _search(self._format, centres[None], (weights / weights.sum()).float(), low, high)


def _central(edges: Tensor, weights: Tensor, share: float) -> tuple[Tensor, Tensor]:
    return _histogram.quantile(edges.flip(0), weights.flip(0), share), _histogram.quantile(
        edges, weights, share
    )


def _search(
    format: AffineFormat, rows: Tensor, weights: Tensor | None, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """From coarse to fine. It starts at the extremes, so it never does worse than they do."""
    format = format._replace(axis=0, block_size=None)

    def error_of(ends: Tensor) -> Tensor:
        scale, zero_point = qparams_of(ends[0], ends[1], format)
        errors = fake_quant(rows, scale, zero_point, **format.options).sub_(rows).square_()
        return errors.sum(1) if weights is None else errors @ weights

    def descend(*moves: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """A move has a 1 for each end that it changes."""
        best, least = extremes, error_of(extremes)
        for exponents, move in product(_ROUNDS, moves):
            start = best
            for exponent in exponents:
                factors = start.new_tensor([[2 ** (exponent * moved)] for moved in move])
                error = error_of(ends := (start * factors).clamp(extremes[0], extremes[1]))
                best, least = ends.where(error < least, best), error.minimum(least)
        return best, least

    extremes = torch.stack([low.flatten().clamp(max=0), high.flatten().clamp(min=0)])
    best, least = descend((1, 1))
    if format.symmetric_zero_point is None:  # one end at a time suits a single tail, but can get stuck
        other, error = descend((0, 1), (1, 0))
        best = other.where(error < least, best)
    return best[0, :, None], best[1, :, None]


@QParamsCalculatorBase.register("histogram")
class HistogramQParamsCalculator(QParamsCalculatorBase):
    """The range of all batches together, so that a rare value counts as rare, whichever batch it is in."""

    counts: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not can_pool(type(self.range_calculator), self._step.format.per_tensor):
            raise ValueError(
                'the "histogram" calculator needs one scale a tensor, from "percentile" or "mse"'
            )
        self.register_buffer("counts", _histogram.empty())

    def _find_range(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _histogram.add(self.counts, x)
        return self.range_calculator._of_histogram(*_histogram.in_order(self.counts))  # type: ignore[operator,no-any-return]

    def _forget(self) -> None:
        self.counts.zero_()

    def _local_buffers(self) -> list[Tensor]:
        """DistributedDataParallel must leave each rank what it has counted."""
        return [self.counts]


def can_pool(ranges: type[RangeCalculatorBase], per_tensor: bool) -> bool:
    return per_tensor and ranges.generate_min_max is _ClippingRangeCalculator.generate_min_max
