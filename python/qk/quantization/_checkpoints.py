"""Loading a checkpoint into a prepared model. If it is refused, qk's part of the state stays as it was."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qk.quantization.spec.fake_quantize import check_saved_quantizers

if TYPE_CHECKING:
    from qk.quantization._progress import Progress


class Loader:
    """qk's own checks run before anything is copied. torch refuses only after copying, which is then undone.

    Hooks see a wrong shape, also when a wrapper of the model is loaded. They cannot tell whether a missing
    key will be refused, so this stands in for the model's `load_state_dict` too.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress, model = progress, progress.placement.model
        self._hooks = [
            model.register_load_state_dict_pre_hook(self._before),
            model.register_load_state_dict_post_hook(self._after),
        ]
        self._loading: tuple[list[str], Callable[[], None]] | None = None  # torch's errors, and the undoing
        vars(model)["load_state_dict"] = self.load_state_dict

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loading": None}

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        del vars(self._progress.placement.model)["load_state_dict"]

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        model, undo = self._progress.placement.model, self._snapshot()
        try:
            return type(model).load_state_dict(model, *args, **kwargs)
        except BaseException:
            undo()
            raise

    def _before(self, model: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        self._progress.check_saved(state, prefix)
        check_saved_quantizers(model, state, prefix)
        self._loading = reports[-1], self._snapshot()

    def _after(self, *_: Any) -> None:
        assert self._loading is not None
        (errors, undo), self._loading = self._loading, None
        if errors:
            undo()
        else:
            self._progress.resume()

    def _snapshot(self) -> Callable[[], None]:
        """A function that brings the present state back."""
        progress = self._progress
        modules = [module for site in progress.placement.sites for module in site.quantizer.modules()]
        tables: list[Any] = [table for module in modules for table in (module._buffers, module._parameters)]
        places = [(table, name) for table in tables for name in table if table[name] is not None]
        places += [(progress.placement.model._buffers, name) for name in progress.BUFFERS]
        # A load may write to a tensor, give it other memory, or assign another in its place.
        saved: list[tuple[Any, str, Tensor, Tensor, Tensor]] = [
            (table, name, table[name], table[name].detach(), table[name].detach().clone())
            for table, name in places
        ]
        by_hand = {site.quantizer: site.quantizer._always_observes for site in progress.placement.sites}

        def undo() -> None:
            for table, name, tensor, memory, values in saved:
                tensor.data = values if memory.is_inference() else memory.copy_(values)
                table[name] = tensor
            for quantizer, always in by_hand.items():
                quantizer._track_flags()
                quantizer._always_observes = always
            progress.recount()

        return undo
