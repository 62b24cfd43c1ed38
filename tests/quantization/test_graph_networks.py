"""Whole networks in graph mode, and the memory that training them takes."""

import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from graph_support import activations, assert_same_as_float, everywhere, left_float, prepare
from torch import nn

from networks import ResidualNet, ResNet18
from qk.quantization import QuantizationSpec


def saved_bytes(model, x):
    """Of the distinct storages that one forward keeps for backward."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


def test_training_saves_at_most_a_tenth_more_than_in_float():
    model, x = ResidualNet(), torch.randn(128, 1, 28, 28)
    quantizer, prepared = prepare(model, x[:2])
    with quantizer.training_mode():
        assert saved_bytes(prepared, x) <= 1.1 * saved_bytes(model, x)


def train(model, x, labels):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.002), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.integration
def test_resnet18():
    model, x, labels = ResNet18(classes=10), torch.randn(8, 3, 64, 64), torch.arange(8)
    with torch.no_grad():
        for _ in range(20):  # statistics that fit the data
            model(x)
    quantizer, prepared = prepare(model.eval(), x)
    assert (len(quantizer.quantizers()), len(activations(quantizer))) == (21 + 30, 30)
    assert left_float(quantizer) == {}
    _, expected = assert_same_as_float(quantizer, prepared, model, x)
    assert 0 < (prepared(x) - expected).norm() / expected.norm() < 0.15

    with quantizer.training_mode():
        losses = train(prepared, x, labels)
    assert all(later < earlier for earlier, later in pairwise(losses))
    assert all(parameter.grad.any() for parameter in prepared.parameters())
    assert torch.equal(copy.deepcopy(prepared)(x[:1]), prepared(x[:1]))


@pytest.mark.integration
def test_resnet18_learns_as_in_float():
    model, x, labels = ResNet18(classes=10, width=32), torch.randn(8, 3, 64, 64), torch.arange(8)
    # Memorizing one batch grows the activations faster than a moving range follows, and it would clip them.
    spec = {"*": QuantizationSpec(qparam_calculator_cls="global_minmax")}
    quantizer, prepared = prepare(model, x, **everywhere(op_input_spec=spec, op_output_spec=spec))
    with quantizer.training_mode():
        losses = train(prepared, x, labels)
    assert losses[-1] < losses[0] / 4
    assert losses == pytest.approx(train(model, x, labels), rel=0.1, abs=0.05)


@pytest.mark.parametrize(
    "make",
    [lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), lambda: nn.LSTM(8, 8, batch_first=True)],
    ids=["transformer", "lstm"],
)
@pytest.mark.filterwarnings("ignore:nothing in the model was quantized")
@pytest.mark.integration
def test_sequence_models(make):
    model = make()
    quantizer, prepared = prepare(model, torch.randn(2, 3, 8))
    for training in (True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), torch.randn(5, 3, 8))
