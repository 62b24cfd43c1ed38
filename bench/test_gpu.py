"""The CUDA and Triton kernels. Most rows have 64M elements, and a copy of as many bytes as their floor."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.ao.quantization as ao

import qk
from contest import FLOOR, Contest
from peers import contest_for
from rows import OPS, K, Layout, M, Row
from torchao_formats import COMPILED, EAGER, TORCHAO
from workload import Workload, normal

ops = torch.ops.qk
F32, BF16 = torch.float32, torch.bfloat16
SHAPE = (8192, 8192)
SHARE_OF_COPY = {"cuda": 0.9, "triton": 0.85}
SECONDS = 0.15  # a GPU's times hardly vary

FLAT, ROWS, COLUMNS = Layout.flat(64 * M), Layout("rows", SHAPE, axis=0), Layout("columns", SHAPE, axis=1)
GROUPS = Layout("groups of 32", SHAPE, group=32)
SHORT_ROWS = Layout("rows of 768", (87384, 768), axis=0)
MAPS = Layout("NCHW 7x7", (1024, 1280, 7, 7), axis=1)
AWKWARD = [Layout("blocks of (32, 1)", SHAPE, tile=(32, 1)), Layout("rows of 50,257", (1336, 50257), axis=0)]


def rows(*chosen):
    return pytest.mark.parametrize("row", chosen, ids=str)


@pytest.fixture
def near_copy(backend):
    return {FLOOR: 1 / SHARE_OF_COPY[backend]}


def against_copy(call, bytes_moved, targets, peers=(), **fields):
    copy = torch.empty(int(bytes_moved) // 32 * 16, dtype=torch.uint8, device="cuda").clone
    return Contest(
        call, dict(peers), {FLOOR: copy}, targets, bytes_moved=int(bytes_moved), seconds=SECONDS, **fields
    )


@rows(
    *(Row(op, layout) for op in OPS for layout in (FLAT, ROWS, COLUMNS)),
    *(Row("fake_quant", layout, BF16) for layout in (FLAT, ROWS, COLUMNS, GROUPS)),
)
def test_gpu(race, row, near_copy):
    """The ops on the GPU."""
    race(replace(contest_for(Workload(row, "cuda"), near_copy), seconds=SECONDS))


def training_call(row):
    """With the bytes that it must move. An observer reads x twice, unless its groups are rows or shorter."""
    layout, x = row.layout, normal(row.layout, "cuda").to(row.dtype)
    state = [x.new_empty(layout.grid, dtype=dtype) for dtype in (F32, F32, F32, torch.int32)]
    options, qparams, mask_bytes = {"block_size": layout.block}, state[2:], x.numel() / 8
    observe = partial(ops._observe_fake_quant.default, x, *state, update="latest", with_mask=True, **options)
    encode = partial(ops._observe_with_codes.default, *observe.args, **observe.keywords)
    y, mask, codes, has_code = encode()
    assert (state[0].min(), state[1].max()) == (x.min(), x.max())
    assert torch.equal(y, ops.fake_quant(x, *qparams, **options))

    reads, each = 1 if layout.group or layout.axis == 0 else 2, state[0].nbytes
    observed = (reads + 1) * x.nbytes + 8 * each + mask_bytes  # the state is read, and written
    return {
        "fake_quant": (partial(ops.fake_quant.default, x, *qparams, **options), 2 * x.nbytes + 2 * each),
        "with the mask": (
            partial(ops._fake_quant_with_mask.default, x, *qparams, **options),
            2 * x.nbytes + 2 * each + mask_bytes,
        ),
        "gradient": (partial(ops._straight_through.default, x, mask, x.stride()), 2 * x.nbytes + mask_bytes),
        "LSQ": (partial(ops._lsq.default, y, x, *qparams, **options), 3 * x.nbytes + 6 * each),
        "gradients of a fold": (
            partial(ops._fold_gradients.default, y, mask, y.stride(), x, state[0].flatten()),
            3 * x.nbytes + 2 * each + mask_bytes,
        ),
        "observe": (observe, observed),
        "observe with codes": (encode, observed + codes.nbytes + mask_bytes),
        "from codes": (
            partial(ops._decode.default, codes.view(x.shape), *qparams, has_code, dtype=x.dtype, **options),
            x.nbytes + codes.nbytes + mask_bytes,
        ),
    }[row.op]


@rows(
    *(Row("fake_quant", layout) for layout in AWKWARD),
    *(Row("with the mask", layout, BF16) for layout in (GROUPS, SHORT_ROWS)),
    *(Row("LSQ", layout) for layout in (FLAT, GROUPS)),
    Row("gradients of a fold", ROWS),
    *(Row("observe", layout) for layout in (ROWS, COLUMNS, MAPS)),
    *(Row("observe", layout, BF16) for layout in (ROWS, GROUPS)),
    *(
        Row(op, FLAT, dtype)
        for op in ("gradient", "observe", "observe with codes", "from codes")
        for dtype in (F32, BF16)
    ),
)
def test_gpu_training_op(race, row, near_copy):
    """The training ops on the GPU."""
    race(against_copy(*training_call(row), near_copy))


@rows(*(Row("block_fake_quant", Layout(name, SHAPE), BF16) for name in qk.FORMATS))
def test_gpu_format(race, row):
    """Block formats on the GPU."""
    name, x, peers = row.layout.name, normal(row.layout, "cuda").to(row.dtype), {}
    if name in TORCHAO:
        torch.compiler.reset()
        peers = {
            EAGER: partial(TORCHAO[name], x),
            COMPILED: partial(torch.compile(TORCHAO[name], dynamic=False), x),
        }
    passes = 3 if qk.FORMATS[name].tensor_scale else 2
    race(
        against_copy(
            partial(ops.block_fake_quant.default, x, name), passes * x.nbytes, {}, peers, share=1, step=2
        )
    )


@rows(
    Row("block_fake_quant", Layout("int4_group,block=32x1", SHAPE), BF16),
    Row("block_fake_quant", Layout("float8_row,block=128x128", SHAPE), BF16),
    Row("block_fake_quant", Layout("int4_group,block=1x8", SHAPE), BF16),
    Row("block_fake_quant", Layout("int8_token", (67042, 1001)), BF16, "rows of 1,001"),
    Row("block_fake_quant", Layout("float8_row", SHAPE), BF16, "transposed"),
)
def test_gpu_format_in_other_blocks(race, row):
    """Block formats on the GPU, in other shapes."""
    x = normal(row.layout, "cuda").to(row.dtype)
    x = x.T if row.variant == "transposed" else x
    race(against_copy(partial(ops.block_fake_quant.default, x, row.layout.name), 2 * x.nbytes, {}, {}))


@rows(*(Row(op, Layout.flat(K), function=True) for op in OPS))
def test_gpu_small_call(race, row):
    """The host's time for a call on the GPU."""
    w = Workload(row, "cuda")
    race(Contest(w.qk(), {}, {"torch.neg": w.x.neg}, seconds=SECONDS))


@rows(*(Row("module", Layout.flat(size)) for size in (K, M, 64 * M)))
def test_gpu_module(race, row):
    """A fake-quant module's forward and backward pass on the GPU, with the observer on."""
    x, grad = normal(row.layout, "cuda").requires_grad_(), normal(row.layout, "cuda")

    def step(module):
        y = module(x)
        torch.autograd.grad(y, x, grad)
        return y

    modules = {"torch": ao.FakeQuantize(), "torch, fused": ao.FusedMovingAvgObsFakeQuantize()}
    peers = {name: partial(step, module.cuda()) for name, module in modules.items()}
    race(Contest(partial(step, qk.FakeQuantize().cuda()), peers, share=1, step=0.05, seconds=SECONDS))
