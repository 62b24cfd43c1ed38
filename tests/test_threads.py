"""Neither the thread count, nor the ISA, nor a thread's floating-point mode changes a bit on the CPU."""

from functools import partial

import pytest
import torch

import qk
from conftest import ISAS
from qk import _C
from support import assert_same_bits, integers, scales, zero_points


@pytest.mark.parametrize(
    ("shape", "parameter_shape", "options"),
    [
        ((700_001,), (), {}),
        ((9, 24, 3001), (24,), {"axis": 1}),
        ((9001, 70), (70,), {"axis": 1}),
        ((70_001, 9), (70_001,), {"axis": 0}),
        ((300, 49, 49), (49,), {"axis": 1}),
        ((600, 1000), (600, 32), {"block_size": (1, 32)}),
    ],
)
def test_same_bits_on_any_threads_and_isa(threads, request, shape, parameter_shape, options):
    request.addfinalizer(partial(_C.choose_isa, _C.active_isa()))
    x, grad, accumulators = torch.randn(shape) * 20, torch.randn(shape), integers(shape)
    parameters = scales(parameter_shape), zero_points(parameter_shape)

    def results():
        q = qk.quant(x, *parameters, **options)
        yield from (q, qk.dequant(q, *parameters, **options))
        yield from torch.ops.qk._fake_quant_with_mask(x, *parameters, **options)
        yield from torch.ops.qk._lsq(grad, x, *parameters, **options)
        if "block_size" not in options:
            yield qk.requant(accumulators, *parameters, 9.0, 1, **options)

    threads(1)
    expected = list(results())
    for isa in ISAS:
        _C.choose_isa(isa)
        for count in (2, 3, 7):
            threads(count)
            for ours, theirs in zip(results(), expected, strict=True):
                assert_same_bits(ours, theirs)


def test_flush_denormal_is_ignored_and_left_on(request):
    x, scale = torch.full((300_000,), 3 * 2.0**-149), torch.tensor(2.0**-149)
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    assert torch.set_flush_denormal(True)
    assert (qk.quant(x, scale, divide=True) == 3).all()
    assert x[0] * 2.0**100 == 0


@pytest.mark.parametrize("offset", [0, 1])
def test_an_output_beyond_the_cache_is_complete(threads, offset):
    """An aligned one is written with streaming stores, which each thread must fence."""
    threads(2)
    x = torch.randint(-128, 128, ((4 << 20) + 45,), dtype=torch.int8)
    out = torch.full((len(x) + 2,), -1.0)
    qk.dequant(x, 0.25, 3, out=out[offset : offset + len(x)])
    assert torch.equal(out[offset : offset + len(x)], (x.float() - 3) * 0.25)
    assert out[-1] == -1
