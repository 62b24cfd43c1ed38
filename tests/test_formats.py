"""Element types and formats, and a format's way through the fused op's schema."""

import pytest
import torch

from qk import _C
from qk._formats import ELEMENT_TYPES, ROUNDINGS, AffineFormat
from qk._ops.table import OPS
from support import ROUNDINGS as SIX_MODES


def test_element_types():
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32):
        info, element = torch.iinfo(dtype), ELEMENT_TYPES[dtype]
        assert (element.bits, element.lowest, element.highest, element.storage) == (
            info.bits,
            info.min,
            info.max,
            dtype,
        )
    assert ELEMENT_TYPES[torch.int4] == ("int4", 4, -8, 7, torch.int8)
    assert ELEMENT_TYPES[torch.uint3] == ("uint3", 3, 0, 7, torch.uint8)
    assert ELEMENT_TYPES[torch.int1] == ("int1", 1, -1, 0, torch.int8)
    assert list(ROUNDINGS) == SIX_MODES


@pytest.mark.parametrize(
    "format",
    [
        *map(AffineFormat.of, ELEMENT_TYPES),
        AffineFormat.of(torch.int8, quant_min=-127, symmetric_zero_point=0, rounding="floor", divide=True),
    ],
    ids=lambda format: format.name,
)
def test_every_field_of_a_format_crosses_by_name(format):
    expected = {
        key: value for key, value in format._asdict().items() if key not in ("element", "axis", "block_size")
    }
    assert _C.parse_affine_format(format.name) == expected


def test_an_element_is_a_format_by_itself():
    assert _C.parse_affine_format("uint4") == _C.parse_affine_format(AffineFormat.of(torch.uint4).name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "must start with an element type"),
        ("e4m3", "must start with an element type"),
        ("int8,colour=red", "no field colour takes 'red'"),
        ("int8,quant_min=1.5", "no field quant_min takes '1.5'"),
        ("int8,divide=yes", "no field divide takes 'yes'"),
        ("int8,quant_max", "no field quant_max takes ''"),
        ("int4,quant_max=8", "in the range of int4"),
        ("int8,rounding=nearest", "rounding is 'nearest'"),
    ],
)
def test_a_bad_name_is_refused(backend, name, message):
    state = *(torch.ones(1) for _ in range(3)), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.qk._observe_fake_quant(torch.ones(3), *state, format=name)


def test_python_lists_every_native_op_with_its_schemas_arguments():
    assert OPS.keys() == _C.OPS.keys()
    for op in OPS.values():
        assert list(op.defaults) == [argument.name for argument in op.overload._schema.arguments]
