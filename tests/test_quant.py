"""quant, dequant and fake_quant against the reference, ATen, and known answers."""

import math

import pytest
import torch

import qk
from support import (
    FLOATS,
    INT32_MAX,
    INT32_MIN,
    INTEGERS,
    ROUNDINGS,
    assert_as_reference,
    assert_same_bits,
    floats,
    integers,
    scales,
    zero_points,
)

with_mask = torch.ops.qk._fake_quant_with_mask


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_quant_and_fake_quant(kernel_backend, dtype, rounding):
    x = floats((1500,), dtype)
    for divide, scale in [(False, 0.25), (True, 0.25), (False, 0.3), (True, 0.3)]:
        options = {"rounding": rounding, "divide": divide}
        for container in INTEGERS:
            assert_as_reference(qk.quant, x, scale, 3, dtype=container, **options)
        assert_as_reference(qk.quant, x, scale, -1, quant_min=-5, quant_max=90, **options)
        assert_as_reference(qk.fake_quant, x, scale, 3, **options)
        assert_as_reference(with_mask, x, torch.tensor(scale), None, 0, 15, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("container", INTEGERS)
def test_dequant(kernel_backend, container, dtype):
    x = integers((1500,), container)
    for scale in (0.3, -7.0, 0.0, 1e-41, 3e36, math.inf):
        for zero_point in (None, 3, INT32_MIN, INT32_MAX):
            assert_as_reference(qk.dequant, x, scale, zero_point, dtype=dtype)


@pytest.mark.parametrize(
    "size", [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 1023, 1025, 32769]
)
def test_sizes_around_the_vector_width(kernel_backend, size):
    x, scale = floats((size,)), torch.tensor(0.25)
    assert_as_reference(qk.quant, x, scale, 1)
    assert_as_reference(with_mask, x, scale)
    assert_as_reference(with_mask, x.bfloat16(), scales((size,)), zero_points((size,)))
    assert_as_reference(qk.dequant, integers((size,), torch.int8), scale, 1)
    assert_as_reference(qk.requant, integers((size,)), 0.01, 1, 0.7, 2)


@pytest.mark.parametrize("scale", [2.0**-126, 1e-30, 0.3, 1.0, 2 - 2.0**-23, 1e38])
def test_dividing_what_is_near_zero_or_a_tie(kernel_backend, scale):
    """A GPU moves x a little off zero before it divides."""
    x = torch.tensor([0, 2.0**-40, 2.0**-30, 2.0**-7, 0.25, 0.5, 1.5, 2.5]) * scale
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)]).repeat(8)
    for op in (qk.quant, with_mask):
        assert_as_reference(op, torch.cat([x, -x]), torch.tensor(scale), divide=True)


@pytest.mark.parametrize(
    "zero_point", [2**20, -(2**20), 2**20 + 1, 2**24 + 1, -(2**24) - 1, INT32_MIN, INT32_MAX]
)
@pytest.mark.parametrize("rounding", ["half_even", "half_up"])
def test_a_zero_point_need_not_fit_the_output(kernel_backend, zero_point, rounding):
    near = (torch.arange(-600, 600, dtype=torch.float64) / 2 - zero_point).float()
    x = torch.cat([near, near * 2, floats((300,), step=1)])
    for dtype in INTEGERS:
        assert_as_reference(qk.quant, x, 1.0, zero_point, dtype=dtype, rounding=rounding)
        assert_as_reference(qk.quant, x, 1.0, torch.tensor([zero_point]), dtype=dtype, rounding=rounding)


