"""Runs the example, and reports which ops each module calls and what their operands are to the model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from qk._torch import base_of, pytree
from qk.quantization._eager.interception import ForwardState, InterceptedForward
from qk.quantization._eager.quantizers import CHECKPOINTED, ModuleQuantizers, OpQuantizers, is_quantizable
from qk.quantization._op_schemas import FLOAT_PRODUCTS, OP_SCHEMAS, OpSchema
from qk.quantization._running import run_example

_SHAPE_ONLY = ("type_as", "new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like")


class TracedTensor(NamedTuple):
    tensor: Tensor
    constant: bool  # it depends on parameters and buffers alone
    state: Tensor | None = None  # the parameter or buffer that it is, or is the transpose of
    transposed: bool = False
    sliced: bool = False  # it is a part of one


class TracedOp(NamedTuple):
    module: str
    key: str
    ordinal: int  # among this forward's ops with the same key
    op: OpSchema
    operands: dict[int, TracedTensor]  # empty if the op is no part of the computation on activations


class Tracer:
    """`plan` gives each op its quantizers just before it runs, so that they observe this same run."""

    def __init__(self, model: nn.Module, plan: Callable[[TracedOp], OpQuantizers]) -> None:
        self.ran: set[str] = set()  # the modules that called any torch function
        self.float_reads: set[tuple[str, int]] = set()  # a module, and the id of state that it read in float
        self.float_products: list[tuple[str, str]] = []  # a module, and the function's name
        self._model, self._plan = model, plan
        self._state = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._constants = dict(self._state)  # it holds the tensors, so that their ids stay theirs

    def run(self, modules: dict[str, ModuleQuantizers], example_inputs: tuple[Any, ...]) -> None:
        with ExitStack() as stack:
            for name, quantizers in modules.items():
                forward = InterceptedForward(
                    self._model.get_submodule(name), partial(self._handle, quantizers)
                )
                stack.callback(forward.remove)
            run_example(self._model, example_inputs)

    def describe(self, values: list[Any]) -> dict[int, TracedTensor]:
        return {index: self._traced(value) for index, value in enumerate(values) if is_quantizable(value)}

    def _handle(
        self, module: ModuleQuantizers, func: Any, args: Any, kwargs: Any, state: ForwardState
    ) -> Any:
        self.ran.add(module.name)
        name = getattr(func, "__name__", "")
        op = OP_SCHEMAS.get(name)
        if op is not None and (operands := self.describe(values := op.read(args, kwargs))):
            key, ordinal = module.identify(op, state)
            only_constants = all(
                id(value) in self._constants for value in values if isinstance(value, Tensor)
            )
            target = operands.get(-1 if op.target is None else op.target)
            updates_state = target is not None and self._owner(target.tensor) is not None
            ignored = (only_constants and not module.is_layer) or updates_state or key.endswith(CHECKPOINTED)
            call = self._plan(TracedOp(module.name, key, ordinal, op, {} if ignored else operands))
            if not ignored:
                return call.run(op, func, args, kwargs, state)
        result = func(*args, **kwargs)
        self._note_other(module.name, name, _tensors((args, kwargs)), _tensors(result))
        return result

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
            self.float_reads.update((module, id(self._traced(t).state)) for t in inputs)

    def _owner(self, tensor: Tensor) -> Tensor | None:
        """The parameter or buffer that it is, or is a view of."""
        return self._state.get(id(tensor), self._state.get(id(base_of(tensor))))

    def _traced(self, tensor: Tensor) -> TracedTensor:
        owner = self._owner(tensor)
        if owner is None or owner is tensor:
            return TracedTensor(tensor, id(tensor) in self._constants, owner)
        if owner.dim() == 2 and (tensor.shape, tensor.stride()) == (owner.shape[::-1], owner.stride()[::-1]):
            return TracedTensor(tensor, True, owner, transposed=True)
        return TracedTensor(tensor, True, sliced=tensor.numel() < owner.numel())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
