"""qk.accelerate on a model that torchao's `quantize_` has prepared for QAT."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype import mx_formats
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.qat import MXFakeQuantizeConfig
from torchao.quantization import qat

import qk
from allocator import memory_of
from block_support import DTYPES, tie_rich
from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:qk")

EMULATED = ao.quantize_.__globals__["KernelPreference"].EMULATED
BASES = {
    "8da4w": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "intx": ao.IntxWeightOnlyConfig(torch.int3, ao.PerAxis(0)),
    "int4": ao.Int4WeightOnlyConfig(group_size=64),
    "float8": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "float8 by tensor": ao.Float8DynamicActivationFloat8WeightConfig(),
    "float8 with int4": ao.Float8DynamicActivationInt4WeightConfig(),
    "mxfp8": mx_formats.MXDynamicActivationMXWeightConfig(kernel_preference=EMULATED),
    "nvfp4": mx_formats.NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False),
}
ON_A_CPU = [name for name in BASES if name != "nvfp4"]


def prepared(dtype=torch.float32, base=None, **configs):
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 32))
    for layer in model[::2]:
        layer.weight.data = tie_rich(layer.weight.shape) / 4096
    ao.quantize_(model.to(dtype), qat.QATConfig(BASES.get(base), step="prepare", **configs))
    return model


def with_twin(model):
    return qk.accelerate(copy.deepcopy(model)), model


@pytest.mark.parametrize("base", ON_A_CPU)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_forward_pass_has_torchaos_bits(base, dtype):
    ours, theirs = with_twin(prepared(dtype, base))
    x = tie_rich((2, 9, 128), dtype)
    assert_same_bits(ours(x), theirs(x))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert_same_bits(pickle.loads(pickle.dumps(ours))(x), theirs(x))
    with torch.profiler.profile() as profile:
        ours(x)
    assert "qk::block_fake_quant" in {event.name for event in profile.events()}


Intx, Float8 = qat.IntxFakeQuantizeConfig, qat.Float8FakeQuantizeConfig
CONFIGS = [
    Intx(torch.int4, group_size=32),
    Intx(torch.int2, "per_channel", scale_precision=None),
    Intx(ao.TorchAODType.INT5, group_size=16, scale_precision=None, eps=0.01),
    Intx(torch.int8, "per_token", is_symmetric=False, eps=torch.finfo(torch.float32).eps),
    Intx(
        torch.uint4, "per_token", is_symmetric=False, scale_precision=None, zero_point_precision=torch.float32
    ),
    qat.fake_quantize_config.Int4WeightFakeQuantizeConfig(32, torch.bfloat16),
    qat.fake_quantize_config.Int4WeightFakeQuantizeConfig(32, torch.float8_e4m3fn),
    Float8(torch.float8_e5m2, ao.PerRow(0)),
    Float8(hp_value_lb=37.3),
    Float8(granularity=ao.PerTensor(), hp_value_ub=100.3),
    Float8(hp_value_lb=1.7, hp_value_ub=100.3),
]


@pytest.mark.parametrize("index", range(len(CONFIGS)))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_hand_written_configs(index, dtype):
    ours, theirs = with_twin(qat.FakeQuantizerBase.from_config(CONFIGS[index]))
    x = tie_rich((96, 128), dtype)
    x[0] = x[0] * 2e-8 if dtype != torch.float16 else 3  # below the least scales
    assert_same_bits(ours(x), theirs(x))
    ours.enabled = False
    assert ours(x) is x


@pytest.mark.parametrize("dtype", ["fp6_e2m3", "fp6_e3m2", torch.float4_e2m1fn_x2], ids=str)
@pytest.mark.parametrize("mode", mx_formats.ScaleCalculationMode, ids=str)
def test_other_mx_formats(dtype, mode):
    config = MXFakeQuantizeConfig(dtype, 16, mode)
    ours, theirs = with_twin(prepared(torch.bfloat16, activation_config=config, weight_config=config))
    x = tie_rich((5, 128), torch.bfloat16)
    assert_same_bits(ours(x), theirs(x))


def test_nvfp4_multiplies_what_torchao_would_dequantize():
    """torchao's own layer needs a GPU with float4."""
    layer, x = qk.accelerate(prepared(torch.bfloat16, "nvfp4"))[0], tie_rich((5, 128), torch.bfloat16)
    operands = (
        NVFP4Tensor.to_nvfp4(each, per_tensor_scale=per_tensor_amax_to_scale(each.abs().max())).dequantize()
        for each in (x, layer.weight.detach())
    )
    assert_same_bits(layer(x), nn.functional.linear(*operands, layer.bias))


def clamp_with_a_gradient_at_its_bounds(x, *args, **kwargs):
    clamped = x.clamp(*args, **kwargs)
    return x.where(x == clamped, clamped)


