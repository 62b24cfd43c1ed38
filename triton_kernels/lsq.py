"""All three of fake_quant's gradients (Esser et al., "Learned Step Size Quantization").

A program adds up a slice's packs in float64. Nothing is atomic, so the sums are repeatable.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .formula import Options
from .launch import launch
from .nest import coordinate, nest_of, offset
from .parameters import Parameters, look_up, parameters_of
from .partition import PACK_SIZE, Partition, Tiles, blocks_of, in_packs, partition_of, place_members, share_of
from .quant import activate, bounds_and_gate, count_steps, gated, over_scale, passes, prepare_fake_quant
from .tile import load, store
from .words import unpack

_OF_ELEMENTS = Tiles(long=(1, 512), short=(32, 32), few=(128, 4))
_OF_PACKS = Tiles(long=(1, 128), short=(8, 16), few=(32, 4))


@triton.jit
def _gradients(x: tl.tensor, grad: tl.tensor, fields: tl.tuple, OPTIONS: tl.constexpr) -> tl.tuple:
    """With y = steps * s, and rounding taken as the identity:

    inside the range   dy/dx = 1   dy/ds = steps - t   dy/dz = 0
    outside            dy/dx = 0   dy/ds = steps       dy/dz = -s
    """
    factor, scale = fields[:2]
    t = over_scale(activate(x, fields, OPTIONS), factor, OPTIONS)
    steps, inside = count_steps(t, fields, OPTIONS)
    return (
        tl.where(passes(x, inside, fields, OPTIONS), grad, 0.0),
        gated(grad * tl.where(inside, steps - t, steps), 0.0, fields, OPTIONS),
        gated(tl.where(inside, 0.0, -grad * scale), 0.0, fields, OPTIONS),
    )


@triton.jit
def lsq(
    x: tl.tensor,
    grad: tl.tensor,
    result: tl.tensor,
    sums: tl.tuple,
    parameters: Parameters,
    partition: Partition,
    OPTIONS: tl.constexpr,
    OWNERS: tl.constexpr,
    MEMBERS: tl.constexpr,
    MEMBER_AXIS: tl.constexpr,
    PACK: tl.constexpr,
    UNIFORM: tl.constexpr,
) -> None:
    """Fills one row of `sums` for each slice. UNIFORM says that an owner's members share both parameters."""
    share = share_of(partition, OWNERS, MEMBER_AXIS)
    shared = prepare_fake_quant(look_up(parameters, share.first[:, :, None] * PACK), OPTIONS)

    lanes = tl.expand_dims(tl.arange(0, MEMBERS), 1 - MEMBER_AXIS)
    zeros = tl.full((share.owner + lanes).shape, 0, tl.float64)
    scale_sum, zero_point_sum = zeros, zeros
    start = share.start
    while start < share.end:
        pack, valid = place_members(partition, share, start + lanes)
        index, exists = pack[:, :, None] * PACK + tl.arange(0, PACK)[None, None, :], valid[:, :, None]
        fields = shared if UNIFORM else prepare_fake_quant(look_up(parameters, index), OPTIONS)
        for_x, for_scale, for_zero_point = _gradients(
            load(x, index, exists), load(grad, index, exists), fields, OPTIONS
        )
        if result is not None:
            store(result, index, exists, for_x)
        scale_sum += tl.where(valid, tl.sum(for_scale, 2), 0.0)
        zero_point_sum += tl.where(valid, tl.sum(for_zero_point, 2), 0.0)
        start += MEMBERS

    coordinates = [coordinate(share.first * PACK, axis) for axis in parameters.axes]
    for p in tl.static_range(2):
        if sums[p] is not None:
            row = sums[p] + share.slice_number * unpack(partition.owners.size) + tl.zeros_like(share.owner)
            total = tl.sum((scale_sum, zero_point_sum)[p], MEMBER_AXIS, keep_dims=True)
            tl.store(row + offset(coordinates, parameters.each[p].strides), total, share.exists)


def run_lsq(call: Call, outputs: Outputs, options: Options) -> None:
    """One pass over the elements, or two if the scale and the zero point divide them differently."""
    (x, grad), nest = call.inputs, nest_of(call)
    parameters = parameters_of(call, nest, *bounds_and_gate(call))
    by_blocks: dict[tuple[int, ...], dict[int, Tensor]] = {}
    for p, parameter in enumerate(call.parameters):
        if parameter is not None:
            in_memory_order = outputs.sums[p].as_strided((parameter.numel(),), (1,))
            by_blocks.setdefault(blocks_of(nest, p), {})[p] = in_memory_order

    for blocks, sums in by_blocks.items():
        # Packs must not depend on the batch's size, or a new one could compile another kernel.
        packable = blocks[0] > 1 and (len(nest) > 1 or x.shape[-1] % PACK_SIZE == 0)
        packs, shared, size = in_packs(nest, blocks) if packable else (nest, blocks, 1)
        tiles = _OF_PACKS if size > 1 else _OF_ELEMENTS
        partition, owner_tiles, slices, shape = partition_of(packs, shared, tiles)
        partial = {
            p: total if slices == 1 else total.new_empty(slices, len(total)) for p, total in sums.items()
        }
        uniform = all(p in sums or not any(loop.strides[p] for loop in nest) for p in range(2))
        arrays = x, grad, outputs.result if 0 in sums else None, (partial.get(0), partial.get(1))
        launch(
            lsq,
            owner_tiles * slices,
            x.device,
            *arrays,
            parameters,
            partition,
            options,
            *shape,
            size,
            uniform,
        )
        if slices > 1:
            for p, total in sums.items():
                torch.sum(partial[p], 0, out=total)
