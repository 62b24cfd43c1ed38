"""Bad input is refused before any work, by name."""

import math

import pytest
import torch

import qk

VALID = {
    "quant": (torch.float32, torch.int8, {"scale": 0.5}),
    "dequant": (torch.int8, torch.float32, {"scale": 0.5}),
    "fake_quant": (torch.float32, None, {"scale": 0.5}),
    "requant": (
        torch.int32,
        torch.int8,
        {"input_scale": 0.5, "input_zero_point": 0, "output_scale": 1.0, "output_zero_point": 0},
    ),
    "requant_fixed": (torch.int32, torch.int8, {"multiplier": 1, "shift": 1}),
}
AFFINE, DIVIDING, REQUANTS = "quant dequant fake_quant", "quant fake_quant", "requant requant_fixed"
EVERY = " ".join(VALID)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


# (ops, what is changed in a valid call on x of shape (2, 3), message)
BAD_ARGUMENTS = [
    (EVERY, {"x": ones(2, 3, dtype=torch.int64)}, "dtype of x is int64, but must be .* or "),
    (EVERY, {"x": ones(2, 3, dtype=torch.bool)}, "dtype of x is bool"),
    (EVERY, {"x": ones(2, 3, dtype=torch.complex64)}, "dtype of x is complex64"),
    (EVERY, {"axis": 2}, r"axis is 2, but must be in \[-2, 1\]"),
    (EVERY, {"axis": -(10**9)}, "axis is -1000000000"),
    ("quant requant requant_fixed", {"dtype": torch.float32}, "dtype is float32, but must be int8, uint8"),
    ("dequant", {"dtype": torch.int8}, "dtype is int8, but must be float32"),
    ("fake_quant", {"dtype": torch.float16}, "dtype is torch.float16"),
    (f"{DIVIDING} {REQUANTS}", {"rounding": "nearest"}, "rounding is 'nearest', but .* half_even"),
    (f"{DIVIDING} {REQUANTS}", {"quant_min": 5, "quant_max": 4}, "quant_min is 5, but must not exceed"),
    (f"quant {REQUANTS}", {"quant_max": 128}, r"quant_max is 128, but must be in \[-128, 127\]"),
    (f"{DIVIDING} {REQUANTS}", {"dtype": torch.int4, "quant_min": -9}, r"quant_min is -9, .*\[-8, 7\]"),
    ("fake_quant", {"quant_max": 2**23 + 1}, "quant_max is 8388609"),
    (AFFINE, {"scale": ones(3)}, r"scale has shape \[3\] .* pass axis"),
    (AFFINE, {"scale": ones(3), "axis": 0}, "scale has 3 elements, but must have 1 or 2"),
    (AFFINE, {"scale": ones(0), "axis": 0}, "scale has 0 elements"),
    (AFFINE, {"scale": ones(2, 2)}, r"scale has shape \[2, 2\]"),
    (AFFINE, {"scale": ones(1, 2, 3)}, r"scale has shape \[1, 2, 3\]"),
    (AFFINE, {"scale": ones(2, 1), "axis": 1}, "axis is 1, but scale does not have one value for each"),
    (AFFINE, {"scale": ones(2, 1), "axis": 1, "block_size": (1, -1)}, "axis is 1, but scale does not have"),
    (
        AFFINE,
        {"scale": ones(2), "axis": 0, "block_size": (2, 3), "zero_point": None},
        "block_size is .2, 3., but",
    ),
    (AFFINE, {"scale": None}, "scale is of type NoneType"),
    (AFFINE, {"scale": 10**400}, "scale is 1000"),
    (EVERY, {"x": None}, "the input is of type NoneType"),
    ("requant_fixed", {"shift": None}, "shift is of type NoneType"),
    (f"quant dequant {REQUANTS}", {"dtype": torch.qint8}, "dtype is qint8, but must be"),
    ("dequant", {"dtype": torch.int4}, "dtype is int4, but must be float32"),
    (AFFINE, {"scale": ones(2, 2), "block_size": (1, 3)}, r"needs \[2, 1\]"),
    (AFFINE, {"scale": ones(2, 1), "block_size": (1, 2)}, "scale does not have one value for each block"),
    (AFFINE, {"block_size": (2,)}, "an entry for each dimension"),
    (AFFINE, {"block_size": (1, 0)}, "must be positive, or -1"),
    (AFFINE, {"scale": ones(dtype=torch.int32)}, "dtype of scale is int32"),
    (AFFINE, {"scale": "0.5"}, "scale is of type str"),
    (AFFINE, {"zero_point": ones(4, dtype=torch.int32), "axis": 1}, "zero_point has 4 elements"),
    (AFFINE, {"zero_point": 2**31}, "zero_point holds 2147483648, but must be in"),
    (AFFINE, {"zero_point": 2**70}, "zero_point is 1180591620717411303424"),
    ("quant dequant", {"zero_point": 1.0}, "dtype of zero_point is float64"),
    ("fake_quant", {"zero_point": 2**23 + 1}, "zero_point holds 8388609"),
    ("fake_quant", {"zero_point": math.nan}, "zero_point holds nan"),
    *(
        (DIVIDING, {"scale": bad}, "scale holds .* finite and positive")
        for bad in (0.0, -1, math.nan, math.inf)
    ),
    (DIVIDING, {"scale": 1e-50, "divide": True}, "scale holds 1e-50, .* in float32"),
    (DIVIDING, {"scale": 1e39}, "scale holds 1e.39"),
    (DIVIDING, {"scale": 2.0**-128}, "finite reciprocal"),
    ("requant", {"input_scale": -0.5}, "input_scale holds -0.5, .* not negative"),
    ("requant", {"output_scale": 0.0}, "output_scale holds 0"),
    ("requant", {"input_scale": 1e30, "output_scale": 1e-30}, "ratio must be finite in float32"),
    ("requant", {"input_scale": 1e200, "output_scale": 1e-200, "arithmetic": "fixed"}, "finite in float64"),
    ("requant", {"input_scale": ones(2, 3)}, "input_scale .* only one dimension"),
    ("requant", {"arithmetic": "int"}, "arithmetic is 'int', but .* fixed_double"),
    ("requant", {"target": "tpu"}, "target is 'tpu', but .* xnnpack"),
    ("requant", {"target": "tflite"}, "'xnnpack'.*'ruy_x86'.*'litert_reference'.*'litert_reference_fc'"),
    ("requant", {"target": "litert"}, "four arithmetics"),
    ("requant", {"target": "xnnpack", "rounding": "half_even"}, "sets both"),
    ("requant", {"target": "xnnpack", "arithmetic": "float32"}, "sets both"),
    ("requant_fixed", {"multiplier": -1}, r"multiplier holds -1, but must be in \[0, 2147483647\]"),
    ("requant_fixed", {"multiplier": 2**31}, "multiplier holds 2147483648"),
    ("requant_fixed", {"multiplier": 0.5}, "dtype of multiplier is float64"),
    ("requant_fixed", {"shift": -1}, r"shift holds -1, but must be in \[0, 62\]"),
    ("requant_fixed", {"shift": 63}, "shift holds 63"),
    (REQUANTS, {"input_zero_point": -(2**31) - 1}, "input_zero_point holds -2147483649"),
    (REQUANTS, {"output_zero_point": 2**31}, "output_zero_point holds 2147483648"),
    (REQUANTS, {"bias": ones(3), "axis": 1}, "dtype of bias is float32, but must be int32"),
    (REQUANTS, {"bias": 2**31}, "bias is 2147483648"),
    (REQUANTS, {"overflow": "wrap"}, "nothing overflows with clamp=True"),
    (REQUANTS, {"clamp": False, "quant_min": 0}, "need clamp=True"),
    (REQUANTS, {"clamp": False, "dtype": torch.int4}, "needs clamp=True"),
    (REQUANTS, {"clamp": False, "overflow": "saturate"}, "overflow is 'saturate', but .* wrap, raise"),
]


