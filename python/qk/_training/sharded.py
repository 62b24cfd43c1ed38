"""A DTensor at a quantizer's boundary. The kernels get this rank's shard, and never the DTensor.

A group that spans a whole sharded dimension gets its range from all ranks. Any other must lie in one shard.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from qk._training.step import State, Step, observe

SHARD_FIRST = "Apply tensor parallelism first, and prepare() afterwards"


def is_dtensor(x: object) -> bool:
    """Without importing torch.distributed.tensor, which takes a second."""
    return type(x) is not Tensor and type(x).__name__ == "DTensor"


class Shards:
    """How a DTensor's groups lie on the ranks.

    Attributes:
        block: The groups' `block_size`, with -1 for a whole dimension.
        is_crossed: Whether a group has elements on several ranks.
    """

    def __init__(self, who: str, buffer: Tensor, x: Any, block: tuple[int, ...]) -> None:
        from torch.distributed.tensor import Partial, Replicate, Shard

        if is_dtensor(buffer):
            raise RuntimeError(f"the state of {who} has been made a DTensor. {SHARD_FIRST}")
        # The terms of a sum cannot be rounded apart.
        self._x = x = x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])
        self.local: Tensor = x.to_local()
        self.block = tuple(
            -1 if side == size > 1 else side for side, size in zip(block, x.shape, strict=True)
        )
        self._grid = [
            1 if side == -1 else -(-size // side) for side, size in zip(self.block, x.shape, strict=True)
        ]
        self._of_grid, self._of_ranges = [], []  # placements
        for p in x.placements:
            if p.is_replicate():
                crosses = False
            elif type(p) is Shard:
                side, size = self.block[p.dim], x.shape[p.dim]
                ranks = math.prod(n for n, q in zip(x.device_mesh.shape, x.placements, strict=True) if q == p)
                if side > 1 and size % (side * ranks):
                    raise RuntimeError(
                        f"{who} has blocks of {side} along dimension {p.dim}, but its {size} elements lie on "
                        f"{ranks} ranks, so a block would be split. Use a block that divides {size / ranks:g}"
                    )
                crosses = side == -1
            else:
                raise RuntimeError(f"{who} cannot take a DTensor that is placed as {p!r}")
            self._of_grid.append(Replicate() if crosses else p)
            self._of_ranges.append(Partial("max") if crosses else p)
        self.is_crossed = self._of_grid != self._of_ranges

    def extremes(self, step: Step, everyones: bool) -> tuple[Tensor, Tensor]:
        """The least and greatest finite values of this rank's groups, or of all."""
        own = Step(step.format, **step.activation).grouped(None, self.block)
        state = State.unobserved(own.format.groups(self.local) or (), self.local.device)
        observe(self.local, own, state)
        # Negated, a minimum merges by MAX too.
        ends = self._spread(
            torch.stack([-state.min_val, state.max_val], -1), self._of_ranges, [*self._grid, 2]
        )
        ends = ends.full_tensor() if everyones else ends.redistribute(placements=self._of_grid).to_local()
        return -ends[..., 0], ends[..., 1].contiguous()

    def own(self, values: Tensor) -> Tensor:
        """From one for each group of the whole tensor, those of this rank's groups."""
        from torch.distributed.tensor import Replicate

        whole = self._spread(values.view(self._grid), [Replicate()] * len(self._of_grid), self._grid)
        return whole.redistribute(placements=self._of_grid).to_local()  # type: ignore[no-any-return]

    def around(self, result: Tensor) -> Tensor:
        """The DTensor whose shard it is."""
        x = self._x
        return type(x).from_local(result, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())  # type: ignore[no-any-return]

    def _spread(self, local: Tensor, placements: list[Any], shape: list[int]) -> Any:
        whole, x = torch.empty(shape, device="meta"), self._x
        return type(x).from_local(local, x.device_mesh, placements, shape=whole.shape, stride=whole.stride())
