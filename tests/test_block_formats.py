"""The block formats' ops: each kernel against the reference, and the reference against values worked by hand.

conformance/test_formats.py holds the formats to the tools that define them.
"""

import dataclasses
import math

import pytest
import torch

import qk
from block_support import DTYPES, all_results, random_format, tie_rich, with_edges
from support import assert_as_reference, assert_same_bits

NAMED = list(qk.FORMATS.values())
named = pytest.mark.parametrize("format", NAMED, ids=list(qk.FORMATS))


def check(x, format, **options):
    y, restored, *_ = assert_as_reference(all_results, x, format, **options)
    assert_same_bits(restored, y)


def row(*values, length=32, dtype=torch.float32):
    return torch.tensor([[*values, *[0.0] * (length - len(values))]], dtype=dtype)


def codes_of(x, format, **options):
    return qk.block_quant(x, format, **options)[0].view(torch.uint8)[0].tolist()


@named
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_named_formats(kernel_backend, format, dtype):
    x = with_edges((20, 384), dtype, finite=bool(format.tensor_scale))
    check(x, format)
    assert_as_reference(qk.block_fake_quant, x, format)  # with no mask, which has loops of its own


BLOCKS = [(1, 32), (1, 16), (1, -1), (1, 4), (8, 1), (4, 8), (-1, 96), None]


@pytest.mark.parametrize("seed", range(48))
def test_any_format(kernel_backend, seed):
    format = random_format(seed, block=BLOCKS[seed % len(BLOCKS)])
    spreads = format.tensor_scale or format.block is None or -1 in format.block[:1]
    check(with_edges((16, 192), DTYPES[seed % 3], finite=spreads), format)


@pytest.mark.parametrize("name", ["mxfp4", "q4_0", "q4_1", "nvfp4"])
@pytest.mark.parametrize(
    ("shape", "block", "order"),
    [
        ((64,), (1, 32), (0,)),
        ((3, 16), (1, 16), (0, 1)),  # half a word of the mask is left over
        ((7, 1001), (1, -1), (0, 1)),
        ((3, 11008), (1, -1), (0, 1)),
        ((2, 40000), (1, -1), (0, 1)),
        ((300, 160), (1, 32), (0, 1)),  # several batches
        ((64, 24), (32, 1), (1, 0)),  # runs in memory, whose scales are then reordered
        ((24, 64), (1, 32), (1, 0)),
        ((32, 64), (1, 32), (1, 0)),  # columns
        ((1120, 48), (1, 16), (1, 0)),  # a row takes several batches, and the last blocks have no pair
        ((96, 7), (1, -1), (1, 0)),
        ((64, 320), (1, -1), (1, 0)),
        ((3, 128, 96), (1, 128, 1), (0, 1, 2)),
        ((2, 64, 3, 32), (1, 32, 1, 1), (2, 0, 1, 3)),
        ((2, 3, 5, 64), (32,), (0, 1, 2, 3)),
        ((6, 32, 3, 3), (1, 16, 1, 1), (0, 2, 3, 1)),
        ((6, 32, 3, 3), (1, 16, 1, 1), (0, 1, 2, 3)),  # lines that are shorter than a word of the mask
        ((3, 64, 45), (1, 32, 1), (0, 1, 2)),
        ((9, 1001), (1, -1), (0, 1)),
        ((5, 7), (1, 1), (0, 1)),
        ((), (1, -1), ()),
    ],
    ids=str,
)
def test_layouts(kernel_backend, name, shape, block, order):
    x = tie_rich([shape[d] for d in order]).permute([order.index(d) for d in range(len(shape))])
    check(x, dataclasses.replace(qk.FORMATS[name], block=block))


@named
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_named_formats_on_a_transposed_weight(kernel_backend, format, dtype):
    x = with_edges((64, 128), dtype, finite=bool(format.tensor_scale)).T.contiguous().T
    check(x, format)
    assert_as_reference(qk.block_fake_quant, x, format)
    assert all(each is None or each.is_contiguous() for each in qk.block_quant(x, format)[1:])


