"""A spec's `rounding` and `divide`, from the training step to the deployed model."""

import io
import warnings

import onnxruntime
import pytest
import torch
from integer_cases import IMAGE, Residual, calibrated, config, conv, spec
from quantizer_support import both_modes
from torch import nn
from torch.utils.checkpoint import checkpoint

import qk
from qk.quantization import QuantizationSpec, QuantizerConfig
from qk.quantization.spec import FakeQuantizeImplBase
from qk.quantization.spec._factory import make_quantizer
from support import ROUNDINGS, assert_same_bits

# With a scale of 1, these tell the six modes apart.
VALUES = [2.5, -2.5, 1.5, -1.2, 0.7]
ROUNDED = {
    "half_even": [2, -2, 2, -1, 1],
    "half_away": [3, -3, 2, -1, 1],
    "half_up": [3, -2, 2, -1, 1],
    "toward_zero": [2, -2, 1, -1, 0],
    "floor": [2, -3, 1, -2, 0],
    "ceil": [3, -2, 2, -1, 1],
}
UNIT_SCALE = {"qscheme": "asymmetric", "float_range": (-128, 127)}
each_rounding = pytest.mark.parametrize("rounding", ROUNDINGS)


class Passes(FakeQuantizeImplBase):
    def fake_quantize(self, tensor, scale, zero_point):
        return super().fake_quantize(tensor, scale, zero_point)


def everywhere(mode="graph", **fields):
    return config(
        spec(**fields), spec(granularity="per_channel", **fields), execution_mode=mode, quantize_bias=True
    )


@each_rounding
@pytest.mark.parametrize("granularity", ["per_tensor", "per_token"])
def test_the_fused_step(backend, rounding, granularity):
    quantizer = make_quantizer(
        spec(rounding=rounding, granularity=granularity, **UNIT_SCALE), is_weight=False
    )
    x = torch.tensor([*VALUES, 200, 0, 0] * 4).repeat(2, 1).requires_grad_()
    y = quantizer(x)
    assert y.tolist() == [[*ROUNDED[rounding], 127, 0, 0] * 4] * 2
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[1, 1, 1, 1, 1, 0, 1, 1] * 4] * 2


@pytest.mark.parametrize(("divide", "steps"), [(True, 7), (False, 8)])
def test_divide(backend, divide, steps):
    quantizer = make_quantizer(spec(divide=divide), is_weight=False)
    quantizer.disable_observer()
    quantizer.scale.fill_(0.3)
    assert_same_bits(quantizer(torch.tensor([2.25])), quantizer.scale * steps)


@pytest.mark.parametrize(
    "run",
    [
        lambda quantizer, x: torch.compile(quantizer, backend="aot_eager", fullgraph=True)(x),
        lambda quantizer, x: checkpoint(quantizer, x, use_reentrant=False),
        lambda quantizer, x: torch.export.export(quantizer, (x,)).module()(x),
    ],
    ids=["compiled", "checkpointed", "exported"],
)
def test_every_way_of_running_a_step(run):
    quantizer = make_quantizer(spec(rounding="floor", **UNIT_SCALE), is_weight=False)
    assert run(quantizer, torch.tensor(VALUES)).tolist() == ROUNDED["floor"]


def test_a_plugin_that_calls_super():
    quantizer = make_quantizer(spec(rounding="ceil", fake_quantize_cls=Passes, **UNIT_SCALE), is_weight=False)
    assert quantizer(torch.tensor(VALUES)).tolist() == ROUNDED["ceil"]


def test_a_subclass_keeps_its_own_field_of_that_name():
    class Spec(QuantizationSpec):
        rounding: str = "stochastic"

    class Takes(Passes):
        def __init__(self, rounding, **kwargs):
            super().__init__(**kwargs)
            self.given = rounding

    own = Spec("int8", "asymmetric", "per_tensor", (-128, 127), "default", "minmax", Takes, "dither")
    quantizer = make_quantizer(own, is_weight=False)
    assert (quantizer.given, quantizer(torch.tensor(VALUES)).tolist()) == ("dither", ROUNDED["half_even"])


