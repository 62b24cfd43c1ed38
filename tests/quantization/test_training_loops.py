"""What real loops do around a prepared model: validation, averaging, bad batches and failures."""

import builtins
import copy
import errno
import io
import warnings
from pathlib import Path

import pytest
import torch
import torchao.quantization.pt2e as pt2e
from quantizer_support import (
    Function,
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
    train_step,
)
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization._eager import placement
from qk.quantization.spec import FakeQuantizeImplBase

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASYMMETRIC = {"*": QuantizationSpec(qscheme="asymmetric")}


def ranges(model):
    quantizers = [m for m in model.modules() if isinstance(m, FakeQuantizeImplBase) and not m.is_weight]
    return torch.stack([each.max_val for each in quantizers])


def moves(model, x):
    """For each activation, whether a forward moves its range."""
    before = ranges(model)
    model(x)
    return ranges(model) != before


# Who may move a range.


@both_modes
def test_validating_inside_training_mode_moves_no_range(mode):
    quantizer, prepared = prepare(mlp(), mode)
    with quantizer.training_mode():
        assert moves(prepared, batch(1)).all()
        before = snapshot(prepared.eval())
        prepared(batch(2))
        assert_same(snapshot(prepared), before)
        assert moves(prepared.train(), batch(3)).all()


@both_modes
def test_validating_an_averaged_copy_moves_no_range(mode):
    quantizer, prepared = prepare(mlp(), mode)
    with quantizer.training_mode():
        average = AveragedModel(prepared)
        prepared(batch(1))
        average.update_parameters(prepared)
        assert not moves(average.eval(), batch(5)).any()
    assert not moves(average, batch(6)).any()


@both_modes
def test_calibration_and_an_observer_switched_on_by_hand_observe_in_eval_mode(mode):
    quantizer, prepared = prepare(mlp().eval(), mode)
    with quantizer.calibration_mode():
        assert moves(prepared, batch(0) * 1.1).all()
    quantizer.enable_observer()
    assert moves(prepared, batch(2)).all()
    with quantizer.training_mode():
        quantizer.enable_observer()
        assert moves(prepared.eval(), batch(3)).all()


@both_modes
def test_a_frozen_part_is_still_observed_in_training(mode):
    quantizer, prepared = prepare(mlp(), mode)
    with quantizer.training_mode():
        prepared[0].eval()
        assert moves(prepared, batch(1)).all()


@both_modes
def test_an_average_of_buffers_is_deployed_with_a_warning(mode):
    quantizer, prepared = prepare(mlp(), mode, ModuleQuantizerConfig(ASYMMETRIC, ASYMMETRIC))
    average = AveragedModel(prepared, avg_fn=get_ema_avg_fn(0.9), use_buffers=True)
    with quantizer.training_mode():
        for _ in range(150):
            prepared(batch(0).abs() * 10)
            average.update_parameters(prepared)
    with pytest.warns(UserWarning, match="the zero point is not that of the range in 0.input"):
        quantizer.finalize(average)


@both_modes
def test_an_average_of_parameters_is_finalized(mode):
    quantizer, prepared = prepare(mlp(), mode)
    average, optimizer = AveragedModel(prepared), torch.optim.SGD(prepared.parameters(), lr=0.1)
    with quantizer.training_mode():
        for _ in range(3):
            train_step(prepared, optimizer, batch(0))
            average.update_parameters(prepared)
    result, step = quantizer.finalize(average)(batch(0)), quantizer.quantizers()["2.output"].scale.item()
    torch.testing.assert_close(result, average.eval()(batch(0)), rtol=0, atol=1.01 * step)
    assert not torch.equal(result, quantizer.finalize(prepared)(batch(0)))
    with pytest.raises(ValueError, match="takes the model that prepare"):
        quantizer.finalize(mlp())


@both_modes
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("host", [pt2e, torch.ao.quantization], ids=["torchao", "torch.ao"])
def test_the_hosts_switches_work(mode, host):
    quantizer, prepared = prepare(mlp(), mode)
    prepared.apply(host.fake_quantize.disable_fake_quant).apply(host.fake_quantize.enable_observer)
    assert flags(quantizer) == everywhere(True, False)
    each = quantizer.quantizers()["0.weight"]
    assert_same(each.calculate_qparams(), (each.scale, each.zero_point))


