"""Per-group values in the shapes that plug-ins see, and ranges by the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qk._training import State, Step, observe
from qk.quantization.spec.granularity import Layout


def group_shape(layout: Layout, x: Tensor) -> tuple[int, ...]:
    """x's shape, with each group reduced to one element."""
    if layout.block_size is not None:
        return Step(0, 1, *layout).groups(x) or ()
    return tuple(size if dim == layout.axis else 1 for dim, size in enumerate(x.shape))


def spread(values: Tensor, layout: Layout, x: Tensor) -> Tensor:
    """One value for each group, in a shape that broadcasts against x."""
    values = values.reshape(group_shape(layout, x))
    for dim, block in enumerate(layout.block_size or ()):
        if block > 1 and values.shape[dim] > 1:
            values = values.repeat_interleave(block, dim).narrow(dim, 0, x.shape[dim])
    return values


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


def extremes(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest finite value, or (+inf, -inf) if it has none."""
    step = Step(0, 1, *layout)
    state = State.unobserved(step.groups(x) or (1,), x.device)
    observe(x, step, state)
    shape = group_shape(layout, x)
    return state.min_val.view(shape), state.max_val.view(shape)


def observe_range(low: Tensor, high: Tensor, step: Step, state: State) -> None:
    """Updates the state as a tensor with these extremes would."""
    flat = State(*(tensor.view(-1) for tensor in state[:4]))._replace(enabled=state.enabled)
    observe(
        torch.stack([low.flatten(), high.flatten()]), step._replace(axis=1, block_size=None, relu=False), flat
    )


def updated_range(
    old: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], step: Step
) -> tuple[Tensor, Tensor]:
    """The range that the kernel makes of these two, by `step.update`."""
    state = State.around(*(end.clone(memory_format=torch.contiguous_format) for end in old))
    observe_range(*new, step._replace(range_min=None, range_max=None), state)
    return state.min_val, state.max_val
