"""Whole networks, exported and run on the real runtimes: no op is float, and no output differs."""

import pytest
import torch
from torch import nn

from conformance import files
from edge_networks import NETWORKS
from qk import deploy
from qk.quantization import Quantizer, QuantizerConfig

BATCH = 4


def calibrated(name, config):
    """With random weights. The batch norms get the data's statistics, so that every layer has a signal."""
    torch.manual_seed(0)
    build, shape = NETWORKS[name]
    model, (x, *batches) = build(), torch.randn(4, BATCH, *shape) * torch.rand(4, BATCH, *[1] * len(shape))
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)):
        norm.momentum = None
    with torch.no_grad():
        model(torch.cat(batches))
    quantizer = Quantizer(model.eval(), config)
    return quantizer, quantizer.prepare(torch.cat(batches)), x


def check_tflite(name, activations, targets, path):
    quantizer, prepared, x = calibrated(name, QuantizerConfig.presets.litert(activations=activations))
    quantizer.export_tflite(path, batch_size=BATCH)
    assert "TRANSPOSE" not in files.operators(path) and files.float_tensors(path) == []
    for target in targets:
        program = deploy.lower(prepared, target)
        first, last = program.instructions[0].op, program.instructions[-1].op
        (y,) = files.TFLITE[target](path, [files.as_nhwc(first(x))])
        files.assert_equal([last(y)], [files.as_nhwc(deploy.simulate(program)(x))])
        assert len(y.unique()) > BATCH


@pytest.mark.parametrize("name", NETWORKS)
def test_litert(name, tmp_path):
    check_tflite(name, "int8", files.TFLITE, tmp_path / "model.tflite")


@pytest.mark.parametrize("name", ["keyword spotting", "anomaly detection", "ResNet-18", "MobileNetV3"])
def test_litert_16x8(name, tmp_path):
    check_tflite(name, "int16", ["tflite_micro", "litert_reference"], tmp_path / "model.tflite")


@pytest.mark.parametrize("name", NETWORKS)
def test_onnxruntime(name, tmp_path):
    quantizer, _, x = calibrated(name, QuantizerConfig.presets.onnxruntime())
    quantizer.export_onnx(path := tmp_path / "model.onnx")
    (y,) = files.run_onnx(path, [x])
    files.assert_equal([y], [quantizer.finalize("onnxruntime")(x)])
    assert files.float_nodes(path) == [] and len(y.unique()) > BATCH
