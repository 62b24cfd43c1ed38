"""Scales, zero points and bounds: how they travel to a kernel, and how it finds an element's."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qk._ops.plan import Call

from .lanes import widen
from .nest import Axis, Nest, coordinate, nest_of, offset
from .words import pack, pack_divisor, pack_float64, unpack, unpack_float64

Strides = tuple[int | None, ...]


class Parameter(NamedTuple):
    """A tensor with a stride for each axis, or one value in `words`: an integer, a float64, or none for 0."""

    data: Tensor | None = None
    strides: Strides = ()
    words: tuple[int, ...] = ()


class Parameters(NamedTuple):
    axes: tuple[Axis, ...]  # along which any of them varies
    each: tuple[Parameter, ...]


def by_value(value: int | float, strides: Strides = ()) -> Parameter:
    return Parameter(None, strides, pack_float64(value) if isinstance(value, float) else (pack(value),))


def single(call: Call, tensor: Tensor | None, if_absent: int | float) -> Parameter:
    """An argument of one element. On x's device it is left for the kernel to read."""
    if tensor is None:
        return by_value(if_absent)
    return Parameter(tensor) if tensor.device == call.inputs[0].device else by_value(float(tensor))


@lru_cache(maxsize=1024)
def axes_and_strides(nest: Nest) -> tuple[tuple[Axis, ...], list[Strides]]:
    """Loops that move no parameter are left out, so a batch of 1, which has no loop, looks like any other."""
    axes, rows = [], []
    for loop in nest:
        moves = list(zip(loop.blocks, loop.strides, strict=True))
        for size in sorted({block for block, stride in moves if stride}):
            blocked = pack_divisor(size) if size > 1 else None
            axes.append(Axis(pack_divisor(loop.pitch), pack_divisor(loop.extent), blocked))
            rows.append([pack(stride) if stride and block == size else None for block, stride in moves])
    return tuple(axes), [tuple(row[p] for row in rows) for p in range(len(nest[0].strides))]


def like_scale(call: Call, tensor: Tensor, slot: int = 0) -> Parameter:
    """One that is laid out as the call's scale, or as another of its job's parameters."""
    return Parameter(tensor, axes_and_strides(nest_of(call))[1][slot])


def parameters_of(call: Call, nest: Nest, *others: int | float | Parameter) -> Parameters:
    """The call's tensor parameters, and then these."""
    axes, all_strides = axes_and_strides(nest)
    each = []
    for tensor, constant, strides in zip(call.parameters, call.job.constants, all_strides, strict=False):
        if tensor is None:
            each.append(Parameter())
        elif constant is None or call.job.kernel == "observe":  # an observer changes what the planner read
            each.append(Parameter(tensor, strides))
        else:
            each.append(by_value(constant if tensor.is_floating_point() else int(constant), strides))
    each += [other if isinstance(other, Parameter) else by_value(other) for other in others]
    return Parameters(axes, tuple(p._replace(strides=p.strides or (None,) * len(axes)) for p in each))


@triton.jit
def _read(parameter: Parameter, coordinates: tl.tuple) -> tl.tensor:
    if parameter.data is not None:
        return widen(tl.load(parameter.data + offset(coordinates, parameter.strides)))
    elif len(parameter.words) == 2:
        return unpack_float64(parameter.words)
    elif len(parameter.words) == 1:
        return unpack(parameter.words[0]).to(tl.int32)
    else:
        return tl.full((), 0, tl.int32)


@triton.jit
def read_single(parameter: Parameter) -> tl.tensor:
    return _read(parameter, ())


@triton.jit
def look_up(parameters: Parameters, index: tl.tensor) -> tl.tuple:
    """Each parameter's value for the elements at `index`; a scalar if it has only one.

    Coordinates wrap around, so an index past the end still reads inside the tensors, and needs no mask.
    """
    coordinates = [coordinate(index, axis) for axis in parameters.axes]
    return [_read(parameter, coordinates) for parameter in parameters.each]
