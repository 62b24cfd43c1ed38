"""Small models for the tests of graph mode, and ways to look inside the prepared ones."""

import copy
from collections import defaultdict

import torch

from qk.quantization import ModuleQuantizerConfig, Quantizer, QuantizerConfig


def prepare(model, *inputs, dynamic_shapes=None, **config):
    """The Quantizer and the prepared model, of a copy, so that `model` remains as a float reference."""
    quantizer = Quantizer(copy.deepcopy(model), QuantizerConfig(**config))
    return quantizer, quantizer.prepare(inputs, dynamic_shapes)


def everywhere(**settings):
    return {"global_config": ModuleQuantizerConfig(**settings)}


def trained(norm):
    """The batch norm, with statistics and parameters that are far from the identity's."""
    with torch.no_grad():
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.5, 2)
        if norm.affine:
            norm.weight.uniform_(0.5, 2)[0] *= -1
            norm.bias.normal_()
    return norm


def activations(quantizer):
    return [name for name, each in quantizer.quantizers().items() if not each.is_weight]


def left_float(quantizer):
    return quantizer._progress.placement.left_float


def outputs_of(quantizer, prepared, *inputs):
    """What each call of each quantizer returns in one forward."""
    seen = defaultdict(list)
    hooks = [
        each.register_forward_hook(lambda _, __, y, name=name: seen[name].append(y.detach().clone()))
        for name, each in quantizer.quantizers().items()
    ]
    prepared(*inputs)
    for hook in hooks:
        hook.remove()
    return seen


def is_on_grid(x, quantizer):
    steps = x.detach().double() / quantizer.scale.double() + quantizer.zero_point
    within = steps.min() > quantizer.quant_min - 0.01 and steps.max() < quantizer.quant_max + 0.01
    return bool(within and (steps - steps.round()).abs().max() < 0.01)


def assert_same_as_float(quantizer, prepared, model, *inputs):
    """With fake-quant off, in the modes that they are in, and from the same random numbers."""
    quantizer.disable_fake_quant()
    results = []
    for each in (prepared, model):
        torch.manual_seed(1)
        results.append(each(*copy.deepcopy(inputs)))
    quantizer.enable_fake_quant()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    return results
