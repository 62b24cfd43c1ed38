"""The module that `finalize` returns in graph mode."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from qk.quantization._graph.module import GraphModel


class IntegerModel(GraphModel):
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Runs before any submodule's, so that a refused state changes nothing. torch would cast integers."""
        for name, ours in self.state_dict(prefix=prefix).items():
            if not isinstance(saved := state_dict.get(name), Tensor):
                continue
            same_kind = saved.dtype == ours.dtype or (saved.is_floating_point() and ours.is_floating_point())
            if not same_kind or saved.shape != ours.shape:
                raise RuntimeError(
                    f"{name} was saved as {saved.dtype} {list(saved.shape)}, but is {ours.dtype} "
                    f"{list(ours.shape)} in this model. The state must come from finalize(), with the same "
                    "architecture and config."
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
