import copy
import io
import pickle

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

import qk
from qk.quantization import IntegerLayer, Quantizer
from qk.quantization.spec import FakeQuantizeImplBase
from support import assert_same_bits, by_reference


@pytest.fixture(scope="module")
def residual():
    torch.manual_seed(0)
    return calibrated(Residual())


@pytest.fixture
def images():
    return torch.randn(8, *IMAGE)


def assert_faithful(quantizer, prepared, x, float_ops=(), share=0.003, target="xnnpack"):
    """Each op misses only values that are near a tie, and the model ends up near the fake-quant one."""
    comparison = quantizer.compare(x, target)
    assert list(comparison.float_ops) == list(float_ops)
    for layer in comparison.layers.values():
        assert layer.own_differing <= share and layer.own_max_steps in (None, 0, 1), layer
    with torch.no_grad():
        actual, expected = quantizer.finalize()(x), prepared(x)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert (actual - expected).abs().mean() < 0.01 * expected.abs().mean()
    return comparison


def test_only_the_ends_are_float(residual, images):
    integer = residual[0].finalize()
    seen = []
    for module in integer.modules():
        if module is not integer:
            module.register_forward_hook(lambda module, _, output: seen.append(output.is_floating_point()))
    assert integer(images).dtype == torch.float32
    assert seen == [False] * (len(seen) - 1) + [True]

    state = integer.state_dict()
    assert all(value.is_floating_point() == name.endswith(".scale") for name, value in state.items())
    assert (state["stem.weight"].dtype, state["stem.bias"].dtype) == (torch.int8, torch.int32)
    assert_faithful(*residual, images)


@pytest.mark.parametrize("target", qk.TARGETS)
def test_firmware_can_rebuild_each_layer_from_what_it_exposes(residual, images, target):
    integer = residual[0].finalize(target)
    layers = {name: module for name, module in integer.named_modules() if isinstance(module, IntegerLayer)}
    assert set(layers) == {"stem", "depthwise", "left", "right", "head"}
    calls = []
    for layer in layers.values():
        layer.register_forward_hook(lambda *call: calls.append(call))
    integer(images)

    arithmetic, rounding = qk.TARGETS[target]
    assert len(calls) == len(layers)
    for layer, (x,), y in calls:
        product = F.linear if layer.op.kind == "linear" else F.conv2d
        sums = product(x.long() - layer.input_grid.zero_point, layer.weight.long(), **layer.op.options).int()
        out = layer.output_grid
        options = {"axis": 1, "bias": layer.bias, "quant_min": out.quant_min, "quant_max": out.quant_max}
        if arithmetic.startswith("fixed"):
            options |= {"rounding": rounding, "double_round": arithmetic == "fixed_double"}
            expected = qk.requant_fixed(sums, layer.multiplier, layer.shift, 0, out.zero_point, **options)
        else:
            scale = layer.input_grid.scale.double() * layer.weight_grid.scale.double()
            expected = qk.requant(sums, scale, 0, out.scale, out.zero_point, target=target, **options)
        assert_same_bits(y, expected)


def test_every_back_end_gives_the_same_bits(residual, kernel_backend):
    with torch.device("cpu"):
        integer, x = residual[0].finalize("gemmlowp"), torch.randn(2, *IMAGE)
        expected = by_reference(integer, x)
    device = torch.get_default_device()
    assert_same_bits(integer.to(device)(x.to(device)), expected)


@pytest.mark.parametrize(
    ("activations", "weights", "share"),
    [
        (spec("uint8", "asymmetric"), per_channel("uint8", "asymmetric"), 0.003),
        (spec("int4", "asymmetric"), per_channel("int4"), 0.003),
        (spec(qscheme="symmetric_with_clipping"), spec("int2"), 0.003),
        (spec("int16"), per_channel(), 0.02),  # float32's own error is a larger part of so small a step
    ],
    ids=["uint8", "int4", "per-tensor", "int16"],
)
def test_specs(images, activations, weights, share):
    settings = config(activations, weights, quantize_bias=True)
    target = "fbgemm" if activations.n_bits > 8 else "xnnpack"  # LiteRT's 16x8 cuts its multipliers
    assert_faithful(*calibrated(plain_cnn(), settings), images, share=share, target=target)


def moves(x, first, second):
    top, bottom = F.pad(first(x), (1, 2, 0, 2)).transpose(2, 3).chunk(2, dim=1)
    x = F.interpolate(torch.cat([bottom, top[:, :1]], dim=1), scale_factor=2)
    return second(F.adaptive_max_pool2d(x, 5))


