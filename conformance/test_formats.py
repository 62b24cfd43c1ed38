"""Each format gives the bits of the tool that defines it, on inputs full of ties.

tests/dropin/test_dropin_torchao.py does the same for torchao's QAT, and test_coreai.py for coreai-opt.
"""

import dataclasses

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, IntxUnpackedToInt8Tensor, PerBlock, PerRow, PerTensor

import qk
from block_support import tie_rich
from qk._formats import FLOAT_TYPES
from support import assert_same_bits

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

ML_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
TORCHAO_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}


def weight(dtype):
    return tie_rich((256, 1024), dtype)


def assert_same_bytes(ours, theirs):
    assert_same_bits(ours.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


def like(name, **fields):
    return dataclasses.replace(qk.FORMATS[name], **fields)


@pytest.mark.parametrize("element", ML_DTYPES)
def test_the_cast_of_every_bfloat16_is_ml_dtypes(element):
    """Beyond the top the peers disagree, and qk saturates."""
    x, top = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16), FLOAT_TYPES[element].top
    theirs = x.float().clamp(-top, top).numpy().astype(ML_DTYPES[element])
    number = ~x.isnan()
    codes = qk.quant(x, 1.0, element=element).view(torch.uint8)
    assert_same_bits(codes[number], torch.from_numpy(theirs.view(np.uint8))[number])
    values = torch.where(number, torch.from_numpy(theirs.astype(np.float32)), torch.nan)
    assert_same_bits(qk.fake_quant(x, 1.0, element=element).float(), values)
    # A range that makes the scale 1 takes the same values through a format's op.
    ends = {"min_val": torch.tensor(-top), "max_val": torch.tensor(top)}
    assert_same_bits(qk.block_fake_quant(x, qk.Format(element, None), **ends).float(), values)


@pytest.mark.parametrize("element", ML_DTYPES)
def test_the_value_of_every_code_is_ml_dtypes(element):
    codes = np.arange(2 ** FLOAT_TYPES[element].bits, dtype=np.uint8)
    theirs = torch.from_numpy(codes.view(ML_DTYPES[element]).astype(np.float32))
    assert_same_bits(qk.dequant(torch.from_numpy(codes), 1.0, element=element), theirs)


@both_dtypes
@pytest.mark.parametrize("element", TORCHAO_DTYPES)
@pytest.mark.parametrize("mode", ["floor", "ceil", "even", "rceil"])
def test_torchaos_mx(dtype, element, mode):
    x, format = weight(dtype), like("mxfp4", element=element, rule=f"pow2_{mode}")
    theirs = MXTensor.to_mx(x, TORCHAO_DTYPES[element], 32, ScaleCalculationMode[mode.upper()])
    codes, scale, _ = qk.block_quant(x, format)
    assert_same_bytes(scale, theirs.scale)
    assert_same_bytes(qk.pack(codes, 4) if element == "e2m1" else codes, theirs.qdata)
    assert_same_bits(qk.block_fake_quant(x, format), theirs.dequantize(dtype))


@both_dtypes
@pytest.mark.parametrize("scaled", [True, False])
def test_torchaos_nvfp4(dtype, scaled):
    x, format = weight(dtype), like("nvfp4", tensor_scale="multiplier" if scaled else None)
    g = per_tensor_amax_to_scale(x.abs().max()) if scaled else None
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=g)
    codes, scale, _ = qk.block_quant(x, format)
    assert not scaled or qk.tensor_scale(x, format) == g
    assert_same_bytes(scale, theirs.scale)
    assert_same_bytes(qk.pack(codes, 4), theirs.qdata)
    assert_same_bits(qk.block_fake_quant(x, format), theirs.dequantize(dtype))


@both_dtypes
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize(
    ("block", "granularity"),
    [
        ((1, -1), PerRow()),
        (None, PerTensor()),
        ((1, 128), PerBlock([1, 128])),
        ((128, 128), PerBlock([128, 128])),
    ],
    ids=str,
)
def test_torchaos_float8(dtype, element, block, granularity):
    x, format = weight(dtype), like("float8_row", element=element, block=block)
    theirs = Float8Tensor.from_hp(x, TORCHAO_DTYPES[element], granularity)
    codes, scale, _ = qk.block_quant(x, format)
    assert_same_bits(scale.float(), theirs.scale)
    assert_same_bytes(codes, theirs.qdata)
    assert_same_bits(qk.block_fake_quant(x, format), theirs.dequantize())


