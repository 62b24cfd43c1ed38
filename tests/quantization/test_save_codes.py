"""Saving codes holds less memory, and changes no bit of any output or gradient."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from quantizer_support import Function, both_modes, prepare, scheduled
from saving_support import Kernels, assert_same_either_way, images, network, once, results_of
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import qk
from allocator import memory_of
from networks import BasicBlock, MobileNetV2, ResNet18, conv_unit
from qk._training import flags
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, QuantizerConfig
from qk.quantization.spec import PerBlockGranularity, PerTokenGranularity
from support import assert_same_bits

PER_TENSOR_WEIGHTS = ModuleQuantizerConfig(op_state_spec={"weight": QuantizationSpec()})
INT4_AND_TOKENS = ModuleQuantizerConfig(
    op_state_spec={"weight": QuantizationSpec(dtype="int4", granularity=PerBlockGranularity(block_size=32))},
    op_input_spec={"*": QuantizationSpec(granularity=PerTokenGranularity())},
    op_output_spec=None,
)
INPUTS_ONLY = ModuleQuantizerConfig(op_output_spec=None)


class Attention(nn.Module):
    """Three layers read one tensor, and so does the shortcut."""

    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return torch.addcmul(self.q(x), self.k(x).sin(), self.v(x).cos()).lerp(x, 0.5)


def saved_by(function):
    """What hooks around the call are given to keep."""
    saved = {}
    with saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        function()
    return list(saved.values())


# The same bits.


@both_modes
def test_on_every_back_end(backend, mode):
    assert_same_either_way(mode, make=lambda: network()[:2])


@both_modes
@pytest.mark.parametrize(
    "config",
    [None, scheduled(freeze_batch_norm=0), PER_TENSOR_WEIGHTS, scheduled(enable_fake_quant=5)],
    ids=["default", "frozen", "per-tensor weights", "fake-quant off"],
)
@pytest.mark.filterwarnings("ignore:freeze_batch_norm has no effect")
def test_a_model_that_runs_twice_while_its_ranges_move(mode, config):
    assert_same_either_way(mode, lambda model, x: once(model, x) + once(model, 9 * x), config)


@both_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(mode, dtype):
    assert_same_either_way(mode, x=images().to(dtype))


@both_modes
def test_nan_reaches_the_same_gradients(mode):
    x = torch.randn(6, 64)
    x[1, 3] = torch.nan
    _, _, of_weight, *_ = assert_same_either_way(
        mode, lambda model, x: model(x).sum(), INPUTS_ONLY, lambda: nn.Sequential(Attention().q), x
    )
    assert of_weight.isnan().nonzero()[:, 1].tolist() == [3] * 64


@both_modes
def test_a_flag_that_changes_before_the_backward_pass(mode):
    def run(model, x):
        loss = once(model, x)
        for module in model.modules():
            if hasattr(module, "fake_quant_enabled"):
                module.fake_quant_enabled.data.zero_()
        return loss + once(model, x)

    assert_same_either_way(mode, run)


@both_modes
@pytest.mark.parametrize(
    "context", [partial(torch.autocast, "cpu"), save_on_cpu], ids=["autocast", "save_on_cpu"]
)
def test_inside(mode, context):
    def run(model, x):
        with context():
            loss = once(model, x)
        loss.backward(retain_graph=True)
        return loss

    assert_same_either_way(mode, run)


@both_modes
def test_an_offloader_that_forgets_strides_and_unpacks_each_tensor_once(mode):
    def offloaded(model, x):
        with saved_tensors_hooks(lambda t: [t.clone(memory_format=torch.contiguous_format)], list.pop):
            return model(x).sum()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)).to(memory_format=torch.channels_last)
    x, results = images().to(memory_format=torch.channels_last), []
    for run in (offloaded, lambda model, x: model(x).sum()):
        quantizer, prepared = prepare(copy.deepcopy(model), mode, None, x)
        with quantizer.training_mode():
            results.append(results_of(prepared, run, x))
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint(mode, reentrant):
    plain = assert_same_either_way(mode)
    checkpointed = assert_same_either_way(
        mode, lambda model, x: checkpoint(once, model, x, use_reentrant=reentrant)
    )
    parameters = len([*network().parameters()])
    for ours, theirs in zip(checkpointed[: 2 + parameters], plain, strict=False):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_around_a_checkpoint(reentrant):
    def forward(self, x):
        return self.b(checkpoint(self.a, self.b(x), use_reentrant=reentrant))

    assert_same_either_way(
        "eager", make=lambda: Function(forward, a=Attention(), b=Attention()), x=torch.randn(6, 64)
    )


@both_modes
def test_second_derivatives_and_a_graph_that_is_kept(mode):
    def run(model, x):
        (slope,) = torch.autograd.grad(loss := once(model, x), x, create_graph=True)
        return loss + slope.square().sum()

    assert_same_either_way(mode, run)


@both_modes
@pytest.mark.parametrize(
    "backend_name", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.integration)]
)
def test_compiled(mode, backend_name):
    def run(model, x):
        torch.compiler.reset()
        return once(torch.compile(model, backend=backend_name, fullgraph=True), x)

    assert_same_either_way(mode, run, make=lambda: network()[:2])


@both_modes
def test_compiled_code_rounds_a_weight_again(mode):
    torch.compiler.reset()
    x = torch.randn(2, 256, requires_grad=True)
    quantizer, prepared = prepare(nn.Sequential(Attention(256).q), mode, None, x.detach())
    run = partial(once, torch.compile(prepared, backend="aot_eager", fullgraph=True), x)
    with quantizer.training_mode():
        run().backward()
        assert memory_of(run).held < prepared[0].weight.nbytes / 10
        with torch.profiler.profile() as profile:
            run()
    kernels = ("qk::observe", "qk::_observe_fake_quant", "qk::_fake_quant_with_mask")
    assert [event.name for event in profile.events() if event.name in kernels] == [kernels[1]] * 3


def test_compiled_code_folds_a_weight_again():
    torch.compiler.reset()
    x = torch.randn(2, 256, 1, 1, requires_grad=True)
    quantizer, prepared = prepare(conv_unit(256, 256), "graph", None, x.detach())
    run = partial(once, torch.compile(prepared, backend="aot_eager", fullgraph=True), x)
    with quantizer.training_mode():
        run().backward()
        assert memory_of(run).held < prepared[0].weight.nbytes / 5


def test_a_compiled_part():
    def compile_part(quantizer, model):
        torch.compiler.reset()
        model[1].compile(backend="aot_eager")

    make = lambda: nn.Sequential(Attention(), Attention(), Attention())  # noqa: E731
    assert_same_either_way("eager", config=INPUTS_ONLY, make=make, x=torch.randn(6, 64), before=compile_part)


def test_a_result_that_is_written_to_is_saved_as_it_is():
    def forward(self, x):
        return self.layer(x).clamp_(min=-0.33).sin()

    assert_same_either_way("eager", make=lambda: Function(forward, layer=Attention().q), x=torch.randn(6, 64))


def test_the_models_own_autograd_meets_no_hooks():
    class Accumulating(torch.autograd.Function):
        """As Megatron's layers do, it reaches a buffer through the parameter that it saved."""

        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x + weight

        @staticmethod
        def backward(ctx, grad):
            return grad, ctx.saved_tensors[0].main_grad

    def forward(self, x):
        self.shift.main_grad = torch.func.grad(lambda t: t.sin().sum())(torch.ones(64))
        return Accumulating.apply(self.layer(x), self.shift)

    make = lambda: Function(forward, layer=Attention().q, shift=torch.ones(64))  # noqa: E731
    assert_same_either_way("eager", make=make, x=torch.randn(6, 64))


