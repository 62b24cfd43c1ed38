"""Places quantizers in a model, and switches them on and off."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import qk
from qk.quantization import _eager, _graph, _integer
from qk.quantization._doubts import doubts
from qk.quantization._placement import Placement, is_within
from qk.quantization._progress import Context, Flags, Progress, has_progress, set_flags
from qk.quantization._running import copy_of, in_mode, run_example
from qk.quantization._summary import summarize
from qk.quantization.config import ExecutionMode, QuantizerConfig
from qk.quantization.spec import FakeQuantizeImplBase

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Quantizer:
    """Quantization-aware training, or calibration, of one model. docs/quantizer.md is its reference.

    Args:
        config: By default, int8 weights and activations in graph mode.
        process_group: Merge ranges across its ranks at each `step()` and on leaving a context.
    """

    def __init__(
        self,
        model: nn.Module,
        config: QuantizerConfig | None = None,
        *,
        process_group: ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(config, QuantizerConfig | None):
            raise TypeError(f"config must be a QuantizerConfig, not {type(config).__name__}")
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise TypeError(
                f"process_group must be a ProcessGroup that this rank is in, not {process_group!r}"
            )
        self._model, self._group = model, process_group
        self._config = QuantizerConfig() if config is None else config
        self._progress: Progress | None = None

    def prepare(self, example_inputs: tuple[Any, ...] | Tensor, dynamic_shapes: Any = None) -> nn.Module:
        """Returns the model to train: a new one in graph mode, and the given one in eager mode.

        If it fails, the given model is as it was.

        Args:
            example_inputs: The forward's positional arguments. They are the ranges' first batch.
            dynamic_shapes: For graph mode, as `torch.export.export` takes them.
        """
        if self._progress is not None or has_progress(self._model):
            raise RuntimeError("the model is already prepared; make a new Quantizer for a float model")
        inputs = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
        if not isinstance(inputs, tuple):
            raise TypeError(
                f"example_inputs must be a tuple of the forward's arguments, not {type(inputs).__name__}"
            )
        with torch.inference_mode(False):  # or the new state could never be updated
            self._example, self._dynamic_shapes = copy_of(inputs), dynamic_shapes
            placement = self._place()
            for doubt in doubts(self._model, self._config, placement):
                warnings.warn(doubt, stacklevel=2)
            placement.install()
            self._progress = Progress(placement)
        return placement.model

    def _place(self) -> Placement:
        if self._config.execution_mode is ExecutionMode.EAGER:
            if self._dynamic_shapes is not None:
                warnings.warn(
                    "dynamic_shapes has no effect in eager mode, where any shape runs", stacklevel=3
                )
            return _eager.place(self._model, self._config, self._example)
        placement = _graph.place(self._model, self._config, copy_of(self._example), self._dynamic_shapes)
        for site in placement.sites:
            set_flags(site, Flags(observer=True, fake_quant=False))
        run_example(placement.model, self._example)
        return placement

    @contextmanager
    def training_mode(self, model: nn.Module | None = None) -> Iterator[None]:
        """Train mode, with each quantizer following its schedule, or fully on if it has none.

        Args:
            model: The prepared model, or a wrapper of it such as DDP.
        """
        with self._context("training_mode", Context.TRAINING, model):
            yield

    @contextmanager
    def calibration_mode(self, model: nn.Module | None = None) -> Iterator[None]:
        """Eval mode, with every observer on and only the weights rounded. `model` is as for training."""
        with self._context("calibration_mode", Context.CALIBRATION, model):
            yield

    @contextmanager
    def _context(self, method: str, context: Context, model: nn.Module | None) -> Iterator[None]:
        progress = self._prepared(method)
        if progress.context is not Context.NONE:
            raise RuntimeError(f"{method}() cannot be nested in {progress.context.name.lower()}_mode()")
        model = progress.placement.model if model is None else model
        if not isinstance(model, nn.Module) or progress.placement.model not in model.modules():
            raise ValueError(f"{method}() takes the model that prepare() returned, or a wrapper of it")
        with in_mode(model, training=context is Context.TRAINING):
            try:
                progress.enter(context)
                yield
                self._merge_ranges(progress)  # not after an exception, which the other ranks may not have had
            finally:
                progress.enter(Context.NONE)

    def step(self) -> None:
        """Adds 1 to the count and applies the schedules. Call it after each batch, or after each epoch."""
        progress = self._prepared("step")
        if progress.context is not Context.TRAINING:
            raise RuntimeError("step() must be called inside training_mode()")
        if not progress.has_schedule:
            warnings.warn(
                "step() switches nothing, since no module's config has a qat_schedule", stacklevel=2
            )
        self._merge_ranges(progress)
        progress.advance()

    @property
    def step_count(self) -> int:
        """The calls of `step()` so far, with those of a loaded checkpoint."""
        return self._prepared("step_count").count

    def _merge_ranges(self, progress: Progress) -> None:
        if self._group is not None:
            qk.sync_ranges(progress.placement.model, self._group)

    def enable_observer(self, module: nn.Module | None = None) -> None:
        """For the whole model or one submodule. The four toggles are for configs with no schedule."""
        for quantizer in self._to_toggle("enable_observer", module):
            quantizer.enable_observer()

    def disable_observer(self, module: nn.Module | None = None) -> None:
        """See `enable_observer`."""
        for quantizer in self._to_toggle("disable_observer", module):
            quantizer.disable_observer()

    def enable_fake_quant(self, module: nn.Module | None = None) -> None:
        """See `enable_observer`."""
        for quantizer in self._to_toggle("enable_fake_quant", module):
            quantizer.enable_fake_quant()

    def disable_fake_quant(self, module: nn.Module | None = None) -> None:
        """See `enable_observer`."""
        for quantizer in self._to_toggle("disable_fake_quant", module):
            quantizer.disable_fake_quant()

    def _to_toggle(self, method: str, module: nn.Module | None) -> list[FakeQuantizeImplBase]:
        progress = self._prepared(method)
        if progress.has_schedule:
            raise RuntimeError(
                f"{method}() would fight the config's qat_schedule; use step(), or a config with no schedule"
            )
        placement = progress.placement
        if module is None:
            return [site.quantizer for site in placement.sites]
        if not isinstance(module, nn.Module):
            raise TypeError(f"{method}() takes a submodule of the model, not {type(module).__name__}")
        inside = set(module.modules())
        everything = chain(placement.model.named_modules(), self._model.named_modules())
        names = [name for name, candidate in everything if candidate in inside]
        if not names:
            raise ValueError(f"{method}() was given a {type(module).__name__} that is not part of the model")
        chosen = [
            site.quantizer
            for site in placement.sites
            if site.quantizer is module
            or any(is_within(owner, name) for owner in site.owners for name in names)
        ]
        if not chosen:
            warnings.warn(f"{method}() switches nothing, since {names[0]!r} has no quantizers", stacklevel=3)
        return chosen

    def quantizers(self) -> dict[str, FakeQuantizeImplBase]:
        """Each fake-quant module, by a name such as "fc.weight"."""
        return {site.name: site.quantizer for site in self._prepared("quantizers").placement.sites}

    def summary(self) -> str:
        """A table of the quantizers, and one of what stayed float and why."""
        progress = self._prepared("summary")
        return summarize(progress.placement, progress.count)

    def finalize(self, target: str = "xnnpack") -> nn.Module:
        """A new module that stores integers. In graph mode it computes as `target`, from `qk.TARGETS`."""
        return _integer.finalize(self._prepared("finalize").placement, target)

    def compare(self, inputs: Any, target: str = "xnnpack") -> _integer.Comparison:
        """How far `finalize(target)` is from the fake-quant model, layer by layer.

        Args:
            inputs: A tensor, a tuple of the forward's arguments, or an iterable of such batches.
        """
        return _integer.compare(self._prepared("compare").placement, inputs, target)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with QuantizeLinear and DequantizeLinear nodes, for any batch size."""
        placement = self._prepared("export_onnx").placement
        _integer.export_onnx(placement, copy_of(self._example), path, self._dynamic_shapes)

    def _prepared(self, method: str) -> Progress:
        if self._progress is None:
            raise RuntimeError(f"call prepare() before {method}")
        return self._progress
