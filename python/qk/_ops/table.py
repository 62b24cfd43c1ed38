"""The one list of the ops in Python. Their fakes, gradients and Python kernels are registered from it.

An op's arguments, with their defaults and checks, come from csrc/plan/arguments.h.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

from qk._ops import results
from qk._ops.native import _C
from qk._ops.results import Arguments

STATE = ("min_val", "max_val", "scale", "zero_point")

_AFFINE = ("scale", "zero_point")
_OFFSETS = ("input_zero_point", "output_zero_point", "bias")
_SCALES = ("input_scale", "output_scale", *_OFFSETS)


class Op:
    """One overload of `torch.ops.qk`.

    Args:
        allocate: Gives its uninitialised results.
        parameters: The arguments that its formula takes for each element, in the order of the job's.
        inputs: The tensors that have an entry for each element.
        autograd: "none" skips autograd's fallback and its cost. "warn" keeps it, to warn anyone who expects a
            gradient. "in_place" has no gradient, and marks the state as changed.
    """

    def __init__(
        self,
        name: str,
        allocate: Callable[[Arguments], Any],
        parameters: tuple[str, ...] = (),
        inputs: tuple[str, ...] = ("x",),
        autograd: Literal["none", "warn", "in_place", "fake_quant", "block_fake_quant"] = "none",
    ) -> None:
        self.name, self.allocate, self.autograd = name, allocate, autograd
        self.parameters, self.inputs = parameters, inputs
        self.make_job, defaults, has_out = _C.OPS[name]
        # Interned, so that a wrapper can tell a default by its identity.
        self.defaults = {key: sys.intern(v) if isinstance(v, str) else v for key, v in defaults.items()}
        self.overload = _overload(name)
        self.out_name = f"_{name}_out" if has_out else None  # its twin, which takes the tensor to fill first
        self.out_overload: Any = self.out_name and _overload(self.out_name)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Every argument by name, in the schema's order. The dispatcher leaves out those at their default."""
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}


def _overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.qk, packet), overload or "default")


OPS = {
    op.name: op
    for op in (
        Op("requant", results.codes, _SCALES),
        Op("requant.scalar", results.codes, _SCALES),
        Op("requant_fixed", results.codes, ("multiplier", "shift", *_OFFSETS)),
        Op("quant", results.codes, _AFFINE),
        Op("dequant", results.floats, _AFFINE, autograd="warn"),
        Op("fake_quant", results.rounded, _AFFINE, autograd="fake_quant"),
        Op("gated_fake_quant", results.rounded, _AFFINE, autograd="fake_quant"),
        Op("_fake_quant_with_mask", results.rounded_and_mask, _AFFINE),
        Op("_decode", results.floats, _AFFINE),
        Op("_straight_through", results.gradient, inputs=("grad",)),
        Op("_lsq", results.gradient_and_sums, _AFFINE, inputs=("x", "grad")),
        Op("_fold_gradients", results.fold_gradients, inputs=("grad", "weight")),
        Op("observe", lambda a: None, _AFFINE, autograd="in_place"),
        Op("_observe_fake_quant", results.rounded_and_mask, _AFFINE),
        Op("_observe_with_codes", results.rounded_with_codes, _AFFINE),
        Op("cast_deq", results.deq_bytes),
        Op("cast_half", lambda a: results.like(a["x"], torch.float16)),
        Op("add_deq_relu", lambda a: results.like(a["a"], torch.float16), inputs=("a", "b")),
        # An empty tensor's stays 1, since no kernel runs.
        Op("tensor_scale", lambda a: a["x"].new_ones((), dtype=torch.float32)),
        Op("block_quant", results.block_codes),
        Op("block_fake_quant", results.rounded, autograd="block_fake_quant"),
        Op("_block_fake_quant_with_mask", results.rounded_and_mask),
        Op("block_dequant", results.block_floats, inputs=("codes",), autograd="warn"),
        Op("pack", results.packed, inputs=("codes",)),
        Op("unpack", results.unpacked, inputs=("packed",)),
    )
}

# By default Inductor gives each custom op a copy of its input, with the strides that eager code would have.
# This op has no result that depends on them, so it can share the buffer of the `fake_quant` after it.
OPS["observe"].overload.tags.append(torch.Tag.flexible_layout)
