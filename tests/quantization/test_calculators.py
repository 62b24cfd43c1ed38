"""The percentile, mse, histogram and learned calculators."""

import pytest
import torch
from quantizer_support import assert_same, batch, both_modes, cnn, mlp, prepare, snapshot, train_step
from torch import nn
from torch.utils.checkpoint import checkpoint

import qk
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from qk.quantization.config import QATSchedule
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, PerTensorGranularity
from qk.quantization.spec._factory import make_quantizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# With the groups of a (6, 100) weight that each makes.
GRANULARITIES = {
    PerTensorGranularity(): lambda w: [w.flatten()],
    PerChannelGranularity(axis=0): list,
    PerChannelGranularity(axis=1): lambda w: list(w.T),
    PerBlockGranularity(axis=1, block_size=32): lambda w: [part for row in w for part in row.split(32)],
    PerBlockGranularity(block_size=(4, 50)): lambda w: [
        b.flatten() for a in w.split(4) for b in a.split(50, 1)
    ],
}
each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
clipping = pytest.mark.parametrize("ranges", ["percentile", "mse"])


def observed(*tensors, is_weight=False, **fields):
    quantizer = make_quantizer(QuantizationSpec(**fields), is_weight)
    for x in tensors:
        quantizer(x)
    return quantizer


def everything(schedule=None, **fields):
    spec, weight = QuantizationSpec(**fields), QuantizationSpec(**fields, granularity=PerChannelGranularity())
    return ModuleQuantizerConfig({"*": spec}, {"*": spec}, {"weight": weight}, schedule)


@each_granularity
@pytest.mark.parametrize("percentile", [90, 99.99, 100])
def test_percentiles_are_torchs_of_the_finite_values(granularity, percentile):
    w = torch.randn(6, 100)
    w[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    fields = {"granularity": granularity, "range_calculator_cls": "percentile", "percentile": percentile}
    ends = observed(is_weight=True, **fields).qparams_calculator.range_calculator.generate_min_max(w)
    shares = torch.tensor([1 - percentile / 100, percentile / 100]).double()
    expected = [group[group.isfinite()].double().quantile(shares) for group in GRANULARITIES[granularity](w)]
    torch.testing.assert_close(torch.stack(ends).flatten(1).T, torch.stack(expected).float())


@each_granularity
@pytest.mark.parametrize("qscheme", ["symmetric", "asymmetric"])
def test_mse_beats_the_extremes_in_every_group_and_nears_the_best_share_of_them(granularity, qscheme):
    w, fields = torch.randn(6, 100), {"dtype": "int2", "qscheme": qscheme, "granularity": granularity}

    def errors(seen, **more):
        quantizer = observed(seen, is_weight=True, **fields, **more)
        quantizer.disable_observer()
        return torch.stack([group.sum() for group in GRANULARITIES[granularity]((quantizer(w) - w).square())])

    found = errors(w, range_calculator_cls="mse")
    best = torch.stack([errors(w * share) for share in torch.linspace(0.2, 1, 41)]).amin(0)
    assert (found <= errors(w) * 1.0001).all()
    assert found.sum() < 1.05 * best.sum() < errors(w).sum()


@pytest.mark.parametrize("is_weight", [True, False], ids=["tensor", "histogram"])
def test_mse_comes_near_an_exhaustive_search(is_weight):
    x = torch.randn(50_000)
    best = min(
        (qk.fake_quant(x, scale, None, -8, 7) - x).square().sum() for scale in torch.arange(0.2, 0.6, 0.005)
    )
    found = observed(is_weight=is_weight, dtype="int4", range_calculator_cls="mse")
    assert (found(x) - x).square().sum() < 1.02 * best


def test_a_histogram_gives_the_percentile_of_all_batches_together():
    batches = [torch.randn(20_000) * 3 + 1 for _ in range(10)]
    batches[0][:50] = 1e4  # a percentile of this batch alone would be among them
    batches[1][:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    quantizer = observed(*batches, range_calculator_cls="percentile", percentile=99.9)
    expected = torch.cat(batches).nanquantile(torch.tensor([0.001, 0.999]))
    torch.testing.assert_close(
        torch.stack([quantizer.min_val, quantizer.max_val]), expected, rtol=0.02, atol=0
    )


def test_a_histogram_forgets():
    quantizer = observed(
        torch.full((4,), 100.0), *[torch.ones(4)] * 300, range_calculator_cls="percentile", percentile=99.9
    )
    assert quantizer.max_val < 1.05


@clipping
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("is_weight", [True, False])
def test_odd_tensors(ranges, dtype, is_weight):
    for x in (
        torch.zeros(3),
        torch.tensor(2.0),
        torch.full((3,), torch.nan),
        torch.ones(0),
        torch.ones(4, 4).T[1:],
    ):
        y = observed(is_weight=is_weight, range_calculator_cls=ranges)(x.to(dtype))
        torch.testing.assert_close(y, x.to(dtype), rtol=0.02, atol=0, equal_nan=True)


@clipping
@both_modes
def test_calibration_forgets_the_example_and_resumes_exactly(mode, ranges):
    config, shape = everything(range_calculator_cls=ranges), (2, 4)
    states = []
    for example in (0, 50):
        quantizer, prepared = prepare(cnn(), mode, config, batch(example, shape))
        with quantizer.calibration_mode(reset=True):
            prepared(batch(1, shape))
            if states:
                prepared.load_state_dict(states[0])
            states.append(snapshot(prepared))
            prepared(batch(2, shape))
        states.append(snapshot(prepared))
    assert_same(states[:2], states[2:])
    y, step = prepared.eval()(x := batch(1, shape)), quantizer.quantizers()["4.output"].scale.item()
    torch.testing.assert_close(quantizer.finalize()(x), y, rtol=0, atol=2.01 * step)


def test_a_reset_leaves_what_calibration_does_not_reach():
    quantizer, prepared = prepare(mlp(), config=everything(range_calculator_cls="percentile"))
    before = snapshot(prepared[2])
    with quantizer.calibration_mode(reset=True):
        prepared[0](batch(0) / 100)
    assert_same(snapshot(prepared[2]), before)
    assert quantizer.quantizers()["0.input"].max_val < 0.1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"percentile": 99}, 'needs range_calculator_cls="percentile"'),
        ({"range_calculator_cls": "percentile", "percentile": 0.999}, "greater than 50"),
        ({"qparam_calculator_cls": "histogram"}, 'from "percentile" or "mse"'),
        ({"qparam_calculator_cls": "learned", "dtype": "float8_e5m2"}, "a learned scale needs"),
        ({"qparam_calculator_cls": "learned", "granularity": "per_token"}, "belong to one batch"),
        ({"range_calculator_cls": "mse", "dtype": "float8_e5m2"}, "no range but minmax"),
    ],
)
def test_what_means_nothing_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        observed(**fields)


