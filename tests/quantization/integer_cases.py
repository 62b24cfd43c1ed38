"""Small networks for the tests of finalize, compare and export_onnx."""

import torch
import torch.nn.functional as F
from torch import nn

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig

IMAGE = (3, 12, 12)


def spec(dtype="int8", qscheme="symmetric", **options):
    return QuantizationSpec(dtype=dtype, qscheme=qscheme, **options)


def per_channel(dtype="int8", qscheme="symmetric"):
    return spec(dtype, qscheme, granularity="per_channel")


def blocks(size):
    return spec("int4", granularity={"type": "per_block", "block_size": size})


def config(activations=spec(), weights=per_channel(), **options):  # noqa: B008  (specs are frozen)
    everywhere = ModuleQuantizerConfig(
        op_input_spec={"*": activations}, op_output_spec={"*": activations}, op_state_spec={"weight": weights}
    )
    return QuantizerConfig(global_config=everywhere, **options)


def calibrated(model, settings=None, shape=IMAGE, spread=1.0):
    """The quantizer and the prepared model, in eval mode."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for values, deviation in ((module.weight, 1), (module.bias, 0.1), (module.running_mean, 0.1)):
                nn.init.normal_(values, std=deviation)
            nn.init.uniform_(module.running_var, 0.2, 2)
    quantizer = Quantizer(model.eval(), settings or config(quantize_bias=True))
    return quantizer, quantizer.prepare((torch.randn(16, *shape) * spread,))


class Apply(nn.Module):
    """`function(x, *layers)` as a model."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(inputs=3, outputs=4, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


def plain_cnn():
    features = conv(3, 8), nn.ReLU(), nn.MaxPool2d(2), conv(8, 8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 24), nn.ReLU(), nn.Linear(24, 10))


class Residual(nn.Module):
    """Has each of the integer ops."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = conv(3, 8, bias=False), nn.BatchNorm2d(8)
        self.depthwise, self.left, self.right = conv(8, 8, groups=8), conv(8, 4, 1), conv(8, 4, 3)
        self.pool, self.dropout, self.head = nn.AvgPool2d(3, 2), nn.Dropout(), nn.Linear(8, 10)

    def forward(self, x):
        x = F.relu6(self.norm(self.stem(x)))
        x = F.relu(self.depthwise(x) + x)
        x = self.pool(torch.cat([self.left(x), self.right(x)], dim=1))
        x = F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 1).sigmoid(), 1)
        return self.head(self.dropout(x.view(x.size(0), -1)))


def snapshot(model):
    return {name: value.clone() for name, value in model.state_dict().items()}, [
        module.training for module in model.modules()
    ]


def assert_unchanged(model, before):
    state, modes = snapshot(model)
    torch.testing.assert_close(state, before[0], rtol=0, atol=0, equal_nan=True)
    assert modes == before[1]
