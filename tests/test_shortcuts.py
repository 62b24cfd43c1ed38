"""A plain call skips the dispatcher. Nobody must be able to tell, but by its speed."""

import inspect
import pickle
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qk
from qk._ops.shortcut import shortcut
from support import assert_same_bits, floats, integers, scales, zero_points

X, SUMS, CODES = floats((6, 40)), integers((6, 40)), integers((6, 40), torch.int8)
SCALE, ZERO_POINT = scales((6,)), zero_points((6,))


def is_taken(op, *args, **kwargs):
    return shortcut(op, lambda *args, **kwargs: None)(*args, **kwargs) is not None


def call(op, *args, **kwargs):
    return op, args, kwargs


TAKEN = [
    call(
        "quant", X, SCALE, ZERO_POINT, axis=0, dtype=torch.int16, quant_min=-5, rounding="floor", divide=True
    ),
    call("quant", X.T, 0.1, zero_point=3),
    call("quant", X.double(), scale=0.1),
    call("quant", X.repeat(5000, 1), 0.1),
    call("quant", torch.tensor(2.5), 1.0, None),
    call("quant", X[1:], SCALE[1:, None].bfloat16()),
    call("dequant", CODES, scales((6, 5)), block_size=[1, 8], dtype=torch.bfloat16, out=None),
    call(
        "fake_quant",
        X.half().view(2, 3, 4, 10).contiguous(memory_format=torch.channels_last),
        0.3,
        2.5,
        -7,
        7,
    ),
    call("fake_quant", torch.nn.Parameter(X, requires_grad=False), SCALE, block_size=None, axis=-2),
    call("requant", SUMS, SCALE, None, 900.0, 3, axis=0, bias=ZERO_POINT, arithmetic="fixed_double"),
    call("requant", SUMS, 0.01, 4, 1.0, -3, clamp=False),
    call("requant_fixed", SUMS, 2**30 + 5, 40, output_zero_point=1, double_round=True),
]


@pytest.mark.parametrize(("op", "args", "kwargs"), TAKEN)
def test_it_gives_what_the_dispatcher_does(op, args, kwargs):
    function = getattr(qk, op)
    assert is_taken(op, *args, **kwargs)
    ours, theirs = function(*args, **kwargs), function.__wrapped__(*args, **kwargs)
    assert_same_bits(ours, theirs)
    assert (type(ours), ours.stride(), ours.requires_grad) == (torch.Tensor, theirs.stride(), False)
    assert ours.untyped_storage().resizable()


class Subclass(torch.Tensor):
    pass


PASSED_ON = {
    "a subclass": call("quant", X.as_subclass(Subclass), 0.1),
    "a subclass as a parameter": call("quant", X, SCALE.as_subclass(Subclass), axis=0),
    "a negated view": call("quant", torch.tensor(3j).conj().imag, 0.1),
    "a negated scale": call("dequant", CODES, torch.tensor(3j).conj().imag),
    "gaps": call("quant", X[:, ::2], 0.1),
    "no elements": call("quant", X[:0], 0.1),
    "no memory": call("quant", X.to("meta"), 0.1),
    "a slice of autograd's zeros": call("quant", torch._efficientzerotensor(8)[4:], 0.1),
    "a sub-byte x": call("dequant", CODES.view(torch.int4), 0.1),
    "a sub-byte out": call("quant", X, 0.1, out=CODES.clone().view(torch.int4)),
    "sparse": call("quant", X.to_sparse(), 0.1),
    "a gradient for x": call("fake_quant", X.clone().requires_grad_(), 0.1),
    "a gradient for the scale": call("dequant", CODES, torch.tensor(0.1, requires_grad=True)),
    "a number for x": call("quant", 1.0, 0.1),
    "a bool for a number": call("quant", X, 0.1, True),
    "too large an int": call("quant", X, 0.1, 2**64),
    "a sub-byte dtype": call("quant", X, 0.1, dtype=torch.int4),
    "an argument of the function alone": call("requant", SUMS, 0.1, 0, 1.0, 0, target="gemmlowp"),
    "an argument given twice": call("quant", X, 0.1, scale=0.2),
    "a keyword by position": call("quant", X, 0.1, 0, 0),
    "a missing argument": call("quant", X),
    "out where there is none": call("fake_quant", X, 0.1, out=X.clone()),
    "out in another order": call("quant", X, 0.1, out=CODES.T.contiguous().T),
    "a large out": call("dequant", CODES.repeat(5000, 1), 0.1, out=X.repeat(5000, 1)),
    "out over an input": call("dequant", SUMS, 0.1, out=SUMS.view(torch.float32)),
    "a check for overflow": call("requant", SUMS, 0.1, 0, 1.0, 0, clamp=False, overflow="raise"),
    "a bad scale": call("quant", X, -1.0),
}


