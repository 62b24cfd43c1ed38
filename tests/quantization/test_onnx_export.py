"""The exported file, run by the real onnxruntime."""

import sys
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from integer_cases import (
    IMAGE,
    Apply,
    Residual,
    assert_unchanged,
    blocks,
    calibrated,
    config,
    conv,
    per_channel,
    plain_cnn,
    snapshot,
    spec,
)
from torch import nn

from qk.quantization import Quantizer, QuantizerConfig
from support import assert_same_bits

FLOAT_KERNELS = {"Conv", "FusedConv", "NhwcFusedConv", "Gemm", "MatMul", "Add", "AveragePool", "ReduceMean"}


class Runtime:
    def __init__(self, quantizer, folder, fuse=True):
        path, optimized = folder / "model.onnx", folder / "optimized.onnx"
        quantizer.export_onnx(path)
        assert list(folder.iterdir()) == [path]
        onnx.checker.check_model(path, full_check=True)
        self.file = onnx.load(path)

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(optimized)
        options.add_session_config_entry("session.x64quantprecision", "1")
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        options.add_session_config_entry("session.disable_quant_qdq", str(int(not fuse)))
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.kernels = Counter(node.op_type for node in onnx.load(optimized).graph.node)
        self.integer = quantizer.finalize(target="onnxruntime")

    def __call__(self, *inputs):
        feed = {each.name: x.numpy() for each, x in zip(self.session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(output) for output in self.session.run(None, feed)]

    def assert_exact(self, *inputs):
        expected = self.integer(*inputs)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for theirs, ours in zip(self(*inputs), expected, strict=True):
            assert len(ours.unique()) > 3
            assert_same_bits(theirs, ours)

    def assert_fused(self, **counts):
        assert {name: self.kernels[name] for name in counts} == counts
        assert not FLOAT_KERNELS & set(self.kernels)


def test_a_cnn_fuses_and_matches_bit_for_bit_at_any_batch_size(tmp_path):
    quantizer = Quantizer(plain_cnn())
    prepared = quantizer.prepare((torch.randn(1, *IMAGE) * 2,))
    before = snapshot(prepared)
    runtime = Runtime(quantizer, tmp_path)
    assert_unchanged(prepared, before)

    assert {node.domain for node in runtime.file.graph.node} == {""}
    assert runtime.session.get_inputs()[0].shape == ["batch", *IMAGE]
    assert [output.name for output in runtime.session.get_outputs()] == ["output"]
    assert b"integer_cases" not in (tmp_path / "model.onnx").read_bytes()
    runtime.assert_fused(QLinearConv=2, QGemm=2, QuantizeLinear=1, DequantizeLinear=1)
    for batch in (1, 1000):
        runtime.assert_exact(torch.randn(batch, *IMAGE) * 2)


def test_a_residual_network_fuses_and_matches(tmp_path):
    runtime = Runtime(calibrated(Residual(), spread=4)[0], tmp_path)
    pools = {"QLinearAveragePool": 1, "QLinearGlobalAveragePool": 1}
    runtime.assert_fused(QLinearConv=4, QLinearAdd=1, QLinearSigmoid=1, QGemm=1, QuantizeLinear=1, **pools)
    runtime.assert_exact(torch.randn(300, *IMAGE) * 4)


class Sums(nn.Module):
    def forward(self, a, b):
        return a + b, (a + b.flip(0)).relu(), b + a


@pytest.mark.integration
def test_add_matches_on_every_pair_of_values(tmp_path):
    quantizer = Quantizer(Sums(), config(spec(qscheme="asymmetric")))
    ramp = torch.linspace(-0.3, 0.7, 256).expand(256, 256)
    a, b = ramp.contiguous(), ramp.T.contiguous() * 3  # a quarter and three quarters of the sum: many ties
    prepared = quantizer.prepare((a, b))
    runtime = Runtime(quantizer, tmp_path)
    runtime.assert_fused(QLinearAdd=3)
    assert [output.name for output in runtime.session.get_outputs()] == ["output_0", "output_1", "output_2"]
    runtime.assert_exact(a, b)
    assert not torch.equal(runtime(a, b)[0], prepared(a, b)[0])  # which dequantizes, adds and quantizes


def averages(x, layer):
    x = layer(x)
    windows = [
        (2, 2),
        (3, 2, 1),
        (4, 2, 1, False, False),
        (4, 3, 0, True),
        (4, 4, 1, True),
        (3, 7, 1, True),
        (12, 12),
    ]
    means = x.mean((2, 3)), x.mean(1), x[:, :, :2].mean((0, 2), keepdim=True)
    return *(F.avg_pool2d(x, *window) for window in windows), F.avg_pool1d(x.flatten(2), 4), *means


@pytest.mark.integration
def test_averages_match_even_at_ties(tmp_path):
    runtime = Runtime(calibrated(Apply(averages, conv()), config(spec(qscheme="asymmetric")))[0], tmp_path)
    runtime.assert_fused(QLinearAveragePool=8, QLinearGlobalAveragePool=3)
    runtime.assert_exact(torch.randn(50, *IMAGE))


def sequence_model():
    return nn.Sequential(
        nn.Conv1d(4, 6, 3, padding=2, groups=2), nn.ReLU6(), nn.Linear(18, 7), nn.Hardtanh(-1, 0.5)
    )


@pytest.mark.integration
@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        (spec("uint8", "asymmetric"), per_channel("uint8", "asymmetric")),
        (spec("int4"), spec("int4", "asymmetric")),
    ],
    ids=["uint8", "int4 per tensor"],
)
def test_other_specs_fuse_and_match(tmp_path, activations, weights):
    runtime = Runtime(calibrated(sequence_model(), config(activations, weights), (4, 16), 5)[0], tmp_path)
    runtime.assert_fused(QLinearConv=1, QGemm=1)
    runtime.assert_exact(torch.randn(100, 4, 16) * 6)


