"""Saving, loading and copying; and bad input, which gets a clear error and changes nothing."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.ao.quantization as tq
from dropin_support import INT8, MODULES, PER_CHANNEL, assert_same_state, assert_same_step, state_of
from torch import nn

import qk
from support import assert_same_bits

each_module = pytest.mark.parametrize("cls", MODULES)


def trained(cls=qk.FakeQuantize, channels=3, **settings):
    module = cls(**(settings or PER_CHANNEL))
    module(torch.randn(channels, 8))
    return module


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@each_module
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_trains_alike_and_apart(cls, duplicate):
    module = trained(cls)
    twin, before = duplicate(module), state_of(module)
    twin(torch.randn(3, 8))
    assert_same_state(module, before)
    assert_same_step(duplicate(module), module, torch.randn(3, 8))


@each_module
@pytest.mark.parametrize("target", ["fresh", "num_channels", "run", "run in inference mode", "assigned"])
def test_three_channels_load(backend, cls, target):
    saved, loaded = trained(cls), cls(**PER_CHANNEL, num_channels=3 if target == "num_channels" else None)
    if target.startswith("run"):
        with torch.inference_mode(target != "run"):
            loaded(torch.randn(3, 8))
    loaded.load_state_dict(state_of(saved), assign=target == "assigned")
    assert_same_state(loaded, saved)
    assert_same_step(loaded, saved, torch.randn(3, 8))
    assert_same_state(loaded, saved)


@each_module
def test_training_goes_on_after_a_first_run_in_inference_mode(backend, cls):
    module, plain, x = cls(**PER_CHANNEL), cls(**PER_CHANNEL), torch.randn(3, 8)
    with torch.inference_mode():
        module(x)
    plain(x)
    assert_same_step(module, plain, torch.randn(3, 8))
    module.activation_post_process.reset_min_max_vals()


def test_a_module_built_on_the_meta_device_loads():
    saved = trained()
    for assign in (True, False):
        loaded = qk.FakeQuantize(**PER_CHANNEL, factory_kwargs={"device": "meta"})
        assert all(buffer.is_meta for buffer in loaded.buffers())
        (loaded if assign else loaded.to_empty(device="cpu")).load_state_dict(state_of(saved), assign=assign)
        assert_same_state(loaded, saved)


def test_a_checkpoint_from_before_the_first_input_resets_but_keeps_the_channel_count():
    module = trained()
    module.load_state_dict(qk.FakeQuantize(**PER_CHANNEL).state_dict())
    assert_same_state(module, qk.FakeQuantize(**PER_CHANNEL, num_channels=3))


def test_loading_writes_in_place_and_takes_other_precisions():
    module, saved = trained(), state_of(trained())
    addresses = [buffer.data_ptr() for buffer in module.buffers()]
    wide = {
        key: value.double() if value.is_floating_point() else value.long() for key, value in saved.items()
    }
    module.load_state_dict(wide)
    assert addresses == [buffer.data_ptr() for buffer in module.buffers()]
    assert_same_state(module, saved)


MIN, MAX, EPS = (f"activation_post_process.{name}" for name in ("min_val", "max_val", "eps"))
DAMAGE = [
    ({"scale": torch.tensor([1, math.nan, 1])}, "scale holds nan, but must be finite and positive"),
    ({"scale": torch.tensor([1.0, -2, 1])}, "scale holds -2.0"),
    ({"scale": torch.tensor([1.0, 1, 0])}, "scale holds 0.0"),
    ({"scale": torch.ones(3, dtype=torch.int32)}, "scale has dtype torch.int32"),
    ({"scale": [1.0, 1.0, 1.0]}, "scale is of type list"),
    ({"scale": torch.ones(4)}, r"scale and zero_point have shapes \[4\] and \[3\]"),
    ({"scale": None}, "only one of scale and zero_point"),
    ({"zero_point": torch.zeros(3)}, "zero_point has dtype torch.float32"),
    ({"zero_point": torch.tensor([0, 200, 0])}, r"zero_point holds 200, but must be in \[-128, 127\]"),
    ({"zero_point": torch.tensor([0, 2**32, 0])}, "do not fit torch.int32"),
    ({"observer_enabled": torch.tensor([2])}, "must be 0 or 1"),
    ({"fake_quant_enabled": torch.tensor([1, 1])}, "must have one element"),
    ({MIN: torch.tensor([-1, math.nan, -1])}, "min_val holds nan"),
    ({MAX: torch.tensor([1, math.inf, 1])}, "max_val holds inf"),
    ({MIN: torch.full((3,), 99.0)}, "at most max_val"),
    ({MAX: torch.ones(2)}, "min_val and max_val have shapes"),
    ({MAX: None}, "only one of min_val and max_val"),
    ({MIN: -torch.ones(4), MAX: torch.ones(4)}, "channel counts differ"),
    ({EPS: torch.tensor([-1.0])}, "eps holds -1.0"),
    (
        {
            MIN: -torch.ones(3, 1),
            MAX: torch.ones(3, 1),
            "scale": torch.ones(3, 1),
            "zero_point": torch.zeros(3, 1).int(),
        },
        r"has shape \[3, 1\]",
    ),
]


@pytest.mark.parametrize("observer", [qk.PerChannelMinMaxObserver, tq.PerChannelMinMaxObserver])
@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(observer, damage, message):
    saved = {
        f"0.{key}": value for key, value in {**state_of(trained()), **damage}.items() if value is not None
    }
    settings = {**PER_CHANNEL, "observer": observer}
    for module in (qk.FakeQuantize(**settings), trained(**settings)):
        before = state_of(module)
        with pytest.raises(RuntimeError, match=f"state of '0': .*{message}"):
            nn.Sequential(module).load_state_dict(saved)
        assert_same_state(module, before)


@each_module
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"channels": 3}, {"channels": 4}), ({"channels": 3}, {"channels": 1}), (INT8, {}), ({}, INT8)],
    ids=["3 and 4", "3 and 1", "per tensor", "per channel"],
)
def test_a_checkpoint_with_other_channels_changes_nothing(cls, ours, theirs):
    module = trained(cls, **ours)
    before = state_of(module)
    with pytest.raises(RuntimeError, match=r"cannot load .* has shape"):
        module.load_state_dict(trained(cls, **theirs).state_dict())
    assert_same_state(module, before)


def test_an_observer_alone_checks_its_checkpoint():
    observer = qk.PerChannelMinMaxObserver(num_channels=2)
    with pytest.raises(RuntimeError, match="channel counts differ"):
        observer.load_state_dict(qk.PerChannelMinMaxObserver(num_channels=3).state_dict())
    assert observer.min_val.shape == (2,)


@each_module
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(4, 8), r"holds state for 3 channels, but x, of shape \[4, 8\], has 4 channels"),
        (torch.ones(1, 8), "has 1 channel"),
        (torch.ones(()), r"channel axis is 0, but x has shape \[\]"),
        (torch.ones(3, 8, dtype=torch.int64), "x has dtype torch.int64, but must be"),
        (torch.ones(3, 8, dtype=torch.complex64), "x has dtype torch.complex64"),
        (torch.ones(3, 8).to(torch.float8_e5m2), "float8_e5m2"),
        ([1.0], "x is of type list"),
    ],
)
def test_bad_input_changes_nothing(cls, x, message):
    fresh = [] if "channel" in message else [cls(**PER_CHANNEL)]
    for module in (trained(cls), cls(**PER_CHANNEL, num_channels=3), *fresh):
        before = state_of(module)
        with pytest.raises(RuntimeError, match=message):
            module(x)
        assert_same_state(module, before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_min": 5, "quant_max": 1}, "must enclose 0"),
        ({"quant_min": 0, "quant_max": 256}, r"lie in \[0, 255\]"),
        ({"observer": tq.MinMaxObserver, "quant_min": -1, "quant_max": 5}, r"lie in \[0, 255\]"),
        ({"quant_min": 0, "quant_max": 1, "reduce_range": True}, "both come to 0"),
        ({"quant_min": 0.0, "quant_max": 7.5}, "must be ints"),
        ({"dtype": torch.float8_e4m3fn}, "dtype is torch.float8_e4m3fn"),
        ({"dtype": torch.qint32}, r"within ±2\^23"),
        ({"qscheme": torch.per_channel_affine}, "needs a PerChannel observer"),
        ({**PER_CHANNEL, "qscheme": torch.per_channel_affine_float_qparams}, "zero points are integers"),
        ({**PER_CHANNEL, "ch_axis": 1.0}, "ch_axis is 1.0"),
        ({**PER_CHANNEL, "num_channels": 0}, "num_channels is 0"),
        ({"num_channels": 3}, "qscheme is per tensor"),
        ({"qscheme": torch.per_tensor_symmetric, "reduce_range": True}, "zero point 128, which is outside"),
        ({"averaging_constant": 1.5}, r"averaging_constant is 1.5"),
        ({"is_dynamic": True}, "averaging_constant of 1"),
        ({"is_dynamic": True, "observer": qk.MinMaxObserver}, "needs a per-tensor moving average"),
        ({"eps": 0}, "eps is 0"),
        ({"observer": qk.MinMaxObserver()}, "observer is an instance"),
        ({"observer": tq.PlaceholderObserver}, "has no quant_min"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        qk.FakeQuantize(**settings)


@pytest.mark.parametrize("settings", [{"quant_max": 15}, {"dtype": torch.int16, "reduce_range": True}])
@pytest.mark.filterwarnings("ignore:Please use quant_min")
def test_settings_that_torch_ignores_get_a_warning(settings):
    with pytest.warns(UserWarning, match="has no effect"):
        module = qk.FakeQuantize(**settings)
    assert module.quant_max == tq.FakeQuantize(**settings).quant_max


def test_a_parameter_cannot_be_an_observed_scale():
    module = qk.FakeQuantize()
    with pytest.raises(TypeError, match="LearnableFakeQuantize trains it"):
        module.scale = nn.Parameter(torch.ones(1))
    assert module(torch.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("number", [np.array, lambda value: torch.tensor([value])])
def test_an_observers_settings_may_be_set_to_arrays(number):
    plain, module = qk.FakeQuantize(quant_min=0, quant_max=15, averaging_constant=0.5), qk.FakeQuantize()
    module.activation_post_process.quant_max = number(15)
    module.activation_post_process.averaging_constant = number(0.5)
    for x in torch.randn(2, 9):
        assert_same_bits(module(x), plain(x))


def test_a_range_that_rounding_has_crossed_loads():
    crossed = 0
    for _ in range(100):
        module = qk.FakeQuantize(averaging_constant=1)
        module(torch.randn(16) * 100)
        module(torch.randn(()).expand(16))
        crossed += bool(module.activation_post_process.min_val > module.activation_post_process.max_val)
        (loaded := qk.FakeQuantize(averaging_constant=1)).load_state_dict(module.state_dict())
        torch.testing.assert_close(loaded.calculate_qparams(), module.calculate_qparams(), rtol=0, atol=0)
    assert crossed


def test_the_first_tensor_sizes_the_state_in_place():
    """DataParallel's first replica shares the module's tensors, and is thrown away after each call."""
    module = qk.FakeQuantize(qk.PerChannelMinMaxObserver, qscheme=torch.per_channel_affine)
    replica = module._replicate_for_data_parallel()
    replica.activation_post_process = module.activation_post_process._replicate_for_data_parallel()
    replica(x := torch.randn(4, 8))
    assert torch.equal(module.activation_post_process.max_val, x.amax(1))
    assert module.scale.shape == (4,) and torch.equal(module.scale, replica.scale)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("observer", [qk.MinMaxObserver, torch.ao.quantization.MinMaxObserver])
def test_an_argument_that_the_observer_has_no_use_for_is_named(observer):
    with pytest.raises(TypeError, match="averaging_constant"):
        qk.FakeQuantize(observer, averaging_constant=0.1)
