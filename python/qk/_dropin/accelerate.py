"""Moves a model that torch or torchao has prepared onto qk's kernels."""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import nn

from qk._dropin.fake_quantize import FakeQuantize, FixedQParamsFakeQuantize, FusedMovingAvgObsFakeQuantize
from qk._dropin.settings import check_simulable
from qk._dropin.unset import unset_qparams
from qk._text import first_few
from qk._training import FakeQuantModule
from qk._training.hosts import host_name, is_host_instance

_Model = TypeVar("_Model", bound=nn.Module)
_REPLACEMENTS = {
    cls.__name__: cls for cls in (FakeQuantize, FusedMovingAvgObsFakeQuantize, FixedQParamsFakeQuantize)
}


def accelerate(model: _Model) -> _Model:
    """Turns each of torch's or torchao's fake-quant modules in `model` into qk's, and returns `model`.

    Each stays the same object with a new class, so state, sharing, hooks and other references to it all hold.
    A warning names any that is left as it was, with the reason.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"qk.accelerate: model is of type {type(model).__name__}, but must be an nn.Module")
    left = defaultdict(list)
    for name, module in model.named_modules():
        if _is_torchao_qat(module):
            from qk._dropin.torchao_qat import take_over

            reason = take_over(module)
        elif (reason := _why_left(module)) is None and is_host_instance(module, "FakeQuantizeBase"):
            _convert(module)
        if reason:
            left[reason].append(name or "the model itself")
    if left:
        lines = "".join(f"\n  {reason}: {first_few(names)}" for reason, names in left.items())
        warnings.warn(f"qk.accelerate left these fake-quant modules as they were:{lines}", stacklevel=2)
    elif not any(
        isinstance(module, FakeQuantModule) or _is_torchao_qat(module) for module in model.modules()
    ):
        warnings.warn(
            "qk.accelerate found no fake-quant module. Prepare the model for QAT first", stacklevel=2
        )
    return model


def _is_torchao_qat(module: nn.Module) -> bool:
    """Whether it rounds for torchao's `quantize_` API. This goes by name, so that it imports nothing."""
    names = ("FakeQuantizerBase", "MXFakeQuantizedLinear", "NVFP4FakeQuantizedLinear")
    return any(
        cls.__module__.startswith("torchao.") and cls.__name__ in names for cls in type(module).__mro__
    )


def _why_left(module: Any) -> str | None:
    cls = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "it is scripted" if "FakeQuantize" in module.original_name else None
    if not is_host_instance(module, "FakeQuantizeBase"):
        return None
    if host_name(cls) not in _REPLACEMENTS:
        if "LearnableFakeQuantize" in cls.__name__:
            return "qk.LearnableFakeQuantize has other toggles and keys, so name it in the config instead"
        return f"{cls.__name__} may have behaviour of its own, which qk's class would lose"
    try:
        check_simulable(module.activation_post_process)
    except ValueError as error:
        return str(error)
    return None


def _convert(module: Any) -> None:
    module.__class__ = _REPLACEMENTS[type(module).__name__]
    module._stages = module._choose_stages()
    module._track_flags()
    # torch's modules follow .half(), and take whatever is assigned to them.
    module._buffers.update(scale=module.scale.float(), zero_point=module.zero_point.int())
    module.activation_post_process.float()
    if module._range_owner() is not None:
        module._buffers.update(unset_qparams(module.state_dict(), "", module._step.format))
