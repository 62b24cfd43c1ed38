"""The forms of the fused step that training uses: with a clamp in front, with codes, and with a fold."""

import pytest
import torch
import torch.nn.functional as F

from qk._formats import AffineFormat
from support import (
    FLOATS,
    assert_as_reference,
    assert_lsq_as_reference,
    assert_same_bits,
    by_reference,
    floats,
    scales,
    zero_points,
)
from test_observe import INF, NAN, assert_steps_as_reference, flag, fresh, noisy, observed, state_shape

ops = torch.ops.qk
RELU6 = {"clamp_min": 0.0, "clamp_max": 6.0}

LAYOUTS = {
    "per tensor": ((7, 333), {}),
    "rows": ((6, 160), {"axis": 0}),
    "short rows": ((37, 1, 3, 3), {"axis": 0}),
    "columns": ((40, 24), {"axis": 1}),
    "groups": ((5, 96), {"block_size": (1, 32)}),
}
each_layout = pytest.mark.parametrize(("shape", "granularity"), LAYOUTS.values(), ids=LAYOUTS)


def step_as_reference(op, x, granularity, **options):
    """Gives the op's results, and the state that it left."""
    ours = fresh(state_shape(x, **granularity))
    theirs = [tensor.cpu().clone() for tensor in ours]
    results = op(x, *ours, with_mask=True, **granularity, **options)
    expected = by_reference(op, x, *theirs, with_mask=True, **granularity, **options)
    for actual, wanted in zip((*results, *ours), (*expected, *theirs), strict=True):
        assert_same_bits(actual, wanted)
    return results, ours


# A clamp.


