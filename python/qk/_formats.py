"""Element types, and the affine format of a tensor whose scales are kept apart from it, as values.

csrc/core/element.h and minifloat.h hold the tables of element types, and csrc/plan/format.cpp reads a
format's name.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qk._ops.native import _C

ROUNDINGS: tuple[str, ...] = tuple(_C.ROUNDINGS)


class ElementType(NamedTuple):
    """A set of integer codes, such as int4."""

    name: str
    bits: int
    lowest: int
    highest: int
    storage: torch.dtype  # of a tensor that holds one code in each element

    @property
    def is_signed(self) -> bool:
        return self.lowest < 0


ELEMENT_TYPES: dict[torch.dtype, ElementType] = {
    getattr(torch, name): ElementType(name, bits, lowest, highest, getattr(torch, storage))
    for name, bits, lowest, highest, storage in _C.ELEMENT_TYPES
}


ELEMENT_DTYPES: dict[str, torch.dtype] = {element.name: dtype for dtype, element in ELEMENT_TYPES.items()}


class FloatType(NamedTuple):
    """A float of 8 bits or fewer, such as e2m1."""

    name: str
    bits: int
    mantissa_bits: int
    top: float  # its largest value
    storage: torch.dtype


FLOAT_TYPES: dict[str, FloatType] = {
    name: FloatType(name, bits, mantissa_bits, top, getattr(torch, storage))
    for name, bits, mantissa_bits, top, storage in _C.FLOAT_TYPES
}

# torch has no float6. Its float4 holds two codes in a byte, but here it only names the element.
FLOAT_DTYPES: dict[torch.dtype, FloatType] = {
    torch.float8_e4m3fn: FLOAT_TYPES["e4m3"],
    torch.float8_e5m2: FLOAT_TYPES["e5m2"],
    torch.float4_e2m1fn_x2: FLOAT_TYPES["e2m1"],
}


def first_that_holds(low: int, high: int, dtypes: Iterable[torch.dtype]) -> ElementType | None:
    elements = (ELEMENT_TYPES[dtype] for dtype in dtypes if dtype in ELEMENT_TYPES)
    return next((each for each in elements if each.lowest <= low and high <= each.highest), None)


class AffineFormat(NamedTuple):
    """How the values of a tensor become codes, given its scales and zero points.

    Each field but the element is the ops' argument of that name.
    """

    element: ElementType
    quant_min: int
    quant_max: int
    symmetric_zero_point: int | None = None  # None lets the range choose the zero point
    axis: int | None = None
    block_size: tuple[int, ...] | None = None
    rounding: str = "half_even"
    divide: bool = False

    @classmethod
    def of(cls, dtype: torch.dtype, **fields: Any) -> AffineFormat:
        """By default, with the whole range of the dtype."""
        element = ELEMENT_TYPES[dtype]
        return cls(element, element.lowest, element.highest)._replace(**fields)

    @property
    def name(self) -> str:
        """How it crosses an op's schema. The axis and block size go beside it, as they describe shapes."""
        fields = self._fields_but("axis", "block_size").items()
        changed = (f"{key}={value}" for key, value in fields if value != self._field_defaults.get(key))
        return ",".join([self.element.name, *changed])

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments with which `quant` and `fake_quant` round to it."""
        return self._fields_but("symmetric_zero_point")

    @property
    def per_tensor(self) -> bool:
        return self.axis is None and self.block_size is None

    def widened(self) -> AffineFormat:
        """The same steps, as far as int32 counts."""
        int32 = ELEMENT_TYPES[torch.int32]
        return self._replace(element=int32, quant_min=int32.lowest, quant_max=int32.highest)

    def groups(self, x: Tensor) -> tuple[int, ...] | None:
        """The shape of the scales that x needs, or None for a single one."""
        if self.axis is not None:
            if not -x.dim() <= self.axis < x.dim():
                raise RuntimeError(f"qk: the channel axis is {self.axis}, but x has shape {list(x.shape)}")
            return (x.shape[self.axis],)
        if self.block_size is None:
            return None
        if len(self.block_size) != x.dim():
            raise RuntimeError(f"qk: block_size is {list(self.block_size)}, but x has shape {list(x.shape)}")
        sizes = zip(x.shape, self.block_size, strict=True)
        return tuple(1 if block == -1 else (size + block - 1) // block for size, block in sizes)

    def block_of(self, x: Tensor) -> tuple[int, ...]:
        """Its groups as a `block_size`."""
        axis = None if self.axis is None else self.axis % x.dim()
        return self.block_size or tuple(1 if dim == axis else -1 for dim in range(x.dim()))

    def _fields_but(self, *names: str) -> dict[str, Any]:
        fields = zip(self._fields, self, strict=True)
        return {name: value for name, value in fields if name not in ("element", *names)}
