"""observe, gated_fake_quant, and the two fused."""

import math

import pytest
import torch

import qk  # noqa: F401
from qk._formats import AffineFormat
from support import (
    FLOATS,
    ROUNDINGS,
    assert_as_reference,
    assert_lsq_as_reference,
    assert_same_bits,
    by_reference,
    floats,
    scales,
    zero_points,
)

ops = torch.ops.qk
INF, NAN, MAX = math.inf, math.nan, torch.finfo(torch.float32).max
UPDATES = ["extremes", "average", "blend", "latest"]


def fresh(shape=()):
    values = [(INF, torch.float32), (-INF, torch.float32), (1, torch.float32), (0, torch.int32)]
    return [torch.full(shape, value, dtype=dtype) for value, dtype in values]


def state_shape(x, axis=None, block_size=None):
    if block_size is not None:
        return [1 if b == -1 else -(-size // b) for size, b in zip(x.shape, block_size, strict=True)]
    return [] if axis is None else [x.shape[axis]]


def flag(on, dtype=torch.uint8):
    return torch.tensor([on], dtype=dtype)


def observed(*batches, **options):
    state = fresh()
    for batch in batches:
        ops.observe(torch.tensor(batch), *state, **options)
    return [tensor.item() for tensor in state]


def assert_steps_as_reference(batches, granularity, step=None, **options):
    """Fused, and observing alone, against the reference's two steps."""
    step = step or {}
    gate, rounding = (
        step.get("fake_quant_enabled"),
        {name: step[name] for name in ("rounding", "divide") if name in step},
    )
    in_format = {name: value for name, value in options.items() if name in AffineFormat._fields}
    beside_format = {name: value for name, value in options.items() if name not in in_format}
    format = AffineFormat.of(torch.int32, **{"quant_min": -128, "quant_max": 127, **in_format, **rounding})
    fused, alone = (fresh(state_shape(batches[0], **granularity)) for _ in range(2))
    expected = [tensor.cpu().clone() for tensor in fused]
    for x in batches:
        y, mask = ops._observe_fake_quant(
            x,
            *fused,
            fake_quant_enabled=gate,
            with_mask=True,
            format=format.name,
            **granularity,
            **beside_format,
        )
        ops.observe(x, *alone, **granularity, **options)
        by_reference(ops.observe, x, *expected, **granularity, **options)
        expected_y, expected_mask = by_reference(
            ops._fake_quant_with_mask,
            x,
            *expected[2:],
            format.quant_min,
            format.quant_max,
            enabled=gate,
            **{name: options[name] for name in ("relu", "clamp_min", "clamp_max") if name in options},
            **rounding,
            **granularity,
        )
        results = zip(
            [*fused, *alone, y, mask], [*expected, *expected, expected_y, expected_mask], strict=True
        )
        for ours, theirs in results:
            assert_same_bits(ours, theirs)


def noisy(shape, dtype=torch.float32):
    """No two groups have one range, and a few values are not finite."""
    x = torch.randn(shape) * torch.rand(shape).mul(3).exp()
    specials = torch.tensor([INF, -INF, NAN, -0.0])[torch.randint(4, shape)]
    return torch.where(torch.rand(shape) < 0.02, specials, x).to(dtype)


LAYOUTS = {
    "one element": ((), {}),
    "short": ((31,), {}),
    "tensor": ((3, 1001), {}),
    "tensor in slices": ((140_003,), {}),
    "rows": ((37, 75), {"axis": 0}),
    "many short rows": ((70, 32), {"axis": 0}),
    "rows in bands": ((131, 1031), {"axis": 0}),
    "one row": ((1, 75), {"axis": 0}),
    "depthwise": ((70, 1, 3, 3), {"axis": 0}),
    "nchw": ((5, 6, 7, 7), {"axis": 1}),
    "nchw in slices": ((70, 16, 12, 12), {"axis": 1}),
    "three columns": ((301, 3), {"axis": -1}),
    "few short rows": ((2, 5), {"axis": -1}),
    "columns": ((19, 200), {"axis": 1}),
    "columns in slices": ((3001, 48), {"axis": 1}),
    "each element": ((77,), {"axis": 0}),
    "tokens": ((3, 5, 96), {"block_size": (1, 1, -1)}),
    "groups": ((9, 128), {"block_size": (1, 32)}),
    "groups in bands": ((260, 512), {"block_size": (1, 32)}),
    "short last group": ((9, 100), {"block_size": (1, 32)}),
    "groups down": ((96, 40), {"block_size": (32, 1)}),
    "short last group down": ((300, 450), {"block_size": (32, 1)}),
    "tiles": ((70, 90), {"block_size": (16, 40)}),
    "long vector": ((140_003,), {"block_size": (50,)}),
    "conv groups": ((4, 16, 3, 3), {"block_size": (1, 8, 1, 1)}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_layouts(kernel_backend, layout, transposed):
    shape, granularity = LAYOUTS[layout]
    order = list(range(len(shape)))[:: -1 if transposed else 1]
    batches = [noisy(shape).permute(order).contiguous().permute(order) for _ in range(2)]
    assert_steps_as_reference(batches, granularity, update="average", averaging_constant=0.3)


def test_views(kernel_backend):
    base = noisy((6, 8, 10))
    for x in (base[:, 3:], base[..., ::2], base[:1].expand(4, 8, 10), base.flatten()[1:81].view(2, 4, 10)):
        assert_steps_as_reference([x], {"axis": 1})


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_dtypes_and_extremes(kernel_backend, update, dtype):
    batches = [floats((70, 3), dtype) for _ in range(3)]
    assert_steps_as_reference(batches, {"axis": 0}, update=update, averaging_constant=0.9)
    assert_steps_as_reference([floats((3, 70), dtype)], {"axis": 0}, update=update, symmetric_zero_point=0)


@pytest.mark.parametrize(
    "options",
    [
        {"symmetric_zero_point": 8, "quant_min": 0, "quant_max": 15},
        {"quant_min": -32768, "quant_max": 32767},
        {"quant_min": 0, "quant_max": 1, "symmetric_zero_point": 0},
        {"relu": True},
        {"relu": True, "update": "blend", "step": {"divide": True}},
        {"range_min": -0.3, "update": "blend"},
        {"range_max": 6.0, "update": "average"},
        {"range_min": -0.0, "range_max": 0.0},
    ],
    ids=str,
)
def test_options(kernel_backend, options):
    assert_steps_as_reference([noisy((40, 2)) for _ in range(3)], {"axis": 0}, **options)
    assert_steps_as_reference([noisy((300,)) for _ in range(2)], {}, **options, eps=torch.tensor([0.25]))


def test_each_update(backend):
    batches = [1.0, 2.0], [3.0, 6.0]
    ranges = {u: observed(*batches, update=u, averaging_constant=0.25)[:2] for u in UPDATES}
    assert ranges == {"extremes": [1, 6], "average": [1.5, 3], "blend": [0, 3], "latest": [3, 6]}


def test_the_two_averages_round_differently(backend):
    old, new = torch.rand(2, 500, 1) + 1
    results = []
    for update in ("average", "blend"):
        state = fresh((500,))
        for x in (old, new):
            ops.observe(x, *state, axis=0, update=update)
        results.append(state[1][:, None])
    assert_same_bits(results[0], old + 0.01 * (new - old))
    assert_same_bits(results[1], 0.01 * new + 0.99 * old)
    assert not torch.equal(*results)


def test_scale_and_zero_point(backend):
    assert observed([-1.0, 6.5], quant_min=0, quant_max=15) == [-1, 6.5, 0.5, 2]
    assert observed([-1.0, 7.5], quant_min=-8, quant_max=7, symmetric_zero_point=0) == [-1, 7.5, 1, 0]
    assert observed([0.0, -0.0]) == [0, 0, 2**-23, -128]


def test_values_that_are_not_finite(backend):
    assert observed([-1.0, 1.0], [-2.0, NAN, INF, -INF])[:2] == [-2, 1]
    assert observed([-1.0, 1.0], [NAN, INF], [], update="average") == observed([-1.0, 1.0])
    assert observed([NAN]) == [INF, -INF, 1, 0]
    assert observed([5.0], [NAN], update="latest") == observed([0.0])


@pytest.mark.parametrize("update", UPDATES)
def test_the_largest_floats_leave_finite_state(backend, update):
    state = observed([-MAX, MAX], [MAX, MAX], [-MAX, -MAX], update=update, averaging_constant=0.5)
    assert all(map(math.isfinite, state))


def test_latest_ignores_what_the_state_holds(backend):
    x, dirty, clean = noisy((40, 33)), [torch.full((40,), NAN) for _ in range(3)], fresh((40,))
    dirty.append(torch.full((40,), 2**30, dtype=torch.int32))
    ys = [ops._observe_fake_quant(x, *state, axis=0, update="latest")[0] for state in (dirty, clean)]
    for ours, theirs in zip([*dirty, ys[0]], [*clean, ys[1]], strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize("granularity", [{}, {"axis": 0}], ids=str)
def test_switches(kernel_backend, dtype, granularity):
    x = noisy((5, 70))
    for observing in (0, 1):
        for quantizing in (0, 1):
            step = {"fake_quant_enabled": flag(quantizing, dtype)}
            assert_steps_as_reference([x], granularity, step, enabled=flag(observing, dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize("granularity", [{}, {"axis": 0}], ids=str)
def test_with_both_switches_off_nothing_happens(backend, dtype, granularity):
    x = noisy((5, 70))
    state = fresh(state_shape(x, **granularity))
    y, mask = ops._observe_fake_quant(
        x, *state, **granularity, enabled=flag(0, dtype), fake_quant_enabled=flag(0, dtype)
    )
    assert_same_bits(y, x)
    assert mask.numel() == 0
    assert state[0].isinf().all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("on", [0, 1])
def test_gated_fake_quant(kernel_backend, dtype, relu, on):
    x, parameters = floats((7, 101), dtype), (scales((7,)), zero_points((7,)))
    options = {"axis": 0, "enabled": flag(on), "relu": relu}
    assert_as_reference(ops._fake_quant_with_mask, x, *parameters, **options, divide=True)
    tame = torch.randn(7, 101).mul(9).to(dtype)
    assert_lsq_as_reference(torch.randn_like(tame), tame, *parameters, **options)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("on", [0, 1])
def test_gated_is_relu_and_then_fake_quant(backend, dtype, relu, on):
    x, parameters = floats((7, 101), dtype), (scales((7,)), zero_points((7,)))
    y, _ = ops._fake_quant_with_mask(x, *parameters, axis=0, divide=True, enabled=flag(on), relu=relu)
    plain = x.relu() + 0.0 if relu else x
    assert_same_bits(y, ops.fake_quant(plain, *parameters, axis=0, divide=True) if on else plain)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("divide", [False, True])
def test_the_fused_step_rounds_as_its_format_says(kernel_backend, rounding, divide):
    """Fixed ranges keep the ties as ties. The first layout takes the GPUs' kernel for rows."""
    step, fixed = {"rounding": rounding, "divide": divide}, {"range_min": -32.0, "range_max": 31.75}
    assert_steps_as_reference([floats((5, 64))], {"axis": 0}, step, **fixed)
    assert_steps_as_reference([floats((64, 5), step=0.3)], {"axis": 1}, step, range_min=-38.4, range_max=38.1)


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize(("on", "expected"), [(1, [0, 0, 1, 0]), (0, [0, 0, 1, 1])])
def test_gated_gradient_is_that_of_the_forward_pass(backend, learned, on, expected):
    x, enabled = torch.tensor([-1.0, 0, 1, 500], requires_grad=True), flag(on)
    scale = torch.tensor(1.0, requires_grad=learned)
    y = ops.gated_fake_quant(x, scale, enabled=enabled, relu=True)
    enabled.fill_(1 - on)
    y.sum().backward()
    assert x.grad.tolist() == expected
    if learned:
        assert scale.grad == 127 * on


def test_threads_change_nothing(threads):
    for layout in LAYOUTS.values():
        threads(3)
        assert_steps_as_reference([noisy(layout[0])], layout[1])


def test_observing_invalidates_a_saved_scale(backend):
    state, weight = fresh(), torch.ones((), requires_grad=True)
    y = weight * state[2]
    ops.observe(torch.ones(3), *state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axis": None}, r"min_val has shape \[3\], but must have one element"),
        ({"axis": 1}, r"min_val has shape \[3\], but x, of shape \[3, 4\], has 4 channels along axis 1"),
        ({"scale": lambda: torch.ones(1)}, r"scale has shape \[1\], .* 3 channels"),
        ({"axis": None, "block_size": (1, 2)}, r"needs \[3, 2\]"),
        ({"block_size": (1, 2)}, "only one may be"),
        ({"max_val": lambda: torch.ones(3).double()}, "dtype of max_val is float64, but must be float32"),
        ({"zero_point": lambda: torch.ones(3).long()}, "dtype of zero_point is int64, but must be int32"),
        ({"scale": lambda: torch.ones(6)[::2]}, "scale has strides .* contiguous"),
        ({"x": lambda: torch.ones(3, 4).int()}, "dtype of x is int32"),
        ({"update": "mean"}, "update is 'mean', but must be one of extremes, average, blend, latest"),
        ({"averaging_constant": 1.5}, r"averaging_constant is 1.5, but must be in \[0, 1\]"),
        ({"quant_min": 3, "quant_max": 3}, "must differ"),
        ({"range_min": 0.5}, "range_min is 0.5, .* not positive"),
        ({"range_max": INF}, "range_max is inf, but must be finite"),
        ({"symmetric_zero_point": 2**24}, "symmetric_zero_point is 16777216"),
        ({"enabled": lambda: torch.ones(2).int()}, r"enabled has shape \[2\], but must have one element"),
        ({"enabled": lambda: torch.ones(1)}, "dtype of enabled is float32"),
        ({"eps": lambda: torch.zeros(1, device="cpu")}, "eps holds 0"),
    ],
)
def test_a_bad_call_changes_nothing(backend, change, message):
    state = dict(zip(("min_val", "max_val", "scale", "zero_point"), fresh((3,)), strict=True))
    change = {name: value() if callable(value) else value for name, value in change.items()}
    with pytest.raises(RuntimeError, match=message):
        ops.observe(**{"x": torch.ones(3, 4), **state, "axis": 0, **change})
    assert state["min_val"].isinf().all()


def test_state_may_not_share_memory(backend):
    low, _, scale, zero_point = fresh()
    with pytest.raises(RuntimeError, match="min_val overlaps"):
        ops.observe(torch.ones(3), low, low, scale, zero_point)


def test_a_scale_that_is_kept_is_checked(host_backend):
    state = fresh()
    state[2].fill_(-1)
    with pytest.raises(RuntimeError, match="scale holds -1"):
        ops._observe_fake_quant(torch.ones(3), *state, enabled=flag(0))


def test_opcheck():
    x = torch.randn(4, 40)
    torch.library.opcheck(ops.observe.default, (x, *fresh((4,))), {"axis": 0, "enabled": flag(1)})
    torch.library.opcheck(ops._observe_fake_quant.default, (x, *fresh()), {"with_mask": True})
    torch.library.opcheck(
        ops.gated_fake_quant.default,
        (x.requires_grad_(), torch.tensor(0.01)),
        {"enabled": flag(1), "relu": True},
    )
