"""fake_quant's gradients."""

import math

import pytest
import torch

import qk
from support import FLOATS, ROUNDINGS, assert_lsq_as_reference, assert_same_bits, floats, scales, zero_points


def saved_bytes(function):
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(sizes)


@pytest.mark.parametrize("learn_scale", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_gradient_passes_in_range_and_is_plus_zero_outside(backend, dtype, learn_scale):
    x = torch.tensor([-3.0, -2.5, 0.0, 3.25, 3.5, math.inf, math.nan], dtype=dtype, requires_grad=True)
    grad = torch.tensor([-1.0, 2.0, -0.0, 4.0, math.nan, -math.inf, 7.0], dtype=dtype)
    qk.fake_quant(x, torch.tensor(1.0, requires_grad=learn_scale), 1, -1, 4).backward(grad)
    assert_same_bits(x.grad, torch.tensor([0.0, 2.0, -0.0, 4.0, 0.0, 0.0, 0.0], dtype=dtype))


def test_the_gradient_equals_atens(backend):
    x = floats((6, 333), finite=True).clamp(-1e6, 1e6).requires_grad_()
    scale, zero_point, grad = scales((6,)), zero_points((6,)), torch.randn(6, 333)
    (ours,) = torch.autograd.grad(qk.fake_quant(x, scale, zero_point, axis=0), x, grad)
    y = torch.fake_quantize_per_channel_affine(x.cpu(), scale.cpu(), zero_point.cpu(), 0, -128, 127)
    assert torch.equal(ours, *torch.autograd.grad(y, x, grad.cpu()))


def test_one_bit_is_saved_for_each_element_and_none_without_a_gradient(backend):
    x = torch.randn(64, 100, requires_grad=True)
    assert saved_bytes(lambda: qk.fake_quant(x, 0.1)) == x.numel() // 8
    assert saved_bytes(lambda: qk.fake_quant(x.detach(), 0.1)) == 0
    with torch.no_grad():
        assert not qk.fake_quant(x, 0.1).requires_grad
    with torch.inference_mode():
        assert not qk.fake_quant(x, 0.1).requires_grad


def test_the_mask_is_in_memory_order_with_the_first_element_lowest(backend):
    x = torch.full((2, 17), 1e3)
    x[0, 0] = x[0, 2] = x[1, 16] = 0
    for view in (x, x.T):
        assert torch.ops.qk._fake_quant_with_mask(view, torch.tensor(1.0))[1].tolist() == [0b101, 0b10]


GRADIENTS = {
    "contiguous": lambda g: g,
    "channels_last": lambda g: g.contiguous(memory_format=torch.channels_last),
    "transposed": lambda g: g.transpose(0, 3).contiguous().transpose(0, 3),
    "expanded": lambda g: g[0, 0, 0, 0].expand(g.shape),
    "strided": lambda g: g.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("learn_scale", [False, True])
@pytest.mark.parametrize("x_layout", ["contiguous", "channels_last", "strided"])
@pytest.mark.parametrize("grad_layout", GRADIENTS)
def test_the_incoming_gradient_may_have_any_layout(backend, grad_layout, x_layout, learn_scale):
    x = GRADIENTS[x_layout](torch.randn(2, 5, 3, 7)).requires_grad_()
    scale = torch.full((5,), 0.25, requires_grad=learn_scale)
    grad = GRADIENTS[grad_layout](torch.randn(x.shape))
    qk.fake_quant(x, scale, None, -4, 3, axis=1).backward(grad)
    level = (x * 4).round()
    assert_same_bits(x.grad, torch.where((level >= -4) & (level <= 3), grad, 0))


def test_backward_from_sum_and_transpose(backend):
    x = torch.tensor([[0.0, 9.0, 1.0], [9.0, 9.0, 2.0]], requires_grad=True)
    y = qk.fake_quant(x, 1.0, 0, 0, 3)
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [[1, 0, 1], [0, 0, 1]]
    assert torch.autograd.grad(y.t(), x, torch.arange(1.0, 7).view(3, 2))[0].tolist() == [
        [1, 0, 5],
        [0, 0, 6],
    ]


def test_lsq_by_hand(backend):
    x = torch.tensor([-5.0, 0.375, 0.625, 9.0, math.inf])
    scale, zero_point = torch.tensor(0.5, requires_grad=True), torch.tensor(1.25, requires_grad=True)
    qk.fake_quant(x, scale, zero_point, -2, 5).backward(torch.tensor([1.0, 2.0, 4.0, 8.0, 16.0]))
    assert scale.grad == 1 * (-2 - 1) + 2 * (1 - 0.75) + 4 * (1 - 1.25) + (8 + 16) * (5 - 1)
    assert zero_point.grad == -0.5 * (1 + 8 + 16)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((), {}), ((6,), {"axis": 0}), ((70,), {"axis": 1}), ((6, 1), {}), ((6, 3), {"block_size": (1, 32)})],
)
def test_lsq_equals_autograd_through_a_straight_through_round(backend, shape, options):
    x = (torch.randn(6, 70, dtype=torch.float64) * 2).requires_grad_()
    scale = (torch.rand(shape, dtype=torch.float64) + 0.1).requires_grad_()
    zero_point = zero_points(shape).div(8).round().double().requires_grad_()

    def spread(parameter):
        if "block_size" in options:
            return parameter.repeat_interleave(32, 1)[:, :70]
        return parameter[:, None] if options.get("axis") == 0 else parameter

    s, z = spread(scale), spread(zero_point)
    t = x / s
    level = t + (t.round() - t).detach() + z
    rounded = level.detach().round()
    plain = (torch.where((rounded >= -4) & (rounded <= 3), level, rounded.clamp(-4, 3)) - z) * s

    inputs, grad = (x, scale, zero_point), torch.randn_like(x)
    ours = qk.fake_quant(*inputs, -4, 3, divide=True, **options)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(plain, inputs, grad)
    )


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_lsq_in_every_rounding_mode(kernel_backend, rounding):
    x = floats((5, 100), finite=True)
    assert_lsq_as_reference(
        torch.randn_like(x), x, scales((5,)), torch.tensor(1.5), axis=0, rounding=rounding
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_input_with_a_learned_scale(backend, dtype):
    x = torch.full((5000,), 100.0, dtype=dtype, requires_grad=True)
    scale = torch.tensor([0.5], requires_grad=True)
    qk.fake_quant(x, scale).sum().backward()
    assert scale.grad.tolist() == [5000 * 127]  # far beyond float16
    assert x.grad.dtype == dtype


def test_only_the_zero_point_is_learned(backend):
    zero_point = torch.zeros(2, dtype=torch.float16, requires_grad=True)
    qk.fake_quant(torch.tensor([[1e3, 1e3], [0, 1e3]]), 2.0, zero_point, axis=0).sum().backward()
    assert_same_bits(zero_point.grad, torch.tensor([-4, -2], dtype=torch.float16))


def test_the_straight_through_gradient_is_differentiable(backend):
    x = torch.tensor([1.0, 2.0, 500.0], requires_grad=True)
    (gradient,) = torch.autograd.grad(qk.fake_quant(x, 1.0).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == [2, 2, 0]


def test_derivatives_that_do_not_exist_are_refused():
    x, scale = torch.ones(3), torch.tensor(0.3, requires_grad=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(qk.fake_quant(x, scale).sum(), scale, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        qk.fake_quant(torch.autograd.forward_ad.make_dual(x, x), 0.3)
    with pytest.warns(UserWarning, match="qk::dequant: an autograd kernel was not registered"):
        qk.dequant(x.to(torch.int8), scale).sum().backward()


@pytest.mark.parametrize("argnums", [0, 1])
def test_torch_func_is_refused_in_our_own_words(argnums):
    gradient = torch.func.grad(lambda x, scale: qk.fake_quant(x, scale, None, -128, 127).sum(), argnums)
    with pytest.raises(RuntimeError, match=r"qk\.fake_quant: torch\.func .* use torch\.autograd\.grad"):
        gradient(torch.randn(4), torch.tensor(0.1))