INTEGER_NETWORKS = {
    "bare layer": (lambda: nn.Linear(12, 5), (7, 12)),
    "conv1d": (
        lambda: nn.Sequential(
            nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), nn.BatchNorm1d(6), nn.Hardtanh(-0.3, 0.4), nn.AvgPool1d(3)
        ),
        (4, 30),
    ),
    "padding modes": (
        lambda: nn.Sequential(conv(padding_mode="reflect"), nn.Conv2d(4, 4, 3, padding="same", dilation=2)),
        IMAGE,
    ),
    "moves": (lambda: Apply(moves, conv(), conv()), IMAGE),
    "layer used twice": (lambda: Apply(lambda x, layer: layer(layer(x).relu()), conv(3, 3)), IMAGE),
    "numel": (lambda: Apply(lambda x, c: (y := c(x)).relu().reshape(y.numel() // 4, 4), conv()), IMAGE),
    "means": (lambda: Apply(lambda x, c: F.adaptive_avg_pool2d(c(x), 4).mean(1), conv(3, 5)), IMAGE),
}


@pytest.mark.parametrize("name", INTEGER_NETWORKS)
def test_networks_that_run_in_integers(name):
    build, shape = INTEGER_NETWORKS[name]
    assert_faithful(*calibrated(build(), shape=shape), torch.randn(5, *shape))


@pytest.mark.parametrize("function", [nn.Sigmoid, nn.Tanh])
def test_a_table_straight_after_a_layer(images, function):
    quantizer, prepared = calibrated(nn.Sequential(conv(), function(), conv(4, 4)), spread=4)
    assert_faithful(quantizer, prepared, images * 4, share=0.01)
    assert quantizer.finalize().get_submodule("1").table.shape == (2**16,)
    assert list(quantizer.compare(images, target="ascend").float_ops) == ["1"]


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.weight = conv(), nn.Parameter(torch.randn(4, 12, 12))

    def forward(self, x):
        return self.conv(x) + self.weight


@pytest.mark.parametrize(("weights", "float_ops"), [(spec(), []), (blocks(2), ["conv", "add"])])
def test_a_parameter_as_an_operand_is_stored_as_integers(images, weights, float_ops):
    quantizer, prepared = calibrated(Offset(), config(weights=weights))
    assert_faithful(quantizer, prepared, images, float_ops, share=0.02)
    state = quantizer.finalize().state_dict()
    assert [value.dtype for value in state.values() if value.shape == (4, 12, 12)] == [torch.int8]


def written_through_a_view(x, first, second):
    x = first(x)
    x[:, :2].mul_(3)
    return second(x)


@pytest.mark.parametrize(
    ("model", "float_ops"),
    [
        (nn.Sequential(conv(), nn.GELU(), conv(4, 4), nn.Softmax(1)), ["1", "3"]),
        (nn.Sequential(conv(), nn.ConvTranspose2d(4, 2, 3), nn.BatchNorm2d(2), nn.ReLU()), ["1"]),
        (nn.Sequential(conv(), nn.ReLU(), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(5)), ["2", "3"]),
        (Apply(lambda x, a, b: torch.add(a(x), b(x), alpha=2) * 3, conv(), conv()), ["add", "mul"]),
        (Apply(written_through_a_view, conv(), conv(4, 4)), ["mul"]),
        (Apply(lambda x, c: c(x).max(1).values.sort().values, conv()), ["max", "sort"]),
    ],
    ids=["activations", "transposed", "norm", "arithmetic", "in place", "several results"],
)
def test_other_ops_run_in_float_and_are_reported(images, model, float_ops):
    assert_faithful(*calibrated(model, config()), images, float_ops, share=0.05)


@pytest.mark.parametrize(
    ("activations", "weights", "reason"),
    [
        (None, per_channel("int4"), "input has no static per-tensor quantizer"),
        (spec(), blocks(8), "weight is quantized per_block"),
        (spec(granularity="per_token"), per_channel(), "range is dynamic"),
        (spec(granularity="per_channel"), per_channel(), "it is quantized per_channel"),
    ],
    ids=["weight-only", "blocks", "dynamic", "per-channel activations"],
)
def test_other_specs_keep_integer_weights_and_the_fake_quant_bits(activations, weights, reason):
    model = nn.Sequential(nn.Linear(20, 12), nn.ReLU(), nn.Linear(12, 5))
    quantizer, prepared = calibrated(model, config(activations, weights), shape=(20,))
    integer, x = quantizer.finalize(), torch.randn(9, 20)
    assert_same_bits(integer(x), prepared(x))
    assert [integer.state_dict()[f"{name}.weight"].dtype for name in "02"] == [torch.int8] * 2

    float_ops = quantizer.compare(x).float_ops
    assert {"0", "2"} <= set(float_ops)
    assert any(reason in text for text in float_ops.values())


def test_a_float_layer_keeps_the_bias_that_training_rounded(images):
    settings = config(weights=per_channel("int4"), quantize_bias=True)
    quantizer, prepared = calibrated(nn.ConvTranspose2d(3, 4, 2, 2), settings)
    assert_same_bits(quantizer.finalize()(images), prepared(images))


def test_a_dropout_that_stays_on_runs_in_float(images):
    quantizer, _ = calibrated(Apply(lambda x, c: F.dropout(c(x), 0.5), conv()))
    assert list(quantizer.compare(images).float_ops) == ["dropout"]
    assert 0.4 < (quantizer.finalize()(images) == 0).double().mean() < 0.6


def under_autocast(x, first, transposed, second, left_float):
    with torch.autocast("cpu", torch.bfloat16):
        return left_float(second(transposed(first(x).relu()))).float()


def test_layers_inside_an_autocast_block_become_integers(images):
    model = Apply(under_autocast, conv(), nn.ConvTranspose2d(4, 4, 1), conv(4, 4), conv(4, 4))
    quantizer, prepared = calibrated(model, config(module_name_configs={"layers.3": None}))
    integer = pickle.loads(pickle.dumps(quantizer.finalize()))
    layers = [name for name, module in integer.named_modules() if isinstance(module, IntegerLayer)]
    assert layers == ["layers.0", "layers.2"]
    assert list(quantizer.compare(images).float_ops) == ["layers.1", "layers.3", "to"]
    actual, expected = integer(images), prepared(images)
    assert_same_bits(actual, actual.bfloat16().float())
    assert (actual - expected).abs().mean() < 0.02 * expected.abs().mean()


def test_floats_have_the_dtype_that_they_have_in_the_prepared_model(images):
    mixed, _ = calibrated(Apply(lambda x, a, b: b(a(x).double()), conv(), conv(4, 4).double()))
    assert mixed.finalize()(images).dtype == torch.float64

    with torch.autocast("cpu", torch.bfloat16):
        quantizer, prepared = calibrated(nn.Sequential(conv(), nn.GELU()))
    assert quantizer.finalize()(images).dtype == torch.float32
    prepared.double()
    assert quantizer.finalize()(images.double()).dtype == torch.float64


class RoundDown(FakeQuantizeImplBase):
    def fake_quantize(self, tensor, scale, zero_point):
        return (tensor / scale).floor() * scale


@pytest.mark.parametrize("role", ["activations", "weights"])
def test_a_plug_ins_rounding_is_kept(role):
    settings = config(**{"activations": None, role: spec("int4", fake_quantize_cls=RoundDown)})
    quantizer, prepared = calibrated(nn.Linear(20, 5), settings, shape=(20,))
    x = torch.randn(9, 20)
    assert_same_bits(quantizer.finalize()(x), prepared(x))
    assert any("plug-in" in reason for reason in quantizer.compare(x).float_ops.values())


def test_a_layer_left_float_is_a_copy(images):
    settings = config(quantize_bias=True, module_name_configs={"1": None})
    quantizer, prepared = calibrated(nn.Sequential(conv(), conv(4, 4), conv(4, 4)), settings)
    assert_faithful(quantizer, prepared, images, ["1"])
    integer = quantizer.finalize()
    before = integer(images)
    for parameter in prepared.parameters():
        parameter.detach().zero_()
    assert_same_bits(integer(images), before)


def test_state_dict_carries_everything(residual, images):
    saved = residual[0].finalize("cmsis_nn")
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)

    # Other ranges put the ReLU6's upper bound elsewhere.
    other, _ = calibrated(Residual(), spread=0.1)
    with torch.inference_mode():
        fresh = other.finalize("cmsis_nn")
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert_same_bits(fresh(images * 9), saved(images * 9))
    assert torch.equal(fresh.stem.multiplier, saved.stem.multiplier)


def test_loading_follows_the_saved_bounds():
    def finalized(dtype):
        return calibrated(nn.Linear(4, 4), config(spec(dtype)), shape=(4,))[0].finalize()

    narrow, wide, x = finalized("int4"), finalized("int8"), torch.randn(9, 4) * 9
    wide.load_state_dict(narrow.state_dict())
    assert_same_bits(wide(x), narrow(x))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("head.output_grid.bounds", torch.Tensor.byte, r"torch\.uint8 \[2\], but is torch\.int8"),
        ("head.weight", torch.Tensor.float, r"torch\.float32 \[10, 8\], but is torch\.int8"),
        ("head.weight_grid.scale", torch.Tensor.max, r"torch\.float32 \[\], but is torch\.float32 \[10\]"),
    ],
)
def test_a_refused_state_changes_nothing(residual, key, change, message):
    integer = residual[0].finalize()
    before = snapshot(integer)
    state = {name: value + 1 for name, value in integer.state_dict().items()}
    with pytest.raises(RuntimeError, match=f"{key} was saved as {message}"):
        integer.load_state_dict(state | {key: change(state[key])})
    assert_unchanged(integer, before)