@both_dtypes
@pytest.mark.parametrize("bits", range(2, 9))
def test_torchaos_intx(dtype, bits):
    x, format = weight(dtype), like("int4_group", element=f"int{bits}")
    theirs = IntxUnpackedToInt8Tensor.from_hp(x, (1, 32), getattr(torch, f"int{bits}"))
    codes, scale, _ = qk.block_quant(x, format)
    assert_same_bits(scale, theirs.scale)
    assert_same_bits(codes, theirs.qdata)
    assert_same_bits(qk.block_fake_quant(x, format), theirs.dequantize())


@both_dtypes
@pytest.mark.parametrize(
    ("name", "kind"), [("q8_0", "Q8_0"), ("q4_0", "Q4_0"), ("q4_1", "Q4_1"), ("gguf_mxfp4", "MXFP4")]
)
def test_ggufs_bytes(dtype, name, kind):
    x, kind = weight(dtype), gguf.GGMLQuantizationType[kind]
    x[0], x[1] = 0, x[1] * 1e-9  # the second's float16 scales are 0
    theirs = gguf.quantize(x.float().numpy(), kind)
    codes, *stored = qk.block_quant(x, name)
    payload = (
        codes.view(torch.uint8) if name == "q8_0" else qk.pack(codes + 8 * (name == "q4_0"), 4, "halves")
    )
    blocks = x.numel() // 32
    parts = [each.view(torch.uint8).view(blocks, -1) for each in (*stored, payload) if each is not None]
    assert_same_bits(torch.cat(parts, 1).view(len(x), -1), torch.from_numpy(theirs))
    assert_same_bits(qk.block_fake_quant(x, name), torch.from_numpy(gguf.dequantize(theirs, kind)).to(dtype))


def compressed(compressor, scheme, x, g=None):
    low, high = x.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state = {"weight": x, "weight_scale": calculate_qparams(low, high, scheme.weights, g)[0]}
    return compressor.compress(state | ({} if g is None else {"weight_global_scale": g}), scheme)


def without_negative_zeros(packed):
    """compressed-tensors gives -0 only to a value that was below zero, and not to -0 itself."""
    codes = qk.unpack(packed, 4)
    return codes.masked_fill(codes == 8, 0)


def test_compressed_tensors_quantizes_float32_to_nvfp4_ct():
    x, scheme = weight(torch.float32), preset_name_to_scheme("NVFP4A16", ["Linear"])
    theirs = compressed(NVFP4PackedCompressor, scheme, x, generate_gparam(*x.aminmax()))
    codes, scale, _ = qk.block_quant(x, "nvfp4_ct")
    assert qk.tensor_scale(x, "nvfp4_ct") == theirs["weight_global_scale"]
    assert_same_bytes(scale, theirs["weight_scale"])
    assert_same_bits(*map(without_negative_zeros, (qk.pack(codes, 4), theirs["weight_packed"])))


@both_dtypes
def test_compressed_tensors_quantizes_to_mxfp4_by_the_even_rule(dtype):
    x = weight(dtype)
    theirs = compressed(MXFP4PackedCompressor, preset_name_to_scheme("MXFP4A16", ["Linear"]), x)
    codes, scale, _ = qk.block_quant(x, like("mxfp4", rule="pow2_even"))
    assert_same_bytes(scale, theirs["weight_scale"])
    assert_same_bits(*map(without_negative_zeros, (qk.pack(codes, 4), theirs["weight_packed"])))


@pytest.mark.parametrize(
    ("name", "compressor", "preset"),
    [("nvfp4_ct", NVFP4PackedCompressor, "NVFP4A16"), ("mxfp4", MXFP4PackedCompressor, "MXFP4A16")],
)
def test_compressed_tensors_loads_what_was_trained(name, compressor, preset):
    x = weight(torch.bfloat16)
    codes, scale, _ = qk.block_quant(x, name)
    state = {"weight_packed": qk.pack(codes, 4), "weight_scale": scale.view(torch.uint8)}
    if name == "nvfp4_ct":
        state |= {"weight_scale": scale, "weight_global_scale": qk.tensor_scale(x, name).view(1)}
    loaded = compressor.decompress(state, preset_name_to_scheme(preset, ["Linear"]))
    assert_same_bits(loaded["weight"], qk.block_fake_quant(x, name))


@pytest.mark.parametrize("bits", range(2, 9))
def test_compressed_tensors_packs_biased_codes_as_a_stream(bits):
    codes = qk.block_quant(weight(torch.float32), like("int4_group", element=f"int{bits}"))[0]
    biased = (codes.int() + 2 ** (bits - 1)).byte()
    assert_same_bits(qk.pack(biased, bits).view(torch.int32), pack_to_int32(codes, bits))
