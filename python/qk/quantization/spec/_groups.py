"""Per-group values in the shapes that plug-ins see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qk._formats import AffineFormat


def group_shape(format: AffineFormat, x: Tensor) -> tuple[int, ...]:
    """x's shape, with each group reduced to one element."""
    if format.block_size is not None:
        return format.groups(x) or ()
    return tuple(size if dim == format.axis else 1 for dim, size in enumerate(x.shape))


def spread(values: Tensor, format: AffineFormat, x: Tensor) -> Tensor:
    """One value for each group, in a shape that broadcasts against x."""
    values = values.reshape(group_shape(format, x))
    for dim, block in enumerate(format.block_size or ()):
        if block > 1 and values.shape[dim] > 1:
            values = values.repeat_interleave(block, dim).narrow(dim, 0, x.shape[dim])
    return values


def as_rows(format: AffineFormat, x: Tensor) -> Tensor:
    """One row for each group. NaN fills out a short block."""
    counts = group_shape(format, x)
    blocks = format.block_size or [1 if dim == format.axis else -1 for dim in range(x.dim())]
    sizes = [size if block == -1 else min(block, size) for size, block in zip(x.shape, blocks, strict=True)]
    padding = [
        pad for dim in reversed(range(x.dim())) for pad in (0, counts[dim] * sizes[dim] - x.shape[dim])
    ]
    if any(padding):
        x = torch.nn.functional.pad(x, padding, value=torch.nan)
    x = x.reshape([each for pair in zip(counts, sizes, strict=True) for each in pair])
    return x.permute([*range(0, x.dim(), 2), *range(1, x.dim(), 2)]).reshape(math.prod(counts), -1)


def per_group(value: Any, shape: Sequence[int], device: torch.device, what: str) -> Tensor:
    """What a plug-in returned, as float32 of that shape. A single value stands for every group."""
    if not isinstance(value, Tensor | int | float):
        raise RuntimeError(f"{what} is of type {type(value).__name__}, but must be a tensor")
    values = torch.as_tensor(value, dtype=torch.float32, device=device).detach()
    if values.numel() == 1:
        return values.reshape(()).expand(tuple(shape))
    if values.numel() != torch.Size(shape).numel():
        raise RuntimeError(f"{what} has shape {list(values.shape)}, but the groups have shape {list(shape)}")
    return values.reshape(tuple(shape))


def returned_pair(result: Any, method: str) -> tuple[Any, Any]:
    """A third item is allowed and unused, as calculators written for coreai-opt return one."""
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise RuntimeError(f"{method} must return a pair of tensors, not a {type(result).__name__}")
    return result[0], result[1]


def returned_range(
    result: Any, shape: Sequence[int], device: torch.device, plugin: object, method: str
) -> tuple[Tensor, Tensor]:
    method = f"{type(plugin).__name__}.{method}"
    low, high = returned_pair(result, method)
    return per_group(low, shape, device, f"{method}'s min"), per_group(high, shape, device, f"{method}'s max")
