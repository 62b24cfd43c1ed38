"""The finished eager model, whose weights are stored as integers."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import qk
from qk._paths import joined
from qk.deploy.checks import check_saved
from qk.deploy.compare import Probes
from qk.deploy.grid import Grid
from qk.deploy.ops import GivesFloats
from qk.deploy.packed import PackedGrid
from qk.deploy.program import Probe
from qk.deploy.quantizers import freeze, weight_grid
from qk.quantization._eager.placement import EagerPlacement, QuantizerContainer
from qk.quantization._eager.quantizers import Weight
from qk.quantization._placement import Placement, Revised
from qk.quantization._progress import Progress
from qk.quantization.spec import FakeQuantizeImplBase
from qk.quantization.spec._formats import FormatQuantizer


class DequantizeWeight(qk.Dequantize):
    """Its result follows `.half()` and `.to(dtype)`, as the weight that it stands for would."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._options["dtype"] = fn(torch.empty(0, dtype=self._options["dtype"])).dtype
        return super()._apply(fn, recurse)


class UnpackWeight(GivesFloats):
    """The same, for a weight in a block format."""

    def __init__(self, weight_grid: PackedGrid, like: Tensor) -> None:
        super().__init__(like.dtype, like.device)
        self.weight_grid = weight_grid

    def forward(self, packed: Tensor) -> Tensor:
        return self.weight_grid.dequantize(packed, self.like.dtype)


@torch.inference_mode(False)  # or no state could be loaded into the result
@torch.no_grad()
def finalize(progress: Progress) -> nn.Module:
    """A copy in eval mode. Reading a weight dequantizes it; activations keep their quantizers, frozen."""
    is_resting, progress = not progress.context, copy.deepcopy(progress)
    placement = progress.placement
    assert isinstance(placement, EagerPlacement)
    if placement.has_fx_graph:
        raise ValueError(
            "eager mode cannot finalize a torch.fx.GraphModule, whose copies lose their quantizers"
        )
    progress.detach()
    placement.adapters.merge()
    for weight in placement.storable if is_resting else ():  # as the prepared model's next forward would
        if weight.quantizer and weight.quantizer._always_observes:
            weight.quantize(getattr(weight.owner, weight.attribute))
    freeze(placement.model)
    for forward in placement.forwards:  # a copy of a function around one would still call the original
        forward.unwrap()
    if hasattr(placement.model, "save_pretrained"):
        vars(placement.model)["save_pretrained"] = _refuse_to_save

    # A plug-in's values need not lie on the integers' grid. A parametrized module's class is shared with
    # its copies, so a further parametrization would reach the prepared model.
    storable = [
        (weight, weight.quantizer)
        for weight in placement.storable
        if weight.quantizer
        and (weight.quantizer.is_standard or isinstance(weight.quantizer, FormatQuantizer))
        and not parametrize.is_parametrized(weight.owner)
    ]
    stored: dict[FakeQuantizeImplBase, tuple[nn.Parameter, nn.Module]] = {}
    for weight, quantizer in storable:
        if quantizer not in stored:  # tied weights share one
            values = getattr(weight.owner, weight.attribute).detach()
            stored[quantizer] = _as_integers(values, quantizer)
        _store(weight, *stored[quantizer])

    _drop_idle_quantizers(placement)
    placement.model.register_load_state_dict_pre_hook(partial(_follow_saved, placement.revised))
    placement.model.register_load_state_dict_pre_hook(check_saved)
    return placement.model.eval().requires_grad_(False)


def _store(weight: Weight, integers: nn.Parameter, dequantize: nn.Module) -> None:
    setattr(weight.owner, weight.attribute, integers)
    parametrize.register_parametrization(weight.owner, weight.attribute, dequantize, unsafe=True)
    weight.quantizer = None