@pytest.mark.parametrize("name", ["float8_row", "int8_token", "nvfp4"])
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((256, 384), (128, 128)),
        ((32, 96), (16, 16)),
        ((10, 192), (5, 96)),
        ((4, 6, 8), (2, 2, 2)),
        ((4, 6, 64), (2, 2, 32)),
        ((70, 999), None),
        ((4, 6, 90), (2, 3, 45)),
        ((12, 64), (4, 8)),
        ((600, 4096), (-1, 1)),  # too tall for Triton to hold
    ],
    ids=str,
)
def test_blocks_with_several_sides(kernel_backend, name, shape, block):
    x, format = tie_rich(shape, torch.bfloat16), dataclasses.replace(qk.FORMATS[name], block=block)
    check(x, format)
    assert_as_reference(qk.block_fake_quant, x, format)


@pytest.mark.parametrize("name", ["int8_token", "float8_row"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_long_rows_of_16_bit_floats(kernel_backend, name, dtype):
    """The CPU scans these as integers, whose order depends on the signs."""
    x = tie_rich((10, 576), dtype).abs() + 0.5
    x[1::2] *= -1
    x[2:4, 77] *= -1
    x[4:, 200] = torch.tensor([math.nan, math.nan, math.inf, math.inf, -math.inf, -math.inf])
    x[5, 200:201].view(torch.int16).fill_(-1)  # a NaN with its sign set
    check(x, dataclasses.replace(qk.FORMATS[name], rule="range" if name == "int8_token" else "absmax"))


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_ct"])
@pytest.mark.parametrize("peak", [0, 70_000, -1])
def test_a_tensor_scale_comes_from_every_threads_share(threads, name, peak):
    x = tie_rich((131, 1568))
    x.view(-1)[peak] = -1000
    threads(3)
    assert_same_bits(qk.block_fake_quant(x, name), qk.block_fake_quant(x, name, qk.tensor_scale(x, name)))


@pytest.mark.parametrize("fields", [{}, {"divisor": 1e35}, {"rule": "range", "min_scale": 1e-36}], ids=str)
def test_quotients_that_are_rounded_to_bfloat16(kernel_backend, fields):
    """Each value of a binade meets each scale. The CPU's quicker rounding must not meet a huge quotient."""
    binade = torch.arange(128, 256) / 256
    x = torch.cat([binade.expand(128, -1), -4 * binade[:, None].expand(-1, 160)], 1).bfloat16()
    x[0] = 1  # this row's range is empty
    check(x, dataclasses.replace(qk.FORMATS["int8_token"], **fields))


def test_views(kernel_backend):
    x = tie_rich((9, 129))
    check(x[:, 1:], qk.FORMATS["int4_group"])
    check(x.flatten()[1:1025].view(8, 128), qk.FORMATS["nvfp4"])  # dense, but not aligned
    check(x[:1, :64].expand(3, 64), qk.FORMATS["q4_0"])


@pytest.mark.parametrize("block", [(1, 16), (1, 64), (1, 200), (8, 1), (32, 1), (16, 16), None], ids=str)
def test_threads_change_nothing(threads, block):
    x, format = tie_rich((256, 1600)), dataclasses.replace(qk.FORMATS["int4_group"], block=block)
    threads(3)
    split = all_results(x, format)
    threads(1)
    for ours, theirs in zip(split, all_results(x, format), strict=True):
        assert_same_bits(ours, theirs)


@named
def test_an_empty_tensor(backend, format):
    y, restored, _, codes, scale, *_ = all_results(torch.empty(0, 128), format)
    assert y.shape == restored.shape == codes.shape == (0, 128)
    assert scale.shape[0] == 0
    assert not format.tensor_scale or qk.tensor_scale(y, format) == 1


# Values worked by hand.


def test_the_four_powers_of_two(backend):
    # e2m1's top is 1.5 * 2^2, and its one bit of mantissa rounds 1.75 up.
    amax = torch.tensor([4.0, 4.5, 6.0, 6.0000005, 6.9999995, 7.0, 2.0**-125, 2.0**-149])
    for rule, exponents in {
        "pow2_floor": [0, 0, 0, 0, 0, 0, -127, -127],
        "pow2_ceil": [0, 1, 1, 1, 1, 1, -127, -127],
        "pow2_even": [0, 0, 0, 0, 0, 1, -127, -127],
        "pow2_rceil": [0, 0, 0, 1, 1, 1, -127, -127],
    }.items():
        scale = qk.block_quant(amax[:, None].expand(-1, 32), f"mxfp4,rule={rule}")[1]
        assert scale.dtype == torch.float8_e8m0fnu
        assert (scale.view(torch.uint8).flatten().int() - 127).tolist() == exponents


def test_the_least_power_of_two_rounds_as_it_is_stored(backend):
    x = row(2.0**-125, 2.0**-128, 3 * 2.0**-128)
    assert codes_of(x, "mxfp4")[:3] == [6, 1, 3]  # 4, 0.5 and 1.5 times 2^-127
    assert_same_bits(qk.block_fake_quant(x, "mxfp4"), x)


def test_ties(backend):
    x = row(6, 0.25, 0.75, 2.5, 5, -0.25, -3.5, -0.0)
    assert_same_bits(qk.block_fake_quant(x, "mxfp4"), row(6, 0, 1, 2, 4, -0.0, -4, -0.0))
    assert_same_bits(qk.block_fake_quant(x, "gguf_mxfp4"), row(6, 0, 0.5, 2, 4, 0, -3, 0))
    assert qk.block_quant(row(127, 0.5, -1.5, 2.5), "q8_0")[0][0, :4].tolist() == [127, 1, -2, 3]
    # 0.49999997 + 8.5 rounds up to 9.
    assert qk.block_quant(row(-8, 0.5, -1.5, 0.49999997, 7.6), "q4_0")[0][0, :5].tolist() == [-8, 1, -1, 1, 7]


@pytest.mark.parametrize("block", [(1, 32), (1, 4)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_signed_max_takes_the_first_of_equal_magnitudes(backend, block, transposed):
    x = torch.cat([row(1, 8, -8), row(1, -8, 8), *[row()] * 30])
    x = x.T.contiguous().T if transposed else x
    scale = qk.block_quant(x, dataclasses.replace(qk.FORMATS["q4_0"], block=block))[1]
    assert_same_bits(scale[:3, 0], torch.tensor([-1, 1, -0.0], dtype=torch.float16))


def test_offsets(backend):
    x = row(-3, 12, 0.5, 1.5, length=4)
    for offset, stored, codes in (
        ("zero_point", -5, [-8, 7, -5, -3]),
        ("min", -3, [-8, 7, -4, -4]),
        ("mid", 5, [-8, 7, -4, -4]),
    ):
        results = qk.block_quant(x, qk.Format("int4", (1, 4), "range", offset=offset))
        assert [each[0].tolist() for each in results] == [codes, [1], [stored]]


def test_a_tensor_scale(backend):
    x = row(5376, *[0] * 15, 12, 7)
    assert (qk.tensor_scale(x, "nvfp4"), qk.tensor_scale(x, "nvfp4_ct")) == (2, 0.5)
    for name in ("nvfp4", "nvfp4_ct"):
        assert qk.block_quant(x, name)[1].float().tolist() == [[448, 1]]
        assert qk.block_fake_quant(x, name)[0, 16:18].tolist() == [12, 8]
    assert qk.block_quant(x, "nvfp4", 4.0)[1].float().tolist() == [[224, 0.5]]
    assert qk.block_quant(x, "nvfp4", torch.tensor(4.0))[1].float().tolist() == [[224, 0.5]]


def test_the_least_normal_scale_follows_the_input(backend):
    for dtype in DTYPES:
        assert qk.block_quant(row(dtype=dtype), "int4_group")[1].item() == torch.finfo(dtype).smallest_normal


@named
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_zero_block_gives_zeros(backend, format, dtype):
    x = torch.zeros(2, 128, dtype=dtype)
    assert not qk.block_fake_quant(x, format).any()
    x[0] = 1
    assert not qk.block_fake_quant(x, format)[1].any()
    assert format.storage != "e8m0" or not qk.block_quant(x, format)[1][1].view(torch.uint8).any()


def test_a_scale_that_vanishes_gives_code_zero(backend):
    assert codes_of(row(1e6, *[0] * 15, -1e-3, 1e-3), "nvfp4_ct")[16:18] == [0, 0]
    assert codes_of(row(1e-37, -1e-37), "q8_0")[:2] == [0, 0]  # 1 / u overflows
    assert codes_of(row(1e-20, -1e-20), "q8_0")[:2] == [
        127,
        256 - 127,
    ]  # ggml rounds before it stores the scale


@named
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spoils_its_block(backend, format, bad):
    x = tie_rich((2, 256))
    x[1, 130] = bad
    length = 256 if format.block[-1] == -1 else format.block[-1]
    spoiled = torch.zeros(2, 256 // length, dtype=torch.bool)
    spoiled[1, 130 // length] = True
    spoiled |= bool(format.tensor_scale)
    assert torch.equal(qk.block_fake_quant(x, format).isnan(), spoiled.repeat_interleave(length, 1))
    assert torch.equal(qk.block_quant(x, format)[1].float().isnan(), spoiled)


@pytest.mark.parametrize("name", ["float8_row", "int8_token", "mxfp4", "q4_1"])
@pytest.mark.parametrize("transposed", [False, True])
def test_given_ranges_replace_the_blocks_own(backend, name, transposed):
    format = dataclasses.replace(qk.FORMATS[name], block=(1, 96))
    x = tie_rich((192, 5)).T if transposed else tie_rich((5, 192))
    low, high = x.reshape(10, 96).aminmax(dim=1)
    for ours, theirs in zip(
        all_results(x, format, min_val=low, max_val=high), all_results(x, format), strict=True
    ):
        assert_same_bits(ours, theirs)
    narrower = qk.block_fake_quant(x, format, min_val=low / 16, max_val=high / 16)
    assert torch.equal(narrower.abs().amax(1) < x.abs().amax(1) / 4, torch.ones(5, dtype=torch.bool))


# Gradients.


def saved_bytes(function):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        return function(), sum(sizes)


@named
def test_what_is_saved(backend, format):
    x = tie_rich((4, 128)).requires_grad_()
    y, saved = saved_bytes(lambda: qk.block_fake_quant(x, format))
    assert saved == (x.numel() // 8 if format.gradient == "masked" else 0)
    y.backward(grad := torch.randn_like(y))
    assert format.gradient == "masked" or torch.equal(x.grad, grad)


def test_a_masked_gradient_stops_where_a_value_was_clamped(backend):
    for format, values, passes in [
        ("int4", [7.5, -7.5, 7.4], [0, 1, 1]),  # R(7.5) is 8
        ("mxfp4,rule=pow2_floor,gradient=masked", [6.5, -6.0000005, 6, -1], [0, 0, 1, 1]),
    ]:
        x = row(*values).requires_grad_()
        qk.block_fake_quant(x, format).sum().backward()
        assert x.grad[0, : len(values)].tolist() == passes


@pytest.mark.parametrize("name", ["int4_group", "int4_group,block=2x1", "nvfp4"])
def test_switched_off(backend, name):
    x = with_edges((2, 64), torch.bfloat16).requires_grad_()
    y = torch.ops.qk.block_fake_quant(x, name, enabled=torch.zeros(1, dtype=torch.uint8))
    assert_same_bits(y, x)
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


# Tracing.


@pytest.mark.parametrize("name", ["int8_token", "nvfp4", "mxfp8", "q4_1"])
def test_opcheck(name):
    ops, x = torch.ops.qk, tie_rich((4, 64))
    codes, scale, offset = ops.block_quant(x, name)
    g = qk.tensor_scale(x, name) if name == "nvfp4" else None
    torch.library.opcheck(ops.block_fake_quant, (x.clone().requires_grad_(), name))
    # The other checks do arithmetic on each tensor, which torch lacks for float8.
    for op, arguments in ((ops.block_quant, (x, name)), (ops.block_dequant, (codes, scale, offset, name, g))):
        torch.library.opcheck(op, arguments, test_utils="test_faketensor")


class Everything(torch.nn.Module):
    def forward(self, x):
        format = dataclasses.replace(qk.FORMATS["nvfp4"], block=(1, 32))
        g = qk.tensor_scale(x, format)
        codes, scale, offset = qk.block_quant(x, format, g)
        restored = qk.block_dequant(qk.unpack(qk.pack(codes, 4), 4), scale, offset, format, g)
        return restored, qk.block_fake_quant(x, "int4_group"), qk.block_fake_quant(x, qk.FORMATS["mxfp6"])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)])
def test_compiled_code_gives_the_same_bits(compiler):
    torch.compiler.reset()
    compiled = torch.compile(Everything(), backend=compiler, fullgraph=True)
    for rows in (4, 6, 9):
        x = tie_rich((rows, 64)).requires_grad_()
        ours, theirs = (
            [*(y := f(x)), *torch.autograd.grad((y[1] + y[2]).sum(), x)] for f in (compiled, Everything())
        )
        for actual, expected in zip(ours, theirs, strict=True):
            assert_same_bits(actual, expected)


def test_an_exported_program_takes_any_batch(tmp_path):
    program = torch.export.export(
        Everything(), (torch.randn(4, 64),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    assert "qk._" not in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    x = tie_rich((7, 64))
    for actual, expected in zip(
        torch.export.load(tmp_path / "model.pt2").module()(x), Everything()(x), strict=True
    ):
        assert_same_bits(actual, expected)


# Bad calls.

X = torch.ones(2, 64)
CODES, SCALE, OFFSET = qk.block_quant(X, "q4_1")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("op", "args", "options", "message"),
    [
        (qk.block_fake_quant, (X, "mxfp5"), {}, "format is 'mxfp5', but must be one of int4_group, "),
        (qk.block_fake_quant, (X, "mxfp4,colour=red"), {}, "no field colour"),
        (qk.block_fake_quant, (X, torch.int4), {}, "format is of type dtype"),
        (qk.block_fake_quant, (X[:, :48], "mxfp4"), {}, r"block is \[1, 32\], but must divide .* \[2, 48\]"),
        (qk.block_fake_quant, (X[0], "mxfp4,block=2x32"), {}, r"block is \[2, 32\], but x has shape \[64\]"),
        (qk.block_fake_quant, (X.double(), "mxfp4"), {}, "x is float64, but must be float32, bfloat16 or"),
        (qk.block_fake_quant, (X, "mxfp4", 2.0), {}, "tensor_scale is given, but the format has none"),
        (qk.block_quant, (X, "nvfp4", X), {}, "tensor_scale has shape"),
        (qk.block_quant, (X, "nvfp4"), {"min_val": X}, "only one of min_val and max_val"),
        (qk.block_quant, (X, "nvfp4"), {"min_val": X, "max_val": X}, r"a value for each of \[2, 4\] blocks"),
        (qk.block_quant, (X, "q4_0"), {"min_val": X, "max_val": X}, "signed_max needs more than a range"),
        (qk.tensor_scale, (X, "mxfp4"), {}, "the format has no tensor scale"),
        (qk.block_dequant, (CODES, SCALE, None, "q4_1"), {}, "offset is missing"),
        (
            qk.block_dequant,
            (CODES.char(), SCALE, OFFSET, "q4_0"),
            {},
            "offset is given, but the format has none",
        ),
        (qk.block_dequant, (CODES, SCALE, None, "q4_0"), {}, "codes is uint8, but must be int8"),
        (
            qk.block_dequant,
            (CODES, SCALE.float(), OFFSET, "q4_1"),
            {},
            "scale has dtype float32, but the format's has float16",
        ),
        (qk.block_dequant, (CODES, SCALE[:1], OFFSET, "q4_1"), {}, r"scale has shape \[1, 2\]"),
        (
            qk.block_dequant,
            (CODES, CODES[:, :4], None, "nvfp4"),
            {},
            r"tensor_scale is missing.*qk.tensor_scale",
        ),
    ],
)
def test_bad_calls(device, op, args, options, message):
    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) else value

    with pytest.raises(RuntimeError, match=message):
        op(*map(moved, args), **{name: moved(value) for name, value in options.items()})


@pytest.mark.parametrize("g", [0.0, -1.0, math.inf])
def test_a_bad_tensor_scale(g):
    with pytest.raises(RuntimeError, match=r"tensor_scale holds .*, but must be finite and positive"):
        qk.block_fake_quant(X, "nvfp4", g)
