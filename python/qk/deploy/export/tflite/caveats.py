"""Ops that are valid in a file, but that one of its runtimes fails on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from qk import deploy
from qk.deploy.ops import Binary

_REMEDY = "Calibrate it on real inputs, and check that its output is not always 0"


def caveat_of(op: Any, arguments: dict[str, Any], result: Any) -> str | None:
    """`arguments` are a Selection's."""
    if isinstance(op, deploy.Selection | deploy.Resize):
        is_wide = isinstance(result, Tensor) and result.dtype == torch.int16
        if is_wide and isinstance(op, deploy.Resize):
            return "LiteRT can resize int16, but TFLite Micro cannot"
        if is_wide and op.op == "amax":
            return "LiteRT has an amax of int16, but TFLite Micro does not. Use a max pooling"
        if is_wide and arguments.get("mode") == "reflect":
            return "LiteRT can pad int16 by reflection, but TFLite Micro cannot. Pad with zeros"
    elif isinstance(op, deploy.Softmax) and result.dtype == torch.int8 and result.shape[op.dim] >= 512:
        return (
            "TFLite Micro and LiteRT's reference kernel abort if no probability of an int8 softmax is above "
            "1/512. Return the logits"
        )
    elif isinstance(op, deploy.IntegerLayer | Binary):
        return _of_ratio(op)
    return None


def _of_ratio(op: Any) -> str | None:
    """An output that was always 0 in calibration has a scale far below its inputs'."""
    is_wide = op.output_grid.dtype == torch.int16
    if isinstance(op, deploy.IntegerLayer):
        step = op.accumulator_scale.max()
        limits = {} if is_wide else {"XNNPACK will refuse the file": 2**8}
    else:
        first, second, is_mul = op.input_grid.scale, op.other_grid.scale, isinstance(op, deploy.Mul)
        step = first * second if is_mul else first.maximum(second)
        limits = {} if is_mul else {"TFLite Micro will abort": 2**14 if is_wide else 2**19}
        limits |= {} if is_wide else {"LiteRT's default kernel can overflow": 2**8}
    ratio = float(step / op.output_grid.scale)
    if failure := next((failure for failure, limit in limits.items() if ratio >= limit), None):
        return f"one step of its input is {ratio:,.0f} of its output's, so {failure}. {_REMEDY}"
    return None
