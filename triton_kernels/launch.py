"""Starts a kernel, with the compiler options that keep it exact, on a GPU or in the interpreter."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
import triton

from qk._ops.backends.replay import note_launch

INTERPRETED: bool = triton.knobs.runtime.interpret

# By default Triton fuses a product into the next sum, and its floor and ceil flush subnormals.
EXACT = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

WARP_AREA = 1024  # the elements that one warp holds of a tile that is reduced


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def tile_side(side: int, length: int, other_side: int = 1) -> int:
    """`side` on a GPU. The interpreter's time goes by the tile, so there two are made to cover `length`."""
    longest = triton.language.TRITON_MAX_TENSOR_NUMEL // other_side
    return max(side, min(triton.next_power_of_2(length) // 2, longest)) if INTERPRETED else side


def warps_for(area: int) -> int:
    """For a tile that is reduced. A lone warp does that quickest, so a thread takes 32 elements."""
    return min(ceil_div(area, WARP_AREA), 16)


def launch(kernel: Any, programs: int, device: torch.device, *arguments: object, warps: int = 4) -> None:
    """Queues the kernel on the device's current stream."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if INTERPRETED:
            import numpy  # only the interpreter needs it

            stack.enter_context(numpy.errstate(all="ignore"))  # infinities and NaNs are ordinary values here
        compiled = kernel[(programs,)](*arguments, num_warps=warps, **EXACT)
        note_launch(lambda: compiled[programs, 1, 1], arguments)
