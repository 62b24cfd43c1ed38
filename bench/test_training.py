"""Whole training steps on real networks. A row's size is that of its batch."""

import pytest

from rows import Layout, Row
from trainees import convolutional, llama, smollm2, training_contest

IMAGES = (16, 3, 96, 96)

# How to make a row's models, and the most that qk may take of float's time and of its memory held.
ROWS = {
    Layout("ResNet-18", IMAGES): (convolutional, 1.12, 0.75),
    Layout("ResNet-18, frozen", IMAGES): (convolutional, 1.05, 0.35),
    Layout("MobileNetV2", IMAGES): (convolutional, 1.15, 0.55),
    Layout("MobileNetV2, frozen", IMAGES): (convolutional, 1.0, 0.20),
    Layout("Llama", (1, 512)): (llama, 1.08, 0.92),
    Layout("SmolLM2-135M", (2, 256)): (smollm2, None, None),
}


@pytest.mark.parametrize("row", [Row("training", layout) for layout in ROWS], ids=str)
def test_training(race, row):
    """Whole training steps."""
    make, most_time, most_memory = ROWS[row.layout]
    with make(row.layout) as trainees:
        targets = {"float": most_time} if most_time else {}
        race(training_contest(trainees, targets=targets, memory_target=most_memory, seconds=120))
