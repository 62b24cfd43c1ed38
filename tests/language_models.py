"""Tiny language models of transformers, with random weights."""

import torch

TOKENS = torch.arange(24).view(2, 12) * 7 % 64


def tiny(kind="Llama", dtype=torch.float32, **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind != "GPT2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_lora(model, **options):
    import peft

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options}))
