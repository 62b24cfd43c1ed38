"""What a forward pass holds for the backward pass when it saves codes."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from quantizer_support import both_modes, prepare, scheduled
from saving_support import (
    INPUTS_ONLY,
    INT4_AND_TOKENS,
    PER_TENSOR_WEIGHTS,
    Attention,
    Kernels,
    assert_same_either_way,
    images,
    network,
    once,
    saved_by,
)
from torch import nn

import qk
from allocator import memory_of
from networks import MobileNetV2, ResNet18
from qk.quantization import ModuleQuantizerConfig
from support import assert_same_bits


@pytest.mark.parametrize(
    "context", [nullcontext, partial(torch.autocast, "cpu")], ids=["float32", "autocast"]
)
@pytest.mark.parametrize("config", [None, PER_TENSOR_WEIGHTS], ids=["per channel", "per tensor"])
def test_a_frozen_network_saves_no_float_activation_and_no_copy_of_a_weight(config, context):
    config = (config or ModuleQuantizerConfig()).model_copy(
        update={"qat_schedule": scheduled(freeze_batch_norm=0).qat_schedule}
    )
    quantizer, prepared = prepare(network()[:6], "graph", config, images())
    parameters = {p.data_ptr() for p in prepared.parameters()}
    with quantizer.training_mode(), context():
        saved = saved_by(lambda: prepared(images().requires_grad_()))
    floats = [t for t in saved if t.is_floating_point() and t.data_ptr() not in parameters]
    assert max(t.numel() for t in floats) == 16  # one for each channel
    assert any(t.dtype == torch.uint8 and t.numel() == images().numel() for t in saved)


def test_a_pool_lets_go_of_its_float_input():
    model, inputs = nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(2), nn.Conv2d(8, 2, 1)), []
    quantizer, prepared = prepare(model, "graph", None, images())
    quantizer.quantizers()["0.output"].register_forward_hook(lambda _, __, y: inputs.append(weakref.ref(y)))
    with quantizer.training_mode():
        y = prepared(images())
    assert y.requires_grad and [x() for x in inputs] == [None]


def test_a_pool_after_frozen_layers_holds_only_its_result():
    model = nn.Sequential(nn.Conv2d(3, 8, 1).requires_grad_(False), nn.MaxPool2d(4), nn.Conv2d(8, 2, 1))
    quantizer, prepared = prepare(model, "graph", None, images())
    with quantizer.training_mode():
        assert max(t.numel() for t in saved_by(lambda: prepared(images()))) == 4 * 8 * 2 * 2


@pytest.mark.parametrize("config", [INT4_AND_TOKENS, INPUTS_ONLY], ids=["dynamic", "observed"])
def test_readers_share_one_rounding_and_one_copy(config):
    x = torch.randn(100, 64)
    assert_same_either_way("eager", config=config, make=Attention, x=x)
    quantizer, prepared = prepare(Attention(), "eager", config, x)
    with quantizer.training_mode(), Kernels() as kernels:
        saved = saved_by(lambda: prepared(2 * x))
    assert kernels.names.count("_observe_with_codes") == 1
    assert sum(t.dtype == torch.uint8 and t.numel() == x.numel() for t in saved) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda q: q(torch.full((1, 64), 50.0)),
        lambda q: q.disable_fake_quant(),
        lambda q: q.disable_observer(),
    ],
    ids=["another range", "off", "not observing"],
)
def test_a_reader_in_another_state_rounds_for_itself(change):
    def before(quantizer, _):
        change(quantizer.quantizers()["k.input"])

    assert_same_either_way(
        "eager", lambda model, x: once(model, 3 * x), INPUTS_ONLY, Attention, torch.randn(6, 64), before
    )


def test_a_tensor_that_has_changed_is_rounded_afresh():
    first, second = qk.FakeQuantize(), qk.FakeQuantize()
    x = torch.randn(100)
    with qk.save_codes():
        first(x)
        x[1:3] = x[1:3].flip(0)  # with the same range
        y = second(x)
    assert_same_bits(y, qk.FakeQuantize()(x))


@both_modes
@pytest.mark.parametrize("backward", [True, False])
def test_nothing_outlives_its_pass(mode, backward):
    def alive():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    quantizer, prepared = prepare(network(), mode, None, images())
    with quantizer.training_mode():
        once(prepared, images()).backward()
        gc.collect()
        gc.disable()
        try:
            before, loss = alive(), once(prepared, images())
            assert alive() > before + 20
            loss.backward() if backward else (loss := loss.detach())
            assert alive() == before + 1
        finally:
            gc.enable()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("make", "frozen", "most"),
    [(ResNet18, False, 0.75), (ResNet18, True, 0.35), (MobileNetV2, False, 0.55), (MobileNetV2, True, 0.2)],
)
def test_the_memory_of_real_networks(make, frozen, most):
    x, config = torch.randn(16, 3, 96, 96), scheduled(freeze_batch_norm=0) if frozen else None
    plain = memory_of(partial(once, make(), x))
    quantizer, prepared = prepare(make(), "graph", config, x)
    with quantizer.training_mode():
        ours = memory_of(partial(once, prepared, x))
    assert ours.held < most * plain.held
    assert ours.peak < plain.peak
