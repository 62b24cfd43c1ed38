"""The bytes that a training step takes from torch's CPU allocator, as its profiler reports them."""

from itertools import accumulate
from typing import NamedTuple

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
