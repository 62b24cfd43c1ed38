"""For Lightning's Trainer."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from qk.integrations._run import TrainingRun
from qk.quantization import Quantizer

__all__ = ["QATCallback"]


class QATCallback(Callback):
    """Trains inside `quantizer.training_mode()`, and steps it after each batch that steps an optimizer."""

    def __init__(self, quantizer: Quantizer) -> None:
        self._run, self._steps_before = TrainingRun(quantizer), 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if getattr(callback, "_use_buffers", False):  # Lightning's WeightAveraging, by default
                raise ValueError(
                    f"QATCallback: give {type(callback).__name__} use_buffers=False. Quantizers' flags and "
                    "zero points are integers, which an average leaves behind, so it would validate in float"
                )
        self._run.begin(module)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self._steps_before = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step > self._steps_before:
            self._run.step()

    def on_train_end(self, *_: Any) -> None:
        self._run.end()

    def on_fit_end(self, *_: Any) -> None:
        self._run.rest()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._run.end(exception)
