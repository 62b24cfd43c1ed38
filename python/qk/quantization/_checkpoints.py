"""Loading a checkpoint into a prepared model. If it is refused, qk's part of the state stays as it was."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qk._paths import joined
from qk._training.state import QPARAMS, RANGE
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase, check_saved_quantizers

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
        self._waiting: dict[str, Tensor] = {}
        vars(model)["load_state_dict"] = self.load_state_dict

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loading": None}

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        del vars(self._progress.placement.model)["load_state_dict"]

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        model, undo = self._progress.placement.model, self._snapshot()
        if not (args[0] if args else kwargs.get("strict", True)):
            state_dict = self._in_whole_pairs(state_dict)
        else:
            self._waiting.clear()
        try:
            return type(model).load_state_dict(model, state_dict, *args, **kwargs)
        except BaseException:
            undo()
            raise

    def _in_whole_pairs(self, shard: Any) -> Any:
        """Sharding may part a scale from its zero point. The first to come waits for the other."""
        model = self._progress.placement.model
        pairs = [
            [joined(path, name) for name in names]
            for path, module in model.named_modules()
            if isinstance(module, FakeQuantizeImplBase)
            for names in (RANGE, QPARAMS)
        ]
        if not (parted := [pair for pair in pairs if (pair[0] in shard) != (pair[1] in shard)]):
            return shard
        shard = copy.copy(shard)
        for pair in parted:
            given, other = pair if pair[0] in shard else pair[::-1]
            if other in self._waiting:
                shard[other] = self._waiting.pop(other)
            else:
                self._waiting[given] = shard.pop(given)
        return shard

    def _before(self, model: nn.Module, state: dict[str, Any], prefix: str, *reports: Any) -> None:
        placement, undo = self._progress.placement, self._snapshot()
        before = placement.version
        placement.set_version(self._progress.check_saved(state, prefix))
        # A checkpoint may lack the quantizers that its version does not use.
        for path, module in model.named_modules(prefix=prefix[:-1]):
            if getattr(module, "_is_bypassed", False):
                own = module.state_dict(prefix=f"{path}.")
                state.update(own if state.keys().isdisjoint(own) else {})
        try:
            check_saved_quantizers(model, state, prefix)
        except RuntimeError:
            placement.set_version(before)
            raise
        self._loading = reports[-1], undo

    def _after(self, *_: Any) -> None:
        assert self._loading is not None
        (errors, undo), self._loading = self._loading, None
        if errors:
            undo()
        else:
            self._progress.resume()

    def _snapshot(self) -> Callable[[], None]:
        """A function that brings the present state back."""
        progress, version = self._progress, self._progress.placement.version
        progress.write_counts()
        sites = [*progress.placement.sites, *(each.site for each in progress.placement.revised)]
        modules = [module for site in sites for module in site.quantizer.modules()]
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
            progress.placement.set_version(version)
            for table, name, tensor, memory, values in saved:
                tensor.data = values if memory.is_inference() else memory.copy_(values)
                table[name] = tensor
            for quantizer, always in by_hand.items():
                quantizer._track_flags()
                quantizer._always_observes = always
            progress.recount()

        return undo
