"""The reference back end: runs the definitions, on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from qk._backends import definitions, observer
from qk._backends.definitions import Granularity
from qk._backends.kernels import Outputs
from qk._plan import MASK_BITS, OBSERVING, Call

_HALF_BLOCK = 16


def _pack(inside: Tensor, like: Tensor) -> Tensor:
    bits = like.new_zeros(-(-like.numel() // MASK_BITS), MASK_BITS, dtype=torch.int64)
    bits.as_strided(like.shape, like.stride()).copy_(inside)
    return (bits << torch.arange(MASK_BITS, device=like.device)).sum(1)


def _unpack(mask: Tensor, like: Tensor) -> Tensor:
    bits = mask[:, None] >> torch.arange(MASK_BITS, device=mask.device) & 1
    return bits.as_strided(like.shape, like.stride()).bool()


def _requant(call: Call, each: Granularity) -> tuple[Tensor, Tensor]:
    job = call.job
    first, second, *offsets = call.parameters
    input_zero_point, output_zero_point, bias = (each(offset, torch.int64) for offset in offsets)
    v = definitions.accumulate(each.x, bias, input_zero_point)
    scale, dtype = (
        (definitions.scale, torch.float64) if call.op == "requant" else (definitions.scale_fixed, torch.int64)
    )
    y = scale(v, each(first, dtype), each(second, dtype), output_zero_point, job.arithmetic, job.rounding)
    clamped = y.clamp(job.quant_min, job.quant_max)
    return clamped if call.arguments["clamp"] else y, clamped == y


def _cast_deq(call: Call, result: Tensor, keep_other_half: bool) -> Tensor:
    y, half_block = definitions.cast_deq(call.inputs[0], call.arguments["deq"]), call.arguments["half_block"]
    if half_block is None:
        return y
    blocks = (result.long() if keep_other_half else y.new_zeros(result.shape)).view(-1, 2, _HALF_BLOCK)
    blocks[:, int(half_block)] = y.view(-1, _HALF_BLOCK)
    return blocks.view(result.shape)


def run(call: Call, outputs: Outputs) -> None:
    a, job, x, result = call.arguments, call.job, call.inputs[0], outputs.result
    each = Granularity(x, a.get("axis"), a.get("block_size"))
    rounding = (job.quant_min, job.quant_max, job.rounding, job.divide)
    if call.op in OBSERVING:
        observer.observe(each, job.update, a)
    match call.op:
        case "requant" | "requant_fixed":
            y, inside = _requant(call, each)
        case "quant":
            y = definitions.quant(x, a["scale"], a["zero_point"], each, *rounding)
        case "dequant":
            y = definitions.dequant(x, a["scale"], a["zero_point"], each, a["dtype"] or torch.float32)
        case "fake_quant" | "gated_fake_quant" | "_fake_quant_with_mask" | "_lsq" | "_observe_fake_quant":
            enabled = a.get("fake_quant_enabled", a.get("enabled"))
            fake = definitions.gated_fake_quant(
                x, a["scale"], a["zero_point"], each, rounding, enabled, a.get("relu", False)
            )
            y, inside = fake.y, fake.inside
            if call.op == "_lsq":
                y = torch.where(inside, a["grad"], 0)
                terms = (a["grad"] * fake.dy_ds, torch.where(fake.dy_dz == 0, 0, a["grad"] * fake.dy_dz))
                for sums, term, parameter in zip(outputs.sums, terms, call.parameters, strict=True):
                    sums.copy_(each.sum_to(torch.where(each.is_on(enabled), term, 0), parameter))
        case "_straight_through":
            y = torch.where(_unpack(a["mask"], x), x, 0)
        case "cast_deq":
            assert result is not None
            y = _cast_deq(call, result, outputs.keep_other_half)
        case "cast_half":
            y = definitions.cast_half(x, a["scale"])
        case "add_deq_relu":
            y = definitions.add_deq_relu(x, a["b"], a["scale"])
    if result is not None:
        result.copy_(y)  # integers keep their low bits
    if outputs.mask is not None:
        outputs.mask.copy_(_pack(inside, x))
