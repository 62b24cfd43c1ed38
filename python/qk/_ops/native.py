"""Loads the native library, which defines the ops, and applies its settings from the environment."""

import ctypes
import os
import re
from pathlib import Path

import torch

try:
    from qk import _C
except ImportError as error:
    raise ImportError(
        f"qk's native library did not load under torch {torch.__version__}: {error}. "
        "It needs torch 2.11 or later, and is built by `pip install .`"
    ) from error

__all__ = ["CUDA_MISMATCH", "CUDA_MISSING", "LIBRARY", "_C", "why_unserved"]

# Registrations made from Python last as long as this object.
LIBRARY = torch.library.Library("qk", "FRAGMENT")

if _isa := os.environ.get("QK_CPU_ISA"):
    try:
        _C.choose_isa(_isa.lower())
    except RuntimeError as error:
        raise RuntimeError(f"QK_CPU_ISA: {error}") from None

if _huge_pages := os.environ.get("QK_HUGE_PAGES"):
    if _huge_pages not in ("0", "1"):
        raise RuntimeError(f"QK_HUGE_PAGES is {_huge_pages!r}, but must be 0 or 1")
    _C.allow_huge_pages(_huge_pages == "1")


def _load_cuda() -> tuple[str | None, bool]:
    """Why the CUDA kernels are missing, if they are; and whether they were built but do not fit."""
    library = Path(_C.__file__).with_name("libqk_cuda.so")
    if not _C.CUDA_VERSION:
        return f"qk was built without CUDA kernels: {_C.WHY_NO_CUDA}", False
    if torch.version.cuda is None:
        return "this torch was built without CUDA", False
    if torch.version.cuda.split(".")[0] != _C.CUDA_VERSION.split(".")[0]:
        versions = f"built for CUDA {_C.CUDA_VERSION} and this torch uses {torch.version.cuda}"
        return f"its CUDA kernels were {versions}; reinstall qk to get them back", True
    try:
        torch.ops.load_library(library)
    except OSError as error:
        raise ImportError(
            f"qk's CUDA library did not load: {error.__cause__ or error}. "
            "Reinstall qk, with QK_CUDA=0 to do without it"
        ) from error
    _C.allow_gpu_shortcuts(ctypes.cast(ctypes.CDLL(str(library)).qk_launch, ctypes.c_void_p).value or 0)
    return None, False


def _serves(architecture: str, card: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its major version, and PTX on any later card.

    The suffix f keeps PTX to the major version too, and a keeps both to the very same card.
    """
    number, suffix, kind = re.findall(r"(\d+)([af]?)(.*)", architecture)[0]
    built = divmod(int(number), 10)
    if suffix == "a":
        return card == built
    return card >= built and (card[0] == built[0] or not (suffix or kind))


def why_unserved() -> str | None:
    """Names a visible card that the CUDA kernels were not built for. It starts CUDA."""
    for index in range(torch.cuda.device_count()):
        major, minor = card = torch.cuda.get_device_capability(index)
        if not any(_serves(each, card) for each in _C.CUDA_ARCHITECTURES.split()):
            return (
                f"its CUDA kernels were not built for the {torch.cuda.get_device_name(index)}; reinstall qk "
                f"with {major}.{minor} in TORCH_CUDA_ARCH_LIST, or hide that card with CUDA_VISIBLE_DEVICES"
            )
    return None


CUDA_MISSING, CUDA_MISMATCH = _load_cuda()
