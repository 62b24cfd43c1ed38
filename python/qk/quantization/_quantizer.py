"""Places quantizers in a model, and switches them on and off."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qk._paths import is_within
from qk._training import sync_ranges
from qk.quantization._contexts import forgetting, warn_of_lag, warn_of_untrained
from qk.quantization._eager.placement import EagerPlacement
from qk.quantization._graph.placement import place
from qk.quantization._placement import Placement, Site
from qk.quantization._progress import Context, Progress, progress_of
from qk.quantization._running import all_or_nothing, by_position, copy_of, in_mode
from qk.quantization._summary import summarize
from qk.quantization.config import ExecutionMode, QuantizerConfig
from qk.quantization.spec import FakeQuantizeImplBase

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from qk.deploy import Comparison, Runtime, Sensitivity


class Quantizer:
    """Quantization-aware training, or calibration, of one model. See docs/reference/quantizer.md.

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

    def prepare(
        self, example_inputs: tuple[Any, ...] | Tensor | Mapping[str, Any], dynamic_shapes: Any = None
    ) -> nn.Module:
        """Returns the model to train: a new one in graph mode, and the given one in eager mode.

        If it fails, the given model is as it was.

        Args:
            example_inputs: The forward's arguments, by position or name. They are the ranges' first batch.
            dynamic_shapes: For graph mode, as `torch.export.export` takes them.
        """
        if self._progress is not None or progress_of(self._model):
            raise RuntimeError("the model is already prepared; make a new Quantizer for a float model")
        inputs = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
        inputs, keywords = by_position(self._model, inputs) if isinstance(inputs, Mapping) else (inputs, {})
        if not isinstance(inputs, tuple):
            raise TypeError(
                f"example_inputs must be a tuple or a dict of arguments, not {type(inputs).__name__}"
            )
        # Tensors made in inference mode could never be updated.
        with all_or_nothing(self._model), torch.inference_mode(False):
            (self._example, self._keywords), self._dynamic_shapes = (
                copy_of((inputs, keywords)),
                dynamic_shapes,
            )
            placement = self._place()
            placement.configs.expect_caches()
            for warning in placement.diagnostics():
                warnings.warn(warning, stacklevel=2)
            placement.install()
            progress = Progress(placement)
        self._progress = progress
        return placement.model

    def _place(self) -> Placement:
        if self._config.execution_mode is ExecutionMode.GRAPH:
            return place(self._model, self._config, self._example_for("graph mode"), self._dynamic_shapes)
        if self._config.runtime is not None:
            raise ValueError(f"a config with runtime={self._config.runtime!r} needs graph mode")
        if self._dynamic_shapes is not None:
            warnings.warn("dynamic_shapes has no effect in eager mode, where any shape runs", stacklevel=3)
        return EagerPlacement(self._model, self._config, self._example, self._keywords)

    def _example_for(self, user: str) -> tuple[Any, ...]:
        """A copy, which must have no keywords."""
        if self._keywords:
            name = next(iter(self._keywords))
            raise TypeError(
                f"example_inputs has {name!r}, which the forward does not take by position, as {user} needs"
            )
        return copy_of(self._example)

    def training_mode(self, model: nn.Module | None = None) -> AbstractContextManager[None]:
        """Train mode, with each quantizer following its schedule, or fully on if it has none.

        While the prepared model is in eval mode, as it is for validation, no range moves.

        Args:
            model: The prepared model, or a wrapper of it such as DDP.
        """
        return self._context("training_mode", Context.TRAINING, model)

    def calibration_mode(
        self, model: nn.Module | None = None, *, reset: bool = False
    ) -> AbstractContextManager[None]:
        """Eval mode, with every observer on and only the weights rounded. `model` is as for training.

        Args:
            reset: First forget the ranges so far, and with them the example.
        """
        return self._context("calibration_mode", Context.CALIBRATION, model, reset)

    @contextmanager
    def _context(
        self, method: str, context: Context, model: nn.Module | None, reset: bool = False
    ) -> Iterator[None]:
        progress = self._prepared(method)
        if progress.context is not Context.NONE:
            raise RuntimeError(f"{method}() cannot be nested in {progress.context.name.lower()}_mode()")
        model = progress.placement.model if model is None else model
        if not isinstance(model, nn.Module) or progress.placement.model not in model.modules():
            raise ValueError(f"{method}() takes the model that prepare() returned, or a wrapper of it")
        sites, writes = progress.placement.sites, progress.watch.writes()
        with in_mode(model, training=context is Context.TRAINING), forgetting(sites if reset else []):
            try:
                progress.enter(context)
                yield
                self._merge_ranges(progress)  # not after an exception, which the other ranks may not have had
            finally:
                progress.enter(Context.NONE)
        if context is Context.CALIBRATION:
            warn_of_lag(sites)
        else:
            warn_of_untrained(sites)
            progress.watch.left_training(writes)

    def step(self) -> None:
        """Adds 1 to the count and applies the schedules. Call it after each batch, or after each epoch."""
        progress = self._prepared("step")
        if progress.context is not Context.TRAINING:
            raise RuntimeError("step() must be called inside training_mode()")
        if not progress.has_schedule:
            warnings.warn(
                "step() switches nothing, since no module's config has a qat_schedule", stacklevel=2
            )
        self._advance(progress)

    def _advance(self, progress: Progress) -> None:
        self._merge_ranges(progress)
        progress.advance()

    @property
    def step_count(self) -> int:
        """The calls of `step()` so far, with those of a loaded checkpoint."""
        return self._prepared("step_count").count

    def _merge_ranges(self, progress: Progress) -> None:
        if self._group is not None:
            sync_ranges(progress.placement.model, self._group)

    def enable_observer(self, module: nn.Module | None = None) -> None:
        """For the whole model or one submodule. The four toggles are for configs with no schedule."""
        self._toggle("enable_observer", module)

    def disable_observer(self, module: nn.Module | None = None) -> None:
        """See `enable_observer`."""
        self._toggle("disable_observer", module)

    def enable_fake_quant(self, module: nn.Module | None = None) -> None:
        """See `enable_observer`."""
        self._toggle("enable_fake_quant", module)

    def disable_fake_quant(self, module: nn.Module | None = None) -> None:
        """See `enable_observer`."""
        self._toggle("disable_fake_quant", module)

    def _toggle(self, method: str, module: nn.Module | None) -> None:
        progress = self._prepared(method)
        if progress.has_schedule:
            raise RuntimeError(
                f"{method}() would fight the config's qat_schedule; use step(), or a config with no schedule"
            )
        progress.watch.is_on = False
        for site in progress.placement.sites if module is None else self._sites_in(method, module):
            getattr(site.quantizer, method)()

    def _sites_in(self, method: str, module: nn.Module) -> list[Site]:
        if not isinstance(module, nn.Module):
            raise TypeError(f"{method}() takes a submodule of the model, not {type(module).__name__}")
        placement = self._prepared(method).placement
        inside = set(module.modules())
        everything = chain(placement.model.named_modules(), self._model.named_modules())
        names = [name for name, candidate in everything if candidate in inside]
        if not names:
            raise ValueError(f"{method}() was given a {type(module).__name__} that is not part of the model")
        chosen = [
            site
            for site in placement.sites
            if site.quantizer is module
            or any(is_within(owner, name) for owner in site.owners for name in names)
        ]
        if not chosen:
            warnings.warn(f"{method}() switches nothing, since {names[0]!r} has no quantizers", stacklevel=4)
        return chosen

    def quantizers(self) -> dict[str, FakeQuantizeImplBase]:
        """Each fake-quant module, by a name such as "fc.weight"."""
        return {site.name: site.quantizer for site in self._prepared("quantizers").placement.sites}

    def summary(self) -> str:
        """A table of the quantizers, and one of what stayed float and why."""
        progress = self._prepared("summary")
        return summarize(progress.placement, progress.count)

    def finalize(self, target: Any = "xnnpack", model: Any = None) -> nn.Module:
        """A new module that stores integers. The two arguments may come in either order.

        Args:
            target: In graph mode, what it computes as: a name from `qk.TARGETS`, or a `Runtime`.
            model: The prepared model by default. It may be a copy of that, such as a moving average.
        """
        from qk.deploy.methods import finalize

        if isinstance(target, nn.Module):
            target, model = model or "xnnpack", target
        progress: Any = self._prepared("finalize")
        if model is not None and not (isinstance(model, nn.Module) and (progress := progress_of(model))):
            raise ValueError("finalize() takes the model that prepare() returned, a copy of it, or a wrapper")
        return finalize(progress, target)

    def compare(self, inputs: Any, target: str | Runtime = "xnnpack") -> Comparison:
        """How far `finalize(target)` is from the fake-quant model, layer by layer.

        Args:
            inputs: A tensor, a tuple of the forward's arguments, or an iterable of such batches.
        """
        from qk.deploy.methods import compare

        return compare(self._prepared("compare"), inputs, target)

    def sensitivity(self, inputs: Any) -> Sensitivity:
        """What each quantizer alone costs the output, the worst first. `inputs` is as for `compare`."""
        from qk.deploy.sensitivity import sensitivity

        return sensitivity(self._prepared("sensitivity").placement.model, inputs)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with QuantizeLinear and DequantizeLinear nodes, for any batch size."""
        from qk.deploy.methods import export_onnx

        export_onnx(
            self._prepared("export_onnx"), self._example_for("export_onnx"), path, self._dynamic_shapes
        )

    def export_tflite(
        self, path: str | os.PathLike[str], *, batch_size: int = 1, float_io: bool = False
    ) -> None:
        """Writes the model for LiteRT and TFLite Micro. Images go in and come out as NHWC.

        Args:
            float_io: Take and give float32, in place of the integers of the first and last quantizers.
        """
        from qk.deploy.methods import export_tflite

        export_tflite(self._prepared("export_tflite"), copy_of(self._example), path, batch_size, float_io)

    def export_compressed_tensors(self, folder: str | os.PathLike[str]) -> None:
        """Writes a Hugging Face model with its weights packed, for `from_pretrained` and vLLM."""
        from qk.deploy.export.compressed_tensors import write

        write(self._prepared("export_compressed_tensors").placement, folder)

    def strip(self) -> nn.Module:
        """Takes the quantizers off, and returns the given model with its trained float weights.

        This Quantizer is then as it was before `prepare`.
        """
        progress = self._prepared("strip")
        if progress.context is not Context.NONE:
            raise RuntimeError(f"strip() cannot be called inside {progress.context.name.lower()}_mode()")
        if isinstance(placement := progress.placement, EagerPlacement):
            progress.detach()
            placement.uninstall()
        else:  # `.to(device)` gives the prepared model buffers of its own
            tensors = chain(placement.model.named_parameters(), placement.model.named_buffers())
            own = self._model.state_dict().keys()
            self._model.load_state_dict({name: each for name, each in tensors if name in own}, strict=False)
        self._progress = None
        return self._model

    def _prepared(self, method: str) -> Progress:
        if self._progress is None:
            raise RuntimeError(f"call prepare() before {method}")
        return self._progress
