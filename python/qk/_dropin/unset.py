"""The hosts' fused module finds its scale and zero point only as it rounds, so it may hold none.

With fake-quant off, it leaves them stale. Until fake-quant has first run they are 1 and 0, followed for each
further channel by uninitialized memory. qk rounds with those that are stored, so it finds them on arrival.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qk._formats import AffineFormat
from qk._training import qparams_of
from qk._training.state import QPARAMS, RANGE

_KEYS = ("fake_quant_enabled", *QPARAMS, *(f"activation_post_process.{name}" for name in (*RANGE, "eps")))


def unset_qparams(state_dict: Mapping[str, Any], prefix: str, format: AffineFormat) -> dict[str, Tensor]:
    """The entries to replace. None in another class's state, or in a malformed one, which loading refuses."""
    entries: list[Any] = [state_dict.get(prefix + key) for key in _KEYS]
    if not all(isinstance(entry, Tensor) and entry.numel() and not entry.is_meta for entry in entries):
        return {}
    flag, scale, zero_point, min_val, max_val, eps = entries
    fused = flag.dtype == torch.int64  # the other classes' flags are bytes
    if not fused or len({entry.numel() for entry in (scale, zero_point, min_val, max_val)}) > 1:
        return {}
    if flag.all() and not (scale.flatten()[0] == 1 and zero_point.flatten()[0] == 0):
        return {}
    found = qparams_of(min_val.float(), max_val.float(), format, eps.float())
    pairs = zip(QPARAMS, found, (scale, zero_point), strict=True)
    return {prefix + name: new.to(old.dtype).view(old.shape) for name, new, old in pairs}