def test_a_nested_view_of_a_result():
    def forward(self, x):
        return torch.nested.nested_tensor_from_jagged(self.layer(x), torch.tensor([0, 2, 6])).sin().values()

    assert_same_either_way("eager", make=lambda: Function(forward, layer=Attention().q), x=torch.randn(6, 64))


def test_a_long_chain_of_concatenations():
    def forward(self, x):
        y = first = self.a(x)
        for _ in range(8):
            y = torch.cat([y, first], 1)
        return self.b(y)

    x = torch.randn(6, 8)
    quantizer, prepared = prepare(Function(forward, a=nn.Linear(8, 8), b=nn.Linear(72, 2)), "graph", None, x)
    with quantizer.training_mode():
        loss = once(prepared, x)
    with Kernels() as kernels:
        loss.backward()
    assert kernels.names.count("cat") < 4


@both_modes
def test_a_lossy_hook_never_rounds_a_weight_or_a_scale(mode):
    def lossy(model, x):
        with saved_tensors_hooks(lambda t: t.bfloat16().float() if t.is_floating_point() else t, lambda t: t):
            return model(x).sum()

    make, x = lambda: nn.Sequential(Attention().q, Attention().k), torch.randn(6, 64)
    results = []
    for run in (lossy, lambda model, x: model(x).sum()):
        quantizer, prepared = prepare(make(), mode, None, x)
        with quantizer.training_mode():
            results.append(results_of(prepared, run, x))
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


