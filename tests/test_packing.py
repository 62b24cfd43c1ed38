"""pack and unpack, against Python's own integers."""

import pytest
import torch

import qk
from support import assert_same_bits


def as_stream(codes, bits):
    number = sum((code % 2**bits) << (i * bits) for i, code in enumerate(codes))
    return list(number.to_bytes(-(-len(codes) * bits // 8), "little"))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("length", [1, 13, 64])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_stream(backend, bits, length, dtype):
    lowest = -(2 ** (bits - 1)) * dtype.is_signed
    codes = torch.randint(lowest, lowest + 2**bits, (2, 3, length)).to(dtype)
    packed = qk.pack(codes, bits)
    assert packed.dtype == torch.uint8
    assert packed.tolist() == [[as_stream(row, bits) for row in rows] for rows in codes.tolist()]
    assert_same_bits(qk.unpack(packed, bits, length=length, dtype=dtype), codes)


def test_halves(backend):
    codes = torch.randint(-8, 8, (3, 96), dtype=torch.int8)
    low, high = (codes.int() % 16).view(3, 3, 2, 16).unbind(2)
    packed = qk.pack(codes, 4, "halves")
    assert_same_bits(packed, (low + 16 * high).view(3, 48).byte())
    assert_same_bits(qk.unpack(packed, 4, "halves", dtype=torch.int8), codes)
    assert_same_bits(qk.unpack(qk.pack(codes + 8, 4, "halves"), 4, "halves"), (codes + 8).byte())


def test_rows_are_the_last_dimension_whatever_the_strides(backend):
    codes = torch.randint(8, (10, 16), dtype=torch.uint8).t()
    assert_same_bits(qk.pack(codes, 3), qk.pack(codes.contiguous(), 3))
    assert_same_bits(qk.unpack(qk.pack(codes, 3).t().contiguous().t(), 3), codes)


def test_float8_and_empty_tensors(backend):
    codes = torch.randint(256, (2, 5), dtype=torch.uint8)
    assert_same_bits(qk.pack(codes.view(torch.float8_e5m2), 8), codes)
    assert qk.pack(codes[:0], 8).shape == (0, 5)
    assert qk.unpack(codes[:, :0], 4).shape == (2, 0)


def test_threads_may_part_within_a_row(threads):
    codes = torch.randint(32, (7, 30_001), dtype=torch.uint8)
    threads(3)
    packed = qk.pack(codes, 5)
    assert packed[3].tolist() == as_stream(codes[3].tolist(), 5)
    assert_same_bits(qk.unpack(packed, 5, length=30_001), codes)


def test_opcheck():
    codes = torch.randint(8, (3, 16), dtype=torch.uint8)
    torch.library.opcheck(torch.ops.qk.pack, (codes, 3))
    torch.library.opcheck(torch.ops.qk.unpack, (codes, 3), {"length": 41, "dtype": torch.int8})


BYTES = torch.zeros(2, 6, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qk.pack(BYTES, 0), r"bits is 0, but must be in \[1, 8\]"),
        (lambda: qk.pack(BYTES, 4, "planes"), "order is 'planes', but must be one of stream, halves"),
        (lambda: qk.pack(BYTES, 3, "halves"), "'halves' packs only 4"),
        (lambda: qk.pack(BYTES, 4, "halves"), "a row has 6 codes, but 'halves' needs a multiple of 32"),
        (lambda: qk.pack(BYTES + 16, 4), r"codes holds 16, but must be in \[-8, 15\]"),
        (lambda: qk.pack(BYTES.char() - 9, 4), "codes holds -9"),
        (lambda: qk.pack(BYTES.view(torch.float8_e4m3fn), 4), "float8_e4m3fn has 8"),
        (lambda: qk.pack(BYTES.float(), 4), "is float32, but must be uint8"),
        (lambda: qk.pack(BYTES[0, 0], 4), "has no dimensions"),
        (lambda: qk.unpack(BYTES, 4, length=10), "rows of 10 codes do not pack into 6 bytes"),
        (lambda: qk.unpack(BYTES, 4, length=2**62), "do not pack into 6 bytes"),
        (lambda: qk.unpack(BYTES, 4, dtype=torch.int32), "dtype is int32, but must be uint8, int8"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
