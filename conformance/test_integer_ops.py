"""Each integer op, exported and run on the real runtimes, gives the bits of `finalize` for that target."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conformance import files
from qk.quantization import Quantizer, QuantizerConfig

COPIES = 12  # of an op in one model, each with grids of its own
EVERY = torch.arange(-128, 128)

UNARY = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "silu": F.silu,
    "leaky_relu": F.leaky_relu,
    "leaky_relu(0.2)": lambda x: F.leaky_relu(x, 0.2),
    "relu": torch.relu,
    "clamp": lambda x: x.clamp(-0.5, 2),
    "number - x": lambda x: 1.5 - x,
    "x / number": lambda x: x / 3,
}
BINARY = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "add, relu6": lambda a, b: F.relu6(a + b)}
ON_IMAGES = {
    "softmax": lambda x: x.softmax(1),
    "softmax of 240": lambda x: x.flatten(2).softmax(-1),
    "mean": lambda x: x.mean((2, 3)),
    "mean of 35": lambda x: F.adaptive_avg_pool2d(x[:, :, :5, :7], 1),
    "mean of channels": lambda x: x.mean(1),
    "mean on its input's grid": lambda x: torch.cat([x[:, :, :, :14].mean(3, keepdim=True), x], 3),
    "average pool": lambda x: F.avg_pool2d(x, 2),
    "padded average pool": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "average pool without padding": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear to a size": lambda x: F.interpolate(x, (23, 7), mode="bilinear"),
    "bilinear with corners": lambda x: F.interpolate(x, (24, 37), mode="bilinear", align_corners=True),
    "concatenation": lambda x: torch.cat([x, x.sigmoid()], 1),
}
LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU6()),
    "depthwise": lambda: nn.Conv2d(8, 16, 3, 1, 1, groups=8),
    "grouped": lambda: nn.Conv2d(8, 6, (3, 2), padding="same", dilation=2, groups=2),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), nn.ReLU()),
    "padded transposed": lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1),
    "linear": lambda: nn.Linear(20, 24),
    "linear of one output": lambda: nn.Linear(20, 1),
}
OPS = UNARY | BINARY | ON_IMAGES | LAYERS
PRESETS = {
    "int8": QuantizerConfig.presets.litert(),
    "int16": QuantizerConfig.presets.litert(activations="int16"),
    "onnx": QuantizerConfig.presets.onnxruntime(),
}


class Copies(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.ops = (
            nn.ModuleList(OPS[op]() for _ in range(COPIES))
            if op in LAYERS
            else [OPS.get(op, torch.t)] * COPIES
        )

    def forward(self, inputs):
        return [op(*operands) for op, operands in zip(self.ops, inputs, strict=True)]


def codes_for(op, bits):
    if op in UNARY:
        return [torch.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)).view(2, -1)]
    if op in BINARY and bits == 8:
        return [each.reshape(2, -1) for each in torch.meshgrid(EVERY, EVERY, indexing="ij")]
    shapes = [(2, 8192)] * 2 if op in BINARY else [(2, 8, 12, 20)]
    return [torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape) for shape in shapes]


def exported(op, preset, folder):
    """The inputs span from 0.25 to 64, with a step of their grid between neighbours."""
    torch.manual_seed(0)
    bits = 16 if preset == "int16" else 8
    inputs = []
    for _ in range(COPIES):
        reach = 2 ** (torch.rand(()) * 6 - 2)
        steps = [(q + torch.rand(()) * 200 - 100 * (bits == 8)) / 2**bits for q in codes_for(op, bits)]
        inputs.append([x * reach * 4 ** torch.rand(()) for x in steps])
    quantizer = Quantizer(Copies(op).eval(), PRESETS[preset])
    quantizer.prepare((inputs,), dynamic_shapes=[[[None] * len(each) for each in inputs]])
    if preset == "onnx":
        quantizer.export_onnx(path := folder / "model.onnx")
    else:
        quantizer.export_tflite(path := folder / "model.tflite", batch_size=2, float_io=True)
    return quantizer, inputs, path


@pytest.mark.parametrize("preset", ["int8", "int16"])
@pytest.mark.parametrize("op", OPS)
def test_litert(op, preset, tmp_path):
    model = exported(op, preset, tmp_path)
    for target in files.TFLITE:
        check_litert(op, preset, target, *model)


def check_litert(op, preset, target, quantizer, inputs, path):
    run = functools.partial(files.TFLITE[target], path, [files.as_nhwc(x) for each in inputs for x in each])
    expected = [files.as_nhwc(y) for y in quantizer.finalize(target)(inputs)]
    if (preset, target) == ("int16", "tflite_micro") and op.startswith("bilinear"):
        with pytest.raises(RuntimeError, match="invocation failed"):
            run()
    elif (preset, target) == ("int16", "xnnpack") and op.startswith("add"):  # as docs/limits.md says
        steps = [each.scale for name, each in quantizer.quantizers().items() if name.endswith("output")]
        off = torch.stack(
            [((y - e) / s).round().abs() for y, e, s in zip(run(), expected, steps, strict=True)]
        )
        assert off.max() <= 1 and off.mean() < 1e-4
    else:
        files.assert_equal(run(), expected)


@pytest.mark.parametrize("target", [*files.TFLITE, "onnxruntime"])
def test_inputs_beside_ties(target, tmp_path):
    examples = [torch.randn(1, 64) * 1.7**copy + copy for copy in range(COPIES)]
    quantizer = Quantizer(Copies("input"), PRESETS["onnx" if target == "onnxruntime" else "int8"])
    quantizer.prepare(([[x.repeat(1, 20)] for x in examples],))
    inputs = []
    for each in quantizer.quantizers().values():
        ties = (EVERY + 0.5 - each.zero_point) * each.scale
        inputs.append(
            (ties.view(torch.int32) + torch.arange(-2, 3).int()[:, None]).view(torch.float32).view(1, -1)
        )
    if target == "onnxruntime":
        quantizer.export_onnx(path := tmp_path / "model.onnx")
    else:
        quantizer.export_tflite(path := tmp_path / "model.tflite", float_io=True)
    results = files.TFLITE.get(target, files.run_onnx)(path, inputs)
    files.assert_equal(results, quantizer.finalize(target)([[x] for x in inputs]))


@pytest.mark.parametrize("op", OPS)
def test_onnxruntime(op, tmp_path):
    quantizer, inputs, path = exported(op, "onnx", tmp_path)
    results = files.run_onnx(path, [x for each in inputs for x in each])
    files.assert_equal(results, quantizer.finalize("onnxruntime")(inputs))
    assert files.float_nodes(path) == []
