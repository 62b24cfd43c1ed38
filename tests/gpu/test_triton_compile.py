"""Compiles the Triton back end's launches for an H100, with no GPU or driver, and reads the code.

Triton's own JIT specializes and compiles each launch, and stops just before it would start it.
"""

import re
import subprocess

import pytest
import torch

import qk
from qk._ops import table
from qk._ops.backends import interpreting_triton
from qk._ops.backends.kernels import Outputs, kernels
from qk._ops.plan import plan
from qk._ops.results import empty_mask
from qk.ascend import DeqScale

triton = pytest.importorskip("triton")
if interpreting_triton():
    pytest.skip("Triton cannot compile in a process that has TRITON_INTERPRET", allow_module_level=True)

import triton.language as tl  # noqa: E402
from qk.triton_kernels import run  # noqa: E402
from qk.triton_kernels.launch import EXACT  # noqa: E402

from absent_gpu import h100  # noqa: E402

OPS = kernels(run)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.fixture
def compiled(monkeypatch, cache):
    """Calls a function, and gives the compiled kernels that it would have launched."""
    launches, jit = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        launches.append(jit(kernel, *args, warmup=True, **kwargs))

    def compile_launches(function, *args, **kwargs):
        launches.clear()
        function(*args, **kwargs)
        assert launches
        return list(launches)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr(triton.runtime.driver, "_active", h100())
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return compile_launches


