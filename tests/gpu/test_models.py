"""Whole models, moved to the back end's device as a user moves them. Most of these rehearse on the CPU."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.ao.quantization as ao
from quantizer_support import prepare
from saving_support import assert_same_either_way, images, network, once
from torch.overrides import _pop_mode_temporarily
from torch.utils.checkpoint import checkpoint

import qk
from language_models import TOKENS, tiny
from qk._ops.shortcut import shortcut
from qk.quantization import Quantizer, QuantizerConfig
from support import assert_same_bits
from test_device import assert_all_same, captured

each_mode = pytest.mark.parametrize("mode", ["eager", "graph"])


@pytest.fixture
def device(kernel_backend):
    """It is no longer the default, as that takes a function mode, which turns the shortcuts off."""
    device = torch.get_default_device()
    with nullcontext() if device.type == "cpu" else _pop_mode_temporarily():
        yield device


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU back end")
    return device


def stepper(model, x, run=once):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        run(model, x).backward()
        optimizer.step()
        return [*model.parameters(), *model.buffers()]

    return step


def trained(mode, device, run=once, wrap=lambda model: model):
    """The state after three steps on new data."""
    x = images().to(device)
    quantizer, prepared = prepare(network().to(device), mode, example=x)
    step = stepper(wrap(prepared), x, run)
    with quantizer.training_mode():
        for number in range(3):
            x.copy_(images(number))
            state = step()
    return state


def test_a_shortcut_takes_a_call_on_one_device(gpu, backend):
    x, scale = torch.randn(6, 40, device=gpu), torch.rand(6, device=gpu) + 0.01
    quant = shortcut("quant", lambda *args, **kwargs: None)
    assert quant(x, torch.tensor(0.1)) is None
    if backend == "triton":
        assert quant(x, 0.1) is None
        return
    assert_same_bits(quant(x, scale, 3, axis=0), qk.quant(x.cpu(), scale.cpu(), 3, axis=0))


def test_a_shortcut_queues_its_work_on_the_current_stream(gpu):
    x = torch.randn(300, 70, device=gpu)
    expected, late = qk.quant(x, 0.1), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = qk.quant(late.copy_(x), 0.1)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@each_mode
def test_training_gives_the_references_weights(device, mode):
    with qk.use_backend("reference"):
        expected = trained(mode, device)
    assert_all_same(trained(mode, device), expected)


@each_mode
@pytest.mark.parametrize("autocast", [False, True])
def test_saved_codes_change_no_gradient(device, mode, autocast):
    def run(model, x):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return once(model, x)

    assert_same_either_way(mode, run, make=lambda: network().to(device), x=images().to(device))


@each_mode
def test_offloading_changes_no_weight(device, mode):
    def run(model, x):
        with torch.autograd.graph.save_on_cpu():
            return once(model, x)

    assert_all_same(trained(mode, device, run), trained(mode, device))


def test_a_checkpoint_changes_no_weight(device):
    def run(model, x):
        *body, last = model
        for layer in body:
            x = layer(x)
        return once(lambda x: checkpoint(last, x, use_reentrant=False), x)

    assert_all_same(trained("eager", device, run), trained("eager", device))


@each_mode
def test_a_step_does_not_wait(gpu, mode):
    quantizer, prepared = prepare(network().to(gpu), mode, example=(x := images().to(gpu)))
    with quantizer.training_mode():
        step = stepper(prepared, x)
        step(), step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@each_mode
def test_a_captured_step_trains_as_an_eager_one(gpu, mode):
    quantizer, prepared = prepare(network().to(gpu), mode, example=(x := images().to(gpu)))
    with quantizer.training_mode():
        replay = captured(stepper(prepared, x))
        for number in (1, 2):
            x.copy_(images(number))
            state = replay()
    assert_all_same(state, trained(mode, gpu))


@each_mode
def test_a_compiled_step_trains_as_an_eager_one(device, mode):
    torch.compiler.reset()
    compiled = trained(mode, device, wrap=torch.compile(backend="aot_eager", fullgraph=True))
    for ours, theirs in zip(compiled, trained(mode, device), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-2, atol=1e-2)


def for_litert(device):
    quantizer = Quantizer(network().to(device), QuantizerConfig.presets.litert())
    return quantizer, quantizer.prepare((images().to(device),))


@pytest.mark.parametrize("target", ["xnnpack", "tflite_micro", "onnxruntime"])
def test_the_integer_model_does_not_depend_on_the_device(device, target):
    quantizer, prepared = for_litert(device)
    with quantizer.training_mode():
        stepper(prepared, images().to(device))()
    x = images(1)
    result = quantizer.finalize(target=target)(x.to(device))
    assert quantizer.compare(x.to(device), target=target).layers
    with qk.use_backend("native"):
        on_cpu, twin = for_litert("cpu")
        twin.load_state_dict(prepared.state_dict())
        assert_same_bits(result, on_cpu.finalize(target=target)(x))


def test_an_onnx_file_does_not_depend_on_the_device(device, tmp_path):
    import onnxruntime

    quantizer, prepared = for_litert(device)
    with qk.use_backend("native"):
        on_cpu, twin = for_litert("cpu")
        twin.load_state_dict(prepared.state_dict())
        on_cpu.export_onnx(tmp_path / "cpu.onnx")
    quantizer.export_onnx(tmp_path / "own.onnx")
    sessions = [onnxruntime.InferenceSession(tmp_path / name) for name in ("own.onnx", "cpu.onnx")]
    results = [each.run(None, {each.get_inputs()[0].name: images(1).numpy()})[0] for each in sessions]
    assert_same_bits(*map(torch.from_numpy, results))


@pytest.mark.parametrize(
    ("kind", "format"), [("Llama", "int4_group"), ("Llama", "nvfp4_ct"), ("GPT2", "mxfp4")]
)
def test_a_language_model_in_a_format(device, kind, format):
    def train():
        model, tokens = tiny(kind, torch.bfloat16, attn_implementation="eager").to(device), TOKENS.to(device)
        quantizer = Quantizer(model, QuantizerConfig.presets.llm(format))
        quantizer.prepare({"input_ids": tokens})
        with quantizer.training_mode():
            state = stepper(model.eval(), tokens, lambda model, x: model(x, labels=x).loss)()
        assert_same_bits(quantizer.finalize()(tokens).logits, model.eval()(tokens).logits)
        return state

    with qk.use_backend("reference"):
        expected = train()
    assert_all_same(train(), expected)


def test_an_accelerated_model_saves_codes_with_the_same_gradients(device):
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    x, results = images().to(device), []
    prepared = prepare_qat_fx(network().train(), ao.get_default_qat_qconfig_mapping("x86"), (images(),))
    for context in (qk.save_codes, nullcontext):
        model = qk.accelerate(copy.deepcopy(prepared).to(device))
        with context():
            loss = once(model, x)
        results.append(torch.autograd.grad(loss, [*model.parameters()]))
    assert_all_same(*results)
