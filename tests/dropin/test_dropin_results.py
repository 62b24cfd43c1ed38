"""Faults that other libraries' modules have, and the right results on every back end."""

import math

import pytest
import torch
import torch.ao.quantization as tq
from dropin_support import (
    INT8,
    MODULES,
    PER_CHANNEL,
    assert_same_state,
    output_and_gradient,
    range_of,
    state_of,
)
from torch import nn

import qk
from support import assert_same_bits

each_module = pytest.mark.parametrize("cls", MODULES)
each_granularity = pytest.mark.parametrize("settings", [INT8, PER_CHANNEL], ids=["tensor", "channel"])


@each_module
@each_granularity
def test_autocast(backend, cls, settings):
    module, plain, layer = cls(**settings), cls(**settings), nn.Linear(4, 4)
    x = torch.randn(3, 4)
    with torch.autocast(x.device.type, torch.bfloat16):
        hidden = layer(x)
        y = module(hidden)
    y.sum().backward()
    assert_same_bits(y, plain(hidden.float()).bfloat16())
    assert_same_state(module, plain)
    assert layer.weight.grad.abs().sum() > 0


@each_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("observer", [qk.MovingAverageMinMaxObserver, tq.MovingAverageMinMaxObserver])
def test_casts_leave_the_state_in_float32(backend, cls, dtype, observer):
    module, plain = cls(observer), cls(observer)
    for each in (module, plain):
        each(torch.tensor([-0.1234567, 1.2345678]))
    nn.Sequential(module).to(dtype)
    assert_same_state(module, plain)
    x = torch.randn(9, dtype=dtype)
    assert_same_bits(module(x), plain(x))
    assert module.scale.dtype == module.activation_post_process.min_val.dtype == torch.float32


@each_module
@pytest.mark.parametrize(("data", "scale"), [([-1.0, 7.0], 7 / 7.5), ([1.0, 2.0], 2 / 7.5)])
def test_training_uses_the_scale_that_conversion_does(backend, cls, data, scale):
    module = cls(quant_min=-8, quant_max=7, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric)
    module(torch.tensor(data))
    assert_same_bits(module.scale, torch.tensor([scale]))
    assert [t.tolist() for t in module.calculate_qparams()] == [module.scale.tolist(), [0]]
    assert module.zero_point.item() == 0


@each_module
def test_the_scale_follows_the_range_while_fake_quant_is_off(backend, cls):
    module = cls()
    module.disable_fake_quant()
    x = torch.tensor([0, 1.234, 25.5])
    y, gradient = output_and_gradient(module, x)
    assert_same_bits(module.scale, torch.tensor([0.1]))
    assert_same_bits(y, x)
    assert gradient.tolist() == [1, 2, 3]


@each_module
def test_a_scale_set_by_hand_is_used(backend, cls):
    module = cls(**INT8)
    module(torch.tensor([-1.0, 1.0]))
    module.disable_observer()
    module.scale.data.fill_(0.5)
    module.zero_point.data.fill_(0)
    assert module(torch.tensor([0.7, 100.0])).tolist() == [0.5, 63.5]
    assert (module.scale.item(), range_of(module)) == (0.5, (-1, 1))


def test_assigned_qparams_take_the_kernels_dtypes(backend):
    module = qk.FakeQuantize(**PER_CHANNEL)
    module.disable_observer()
    module.scale, module.zero_point = torch.tensor([0.5, 2.0], dtype=torch.float64), torch.tensor([0, 120])
    assert module(torch.tensor([[0.7], [100.0]])).tolist() == [[0.5], [14.0]]


@each_module
@each_granularity
def test_non_finite_values_stay_out_of_the_range(backend, cls, settings):
    module, clean = cls(**settings), cls(**settings)
    for dirty, finite in (([-1, 1], [-1, 1]), ([-1, math.nan, math.inf], [-1]), ([0.5, -0.25], [0.5, -0.25])):
        y, expected = module(torch.tensor([dirty]).float()), clean(torch.tensor([finite]).float())
        assert_same_state(module, clean)
    assert_same_bits(y, expected)
    assert y.isfinite().all()


