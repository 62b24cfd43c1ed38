"""Makes the ops' kernels from a Python back end's one function, `run(call, outputs)`.

This does for Python what csrc/torch/ops.cpp does for the native back ends: check, lay out, allocate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qk._ops.cuda_graphs import check_replayable, is_being_captured
from qk._ops.plan import Call, plan, view
from qk._ops.results import empty_mask
from qk._ops.table import OPS, Op


@dataclass(frozen=True)
class Outputs:
    """What a back end is to fill. `call.inputs`, `result` and the mask's bits have one order in memory."""

    result: Tensor | None
    mask: Tensor | None = None  # set where the result was in range; spare bits are 0
    codes: Tensor | None = None  # of fake_quant's result, flat
    has_code: Tensor | None = None  # a mask that comes with them
    sums: Sequence[Tensor] = ()  # the parameters' gradients, each with its parameter's strides
    keep_other_half: bool = False  # of cast_deq's blocks; otherwise it is zeroed
    scale: Tensor | None = None  # block_quant's
    offset: Tensor | None = None


Run = Callable[[Call, Outputs], None]


def as_bytes(tensor: Tensor) -> Tensor:
    """A float8 tensor as its codes, and any other as it is."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    return all(
        size == 1 or own == other
        for size, own, other in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    return (
        tensor
        if _has_strides(tensor, strides)
        else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    )


def _laid_out(call: Call) -> Call:
    strides = call.arguments.get("strides") or call.job.layout(view(call.inputs[0]))[2]
    copies = {id(tensor): _with_strides(tensor, strides) for tensor in call.inputs}
    return replace(
        call, arguments={name: copies.get(id(value), value) for name, value in call.arguments.items()}
    )


def _launch(run: Run, call: Call, outputs: Outputs) -> None:
    if call.job.size == 0:
        return
    if is_being_captured(call.inputs[0]):
        check_replayable(call)
    call = _laid_out(call)
    if call.job.overflow == "raise":  # a first pass, so that an overflow leaves the output untouched
        x = call.inputs[0]
        mask = empty_mask(x)
        run(call, Outputs(None, mask))
        mask = mask.cpu()
        call.job.expect_no_overflow(view(x), view(mask))
    run(call, outputs)


def _allocating(run: Run, op: Op, *args: Any, **kwargs: Any) -> Any:
    call = plan(op, op.bind(args, kwargs))
    results = op.allocate(call.arguments)
    if call.job.kernel == "lsq":
        # A back end writes each sum that has a term.
        given = zip(results[1:], call.parameters, strict=True)
        sums = [own if call.job.size and parameter is not None else own.zero_() for own, parameter in given]
        dense = {
            name: _with_strides(call.arguments[name], like.stride())
            for name, like in zip(("scale", "zero_point"), sums, strict=True)
            if call.arguments[name] is not None
        }
        _launch(run, plan(op, {**call.arguments, **dense}), Outputs(results[0], sums=sums))
    elif call.job.kernel == "fold_gradients":
        _launch(run, call, Outputs(results[0], sums=results[1:]))
    elif call.job.kernel == "block_quant":
        codes, scale, offset = results
        _launch(run, call, Outputs(codes, scale=scale, offset=offset if offset.numel() else None))
    elif isinstance(results, tuple):
        result, mask, *codes = results
        _launch(run, call, Outputs(result, mask if mask.numel() else None, *codes))
    else:
        _launch(run, call, Outputs(results))
    return results


def _into(run: Run, op: Op, out: Tensor, *args: Any, **kwargs: Any) -> None:
    call = plan(op, op.bind(args, kwargs))
    inputs = [view(tensor) for tensor in (*call.inputs, *call.parameters) if tensor is not None]
    call.job.expect_out(op.name, view(out), inputs)
    result = _with_strides(out, call.job.layout(view(call.inputs[0]))[1])
    _launch(run, call, Outputs(result, keep_other_half=True))
    if result is not out:
        out.copy_(result)


def kernels(run: Run) -> dict[str, Callable[..., Any]]:
    """A kernel for each overload of each op."""
    return {
        **{op.name: partial(_allocating, run, op) for op in OPS.values()},
        **{op.out_name: partial(_into, run, op) for op in OPS.values() if op.out_name},
    }
