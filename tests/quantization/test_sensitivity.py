"""`sensitivity` ranks the quantizers by what each costs alone."""

import math

import pytest
import torch
from quantizer_support import Function, assert_same, batch, both_modes, mlp, prepare, snapshot
from torch import nn

from qk.deploy import evaluation
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec

COARSE = {"2": ModuleQuantizerConfig(op_state_spec={"weight": QuantizationSpec("int2")})}


@both_modes
def test_the_worst_comes_first_with_the_cost_that_it_has_alone(mode):
    quantizer, prepared = prepare(mlp(), mode, module_name_configs=COARSE)
    before, x = snapshot(prepared), batch(0)
    result = quantizer.sensitivity(part for part in x.split(4))
    assert_same(snapshot(prepared), before)

    together, costs = prepared(x), list(result.quantizers.values())
    quantizer.disable_fake_quant()
    exact = prepared(x)
    quantizer.quantizers()["2.weight"].enable_fake_quant()
    for cost, y in ((costs[0], prepared(x)), (result.together, together)):
        assert cost.snr_db == pytest.approx(
            20 * math.log10((exact.norm() / (y - exact).norm()).item()), abs=1e-3
        )
        assert cost.changed == (y.argmax(1) != exact.argmax(1)).sum()
    assert costs[0].name == "2.weight" and result.predictions == 6
    assert costs == sorted(costs, key=lambda cost: cost.snr_db) and len(costs) == len(quantizer.quantizers())
    assert repr(result).splitlines()[2].startswith("2.weight")


def test_the_plot_has_the_worst():
    result = prepare(mlp(), module_name_configs=COARSE)[0].sensitivity(batch(0))
    (axes,) = result.plot(worst=3).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == list(result.quantizers)[:3]
    assert axes.patches[0].get_width() == result.quantizers["2.weight"].snr_db


def test_masked_outputs_do_not_count():
    model = Function(
        lambda self, x: {"scores": self.fc(x).masked_fill(x < 0, -torch.inf)}, fc=nn.Linear(8, 8)
    )
    assert 20 < prepare(model)[0].sensitivity(batch(0)).together.snr_db < 60


def test_no_data_is_refused():
    with pytest.raises(ValueError, match="sensitivity needs"):
        prepare(mlp())[0].sensitivity([])


@pytest.mark.parametrize("method", ["compare", "sensitivity"])
def test_only_a_long_run_shows_progress(method, capsys, monkeypatch):
    run = getattr(prepare(mlp())[0], method)
    for seconds, shown in ((3600, False), (0, True)):
        monkeypatch.setattr(evaluation, "_QUIET_SECONDS", seconds)
        run([batch(0)])
        assert (f"{method}:" in capsys.readouterr().err) == shown
