"""qk.ascend."""

import math

import pytest
import torch

import qk
from qk.ascend import DeqScale, add_deq_relu, cast_deq, cast_half
from support import INT32_MAX, assert_as_reference, assert_same_bits, integers

LANES = [DeqScale((-1) ** lane * 0.003 * (lane + 1), 30 * lane - 250, lane % 3 != 0) for lane in range(16)]


def test_the_word():
    assert DeqScale(1.0).word == 0x40003F800000
    assert DeqScale(0.1, -3).word == 0x7FA03DCCCCCD
    assert DeqScale(-2.0, 255, signed=False).word == 255 << 37 | 0xC0000000
    for deq in (*LANES, DeqScale(0.1, -256)):
        assert DeqScale.from_word(deq.word) == deq


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DeqScale(math.nan), "scale is nan"),
        (lambda: DeqScale(1e39), "finite in float32"),
        (lambda: DeqScale(1.0, 256), "offset is 256"),
        (lambda: DeqScale(1.0, 0.5), "offset is 0.5"),
        (lambda: DeqScale(1.0, 0, "yes"), "signed is 'yes'"),
        (lambda: DeqScale.from_word(1 << 36), "only bits 0 to 31 and 37 to 46"),
        (lambda: DeqScale.from_word(1 << 64), "only bits"),
    ],
)
def test_a_bad_deq_scale(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_cast_deq_by_hand(backend):
    x = torch.tensor([1255, 5, -5, 3000, -3000], dtype=torch.int16)
    assert_same_bits(cast_deq(x, DeqScale(0.1)), torch.tensor([125, 0, 0, 127, -128], dtype=torch.int8))
    assert cast_deq(x, DeqScale(0.5, -200)).tolist() == [55, -128, -128, 55, -128]  # 9 bits, then the offset
    assert_same_bits(
        cast_deq(x, DeqScale(-0.5, 3, False)), torch.tensor([0, 1, 5, 0, 255], dtype=torch.uint8)
    )


def test_cast_deq_on_every_int16(kernel_backend):
    x = torch.arange(-(2**15), 2**15).to(torch.int16)
    for deq in (DeqScale(0.1, -3), DeqScale(2.0**-8, 100, False), LANES):
        assert_as_reference(cast_deq, x, deq)


def test_cast_deq_is_requant_for_ascend(backend):
    x = torch.arange(-(2**15), 2**15).to(torch.int16)
    assert_same_bits(cast_deq(x, DeqScale(0.1, -3)), qk.requant(x, 0.1, 0, 1.0, -3, target="ascend"))


@pytest.mark.parametrize("shape", [(0,), (), (5,), (16,), (3, 7), (41, 48)])
def test_lanes_count_elements_in_row_major_order(backend, shape):
    x = integers(shape, torch.int16)
    each = torch.stack([cast_deq(x, deq).view(torch.uint8).flatten() for deq in LANES])
    expected = each[torch.arange(x.numel()) % 16, torch.arange(x.numel())].view(shape)
    assert_same_bits(cast_deq(x, LANES), expected)
    assert_same_bits(cast_deq(x.t().contiguous().t(), LANES), expected)
    assert_same_bits(cast_deq(x, torch.tensor([deq.word for deq in LANES], device="cpu")), expected)
    assert cast_deq(x, [DeqScale(1.0)] * 16).dtype == torch.int8


@pytest.mark.parametrize("deq", [DeqScale(0.01, 1), LANES], ids=["one", "sixteen"])
@pytest.mark.parametrize("high", [False, True])
@pytest.mark.parametrize("shape", [(16,), (3, 16), (5, 400)])
def test_half_blocks(backend, shape, high, deq):
    x = integers(shape, torch.int16)
    plain = cast_deq(x, deq).view(-1, 16)

    def blocks(other):
        halves = [torch.full_like(plain, other), plain]
        return torch.stack(halves if high else halves[::-1], 1).view(*shape[:-1], -1)

    assert_same_bits(cast_deq(x, deq, half_block=high), blocks(0))
    for out in (torch.full_like(blocks(0), 7), torch.full_like(blocks(0).t().contiguous(), 7).t()):
        assert_same_bits(cast_deq(x, deq, half_block=high, out=out), blocks(7))


@pytest.mark.parametrize("scale", [0.1, -0.3, 1.0, 2.0**-24, 0.0, 65504.0])
def test_casts_to_half(kernel_backend, scale):
    a, b = integers((7, 150)), integers((150, 7)).T
    assert_as_reference(cast_half, b, scale)
    assert_as_reference(add_deq_relu, a, b, scale)


def test_casts_to_half_by_hand(backend):
    a, b = torch.tensor([[70, 82, -5, INT32_MAX], [19, 93, 2, INT32_MAX]], dtype=torch.int32)
    assert_same_bits(add_deq_relu(a, b, 0.1), torch.tensor([8.8984375, 17.5, 0, 65504], dtype=torch.float16))
    assert cast_half(a, -1.0).tolist() == [-70, -82, 5, -65504]
    just_past_a_tie = 1 + 2.0**-11 + 2.0**-40  # float32 would round it onto the tie
    assert cast_half(torch.ones(1, dtype=torch.int32), just_past_a_tie).item() == 1 + 2.0**-10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cast_deq(x, LANES[:15]), "15 entries, but must have one for each of the 16 lanes"),
        (lambda x: cast_deq(x, LANES[:1]), "1 entries"),
        (lambda x: cast_deq(x, 0.1), "must be a DeqScale"),
        (lambda x: cast_deq(x, torch.ones(16, device="cpu")), "must be int64 or uint64 on the CPU"),
        (lambda x: cast_deq(x, torch.full((16,), 1 << 47, device="cpu")), "word 0x800000000000"),
        (lambda x: torch.ops.qk.cast_deq(x, [0x7F800000]), "scale inf"),
        (lambda x: torch.ops.qk.cast_deq(x, [0, 0]), "2 entries"),
        (lambda x: cast_deq(x.int(), LANES), "int32, but must be int16"),
        (lambda x: cast_deq(x[:, :8], LANES, half_block=True), "divisible by 16"),
        (lambda x: cast_deq(x, LANES, half_block=True, out=x.byte()), r"the result has \[2, 32\]"),
        (lambda x: cast_half(x, 1.0), "int16, but must be int32"),
        (lambda x: cast_half(x.int(), 1e5), "finite in float16"),
        (lambda x: add_deq_relu(x.int(), x.int()[:1], 1.0), r"b has shape \[1, 16\]"),
        (lambda x: add_deq_relu(x.int(), x, 1.0), "b has dtype int16"),
    ],
)
def test_bad_calls(backend, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(2, 16, dtype=torch.int16))
