"""`presets.llm`, `strip`, and what transformers does to a prepared model."""

import copy
import io
import pickle
from contextlib import contextmanager
from types import MethodType

import pytest
import torch
from quantizer_support import Function, assert_same, batch, both_modes, cnn, prepare, snapshot
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import qk
from language_models import TOKENS, tiny
from qk.quantization import ModuleQuantizerConfig, Quantizer, QuantizerConfig

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("error::UserWarning:qk")]

llm = QuantizerConfig.presets.llm


def quantized(model, *formats, **options):
    quantizer = Quantizer(model, QuantizerConfig.from_yaml(io.StringIO(llm(*formats, **options).to_yaml())))
    return quantizer, quantizer.prepare({"input_ids": TOKENS, "labels": TOKENS})


def with_rounded_weights(model, quantizer, format, transposed=False):
    for name in quantizer.quantizers():
        weight = model.get_parameter(name).data
        weight = weight.T if transposed else weight
        weight.copy_(qk.block_fake_quant(weight, format))
    return model


@pytest.mark.parametrize(("kind", "count"), [("Llama", 7), ("GPT2", 4), ("Mixtral", 6)])
def test_it_takes_the_layers_and_experts_and_nothing_else(kind, count):
    quantizer, model = quantized(tiny(kind), "int4_group")
    assert len(quantizer.quantizers()) == count
    assert not any(
        part in name for name in quantizer.quantizers() for part in ("norm", "ln_", "gate.", "head")
    )
    expected = with_rounded_weights(tiny(kind), quantizer, "int4_group", transposed=kind == "GPT2")
    for each in (model, quantizer.finalize()):
        assert_same(each(TOKENS).logits, expected(TOKENS).logits)
        options = {
            "max_new_tokens": 2,
            "output_logits": True,
            "return_dict_in_generate": True,
            "pad_token_id": 0,
        }
        # torch orders the head's sums by whether its weight needs a gradient.
        logits = (m.generate(TOKENS, **options).logits for m in (each, expected))
        torch.testing.assert_close(*logits, rtol=0, atol=1e-6)
    with quantizer.training_mode():
        model(TOKENS, labels=TOKENS).loss.backward()
    assert all(model.get_parameter(name).grad.any() for name in quantizer.quantizers())


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_experts_are_rounded_however_they_come_to_be_run(implementation):
    quantizer, model = quantized(tiny("Mixtral"), "mxfp4")
    expected = with_rounded_weights(tiny("Mixtral"), quantizer, "mxfp4")
    for each in (model, expected):
        each.set_experts_implementation(implementation)
    assert_same(model(TOKENS).logits, expected(TOKENS).logits)


def test_activations_and_a_tied_embedding():
    quantizer, _ = quantized(tiny(tie_word_embeddings=True), "int4_group", "int8_token", "q8_0")
    specs = {name: str(each.spec) for name, each in quantizer.quantizers().items()}
    assert specs.pop("model.embed_tokens.weight") == "q8_0" and "lm_head.weight" not in specs
    assert sorted(specs.values()) == ["int4_group"] * 7 + ["int8_token"] * 8


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_the_inputs_of_experts(implementation):
    model = quantized(tiny("Mixtral"), "mxfp4", "mxfp4")[1]
    model.set_experts_implementation(implementation)
    experts, x = model.model.layers[0].mlp.experts, torch.randn(5, 64)

    def product(x, stack):
        return qk.block_fake_quant(x, "mxfp4") @ qk.block_fake_quant(stack[3], "mxfp4").T

    gate, up = product(x, experts.gate_up_proj).chunk(2, -1)
    expected = product(experts.act_fn(gate) * up, experts.down_proj)
    torch.testing.assert_close(
        experts(x, torch.full((5, 1), 3), torch.ones(5, 1)), expected, rtol=0, atol=1e-7
    )


