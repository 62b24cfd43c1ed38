"""Runs an integer program. It is what `finalize` returns in graph mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from qk._capture.module import GraphModel, attach
from qk.deploy.checks import check_saved
from qk.deploy.program import IntegerProgram, Reference


class IntegerModel(GraphModel):
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Runs before any submodule's, so that a refused state changes nothing. torch would cast integers."""
        for name, ours in self.state_dict(prefix=prefix).items():
            if not isinstance(saved := state_dict.get(name), Tensor):
                continue
            same_kind = saved.dtype == ours.dtype or (saved.is_floating_point() and ours.is_floating_point())
            same_kind |= (saved.dtype, ours.dtype) == (torch.int32, torch.int64)  # format 1 had no int64 bias
            if not same_kind or saved.shape != ours.shape:
                raise RuntimeError(
                    f"{name} was saved as {saved.dtype} {list(saved.shape)}, but is {ours.dtype} "
                    f"{list(ours.shape)} in this model. The state must come from finalize(), with the same "
                    "architecture and config."
                )
        check_saved(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def simulate(program: IntegerProgram) -> nn.Module:
    """A module that runs the program, behind the signature of the user's forward. It shares the ops."""
    if not isinstance(program, IntegerProgram):
        raise ValueError(f"simulate takes the result of lower, not a {type(program).__name__}")
    return assemble(program, lambda op: op)


@torch.inference_mode(False)  # or no state could be loaded into the result
def assemble(program: IntegerProgram, implement: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """The same, with each op replaced by what `implement` makes of it."""
    graph, members = fx.Graph(), dict[str, Any]()
    nodes = {name: graph.placeholder(name.lstrip("%")) for name in program.inputs}

    def resolve(value: Any) -> Any:
        if not isinstance(value, Reference):
            return value
        if value.name not in nodes:
            nodes[value.name] = graph.get_attr(value.name)
            if value.name in program.constants:
                members[value.name] = program.constants[value.name]
        return nodes[value.name]

    for each in program.instructions:
        args, kwargs = fx.node.map_aggregate((each.args, each.kwargs), resolve)
        if isinstance(each.op, nn.Module):
            members[each.name], nodes[each.name] = (
                implement(each.op),
                graph.call_module(each.name, args, kwargs),
            )
        else:
            nodes[each.name] = graph.call_function(each.op, args, kwargs)
        nodes[each.name].meta["contexts"] = each._autocast
    graph.output(fx.node.map_aggregate(program.outputs, resolve))

    model = IntegerModel(program._convention, graph).to(program._device)
    for path, member in members.items():
        attach(model, path, member)
    return model.eval().requires_grad_(False)
