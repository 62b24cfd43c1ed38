"""Batch norm folded into the layer before it, and biases rounded as the integer model's are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from graph_support import assert_same_as_float, everywhere, left_float, outputs_of, prepare, trained
from quantizer_support import Function
from torch import nn

import qk
from qk.quantization import QuantizationSpec
from qk.quantization.config import QATSchedule
from qk.quantization.spec import PerTokenGranularity

# With one coarse grid for all channels, it shows whether the weight was quantized before folding or after.
COARSE_WEIGHTS = {
    "op_input_spec": {},
    "op_output_spec": {},
    "op_state_spec": {"weight": QuantizationSpec(dtype="int4")},
}

LAYERS = {
    "linear": lambda: (nn.Linear(4, 6), nn.BatchNorm1d(6), ()),
    "1d, no affine": lambda: (nn.Conv1d(4, 6, 3, padding="same"), nn.BatchNorm1d(6, affine=False), (5,)),
    "2d, no bias": lambda: (nn.Conv2d(4, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6, eps=0.1), (5, 5)),
    "grouped, reflect": lambda: (
        nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
        nn.BatchNorm2d(6, momentum=None),
        (5, 5),
    ),
    "3d": lambda: (nn.Conv3d(4, 6, 2), nn.SyncBatchNorm(6), (3, 3, 3)),
    "transposed": lambda: (nn.ConvTranspose1d(4, 6, 3, 2, output_padding=1), nn.BatchNorm1d(6), (5,)),
    "transposed, grouped": lambda: (nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6), (3, 3)),
}


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(2, 3, 3), trained(nn.BatchNorm2d(3)))


@pytest.fixture
def x():
    return torch.randn(4, 2, 5, 5)


def gain(norm):
    return norm.weight / (norm.running_var + norm.eps).sqrt()


def to_int4(weight):
    return qk.fake_quant(weight, weight.detach().abs().max() / 7.5, None, -8, 7, divide=True)


@pytest.mark.parametrize("case", LAYERS)
def test_folding_changes_nothing_but_the_rounding(case):
    layer, norm, spatial = LAYERS[case]()
    model, x = nn.Sequential(layer, trained(norm), nn.ReLU()), torch.randn(4, 4, *spatial)
    quantizer, prepared = prepare(model, x)
    assert list(quantizer.quantizers()) == ["0.input", "0.weight", "0.output"]
    assert left_float(quantizer) == {}
    for training in (True, True, False):
        for y in assert_same_as_float(quantizer, prepared.train(training), model.train(training), x):
            y.square().sum().backward()
    for name, expected in model.state_dict(keep_vars=True).items():
        actual = prepared.state_dict(keep_vars=True)[name]
        torch.testing.assert_close((actual, actual.grad), (expected, expected.grad), rtol=1e-3, atol=1e-3)


def test_eval_runs_the_plainly_folded_layer(backend, model, x):
    model, x = model.to(torch.get_default_device()), x.to(torch.get_default_device())
    conv, norm = model
    _, prepared = prepare(model, x, **everywhere(**COARSE_WEIGHTS))
    weight = to_int4(conv.weight * gain(norm).view(-1, 1, 1, 1))
    bias = gain(norm) * (conv.bias - norm.running_mean) + norm.bias
    assert torch.equal(prepared.eval()(x), F.conv2d(x, weight, bias))


def test_training_normalizes_by_the_batch_with_the_folded_weights_rounding(model, x):
    conv, norm = model
    _, prepared = prepare(model, x, **everywhere(**COARSE_WEIGHTS))
    k = gain(norm).view(-1, 1, 1, 1)
    assert torch.equal(prepared(x), norm(F.conv2d(x, to_int4(conv.weight * k) / k, conv.bias)))
    assert torch.equal(prepared[1].running_var, norm.running_var)


@pytest.mark.parametrize("training", [True, False])
def test_a_gamma_of_zero_still_gets_its_gradient(backend, model, x, training):
    model, x = model.to(torch.get_default_device()), x.to(torch.get_default_device())
    model[1].weight.data[1] = 0
    _, prepared = prepare(model, x, **everywhere(op_input_spec={}, op_output_spec={}))
    weights = torch.randn(4, 3, 3, 3)
    for each in (prepared, model):
        (each.train(training)(x) * weights).sum().backward()
    assert model[1].weight.grad[1].abs() > 0.1
    torch.testing.assert_close(prepared[1].weight.grad[1], model[1].weight.grad[1])
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())


def test_the_schedule_freezes_the_statistics(model, x):
    schedule = QATSchedule(disable_observer=1, freeze_batch_norm=2)
    quantizer, prepared = prepare(model, x, **everywhere(qat_schedule=schedule))
    with quantizer.training_mode():
        for _ in range(4):
            y = prepared(x)
            quantizer.step()
    assert prepared[1].num_batches_tracked == 2
    assert torch.equal(y, prepared.eval()(x))
    y.sum().backward()
    assert prepared[1].weight.grad.abs().min() > 0


def test_a_layer_with_two_batch_norms_has_a_weight_quantizer_for_each(x):
    norms = {name: trained(nn.BatchNorm2d(3)) for name in "ab"}
    model = Function(
        lambda self, x: (self.a(self.conv(x)), self.b(self.conv(x))), conv=nn.Conv2d(2, 3, 1), **norms
    )
    quantizer, prepared = prepare(model.eval(), x)
    assert {"conv.weight", "conv_1.weight"} < quantizer.quantizers().keys()
    assert_same_as_float(quantizer, prepared, model, x)


class NormThenReLU(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def test_a_batch_norm_with_its_own_forward_is_folded(x):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), trained(NormThenReLU(3)))
    quantizer, prepared = prepare(model, x)
    assert (list(quantizer.quantizers()), left_float(quantizer)) == (["0.input", "0.weight", "0.output"], {})
    for training in (True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), x)
    assert prepared[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("forward", "norm", "reason"),
    [
        (lambda self, x: self.norm(self.conv(x).relu()), nn.BatchNorm1d(4), "no convolution or linear layer"),
        (lambda self, x: self.norm(y := self.conv(x)) - y, nn.BatchNorm1d(4), "something else also reads"),
        (lambda self, x: self.norm(self.fc(x)), nn.BatchNorm1d(4), "does not normalize the layer's output"),
        (
            lambda self, x: self.norm(self.conv(x)),
            nn.BatchNorm1d(4, track_running_stats=False),
            "each batch's",
        ),
    ],
)
def test_a_batch_norm_that_cannot_be_folded_runs_as_it_is(forward, norm, reason):
    model, x = Function(forward, conv=nn.Conv1d(4, 4, 1), fc=nn.Linear(4, 4), norm=norm), torch.randn(3, 4, 4)
    quantizer, prepared = prepare(model, x)
    assert reason in left_float(quantizer)["norm"]
    for training in (True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), x)


def test_a_write_between_a_layer_and_its_batch_norm_is_kept_in_order(model, x):
    def forward(self, x):
        y = self.conv(x)
        x.zero_()
        return self.norm(y)

    model = Function(forward, conv=model[0], norm=model[1])
    assert_same_as_float(*prepare(model, x, **everywhere(**COARSE_WEIGHTS)), model, x)


def test_quantize_bias_rounds_the_folded_bias_to_the_accumulators_steps(model, x):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool2d(1), *model).eval()
    int4 = {"*": QuantizationSpec(dtype="int4")}
    config = everywhere(op_input_spec=int4, op_output_spec={})
    quantizer, prepared = prepare(model, x, quantize_bias=True, **config)
    seen, quantizers, (*_, conv, norm) = outputs_of(quantizer, prepared, x), quantizer.quantizers(), model
    step = quantizers["2.input"].scale.double() * quantizers["2.weight"].scale.double()
    bias = gain(norm) * (conv.bias - norm.running_mean) + norm.bias
    rounded = ((bias / step).round() * step).float()
    assert not torch.equal(rounded, bias)
    assert torch.equal(prepared(x), F.conv2d(*seen["2.input"], *seen["2.weight"], rounded))

    prepared(x).sum().backward()
    assert prepared[3].bias.grad.eq(4 * 3 * 3).all()
    assert_same_as_float(quantizer, prepared, copy.deepcopy(model), x)


def test_quantize_bias_warns_where_there_is_no_one_step():
    per_token = {"*": QuantizationSpec(granularity=PerTokenGranularity())}
    with pytest.warns(UserWarning, match=r"quantize_bias cannot apply to 0\.bias"):
        prepare(
            nn.Sequential(nn.Linear(4, 4)),
            torch.randn(2, 4),
            quantize_bias=True,
            **everywhere(op_input_spec=per_token),
        )
