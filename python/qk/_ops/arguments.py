"""Turns the wrappers' conveniences (numbers, sub-byte dtypes, `out=`) into calls of the ops."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from qk._formats import ELEMENT_TYPES, FLOAT_DTYPES
from qk._ops.cuda_graphs import is_being_captured
from qk._ops.plan import dtype_name
from qk._ops.results import expect_out_like
from qk._ops.table import OPS

_SUB_BYTE = tuple(dtype for dtype, element in ELEMENT_TYPES.items() if element.bits < 8)


def _is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    return isinstance(value, kinds) and not isinstance(value, bool)


def _device_for_numbers(x: object) -> torch.device | str:
    """A launch reads a number from the CPU, so a CUDA graph would keep its old value. Then it goes to x's."""
    if isinstance(x, Tensor) and not x.is_cpu and (torch.compiler.is_compiling() or is_being_captured(x)):
        return x.device
    return "cpu"


def _as_tensor(op: str, name: str, value: Any, x: object, *, real: bool) -> Tensor:
    """A number as one element, with no loss. An int counts as a float if `real`."""
    if not _is_a(value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)):
        raise RuntimeError(
            f"qk.{op}: {name} is of type {type(value).__name__}, but must be a number or a tensor"
        )
    is_int = not _is_a(value, float) and _is_a(value, (int, torch.SymInt, numbers.Integral))
    whole = is_int and not real
    dtype, device = torch.int64 if whole else torch.float64, _device_for_numbers(x)
    if torch.compiler.is_compiling():
        # A product keeps the number symbolic, where a constructor would compile again for each new value.
        return torch.ones((), dtype=dtype, device=device).mul(value)
    if is_int and not -(2**63) <= value < 2**63:
        raise RuntimeError(f"qk.{op}: {name} is {value}, but an int must fit 64 bits")
    return torch.scalar_tensor(value if whole else float(value), dtype=dtype, device=device)


def as_scale(op: str, name: str, value: Tensor | float, x: Tensor | None = None) -> Tensor:
    return value if isinstance(value, Tensor) else _as_tensor(op, name, value, x, real=True)


def as_integer(op: str, name: str, value: Tensor | float, x: Tensor | None = None) -> Tensor:
    """A float stays one, for the op to take or refuse."""
    return value if isinstance(value, Tensor) else _as_tensor(op, name, value, x, real=False)


def as_zero_point(op: str, name: str, value: Tensor | float | None, x: Tensor | None = None) -> Tensor | None:
    return None if value is None else as_integer(op, name, value, x)


def as_bias(op: str, name: str, value: Tensor | int | None, x: Tensor | None = None) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not _is_a(value, (int, numbers.Integral)) or not -(2**31) <= value < 2**31:
        raise RuntimeError(
            f"qk.{op}: {name} is {value!r}, but must be an int32 tensor, or an int that fits one"
        )
    return as_integer(op, name, value, x).to(torch.int32)


def _beside(x: Tensor, value: Any) -> Any:
    """A parameter of one element may be on the CPU. A compiler knows not to capture a copy from there."""
    stays_behind = isinstance(value, Tensor) and value.is_cpu and not x.is_cpu and value.numel() == 1
    return value.to(x.device) if stays_behind else value


def expect_dtype(
    op: str, dtype: torch.dtype | None, allowed: tuple[torch.dtype, ...], others: str = ""
) -> None:
    """The ops check this too, but torch cannot even pass them some dtypes."""
    if dtype is not None and dtype not in allowed:
        names = ", ".join(map(dtype_name, allowed))
        raise RuntimeError(f"qk.{op}: dtype is {dtype_name(dtype)}, but must be {names}{others}")


def _range_within(
    op: str, dtype: torch.dtype, quant_min: int | None, quant_max: int | None
) -> tuple[int, int]:
    lowest, highest = ELEMENT_TYPES[dtype].lowest, ELEMENT_TYPES[dtype].highest
    for name, bound in (("quant_min", quant_min), ("quant_max", quant_max)):
        if bound is not None and not lowest <= bound <= highest:
            raise RuntimeError(
                f"qk.{op}: {name} is {bound}, but must be in [{lowest}, {highest}], the range of {dtype}"
            )
    return lowest if quant_min is None else quant_min, highest if quant_max is None else quant_max


def output_range(
    op: str, dtype: torch.dtype | None, quant_min: int | None, quant_max: int | None, clamp: bool = True
) -> dict[str, Any]:
    """The ops' `dtype`, `quant_min` and `quant_max`, with a sub-byte dtype as a range in its container."""
    if dtype is not None and dtype in _SUB_BYTE:
        if not clamp:
            raise RuntimeError(f"qk.{op}: dtype {dtype} is a range to clamp to, so it needs clamp=True")
        quant_min, quant_max = _range_within(op, dtype, quant_min, quant_max)
        dtype = ELEMENT_TYPES[dtype].storage
    expect_dtype(
        op,
        dtype,
        (torch.int8, torch.uint8, torch.int16, torch.int32),
        " or a sub-byte integer" + ", a float8 or a float4" * (op == "quant"),
    )
    return {"dtype": dtype, "quant_min": quant_min, "quant_max": quant_max}


def float_element(op: str, dtype: torch.dtype | None, element: str | None) -> str | None:
    """The float type that either argument names. None means integers."""
    if dtype is None or dtype not in FLOAT_DTYPES:
        return element
    if element not in (None, FLOAT_DTYPES[dtype].name):
        raise RuntimeError(f"qk.{op}: dtype is {dtype_name(dtype)}, but element is {element!r}")
    return FLOAT_DTYPES[dtype].name


def simulated_range(
    dtype: torch.dtype | None, quant_min: int | None, quant_max: int | None
) -> tuple[int, int]:
    """fake_quant's range. Without a dtype, the bounds need not fit one."""
    if dtype is None:
        return -128 if quant_min is None else quant_min, 127 if quant_max is None else quant_max
    if dtype not in (torch.int8, torch.uint8, torch.int16, *_SUB_BYTE):
        raise RuntimeError(
            f"qk.fake_quant: dtype is {dtype}, but must be int8, uint8, int16 or a sub-byte integer, "
            "a float8 or a float4"
        )
    return _range_within("fake_quant", dtype, quant_min, quant_max)


def call(op: str, out: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
    """Calls the op's default overload, which saves a search. The result goes to `out` if there is one."""
    if not isinstance(args[0], Tensor):
        raise RuntimeError(f"qk.{op}: the input is of type {type(args[0]).__name__}, but must be a tensor")
    tracing = torch.compiler.is_compiling()
    if tracing:
        kwargs = {name: _beside(args[0], value) for name, value in kwargs.items()}
        args = tuple(_beside(args[0], value) for value in args)
    else:  # torch takes longer to parse an argument than to fill in its default
        defaults = OPS[op].defaults
        kwargs = {name: value for name, value in kwargs.items() if value is not defaults[name]}
    if out is None:
        result: Tensor = OPS[op].overload(*args, **kwargs)
        return result
    if not isinstance(out, Tensor):
        raise RuntimeError(f"qk.{op}: out is of type {type(out).__name__}, but must be a tensor")
    if out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"qk.{op}: out requires grad, but writing to out is not differentiable")
    if op == "dequant" and args[1].requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"qk.{op}: scale requires grad, but writing to out is not differentiable")
    if tracing:  # a traced program holds public ops only
        result = call(op, None, *args, **kwargs)
        expect_out_like(op, out, result)
        return out.copy_(result)
    OPS[op].out_overload(out, *args, **kwargs)
    torch.autograd.graph.increment_version(out)  # a kernel on the stable ABI cannot
    return out
