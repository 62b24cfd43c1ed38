"""Block formats, as values. docs/reference/formats.md defines their fields.

csrc/plan/format.h has the one table of the named ones, and the planner says which combinations are valid.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch

from qk._formats import ELEMENT_DTYPES, ELEMENT_TYPES, FLOAT_DTYPES, FLOAT_TYPES, ElementType, FloatType
from qk._ops.native import _C

_SCALE_DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "e8m0": torch.float8_e8m0fnu,
    "e4m3": torch.float8_e4m3fn,
}


@dataclass(frozen=True)
class Format:
    """How a block of numbers finds its own scale, and how it is then rounded.

    `qk.FORMATS` has the usual ones, and `dataclasses.replace` changes a field. A combination that means
    nothing raises ValueError.

    Args:
        element: "int2" to "int8", "uint2" to "uint8", "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1".
        block: Its size along the input's last dimensions, where -1 is a whole one. None is the whole tensor.
        rule: "absmax", "signed_max", "range", "range_0", "pow2_floor", "pow2_ceil", "pow2_even" or
            "pow2_rceil".
        storage: The scale's type: "float32", "input", "float16", "e8m0" or "e4m3".
        offset: "none", "zero_point", "min" or "mid".
        arithmetic: "divide", "reciprocal", "reciprocal_input" or "ggml".
        rounding: Any of the ops' six modes, "half_down" or "add_half".
        gradient: "masked" stops it where a value was clamped, and "plain" does not.
        divisor: What the rule divides by, in place of the element's default.
        min_scale: The least scale. "normal" is the least normal number of the scale's type.
        tensor_scale: "multiplier" or "divisor", for a second scale that the whole tensor shares.
        narrow_range: Leave out a signed integer's lowest code, so that int8 ends at -127.
    """

    element: str
    block: tuple[int, ...] | None = (1, 32)
    rule: str = "absmax"
    storage: str = "float32"
    offset: str = "none"
    arithmetic: str = "divide"
    rounding: str = "half_even"
    gradient: str = "masked"
    divisor: float | None = None
    min_scale: float | Literal["normal"] | None = None
    tensor_scale: str | None = None
    narrow_range: bool = False

    if TYPE_CHECKING:
        _spelling: ClassVar[str]  # each instance has its own, which is no field

    def __post_init__(self) -> None:
        changed = []
        for field in fields(self):
            value = _tidied(field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if field.name != "element" and value != field.default:
                changed.append(f"{field.name}={_spelled(value)}")
        spelling = ",".join([self.element, *changed])
        object.__setattr__(self, "_spelling", spelling)
        if not torch.compiler.is_compiling():  # there, the op checks it
            try:  # spelled so that no element is taken for a preset
                _C.parse_format(f"int8,element={spelling}", "Format")
            except RuntimeError as error:
                raise ValueError(str(error)) from None

    @property
    def name(self) -> str:
        """What `torch.ops.qk` takes for it: its key in `qk.FORMATS`, or else its fields."""
        return _NAMES.get(self._spelling, self._spelling)

    @property
    def bits(self) -> int:
        """Of one code."""
        return self._type.bits

    @property
    def _type(self) -> ElementType | FloatType:
        return FLOAT_TYPES.get(self.element) or ELEMENT_TYPES[ELEMENT_DTYPES[self.element]]

    def _dtypes(self, of_input: torch.dtype) -> tuple[torch.dtype, torch.dtype, torch.dtype | None]:
        """Of the codes, the scales and the offsets."""
        codes, scale = self._type.storage, _SCALE_DTYPES.get(self.storage, of_input)
        return codes, scale, {"none": None, "zero_point": codes}.get(self.offset, scale)

    def _block_size(self, rank: int) -> tuple[int, ...]:
        """With a size for each of the input's dimensions."""
        padded = (-1,) * rank if self.block is None else (1,) * rank + self.block
        return padded[len(padded) - rank :]

    def _counts(self, shape: Sequence[int]) -> list[int]:
        """How many blocks lie along each dimension."""
        sizes = zip(shape, self._block_size(len(shape)), strict=True)
        return [torch.sym_min(size, 1) if block == -1 else size // block for size, block in sizes]


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _tidied(field: str, value: Any) -> Any:
    """In the one form that a Format holds, so that equal formats compare equal."""
    is_word = isinstance(value, str) and value.isidentifier()
    word = value.lower() if is_word else None
    if field in ("block", "divisor", "min_scale", "tensor_scale", "offset") and (
        value is None or word == "none"
    ):
        return "none" if field == "offset" else None
    if field == "block":
        if isinstance(value, list | tuple) and value and all(_is_a(size, numbers.Integral) for size in value):
            return tuple(int(size) for size in value)
        expected = "a tuple of sizes, such as (1, 32), or None for the whole tensor"
    elif field in ("divisor", "min_scale"):
        if _is_a(value, numbers.Real):
            return float(value)
        if field == "min_scale" and word == "normal":
            return word
        expected = "a number or None"
    elif field == "narrow_range":
        if isinstance(value, bool) or word in ("true", "false"):
            return word == "true" if is_word else value
        expected = "True or False"
    elif field == "element" and isinstance(value, torch.dtype):
        return FLOAT_DTYPES[value].name if value in FLOAT_DTYPES else str(value).removeprefix("torch.")
    elif is_word:
        return word
    else:
        expected = "a name"
    raise ValueError(f"qk.Format: {field} is {value!r}, but must be {expected}")


def _spelled(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()


@lru_cache(maxsize=1024)
def format_named(name: str, caller: str = "Format") -> Format:
    """Raises RuntimeError, as an op would."""
    text: dict[str, Any] = _C.parse_format(name, caller)
    text["block"] = (text["block"] != "none" and tuple(map(int, text["block"].split("x")))) or None
    for field in ("divisor", "min_scale"):
        text[field] = text[field] if text[field].isalpha() else float(text[field])
    return Format(**text)


FORMATS: Mapping[str, Format] = MappingProxyType({name: format_named(name) for name in _C.FORMATS})
_NAMES: dict[str, str] = {format._spelling: name for name, format in FORMATS.items()}
