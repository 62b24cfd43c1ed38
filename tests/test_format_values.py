"""qk.Format and qk.FORMATS."""

import dataclasses
import pickle

import pytest
import torch

import qk
from block_support import random_format
from qk._block_formats import format_named


def test_the_named_formats():
    assert " ".join(qk.FORMATS) == (
        "int4_group int8_token int4_weight_only float8_row mxfp8 mxfp6 mxfp4 "
        "nvfp4 nvfp4_ct q8_0 q4_0 q4_1 gguf_mxfp4"
    )
    assert [format.name for format in qk.FORMATS.values()] == list(qk.FORMATS)
    assert [name for name, format in qk.FORMATS.items() if format.gradient == "masked"] == [
        "int4_group",
        "int8_token",
    ]
    with pytest.raises(TypeError):
        qk.FORMATS["mine"] = qk.FORMATS["mxfp4"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        qk.FORMATS["mxfp4"].block = (1, 16)


def test_equal_formats_are_equal_however_they_were_spelled():
    mine = qk.Format(torch.float4_e2m1fn_x2, [1, 32], "POW2_RCEIL", "e8m0", None, gradient="plain")
    assert {mine: 1}[qk.FORMATS["mxfp4"]] == 1
    assert mine.name == "mxfp4"
    assert format_named("mxfp4,element=e4m3") == qk.FORMATS["mxfp8"]
    assert (
        dataclasses.replace(mine, block=(1, 16)).name
        == "e2m1,block=1x16,rule=pow2_rceil,storage=e8m0,gradient=plain"
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_name_and_a_pickle_hold_every_field(seed):
    format = random_format(seed, block=[(4, -1), None][seed % 2])
    assert format_named(format.name) == format
    assert pickle.loads(pickle.dumps(format)).name == format.name


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("q8_0", "element", "int16"),
        ("q8_0", "element", "int1"),
        ("q8_0", "element", "e3m3"),
        ("q8_0", "element", "mxfp4"),
        ("q8_0", "element", torch.float32),
        ("q8_0", "block", 32),
        ("q8_0", "block", ()),
        ("q8_0", "block", (1, 0)),
        ("q8_0", "block", (1, -2)),
        ("q8_0", "block", (1, 2.5)),
        ("q8_0", "block", (1, 2**70)),
        ("q8_0", "block", (1,) * 9),
        ("q4_0", "block", (4, 8)),
        ("q4_0", "block", None),
        ("q8_0", "rule", "mean"),
        ("q8_0", "rule", "range"),
        ("q8_0", "rule", "absmax,storage=input"),
        ("int4_group", "rule", "pow2_even"),
        ("float8_row", "rule", "range_0"),
        ("q8_0", "storage", "e8m0"),
        ("q8_0", "storage", 16),
        ("q4_1", "offset", "none"),
        ("q4_0", "offset", "min"),
        ("float8_row", "offset", "zero_point"),
        ("nvfp4", "arithmetic", "ggml"),
        ("nvfp4_ct", "arithmetic", "reciprocal"),
        ("mxfp4", "rounding", "add_half"),
        ("mxfp4", "rounding", "floor"),
        ("mxfp4", "gradient", "learned"),
        ("mxfp4", "divisor", 6),
        ("q8_0", "divisor", -8),
        ("q4_0", "divisor", 0),
        ("q8_0", "divisor", float("nan")),
        ("q8_0", "divisor", 1e39),
        ("q8_0", "divisor", True),
        ("q8_0", "min_scale", 0),
        ("q8_0", "min_scale", 1e-50),
        ("q8_0", "min_scale", "tiny"),
        ("q4_0", "min_scale", 1e-6),
        ("mxfp4", "min_scale", 1e-6),
        ("mxfp4", "tensor_scale", "multiplier"),
        ("nvfp4", "tensor_scale", True),
        ("nvfp4", "narrow_range", True),
        ("q8_0", "narrow_range", 1),
    ],
)
def test_what_means_nothing_is_refused_by_its_field(name, field, value):
    with pytest.raises(ValueError, match=f"qk.Format: {field} is "):
        dataclasses.replace(qk.FORMATS[name], **{field: value})
