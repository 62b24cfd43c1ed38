"""Which elements of a tensor share a scale and zero point."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import TypeAdapter, field_validator, model_serializer, model_validator

from qk._text import look_up
from qk.quantization._settings import Integer, Value, key_error


class Layout(NamedTuple):
    """A granularity as the ops take it."""

    axis: int | None = None
    block_size: tuple[int, ...] | None = None

    def suits_outputs_first(self) -> bool:
        """Whether these are the usual groups of a weight that is stored as (out, in)."""
        blocks = self.block_size
        return self.axis == 0 or (blocks is not None and blocks[0] == 1 and blocks[1] != 1)


class QuantizationGranularity(Value):
    """The base of the four granularities."""

    _TYPE: ClassVar[str]
    _UNSUPPORTED: ClassVar = {"axis": None}

    def _placed(self, channel_axis: int | None, reduction_axis: int | None) -> QuantizationGranularity:
        """With an omitted axis filled in from the op's."""
        return self

    def _layout(self, rank: int, is_weight: bool) -> Layout:
        """It is a ValueError if a tensor with this many dimensions cannot be split so."""
        return Layout()

    def _outline(self) -> Layout:
        """The kind of layout, for when no rank is known."""
        in_blocks = isinstance(self, PerBlockGranularity | PerTokenGranularity)
        return Layout(block_size=()) if in_blocks else Layout(getattr(self, "axis", None))

    def _fits(self, rank: int) -> bool:
        try:
            return bool(self._placed(0, 0)._layout(rank, True))
        except ValueError:
            return False

    def _splits_batch(self) -> bool:
        """Whether an activation's groups belong to one batch, and mean nothing for the next."""
        return False

    @model_serializer
    def _to_dict(self) -> dict[str, Any]:
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in self}
        return {"type": self._TYPE} | {name: value for name, value in fields.items() if value is not None}

    def __str__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in self if value is not None)
        return f"{self._TYPE}({fields})" if fields else self._TYPE


class PerTensorGranularity(QuantizationGranularity):
    """One scale for the whole tensor."""

    _TYPE = "per_tensor"


class PerChannelGranularity(QuantizationGranularity):
    """One scale for each index along `axis`, which defaults to the op's output channels."""

    _TYPE = "per_channel"

    axis: Integer | None = None

    def _placed(self, channel_axis: int | None, reduction_axis: int | None) -> QuantizationGranularity:
        return _with_axis(self, channel_axis) if self.axis is None else self

    def _layout(self, rank: int, is_weight: bool) -> Layout:
        return Layout(axis=_axis_within(self.axis, rank))


class PerBlockGranularity(QuantizationGranularity):
    """One scale for each block. The last block along a dimension may be short.

    Args:
        axis: The dimension to cut; by default the one that the op sums over.
        block_size: The length of a block along `axis`. It is one element wide in the other dimensions, but
            holds the whole of a convolution's kernel. Or, with no axis, a size for every dimension, where
            -1 is all of it.
    """

    _TYPE = "per_block"

    axis: Integer | None = None
    block_size: int | tuple[int, ...]

    @field_validator("block_size", mode="before")
    @classmethod
    def _read_block_size(cls, value: Any) -> int | tuple[int, ...]:
        if isinstance(value, list | tuple):
            sizes = tuple(_INTEGER.validate_python(size) for size in value)
            if sizes and all(size in _SIZES or size == -1 for size in sizes):
                return sizes
        elif (size := _INTEGER.validate_python(value)) in _SIZES:
            return size
        raise ValueError(f"expected a positive size, or a list of positive sizes and -1, not {value!r}")

    @model_validator(mode="after")
    def _check_axis(self) -> PerBlockGranularity:
        if self.axis is not None and isinstance(self.block_size, tuple):
            raise key_error("axis", "a block_size with a size for every dimension takes no axis")
        return self

    def _placed(self, channel_axis: int | None, reduction_axis: int | None) -> QuantizationGranularity:
        omitted = self.axis is None and isinstance(self.block_size, int)
        return _with_axis(self, reduction_axis) if omitted else self

    def _layout(self, rank: int, is_weight: bool) -> Layout:
        if isinstance(self.block_size, int):
            sizes = [-1 if is_weight and dim >= 2 else 1 for dim in range(rank)]
            sizes[_axis_within(self.axis, rank)] = self.block_size
            return Layout(block_size=tuple(sizes))
        if len(self.block_size) != rank:
            raise ValueError(f"block_size is {self.block_size}, but the tensor has {rank} dimensions")
        return Layout(block_size=self.block_size)

    def _splits_batch(self) -> bool:
        return isinstance(self.block_size, int) or self.block_size[0] != -1


class PerTokenGranularity(QuantizationGranularity):
    """One scale for each vector along the last dimension."""

    _TYPE = "per_token"

    def _layout(self, rank: int, is_weight: bool) -> Layout:
        return Layout(block_size=(1,) * (rank - 1) + (-1,)) if rank else Layout()

    def _splits_batch(self) -> bool:
        return True


_INTEGER: TypeAdapter[int] = TypeAdapter(Integer)
_SIZES = range(1, 2**63)
_TYPES = {kind._TYPE: kind for kind in QuantizationGranularity.__subclasses__()}


def _read_granularity(value: Any) -> QuantizationGranularity:
    """From itself, `{"type": "per_channel", "axis": 0}`, or a type's name alone."""
    if isinstance(value, QuantizationGranularity) and type(value) is not QuantizationGranularity:
        return value
    fields = dict(value) if isinstance(value, Mapping) else {"type": value}
    if "type" not in fields:
        raise ValueError(f"the key 'type' is missing from {list(fields)}; it is one of {', '.join(_TYPES)}")
    try:
        kind = look_up("granularity", fields.pop("type"), _TYPES)
    except ValueError as error:
        raise key_error("type", str(error)) from None
    return kind.model_validate(fields)


def _with_axis(granularity: QuantizationGranularity, axis: int | None) -> QuantizationGranularity:
    if axis is None:
        raise ValueError(f"{granularity} needs an axis, since this tensor has no natural one")
    return granularity.model_copy(update={"axis": axis})


def _axis_within(axis: int | None, rank: int) -> int:
    if axis is None or not -rank <= axis < rank:
        raise ValueError(f"axis is {axis}, but the tensor has {rank} dimensions")
    return axis % rank
