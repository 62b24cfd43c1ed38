"""Calls that torch's exporter would write wrongly, replaced while it traces them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qk._capture.aten import canonical

_POOL_ARGUMENTS = (
    "input",
    "kernel_size",
    "stride",
    "padding",
    "ceil_mode",
    "count_include_pad",
    "divisor_override",
)


class _Mender(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = canonical(getattr(func, "__name__", "").partition(".")[0]), kwargs or {}
        if name == "cat" and args:  # torch skips an empty vector, whatever the rank of the others
            args = [x for x in args[0] if x.dim() != 1 or x.numel()] or args[0], *args[1:]
        result = func(*args, **kwargs)
        if name in ("avg_pool2d", "avg_pool3d"):
            given = dict(zip(_POOL_ARGUMENTS, args, strict=False)) | kwargs
            if divisor := given.get("divisor_override"):
                return _window_sums(int(name[-2]), given, result.shape) / divisor
        return result


def _window_sums(rank: int, given: dict[str, Any], shape: Any) -> Tensor:
    """ONNX has no divisor. With enough zeros around the input, every window has its whole size."""

    def each(sizes: Any) -> list[int]:
        listed = [sizes] if isinstance(sizes, int) else list(sizes)
        return listed * (rank // len(listed))

    kernel, padding = each(given["kernel_size"]), each(given.get("padding", 0))
    stride = each(given.get("stride") or kernel)
    pads = [size for dim in reversed(range(rank)) for size in (padding[dim], padding[dim] + stride[dim] - 1)]
    means: Tensor = getattr(F, f"avg_pool{rank}d")(F.pad(given["input"], pads), kernel, stride)
    return means[tuple(map(slice, shape))] * math.prod(kernel)


@contextmanager
def mending(model: nn.Module) -> Iterator[None]:
    """Only the model's own calls are watched, and not the exporter's."""
    mode = _Mender()

    def enter(*_: Any) -> None:
        mode.__enter__()

    def leave(*_: Any) -> None:
        mode.__exit__(None, None, None)

    with model.register_forward_pre_hook(enter), model.register_forward_hook(leave, always_call=True):
        yield
