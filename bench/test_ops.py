"""The ops on the CPU. Each test's docstring heads its part of the report."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import fbgemm_kernels
from contest import CAST, FLOOR, ONE_THREAD, PER_TENSOR, Contest
from peers import contest_for
from rows import OPS, K, Layout, M, Row
from workload import RATIO, SCALE, ZERO_POINT, Workload

BF16 = torch.bfloat16
WITH_OUT = OPS[:3]


def rows(*lists):
    return pytest.mark.parametrize("row", [row for each in lists for row in each], ids=str)


SIZE_TARGETS = {
    Row("requant", Layout.flat(M)): {CAST: 1.4},
    Row("fake_quant", Layout.flat(M)): {CAST: 1.3},
    Row("fake_quant", Layout.flat(16 * M)): {"FBGEMM": 1 / 3},
    **{Row(op, Layout.flat(16 * M), out=True): {CAST: 1.15} for op in WITH_OUT},
    **{Row(op, Layout.flat(K)): {"torch.mul": 8 if op == "fake_quant" else 4} for op in OPS},
}


@rows(
    [Row(op, Layout.flat(size)) for op in OPS for size in (K, 32 * K, M, 16 * M, 64 * M)],
    [Row(op, Layout.flat(size), out=True) for op in WITH_OUT for size in (M, 16 * M, 64 * M)],
)
def test_size(race, row):
    """By size."""
    small = {"torch.mul": partial(torch.mul, torch.randn(K), torch.tensor(0.5))} if row.size == K else {}
    race(contest_for(Workload(row), SIZE_TARGETS.get(row), small, compile=row.size >= M))


@rows(
    [Row(op, Layout.flat(K), function=function) for op in OPS for function in (True, False)],
    [Row(op, Layout.flat(K), function=True, out=True) for op in WITH_OUT],
)
@pytest.mark.skipif(not fbgemm_kernels.AVAILABLE, reason="FBGEMM is the yardstick")
def test_small_call(race, row):
    """Small calls, against FBGEMM's fake_quant, which goes through no dispatcher."""
    w, yardstick = Workload(row), fbgemm_kernels.fake_quantize(torch.randn(K), SCALE, ZERO_POINT)
    race(Contest(w.qk(), {}, {FLOOR: w.floor(), "FBGEMM": yardstick}, {"FBGEMM": 2}))


