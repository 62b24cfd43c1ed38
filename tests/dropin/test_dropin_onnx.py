"""Both of torch's ONNX exporters, checked by running onnxruntime."""

import copy

import onnx
import onnxruntime
import pytest
import torch
from dropin_support import INT8, PER_CHANNEL, assert_same_state, frozen, state_of
from torch import nn

import qk
from qk._formats import AffineFormat
from qk._training import FakeQuantModule, Step, unobserved_range

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def to_onnx(model, x, dynamo, path):
    torch.onnx.export(model, (x,), path, dynamo=dynamo, opset_version=21 if dynamo else 18, verbose=False)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return [node.op_type for node in onnx.load(path).graph.node], torch.from_numpy(y)


each_exporter = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.integration)])
FOUR_BITS = {"quant_min": -8, "quant_max": 7}


@each_exporter
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (qk.FakeQuantize, {}),
        (qk.FakeQuantize, {"reduce_range": True}),
        (qk.FusedMovingAvgObsFakeQuantize, PER_CHANNEL),
        (qk.FakeQuantize, {**PER_CHANNEL, **FOUR_BITS, "qscheme": torch.per_channel_affine, "ch_axis": -2}),
        (qk.LearnableFakeQuantize, INT8),
    ],
    ids=["tensor", "7 bits", "channel", "4 bits by channel", "learnable"],
)
def test_a_frozen_module_is_quantize_and_dequantize_in_onnx(dynamo, cls, settings, tmp_path):
    model, x = frozen(cls, settings, torch.randn(2, 3, 16)), torch.randn(2, 3, 16) * 2
    before = state_of(model)
    ops, y = to_onnx(model, x, dynamo, tmp_path / "model.onnx")
    assert ops[-2:] == ["QuantizeLinear", "DequantizeLinear"]
    assert torch.equal(y, model(x))  # no value here is so near a tie that dividing would round it otherwise
    assert_same_state(model, before)


@each_exporter
def test_onnx_follows_the_flags_of_a_copy(dynamo, tmp_path):
    x = torch.randn(4, 4)
    model = copy.deepcopy(frozen(qk.FakeQuantize, {}, x).append(nn.Tanh())).double().float()
    model[0].fake_quant_enabled[0] = 0
    assert to_onnx(model, x, dynamo, tmp_path / "model.onnx")[0] == ["Tanh"]
    model.load_state_dict({f"0.{k}": v for k, v in state_of(qk.FakeQuantize()).items()}, assign=True)
    with pytest.raises(RuntimeError, match=r"observer is on.*Call disable_observer"):
        to_onnx(model, x, dynamo, tmp_path / "model.onnx")


class Blocks(FakeQuantModule):
    def __init__(self, block_size):
        super().__init__()
        self._step = Step(AffineFormat.of(torch.int4, block_size=block_size, divide=True), relu=True)
        self._buffers.update(unobserved_range((0,)))


@pytest.mark.integration
@pytest.mark.parametrize("block_size", [(1, 4), (2, 4), (-1, 4), (1, -1), (2, -1)], ids=str)
def test_blocks_in_onnx(block_size, tmp_path):
    x = torch.randn(4, 10)
    model = frozen(Blocks, {"block_size": block_size}, x / 2)
    assert torch.equal(to_onnx(model, x, True, tmp_path / "model.onnx")[1], model(x))


@each_exporter
def test_a_16_bit_range_names_the_opset_that_it_needs(dynamo, tmp_path):
    model = frozen(qk.FakeQuantize, {"dtype": torch.int16}, x := torch.randn(2, 3, 16))
    with pytest.raises(RuntimeError, match="from opset 21, but opset_version is 20"):
        torch.onnx.export(
            model, (x,), tmp_path / "model.onnx", dynamo=dynamo, opset_version=20, verbose=False
        )
