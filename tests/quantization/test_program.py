"""The list of integer ops, and runtimes of the user's own."""

import dataclasses

import pytest
import torch
from integer_cases import IMAGE, Residual, calibrated, config, conv
from torch import nn

import qk
from qk import deploy
from support import assert_same_bits


@pytest.fixture(scope="module")
def residual():
    torch.manual_seed(0)
    return calibrated(Residual())


def interpret(program, *inputs):
    """All that an exporter needs is in the list."""
    values = program.constants | dict(zip(program.inputs, inputs, strict=True))

    def resolve(tree):
        return torch.fx.node.map_aggregate(
            tree, lambda x: values[x.name] if isinstance(x, deploy.Reference) else x
        )

    for each in program.instructions:
        values[each.name] = each.op(*resolve(each.args), **resolve(each.kwargs))
    return resolve(program.outputs)


def test_the_list_is_the_whole_model(residual):
    (quantizer, prepared), x = residual, torch.randn(3, *IMAGE)
    program = deploy.lower(prepared, "gemmlowp")
    kinds = {type(each.op).__name__ for each in program.instructions if isinstance(each.op, nn.Module)}
    assert kinds >= {"QuantizeActivation", "IntegerLayer", "Add", "AveragePool", "Selection", "Table", "Mean"}
    assert "stem = IntegerLayer(stem_input)" in repr(program).splitlines()
    assert program.float_ops == {}
    expected = quantizer.finalize("gemmlowp")(x)
    assert_same_bits(interpret(program, x)[0], expected)
    assert_same_bits(deploy.simulate(program)(x), expected)


def test_the_list_holds_what_stays_float():
    _, prepared = calibrated(nn.Sequential(conv(), nn.GroupNorm(2, 4)))
    program, x = deploy.lower(prepared), torch.randn(3, *IMAGE)
    assert (list(program.constants), program.float_ops) == (
        ["1.weight", "1.bias"],
        {"1": "it has no integer form"},
    )
    assert_same_bits(interpret(program, x)[0], deploy.simulate(program)(x))


def test_a_runtime_is_one_small_class(residual):
    class ZeroAdd(deploy.Runtime):
        def add(self, op, a, b):
            return torch.full_like(a, op.output_grid.quant_min)

    quantizer, x = residual[0], torch.randn(3, *IMAGE)
    same = deploy.Runtime("mine", *qk.TARGETS["gemmlowp"])
    assert_same_bits(quantizer.finalize(same)(x), quantizer.finalize("gemmlowp")(x))
    report = quantizer.compare(x, ZeroAdd("broken", "float32", "half_even"))
    assert report.target == "broken"
    assert [name for name, layer in report.layers.items() if layer.own_differing > 0.3] == ["add"]


def test_every_target_has_a_runtime():
    assert {name: (each.arithmetic, each.rounding) for name, each in deploy.RUNTIMES.items()} == qk.TARGETS


def test_setting_an_ops_target_changes_its_arithmetic(residual):
    model, x = residual[0].finalize("xnnpack"), torch.randn(64, *IMAGE)
    before = model(x)
    for op in model.modules():
        if hasattr(op, "target"):
            op.target = "cmsis_nn"
    assert_same_bits(model(x), residual[0].finalize("cmsis_nn")(x))
    assert not torch.equal(model(x), before)


def test_a_runtime_is_made_without_running_an_op():
    """The chosen back end may have no CPU kernels, and `qk.deploy` makes its runtimes as it loads."""
    with torch.profiler.profile() as profile:
        deploy.Runtime("mine", "fixed", "half_up")
    assert [event.name for event in profile.events() if "::" in event.name] == []


def test_bad_arguments(residual):
    with pytest.raises(ValueError, match="simulate takes the result of lower, not a TrainableGraph"):
        deploy.simulate(residual[1])
    with pytest.raises(ValueError, match="Runtime: arithmetic is 'fixd', but must be one of"):
        dataclasses.replace(deploy.RUNTIMES["xnnpack"], arithmetic="fixd")
    with pytest.raises(ValueError, match="prepared in graph mode, not a Sequential"):
        deploy.lower(calibrated(nn.Sequential(conv()), config(execution_mode="eager"))[1])
