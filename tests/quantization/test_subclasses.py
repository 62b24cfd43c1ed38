"""What subclasses of the spec and its calculators may override."""

import pytest
import torch

from qk.quantization import QuantizationSpec
from qk.quantization.spec import FakeQuantizeImplBase, StaticQParamsCalculator
from qk.quantization.spec._factory import make_quantizer
from qk.quantization.spec._signature import decode


@pytest.mark.parametrize(("name", "value"), [("n_bits", 6), ("quant_max", 31)])
def test_the_bounds_follow_an_overridden_property(name, value):
    six_bits = type("SixBits", (QuantizationSpec,), {name: property(lambda self: value)})()
    quantizer = make_quantizer(six_bits, is_weight=True)
    assert (quantizer.quant_min, quantizer.quant_max) == (-32, 31)
    quantizer.disable_observer()  # the scale stays 1
    assert quantizer(torch.tensor([-99.0, 99.0])).tolist() == [-32, 31]


def test_a_calculator_may_widen_the_bounds():
    class Wide(StaticQParamsCalculator):
        def __init__(self, **kwargs):
            super().__init__(**kwargs | {"quant_min": -8, "quant_max": 8})

    quantizer = make_quantizer(QuantizationSpec("int4", qparam_calculator_cls=Wide), is_weight=True)
    assert quantizer(torch.tensor([-8.0, 0.9, 8.0])).tolist() == [-8, 1, 8]


def test_a_checkpoint_names_the_fields_in_the_subclasss_order():
    class Noisy(QuantizationSpec):
        strength: float = 0.5
        rounding: str = "stochastic"

    class Takes(FakeQuantizeImplBase):
        def __init__(self, strength, rounding, **kwargs):
            super().__init__(**kwargs)

    saved = make_quantizer(Noisy(fake_quantize_cls=Takes), is_weight=True).state_dict()["_extra_state"]
    assert decode(saved).endswith("Takes, strength=0.5, rounding=stochastic")


def test_a_quantizer_with_relu_set():
    quantizer = make_quantizer(QuantizationSpec(), is_weight=True)
    assert quantizer(-torch.ones(1)) < 0
    quantizer.relu = True
    assert quantizer(-torch.ones(1)) == 0
