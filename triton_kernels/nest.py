"""A job's nested loops (see csrc/core/nest.h), and how a kernel finds its place in them."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from qk._ops.plan import Call

from .words import Divisor, quotient, remainder, unpack


class Loop(NamedTuple):
    """At index i, the elements have moved by i * pitch, and parameter p by i // blocks[p] * strides[p]."""

    extent: int
    pitch: int
    blocks: tuple[int, ...]
    strides: tuple[int, ...]


Nest = tuple[Loop, ...]  # innermost first


def nest_of(call: Call) -> Nest:
    loops, pitch = [], 1
    for extent, blocks, strides in reversed(call.job.loops):
        loops.append(Loop(extent, pitch, tuple(blocks), tuple(strides)))
        pitch *= extent
    return tuple(loops)


class Axis(NamedTuple):
    """Takes the coordinate `index // pitch % extent // block`, leaving out the steps that are None."""

    pitch: Divisor | None
    extent: Divisor | None
    block: Divisor | None = None


@triton.jit
def coordinate(index: tl.tensor, axis: Axis) -> tl.tensor:
    if axis.pitch is not None:
        index = quotient(index, axis.pitch)
    if axis.extent is not None:
        index = remainder(index, axis.extent)
    if axis.block is not None:
        index = quotient(index, axis.block)
    return index


@triton.jit
def offset(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """A stride of None stands for 0, and keeps its coordinate's shape out of the sum."""
    total = tl.full((), 0, tl.int64)
    for i in tl.static_range(len(coordinates)):  # Triton 3.6 has no len() of a tuple that holds None
        if strides[i] is not None:
            total = total + coordinates[i] * unpack(strides[i])
    return total
