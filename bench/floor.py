"""The floor of a row on the CPU: floor.cpp's bare loop, compiled for this processor."""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# The sizes of output from which the kernels ask for huge pages, and from which dequant streams its stores.
_HUGE_PAGES, _PAST_CACHE = 8 << 20, 16 << 20


@cache
def _move_bytes() -> Callable[..., object]:
    source, compiler = Path(__file__).with_suffix(".cpp"), os.environ.get("CXX", "c++")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/floor.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([compiler, *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library).move_bytes


def bare_loop(x: Tensor, like: Tensor, *, reuse: bool = False) -> Callable[[], Tensor]:
    """Reads x, which must stay alive, and writes a new tensor like `like`, or else that very one."""
    move, source = _move_bytes(), c_void_p(x.data_ptr())
    huge_pages = not reuse and like.nbytes >= _HUGE_PAGES
    past_cache = reuse and like.nbytes >= _PAST_CACHE and like.itemsize > x.itemsize
    arguments = c_int64(x.numel()), x.itemsize, like.itemsize, huge_pages, past_cache, torch.get_num_threads()

    def run() -> Tensor:
        out = like if reuse else torch.empty_like(like)
        move(source, c_void_p(out.data_ptr()), *arguments)
        return out

    return run
