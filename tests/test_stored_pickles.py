"""Pickles that released versions wrote must still open. Never rewrite one: add a folder beside it.

`python tests/test_stored_pickles.py NAME` writes today's to data/pickled/NAME.
"""

import copy
import io
import pickletools
import sys
from pathlib import Path

import pytest
import torch
import torch.ao.quantization as tq
from torch import nn

import qk
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.config import QATSchedule
from support import assert_same_bits

PICKLED = Path(__file__).parent / "data/pickled"
X = (torch.arange(2 * 36.0).view(2, 1, 6, 6) * 7 % 23 - 9) / 8

releases = pytest.mark.parametrize("folder", sorted(PICKLED.glob("*/")), ids=lambda folder: folder.name)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def drop_ins():
    """Each class, on the kernels and on an observer that runs as it is."""
    per_channel = {"observer": qk.MovingAveragePerChannelMinMaxObserver, "ch_axis": 2}
    model = nn.Sequential(
        qk.MinMaxObserver(),
        qk.PerChannelMinMaxObserver(ch_axis=3),
        qk.FakeQuantize(),
        qk.FusedMovingAvgObsFakeQuantize(**per_channel),
        qk.LearnableFakeQuantize(**per_channel, use_grad_scaling=True),
        qk.FakeQuantize(tq.HistogramObserver, bins=16),
        qk.LearnableFakeQuantize(tq.HistogramObserver, bins=16),
        qk.accelerate(tq.FusedMovingAvgObsFakeQuantize()),
        qk.accelerate(tq.default_fixed_qparams_range_neg1to1_fake_quant()),
    )
    model.qconfig = tq.QConfig(qk.FakeQuantize.with_args(quant_min=0, quant_max=127), qk.FakeQuantize)
    return model


def integer_ops():
    return nn.Sequential(qk.Requantize(0.3, 3, 0.5, -2, target="gemmlowp"), qk.Dequantize(0.7, -2))


def config():
    weight = QuantizationSpec("int4", granularity={"type": "per_block", "block_size": 4})
    scheduled = ModuleQuantizerConfig(op_state_spec={"weight": weight}, qat_schedule=QATSchedule(0, 1))
    return QuantizerConfig(scheduled, execution_mode="eager")


def step(model):
    x = (X * 2).requires_grad_()
    y = model(x)
    return y.detach(), *torch.autograd.grad(y.square().sum(), x)


@releases
def test_drop_in_modules_train_on_as_they_would_have(folder):
    saved = torch.load(folder / "modules.pkl", weights_only=False)
    model = saved["drop_ins"]
    for ours, theirs in zip(step(model), saved["next_step"], strict=True):
        assert_same_bits(ours, theirs)
    torch.testing.assert_close(model.state_dict(), saved["next_state"], rtol=0, atol=0)
    assert model.qconfig.activation().quant_max == 127
    assert isinstance(model[2], tq.FakeQuantizeBase)
    assert_same_bits(saved["integer_ops"](X.char()), integer_ops()(X.char()))


@releases
def test_a_config(folder):
    loaded = torch.load(folder / "config.pkl", weights_only=False)
    assert loaded == config()
    assert loaded.to_yaml() == config().to_yaml()
    assert Quantizer(nn.Linear(6, 2), loaded).prepare(X)(X).shape == (2, 1, 6, 2)


def test_a_new_pickle_names_no_private_module_that_the_first_release_did_not():
    torch.save(drop_ins(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    names = {str(argument) for _ in range(4) for _, argument, _ in pickletools.genops(file)}
    assert {name.split()[0] for name in names if name.startswith("qk.")} == {
        f"qk._dropin.{module}" for module in ("constructor", "fake_quantize", "learnable", "observers")
    } | {"qk._training.tracing"}


class RestoresItself(qk.LearnableFakeQuantize):
    def __setstate__(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("observer", [qk.MinMaxObserver, tq.HistogramObserver])
def test_a_subclass_with_its_own_setstate(observer):
    module = RestoresItself(observer)
    twin = copy.deepcopy(module)
    assert_same_bits(twin(X), module(X))
    torch.testing.assert_close(twin.state_dict(), module.state_dict(), rtol=0, atol=0)


def write(folder):
    folder.mkdir(parents=True)
    model = drop_ins()
    model(X * 1.5)
    model[4].disable_observer()
    torch.save(model, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    future = {"next_step": step(twin), "next_state": twin.state_dict()}
    torch.save({"drop_ins": model, "integer_ops": integer_ops(), **future}, folder / "modules.pkl")
    torch.save(config(), folder / "config.pkl")


if __name__ == "__main__":
    write(PICKLED / sys.argv[1])
