"""Which back end runs `torch.ops.qk.*`.

The native kernels are registered by their libraries. Choosing another back end registers Python kernels over
them, and leaving it removes those again, so the native path never pays for the choice.
"""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qk import _torch
from qk._ops import native
from qk._ops.backends import reference
from qk._ops.backends.kernels import Outputs, kernels
from qk._ops.backends.replay import remembering
from qk._ops.native import _C
from qk._ops.plan import Call

BACKENDS = ("native", "triton", "reference")

_chosen: str | None = None  # None: native where there is a native kernel, and otherwise Triton on CUDA
_overrides: torch.library.Library | None = None


def interpreting_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_missing(backend: str, device: str) -> str | None:
    """Why `backend` cannot run on this type of device here, or None if it can."""
    if device == "cuda" and not torch.cuda.is_available():
        return "torch finds no CUDA device" if torch.version.cuda else "this torch was built without CUDA"
    if backend == "reference":
        return None
    if device not in ("cpu", "cuda"):
        return f"it has no kernels for {device}"
    if backend == "native":
        return (native.CUDA_MISSING or native.why_unserved()) if device == "cuda" else None
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if device == "cpu" and not interpreting_triton():
        return (
            "Triton runs on CPU tensors only in its interpreter; set TRITON_INTERPRET=1 before importing it"
        )
    return None


def _run_triton(call: Call, outputs: Outputs) -> None:
    from qk.triton_kernels import run

    run(call, outputs)


_KERNELS = {
    "reference": kernels(reference.run),
    "triton": {op: remembering(kernel) for op, kernel in kernels(_run_triton).items()},
}
_usable: set[str] = set()  # the devices that the choice has been found to run on


def _public(op: str) -> str:
    return "qk." + op.strip("_").removesuffix("_out")


def _route(op: str, *args: Any, **kwargs: Any) -> Any:
    """The kernel for any call that a native one does not take."""
    on_device = None
    for value in (*args, *kwargs.values()):
        if not isinstance(value, Tensor):
            continue
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            kind = "quantized" if value.is_quantized else "nested" if value.is_nested else value.layout
            raise RuntimeError(f"{_public(op)}: a tensor is {kind}, but must be a plain strided one")
        if on_device is None and not value.is_cpu:
            on_device = value
    device = "cpu" if on_device is None else "cuda" if on_device.is_cuda else on_device.device.type
    if device == "cpu" and args[0].numel() == 0 and why_missing(_chosen or "native", device):
        return _KERNELS["reference"][op](*args, **kwargs)  # with no elements, it only checks the arguments
    backend = _chosen or "triton"
    if device not in _usable:
        tried = [_chosen] if _chosen else ["native", "triton"]
        if why_missing(backend, device):
            reasons = "; ".join(f"{each!r} cannot run, as {why_missing(each, device)}" for each in tried)
            raise RuntimeError(
                f"{_public(op)}: no kernel for {device} tensors: {reasons}. "
                "qk.use_backend('reference') would run it in plain torch"
            )
        if _chosen is None and native.CUDA_MISMATCH:
            warnings.warn(f"qk is using Triton on the GPU, as {native.CUDA_MISSING}", stacklevel=2)
        _usable.add(device)
    return _KERNELS[backend][op](*args, **kwargs)


def _register(library: torch.library.Library, key: str) -> None:
    for op in _KERNELS["reference"]:
        library.impl(op, partial(_route, op), key)


def _choose(backend: str | None) -> None:
    global _chosen, _overrides
    _chosen, _overrides = backend, None  # a library takes its kernels with it
    _usable.clear()
    _C.allow_shortcuts(backend in (None, "native"))
    _overrides = torch.library.Library("qk", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if backend not in (None, "native"):
            _register(_overrides, "CPU")
        if backend not in (None, "native") or native.CUDA_MISMATCH:
            _register(_overrides, "CUDA")


def _check_cards() -> None:
    """Runs as CUDA starts, and so before any op. Asking at import would break a later fork."""
    if reason := native.why_unserved():
        native.CUDA_MISSING, native.CUDA_MISMATCH = reason, True
        _C.allow_gpu_shortcuts(0)
        _choose(_chosen)


def _expect_available(backend: str, source: str) -> None:
    if backend not in BACKENDS:
        raise RuntimeError(f"{source}: the back end is {backend!r}, but must be one of {', '.join(BACKENDS)}")
    if (on_cpu := why_missing(backend, "cpu")) and (on_cuda := why_missing(backend, "cuda")):
        raise RuntimeError(
            f"{source}: the back end {backend!r} is not available. On the CPU, {on_cpu}. On CUDA, {on_cuda}"
        )


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs every qk op on "native", "triton" or "reference" kernels until the block ends.

    The choice holds for the whole process: for other threads, for compiled code, and for a backward pass that
    runs inside the block. Do not switch while another thread is calling an op. The `QK_BACKEND` environment
    variable makes the same choice at import.
    """
    _expect_available(name, "qk.use_backend")
    previous = _chosen
    _choose(name)
    try:
        yield
    finally:
        _choose(previous)


def chosen_backend() -> str | None:
    return _chosen


_register(native.LIBRARY, "CompositeExplicitAutograd")
if native.CUDA_MISSING is None:
    _torch.when_cuda_starts(_check_cards)
if _from_environment := os.environ.get("QK_BACKEND", "").lower():
    _expect_available(_from_environment, "QK_BACKEND")
    _choose(_from_environment)
