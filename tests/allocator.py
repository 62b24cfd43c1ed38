"""The bytes that a training step takes from torch's allocators."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch.profiler import profile, record_function


class Memory(NamedTuple):
    held: int  # between the forward pass and the backward pass
    peak: int  # in the two together, which includes the parameters' gradients


def memory_of(forward):
    """`forward()` gives the loss. What was there before it, such as the parameters, is not counted."""
    with profile(profile_memory=True) as run:
        loss = forward()
        with record_function("backward pass"):
            loss.backward()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    turn = next(i for i, event in enumerate(events) if event.name() == "backward pass")
    levels = list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    return Memory(levels[turn], max(levels))


def gpu_memory_of(forward):
    """The same on a GPU, whose allocator keeps count itself."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = forward()
    held = torch.cuda.memory_allocated()
    loss.backward()
    return Memory(held - before, torch.cuda.max_memory_allocated() - before)
