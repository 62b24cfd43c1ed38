"""LearnableFakeQuantize."""

import pytest
import torch
import torch.ao.quantization as tq
from dropin_support import INT8, PER_CHANNEL, assert_same_step

import qk
from support import assert_same_bits

FOUR_BITS = {"dtype": torch.qint8, "quant_min": -8, "quant_max": 7}
AFFINE_CHANNELS = {**PER_CHANNEL, **FOUR_BITS, "qscheme": torch.per_channel_affine}
each_granularity = pytest.mark.parametrize(
    "settings", [FOUR_BITS, AFFINE_CHANNELS], ids=["tensor", "channel"]
)


def learning(settings, x):
    module = qk.LearnableFakeQuantize(**settings)
    module(x)
    module.disable_observer()
    return module


@pytest.mark.parametrize(
    "settings", [INT8, PER_CHANNEL, {"observer": tq.FixedQParamsObserver.with_args(scale=0.1, zero_point=3)}]
)
def test_it_is_fake_quantize_while_it_observes(backend, settings):
    module, plain = qk.LearnableFakeQuantize(**settings), qk.FakeQuantize(**settings)
    for _ in range(3):
        assert_same_step(module, plain, torch.randn(3, 20))
        assert_same_bits(module.scale, plain.scale)
        assert_same_bits(module.zero_point, plain.zero_point.float())


@each_granularity
@pytest.mark.parametrize("scaled", [False, True])
def test_gradients_are_torchs(backend, settings, scaled):
    module = learning({**settings, "use_grad_scaling": scaled}, torch.randn(3, 50))
    x, incoming = (torch.randn(3, 50) * 2).requires_grad_(), torch.randn(3, 50)
    module(x).backward(incoming)

    ours = (x, module.scale, module.zero_point)
    theirs = [tensor.detach().cpu().requires_grad_() for tensor in ours]
    factor = (x.numel() / module.scale.numel() * 7) ** -0.5 if scaled else 1.0
    # torch's op for a whole tensor misreads a negative zero point in its backward pass.
    rows = theirs[0].view(module.scale.numel(), -1)
    y = torch._fake_quantize_learnable_per_channel_affine(rows, *theirs[1:], 0, -8, 7, factor)
    y.backward(incoming.cpu().view_as(y))
    for a, e in zip(ours, theirs, strict=True):
        assert e.grad.abs().sum() > 0
        torch.testing.assert_close(a.grad.cpu(), e.grad, rtol=1e-4, atol=1e-4)


@each_granularity
def test_an_optimizer_made_before_the_first_input_beats_the_observed_range(settings):
    x = torch.randn(3, 2000)
    module = qk.LearnableFakeQuantize(**settings)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    observed = (module(x) - x).square().mean()
    module.disable_observer()
    for _ in range(100):
        optimizer.zero_grad()
        (error := (module(x) - x).square().mean()).backward()
        optimizer.step()
    assert error < 0.013 < 0.016 < observed  # the best 16 even levels for a unit normal give 0.0115
    assert_same_bits(module(x), qk.fake_quant(x, *module.calculate_qparams(), -8, 7, axis=0))


def test_learning_starts_from_the_range_and_the_observer_can_take_over_again():
    module = qk.LearnableFakeQuantize()
    module(torch.tensor([0.0, 25.5]))
    module.scale.data -= 0.05  # an optimizer's step
    module.disable_observer()
    assert_same_bits(module.scale, torch.tensor([0.1]))
    module.scale.data.fill_(0.25)
    module.disable_observer()
    assert module(torch.tensor([0.3])).item() == module.calculate_qparams()[0].item() == 0.25
    module.enable_observer()
    module(torch.tensor([0.0, 25.5]))
    assert_same_bits(module.scale, torch.tensor([0.1]))


def test_a_step_too_far_is_clamped(backend):
    module = learning(FOUR_BITS, torch.randn(8))
    module.scale.data.fill_(-1)
    module.zero_point.data.fill_(99.5)
    expected = [[2**-23], [7]]
    assert [t.tolist() for t in module.calculate_qparams()] == expected
    assert module(torch.randn(8)).isfinite().all()
    assert [module.scale.tolist(), module.zero_point.tolist()] == expected


def test_a_checkpoint_taken_after_a_step_too_far_loads():
    module, loaded = learning(FOUR_BITS, torch.randn(8)), qk.LearnableFakeQuantize(**FOUR_BITS)
    module.scale.data.fill_(-1)
    module.zero_point.data.fill_(-8.25)
    loaded.load_state_dict(module.state_dict())
    assert_same_step(loaded, module, torch.randn(8))


def test_it_starts_from_a_fake_quantize_checkpoint():
    plain, module = tq.FakeQuantize(), qk.LearnableFakeQuantize()
    plain(torch.randn(9))
    plain.disable_observer()
    module.load_state_dict(plain.state_dict())
    assert_same_step(module, plain, torch.randn(9))


@pytest.mark.parametrize(("dtype", "zero_point"), [(torch.qint8, 0), (torch.quint8, 128)])
def test_a_symmetric_zero_point_is_not_trained(dtype, zero_point):
    module = learning({"dtype": dtype, "qscheme": torch.per_tensor_symmetric}, torch.randn(8))
    module(torch.randn(8) * 9).sum().backward()
    assert (module.zero_point.grad, module.zero_point.item()) == (None, zero_point)
    assert module.scale.grad != 0


def test_with_fake_quant_off_the_gradients_are_zero(backend):
    module = learning(FOUR_BITS, torch.randn(8))
    module.disable_fake_quant()
    module(torch.randn(8) * 9).sum().backward()
    assert module.scale.grad == module.zero_point.grad == 0


class OtherObserver(tq.MinMaxObserver):
    """As a subclass, it runs its own code."""


@pytest.mark.parametrize("observer", [qk.MinMaxObserver, OtherObserver])
def test_steps_taken_while_it_observes_reach_neither_conversion_nor_learning(observer):
    module, x = qk.LearnableFakeQuantize(observer), torch.tensor([0.0, 1.23, 25.5])
    y = module(x)
    module.scale.data -= 0.5  # an optimizer's step
    module.zero_point.data += 3
    for _ in ("observing", "learning"):
        assert_same_bits(qk.fake_quant(x, *module.calculate_qparams(), 0, 255), y.detach())
        module.disable_observer()


@pytest.mark.parametrize("observer", [qk.MinMaxObserver, OtherObserver])
def test_learning_can_start_from_a_scale_set_by_hand(observer):
    module = qk.LearnableFakeQuantize(observer)
    module.scale.data.fill_(0.25)
    module.disable_observer()
    assert module.scale == 0.25


def test_a_symmetric_zero_point_stays_when_the_whole_model_is_unfrozen():
    module = learning({**INT8, "qscheme": torch.per_tensor_symmetric}, torch.randn(8)).requires_grad_()
    module(torch.full((8,), 99.0)).sum().backward()
    torch.optim.SGD([module.zero_point], lr=100).step()
    assert module.zero_point.abs() > 1
    assert module.calculate_qparams()[1] == 0
