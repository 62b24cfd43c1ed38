"""Finds the tensors that hold an attention mask's huge values, which would ruin a range.

A mask is followed from the op that fills in those values, so it is found even if the example masks nothing.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from qk._capture.aten import REARRANGING, canonical

_HUGE = -1e4  # the mildest in use, which float16 can hold

_FILLING = {"where", "masked_fill", "fill", "full", "full_like", "new_full", "tensor", "scalar_tensor", "mul"}
_CARRYING = {
    *(REARRANGING | _FILLING),
    *("add", "sub", "div", "triu", "tril", "cat", "maximum", "getitem", "slice", "select", "narrow"),
    *("to", "_to_copy", "type_as", "float", "lift_fresh_copy"),
}


def is_mask(x: object) -> bool:
    """For a tensor that is given, and not computed."""
    if not (type(x) is Tensor and x.is_floating_point() and not (x.is_meta or x.is_sparse or x.is_nested)):
        return False
    huge = x <= _HUGE
    return bool(huge.any() and (huge | (x == 0)).all())


def gives_mask(function: str, arguments: Iterable[object], takes_mask: bool) -> bool:
    op = canonical(function).replace("rmul", "mul")
    fills = op in _FILLING and any(type(each) in (int, float) and each <= _HUGE for each in arguments)  # type: ignore[operator]
    return fills or (takes_mask and op in _CARRYING)