# Changes are all or nothing.


@both_modes
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["bare", "wrapped"])
def test_a_refused_load_leaves_the_state(mode, wrap):
    config = scheduled(enable_fake_quant=5)
    other, trained = prepare(nn.Sequential(*mlp()[:2], nn.Linear(16, 4, bias=False)), mode, config)
    with other.training_mode():
        for number in range(10):
            trained(batch(number))
            other.step()
        saved = snapshot(wrap(trained)) | {("0." if wrap is nn.Sequential else "") + "2.bias": torch.ones(7)}
    quantizer, prepared = prepare(mlp(), mode, config)
    before = {key: value for key, value in snapshot(prepared).items() if "qk" in key}
    with pytest.raises(RuntimeError, match="size mismatch"):
        wrap(prepared).load_state_dict(saved, strict=False)
    assert_same({key: prepared.state_dict()[key] for key in before}, before)
    assert (quantizer.step_count, flags(quantizer)) == (0, everywhere(False, True))


@both_modes
def test_so_does_one_with_a_missing_key(mode):
    other, trained = prepare(mlp(), mode, scheduled(), batch(3))
    with other.training_mode():
        other.step()
    quantizer, prepared = prepare(mlp(), mode, scheduled())
    before = snapshot(prepared)
    with pytest.raises(RuntimeError, match="Missing key"):
        prepared.load_state_dict({k: v for k, v in trained.state_dict().items() if k != "2.bias"})
    assert_same(snapshot(prepared), before)
    assert quantizer.step_count == 0


@both_modes
@pytest.mark.parametrize("bad", [torch.nan, 0, -1, torch.inf])
def test_a_finalized_model_refuses_a_bad_scale(mode, bad):
    model = prepare(mlp(), mode)[0].finalize()
    good = snapshot(model)
    scales = [key for key in good if key.endswith(".scale")]
    assert len(scales) > 3
    for key in scales:
        with pytest.raises(RuntimeError, match=r"scale holds .*, but must be finite and positive") as error:
            model.load_state_dict(good | {key: torch.full_like(good[key], bad)})
        assert key.removesuffix(".scale") in str(error.value)
        assert_same(snapshot(model), good)


def test_an_interrupted_eager_prepare_leaves_the_model(monkeypatch):
    def interrupt(module, *args):
        if module is model[2]:
            raise KeyboardInterrupt
        return intercept(module, *args)

    model, intercept = mlp(), placement.InterceptedForward
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(placement, "InterceptedForward", interrupt)
        prepare(model)
    assert repr(model) == repr(mlp())
    assert not any("forward" in vars(module) for module in model.modules())
    assert_same(snapshot(prepare(model)[1]), snapshot(prepare(mlp())[1]))