def test_copies_and_settings_that_change_no_bit(residual, images):
    integer = residual[0].finalize()
    expected = integer(images)
    for same in (pickle.loads(pickle.dumps(integer)), copy.deepcopy(integer).train()):
        assert_same_bits(same(images), expected)
    assert_same_bits(integer(images.to(memory_format=torch.channels_last)), expected)
    assert_same_bits(integer(x=images[:1]), expected[:1])
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(integer(images), expected)
    assert_same_bits(integer.bfloat16()(images), expected.bfloat16())


def test_torch_export_saves_public_ops_with_a_dynamic_batch(residual, images):
    integer = residual[0].finalize("gemmlowp")
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(integer, (images,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), file
    )
    file.seek(0)
    program = torch.export.load(file)

    ours = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("qk.")}
    assert ours == {"qk.quant.default", "qk.requant.default", "qk.dequant.default"}
    for batch in (images[:1], torch.randn(13, *IMAGE)):
        assert_same_bits(program.module()(batch), integer(batch))


@pytest.mark.integration
def test_inductor_keeps_every_bit():
    # Adding a tensor to its own half gives many ties, which show any rounding that the compiler drops.
    def halves(x, layer):
        return F.avg_pool2d(x + layer(x), 2)

    layer = nn.Conv2d(3, 3, 1, groups=3, bias=False)
    nn.init.constant_(layer.weight, 0.5)
    integer = calibrated(Apply(halves, layer), config(spec(qscheme="asymmetric")))[0].finalize("onnxruntime")
    x = torch.randn(64, *IMAGE)
    assert_same_bits(torch.compile(integer, fullgraph=True)(x), integer(x))


