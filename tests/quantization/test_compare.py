import math
import sys

import matplotlib
import pytest
import torch
from integer_cases import IMAGE, Apply, blocks, calibrated, config, conv, per_channel, plain_cnn, spec
from torch import nn

from qk.quantization import Quantizer, QuantizerConfig


@pytest.fixture(scope="module")
def cnn():
    """With 4-bit weights and float biases, the two models differ often."""
    torch.manual_seed(0)
    model = plain_cnn()
    for layer in (model[7], model[9]):
        nn.init.zeros_(layer.bias)  # or one class would always win
        nn.init.normal_(layer.weight).detach().sub_(layer.weight.mean(1, keepdim=True))
    return *calibrated(model, config(weights=per_channel("int4"))), torch.randn(200, *IMAGE) * 1.5


def test_the_last_row_and_the_predictions_against_a_count_by_hand(cnn):
    quantizer, prepared, x = cnn
    comparison = quantizer.compare(x, target="mlir")
    integer = quantizer.finalize("mlir")
    with torch.no_grad():
        actual, expected = integer(x), prepared(x)
        quantizer.disable_fake_quant()
        unquantized = prepared(x)
        quantizer.enable_fake_quant()

    assert list(comparison.layers)[1:] == ["0", "3", "7", "9"]
    row = comparison.layers["9"]
    assert row.differing == (actual != expected).double().mean() > 0
    assert (
        row.max_steps
        == ((actual - expected) / integer.get_submodule("9").output_grid.scale).abs().max().round()
    )
    assert row.snr_db == pytest.approx(20 * math.log10(unquantized.norm() / (actual - unquantized).norm()))
    assert comparison.predictions == 200
    assert comparison.changed == (actual.argmax(1) != expected.argmax(1)).sum() > 0
    assert comparison.changed_from_float == (actual.argmax(1) != unquantized.argmax(1)).sum() > 0


def test_own_error_leaves_out_what_is_inherited():
    model = nn.Sequential(conv(), conv(4, 4, bias=False))
    quantizer, _ = calibrated(model, config(weights=per_channel("int4")))
    *_, biased, unbiased = quantizer.compare(torch.randn(20, *IMAGE)).layers.values()
    assert biased.own_differing == biased.differing > 0.005
    assert unbiased.differing > 0.01 and unbiased.own_differing < 0.0002


def test_quantize_bias_closes_the_gap(cnn):
    rounded, _ = calibrated(plain_cnn(), config(weights=per_channel("int4"), quantize_bias=True))
    assert (
        rounded.compare(cnn[2]).layers["3"].differing < 0.001 < cnn[0].compare(cnn[2]).layers["3"].differing
    )


def test_clipping_does_not_count_what_a_relu_removes():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU())
    nn.init.ones_(model[0].weight)
    quantizer = Quantizer(model, config())
    quantizer.prepare((torch.tensor([[-4.0], [1.0]]),))
    entry, layer = quantizer.compare(torch.tensor([[-9.0], [-2], [0.5], [2], [3]])).layers.values()
    assert (entry.clipped, layer.clipped) == (1 / 5, 2 / 5)


def test_batches_add_up(cnn):
    quantizer, _, x = cnn
    whole, parts = quantizer.compare((x,)), quantizer.compare(batch for batch in x.split(64))
    assert str(parts) == str(whole)


def test_table_and_plot():
    matplotlib.use("agg")
    quantizer, _ = calibrated(nn.Sequential(conv(), nn.ReLU(), conv(4, 4), nn.GELU()), config())
    comparison = quantizer.compare(torch.randn(2, *IMAGE), target="gemmlowp")
    lines = str(comparison).splitlines()
    assert lines[2].split()[:5] == ["0", "conv", "+", "relu", f"{comparison.layers['0'].differing:.3%}"]
    assert lines[-3].split(maxsplit=1) == ["3", "it has no integer form"]
    assert lines[-1].startswith(f"gemmlowp: {comparison.changed} of 288 predictions differ")

    figure = comparison.plot()
    figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == list(comparison.layers)
    assert [bar.get_width() for bar in figure.axes[2].patches] == [
        row.snr_db for row in comparison.layers.values()
    ]
    matplotlib.pyplot.close(figure)


def test_plot_says_what_to_install(cnn, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="needs matplotlib: pip install matplotlib"):
        cnn[0].compare(cnn[2][:1]).plot()


@pytest.mark.parametrize(("activations", "rows"), [(spec(), 4), (None, 2)])
def test_eager_mode(activations, rows):
    model = Apply(
        lambda x, a, b: b(a(x).relu_()) if x.sum() < 1e9 else x, nn.Linear(16, 16), nn.Linear(16, 1)
    )
    quantizer, _ = calibrated(model, config(activations, blocks(8), execution_mode="eager"), shape=(16,))
    comparison = quantizer.compare(torch.randn(50, 16))
    assert len(comparison.layers) == rows
    assert all(
        row.differing == row.own_differing == 0 < row.snr_db < 60 for row in comparison.layers.values()
    )
    assert "eager mode" in str(comparison) and "no predictions" in str(comparison)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], ValueError, "inputs is empty"),
        (torch.empty(0, *IMAGE), ValueError, "inputs is empty"),
        ({"x": 1}, TypeError, "inputs is a dict"),
        ([[torch.ones(1, *IMAGE), torch.ones(1)]], TypeError, "loader with labels"),
    ],
)
def test_bad_inputs(cnn, inputs, error, message):
    with pytest.raises(error, match=message):
        cnn[0].compare(inputs)


@pytest.mark.filterwarnings("error::UserWarning")
def test_its_own_arithmetic_is_not_taken_for_an_eager_models():
    weights = QuantizerConfig.presets.w8().global_config
    settings = QuantizerConfig(module_name_configs={"layers.0": weights}, execution_mode="eager")
    quantizer, _ = calibrated(Apply(lambda x, layer: layer(x) + 1, conv()), settings)
    assert quantizer.compare(torch.randn(4, *IMAGE)).layers["layers.0"].differing == 0
