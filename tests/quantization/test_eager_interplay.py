"""An eager-prepared model with the rest of torch: copies, autocast, checkpointing and the compiler."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from quantizer_support import assert_same, batch, prepare, scheduled, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

from qk.quantization import ModuleQuantizerConfig

pytestmark = pytest.mark.filterwarnings("error:.*stays float", "error:qk")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.weight = nn.Parameter(torch.randn(8, 8) / 4)

    def forward(self, x):
        y = 2 * self.fc(x).relu()
        y += x
        return (
            1  # on several lines, which the compiler must number as Python does
            - y
            @ self.weight.T
        )  # fmt: skip


class Net(nn.Module):
    def __init__(self, blocks=2, reentrant=None, branches=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.reentrant, self.branches = reentrant, branches

    def forward(self, x):
        for block in self.blocks:
            if self.branches and x.isnan().any():
                return x
            x = x + (
                block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return x * x


def prepare_net(**options):
    config = scheduled(enable_fake_quant=1, disable_observer=2)
    return prepare(Net(**options), config=config, quantize_bias=True)


def history(quantizer, prepared, run=None):
    """Outputs, gradients and state in each phase of the schedule."""
    steps = []
    with quantizer.training_mode():
        for number in range(3):
            x = batch(number).requires_grad_()
            prepared.zero_grad()
            y = prepared(x) if run is None else run(x)
            y.sum().backward()
            steps.append([y, x.grad, [p.grad for p in prepared.parameters()], snapshot(prepared)])
            quantizer.step()
    return steps


def assert_same_history(actual, expected):
    """A gradient with several terms may be summed in another order."""
    assert_same([(y, state) for y, _, _, state in actual], [(y, state) for y, _, _, state in expected])
    torch.testing.assert_close(actual, expected)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_quantized_and_independent(duplicate):
    quantizer, prepared = prepare_net()
    twin, expected = duplicate(prepared), prepared(batch(1))
    assert not torch.equal(expected, Net()(batch(1)))
    history(quantizer, prepared)
    prepared.blocks[0].weight.data.zero_()
    assert_same(twin(batch(1)), expected)
    twin(batch(1)).sum().backward()
    assert all(parameter.grad.any() for parameter in twin.parameters())


@pytest.mark.parametrize("cast", ["autocast", torch.bfloat16, torch.float64])
def test_other_precisions(cast):
    quantizer, prepared = prepare_net()
    expected, dtype = prepared(batch(0)), torch.float32 if cast == "autocast" else cast
    with torch.autocast("cpu", torch.bfloat16, enabled=cast == "autocast"):
        y = prepared.to(dtype)(batch(0).to(dtype))
        history(quantizer, prepared, lambda x: prepared(x.to(dtype)))
    assert (y - expected).abs().max() < 0.1 * expected.max()
    assert {module.scale.dtype for module in quantizer.quantizers().values()} == {torch.float32}
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_modules_change_nothing(reentrant):
    assert_same_history(history(*prepare_net(reentrant=reentrant)), history(*prepare_net()))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_bias_of_its_own_call(reentrant):
    def gradient(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())  # whose derivative shows the bias
        quantizer, _ = prepare(model, config=ModuleQuantizerConfig(op_output_spec=None), quantize_bias=True)
        with quantizer.training_mode():
            first = run(model, batch(0).requires_grad_())
            model(batch(500))
            first.sum().backward()
        return model[0].bias.grad

    assert_same(gradient(partial(checkpoint, use_reentrant=reentrant)), gradient(nn.Module.__call__))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_has_its_own_ops_left_float(reentrant):
    class Squares(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda t: t * t, super().forward(x), use_reentrant=reentrant)

    quantizer, prepared = prepare(Squares(8, 8))
    assert "checkpoint()" in quantizer.summary()
    with pytest.warns(UserWarning, match="Give checkpoint.. a module"):
        y = prepared(batch(0))
    y.sum().backward()
    inner = y.detach().sqrt() * nn.functional.linear(batch(0), prepared.weight, prepared.bias).sign()
    torch.testing.assert_close(prepared.bias.grad, 2 * inner.sum(0))


@pytest.mark.parametrize(
    ("options", "compiler"),
    [
        ({}, "aot_eager"),
        pytest.param({"branches": True}, "aot_eager", marks=pytest.mark.integration),
        pytest.param({"reentrant": False}, "aot_eager", marks=pytest.mark.integration),
        pytest.param({}, "inductor", marks=pytest.mark.integration),
    ],
)
def test_compiled_training(options, compiler):
    blocks = 2 if "branches" in options else 1
    quantizer, prepared = prepare_net(blocks=blocks, **options)
    compiled = torch.compile(prepared, backend=compiler, fullgraph="branches" not in options)
    with torch._dynamo.config.patch(error_on_recompile=not options):
        actual = history(quantizer, prepared, compiled)
    check = assert_same_history if compiler == "aot_eager" else torch.testing.assert_close
    check(actual, history(*prepare_net(blocks=blocks)))


def test_the_compiler_warns_of_an_unreached_op_without_a_graph_break():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + 1 if self.training else x)

    _, prepared = prepare(Noisy(8, 8))
    with pytest.warns(UserWarning, match="stays float"):
        assert_same(torch.compile(prepared, backend="eager", fullgraph=True)(batch(0)), prepared(batch(0)))


def test_export():
    _, prepared = prepare_net()
    assert_same(torch.export.export(prepared, (batch(0),)).module()(batch(1)), prepared(batch(1)))


def test_functional_call_quantizes_the_given_weights():
    _, prepared = prepare_net()
    halved = {name: parameter / 2 for name, parameter in prepared.named_parameters()}
    actual = torch.func.functional_call(prepared, halved, batch(0))
    prepared.load_state_dict(halved, strict=False)
    assert_same(actual, prepared(batch(0)))


def test_threads_share_a_frozen_model():
    _, prepared = prepare_net()
    inputs = [batch(number % 3) for number in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(prepared, inputs)), list(map(prepared, inputs)))
