"""A histogram whose bins are the leading bits of a float32.

They cover every magnitude, each about 2% wide. So no outlier coarsens it, and it is never binned again.
"""

from __future__ import annotations

import torch
from torch import Tensor

_DROPPED_BITS = 18  # which leaves the sign, the exponent and five bits of the fraction
_HALF = 1 << (31 - _DROPPED_BITS)
_FINITE = (0x7F800000 >> _DROPPED_BITS) - 1  # of one sign's bins, those with finite edges
_ONE = 1 << 16  # counts are in fixed point, which sums exactly and in any order


def empty() -> Tensor:
    """Negative values by their magnitude, and then positive ones."""
    return torch.zeros(2 * _HALF, dtype=torch.int64)


def add(counts: Tensor, x: Tensor) -> None:
    """Earlier values fade by 1%, as in the default moving average."""
    bins = (x.float().view(torch.int32) >> _DROPPED_BITS).add_(_HALF).flatten()
    counts.copy_(counts * 99 // 100).index_add_(0, bins, counts.new_full((), _ONE).expand(len(bins)))


def in_order(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The edges of the finite bins from the least to the greatest, and the weight between each two."""
    bits = torch.arange(_FINITE + 1, dtype=torch.int32, device=counts.device) << _DROPPED_BITS
    edges, (negative, positive) = bits.view(torch.float32), counts.view(2, _HALF)[:, :_FINITE]
    return torch.cat([-edges[1:].flip(0), edges]), torch.cat([negative.flip(0), positive]).double()


def quantile(edges: Tensor, weights: Tensor, share: float) -> Tensor:
    """The value with that share of the weight before it, if each bin's is spread evenly. NaN if none."""
    below = weights.cumsum(0)
    at = torch.searchsorted(below, wanted := share * below[-1:])
    return torch.lerp(edges[at + 1], edges[at], ((below[at] - wanted) / weights[at]).float())
