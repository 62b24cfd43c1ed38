"""`requant` and `dequant` as modules that hold their parameters as buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from qk._buffers import ExactBuffers
from qk._ops.arguments import as_bias, as_scale, as_zero_point
from qk._ops.functions import dequant, requant


class _IntegerOp(ExactBuffers):
    """Calls `_op` on an integer tensor, with the buffers and the options as its other arguments."""

    _op: ClassVar[Callable[..., Tensor]]

    def __init__(self, parameters: dict[str, Any], **options: Any) -> None:
        super().__init__()
        self._options = options
        try:
            for name, value in parameters.items():
                self.register_buffer(name, self._to_buffer(name, value))
            self._check({name: buffer for name, buffer in self._buffers.items() if buffer is not None})
        except RuntimeError as error:
            raise ValueError(str(error)) from None

    def forward(self, x: Tensor) -> Tensor:
        return type(self)._op(x, **self._buffers, **self._options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items() if value is not None)

    def _to_buffer(self, name: str, value: Any) -> Tensor | None:
        op = type(self).__name__
        convert = as_scale if name.endswith("scale") else as_bias if name == "bias" else as_zero_point
        tensor = convert(op, name, value)
        return None if tensor is None else tensor.detach().clone()

    def _check(self, buffers: dict[str, Tensor]) -> None:
        """Has the op check all that it can without an input."""
        axis, blocks = self._options["axis"], self._options.get("block_size")
        if not (axis is None or isinstance(axis, int)) or not (blocks is None or isinstance(blocks, tuple)):
            raise RuntimeError(f"axis must be an int and block_size a sequence, not {axis!r} and {blocks!r}")
        neutral = {name: 1.0 if name.endswith("scale") else None for name in self._buffers}

        def attempt(shape: Sequence[int], device: str, **changes: Any) -> None:
            x = torch.empty(shape, dtype=torch.int8, device=device)
            type(self)._op(x, **{**neutral, **self._options, "axis": None, **changes})

        attempt([0] * (1 if blocks is None else len(blocks)), "cpu")
        if blocks is None:
            for rank in {buffer.dim() for buffer in buffers.values()}:
                shaped = {name: buffer.to("meta") for name, buffer in buffers.items() if buffer.dim() == rank}
                attempt(
                    [max(sizes) for sizes in zip(*(b.shape for b in shaped.values()), strict=True)],
                    "meta",
                    **shaped,
                )

        flat = {name: buffer.flatten().cpu() for name, buffer in buffers.items() if not buffer.is_meta}
        for size in {values.numel() for values in flat.values()}:
            fitting = {name: values for name, values in flat.items() if values.numel() in (1, size)}
            attempt([0, size], "cpu", axis=1, **fitting, **({} if blocks is None else {"block_size": None}))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Copying into a narrower buffer would change the arithmetic, so each takes the saved dtype.
        names = [name for name, buffer in self._buffers.items() if buffer is not None]
        saved = {name: value for name in names if isinstance(value := state_dict.get(prefix + name), Tensor)}
        self._check(saved)
        for name, value in saved.items():
            if value.numel() == getattr(self, name).numel():
                setattr(self, name, getattr(self, name).to(value.dtype))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Requantize(_IntegerOp):
    """`qk.requant` with its arguments fixed. A bad one raises ValueError."""

    _op = requant
    input_scale: Tensor
    input_zero_point: Tensor | None
    output_scale: Tensor
    output_zero_point: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        input_scale: Tensor | float,
        input_zero_point: Tensor | int | None,
        output_scale: Tensor | float,
        output_zero_point: Tensor | int | None,
        *,
        axis: int | None = None,
        bias: Tensor | int | None = None,
        rounding: str | None = None,
        arithmetic: str | None = None,
        target: str | None = None,
        dtype: torch.dtype | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        clamp: bool = True,
        overflow: str | None = None,
    ) -> None:
        super().__init__(
            {
                "input_scale": input_scale,
                "input_zero_point": input_zero_point,
                "output_scale": output_scale,
                "output_zero_point": output_zero_point,
                "bias": bias,
            },
            axis=axis,
            rounding=rounding,
            arithmetic=arithmetic,
            target=target,
            dtype=dtype,
            quant_min=quant_min,
            quant_max=quant_max,
            clamp=clamp,
            overflow=overflow,
        )


class Dequantize(_IntegerOp):
    """`qk.dequant` with its arguments fixed. A bad one raises ValueError."""

    _op = dequant
    scale: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        scale: Tensor | float,
        zero_point: Tensor | int | None = None,
        *,
        axis: int | None = None,
        block_size: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        blocks = tuple(block_size) if isinstance(block_size, Sequence) else block_size
        super().__init__(
            {"scale": scale, "zero_point": zero_point}, axis=axis, block_size=blocks, dtype=dtype
        )
