"""The CUDA and Triton kernels at 64M elements. The floor is a device copy of as many bytes."""

from functools import partial

import pytest
import torch

import qk
from contest import FLOOR, Contest
from peers import contest_for
from rows import OPS, Layout, M, Row
from workload import Workload, normal, observer_contest

SHAPE = (8192, 8192)
SHARE_OF_COPY = {"cuda": 0.9, "triton": 0.85}
LAYOUTS = [Layout.flat(64 * M), Layout("rows", SHAPE, axis=0), Layout("columns", SHAPE, axis=1)]
ROWS = [Row(op, layout) for op in OPS for layout in LAYOUTS]
ROWS += [Row("fake_quant", layout, torch.bfloat16) for layout in LAYOUTS]


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_gpu(race, row, backend):
    """On the GPU."""
    w = Workload(row, "cuda")
    race(contest_for(w, {FLOOR: 1 / SHARE_OF_COPY[backend]}))


@pytest.mark.parametrize("row", [Row("observe", layout) for layout in LAYOUTS], ids=str)
def test_gpu_observe(race, row):
    """On the GPU."""
    race(observer_contest(row, "cuda"))


FORMATS = ["int4_group", "int8_token", "float8_row", "mxfp4", "nvfp4"]


@pytest.mark.parametrize(
    "row", [Row("block_fake_quant", Layout(name, SHAPE), torch.bfloat16) for name in FORMATS], ids=str
)
def test_gpu_format(race, row):
    """On the GPU."""
    x = normal(row.layout, "cuda").to(row.dtype)
    race(
        Contest(
            partial(qk.block_fake_quant, x, row.layout.name), {}, {FLOOR: x.clone}, bytes_moved=2 * x.nbytes
        )
    )
