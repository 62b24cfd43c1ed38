"""Specs with a format, a float dtype or the minval formulation, from the config to the packed model."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from quantizer_support import Function, both_modes, prepare
from safetensors.torch import load, save
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import qk
from allocator import memory_of
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, QuantizerConfig
from qk.quantization.config import QATSchedule
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, StaticQParamsCalculator
from support import assert_same_bits

IN_BLOCKS = PerBlockGranularity(block_size=32)
SPECS = {
    **{name: QuantizationSpec(format=name) for name in qk.FORMATS},
    "float8": QuantizationSpec("float8_e4m3fn"),
    "float4": QuantizationSpec("float4_e2m1fn", granularity=IN_BLOCKS),
    "minval": QuantizationSpec("uint4", "asymmetric", PerChannelGranularity(), qformulation="minval"),
}
every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
some_specs = pytest.mark.parametrize(
    "spec", [SPECS[name] for name in ("nvfp4", "int4_group", "float8", "float4")], ids=str
)


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128), nn.Sigmoid(), nn.Linear(128, 4)
    ).to(dtype)


def batch(number=0, rows=6):
    return torch.randn(rows, 128, generator=torch.Generator().manual_seed(number)) * (1 + number)


def config_for(spec, activations=True, **schedule):
    return ModuleQuantizerConfig(
        op_state_spec={"weight": spec},
        op_input_spec={0: spec} if activations else None,
        op_output_spec=None,
        qat_schedule=QATSchedule(**schedule) if schedule else None,
    )


def only_layers(model, mode, config, example, kinds=(nn.Linear,), **options):
    whole = QuantizerConfig(global_config=config, execution_mode=mode, **options).only_for(*kinds)
    quantizer = qk.quantization.Quantizer(model, whole)
    return quantizer, quantizer.prepare(example)


@both_modes
@pytest.mark.parametrize("name", qk.FORMATS)
def test_a_layer_multiplies_what_the_op_gives(mode, name):
    expected = x = batch(1)
    for module in mlp():
        if isinstance(module, nn.Linear):
            expected = F.linear(
                qk.block_fake_quant(expected, name), qk.block_fake_quant(module.weight, name), module.bias
            )
        else:
            expected = module(expected)
    quantizer, prepared = only_layers(mlp(), mode, config_for(SPECS[name]), batch())
    assert_same_bits(prepared(x), expected)
    assert name in quantizer.summary()


@both_modes
@pytest.mark.parametrize(
    ("layer", "shape", "name", "of_weight", "of_input"),
    [
        (lambda: nn.Conv2d(32, 4, 3), (2, 32, 5, 5), "mxfp4", (1, 32, 1, 1), (32, 1, 1)),
        (lambda: nn.Conv2d(32, 4, 3), (2, 32, 5, 5), "float8_row", (1, -1, -1, -1), (-1, 1, 1)),
        (lambda: nn.ConvTranspose1d(32, 4, 3), (2, 32, 5), "mxfp4", (32, 1, 1), (32, 1)),
        (lambda: nn.Linear(32, 8), (4, 32), "float8_row,block=4x16", (4, 16), (4, 16)),
    ],
)
def test_blocks_lie_along_the_summed_dimension(mode, layer, shape, name, of_weight, of_input):
    layer, x, spec = layer(), torch.randn(shape), QuantizationSpec(format=name)
    weight, rounded = (
        qk.block_fake_quant(each, dataclasses.replace(spec.format, block=block))
        for each, block in ((layer.weight, of_weight), (x, of_input))
    )
    expected = torch.func.functional_call(layer, {"weight": weight}, rounded)
    assert_same_bits(prepare(nn.Sequential(layer), mode, config_for(spec), x)[1](x), expected)


def test_a_weight_that_is_stored_inputs_first():
    layer, x = Conv1D(8, 128), batch()
    expected = torch.addmm(
        layer.bias, x, qk.block_fake_quant(layer.weight.T.contiguous(), "q4_0").T.contiguous()
    )
    assert_same_bits(
        prepare(nn.Sequential(layer), "eager", config_for(SPECS["q4_0"], False), x)[1](x), expected
    )


@both_modes
def test_a_block_that_does_not_divide_names_the_layer(mode):
    with pytest.raises(
        ValueError, match=r"'0.weight' has blocks of \[1, 32\], which do not divide the shape \[4, 48\]"
    ):
        prepare(nn.Sequential(nn.Linear(48, 4)), mode, config_for(SPECS["mxfp4"], False), torch.randn(2, 48))


def train(quantizer, model, steps, first=0):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    with quantizer.training_mode():
        for step in range(first, first + steps):
            optimizer.zero_grad()
            outputs.append(model(batch(step)))
            outputs[-1].square().mean().backward()
            optimizer.step()
            quantizer.step()
    return outputs


@both_modes
@some_specs
def test_a_schedule_and_a_checkpoint(mode, spec):
    def start(spec=spec):
        return only_layers(mlp(), mode, config_for(spec, enable_fake_quant=1, disable_observer=3), batch())

    whole = train(*start(), 5)
    assert_same_bits(whole[0], mlp()(batch()))
    train(*(early := start()), 2)
    state = load(save(early[1].state_dict()))
    (resumed := start())[1].load_state_dict(state)
    for actual, expected in zip(train(*resumed, 3, first=2), whole[2:], strict=True):
        assert_same_bits(actual, expected)
    assert not torch.equal(
        whole[1], train(*only_layers(mlp(), mode, config_for(spec, enable_fake_quant=9), batch()), 2)[1]
    )
    with pytest.raises(RuntimeError, match=r"it was saved as \[.*\], but its spec is \[mxfp8"):
        start(SPECS["mxfp8"])[1].load_state_dict(state)


@both_modes
@every_spec
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_finalize_packs_what_was_trained(mode, spec, dtype):
    x = batch(1).to(dtype)
    quantizer, prepared = only_layers(mlp(dtype), mode, config_for(spec), x / 2)
    with torch.no_grad():
        prepared.get_parameter("0.weight").mul_(1.5)  # beyond a range that was observed before
    final = quantizer.finalize()
    assert_same_bits(final(x), prepared(x))
    sizes = sorted(each.nbytes for each in final.state_dict().values() if each.dtype == torch.uint8)
    assert sizes[-2:] == [128 * 128 * spec.n_bits // 8] * 2
    assert max(each.numel() for each in final.state_dict().values() if each.is_floating_point()) <= 128 * 4


@both_modes
@some_specs
def test_a_finalized_model_saves_loads_converts_and_compares(mode, spec):
    x = batch(1)
    quantizer, _ = only_layers(mlp(), mode, config_for(spec), x)
    final, other = (
        quantizer.finalize(),
        only_layers(mlp(torch.bfloat16).float(), mode, config_for(spec), x * 3)[0].finalize(),
    )
    other.load_state_dict(load(save(final.state_dict())))
    assert_same_bits(other(x), final(x))
    assert copy.deepcopy(final).bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert quantizer.compare(x).changed == 0
    with pytest.raises(ValueError, match="export_onnx writes only integers with zero points"):
        quantizer.export_onnx("unwritten.onnx")


def test_a_folded_batch_norm():
    model, x = nn.Sequential(nn.Conv2d(32, 8, 3), nn.BatchNorm2d(8), nn.ReLU6()), torch.randn(4, 32, 5, 5)
    quantizer, prepared = prepare(model, "graph", config_for(SPECS["mxfp6"]), x)
    with quantizer.training_mode():
        prepared(x).sum().backward()
    assert model[0].weight.grad.any()
    assert_same_bits(quantizer.finalize()(x), prepared.eval()(x))


def results(model, x, forward=None):
    y = (forward or model)(x)
    return y, *torch.autograd.grad(y.square().sum(), [*model.parameters()])


@both_modes
@every_spec
def test_saving_codes_changes_no_bit_and_holds_less(mode, spec):
    x = batch(1, rows=256)
    saving, plain = (
        only_layers(mlp(), mode, config_for(spec), batch(), save_codes=on)[1] for on in (True, False)
    )
    for actual, expected in zip(results(saving, x), results(plain, x), strict=True):
        assert_same_bits(actual, expected)
    held = [memory_of(lambda model=model: model(x).sum())[0] for model in (saving, plain)]
    if spec in (SPECS["float4"], SPECS["minval"]):  # only a weight is spared, since no code can say NaN
        assert held[0] < held[1] - 0.9 * saving.get_parameter("2.weight").nbytes
    else:
        assert held[0] < 0.55 * held[1]


def test_readers_of_one_tensor_share_its_codes():
    layers = {name: nn.Linear(128, 128) for name in "qkv"}
    model, x = Function(lambda self, x: self.q(x) + self.k(x) + self.v(x), **layers), batch(rows=512)
    prepared = only_layers(model, "eager", config_for(SPECS["nvfp4"]), x)[1]
    assert memory_of(lambda: prepared(x).sum())[0] < 1.2 * x.numel()


@both_modes
@some_specs
@pytest.mark.parametrize("how", ["checkpoint", "compile", "export", "pickle"])
def test_other_ways_to_run(mode, spec, how):
    torch.compiler.reset()
    (quantizer, model), (twin_quantizer, twin) = (
        only_layers(mlp(), mode, config_for(spec), batch()) for _ in range(2)
    )
    x = batch(2)
    if how in ("export", "pickle"):
        other = (
            torch.export.export(model, (x,)).module()
            if how == "export"
            else pickle.loads(pickle.dumps(model))
        )
        return assert_same_bits(other(x), twin(x))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    forward = compiled if how == "compile" else lambda x: checkpoint(model, x, use_reentrant=False)
    with quantizer.training_mode(), twin_quantizer.training_mode():
        for actual, expected in zip(results(model, x, forward), results(twin, x), strict=True):
            assert_same_bits(actual, expected)


def test_a_bias_has_no_integer_steps():
    with pytest.warns(UserWarning, match="no integer accumulator in that format"):
        only_layers(mlp(), "graph", config_for(SPECS["float8"]), batch(), quantize_bias=True)


def test_a_specs_properties():
    spec = SPECS["mxfp4"]
    assert (spec.format, spec.n_bits, spec.target_dtype, str(spec)) == (
        qk.FORMATS["mxfp4"],
        4,
        torch.uint8,
        "mxfp4",
    )
    assert (SPECS["float8"].quant_min, SPECS["float8"].quant_max) == (-448, 448)
    assert QuantizationSpec(format=qk.FORMATS["mxfp4"]) == QuantizationSpec(format="MXFP4") == spec


def test_yaml():
    text = """
    quantization_config:
      global_config:
        op_state_spec:
          weight: {format: mxfp4}
          a: {format: {base: nvfp4, block: [1, "32"], min_scale: 1e-3, tensor_scale: null}}
          b: {format: {element: INT8, rule: range, offset: min, narrow_range: true, min_scale: normal}}
          c: {dtype: float8_e5m2, scale_dtype: float8_e8m0}
          d: {dtype: int4, qformulation: MINVAL}
    """
    config = QuantizerConfig.from_yaml(io.StringIO(text))
    changed = dataclasses.replace(qk.FORMATS["nvfp4"], block=(1, 32), min_scale=1e-3, tensor_scale=None)
    assert config.global_config.op_state_spec == {
        "weight": SPECS["mxfp4"],
        "a": QuantizationSpec(format=changed),
        "b": QuantizationSpec(
            format=qk.Format("int8", rule="range", offset="min", narrow_range=True, min_scale="normal")
        ),
        "c": QuantizationSpec(torch.float8_e5m2, scale_dtype=torch.float8_e8m0fnu),
        "d": QuantizationSpec(torch.int4, qformulation="minval"),
    }
    assert QuantizerConfig.from_yaml(io.StringIO(config.to_yaml())) == config
    with pytest.raises(ValueError, match=r":6: .*unknown key 'blok'; did you mean 'block'"):
        QuantizerConfig.from_yaml(io.StringIO(text.replace("block", "blok")))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "mxpf4"}, "did you mean 'mxfp4'"),
        ({"format": 4}, "unknown format 4"),
        ({"format": "mxfp4,divisor=3"}, "divisor is 3"),
        ({"format": {"block": [1, 16]}}, "needs an element, or a base"),
        ({"format": "mxfp4", "dtype": "int4"}, "dtype cannot be set beside format"),
        ({"format": "mxfp4", "granularity": "per_token"}, "granularity cannot be set beside format"),
        (
            {"dtype": "float8_e5m2", "qscheme": "asymmetric"},
            "qscheme is asymmetric, but a float dtype is symmetric",
        ),
        ({"dtype": "float8_e5m2", "qformulation": "minval"}, "qformulation is minval, but"),
        ({"dtype": "float8_e5m2", "rounding": "floor"}, "rounding is 'floor'"),
        ({"dtype": "int16", "qformulation": "minval"}, "minval takes at most 8 bits"),
        ({"scale_dtype": "float8_e8m0"}, "scale_dtype needs a float dtype"),
        ({"dtype": "float8_e5m2", "scale_dtype": torch.float16}, "unknown scale_dtype 'float16'"),
    ],
)
def test_bad_specs(fields, message):
    with pytest.raises(ValueError, match=message):
        QuantizationSpec(**fields)


def test_plug_ins_are_refused():
    class Halved(StaticQParamsCalculator):
        def compute_qparams(self, tensor, min_val, max_val):
            return super().compute_qparams(tensor, min_val / 2, max_val / 2)

    spec = QuantizationSpec("float8_e5m2", qparam_calculator_cls=Halved)
    with pytest.raises(ValueError, match="takes no plug-in"):
        prepare(mlp(), "eager", config_for(spec), batch())


def test_a_subclass_keeps_its_own_field_of_a_newer_name():
    class Mine(QuantizationSpec):
        format: str = "csv"

    with pytest.warns(UserWarning, match=r"no plug-in's constructor takes Mine's \['format'\]"):
        mine = prepare(mlp(), "eager", config_for(Mine(dtype="int4", format="tsv")), batch())[1]
    assert_same_bits(
        mine(batch()), prepare(mlp(), "eager", config_for(QuantizationSpec("int4")), batch())[1](batch())
    )
