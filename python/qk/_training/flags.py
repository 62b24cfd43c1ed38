"""A flag's value on the host, with as little waiting for a GPU as can be."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from qk._torch import version_of

_known = WeakIdKeyDictionary()  # from a flag on a GPU to a version of it, and its value then


def set_flag(flag: Tensor, value: bool) -> None:
    flag.fill_(value)
    if not (flag.is_cpu or flag.is_meta or flag.is_inference() or torch.compiler.is_compiling()):
        _known[flag] = version_of(flag), value


def read_flag(flag: Tensor) -> bool:
    return bool(flag) if flag.is_cpu or flag.is_inference() else read_remembering(flag)


def read_remembering(flag: Tensor) -> bool:
    """What writes to one flag mostly writes to all, as a checkpoint or DDP does. One wait reads them all."""
    if _known.setdefault(flag, (None, False))[0] != version_of(flag):
        stale = [
            f for f, (version, _) in _known.items() if f.device == flag.device and version != version_of(f)
        ]
        for each, value in zip(stale, torch.cat([f.view(1) for f in stale]).tolist(), strict=True):
            _known[each] = version_of(each), bool(value)
    return bool(_known[flag][1])
