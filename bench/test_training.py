"""Whole training steps on real networks. A row's size is that of its batch."""

import pytest
import torch

from allocator import memory_of
from contest import Contest
from rows import Layout, Row
from trainees import Trainee, convolutional, llama

IMAGES = (16, 3, 96, 96)

# How to make a row's models, and the most that qk may take of float's time and of its memory held.
ROWS = {
    Layout("ResNet-18", IMAGES): (convolutional, 1.12, 0.75),
    Layout("ResNet-18, frozen", IMAGES): (convolutional, 1.05, 0.35),
    Layout("MobileNetV2", IMAGES): (convolutional, 1.15, 0.55),
    Layout("MobileNetV2, frozen", IMAGES): (convolutional, 1.0, 0.20),
    Layout("Llama", (1, 512)): (llama, 1.08, 0.92),
}


def training_step(trainee: Trainee):
    """Gives the loss. The learning rate is 0, so that every turn does the same work on the same numbers."""
    optimizer = torch.optim.SGD(trainee.model.parameters(), lr=0.0)

    def step():
        (loss := trainee.loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


@pytest.mark.parametrize("row", [Row("training", layout) for layout in ROWS], ids=str)
def test_training(race, row):
    """Whole training steps."""
    make, most_time, most_memory = ROWS[row.layout]
    with make(row.layout) as trainees:
        steps = {name: training_step(trainee) for name, trainee in trainees.items()}
        memory = {}
        for name, trainee in trainees.items():
            steps[name]()
            memory[name] = memory_of(trainee.loss)
            trainee.model.zero_grad()
        ours = steps.pop("qk")
        baselines = {name: steps.pop(name) for name in [*steps] if name.startswith(("float", "qk"))}
        contest = Contest(
            ours,
            steps,
            baselines,
            {"float": most_time},
            share=1,
            step=0.3,
            memory=memory,
            memory_target=most_memory,
            seconds=60,
        )
        race(contest)