@torch.no_grad()
def _follow_saved(
    revised: list[Revised], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Where the two format versions differ, rounds the tensors that the saved model did."""
    if revised:  # a state that will be refused must change nothing
        check_saved(model, state, prefix)
    paths = {module: path for path, module in model.named_modules(prefix=prefix[:-1])}
    for quantizer in (each.site.quantizer for each in revised if not each.site.quantizer.is_weight):
        flag = state.get(joined(paths[quantizer], "fake_quant_enabled"))
        if flag is not None and not flag.is_meta:
            quantizer._is_bypassed = not flag
    for site, weight in ((each.site, weight) for each in revised for weight in each.weights):
        owner, name = weight.owner, weight.attribute
        if owner not in paths:
            continue
        if parametrize.is_parametrized(owner, name):
            if joined(paths[owner], name) in state:
                values = getattr(owner, name)
                owner.parametrizations[name].original = nn.Parameter(values, requires_grad=False)
                parametrize.remove_parametrizations(owner, name, leave_parametrized=False)
        elif joined(paths[owner], f"parametrizations.{name}.original") in state:
            values = getattr(owner, name).detach()
            _store(weight, *_as_integers(values, site.quantizer.to(values.device)))


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "from_pretrained could not read a finalized model's integers. Use "
        "quantizer.export_compressed_tensors(folder), or quantizer.strip() for the float weights"
    )


def probes(placement: Placement) -> Probes:
    """Each activation's quantizer, and each layer that has only a weight's. Both keep their paths."""
    paths = {module: path for path, module in placement.model.named_modules()}
    activations = [site for site in placement.sites if not site.quantizer.is_weight]
    found = {site.name: Probe("fake-quant", paths[site.quantizer]) for site in activations}
    covered = {owner for site in activations for owner in site.owners}
    for owner in dict.fromkeys(owner for site in placement.sites for owner in site.owners):
        if owner not in covered:
            kind = type(placement.model.get_submodule(owner)).__name__
            found[owner or kind] = Probe(f"{kind} in float", owner)
    return {row: (probe.path, probe) for row, probe in found.items()}


def _as_integers(values: Tensor, quantizer: FakeQuantizeImplBase) -> tuple[nn.Parameter, nn.Module]:
    grid = weight_grid(quantizer.name, quantizer, values)
    assert grid is not None
    # A Parameter stays tied through `.to(device)`, where a buffer would be copied for each module.
    codes = nn.Parameter(grid.quantize(values), requires_grad=False)
    if not isinstance(grid, Grid):
        return codes, UnpackWeight(grid, values)
    scale, zero_point = quantizer.qparams_for(values)  # in the shapes that stored states have
    groups = {"axis": grid.axis, "block_size": grid.block_size}
    return codes, DequantizeWeight(scale, zero_point.to(grid.dtype), dtype=values.dtype, **groups)  # type: ignore[arg-type]


def _drop_idle_quantizers(placement: EagerPlacement) -> None:
    calls = [
        call for module in placement.quantizers.values() for calls in module.calls.values() for call in calls
    ]
    candidates = [weight for call in calls for weights in call.candidates.values() for weight in weights]
    candidates += [
        w for module in placement.quantizers.values() for each in module.states.values() for w in each
    ]
    rounding = {
        weight.quantizer for weight in (*candidates, *(w for call in calls for w, _ in call.weights.values()))
    }
    needed = rounding | {call.bias_steps[1] for call in calls if call.bias_steps}
    for container in [
        module for module in placement.model.modules() if isinstance(module, QuantizerContainer)
    ]:
        for key, quantizer in list(container.named_children()):
            if quantizer.is_weight and quantizer not in needed:
                delattr(container, key)
    if names := [site.name for site in placement.sites if site.quantizer in rounding]:
        warnings.warn(
            f"these weights stay in float, and are rounded in each forward: {', '.join(names)}. Integers can "
            "replace only a plain parameter that the model reads through one built-in quantizer",
            stacklevel=6,
        )