@pytest.mark.parametrize("base", ["8da4w", "intx"])
def test_integer_gradients_are_torchaos_but_for_the_last_bits(base, monkeypatch):
    # In torch 2.14, clamp gives no gradient at its bounds, so torchao loses that of the two end codes.
    monkeypatch.setattr(torch, "clamp", clamp_with_a_gradient_at_its_bounds)
    models, x = with_twin(prepared(base=base)), tie_rich((9, 128))
    ours, theirs = (torch.autograd.grad(model(x).square().mean(), model.parameters()) for model in models)
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("base", ["float8", "mxfp8", "nvfp4"])
def test_float_formats_get_working_gradients(base):
    layer, x = qk.accelerate(prepared(base=base))[0], torch.randn(9, 128)
    layer(x).backward(grad := torch.randn(9, 256) * 1e-3)
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))
    assert torch.cosine_similarity(layer.weight.grad.flatten(), (grad.T @ x).flatten(), 0) > 0.98


def test_torchaos_own_gradients_are_still_the_broken_ones_that_the_docs_describe():
    for base, parameter in (("float8", "weight"), ("mxfp8", "bias")):
        layer = prepared(base=base)[0]
        layer(torch.randn(9, 128)).backward(torch.randn(9, 256) * 1e-3)
        grad = getattr(layer, parameter).grad
        assert grad is None or grad.count_nonzero() < grad.numel() / 2


@pytest.mark.parametrize("base", ["8da4w", "intx", "mxfp8"])
def test_convert_gives_what_was_trained(base):
    model, x = qk.accelerate(prepared(torch.bfloat16, base)), tie_rich((9, 128), torch.bfloat16)
    trained = model(x)
    ao.quantize_(model, qat.QATConfig(BASES[base], step="convert"))
    assert type(model[0]) is nn.Linear
    assert_same_bits(model(x), trained)


@pytest.mark.parametrize("base", ["int4", "float8", "nvfp4"])
def test_convert_takes_the_fake_quantizers_off(base):
    """Their base configs convert only on a GPU."""
    model = qk.accelerate(prepared(base=base))
    ao.quantize_(model, qat.QATConfig(step="convert"))
    assert [type(module) for module in model.modules()] == [nn.Sequential, nn.Linear, nn.ReLU, nn.Linear]


def test_an_embedding():
    table = nn.Sequential(nn.Embedding(10, 64))
    ao.quantize_(table, qat.QATConfig(BASES["intx"], step="prepare"), lambda module, _: module is table[0])
    ours, theirs = with_twin(table)
    assert_same_bits(ours(torch.arange(10)), theirs(torch.arange(10)))


@pytest.mark.parametrize("base", BASES)
def test_compiling_and_saving_codes_change_no_bit(base):
    torch.compiler.reset()
    model, x = qk.accelerate(prepared(base=base)), tie_rich((64, 128))

    def saving(x):
        with qk.save_codes():
            return model(x)

    results = [
        ((y := forward(x)), *torch.autograd.grad(y.square().sum(), model.parameters()))
        for forward in (model, saving, torch.compile(model, backend="aot_eager", fullgraph=True))
    ]
    for expected, *others in zip(*results, strict=True):
        for actual in others:
            assert_same_bits(actual, expected)
    assert memory_of(lambda: saving(x).sum())[0] < 0.8 * memory_of(lambda: model(x).sum())[0]


class Subclass(qat.IntxFakeQuantizer):
    pass


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (qat.IntxFakeQuantizer(Intx(torch.int4, group_size=32, is_dynamic=False)), "static or learned"),
        (qat.IntxFakeQuantizer(Intx(torch.int4, group_size=32, is_symmetric=False)), "symmetric groups"),
        (qat.IntxFakeQuantizer(Intx(torch.uint4, group_size=32)), "no format rounds to uint4"),
        (
            qat.FakeQuantizerBase.from_config(Float8(torch.float8_e4m3fnuz)),
            "no format has torch.float8_e4m3fnuz",
        ),
        (Subclass(Intx(torch.int4, group_size=32)), "behaviour of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_format_holds_is_left_with_a_warning(module, reason):
    before = type(module)
    with pytest.warns(UserWarning, match=reason):
        assert type(qk.accelerate(module)) is before


def test_a_scale_narrower_than_the_input_is_torchaos_to_round():
    ours, theirs = with_twin(
        qat.IntxFakeQuantizer(Intx(torch.int4, group_size=32, scale_precision=torch.bfloat16))
    )
    x = tie_rich((4, 64))
    assert_same_bits(ours(x.bfloat16()), theirs(x.bfloat16()))
    with pytest.warns(UserWarning, match="torchao's own code runs"):
        assert_same_bits(ours(x), theirs(x))