def cuobjdump(kernel, option):
    (cubin,) = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def slow_signs(kernel):
    code = cuobjdump(kernel, "-sass")
    (stack,) = re.findall(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage"))
    signs = {
        "no 128-bit load": not re.search(r"\bLDG\.E\S*\.128", code),
        "no 128-bit store": not re.search(r"\bSTG\.E\S*\.128", code),
        "spills": int(stack) > 0 or re.search(r"\b(LDL|STL)\b", code),
        "integer division": re.search(r"\b(div|rem)\.[su]\d", kernel.asm["ptx"]),
    }
    return {sign for sign, found in signs.items() if found}


INEXACT = {
    "approximation": r"\.approx\b|\bdiv\.full\b",
    "flush to zero": r"\.ftz\b",
    "fused multiply-add": r"\b(fma|mad)(\.\w+)*\.b?f\d",
    "atomic": r"\b(atom|red)\.",
}


def inexact_signs(kernel):
    code = re.sub(r"//.*|\.file.*", "", kernel.asm["ptx"])
    signs = {sign for sign, pattern in INEXACT.items() if re.search(pattern, code)}
    # ptxas fuses too, unless it is told not to.
    return signs | ({"fusion allowed"} if kernel.metadata.enable_fp_fusion else set())


def on_device(shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def number(value):
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)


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
def test_hot_kernels_are_wide_and_exact(compiled, op, layout, dtype):
    (kernel,) = compiled(call, op, layout, dtype)
    assert not slow_signs(kernel) | inexact_signs(kernel)


@pytest.mark.parametrize(("op", "layout", "dtype"), [r for r in HOT if r[1] != "channels_last"], ids=str)
def test_by_runs_leaves_room_for_five_blocks(compiled, op, layout, dtype):
    (kernel,) = compiled(call, op, layout, dtype)
    (registers,) = re.findall(r"REG:(\d+)", cuobjdump(kernel, "-res-usage"))
    assert kernel.name == "by_runs"
    assert int(registers) < 96


@pytest.mark.parametrize(("op", "layout", "dtype"), HOT, ids=str)
def test_a_new_batch_size_does_not_compile_again(compiled, op, layout, dtype):
    batches = [1, 2, 16, 33, 4096, 2**22 + 1, 2**24]  # the last two give more than 2^31 elements
    assert len({compiled(call, op, layout, dtype, batch=batch)[0].hash for batch in batches}) == 1


@pytest.mark.parametrize("layout", ["numbers", "channels_first", "channels_last", "groups"])
def test_lsq(compiled, layout):
    launches = [compiled(call, "_lsq", layout, torch.float32, batch=batch) for batch in (1, 16, 33, 2**24)]
    (kernel,) = {kernel for (kernel,) in launches}
    assert not inexact_signs(kernel)
    assert not slow_signs(kernel) & {"spills", "integer division"}


@pytest.mark.parametrize(
    ("op", "dtype"), [("requant", torch.int32), ("quant", torch.float32), ("fake_quant", torch.float32)]
)
def test_new_values_do_not_compile_again(compiled, op, dtype):
    values = [(0.3, 3, -128, 127), (1.0, 1, 1, 16), (2.0**-100, 0, 0, 1), (16.0, -(2**23), -16, 0)]
    keys = {
        compiled(call, op, "numbers", dtype, scale=s, zero_point=z, quant_min=low, quant_max=high)[0].hash
        for s, z, low, high in values
    }
    assert len(keys) == 1


def test_a_new_block_size_does_not_compile_again(compiled):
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
def test_rows_are_observed_and_quantized_by_one_wide_kernel(compiled, layout, dtype):
    (kernel,) = compiled(observe, "_observe_fake_quant", layout, dtype, update="average")
    assert not slow_signs(kernel) | inexact_signs(kernel)
    assert "div.rn.f32" in kernel.asm["ptx"]


@pytest.mark.parametrize("layout", ["per_tensor", "channels_first", "aligned_channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_other_groups_are_read_twice_with_wide_loads(compiled, layout, dtype):
    ranges, update, quantize = compiled(observe, "_observe_fake_quant", layout, dtype, update="average")
    assert slow_signs(ranges) <= {"no 128-bit store"}
    assert not slow_signs(update) & {"spills", "integer division"}
    assert not slow_signs(quantize)
    assert not inexact_signs(ranges) | inexact_signs(update) | inexact_signs(quantize)
    assert "div.rn.f32" in update.asm["ptx"]


@pytest.mark.parametrize("layout", [name for name in OBSERVED if name != "short_tiles"])
def test_observing_a_new_batch_size_does_not_compile_again(compiled, layout):
    least = (
        3 if layout == "channels_first" else 1
    )  # one image's channels are rows, which have their own kernel
    launches = [
        compiled(observe, "_observe_fake_quant", layout, torch.float32, update="average", batch=batch)
        for batch in (least, 2, 16, 33, 4096, 2**24)
    ]
    assert len({tuple(kernel.hash for kernel in kernels) for kernels in launches}) == 1


@pytest.mark.parametrize("layout", ["per_tensor", "tokens"])
def test_observing_with_new_values_does_not_compile_again(compiled, layout):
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
def test_other_observers_are_exact(compiled, op, layout, dtype, options):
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
def test_the_training_forms_are_wide_and_exact(compiled, op, layout, dtype, options):
    *_, kernel = compiled(observe, op, layout, dtype, format="int8,divide=True", **options)
    assert not slow_signs(kernel) | inexact_signs(kernel)


@pytest.mark.parametrize("layout", ["per_tensor", "channels_last", "tokens"])
def test_decoding_is_exact_and_stores_16_bytes_at_a_time(compiled, layout):
    shape, groups, granularity = OBSERVED[layout](33)
    codes = on_device(shape, torch.uint8)
    parameters = on_device(groups), on_device(groups, torch.int32)
    (kernel,) = compiled(OPS["_decode"], codes, *parameters, empty_mask(codes), **granularity)
    assert not slow_signs(kernel) - {"no 128-bit load"} | inexact_signs(kernel)


GATED = {"enabled": on_device((1,), torch.int64), "relu": True}


@pytest.mark.parametrize("layout", ["numbers", "odd_channels_first", "channels_last"])
def test_the_gate_keeps_fake_quant_wide_and_exact(compiled, layout):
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
def test_other_options_are_exact(compiled, op, layout, dtype, options):
    (kernel,) = compiled(call, op, layout, dtype, **options)
    assert not inexact_signs(kernel)


@pytest.mark.parametrize("op", ["fake_quant", "_lsq"])
@pytest.mark.parametrize(
    "zero_point",
    [on_device((1, 50)), on_device(()), number(2.5), None],
    ids=["columns", "per_tensor", "number", "absent"],
)
def test_parameters_of_different_shapes(compiled, op, zero_point):
    inputs = [on_device((40, 50))] * (2 if op == "_lsq" else 1)
    for kernel in compiled(OPS[op], *inputs, on_device((40, 1), torch.bfloat16), zero_point):
        assert not inexact_signs(kernel)


def test_the_overflow_pass(compiled):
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
def test_ops_without_tensor_parameters(compiled, op):
    launches = [compiled(PLAIN[op], n, scale) for n, scale in [(1, 1.0), (1001, 0.1), (2**33, 16.0)]]
    (kernel,) = {kernel for (kernel,) in launches}
    assert not slow_signs(kernel) | inexact_signs(kernel)


def fused_kernel(compiled, x, format):
    """Only a tensor scale may take another."""
    masked = qk.FORMATS[format.partition(",")[0]].gradient == "masked"
    *before, kernel = compiled(
        OPS["_block_fake_quant_with_mask" if masked else "block_fake_quant"], x, format
    )
    assert len(before) == format.startswith("nvfp4")
    assert not slow_signs(kernel) | inexact_signs(kernel)
    return kernel.hash


@pytest.mark.parametrize("name", qk.FORMATS)
def test_a_named_format_is_one_wide_kernel(compiled, name):
    inputs = [on_device((rows, 4096), torch.bfloat16) for rows in (1, 33, 2**20)]
    assert len({fused_kernel(compiled, x, name) for x in inputs}) == 1


@pytest.mark.parametrize("name", ["int4_group", "int4_weight_only", "nvfp4", "q4_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_transposed_weight_takes_one_wide_kernel(compiled, name, dtype):
    inputs = [on_device(shape, dtype).T for shape in ((768, 3072), (2**20, 4096))]
    assert len({fused_kernel(compiled, x, name) for x in inputs}) == 1


@pytest.mark.parametrize("name", ["float8_row,block=128x128", "mxfp8,block=32x32", "int4_group,block=16x16"])
def test_tiles_take_one_wide_kernel(compiled, name):
    inputs = [on_device(shape, torch.bfloat16) for shape in ((768, 3072), (2**20, 4096))]
    assert len({fused_kernel(compiled, x, name) for x in inputs}) == 1


def block_round_trip(format, dtype):
    results = OPS["block_quant"](x := on_device((64, 64), dtype), format)
    OPS["block_dequant"](*results, format, OPS["tensor_scale"](x, format) if "nvfp4" in format else None)


FORMAT_CALLS = {
    "runs": lambda: block_round_trip("nvfp4_ct", torch.float32),
    "zero points": lambda: block_round_trip("int8_token", torch.float16),
    "columns": lambda: block_round_trip("q4_1,block=32x1", torch.float32),
    "tiles": lambda: block_round_trip("mxfp8,block=32x32", torch.bfloat16),
    "narrow blocks": lambda: block_round_trip("q4_1,block=1x4", torch.float32),
    "short blocks": lambda: OPS["_block_fake_quant_with_mask"](on_device((4, 64)), "q4_0,block=1x16"),
    "pack": lambda: OPS["pack"](on_device((4, 13), torch.int8), 3),
    "unpack": lambda: OPS["unpack"](on_device((4, 16), torch.uint8), 4, "halves", dtype=torch.int8),
    "float quant": lambda: OPS["quant"](on_device((99,)), number(0.3), element="e4m3"),
    "float dequant": lambda: OPS["dequant"](on_device((99,), torch.float8_e5m2), number(0.3)),
    "float fake_quant": lambda: OPS["fake_quant"](on_device((99,)), number(0.3), element="e2m1"),
}


@pytest.mark.parametrize("name", FORMAT_CALLS)
def test_the_other_calls_of_formats(compiled, name):
    for kernel in compiled(FORMAT_CALLS[name]):
        assert not inexact_signs(kernel)
        assert not slow_signs(kernel) & {"spills", "integer division"}


def test_every_op_is_compiled():
    assert {op for op, *_ in HOT + OTHERS} | {
        *PLAIN,
        "observe",
        "_observe_fake_quant",
        "_observe_with_codes",
        "_decode",
        "requant.scalar",
        *("tensor_scale", "block_quant", "block_dequant", "pack", "unpack"),
        *("block_fake_quant", "_block_fake_quant_with_mask"),
    } >= set(table.OPS)


def test_an_unaligned_pointer_gets_narrow_loads(compiled):
    (kernel,) = compiled(OPS["fake_quant"], torch.zeros(5000)[1:], number(0.3))
    assert slow_signs(kernel) == {"no 128-bit load"}


# The checks themselves: each must object to a kernel that is written in the obvious way.


@triton.jit
def _careless(x, size, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    value = tl.load(x + index, index < size)
    tl.store(x + index, tl.floor(value / 3.0) * value + index // size, index < size)
    tl.atomic_add(x, tl.sum(value))


def test_the_exactness_check_can_fail(compiled):
    (kernel,) = compiled(_careless[(1,)], on_device((1024,)), 1001, 1024)
    assert inexact_signs(kernel) == {*INEXACT, "fusion allowed"}
    (kernel,) = compiled(_careless[(1,)], on_device((1024,)), 1001, 1024, **EXACT)
    assert inexact_signs(kernel) == {"approximation", "atomic"}


def test_the_speed_check_can_fail(compiled):
    (kernel,) = compiled(_careless[(1,)], on_device((8192,)), 1001, 8192, maxnreg=24)
    assert slow_signs(kernel) == {"no 128-bit load", "no 128-bit store", "spills", "integer division"}


def test_the_cache_check_can_fail(compiled):
    keys = {
        compiled(_careless[(1,)], on_device((128,)), size, 128)[0].hash for size in (1, 16, 33, 2**33 + 1)
    }
    assert len(keys) == 4
