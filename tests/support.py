"""Inputs and comparisons that the tests share."""

import math

import torch

import qk
from qk._ops.backends import chosen_backend

ROUNDINGS = ["half_even", "half_away", "half_up", "toward_zero", "floor", "ceil"]
ARITHMETICS = ["float32", "float64", "fixed", "fixed_double", "qdq", "mlir", "ascend"]
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32]
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_bits(actual, expected):
    """Tells -0 from +0, and counts all NaNs as one."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if actual.is_floating_point():
        bits = _BITS[actual.element_size()]
        differ = (actual.view(bits) != expected.view(bits)) & ~(actual.isnan() & expected.isnan())
    else:
        differ = actual != expected
    if differ.any():
        first = tuple(differ.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(differ.sum())} of {differ.numel()} differ; the first is at {first}: "
            f"{actual[first].item()!r}, expected {expected[first].item()!r}"
        )


def _on_cpu(value):
    return value.cpu() if isinstance(value, torch.Tensor) else value


def by_reference(op, *args, **kwargs):
    assert chosen_backend() != "reference", "it would be compared with itself; use the kernel_backend fixture"
    with qk.use_backend("reference"):
        return op(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in kwargs.items()})


def assert_as_reference(op, *args, **kwargs):
    """Compares the op's results on the current back end, and their strides, with the reference's."""
    actual, expected = op(*args, **kwargs), by_reference(op, *args, **kwargs)
    for ours, theirs in zip(*(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True):
        assert_same_bits(ours, theirs)
        assert all(
            size == 1 or a == b for size, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        )
    return actual


def assert_lsq_as_reference(*args, **kwargs):
    """x's gradient exactly, and the sums within the documented tolerance."""
    x = args[1]
    actual, expected = torch.ops.qk._lsq(*args, **kwargs), by_reference(torch.ops.qk._lsq, *args, **kwargs)
    assert_same_bits(actual[0], expected[0])
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        terms = max(1, x.numel() // max(1, theirs.numel()))
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-5, atol=1e-5 * terms)
    return actual


def integers(shape, dtype=torch.int32):
    """Of every magnitude, with the ends of the dtype."""
    info, count = torch.iinfo(dtype), math.prod(shape)
    values = torch.randint(info.min, info.max + 1, (count,)) >> torch.randint(0, info.bits, (count,))
    ends = torch.tensor([info.min, info.max, info.min + 1, info.max - 1, 0])
    values = torch.where(torch.rand(count) < 0.05, ends[torch.randint(len(ends), (count,))], values)
    return values.to(dtype).view(shape)


def floats(shape, dtype=torch.float32, step=0.25, finite=False):
    """A mix of ties between multiples of `step`, their neighbours, ordinary values and extremes."""
    count, info = math.prod(shape), torch.finfo(dtype)
    ties = ((torch.randint(-150, 150, (count,)) + 0.5) * step).to(dtype)
    extremes = [
        0.0,
        -0.0,
        info.tiny,
        -info.tiny / 4,
        info.max,
        info.min,
        0.49999997 * step,
        -0.49999997 * step,
    ]
    extremes += [] if finite else [math.inf, -math.inf, math.nan]
    magnitudes = 2.0 ** torch.randint(-4, 15 if dtype == torch.float16 else 36, (count,))
    choices = [
        ties,
        ties.nextafter(torch.full_like(ties, math.inf)),
        ties.nextafter(torch.full_like(ties, -math.inf)),
        (torch.randn(count, dtype=torch.float64) * 60 * step).to(dtype),
        ((torch.rand(count, dtype=torch.float64) * 2 - 1) * magnitudes).to(dtype),
        torch.tensor(extremes, dtype=torch.float64).to(dtype)[torch.randint(len(extremes), (count,))],
    ]
    return torch.stack(choices)[torch.randint(len(choices), (count,)), torch.arange(count)].view(shape)


def scales(shape, dtype=torch.float32):
    """Half are powers of two, which keep ties as ties."""
    powers = 2.0 ** torch.randint(-4, 0, shape)
    return torch.where(
        torch.rand(shape) < 0.5, powers, powers * (1 + torch.rand(shape, dtype=torch.float64))
    ).to(dtype)


def zero_points(shape, dtype=torch.int32):
    return torch.randint(-20 if dtype.is_signed else 0, 20, shape).to(dtype)
