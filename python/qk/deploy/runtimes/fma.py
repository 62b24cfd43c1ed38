"""A fused multiply-add, which torch lacks."""

from __future__ import annotations

import torch
from torch import Tensor


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b + c` for finite float32 values, rounded once.

    The product is exact in float64. The sum may not be, and rounding it to nearest could land on a tie of
    float32. So it is rounded to odd: cut toward zero, with the last bit set if anything was lost.
    """
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    addend_kept = total - product
    lost = (product - (total - addend_kept)) + (addend - addend_kept)  # Knuth's two-sum, exact
    cut = total.view(torch.int64) - (lost * total < 0).long()
    return (cut | (lost != 0).long()).view(torch.float64).float()