ROWS = Layout("rows of 1,024", (K, K), axis=0)
LAYOUTS = [
    Layout("NCHW 56x56", (5, 64, 56, 56), axis=1),
    Layout("NCHW 7x7", (42, 512, 7, 7), axis=1),
    Layout("channels_last, 64", (5, 64, 56, 56), axis=1, channels_last=True),
    Layout("channels_last, 512", (42, 512, 7, 7), axis=1, channels_last=True),
    Layout("last axis, 4,096", (256, 4096), axis=1),
    ROWS,
    Layout("per token, 768", (1365, 768), axis=0),
    Layout("odd rows of 1,001", (1047, 1001), axis=0),
]
OF_WEIGHTS = [  # which are never requantized
    Layout("depthwise 3x3", (M // 9, 1, 3, 3), axis=0),
    Layout("groups of 32", (K, K), group=32),
    Layout("groups of 128", (K, K), group=128),
]
LAYOUT_TARGETS = {
    Row("dequant", ROWS): {CAST: 1.2},
    Row("fake_quant", ROWS, BF16): {PER_TENSOR: 1.25, "ATen": 1 / 15},
    Row("fake_quant", ROWS, torch.float16): {PER_TENSOR: 1.25},
    Row("fake_quant", LAYOUTS[1]): {PER_TENSOR: 1.8},
    **{Row("fake_quant", layout): {PER_TENSOR: 1.6} for layout in LAYOUTS[2:5]},
    Row("fake_quant", OF_WEIGHTS[0]): {PER_TENSOR: 2.5},
}


@rows(
    [Row(op, layout) for op in OPS for layout in LAYOUTS + (OF_WEIGHTS if op != "requant" else [])],
    [Row(op, ROWS, BF16) for op in OPS[1:]],
    [Row("fake_quant", ROWS, torch.float16)],
    [Row(op, ROWS, out=True) for op in ("quant", "dequant")],
)
def test_layout(race, row):
    """By granularity and memory format."""
    w, targets = Workload(row), {PER_TENSOR: 2, **LAYOUT_TARGETS.get(row, {})}
    compile = row.op == "fake_quant" or row.layout == ROWS
    race(contest_for(w, targets, {PER_TENSOR: w.per_tensor()}, compile=compile))


WEIGHT = (4096, 11008)
WEIGHTS = [
    Layout("4096x11008 by channel", WEIGHT, axis=0),
    *(Layout(f"4096x11008 in groups of {group}", WEIGHT, group=group) for group in (32, 128)),
]


@rows([Row("fake_quant", layout, dtype) for dtype in (torch.float32, BF16) for layout in WEIGHTS])
def test_weight(race, row):
    """A language model's weight."""
    race(contest_for(Workload(row)))


ARITHMETICS = {
    "fixed, half_up": 6,
    "fixed, half_away": 6,
    "fixed_double, half_away": 3,
    "fixed_double, half_up": 3,
    "float64, half_away": 6,
    "qdq, half_even": 6,
    "mlir, toward_zero": 6,
    "ascend, half_even": 6,
}


@rows([Row("requant", Layout.flat(M), variant=name) for name in ARITHMETICS])
def test_arithmetic(race, row):
    """requant's arithmetics."""
    arithmetic, rounding = row.variant.split(", ")
    w, peers, targets = (
        Workload(row, arithmetic=arithmetic, rounding=rounding),
        {},
        {CAST: ARITHMETICS[row.variant]},
    )
    if row.variant == "fixed, half_up" and fbgemm_kernels.AVAILABLE:
        peers["FBGEMM"], targets["FBGEMM"] = (
            fbgemm_kernels.requantize(w.x, RATIO, ZERO_POINT, fixed=True),
            1 / 1.3,
        )
    race(Contest(w.qk(), peers, {FLOOR: w.floor(), CAST: w.cast()}, targets, bytes_moved=w.bytes_moved))


@rows(
    [Row("requant", Layout.flat(M), variant=variant) for variant in ("input zero point", "wrapping")],
    [Row("requant", layout, variant="bias") for layout in LAYOUTS[:4]],
    [Row("fake_quant", Layout.flat(M), variant="with its mask")],
)
def test_option(race, row):
    """Other options."""
    options = {
        "input zero point": {"input_zero_point": torch.tensor(3)},
        "wrapping": {"clamp": False},
        "bias": {"bias": torch.randint(-999, 999, row.layout.grid, dtype=torch.int32)},
    }
    w = Workload(row, **options.get(row.variant, {}))
    baselines, targets = {FLOOR: w.floor(), PER_TENSOR: w.per_tensor()}, {PER_TENSOR: 1.5}
    if row.op == "fake_quant":
        w.x.requires_grad_()
        baselines[CAST], targets = w.cast(), {CAST: 1.7}
    race(Contest(w.qk(), {}, baselines, targets, bytes_moved=w.bytes_moved))


@rows(
    [Row(op, Layout.flat(size), threads=2) for op in OPS for size in (128 * K, M, 16 * M)],
    [Row("fake_quant", layout, threads=2) for layout in (LAYOUTS[1], LAYOUTS[3], OF_WEIGHTS[0])],
    [Row("fake_quant", ROWS, BF16, threads=2), Row("requant", LAYOUTS[3], threads=2)],
)
def test_threads(race, row):
    """On two threads."""
    w = Workload(row)
    race(contest_for(w, {ONE_THREAD: 1}, {ONE_THREAD: w.qk()}, compile=row.layout == Layout.flat(M)))


def peak_growth(contender):
    """How far a call raises the process's resident memory, in kB."""

    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    contender()
    return peak() - before


@rows([Row(op, Layout.flat(330 * M)) for op in OPS])
def test_scaling(race, row):
    """Ten times the data."""
    large, small = Workload(row), Workload(replace(row, layout=Layout.flat(row.size // 10)))
    note = f"memory {peak_growth(large.qk()) / peak_growth(small.qk()):.1f} times a tenth's"
    baselines = {FLOOR: large.floor(), "a tenth": small.qk()}
    race(Contest(large.qk(), {}, baselines, {"a tenth": 11}, bytes_moved=large.bytes_moved, note=note))
