"""The fake quantizers that torchao's `quantize_(model, QATConfig(...))` installs, on qk's kernels.

Each class derives from the one that it replaces, so torchao's `convert` still knows it, and each reads the
config at every call, as torchao's does. This module imports torchao, and so is loaded only for a model that
already has its modules.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torchao.prototype import qat as prototypes
from torchao.quantization import granularity
from torchao.quantization.qat import fake_quantizer

from qk._formats import FLOAT_DTYPES
from qk._training.formats import round_and_note

_FLOAT6 = {"fp6_e2m3": "e2m3", "fp6_e3m2": "e3m2"}


def _word(value: Any) -> str:
    """The last word of a dtype's or an enum's name."""
    return str(value).rpartition(".")[2].lower()


def _float8_format(element: str, block: str, least_amax: float | None, dtype: torch.dtype) -> str:
    """torchao raises amax to a bound, in x's dtype. That is the same as raising the scale to that bound's."""
    name = f"float8_row,element={element},block={block}"
    if not least_amax:
        return name
    info = torch.finfo(dtype)
    step = info.eps * max(2.0 ** (math.frexp(least_amax)[1] - 1), info.smallest_normal)
    least = round(least_amax / step) * step / (448 if element == "e4m3" else 57344)
    return f"{name},min_scale={least!r}" if least > 2.0**-149 else name


class IntxFakeQuantizer(fake_quantizer.IntxFakeQuantizer):  # type: ignore[misc]
    @staticmethod
    def why_not(module: Any) -> str | None:
        config = module.config
        per_token, element = isinstance(config.granularity, granularity.PerToken), _word(config.dtype)
        if not config.is_dynamic:
            return "its scales are static or learned, and a format finds its own in each call"
        if config.is_symmetric == per_token:
            return "qk has torchao's symmetric groups and channels, and its asymmetric tokens"
        if element in ("int1", "uint1") or (element.startswith("u") and not per_token):
            return f"no format rounds to {element} as it does"
        narrow = config.zero_point_precision is not None and config.zero_point_precision.itemsize == 1
        if _word(config.zero_point_domain) != "int" or (narrow and element.startswith("u")):
            return "its zero point is not a plain integer"
        return None

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        if not self.enabled:
            return x
        if config.scale_precision not in (None, torch.float32, x.dtype) or self.why_not(self):
            warnings.warn(
                f"qk has no format for {config} on {x.dtype}, so torchao's own code runs", stacklevel=1
            )
            return super().forward(x)  # type: ignore[no-any-return]
        name = "int8_token" if isinstance(config.granularity, granularity.PerToken) else "int4_group"
        name += f",element={_word(config.dtype)},block=1x{getattr(config.granularity, 'group_size', -1)}"
        if config.scale_precision == torch.float32:
            name += ",arithmetic=reciprocal"
        if config.eps is not None:
            name += f",min_scale={float(config.eps)!r}" if config.eps else ",min_scale=none"
        return round_and_note(self, name, x)


class Int4WeightFakeQuantizer(fake_quantizer.Int4WeightFakeQuantizer):  # type: ignore[misc]
    @staticmethod
    def why_not(module: Any) -> str | None:
        known = module.config.activation_dtype in (torch.bfloat16, torch.float8_e4m3fn)
        return None if known else f"no format has {module.config.activation_dtype}"

    def forward(self, w: Tensor) -> Tensor:
        if not self.enabled:
            return w
        block = f"block=1x{self.config.group_size}"
        if self.config.activation_dtype == torch.bfloat16:
            return round_and_note(self, f"int4_weight_only,{block}", w)
        w = round_and_note(self, _float8_format("e4m3", "1x-1", 1e-12, w.dtype), w)
        return round_and_note(self, f"int4_group,{block},divisor=8,min_scale=1e-6", w)


class Float8FakeQuantizer(fake_quantizer.Float8FakeQuantizer):  # type: ignore[misc]
    @staticmethod
    def why_not(module: Any) -> str | None:
        return None if module.config.dtype in FLOAT_DTYPES else f"no format has {module.config.dtype}"

    def forward(self, x: Tensor) -> Tensor:
        config = self.config
        if not self.enabled:
            return x
        dims = (
            [config.granularity.dim % x.dim()]
            if isinstance(config.granularity, granularity.PerRow)
            else [*range(x.dim())]
        )
        block = "x".join(["-1" if dim in dims else "1" for dim in range(x.dim())])
        name = _float8_format(FLOAT_DTYPES[config.dtype].name, block, config.hp_value_lb, x.dtype)
        if config.hp_value_ub is None:
            return round_and_note(self, name, x)
        amax = (
            torch.linalg.vector_norm(x.detach(), math.inf, dims)
            .clamp(max=config.hp_value_ub)
            .float()
            .contiguous()
        )
        return round_and_note(self, name, x, None, -amax, amax)


def _linear(layer: nn.Linear, x: Tensor, of_input: str, of_weight: str) -> Tensor:
    """On rows, as torchao multiplies them."""
    rows = round_and_note(layer, of_input, x).reshape(-1, layer.in_features)
    y = nn.functional.linear(rows, round_and_note(layer, of_weight, layer.weight), layer.bias)
    return y.view(*x.shape[:-1], layer.out_features)


def _mx_format(config: Any) -> str:
    element = _FLOAT6.get(config.dtype) or FLOAT_DTYPES[config.dtype].name
    return f"mxfp4,element={element},block=1x{config.block_size},rule=pow2_{_word(config.scaling_mode)}"


class MXFakeQuantizedLinear(prototypes.MXFakeQuantizedLinear):  # type: ignore[misc]
    @staticmethod
    def why_not(module: Any) -> str | None:
        dtypes = module.activation_config.dtype, module.weight_config.dtype
        return next(
            (f"no format has {each}" for each in dtypes if each not in {*_FLOAT6, *FLOAT_DTYPES}), None
        )

    def forward(self, x: Tensor) -> Tensor:
        return _linear(self, x, _mx_format(self.activation_config), _mx_format(self.weight_config))


class NVFP4FakeQuantizedLinear(prototypes.NVFP4FakeQuantizedLinear):  # type: ignore[misc]
    @staticmethod
    def why_not(module: Any) -> str | None:
        return None

    def forward(self, x: Tensor) -> Tensor:
        configs = self.activation_config, self.weight_config
        return _linear(
            self, x, *["nvfp4" if c.use_per_tensor_scale else "nvfp4,tensor_scale=none" for c in configs]
        )


_OURS: tuple[Any, ...] = (
    IntxFakeQuantizer,
    Int4WeightFakeQuantizer,
    Float8FakeQuantizer,
    MXFakeQuantizedLinear,
    NVFP4FakeQuantizedLinear,
)
_REPLACEMENTS = {cls.__base__: cls for cls in _OURS} | {fake_quantizer.FakeQuantizer: IntxFakeQuantizer}


def take_over(module: nn.Module) -> str | None:
    """Gives the module qk's class, or else says why not."""
    if isinstance(module, _OURS):
        return None
    if (cls := _REPLACEMENTS.get(type(module))) is None:
        return f"{type(module).__name__} may have behaviour of its own, which qk's class would lose"
    if (reason := cls.why_not(module)) is None:
        module.__class__ = cls
        if cls is IntxFakeQuantizer:
            module.scale = module.zero_point = None  # type: ignore[assignment]  # the last call's
    return reason
