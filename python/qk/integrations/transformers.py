"""For the Trainer of Hugging Face's transformers."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from qk.integrations._run import TrainingRun
from qk.quantization import Quantizer

__all__ = ["QATCallback"]


class QATCallback(TrainerCallback):
    """Trains inside `quantizer.training_mode()`, and steps it after each step of the optimizer."""

    def __init__(self, quantizer: Quantizer) -> None:
        self._run = TrainingRun(quantizer)

    def on_train_begin(self, *_: Any, **given: Any) -> None:
        self._run.begin(given["model"])

    def on_step_end(self, *_: Any, **given: Any) -> None:
        self._run.step()

    def on_train_end(self, *_: Any, **given: Any) -> None:
        self._run.end()
