"""One row's contenders, the check on their results, and the turns that they take."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import Tensor

Contender = Callable[[], Any]
FLOOR, CAST, PER_TENSOR, ONE_THREAD = "floor", "torch's cast", "per tensor", "one thread"

_WARM_SECONDS = 4e-3
_SLOW_SECONDS = 0.05  # a call this long needs no warming
_PATIENCE_SECONDS = 0.3
_MOST_CHECKED = 1 << 21


@dataclass(frozen=True)
class Contest:
    qk: Contender
    peers: dict[str, Contender] = field(default_factory=dict)  # these compute what qk does
    baselines: dict[str, Contender] = field(default_factory=dict)  # and these something else, for scale
    # qk's time may be at most this many times the named contender's.
    targets: dict[str, float] = field(default_factory=dict)
    # Peers round in their own ways, so this share of their results may be off, by this much at most.
    share: float = 0.01
    step: float = 1.0
    bytes_moved: int | None = None
    note: str = ""
    # The bytes that each contender holds for the backward pass, and its peak.
    memory: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    memory_target: float | None = None  # for those that qk holds, over float's
    seconds: float = 1.2  # roughly how long the turns go on

    def count_rounds(self, ours: Timer) -> int:
        contenders = 1 + len(self.peers) + len(self.baselines)
        return max(5, min(41, round(self.seconds / (ours.turn_seconds * contenders))))

    def check_peers(self) -> None:
        ours = _sample(self.qk())
        for name, peer in self.peers.items():
            theirs = _sample(peer())
            shift = 128 if (theirs.dtype, ours.dtype) == (torch.uint8, torch.int8) else 0
            error = (theirs.float() - shift - ours.float()).abs()
            count, largest = error.count_nonzero(), error.max()
            if not largest <= 1.01 * self.step or count > self.share * len(error):
                raise AssertionError(f"{name} differs from qk in {count} of {len(error)}, by up to {largest}")


def _sample(result: Any) -> Tensor:
    """All of a small result, and elements from all over a large one."""
    tensor = torch.as_tensor(result[0] if isinstance(result, tuple | list) else result).detach()
    tensor = (tensor.int_repr() if tensor.is_quantized else tensor).flatten()
    return tensor[:: len(tensor) // _MOST_CHECKED | 1].clone()


class Timer:
    """Times a contender, in batches of enough calls to be measured."""

    def __init__(self, contender: Contender, threads: int, on_gpu: bool) -> None:
        self._contender, self._threads, self._on_gpu = contender, threads, on_gpu
        self.calls, self._once = 1, _SLOW_SECONDS
        self.samples: list[float] = []
        self.take_turn()
        self._once = self.samples[0]
        if self._once < _SLOW_SECONDS:
            self.take_turn()
            self._once = self.samples[1]
            self.samples.clear()
            self.calls = max(1, round((5e-3 if on_gpu else 1e-3) / self._once))

    @property
    def turn_seconds(self) -> float:
        return max(_WARM_SECONDS, self._once) + self.calls * self._once

    def warm(self) -> None:
        """The caches and the allocator take several calls to recover from the last contender."""
        torch.set_num_threads(self._threads)
        start = time.perf_counter()
        while self._once < _SLOW_SECONDS and time.perf_counter() - start < _WARM_SECONDS:
            self._contender()
            self._wait()

    def run(self) -> None:
        for _ in range(self.calls):
            self._contender()
        self._wait()

    def take_turn(self) -> None:
        self.warm()
        start = time.perf_counter()
        self.run()
        self.samples.append((time.perf_counter() - start) / self.calls)

    def is_outclassed_by(self, other: Timer) -> bool:
        """More turns would cost much and tell little."""
        spent = len(self.samples) * self.turn_seconds
        return spent > _PATIENCE_SECONDS and median(self.samples) > 3 * other._once

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
