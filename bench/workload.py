"""An op's data for one row, and qk's call on it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import qk
from contest import FLOOR, Contender, Contest
from floor import bare_loop
from rows import Layout, M, Row

SCALE, RATIO, ZERO_POINT = 0.02, 1e-3, 3
_ONE = torch.tensor(1.0)


def normal(layout: Layout, device: str = "cpu") -> Tensor:
    """Drawing 64M numbers takes longer than timing them, so a large tensor repeats an odd stretch."""
    size = torch.Size(layout.shape).numel()
    x = torch.randn(min(size, 2 * M + 1), device=device)
    x = (x if len(x) == size else x.repeat(size // len(x) + 1)[:size]).view(layout.shape)
    return x.contiguous(memory_format=torch.channels_last) if layout.channels_last else x


class Workload:
    """int8 on the integer side. For `requant`, `scale` is the ratio, and the zero point is the output's."""

    def __init__(self, row: Row, device: str = "cpu", **options: Any) -> None:
        self.row, self.layout, self._options = row, row.layout, options
        floats = normal(row.layout, device)
        if row.op == "requant":
            self.x = floats.mul_(30 / RATIO).int()
        else:
            self.x = floats.mul_(30).clamp_(-128, 127).char() if row.op == "dequant" else floats.to(row.dtype)
        shape = () if row.layout.per_tensor else row.layout.grid
        self.scale = torch.full(shape, RATIO if row.op == "requant" else SCALE, device=device)
        self.zero_point = torch.tensor(ZERO_POINT, dtype=torch.int32, device=device)
        if shape:
            self.scale *= torch.rand(shape, device=device) / 2 + 0.5
            if row.op != "requant":
                self.zero_point = torch.randint(-5, 5, shape, dtype=torch.int32, device=device)
        self.result = self._call(self.x, self.scale, self.zero_point)()
        self._check()

    @property
    def bytes_moved(self) -> int:
        return self.x.nbytes + int(self.result.nbytes)

    def qk(self) -> Contender:
        return self._call(self.x, self.scale, self.zero_point, self.result if self.row.out else None)

    def floor(self) -> Contender:
        """It moves as many bytes, and computes nothing."""
        if self.x.is_cuda:
            size = self.bytes_moved + self.scale.nbytes + self.zero_point.nbytes
            return self.x.new_empty(size // 32 * 16, dtype=torch.uint8).clone
        return bare_loop(self.x, self.result, reuse=self.row.out)

    def cast(self) -> Contender:
        """torch's own, to the result's dtype."""
        if self.row.out:
            return partial(self.result.copy_, self.x)
        return partial(self.x.detach().to, self.result.dtype, copy=True)

    def per_tensor(self) -> Contender:
        """The op's plainest call on as many elements: in float32, and with no options."""
        return Workload(replace(self.row, layout=Layout.flat(self.row.size), dtype=torch.float32)).qk()

    def _call(self, x: Tensor, scale: Tensor, zero_point: Tensor, out: Tensor | None = None) -> Contender:
        op, options = self.row.op, dict(self._options)
        if op == "requant":
            arguments: Any = (x, scale, options.pop("input_zero_point", None), _ONE, zero_point)
        else:
            arguments = (x, scale, zero_point)
        if self.layout.group:
            options["block_size"] = self.layout.block
        if op == "dequant" and self.row.dtype != torch.float32:
            options["dtype"] = self.row.dtype
        if out is not None:
            return partial(getattr(qk, op), *arguments, **options, out=out)
        function = getattr(qk, op) if self.row.function else getattr(torch.ops.qk, op).default
        return partial(function, *arguments, **options)

    def _check(self) -> None:
        """Against the reference back end, which is too slow for more than the two ends of a large tensor."""
        rows = max(1, (1 << 16) * len(self.x) // self.x.numel())
        for end in (slice(rows), slice(-rows, None)):
            parameters = (p[end] if p.dim() and len(p) > 1 else p for p in (self.scale, self.zero_point))
            with qk.use_backend("reference"):
                expected = self._call(self.x[end], *parameters)()
            if not torch.equal(self.result[end], expected):
                raise AssertionError(f"qk differs from its reference on {self.row}")


def observer_contest(row: Row, device: str = "cpu") -> Contest:
    """Observing and fake-quantizing in one call, against a copy and against `fake_quant` alone."""
    x, options = normal(row.layout, device), {"block_size": row.layout.block}
    state = [x.new_empty(row.layout.grid, dtype=dtype) for dtype in (*[torch.float32] * 3, torch.int32)]
    step = partial(
        torch.ops.qk._observe_fake_quant.default, x, *state, update="latest", with_mask=True, **options
    )
    given = partial(torch.ops.qk._fake_quant_with_mask.default, x, *state[2:], **options)
    if not torch.equal(step()[0], given()[0]) or (state[0].min(), state[1].max()) != (x.min(), x.max()):
        raise AssertionError(f"qk's observer is wrong on {row}")
    floor = x.clone if x.is_cuda else bare_loop(x, x)
    return Contest(step, {}, {FLOOR: floor, "without observing": given}, bytes_moved=2 * x.nbytes)
