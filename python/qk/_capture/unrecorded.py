"""What a forward does that torch.export runs, and keeps no record of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qk import _torch


class HookWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.hooks_a_gradient = False
        self.hooks_saved_tensors = False  # as checkpoint() does
        self._hooked_outside = _torch.saved_tensor_hooks() is not None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # torch.cond compiles its branches, and this with them
            self.hooks_a_gradient |= func is Tensor.register_hook
            self.hooks_saved_tensors |= _torch.saved_tensor_hooks() is not None and not self._hooked_outside
        return func(*args, **(kwargs or {}))