@pytest.mark.parametrize(
    ("op", "changes", "message"), [(op, *rest) for ops, *rest in BAD_ARGUMENTS for op in ops.split()]
)
def test_a_bad_argument_is_named_and_nothing_is_written(backend, op, changes, message):
    x_dtype, out_dtype, valid = VALID[op]
    device = torch.get_default_device()
    changes = {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in changes.items()
    }
    out = torch.full((2, 3), 7, dtype=out_dtype or x_dtype)
    with pytest.raises(RuntimeError, match=rf"^qk\.{op}: .*{message}"):
        getattr(qk, op)(
            **{"x": ones(2, 3, dtype=x_dtype), **valid, **changes, **({"out": out} if out_dtype else {})}
        )
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_one_bad_value_among_many_is_found(host_backend, dtype):
    scale = ones(100, 6, dtype=dtype)
    scale[99, 4] = -2
    assert qk.quant(ones(100, 3), scale[:, 1::2]).all()
    for bad in (scale, scale.T, scale[:, ::2]):
        with pytest.raises(RuntimeError, match="scale holds -2,"):
            qk.fake_quant(torch.ones(bad.shape), bad)


def test_a_huge_unsigned_zero_point_is_not_taken_for_a_small_one(host_backend):
    with pytest.raises(RuntimeError, match=r"zero_point holds 1\.8"):
        qk.quant(ones(2), 1.0, torch.tensor([0, -1]).view(torch.uint64))


