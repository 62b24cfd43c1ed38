"""`presets.llm`, `strip`, and what transformers does to a prepared model."""

import copy
import io
import pickle

import pytest
import torch
from quantizer_support import Function, assert_same, batch, both_modes, cnn, prepare, snapshot
from torch import nn

import qk
from language_models import TOKENS, tiny
from qk.quantization import Quantizer, QuantizerConfig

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
    with pytest.warns(UserWarning, match="inputs of a mixture's experts stay float"):
        quantized(tiny("Mixtral"), "int4_group", "int8_token")


def test_adapters_and_routers_of_a_model_of_ones_own_stay_float():
    def forward(self, x):
        return self.head(self.experts(x) * self.gate(x) + self.lora_A(x))

    layers = {name: nn.Linear(32, 32) for name in ("experts", "gate", "lora_A", "head")}
    quantizer = Quantizer(Function(forward, **layers), llm("mxfp4"))
    quantizer.prepare(torch.randn(2, 32))
    assert list(quantizer.quantizers()) == ["experts.weight"]


def test_keyword_arguments_that_do_not_fit_are_named():
    with pytest.raises(TypeError, match="'inptu_ids', which the forward does not take"):
        Quantizer(tiny(), llm("mxfp4")).prepare({"inptu_ids": TOKENS})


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
