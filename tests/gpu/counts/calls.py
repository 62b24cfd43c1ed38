"""The calls that are counted. Most have about 16M elements, which is enough to fill a GPU.

An entry makes its inputs, and gives the call, its number of elements, and the bytes that each one must move.
"""

from functools import partial

import torch

import qk

ops = torch.ops.qk
BF16, F32 = torch.bfloat16, torch.float32
SQUARE, MAPS = (4096, 4096), (256, 1280, 7, 7)
MASK = 1 / 8


def affine(*shape):
    return torch.rand(shape) * 0.02 + 0.01, torch.randint(-9, 9, shape, dtype=torch.int32)


def requant(*channels):
    x = torch.randint(-9000, 9000, SQUARE, dtype=torch.int32)
    (input_scale, bias), output = affine(*channels), affine()
    return lambda: [ops.requant(x, input_scale, None, *output, bias=bias if channels else None)], x.numel(), 5


def fake_quant(dtype, shape, groups, op=ops.fake_quant, **options):
    x, parameters = torch.randn(shape).to(dtype), affine(*groups)
    masked = op is not ops.fake_quant

    def call():
        result = op(x, *parameters, **options)
        return result if masked else [result]

    return call, x.numel(), 2 * dtype.itemsize + masked * MASK


def with_mask(*arguments, **options):
    return fake_quant(*arguments, op=ops._fake_quant_with_mask, **options)


