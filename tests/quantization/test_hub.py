"""Pretrained language models from the Hugging Face hub, in eager mode."""

import pytest
import torch
from quantizer_support import assert_same

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.spec import PerBlockGranularity, PerTokenGranularity

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:qk")]

TEXT = (
    "The river rose slowly through the night, and by morning the lower fields were under water. The farmers "
    "had moved their animals to the hill, where they waited for the rain to stop and the road to open again."
)

W4A8 = ModuleQuantizerConfig(
    op_state_spec={"weight": QuantizationSpec(dtype="int4", granularity=PerBlockGranularity(block_size=32))},
    op_input_spec={"*": QuantizationSpec(granularity=PerTokenGranularity())},
    op_output_spec=None,
)


@pytest.fixture
def gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(name), tokens


def perplexity(model, tokens):
    with torch.no_grad():
        return float(model(tokens, labels=tokens).loss.exp())


def test_distilgpt2_trains_with_4_bit_conv1d_layers(gpt2):
    model, tokens = gpt2
    in_float = perplexity(model, tokens)
    config = QuantizerConfig(global_config=None, module_type_configs={"Conv1D": W4A8}, execution_mode="eager")
    quantizer = Quantizer(model, config)
    prepared = quantizer.prepare((tokens[:, :8],))

    weights = {name: module for name, module in quantizer.quantizers().items() if module.is_weight}
    assert len(weights) == 24 and len(quantizer.quantizers()) == 48
    for name, module in weights.items():
        inputs, outputs = prepared.get_parameter(name).shape
        assert module.scale.shape == (inputs // 32, outputs)
    assert prepared.lm_head.weight is prepared.transformer.wte.weight
    quantized = perplexity(prepared, tokens)
    print(f"perplexity: {in_float:.1f} in float, {quantized:.1f} quantized")
    assert quantized != in_float and quantized < 1.3 * in_float

    prepared.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(prepared.parameters(), lr=2e-3)
    with quantizer.training_mode():
        for _ in range(3):
            optimizer.zero_grad()
            prepared(tokens, labels=tokens).loss.backward()
            optimizer.step()
    assert all(prepared.get_parameter(name).grad.any() for name in weights)
    assert perplexity(prepared, tokens) < quantized

    final = quantizer.finalize()
    assert sum(parameter.dtype == torch.int8 for parameter in final.parameters()) == 24
    assert final.lm_head.weight is final.transformer.wte.weight
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert_same(final.generate(tokens, **options), prepared.generate(tokens, **options))
    assert perplexity(final, tokens) == perplexity(prepared, tokens)


def test_distilgpt2s_tied_table_is_stored_once(gpt2):
    model, tokens = gpt2
    in_float = perplexity(model, tokens)
    quantizer = Quantizer(model, QuantizerConfig.presets.w8(execution_mode="eager"))
    quantizer.prepare((tokens,))
    final = quantizer.finalize()
    assert [p.dtype for p in final.parameters() if len(p) == model.config.vocab_size] == [torch.int8]
    assert perplexity(final, tokens) == perplexity(model, tokens) < 1.3 * in_float