@pytest.mark.parametrize("on", [0, 1])
@pytest.mark.parametrize("bounds", [(0.0, 6.0), (-1.0, 1.0), (0.3, 7.7)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_clamp_is_torchs_hardtanh(backend, dtype, bounds, on):
    x = torch.cat([floats((400,), dtype, finite=True), torch.tensor([*bounds, INF, -INF], dtype=dtype)])
    x.requires_grad_()
    arguments = torch.tensor(0.25), torch.tensor(-3), -8, 7
    fused = ops.gated_fake_quant(x, *arguments, enabled=flag(on), clamp_min=bounds[0], clamp_max=bounds[1])
    apart = ops.gated_fake_quant(F.hardtanh(x, *bounds) + 0.0, *arguments, enabled=flag(on))
    assert_same_bits(fused, apart)
    assert_same_bits(*(torch.autograd.grad(y.sum(), x)[0] for y in (fused, apart)))


@pytest.mark.parametrize("clamp", [RELU6, {"clamp_min": -0.3}, {"clamp_max": -0.0}], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_clamp_in_each_op(kernel_backend, dtype, clamp):
    parameters, options = (scales((5,)), zero_points((5,))), {"axis": 0, "divide": True, **clamp}
    for on in (0, 1):
        assert_as_reference(
            ops._fake_quant_with_mask, floats((5, 70), dtype), *parameters, enabled=flag(on), **options
        )
    assert_lsq_as_reference(*torch.randn(2, 5, 70).mul(4).to(dtype), *parameters, **options)
    for length in (64, 70):
        assert_steps_as_reference([noisy((5, length), dtype)], {"axis": 0}, **clamp)


def test_the_range_is_that_of_the_clamped_values(backend):
    assert observed([-3.0, 2.0, 9.0], **RELU6)[:2] == [0, 6]
    assert observed([1.0, 2.0, NAN], **RELU6)[:2] == [1, 2]
    assert observed([7.0, 9.0], **RELU6)[:2] == [6, 6]


# Codes.


def decoded(y, codes, has_code, state, quant_min, granularity):
    codes = codes.as_strided(y.shape, y.stride())
    return ops._decode(codes, *state[2:], has_code, quant_min, **granularity, dtype=y.dtype)


@each_layout
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_the_codes_give_the_result_again(kernel_backend, shape, granularity, dtype):
    x = noisy(shape, dtype)
    x.view(-1)[::17], x.view(-1)[5::29] = NAN, -INF
    (y, _, *codes), state = step_as_reference(
        ops._observe_with_codes, x, granularity, format="int8,divide=True"
    )
    assert codes[0].unique().numel() > 100
    assert_same_bits(decoded(y, *codes, state, -128, granularity), y)


@pytest.mark.parametrize("activation", [{}, {"relu": True}, RELU6], ids=str)
@pytest.mark.parametrize(
    "format",
    [
        AffineFormat.of(torch.uint8),
        AffineFormat.of(torch.int4, symmetric_zero_point=0, rounding="floor", divide=True),
        AffineFormat.of(torch.int16, quant_min=1000, quant_max=1255),
    ],
    ids=lambda format: format.name,
)
def test_codes_change_no_other_result(backend, format, activation):
    x = noisy((3, 8, 5, 5)).contiguous(memory_format=torch.channels_last)
    x[0, 0, 0, 0] = NAN
    states, options = (fresh(), fresh()), {"with_mask": True, "format": format.name, **activation}
    y, mask, *codes = ops._observe_with_codes(x, *states[0], **options)
    without = ops._observe_fake_quant(x, *states[1], **options)
    for actual, expected in zip((y, mask, *states[0]), (*without, *states[1]), strict=True):
        assert_same_bits(actual, expected)
    assert_same_bits(decoded(y, *codes, states[0], format.quant_min, {}), y)


@each_layout
def test_nothing_has_a_code_with_fake_quant_off(kernel_backend, shape, granularity):
    (*_, has_code), _ = step_as_reference(
        ops._observe_with_codes, noisy(shape), granularity, fake_quant_enabled=flag(0)
    )
    assert not has_code.any()


# A fold.


@each_layout
@pytest.mark.parametrize("unfold", [False, True])
def test_a_fold_with_any_gain(kernel_backend, shape, granularity, unfold):
    w = noisy(shape)
    gain = torch.randn(state_shape(w, **granularity))
    edges = torch.tensor([0.0, -0.0, NAN, INF, 1e38])[: gain.numel() - 1]
    gain.view(-1)[: len(edges)] = edges
    for on in (0, 1):
        options = {"gain": gain, "unfold": unfold, "fake_quant_enabled": flag(on)}
        step_as_reference(ops._observe_fake_quant, w, granularity, format="int4,divide=True", **options)


@pytest.mark.parametrize("unfold", [False, True])
@pytest.mark.parametrize("shape", [(5, 3, 3, 3), (5, 64, 1, 1), (5, 4000, 3, 3)], ids=str)
def test_a_fold_is_torchs_product_and_quotient(backend, shape, unfold):
    w, gain = torch.randn(shape), torch.tensor([0.3, -1.7, 0.0, 5e-4, 90.0])
    states, options = (fresh((5,)), fresh((5,))), {"axis": 0, "format": "int8,divide=True"}
    fused, _ = ops._observe_fake_quant(w, *states[0], gain=gain, unfold=unfold, **options)
    gain = gain.view(5, 1, 1, 1).expand(shape).contiguous()
    apart, _ = ops._observe_fake_quant(w * gain, *states[1], **options)
    apart = torch.where(gain == 0, w, apart / gain) if unfold else apart
    for actual, expected in zip((fused, *states[0]), (apart, *states[1]), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("op", "dtype", "options", "message"),
    [
        ("observe", "float32", {"relu": True, **RELU6}, "relu and a clamp are both given"),
        ("observe", "float32", {"clamp_min": 2.0, "clamp_max": 1.0}, "clamp_min is 2, but must not exceed"),
        ("observe", "float32", {"clamp_max": NAN}, "clamp_max is nan, but must be finite"),
        ("_observe_fake_quant", "float32", {"unfold": True}, "there is no gain"),
        ("_observe_fake_quant", "float32", {"gain": torch.ones(3)}, r"gain has shape \[3\]"),
        ("_observe_fake_quant", "float32", {"gain": torch.ones(1), "relu": True}, "a gain and an activation"),
        ("_observe_fake_quant", "bfloat16", {"gain": torch.ones(1)}, "an x with a gain is bfloat16"),
        ("_observe_with_codes", "float64", {}, "an x with codes is float64"),
        ("_observe_with_codes", "float32", {"format": "int16"}, "more codes than a byte"),
        ("_observe_with_codes", "float32", {"gain": torch.ones(1)}, "can have no codes"),
    ],
)
def test_refusals(op, dtype, options, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, op)(torch.ones(3, dtype=getattr(torch, dtype)), *fresh(), **options)


def test_decode_refuses_codes_that_do_not_match_their_bits():
    codes, scale, word = torch.zeros(64, dtype=torch.uint8), torch.ones(1), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="has_code has shape"):
        ops._decode(codes, scale, None, word)
    with pytest.raises(RuntimeError, match="must be dense"):
        ops._decode(codes[::2], scale, None, word)


def test_opcheck():
    torch.library.opcheck(
        ops._observe_with_codes.default, (torch.randn(3, 40), *fresh()), {"with_mask": True}
    )
    codes, words = torch.zeros(64, dtype=torch.uint8), torch.full((2,), -1, dtype=torch.int32)
    torch.library.opcheck(ops._decode.default, (codes, torch.ones(1), None, words))
