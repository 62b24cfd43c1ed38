"""Writes a Hugging Face model as a compressed-tensors folder: a config, and packed safetensors."""

from __future__ import annotations

import json
import os
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qk._ops.block_functions import block_dequant, block_quant, pack, tensor_scale
from qk._paths import joined
from qk._training.sharded import is_dtensor
from qk.deploy.evaluation import progress_bar
from qk.deploy.extras import require
from qk.quantization._eager.lora import adapted_layers
from qk.quantization._eager.placement import EagerPlacement, QuantizerContainer
from qk.quantization._placement import Placement
from qk.quantization._progress import Progress
from qk.quantization._running import is_sharded
from qk.quantization.spec._formats import FormatQuantizer

_SHARD_BYTES = 2**30  # one is held in memory at a time
_HOLDS = "It holds int4_group, float8_row, mxfp8, mxfp4 and nvfp4_ct, and int4_group with other widths"
# By a format's element and how it stores a scale: the container's name for it.
_FLOATS = {
    ("e4m3", "input"): "float-quantized",
    ("e4m3", "e8m0"): "mxfp8-quantized",
    ("e2m1", "e8m0"): "mxfp4-pack-quantized",
    ("e2m1", "e4m3"): "nvfp4-pack-quantized",
}
_FIXED_BLOCKS = {"e8m0": (32, "torch.uint8"), "e4m3": (16, "torch.float8_e4m3fn")}


class _Scheme(NamedTuple):
    container: str
    bits: int
    block: int  # -1 is a row
    storage: str

    def as_group(self, targets: list[str]) -> dict[str, Any]:
        strategy = "tensor_group" if self.storage == "e4m3" else "channel" if self.block == -1 else "group"
        weights = {
            "num_bits": self.bits,
            "type": "int" if self.container == "pack-quantized" else "float",
            "strategy": strategy,
            "group_size": None if self.block == -1 else self.block,
            "symmetric": True,
            "dynamic": False,
            "scale_dtype": _FIXED_BLOCKS.get(self.storage, (0, None))[1],
        }
        return {"targets": targets, "weights": weights, "format": self.container}


@torch.no_grad()
def write(placement: Placement, folder: str | os.PathLike[str]) -> None:
    model: Any = getattr(
        placement.model, "get_base_model", lambda: placement.model
    )()  # inside PEFT's wrapper
    if not (isinstance(placement, EagerPlacement) and hasattr(model, "save_pretrained")):
        raise ValueError(
            "export_compressed_tensors needs a transformers model that was prepared in eager mode"
        )
    if adapted_layers(model):
        raise ValueError("the model has LoRA adapters. Call its merge_and_unload(), and then export")
    quantizers = _weight_quantizers(placement, model)
    schemes = {name: _scheme_of(each, model.get_submodule(name).weight) for name, each in quantizers.items()}
    folder = Path(folder).resolve()
    if not folder.parent.is_dir() or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise FileExistsError(f"cannot write {folder}: it must be a new or empty folder, in one that exists")

    tensors, sharded = _tensors(model, quantizers, schemes), is_sharded(model)
    if sharded and torch.distributed.get_rank() > 0:
        deque(tensors, maxlen=0)  # every rank has a part in gathering them
    else:
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (new := Path(scratch, folder.name)).mkdir()
            _write_shards(tensors, new)
            _write_configs(model, schemes, new)
            new.replace(folder)
    if sharded:
        torch.distributed.barrier()


def _weight_quantizers(placement: EagerPlacement, model: nn.Module) -> dict[str, Any]:
    """By their modules' names."""
    names = {module: name for name, module in model.named_modules()}
    storable = [weight for weight in placement.storable if weight.quantizer]
    stored = {weight.quantizer for weight in storable}
    for site in placement.sites:
        if not site.quantizer.is_weight:
            raise ValueError(
                f"export_compressed_tensors writes only weights, but {site.name} is an activation. A loader "
                "would round it in its own way, or not at all. Use strip(), or train with activations=None"
            )
        if site.quantizer not in stored:
            raise ValueError(
                f"cannot export {site.name}: it is computed, or the model also reads it in float"
            )
    for weight in storable:
        if not isinstance(weight.owner, nn.Linear) or weight.attribute != "weight":
            raise ValueError(
                f"cannot export {joined(names[weight.owner], weight.attribute)}: transformers loads packed "
                "weights only into Linear layers. Leave it float, or use strip() and the format's own tool"
            )
    if not storable:
        raise ValueError("export_compressed_tensors found no quantized weight")
    return {names[weight.owner]: weight.quantizer for weight in storable}


