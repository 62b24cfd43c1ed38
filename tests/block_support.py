"""Inputs and formats that the tests of the block formats share."""

import math
import random
from contextlib import suppress

import torch

import qk

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FLOAT_ELEMENTS = ["e4m3", "e5m2", "e2m3", "e3m2", "e2m1"]


def tie_rich(shape, dtype=torch.float32, run=16, spread=8):
    """Finite values. Most runs are small multiples of a power of two, led by one that makes a scale exact.

    The leaders are the divisors of the named formats, so that many quotients fall on a tie.
    """
    count = math.prod(shape)
    runs = -(-count // run)
    leaders = torch.tensor([6, 7, 7.5, 8, 15, 28, 127, 127.5, 448]).index_select(
        0, torch.randint(9, (runs,))
    )[:, None]
    steps = 2.0 ** torch.randint(-3, 1, (runs, 1))
    exact = ((torch.rand(runs, run) * 2 - 1) * leaders / steps).round() * steps
    exact = exact.clamp(-leaders, leaders).scatter(
        1, torch.randint(run, (runs, 1)), leaders * torch.randn(runs, 1).sign()
    )
    values = torch.where(torch.rand(runs, 1) < 0.6, exact, torch.randn(runs, run))
    powers = 2.0 ** torch.randint(-spread, 1, (-(-runs // 8),)).repeat_interleave(8)[:runs, None]
    return (values * powers).flatten()[:count].to(dtype).view(shape)


def with_edges(shape, dtype, finite=False):
    """The same, with stretches of zeros, of one sign, of extreme sizes and of values that are not finite."""
    x, info = tie_rich(shape, dtype).flatten(), torch.finfo(dtype)
    changes = [
        lambda part: part * 0,
        torch.abs,
        lambda part: -part.abs(),
        lambda part: part * info.tiny,
        lambda part: part * info.tiny / 4096,
        lambda part: (part.double() * info.max / 512).to(dtype),
    ]
    if not finite:
        changes += [
            lambda part, v=v: torch.where(part == part[0], v, part) for v in (math.nan, math.inf, -math.inf)
        ]
    for start in range(0, len(x), 128):
        if (choice := int(torch.randint(2 * len(changes), ()))) < len(changes):
            x[start : start + 128] = changes[choice](x[start : start + 128])
    return x.view(shape)


def random_format(seed, **fixed):
    """Any valid one."""
    pick = random.Random(seed).choice
    while True:
        fields = {
            "element": pick([*FLOAT_ELEMENTS, "int2", "int3", "int4", "int8", "uint2", "uint4", "uint8"]),
            "rule": pick(
                ["absmax"] * 3
                + [
                    "signed_max",
                    "range",
                    "range_0",
                    *(f"pow2_{r}" for r in ("floor", "ceil", "even", "rceil")),
                ]
            ),
            "storage": pick(["float32", "input", "float16", "e8m0", "e4m3"]),
            "offset": pick(["none", "none", "zero_point", "min", "mid"]),
            "arithmetic": pick(["divide", "reciprocal", "reciprocal_input", "ggml"]),
            "rounding": pick(
                ["half_even"] * 4
                + ["half_away", "half_up", "half_down", "add_half", "toward_zero", "floor", "ceil"]
            ),
            "divisor": pick([None, None, 8, 5.5, -8]),
            "min_scale": pick([None, None, "normal", 2**-7, 1e-6]),
            "tensor_scale": pick([None, "multiplier", "divisor"]),
            "narrow_range": pick([False, False, False, True]),
        }
        with suppress(ValueError):
            return qk.Format(**fields | fixed)


def all_results(x, format, **options):
    """Of every op, with float8 as its codes."""
    x = x.detach().requires_grad_()
    y, mask = torch.ops.qk._block_fake_quant_with_mask(x.detach(), format.name, **options)
    codes, scale, offset = qk.block_quant(x, format, **options)
    g = options.get("tensor_scale", qk.tensor_scale(x, format) if format.tensor_scale else None)
    restored = qk.block_dequant(codes, scale, offset, format, g, dtype=x.dtype)
    results = y, restored, mask, codes, scale, offset, g
    return tuple(
        each.view(torch.uint8) if each.itemsize == 1 else each for each in results if each is not None
    )