def test_bad_values():
    with pytest.raises(ValueError, match="unknown rounding 'half_evn'; did you mean 'half_even'"):
        QuantizationSpec(rounding="half_evn")
    with pytest.raises(ValueError, match="divide"):
        QuantizationSpec(divide="maybe")


def test_yaml():
    text = "quantization_config: {global_config: {op_input_spec: {0: {rounding: Half-Away, divide: no}}}}"
    loaded = QuantizerConfig.from_yaml(io.StringIO(text))
    assert loaded.global_config.op_input_spec[0] == QuantizationSpec(rounding="half_away", divide=False)
    assert QuantizerConfig.from_yaml(io.StringIO(loaded.to_yaml())) == loaded
    assert "rounding" not in QuantizerConfig().to_yaml()


@both_modes
@pytest.mark.parametrize(("field", "value"), [("rounding", "floor"), ("divide", False)])
def test_a_checkpoint_loads_under_its_own_spec_only(mode, field, value):
    saved, same, default = (
        calibrated(nn.Linear(3, 2), everywhere(mode, **fields), (3,))[1]
        for fields in ({field: value}, {field: value}, {})
    )
    same.load_state_dict(saved.state_dict())
    with pytest.raises(RuntimeError, match=f"was saved as .*{field}={value}"):
        default.load_state_dict(saved.state_dict())


@both_modes
@each_rounding
@pytest.mark.parametrize("divide", [False, True])
def test_finalize_stores_the_weights_that_were_trained(mode, rounding, divide):
    layer = nn.Linear(400, 1, bias=False)
    layer.weight.data = torch.arange(-200, 200.0).view(1, -1) * 0.15  # ties and steps of 0.3
    weights = spec(rounding=rounding, divide=divide, qscheme="asymmetric", float_range=(-38.4, 38.1))
    quantizer, _ = calibrated(nn.Sequential(layer), config(None, weights, execution_mode=mode), (400,))
    (trained,) = quantizer.quantizers().values()
    expected = qk.quant(layer.weight, trained.scale, trained.zero_point, rounding=rounding, divide=divide)
    (stored,) = (each for each in quantizer.finalize().state_dict().values() if each.numel() == 400)
    assert_same_bits(stored, expected)


@pytest.mark.filterwarnings("ignore:these ops round as")
@each_rounding
@pytest.mark.parametrize("target", ["xnnpack", "onnxruntime"])
def test_every_integer_op_rounds_as_training_did(rounding, target):
    quantizer, _ = calibrated(Residual(), everywhere(rounding=rounding))
    assert {each.spec.rounding for each in quantizer.quantizers().values()} == {rounding}
    # An average or a sum is often a whole step or a tie, which float32's errors decide in training.
    for layer in quantizer.compare(torch.randn(16, *IMAGE), target).layers.values():
        assert layer.own_differing < (0.15 if "pool" in layer.op else 0.01), layer


def test_finalize_warns_where_the_runtime_rounds_otherwise():
    quantizer, _ = calibrated(nn.Sequential(conv()), everywhere(rounding="half_away"))
    with pytest.warns(UserWarning, match="which xnnpack itself does not: 0\\."):
        quantizer.finalize("xnnpack")
    quantizer, _ = calibrated(Residual(), everywhere(rounding="half_away"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantizer.finalize("cmsis_nn")


@both_modes
def test_onnx_refuses_an_activation_that_it_cannot_round(mode, tmp_path):
    quantizer, _ = calibrated(nn.Sequential(conv()), everywhere(mode, rounding="floor"))
    with pytest.raises(ValueError, match=r"cannot stand for 0\.input: it rounds floor"):
        quantizer.export_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_onnx_takes_any_weight_and_warns_of_a_reciprocal(tmp_path):
    settings = config(spec(divide=False), spec(granularity="per_channel", rounding="floor"))
    quantizer, _ = calibrated(nn.Sequential(conv()), settings)
    with pytest.warns(UserWarning, match=r"divides by the scale.*0\.input"):
        quantizer.export_onnx(tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session, x = onnxruntime.InferenceSession(tmp_path / "model.onnx", options), torch.randn(2, *IMAGE)
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same_bits(torch.from_numpy(y), quantizer.finalize("onnxruntime")(x))
