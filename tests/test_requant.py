"""requant and requant_fixed against the reference and known answers."""

import itertools

import pytest
import torch

import qk
from support import (
    ARITHMETICS,
    INT32_MAX,
    INT32_MIN,
    INTEGERS,
    ROUNDINGS,
    assert_as_reference,
    assert_same_bits,
    integers,
    zero_points,
)

RATIOS = [
    0.0,
    2.0**-33,
    2.0**-24,
    3e-5,
    2.0**-7,
    0.1,
    0.119,
    0.125,
    0.25,
    0.5,
    0.75,
    1.0,
    3.0,
    1e5,
    2.0**31,
    1e30,
]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_every_arithmetic_and_rounding(kernel_backend, arithmetic, rounding):
    x, options = integers((700,)), {"arithmetic": arithmetic, "rounding": rounding}
    for ratio in RATIOS:
        assert_as_reference(qk.requant, x, ratio / 4, None, 0.25, -3, **options)
        assert_as_reference(qk.requant, x, ratio * 0.3, 7, 0.3, 130, dtype=torch.uint8, **options)
    for ratios in (RATIOS, RATIOS[:7]):
        scale, bias = torch.tensor(ratios, dtype=torch.float64), integers((len(ratios),))
        for dtype in INTEGERS:
            for axis, shape in [(0, (len(ratios), 96)), (1, (96, len(ratios)))]:
                arguments = integers(shape), scale, None, 1.0, zero_points(bias.shape)
                assert_as_reference(
                    qk.requant, *arguments, axis=axis, bias=bias >> 20, dtype=dtype, **options
                )


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("x_dtype", INTEGERS)
def test_every_dtype(kernel_backend, x_dtype, arithmetic):
    x = integers((300,), x_dtype)
    for dtype in INTEGERS:
        for options in ({}, {"quant_min": 5, "quant_max": 100}, {"clamp": False}):
            assert_as_reference(
                qk.requant, x, 0.05, 120, 0.06, 128, arithmetic=arithmetic, dtype=dtype, **options
            )


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_wrapping_on_either_side_of_a_small_ratio(kernel_backend, arithmetic):
    x, options = integers((700,)), {"arithmetic": arithmetic, "clamp": False}
    for ratio, offset, zero_point in itertools.product((0.119, 1.5), (None, -7), (3, INT32_MAX)):
        for dtype in (torch.int8, torch.uint8, torch.int32):
            assert_as_reference(qk.requant, x, ratio, offset, 1.0, zero_point, dtype=dtype, **options)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_offsets_at_the_ends_of_int32(kernel_backend, arithmetic):
    ends = [INT32_MIN, -(2**24) - 1, -(2**20), -1, 0, 2**20, 2**20 + 1, INT32_MAX]
    bias, input_zero_point, output_zero_point = torch.cartesian_prod(*[int32(ends)] * 3).T
    x = torch.cat([int32(ends).expand(len(bias), -1), integers((len(bias), 9))], dim=1)
    for ratio in (2.0**-25, 1.0, 5.0):
        for zero_point in (output_zero_point, 2**20):
            for options in ({}, {"dtype": torch.int32}, {"dtype": torch.int32, "clamp": False}):
                arguments = x, ratio, input_zero_point, 1.0, zero_point
                assert_as_reference(
                    qk.requant, *arguments, axis=0, bias=bias, arithmetic=arithmetic, **options
                )


@pytest.mark.parametrize("double_round", [False, True])
@pytest.mark.parametrize("rounding", [None, *ROUNDINGS])
def test_requant_fixed_at_every_shift(kernel_backend, rounding, double_round):
    multipliers = [0, 1, 3, 12345, 2**29, 2**30 - 1, 2**30, 2**30 + 1, 1518500250, INT32_MAX]
    options = {"axis": 0, "rounding": rounding, "double_round": double_round}
    for first_shift in (0, 34):
        multiplier, shift = torch.cartesian_prod(int32(multipliers), torch.arange(first_shift, 63).int()).T
        x = integers((len(shift), 64))
        x[:, :32] = (2 * torch.randint(-8, 8, (32,)) + 1) << torch.arange(32)  # ties, for the powers of two
        for dtype in (torch.int8, torch.int16, torch.int32):
            assert_as_reference(qk.requant_fixed, x, multiplier, shift, None, 3, dtype=dtype, **options)


