"""The fake-quant module that a spec makes, against the documented formulas written out in plain torch."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, QuantizationSpec
from qk.quantization.spec._factory import make_quantizer
from support import assert_same_bits

DTYPES = ["int2", "uint2", "int4", "uint4", "int8", "uint8", "int16"]
SCHEMES = ["symmetric", "symmetric_with_clipping", "asymmetric"]
KINDS = {
    "per tensor": {},
    "per channel": {"granularity": PerChannelGranularity(-1), "qscheme": "asymmetric"},
    "weight blocks": {"granularity": PerBlockGranularity(1, 4), "dtype": "int4", "is_weight": True},
    "per token": {"granularity": "per_token"},
    "fixed": {"dtype": "uint8", "qscheme": "asymmetric", "fixed": (1 / 256, 0)},
    "relu": {"qscheme": "asymmetric", "relu": True},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def with_relu(module, args, kwargs):
    """As graph mode calls a quantizer that has taken in a ReLU."""
    return args, {**kwargs, "relu": True}


def make(is_weight=False, relu=False, fixed=None, **fields):
    quantizer = make_quantizer(QuantizationSpec(**fields), is_weight=is_weight, fixed=fixed, name="fc")
    if relu:
        quantizer.register_forward_pre_hook(with_relu, with_kwargs=True)
    return quantizer


def qparams(spec, low, high):
    low, high, steps = low.clamp(max=0), high.clamp(min=0), torch.tensor(spec.quant_max - spec.quant_min)
    if spec.qscheme == "asymmetric":
        scale = ((high - low) / steps).clamp(min=2**-23)
        return scale, (spec.quant_min - (low / scale).round()).clamp(spec.quant_min, spec.quant_max)
    scale = (torch.maximum(-low, high) / (steps / 2)).clamp(min=2**-23)
    return scale, torch.full_like(
        scale, {3: 2, 15: 8, 255: 128}[spec.quant_max] if spec.quant_min == 0 else 0
    )


def rounded(x, spec, low, high):
    """The output, and where the gradient passes."""
    scale, zero_point = qparams(spec, low, high)
    level = (x / scale).round() + zero_point
    clamped = level.clamp(spec.quant_min, spec.quant_max)
    return (clamped - zero_point) * scale + 0.0, level == clamped


def by_own_range(x, spec, dims):
    return rounded(x, spec, x.amin(dims, keepdim=True), x.amax(dims, keepdim=True))[0]


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("qscheme", SCHEMES)
def test_moving_average_is_the_documented_one(dtype, qscheme):
    quantizer, low, high = make(dtype=dtype, qscheme=qscheme), None, None
    for x in (torch.rand(50) + 1, torch.randn(50) * 3, -torch.rand(50), torch.randn(50) * 9):
        new_low, new_high = x.min().clamp(max=0), x.max().clamp(min=0)
        low = new_low if low is None else 0.01 * new_low + 0.99 * low
        high = new_high if high is None else 0.01 * new_high + 0.99 * high
        expected, inside = rounded(x, quantizer.spec, low, high)
        y, gradient = with_gradient(quantizer, x)
        assert_same_bits(y, expected)
        assert torch.equal(gradient, inside.float())


@pytest.mark.parametrize(
    ("calculator", "is_weight", "second", "frozen"),
    [
        ("static", False, 2, 2),
        ("default", True, 2, 2),
        ("global_minmax", False, 100, 100),
        ("moving_average", True, 99.02, 99.02),
        ("default", False, 99.02, 99.02),
        ("dynamic", False, 2, 500),
    ],
)
def test_calculators(calculator, is_weight, second, frozen, backend):
    quantizer = make(is_weight, dtype="uint8", qscheme="asymmetric", qparam_calculator_cls=calculator)

    def scale_for(peak):
        quantizer(x := torch.tensor([0.0, peak]))
        return quantizer.qparams_for(x)[0].item()

    assert scale_for(100) == pytest.approx(100 / 255)
    assert scale_for(2) == pytest.approx(second / 255)
    quantizer.disable_observer()
    assert scale_for(500) == pytest.approx(frozen / 255)
    assert quantizer(torch.tensor([0.0, 500.0]))[1].item() == pytest.approx(frozen)


def test_float_range_replaces_the_ends_that_it_gives():
    quantizer, x = make(qscheme="asymmetric", float_range=(None, 6)), torch.tensor([-2.0, 1.0])
    assert_same_bits(quantizer(x), rounded(x, quantizer.spec, x[0], torch.tensor(6.0))[0])


def test_weight_granularities():
    weight = torch.randn(4, 6, 3)

    def quantized(granularity):
        spec = QuantizationSpec("int4", granularity=granularity)
        return make_quantizer(spec, is_weight=True, channel_axis=0, reduction_axis=1)(weight)

    def in_parts(size, dim, dims):
        return torch.cat(
            [by_own_range(p, QuantizationSpec("int4"), dims) for p in weight.split(size, dim)], dim
        )

    assert_same_bits(quantized(PerChannelGranularity()), in_parts(4, 0, (1, 2)))
    assert_same_bits(quantized(PerChannelGranularity(-2)), in_parts(4, 0, (0, 2)))
    assert_same_bits(
        quantized(PerBlockGranularity(block_size=4)), in_parts(4, 1, (1, 2))
    )  # the last is short
    assert_same_bits(quantized(PerBlockGranularity(0, 2)), in_parts(2, 0, (0, 2)))
    assert_same_bits(quantized(PerBlockGranularity(block_size=(2, -1, 1))), in_parts(2, 0, (0, 1)))


def test_tokens_and_blocks_follow_any_shape_with_the_observer_off():
    tokens, blocks = make(granularity="per_token"), make(granularity=PerBlockGranularity(-1, 4))
    tokens.disable_observer()
    blocks.disable_observer()
    for shape in [(2, 5, 8), (3, 1, 4), (7, 8), (12,)]:
        x = torch.randn(shape)
        assert_same_bits(tokens(x), by_own_range(x, tokens.spec, -1))
        assert_same_bits(blocks(x), by_own_range(x.unflatten(-1, (-1, 4)), blocks.spec, -1).flatten(-2))
    assert tokens(torch.empty(0, 8)).shape == (0, 8)
    assert tokens(torch.tensor(2.0)).shape == ()


def test_blocks_that_span_the_batch_may_keep_a_range():
    quantizer = make(granularity=PerBlockGranularity(block_size=(-1, 4)))
    quantizer(torch.ones(2, 8))
    quantizer(torch.zeros(5, 8))
    assert quantizer.max_val.flatten().tolist() == pytest.approx([0.99, 0.99])


@pytest.mark.parametrize("calculator", ["static", "moving_average", "global_minmax"])
@pytest.mark.parametrize("granularity", ["per_token", PerBlockGranularity(-1, 4)], ids=str)
def test_a_kept_range_cannot_serve_groups_of_one_batch(granularity, calculator):
    with pytest.raises(ValueError, match=r"cannot quantize 'fc'.*one batch.*\"dynamic\""):
        make(granularity=granularity, qparam_calculator_cls=calculator)


def test_tensors_that_do_not_fit_are_refused_by_name():
    with pytest.raises(ValueError, match="'fc': per_channel needs an axis"):
        make(granularity="per_channel")
    with pytest.raises(ValueError, match="'fc': axis is 2, but the tensor has 2 dimensions"):
        make(granularity=PerChannelGranularity(2))(torch.ones(2, 2))
    with pytest.raises(ValueError, match=r"'fc': block_size is \(1, 2\), but the tensor has 3"):
        make(granularity=PerBlockGranularity(block_size=(1, 2)))(torch.ones(2, 2, 2))
    quantizer = make(granularity=PerChannelGranularity(1))
    quantizer(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match=r"'fc' holds state for 3 channels.*has 4 channels.*dynamic"):
        quantizer(torch.ones(2, 4))


def test_relu_comes_first_whatever_the_flags():
    x = torch.randn(40)
    per_call, plain = make(), make()
    for observer, rounding in [(True, True), (True, False), (False, True), (False, False)]:
        for quantizer in (per_call, plain):
            quantizer.enable_observer(observer)
            quantizer.enable_fake_quant(rounding)
        x = x * 1.5
        expected = with_gradient(lambda x: plain(x.relu()), x)
        torch.testing.assert_close(
            with_gradient(lambda x: per_call(x, relu=True), x), expected, rtol=0, atol=0
        )


def test_fixed_qparams_never_move():
    quantizer = make(dtype="uint8", fixed=(2 / 256, 128))
    assert quantizer(torch.tensor([-5.0, 0.3, 5.0])).tolist() == [-1, 38 / 128, 127 / 128]
    assert (quantizer.scale.item(), quantizer.zero_point.item()) == (2 / 256, 128)


@pytest.mark.parametrize("calculator", ["static", "moving_average", "global_minmax"])
def test_calls_that_leave_the_state_alone(calculator):
    quantizer = make(qparam_calculator_cls=calculator)
    quantizer(torch.tensor([-1.0, 1.0]))
    before = copy.deepcopy(quantizer)
    assert quantizer(torch.tensor([9.0]), observe=False).item() < 1
    assert quantizer(torch.empty(0, 3)).shape == (0, 3)
    assert_same_state(quantizer, before)


def test_zeros_and_non_finite_values():
    quantizer = make(granularity=PerChannelGranularity(0))
    y = quantizer(torch.tensor([[0.0, 0.0, 0.0], [-1.0, torch.nan, torch.inf]]))
    assert y[0].tolist() == [0, 0, 0]
    assert quantizer.scale.tolist() == pytest.approx([2**-23, 1 / 127.5])


@pytest.mark.parametrize("kind", ["per tensor", "per channel", "weight blocks", "per token", "relu"])
def test_a_step_is_one_kernel(kind):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "qk":
                calls.append(op.name())
            return op(*args, **(kwargs or {}))

    with Record():
        make(**KINDS[kind])(torch.randn(3, 8, requires_grad=True))
    assert calls == ["qk::_observe_fake_quant"]


@each_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_state_stays_float32(kind, dtype):
    x, wide, narrow = torch.randn(3, 8).to(dtype), make(**kind), make(**kind).to(dtype)
    with torch.autocast("cpu", dtype):
        y = narrow(x)
    assert_same_bits(y, wide(x.float()).to(dtype))
    assert_same_state(narrow, wide)


@each_kind
def test_copies_carry_on_alone(kind):
    quantizer, x = make(**kind), torch.randn(3, 8)
    quantizer(x * 2)
    copies = [copy.deepcopy(quantizer), pickle.loads(pickle.dumps(quantizer))]
    y = quantizer(x)
    for other in copies:
        assert_same_bits(other(x), y)
        assert_same_state(other, quantizer)


@each_kind
def test_compiles_whole_before_it_has_run(kind):
    torch.compiler.reset()
    eager, traced = make(**kind), make(**kind)
    compiled = torch.compile(traced, fullgraph=True, backend="aot_eager")
    for observer, rounding in [(True, False), (True, True), (False, True)]:
        for quantizer in (eager, traced):
            quantizer.enable_observer(observer)
            quantizer.enable_fake_quant(rounding)
        x = torch.randn(3, 8)
        torch.testing.assert_close(with_gradient(compiled, x), with_gradient(eager, x), rtol=0, atol=0)
    assert_same_state(traced, eager)


@pytest.mark.parametrize("kind", ["per channel", "per token"])
def test_exports_with_a_dynamic_batch(kind):
    quantizer = make(**KINDS[kind])
    quantizer(torch.randn(3, 8))
    quantizer.disable_observer()
    program = torch.export.export(
        quantizer, (torch.randn(3, 8),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    x = torch.randn(5, 8)
    assert_same_bits(program.module()(x), quantizer(x))


@each_kind
def test_a_checkpoint_observes_once(kind):
    plain, repeated = make(**kind), make(**kind)
    for x in (torch.randn(3, 8), torch.randn(3, 8) * 4):
        actual = with_gradient(lambda x: checkpoint(repeated, x, use_reentrant=False), x)
        torch.testing.assert_close(actual, with_gradient(plain, x), rtol=0, atol=0)
    assert_same_state(repeated, plain)


def through_torch(saved, fresh, folder):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(saved, fresh, folder):
    safetensors.torch.save_file(saved, folder / "state")
    return safetensors.torch.load_file(folder / "state")


def through_dcp(saved, fresh, folder):
    dcp.save(saved, checkpoint_id=folder, no_dist=True)
    dcp.load(fresh, checkpoint_id=folder, no_dist=True)
    return fresh


each_format = pytest.mark.parametrize("through", [through_torch, through_safetensors, through_dcp])


@each_format
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_state_survives_each_format(through, tmp_path):
    saved, fresh = (nn.Sequential(*(make(**kind) for kind in KINDS.values())) for _ in range(2))
    saved(torch.randn(3, 8) * 5)
    saved[0].disable_observer()
    fresh(torch.randn(3, 8))
    fresh.load_state_dict(through(saved.state_dict(), fresh.state_dict(), tmp_path))
    assert_same_state(fresh, saved)


@each_format
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_8_bits_do_not_load_into_4(through, tmp_path):
    fresh = nn.Sequential(make(dtype="int4"))
    state = through(nn.Sequential(make()).state_dict(), fresh.state_dict(), tmp_path)
    with pytest.raises(RuntimeError, match=r"'fc' \(0\): it was saved as \[int8 .*its spec is \[int4 "):
        fresh.load_state_dict(state)


@pytest.mark.parametrize(
    "other",
    [
        {"qscheme": "asymmetric"},
        {"granularity": PerChannelGranularity(0)},
        {"float_range": (0, 6)},
        {"qparam_calculator_cls": "global_minmax"},
    ],
    ids=str,
)
def test_any_other_spec_is_refused_before_any_change(other):
    saved, fresh = make(**other), make()
    saved(torch.randn(1, 8))
    with pytest.raises(RuntimeError, match="it was saved as"):
        fresh.load_state_dict(saved.state_dict(), strict=False)
    assert_same_state(fresh, make())


def test_a_default_and_its_explicit_name_are_one_spec():
    make().load_state_dict(make(qparam_calculator_cls="moving_average").state_dict())


def test_state_keys():
    flags_and_qparams = {"fake_quant_enabled", "observer_enabled", "scale", "zero_point", "_extra_state"}
    assert set(make().state_dict()) == flags_and_qparams | {"min_val", "max_val"}
    assert set(make(granularity="per_token").state_dict()) == flags_and_qparams


def test_the_saved_form_of_a_spec_stays_as_released():
    saved = make(
        True, dtype="int4", granularity=PerBlockGranularity(1, 32), float_range=(None, 6)
    ).state_dict()
    text = "int4 symmetric per_block(axis=1, block_size=32), float_range=[None, 6.0], StaticQParamsCalculator"
    assert bytes(saved["_extra_state"].tolist()) == text.ljust(192).encode()