def test_a_full_disk_leaves_the_old_config(tmp_path, monkeypatch):
    def open_on_full_disk(*args, **kwargs):
        builtins.open(*args, **kwargs).close()
        raise OSError(errno.ENOSPC, "No space left on device")

    old = QuantizerConfig().to_yaml(path := tmp_path / "qat.yaml")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", lambda self, mode, *_, **__: open_on_full_disk(self, mode))
        QuantizerConfig.presets.w4().to_yaml(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (old, [path])


def test_a_config_is_written_through_a_link_and_keeps_its_permissions(tmp_path):
    (real := tmp_path / "real.yaml").touch(0o600)
    (link := tmp_path / "link.yaml").symlink_to(real)
    assert QuantizerConfig().to_yaml(link) == real.read_text()
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600


# Bad batches.


@both_modes
def test_training_goes_on_after_a_nan_pixel_and_finalize_names_the_batch_norm(mode):
    config = ModuleQuantizerConfig(None, None)  # a quantizer in front would turn the NaN into a number
    quantizer, prepared = prepare(cnn(), mode, config, batch(0, (2, 4)))
    with quantizer.training_mode():
        prepared(batch(1, (2, 4)).index_fill(0, torch.tensor(0), torch.nan))
        assert prepared[1].running_var.isnan().all()
        (y := prepared(batch(2, (2, 4)))).sum().backward()
    assert y.isfinite().all() and prepared[0].weight.grad.isfinite().all()
    with pytest.raises(ValueError, match=r"^1: the batch norm's running_mean holds NaN"):
        quantizer.finalize()


@both_modes
@pytest.mark.parametrize("example", [torch.full((6, 8), torch.nan), torch.empty(0, 8)], ids=["nan", "empty"])
def test_finalize_names_the_quantizers_that_saw_nothing(mode, example):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model.s code fixes")
        quantizer, _ = prepare(mlp(), mode, example=example)
    with pytest.warns(UserWarning, match=r"seen no finite value.*: 0\.input, 0\.output"):
        quantizer.finalize()


# Ranges that lag.


def calibrated(mode, **options):
    torch.manual_seed(0)
    quantizer, prepared = prepare(nn.Sequential(nn.Linear(16, 4)), mode, example=torch.randn(1, 16))
    with quantizer.calibration_mode(**options):
        for _ in range(20):
            prepared(20 * torch.randn(32, 16))
    return quantizer.quantizers()["0.input"].max_val


@both_modes
def test_calibration_warns_of_a_range_that_is_still_the_examples(mode):
    with pytest.warns(UserWarning, match=r"0\.input has .* for data in .*calibration_mode\(reset=True\)"):
        assert calibrated(mode) < 15
    assert calibrated(mode, reset=True) > 45


@both_modes
def test_the_summary_shows_a_range_that_its_data_exceeds(mode):
    model = nn.Sequential(nn.Linear(8, 1))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    quantizer, prepared = prepare(model, mode)
    assert "range exceeded" not in quantizer.summary()
    with quantizer.training_mode():
        nn.init.ones_(model[0].weight)
        prepared(batch(0))
    table = quantizer.summary().partition("range exceeded")[2]
    assert "0.output" in table and "0.input" not in table


# What a graph cannot keep.


def test_graph_mode_refuses_a_forward_that_differs_without_gradients():
    def forward(self, x):
        return self.fc(x) if torch.is_grad_enabled() else self.fc(x).softmax(-1)

    with pytest.raises(RuntimeError, match="other results with gradients off"):
        prepare(Function(forward, fc=nn.Linear(8, 4)), "graph")
    quantizer, _ = prepare(Function(forward, fc=nn.Linear(8, 4)), "eager")
    with torch.no_grad():
        torch.testing.assert_close(quantizer.finalize()(batch(0)).sum(-1), torch.ones(6))


def test_graph_mode_says_what_to_hook():
    advice, seen = r"Hook quantizer\.quantizers\(\)\['0\.output'\]", []
    model = cnn()
    with model[0].register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match=advice):
        prepare(model, "graph", example=batch(0, (2, 4)))

    quantizer, prepared = prepare(model, "graph", example=batch(0, (2, 4)))
    for each in (prepared, copy.deepcopy(prepared)):
        with pytest.warns(UserWarning, match=f"will not run. {advice}"):
            each[0].register_forward_hook(print)
    quantizer.quantizers()["0.output"].register_forward_hook(lambda _, __, y: seen.append(y))
    prepared(batch(1, (2, 4)))
    assert seen[0].shape == (6, 4, 2) and seen[0].requires_grad


def test_a_hook_on_a_folded_batch_norm_runs_while_that_is_live():
    x, seen = torch.randn(4, 2, 5), []
    _, prepared = prepare(nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)), "graph", example=x)
    with pytest.warns(UserWarning, match="does not call 1 in eval mode or once it is frozen"):
        prepared[1].register_forward_hook(lambda norm, *_: seen.append(norm.training))
    prepared.train()(x), prepared.eval()(x)
    assert seen == [True]


def test_a_prepared_model_pickles_inside_a_context_and_is_not_driven():
    quantizer = Quantizer(mlp(), QuantizerConfig(execution_mode="eager"))
    prepared = quantizer.prepare(batch(0))
    with quantizer.training_mode():
        torch.save(prepared, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert not moves(loaded.eval(), batch(3)).any()
    assert moves(loaded.train(), batch(3)).all()