@pytest.mark.parametrize("case", PASSED_ON)
def test_any_other_call_is_passed_on(case):
    op, args, kwargs = PASSED_ON[case]
    assert not is_taken(op, *args, **kwargs)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad])
def test_out_is_filled_and_marked_as_changed(mode):
    out = torch.zeros_like(X)
    assert is_taken("dequant", CODES, 0.1, out=out.clone())
    with mode():
        assert qk.dequant(CODES, 0.1, out=out) is out
    assert_same_bits(out, qk.dequant(CODES, 0.1))
    assert out._version == 1


def test_a_gradient_is_masked_in_place_only_if_asked():
    mask, grad = torch.ops.qk._fake_quant_with_mask(X, torch.tensor(0.01))[1], torch.rand(X.shape)
    expected, before = torch.ops.qk._straight_through(grad, mask, X.stride()), grad.clone()
    assert_same_bits(shortcut("_straight_through", None)(grad, mask, X.stride()), expected)
    assert torch.equal(grad, before)
    assert shortcut("_straight_through", None, overwrites=True)(grad, mask, X.stride()) is grad
    assert_same_bits(grad, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("share", [0, 0.002, 0.05, 1])
def test_masking_in_place_misses_no_step(backend, dtype, share):
    """It skips the steps in which nothing is masked."""
    x = (torch.rand(70_001) < share) * 1000.0
    mask, grad = (
        torch.ops.qk._fake_quant_with_mask(x, torch.tensor(1.0))[1],
        torch.rand(x.shape).to(dtype) + 1,
    )
    expected = torch.where(x == 0, grad, 0)
    in_place = shortcut("_straight_through", torch.ops.qk._straight_through, overwrites=True)
    assert_same_bits(in_place(grad, mask, (1,)), expected)


@pytest.mark.parametrize("make", [qk.FakeQuantize, lambda: partial(qk.fake_quant, scale=0.1)])
def test_a_gradient_may_be_a_slice_of_zeros_that_have_no_storage(make):
    x = torch.ones(4, requires_grad=True)
    torch.cat([torch.ones(4), make()(x)]).sgn().sum().backward()
    assert x.grad.tolist() == [0] * 4


def steps():
    x = X.nan_to_num(0, 0, 0).clamp(-9, 9).requires_grad_()
    qk.dequant(CODES, 0.1)
    qk.FakeQuantize()(x).backward(X)
    qk.fake_quant(x, 0.1).backward(X)
    torch.ops.qk.fake_quant(X, torch.tensor(0.1))


SEEN = {"dequant", "_observe_fake_quant", "_straight_through", "_fake_quant_with_mask", "fake_quant"}


def test_a_dispatch_mode_sees_every_op():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            seen.add(op.__name__.partition(".")[0])
            return op(*args, **(kwargs or {}))

    seen = set()
    with Mode():
        steps()
    assert seen >= SEEN


def test_the_profiler_sees_every_op():
    with torch.profiler.profile() as profile:
        steps()
    assert {event.name.removeprefix("qk::") for event in profile.events()} >= SEEN


def test_a_function_mode_and_another_back_end_get_the_call():
    for context in (TorchFunctionMode(), qk.use_backend("reference")):
        with context:
            assert not is_taken("quant", X, 0.1)
        assert is_taken("quant", X, 0.1)


def test_it_keeps_no_references():
    out, counts = torch.zeros_like(X), []
    for _ in range(3):
        results = shortcut("_fake_quant_with_mask", None)(X, SCALE, axis=0)
        qk.dequant(CODES, SCALE, axis=0, out=out)
        is_taken("quant", X, -SCALE, axis=0)
        counts.append([sys.getrefcount(each) for each in (X, SCALE, out, torch.int32)])
    assert counts[0] == counts[2]
    plain = torch.ones(1), torch.ones(1)
    assert [*map(sys.getrefcount, results)] == [*map(sys.getrefcount, plain)]


def test_the_functions_look_as_they_are_written():
    assert pickle.loads(pickle.dumps(qk.quant)) is qk.quant
    assert [*inspect.signature(qk.quant).parameters][:2] == ["x", "scale"]
    assert qk.quant.__code__ != qk.dequant.__code__  # or they would share torch.compile's limit
