"""Writes an integer program as a .tflite file, for LiteRT and TFLite Micro."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from qk._files import replacing
from qk._text import first_few
from qk._torch import pytree
from qk.deploy.extras import require
from qk.deploy.program import IntegerProgram
from qk.deploy.simulator import simulate


@torch.no_grad()
def write(
    program: IntegerProgram,
    example: tuple[Any, ...],
    path: str | os.PathLike[str],
    batch_size: int,
    float_io: bool,
) -> None:
    require("ai_edge_litert", "export_tflite")
    from qk.deploy.export.tflite.program import convert

    if type(batch_size) is not int or batch_size < 1:
        raise ValueError(f"batch_size is {batch_size!r}, but must be a positive integer")
    if program.float_ops:
        ops = first_few([f"{name} ({reason})" for name, reason in program.float_ops.items()])
        raise ValueError(
            f"export_tflite writes only integer ops, but these run in float: {ops}. Prepare the model with "
            "QuantizerConfig.presets.litert(), and replace any op that is still listed, or move it out of "
            "the model"
        )
    example = _with_batch(example, batch_size)
    simulate(program)(*example)  # it refuses a size that the model cannot take
    data = convert(program, [x for x in pytree.tree_leaves(example) if isinstance(x, Tensor)], float_io)
    with replacing(path) as new:
        new.write_bytes(data)


def _with_batch(example: tuple[Any, ...], size: int) -> tuple[Any, ...]:
    """The batch is the first tensor's first dimension, and that of any other with the same size."""
    sizes = [x.shape[:1] for x in pytree.tree_leaves(example) if isinstance(x, Tensor) and x.dim() > 1]

    def resized(x: Tensor) -> Tensor:
        return x.new_zeros(size, *x.shape[1:]) if sizes and x.shape[:1] == sizes[0] else x

    return tuple(pytree.tree_map_only(Tensor, resized, example))
