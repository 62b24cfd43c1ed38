"""The warnings for a training loop that leaves the Quantizer out."""

import pytest
import torch
from quantizer_support import batch, both_modes, mlp, prepare, scheduled, snapshot, train_step

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def train(model, steps=6):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(steps):
        train_step(model, optimizer, batch(0))


@both_modes
def test_training_outside_the_context_warns_once(mode):
    with pytest.warns(UserWarning, match=r"outside quantizer.training_mode\(\)") as caught:
        train(prepare(mlp(), mode)[1])
    assert len(caught) == 1


@both_modes
def test_a_schedule_that_is_never_stepped_warns_once(mode):
    quantizer, model = prepare(mlp(), mode, scheduled(enable_fake_quant=3))
    with pytest.warns(UserWarning, match=r"step\(\) was never called") as caught:
        for _ in range(2):
            with quantizer.training_mode():
                train(model)
    assert len(caught) == 1


def test_what_is_meant_or_harmless_does_not_warn():
    quantizer, model = prepare(mlp())
    for _ in range(4):  # gradients, but no training
        model(batch(0)).sum().backward()
    model.load_state_dict(snapshot(model))
    model(batch(0))
    quantizer.disable_observer()
    train(model)

    stateless = ModuleQuantizerConfig(None, None, {"weight": QuantizationSpec(format="float8_row")})
    train(prepare(mlp(), config=stateless)[1])

    quantizer, model = prepare(mlp(), config=scheduled(enable_fake_quant=3))
    with quantizer.training_mode():
        train(model)
        quantizer.step()
    assert quantizer.step_count == 1