def straight_through(dtype):
    grad = torch.randn(SQUARE).to(dtype)
    mask = torch.randint(-(2**31), 2**31, (grad.numel() // 32,), dtype=torch.int32)
    return lambda: [ops._straight_through(grad, mask, grad.stride())], grad.numel(), 2 * dtype.itemsize + MASK


def lsq(dtype, groups, **options):
    grad, x = torch.randn(2, *SQUARE).to(dtype)
    parameters = affine(*groups)
    return lambda: ops._lsq(grad, x, *parameters, **options), x.numel(), 3 * dtype.itemsize


def fold_gradients(shape):
    grad, weight = torch.randn(2, *shape)
    mask, gain = torch.full((grad.numel() // 32,), -1, dtype=torch.int32), torch.randn(len(grad))
    return lambda: ops._fold_gradients(grad, mask, grad.stride(), weight, gain), grad.numel(), 12 + MASK


def observe(dtype, shape, groups, codes=False, folded=False, **options):
    """A single group has to be read twice. Others are counted as if they were read once."""
    x, op = torch.randn(shape).to(dtype), ops._observe_with_codes if codes else ops._observe_fake_quant
    options |= {"gain": torch.randn(groups), "unfold": True} if folded else {}

    def call():
        state = [torch.full(groups, value) for value in (torch.inf, -torch.inf, 1.0)]
        state.append(torch.zeros(groups, dtype=torch.int32))
        return [*op(x, *state, with_mask=True, **options), *state]

    return call, x.numel(), (2 if groups else 3) * dtype.itemsize + MASK + codes * (1 + MASK)


def decode():
    codes, parameters = torch.randint(256, SQUARE, dtype=torch.uint8), affine()
    has_code = torch.full((codes.numel() // 32,), -1, dtype=torch.int32)
    return lambda: [ops._decode(codes, *parameters, has_code)], codes.numel(), 5 + MASK


def block_fake_quant(dtype, name, transposed=False):
    """A tensor scale takes one more read. The geometry does not depend on the size, so 2M will do."""
    x, format = torch.randn(512, 4096).to(dtype), qk.FORMATS[name.partition(",")[0]]
    x = x.T if transposed else x
    masked = format.gradient == "masked"

    def call():
        return ops._block_fake_quant_with_mask(x, name) if masked else [ops.block_fake_quant(x, name)]

    return call, x.numel(), (3 if format.tensor_scale else 2) * dtype.itemsize + masked * MASK


# mxfp8 and mxfp6 have mxfp4's kernel.
FORMATS = [name for name in qk.FORMATS if name not in ("mxfp8", "mxfp6")]
AS_QUANTIZER = {"format": "int8,divide=True"}
GROUPS_OF_32 = {"groups": (4096, 128), "block_size": (1, 32)}

CALLS = {
    "requant, per tensor": requant,
    "requant by columns, with a bias": lambda: requant(1, 4096),
    "float32 fake_quant, per tensor": lambda: fake_quant(F32, SQUARE, ()),
    "float32 fake_quant, blocks of (32, 1)": lambda: fake_quant(F32, SQUARE, (128, 4096), block_size=(32, 1)),
    "float32 fake_quant, rows of 50,257": lambda: fake_quant(F32, (334, 50257), (334, 1)),
    "float32 fake_quant, depthwise 3x3": lambda: fake_quant(F32, (1 << 21, 1, 3, 3), (1 << 21,), axis=0),
    "bfloat16 fake_quant by columns": lambda: fake_quant(BF16, SQUARE, (1, 4096)),
    "bfloat16 with the mask, groups of 32": lambda: with_mask(BF16, SQUARE, **GROUPS_OF_32),
    "bfloat16 with the mask, rows of 768": lambda: with_mask(BF16, (22000, 768), (22000, 1)),
    "bfloat16 with the mask, rows of 768, divide": lambda: with_mask(
        BF16, (22000, 768), (22000, 1), divide=True
    ),
    "bfloat16 gradient, from the mask": lambda: straight_through(BF16),
    "float32 LSQ, groups of 32": lambda: lsq(F32, **GROUPS_OF_32),
    "bfloat16 LSQ, per tensor": lambda: lsq(BF16, ()),
    "float32 observe and fake-quant, 7x7 NCHW": lambda: observe(F32, MAPS, (1280,), axis=1),
    "bfloat16 observe and fake-quant, per tensor": lambda: observe(BF16, SQUARE, ()),
    "bfloat16 observe and fake-quant, rows of 4,096": lambda: observe(BF16, SQUARE, (4096,), axis=0),
    "bfloat16 observe and fake-quant, groups of 32": lambda: observe(BF16, SQUARE, **GROUPS_OF_32),
    "float32 observe with ReLU6 and codes, per tensor, divide": lambda: observe(
        F32, SQUARE, (), codes=True, clamp_min=0.0, clamp_max=6.0, **AS_QUANTIZER
    ),
    "float32 observe, fold and unfold, rows of 4,096, divide": lambda: observe(
        F32, SQUARE, (4096,), folded=True, axis=0, **AS_QUANTIZER
    ),
    "float32 gradients of a fold, rows of 4,096": lambda: fold_gradients(SQUARE),
    "float32 observe with codes, rows of 4,096": lambda: observe(F32, SQUARE, (4096,), codes=True, axis=0),
    "float32 from codes, per tensor": decode,
    **{f"bfloat16 {name}": partial(block_fake_quant, BF16, name) for name in FORMATS},
    **{f"float32 {name}": partial(block_fake_quant, F32, name) for name in ("int4_weight_only", "nvfp4_ct")},
    **{
        f"bfloat16 {name}, transposed": partial(block_fake_quant, BF16, name, transposed=True)
        for name in ("int4_group", "mxfp4", "nvfp4")
    },
    "float32 int4_group, transposed": partial(block_fake_quant, F32, "int4_group", transposed=True),
    "bfloat16 float8, tiles of 128x128": partial(block_fake_quant, BF16, "float8_row,block=128x128"),
    "bfloat16 nvfp4, tiles of 16x16": partial(block_fake_quant, BF16, "nvfp4,block=16x16"),
}

# Instructions for each byte. An H100 can issue about 11 for each that it moves, not all at the full rate.
BUDGET = 7
# These have not been brought within it, and must not get worse.
CEILINGS = {
    "bfloat16 with the mask, rows of 768, divide": 8.6,
    "bfloat16 observe and fake-quant, rows of 4,096": 7.8,
    "bfloat16 observe and fake-quant, groups of 32": 10.8,
    "float32 observe, fold and unfold, rows of 4,096, divide": 11.8,
    "bfloat16 int4_weight_only": 10.2,
    "bfloat16 float8_row": 8.2,
    "bfloat16 nvfp4_ct": 7.8,
    "bfloat16 float8, tiles of 128x128": 7.7,
    # These would be within it if each warp took eight tiles, but an H100 runs them sooner with one or two.
    "bfloat16 fake_quant by columns": 7.9,
    "float32 observe and fake-quant, 7x7 NCHW": 9.1,
}
