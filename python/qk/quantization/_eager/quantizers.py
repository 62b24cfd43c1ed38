"""A module's quantizers, applied to its ops as they run."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qk import _torch
from qk.quantization._bias import rounded_bias
from qk.quantization._eager.interception import ForwardState
from qk.quantization._op_schemas import OP_SCHEMAS, OpSchema
from qk.quantization.spec import FakeQuantizeImplBase

CHECKPOINTED = "a function given to checkpoint()"

# They return an argument that needs no change, so the example may not show that a weight goes through one.
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous")
_EXPERT_PRODUCTS = (
    "linear",
    "matmul",
    "__matmul__",
    "bmm",
    "grouped_mm",
    "_grouped_mm",
    "grouped_mm_fallback",
)
_LAYERS = ("linear", "conv", "conv_transpose")
_HERE = os.path.dirname(__file__)


@dataclass(eq=False)
class Weight:
    """A parameter or buffer under one of its names, with a quantizer for it."""

    owner: nn.Module
    attribute: str
    quantizer: FakeQuantizeImplBase | None  # None if it is spared, or `finalize` has stored it as integers

    def is_held_in(self, tensor: Tensor) -> bool:
        return self.quantizer is not None and tensor is getattr(self.owner, self.attribute)

    def quantize_if_held(self, state: ForwardState, tensor: Tensor) -> Any:
        """Once in a forward, however often it is read."""
        if not self.is_held_in(tensor):
            return tensor
        if (key := (self.attribute, id(self.owner), torch.is_grad_enabled())) not in state.rounded:
            state.rounded[key] = self.quantize(tensor)
        return state.rounded[key]

    def quantize(self, tensor: Tensor, transposed: bool = False, to_layer: bool = False) -> Any:
        if self.quantizer is None:
            return tensor
        quantize = self.quantizer._for_layer if to_layer else self.quantizer
        return quantize(tensor.t()).t() if transposed else quantize(tensor)


@dataclass(eq=False)
class OpQuantizers:
    """Those for one call of an op. Operands are known by their index."""

    # The module's weights that its code may pick for an operand, as a mixture of experts does.
    candidates: dict[int, list[Weight]] = field(default_factory=dict)
    weights: dict[int, tuple[Weight, bool]] = field(default_factory=dict)  # and whether it comes transposed
    inputs: dict[int, FakeQuantizeImplBase] = field(default_factory=dict)
    output: FakeQuantizeImplBase | None = None
    # The input's quantizer and the weight's.
    bias_steps: tuple[FakeQuantizeImplBase, FakeQuantizeImplBase] | None = None

    def run(self, op: OpSchema, func: Callable[..., Any], args: Any, kwargs: Any, state: ForwardState) -> Any:
        given = op.read(args, kwargs)
        operands = [self._operand(op, i, x, state) if is_quantizable(x) else x for i, x in enumerate(given)]
        if self.bias_steps is not None and op.bias is not None and operands[op.bias] is not None:
            operands[op.bias] = rounded_bias(operands[op.bias], *self.bias_steps)
        new_args, new_kwargs = op.write(operands, args, kwargs)
        result = func(*new_args, **new_kwargs)
        if isinstance(result, tuple):  # attention returns its weights too
            return self._result(result[0]), *result[1:]
        result = self._result(result)
        written = 0 if kwargs.get("inplace") else op.target
        target = kwargs.get("out") if written is None else given[written]
        return result if target is None or target is result else target.copy_(result)

    def _operand(self, op: OpSchema, index: int, x: Tensor, state: ForwardState) -> Any:
        source, to_layer = state.uncast(x), op.kind in _LAYERS and index != op.bias
        for weight in self.candidates.get(index, ()):
            if weight.is_held_in(source):
                rounded = weight.quantize(source, to_layer=to_layer)
                return rounded if source is x else rounded.to(x)
        if index in self.weights:
            weight, transposed = self.weights[index]
            return weight.quantize(x, transposed, to_layer)
        if (quantizer := self.inputs.get(index)) is None:
            return x
        return quantizer._for_layer(x) if to_layer else quantizer(x)

    def _result(self, y: Any) -> Any:
        return self.output(y) if self.output is not None and is_quantizable(y) else y


@dataclass(eq=False)
class ModuleQuantizers:
    name: str
    is_layer: bool
    quantizes_activations: bool
    named_ops: dict[str, OpSchema]  # those that only the config asks for
    calls: dict[str, list[OpQuantizers]] = field(default_factory=dict)  # by `identify`'s two results
    candidates: dict[str, dict[int, list[Weight]]] = field(default_factory=dict)  # by the op's kind
    edges: dict[tuple[str, int], FakeQuantizeImplBase] = field(default_factory=dict)
    # For a module_state_spec: by a function that has no quantizers of its own, the state that it reads.
    states: dict[str, list[Weight]] = field(default_factory=dict)
    expert_inputs: FakeQuantizeImplBase | None = None

    def round_inputs(self, function: str, args: Any) -> Any:
        """Those of a mixture's experts, for each way in which transformers multiplies by them."""
        if self.expert_inputs is None or function not in _EXPERT_PRODUCTS:
            return args
        if function == "bmm" and args[1].shape[-1] == 1:  # a matrix for each token, and then the token
            return args[0], self.expert_inputs(args[1].mT).mT
        return self.expert_inputs(args[0]), *args[1:]

    def schema_of(self, name: str) -> OpSchema | None:
        return OP_SCHEMAS.get(name) or self.named_ops.get(name)

    def at_edge(self, role: str, index: int, x: Tensor) -> Any:
        return self.edges[role, index](x) if (role, index) in self.edges and is_quantizable(x) else x

    def handle(self, func: Callable[..., Any], args: Any, kwargs: Any, state: ForwardState) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CASTS and args and self._has_weight(source := state.uncast(args[0])):
            state.casts.append((cast := func(*args, **kwargs), source))
            return cast
        for weight in self.states.get(name, ()):
            args, kwargs = _torch.pytree.tree_map_only(
                Tensor, partial(weight.quantize_if_held, state), (args, kwargs)
            )
        op, args = self.schema_of(name), self.round_inputs(name, args)
        idle = not (self.calls or self.candidates or self.quantizes_activations)
        if op is None or idle or not any(map(is_quantizable, op.read(args, kwargs))):
            return func(*args, **kwargs)
        key, ordinal = self.identify(op, state)
        if key.endswith(CHECKPOINTED):
            if self.quantizes_activations or op.weights or self.candidates.get(op.kind):
                _warn_of_float(self.name, key)
            return func(*args, **kwargs)
        if key in self.calls:
            calls = self.calls[key]
            call = calls[ordinal % len(calls)]  # a loop may go round more often than it did for the example
        else:
            call = OpQuantizers(self.candidates.get(op.kind, {}))
            if self.quantizes_activations:
                _warn_of_float(self.name, key)
        return call.run(op, func, args, kwargs, state)

    def identify(self, op: OpSchema, state: ForwardState) -> tuple[str, int]:
        """What this op and its place in the code are, and how often this forward has been there before.

        Counting a module's ops would not do: after a branch that the example did not take, each would get its
        neighbour's quantizer.
        """
        line = "" if self.is_layer else _torch.calling_line(_HERE)
        key = op.kind if self.is_layer else f"{op.kind} in {CHECKPOINTED if line is None else line}"
        ordinal = state.counts.get(key, 0)
        state.counts[key] = ordinal + 1
        return key, ordinal

    def _has_weight(self, x: Tensor) -> bool:
        by_operand = (weights for of_op in self.candidates.values() for weights in of_op.values())
        return any(weight.is_held_in(x) for weights in by_operand for weight in weights)


def is_quantizable(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided and not x.is_nested


@_torch.runs_for_real  # the compiler cannot put a warning in a graph, so this has it warn while it traces
def _warn_of_float(module: str, key: str) -> bool:
    if key.endswith(CHECKPOINTED):
        cause = "the backward pass would repeat it without quantizers. Give checkpoint() a module instead"
    else:
        cause = "the example did not reach it, so its activations have no quantizers"
    warnings.warn(f"{module or 'the model'}: the {key} stays float: {cause}", stacklevel=1)
    return True