@pytest.mark.parametrize("zero_point", [0, 2**23, -(2**23)])
def test_fake_quant_at_its_widest(kernel_backend, zero_point):
    x = torch.cat([torch.arange(-8, 8) / 2 + centre * 2.0**23 for centre in range(-3, 4)])
    assert_as_reference(with_mask, x, torch.tensor(1.0), torch.tensor(zero_point), -(2**23), 2**23)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float(kernel_backend, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_as_reference(qk.quant, x, 2.0**-24, dtype=torch.int32)
    assert_as_reference(qk.fake_quant, x, 0.013, 0, -(2**23), 2**23)
    assert_as_reference(qk.dequant, torch.ones_like(x, dtype=torch.int8), x)  # as scales
    for scale in (2.0**-26, 1.0, 2.001):  # ties among subnormals and normals, and overflow
        assert_as_reference(qk.dequant, x.view(torch.int16), scale, dtype=dtype)


def test_every_way_to_round_to_bfloat16(kernel_backend):
    high, low = torch.arange(-(2**15), 2**15), torch.tensor([1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (high[:, None] << 16 | low).int().view(torch.float32)  # with NaNs that a carry would make 0
    rounded = qk.dequant(torch.ones_like(values, dtype=torch.int8), values, dtype=torch.bfloat16)
    assert_same_bits(rounded, values.bfloat16())


@pytest.mark.parametrize("dtype", [*FLOATS])
def test_scale_dtypes(kernel_backend, dtype):
    for data in (torch.float32, torch.float64):
        assert_as_reference(qk.fake_quant, floats((5, 40), data), scales((5,), dtype), axis=0)


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.int64, torch.uint16, torch.uint32, torch.uint64])
def test_zero_point_dtypes(backend, dtype):
    x, zero_point = torch.full((3, 1), 5, dtype=torch.int8), torch.tensor([1, 2, 3]).to(dtype)
    assert qk.dequant(x, torch.ones(3), zero_point, axis=0).flatten().tolist() == [4, 3, 2]
    assert qk.quant(x.float(), 1.0, zero_point, axis=0).flatten().tolist() == [6, 7, 8]


@pytest.mark.parametrize("dtype", FLOATS)
def test_fake_quant_is_dequant_of_quant(backend, dtype):
    x, scale, zero_point = floats((7, 90), dtype, finite=True), scales((7,)), zero_points((7,))
    expected = qk.dequant(qk.quant(x, scale, zero_point, axis=0), scale, zero_point, axis=0, dtype=dtype)
    assert_same_bits(qk.fake_quant(x, scale, zero_point, axis=0), expected)


def test_fake_quant_equals_aten(backend):
    x = floats((6, 500), finite=True).clamp(-1e6, 1e6)  # beyond, ATen's per-channel kernel overflows int64
    scale, zero_point = scales((6,)), zero_points((6,))
    on_cpu = x.cpu(), scale.cpu(), zero_point.cpu()
    theirs = torch.fake_quantize_per_channel_affine(*on_cpu, 0, -128, 127)
    assert torch.equal(qk.fake_quant(x, scale, zero_point, axis=0).cpu(), theirs)
    for s, z in zip(scale.tolist(), zero_point.tolist(), strict=True):
        assert torch.equal(
            qk.fake_quant(x, s, z).cpu(), torch.fake_quantize_per_tensor_affine(x.cpu(), s, z, -128, 127)
        )


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["half_even", "CAST_RINT", "Half_Even"], [2, -2, 2, -1, 0]),
        (["half_away", "TONEAREST", "cast_round"], [3, -3, 2, -1, 0]),
        (["half_up", "UPWARD"], [3, -2, 2, -1, 0]),
        (["toward_zero", "TOWARD_ZERO", "CAST_TRUNC"], [2, -2, 1, -1, 0]),
        (["floor", "CAST_FLOOR"], [2, -3, 1, -2, 0]),
        (["ceil", "CAST_CEIL"], [3, -2, 2, -1, 1]),
    ],
)
def test_rounding_names(backend, names, expected):
    for name in names:
        assert (
            qk.quant(torch.tensor([2.5, -2.5, 1.5, -1.2, 0.49999997]), 1.0, rounding=name).tolist()
            == expected
        )


def test_huge_values_saturate_and_nan_stays(backend):
    x, expected = torch.tensor([math.inf, 1e30, math.nan]), torch.tensor([63.5, 63.5, math.nan])
    assert_same_bits(qk.fake_quant(x, 0.5), expected)
    assert_same_bits(qk.fake_quant(x, torch.full((3,), 0.5)), expected)
    assert qk.quant(torch.cat([x, -x]), 0.5, 200).tolist() == [127, 127, 127, -128, -128, 127]
    assert qk.quant(torch.full((67,), 1e10), 1.0, 3, dtype=torch.uint8).tolist() == [255] * 67


def test_a_float_zero_point_is_rounded_to_even_first(backend):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5])
    for zero_point in (1, 1.0, torch.tensor(1.0), torch.tensor([1.4] * 4)):
        assert_same_bits(qk.fake_quant(x, 1.0, zero_point), torch.tensor([0.0, 2, 2, 0]))
    halves = torch.tensor([2.5, 3.5, 2.5 + 1e-12, -0.5], dtype=torch.float64)
    assert qk.fake_quant(torch.full((4,), 1e3), 1.0, halves).tolist() == [125, 123, 124, 127]


def test_divide_is_not_the_reciprocal(backend):
    x, scale = torch.tensor([2.25]), torch.tensor(0.3)
    assert (qk.quant(x, scale).item(), qk.quant(x, scale, divide=True).item()) == (8, 7)


def test_dequant_subtracts_exactly(backend):
    assert qk.dequant(torch.tensor([2_000_000_000], dtype=torch.int32), 1.0, -2_000_000_000).item() == 4e9


def test_subnormals_are_not_flushed(backend):
    x = torch.tensor([3.0, -5.0]) * 2.0**-149
    assert qk.quant(x, 2.0**-149, divide=True).tolist() == [3, -5]
    assert qk.quant(x, 1.0, rounding="ceil").tolist() == [1, 0]
    assert_same_bits(qk.fake_quant(x, 2.0**-149, divide=True), x)
