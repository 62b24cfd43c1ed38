"""Whole training steps on a GPU, with batches that fill it. A row's size is that of its batch."""

import pytest

from rows import Layout, Row
from trainees import convolutional, llama, training_contest

IMAGES = (128, 3, 224, 224)
ROWS = {
    Layout("ResNet-18", IMAGES): convolutional,
    Layout("ResNet-18, frozen", IMAGES): convolutional,
    Layout("MobileNetV2", IMAGES): convolutional,
    Layout("MobileNetV2, frozen", IMAGES): convolutional,
    Layout("Llama", (4, 2048)): llama,
}


@pytest.mark.parametrize("row", [Row("training", layout) for layout in ROWS], ids=str)
def test_gpu_training(race, row):
    """Whole training steps on the GPU."""
    with ROWS[row.layout](row.layout, "cuda") as trainees:
        race(training_contest(trainees, seconds=2))
