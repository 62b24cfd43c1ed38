"""The capture library by itself, with no quantizer in sight."""

import copy
import pickle

import torch
from torch import nn

from qk._capture import CapturedModel, aten
from support import assert_same_bits


def model():
    return nn.Sequential(
        nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 2)
    )


def test_the_built_module_trains_as_the_model_does():
    original = model()
    built = pickle.loads(pickle.dumps(CapturedModel(copy.deepcopy(original), (torch.randn(2, 3),)).build()))
    for mode in (True, False):
        x, results = torch.randn(7, 3), []
        for each in (original, built):
            torch.manual_seed(1)
            y = each.train(mode)(x)
            results.append(
                [y, *torch.autograd.grad(y.sum(), list(each.parameters())), *each.state_dict().values()]
            )
        for ours, theirs in zip(*results, strict=True):
            assert_same_bits(ours, theirs)


def test_an_edit_that_is_planned_in_eval_mode_reaches_every_mode():
    original = model()
    captured = CapturedModel(original, (torch.randn(2, 3),))
    (relu,) = (node for node in captured.graph.nodes if aten.name_of(node) == "relu")

    def zero_the_relu(graph):
        graph.twins[relu].target = torch.ops.aten.zeros_like.default

    built = captured.build(zero_the_relu)
    for mode in (True, False):
        assert torch.equal(built.train(mode)(torch.randn(5, 3)), original[4].bias.expand(5, 2))
    assert "dropout" not in map(aten.name_of, built.inference_graph().nodes)
