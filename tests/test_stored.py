"""Files that released versions wrote must still open whole. Never rewrite one: add a folder beside it.

`python tests/test_stored.py NAME` writes today's files to data/stored/NAME.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import qk
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.config import QATSchedule
from qk.quantization.spec import PerChannelGranularity

STORED = Path(__file__).parent / "data/stored"
MODES = ["graph", "eager"]
X = (torch.arange(2 * 36.0).view(2, 1, 6, 6) * 7 % 23 - 9) / 8

releases = pytest.mark.parametrize("folder", sorted(STORED.glob("*/")), ids=lambda folder: folder.name)


def config(mode):
    weight = QuantizationSpec(dtype=torch.int4, granularity=PerChannelGranularity(axis=0))
    schedule = QATSchedule(enable_fake_quant=1, disable_observer=3)
    return QuantizerConfig(
        global_config=ModuleQuantizerConfig(op_state_spec={"weight": weight}, qat_schedule=schedule),
        execution_mode=mode,
    )


def prepare(config):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))
    quantizer = Quantizer(model.eval(), config)
    return quantizer, quantizer.prepare((X,))


def drop_ins():
    per_channel = {"observer": qk.MovingAveragePerChannelMinMaxObserver, "ch_axis": 2}
    return nn.Sequential(
        qk.FakeQuantize(), qk.FusedMovingAvgObsFakeQuantize(**per_channel), qk.LearnableFakeQuantize()
    )


def integer_ops():
    return nn.Sequential(qk.Requantize(torch.rand(()), 3, 0.5, -2), qk.Dequantize(torch.rand(()), -2))


def assert_loads_whole(model, path, x=X):
    saved = torch.load(path, weights_only=True)
    model.load_state_dict(saved["state"])
    for key, value in model.state_dict().items():
        assert torch.equal(value, saved["state"][key]), key
    torch.testing.assert_close(model.eval()(x), saved["output"])


@releases
def test_modules(folder):
    assert_loads_whole(drop_ins(), folder / "drop_ins.pt")
    assert_loads_whole(integer_ops(), folder / "integer_ops.pt", X.char())


@releases
@pytest.mark.parametrize("mode", MODES)
def test_config_checkpoint_and_finalized_model(folder, mode):
    loaded = QuantizerConfig.from_yaml(folder / f"{mode}.yaml")
    assert loaded == config(mode)
    quantizer, prepared = prepare(loaded)
    assert_loads_whole(quantizer.finalize(), folder / f"{mode}_finalized.pt")
    assert_loads_whole(prepared, folder / f"{mode}.pt")
    assert quantizer.step_count == 2


@releases
@pytest.mark.parametrize("name", ["drop_ins", "graph_finalized"])
def test_exported_program(folder, name):
    output = torch.export.load(folder / f"{name}.pt2").module()(X)
    torch.testing.assert_close(output, torch.load(folder / f"{name}.pt", weights_only=True)["output"])


def write(folder):
    def save(name, model, x=X, export=False):
        if export:
            program = torch.export.export(model.eval(), (x,))
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # it names local paths
            torch.export.save(program, folder / f"{name}.pt2")
        state = copy.deepcopy(model.state_dict())
        torch.save({"state": state, "output": model.eval()(x).detach()}, folder / f"{name}.pt")

    folder.mkdir(parents=True)
    torch.manual_seed(0)
    modules = drop_ins()
    modules(X * 1.5)
    save("drop_ins", modules, export=True)
    save("integer_ops", integer_ops(), X.char())
    for mode in MODES:
        config(mode).to_yaml(folder / f"{mode}.yaml")
        quantizer, prepared = prepare(config(mode))
        with quantizer.training_mode():
            for gain in (2, 3):
                prepared(X * gain)
                quantizer.step()
        save(mode, prepared)
        save(f"{mode}_finalized", quantizer.finalize(), export=mode == "graph")


if __name__ == "__main__":
    write(STORED / sys.argv[1])
