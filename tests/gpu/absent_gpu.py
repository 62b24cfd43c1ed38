"""A Triton driver for an H100 that is not there. Kernels are compiled for it, and their launches are noted.

Its tensors are on the meta device. To the planner these are like a GPU's: it cannot read them, and they may
be of any size.
"""

from types import SimpleNamespace

from triton.backends.compiler import GPUTarget


def h100(on_launch=lambda *launch: None):
    """`on_launch` gets the grid, the stream, the kernel, four values of Triton's, and the arguments."""
    return SimpleNamespace(
        get_current_device=lambda: "absent H100",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: on_launch,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
            load_binary=lambda name, code, shared, device: (object(), (name, hash(code)), 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )
