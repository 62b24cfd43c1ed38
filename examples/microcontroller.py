"""From a float network on Fashion-MNIST to a file that TFLite Micro runs, with the integer model's outputs.

    python examples/microcontroller.py /usr/share/datasets/fashion-mnist

The folder, the network and its training are those of fashion_mnist.py. It needs tflite-micro and qk's litert
extra.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from fashion_mnist import BATCH, Network, accuracy, predict, read_split, steps_in, train
from tflite_micro.python.tflite_micro import runtime
from torch import Tensor
from tqdm import tqdm

import qk
from qk.quantization import Quantizer, QuantizerConfig
from qk.quantization.config import QATSchedule


def run_on_device(interpreter: runtime.Interpreter, images: Tensor) -> Tensor:
    """As firmware would: it quantizes each image, and gets int8 scores."""
    source = interpreter.get_input_details(0)["quantization_parameters"]
    scale, zero_point = float(source["scales"][0]), int(source["zero_points"][0])
    pixels = qk.quant(images.permute(0, 2, 3, 1), scale, zero_point, divide=True, rounding="half_away")
    scores = []
    for image in tqdm(pixels.split(1), "TFLite Micro", leave=False, disable=None):
        interpreter.set_input(image.contiguous().numpy(), 0)
        interpreter.invoke()
        scores.append(torch.tensor(interpreter.get_output(0)))
    return torch.cat(scores)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the data set is")
    parser.add_argument("--output", type=Path, default=Path("fashion.tflite"), help="default: fashion.tflite")
    parser.add_argument("--epochs", type=int, default=4, help="of float training (default: 4)")
    options = parser.parse_args(arguments)
    if options.epochs < 1 or not options.output.parent.is_dir():
        parser.error("--epochs must be at least 1, and --output in a folder that exists")
    training, test = read_split(options.folder, "train"), read_split(options.folder, "t10k")

    torch.manual_seed(0)
    model = Network().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    train("float", model, training, options.epochs, 5e-3, lambda: None)
    print(f"float accuracy: {accuracy(predict(model.eval(), test), test)}")

    still = 1 + steps_in(training, 1) * 7 // 10
    schedule = QATSchedule(disable_observer=still, freeze_batch_norm=still)
    quantizer = Quantizer(model, QuantizerConfig.presets.litert(qat_schedule=schedule))
    prepared = quantizer.prepare(training.images[:BATCH])
    with quantizer.training_mode():
        train("QAT", prepared, training, 1, 1e-3, quantizer.step)
    quantizer.export_tflite(options.output)

    integer = quantizer.finalize("tflite_micro")
    last = quantizer.quantizers()["head.output"]
    expected = torch.cat(
        [qk.quant(integer(images), *last.calculate_qparams()) for images in test.images.split(BATCH)]
    )
    interpreter = runtime.Interpreter.from_file(str(options.output))
    scores = run_on_device(interpreter, test.images)
    changed = int((scores.argmax(1) != expected.argmax(1)).sum())
    print(f"TFLite Micro's accuracy: {accuracy(scores.argmax(1), test)}")
    print(f"predictions that differ from the integer model's: {changed:,} of {len(scores):,}")
    print(f"scores that differ: {int((scores != expected).sum()):,} of {scores.numel():,}")
    print(f"{options.output}: {options.output.stat().st_size:,} bytes", flush=True)
    interpreter.print_allocations()


if __name__ == "__main__":
    main()
