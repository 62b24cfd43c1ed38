"""Side by side with torch.ao.quantization.FakeQuantize on the CPU."""

import copy
import inspect

import pytest
import torch
import torch.ao.quantization as tq
from dropin_support import INT8, assert_same_state, output_and_gradient

import qk
from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:Please use quant_min")

OBSERVERS = [
    "MinMaxObserver",
    "MovingAverageMinMaxObserver",
    "PerChannelMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
]
RANGES = {
    "quint8": {"dtype": torch.quint8},
    "qint8": {"dtype": torch.qint8},
    "reduced": {"dtype": torch.qint8, "reduce_range": True},
    "custom-reduced": {"dtype": torch.qint8, "quant_min": -127, "quant_max": 127, "reduce_range": True},
    "4-bit": {"dtype": torch.int8, "quant_min": -8, "quant_max": 7},
    "unsigned-custom": {"dtype": torch.uint8, "quant_min": 0, "quant_max": 100},
    "int16": {"dtype": torch.int16, "eps": 2**-12},
    "uint16": {"dtype": torch.uint16},
    "quint4x2": {"dtype": torch.quint4x2},
    "20-bit": {"dtype": torch.qint32, "quant_min": -(2**19), "quant_max": 2**19 - 1},
}
# (observer, fake-quant) at each step
TOGGLES = [(1, 1), (1, 1), (1, 0), (1, 1), (0, 1), (0, 0), (1, 1), (1, 1), (0, 1), (1, 1)]


def settings_for(observer, scheme, **settings):
    per_channel = "PerChannel" in observer
    settings["qscheme"] = getattr(torch, f"per_{'channel' if per_channel else 'tensor'}_{scheme}")
    if per_channel:
        settings.setdefault("ch_axis", 1)
    if "Moving" in observer:
        settings["averaging_constant"] = 0.3
    return settings


def torchs(observer, settings, cls=tq.FakeQuantize):
    with torch.device("cpu"):
        return cls(getattr(tq, observer), **settings)


def batch():
    return torch.randn(2, 5, 19, device="cpu") * 10 ** (4 * torch.rand(5, 1, device="cpu") - 3) + 0.001


def run_together(ours, theirs, toggles=TOGGLES):
    for observing, quantizing in toggles:
        for module in (ours, theirs):
            module.enable_observer(observing)
            module.enable_fake_quant(quantizing)
        x = batch()
        actual = output_and_gradient(ours, x.to(ours.scale.device))
        with torch.device("cpu"):
            expected = (*output_and_gradient(theirs, x), *theirs.calculate_qparams())
        for a, e in zip((*actual, *ours.calculate_qparams()), expected, strict=True):
            assert a.dtype == e.dtype
            assert torch.equal(a.cpu(), e)
        assert_same_state(ours, theirs)


@pytest.mark.parametrize("scheme", ["affine", "symmetric"])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_every_back_end_equals_torch(backend, observer, scheme):
    settings = settings_for(observer, scheme, **INT8)
    run_together(qk.FakeQuantize(getattr(qk, observer), **settings), torchs(observer, settings), TOGGLES[1:7])


@pytest.mark.parametrize("limits", RANGES)
@pytest.mark.parametrize("scheme", ["affine", "symmetric"])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_every_range_equals_torch(observer, scheme, limits):
    settings = settings_for(observer, scheme, **RANGES[limits])
    ours, theirs = qk.FakeQuantize(getattr(qk, observer), **settings), torchs(observer, settings)
    for name in ("quant_min", "quant_max", "dtype", "qscheme", "ch_axis", "is_per_channel", "is_dynamic"):
        assert getattr(ours, name) == getattr(theirs, name)
    run_together(ours, theirs)


@pytest.mark.parametrize("observer", OBSERVERS)
def test_many_steps_with_unsigned_reduced_range(observer):
    settings = settings_for(observer, "affine", quant_min=0, quant_max=255, reduce_range=True)
    ours = qk.FusedMovingAvgObsFakeQuantize(getattr(qk, observer), **settings)
    run_together(ours, torchs(observer, settings), TOGGLES * 10)


@pytest.mark.parametrize("axis", [0, 2, -1, -2])
def test_any_channel_axis(axis):
    settings = settings_for(OBSERVERS[3], "affine", ch_axis=axis)
    ours = qk.FakeQuantize(qk.MovingAveragePerChannelMinMaxObserver, **settings)
    run_together(ours, torchs(OBSERVERS[3], {**settings, "ch_axis": axis % 3}))


