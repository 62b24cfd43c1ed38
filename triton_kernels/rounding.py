"""The rounding modes, for floats and for fixed point. Each is exact for every input."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .lanes import ON_GPU, with_sign_of


@triton.jit
def _half_up(t: tl.tensor) -> tl.tensor:
    # The difference is exact but for -1/2 < t < 0, and there it rounds to 1/2 or more, as it should.
    down = tl.floor(t)
    return tl.where(t - down >= 0.5, down + 1, down)


@triton.jit
def round_float(t: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    if MODE == "half_even" and ON_GPU:
        return libdevice.rint(t)
    elif MODE == "half_even":
        # The interpreter has no rint. Floats from WHOLE up have no fraction, so adding it rounds one to even.
        WHOLE: tl.constexpr = 2.0**t.dtype.fp_mantissa_width
        magnitude = tl.abs(t)
        return tl.where(magnitude < WHOLE, with_sign_of(t, magnitude + WHOLE - WHOLE), t)
    elif MODE == "half_away":
        return with_sign_of(t, _half_up(tl.abs(t)))
    elif MODE == "half_up":
        return _half_up(t)
    elif MODE == "toward_zero":
        return with_sign_of(t, tl.floor(tl.abs(t)))
    elif MODE == "floor":
        return tl.floor(t)
    else:
        tl.static_assert(MODE == "ceil")
        return tl.ceil(t)


@triton.jit
def round_shift(value: tl.tensor, shift: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """R(value / 2^shift) in int64: the floor, and one more if the remainder exceeds the mode's threshold."""
    down = value >> shift
    most = (tl.full((), 1, tl.int64) << shift) - 1  # that the remainder can be
    below_half = most >> 1
    if MODE == "half_even":
        threshold = below_half + 1 - (down & 1)
    elif MODE == "half_away":
        threshold = below_half + (value < 0).to(tl.int64)
    elif MODE == "half_up":
        threshold = below_half
    elif MODE == "toward_zero":
        threshold = tl.where(value < 0, 0, most)
    elif MODE == "floor":
        threshold = most
    else:
        tl.static_assert(MODE == "ceil")
        threshold = 0
    return down + ((value & most) > threshold).to(tl.int64)
