"""Schedules, by batch and by epoch."""

import copy
import math

import pytest
import torch
from quantizer_support import (
    RESTING,
    assert_same,
    batch,
    both_modes,
    cnn,
    everywhere,
    flags,
    mlp,
    prepare,
    scheduled,
)
from torch import nn

# (observer, fake-quant) at each count of the schedule 1, 3, 5
PHASES = [(False, False), *[(True, False)] * 2, *[(True, True)] * 2, *[(False, True)] * 2]
SCHEDULE = {"enable_observer": 1, "enable_fake_quant": 3, "disable_observer": 5}


@both_modes
def test_by_batch_the_model_does_what_the_flags_say(mode, backend):
    model = mlp()
    in_float = copy.deepcopy(model)
    quantizer, prepared = prepare(model, mode, scheduled(**SCHEDULE))
    first = next(iter(quantizer.quantizers().values()))
    with quantizer.training_mode():
        for count, phase in enumerate(PHASES):
            assert (quantizer.step_count, flags(quantizer)) == (count, everywhere(*phase))
            before, x = first.scale.clone(), batch(count + 1)
            rounded = not torch.equal(prepared(x), in_float(x))
            assert (not torch.equal(first.scale, before), rounded) == phase
            quantizer.step()


@both_modes
def test_by_epoch_the_count_lasts_across_contexts(mode):
    quantizer, prepared = prepare(mlp(), mode, scheduled(**SCHEDULE))
    for phase in PHASES:
        with quantizer.training_mode():
            for number in range(2):
                prepared(batch(number))
                assert flags(quantizer) == everywhere(*phase)
            quantizer.step()
        assert flags(quantizer) == RESTING
        with quantizer.calibration_mode():
            assert flags(quantizer)["activations"] == {(True, False)}


@pytest.mark.parametrize("never", [None, math.inf])
def test_the_default_schedule_is_always_on(never):
    quantizer, _ = prepare(mlp(), config=scheduled(disable_observer=never))
    with quantizer.training_mode():
        for _ in range(3):
            assert flags(quantizer) == everywhere(True, True)
            quantizer.step()


def test_a_schedule_may_freeze_as_it_starts_to_round():
    quantizer, _ = prepare(mlp(), config=scheduled(enable_fake_quant=1, disable_observer=1))
    with quantizer.training_mode():
        assert flags(quantizer) == everywhere(True, False)
        quantizer.step()
        assert flags(quantizer) == everywhere(False, True)


@both_modes
def test_each_module_has_its_own_schedule(mode):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    overrides = {"0": scheduled(enable_fake_quant=1), "1": scheduled(enable_fake_quant=2)}
    quantizer, _ = prepare(model, mode, module_name_configs=overrides)
    weights = [quantizer.quantizers()[f"{layer}.weight"] for layer in range(3)]
    with quantizer.training_mode():
        for expected in ([0, 0, 1], [1, 0, 1], [1, 1, 1]):
            assert [int(weight.fake_quant_enabled) for weight in weights] == expected
            quantizer.step()


@both_modes
def test_a_bare_linear_follows_the_schedule(mode, backend):
    model, x = nn.Linear(8, 4), batch(1)
    in_float = model(x)
    quantizer, prepared = prepare(model, mode, scheduled(enable_fake_quant=3))
    with quantizer.training_mode():
        assert flags(quantizer) == everywhere(True, False)
        assert_same(prepared(x), in_float)


@pytest.mark.parametrize("start", [0, 2])
def test_a_folded_batch_norm_freezes(start):
    quantizer, prepared = prepare(cnn(), "graph", scheduled(freeze_batch_norm=start), batch(0, (2, 4)))

    def statistics_move():
        (mean,) = (value for key, value in prepared.state_dict().items() if key.endswith("running_mean"))
        before = mean.clone()
        prepared(batch(quantizer.step_count, (2, 4)))
        return not torch.equal(mean, before)

    for count in range(4):
        with quantizer.training_mode():
            assert statistics_move() == (count < start)
            quantizer.step()
    assert prepared.training and not statistics_move()


def test_a_step_never_reads_from_the_device():
    with torch.device("meta"):
        model, x = nn.Linear(8, 4), torch.empty(2, 8)
    quantizer, prepared = prepare(model, config=scheduled(**SCHEDULE), example=x)
    with quantizer.training_mode():
        for _ in PHASES:
            prepared(x).sum().backward()
            quantizer.step()
    assert model.weight.grad.is_meta
