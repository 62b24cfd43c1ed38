"""The presets for LiteRT and onnxruntime: where they put quantizers, and what then runs in integers."""

import io

import pytest
import torch
import torch.nn.functional as F
from integer_cases import IMAGE, Apply, Residual, calibrated, config, conv, spec
from quantizer_support import Function, assert_same
from torch import nn

from qk import deploy
from qk.quantization import Quantizer, QuantizerConfig
from qk.quantization.config import QATSchedule

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PRESETS = {
    "int8": QuantizerConfig.presets.litert(),
    "int16": QuantizerConfig.presets.litert(activations="int16"),
    "onnxruntime": QuantizerConfig.presets.onnxruntime(),
}
AFTER_A_LAYER = {
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "silu": lambda y: F.silu(y, inplace=True),
    "leaky_relu": lambda y: F.leaky_relu(y, 0.1),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": lambda y: y.softmax(1),
    "numbers": lambda y: (1 - y) / 3 + -y * 0.5,
    "constants": lambda y: (y - torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1)) / torch.full((4, 1, 1), 2.0),
    "gate": lambda y: y * y.mean((2, 3), keepdim=True).sigmoid(),
    "bilinear": lambda y: F.interpolate(y, scale_factor=2, mode="bilinear"),
    "bounded parts": lambda y: torch.cat([y.sigmoid(), y.tanh()], 1),
}


def grids(model, preset):
    quantizer, _ = calibrated(model, PRESETS[preset])
    return {
        name: (each.scale.item(), each.zero_point.item())
        for name, each in quantizer.quantizers().items()
        if not each.is_weight
    }


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("op", AFTER_A_LAYER)
def test_all_is_integer_and_close_to_what_was_trained(op, preset):
    model, x = Apply(lambda x, layer: AFTER_A_LAYER[op](layer(x)), conv()), torch.randn(4, *IMAGE) / 2
    quantizer, prepared = calibrated(model, PRESETS[preset])
    assert (prepared(x) - model(x)).norm() < 0.05 * model(x).norm()
    for target in (
        ("onnxruntime",) if preset == "onnxruntime" else ("tflite_micro", "litert_reference", "xnnpack")
    ):
        comparison = quantizer.compare(x, target)
        assert comparison.float_ops == {}
        # The int16 kernels have tables and positions of about 10 bits.
        assert max(row.own_max_steps for row in comparison.layers.values()) <= (
            32 if preset == "int16" else 1
        )


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_is_integer(groups):
    model = nn.Sequential(conv(), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups), nn.BatchNorm2d(6), nn.ReLU())
    settings = PRESETS["int8"].model_copy(update={"quantize_bias": groups == 1})  # groups share their scales
    comparison = calibrated(model, settings)[0].compare(torch.randn(4, *IMAGE))
    assert comparison.float_ops == {} and comparison.layers["1"].own_max_steps <= 1


def test_without_a_runtime_the_integer_model_keeps_its_stored_form():
    quantizer, _ = calibrated(Apply(lambda x, layer: (y := layer(x)) * y, conv()))
    assert quantizer.compare(torch.randn(4, *IMAGE)).float_ops == {
        "mul": "it has no integer form under this config"
    }


def test_litert_has_its_fixed_grids():
    model = Apply(lambda x: (x.sigmoid(), x.tanh(), x.softmax(1), F.hardsigmoid(x)))
    assert list(grids(model, "int8").values())[1:] == [(1 / 256, -128), (1 / 128, 0), *[(1 / 256, -128)] * 2]
    assert list(grids(model, "int16").values())[1:] == [(1 / 32768, 0)] * 4


def test_a_relu_has_all_256_values_or_in_int16_no_zero_point():
    model = Apply(lambda x, a: F.relu6(a(x * 100)), conv())
    assert grids(model, "int8")["layers.0.output"] == (pytest.approx(6 / 255), -128)
    assert {zero_point for _, zero_point in grids(Residual(), "int16").values()} == {0}


