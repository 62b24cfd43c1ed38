"""Whole training steps. A row's size is that of its batch."""

from copy import deepcopy

import pytest
import torch
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import qk
import qk.quantization
from contest import Contest
from networks import ResidualNet, ResNet18
from rows import Layout, Row
from workload import normal


def training_step(model, x):
    """Gives the loss. The learning rate is 0, so that every turn does the same work on the same numbers."""
    labels, optimizer = torch.arange(len(x)) % 10, torch.optim.SGD(model.parameters(), lr=0.0)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def saved_bytes(model, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


def prepared_by_torch(model, x):
    return prepare_qat_fx(deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (x,))


def race_models(race, x, plain, ours, peers, targets):
    memory = {
        name: saved_bytes(model, x) / saved_bytes(plain, x) for name, model in {"qk": ours, **peers}.items()
    }
    note = "saved for backward, over float: " + ", ".join(
        f"{name} {ratio:.2f}" for name, ratio in memory.items()
    )
    peers = {name: training_step(model, x) for name, model in peers.items()}
    baselines = {"float": training_step(plain, x)}
    race(Contest(training_step(ours, x), peers, baselines, targets, share=1, step=0.1, note=note, seconds=8))


@pytest.mark.parametrize(
    "row", [Row("training", Layout("ResNet-18, qk.accelerate", (4, 3, 224, 224)))], ids=str
)
def test_accelerate(race, row):
    """Whole training steps."""
    x, model = normal(row.layout), ResNet18()
    before = prepared_by_torch(model, x)
    race_models(race, x, model, qk.accelerate(deepcopy(before)), {"torch FX": before}, {})


@pytest.mark.parametrize(
    "row", [Row("training", Layout("residual network, Quantizer", (128, 1, 28, 28)))], ids=str
)
def test_quantizer(race, row):
    """Whole training steps."""
    import coreai_opt.quantization

    x, model = normal(row.layout), ResidualNet()
    with torch.no_grad():  # ranges start from the running statistics, which must therefore fit the data
        for _ in range(60):
            model(x[:16])
    ours, theirs = (
        library.Quantizer(deepcopy(model), library.QuantizerConfig())
        for library in (qk.quantization, coreai_opt.quantization)
    )
    prepared = ours.prepare((x,))
    peers = {"torch FX": prepared_by_torch(model, x), "coreai-opt": theirs.prepare((x,))}
    with ours.training_mode(), theirs.training_mode():
        race_models(race, x, model, prepared, peers, {"float": 1.2})
