"""The shapes at which the GPU back ends' observers change their kernel, or their way through one."""

import pytest
import torch

from support import FLOATS
from test_observe import assert_steps_as_reference, flag, noisy


# A team of two lanes, part of a warp, several warps, several turns, and too long for one kernel.
@pytest.mark.parametrize("length", [8, 160, 544, 4128, 8224, 33_024])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows(kernel_backend, length, dtype):
    assert_steps_as_reference([noisy((4, length), dtype)], {"axis": 0})


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rows_with_history(kernel_backend, dtype):
    batches = [noisy((3, 64), dtype) for _ in range(2)]
    options = {"update": "blend", "averaging_constant": 0.3, "relu": True}
    assert_steps_as_reference(batches, {"block_size": (1, 32)}, {"divide": True}, **options)


@pytest.mark.parametrize(("observing", "quantizing"), [(0, 0), (0, 1), (1, 0)])
def test_rows_with_a_switch_off(kernel_backend, observing, quantizing):
    step = {"fake_quant_enabled": flag(quantizing)}
    assert_steps_as_reference([noisy((3, 4128))], {"axis": 0}, step, enabled=flag(observing))


@pytest.mark.parametrize(
    ("shape", "granularity"),
    [
        ((3, 2, 2056), {"axis": 1}),
        ((700, 8), {"axis": 1}),
        ((5, 40), {"block_size": (2, 16)}),
    ],
    ids=["long runs", "one bundle", "short last block"],
)
def test_groups_of_16_byte_units(kernel_backend, shape, granularity):
    assert_steps_as_reference([noisy(shape, torch.float16)], granularity)
