"""Runs the example, and reports which ops each module calls and what their operands are to the model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qk.quantization._eager.caller import CHECKPOINTED
from qk.quantization._eager.interception import InterceptedForward, Visit, interceptable
from qk.quantization._eager.ops import EMBEDDING, FLOAT_PRODUCTS, OPS, Op, layer_op
from qk.quantization._eager.scope import Call, identify, is_quantizable
from qk.quantization._running import run_example

_SHAPE_ONLY = ("type_as", "new_zeros", "new_ones", "new_full", "new_empty", "zeros_like", "ones_like")


class Role(Enum):
    ACTIVATION = auto()
    STATE = auto()  # a parameter or a buffer
    TRANSPOSED = auto()  # such a matrix, transposed
    SLICE = auto()  # a part of one
    COMPUTED = auto()  # from parameters and buffers alone


class Operand(NamedTuple):
    role: Role
    tensor: Tensor
    state: Tensor | None = None  # the parameter or buffer that it is, or is a view of

    @property
    def whole_state(self) -> Tensor | None:
        return self.state if self.role in (Role.STATE, Role.TRANSPOSED) else None


class Sighting(NamedTuple):
    module: str
    key: str
    ordinal: int  # among this forward's ops with the same key
    op: Op
    operands: dict[int, Operand]  # empty if the op is no part of the computation on activations


class Survey:
    """`plan` gives each op its quantizers just before it runs, so that they observe this same run."""

    def __init__(self, model: nn.Module, plan: Callable[[Sighting], Call]) -> None:
        self.ran: set[str] = set()  # the modules that called any torch function
        self.float_reads: set[tuple[str, int]] = set()  # a module, and the id of state that it read in float
        self.float_products: list[tuple[str, str]] = []  # a module, and the function's name
        self._model, self._plan = model, plan
        self._state = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._constants = dict(self._state)  # it holds the tensors, so that their ids stay theirs

    def run(self, example_inputs: tuple[Any, ...]) -> None:
        with ExitStack() as stack:
            for name, module in interceptable(self._model).items():
                forward = InterceptedForward(module, _Reporter(self, name, layer_op(module) is not None))
                forward.install()
                stack.callback(forward.remove)
            run_example(self._model, example_inputs)

    def imagine_layer(self, name: str, layer: nn.Module, op: Op) -> Call:
        """Plans a layer that did not run, as if it had."""
        weight: Any = layer.weight
        x = None if op is EMBEDDING else weight.new_empty((0,) * weight.dim())
        values = [x, weight, getattr(layer, "bias", None)]
        return self._plan(Sighting(name, op.kind, 0, op, self._describe(values)))

    def see_op(
        self, module: str, is_layer: bool, op: Op, values: list[Any], counts: dict[str, int]
    ) -> Call | None:
        """The op's quantizers, unless it only works on the model's own state."""
        key, ordinal = identify(op, is_layer, counts)
        operands = self._describe(values)
        only_constants = all(id(value) in self._constants for value in values if isinstance(value, Tensor))
        updates_state = op.target in operands and operands[op.target].state is not None
        ignored = (only_constants and not is_layer) or updates_state or key.endswith(CHECKPOINTED)
        call = self._plan(Sighting(module, key, ordinal, op, {} if ignored else operands))
        return None if ignored else call

    def see_other(self, module: str, function: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if function in FLOAT_PRODUCTS:
            self.float_products.append((module, function))
        constant = bool(inputs) and all(id(tensor) in self._constants for tensor in inputs)
        for output in outputs:
            if constant:
                self._constants[id(output)] = output
            elif id(output) not in self._state:
                self._constants.pop(id(output), None)
        if function not in _SHAPE_ONLY and any(self._operand(t).whole_state is None for t in outputs):
            self.float_reads.update((module, id(self._operand(t).whole_state)) for t in inputs)

    def _describe(self, values: list[Any]) -> dict[int, Operand]:
        return {index: self._operand(value) for index, value in enumerate(values) if is_quantizable(value)}

    def _operand(self, tensor: Tensor) -> Operand:
        if id(tensor) in self._state:
            return Operand(Role.STATE, tensor, tensor)
        base = self._state.get(id(tensor._base))
        if base is None:
            role = Role.COMPUTED if id(tensor) in self._constants else Role.ACTIVATION
        elif base.dim() == 2 and (tensor.shape, tensor.stride()) == (base.shape[::-1], base.stride()[::-1]):
            role = Role.TRANSPOSED
        else:
            role = Role.SLICE if tensor.numel() < base.numel() else Role.COMPUTED
        return Operand(role, tensor, base)


@dataclass
class _Reporter:
    survey: Survey
    module: str
    is_layer: bool

    def handle(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], visit: Visit
    ) -> Any:
        self.survey.ran.add(self.module)
        name = getattr(func, "__name__", "")
        op = OPS.get(name)
        if op is not None and any(map(is_quantizable, values := op.read(args, kwargs))):
            call = self.survey.see_op(self.module, self.is_layer, op, values, visit.counts)
            if call is not None:
                return call.run(op, func, args, kwargs, visit)
        result = func(*args, **kwargs)
        self.survey.see_other(self.module, name, _tensors((args, kwargs)), _tensors(result))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
