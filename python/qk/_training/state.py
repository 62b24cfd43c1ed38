"""Sizing and loading the tensors that a step updates.

The range is the buffers `min_val` and `max_val`. Per channel or block they are empty, and the scale and zero
point have one element, until the first tensor or a checkpoint gives their shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qk._formats import AffineFormat
from qk._training.step import State

RANGE = ("min_val", "max_val")
QPARAMS = ("scale", "zero_point")
FLAGS = ("fake_quant_enabled", "observer_enabled")
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def unobserved_range(shape: tuple[int, ...], device: torch.device | None = None) -> dict[str, Tensor]:
    """The two buffers by name. The shape is () per tensor, and (0,) if it is not yet known."""
    state = State.unobserved(shape, device or torch.get_default_device())
    return {"min_val": state.min_val, "max_val": state.max_val}


def replace(module: nn.Module, name: str, value: Tensor) -> None:
    """The tensor keeps its identity if it can, since an optimizer or DataParallel's replica may hold it."""
    old = getattr(module, name)
    plain = (
        not torch.compiler.is_compiling() and type(old) is type(value) is Tensor and not old.is_inference()
    )
    if plain or name in module._parameters:
        old.data = value
    else:
        module._buffers[name] = value


def size_range(owner: nn.Module, shape: tuple[int, ...], device: torch.device) -> None:
    with torch.inference_mode(False):  # a tensor made in that mode could not be trained with or loaded into
        for name, end in unobserved_range(shape, device).items():
            replace(owner, name, end)


def expect_floats(module: nn.Module, x: Tensor) -> None:
    if not (isinstance(x, Tensor) and x.dtype in FLOATS):
        what = f"has dtype {x.dtype}" if isinstance(x, Tensor) else f"is of type {type(x).__name__}"
        raise RuntimeError(
            f"{type(module).__name__}: x {what}, but must be float32, bfloat16, float16 or float64"
        )


def refuse_shape(who: str, sized: Sequence[int], needed: Sequence[int], x: Tensor, advice: str = "") -> None:
    def groups(shape: Sequence[int]) -> str:
        return f"{shape[0]} channels" if len(shape) == 1 else f"groups of shape {list(shape)}"

    raise RuntimeError(
        f"{who} holds state for {groups(sized)}, "
        f"but x, of shape {list(x.shape)}, has {groups(needed)}{advice}"
    )


class _Damaged(Exception):
    """Says what is wrong with a checkpoint."""


Places = Mapping[str, tuple[nn.Module, str]]  # each tensor's module and its key in a checkpoint, by its name


def checked_entries(
    places: Places, format: AffineFormat, state_dict: Mapping[str, Any], prefix: str
) -> dict[str, Tensor]:
    """A module's entries, as it will hold them. It changes nothing, and raises RuntimeError for damage."""
    own = {name: getattr(module, name) for name, (module, _) in places.items()}
    saved = {name: state_dict[key] for name, (_, key) in places.items() if key in state_dict}
    try:
        saved = {name: _converted(name, value, own[name]) for name, value in saved.items()}
        saved = _fitted(saved, own, format)
        if not any(value.is_meta for value in saved.values()):
            _check_values(saved, format)
    except _Damaged as fault:
        where = f" of {prefix[:-1]!r}" if prefix else ""
        raise RuntimeError(f"cannot load the quantization state{where}: {fault}") from None
    return saved


def prepare_to_load(places: Places, format: AffineFormat, state_dict: dict[str, Any], prefix: str) -> None:
    """Checks a module's entries, then gives them and its tensors like shapes, so that copying cannot fail."""
    for name, value in checked_entries(places, format, state_dict, prefix).items():
        module, key = places[name]
        state_dict[key], own = value, getattr(module, name)
        if value.shape != own.shape or own.is_inference():
            with torch.inference_mode(False):
                replace(module, name, own.detach().new_empty(value.shape))


