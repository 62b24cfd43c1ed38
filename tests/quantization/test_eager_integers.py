"""Eager mode's rounded biases, and its finalized model."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from quantizer_support import (
    Function,
    assert_same,
    batch,
    cnn,
    flags,
    mlp,
    prepare,
    scheduled,
    snapshot,
    tied_model,
    train_step,
)
from torch import nn

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, PerTokenGranularity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

W8 = ModuleQuantizerConfig.presets.w8()


def with_weights(**spec):
    return ModuleQuantizerConfig(op_state_spec={"weight": QuantizationSpec(**spec)})


@pytest.mark.parametrize("granularity", ["per_tensor", "per_channel"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(8, 4),
        lambda: nn.Conv1d(6, 4, 8),
        lambda: Function(
            lambda self, x: torch.addmm(self.bias, x, self.weight),
            weight=torch.randn(8, 4),
            bias=torch.randn(4),
        ),
    ],
)
def test_a_bias_is_a_whole_number_of_accumulator_steps(make, granularity, backend):
    config, layer = with_weights(dtype="int4", granularity=granularity), make()
    config.op_output_spec = None
    quantizer, prepared = prepare(layer, config=config, quantize_bias=True)
    x, weight = (module.scale.double() for module in quantizer.quantizers().values())
    y = prepared(torch.zeros(6, 8))
    added = y.flatten()[:4]
    assert_same(added, ((layer.bias / (x * weight)).round() * (x * weight)).float())
    assert not torch.equal(added, layer.bias)
    assert_same(torch.autograd.grad(added.sum(), layer.bias)[0], torch.ones(4))
    quantizer.disable_fake_quant()
    assert_same(prepared(torch.zeros(6, 8)).flatten()[:4], layer.bias)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (W8, "input is float"),
        (ModuleQuantizerConfig(op_state_spec=None), "weight is float"),
        (with_weights(granularity=PerBlockGranularity(block_size=4)), "per output channel"),
        (with_weights(granularity=PerChannelGranularity(axis=1)), "per output channel"),
        (ModuleQuantizerConfig(op_input_spec={0: {"granularity": PerTokenGranularity()}}), "dynamic"),
        (ModuleQuantizerConfig(op_input_spec={0: {"granularity": "per_channel"}}), "more than one scale"),
        (ModuleQuantizerConfig(op_state_spec={"*": QuantizationSpec()}), "its own spec"),
    ],
)
def test_a_bias_that_cannot_be_rounded_is_reported(config, reason):
    with pytest.warns(UserWarning, match=rf"quantize_bias cannot apply to 0\.bias \(.*{reason}"):
        quantizer, prepared = prepare(mlp(), config=config, quantize_bias=True)
    assert reason in quantizer.summary()
    assert_same(prepared(batch(1)), prepare(mlp(), config=config)[1](batch(1)))


def float_matrices(model):
    tensors = model.state_dict().items()
    return [key for key, t in tensors if t.is_floating_point() and t.dim() > 1 and not key.endswith("scale")]


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (ModuleQuantizerConfig(), {"quantize_bias": True}),
        (W8, {}),
        (
            with_weights(dtype="uint4", qscheme="asymmetric", granularity=PerBlockGranularity(block_size=3)),
            {},
        ),
        (with_weights(dtype="int2", qscheme="symmetric_with_clipping"), {}),
        (with_weights(dtype="int16", qparam_calculator_cls="dynamic"), {}),
    ],
)
def test_the_finalized_model_holds_integers_and_computes_the_same(config, options, backend):
    quantizer, prepared = prepare(cnn(), config=config, example=batch(0, (2, 4)), **options)
    with quantizer.training_mode():
        train_step(prepared, torch.optim.SGD(prepared.parameters(), lr=0.5), batch(1, (2, 4)))
    final = quantizer.finalize()
    assert not float_matrices(final) and not final.training
    assert_same(final(batch(2, (2, 4))), prepared.eval()(batch(2, (2, 4))))


def test_finalizing_in_mid_training_changes_nothing():
    quantizer, prepared = prepare(mlp(), config=scheduled(enable_fake_quant=5))
    expected = prepared(batch(3))
    with quantizer.training_mode():
        before, state = flags(quantizer), snapshot(prepared)
        final = quantizer.finalize()
        assert flags(quantizer) == before and prepared.training
        assert_same(prepared.state_dict(), state)
        train_step(prepared, torch.optim.SGD(prepared.parameters(), lr=0.1), batch(1))
        quantizer.step()
    assert not torch.equal(prepared[0].weight, state["0.weight"])
    for _ in range(2):
        assert_same(final(batch(3)), expected)


def test_it_saves_and_loads():
    quantizer, prepared = prepare(mlp(), quantize_bias=True)
    final, x = quantizer.finalize(), batch(2)
    other = prepare(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), quantize_bias=True)[
        0
    ].finalize()
    other.load_state_dict(final.state_dict())
    assert not any(key.startswith("qk_") for key in final.state_dict())

    file = io.BytesIO()
    torch.export.save(torch.export.export(final, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}]), file)
    program = torch.export.load(file)
    ours = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("qk.")}
    assert "qk.dequant.default" in ours and not any(name.startswith("qk._") for name in ours)
    for model in (other, copy.deepcopy(final), program.module()):
        assert_same(model(x[:3]), prepared(x[:3]))


def test_it_changes_precision_as_a_float_model_does():
    quantizer, prepared = prepare(mlp(), config=W8)
    y = quantizer.finalize().bfloat16()(batch(0).bfloat16())
    torch.testing.assert_close(y, prepared(batch(0)).bfloat16(), rtol=0, atol=0.02)


def test_tied_weights_are_stored_once():
    tokens = torch.arange(10)
    quantizer, prepared = prepare(tied_model(), example=tokens)
    final = quantizer.finalize()
    assert_same(final(tokens), prepared(tokens))
    assert [(p.dtype, p.shape) for p in final.parameters()] == [(torch.int8, (10, 8))]


def test_a_tied_embedding_that_is_set_float_stays_float():
    tokens = torch.arange(10)
    quantizer, prepared = prepare(tied_model(), example=tokens, module_name_configs={"0": None})
    final = quantizer.finalize()
    assert_same(final(tokens), prepared(tokens))
    assert float_matrices(final) == ["0.weight"]


@pytest.mark.parametrize("function", [F.linear, lambda x, weight: x @ weight.t().to(x.dtype)])
def test_a_functional_weight_is_stored(function):
    quantizer, prepared = prepare(
        Function(lambda self, x: function(x, self.weight), weight=torch.randn(4, 8))
    )
    final = quantizer.finalize()
    assert not float_matrices(final)
    assert_same(final(batch(1)), prepared(batch(1)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)),
        lambda: Function(lambda self, x: (self.fc(x), self.fc.weight.sum()), fc=nn.Linear(8, 4)),
    ],
)
def test_a_weight_that_is_also_needed_in_float_is_kept_with_a_warning(make):
    quantizer, prepared = prepare(make(), config=W8)
    with pytest.warns(UserWarning, match="stay in float.*weight"):
        final = quantizer.finalize()
    assert_same(final(batch(1)), prepared(batch(1)))


def test_an_fx_graph_trains_but_is_not_finalized():
    with pytest.warns(UserWarning, match="GraphModule loses"):
        quantizer, prepared = prepare(torch.fx.symbolic_trace(mlp()))
    assert_same(prepared(batch(1)), prepare(mlp())[1](batch(1)))
    with pytest.raises(ValueError, match="GraphModule"):
        quantizer.finalize()


def test_a_nan_weight_is_refused_by_name():
    quantizer, prepared = prepare(mlp())
    prepared[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"2\.weight holds NaN"):
        quantizer.finalize()
