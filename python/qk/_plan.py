"""The native argument checks, for calls that no native kernel serves: tracing, and Python's back ends."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qk._native import _C

# Every op with a kernel of its own, and the planner that checks it. The rest are made from these.
PLANNERS = {
    "requant": "requant",
    "requant_fixed": "requant_fixed",
    "quant": "quant",
    "dequant": "dequant",
    "fake_quant": "fake_quant",
    "gated_fake_quant": "gated_fake_quant",
    "_fake_quant_with_mask": "gated_fake_quant",
    "observe": "observe",
    "_observe_fake_quant": "observe_fake_quant",
    "_straight_through": "straight_through",
    "_lsq": "lsq",
    "cast_deq": "cast_deq",
    "cast_half": "cast_half",
    "add_deq_relu": "add_deq_relu",
}

# These have a twin, `_<op>_out`, which takes the tensor to write to as its first argument.
OPS_WITH_OUT = ("requant", "requant_fixed", "quant", "dequant", "cast_deq")

# These change their state, which is the four arguments after x.
OBSERVING = ("observe", "_observe_fake_quant")

_OFFSETS = ("input_zero_point", "output_zero_point", "bias")
_PARAMETERS = {
    "requant": ("input_scale", "output_scale", *_OFFSETS),
    "requant_fixed": ("multiplier", "shift", *_OFFSETS),
}

MASK_BITS = 32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(tensor: Tensor, data: int, sizes: Sequence[int], strides: Sequence[int]) -> _C.View:
    index = tensor.device.index
    return _C.View(
        data, dtype_name(tensor.dtype), tensor.device.type, -1 if index is None else index, sizes, strides
    )


def view(tensor: Tensor) -> _C.View:
    return view_of(tensor, tensor.data_ptr(), tensor.shape, tensor.stride())


def _defaults(op: str) -> dict[str, Any]:
    values = {argument.name: argument.default_value for argument in OPS[op]._schema.arguments}
    return {name: sys.intern(value) if isinstance(value, str) else value for name, value in values.items()}


OPS = {op: getattr(torch.ops.qk, op).default for op in PLANNERS}
DEFAULTS = {op: _defaults(op) for op in PLANNERS}


def bind(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order. The dispatcher leaves out those at their default."""
    defaults = DEFAULTS[op]
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def scalar_overload_arguments(args: Sequence[Any]) -> list[Any]:
    """The positional arguments of `requant.scalar`, as `requant` takes them."""
    x, *numbers = args
    dtypes = (torch.float64, torch.int64) * 2
    return [
        x,
        *(
            torch.full((), n or 0, dtype=dtype, device="cpu")
            for n, dtype in zip(numbers, dtypes, strict=True)
        ),
    ]


@dataclass(frozen=True)
class Call:
    """A call that passed its checks. `job` has its options resolved: aliases, default dtypes and ranges."""

    op: str
    arguments: dict[str, Any]
    job: _C.Job

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors with an entry for each element: x, and then any addend or incoming gradient."""
        return [self.arguments[name] for name in ("x", "a", "b", "grad") if name in self.arguments]

    @property
    def parameters(self) -> list[Tensor | None]:
        """The tensor parameters, in the order of the job's."""
        affine = ("scale", "zero_point") if "zero_point" in self.arguments else ()
        return [self.arguments[name] for name in _PARAMETERS.get(self.op, affine)]


def plan(op: str, arguments: dict[str, Any], describe: Callable[[Tensor], _C.View] = view) -> Call:
    """Raises RuntimeError for a bad call, just as the native kernel does."""

    def native(value: Any) -> Any:
        if isinstance(value, Tensor):
            return describe(value)
        return dtype_name(value) if isinstance(value, torch.dtype) else value

    planner = getattr(_C, f"plan_{PLANNERS[op]}")
    return Call(op, arguments, planner(*map(native, arguments.values())))