def _scheme_of(quantizer: Any, weight: Tensor) -> _Scheme:
    if isinstance(quantizer, FormatQuantizer) and not quantizer._observes:
        format = quantizer.format_for(weight)
        rows, block = format.block or (0, 0)
        is_integer = format.element.startswith("int") and format.storage not in _FIXED_BLOCKS
        container = "pack-quantized" if is_integer else _FLOATS.get((format.element, format.storage))
        fits = (
            rows == 1 and block == _FIXED_BLOCKS.get(format.storage, (block,))[0] and format.offset == "none"
        )
        if container and fits and format.tensor_scale == ("divisor" if format.storage == "e4m3" else None):
            return _Scheme(container, format.bits, block, format.storage)
    raise ValueError(f"compressed-tensors cannot hold {quantizer.name}, which is {quantizer.spec}. {_HOLDS}")


def _tensors(
    model: nn.Module, quantizers: dict[str, Any], schemes: dict[str, _Scheme]
) -> Iterator[tuple[str, Tensor]]:
    """A tied tensor comes once, unless it is packed: the loader ties only plain weights."""
    ours = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, QuantizerContainer)
    )
    state = model.state_dict(keep_vars=True)
    keys, written = [key for key in state if not key.startswith(ours) and key not in Progress.BUFFERS], set()
    with progress_bar("export", keys, 1, unit="tensor") as bar:
        for key in keys:
            module, _, attribute = key.rpartition(".")
            if attribute == "weight" and module in quantizers:
                packed = _packed(quantizers[module], schemes[module], _whole(state[key]))
                yield from ((joined(module, name), tensor) for name, tensor in packed.items())
            elif id(state[key]) not in written:
                written.add(id(state[key]))
                yield key, _whole(state[key])
            bar.update()


def _whole(tensor: Any) -> Any:
    return (tensor.full_tensor() if is_dtensor(tensor) else tensor).detach()


def _packed(quantizer: FormatQuantizer, scheme: _Scheme, weight: Tensor) -> dict[str, Tensor]:
    format = quantizer.format_for(weight)
    codes, scale, _ = block_quant(weight, format)
    whole = tensor_scale(weight, format) if format.tensor_scale else None
    trained = block_dequant(codes, scale, None, format, whole, dtype=weight.dtype)
    if not trained.isfinite().all():
        raise ValueError(f"cannot export {quantizer.name}: it holds NaN or infinity")
    if scheme.storage in _FIXED_BLOCKS and weight.dtype != torch.bfloat16:
        raise ValueError(
            f"compressed-tensors unpacks {quantizer.spec} to bfloat16, but the model is {weight.dtype}. "
            "Convert the model with .bfloat16()"
        )
    if (
        scheme.storage not in _FIXED_BLOCKS
    ):  # the loader holds the scales, and multiplies, in the model's dtype
        scale = scale.to(weight.dtype)
        loaded = codes.to(weight.dtype).unflatten(1, (scale.shape[1], -1)) * scale.unsqueeze(2)
        if not torch.equal(loaded.flatten(1), trained):
            raise ValueError(
                f"compressed-tensors would round the scales of {quantizer.name} to {weight.dtype}. {_HOLDS}"
            )

    tensors = {"weight_scale": scale.view(torch.uint8) if scheme.storage == "e8m0" else scale}
    if whole is not None:
        tensors["weight_global_scale"] = whole.reshape(1)
    if scheme.container != "pack-quantized":
        return tensors | ({"weight": codes} if scheme.bits == 8 else {"weight_packed": pack(codes, 4)})
    # Biased codes, in whole words of 32 bits for each row.
    rows = pack((codes.short() + 2 ** (scheme.bits - 1)).byte(), scheme.bits)
    words = nn.functional.pad(rows, (0, -rows.shape[1] % 4)).view(torch.int32)
    return tensors | {"weight_packed": words, "weight_shape": torch.tensor(weight.shape)}


def _write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    save_file = require("safetensors.torch", "export_compressed_tensors").save_file
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = held = count = 0

    def flush(name: str) -> None:
        save_file(shard, folder / name, {"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for key, tensor in tensors:
        if shard and held + tensor.nbytes > _SHARD_BYTES:
            flush(f"model-{(count := count + 1):05}.safetensors")
            held = 0
        shard[key], held, total = tensor.cpu().contiguous(), held + tensor.nbytes, total + tensor.nbytes
    flush(f"model-{count + 1:05}.safetensors" if count else "model.safetensors")
    if count:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _write_configs(model: Any, schemes: dict[str, _Scheme], folder: Path) -> None:
    targets = defaultdict(list)
    for name, scheme in schemes.items():
        targets[scheme].append(name)
    containers = {scheme.container for scheme in targets}
    config = json.loads(model.config.to_json_string())
    config |= {
        "architectures": [type(model).__name__.removeprefix("FSDP")],
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    if model.get_output_embeddings() in map(model.get_submodule, schemes):
        config["tie_word_embeddings"] = False
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": containers.pop() if len(containers) == 1 else "mixed-precision",
        "config_groups": {f"group_{n}": s.as_group(names) for n, (s, names) in enumerate(targets.items())},
        "ignore": [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n not in schemes],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
