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


def make_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        y = self.norm(self.a(x) + x)
        return self.b(y.sin() * y.cos())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.fc = nn.Embedding(8, 16), nn.Linear(16, 16)

    def forward(self, x):
        keys = self.table(x[:, :8].argmax(1)).sin()
        return (self.fc(x) - x) @ keys.T


def make_cnn(*middle):
    """It has no op that shares a quantizer, which coreai-opt would have observe the tensor twice."""
    torch.manual_seed(0)
    first, last = nn.Conv2d(1, 4, 3, padding=1, bias=not middle), nn.Conv2d(4, 4, 3)
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), first, *middle, nn.ReLU(), last)


def batches(count):
    """They grow, so that ranges move while they are observed and values clip once they are not."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(8, 16, generator=generator) * (1 + step) + 0.5 for step in range(count)]


def train(api, config, make_model):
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


def assert_in_step(make_config, make_model=make_mlp):
    ours, theirs = (train(api, make_config(api), make_model) for api in (OURS, THEIRS))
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


both_modes = pytest.mark.parametrize("mode", ["eager", "graph"])


def test_convolutions_in_graph_mode():
    def make_config(api):
        weights = api.default_weight_quantization_spec()
        return scheduled(api, api.QuantizationSpec(), weights).set_execution_mode("graph")

    assert_in_step(make_config, make_cnn)


def test_a_folded_batch_norm_in_graph_mode():
    """The two unfold in different places, so their sums round differently.

    The gain is frozen, since only coreai-opt gives it a gradient through the choice of the grid.
    """

    def make_model():
        norm = nn.BatchNorm2d(4)
        norm.weight.requires_grad_(False).copy_(torch.tensor([0.5, -1, 1.5, 2]))
        return make_cnn(norm)

    ours, theirs = (train(api, api.QuantizerConfig(), make_model) for api in (OURS, THEIRS))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_embeddings_products_and_differences_in_graph_mode():
    def make_config(api):
        named = {op: api.OpQuantizerConfig() for op in ("embedding", "matmul", "sub")}
        return api.QuantizerConfig(global_config=api.ModuleQuantizerConfig(op_type_config=named))

    assert_in_step(make_config, Attending)


@both_modes
def test_op_configs(mode):
    def make_config(api):
        def of(dtype):
            spec = api.QuantizationSpec(dtype=dtype)
            return api.OpQuantizerConfig(
                op_input_spec={"*": spec}, op_output_spec=None, op_state_spec={"weight": spec}
            )

        config = api.ModuleQuantizerConfig(
            op_type_config={"linear": of(torch.int4), "mul": None},
            op_name_config={"linear_1" if mode == "graph" else "b.linear": of(torch.int2)},
        )
        return api.QuantizerConfig(global_config=config, execution_mode=mode)

    assert_in_step(make_config, Mixed)


@both_modes
@pytest.mark.parametrize("module", ["norm", "b"])
@pytest.mark.parametrize("dtype", [torch.int4, None])
def test_module_specs(mode, module, dtype):
    """Not on `a`, whose input the add also reads: coreai-opt's eager mode would give that the spec too."""

    def make_config(api):
        spec = dtype and api.QuantizationSpec(dtype=dtype)
        own = api.ModuleQuantizerConfig(
            module_input_spec={0: spec}, module_output_spec={"*": spec}, module_state_spec={"weight": spec}
        )
        return api.QuantizerConfig(module_name_configs={module: own}, execution_mode=mode)

    assert_in_step(make_config, Mixed)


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