def test_training_goes_on_after_finalize(images):
    quantizer, prepared = calibrated(Residual())
    outside = quantizer.finalize()
    with quantizer.training_mode():
        quantizer.disable_fake_quant()
        before = snapshot(prepared)
        inside = quantizer.finalize()
        quantizer.compare(images)
        assert_unchanged(prepared, before)
        prepared(images).sum().backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    assert_same_bits(inside(images), outside(images))


@pytest.mark.parametrize(
    ("activations", "fill", "target", "message"),
    [
        ("int8", {"weight": 1e-6, "bias": 1e4}, "xnnpack", "head: channel 0's bias is .* does not fit int32"),
        ("int8", {"weight": 1}, "xnnpack", "head: channel 0's accumulator can reach .* does not fit int32"),
        ("int16", {}, "ascend", "head: its output is int16"),
        ("int8", {"weight": torch.nan}, "xnnpack", "head: its weight holds NaN"),
        ("int8", {}, "tflite", "LiteRT uses four arithmetics"),
        ("int8", {}, None, "must be one of xnnpack"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(activations, fill, target, message):
    model = nn.Sequential()
    model.head = nn.Linear(600, 2)
    for name, value in fill.items():
        nn.init.constant_(getattr(model.head, name), value)
    quantizer = Quantizer(model, config(spec(activations), spec("int16")))
    prepared = quantizer.prepare((torch.randn(4, 600),))
    before = snapshot(prepared)
    with pytest.raises(ValueError, match=message):
        quantizer.finalize(target)
    assert_unchanged(prepared, before)
