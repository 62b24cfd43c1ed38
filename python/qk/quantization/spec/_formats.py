"""The quantizer for a spec that a block format's ops round to.

That is one with a `format`, whose blocks find their scales in each call. Or it is one with a float dtype or
the minval formulation, which observes a range as any other does, and then hands that to the op.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qk._block_formats import Format
from qk._ops.block_functions import block_quant, tensor_scale
from qk._training import Rule, Stages, State, Step
from qk._training.formats import round_and_note, rounded
from qk._training.module import is_plain_call
from qk._training.sharded import Shards, is_dtensor
from qk._training.state import expect_floats
from qk.quantization.spec._coverage import Interval, span
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase


class _RangeRule(Rule):
    """Hands the rounder the range itself, in place of a scale and a zero point."""

    def observe(self, module: Any, x: Tensor, step: Step, state: State) -> tuple[Tensor, Tensor]:
        super().observe(module, x, step, state)
        return state.min_val, state.max_val


def _round_in_range(module: Any, x: Tensor, step: Step, low: Tensor, high: Tensor, on: Tensor) -> Tensor:
    return module._round(step.activate(x), on, low, high)  # type: ignore[no-any-return]


class FormatQuantizer(FakeQuantizeImplBase):
    """Its `scale` and `zero_point` are not used. `qparams_for` gives the scales and offsets that are."""

    def __init__(self, *args: Any, _axes: tuple[int | None, int | None], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._stages.fused:
            raise ValueError(
                f"cannot quantize {self.name!r}: {self.spec} takes no plug-in, and no range but minmax"
            )
        format = self.spec._block_format()
        assert format is not None
        self._format = format
        self._axes, self._observes = _axes, self.spec._own("format") is None
        rule = _RangeRule(self.is_dynamic) if self._observes else Rule(dynamic=True)
        self._stages = Stages(None, rule, _round_in_range)

    def format_for(self, x: Tensor) -> Format:
        """With its block laid along x's dimensions."""
        return replace(self._format, block=self._block(x))

    def qparams_for(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _, scale, offset = block_quant(x, self.format_for(x), **self._range_for(x))
        return scale.float(), torch.zeros_like(scale.float()) if offset is None else offset

    def _unclipped(self) -> Interval | None:
        return None if self.is_dynamic else span(self.min_val, self.max_val)

    def _range_for(self, x: Tensor) -> dict[str, Any]:
        """The ops' arguments for the range that x would get with the observer off."""
        if not self._observes:
            return {}
        low, high = super().qparams_for(x) if self.is_dynamic else (self.min_val, self.max_val)
        return {"min_val": low, "max_val": high}

    def _block(self, x: Tensor) -> tuple[int, ...] | None:
        rank, (channel, reduction), block = x.dim(), self._axes, self._format.block
        if self._observes:
            axis, block = self.layout(rank)
            block = block if axis is None else tuple(1 if dim == axis else -1 for dim in range(rank))
        elif block is not None and len(block) <= 2 and reduction is not None and rank >= 2:
            # A format is written for a weight of (out, in), and for an activation with its features last.
            (outer, inner), sizes = (1, *block)[-2:], [1] * rank
            if self.is_weight and channel is not None:
                # A row of a convolution's weight is a whole filter.
                sizes = [-1 if inner == -1 and dim > max(channel, reduction) else 1 for dim in range(rank)]
                sizes[channel] = outer
            if self.is_weight or outer == 1:
                sizes[reduction] = inner
                block = tuple(sizes)
        if any(size % side for size, side in zip(reversed(x.shape), reversed(block or ()), strict=False)):
            raise ValueError(
                f"{self._label()} has blocks of {list(block or ())}, which do not divide the shape "
                f"{list(x.shape)}. Give that layer another spec, or leave it float"
            )
        return block

    def _run(
        self,
        x: Tensor,
        relu: bool = False,
        observing: bool = True,
        clamp: tuple[float, float] | None = None,
        owns_x: bool = False,
        is_saved: bool = True,
    ) -> Tensor:
        if self._observes:
            return super()._run(x, relu, observing, clamp, owns_x, is_saved)
        expect_floats(self, x)
        x = x if clamp is None else torch.nn.functional.hardtanh(x, *clamp)
        x, on = (
            x.relu() if relu else x,
            self.fake_quant_enabled if is_plain_call() else self._qparams_in_use()[2],
        )
        return self._round_dtensor(x, on) if is_dtensor(x) else self._round(x, on)

    def _round_dtensor(self, x: Tensor, on: Tensor) -> Tensor:
        step, g = self._step, None
        shards = Shards(self._label(), on, x, block := self._whole_block(x))
        if self._format.tensor_scale:  # that of one block which has the whole tensor's extremes
            low, high = Shards(self._label(), on, x, (-1,) * x.dim()).extremes(step, everyones=True)
            peak = torch.maximum(-low, high).to(x.dtype).expand([max(side, 1) for side in block])
            g = tensor_scale(peak, self._name_for(block))
        ends = shards.extremes(step, everyones=False) if shards.is_crossed else ()
        return shards.around(rounded(self._name_for(shards.block), shards.local, on, *ends, g=g))

    def _whole_block(self, x: Tensor) -> tuple[int, ...]:
        """With a side for each of x's dimensions."""
        block = self._block(x)
        return (-1,) * x.dim() if block is None else (1,) * (x.dim() - len(block)) + block

    def _takes_shards(self) -> bool:
        return True

    def _round_shard(
        self, shards: Shards, step: Step, scale: Tensor, zero_point: Tensor, on: Tensor
    ) -> Tensor:
        """Its rule gives a range in the place of those two."""
        return rounded(self._name_for(shards.block), step.activate(shards.local), on, scale, zero_point)

    def _name_for(self, block: tuple[int, ...] | None) -> str:
        return f"{self._format.name},block={'x'.join(map(str, block or ['none']))}"

    def _round(self, x: Tensor, on: Tensor, *ends: Tensor) -> Tensor:
        name = self._name_for(self._block(x))
        if self._is_rounded_again():
            # To the compiler, a checkpoint is a request to save only its inputs.
            return checkpoint(rounded, name, x, on, *ends, use_reentrant=False)  # type: ignore[no-any-return]
        return round_and_note(self, name, x, on, *ends)
