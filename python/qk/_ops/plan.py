"""The native argument checks, for calls that no native kernel serves: tracing, and Python's back ends."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qk._block_formats import Format, format_named
from qk._formats import FLOAT_DTYPES, FLOAT_TYPES, FloatType
from qk._ops.native import _C
from qk._ops.results import Arguments
from qk._ops.table import Op


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(tensor: Tensor, data: int, sizes: Sequence[int], strides: Sequence[int]) -> _C.View:
    index = tensor.device.index
    return _C.View(
        data, dtype_name(tensor.dtype), tensor.device.type, -1 if index is None else index, sizes, strides
    )


def view(tensor: Tensor) -> _C.View:
    address = tensor.data_ptr()  # if the storage has been freed, this is just the offset
    if address == tensor.storage_offset() * tensor.itemsize and tensor.numel() and not tensor.is_meta:
        raise RuntimeError("qk: a tensor has elements but no memory")
    return view_of(tensor, address, tensor.shape, tensor.stride())


@dataclass(frozen=True)
class Call:
    """A call that passed its checks. `job` has its options resolved: aliases, default dtypes and ranges."""

    op: Op
    arguments: Arguments  # with the fields of its affine format, if it names one
    job: _C.Job

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors with an entry for each element: x or a gradient, and then any second operand."""
        return [self.arguments[name] for name in self.op.inputs]

    @property
    def parameters(self) -> list[Tensor | None]:
        """In the order of the job's. A number becomes a tensor on the CPU."""
        return [_as_tensor(self.arguments[name]) for name in self.op.parameters]

    @property
    def gate(self) -> Tensor | None:
        """fake_quant's switch."""
        return self.arguments.get("fake_quant_enabled", self.arguments.get("enabled"))

    @property
    def format(self) -> Format:
        """Of a block format's op."""
        return format_named(self.arguments["format"])

    @property
    def floats(self) -> FloatType | None:
        """The element of quant, dequant or fake_quant, unless it is an integer."""
        if "element" not in self.arguments:
            return None
        codes = self.inputs[0].dtype if self.job.kernel == "dequant" else self.arguments.get("dtype")
        return FLOAT_TYPES.get(self.arguments["element"]) or FLOAT_DTYPES.get(codes)  # type: ignore[arg-type]

    @property
    def clamp(self) -> tuple[float, ...]:
        """The two bounds that x is first clamped to, or nothing."""
        low, high = self.arguments.get("clamp_min"), self.arguments.get("clamp_max")
        if low is None and high is None:
            return ()
        return -math.inf if low is None else float(low), math.inf if high is None else float(high)


def _as_tensor(value: Tensor | float | None) -> Tensor | None:
    if not isinstance(value, int | float):
        return value
    return torch.scalar_tensor(
        value, dtype=torch.int64 if isinstance(value, int) else torch.float64, device="cpu"
    )


def plan(op: Op, arguments: Arguments, describe: Callable[[Tensor], _C.View] = view) -> Call:
    """Raises RuntimeError for a bad call, just as the native kernel does."""

    def native(value: Any) -> Any:
        if isinstance(value, Tensor):
            return describe(value)
        return dtype_name(value) if isinstance(value, torch.dtype) else value

    job = op.make_job({name: native(value) for name, value in arguments.items()})
    if job.kernel == "observe" and "format" in arguments:
        arguments = arguments | _C.parse_affine_format(arguments["format"])
    return Call(op, arguments, job)