def test_only_scales_that_meet_need_a_finite_ratio(host_backend):
    x, scale = ones(2, 2, dtype=torch.int32), torch.tensor([1e30, 1e-30])
    assert (qk.requant(x, scale, 0, scale, 0, axis=0) == 1).all()
    assert (qk.requant(x, 1e30, 0, 1e-30, 0, arithmetic="qdq") == 127).all()
    with pytest.raises(RuntimeError, match="ratio must be finite"):
        qk.requant(x, scale[:, None], 0, scale[None], 0)


def test_the_least_scales_that_are_allowed(backend):
    assert qk.quant(ones(1), 2.0**-128 + 2.0**-149).item() == 127
    assert qk.quant(ones(1, dtype=torch.float64), 1e-300).item() == 127
    assert qk.requant(ones(1, dtype=torch.int32), 0, 0, 1, 5).item() == 5


def test_a_bad_out_is_refused(backend):
    x = torch.arange(12, dtype=torch.int8)
    for out, message in [
        (torch.zeros(6, dtype=torch.uint8), "out has dtype uint8, but the result has int8"),
        (torch.zeros(2, 3, dtype=torch.int8), r"out has shape \[2, 3\], but the result has \[6\]"),
        (torch.zeros(0, dtype=torch.int8), r"out has shape \[0\]"),
        (torch.zeros(1, dtype=torch.int8).expand(6), "overlap each other"),
        (x[:6], "out overlaps an input"),
        (x[5:11], "out overlaps an input"),
    ]:
        before = out.clone()
        with pytest.raises(RuntimeError, match=message):
            qk.requant(x[:6], 2.0, 0, 1.0, 0, out=out)
        assert torch.equal(out, before)
    with pytest.raises(RuntimeError, match="out overlaps an input"):
        qk.requant(x[:6], 2.0, x[6:], 1.0, 0, out=x[6:])
    with pytest.raises(RuntimeError, match="overlap each other"):
        qk.dequant(x.view(3, 4), 1.0, out=torch.zeros(6).as_strided((3, 4), (1, 1)))
    with pytest.raises(RuntimeError, match="scale requires grad"):
        qk.dequant(x, torch.ones((), requires_grad=True), out=torch.zeros(12))
    with pytest.raises(RuntimeError, match="out requires grad"):
        qk.dequant(x, 1.0, out=torch.zeros(12, requires_grad=True))


def test_tensors_without_plain_memory_are_refused():
    with pytest.raises(RuntimeError, match="sparse_coo, but must be a plain strided"):
        qk.quant(torch.eye(3).to_sparse(), 1.0)


@pytest.mark.parametrize("offset", [0, 8])
def test_a_view_of_freed_storage_is_refused(backend, offset):
    freed = ones(100)[offset:]
    freed.untyped_storage().resize_(0)
    for arguments in [(freed, 1.0), (ones(len(freed)), freed)]:
        with pytest.raises(RuntimeError, match="no memory"):
            qk.quant(*arguments)


@pytest.mark.parametrize("op", ["quant", "fake_quant"])
def test_a_raw_op_refuses_none_for_a_tensor(op):
    with pytest.raises(RuntimeError, match="is None, but must be a tensor"):
        getattr(torch.ops.qk, op)(ones(3), None)


def test_a_mask_of_the_wrong_size_is_refused(backend):
    with pytest.raises(RuntimeError, match=r"mask has shape \[1\]"):
        torch.ops.qk._straight_through(ones(33), ones(1, dtype=torch.int32), [1])
    with pytest.raises(RuntimeError, match=r"strides are \[2\]"):
        torch.ops.qk._straight_through(ones(32), ones(1, dtype=torch.int32), [2])


@pytest.mark.parametrize("ratio", [-1.0, math.inf, math.nan])
def test_quantize_multiplier_refuses(ratio):
    with pytest.raises(RuntimeError, match="finite and not negative"):
        qk.quantize_multiplier(ratio)
