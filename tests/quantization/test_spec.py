"""Specs and granularities as values: what they accept, and what they refuse."""

import copy
import math
import pickle

import pytest
import torch

from qk.quantization.spec import (
    MovingAverageQParamsCalculator,
    PerBlockGranularity,
    PerChannelGranularity,
    PerTensorGranularity,
    PerTokenGranularity,
    QuantizationScheme,
    QuantizationSpec,
)


def test_default_is_int8_symmetric_per_tensor():
    spec = QuantizationSpec()
    assert (spec.dtype, spec.qscheme, spec.granularity) == (torch.int8, "symmetric", PerTensorGranularity())


@pytest.mark.parametrize(
    ("dtype", "bounds", "clipped_min", "storage"),
    [
        (torch.int2, (-2, 1), -1, torch.int8),
        (torch.uint2, (0, 3), 0, torch.uint8),
        (torch.int4, (-8, 7), -7, torch.int8),
        (torch.uint4, (0, 15), 0, torch.uint8),
        (torch.int8, (-128, 127), -127, torch.int8),
        (torch.uint8, (0, 255), 0, torch.uint8),
        (torch.int16, (-32768, 32767), -32767, torch.int16),
    ],
)
def test_integer_ranges(dtype, bounds, clipped_min, storage):
    spec = QuantizationSpec(dtype)
    assert (spec.quant_min, spec.quant_max, spec.target_dtype) == (*bounds, storage)
    clipped = QuantizationSpec(dtype, "symmetric_with_clipping")
    assert (clipped.quant_min, clipped.quant_max) == (clipped_min, bounds[1])


@pytest.mark.parametrize(
    ("field", "spellings", "value"),
    [
        ("dtype", ["int4", "INT4", "torch.int4", " Int4 "], torch.int4),
        ("qscheme", ["Symmetric-With-Clipping"], QuantizationScheme.SYMMETRIC_WITH_CLIPPING),
        ("granularity", ["per_token", {"type": "PER_TOKEN"}], PerTokenGranularity()),
        ("granularity", [{"type": "per_tensor", "axis": None}], PerTensorGranularity()),
        ("granularity", [{"type": "per_channel", "axis": "-1"}], PerChannelGranularity(-1)),
        ("granularity", [{"type": "per_block", "axis": 1, "block_size": 32.0}], PerBlockGranularity(1, 32)),
        ("granularity", [{"type": "per_block", "block_size": [4, "-1"]}], PerBlockGranularity(None, (4, -1))),
        ("float_range", [[None, 6], ["-.inf", "6e0"], (-math.inf, 6)], (None, 6.0)),
        ("qparam_calculator_cls", ["moving_average"], MovingAverageQParamsCalculator),
    ],
)
def test_spellings(field, spellings, value):
    for spelling in spellings:
        assert getattr(QuantizationSpec(**{field: spelling}), field) == value


def test_explicit_defaults_change_nothing():
    explicit = QuantizationSpec(
        float_range=None,
        qparam_calculator_cls="default",
        range_calculator_cls="minmax",
        fake_quantize_cls="default",
        qformulation="zp",
        scale_dtype=None,
    )
    assert explicit == QuantizationSpec()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": torch.int32}, "unknown dtype 'int32'.*int8, uint8, int16"),
        ({"dtype": torch.float8_e4m3fnuz}, "unknown dtype 'float8_e4m3fnuz'"),
        ({"dtpye": "int8"}, "unknown key 'dtpye'; did you mean 'dtype'"),
        ({"qscheme": "asymetric"}, "did you mean 'asymmetric'"),
        ({"qscheme": None}, "unknown QuantizationScheme None"),
        ({"qformulation": "maxval"}, "did you mean 'minval'"),
        ({"granularity": PerChannelGranularity}, "unknown granularity <class"),
        ({"granularity": {"axis": 0}}, "the key 'type' is missing"),
        ({"granularity": {"type": "per_tensor", "axis": 0}}, "axis"),
        ({"granularity": {"type": "per_channel", "axis": True}}, "expected a number, not True"),
        ({"granularity": {"type": "per_channel", "axis": 0.5}}, "valid integer"),
        ({"granularity": {"type": "per_block", "axis": 0}}, "block_size\n.*required"),
        ({"granularity": {"type": "per_block", "block_size": 0}}, "positive size"),
        ({"granularity": {"type": "per_block", "block_size": []}}, "positive size"),
        ({"granularity": {"type": "per_block", "block_size": [2, -2]}}, "positive size"),
        ({"granularity": {"type": "per_block", "block_size": 2**63}}, "positive size"),
        ({"granularity": {"type": "per_block", "axis": 0, "block_size": [2, 2]}}, "takes no axis"),
        ({"float_range": [1, 2]}, "must hold 0"),
        ({"float_range": [0, 0]}, "must hold 0"),
        ({"float_range": [None, -1]}, "must hold 0"),
        ({"float_range": [math.nan, 1]}, "float32 can hold"),
        ({"float_range": [0, 1e39]}, "float32 can hold"),
        ({"float_range": 6}, r"expected \[min, max\]"),
        ({"qparam_calculator_cls": "moving_avg"}, "did you mean 'moving_average'"),
        ({"range_calculator_cls": MovingAverageQParamsCalculator}, "subclass of RangeCalculatorBase"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        QuantizationSpec(**fields)


def test_surplus_positional_arguments_are_refused():
    with pytest.raises(TypeError, match="at most 1 arguments"):
        PerChannelGranularity(0, 32)
    with pytest.raises(TypeError, match="multiple values"):
        PerChannelGranularity(0, axis=1)


def test_specs_are_values():
    spec = QuantizationSpec("int4", "asymmetric", PerBlockGranularity(1, 32), (0, None), "static")
    assert len({spec, copy.deepcopy(spec), pickle.loads(pickle.dumps(spec))}) == 1
    assert spec != spec.model_copy(update={"granularity": PerBlockGranularity(1, 16)})
    assert QuantizationSpec(granularity="per_token") != QuantizationSpec()
    with pytest.raises(ValueError, match="frozen"):
        spec.dtype = torch.int8


def test_changed_copies_are_validated():
    assert QuantizationSpec().model_copy(update={"dtype": "uint4"}).quant_max == 15
    with pytest.raises(ValueError, match="unknown dtype"):
        QuantizationSpec().model_copy(update={"dtype": "int3"})


def test_pydantic_dump_reads_back():
    for granularity in (PerTokenGranularity(), PerChannelGranularity(1), PerBlockGranularity(None, (2, 2))):
        spec = QuantizationSpec(granularity=granularity)
        assert QuantizationSpec(**spec.model_dump()) == spec
