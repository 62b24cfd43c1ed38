"""Time the ops, train a small network through a schedule, and turn it into integers."""

from __future__ import annotations

import sys
import timeit
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import qk
from qk._ops.native import _C
from qk._text import format_table

if TYPE_CHECKING:
    from qk.quantization import Quantizer

_TEST_IMAGES = 450
_EPOCHS = 12
_PHASES = {0: "observing", 3: "fake-quant", 9: "ranges frozen"}  # by their first epoch


def _network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, 10),
    )


def _train(images: Tensor, labels: Tensor) -> tuple[Quantizer, nn.Module]:
    from tqdm import tqdm

    from qk.quantization import ModuleQuantizerConfig, Quantizer, QuantizerConfig
    from qk.quantization.config import QATSchedule

    observe, rounding, freeze = _PHASES
    schedule = QATSchedule(
        enable_observer=observe, enable_fake_quant=rounding, disable_observer=freeze, freeze_batch_norm=freeze
    )
    config = QuantizerConfig(global_config=ModuleQuantizerConfig(qat_schedule=schedule), quantize_bias=True)
    quantizer = Quantizer(_network(), config)
    model = quantizer.prepare((images[:64],))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    # Weights that still moved fast would outgrow their frozen ranges.
    decay = torch.optim.lr_scheduler.StepLR(optimizer, step_size=freeze, gamma=0.02)
    with quantizer.training_mode(), tqdm(range(_EPOCHS), unit="epoch") as epochs:
        for epoch in epochs:
            if epoch in _PHASES:
                epochs.set_description(_PHASES[epoch])
            for batch in torch.randperm(len(images)).split(32):
                loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            epochs.set_postfix(loss=f"{loss.item():.3f}")
            decay.step()
            quantizer.step()
    return quantizer, model.eval()


def _report_training() -> None:
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    test, train = torch.randperm(len(images)).tensor_split([_TEST_IMAGES])
    print(
        f"\nTraining a CNN on {len(train)} handwritten digits, with 8-bit weights and activations", flush=True
    )
    quantizer, prepared = _train(images[train], labels[train])
    print(f"\n{quantizer.summary()}\n")
    with torch.no_grad():
        for name, model in {"fake-quant": prepared, "integer": quantizer.finalize()}.items():
            correct = model(images[test]).argmax(dim=1) == labels[test]
            print(f"{name + ' accuracy':21}{correct.float().mean():.1%}")
    print(f"\n{quantizer.compare(images[test])}")


def _microseconds(*contenders: Callable[[], Tensor]) -> list[float]:
    """The best time of each, taken in turns."""
    turns = [[min(timeit.repeat(run, number=1, repeat=4)) for run in contenders] for _ in range(8)]
    return [min(times) * 1e6 for times in zip(*turns, strict=True)]


def _report_speed() -> None:
    x = torch.randn(1 << 20)
    q, accumulator = qk.quant(x, 0.02), (x * 30_000).int()

    def to_int8(t: Tensor) -> Tensor:
        return t.round_().add_(3).clamp_(-128, 127).to(torch.int8)

    contests = {
        "fake_quant": (
            lambda: qk.fake_quant(x, 0.02, 3),
            lambda: torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -128, 127),
        ),
        "quant": (lambda: qk.quant(x, 0.02, 3), lambda: to_int8(x * 50)),
        "dequant": (lambda: qk.dequant(q, 0.02, 3), lambda: q.float().sub_(3).mul_(0.02)),
        "requant": (lambda: qk.requant(accumulator, 2e-5, 0, 0.02, 3), lambda: to_int8(accumulator * 1e-3)),
    }
    rows = [["", "qk", "torch", "speed-up"]]
    for op, contenders in contests.items():
        ours, theirs = _microseconds(*contenders)
        rows.append([f"  {op}", f"{ours:.0f} us", f"{theirs:.0f} us", f"{theirs / ours:.1f}x"])
    print(f"1M elements on {_C.active_isa()}, one thread", format_table(rows), sep="\n")


def run() -> int:
    if find_spec("sklearn") is None:
        print("The demo needs another package: pip install scikit-learn", file=sys.stderr)
        return 1
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more would mostly wait for each other, on so little work
    try:
        _report_speed()
        _report_training()
    finally:
        torch.set_num_threads(threads)
    return 0
