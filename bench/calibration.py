"""Calibrates a pretrained ResNet-18 in each way, on images with and without a faulty patch.

    PYTHONPATH=tests python bench/calibration.py

It downloads timm/resnet18.a1_in1k. The images are crops of scikit-learn's two sample photographs.
"""

from __future__ import annotations

import copy
import time
import warnings
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import Tensor, nn
from torch.ao.quantization import HistogramObserver

from networks import ResNet18  # type: ignore[import-not-found]  # it is in tests/
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.spec import FakeQuantizeImplBase

BATCHES, BATCH, SIDE = 8, 16, 224
PATCH, PATCH_VALUES = 8, (50, 200)  # in one image of each batch; other pixels are within ±2.7


def crops(count: int) -> Tensor:
    photos = (
        torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    corners = zip(*(torch.randint(size - SIDE, (count,)) for size in photos.shape[2:]), strict=True)
    chosen = [photos[index % 2, :, y : y + SIDE, x : x + SIDE] for index, (y, x) in enumerate(corners)]
    return torch.stack(chosen).sub(mean).div(deviation)


def calibrate(model: nn.Module, batches: Tensor, ranges: str) -> tuple[nn.Module, float]:
    """The prepared model, and the seconds from the first batch until it has its scales."""
    spec = QuantizationSpec(range_calculator_cls="minmax" if ranges == "torch" else ranges)  # type: ignore[arg-type]
    config = ModuleQuantizerConfig(op_input_spec={"*": spec}, op_output_spec={"*": spec})
    quantizer = Quantizer(copy.deepcopy(model), QuantizerConfig(global_config=config))
    prepared = quantizer.prepare(batches[0, :2])
    activations = [each for each in quantizer.quantizers().values() if not each.is_weight]
    observers = {each: watch(each) for each in activations if ranges == "torch"}
    start = time.perf_counter()
    with quantizer.calibration_mode(reset=True):
        for each in observers:
            each.disable_observer()
        for batch in batches:
            prepared(batch)
    for each, (observer, hook) in observers.items():
        each.scale, each.zero_point = observer.calculate_qparams()
        hook.remove()
    return prepared, time.perf_counter() - start


def watch(quantizer: FakeQuantizeImplBase) -> tuple[Any, Any]:
    """Has torch's observer see what the quantizer would, with the same scheme."""
    scheme = torch.per_tensor_affine if quantizer.spec.qscheme == "asymmetric" else torch.per_tensor_symmetric
    observer = HistogramObserver(dtype=torch.qint8, qscheme=scheme)
    return observer, quantizer.register_forward_hook(lambda _, __, y: observer(y))


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = ResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    clean, test = crops(BATCHES * BATCH).unflatten(0, (BATCHES, BATCH)), crops(64)
    data, exact = [clean], model(test)
    for value in PATCH_VALUES:
        data.append(clean.clone())
        data[-1][:, 0, :, 100 : 100 + PATCH, 100 : 100 + PATCH] = value

    print("| Ranges | Clean |", *(f"Patch of {value} |" for value in PATCH_VALUES), "Seconds |")
    for ranges in ("minmax", "percentile", "mse", "torch"):
        results = [calibrate(model, batches, ranges) for batches in data]
        ratios = [20 * (exact.norm() / (prepared(test) - exact).norm()).log10() for prepared, _ in results]
        seconds = min(seconds for _, seconds in results)
        print(f"| {ranges} |", *(f"{ratio:.1f} dB |" for ratio in ratios), f"{seconds:.1f} |")


if __name__ == "__main__":
    main()
