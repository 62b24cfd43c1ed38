"""The integer model's ops, each against its definition in exact arithmetic."""

import itertools
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F

import qk
from qk._formats import AffineFormat
from qk.deploy import RUNTIMES, Add, AveragePool, Grid, IntegerLayer, Mean, Rescale, Selection, Table
from qk.deploy.pooling import Window
from qk.deploy.runtimes.fma import fma
from qk.quantization._graph.layer import Layer
from support import assert_same_bits

ORT = RUNTIMES["onnxruntime"]
LINEAR = Layer("block.fc", "linear", {})


def grid(scale, zero_point=0, dtype=torch.int8, bounds=None):
    scale = torch.as_tensor(scale, dtype=torch.float32)
    zero_point = torch.as_tensor(zero_point).expand(scale.shape)
    narrowed = dict(zip(("quant_min", "quant_max"), bounds or (), strict=False))
    return Grid(
        scale, zero_point, AffineFormat.of(dtype, axis=0 if scale.dim() else None, divide=True, **narrowed)
    )


def integers(on, *shape):
    return torch.randint(on.quant_min, on.quant_max + 1, shape).to(on.dtype)


def layer(op, weight, input_grid, output_grid=None, bias=None, weight_grid=None, target="xnnpack"):
    """`weight` holds the integers."""
    weight_grid = weight_grid or grid(1.0)
    weight = weight_grid.dequantize(weight)
    return IntegerLayer(op, weight, bias, input_grid, weight_grid, output_grid, RUNTIMES[target])


def to_float32(value):
    """The float32 nearest to a fraction, with ties to even."""
    if not value:
        return Fraction(0)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (exponent - 23)
    return round(value / step) * step


