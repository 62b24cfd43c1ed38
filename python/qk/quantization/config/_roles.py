"""The parts of a language model, found by the conventions of Hugging Face's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from torch import nn

Role = Literal["layers", "embeddings"]


def modules_with(role: Role, modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    """The embeddings are the token table and the head. The layers are all other matrices worth quantizing."""
    ends = [getattr(end, "base_layer", end) for end in _embeddings(modules)]
    if role == "embeddings":
        return ends
    return [
        module
        for name, module in modules.items()
        if module not in ends and (_is_matrix(module) or stacks_of(module)) and not why_spared(name, modules)
    ]


def stacks_of(module: nn.Module) -> list[str]:
    """Its parameters that hold a matrix for each expert of a mixture."""
    own = module.named_parameters(recurse=False) if "Experts" in type(module).__name__ else ()
    return [name for name, parameter in own if parameter.dim() == 3]


def _embeddings(modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    model = modules[""]
    if hasattr(model, "get_input_embeddings"):
        ends = [getattr(model, f"get_{end}_embeddings")() for end in ("input", "output")]
        return [module for module in ends if module is not None]
    tables = [module for module in modules.values() if isinstance(module, nn.Embedding)]
    return [
        module
        for name, module in modules.items()
        if name.rpartition(".")[2] in ("lm_head", "head")
        or any(getattr(module, "weight", None) is table.weight for table in tables[:1])
    ]


def _is_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def why_spared(name: str, modules: Mapping[str, nn.Module]) -> str | None:
    """Why rounding the module's weight would cost accuracy and save next to nothing, if it would."""
    parent, _, own = name.rpartition(".")
    if is_adapter(name):
        return "it is a LoRA adapter"
    if "router" in name.split(".") or (own.endswith("gate") and hasattr(modules[parent], "experts")):
        return "it is a router, whose rounding would send tokens to other experts"
    return "it is a norm's gain" if "Norm" in type(modules[name]).__name__ else None


def is_adapter(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))