def two_grids(x, first, second):
    x = first(x)
    x = torch.cat([F.pad(x, [1] * 4).tanh(), F.pad(x, [1] * 4, "reflect")], dim=1)
    return second(second(x))


@pytest.mark.integration
def test_requantization_padding_and_a_shared_layer_match(tmp_path):
    runtime = Runtime(calibrated(Apply(two_grids, conv(), conv(8, 8)))[0], tmp_path)
    runtime.assert_fused(QLinearConv=3)
    runtime.assert_exact(torch.randn(50, *IMAGE))


@pytest.mark.integration
@pytest.mark.parametrize(
    "settings",
    [
        config(spec("int16", "symmetric_with_clipping")),
        config(spec(granularity="per_channel"), blocks(2)),
        config(weights=blocks(2), execution_mode="eager"),
    ],
    ids=["int16", "per-channel and blocks", "eager"],
)
def test_what_runs_in_float_is_close(tmp_path, settings):
    model = nn.Sequential(conv(), nn.GELU(), conv(4, 4), nn.Sigmoid(), nn.Flatten(2), nn.Linear(144, 5))
    runtime = Runtime(calibrated(model, settings)[0], tmp_path, fuse=settings.execution_mode == "graph")
    weights = [
        tensor for tensor in runtime.file.graph.initializer if tensor.name.endswith(("weight", "original"))
    ]
    bits = settings.global_config.op_state_spec["weight"].n_bits
    assert [tensor.data_type for tensor in weights] == [getattr(onnx.TensorProto, f"INT{bits}")] * 3

    x = torch.randn(7, *IMAGE)
    (actual,), expected = runtime(x), runtime.integer(x)
    assert (actual - expected).abs().mean() < 0.002 * expected.abs().mean()


@pytest.mark.integration
def test_a_layer_left_float_stays_float(tmp_path):
    model = nn.Sequential(conv(), nn.MaxPool2d(2), conv(4, 4), conv(4, 4))
    runtime = Runtime(calibrated(model, config(module_name_configs={"2": None}))[0], tmp_path)
    assert (runtime.kernels["QLinearConv"], runtime.kernels["Conv"]) == (2, 1)


@pytest.mark.integration
def test_a_transposed_convolution_keeps_its_float_bias(tmp_path):
    model = nn.Sequential(nn.ConvTranspose2d(3, 4, 2, 2))
    runtime = Runtime(calibrated(model, config(weights=per_channel("int4")))[0], tmp_path)
    x = torch.randn(20, *IMAGE)
    assert (runtime(x)[0] != runtime.integer(x)).double().mean() < 0.001


