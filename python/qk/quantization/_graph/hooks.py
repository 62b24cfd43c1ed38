"""The user's submodules are not called in a graph, so a forward hook on one cannot run. This says so."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from torch import nn

from qk import _torch
from qk.quantization._placement import Placement

_WHILE_FOLDED = " in eval mode or once it is frozen, so this hook will not run then"


class _DeadHooks(OrderedDict[int, Any]):
    """Stands in for a module's table of hooks, and warns as one is added."""

    message = ""

    def __setitem__(self, key: int, hook: Any) -> None:
        if self.message:
            warnings.warn(self.message, stacklevel=3)
        super().__setitem__(key, hook)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self.items()),), {"message": self.message}


def explain_hooks(model: nn.Module, placement: Placement) -> Iterator[str]:
    """Gives a warning for each hook on the user's model, and has later ones on the prepared model warn."""
    prepared: Any = placement.model
    outputs = {
        scope: site.name
        for site in placement.sites
        if site.name.endswith("output")
        for owner in site.owners
        for scope in accumulate(owner.split("."), "{}.{}".format)
    }
    called = {"", *(node.target for node in prepared.inference_graph().nodes if node.op == "call_module")}
    # A folded batch norm is handed to its layer, which calls it while it is live.
    folded = {node.target for node in prepared.training_graph().find_nodes(op="get_attr")}
    for name, module in model.named_modules():
        if name in called:
            advice = "Register it on the prepared model instead"
        elif name in outputs:
            advice = f"Hook quantizer.quantizers()[{outputs[name]!r}] instead, or use execution_mode='eager'"
        else:
            advice = "Return the tensor from the model's forward, or use execution_mode='eager'"
        # Those of torch itself compute a weight, as in pruning, and are meant to be in the graph.
        hooks = [hook for table in _torch.forward_hooks(module).values() for hook in table.values()]
        if not all(getattr(hook, "__module__", "").startswith("torch.nn.") for hook in hooks):
            yield (
                f"the forward hook on {name or 'the model'} ran as the graph was captured, and will not run "
                f"again: only what it did to tensors is in the graph. {advice}"
            )
        if name not in called:
            outcome = _WHILE_FOLDED if name in folded else ", so this hook will not run"
            for attribute in _torch.forward_hooks(module):
                vars(prepared.get_submodule(name))[attribute] = table = _DeadHooks()
                table.message = f"graph mode does not call {name}{outcome}. {advice}"
