"""Runs the example, and reports which ops each module calls and what their operands are to the model."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary, ref

from torch import Tensor, nn

from qk._paths import is_within
from qk._torch import base_of, pytree
from qk.quantization._eager.interception import ForwardState, InterceptedForward
from qk.quantization._eager.lora import SkippingForward, adapted_layers, target_of
from qk.quantization._eager.override import guard_modes
from qk.quantization._eager.quantizers import CHECKPOINTED, ModuleQuantizers, OpQuantizers, is_quantizable
from qk.quantization._masks import gives_mask, is_mask
from qk.quantization._op_schemas import FLOAT_PRODUCTS, OpSchema
from qk.quantization._running import copy_of, gathered_parameters, run_example

if TYPE_CHECKING:
    from qk.quantization._eager.planner import EagerPlanner

_SHAPE_ONLY = ("type_as", "new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like")


class TracedTensor(NamedTuple):
    tensor: Tensor
    constant: bool  # it depends on parameters and buffers alone
    state: Tensor | None = None  # the parameter or buffer that it is, or is the transpose of
    transposed: bool = False
    sliced: bool = False  # it is a part of one
    settled: bool = False  # it is an input of a module around the op, whose module_input_spec has it


class TracedOp(NamedTuple):
    module: str
    function: str
    key: str
    ordinal: int  # among this forward's ops with the same key
    op: OpSchema
    operands: dict[int, TracedTensor]  # empty if the op is no part of the computation on activations


class Tracer:
    """The planner gives each op its quantizers just before it runs, so that they observe this same run."""

    def __init__(self, model: nn.Module, planner: EagerPlanner) -> None:
        self.ran: set[str] = set()  # the modules that called any torch function
        self.float_reads: set[tuple[str, int]] = set()  # a module, and the id of state that it read in float
        self.float_products: list[tuple[str, str]] = []  # a module, and the function's name
        self.on_masks: set[Any] = set()  # quantizers
        self._masks: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._model, self._planner = model, planner
        self._state = gathered_parameters(model)
        self._state |= {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._constants = dict(self._state)  # it holds the tensors, so that their ids stay theirs
        self._settled: WeakValueDictionary[tuple[int, str], Tensor] = WeakValueDictionary()
        self._made_by: dict[int, tuple[ref[Tensor], str, OpQuantizers]] = {}  # the op's module and quantizers
        self._inner_results = Counter[OpQuantizers]()  # of each op, those that no module's spec has taken

    def run(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs, keywords = copy_of((inputs, keywords))
        self._masks |= {
            id(x): x for x in (*_tensors((inputs, keywords)), *self._model.buffers()) if is_mask(x)
        }
        with ExitStack() as stack:
            experts = [self._planner.modules[name] for name in self._planner.configs.experts]
            skipped = [each for each in adapted_layers(self._model).values() if target_of(each)[0] in experts]
            for layer in skipped:
                stack.callback(SkippingForward(layer).remove)
            for name, module in self._planner.quantizers.items():
                if self._planner.modules[name] in skipped:
                    continue
                edges = partial(self._at_edge, module) if self._planner.configs.has_edge_specs(name) else None
                forward = InterceptedForward(
                    self._model.get_submodule(name), partial(self._handle, module), edges
                )
                stack.callback(forward.remove)
            for guard in guard_modes(self._model):
                stack.callback(guard.remove)
            run_example(self._model, inputs, **keywords)

    def _at_edge(self, module: ModuleQuantizers, role: str, index: int, x: Tensor) -> Tensor:
        """A module's spec takes the place of that of the op which gives this tensor, or reads it."""
        entry = self._planner.configs.module_spec(module.name, role, index) if is_quantizable(x) else None
        if entry is None:
            return x
        source, maker, call = self._made_by.get(id(x), (None, "", None))
        if role == "output" and call and source and source() is x and is_within(maker, module.name):
            del self._made_by[id(x)]
            self._inner_results[call] -= 1
            if not self._inner_results[call]:
                self._planner.drop_output(call)
        self._planner.plan_edge(module, role, index, entry, x)
        y: Tensor = module.at_edge(role, index, x)
        if role == "input":
            self._settled[id(y), module.name] = y
        return y

    def describe(self, module: str, values: list[Any]) -> dict[int, TracedTensor]:
        settled = {key for key, around in self._settled if is_within(module, around)}
        return {
            index: self._traced(value)._replace(settled=id(value) in settled)
            for index, value in enumerate(values)
            if is_quantizable(value)
        }

    def _handle(
        self, module: ModuleQuantizers, func: Any, args: Any, kwargs: Any, state: ForwardState
    ) -> Any:
        self.ran.add(module.name)
        name = getattr(func, "__name__", "")
        op = module.schema_of(name)
        args = module.round_inputs(name, args)
        if op is not None and (operands := self.describe(module.name, values := op.read(args, kwargs))):
            key, ordinal = module.identify(op, state)
            only_constants = all(
                id(value) in self._constants for value in values if isinstance(value, Tensor)
            )
            target = operands.get(-1 if op.target is None else op.target)
            updates_state = target is not None and self._owner(target.tensor) is not None
            ignored = (only_constants and not module.is_layer) or updates_state or key.endswith(CHECKPOINTED)
            call = self._planner.plan(
                TracedOp(module.name, name, key, ordinal, op, {} if ignored else operands)
            )
            if not ignored:
                result = call.run(op, func, args, kwargs, state)
                if self._note_mask(name, (args, kwargs), result):
                    inputs = (each for index, each in call.inputs.items() if id(values[index]) in self._masks)
                    self.on_masks |= {*inputs, call.output}
                self._inner_results[call] += 1
                self._made_by.update({id(y): (ref(y), module.name, call) for y in _tensors(result)[:1]})
                return result
        result = func(*args, **kwargs)
        self._note_mask(name, (args, kwargs), result)
        self._note_other(module.name, name, _tensors((args, kwargs)), _tensors(result))
        return result

    def _note_mask(self, function: str, arguments: Any, result: Any) -> bool:
        leaves = pytree.tree_leaves(arguments)
        if found := gives_mask(function, leaves, any(id(each) in self._masks for each in leaves)):
            self._masks |= {id(y): y for y in _tensors(result)}
        return found

    def _note_other(self, module: str, function: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if function in FLOAT_PRODUCTS:
            self.float_products.append((module, function))
        constant = bool(inputs) and all(id(tensor) in self._constants for tensor in inputs)
        for output in outputs:
            if constant:
                self._constants[id(output)] = output
            elif id(output) not in self._state:
                self._constants.pop(id(output), None)
        if function not in _SHAPE_ONLY and any(self._traced(t).state is None for t in outputs):
            for tensor in inputs:
                if not self._planner.plan_read(module, function, self._state.get(id(tensor), tensor), tensor):
                    self.float_reads.add((module, id(self._traced(tensor).state)))

    def _owner(self, tensor: Tensor) -> Tensor | None:
        """The parameter or buffer that it is, or is a view of."""
        return self._state.get(id(tensor), self._state.get(id(base_of(tensor))))

    def _traced(self, tensor: Tensor) -> TracedTensor:
        owner = self._owner(tensor)
        if owner is None or id(tensor) in self._state:
            return TracedTensor(tensor, id(tensor) in self._constants, owner)
        if owner.dim() == 2 and (tensor.shape, tensor.stride()) == (owner.shape[::-1], owner.stride()[::-1]):
            return TracedTensor(tensor, True, owner, transposed=True)
        return TracedTensor(tensor, True, sliced=tensor.numel() < owner.numel())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