# Learned scales.


@each_granularity
def test_a_step_of_sgd_moves_a_learned_scale_as_lsq_does(granularity):
    w, grad = torch.randn(6, 100), torch.randn(6, 100)
    quantizer = observed(
        w / 2, is_weight=True, dtype="int4", granularity=granularity, qparam_calculator_cls="learned"
    )
    quantizer.disable_observer()
    scale = quantizer.scale.clone().requires_grad_()
    axis, blocks = quantizer.layout(2)
    expected = qk.fake_quant(w, scale, None, -8, 7, axis=axis, block_size=blocks, divide=True)
    assert_same(y := quantizer(w), expected)
    torch.autograd.backward([y, expected], [grad, grad])
    torch.optim.SGD(quantizer.parameters(), lr=1e-3).step()
    stepped = scale - 1e-3 * scale.grad / (w.numel() // scale.numel() * 7) ** 0.5
    torch.testing.assert_close(quantizer.calculate_qparams()[0], stepped.detach(), rtol=1e-5, atol=0)
    assert not torch.allclose(stepped, scale, rtol=1e-4, atol=0)


@both_modes
def test_learned_scales_take_over_from_the_observer_and_are_deployed(mode):
    config, x = (
        everything(QATSchedule(enable_fake_quant=2), qparam_calculator_cls="learned"),
        batch(0, (2, 4)),
    )
    quantizer, prepared = prepare(cnn(), mode, config, x, quantize_bias=True)
    optimizer, each = torch.optim.Adam(prepared.parameters()), quantizer.quantizers()["4.weight"]
    with quantizer.training_mode():
        for step in range(6):
            assert bool(each.observer_enabled) == (step < 2) and bool(each.growth.any()) == (step > 2)
            train_step(prepared, optimizer, x)
            quantizer.step()
    saved, final = snapshot(prepared), quantizer.finalize()  # before any call has seen the last step
    torch.testing.assert_close(final(x), y := prepared.eval()(x), rtol=0, atol=1e-6)
    assert "float" not in quantizer.compare(x).layers.popitem()[1].op

    _, resumed = prepare(cnn(), mode, config, x * 2, quantize_bias=True)
    resumed.load_state_dict(saved)
    assert_same(resumed.eval()(x), y)


def test_learning_finds_a_better_scale_than_the_extremes():
    x = torch.randn(4096) ** 3
    quantizer = observed(x, dtype="int4", qparam_calculator_cls="learned")
    quantizer.disable_observer()
    before, optimizer = (quantizer(x) - x).square().mean(), torch.optim.Adam(quantizer.parameters(), lr=0.3)
    for _ in range(100):
        train_step(lambda x: quantizer(x) - x, optimizer, x)
    assert (quantizer(x) - x).square().mean() < 0.85 * before


def test_an_optimizer_that_lacks_the_learned_scales_is_named():
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    quantizer, prepared = prepare(model, config=everything(qparam_calculator_cls="learned"))
    with pytest.warns(UserWarning, match=r"have not moved: 0\.input"), quantizer.training_mode():
        train_step(prepared, optimizer, batch(0))


@pytest.mark.parametrize(
    "fields",
    [
        {"range_calculator_cls": "percentile"},
        {"range_calculator_cls": "mse"},
        {"qparam_calculator_cls": "learned"},
    ],
    ids=["percentile", "mse", "learned"],
)
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda model: lambda x: checkpoint(model, x, use_reentrant=False), id="checkpointed"),
        pytest.param(
            lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
            id="compiled",
            marks=pytest.mark.integration,
        ),
    ],
)
def test_training_is_the_same_however_it_runs(fields, wrap):
    states = []
    for each in (lambda model: model, wrap):
        config = everything(**fields).model_copy(update={"op_output_spec": None})
        quantizer, prepared = prepare(nn.Sequential(mlp()[0]), config=config)
        optimizer, run = torch.optim.SGD(prepared.parameters(), lr=0.01), each(prepared)
        with quantizer.training_mode():
            for number in range(2):
                train_step(run, optimizer, batch(number))
        states.append(snapshot(prepared))
    assert_same(*states)
