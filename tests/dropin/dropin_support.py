"""What the tests of the drop-in modules share."""

import copy

import torch

import qk
from support import assert_same_bits

INT8 = {"dtype": torch.qint8, "quant_min": -128, "quant_max": 127}
PER_CHANNEL = {
    **INT8,
    "observer": qk.MovingAveragePerChannelMinMaxObserver,
    "qscheme": torch.per_channel_symmetric,
}
MODULES = [qk.FakeQuantize, qk.FusedMovingAvgObsFakeQuantize, qk.LearnableFakeQuantize]


def state_of(module):
    return copy.deepcopy(module.state_dict())


def assert_same_state(actual, expected):
    """Of modules or state dicts. Flags differ in dtype from class to class."""
    actual, expected = (s if isinstance(s, dict) else s.state_dict() for s in (actual, expected))
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert_same_bits(actual[key].to(value.dtype) if key.endswith("enabled") else actual[key], value)


def range_of(module):
    observer = module.activation_post_process
    return observer.min_val.tolist(), observer.max_val.tolist()


def output_and_gradient(function, x):
    x = x.detach().clone().requires_grad_()
    y = function(x)
    y.backward(torch.arange(1, y.numel() + 1, device=y.device).view_as(y).to(y.dtype))
    return y.detach(), x.grad


def assert_same_step(actual, expected, x):
    for ours, theirs in zip(output_and_gradient(actual, x), output_and_gradient(expected, x), strict=True):
        assert_same_bits(ours, theirs)


def frozen(cls, settings, x):
    module = cls(**settings)
    module(x)
    module.disable_observer()
    return torch.nn.Sequential(module).eval()