def test_weights_are_within_127():
    weight = calibrated(nn.Sequential(conv(3, 32)), PRESETS["int8"])[0].finalize().get_buffer("0.weight")
    assert weight.int().abs().flatten(1).amax(1).unique().tolist() == [127]


def test_it_trains_in_both_modes_of_the_model():
    def forward(self, x):
        return self.head(F.silu(self.fc(x) + torch.randn_like(x) if self.training else self.fc(x)))

    model = Function(forward, fc=nn.Linear(8, 8), head=nn.Linear(8, 2))
    preset = QuantizerConfig.presets.litert(qat_schedule=QATSchedule(enable_fake_quant=1))
    quantizer = Quantizer(model, QuantizerConfig.from_yaml(io.StringIO(preset.to_yaml())))
    prepared = quantizer.prepare(x := torch.randn(4, 8))
    with quantizer.training_mode():
        assert_same(prepared.eval()(x), model.head((y := model.fc(x)) * y.sigmoid()))
        quantizer.step()
        prepared.train()(x).sum().backward()
    assert model.fc.weight.grad.any() and deploy.lower(prepared).float_ops == {}


def test_what_a_preset_cannot_do_is_refused():
    with pytest.raises(ValueError, match=r"unknown activations 'int4'.*int8, int16"):
        QuantizerConfig.presets.litert(activations="int4")
    with pytest.raises(ValueError, match="needs graph mode"):
        calibrated(Residual(), QuantizerConfig.presets.litert().set_execution_mode("eager"))


@pytest.mark.parametrize("settings", [None, *PRESETS.values()], ids=["default", *PRESETS])
def test_a_dead_channels_scale_is_widened_until_its_bias_fits(settings):
    model, x = nn.Sequential(conv(), nn.BatchNorm2d(4)).eval(), torch.randn(8, *IMAGE) / 8
    model[1].weight.data[0], model[1].bias.data[0] = 1e-9, 2.5
    quantizer = Quantizer(model, settings)
    quantizer.prepare(x)
    final, trained = quantizer.finalize("tflite_micro"), quantizer.quantizers()
    assert (final(x)[:, 0] - 2.5).abs().max() <= max(trained["0.output"].scale.item(), 1e-3)
    assert_same(final.get_buffer("0.weight_grid.scale")[1:], trained["0.weight"].scale[1:])


@pytest.mark.parametrize("target", ["xnnpack", "onnxruntime", "cmsis_nn"])
def test_int16_activations_have_64_bit_sums(target):
    model = nn.Sequential(nn.Linear(4096, 2))
    nn.init.constant_(model[0].weight, 0.01)
    quantizer = Quantizer(model, config(spec("int16"), quantize_bias=True))
    prepared, final = quantizer.prepare(x := torch.rand(4, 4096)), quantizer.finalize(target)
    layer = final.get_submodule("0")
    assert layer.accumulate(layer.input_grid.quantize(x)).min() > 2**31 and layer.bias.dtype == torch.int64
    torch.testing.assert_close(final(x), prepared(x), rtol=1e-4, atol=0)

    stored = {
        key: value.int() if value.dtype == torch.int64 else value for key, value in final.state_dict().items()
    }
    (loaded := quantizer.finalize(target)).load_state_dict(stored)  # as format 1 has the bias
    assert_same(loaded(x), final(x))


def test_cmsis_nn_cuts_the_multiplier_to_16_bits():
    quantizer, _ = calibrated(nn.Sequential(nn.Linear(8, 16)), PRESETS["int16"], shape=(8,))
    layer = quantizer.finalize("cmsis_nn").get_submodule("0")
    q = torch.randint(-(2**14), 2**14, (64, 8), dtype=torch.int16)
    sums, multiplier = layer.accumulate(q) + layer.bias, (layer.multiplier.long() + 2**15) >> 16
    expected = (sums * multiplier + 2 ** (layer.shift.long() - 17)) >> (layer.shift - 16)
    assert_same(layer(q), expected.clamp(-32768, 32767).short())
    assert not torch.equal(layer(q), quantizer.finalize("onnxruntime").get_submodule("0")(q))