@pytest.mark.parametrize(("target", "double_round"), [("tosa_single", False), ("tosa_double", True)])
def test_requant_fixed_defaults_are_tosas(backend, target, double_round):
    x = torch.arange(-500, 500, dtype=torch.int32)
    for ratio in (0.25, 0.1, 0.5):
        fixed = qk.requant_fixed(x, *qk.quantize_multiplier(ratio), double_round=double_round)
        assert_same_bits(fixed, qk.requant(x, ratio, 0, 1.0, 0, target=target))


COLUMNS = [
    "gemmlowp",
    "ruy_x86",
    "tosa_single",
    "tvm_tonearest",
    "xnnpack",
    "litert_reference_fc",
    "mlir",
    "ascend",
]


@pytest.mark.parametrize(
    ("v", "ratio", "zero_point", "expected"),
    [
        (1, 0.5, 1, [2, 2, 2, 2, 1, 2, 1, 1]),
        (-3, 0.5, 0, [-1, -1, -1, -2, -2, -2, -1, -2]),
        (1, 0.25, 0, [1, 1, 0, 0, 0, 0, 0, 0]),
        (-3, 0.25, 0, [-1, 0, -1, -1, -1, -1, 0, -1]),
        (-6, 0.25, 0, [-2, -1, -1, -2, -2, -2, -1, -2]),
        (1255, 0.1, 0, [126, 126, 126, 126, 126, 126, 125, 125]),
        (41943041, 2.0**-24, 0, [3, 3, 3, 3, 2, 3, 2, 2]),
    ],
)
def test_where_the_targets_part(backend, v, ratio, zero_point, expected):
    results = [
        qk.requant(int32([v]), torch.tensor(ratio), 0, 1.0, zero_point, target=name).item()
        for name in COLUMNS
    ]
    assert results == expected


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_a_huge_accumulator_keeps_its_sign(backend, arithmetic):
    x = int32([2_000_000_000, -2_000_000_000])
    assert qk.requant(x, 0.75, 0, 1.0, 0, arithmetic=arithmetic).tolist() == [127, -128]


def test_the_scalar_overload(backend):
    x = integers((100,))
    expected = qk.requant(x, 0.05, 120, 0.06, 128, dtype=torch.uint8, bias=-4)
    assert_same_bits(
        torch.ops.qk.requant(x, 0.05, 120, 0.06, 128, dtype=torch.uint8, bias=int32(-4)), expected
    )
    assert_same_bits(torch.ops.qk.requant(x, 0.05, None, 0.06, None), qk.requant(x, 0.05, 0, 0.06, 0))
    assert_same_bits(
        torch.ops.qk.requant(x, torch.tensor(0.5), 1, torch.tensor(2.0), 2), qk.requant(x, 0.5, 1, 2, 2)
    )


def test_parameters_along_different_axes(kernel_backend):
    per_token, per_channel = torch.rand(3, 5, 1, dtype=torch.float64) / 100, torch.rand(40) + 0.5
    assert_as_reference(
        qk.requant, integers((1, 5, 40)), per_token[:1], None, per_channel, 1, axis=-1, bias=integers((40,))
    )


def test_wrap_keeps_the_low_bits(backend):
    x = int32([127, 128, 300, -129])
    assert qk.requant(x, 1.0, 0, 1.0, 0, clamp=False).tolist() == [127, -128, 44, 127]
    assert qk.requant(x, 1.0, 0, 1.0, 0, clamp=False, overflow="WRAP", dtype=torch.uint8).tolist() == [
        127,
        128,
        44,
        127,
    ]


def test_raise_gives_the_count_and_the_first_index(backend):
    x = torch.zeros(2, 3, 4, 5, dtype=torch.int32).contiguous(memory_format=torch.channels_last)
    assert not qk.requant(x, 1.0, 0, 1.0, 0, clamp=False, overflow="raise").any()
    x[0, 2, 0, 0], x[0, 1, 3, 4], x[1, 2, 3, 4] = (
        128,
        -129,
        999,
    )  # the first in memory is not the first by index
    out = torch.full_like(x, 7, dtype=torch.int8)
    with pytest.raises(
        RuntimeError, match=r"overflow: 3 of 120 .* int8; the first is at index 39, .*x\[0, 1, 3, 4\]"
    ):
        qk.requant(x, 1.0, 0, 1.0, 0, clamp=False, overflow="raise", out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("value", "dtype"), [(INT32_MAX, torch.int32), (INT32_MIN, torch.int32), (INT32_MIN, torch.uint8)]
)
def test_raise_sees_a_sum_that_leaves_int32(backend, value, dtype):
    with pytest.raises(RuntimeError, match="overflow: 1 of 1"):
        qk.requant_fixed(int32([value]), 1, 0, None, value, dtype=dtype, clamp=False, overflow="raise")
