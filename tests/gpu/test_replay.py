"""A repeated call on Triton is replayed. It must do on the device just what a planned call does.

Each test lists a call's launches and torch ops on a driver that has no GPU, with and without the replay.
"""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qk._ops import table
from qk._ops.backends import interpreting_triton, replay
from qk._ops.backends.kernels import kernels
from qk.ascend import DeqScale

triton = pytest.importorskip("triton")
if interpreting_triton():
    pytest.skip("Triton cannot compile in a process that has TRITON_INTERPRET", allow_module_level=True)

from qk.triton_kernels import run  # noqa: E402

from absent_gpu import h100  # noqa: E402

_pages = itertools.count(1)


def tensor(*shape, dtype=torch.float32, shift=0):
    """A meta tensor's address is its offset, so each is given its own."""
    start = next(_pages) * 2**24 // dtype.itemsize + shift
    return torch.empty(start + math.prod(shape), dtype=dtype, device="meta")[start:].view(shape)


def integers(*shape):
    return tensor(*shape, dtype=torch.int32)


class Trace(TorchDispatchMode):
    """What a call does on the device. A tensor is named by the order in which its memory was first seen."""

    def __init__(self):
        super().__init__()
        self.events, self.storages = [], []

    def describe(self, value):
        if isinstance(value, tuple | list):
            return [*map(self.describe, value)]
        if not isinstance(value, torch.Tensor):
            return repr(value)
        storage = value.untyped_storage()
        self.storages.append(storage)
        place = next(i for i, seen in enumerate(self.storages) if seen is storage)
        return place, value.storage_offset(), value.dtype, value.shape, value.stride()

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.events.append((op, self.describe([args, result])))
        return result


traces = []


def on_launch(x, y, z, stream, kernel, *rest):
    traces[-1].events.append((kernel, x, y, z, traces[-1].describe(rest[4:])))


@pytest.fixture(autouse=True)
def _driver(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr(triton.runtime.driver, "_active", h100(on_launch))


class Op:
    def __init__(self, name):
        self.backend = mock.Mock(wraps=run)
        self.planned = kernels(run)[name]
        self.remembering = replay.remembering(kernels(self.backend)[name])

    def events(self, kernel, args, kwargs):
        traces[:] = [trace := Trace()]
        trace.describe([*args, *kwargs.values()])
        with trace:
            results = kernel(*args, **kwargs)
        assert trace.events
        return trace.events, trace.describe(results)

    def is_replayed(self, *args, **kwargs):
        """Makes the call in both ways, and checks that they agree."""
        self.backend.reset_mock()
        assert self.events(self.remembering, args, kwargs) == self.events(self.planned, args, kwargs)
        return not self.backend.called

    def learn(self, call):
        assert [call(self.is_replayed) for _ in range(4)] == [False, False, True, True]


def rows():
    return tensor(40, 64), tensor(40), integers(40)


def state(*groups):
    return tensor(*groups), tensor(*groups), tensor(*groups), integers(*groups)


def number(value):
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)


