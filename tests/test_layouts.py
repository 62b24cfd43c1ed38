"""Every granularity, in every memory layout."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qk
from support import (
    FLOATS,
    assert_as_reference,
    assert_lsq_as_reference,
    assert_same_bits,
    floats,
    integers,
    scales,
    zero_points,
)


def permuted(tensor, order):
    """The same values, with the dimensions in this order in memory."""
    return tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def check_every_op(shape, order, scale, zero_point, dtype=torch.float32, **options):
    x = permuted(floats(shape, dtype), order)
    q = assert_as_reference(qk.quant, x, scale, zero_point, **options)
    assert q.stride() == x.stride()
    assert_as_reference(qk.dequant, q, scale, zero_point, dtype=dtype, **options)
    y, mask = assert_as_reference(torch.ops.qk._fake_quant_with_mask, x, scale, zero_point, **options)
    grad = torch.randn(shape, dtype=dtype)
    assert_as_reference(torch.ops.qk._straight_through, grad, mask, y.stride())
    assert_lsq_as_reference(grad, x.nan_to_num(), scale, zero_point, **options)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((3, 5, 7, 7), 1),
        ((2, 40, 14, 14), 1),
        ((9, 64, 4, 8), 1),
        ((40, 3, 9, 9), 1),
        ((2, 3, 150, 150), 1),
        ((1300, 1, 3, 3), 0),
        ((700, 1, 2, 2), 0),  # the shortest cells that are looked up a step at a time
        ((700, 1, 5, 1), 0),
        ((700, 1, 3, 1), 0),
        ((17, 96, 7, 7), 1),
        ((70, 1, 63, 1), 0),
        ((70, 2, 1, 4101), -1),
        ((5, 70, 1, 1000), -1),
        ((3, 4, 5, 6), -2),
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["contiguous", "channels_last"])
def test_per_channel(kernel_backend, shape, axis, order):
    channels = (shape[axis],)
    check_every_op(shape, order, scales(channels), zero_points(channels), axis=axis)
    bias, x = integers(channels) >> 16, permuted(integers(shape), order)
    for zero_point in (zero_points(channels), 3):
        assert_as_reference(qk.requant, x, scales(channels), 1, 50.0, zero_point, axis=axis, bias=bias)


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        ((300, 256), (1, 32)),
        ((40, 1000), (1, 32)),
        ((9, 4000), (1, 128)),
        ((260, 300), (128, 128)),
        ((90, 65), (1, 64)),
        ((64, 96), (32, 1)),
        ((70, 64), (32, 1)),
        ((50, 33), (7, 2)),
        ((12, 50), (1, -1)),
        ((12, 50), (5, 999)),
    ],
)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["rows", "columns"])
def test_per_block(kernel_backend, shape, block_size, order):
    grid = [
        1 if block == -1 else math.ceil(size / block) for size, block in zip(shape, block_size, strict=True)
    ]
    check_every_op(shape, order, scales(grid), zero_points(grid), block_size=block_size)


def test_blocks_are_where_they_should_be(backend):
    x, scale = torch.ones(3, 5, dtype=torch.int8), torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    assert qk.dequant(x, scale, block_size=(2, 2)).tolist() == [
        [1, 1, 2, 2, 3],
        [1, 1, 2, 2, 3],
        [4, 4, 5, 5, 6],
    ]


@st.composite
def layouts(draw):
    sizes = st.one_of(st.integers(1, 9), st.sampled_from([16, 31, 32, 33, 64, 70, 128, 257]))
    shape = draw(st.lists(sizes, min_size=1, max_size=5).filter(lambda shape: math.prod(shape) <= 80_000))
    block_size = [draw(st.sampled_from([1, 1, 2, 3, 32, 64, size])) for size in shape]
    grid = [math.ceil(size / block) for size, block in zip(shape, block_size, strict=True)]

    def broadcast():
        return [draw(st.sampled_from([1, size])) for size in shape]

    blocked = draw(st.booleans())
    parameter_shapes = draw(
        st.permutations([grid if blocked else broadcast(), draw(st.sampled_from([[], broadcast()]))])
    )
    if draw(st.booleans()):
        parameter_shapes = [max(parameter_shapes, key=len)] * 2 if not blocked else [grid, grid]
    orders = [draw(st.permutations(range(len(s)))) for s in (shape, *parameter_shapes)]
    return shape, parameter_shapes, orders, block_size if blocked else None


@settings(max_examples=120)
@given(layouts(), st.sampled_from(FLOATS), st.integers(0, 2**16))
def test_any_layout(kernel_backend, layout, dtype, seed):
    torch.manual_seed(seed)
    shape, (scale_shape, zero_point_shape), orders, block_size = layout
    scale, zero_point = (
        permuted(scales(scale_shape), orders[1]),
        permuted(zero_points(zero_point_shape), orders[2]),
    )
    check_every_op(shape, orders[0], scale, zero_point, dtype, block_size=block_size)


VIEWS = {
    "narrowed": lambda x: x[:, 3:],
    "strided": lambda x: x[..., ::2],
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "expanded": lambda x: x[:, :, :1].expand(-1, -1, 4, -1),
    "odd_offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "transposed_slice": lambda x: x.transpose(2, 3)[:, :, 1:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_the_result_of_its_copy(backend, view):
    ramp = torch.arange(192).view(2, 6, 4, 4) - 96
    for op, dtype, rest in [
        (qk.quant, torch.float32, ()),
        (qk.fake_quant, torch.bfloat16, ()),
        (qk.dequant, torch.int8, ()),
        (qk.requant, torch.int32, (None, 1.0, None)),
    ]:
        x = view(ramp.to(dtype))
        for scale in (torch.tensor(0.7), scales((x.shape[1],))):
            assert_same_bits(op(x, scale, *rest, axis=1), op(x.contiguous(), scale, *rest, axis=1))


@pytest.mark.parametrize("stride", [0, 1, 2, 3, 99])
def test_the_stride_of_a_dimension_of_size_one_means_nothing(backend, stride):
    x = torch.tensor([0.0, 99, 99, 1, 2, 99]).as_strided((3, 1, 2), (1, stride, 3)).requires_grad_()
    y = qk.fake_quant(x, 1.0, None, -5, 5)
    assert (
        y.stride()
        == qk.quant(x.detach().to("meta").as_strided(x.shape, x.stride()), 1.0).stride()
        == x.stride()
    )
    assert y.flatten().tolist() == [0, 1, 5, 2, 5, 5]
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [1, 1, 0, 1, 0, 0]


def test_parameters_may_be_views(backend):
    x, scale, zero_point = floats((6, 40), finite=True), scales((12,))[1::2], zero_points((1,)).expand(6)
    expected = qk.fake_quant(x, scale.contiguous(), zero_point.contiguous(), axis=0)
    assert_same_bits(qk.fake_quant(x, scale, zero_point, axis=0), expected)


def test_learned_parameters_may_be_views(kernel_backend):
    x, scale, zero_point = floats((6, 40), finite=True), scales((12,))[1::2], zero_points((1,)).expand(6)
    assert_lsq_as_reference(torch.randn(6, 40), x, scale, zero_point, axis=0)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0, 2), (1, 1, 1)])
def test_empty_and_zero_dimensional(kernel_backend, shape):
    check_every_op(shape, tuple(range(len(shape))), torch.tensor(0.5), torch.tensor(1))
    if shape:
        check_every_op(shape, tuple(range(len(shape))), scales(shape[:1]), None, axis=0)


def test_axis_counts_from_either_end(backend):
    x, scale = torch.ones(2, 3), torch.tensor([1.0, 0.5, 0.25])
    assert qk.quant(x, scale, axis=1).tolist() == qk.quant(x, scale, axis=-1).tolist() == [[1, 2, 4]] * 2
