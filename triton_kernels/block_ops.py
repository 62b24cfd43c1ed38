"""Runs the block formats' ops.

Blocks take one kernel, unless they are very large. Those get their ranges from torch's reductions, which let
NaN through and have no order, and are then rounded as any formula is.
"""

from __future__ import annotations

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from qk._ops.backends.kernels import Outputs, as_bytes
from qk._ops.plan import Call

from .block_rectangles import Rectangles, round_rectangles, tiling_of
from .blocks import (
    BLOCK_DEQUANT,
    BLOCK_FAKE_QUANT,
    BLOCK_QUANT,
    FormatOptions,
    choose,
    format_options,
    store_block,
    tensor_scale_of,
)
from .elementwise import run_formula
from .lanes import widen
from .launch import ceil_div, launch, tile_side
from .nest import Nest, nest_of
from .parameters import Parameter, like_scale, read_single, single
from .words import pack, unpack

_BLOCKS = 256  # whose scales one program stores


@triton.jit
def finish_tensor_scale(amax: tl.tensor, result: tl.tensor, OPTIONS: tl.constexpr) -> None:
    tl.store(result, tensor_scale_of(widen(tl.load(amax)), OPTIONS))


@triton.jit
def store_blocks(
    low: tl.tensor,
    high: tl.tensor,
    g: Parameter,
    scale: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    OPTIONS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    exists = block < unpack(count)
    chosen = choose(
        tl.load(low + block, exists), tl.load(high + block, exists), read_single(g).to(tl.float32), OPTIONS
    )
    store_block(scale, offset, block, exists, chosen, OPTIONS)


def find_tensor_scale(call: Call, result: Tensor) -> Tensor:
    amax = torch.linalg.vector_norm(call.inputs[0], math.inf)
    launch(finish_tensor_scale, 1, result.device, amax, result, format_options(call))
    return result


def _find_ends(x: Tensor, nest: Nest, options: FormatOptions) -> list[Tensor]:
    """In float32, and in memory order."""
    across, within = ([loop for loop in nest if bool(loop.strides[0]) == moves] for moves in (True, False))
    loops = [(loop.extent, loop.pitch) for loop in (*across, *within)] + [(1, 1)] * (not within)
    extents, pitches = zip(*loops, strict=True)
    blocks, inner = x.as_strided(extents, pitches), tuple(range(len(across), len(loops)))
    if options.spans:
        found = [blocks.amin(inner), blocks.amax(inner)]
    elif options.rule == "signed_max":
        found = [blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)).squeeze(-1)]
    else:
        found = [torch.linalg.vector_norm(blocks, math.inf, inner)]
    strides = [loop.strides[0] for loop in across]
    ends = [end.new_empty_strided(end.shape, strides, dtype=torch.float32).copy_(end) for end in found]
    return [ends[0], ends[-1]]


def round_blocks(call: Call, outputs: Outputs) -> None:
    (x,), a, nest, options = call.inputs, call.arguments, nest_of(call), format_options(call)
    formula = BLOCK_FAKE_QUANT if outputs.scale is None else BLOCK_QUANT
    g = a["tensor_scale"]
    if g is None and options.tensor_scale:
        g = find_tensor_scale(call, x.new_empty((), dtype=torch.float32))
    singles = single(call, g, 1.0), single(call, call.gate, 1)
    if a["min_val"] is None and (tiling := tiling_of(blocks := Rectangles.of(nest), call.job.size)):
        return round_rectangles(call, outputs, blocks, tiling, formula, options, singles)

    ends = _find_ends(x, nest, options) if a["min_val"] is None else [a["min_val"], a["max_val"]]
    if outputs.scale is not None:
        count = outputs.scale.numel()
        each, stored = tile_side(_BLOCKS, count), (as_bytes(outputs.scale), outputs.offset)
        launch(
            store_blocks,
            ceil_div(count, each),
            x.device,
            *ends,
            singles[0],
            *stored,
            pack(count),
            options,
            each,
        )
    run_formula(call, outputs, formula, options, *(like_scale(call, end) for end in ends), *singles)


def encode_blocks(call: Call, outputs: Outputs) -> None:
    """The kernels store scales and offsets in x's memory order, unless ranges are given."""
    codes, scale, offset = outputs.result, outputs.scale, outputs.offset
    assert codes is not None and scale is not None
    if codes.is_contiguous() or call.arguments["min_val"] is not None:
        return round_blocks(call, outputs)
    order = sorted(range(codes.dim()), key=codes.stride, reverse=True)
    in_order = partial(torch.empty_permuted, scale.shape, order, device=scale.device)
    scales, offsets = in_order(dtype=scale.dtype), None if offset is None else in_order(dtype=offset.dtype)
    round_blocks(call, Outputs(codes, scale=scales, offset=offsets))
    as_bytes(scale).copy_(as_bytes(scales))
    if offset is not None and offsets is not None:
        offset.copy_(offsets)


def restore_blocks(call: Call, outputs: Outputs) -> None:
    a, options = call.arguments, format_options(call)
    offset = Parameter() if options.offset == "none" else like_scale(call, a["offset"], 1)
    scale, g = like_scale(call, as_bytes(a["scale"])), single(call, a["tensor_scale"], 1.0)
    run_formula(call, outputs, BLOCK_DEQUANT, options, scale, offset, g)
