"""Code that depends on whether gradients are on. Every graph is captured with them on."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qk._capture.errors import Uncapturable, refusing_on_error
from qk._capture.overrides import untouched
from qk._torch import pytree

_TOLERANCE = 0.02  # of the largest value: another way to compute the same thing may round differently


class _CallLog(TorchFunctionMode):
    """Under any such mode, torch's own layers keep off their fast paths for inference."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.calls.append((func, [each for each in args if isinstance(each, int | float | str)]))
        return func(*args, **(kwargs or {}))


def expect_same_without_gradients(model: nn.Module, inputs: tuple[Any, ...], device: torch.device) -> None:
    with refusing_on_error("the example failed in eval mode"):
        calls, outputs = _run(model, inputs, device, torch.enable_grad())
        deployed_calls, deployed = _run(model, inputs, device, torch.inference_mode())
    if len(outputs) != len(deployed) or (calls != deployed_calls and not all(map(_agree, outputs, deployed))):
        raise Uncapturable(
            "in eval mode its forward gives other results with gradients off than on, and the graph would "
            "keep only one side. Have it test self.training instead"
        )


def _run(
    model: nn.Module, inputs: tuple[Any, ...], device: torch.device, mode: AbstractContextManager[Any]
) -> tuple[list[Any], list[Tensor]]:
    """The calls that it makes, and its outputs. It runs on copies of the inputs and buffers."""
    buffers = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    try:
        for table, before in buffers:
            table.update({name: each.clone() for name, each in before.items() if each is not None})
        inputs = pytree.tree_map_only(Tensor, Tensor.clone, inputs)
        with untouched(model), torch.random.fork_rng([device] if device.type == "cuda" else []):
            model.eval()
            with mode, _CallLog() as log:
                output = model(*inputs)
    finally:
        for table, before in buffers:
            table.clear()
            table.update(before)
    return log.calls, [each.detach() for each in pytree.tree_leaves(output) if isinstance(each, Tensor)]


def _agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.is_meta or not one.numel():
        return one.shape == other.shape
    one, other = one.double(), other.double()
    return torch.allclose(one, other, 0, _TOLERANCE * float(one.nan_to_num(0, 0, 0).abs().max()), True)