def _converted(name: str, value: Any, own: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise _Damaged(f"{name} is of type {type(value).__name__}, but must be a tensor")
    if value.is_complex() or value.is_quantized or value.is_floating_point() != own.is_floating_point():
        kind = "a floating-point" if own.is_floating_point() else "an integer"
        raise _Damaged(f"{name} has dtype {value.dtype}, but must have {kind} dtype")
    if value.dtype == own.dtype:
        return value
    converted = value.to(own.dtype)
    if not (value.is_floating_point() or value.is_meta or torch.equal(converted.to(value.dtype), value)):
        raise _Damaged(f"{name} has values that do not fit {own.dtype}")
    return converted


def _fitted(saved: dict[str, Tensor], own: Mapping[str, Tensor], format: AffineFormat) -> dict[str, Tensor]:
    """The saved tensors, in the shapes that the module will have."""
    for first, second in (RANGE, QPARAMS):
        if (first in saved) != (second in saved):
            raise _Damaged(f"it has only one of {first} and {second}")
        if first in saved and saved[first].shape != saved[second].shape:
            shapes = f"{list(saved[first].shape)} and {list(saved[second].shape)}"
            raise _Damaged(f"{first} and {second} have shapes {shapes}, but must have the same")

    fitted, per_tensor = dict(saved), format.per_tensor
    for name, value in saved.items():
        if per_tensor or name not in (*RANGE, *QPARAMS):
            if value.numel() != 1:
                raise _Damaged(f"{name} has shape {list(value.shape)}, but must have one element")
            fitted[name] = value if value.shape == own[name].shape else value.reshape(own[name].shape)
    if per_tensor or (shape := _agreed_shape(saved, own)) is None:
        return fitted
    if 0 in shape or (len(shape) != 1 if format.axis is not None else not shape):
        raise _Damaged(f"it has shape {list(shape)}, but must have one element for each channel or block")

    # What was saved before its first tensor takes the shape that the rest has.
    if "min_val" in saved and saved["min_val"].numel() == 0:
        fitted.update(unobserved_range(shape, saved["min_val"].device))
    if "scale" in saved and saved["scale"].shape != shape:
        fitted.update({name: saved[name].reshape(()).expand(shape).contiguous() for name in QPARAMS})
    return fitted


def _agreed_shape(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> tuple[int, ...] | None:
    shapes = {
        f"{whose} {name}": tuple(tensors[name].shape)
        for whose, tensors in (("the saved", saved), ("the module's", own))
        for name, unsized in (("min_val", 0), ("scale", 1))
        if name in tensors and tensors[name].numel() != unsized
    }
    if len(set(shapes.values())) > 1:
        listed = ", ".join(f"{what} has shape {list(shape)}" for what, shape in shapes.items())
        raise _Damaged(f"the channel counts differ: {listed}")
    return next(iter(shapes.values()), None)


def _check_values(saved: Mapping[str, Tensor], format: AffineFormat) -> None:
    def expect(name: str, valid: Tensor, rule: str) -> None:
        if not valid.all():
            raise _Damaged(f"{name} holds {saved[name][~valid].flatten()[0].item()}, but must be {rule}")

    for name, value in saved.items():
        if name in ("scale", "eps"):
            expect(name, value.isfinite() & (value > 0), "finite and positive")
        elif name in FLAGS:
            expect(name, (value == 0) | (value == 1), "0 or 1")
        elif name == "zero_point":
            inside = (format.quant_min <= value) & (value <= format.quant_max)
            expect(name, inside, f"in [{format.quant_min}, {format.quant_max}]")
    if "min_val" in saved:
        low, high = saved["min_val"], saved["max_val"]
        unobserved = (low == torch.inf) & (high == -torch.inf)
        expect("min_val", unobserved | low.isfinite(), "finite")
        expect("max_val", unobserved | high.isfinite(), "finite")
        in_order = low - high <= 2 * (_last_bit(low) + _last_bit(high))
        expect("min_val", unobserved | in_order, "at most max_val")


def _last_bit(values: Tensor) -> Tensor:
    """The largest power of two that divides each, which bounds the error of the sum that gave it.

    `old + 1 * (new - old)` can miss `new` by that much. So a constant batch may leave the ends crossed.
    """
    fraction, exponent = torch.frexp(values.nan_to_num(0, 0, 0))
    bits = (fraction * 2**24).int()
    return torch.ldexp((bits & -bits).double(), exponent - 24).where(bits != 0, torch.inf)