def conv_in_int64(x, weight, stride, padding, dilation, groups, pad_with):
    """One tap at a time, on an input that is really padded."""
    x = F.pad(x.long(), [amount for amount in reversed(padding) for _ in range(2)], value=pad_with) - pad_with
    total = 0
    for tap in itertools.product(*map(range, weight.shape[2:])):
        geometry = zip(tap, weight.shape[2:], x.shape[2:], stride, dilation, strict=True)
        window = x[(..., *(slice(i * d, n - (k - 1 - i) * d, s) for i, k, n, s, d in geometry))]
        taps = weight[(..., *tap)].long().unflatten(0, (groups, -1))
        taps = taps.reshape(*taps.shape, *[1] * len(tap))
        total = total + (window.unflatten(1, (groups, 1, -1)) * taps).sum(3).flatten(1, 2)
    return total


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "options"),
    [
        ((2, 4, 9, 8), (6, 4, 3, 3), ((1, 1), (1, 1), (1, 1), 1)),
        ((2, 4, 9, 8), (6, 2, 3, 2), ((2, 1), (2, 0), (1, 2), 2)),
        ((2, 4, 9, 8), (4, 1, 3, 3), ((2, 2), (1, 1), (1, 1), 4)),
        ((2, 4, 17), (6, 2, 5), ((3,), (4,), (2,), 2)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_convolution_pads_with_the_zero_point(input_shape, weight_shape, options, dtype):
    channels = weight_shape[0]
    input_grid, weight_grid = (
        grid(0.1, 37, dtype),
        grid(torch.rand(channels) + 0.1, torch.arange(channels) - 2),
    )
    x, weight = integers(input_grid, *input_shape), integers(weight_grid, *weight_shape)
    op = Layer("conv", "conv", dict(zip(("stride", "padding", "dilation", "groups"), options, strict=True)))
    conv = layer(op, weight, input_grid, weight_grid=weight_grid)

    centered = weight.long() - weight_grid.zero_point.reshape(-1, *[1] * (x.dim() - 1))
    sums = torch.int64 if dtype == torch.int16 else torch.int32
    assert_same_bits(conv(x), conv_in_int64(x, centered, *options, pad_with=37).to(sums))
    assert_same_bits(conv(x[0]), conv(x)[0])


@pytest.mark.parametrize("op", ["linear", "conv"])
def test_sums_are_exact_far_past_float32_under_any_precision_setting(op, monkeypatch):
    input_grid = grid(1.0, 0, torch.uint8)
    x = torch.randint(200, 256, (16, 6400, 3, 3), dtype=torch.uint8)
    weight = torch.randint(100, 128, (2, 6400, 3, 3), dtype=torch.int8)
    expected = (x.flatten(1).long() @ weight.flatten(1).long().T).int()
    assert expected.min() > 2**30
    if op == "linear":
        x, weight = x.flatten(1), weight.flatten(1)

    # Without oneDNN, torch gives a float32 3x3 convolution of this batch size to NNPACK's Winograd.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert_same_bits(layer(Layer(op, op, {}), weight, input_grid)(x).flatten(1), expected)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("target", ["gemmlowp", "tosa_single"])
def test_multipliers_and_shifts_reproduce_a_layer(backend, target):
    input_grid, output_grid = grid(0.02, -5), grid(0.11, -20)._narrowed(0, 6)
    weight_grid = grid(torch.rand(5) / 10 + 0.01, bounds=(-8, 7))
    x, weight, bias = integers(input_grid, 3, 7, 400), integers(weight_grid, 5, 400), torch.randn(5)
    linear = layer(LINEAR, weight, input_grid, output_grid, bias, weight_grid, target)

    sums = ((x.long() + 5).unsqueeze(-2) * weight).sum(-1).int()
    options = {"axis": -1, "bias": linear.bias, "double_round": target == "gemmlowp"}
    expected = qk.requant_fixed(sums, linear.multiplier, linear.shift, 0, -20, **options).clamp(-20, 35)
    assert (expected.min(), expected.max()) == (-20, 35)
    assert_same_bits(linear(x), expected)
    assert ((linear.bias * linear.accumulator_scale - bias).abs() <= linear.accumulator_scale / 2).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_is_refused_from_the_first_value_that_does_not_fit(sign):
    input_grid, weight = grid(1.0, 0, torch.uint8), torch.full((2, 1000), sign * 100, dtype=torch.int8)
    limit = 2**31 - 1 if sign > 0 else -(2**31)
    bias = torch.tensor([0, limit - sign * 255 * 100 * 1000], dtype=torch.float64)

    fits = layer(LINEAR, weight, input_grid, bias=bias)
    assert fits(torch.full((1000,), 255, dtype=torch.uint8))[1] == limit
    with pytest.raises(ValueError, match=r"block\.fc: channel 1's accumulator can reach .* int32"):
        layer(LINEAR, weight, input_grid, bias=bias + sign)


@pytest.mark.parametrize("value", [2.0**31, -3e9, torch.inf, torch.nan])
def test_a_bias_must_fit_int32(value):
    with pytest.raises(ValueError, match=r"block\.fc: channel 0's bias is .* int32"):
        layer(LINEAR, torch.zeros(1, 4, dtype=torch.int8), grid(1.0), bias=torch.tensor([value]))


def test_fma_rounds_once():
    # The first products are ties of float32, which an addend too small for float64 must decide.
    a = torch.cat([torch.tensor([4097.0, 4097.0, -4097.0, 4099.0, 4097.0]), torch.randn(300)])
    b = torch.cat([torch.full((5,), 4097.0), torch.randn(300)])
    c = torch.cat(
        [torch.tensor([1e-20, -1e-20, -1e-20, -1e-20, 0]), torch.randn(300) * torch.logspace(-9, 9, 300)]
    )
    operands = zip(a.tolist(), b.tolist(), c.tolist(), strict=True)
    expected = torch.tensor(
        [float(to_float32(Fraction(x) * Fraction(y) + Fraction(z))) for x, y, z in operands]
    )

    assert_same_bits(fma(a, b, c), expected)
    assert not torch.equal((a.double() * b + c).float(), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_add_follows_its_formula(backend, dtype):
    grids = [
        grid(0.03, 3, dtype),
        grid(0.09, 131, dtype),
        grid(0.06, 77, dtype),
    ]  # half of the sums are near ties
    a, b = integers(grids[0], 400), integers(grids[1], 400)
    sa, sb, sc = (Fraction(float(each.scale)) for each in grids)
    ra, rb = to_float32(sa / sc), to_float32(sb / sc)
    offset = to_float32(77 - to_float32(ra * 3 + to_float32(rb * 131)))
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    sums = torch.tensor([round(to_float32(x * ra + to_float32(y * rb + offset))) for x, y in pairs])

    assert_same_bits(Add(*grids, ORT)(a, b), sums.clamp(grids[2].quant_min, grids[2].quant_max).to(dtype))


def test_int8_adds_as_uint8_does():
    parameters = [(0.03, 3), (0.09, 131), (0.06, 77)]
    unsigned = Add(*(grid(scale, zero_point, torch.uint8) for scale, zero_point in parameters), ORT)
    signed = Add(*(grid(scale, zero_point - 128) for scale, zero_point in parameters), ORT)
    a = torch.arange(256)
    b = a[:, None]
    assert_same_bits(
        signed((a - 128).char(), (b - 128).char()).int() + 128, unsigned(a.byte(), b.byte()).int()
    )


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_a_table_holds_every_input(dtype):
    input_grid, output_grid = grid(0.013, 9, dtype), grid(2 / 256, 128, torch.uint8)
    q = torch.arange(input_grid.quant_min, input_grid.quant_max + 1).flip(0).to(dtype)
    exact = (((q.double() - 9) * input_grid.scale).tanh() * 128 + 128).clamp(0, 255)
    assert (Table("tanh", input_grid, output_grid, ORT)(q) - exact).abs().max() < 0.5001


def test_requantize_takes_the_targets_rounding():
    q = torch.tensor([-17, 14], dtype=torch.int8)  # -2.5 and 1.375 on the new grid
    results = {"xnnpack": [-1, 2], "onnxruntime": [-1, 2], "gemmlowp": [-2, 3], "ruy_x86": [-1, 3]}
    for target, expected in results.items():
        assert Rescale(grid(1.0, 3), grid(8.0, 1), RUNTIMES[target])(q).tolist() == expected


def test_max_pooling_ignores_the_padding():
    q = torch.randint(-128, -100, (2, 3, 20, 20), dtype=torch.int8).to(memory_format=torch.channels_last)
    pooled = Selection("max_pool2d", "default", grid(1.0, 5))(q, [3, 3], [2, 2], [1, 1])
    assert_same_bits(pooled, F.pad(q, [1] * 4, value=-128).unfold(2, 3, 2).unfold(3, 3, 2).amax((4, 5)))


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pooling_divides_as_torch_does(rank, ceil_mode, count_include_pad):
    window = Window((3,) * rank, (2,) * rank, (1,) * rank, ceil_mode, count_include_pad)
    input_grid, output_grid = grid(0.25, -7), grid(0.37, 11)
    q = integers(input_grid, 2, 3, *(8, 10)[:rank])
    exact = window.average((q.double() + 7) * 0.25) / output_grid.scale + 11
    for target in ("onnxruntime", "cmsis_nn_single"):
        pooled = AveragePool("pool", window, input_grid, output_grid, RUNTIMES[target])(q)
        assert (pooled - exact).abs().max() < 0.5001


def test_a_mean_breaks_ties_as_the_target_does():
    q = torch.tensor([[[3, 4], [2, 3], [-2, -1]]], dtype=torch.int8)  # 2.5, 1.5 and -2.5 from the zero point
    results = {"fbgemm": [3, 3, -1], "xnnpack": [4, 2, -2], "tvm_tonearest": [4, 3, -2], "mlir": [3, 2, -1]}
    for target, expected in results.items():
        mean = Mean("pool", (-1,), False, grid(0.5, 1), grid(0.5, 1), RUNTIMES[target])
        assert mean(q).tolist() == [expected]


def test_a_mean_that_could_overflow_is_refused():
    wide = grid(1.0, 0, torch.int16)
    with pytest.raises(ValueError, match="pool: a sum of 90000 values"):
        Mean("pool", (0, 1), False, wide, wide, ORT)(integers(wide, 300, 300))
