"""Show versions, back ends and instruction sets, and why any is missing."""

from __future__ import annotations

import platform
from importlib import metadata

import torch

from qk._ops.backends import BACKENDS, chosen_backend, why_missing
from qk._ops.native import _C
from qk._text import format_table
from qk._version import VERSION


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _availability(reason: str | None) -> str:
    return f"missing: {reason}" if reason else "available"


def run() -> int:
    toolkit = f" and CUDA {_C.CUDA_VERSION}" if _C.CUDA_VERSION else ""
    rows = [
        ("qk", f"{VERSION}, built with {_C.COMPILER}{toolkit}"),
        ("torch", f"{torch.__version__}, threads: {torch.get_num_threads()}"),
        ("triton", _installed("triton")),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((f"gpu {i}", torch.cuda.get_device_name(i)) for i in range(torch.cuda.device_count())),
        ("", ""),
        ("back end", chosen_backend() or "native; Triton on a GPU that has no native kernels"),
        *(
            (f"  {name}, {device}", _availability(why_missing(name, device)))
            for name in BACKENDS
            for device in ("cpu", "cuda")
        ),
        ("", ""),
        ("isa", _C.active_isa()),
        *((f"  {isa}", _availability(reason)) for isa, reason in _C.isas().items()),
    ]
    print(format_table(rows))
    return 0
