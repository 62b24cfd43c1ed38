"""torch.compile, torch.export and the tracers."""

import copy
import io

import pytest
import torch
from dropin_support import INT8, PER_CHANNEL, assert_same_state, assert_same_step, frozen, state_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import qk
from support import assert_same_bits

TOGGLES = [
    "enable_observer",
    "disable_fake_quant",
    "disable_observer",
    "enable_fake_quant",
    "enable_observer",
]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(qk.FakeQuantize, INT8), (qk.FakeQuantize, PER_CHANNEL), (qk.LearnableFakeQuantize, PER_CHANNEL)],
    ids=["tensor", "channel", "learnable"],
)
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)])
def test_compile_from_the_first_call_and_toggle_without_compiling_again(cls, settings, compiler):
    module, eager, counter = cls(**settings), cls(**settings), CompileCounterWithBackend(compiler)
    compiled = torch.compile(module, backend=counter, fullgraph=True)
    for _ in range(2):  # the first call sizes the state
        assert_same_step(compiled, eager, torch.randn(3, 40))
    graphs = counter.frame_count
    for toggle in TOGGLES:
        for each in (module, eager):
            getattr(each, toggle)()
        assert_same_step(compiled, eager, torch.randn(3, 40) * 2)
        assert_same_state(module, eager)
    assert counter.frame_count == graphs
    if cls is qk.LearnableFakeQuantize:
        assert_same_bits(module.scale.grad, eager.scale.grad)


def test_compiled_results_on_every_back_end(backend):
    module, eager = qk.FakeQuantize(**PER_CHANNEL), qk.FakeQuantize(**PER_CHANNEL)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    assert_same_step(compiled, eager, torch.randn(3, 40))
    assert_same_state(module, eager)


def test_like_modules_and_new_batch_sizes_share_compiled_code():
    counter = CompileCounterWithBackend("eager")
    for rows in range(2, 6):
        module, eager = (qk.FakeQuantize(**PER_CHANNEL, ch_axis=1, num_channels=7) for _ in range(2))
        compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
        assert_same_step(compiled, eager, torch.randn(rows, 7))
    assert counter.frame_count == 1


def test_training_after_a_compiled_first_run_in_inference_mode():
    module, eager, x = qk.FakeQuantize(**PER_CHANNEL), qk.FakeQuantize(**PER_CHANNEL), torch.randn(3, 8)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        compiled(x)
    eager(x)
    compiled.train()
    assert_same_step(compiled, eager, torch.randn(3, 8))
    assert_same_state(module, eager)


def test_an_observer_alone_compiles():
    observer, x = qk.PerChannelMinMaxObserver(), torch.randn(3, 8)
    torch.compile(observer, backend="aot_eager", fullgraph=True)(x)
    assert_same_bits(observer.max_val, x.amax(1))


@pytest.mark.parametrize("cls", [qk.FakeQuantize, qk.LearnableFakeQuantize])
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_public_ops_and_goes_on_observing(cls, strict):
    module = cls(**PER_CHANNEL, ch_axis=1)
    module(torch.randn(4, 3))
    eager, before = copy.deepcopy(module), state_of(module)
    batch = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(module, (torch.randn(4, 3),), dynamic_shapes=batch, strict=strict)
    assert_same_state(module, before)
    ours = {str(node.target) for node in program.graph.nodes if str(node.target).startswith("qk.")}
    assert ours == {"qk.observe.default", "qk.gated_fake_quant.default"}

    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for flag in (1, 0):
        for each in (loaded, eager):
            # Not in place: torch 2.11 loads equal one-byte tensors into the same memory.
            each.observer_enabled = torch.tensor([flag], dtype=torch.uint8)
        x = torch.randn(6, 3) * 3
        assert_same_bits(loaded(x), eager(x))


def test_export_needs_the_channel_count():
    with pytest.raises(RuntimeError, match="has not run"):
        torch.export.export(qk.FakeQuantize(**PER_CHANNEL), (torch.randn(3, 4),))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace():
    module = frozen(qk.FakeQuantize, PER_CHANNEL, torch.randn(3, 4))
    x = torch.randn(3, 9)
    assert_same_bits(torch.jit.trace(module, torch.randn(3, 4))(x), module(x))


def test_symbolic_trace_keeps_the_module_whole():
    model = nn.Sequential(nn.Tanh(), qk.FakeQuantize(**PER_CHANNEL))
    assert_same_step(torch.fx.symbolic_trace(copy.deepcopy(model)), model, torch.randn(3, 4))
