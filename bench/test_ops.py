"""The ops on the CPU. Each test's docstring heads its part of the report."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import fbgemm_kernels
from contest import FLOOR, ONE_THREAD, Contest
from peers import contest_for
from rows import OPS, K, Layout, M, Row
from workload import RATIO, ZERO_POINT, Workload

BF16 = torch.bfloat16
WITH_OUT = OPS[:3]


def rows(*lists):
    return pytest.mark.parametrize("row", [row for each in lists for row in each], ids=str)


SIZE_TARGETS = {
    Row("requant", Layout.flat(M)): {FLOOR: 1.4},
    Row("fake_quant", Layout.flat(M)): {FLOOR: 1.3},
    Row("fake_quant", Layout.flat(16 * M)): {"FBGEMM": 1 / 3},
    **{Row(op, Layout.flat(16 * M), out=True): {FLOOR: 1.15} for op in WITH_OUT},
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
LAYOUT_TARGETS = {Row("dequant", ROWS): {FLOOR: 1.2}, Row("fake_quant", ROWS, BF16): {"ATen": 1 / 15}}


@rows(
    [Row(op, layout) for op in OPS for layout in LAYOUTS + (OF_WEIGHTS if op != "requant" else [])],
    [Row(op, ROWS, BF16) for op in OPS[1:]],
    [Row(op, ROWS, out=True) for op in ("quant", "dequant")],
)
def test_layout(race, row):
    """By granularity and memory format."""
    w, targets = Workload(row), {"per tensor": 2, **LAYOUT_TARGETS.get(row, {})}
    compile = row.op == "fake_quant" or row.layout == ROWS
    race(contest_for(w, targets, {"per tensor": w.per_tensor()}, compile=compile))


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
        {FLOOR: ARITHMETICS[row.variant]},
    )
    if row.variant == "fixed, half_up" and fbgemm_kernels.AVAILABLE:
        peers["FBGEMM"], targets["FBGEMM"] = (
            fbgemm_kernels.requantize(w.x, RATIO, ZERO_POINT, fixed=True),
            1 / 1.3,
        )
    race(Contest(w.qk(), peers, {FLOOR: w.floor()}, targets, bytes_moved=w.bytes_moved))


@rows(
    [Row("requant", Layout.flat(M), variant=variant) for variant in ("input zero point", "wrapping")],
    [Row("requant", layout, variant="bias") for layout in (LAYOUTS[0], LAYOUTS[3])],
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
    floor, targets = partial(w.x.detach().to, w.result.dtype, copy=True), {}
    if row.op == "fake_quant":
        w.x.requires_grad_()
        targets[FLOOR] = 1.7
    race(Contest(w.qk(), {}, {FLOOR: floor}, targets, bytes_moved=w.bytes_moved))


@rows([Row(op, Layout.flat(size), all_threads=True) for op in OPS for size in (128 * K, M, 16 * M)])
def test_threads(race, row):
    """On all threads."""
    w = Workload(row)
    race(contest_for(w, {ONE_THREAD: 1}, {ONE_THREAD: w.qk()}, compile=row.size == M))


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
    race(
        Contest(
            large.qk(), {}, {"a tenth": small.qk()}, {"a tenth": 11}, bytes_moved=large.bytes_moved, note=note
        )
    )
