"""Checkpoints: an interrupted run ends with the bits of an unbroken one."""

import copy
import io
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext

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
    snapshot,
    train_step,
)

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec

STEPS = 10


class Run:
    def __init__(self, mode, example=0):
        freeze = 6 if mode == "graph" else None
        config = scheduled(
            enable_observer=1, enable_fake_quant=3, disable_observer=7, freeze_batch_norm=freeze
        )
        self.quantizer, self.model = prepare(cnn(), mode, config, batch(example, (2, 4)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)

    def train_until(self, stop):
        while self.quantizer.step_count < stop:
            train_step(self.model, self.optimizer, batch(self.quantizer.step_count, (2, 4)))
            self.quantizer.step()

    def save(self):
        file = io.BytesIO()
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file)
        return file.getvalue()

    def load(self, saved):
        model, optimizer = torch.load(io.BytesIO(saved), weights_only=True)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


def unbroken(mode):
    """The final state, and checkpoints from inside the context at each count."""
    run, saved = Run(mode), []
    with run.quantizer.training_mode():
        for count in range(STEPS):
            saved.append(run.save())
            run.train_until(count + 1)
    return snapshot(run.model), saved


@both_modes
@pytest.mark.parametrize("load_inside", [False, True])
def test_resuming_in_each_phase(mode, load_inside):
    expected, saved = unbroken(mode)
    run = Run(mode, example=4)
    for count in (8, 0, 6, 2, 4):  # the later loads go back in time, too
        if not load_inside:
            run.load(saved[count])
            assert flags(run.quantizer) == RESTING
        with run.quantizer.training_mode():
            if load_inside:
                run.load(saved[count])
            assert run.quantizer.step_count == count
            run.train_until(STEPS)
        assert_same(run.model.state_dict(), expected)


@both_modes
def test_a_checkpoint_from_between_contexts_loads_inside_one(mode, backend):
    first, second = Run(mode), Run(mode, example=4)
    with first.quantizer.training_mode():
        first.train_until(2)
    saved = first.save()
    for run in (first, second):
        with run.quantizer.training_mode():
            if run is second:
                run.load(saved)
            run.train_until(4)
    assert_same(second.model.state_dict(), first.model.state_dict())


@pytest.mark.integration
def test_resuming_in_a_new_process(tmp_path):
    finals = {}
    for mode in ("eager", "graph"):
        finals[mode], saved = unbroken(mode)
        (tmp_path / mode).write_bytes(saved[8])
    path = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__, tmp_path], check=True, env=os.environ | {"PYTHONPATH": path})
    for mode, expected in finals.items():
        assert_same(torch.load(tmp_path / f"{mode}.final"), expected)


def finish_saved_runs(folder):
    for mode in ("eager", "graph"):
        run = Run(mode, example=4)
        with open(f"{folder}/{mode}", "rb") as file:
            run.load(file.read())
        with run.quantizer.training_mode():
            assert (run.quantizer.step_count, flags(run.quantizer)) == (8, everywhere(False, True))
            run.train_until(STEPS)
        torch.save(run.model.state_dict(), f"{folder}/{mode}.final")


@both_modes
def test_the_state_is_all_tensors_and_loads_through_a_wrapper(mode):
    _, saved = unbroken(mode)
    state, _ = torch.load(io.BytesIO(saved[5]))
    assert all(type(value) is torch.Tensor for value in state.values())
    assert (state["qk_step"], state["qk_format_version"]) == (5, 1)
    run = Run(mode)
    torch.nn.Sequential(run.model).load_state_dict({f"0.{key}": value for key, value in state.items()})
    assert run.quantizer.step_count == 5


@both_modes
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_loads_a_checkpoint_without_touching_the_original(mode, duplicate):
    run = Run(mode)
    with run.quantizer.training_mode():
        twin = duplicate(run.model)
        run.train_until(2)
        before = snapshot(run.model)
        twin.load_state_dict(before)
        assert_same(run.model.state_dict(), before)
    assert_same(twin.state_dict(), run.model.state_dict())


@pytest.mark.parametrize("inside", [False, True])
def test_toggles_survive_a_checkpoint(inside):
    (first, model), (second, fresh) = prepare(mlp()), prepare(mlp())
    with (
        first.training_mode() if inside else nullcontext(),
        second.training_mode() if inside else nullcontext(),
    ):
        first.enable_observer()
        first.disable_fake_quant()
        fresh.load_state_dict(model.state_dict())
        assert flags(second) == everywhere(True, False)


def test_a_checkpoint_from_training_does_not_observe_in_evaluation():
    (first, model), (second, fresh) = prepare(mlp()), prepare(mlp())
    with first.training_mode():
        fresh.load_state_dict(model.state_dict())
    assert flags(second) == RESTING


@both_modes
def test_float_weights_load_into_a_prepared_model(mode):
    quantizer, prepared = prepare(mlp(), mode)
    state = {key: torch.ones_like(value) for key, value in mlp().state_dict().items()}
    assert not prepared.load_state_dict(state, strict=False).unexpected_keys
    assert all(parameter.eq(1).all() for parameter in prepared.parameters())
    assert (quantizer.step_count, flags(quantizer)) == (0, RESTING)


@pytest.mark.parametrize(
    ("key", "value"),
    [("qk_format_version", 2), ("qk_step", -1), ("qk_step", 1.5), ("qk_step", [1, 2]), ("qk_context", 9)],
)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(key, value):
    _, prepared = prepare(mlp())
    before = snapshot(prepared)
    state = before | {"0.bias": before["0.bias"] + 1, key: torch.tensor(value)}
    with pytest.raises(RuntimeError, match=key):
        prepared.load_state_dict(state)
    assert_same(prepared.state_dict(), before)


@both_modes
def test_another_spec_is_refused_by_name_and_changes_nothing(mode):
    four_bits = ModuleQuantizerConfig(op_state_spec={"weight": QuantizationSpec(dtype="int4")})
    eight_bits = ModuleQuantizerConfig(op_state_spec={"weight": QuantizationSpec()})
    _, saved = prepare(mlp(), mode, module_name_configs={"2": eight_bits}, example=batch(3))
    quantizer, prepared = prepare(mlp(), mode, module_name_configs={"2": four_bits})
    before = snapshot(prepared)
    with pytest.raises(RuntimeError, match=r"(?s)2\..*weight.*int8.*int4"):
        prepared.load_state_dict(saved.state_dict() | {"qk_step": torch.tensor(3)})
    assert_same(prepared.state_dict(), before)
    assert quantizer.step_count == 0


if __name__ == "__main__":
    finish_saved_runs(sys.argv[1])
