"""What a prepared graph calls besides ops, layers and quantizers. Pickled models refer to these by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qk.quantization.spec import FakeQuantizeImplBase


def by_mode(training: bool, in_training: Any, in_eval: Any) -> Any:
    return in_training if training else in_eval


def within(
    contexts: Sequence[Sequence[Any]], device: torch.device, op: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls an op inside the no_grad and autocast blocks that the user's code had around it."""
    if not contexts:
        return op(*args, **kwargs)
    kind, first, *settings = contexts[0]
    with torch.set_grad_enabled(first) if kind == "grad" else torch.autocast(first or device.type, *settings):
        return within(contexts[1:], device, op, args, kwargs)


def evidence(quantizer: FakeQuantizeImplBase, x: Tensor, relu: bool) -> Tensor:
    """As few values as tell a shared quantizer's observer all that `x` would."""
    x = x.detach()
    if not quantizer._observes_extremes:
        return (x.relu() if relu else x).flatten()
    low, high, scale = (x.new_full((1,), value, dtype=torch.float32) for value in (torch.inf, -torch.inf, 1))
    zero_point = x.new_zeros(1, dtype=torch.int32)
    torch.ops.qk.observe(x, low, high, scale, zero_point, enabled=quantizer.observer_enabled, relu=relu)
    return torch.cat([low, high])


@dataclass
class FunctionalNorm:
    """A call of `F.batch_norm` in the user's own code, in the shape of a module, so that it can be folded."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor
    running_var: Tensor
    training: bool
    momentum: float
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        return torch.nn.functional.batch_norm(x, *tensors, self.training, self.momentum, self.eps)
