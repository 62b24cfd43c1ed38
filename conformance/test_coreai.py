"""One training script, run on coreai-opt and on qk with only its imports changed, gives the same bits."""

import copy
import importlib
import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from block_support import tie_rich

DTYPES = ["int2", "uint2", "int4", "uint4", "int8", "uint8"]
SCHEMES = ["symmetric", "symmetric_with_clipping", "asymmetric"]
STEPS, ROUNDING_FROM, FROZEN_FROM = 9, 3, 6


def imports_from(package):
    modules = (importlib.import_module(f"{package}.quantization{part}") for part in ("", ".config", ".spec"))
    return SimpleNamespace(**{name: getattr(module, name) for module in modules for name in module.__all__})


THEIRS, OURS = imports_from("coreai_opt"), imports_from("qk")


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


def batches(count):
    """They grow, so that ranges move while they are observed and values clip once they are not."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(8, 16, generator=generator) * (1 + step) + 0.5 for step in range(count)]


def train(api, config):
    """Every output and gradient, by name."""
    model, (example, *data) = make_model(), batches(STEPS + 1)
    parameters = dict(model.named_parameters())
    quantizer = api.Quantizer(model, config)
    prepared = quantizer.prepare((example,))
    optimizer = torch.optim.SGD(prepared.parameters(), lr=0.01)
    record = {"prepared": prepared(example).detach()}
    with quantizer.training_mode():
        for step, x in enumerate(data):
            optimizer.zero_grad()
            y = prepared(x.requires_grad_())
            (y - 1).square().mean().backward()
            record |= {f"{step} output": y.detach(), f"{step} input": x.grad}
            record |= {f"{step} {name}": copy.deepcopy(p.grad) for name, p in parameters.items()}
            optimizer.step()
            quantizer.step()
    return record | {"trained": prepared(example).detach()}


def assert_in_step(make_config):
    ours, theirs = (train(api, make_config(api)) for api in (OURS, THEIRS))
    for name, expected in theirs.items():
        torch.testing.assert_close(
            ours[name], expected, rtol=0, atol=0, msg=lambda why, at=name: f"{at}: {why}"
        )
    assert not torch.equal(ours["prepared"], make_model()(batches(1)[0]))


def scheduled(api, activations, weights):
    schedule = api.QATSchedule(
        enable_observer=0, enable_fake_quant=ROUNDING_FROM, disable_observer=FROZEN_FROM
    )
    config = api.ModuleQuantizerConfig(
        op_input_spec={"*": activations},
        op_output_spec={"*": activations},
        op_state_spec={"weight": weights},
        qat_schedule=schedule,
    )
    return api.QuantizerConfig(global_config=config, execution_mode="eager")


@pytest.mark.parametrize("qscheme", SCHEMES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_phase_of_a_schedule(dtype, qscheme):
    def make_config(api):
        fields = {"dtype": getattr(torch, dtype), "qscheme": qscheme}
        per_channel = api.QuantizationSpec(**fields, granularity=api.PerChannelGranularity(axis=0))
        return scheduled(api, api.QuantizationSpec(**fields), per_channel)

    assert_in_step(make_config)


@pytest.mark.parametrize(
    ("activations", "weights"),
    [
        ({"qparam_calculator_cls": "global_minmax"}, {"qparam_calculator_cls": "moving_average"}),
        ({"qparam_calculator_cls": "static"}, {"granularity": {"type": "per_channel"}}),
        ({"qparam_calculator_cls": "dynamic"}, {"granularity": {"type": "per_block", "block_size": 8}}),
        ({"float_range": [None, 3]}, {"granularity": {"type": "per_block", "block_size": (2, 4)}}),
        ({"granularity": {"type": "per_channel", "axis": -1}}, {"float_range": [-0.1, 0.2]}),
    ],
    ids=["global", "static", "dynamic", "float_range", "per_channel"],
)
def test_calculators_and_granularities(activations, weights):
    def make_config(api):
        specs = (api.QuantizationSpec(qscheme="asymmetric", **fields) for fields in (activations, weights))
        return scheduled(api, *specs)

    assert_in_step(make_config)


@pytest.mark.parametrize("preset", ["w8", "w4", "w4_per_block"])
def test_presets(preset):
    options = {"block_size": 8} if preset == "w4_per_block" else {}
    assert_in_step(
        lambda api: (
            getattr(api.QuantizerConfig.presets, preset)(**options).set_execution_mode("eager").without("4")
        )
    )


def test_one_file_for_both():
    text = """
    quantization_spec:
      w4: &w4 {dtype: int4, granularity: {type: per_block, axis: 1, block_size: 8}}
    quantization_config:
      execution_mode: eager
      global_config:
        qat_schedule: {enable_observer: 0, enable_fake_quant: 3, disable_observer: 6}
      module_name_configs:
        "2":
          op_state_spec: {weight: *w4}
          qat_schedule: {enable_observer: 1, enable_fake_quant: 2}
        "4": null
    """
    assert_in_step(lambda api: api.QuantizerConfig.from_yaml(io.StringIO(text)))


def test_one_plugin_for_both():
    def make_config(api):
        @api.QParamsCalculatorBase.register("halfway")
        class Halfway(api.RunningRangeMixin, api.StatefulQParamsCalculatorBase):
            def update_running_range(self, min_val, max_val):
                return (self.running_min + min_val) / 2, (self.running_max + max_val) / 2

        activations = api.QuantizationSpec(qscheme="asymmetric", qparam_calculator_cls="halfway")
        return scheduled(api, activations, api.default_weight_quantization_spec())

    assert_in_step(make_config)


FLOATS = [
    {"dtype": torch.float8_e4m3fn},
    {"dtype": "float8_e5m2"},
    {"dtype": "float8_e4m3", "scale_dtype": "float8_e8m0"},
    {"dtype": torch.float8_e5m2, "scale_dtype": torch.float8_e8m0fnu},
    {"dtype": "float4_e2m1fn"},
]
MINVALS = [
    {"dtype": dtype, "qscheme": scheme, "qformulation": "minval"} for dtype in DTYPES for scheme in SCHEMES
]
formats = pytest.mark.parametrize(
    "fields", FLOATS + MINVALS, ids=lambda fields: "-".join(map(str, fields.values()))
)


@formats
def test_float_dtypes_and_minval_through_a_schedule(fields):
    def make_config(api):
        in_blocks = api.QuantizationSpec(**fields, granularity=api.PerBlockGranularity(axis=1, block_size=8))
        return scheduled(api, api.QuantizationSpec(**fields), in_blocks)

    assert_in_step(make_config)


@formats
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_float_dtypes_and_minval_on_ties(fields, dtype):
    """An identity's input shows the rounded weight, and its gradient the mask."""
    torch.manual_seed(0)
    weight, results = tie_rich((64, 256), dtype), []
    for api in (OURS, THEIRS):
        layer = nn.Sequential(nn.Linear(256, 64, bias=False, dtype=dtype))
        parameter, identity = layer[0].weight, torch.eye(256, dtype=dtype)
        parameter.data.copy_(weight)
        spec = api.QuantizationSpec(**fields, granularity=api.PerBlockGranularity(axis=1, block_size=16))
        config = api.ModuleQuantizerConfig(
            op_input_spec=None, op_output_spec=None, op_state_spec={"weight": spec}
        )
        quantizer = api.Quantizer(layer, api.QuantizerConfig(global_config=config, execution_mode="eager"))
        y = quantizer.prepare((identity,))(identity)
        results.append((y, *torch.autograd.grad(y.sum(), parameter)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0], weight.T)
