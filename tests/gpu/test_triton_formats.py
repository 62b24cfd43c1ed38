"""What Triton compiles for the block formats."""

import pytest
import torch

import qk
from triton_code import OPS, compiled, inexact_signs, number, on_device, slow_signs


def fused_kernel(x, format):
    """Only a tensor scale may take another."""
    masked = qk.FORMATS[format.partition(",")[0]].gradient == "masked"
    *before, kernel = compiled(
        OPS["_block_fake_quant_with_mask" if masked else "block_fake_quant"], x, format
    )
    assert len(before) == format.startswith("nvfp4")
    assert not slow_signs(kernel) | inexact_signs(kernel)
    return kernel.hash


@pytest.mark.parametrize("name", qk.FORMATS)
def test_a_named_format_is_one_wide_kernel(name):
    inputs = [on_device((rows, 4096), torch.bfloat16) for rows in (1, 33, 2**20)]
    assert len({fused_kernel(x, name) for x in inputs}) == 1


@pytest.mark.parametrize("name", ["int4_group", "int4_weight_only", "nvfp4", "q4_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_transposed_weight_takes_one_wide_kernel(name, dtype):
    inputs = [on_device(shape, dtype).T for shape in ((768, 3072), (2**20, 4096))]
    assert len({fused_kernel(x, name) for x in inputs}) == 1


@pytest.mark.parametrize("name", ["float8_row,block=128x128", "mxfp8,block=32x32", "int4_group,block=16x16"])
def test_tiles_take_one_wide_kernel(name):
    inputs = [on_device(shape, torch.bfloat16) for shape in ((768, 3072), (2**20, 4096))]
    assert len({fused_kernel(x, name) for x in inputs}) == 1


@pytest.mark.parametrize("block", ["16x16", "4x8", "32x1", "1x2", "3x5", "2x2x2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_block_of_any_shape_is_read_by_one_kernel(block, dtype):
    x = on_device((6, 96, 480), dtype)
    kernel, *others = compiled(OPS["_block_fake_quant_with_mask"], x, f"int4_group,block={block}")
    assert kernel.name == "fused_blocks" and [each.name for each in others] in ([], ["pack_flags"])
    assert not any(map(inexact_signs, (kernel, *others)))


def block_round_trip(format, dtype):
    results = OPS["block_quant"](x := on_device((64, 64), dtype), format)
    OPS["block_dequant"](*results, format, OPS["tensor_scale"](x, format) if "nvfp4" in format else None)


FORMAT_CALLS = {
    "runs": lambda: block_round_trip("nvfp4_ct", torch.float32),
    "zero points": lambda: block_round_trip("int8_token", torch.float16),
    "columns": lambda: block_round_trip("q4_1,block=32x1", torch.float32),
    "tiles": lambda: block_round_trip("mxfp8,block=32x32", torch.bfloat16),
    "narrow blocks": lambda: block_round_trip("q4_1,block=1x4", torch.float32),
    "short blocks": lambda: OPS["_block_fake_quant_with_mask"](on_device((4, 64)), "q4_0,block=1x16"),
    "pack": lambda: OPS["pack"](on_device((4, 13), torch.int8), 3),
    "unpack": lambda: OPS["unpack"](on_device((4, 16), torch.uint8), 4, "halves", dtype=torch.int8),
    "float quant": lambda: OPS["quant"](on_device((99,)), number(0.3), element="e4m3"),
    "float dequant": lambda: OPS["dequant"](on_device((99,), torch.float8_e5m2), number(0.3)),
    "float fake_quant": lambda: OPS["fake_quant"](on_device((99,)), number(0.3), element="e2m1"),
}


@pytest.mark.parametrize("name", FORMAT_CALLS)
def test_the_other_calls_of_formats(name):
    for kernel in compiled(FORMAT_CALLS[name]):
        assert not inexact_signs(kernel)
        assert not slow_signs(kernel) & {"spills", "integer division"}