# Writes that float training refuses.


@both_modes
@pytest.mark.parametrize("config", [None, scheduled(freeze_batch_norm=0), PER_TENSOR_WEIGHTS])
@pytest.mark.parametrize("name", ["2.conv1.weight", "8.weight"])
@pytest.mark.filterwarnings("ignore:freeze_batch_norm has no effect")
@pytest.mark.parametrize("context", [nullcontext, save_on_cpu])
def test_a_weight_changed_in_place_raises(mode, config, name, context):
    quantizer, prepared = prepare(network(), mode, config, images())
    with quantizer.training_mode(), context():
        loss = once(prepared, images())
    with torch.no_grad():
        prepared.get_parameter(name).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_any_other_saved_tensor_is_still_checked():
    with qk.save_codes():
        y = torch.ones(3, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


# What is saved.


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


# The switch.


@both_modes
def test_it_can_be_turned_off_and_copies_keep_the_choice(mode):
    for save_codes in (True, False):
        quantizer, prepared = prepare(network(), mode, None, images(), save_codes=save_codes)
        with quantizer.training_mode():
            for model in (prepared, copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))):
                assert any(t.dtype == torch.uint8 for t in saved_by(partial(model, images()))) == save_codes


def test_a_config_file_keeps_the_choice():
    assert "save_codes" not in QuantizerConfig().to_yaml()
    assert not QuantizerConfig.from_dict(QuantizerConfig(save_codes=False).to_dict()).save_codes


def test_an_accelerated_model():
    torch.manual_seed(0)
    model = nn.Sequential(conv_unit(3, 8, 3), BasicBlock(8, 8), nn.Flatten(), nn.Linear(512, 4))
    model = qk.accelerate(prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (images(),)))

    def saving(model, x):
        with qk.save_codes():
            return once(model, x)

    results = (results_of(copy.deepcopy(model), run, images()) for run in (once, saving))
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)
    assert (
        memory_of(partial(saving, model, images())).held
        < 0.85 * memory_of(partial(once, model, images())).held
    )


def test_a_gpus_flags_are_read_together_and_only_after_a_write():
    first, second = torch.ones(1, dtype=torch.uint8), torch.ones(1, dtype=torch.int64)
    assert [flags.read_remembering(flag) for flag in (first, second)] == [True, True]
    first[0], second[0] = 0, 0
    with Kernels() as kernels:
        assert [flags.read_remembering(flag) for flag in (first, second, first)] == [False] * 3
    assert kernels.names.count("cat") == 1
