"""Before each forward pass, DistributedDataParallel overwrites every buffer with rank 0's.

That would erase what the other ranks have observed, so ranges, scales and zero points are taken off its list.
"""

from __future__ import annotations

import weakref

from torch.nn.parallel import DistributedDataParallel

from qk import _torch

_told: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def keep_ranges_local() -> None:
    """Acts on the wrapper whose forward pass is running, if there is one, and on all the modules in it."""
    wrapper = _torch.running_ddp()
    if wrapper is None or wrapper in _told:
        return
    _told.add(wrapper)
    local = {
        id(buffer)
        for module in wrapper.module.modules()
        if hasattr(module, "_local_buffers")
        for buffer in module._local_buffers()
    }
    buffers = wrapper.module.named_buffers(remove_duplicate=False)
    wrapper.parameters_to_ignore.update(name for name, buffer in buffers if id(buffer) in local)
