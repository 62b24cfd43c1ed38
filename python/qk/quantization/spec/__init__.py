"""How one tensor is quantized, and the stages that plug-ins replace.

See docs/reference/configs.md and docs/guides/plugins.md.
"""

from qk.quantization.spec.clipping import (
    HistogramQParamsCalculator,
    MSERangeCalculator,
    PercentileRangeCalculator,
)
from qk.quantization.spec.fake_quantize import FakeQuantizeImplBase
from qk.quantization.spec.granularity import (
    PerBlockGranularity,
    PerChannelGranularity,
    PerTensorGranularity,
    PerTokenGranularity,
    QuantizationGranularity,
)
from qk.quantization.spec.learned import LearnedQParamsCalculator
from qk.quantization.spec.qparams_calculator import (
    DynamicQParamsCalculator,
    GlobalMinMaxQParamsCalculator,
    MovingAverageQParamsCalculator,
    QParamsCalculatorBase,
    RunningRangeMixin,
    StatefulQParamsCalculatorBase,
    StatelessQParamsCalculatorBase,
    StaticQParamsCalculator,
)
from qk.quantization.spec.qscheme import QuantizationScheme
from qk.quantization.spec.range_calculator import MinMaxRangeCalculator, RangeCalculatorBase
from qk.quantization.spec.spec import (
    QuantizationSpec,
    default_activation_quantization_spec,
    default_weight_quantization_spec,
)

__all__ = [
    "DynamicQParamsCalculator",
    "FakeQuantizeImplBase",
    "GlobalMinMaxQParamsCalculator",
    "HistogramQParamsCalculator",
    "LearnedQParamsCalculator",
    "MSERangeCalculator",
    "MinMaxRangeCalculator",
    "MovingAverageQParamsCalculator",
    "PerBlockGranularity",
    "PerChannelGranularity",
    "PerTensorGranularity",
    "PerTokenGranularity",
    "PercentileRangeCalculator",
    "QParamsCalculatorBase",
    "QuantizationGranularity",
    "QuantizationScheme",
    "QuantizationSpec",
    "RangeCalculatorBase",
    "RunningRangeMixin",
    "StatefulQParamsCalculatorBase",
    "StatelessQParamsCalculatorBase",
    "StaticQParamsCalculator",
    "default_activation_quantization_spec",
    "default_weight_quantization_spec",
]
