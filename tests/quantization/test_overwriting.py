"""A quantizer overwrites a result or a gradient that its neighbour has just made for it, and nothing else."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from quantizer_support import Function, both_modes, prepare, scheduled
from saving_support import Kernels, assert_same_either_way, images, network, once, results_of
from torch import nn
from torch.overrides import TorchFunctionMode

from qk import _C
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from support import assert_same_bits

CLIPPING = QuantizationSpec(float_range=(-0.1, 0.1))


def owners(loss):
    """How many quantizers behind the loss may overwrite their gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return sum(getattr(node, "owns_gradient", False) for node in seen)


@both_modes
@pytest.mark.parametrize("config", [None, scheduled(freeze_batch_norm=0)], ids=["default", "frozen"])
@pytest.mark.filterwarnings("ignore:freeze_batch_norm has no effect")
def test_the_gradients_are_the_dispatchers(mode, config, request):
    request.addfinalizer(lambda: _C.allow_shortcuts(True))
    results = []
    for allowed in (True, False):
        _C.allow_shortcuts(allowed)
        quantizer, prepared = prepare(network(), mode, config, images())
        with quantizer.training_mode():
            results.append(results_of(prepared, once, images(3)))
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


@both_modes
def test_a_hook_sees_the_gradient_before_the_mask(mode):
    config = ModuleQuantizerConfig(
        op_input_spec={0: CLIPPING}, op_state_spec={"weight": CLIPPING}, op_output_spec=None
    )
    x, seen = torch.randn(4, 8, requires_grad=True), []
    quantizer, prepared = prepare(nn.Sequential(nn.Linear(8, 8)), mode, config, x.detach())
    with quantizer.training_mode():
        assert owners(prepared(x)) == 2
        for each in quantizer.quantizers().values():
            each.register_forward_hook(lambda module, args, y: y.register_hook(seen.append) and None)
        prepared(x).backward(torch.randn(4, 8))
    assert [bool(grad.all()) for grad in seen] == [True, True]
    assert not x.grad.all()


class Keeping(nn.BatchNorm1d):
    def forward(self, x):
        self.result = super().forward(x)
        self.copy = self.result.detach().clone()
        return self.result


def with_norm(norm, x):
    """A prepared layer, whose batch norm has been replaced."""
    quantizer, prepared = prepare(
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()), "graph", None, x
    )
    setattr(prepared, "1", norm)
    return quantizer, prepared


def test_a_layers_result_is_rounded_in_place_unless_a_hook_could_see_it():
    quantizer, prepared = with_norm(norm := Keeping(8), x := torch.randn(4, 8))
    with quantizer.training_mode():
        assert prepared(x).data_ptr() == norm.result.data_ptr()
        for each in quantizer.quantizers().values():
            each.register_forward_pre_hook(lambda module, args: None)
        assert prepared(x).data_ptr() != norm.result.data_ptr()
        assert torch.equal(norm.result, norm.copy)


@pytest.mark.parametrize("path", ["1", "_qk_layers.at_0"])
@pytest.mark.filterwarnings("ignore:graph mode does not call")
def test_a_hook_on_what_made_the_result_may_keep_it(path):
    quantizer, prepared = with_norm(nn.BatchNorm1d(8), x := torch.randn(4, 8))
    kept = []
    prepared.get_submodule(path).register_forward_hook(lambda module, args, y: kept.extend([y, y.clone()]))
    with quantizer.training_mode():
        prepared(x)
    assert torch.equal(*kept)


def test_a_result_that_autograd_has_saved_is_not_lost_in_silence():
    class Squashing(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    quantizer, prepared = with_norm(Squashing(8), x := torch.randn(4, 8))
    with quantizer.training_mode(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        prepared(x).sum().backward()


def test_a_result_with_another_reader_is_left_alone():
    model = Function(lambda self, x: ((y := self.layer(x)) + y, y.sin()), layer=nn.Linear(8, 8))
    nothing = {"op_input_spec": None, "op_state_spec": None, "op_output_spec": None}
    config = ModuleQuantizerConfig(
        op_input_spec=None,
        op_output_spec=None,
        op_type_config={"add": nothing | {"op_input_spec": {"*": CLIPPING}}},
    )
    x, results = torch.randn(4, 8), []
    for save_codes in (True, False):
        quantizer, prepared = prepare(deepcopy(model), "graph", config, x, save_codes=save_codes)
        with quantizer.training_mode():
            results.append(prepared(x))
    (clipped, sines), (_, expected) = results
    assert clipped.abs().max() < 0.21 < sines.abs().max()
    assert_same_bits(sines, expected)


def test_a_sum_is_rounded_in_place_and_its_operands_get_no_codes():
    layers = {name: nn.Linear(8, 8) for name in "abc"}
    model, x = Function(lambda self, x: self.c(self.a(x) + self.b(x)), **layers), torch.randn(4, 8)
    quantizer, prepared = prepare(model, "graph", None, x)
    with quantizer.training_mode():
        with Kernels() as forward:
            prepared(x)
        with Sums() as sums:
            prepared(x)
    at = forward.names.index("add")
    assert forward.names[:at].count("_observe_with_codes") == 1  # the input's
    assert "_observe_with_codes" in forward.names[at:]
    assert [result._version for result in sums.results] == [1]


class Sums(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.results += [result] if function is torch.ops.aten.add.Tensor else []
        return result


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_pools_backward_pass_needs_no_input_and_gives_its_gradient_away(backend, layout):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(3, 2, 1)).to(memory_format=layout)

    assert_same_either_way("graph", make=make, x=images().contiguous(memory_format=layout))
    quantizer, prepared = prepare(make(), "graph", None, images())
    with quantizer.training_mode():
        loss = prepared(images()).sum()
    assert owners(loss) == 2  # the weight's quantizer, and the one before the pool
    with Kernels() as backward:
        loss.backward()
    assert "_decode" not in backward.names[: backward.names.index("max_pool2d_with_indices_backward")]


class LearnedShift(nn.Module):
    """With no batch, the gradient of its layer's bias is that of the layer's result itself."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))

    def forward(self, x, shift):
        return F.linear(x, self.weight, shift + shift)


@both_modes
def test_a_rounded_bias_leaves_the_callers_gradient_alone(mode):
    nothing = {"op_input_spec": None, "op_state_spec": None, "op_output_spec": None}
    rounded = {
        "graph": {"add": {"op_output_spec": {0: CLIPPING}}},
        "eager": {"linear": {"op_input_spec": {2: CLIPPING}}},
    }
    ops = {op: nothing | specs for op, specs in rounded[mode].items()}
    config = ModuleQuantizerConfig(op_input_spec=None, op_output_spec=None, op_type_config=ops)
    x, shift, grad = torch.randn(8), torch.linspace(0, 1, 8), torch.ones(8)
    quantizer, prepared = prepare(LearnedShift(), mode, config, (x, shift))
    with quantizer.training_mode():
        prepared(x, shift.requires_grad_()).backward(grad)
    assert shift.grad.tolist() == [2] + [0] * 7
    assert grad.all()
