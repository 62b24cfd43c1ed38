"""The gradients of `fake_quant(weight * gain)`, which a frozen batch norm's fold gets from one kernel."""

import math

import pytest
import torch

from qk._ops.shortcut import shortcut
from support import assert_as_reference, assert_same_bits, floats

fold_gradients = torch.ops.qk._fold_gradients

SHAPES = [(1, 1), (7,), (37, 1, 3, 3), (6, 32), (5, 3, 7, 7), (3, 64, 3, 3), (2, 1025)]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def some_mask(like):
    """Which elements pass, and those flags as bits in `like`'s memory order."""
    x = torch.empty_like(like).copy_((torch.rand(like.shape) < 0.2) * 1000)
    return x == 0, torch.ops.qk._fake_quant_with_mask(x, torch.tensor(1.0))[1]


def cancelling(rows, length):
    """Weights whose huge terms cancel. Which small terms those swallow depends on the order of the sum."""
    weight = torch.randn(rows, length)
    weight[:, :4] = torch.tensor([2.0**60, -(2.0**60), 2.0**50, -(2.0**50)])
    return weight.gather(1, torch.rand(rows, length).argsort(1))


@each_shape
def test_they_are_autograds_with_the_sum_rounded_once(backend, shape):
    grad, weight, gain = torch.randn(shape), torch.randn(shape), torch.randn(shape[0])
    passes, mask = some_mask(weight)
    wide = weight.double().requires_grad_(), gain.double().requires_grad_()
    product = (wide[0].movedim(0, -1) * wide[1]).movedim(-1, 0)
    expected = torch.autograd.grad(product, wide, torch.where(passes, grad, 0).double())
    for ours, theirs in zip(fold_gradients(grad, mask, weight.stride(), weight, gain), expected, strict=True):
        assert torch.equal(ours, theirs.float())


@pytest.mark.parametrize("length", [9, 32, 75, 600])
def test_a_row_goes_to_32_running_sums_which_are_added_by_halves(backend, length):
    def total(row):
        sums = [0.0] * 32
        for i, term in enumerate(row):
            sums[i % 32] += term
        while half := len(sums) // 2:
            sums = [a + b for a, b in zip(sums[:half], sums[half:], strict=True)]
        return sums[0]

    weight = cancelling(21, length)
    _, actual = fold_gradients(torch.ones_like(weight), None, weight.stride(), weight, torch.ones(21))
    assert_same_bits(actual, torch.tensor([*map(total, weight.tolist())]))
    assert not torch.equal(actual, torch.tensor([*map(math.fsum, weight.tolist())]))


@each_shape
def test_any_values(kernel_backend, shape):
    grad, weight, gain = floats(shape), floats(shape).flip(0), floats(shape[:1])
    for mask in (some_mask(weight)[1], None):
        assert_as_reference(fold_gradients, grad, mask, weight.stride(), weight, gain)


def test_a_masked_gradient_spoils_nothing(backend):
    weight, gain = torch.randn(3, 70), torch.randn(3)
    passes, mask = some_mask(weight)
    results = (
        fold_gradients(torch.where(passes, 1, v), mask, (70, 1), weight, gain) for v in (math.nan, 0.0)
    )
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


def test_the_strides_decide_the_order_and_not_the_inputs(backend):
    weight, gain = cancelling(6, 72).view(6, 3, 3, 8).permute(0, 3, 1, 2), torch.randn(6)
    grad, (_, mask) = torch.ones_like(weight), some_mask(weight)
    expected = fold_gradients(grad, mask, weight.stride(), weight, gain)
    actual = fold_gradients(
        grad.new_ones(()).expand_as(grad), mask, weight.stride(), weight.contiguous(), gain
    )
    assert actual[0].stride() == weight.stride()
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("count", [1, 3])
def test_in_place_and_on_any_threads(threads, count):
    grad, weight, gain = torch.randn(300, 1001), torch.randn(300, 1001), torch.randn(300)
    arguments = some_mask(weight)[1], weight.stride(), weight, gain
    expected = fold_gradients(grad, *arguments)
    threads(count)
    actual = shortcut("_fold_gradients", None, overwrites=True)(grad, *arguments)
    assert actual[0] is grad
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad": torch.ones(4, 9).double()}, "is float64, but must be float32"),
        ({"grad": torch.ones(4, 0)}, r"grad has shape \[4, 0\], but must have rows"),
        ({"mask": torch.ones(1, dtype=torch.int32)}, r"mask has shape \[1\]"),
        ({"strides": (10, 1)}, "must be those of a dense tensor"),
        ({"strides": (1, 4)}, "the first dimension must be the outermost"),
        ({"weight": torch.ones(4, 8)}, r"weight has shape \[4, 8\]"),
        ({"gain": torch.ones(9)}, r"gain has shape \[9\]"),
        ({"gain": torch.ones(8)[::2]}, "gain must be contiguous"),
    ],
)
def test_refusals(changes, message):
    w = torch.ones(4, 9)
    arguments = {"grad": w, "mask": None, "strides": (9, 1), "weight": w, "gain": torch.ones(4)} | changes
    with pytest.raises(RuntimeError, match=message):
        shortcut("_fold_gradients", fold_gradients)(*arguments.values())
