"""What Triton compiles for the affine ops and the observer."""

import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from qk.triton_kernels import run
from qk.triton_kernels.launch import EXACT

from qk._ops import table
from qk._ops.backends.kernels import Outputs
from qk._ops.plan import plan
from qk._ops.results import empty_mask
from qk.ascend import DeqScale
from triton_code import (
    INEXACT,
    OPS,
    compiled,
    cuobjdump,
    inexact_signs,
    number,
    on_device,
    slow_signs,
    sums_scattered_lanes,
)

# For a batch size: x's shape, the parameters' shape (None for numbers on the host), and the options.
LAYOUTS = {
    "numbers": lambda n: ((n, 1001), None, {}),
    "per_tensor": lambda n: ((n, 1001), (), {}),
    "channels_first": lambda n: ((n, 64, 56, 56), (64,), {"axis": 1}),
    "odd_channels_first": lambda n: ((n, 3, 7, 7), (3,), {"axis": 1}),
    "channels_last": lambda n: ((n, 1001), (1001,), {"axis": 1}),
    "groups": lambda n: ((n, 4096), (n, 128), {"block_size": [1, 32]}),
    "short_tiles": lambda n: ((300 * n, 300), (-(-300 * n // 128), 3), {"block_size": [128, 128]}),
}


def call(op, layout, dtype, /, *, batch=33, scale=0.3, zero_point=3, **options):
    """Runs one of the ops that take scales and zero points."""
    shape, parameter_shape, granularity = LAYOUTS[layout](batch)
    x = on_device(shape, dtype)
    if parameter_shape is None:
        scale, zero_point = number(scale), number(zero_point)
    else:
        scale, zero_point = on_device(parameter_shape), on_device(parameter_shape, torch.int32)
    arguments = {
        "requant": (x, scale, number(1), number(0.5), zero_point),
        "requant_fixed": (x, zero_point, zero_point),
        "_lsq": (x, x, scale, zero_point),
    }.get(op, (x, scale, zero_point))
    if op == "requant" and parameter_shape:
        options["bias"] = zero_point
    OPS[op](*arguments, **granularity, **options)


HOT = [
    (op, layout, dtype)
    for op, dtype in [
        ("requant", torch.int32),
        ("dequant", torch.int8),
        ("quant", torch.float32),
        ("fake_quant", torch.float32),
        ("_fake_quant_with_mask", torch.bfloat16),
    ]
    for layout in LAYOUTS
    if layout != "short_tiles" and (op, layout) != ("requant", "groups")
]


@pytest.mark.parametrize(("op", "layout", "dtype"), HOT, ids=str)
def test_hot_kernels_are_wide_and_exact(op, layout, dtype):
    (kernel,) = compiled(call, op, layout, dtype)
    assert not slow_signs(kernel) | inexact_signs(kernel)


@pytest.mark.parametrize(("op", "layout", "dtype"), [r for r in HOT if r[1] != "channels_last"], ids=str)
def test_by_runs_leaves_room_for_five_blocks(op, layout, dtype):
    (kernel,) = compiled(call, op, layout, dtype)
    (registers,) = re.findall(r"REG:(\d+)", cuobjdump(kernel, "-res-usage"))
    assert kernel.name == "by_runs"
    assert int(registers) < 96


@pytest.mark.parametrize(("op", "layout", "dtype"), HOT, ids=str)
def test_a_new_batch_size_does_not_compile_again(op, layout, dtype):
    batches = [1, 2, 16, 33, 4096, 2**22 + 1, 2**24]  # the last two give more than 2^31 elements
    assert len({compiled(call, op, layout, dtype, batch=batch)[0].hash for batch in batches}) == 1


@pytest.mark.parametrize("layout", ["numbers", "channels_first", "channels_last", "groups"])
def test_lsq(layout):
    launches = [compiled(call, "_lsq", layout, torch.float32, batch=batch) for batch in (1, 16, 33, 2**24)]
    (kernel,) = {kernel for (kernel,) in launches}
    assert not inexact_signs(kernel)
    assert not slow_signs(kernel) & {"spills", "integer division"}


@pytest.mark.parametrize(
    ("op", "dtype"), [("requant", torch.int32), ("quant", torch.float32), ("fake_quant", torch.float32)]
)
def test_new_values_do_not_compile_again(op, dtype):
    values = [(0.3, 3, -128, 127), (1.0, 1, 1, 16), (2.0**-100, 0, 0, 1), (16.0, -(2**23), -16, 0)]
    keys = {
        compiled(call, op, "numbers", dtype, scale=s, zero_point=z, quant_min=low, quant_max=high)[0].hash
        for s, z, low, high in values
    }
    assert len(keys) == 1


def test_a_new_block_size_does_not_compile_again():
    x = on_device((8, 6144))
    keys = {
        compiled(OPS["fake_quant"], x, on_device((8, 6144 // block)), block_size=[1, block])[0].hash
        for block in (16, 32, 48, 128)
    }
    assert len(keys) == 1


def observe(op, layout, dtype, /, *, batch=33, switches=True, **options):
    shape, groups, granularity = OBSERVED[layout](batch)
    state = *(on_device(groups) for _ in range(3)), on_device(groups, torch.int32)
    if switches:
        options |= {"enabled": on_device((1,), torch.uint8), "eps": on_device((1,))}
    if options.pop("folded", False):
        options |= {"gain": on_device(groups), "unfold": True}
    if op != "observe":
        options |= {"with_mask": True, "fake_quant_enabled": options.get("enabled")}
    OPS[op](on_device(shape, dtype), *state, **granularity, **options)


OBSERVED = {
    **{name: layout for name, layout in LAYOUTS.items() if name != "numbers"},
    "aligned_channels_last": lambda n: ((n, 56, 56, 64), (64,), {"axis": 3}),
    "tokens": lambda n: ((n, 5, 768), (n, 5, 1), {"block_size": [1, 1, -1]}),
    "rows": lambda n: ((2 * n, 11008), (2 * n,), {"axis": 0}),
}
IN_ONE_KERNEL = ["groups", "tokens", "rows"]


@pytest.mark.parametrize("layout", IN_ONE_KERNEL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_are_observed_and_quantized_by_one_wide_kernel(layout, dtype):
    (kernel,) = compiled(observe, "_observe_fake_quant", layout, dtype, update="average")
    assert not slow_signs(kernel) | inexact_signs(kernel)
    assert "div.rn.f32" in kernel.asm["ptx"]


@pytest.mark.parametrize("layout", ["per_tensor", "channels_first", "aligned_channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_other_groups_are_read_twice_with_wide_loads(layout, dtype):
    ranges, update, quantize = compiled(observe, "_observe_fake_quant", layout, dtype, update="average")
    assert slow_signs(ranges) <= {"no 128-bit store"}
    assert not slow_signs(update) & {"spills", "integer division"}
    assert not slow_signs(quantize)
    assert not inexact_signs(ranges) | inexact_signs(update) | inexact_signs(quantize)
    assert "div.rn.f32" in update.asm["ptx"]


@pytest.mark.parametrize("layout", [name for name in OBSERVED if name != "short_tiles"])
def test_observing_a_new_batch_size_does_not_compile_again(layout):
    least = (
        3 if layout == "channels_first" else 1
    )  # one image's channels are rows, which have their own kernel
    launches = [
        compiled(observe, "_observe_fake_quant", layout, torch.float32, update="average", batch=batch)
        for batch in (least, 2, 16, 33, 4096, 2**24)
    ]
    assert len({tuple(kernel.hash for kernel in kernels) for kernels in launches}) == 1


@pytest.mark.parametrize("layout", ["per_tensor", "tokens"])
def test_observing_with_new_values_does_not_compile_again(layout):
    settings = [
        {"averaging_constant": 0.01, "symmetric_zero_point": 0},
        {"averaging_constant": 1, "symmetric_zero_point": 1, "quant_min": 1, "quant_max": 16},
        {"averaging_constant": 0.0, "symmetric_zero_point": 128, "range_min": -1.0, "range_max": 6.0},
    ]
    launches = [compiled(observe, "observe", layout, torch.float32, update="blend", **s) for s in settings]
    assert len({tuple(kernel.hash for kernel in kernels) for kernels in launches}) == 1


@pytest.mark.parametrize(
    ("op", "layout", "dtype", "options"),
    [
        ("observe", "short_tiles", torch.float16, {"update": "extremes", "switches": False}),
        ("observe", "odd_channels_first", torch.float64, {"update": "latest", "symmetric_zero_point": 0}),
        (
            "_observe_fake_quant",
            "groups",
            torch.float64,
            {"update": "blend", "relu": True, "format": "int4,rounding=half_away,divide=True"},
        ),
    ],
    ids=str,
)
def test_other_observers_are_exact(op, layout, dtype, options):
    for kernel in compiled(observe, op, layout, dtype, **options):
        assert not inexact_signs(kernel)


@pytest.mark.parametrize("layout", ["per_tensor", "rows", "groups"])
@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        ("_observe_with_codes", torch.bfloat16, {"clamp_min": 0.0, "clamp_max": 6.0}),
        ("_observe_fake_quant", torch.float32, {"folded": True}),
    ],
    ids=["codes", "fold"],
)
def test_the_training_forms_are_wide_and_exact(op, layout, dtype, options):
    *_, kernel = compiled(observe, op, layout, dtype, format="int8,divide=True", **options)
    assert not slow_signs(kernel) | inexact_signs(kernel)


@pytest.mark.parametrize("layout", ["per_tensor", "channels_last", "tokens"])
def test_decoding_is_exact_and_stores_16_bytes_at_a_time(layout):
    shape, groups, granularity = OBSERVED[layout](33)
    codes = on_device(shape, torch.uint8)
    parameters = on_device(groups), on_device(groups, torch.int32)
    (kernel,) = compiled(OPS["_decode"], codes, *parameters, empty_mask(codes), **granularity)
    assert not slow_signs(kernel) - {"no 128-bit load"} | inexact_signs(kernel)


@pytest.mark.parametrize("masked", [False, True])
def test_a_folds_gradients_are_one_exact_kernel_for_every_shape(masked):
    def gradients(rows, length):
        w = on_device((rows, length))
        OPS["_fold_gradients"](w, empty_mask(w) if masked else None, w.stride(), w, on_device((rows,)))

    shapes = [(1, 1), (96, 9), (512, 4608), (2**20, 2**13)]
    (kernel,) = {kernel for shape in shapes for kernel in compiled(gradients, *shape)}
    assert not slow_signs(kernel) & {"spills", "integer division"} | inexact_signs(kernel)


GATED = {"enabled": on_device((1,), torch.int64), "relu": True}


@pytest.mark.parametrize("layout", ["numbers", "odd_channels_first", "channels_last"])
def test_the_gate_keeps_fake_quant_wide_and_exact(layout):
    (kernel,) = compiled(call, "gated_fake_quant", layout, torch.float32, **GATED)
    assert not slow_signs(kernel) | inexact_signs(kernel)


ROUNDINGS = ["half_even", "half_away", "half_up", "toward_zero", "floor", "ceil"]
OTHERS = [
    *(
        ("requant", "channels_first", torch.int32, {"arithmetic": arithmetic, "rounding": "half_away"})
        for arithmetic in ["float32", "float64", "fixed", "fixed_double", "qdq", "mlir", "ascend"]
    ),
    *(("fake_quant", "numbers", torch.float32, {"rounding": rounding}) for rounding in ROUNDINGS),
    *(("requant_fixed", "per_tensor", torch.int16, {"rounding": rounding}) for rounding in ROUNDINGS),
    ("requant_fixed", "channels_last", torch.uint8, {"double_round": True}),
    ("requant", "numbers", torch.int32, {"clamp": False, "dtype": torch.int16}),
    ("quant", "short_tiles", torch.float16, {"divide": True, "dtype": torch.int32}),
    ("quant", "numbers", torch.float64, {"rounding": "ceil"}),
    ("dequant", "groups", torch.uint8, {"dtype": torch.bfloat16}),
    ("dequant", "numbers", torch.int32, {"dtype": torch.float64}),
    ("fake_quant", "channels_last", torch.float16, {"divide": True}),
    ("_fake_quant_with_mask", "odd_channels_first", torch.float64, {}),
    ("_lsq", "short_tiles", torch.bfloat16, {"divide": True}),
    ("_lsq", "per_tensor", torch.float64, {}),
    ("_lsq", "channels_first", torch.float32, GATED),
    ("gated_fake_quant", "groups", torch.float16, {"enabled": number(0)}),
]


@pytest.mark.parametrize(("op", "layout", "dtype", "options"), OTHERS, ids=str)
def test_other_options_are_exact(op, layout, dtype, options):
    (kernel,) = compiled(call, op, layout, dtype, **options)
    assert not inexact_signs(kernel)


@pytest.mark.parametrize("op", ["fake_quant", "_lsq"])
@pytest.mark.parametrize(
    "zero_point",
    [on_device((1, 50)), on_device(()), number(2.5), None],
    ids=["columns", "per_tensor", "number", "absent"],
)
def test_parameters_of_different_shapes(op, zero_point):
    inputs = [on_device((40, 50))] * (2 if op == "_lsq" else 1)
    for kernel in compiled(OPS[op], *inputs, on_device((40, 1), torch.bfloat16), zero_point):
        assert not inexact_signs(kernel)


def test_the_overflow_pass():
    x = on_device((1001,), torch.int32)
    op = table.OPS["requant"]
    arguments = op.bind((x, number(0.3), None, number(0.5), None), {"clamp": False, "overflow": "raise"})
    (kernel,) = compiled(run, plan(op, arguments), Outputs(None, empty_mask(x)))
    assert not inexact_signs(kernel)


def straight_through(n, scale):
    grad = on_device((n,), torch.bfloat16)
    OPS["_straight_through"](grad, empty_mask(grad), [1])


def cast_deq(n, scale, half_block=None):
    words = [DeqScale(scale * lane, lane).word for lane in range(16)]
    OPS["cast_deq"](on_device((n, 16), torch.int16), words[: 16 if n % 2 else 1], half_block=half_block)


PLAIN = {
    "_straight_through": straight_through,
    "cast_deq": cast_deq,
    "cast_deq to half blocks": lambda n, scale: cast_deq(n, scale, half_block=True),
    "cast_half": lambda n, scale: OPS["cast_half"](on_device((n,), torch.int32), scale),
    "add_deq_relu": lambda n, scale: OPS["add_deq_relu"](*[on_device((n,), torch.int32)] * 2, scale),
}


@pytest.mark.parametrize("op", PLAIN)
def test_ops_without_tensor_parameters(op):
    launches = [compiled(PLAIN[op], n, scale) for n, scale in [(1, 1.0), (1001, 0.1), (2**33, 16.0)]]
    (kernel,) = {kernel for (kernel,) in launches}
    assert not slow_signs(kernel) | inexact_signs(kernel)


def test_every_op_is_compiled():
    assert {op for op, *_ in HOT + OTHERS} | {
        *PLAIN,
        "observe",
        "_observe_fake_quant",
        "_observe_with_codes",
        "_decode",
        "_fold_gradients",
        "requant.scalar",
        *("tensor_scale", "block_quant", "block_dequant", "pack", "unpack"),
        *("block_fake_quant", "_block_fake_quant_with_mask"),
    } >= set(table.OPS)


def test_an_unaligned_pointer_gets_narrow_loads():
    (kernel,) = compiled(OPS["fake_quant"], torch.zeros(5000)[1:], number(0.3))
    assert slow_signs(kernel) == {"no 128-bit load"}


# The checks themselves: each must object to a kernel that is written in the obvious way.


@triton.jit
def _careless(x, size, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    value = tl.load(x + index, index < size)
    tl.store(x + index, tl.floor(value / 3.0) * value + index // size, index < size)
    tl.store(x, (tl.load(x).to(tl.int64) << 31).to(tl.float32))
    tl.atomic_add(x, tl.sum(value))


def test_the_exactness_check_can_fail():
    (kernel,) = compiled(_careless[(1,)], on_device((1024,)), 1001, 1024)
    assert inexact_signs(kernel) == {*INEXACT, "fusion allowed"}
    (kernel,) = compiled(_careless[(1,)], on_device((1024,)), 1001, 1024, **EXACT)
    assert inexact_signs(kernel) == {"approximation", "atomic", "a shift that ptxas miscompiles"}


@pytest.mark.parametrize(("lanes", "scattered"), [("[32, 0], [0, 16]", True), ("[0, 16], [32, 0]", False)])
def test_the_check_of_lanes_can_fail(lanes, scattered):
    code = f"""#linear = #ttg.linear<{{register = [], lane = [[0, 8], {lanes}, [1, 0], [2, 0]], warp = []}}>
        %2 = "tt.reduce"(%1) <{{axis = 1 : i32}}> ({{
        }}) : (tensor<64x32xi32, #linear>)"""
    assert sums_scattered_lanes(SimpleNamespace(asm={"ttgir": code})) == scattered


def test_the_speed_check_can_fail():
    (kernel,) = compiled(_careless[(1,)], on_device((8192,)), 1001, 8192, maxnreg=24)
    assert slow_signs(kernel) == {"no 128-bit load", "no 128-bit store", "spills", "integer division"}


def test_the_cache_check_can_fail():
    keys = {
        compiled(_careless[(1,)], on_device((128,)), size, 128)[0].hash for size in (1, 16, 33, 2**33 + 1)
    }
    assert len(keys) == 4