@each_module
def test_a_channel_with_no_finite_value_waits_for_one(backend, cls):
    module = cls(**PER_CHANNEL)
    module(torch.tensor([[math.nan, math.inf], [-1.0, 2.0]]))
    assert range_of(module) == ([math.inf, -1], [-math.inf, 2])
    assert module.calculate_qparams()[0][0] == module.scale[0] == 1
    module(torch.tensor([[3.0, 4.0], [-1.0, 2.0]]))
    assert range_of(module) == ([3, -1], [4, 2])


@each_module
@each_granularity
def test_zeros_give_zeros(backend, cls, settings):
    y, gradient = output_and_gradient(cls(**settings), torch.zeros(2, 2))
    assert (y.tolist(), gradient.tolist()) == ([[0, 0], [0, 0]], [[1, 2], [3, 4]])
    assert cls(**settings)(torch.tensor([[0.0, 0.0], [1.0, -1.0]]))[0].tolist() == [0, 0]


@each_module
@each_granularity
@pytest.mark.parametrize("shape", [(3, 0), (0, 4)])
def test_an_empty_batch_changes_nothing(backend, cls, settings, shape):
    module = cls(**settings)
    for _ in ("fresh", "used"):
        before = state_of(module)
        y, gradient = output_and_gradient(module, torch.empty(shape))
        assert y.shape == gradient.shape == shape
        assert_same_state(module, before)
        module(torch.randn(3, 4))


@pytest.mark.parametrize("cls", MODULES[:2])
@each_granularity
def test_one_bit_per_element_is_saved(backend, cls, settings):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: None):
        cls(**settings)(torch.randn(8, 128, requires_grad=True))
    assert saved == [8 * 128 // 8]


@each_module
def test_a_toggle_or_a_later_call_does_not_reach_back(backend, cls):
    module = cls(averaging_constant=0.5, **INT8)
    module(torch.tensor([0.0, 1.0]))
    x = torch.tensor([0, 2.25, 3], requires_grad=True)
    y = module(x)
    module(torch.tensor([0.0, 100.0]))
    module.disable_fake_quant()
    y.sum().backward()
    assert x.grad.tolist() == [1, 0, 0]


def test_autograd_notices_that_a_saved_scale_has_changed():
    module = qk.FakeQuantize()
    y = torch.ones(1, requires_grad=True) * module.scale
    module(torch.randn(4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_forward_mode_is_refused_rather_than_dropped():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        qk.FakeQuantize()(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))


@each_module
@each_granularity
def test_a_step_reads_no_value_on_the_host(cls, settings):
    """Meta tensors have none to read, so this shows that a GPU is never waited for."""
    module = cls(**settings).to("meta")
    for toggle in (module.enable_observer, module.disable_fake_quant, module.disable_observer):
        toggle()
        y = module(torch.empty(3, 4, device="meta", requires_grad=True))
        y.sum().backward()
        assert y.shape == (3, 4)


@pytest.mark.parametrize("cls", MODULES[:2])
@each_granularity
def test_toggles_reach_a_captured_cuda_graph(backend, cls, settings):
    x = torch.randn(3, 64)
    if not x.is_cuda:
        pytest.skip("needs a GPU")
    module, eager, graph = cls(**settings), cls(**settings), torch.cuda.CUDAGraph()
    for each in (module, eager):
        each(x)
    with torch.cuda.graph(graph):
        y = module(x)
    for toggle in ("enable_observer", "disable_observer", "disable_fake_quant", "enable_fake_quant"):
        for each in (module, eager):
            getattr(each, toggle)()
        x.copy_(torch.randn_like(x) * 3)
        graph.replay()
        assert_same_bits(y, eager(x))
        assert_same_state(module, eager)
