"""The Quantizer's state table, toggles and reports, in both modes."""

import copy

import pytest
import torch
from quantizer_support import (
    RESTING,
    assert_same,
    batch,
    both_modes,
    cnn,
    everywhere,
    flags,
    mlp,
    prepare,
    scheduled,
    snapshot,
)
from torch import nn

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig

pytestmark = pytest.mark.filterwarnings("error::UserWarning:qk")

TOGGLES = ["enable_observer", "disable_observer", "enable_fake_quant", "disable_fake_quant"]


def ranges(quantizer):
    return {name: module.scale.clone() for name, module in quantizer.quantizers().items()}


@both_modes
@pytest.mark.parametrize("training", [False, True])
def test_prepare_leaves_the_mode_and_the_statistics(mode, training):
    quantizer, prepared = prepare(cnn().train(training), mode, example=batch(3, (2, 4)))
    assert flags(quantizer) == RESTING
    assert {module.training for module in prepared.modules()} == {training}
    (mean,) = (value for key, value in prepared.state_dict().items() if key.endswith("running_mean"))
    assert not mean.any()


@both_modes
def test_the_example_is_the_first_batch_and_runs_in_float(mode, backend):
    model, x = mlp(), batch(0)
    expected = copy.deepcopy(model)(x).detach()
    quantizer, prepared = prepare(model, mode, example=x)
    activations = [module for module in quantizer.quantizers().values() if not module.is_weight]
    first, last = activations[0], activations[-1]
    assert_same(last.max_val.reshape(()), expected.max())
    with quantizer.calibration_mode():
        prepared(2 * x)
    assert_same(first.max_val.reshape(()), 0.01 * (2 * x).max() + 0.99 * x.max())


@both_modes
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("interruption", [None, ZeroDivisionError, KeyboardInterrupt])
def test_each_context_and_leaving_it(mode, training, interruption):
    quantizer, prepared = prepare(mlp().train(training), mode)
    for context, expected, trains in [
        (quantizer.calibration_mode, {"weights": {(True, True)}, "activations": {(True, False)}}, False),
        (quantizer.training_mode, everywhere(True, True), True),
    ]:
        try:
            with context():
                assert flags(quantizer) == expected
                assert {module.training for module in prepared.modules()} == {trains}
                if interruption:
                    raise interruption
        except (ZeroDivisionError, KeyboardInterrupt):
            pass
        else:
            assert interruption is None
        assert flags(quantizer) == RESTING
        assert {module.training for module in prepared.modules()} == {training}


def test_leaving_restores_each_modules_own_mode():
    model = cnn()
    model[1].eval()
    quantizer, _ = prepare(model, example=batch(0, (2, 4)))
    with quantizer.training_mode():
        assert model[1].training
    assert model.training and not model[1].training


@both_modes
def test_ranges_move_only_in_a_context(mode):
    quantizer, prepared = prepare(mlp(), mode)
    before = ranges(quantizer)
    prepared.train()(batch(5))
    assert_same(ranges(quantizer), before)
    with quantizer.training_mode():
        prepared(batch(5))
    moved = {name for name, scale in ranges(quantizer).items() if not torch.equal(scale, before[name])}
    assert moved == {name for name, module in quantizer.quantizers().items() if not module.is_weight}


@both_modes
def test_the_manual_loop(mode):
    model, x = mlp(), batch(1)
    in_float = copy.deepcopy(model)(x)
    quantizer, prepared = prepare(model, mode)
    quantizer.enable_observer()
    quantizer.disable_fake_quant()
    assert flags(quantizer) == everywhere(True, False)
    assert_same(prepared(x), in_float)
    quantizer.enable_fake_quant()
    assert flags(quantizer) == everywhere(True, True)
    assert not torch.equal(prepared(x), in_float)
    quantizer.disable_observer()
    assert flags(quantizer) == RESTING


@both_modes
@pytest.mark.parametrize("of_prepared", [False, True])
def test_a_toggle_takes_a_submodule(mode, of_prepared):
    layers = [nn.Linear(8, 8) for _ in range(11)]
    model = nn.Sequential(layers[0], nn.Sequential(*layers[1:3]), *layers[2:])
    model[2] = nn.Linear(8, 8)
    quantizer, prepared = prepare(model, mode)
    quantizer.disable_fake_quant((prepared if of_prepared else model).get_submodule("1"))
    modules = quantizer.quantizers()
    off = {name for name, module in modules.items() if module.is_weight and not module.fake_quant_enabled}
    assert off == {"1.0.weight", "1.1.weight"}  # and not "10.weight"
    assert flags(quantizer, "1.")["activations"] == {(False, False)}


def test_a_toggle_of_a_float_module_warns():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    quantizer, _ = prepare(model, "eager")
    with pytest.warns(UserWarning, match="'1' has no quantizers"):
        quantizer.disable_observer(model[1])


def test_a_toggle_refuses_what_is_not_in_the_model():
    quantizer, _ = prepare(mlp())
    with pytest.raises(ValueError, match="not part of the model"):
        quantizer.disable_observer(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="takes a submodule"):
        quantizer.disable_observer(False)


@pytest.mark.parametrize("toggle", TOGGLES)
def test_toggles_raise_under_any_schedule(toggle):
    quantizer, _ = prepare(mlp(), module_name_configs={"2": scheduled()})
    with pytest.raises(RuntimeError, match="qat_schedule"):
        getattr(quantizer, toggle)()
    assert flags(quantizer) == RESTING


