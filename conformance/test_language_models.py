"""A trained language model, loaded by transformers or quantized by its format's tool, is the one trained."""

import dataclasses
from itertools import product

import gguf
import pytest
import torch
import transformers
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import qk
from language_models import TOKENS, tiny, with_lora
from qk.deploy.export import compressed_tensors
from qk.quantization import Quantizer, QuantizerConfig

INT8 = dataclasses.replace(qk.FORMATS["int4_group"], element="int8", block=(1, -1))


def trained(model, *formats, head=None):
    """The Quantizer, and the prepared model's logits."""
    config = QuantizerConfig.presets.llm(*formats)
    if head:
        config.set_module_name("lm_head", QuantizerConfig.presets.llm(head).module_role_configs["layers"])
    quantizer = Quantizer(model, config)
    quantizer.prepare(TOKENS)
    with quantizer.training_mode():
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    with torch.no_grad():
        return quantizer, model(TOKENS).logits


def assert_loads(quantizer, logits, folder):
    quantizer.export_compressed_tensors(folder)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        torch.testing.assert_close(loaded(TOKENS).logits, logits, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        *product(["int4_group", INT8, "float8_row"], [torch.float32, torch.bfloat16]),
        *product(["mxfp8", "mxfp4", "nvfp4_ct"], [torch.bfloat16]),
        ("q4_0", torch.float32),
    ],
    ids=lambda each: str(getattr(each, "name", each)),
)
def test_from_pretrained_gives_the_trained_logits(format, dtype, tmp_path):
    assert_loads(*trained(tiny(dtype=dtype, tie_word_embeddings=True), format), tmp_path / "model")


@pytest.mark.parametrize("format", ["int4_group", "nvfp4_ct"])
def test_merged_adapters(format, tmp_path):
    model = with_lora(tiny(dtype=torch.bfloat16), init_lora_weights=False)
    quantizer, logits = trained(model, format)
    model.merge_and_unload()
    assert_loads(quantizer, logits, tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_in_another_format_and_several_shards(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(compressed_tensors, "_SHARD_BYTES", 8192)
    model = tiny(dtype=torch.bfloat16, tie_word_embeddings=tied)
    assert_loads(*trained(model, "mxfp4", head=INT8), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2


@pytest.mark.parametrize(
    ("kind", "formats", "message"),
    [
        ("Llama", ["nvfp4"], "cannot hold .*q_proj.weight, which is nvfp4. .*nvfp4_ct"),
        ("Llama", ["q4_1"], "cannot hold"),
        ("Llama", ["q8_0"], "would round the scales of .* to torch.bfloat16"),
        ("Llama", ["int4_group", "int8_token"], "is an activation"),
        ("GPT2", ["int4_group"], "c_attn.weight: .*only into Linear"),
        ("Llama", ["int4_group", None, "int4_group"], "embed_tokens.weight: .*only into Linear"),
    ],
)
def test_a_refusal_writes_nothing(kind, formats, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trained(tiny(kind, torch.bfloat16), *formats)[0].export_compressed_tensors(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_float32_model_is_refused_a_format_that_unpacks_to_bfloat16(tmp_path):
    with pytest.raises(ValueError, match=r"Convert the model with \.bfloat16"):
        trained(tiny(), "mxfp4")[0].export_compressed_tensors(tmp_path)


def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(FileExistsError, match="new or empty folder"):
        trained(tiny(), "mxfp4")[0].export_compressed_tensors(tmp_path)


@pytest.mark.parametrize(
    ("format", "kind"), [("q8_0", "Q8_0"), ("q4_0", "Q4_0"), ("q4_1", "Q4_1"), ("gguf_mxfp4", "MXFP4")]
)
def test_gguf_quantizes_a_stripped_model_to_the_trained_one(format, kind):
    quantizer, logits = trained(tiny(), format)
    names, model, kind = list(quantizer.quantizers()), quantizer.strip(), gguf.GGMLQuantizationType[kind]
    for weight in (model.get_parameter(name).data for name in names):
        weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    assert torch.equal(model(TOKENS).logits, logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchao_does_too(dtype):
    quantizer, logits = trained(tiny(dtype=dtype), "int4_group")
    model = quantizer.strip()
    quantize_(model.model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    with torch.no_grad():
        assert torch.equal(model(TOKENS).logits, logits)
