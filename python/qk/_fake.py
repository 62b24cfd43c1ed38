"""What each op returns, without running it: for torch.compile, torch.export and meta tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qk._native import _C, LIBRARY
from qk._plan import MASK_BITS, OPS_WITH_OUT, PLANNERS, bind, plan, scalar_overload_arguments, view_of


class _SizeUnknown(Exception):
    """A size depends on data, so there is no example of it."""


def _example(value: Any) -> Any:
    """The value that a symbol has in the example being traced. Unlike int(), this adds no guard."""
    if isinstance(value, list | tuple):
        return [_example(item) for item in value]
    if not isinstance(value, torch.SymInt | torch.SymFloat):
        return value
    if value.node.hint is None:
        raise _SizeUnknown
    return value.node.hint


def _describe(tensor: Tensor) -> _C.View:
    return view_of(tensor, 0, _example(tensor.shape), _example(tensor.stride()))


def _check(op: str, arguments: dict[str, Any]) -> None:
    try:
        plan(op, {name: _example(value) for name, value in arguments.items()}, _describe)
    except _SizeUnknown:
        return  # the kernel checks when it runs


def _holds(condition: bool | torch.SymBool) -> bool:
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def _is_dense(x: Tensor) -> bool:
    """As View::dense. torch's own test differs: it can be misled by the stride of a dimension of size 1."""
    remaining = [d for d in range(x.dim()) if not _holds(x.shape[d] == 1)]
    expected = 1
    while remaining:
        innermost = next((d for d in reversed(remaining) if _holds(x.stride(d) == expected)), None)
        if innermost is None:
            return _holds(x.numel() == 0)
        remaining.remove(innermost)
        expected *= x.shape[innermost]
    return True


def _like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With x's strides if it is dense, else row-major ones."""
    if _is_dense(x):
        return x.new_empty_strided(x.shape, x.stride(), dtype=dtype)
    return x.new_empty(x.shape, dtype=dtype)


def _cast_deq(x: Tensor, deq: Sequence[int], half_block: bool | None) -> Tensor:
    dtype = torch.int8 if all(word >> 46 & 1 for word in deq) else torch.uint8
    if half_block is not None:
        return x.new_empty((*x.shape[:-1], 2 * x.shape[-1]), dtype=dtype)
    return _like(x, dtype) if len(deq) == 1 else x.new_empty(x.shape, dtype=dtype)


def empty_mask(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + MASK_BITS - 1) // MASK_BITS, dtype=torch.int32)


def empty_results(op: str, a: dict[str, Any]) -> Any:
    """Uninitialised results for `op`, given its arguments by name."""
    match op:
        case "requant" | "requant_fixed" | "quant":
            return _like(a["x"], a["dtype"] or torch.int8)
        case "dequant":
            return _like(a["x"], a["dtype"] or torch.float32)
        case "fake_quant" | "gated_fake_quant":
            return _like(a["x"], a["x"].dtype)
        case "_fake_quant_with_mask":
            return _like(a["x"], a["x"].dtype), empty_mask(a["x"])
        case "observe":
            return None
        case "_observe_fake_quant":
            x = a["x"]
            return _like(x, x.dtype), empty_mask(x) if a["with_mask"] else x.new_empty(0, dtype=torch.int32)
        case "_straight_through":
            return a["grad"].new_empty_strided(a["grad"].shape, a["strides"])
        case "_lsq":
            x = a["x"]
            params = (
                x.new_empty(()) if p is None else _like(p, p.dtype) for p in (a["scale"], a["zero_point"])
            )
            return _like(x, x.dtype), *(
                x.new_empty_strided(p.shape, p.stride(), dtype=torch.float64) for p in params
            )
        case "cast_deq":
            return _cast_deq(**a)
        case _:
            return _like(a["x" if op == "cast_half" else "a"], torch.float16)


def _fake(op: str, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(op, args, kwargs)
    _check(op, arguments)
    return empty_results(op, arguments)


def _fake_out(op: str, out: Tensor, *args: Any, **kwargs: Any) -> None:
    expect_out_like(op, out, _fake(op, *args, **kwargs))


def _fake_scalar(*args: Any, **kwargs: Any) -> Any:
    return _fake("requant", *scalar_overload_arguments([args[0], 1.0, 0, 1.0, 0]), **kwargs)


def expect_out_like(op: str, out: Tensor, result: Tensor) -> None:
    for what in ("dtype", "shape", "device"):
        if getattr(out, what) != getattr(result, what):
            raise RuntimeError(
                f"qk.{op}: out has {what} {getattr(out, what)}, but the result has {getattr(result, what)}"
            )


for _op in PLANNERS:
    torch.library.register_fake(f"qk::{_op}", partial(_fake, _op), lib=LIBRARY)
for _op in OPS_WITH_OUT:
    torch.library.register_fake(f"qk::_{_op}_out", partial(_fake_out, _op), lib=LIBRARY)
torch.library.register_fake("qk::requant.scalar", _fake_scalar, lib=LIBRARY)
