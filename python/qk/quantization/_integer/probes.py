"""Which tensors of a finalized model go with which of the fake-quant model."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from qk.quantization._graph.module import GraphModel, PreparedGraph
from qk.quantization._placement import Placement


@dataclass(frozen=True)
class Probe:
    """Two modules that should give the same tensor."""

    name: str
    op: str
    reference: str  # in the prepared model: a quantizer, or a layer whose output has none
    result: str  # in the finalized model
    call: int | None = None  # which call of `reference` goes with the one of `result`; None pairs them all


@dataclass
class Finalized:
    model: nn.Module
    probes: list[Probe]
    float_ops: dict[str, str]  # from each op that does not run in integers to the reason


def eager_probes(placement: Placement) -> list[Probe]:
    """Each activation's quantizer, and each layer that has only a weight's. Both keep their paths."""
    paths = {module: path for path, module in placement.model.named_modules()}
    activations = [site for site in placement.sites if not site.quantizer.is_weight]
    probes = [
        Probe(site.name, "fake-quant", paths[site.quantizer], paths[site.quantizer]) for site in activations
    ]
    covered = {owner for site in activations for owner in site.owners}
    for owner in dict.fromkeys(owner for site in placement.sites for owner in site.owners):
        if owner not in covered:
            kind = type(placement.model.get_submodule(owner)).__name__
            probes.append(Probe(owner or kind, f"{kind} in float", owner, owner))
    return probes


def as_deployed(prepared: nn.Module) -> nn.Module:
    """Has a prepared graph run the very graph that was lowered, whose calls the probes count."""
    if not isinstance(prepared, PreparedGraph):
        return prepared
    model = GraphModel(prepared.convention, prepared.inference_graph())
    model._modules, model._parameters, model._buffers = (
        prepared._modules,
        prepared._parameters,
        prepared._buffers,
    )
    return model.eval()