@pytest.mark.parametrize(("kind", "count"), [("Llama", 8), ("Mixtral", 7)])
def test_a_preset_for_weights_spares_norms_and_routers_and_takes_experts(kind, count):
    quantizer = Quantizer(model := tiny(kind), QuantizerConfig.presets.w4_per_block(execution_mode="eager"))
    quantizer.prepare(TOKENS)
    names, expected = list(quantizer.quantizers()), tiny(kind)
    assert len(names) == count and not any("norm" in name or "gate." in name for name in names)
    assert "a norm's gain" in quantizer.summary()
    for name, each in quantizer.quantizers().items():
        weight = expected.get_parameter(name).data
        assert each.layout(weight.dim()).block_size == (*[1] * (weight.dim() - 1), 32)
        weight.copy_(each(weight))
    for each in (model, quantizer.finalize()):
        assert_same(each(TOKENS).logits, expected(TOKENS).logits)


def test_a_selector_that_names_a_norm_or_experts_is_obeyed():
    own = ModuleQuantizerConfig.presets.w8()
    selectors = {"model.norm": own, ".*experts": own}
    quantizer = Quantizer(tiny("Mixtral"), QuantizerConfig(None, {}, selectors, "eager"))
    quantizer.prepare(TOKENS)
    assert {name.rpartition(".")[2] for name in quantizer.quantizers()} == {
        "weight",
        "gate_up_proj",
        "down_proj",
    }


def test_an_embedding_that_a_config_leaves_out_stays_float_even_if_it_is_tied():
    config = QuantizerConfig.presets.w8(execution_mode="eager").only_for(nn.Linear)
    quantizer = Quantizer(model := tiny(tie_word_embeddings=True), config)
    expected, final = quantizer.prepare(TOKENS)(TOKENS).logits, quantizer.finalize()
    assert_same(final.model.embed_tokens.weight, model.lm_head.weight)
    assert not torch.equal(final.lm_head.weight, model.lm_head.weight)
    assert_same(final(TOKENS).logits, expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_train_that_sets_new_forwards_loses_no_quantizer(training):
    """transformers does so, with the kernels package."""

    class Kernelizing(nn.Sequential):
        def train(self, mode=True):
            vars(self[0]).pop("forward", None)
            self[1].forward = MethodType(lambda own, x: nn.functional.linear(x, own.weight) + mode, self[1])
            return super().train(mode)

    model, x = (
        Kernelizing(*(nn.Linear(32, 32, bias=False) for _ in range(2))).train(training),
        batch(0, (32,)),
    )
    quantizer = Quantizer(model, llm("mxfp4"))
    quantizer.prepare(x)
    first, second = (qk.block_fake_quant(layer.weight, "mxfp4") for layer in model)
    for each in (model, copy.deepcopy(model)):
        for mode in (True, False, True):
            assert_same(each.train(mode)(x), x @ first.T @ second.T + mode)
    assert_same(quantizer.strip()(x), x @ model[0].weight.T @ model[1].weight.T + 1)


@pytest.mark.parametrize("config", [llm("int4_group", "int8_token"), QuantizerConfig(execution_mode="eager")])
def test_identical_blocks_share_one_compiled_graph(config):
    def block():
        return Function(residual, up=nn.Linear(32, 32), down=nn.Linear(32, 32))

    def residual(self, x):
        return x + self.down(self.up(x).relu())

    torch.compiler.reset()
    model, x = nn.Sequential(*(block() for _ in range(10))), batch(0, (32,)).requires_grad_()
    expected, counter = Quantizer(model, config).prepare(x)(x), CompileCounterWithBackend("aot_eager")
    for each in model:
        each.compile(backend=counter, fullgraph=True)
    assert_same(model(x), expected)
    assert counter.frame_count == 1


def test_a_compiled_block_may_checkpoint_its_layers():
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)

    torch.compiler.reset()
    model, x = nn.Sequential(Function(forward, inner=nn.Linear(32, 32))), batch(0, (32,)).requires_grad_()
    expected = torch.autograd.grad(Quantizer(model, llm("mxfp4")).prepare(x)(x).sum(), x)
    model[0].compile(backend="aot_eager", fullgraph=True)
    assert_same(torch.autograd.grad(model(x).sum(), x), expected)


