"""The Triton back end.

The formulas (requant, quant, training, blocks, ascend) know nothing of shapes. `elementwise` runs them over
any granularity. The few ops that do not fit it (cast_deq, the gradients, the observer, a format's scan and
packing) have kernels of their own, made from the same parts.
"""

from __future__ import annotations

from qk._ops.backends.kernels import Outputs
from qk._ops.plan import Call

from .ascend import ADD_DEQ_RELU, CAST_HALF, run_cast_deq
from .block_ops import encode_blocks, find_tensor_scale, restore_blocks, round_blocks
from .elementwise import run_formula
from .fold import run_fold_gradients
from .formula import Options, options_of
from .lsq import run_lsq
from .nest import nest_of
from .observe_groups import observe_groups
from .observe_rows import has_rows, observe_rows
from .packing import run_packing
from .parameters import like_scale
from .quant import DEQUANT, QUANT, bounds_and_gate
from .requant import REQUANT
from .straight_through import run_straight_through
from .training import DECODE, form_of_fake_quant

__all__ = ["run"]


def _fake_quant(call: Call, outputs: Outputs, options: Options) -> None:
    gains = [] if (gain := call.arguments.get("gain")) is None else [like_scale(call, gain)]
    run_formula(call, outputs, form_of_fake_quant(call, outputs), options, *bounds_and_gate(call), *gains)


def _observe(call: Call, outputs: Outputs, options: Options) -> None:
    nest = nest_of(call)
    if has_rows(nest):
        return observe_rows(call, nest, outputs, options)
    observe_groups(call, nest, options)
    if outputs.result is not None:
        _fake_quant(call, outputs, options)


def run(call: Call, outputs: Outputs) -> None:
    """Fills the outputs, on the current stream of their device, without waiting for it."""
    options, bounds = options_of(call), (call.job.quant_min, call.job.quant_max)
    match call.job.kernel:
        case "requant":
            run_formula(call, outputs, REQUANT, options, *bounds)
        case "quant":
            run_formula(call, outputs, QUANT, options, *bounds)
        case "dequant":
            run_formula(call, outputs, DEQUANT, options)
        case "fake_quant":
            _fake_quant(call, outputs, options)
        case "decode":
            run_formula(call, outputs, DECODE, options, call.job.quant_min)
        case "observe":
            _observe(call, outputs, options)
        case "straight_through":
            run_straight_through(call, outputs)
        case "lsq":
            run_lsq(call, outputs, options)
        case "fold_gradients":
            run_fold_gradients(call, outputs)
        case "cast_deq":
            run_cast_deq(call, outputs)
        case "cast_half" | "add_deq_relu":
            half_scale = call.job.constants[0]
            assert half_scale is not None
            run_formula(
                call,
                outputs,
                CAST_HALF if call.job.kernel == "cast_half" else ADD_DEQ_RELU,
                options,
                half_scale,
            )
        case "tensor_scale" if outputs.result is not None:
            find_tensor_scale(call, outputs.result)
        case "block_fake_quant":
            round_blocks(call, outputs)
        case "block_quant":
            encode_blocks(call, outputs)
        case "block_dequant":
            restore_blocks(call, outputs)
        case "pack" | "unpack":
            run_packing(call, outputs)
        case _:
            raise NotImplementedError(f"qk.{call.op.name} has no Triton kernel")
