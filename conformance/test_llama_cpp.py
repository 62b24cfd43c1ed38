"""The guide's `llama-quantize` commands give the trained values, and leave the other tensors as they were."""

import shutil
import subprocess

import gguf
import pytest
import torch

from language_models import TOKENS, tiny
from qk.quantization import Quantizer, QuantizerConfig

pytestmark = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp on the PATH")

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)


def gguf_name(name):
    return NAMES.get_name(name, try_suffixes=[".weight"])


def write_floats(model, path):
    """As much of a Llama as llama-quantize reads."""
    writer, config = gguf.GGUFWriter(path, "llama"), model.config
    writer.add_block_count(1)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in model.named_parameters():
        writer.add_tensor(gguf_name(name), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ends_as(kind):
    return f"--token-embedding-type {kind} --output-tensor-type {kind}"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("formats", "flags", "kind"),
    [
        (["q4_0"], ends_as("f32"), "Q4_0"),
        (["q4_1"], ends_as("f32"), "Q4_1"),
        (["q8_0"], ends_as("f32"), "Q8_0"),
        (["q4_0", None, "q8_0"], ends_as("q8_0"), "Q4_0"),
        (["gguf_mxfp4"], ends_as("f32"), "MXFP4_MOE"),
    ],
)
def test_it_gives_the_trained_model(formats, flags, kind, tied, tmp_path):
    quantizer = Quantizer(model := tiny(tie_word_embeddings=tied), QuantizerConfig.presets.llm(*formats))
    logits = quantizer.prepare(TOKENS)(TOKENS).logits
    write_floats(quantizer.strip(), floats := tmp_path / "floats.gguf")
    command = "llama-quantize", "--pure", *flags.split(), floats, tmp_path / "packed.gguf", kind
    subprocess.run(command, check=True, timeout=60)

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "packed.gguf").tensors}
    for name, weight in model.named_parameters():
        tensor = tensors[gguf_name(name)]
        weight.data = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert torch.equal(model(TOKENS).logits, logits)