@pytest.mark.integration
def test_a_weight_only_layer_multiplies_floats_under_the_documented_setting(tmp_path):
    runtime = Runtime(calibrated(nn.Linear(64, 8), config(None), (5, 64))[0], tmp_path)
    x = torch.randn(3, 5, 64)
    assert runtime.kernels["MatMulNBits"] == 1
    torch.testing.assert_close(runtime(x)[0], runtime.integer(x))


@pytest.fixture
def small():
    return calibrated(nn.Linear(4, 4), shape=(4,))


def test_a_failed_write_keeps_the_old_file(tmp_path, small, monkeypatch):
    def fill_the_disk(_, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    before = snapshot(small[1])
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        small[0].export_onnx(str(path))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    assert_unchanged(small[1], before)


def test_refusals_write_nothing(tmp_path, small, monkeypatch):
    for path in (tmp_path, tmp_path / "missing" / "model.onnx"):
        with pytest.raises(OSError, match="cannot write"):
            small[0].export_onnx(path)

    model = nn.Sequential(nn.Linear(4, 4))
    dynamic, _ = calibrated(model, config(spec(granularity="per_token")), shape=(4,))
    with pytest.raises(ValueError, match=r"cannot stand for .+: its range is dynamic"):
        dynamic.export_onnx(tmp_path / "model.onnx")

    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="needs onnxscript: pip install onnxscript"):
        small[0].export_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def assert_close_in_file(model, folder, mode, *inputs):
    """For models with ops that run in float, where onnxruntime may differ by a step."""
    quantizer = Quantizer(model.eval(), config(execution_mode=mode))
    quantizer.prepare(inputs)
    runtime = Runtime(quantizer, folder, fuse=False)
    (result,), expected = runtime(*torch.utils._pytree.tree_leaves(inputs)), runtime.integer(*inputs)
    torch.testing.assert_close(result, expected, rtol=0, atol=0.02 * expected.abs().max().item())


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_divisor_and_an_empty_vector(mode, tmp_path):
    def forward(x, layer, pool):
        y = torch.cat([torch.empty(0), layer(x), x], 1)
        return F.avg_pool2d(pool(y), 3, 2, 1, ceil_mode=True, divisor_override=2)

    model = Apply(forward, conv(), nn.AvgPool2d(2, divisor_override=3))
    assert_close_in_file(model, tmp_path, mode, torch.randn(4, *IMAGE))


def test_a_last_argument_that_is_a_dict(tmp_path):
    model = Apply(lambda given, layer: layer(given["image"]), conv())
    assert_close_in_file(model, tmp_path, "graph", {"image": torch.randn(4, *IMAGE)})


@pytest.mark.parametrize(("dtype", "stored"), [("int4", "INT4"), ("uint4", "UINT4")])
def test_4_bit_weights_take_half_a_byte_and_still_fuse(dtype, stored, tmp_path):
    runtime = Runtime(calibrated(plain_cnn(), config(weights=per_channel(dtype)))[0], tmp_path)
    weights = [each for each in runtime.file.graph.initializer if len(each.dims) > 1]
    assert {each.data_type for each in weights} == {getattr(onnx.TensorProto, stored)}
    assert [len(each.raw_data) for each in weights] == [
        torch.Size(each.dims).numel() // 2 for each in weights
    ]
    runtime.assert_fused(QLinearConv=2, QGemm=2)
    runtime.assert_exact(torch.randn(4, *IMAGE))


def test_a_transposed_convolution_with_groups_and_dilation_is_a_plain_one(tmp_path):
    model = nn.Sequential(
        conv(), nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (3, 0), 1, groups=2, dilation=(1, 2))
    )
    settings = QuantizerConfig.presets.onnxruntime().model_copy(update={"quantize_bias": False})
    runtime = Runtime(calibrated(model, settings)[0], tmp_path)
    runtime.assert_fused(QLinearConv=2, ConvTranspose=0)
    runtime.assert_exact(torch.randn(4, *IMAGE))
