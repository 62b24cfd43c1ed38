"""With PEFT's LoRA, what is trained is what is merged."""

import copy

import pytest
import torch
from quantizer_support import assert_same

import qk
from allocator import memory_of
from language_models import TOKENS, tiny, with_lora
from qk.quantization import Quantizer, QuantizerConfig

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("error::UserWarning:qk")]

llm = QuantizerConfig.presets.llm
W4 = QuantizerConfig.presets.w4_per_block(execution_mode="eager")


def trained(model, config, wrap=lambda model: model):
    quantizer = Quantizer(model, config)
    model = wrap(quantizer.prepare(TOKENS))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    with quantizer.training_mode(model):
        for _ in range(3):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return quantizer, model.eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


@pytest.mark.parametrize(
    ("kind", "dtype", "config", "options"),
    [
        ("Llama", torch.bfloat16, llm("int4_group", "int8_token"), {"lora_dropout": 0.1}),
        ("Llama", torch.float32, W4, {}),
        ("Llama", torch.float32, llm("mxfp4", None, "q8_0"), {"target_modules": ["embed_tokens", "lm_head"]}),
        ("Mixtral", torch.float32, llm("int4_group"), {}),
        ("GPT2", torch.float32, llm("nvfp4"), {"fan_in_fan_out": True}),
    ],
)
def test_merging_and_finalizing_change_no_logit(kind, dtype, config, options):
    quantizer, model = trained(with_lora(tiny(kind, dtype), **options), config)
    expected = logits(model)
    with model.disable_adapter():
        assert not torch.equal(logits(model), expected)
    assert not any("lora" in name for name in quantizer.quantizers())
    assert_same(logits(copy.deepcopy(model)), expected)
    assert_same(logits(quantizer.finalize()), expected)
    assert_same(logits(model.merge_and_unload()), expected)
    assert_same(logits(quantizer.finalize()), expected)


def test_adapters_that_come_after_prepare():
    quantizer, model = trained(tiny(), llm("int4_group"), with_lora)
    expected, merged = logits(model), model.merge_and_unload()
    assert_same(logits(merged), expected)
    plain = quantizer.strip()
    for layer in plain.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = qk.block_fake_quant(layer.weight.data, "int4_group")
    assert_same(logits(plain), expected)


@pytest.mark.parametrize("config", [llm("int4_group"), W4])
@pytest.mark.parametrize("runs_first", [False, True])
def test_trained_adapters_that_are_loaded_onto_a_prepared_model(config, runs_first):
    def adapted(model):
        return with_lora(model, init_lora_weights=False)

    expected = logits(Quantizer(adapted(tiny()).merge_and_unload(), config).prepare(TOKENS))
    quantizer = Quantizer(tiny(), config)
    model = adapted(quantizer.prepare(TOKENS))
    if runs_first:
        assert_same(logits(model), expected)
    merged = model.merge_and_unload()
    assert_same(logits(quantizer.finalize()), expected)
    assert_same(logits(merged), expected)


@pytest.mark.parametrize("config", [llm("int4_group"), W4])
def test_such_a_model_resumes(config):
    model, fresh = trained(tiny(), config, with_lora)[1], with_lora(Quantizer(tiny(), config).prepare(TOKENS))
    fresh.load_state_dict(model.state_dict())
    assert fresh.qk_format_version == 2
    assert_same(logits(fresh), logits(model))


def test_a_tied_head_is_rounded_apart():
    model = with_lora(tiny(tie_word_embeddings=True), target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="tied to another module's"):
        quantizer, model = trained(model, llm("int4_group", None, "q8_0"))
    assert_same(logits(quantizer.finalize()), logits(model))


def test_with_rounding_off_it_is_peft_even_with_dropout():
    models = [with_lora(tiny(), lora_dropout=0.3, init_lora_weights=False).train() for _ in range(2)]
    (quantizer := Quantizer(models[0], llm("int4_group"))).prepare(TOKENS)
    quantizer.disable_fake_quant()
    for model in models:
        torch.manual_seed(1)
        model(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters() if p.requires_grad] for m in models))


def test_no_merged_weight_is_held_and_the_gradients_are_the_same():
    def step(save_codes, checkpointed=False):
        model = with_lora(tiny(), init_lora_weights=False).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        Quantizer(model, llm("int4_group").model_copy(update={"save_codes": save_codes})).prepare(TOKENS)
        held = memory_of(lambda: model(TOKENS, labels=TOKENS, use_cache=False).loss).held
        return held, [p.grad for p in model.parameters() if p.requires_grad]

    (little, ours), (much, expected) = step(True), step(False)
    assert much - little >= 0.9 * 4 * (64 * 64 + 3 * 64 * 128)  # the weights whose inputs need a gradient
    assert_same(ours, expected)
    assert_same(step(True, checkpointed=True)[1], expected)


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (llm("int4_group"), {"use_dora": True}, "not plain LoRA"),
        (QuantizerConfig(execution_mode="eager"), {}, "adapters are quantized too"),
    ],
)
def test_what_cannot_be_merged_exactly_is_named(config, options, reason):
    with pytest.warns(UserWarning, match=f"merging will change what was trained: .*{reason}"):
        Quantizer(with_lora(tiny(), **options), config).prepare(TOKENS)


def test_export_asks_for_the_merge_and_a_mixed_batch_is_refused(tmp_path):
    quantizer, model = trained(with_lora(tiny()), llm("int4_group"))
    with pytest.raises(ValueError, match=r"merge_and_unload\(\)"):
        quantizer.export_compressed_tensors(tmp_path)
    with pytest.raises(ValueError, match="adapter_names"):
        model(TOKENS, adapter_names=["default", "__base__"])
