"""torch.compile, torch.export and ONNX."""

import copy
import io

import onnx
import onnxruntime
import pytest
import torch
from dropin_support import INT8, PER_CHANNEL, assert_same_state, assert_same_step, state_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import qk
from qk._training import FakeQuantModule, Step, unobserved_range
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
            each.observer_enabled.fill_(flag)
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


def frozen(cls, settings, x):
    module = cls(**settings)
    module(x)
    module.disable_observer()
    return nn.Sequential(module).eval()


def to_onnx(model, x, dynamo, path):
    torch.onnx.export(model, (x,), path, dynamo=dynamo, opset_version=21 if dynamo else 18, verbose=False)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    return [node.op_type for node in onnx.load(path).graph.node], torch.from_numpy(y)


each_exporter = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.integration)])
FOUR_BITS = {"quant_min": -8, "quant_max": 7}


@each_exporter
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (qk.FakeQuantize, {}),
        (qk.FakeQuantize, {"reduce_range": True}),
        (qk.FusedMovingAvgObsFakeQuantize, PER_CHANNEL),
        (qk.FakeQuantize, {**PER_CHANNEL, **FOUR_BITS, "qscheme": torch.per_channel_affine, "ch_axis": -2}),
        (qk.LearnableFakeQuantize, INT8),
    ],
    ids=["tensor", "7 bits", "channel", "4 bits by channel", "learnable"],
)
def test_a_frozen_module_is_quantize_and_dequantize_in_onnx(dynamo, cls, settings, tmp_path):
    model, x = frozen(cls, settings, torch.randn(2, 3, 16)), torch.randn(2, 3, 16) * 2
    before = state_of(model)
    ops, y = to_onnx(model, x, dynamo, tmp_path / "model.onnx")
    assert ops[-2:] == ["QuantizeLinear", "DequantizeLinear"]
    assert torch.equal(y, model(x))  # no value here is so near a tie that dividing would round it otherwise
    assert_same_state(model, before)


@each_exporter
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_onnx_follows_the_flags_of_a_copy(dynamo, tmp_path):
    x = torch.randn(4, 4)
    model = copy.deepcopy(frozen(qk.FakeQuantize, {}, x).append(nn.Tanh())).double().float()
    model[0].fake_quant_enabled[0] = 0
    assert to_onnx(model, x, dynamo, tmp_path / "model.onnx")[0] == ["Tanh"]
    model.load_state_dict({f"0.{k}": v for k, v in state_of(qk.FakeQuantize()).items()}, assign=True)
    with pytest.raises(RuntimeError, match=r"observer is on.*Call disable_observer"):
        to_onnx(model, x, dynamo, tmp_path / "model.onnx")


class Blocks(FakeQuantModule):
    def __init__(self, block_size):
        super().__init__()
        self._step = Step(-8, 7, block_size=block_size, relu=True, divide=True)
        self._buffers.update(unobserved_range((0,)))


@pytest.mark.integration
def test_blocks_along_one_axis_in_onnx(tmp_path):
    x = torch.randn(4, 10)
    model = frozen(Blocks, {"block_size": (1, 4)}, x / 2)
    assert torch.equal(to_onnx(model, x, True, tmp_path / "model.onnx")[1], model(x))
    with pytest.raises(RuntimeError, match="blocks along one axis only"):
        to_onnx(frozen(Blocks, {"block_size": (2, 4)}, x), x, False, tmp_path / "model.onnx")