@pytest.mark.parametrize("observer", OBSERVERS)
def test_torchs_observers_run_in_our_kernels(observer, monkeypatch):
    settings = settings_for(observer, "symmetric", **INT8)
    ours = qk.FakeQuantize(getattr(tq, observer), **settings)
    monkeypatch.setattr(ours.activation_post_process, "forward", None)
    run_together(ours, torchs(observer, settings))


class Halved(tq.PerChannelMinMaxObserver):
    def forward(self, x):
        return super().forward(x / 2)


@pytest.mark.parametrize(
    "observer",
    [
        pytest.param(tq.HistogramObserver.with_args(bins=16), marks=pytest.mark.integration),
        Halved.with_args(ch_axis=1),
    ],
)
def test_any_other_observer_runs_as_it_is(observer):
    run_together(qk.FakeQuantize(observer), tq.FakeQuantize(observer), TOGGLES[:7])


def test_settings_changed_in_training_take_effect():
    ours, theirs = qk.FakeQuantize(), tq.FakeQuantize()
    run_together(ours, theirs, TOGGLES[:2])
    for module in (ours, theirs):
        module.activation_post_process.averaging_constant = 0.9
        module.activation_post_process.quant_max = 15
        module.activation_post_process.eps.fill_(0.5)
    run_together(ours, theirs, TOGGLES[:2])
    for module in (ours, theirs):
        module.activation_post_process = Halved(qscheme=torch.per_channel_affine, ch_axis=1)
        module.is_per_channel, module.ch_axis = True, 1
    run_together(ours, theirs, TOGGLES[:2])


@pytest.mark.parametrize("observer", OBSERVERS)
def test_observers_alone_equal_torchs(backend, observer):
    settings = settings_for(observer, "affine")
    ours = getattr(qk, observer)(**settings)
    with torch.device("cpu"):
        theirs = getattr(tq, observer)(**settings)
    for x in (batch(), batch().bfloat16(), (batch() * 100).long()):
        on_device = x.to(ours.eps.device)
        assert ours(on_device) is on_device
        with torch.device("cpu"):
            theirs(x)
            expected = theirs.calculate_qparams()
        assert_same_state(ours, theirs)
        for a, e in zip(ours.calculate_qparams(), expected, strict=True):
            assert_same_bits(a, e)
    ours.reset_min_max_vals()
    with pytest.warns(UserWarning, match="no finite value"):
        assert (ours.calculate_qparams()[0] == 1).all()


@pytest.mark.parametrize("name", [*OBSERVERS, "FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
def test_signatures_and_fresh_state_are_torchs(name):
    def leading(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [
            (p.name, getattr(p.default, "__name__", p.default))
            for p in parameters
            if p.kind == p.POSITIONAL_OR_KEYWORD
        ]

    ours, theirs = getattr(qk, name), getattr(tq, name)
    assert leading(ours)[: len(leading(theirs))] == leading(theirs)
    assert {key for key in vars(theirs()) if not key.startswith("_")} <= vars(ours()).keys()
    assert list(ours().state_dict()) == list(theirs().state_dict())
    for a, e in zip(ours().state_dict().values(), theirs().state_dict().values(), strict=True):
        assert_same_bits(a, e)


@pytest.mark.parametrize("cls", ["FakeQuantize", "FusedMovingAvgObsFakeQuantize"])
@pytest.mark.parametrize("observer", OBSERVERS[1::2])
@pytest.mark.parametrize("steps", [0, 2])
def test_checkpoints_load_both_ways(cls, observer, steps):
    settings = settings_for(observer, "affine", **INT8)
    if "ch_axis" in settings and cls != "FakeQuantize":
        settings["ch_axis"] = 0  # the only one that torch's fused module takes
    for saver, loader in ((qk, tq), (tq, qk)):
        saved = getattr(saver, cls)(getattr(saver, observer), eps=0.01, **settings)
        loaded = getattr(loader, cls)(getattr(loader, observer), **settings)
        for _ in range(steps):
            saved(batch())
        saved.disable_observer()
        loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
        assert_same_state(loaded, saved)
        if steps and cls == "FakeQuantize":
            run_together(*((saved, loaded) if saver is qk else (loaded, saved)), TOGGLES[:2])


def test_second_derivatives_equal_torchs():
    def penalty(module):
        def function(x):
            (gradient,) = torch.autograd.grad((module(x) * x).sum(), x, create_graph=True)
            return gradient * gradient

        module(torch.tensor([-1.0, 1.0]))
        return function

    x = torch.randn(40)
    ours, theirs = (output_and_gradient(penalty(library.FakeQuantize()), x) for library in (qk, tq))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