def test_checkpointing_that_loses_no_quantizer_does_not_warn():
    quantizer = Quantizer(model := tiny(), QuantizerConfig.presets.w4_per_block(execution_mode="eager"))
    quantizer.prepare(TOKENS).gradient_checkpointing_enable()
    with quantizer.training_mode():
        model(TOKENS, labels=TOKENS).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_checkpoint_loads_in_shards_of_any_size_and_order(size):
    quantizer, saved = prepare(cnn(), example=batch(0, (2, 4)))
    with quantizer.training_mode():
        saved(batch(3, (2, 4)))
        entries = list(snapshot(saved).items())
    shards = [dict(entries[start : start + size]) for start in range(0, len(entries), size)]
    for order in (shards, shards[::-1]):
        loaded = prepare(cnn(), example=batch(0, (2, 4)))[1]
        for shard in order:
            loaded.load_state_dict(shard, strict=False)
        assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("config", [llm("mxfp4"), QuantizerConfig(execution_mode="eager")])
def test_a_model_that_was_built_on_meta(config):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))

    x, plain = batch(0, (32,)), Quantizer(expected := build(), config)
    with torch.device("meta"):
        quantizer = Quantizer(model := build(), config)
    quantizer.prepare(x.to("meta"))
    with torch.no_grad(), deterministic():  # which fills new memory with NaN and the greatest integers
        model.to_empty(device="cpu")
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            ours.copy_(theirs)
    plain.prepare(x)
    model.load_state_dict(snapshot(model))
    assert quantizer.step_count == 0
    with quantizer.calibration_mode(), plain.calibration_mode(reset=True):
        assert_same(model(x), expected(x))
    assert_same(model.state_dict(), expected.state_dict())


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_adapters_and_routers_of_a_model_of_ones_own_stay_float():
    def forward(self, x):
        return self.head(self.experts(x) * self.gate(x) + self.lora_A(x))

    layers = {name: nn.Linear(32, 32) for name in ("experts", "gate", "lora_A", "head")}
    quantizer = Quantizer(Function(forward, **layers), llm("mxfp4"))
    quantizer.prepare(torch.randn(2, 32))
    assert list(quantizer.quantizers()) == ["experts.weight"]


def test_an_example_of_arguments_that_are_keywords_only():
    class Keyed(nn.Linear):
        def forward(self, *, x, **options):
            return super().forward(x * options["gain"])

    example = {"x": batch(0), "gain": 100.0}
    (quantizer := Quantizer(Keyed(8, 2), QuantizerConfig(execution_mode="eager"))).prepare(example)
    assert quantizer.quantizers()["linear.input_0"].max_val > 100
    with pytest.raises(
        TypeError, match="'x', which the forward does not take by position, as graph mode needs"
    ):
        Quantizer(Keyed(8, 2)).prepare(example)
    with pytest.raises(TypeError, match="'inptu'"):
        Quantizer(nn.Linear(32, 2), llm("mxfp4")).prepare({"inptu": TOKENS})


@both_modes
def test_strip_gives_the_trained_model_with_no_trace(mode):
    model, x = cnn(), batch(0, (2, 4))
    attributes = [set(vars(module)) for module in model.modules()]
    quantizer, prepared = prepare(model, mode, example=x)
    with quantizer.training_mode():
        prepared.double()(x.double()).sum().backward()
        torch.optim.SGD(prepared.parameters(), lr=0.1).step()
        with pytest.raises(RuntimeError, match="inside training_mode"):
            quantizer.strip()
    trained = {key: value for key, value in snapshot(prepared).items() if "qk" not in key}
    assert quantizer.strip() is model and repr(model) == repr(cnn())
    torch.testing.assert_close(snapshot(model), trained, check_dtype=False)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert b"qk." not in pickle.dumps(model)
    quantizer.prepare(x.to(model.float()[0].weight))
    assert quantizer.step_count == 0


def test_mixed_precision_leaves_finalize_and_strip_their_own_forwards():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    quantizer, model = quantized(tiny(), "int4_group")
    expected, plain = model(TOKENS).logits, tiny()(TOKENS).logits
    AcceleratorState._reset_state(True)
    Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    AcceleratorState._reset_state(True)
    final, weights = quantizer.finalize(), copy.deepcopy(model.state_dict())
    nn.init.zeros_(model.lm_head.weight)
    assert_same(final(TOKENS).logits, expected)
    model.load_state_dict(weights)
    assert_same(quantizer.strip()(TOKENS).logits, plain)


def test_a_finalized_model_names_the_export_to_use(tmp_path):
    with pytest.raises(RuntimeError, match="export_compressed_tensors"):
        quantized(tiny(), "int4_group")[0].finalize().save_pretrained(tmp_path)
