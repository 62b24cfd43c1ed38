"""The reference back end: runs the definitions, on any device."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qk._ops.backends import blocks, definitions, observer
from qk._ops.backends.definitions import Granularity
from qk._ops.backends.kernels import Outputs, as_bytes
from qk._ops.plan import Call
from qk._ops.results import MASK_BITS

_HALF_BLOCK = 16


def _pack(inside: Tensor, like: Tensor) -> Tensor:
    bits = like.new_zeros(-(-like.numel() // MASK_BITS), MASK_BITS, dtype=torch.int64)
    bits.as_strided(like.shape, like.stride()).copy_(inside)
    return (bits << torch.arange(MASK_BITS, device=like.device)).sum(1)


def _unpack(mask: Tensor, like: Tensor) -> Tensor:
    bits = mask[:, None] >> torch.arange(MASK_BITS, device=mask.device) & 1
    return bits.as_strided(like.shape, like.stride()).bool()


def _arguments(call: Call) -> Any:
    """As attributes, with each name in its main spelling and each default filled in."""
    resolved = ("quant_min", "quant_max", "rounding", "arithmetic", "update")
    given = {"relu": False, "gain": None, **call.arguments, "gate": call.gate, "bounds": call.clamp}
    given["floats"] = call.floats
    return SimpleNamespace(**given | {name: getattr(call.job, name) for name in resolved})


def _requant(call: Call, each: Granularity, a: Any) -> tuple[Tensor, Tensor]:
    first, second, *offsets = call.parameters
    input_zero_point, output_zero_point, bias = (each(offset, torch.int64) for offset in offsets)
    v = definitions.accumulate(each.x, bias, input_zero_point)
    presplit = "multiplier" in call.arguments
    scale, dtype = (definitions.scale_fixed, torch.int64) if presplit else (definitions.scale, torch.float64)
    y = scale(v, each(first, dtype), each(second, dtype), output_zero_point, a.arithmetic, a.rounding)
    clamped = y.clamp(a.quant_min, a.quant_max)
    return clamped if a.clamp else y, clamped == y


def _lsq(call: Call, each: Granularity, a: Any, outputs: Outputs) -> Tensor:
    fake = definitions.gated_fake_quant(a.x, each, a)
    terms = (a.grad * fake.dy_ds, torch.where(fake.dy_dz == 0, 0, a.grad * fake.dy_dz))
    for sums, term, parameter in zip(outputs.sums, terms, call.parameters, strict=True):
        sums.copy_(each.sum_to(torch.where(each.is_on(a.gate), term, 0), parameter))
    return torch.where(fake.inside, a.grad, 0)


def _fold_gradients(a: Any, outputs: Outputs) -> Tensor:
    passed = a.grad if a.mask is None else torch.where(_unpack(a.mask, a.grad), a.grad, 0)
    terms = a.grad.new_empty_strided(a.grad.shape, a.strides, dtype=torch.float64)
    terms.copy_(passed.double() * a.weight.double())
    length = terms[0].numel()
    outputs.sums[0].copy_(definitions.sum_rows(terms.as_strided((len(terms), length), (length, 1))))
    return passed * a.gain.view(-1, *[1] * (passed.dim() - 1))  # type: ignore[no-any-return]


def _cast_deq(a: Any, outputs: Outputs) -> Tensor:
    y, result = definitions.cast_deq(a.x, a.deq), outputs.result
    if a.half_block is None or result is None:
        return y
    blocks = (result.long() if outputs.keep_other_half else y.new_zeros(result.shape)).view(
        -1, 2, _HALF_BLOCK
    )
    blocks[:, int(a.half_block)] = y.view(-1, _HALF_BLOCK)
    return blocks.view(result.shape)


def _block_quant(rounded: blocks.Rounded, outputs: Outputs) -> Tensor:
    for result, values in ((outputs.scale, rounded.scale), (outputs.offset, rounded.offset)):
        if result is not None and values is not None:
            result.copy_(blocks.stored(values, result.dtype))
    return rounded.codes


def run(call: Call, outputs: Outputs) -> None:
    a, x = _arguments(call), call.inputs[0]
    each = Granularity(x, call.arguments.get("axis"), call.arguments.get("block_size"))
    if call.job.kernel == "observe":
        observer.observe(each, a)
    match call.job.kernel:
        case "requant":
            y, inside = _requant(call, each, a)
        case "quant":
            y = definitions.quant(x, each, a)
        case "dequant":
            y = definitions.dequant(x, each, a, a.dtype or torch.float32)
        case "observe" if a.gain is not None:
            y, inside = definitions.folded_fake_quant(x, each, a)
        case "fake_quant" | "observe" if outputs.result is not None:
            fake = definitions.gated_fake_quant(x, each, a)
            y, inside = fake.y, fake.inside
        case "decode":
            y = definitions.decode(x, _unpack(a.has_code, x), each, a, a.dtype or torch.float32)
        case "lsq":
            y = _lsq(call, each, a, outputs)
        case "straight_through":
            y = torch.where(_unpack(a.mask, x), x, 0)
        case "fold_gradients":
            y = _fold_gradients(a, outputs)
        case "cast_deq":
            y = _cast_deq(a, outputs)
        case "cast_half":
            y = definitions.cast_half(x, a.scale)
        case "add_deq_relu":
            y = definitions.add_deq_relu(x, a.b, a.scale)
        case "tensor_scale":
            y = blocks.tensor_scale(x, call.format)
        case "block_fake_quant":
            rounded, on = blocks.round_blocks(x, call.format, a), each.is_on(a.gate)
            y, inside = torch.where(on, rounded.y, x), rounded.inside | ~on
        case "block_quant":
            y = _block_quant(blocks.round_blocks(x, call.format, a), outputs)
        case "block_dequant":
            y = blocks.block_dequant(x, call.format, a)
        case "pack" if outputs.result is not None:
            y = blocks.pack(x, a.bits, a.order.lower(), outputs.result.shape[-1])
        case "unpack" if outputs.result is not None:
            y = blocks.unpack(x, a.bits, a.order.lower(), outputs.result.shape[-1], a.dtype == torch.int8)
    if outputs.result is not None:
        as_bytes(outputs.result).copy_(y)  # integers keep their low bits
    if outputs.mask is not None:
        outputs.mask.copy_(_pack(inside, x))
    if outputs.codes is not None and outputs.has_code is not None:
        codes, has_code = definitions.encode(x, each, a)
        outputs.codes.as_strided(x.shape, x.stride()).copy_(codes)
        outputs.has_code.copy_(_pack(has_code, x))
