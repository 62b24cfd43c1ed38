"""What the settings of torch's observers mean: dtype, qscheme, reduce_range, quant_min and quant_max."""

from __future__ import annotations

import numbers
import warnings
from functools import lru_cache
from operator import index
from typing import Any

import torch

from qk._formats import ELEMENT_DTYPES, ELEMENT_TYPES, AffineFormat
from qk._training import Step

PER_TENSOR = (torch.per_tensor_affine, torch.per_tensor_symmetric)
PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)
SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)

_LIMIT = 2**23  # of fake_quant's range: float32 holds every integer up to twice this
_BYTES = (torch.qint8, torch.int8, torch.quint8, torch.uint8)
_UNSIGNED_BYTES = (torch.quint8, torch.uint8)
# The element type behind each dtype that an observer takes.
_ELEMENTS = {
    **dict.fromkeys((torch.qint8, torch.int8), ELEMENT_TYPES[torch.int8]),
    **dict.fromkeys(_UNSIGNED_BYTES, ELEMENT_TYPES[torch.uint8]),
    torch.quint4x2: ELEMENT_TYPES[ELEMENT_DTYPES["uint4"]],
    **{dtype: ELEMENT_TYPES[dtype] for dtype in (torch.int16, torch.uint16)},
    **dict.fromkeys((torch.qint32, torch.int32), ELEMENT_TYPES[torch.int32]),
}
# An observer's bounds are plain attributes, which a script may set beyond its dtype.
ANY_INTEGERS = ELEMENT_TYPES[torch.int32]


def is_custom(quant_min: int | None, quant_max: int | None) -> bool:
    if (quant_min is None) != (quant_max is None):
        warnings.warn("qk: as in torch, quant_min or quant_max has no effect without the other", stacklevel=4)
    return quant_min is not None and quant_max is not None


def integer_range(
    dtype: torch.dtype, quant_min: int | None, quant_max: int | None, reduce_range: bool
) -> tuple[int, int]:
    """`reduce_range` gives up a bit: of a range that is given, or else of an 8-bit dtype's."""
    if dtype not in _ELEMENTS:
        raise ValueError(f"dtype is {dtype}, but must be one of {', '.join(map(str, _ELEMENTS))}")
    lowest, highest = _ELEMENTS[dtype].lowest, _ELEMENTS[dtype].highest
    if not is_custom(quant_min, quant_max):
        quant_min, quant_max = lowest, highest
        if reduce_range and dtype not in _BYTES:
            warnings.warn(f"qk: as in torch, reduce_range has no effect on {dtype}'s own range", stacklevel=3)
            reduce_range = False
    if not (isinstance(quant_min, numbers.Integral) and isinstance(quant_max, numbers.Integral)):
        raise ValueError(f"quant_min and quant_max are {quant_min!r} and {quant_max!r}, but must be ints")
    low, high = int(quant_min), int(quant_max)
    if not lowest <= low <= 0 <= high <= highest:
        raise ValueError(
            f"quant_min and quant_max are {low} and {high}, but must enclose 0 and lie in "
            f"[{lowest}, {highest}], the range of {dtype}"
        )
    if reduce_range:
        low, high = low // 2, high // 2
    if low == high:
        raise ValueError(f"quant_min and quant_max both come to {low}, but must differ")
    return low, high


def check_simulable(observer: Any) -> None:
    """Refuses an observer, ours or not, whose settings the kernels cannot follow."""
    for name in ("dtype", "qscheme", "quant_min", "quant_max", "calculate_qparams"):
        if getattr(observer, name, None) is None:
            raise ValueError(f"the observer, a {type(observer).__name__}, has no {name}")
    if observer.qscheme not in (*PER_TENSOR, *PER_CHANNEL):
        raise ValueError(
            f"qscheme is {observer.qscheme}, but must be affine or symmetric, per tensor or per channel: "
            "qk's zero points are integers"
        )
    if observer.dtype.is_floating_point:
        raise ValueError(f"dtype is {observer.dtype}, but must be an integer one")
    if max(-observer.quant_min, observer.quant_max) > _LIMIT:
        raise ValueError(
            f"the range is [{observer.quant_min}, {observer.quant_max}], but must lie within ±2^23, "
            "where float32 rounds exactly"
        )
    if not 0 <= (constant := getattr(observer, "averaging_constant", 0)) <= 1:
        raise ValueError(f"averaging_constant is {constant}, but must be in [0, 1]")


def _make_step(low: int, high: int, zero_point: int | None, axis: int | None, constant: float | None) -> Step:
    format = AffineFormat(ANY_INTEGERS, low, high, zero_point, axis)
    return Step(format, "extremes" if constant is None else "average", constant or 0.0)


_known_step = lru_cache(maxsize=1024)(_make_step)


def step_of(observer: Any, *, eager: bool = False) -> Step:
    """For a min/max observer. It is read at each call, as scripts change these attributes in training.

    An `eager` call reuses an equal step. torch.compile would warn of the cache.
    """
    qscheme, constant = observer.qscheme, observer.__dict__.get("averaging_constant")
    return (_known_step if eager else _make_step)(
        index(observer.quant_min),
        index(observer.quant_max),
        symmetric_zero_point(observer) if qscheme in SYMMETRIC else None,
        observer.ch_axis if qscheme in PER_CHANNEL else None,
        None if constant is None else float(constant),
    )


def symmetric_zero_point(observer: Any) -> int:
    if observer.dtype in _UNSIGNED_BYTES:
        custom = getattr(observer, "has_customized_qrange", True)
        return int(observer.quant_min + observer.quant_max) // 2 if custom else 128
    return 2**15 if observer.dtype == torch.uint16 else 0
