"""quant, dequant and fake_quant with floats of 8, 6 and 4 bits."""

import math

import pytest
import torch

import qk
from block_support import DTYPES, FLOAT_ELEMENTS
from support import assert_as_reference, assert_same_bits, floats, scales

FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def every_bfloat16():
    return torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)


def all_results(x, scale, element, divide=False, **groups):
    codes = qk.quant(x, scale, element=element, divide=divide, **groups)
    y, mask = torch.ops.qk._fake_quant_with_mask(
        x, torch.as_tensor(scale, device=x.device), element=element, divide=divide, **groups
    )
    return (
        codes.view(torch.uint8),
        qk.dequant(codes, scale, element=element, dtype=x.dtype, **groups),
        y,
        mask,
    )


@pytest.mark.parametrize("element", FLOAT_ELEMENTS)
def test_every_bfloat16(kernel_backend, element):
    assert_as_reference(all_results, every_bfloat16(), 1.0, element)
    assert_as_reference(qk.dequant, torch.arange(256).byte(), 1.0, element=element)


@pytest.mark.parametrize(("element", "dtype"), FLOAT8.items())
def test_float8_is_torchs_within_its_range(backend, element, dtype):
    x, top = every_bfloat16(), torch.finfo(dtype).max
    x = x[~x.isnan()]
    codes = qk.quant(x, 1.0, dtype=dtype)
    assert codes.dtype == dtype
    assert_same_bits(codes.view(torch.uint8), x.float().clamp(-top, top).to(dtype).view(torch.uint8))
    assert_same_bits(qk.fake_quant(x, 1.0, dtype=dtype), codes.to(x.dtype))
    every_code = torch.arange(256).byte().view(dtype)
    assert_same_bits(qk.dequant(every_code, 1.0), every_code.float())


@pytest.mark.parametrize("element", FLOAT_ELEMENTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("divide", [False, True])
def test_with_scales(kernel_backend, element, dtype, divide):
    x = floats((6, 70), dtype, step=2**-6)
    assert_as_reference(all_results, x, scales((6,)), element, divide, axis=0)
    assert_as_reference(all_results, x, scales((6, 3)), element, divide, block_size=(1, 32))


def test_float4_by_hand(backend):
    x = torch.tensor([0.25, 0.75, 2.5, 5, 6.5, -math.inf, -0.1, math.nan], requires_grad=True)
    assert qk.quant(x, 1.0, dtype=torch.float4_e2m1fn_x2).tolist() == [0, 2, 4, 6, 7, 15, 8, 0]
    y = qk.fake_quant(x * 2, 2.0, element="e2m1")
    assert_same_bits(y, torch.tensor([0, 2, 4, 8, 12, -12, -0.0, math.nan]))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 2, 2, 2, 0, 0, 2, 0]
    assert qk.quant(x, 1.0, element="e4m3").float()[-1].isnan()


def test_out_and_tracing(backend):
    x, out = torch.randn(5), torch.empty(5, dtype=torch.float8_e5m2)
    expected = qk.quant(x, 0.5, element="e5m2")
    assert_same_bits(qk.quant(x, 0.5, element="e5m2", out=out).float(), expected.float())
    assert qk.quant(x.to("meta"), 0.5, element="e5m2").dtype == expected.dtype


X = torch.ones(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qk.quant(X, 1.0, element="e3m3"), "element is 'e3m3', but must be one of e4m3"),
        (lambda: qk.quant(X, 1.0, 0, element="e2m1"), "zero_point is given, but e2m1 has none"),
        (lambda: qk.quant(X, 1.0, element="e2m1", quant_max=3), "always has its whole range"),
        (
            lambda: qk.quant(X, 1.0, element="e2m1", dtype=torch.int8),
            "codes are int8, but those of e2m1 are uint8",
        ),
        (
            lambda: qk.quant(X, 1.0, element="e2m1", dtype=torch.float8_e5m2),
            "dtype is float8_e5m2, but element",
        ),
        (lambda: qk.quant(X, 1.0, element="e2m1", rounding="floor"), "takes only half_even"),
        (lambda: qk.quant(X.double(), 1.0, element="e2m1"), "x is float64"),
        (lambda: qk.fake_quant(X, 1.0, quant_max=100, element="e4m3"), "always has its whole range"),
        (lambda: qk.fake_quant(X, 1.0, dtype=torch.int8, element="e4m3"), "but element is 'e4m3'"),
        (lambda: qk.fake_quant(X, X.clone().requires_grad_(), element="e4m3"), "cannot be learned"),
        (lambda: qk.dequant(X.to(torch.float8_e5m2), 1.0, element="e4m3"), "codes are float8_e5m2"),
        (lambda: qk.dequant(X.byte(), 1.0, element="e2m1", dtype=torch.float64), "dtype is float64"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize(
    "activation", [{"relu": True}, {"clamp_min": 0.0, "clamp_max": 6.0}], ids=["relu", "clamp"]
)
def test_an_activation_gives_no_negative_zero(backend, activation):
    x = torch.tensor([-0.0, -1.0, 0.0]).repeat(16)
    y = torch.ops.qk.gated_fake_quant(x, torch.tensor(1.0), element="e4m3", **activation)
    assert_same_bits(y, torch.zeros_like(x))
