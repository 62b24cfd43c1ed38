"""What `export_tflite` makes of torch's layouts and paddings, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn

from conformance import files
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig

SHAPE = (4, 6, 8)


class Model(nn.Module):
    """A convolution, and then `function(y, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.conv, self.layers = function, nn.Conv2d(4, 4, 3, padding=1), nn.ModuleList(layers)

    def forward(self, x):
        return self.function(self.conv(x), *self.layers)


def then(*layers):
    return Model(lambda y, rest: rest(y), nn.Sequential(*layers))


def prepared(model, config=None, shape=SHAPE):
    quantizer = Quantizer(model.eval(), config or QuantizerConfig.presets.litert())
    quantizer.prepare(torch.randn(8, *shape) * 3)
    return quantizer


def attending(y, down, up):
    return y * up(down(y.mean((2, 3))).relu()).sigmoid().view(y.size(0), -1, 1, 1)


# With the operators that each needs after the first convolution.
MODELS = {
    "flatten": (then(nn.Flatten(), nn.Linear(192, 5)), "RESHAPE FULLY_CONNECTED"),
    "flatten as the result": (then(nn.Flatten()), "TRANSPOSE RESHAPE"),
    "fused relu6": (then(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU6()), "CONV_2D"),
    "a stride that SAME would shift": (then(nn.Conv2d(4, 4, 3, 2, 1)), "PAD CONV_2D"),
    "an even kernel": (then(nn.Conv2d(4, 4, 2, padding="same")), "CONV_2D"),
    "reflection": (then(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")), "MIRROR_PAD CONV_2D"),
    "crop and pad": (Model(lambda y: F.pad(y, (-1, 2, 0, 1, 1, 0))), "STRIDED_SLICE PAD"),
    "max pools": (
        then(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)),
        "PADV2 MAX_POOL_2D MAX_POOL_2D",
    ),
    "global maxima": (
        Model(lambda y: F.adaptive_max_pool2d(y, (3, 1)).amax(2)),
        "MAX_POOL_2D REDUCE_MAX RESHAPE",
    ),
    "nearest by large factors": (
        then(nn.Upsample(scale_factor=(7, 41), mode="nearest-exact")),
        "RESIZE_NEAREST_NEIGHBOR",
    ),
    "an expanded gate": (Model(lambda y: y * y.mean((2, 3), keepdim=True).expand_as(y)), "MEAN MUL"),
    "a square above a bound": (Model(lambda y: y.clamp_min(0) ** 2), "MUL"),
    "nearest": (then(nn.Upsample(scale_factor=(2, 3))), "RESIZE_NEAREST_NEIGHBOR"),
    "channels last": (
        Model(lambda y, fc: fc(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.Linear(4, 3)),
        "FULLY_CONNECTED",
    ),
    "a gate": (
        Model(attending, nn.Linear(4, 2), nn.Linear(2, 4)),
        "MEAN FULLY_CONNECTED FULLY_CONNECTED LOGISTIC RESHAPE MUL",
    ),
    "sequences": (
        then(
            nn.Flatten(2),
            nn.Conv1d(4, 4, 3, 2),
            nn.AvgPool1d(2),
            nn.Conv1d(4, 2, 1),
            nn.Flatten(),
            nn.Linear(22, 3),
        ),
        "RESHAPE CONV_2D AVERAGE_POOL_2D CONV_2D RESHAPE FULLY_CONNECTED",
    ),
    "parts": (Model(lambda y: (y.chunk(2, 1)[1], y[:, :, 1::2, 3])), None),
    "stack": (Model(lambda y: torch.stack([y[:, 0], y[:, 2]], 1)), None),
    "many parts": (Model(lambda y: torch.cat([y] * 12, 1)), "CONCATENATION CONCATENATION"),
    "a shuffle": (Model(lambda y: y.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)), None),
    "a channel shuffle": (then(nn.ChannelShuffle(2)), "RESHAPE TRANSPOSE RESHAPE"),
    "a pixel shuffle": (then(nn.PixelShuffle(2)), "RESHAPE TRANSPOSE RESHAPE"),
    "a pixel unshuffle": (then(nn.PixelUnshuffle(2)), "RESHAPE TRANSPOSE RESHAPE"),
    "slices of five dimensions": (Model(lambda y: y.unflatten(1, (2, 2))[:, 1:, :, 1::2, 3]), None),
    "a crop of five dimensions": (Model(lambda y: F.pad(y.unflatten(1, (2, 2)), (-1, 1, -2, -1))), None),
    "patches": (
        Model(lambda y: y.reshape(-1, 4, 3, 2, 4, 2).permute(0, 2, 4, 1, 3, 5).reshape(-1, 12, 16)),
        None,
    ),
    "a constant": (Model(lambda y: y - torch.arange(32.0).view(4, 1, 8) / 8), "SUB"),
    "softmax of channels": (then(nn.Softmax(1)), "SOFTMAX"),
}


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_layouts(name, batch_size, tmp_path):
    (model, expected), x = MODELS[name], torch.randn(batch_size, *SHAPE) * 3
    quantizer = prepared(model)
    quantizer.export_tflite(path := tmp_path / "model.tflite", batch_size=batch_size, float_io=True)
    assert expected is None or files.operators(path) == f"QUANTIZE CONV_2D {expected} DEQUANTIZE".split()
    for target, run in files.TFLITE.items():
        results = quantizer.finalize(target)(x)
        results = results if isinstance(results, tuple) else [results]
        files.assert_equal(run(path, [files.as_nhwc(x)]), list(map(files.as_nhwc, results)))


@pytest.mark.parametrize(
    ("activation", "after"), [(nn.ReLU(), []), (nn.ReLU6(), []), (nn.Hardtanh(-2, 3), ["MAXIMUM"])]
)
def test_a_clamp_that_the_grid_does_not_make_is_fused_if_it_can_be(activation, after, tmp_path):
    quantizer, x = (
        prepared(then(activation), QuantizerConfig.presets.litert(activations="int16")),
        torch.randn(1, *SHAPE) * 9,
    )
    quantizer.export_tflite(path := tmp_path / "model.tflite", float_io=True)
    assert files.operators(path) == ["QUANTIZE", "CONV_2D", *after, "DEQUANTIZE"]
    results = files.TFLITE["tflite_micro"](path, [files.as_nhwc(x)])
    files.assert_equal(results, [files.as_nhwc(quantizer.finalize("tflite_micro")(x))])


def test_by_default_it_takes_one_int8_image_and_its_weights_are_aligned(tmp_path):
    quantizer = prepared(then(nn.Flatten(), nn.Linear(192, 5)))
    quantizer.export_tflite(path := tmp_path / "model.tflite")
    interpreter, first = Interpreter(str(path)), quantizer.quantizers()["conv.input"]
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert [(list(end["shape"]), end["dtype"].__name__) for end in (source, result)] == [
        ([1, 6, 8, 4], "int8"),
        ([1, 5], "int8"),
    ]
    assert source["quantization"] == (first.scale.item(), first.zero_point.item())
    assert interpreter.get_signature_list() == {
        "serving_default": {"inputs": ["input"], "outputs": ["output"]}
    }
    weights = [each.data.tobytes() for each in files.read(path).buffers[1:] if len(each.data) > 100]
    assert [path.read_bytes().index(each) % 16 for each in weights] == [0, 0]


def test_a_dead_channel(tmp_path):
    model, x = then(nn.BatchNorm2d(4)), torch.randn(1, *SHAPE)
    model.layers[0][0].weight.data[0], model.layers[0][0].bias.data[0] = 1e-9, 25
    (quantizer := prepared(model)).export_tflite(path := tmp_path / "model.tflite", float_io=True)
    for target, run in files.TFLITE.items():
        files.assert_equal(run(path, [files.as_nhwc(x)]), [files.as_nhwc(quantizer.finalize(target)(x))])


def never_positive():
    nn.init.constant_((conv := nn.Conv2d(4, 4, 1)).bias, -100)
    return conv


@pytest.mark.parametrize(
    ("model", "activations", "message"),
    [
        (then(nn.Upsample(scale_factor=2, mode="bilinear")), "int16", r"layers\.0\.0: .*Micro cannot"),
        (then(nn.ReflectionPad2d(1)), "int16", r"layers\.0\.0: .*Micro cannot"),
        (Model(lambda y: y.amax(1)), "int16", "amax: .*Micro does not"),
        (then(nn.Linear(8, 512), nn.Softmax(-1)), "int8", r"layers\.0\.1: .*abort.*Return the logits"),
        (then(never_positive(), nn.ReLU()), "int8", r"layers\.0\.0: .*XNNPACK will refuse"),
        (Model(lambda y: (y - 100).relu()), "int8", "sub: .*Micro will abort"),
        (Model(lambda y: (y - 100).relu()), "int16", "sub: .*Micro will abort"),
        (Model(lambda y: (y * -y).relu()), "int8", "mul.*can overflow"),
        (Model(lambda y: F.hardsigmoid(y * 300)), "int8", "hardsigmoid.*default kernel can overflow"),
    ],
)
def test_it_warns_of_an_op_that_one_runtime_fails_on(model, activations, message, tmp_path):
    quantizer = prepared(model, QuantizerConfig.presets.litert(activations=activations))
    with pytest.warns(UserWarning, match=message) as caught:
        quantizer.export_tflite(tmp_path / "model.tflite")
    assert caught[-1].filename == __file__


def with_activations(dtype):
    spec = {"*": QuantizationSpec(dtype)}
    weights = QuantizerConfig.presets.litert().global_config.op_state_spec
    return QuantizerConfig(ModuleQuantizerConfig(spec, spec, weights))


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        (then(nn.GELU()), None, r"run in float: layers\.0\.0 \(it has no integer form\).*move it out"),
        (then(nn.ConvTranspose2d(4, 4, 2, groups=2)), None, r"layers\.0\.0: .* no groups"),
        (
            then(nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
            None,
            r"layers\.0\.0: .*Use count_include_pad",
        ),
        (then(nn.MaxPool2d(2, dilation=2)), None, r"layers\.0\.0: .*no dilation"),
        (then(nn.Upsample(scale_factor=1.5)), None, r"layers\.0\.0: .*whole factor"),
        (Model(lambda y: y.reshape(-1, 2, 2, 3, 2, 4, 2) * 2), None, "mul.*at most 6 dimensions"),
        (then(nn.Upsample(scale_factor=41)), None, "nearest-exact"),
        (Model(lambda y: y.flip(2)), None, "does not write flip"),
        (
            then(),
            QuantizerConfig(),
            r"conv: LiteRT's weights are symmetric, and within ±127.*presets\.litert",
        ),
        (then(nn.ReLU()), with_activations("int16"), r'conv: .* has -32768.*activations="int16"'),
        (then(), with_activations("uint8"), "int8 or int16"),
        (Model(lambda y: (y, None)), None, "cannot write output 1"),
        (then(), QuantizerConfig(execution_mode="eager"), "needs graph mode"),
    ],
)
def test_a_refusal_names_the_module_and_leaves_the_old_file(model, config, message, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        prepared(model, config).export_tflite(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
