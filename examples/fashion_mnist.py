"""From a float network to integers on Fashion-MNIST, and how many predictions change on the way.

    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist

The folder holds the four *-ubyte.gz files, as in Debian's dataset-fashion-mnist. It needs onnxruntime and
qk's onnx extra.
"""

from __future__ import annotations

import argparse
import copy
import gzip
import math
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.config import QATSchedule
from qk.quantization.spec import PerChannelGranularity

BATCH = 128
CALIBRATION_BATCHES = 16


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


def read_idx(path: Path) -> Tensor:
    """An IDX file of bytes: 0, 0, 8, the rank, each size as a big-endian int32, then the values."""
    data = bytearray(gzip.decompress(path.read_bytes()))
    if len(data) < 4 or data[:3] != b"\0\0\x08":
        raise ValueError("it is not an IDX file of bytes")
    shape = struct.unpack_from(f">{data[3]}i", data, 4)
    return torch.frombuffer(data, dtype=torch.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def read_split(folder: Path, name: str) -> Split:
    tensors = []
    for path in (folder / f"{name}-images-idx3-ubyte.gz", folder / f"{name}-labels-idx1-ubyte.gz"):
        try:
            tensors.append(read_idx(path))
        except (OSError, EOFError, ValueError, RuntimeError, struct.error) as error:
            raise SystemExit(f"cannot read {path}: {error}") from None
    images, labels = tensors
    return Split((images.unsqueeze(1) / 255 - 0.286) / 0.353, labels.long())


def conv_bn(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = conv_bn(inputs, outputs, 3, stride), conv_bn(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else conv_bn(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv_bn(1, 16, 3, stride=2)
        self.blocks = nn.Sequential(Block(16, 32, stride=2), Block(32, 32, stride=1))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.pool(self.blocks(F.relu(self.stem(x)))).flatten(1))
        return logits


def steps_in(data: Split, epochs: int) -> int:
    return epochs * math.ceil(len(data.labels) / BATCH)


def train(
    name: str, model: nn.Module, data: Split, epochs: int, rate: float, after_step: Callable[[], object]
) -> None:
    steps = steps_in(data, epochs)
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = (batch for _ in range(epochs) for batch in torch.randperm(len(data.labels)).split(BATCH))
    for batch in tqdm(batches, name, steps, leave=False, disable=None):
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
        decay.step()
        after_step()


def prepare(
    model: nn.Module, data: Split, bits: int, schedule: QATSchedule | None
) -> tuple[Quantizer, nn.Module]:
    """Quantizes a copy of the model, and calibrates its ranges."""
    weight = QuantizationSpec(dtype=getattr(torch, f"int{bits}"), granularity=PerChannelGranularity())
    layers = ModuleQuantizerConfig(op_state_spec={"weight": weight}, qat_schedule=schedule)
    quantizer = Quantizer(copy.deepcopy(model), QuantizerConfig(global_config=layers, quantize_bias=True))
    first, *rest = data.images.split(BATCH)[:CALIBRATION_BATCHES]
    prepared = quantizer.prepare((first,))
    with quantizer.calibration_mode(), torch.no_grad():
        for images in rest:
            prepared(images)
    return quantizer, prepared


def train_quantized(model: nn.Module, data: Split, bits: int, epochs: int) -> tuple[Quantizer, nn.Module]:
    """Lets the ranges settle, rounds from then on, and ends with the ranges and batch norms held still."""
    steps = steps_in(data, epochs)
    still = math.ceil(steps * 0.7)
    schedule = QATSchedule(enable_fake_quant=steps // 20, disable_observer=still, freeze_batch_norm=still)
    quantizer, prepared = prepare(model, data, bits, schedule)
    with quantizer.training_mode():
        train(f"W{bits}A8", prepared, data, epochs, 1e-3, quantizer.step)
    return quantizer, prepared


def predict(model: Callable[[Tensor], Tensor], data: Split) -> Tensor:
    with torch.no_grad():
        return torch.cat([model(images).argmax(1) for images in data.images.split(BATCH)])


def in_onnxruntime(quantizer: Quantizer) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2's products may saturate
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantizer.export_onnx(path)
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda images: torch.from_numpy(session.run(None, {name: images.numpy()})[0])


def accuracy(predictions: Tensor, data: Split) -> str:
    return f"{(predictions == data.labels).double().mean():.2%}"


def print_row(name: str, *cells: object) -> None:
    print(f"{name:<20}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def evaluate(name: str, quantizer: Quantizer, prepared: nn.Module, data: Split) -> None:
    fake_quant = predict(prepared.eval(), data)
    integer = predict(quantizer.finalize(target="onnxruntime"), data)
    runtime = predict(in_onnxruntime(quantizer), data)
    changed = [int((integer != other).sum()) for other in (fake_quant, runtime)]
    print_row(name, accuracy(fake_quant, data), accuracy(integer, data), *changed)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data set is")
    parser.add_argument("--epochs", type=int, default=4, help="of float training (default: 4)")
    parser.add_argument("--qat-epochs", type=int, default=1, help="for each weight width (default: 1)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if min(options.epochs, options.qat_epochs) < 1:
        parser.error("--epochs and --qat-epochs must be at least 1")
    training, test = read_split(options.folder, "train"), read_split(options.folder, "t10k")

    torch.manual_seed(options.seed)
    model = Network().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    train("float", model, training, options.epochs, 5e-3, lambda: None)
    print(f"Accuracy on {len(test.labels):,} images, and the integer model's predictions that differ:\n")
    print_row("model", "in PyTorch", "in integers", "vs fake-quant", "vs onnxruntime")
    print_row("float", accuracy(predict(model.eval(), test), test))

    for bits in (8, 4):
        evaluate(f"W{bits}A8 post-training", *prepare(model, training, bits, None), test)
        quantizer, prepared = train_quantized(model, training, bits, options.qat_epochs)
        evaluate(f"W{bits}A8 QAT", quantizer, prepared, test)
    print(f"\nW4A8 QAT, layer by layer:\n\n{quantizer.compare(test.images[:BATCH], target='onnxruntime')}")


if __name__ == "__main__":
    main()