CALLS = [
    ("quant", lambda op: op(*rows(), axis=0)),
    ("quant", lambda op: op(tensor(40, 128)[:, ::2], number(0.1), number(3))),
    ("dequant", lambda op: op(integers(40, 64), tensor(40, 2), block_size=[1, 32])),
    ("fake_quant", lambda op: op(tensor(64, 40).T, tensor(40), axis=0)),
    ("_quant_out", lambda op: op(integers(40, 128)[:, ::2], *rows(), axis=0, dtype=torch.int32)),
    ("_fake_quant_with_mask", lambda op: op(*rows(), axis=0)),
    ("gated_fake_quant", lambda op: op(*rows(), axis=0, enabled=integers(1), relu=True)),
    ("_straight_through", lambda op: op(tensor(1, 1).expand(40, 64), integers(80), [1, 40])),
    ("_lsq", lambda op: op(tensor(40, 64), *rows(), axis=0)),
    ("_lsq", lambda op: op(tensor(40, 64), tensor(40, 64), number(0.1), tensor(40), axis=0)),
    ("_fold_gradients", lambda op: op(tensor(40, 27), integers(34), [27, 1], tensor(40, 27), tensor(40))),
    ("_fold_gradients", lambda op: op(tensor(27, 40).T, None, [27, 1], tensor(27, 40).T, tensor(40))),
    ("requant", lambda op: op(integers(40, 64), tensor(64), None, number(0.5), None, axis=1)),
    ("requant.scalar", lambda op: op(integers(40, 64), 0.01, 0, 0.5, 3)),
    ("requant_fixed", lambda op: op(integers(40, 64), integers(40), integers(40), axis=0)),
    ("observe", lambda op: op(tensor(400, 640), *state(), update="average")),
    ("_observe_fake_quant", lambda op: op(tensor(40, 64), *state(40), axis=0, with_mask=True)),
    ("_observe_fake_quant", lambda op: op(tensor(4, 6, 49), *state(6), axis=1, enabled=integers(1))),
    ("_observe_fake_quant", lambda op: op(tensor(40, 27), *state(40), axis=0, gain=tensor(40), unfold=True)),
    ("_observe_with_codes", lambda op: op(tensor(40, 64), *state(40), axis=0, clamp_max=6.0)),
    ("_decode", lambda op: op(tensor(40, 64, dtype=torch.uint8), tensor(40), None, integers(80), axis=0)),
    ("cast_deq", lambda op: op(tensor(40, 16, dtype=torch.int16), [DeqScale(0.1).word])),
    ("cast_half", lambda op: op(integers(64), 0.1)),
    ("add_deq_relu", lambda op: op(integers(64), integers(64), 0.1)),
    ("tensor_scale", lambda op: op(tensor(40, 64), "nvfp4")),
    ("block_fake_quant", lambda op: op(tensor(40, 64), "nvfp4", enabled=integers(1))),
    ("block_fake_quant", lambda op: op(tensor(64, 40), "q4_0,block=32x1")),
    ("_block_fake_quant_with_mask", lambda op: op(tensor(40, 63), "int8_token")),
    ("block_quant", lambda op: op(tensor(40, 64), "mxfp8")),
    ("block_quant", lambda op: op(tensor(64, 96).T, "q4_1")),
    ("block_quant", lambda op: op(tensor(40, 64), "float8_row", min_val=tensor(40), max_val=tensor(40))),
    (
        "block_dequant",
        lambda op: op(tensor(40, 64, dtype=torch.float8_e4m3fn), tensor(40, 1), None, "float8_row"),
    ),
    ("pack", lambda op: op(tensor(40, 64, dtype=torch.int8), 4)),
    ("unpack", lambda op: op(tensor(40, 64, dtype=torch.uint8), 4)),
]


@pytest.mark.parametrize(("name", "call"), CALLS, ids=[name for name, _ in CALLS])
def test_a_repeated_call_is_replayed_on_its_new_tensors(name, call):
    Op(name).learn(call)


def test_every_op_is_replayed():
    assert {name for name, _ in CALLS} >= set(table.OPS)


def fake_quant(op, x=None, scale=0.1, zero_point=0.0, **options):
    return op(tensor(40, 64) if x is None else x, number(scale), number(zero_point), **options)


CHANGES = {
    "scale": {"scale": 0.2},
    "sign of zero": {"zero_point": -0.0},
    "bound": {"quant_max": 7},
    "shape": {"x": tensor(41, 64)},
    "strides": {"x": tensor(64, 40).T},
    "dtype": {"x": tensor(40, 64, dtype=torch.float16)},
    "alignment": {"x": tensor(40, 64, shift=1)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_call_that_differs_is_planned(change):
    op = Op("fake_quant")
    op.learn(fake_quant)
    op.learn(lambda call: fake_quant(call, **CHANGES[change]))
    assert fake_quant(op.is_replayed)


def test_a_bad_number_is_refused_every_time():
    op = Op("fake_quant")
    op.learn(fake_quant)
    for _ in range(4):
        with pytest.raises(RuntimeError, match="scale"):
            fake_quant(op.remembering, scale=math.nan)


def test_one_tensor_given_twice_is_not_taken_for_two():
    op = Op("add_deq_relu")
    op.learn(lambda call: call(*[integers(64)] * 2, 0.1))
    op.learn(lambda call: call(integers(64), integers(64), 0.1))


def test_an_output_that_overlaps_is_still_refused():
    op, memory = Op("_dequant_out"), tensor(128)
    op.learn(lambda call: call(tensor(64), integers(64), number(0.1)))
    with pytest.raises(RuntimeError, match="overlap"):
        op.remembering(memory[:64], memory[16:80].view(torch.int32), number(0.1))
