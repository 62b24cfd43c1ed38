"""What a CUDA graph cannot replay. csrc/torch/cuda_graphs.h says the same for the native kernels."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from qk._ops.plan import Call


def is_being_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def check_replayable(call: Call) -> None:
    """For a call that is being captured."""
    op = call.op.name.strip("_").partition(".")[0]
    if call.job.overflow == "raise":
        raise RuntimeError(f"qk.{op}: overflow='raise' waits for the GPU, so a CUDA graph cannot capture it")
    for name, value in call.arguments.items():
        if isinstance(value, Tensor) and value.is_cpu:
            warnings.warn(
                f"qk.{op}: {name} is on the CPU, so the CUDA graph will replay the value that it has now. "
                "Move it to the GPU",
                stacklevel=2,
            )
