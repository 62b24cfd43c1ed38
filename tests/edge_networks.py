"""Networks that are run on phones and microcontrollers, each with the shape of one input."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from networks import BasicBlock, MobileNetV2, ResNet18


def unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


def separable(inputs, outputs, stride=1):
    return nn.Sequential(unit(inputs, inputs, 3, stride, inputs), unit(inputs, outputs))


def classifier(window, channels, classes):
    return nn.AvgPool2d(window), nn.Flatten(), nn.Linear(channels, classes), nn.Softmax(1)


# The four of MLPerf Tiny (Banbury et al., 2021).


def keyword_spotter():
    stem = nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*stem, *(separable(64, 64) for _ in range(4)), *classifier((25, 5), 64, 12))


def wake_word_detector():
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    blocks = (separable(a, b, 2 if 8 < a < b else 1) for a, b in pairwise(widths))
    return nn.Sequential(unit(3, 8, 3, 2), *blocks, *classifier(3, 256, 2))


def resnet8():
    blocks = BasicBlock(16, 16), BasicBlock(16, 32, 2), BasicBlock(32, 64, 2)
    return nn.Sequential(unit(3, 16, 3), *blocks, *classifier(8, 64, 10))


def anomaly_detector():
    widths = [640, *[128] * 4, 8, *[128] * 4]
    layers = ((nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in pairwise(widths))
    return nn.Sequential(*(each for layer in layers for each in layer), nn.Linear(128, 640))


class Excitation(nn.Module):
    def __init__(self, channels, squeezed, activation, gate):
        super().__init__()
        layers = nn.Conv2d(channels, squeezed, 1), activation(), nn.Conv2d(squeezed, channels, 1), gate()
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers)

    def forward(self, x):
        return self.gate(x) * x


class Bottleneck(nn.Module):
    def __init__(self, inputs, wide, outputs, kernel, stride, activation, *excitation):
        super().__init__()
        expand = [unit(inputs, wide, activation=activation)] * (wide != inputs)
        depthwise, project = (
            unit(wide, wide, kernel, stride, wide, activation),
            unit(wide, outputs, activation=nn.Identity),
        )
        self.body, self.has_shortcut = (
            nn.Sequential(*expand, depthwise, *excitation, project),
            stride == 1 and inputs == outputs,
        )

    def forward(self, x):
        return x + self.body(x) if self.has_shortcut else self.body(x)


def mobilenet_v3():
    """The small one of Howard et al. (2019). A row is a kernel, two inner widths, outputs and a stride."""
    rows = [
        (3, 16, 8, 16, 2),
        (3, 72, 0, 24, 2),
        (3, 88, 0, 24, 1),
        (5, 96, 24, 40, 2),
        *[(5, 240, 64, 40, 1)] * 2,
    ]
    rows += [(5, 120, 32, 48, 1), (5, 144, 40, 48, 1), (5, 288, 72, 96, 2), *[(5, 576, 144, 96, 1)] * 2]
    blocks, inputs = [unit(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for index, (kernel, wide, squeezed, outputs, stride) in enumerate(rows):
        excitation = [Excitation(wide, squeezed, nn.ReLU, nn.Hardsigmoid)] if squeezed else []
        blocks.append(
            Bottleneck(
                inputs, wide, outputs, kernel, stride, nn.Hardswish if index > 2 else nn.ReLU, *excitation
            )
        )
        inputs = outputs
    head = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(576, 1024),
        nn.Hardswish(inplace=True),
        nn.Linear(1024, 1000),
    )
    return nn.Sequential(*blocks, unit(96, 576, activation=nn.Hardswish), *head)


def efficientnet_b0():
    """From Table 1 of Tan and Le (2019): kernel, outputs, first stride and repeats."""
    rows = [
        (3, 16, 1, 1),
        (3, 24, 2, 2),
        (5, 40, 2, 2),
        (3, 80, 2, 3),
        (5, 112, 1, 3),
        (5, 192, 2, 4),
        (3, 320, 1, 1),
    ]
    blocks, inputs = [unit(3, 32, 3, 2, activation=nn.SiLU)], 32
    for kernel, outputs, stride, repeats in rows:
        for index in range(repeats):
            wide = inputs * (6 if blocks[1:] else 1)
            excitation = Excitation(wide, inputs // 4, nn.SiLU, nn.Sigmoid)
            blocks.append(
                Bottleneck(inputs, wide, outputs, kernel, 1 if index else stride, nn.SiLU, excitation)
            )
            inputs = outputs
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*blocks, unit(320, 1280, activation=nn.SiLU), *head)


class UNet(nn.Module):
    """It goes up once by a transposed convolution, and once by interpolation."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.bottom = (
            unit(3, 8, 3),
            unit(8, 16, 3),
            unit(16, 32, 3, activation=nn.LeakyReLU),
        )
        self.up, self.third, self.fourth = nn.ConvTranspose2d(32, 16, 2, 2), unit(32, 16, 3), unit(24, 8, 3)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        first = self.first(x)
        second = self.second(F.max_pool2d(first, 2))
        x = self.third(torch.cat([second, self.up(self.bottom(F.max_pool2d(second, 2)))], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear")
        return self.head(self.fourth(torch.cat([first, x], 1))).sigmoid()


NETWORKS = {
    "keyword spotting": (keyword_spotter, (1, 49, 10)),
    "visual wake words": (wake_word_detector, (3, 96, 96)),
    "image classification": (resnet8, (3, 32, 32)),
    "anomaly detection": (anomaly_detector, (640,)),
    "ResNet-18": (ResNet18, (3, 64, 64)),
    "MobileNetV2": (MobileNetV2, (3, 64, 64)),
    "MobileNetV3": (mobilenet_v3, (3, 64, 64)),
    "EfficientNet-B0": (efficientnet_b0, (3, 64, 64)),
    "U-Net": (UNet, (3, 32, 48)),
}
