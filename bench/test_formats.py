"""The named block formats on the CPU, against qk's plain fake_quant and torchao's fake quantizers."""

from functools import partial

import pytest
import torch

import qk
from contest import FLOOR, PER_TENSOR, Contest
from floor import bare_loop
from rows import Layout, Row
from torchao_formats import COMPILED, EAGER, TORCHAO
from workload import SCALE, normal

TILES = ["float8_row,block=128x128", "nvfp4,block=16x16"]


def rows(op, names, *sides):
    chosen = [
        Row(op, Layout(name, (side, side)), dtype)
        for side in sides
        for dtype in (torch.float32, torch.bfloat16)
        for name in names
    ]
    return pytest.mark.parametrize("row", chosen, ids=str)


@rows("block_fake_quant", qk.FORMATS, 1024, 4096)
def test_forward(race, row):
    """Block formats."""
    name, x = row.layout.name, normal(row.layout).to(row.dtype)
    ours, peers = partial(torch.ops.qk.block_fake_quant.default, x, name), {}
    if name in TORCHAO:
        assert torch.equal(ours(), TORCHAO[name](x))
        torch.compiler.reset()
        peers = {
            EAGER: partial(TORCHAO[name], x),
            COMPILED: partial(torch.compile(TORCHAO[name], dynamic=False), x),
        }
    plain = {PER_TENSOR: partial(torch.ops.qk.fake_quant.default, x, torch.tensor(SCALE))}
    # Compiled code keeps float32 between its ops, and so moves many bfloat16 results by a step.
    race(Contest(ours, peers, plain, {PER_TENSOR: 3}, share=1, step=2, bytes_moved=2 * x.nbytes))


@pytest.mark.parametrize(
    "row",
    [
        Row("block_fake_quant", Layout(name, (2048, 2048)), dtype, variant)
        for dtype in (torch.float32, torch.bfloat16)
        for variant, names in (("transposed", qk.FORMATS), ("tiles", TILES))
        for name in names
    ],
    ids=str,
)
def test_other_layouts(race, row):
    """Block formats, where a block is not a run in memory."""
    x = normal(row.layout).to(row.dtype)
    x = x.T if row.variant == "transposed" else x
    ours = partial(torch.ops.qk.block_fake_quant.default, x, row.layout.name)
    plain = {PER_TENSOR: partial(torch.ops.qk.fake_quant.default, x, torch.tensor(SCALE))}
    race(Contest(ours, {}, plain, {PER_TENSOR: 3}, bytes_moved=2 * x.nbytes))


@rows("block_fake_quant", TORCHAO, 2048)
def test_forward_and_backward(race, row):
    """Block formats, forward and backward."""
    name, x = row.layout.name, normal(row.layout).to(row.dtype).requires_grad_()
    grad = torch.randn_like(x)

    def step(function):
        y = function(x)
        return y, torch.autograd.grad(y, x, grad)

    ours = partial(step, partial(qk.block_fake_quant, format=name))
    # A gradient with no mask is passed on as it is.
    passes = [bare_loop(each, each) for each in (x, grad)[: 1 + (qk.FORMATS[name].gradient == "masked")]]
    floor = {FLOOR: lambda: [each() for each in passes]}
    race(Contest(ours, {EAGER: partial(step, TORCHAO[name])}, floor, {EAGER: 1 / 10}, share=0))


@pytest.mark.parametrize(
    "row",
    [
        Row(op, Layout(name, (2048, 2048)), torch.bfloat16)
        for op in ("block_quant", "block_dequant", "pack", "unpack")
        for name in (["int4_group", "nvfp4"] if op.startswith("block") else ["int4_group", "mxfp6"])
    ],
    ids=str,
)
def test_codes(race, row):
    """Block formats, to and from codes."""
    format, x = qk.FORMATS[row.layout.name], normal(row.layout).to(row.dtype)
    g = qk.tensor_scale(x, format) if format.tensor_scale else None
    encoded = qk.block_quant(x, format)
    ours = {
        "block_quant": partial(qk.block_quant, x, format),
        "block_dequant": partial(qk.block_dequant, *encoded, format, g, dtype=x.dtype),
        "pack": partial(qk.pack, encoded[0], format.bits),
        "unpack": partial(qk.unpack, qk.pack(encoded[0], format.bits), format.bits),
    }[row.op]
    race(Contest(ours, {}, {PER_TENSOR: partial(qk.fake_quant, x, SCALE)}))
