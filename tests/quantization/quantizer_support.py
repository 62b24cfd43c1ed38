"""Small models, configs and training loops for the Quantizer's tests."""

import pytest
import torch
from torch import nn

from qk.quantization import ModuleQuantizerConfig, Quantizer, QuantizerConfig
from qk.quantization.config import QATSchedule

both_modes = pytest.mark.parametrize("mode", ["eager", "graph"])

RESTING = {"weights": {(False, True)}, "activations": {(False, True)}}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(8, 4))


def tied_model():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    return model


class Function(nn.Module):
    """`function(self, *inputs)` as a module, with these children and parameters."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if type(member) is torch.Tensor else member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def batch(number, shape=(8,)):
    """Each has a wider range than the last, so that an observer that is on must move."""
    generator = torch.Generator(torch.get_default_device()).manual_seed(number)
    return torch.randn(6, *shape, generator=generator) * (1 + number)


def scheduled(**counts):
    return ModuleQuantizerConfig(qat_schedule=QATSchedule(**counts))


def prepare(model, mode="eager", config=None, example=None, group=None, **options):
    config = QuantizerConfig(global_config=config or ModuleQuantizerConfig(), execution_mode=mode, **options)
    quantizer = Quantizer(model, config, process_group=group)
    example = batch(0) if example is None else example
    return quantizer, quantizer.prepare(example if isinstance(example, tuple) else (example,))


def flags(quantizer, prefix=""):
    """The (observer, fake-quant) pairs that occur."""
    found = {"weights": set(), "activations": set()}
    for name, module in quantizer.quantizers().items():
        if name.startswith(prefix):
            pair = bool(module.observer_enabled), bool(module.fake_quant_enabled)
            found["weights" if module.is_weight else "activations"].add(pair)
    return found


def everywhere(observer, fake_quant):
    return {kind: {(observer, fake_quant)} for kind in RESTING}


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
