"""Saving codes changes no bit of any output or gradient, and can be turned off."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from quantizer_support import Function, both_modes, prepare, scheduled
from saving_support import (
    INPUTS_ONLY,
    PER_TENSOR_WEIGHTS,
    Attention,
    Kernels,
    assert_same_either_way,
    images,
    network,
    once,
    results_of,
    saved_by,
)
from torch import nn
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import qk
from allocator import memory_of
from networks import BasicBlock, conv_unit
from qk._training import flags
from qk.quantization import QuantizerConfig
from support import assert_same_bits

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
