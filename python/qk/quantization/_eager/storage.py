"""The finished eager model, whose weights are stored as integers."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import qk
from qk.quantization._eager.placement import EagerPlacement, Shelf, has_fx_graph
from qk.quantization._placement import Placement
from qk.quantization._progress import detach_progress
from qk.quantization.spec import FakeQuantizeImplBase


class _Dequantize(qk.Dequantize):
    """Its result follows `.half()` and `.to(dtype)`, as the weight that it stands for would."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._options["dtype"] = fn(torch.empty(0, dtype=self._options["dtype"])).dtype
        return super()._apply(fn, recurse)


def finalize(placement: Placement) -> nn.Module:
    """A copy in eval mode. Reading a weight dequantizes it; activations keep their quantizers, frozen."""
    assert isinstance(placement, EagerPlacement)
    if has_fx_graph(placement.model):
        raise ValueError(
            "eager mode cannot finalize a torch.fx.GraphModule, whose copies lose their quantizers"
        )
    placement = copy.deepcopy(placement)
    detach_progress(placement.model)
    for site in placement.sites:
        site.quantizer.disable_observer()
        site.quantizer.enable_fake_quant()

    # A plug-in's values need not lie on the integers' grid. A parametrized module's class is shared with
    # its copies, so a further parametrization would reach the prepared model.
    storable = [
        (weight, weight.quantizer)
        for weight in placement.storable
        if weight.quantizer and weight.quantizer.is_standard and not parametrize.is_parametrized(weight.owner)
    ]
    names = {site.quantizer: site.name for site in placement.sites}
    stored: dict[FakeQuantizeImplBase, tuple[nn.Parameter, qk.Dequantize]] = {}
    for weight, quantizer in storable:
        if quantizer not in stored:  # tied weights share one
            values = getattr(weight.owner, weight.attribute).detach()
            stored[quantizer] = _as_integers(values, quantizer, names[quantizer])
        integers, dequantize = stored[quantizer]
        setattr(weight.owner, weight.attribute, integers)
        parametrize.register_parametrization(weight.owner, weight.attribute, dequantize, unsafe=True)
        weight.quantizer = None

    _drop_idle_quantizers(placement)
    return placement.model.eval().requires_grad_(False)


def _as_integers(
    values: Tensor, quantizer: FakeQuantizeImplBase, name: str
) -> tuple[nn.Parameter, qk.Dequantize]:
    if not values.is_meta and torch.isnan(values).any():
        raise ValueError(f"{name} holds NaN, which no integer stands for")
    scale, zero_point = quantizer.qparams_for(values)
    axis, block_size = quantizer.layout(values.dim())
    dtype = quantizer.spec.target_dtype
    integers = qk.quant(
        values,
        scale,
        zero_point,
        axis=axis,
        block_size=block_size,
        dtype=dtype,
        quant_min=quantizer.quant_min,
        quant_max=quantizer.quant_max,
        divide=True,
    )
    dequantize = _Dequantize(
        scale, zero_point.to(dtype), axis=axis, block_size=block_size, dtype=values.dtype
    )
    # A Parameter stays tied through `.to(device)`, where a buffer would be copied for each module.
    return nn.Parameter(integers, requires_grad=False), dequantize


def _drop_idle_quantizers(placement: EagerPlacement) -> None:
    calls = [call for scope in placement.scopes.values() for calls in scope.calls.values() for call in calls]
    rounding = {weight.quantizer for call in calls for weight in call.every_weight()}
    needed = rounding | {call.bias_steps[1] for call in calls if call.bias_steps}
    for shelf in [module for module in placement.model.modules() if isinstance(module, Shelf)]:
        for key, quantizer in list(shelf.named_children()):
            if quantizer.is_weight and quantizer not in needed:
                delattr(shelf, key)
    if names := [site.name for site in placement.sites if site.quantizer in rounding]:
        warnings.warn(
            f"these weights stay in float, and are rounded in each forward: {', '.join(names)}. Integers can "
            "replace only a plain parameter that the model reads through one built-in quantizer",
            stacklevel=5,
        )