@pytest.mark.parametrize(
    "use",
    [
        *(lambda q, name=name: getattr(q, name)() for name in [*TOGGLES, "step", "quantizers", "summary"]),
        lambda q: q.training_mode().__enter__(),
        lambda q: q.calibration_mode().__enter__(),
        lambda q: q.step_count,
        lambda q: q.finalize(),
        lambda q: q.compare(batch(0)),
        lambda q: q.export_onnx("unwritten.onnx"),
    ],
)
def test_any_use_before_prepare_raises(use):
    with pytest.raises(RuntimeError, match=r"call prepare\(\) before"):
        use(Quantizer(mlp()))


@pytest.mark.parametrize("outer", ["training_mode", "calibration_mode"])
@pytest.mark.parametrize("inner", ["training_mode", "calibration_mode"])
def test_contexts_do_not_nest(outer, inner):
    quantizer, _ = prepare(mlp())
    with getattr(quantizer, outer)():
        before = flags(quantizer)
        with pytest.raises(RuntimeError, match=f"nested in {outer}"), getattr(quantizer, inner)():
            pass
        assert flags(quantizer) == before


def test_a_context_takes_the_prepared_model_or_a_wrapper():
    quantizer, prepared = prepare(mlp().eval())
    wrapper = nn.Sequential(prepared, nn.Dropout()).eval()
    with quantizer.training_mode(wrapper):
        assert wrapper[1].training and prepared.training
    with pytest.raises(ValueError, match="wrapper"), quantizer.calibration_mode(mlp()):
        pass


def test_step_belongs_in_training_mode():
    quantizer, _ = prepare(mlp(), config=scheduled())
    with pytest.raises(RuntimeError, match="inside training_mode"):
        quantizer.step()
    with quantizer.calibration_mode(), pytest.raises(RuntimeError, match="inside training_mode"):
        quantizer.step()
    assert quantizer.step_count == 0


def test_step_with_no_schedule_warns_and_keeps_the_toggles():
    quantizer, _ = prepare(mlp())
    with quantizer.training_mode():
        quantizer.disable_observer()
        with pytest.warns(UserWarning, match="qat_schedule"):
            quantizer.step()
        assert flags(quantizer) == everywhere(False, True)


@both_modes
def test_a_model_is_prepared_once(mode):
    quantizer, prepared = prepare(mlp(), mode)
    for again in (quantizer, Quantizer(prepared), Quantizer(nn.Sequential(prepared))):
        with pytest.raises(RuntimeError, match="already prepared"):
            again.prepare((batch(0),))


@both_modes
def test_a_failed_prepare_can_be_tried_again(mode):
    model = mlp()
    before, attributes = snapshot(model), [set(vars(module)) for module in model.modules()]
    quantizer = Quantizer(model, QuantizerConfig(execution_mode=mode))
    with pytest.raises((RuntimeError, ValueError)):
        quantizer.prepare((torch.ones(2, 7),))
    assert_same(model.state_dict(), before)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert all(module.training for module in model.modules())
    assert quantizer.prepare(batch(0))(batch(1)).shape == (6, 4)


@both_modes
def test_prepare_under_inference_mode_can_still_train(mode):
    model = mlp()
    with torch.inference_mode():
        quantizer, prepared = prepare(model, mode)
    with quantizer.training_mode():
        prepared(batch(1)).sum().backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())


def test_arguments_of_the_wrong_type():
    for make, name in [
        (lambda: Quantizer(mlp), "model"),
        (lambda: Quantizer(mlp(), scheduled()), "config"),
        (lambda: Quantizer(mlp(), process_group=True), "process_group"),
        (lambda: Quantizer(mlp()).prepare([batch(0)]), "example_inputs"),
    ]:
        with pytest.raises(TypeError, match=f"^{name} must be"):
            make()


def test_settings_that_can_have_no_effect_warn():
    with pytest.warns(UserWarning, match="nothing in the model was quantized"):
        prepare(nn.LayerNorm(8))
    with pytest.warns(UserWarning, match="freeze_batch_norm has no effect"):
        prepare(mlp(), config=scheduled(freeze_batch_norm=3))
    with pytest.warns(UserWarning, match="dynamic_shapes has no effect"):
        Quantizer(mlp(), QuantizerConfig(execution_mode="eager")).prepare((batch(0),), dynamic_shapes=[None])


@both_modes
def test_the_summary_has_each_quantizer_and_each_float_layer(mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    x = batch(0).clamp(-1, 1) * 1.275
    quantizer, _ = prepare(model, mode, example=x, module_name_configs={"2": None})
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in quantizer.summary().splitlines() if line}
    assert set(quantizer.quantizers()) <= set(rows)
    assert rows[next(iter(quantizer.quantizers()))] == "int8 symmetric per_tensor [-1.28, 1.27] off on"
    assert "per_channel(axis=0)" in rows["0.weight"]
    assert "1" in rows and "None" in rows["2"]
    assert repr(quantizer.summary()) == str(quantizer.summary())


class Adapted(nn.Linear):
    """Like a layer that merges an adapter for eval mode."""

    merged = False

    def train(self, mode=True):
        self.merged, self.bias.requires_grad = not mode, mode
        return super().train(mode)


@both_modes
def test_what_an_override_of_train_did_is_undone_with_the_mode(mode):
    model = Adapted(8, 4)
    quantizer, _ = prepare(model, mode)
    assert not model.merged and model.bias.requires_grad
    with quantizer.calibration_mode():
        assert not model.bias.requires_grad
    assert not model.merged and model.bias.requires_grad

    frozen = Adapted(8, 4).requires_grad_(False)
    prepare(frozen, mode)
    assert not frozen.bias.requires_grad


@pytest.mark.parametrize(("field", "index"), [("op_input_spec", 3), ("op_output_spec", 1)])
def test_an_index_that_no_op_has_warns(field, index):
    config = ModuleQuantizerConfig(**{field: {index: QuantizationSpec()}})
    with pytest.warns(UserWarning, match=f"{field} has an entry for {index}"):
        prepare(mlp(), "eager", config)
