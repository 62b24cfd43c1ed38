"""Configs for single ops, for a module's own tensors, and for ops that are quantized only on request."""

import copy
import io
import pickle

import pytest
import torch
from quantizer_support import Function, assert_same, batch, both_modes, cnn, mlp, prepare, tied_model
from torch import nn
from torch.nn import functional as F

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.config import OpQuantizerConfig, QATSchedule
from qk.quantization.spec import PerChannelGranularity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

INT2, INT4, INT16 = map(QuantizationSpec, ("int2", "int4", "int16"))


def bits(quantizer):
    return {name: each.n_bits for name, each in quantizer.quantizers().items()}


def only(**fields):
    return ModuleQuantizerConfig(None, None, None, **fields)


def weight(spec):
    return OpQuantizerConfig(None, None, {"weight": spec})


def residual():
    def forward(self, x):
        return self.b(self.a(x) + x) * x

    return Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))


def assert_finalizes(quantizer, prepared, x, steps=0):
    largest = max(float(each.scale.max()) for each in quantizer.quantizers().values())
    torch.testing.assert_close(
        quantizer.finalize()(x), prepared.eval()(x), rtol=0, atol=1e-6 + steps * largest
    )


@both_modes
def test_a_name_beats_a_type_which_beats_the_modules_specs(mode):
    second = {"eager": r"b\.linear", "graph": "linear_1"}[mode]
    config = ModuleQuantizerConfig(
        None,
        {0: INT16},
        op_type_config={"linear": weight(INT4), "mul": None},
        op_name_config={second + ".*": None, second: weight(INT2)},
    )
    with pytest.warns(UserWarning, match=r"op_name_config has an entry for '.*\*', which applies to nothing"):
        quantizer, _ = prepare(residual(), mode, config)
    assert bits(quantizer) == {"a.weight": 4, "add.output": 16, "b.weight": 2}


@both_modes
def test_an_op_has_its_modules_schedule_and_a_kind_covers_each_rank(mode):
    config = only(op_type_config={"conv": weight(INT4)}, qat_schedule=QATSchedule(enable_fake_quant=1))
    quantizer, _ = prepare(cnn(), mode, config, batch(0, (2, 4)))
    assert bits(quantizer) == {"0.weight": 4}
    with quantizer.training_mode():
        assert not quantizer.quantizers()["0.weight"].fake_quant_enabled


def test_where_two_specs_meet_a_named_op_wins():
    config = ModuleQuantizerConfig(
        {"*": INT4}, op_name_config={"linear": OpQuantizerConfig(None, {0: INT16})}
    )
    quantizer, _ = prepare(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), "graph", config)
    assert bits(quantizer) == {"0.weight": 8, "0.output": 16, "1.weight": 8, "1.output": 8}


@both_modes
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"op_input_spec": {0: INT4, 1: INT4}}, "op_input_spec has an entry for 1"),
        (
            {"op_type_config": {"linaer": None}},
            "op_type_config has an entry for 'linaer'.*did you mean 'linear'",
        ),
        ({"op_name_config": {"fc": None}}, "op_name_config has an entry for 'fc'.*linear"),
        ({"module_output_spec": {1: INT4}}, r"\['0'\]\.module_output_spec has an entry for 1"),
        ({"module_state_spec": {"wieght": INT4}}, "module_state_spec has an entry for 'wieght'"),
    ],
)
def test_an_entry_that_applies_to_nothing_warns(mode, fields, message):
    with pytest.warns(UserWarning, match=message):
        prepare(mlp(), mode, module_name_configs={"0": ModuleQuantizerConfig(**fields)})


# A module's own tensors.


def with_block():
    block = Function(lambda self, x: self.fc(x.sin()).cos(), fc=nn.Linear(8, 8))
    return nn.Sequential(block, nn.Linear(8, 4))


@both_modes
def test_a_modules_edges_are_quantized_whatever_the_ops_there(mode):
    model, x = with_block(), batch(0)
    reference = copy.deepcopy(model)
    own = only(module_input_spec={0: INT4}, module_output_spec={"*": INT2})
    quantizer, prepared = prepare(model, mode, only(), module_name_configs={"0": own})
    assert bits(quantizer) == {"0.input": 4, "0.output": 2}
    first, last = quantizer.quantizers().values()
    assert_same(prepared(x), reference[1](last(reference[0](first(x)))))
    assert_finalizes(quantizer, prepared, x)
    assert_same(copy.deepcopy(prepared)(x), prepared(x))


@both_modes
@pytest.mark.parametrize("spec", [INT16, None])
def test_they_take_the_place_of_the_ops_specs(mode, spec):
    own = ModuleQuantizerConfig(
        {"*": INT4},
        {"*": INT4},
        module_input_spec={0: spec},
        module_output_spec={0: spec},
        module_state_spec={"weight": INT2},
    )
    quantizer, prepared = prepare(mlp(), mode, only(), module_name_configs={"2": own})
    assert bits(quantizer) == {"2.weight": 2} | ({"2.input": 16, "2.output": 16} if spec else {})
    assert_finalizes(quantizer, prepared, batch(0), steps=0.01)


@both_modes
def test_the_model_is_selected_by_an_empty_name_and_its_children_are_not(mode):
    model = Function(lambda self, a, b: (self.fc(b).exp(), a.exp()), fc=nn.Linear(8, 8))
    own = only(module_input_spec={1: INT4}, module_output_spec={1: INT16})
    quantizer, _ = prepare(model, mode, example=(batch(0), b := batch(1)), module_name_configs={"": own})
    assert bits(quantizer) == {"input_1": 4, "output_1": 16}
    assert quantizer.quantizers()["input_1"].max_val == b.max()
    assert quantizer.quantizers()["output_1"].max_val == batch(0).exp().max()


def test_each_call_of_a_module_has_its_own_edges_in_a_graph():
    model = Function(lambda self, x: self.act(self.act(x)), act=nn.Softplus())
    quantizer, _ = prepare(model, "graph", module_name_configs={"act": only(module_output_spec={0: INT4})})
    assert list(bits(quantizer)) == ["act.output", "act.output_1"]


@both_modes
def test_state_is_quantized_whatever_reads_it(mode):
    model, x = nn.Sequential(nn.LayerNorm(8)), batch(0)
    gain, bias = (nn.init.normal_(parameter).detach().clone() for parameter in model.parameters())
    own = only(module_state_spec={"*": INT4, "bias": None})
    quantizer, prepared = prepare(model, mode, module_type_configs={nn.LayerNorm: own})
    assert bits(quantizer) == {"0.weight": 4}
    assert_same(prepared(x), F.layer_norm(x, (8,), quantizer.quantizers()["0.weight"](gain), bias))
    assert_finalizes(quantizer, prepared, x)
    assert torch.int8 in {value.dtype for value in quantizer.finalize().state_dict().values()}
    assert "0.weight" not in quantizer.summary().partition("left float")[2]


@pytest.mark.integration
@both_modes
def test_they_compile(mode):
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4)), batch(0)
    own = only(module_input_spec={0: INT4}, module_output_spec={0: INT4}, module_state_spec={"weight": INT4})
    _, prepared = prepare(model, mode, module_name_configs={"0": own})
    assert_same(torch.compile(prepared, fullgraph=True, backend="aot_eager")(x), prepared(x))


@pytest.mark.parametrize("index", [0, "*"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_with_an_input_spec_still_changes_its_callers_containers(index, compiled):
    def inner(self, x, skips, notes):
        skips.append(self.fc(x) + skips.pop(0))
        notes["last"] = x
        return x

    def outer(self, x):
        skips, notes = [x * 2, x * 3], {"first": x}
        self.down(x, skips, notes)
        return torch.stack([*skips, *notes.values()])

    model, x = Function(outer, down=Function(inner, fc=nn.Linear(8, 8))), batch(0)
    expected, own = model(x), {"down": only(module_input_spec={index: INT16})}
    prepared = Quantizer(
        model, QuantizerConfig(None, module_name_configs=own, execution_mode="eager")
    ).prepare(x)
    y = (torch.compile(prepared, fullgraph=True, backend="aot_eager") if compiled else prepared)(x)
    torch.testing.assert_close(y, expected, rtol=0, atol=1e-3)
    assert_same(y[::2], expected[::2])  # the caller's own tensors are not rounded


@pytest.mark.parametrize(
    ("forward", "inner"),
    [
        (lambda self, x: self.fc(self.fc(x)), {"0.fc.input": 8, "0.fc.output": 8}),
        (lambda self, x: (self.fc(x), self.fc(x))[::-1], {"0.output_1": 16}),
        (lambda self, x: (self.fc(x), self.fc(x).relu())[0], {"0.fc.output": 8}),
    ],
)
def test_an_eager_layer_that_also_runs_away_from_the_edge_keeps_its_quantizers(forward, inner):
    own = ModuleQuantizerConfig(module_input_spec={0: INT16}, module_output_spec={"*": INT16})
    model = nn.Sequential(Function(forward, fc=nn.Linear(8, 8)))
    quantizer, _ = prepare(model, "eager", module_name_configs={"0": own})
    assert bits(quantizer) == {"0.input": 16, "0.fc.weight": 8, "0.output": 16} | inner


@both_modes
def test_a_tied_table_with_a_state_spec_has_one_quantizer(mode):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))
    model[1].weight = model[0].weight
    own = {"0": only(module_state_spec={"weight": INT4})}
    quantizer, prepared = prepare(model, mode, example=IDS, module_name_configs=own)
    assert [each.n_bits for each in quantizer.quantizers().values() if each.is_weight] == [4]
    assert_finalizes(quantizer, prepared, IDS, steps=1)


# Ops on request.


def attention():
    def forward(self, ids):
        x = self.table(ids)
        return ((x @ self.w.t()).relu() @ x.transpose(-1, -2)) - 1

    return Function(forward, table=nn.Embedding(10, 8), w=torch.randn(8, 8))


IDS = torch.arange(12).view(2, 6) % 10


def test_graph_mode_places_nothing_new_unless_asked():
    with pytest.warns(UserWarning, match="nothing in the model was quantized"):
        quantizer, _ = prepare(attention(), "graph", example=IDS)
    assert "no pattern has embedding in it, nor does extra_ops" in quantizer.summary()


@pytest.mark.parametrize(
    "asking",
    [
        {"extra_ops": ["embedding", "matmul", "sub"]},
        {"config": ModuleQuantizerConfig(op_type_config={op: {} for op in ("embedding", "matmul", "sub")})},
    ],
    ids=["extra_ops", "op_type_config"],
)
def test_embeddings_products_and_differences_in_graph_mode(asking):
    quantizer, prepared = prepare(attention(), "graph", example=IDS, **asking)
    names = ["table.weight", "w", "table.output", "matmul.output", "matmul_1.output", "sub.output"]
    assert sorted(bits(quantizer)) == sorted(names)
    w = quantizer.quantizers()["w"]
    assert_same(w.max_val, prepared.w.detach().amax(1).clamp(min=0))
    assert quantizer.quantizers()["matmul.output"].min_val == 0
    assert_finalizes(quantizer, prepared, IDS, steps=1.01)
    prepared(IDS).sum().backward()
    assert prepared.w.grad.any() and prepared.table.weight.grad.any()


def test_a_tied_table_has_one_quantizer_in_graph_mode():
    config = ModuleQuantizerConfig.presets.w8()
    quantizer, prepared = prepare(tied_model(), "graph", config, IDS, extra_ops=["embedding"])
    (each,) = quantizer.quantizers().values()
    table = each(prepared[0].weight)
    assert_same(prepared(IDS), F.linear(table[IDS], table))
    assert_finalizes(quantizer, prepared, IDS)


def test_conv1d_of_transformers_gets_its_own_axes_in_graph_mode():
    proj = Function(
        lambda self, x: torch.addmm(self.b, x, self.weight), weight=torch.randn(8, 4), b=torch.ones(4)
    )
    quantizer, _ = prepare(nn.Sequential(proj), "graph", extra_ops=["matmul"])
    assert quantizer.quantizers()["0.weight"].spec.granularity == PerChannelGranularity(axis=1)
    assert len(quantizer.quantizers()) == 3


@both_modes
@pytest.mark.parametrize(
    ("op", "forward", "inputs"),
    [
        ("softmax", lambda x: x.softmax(-1), 1),
        ("einsum", lambda x: torch.einsum("ij,kj->ik", x, x.cos()), 2),
        ("elu", lambda x: (F.elu(y := x.clone(), inplace=True), y)[1], 1),
    ],
)
def test_any_op_can_be_named(mode, op, forward, inputs):
    config = only(op_type_config={op: OpQuantizerConfig({"*": INT16}, {0: INT2})})
    quantizer, prepared = prepare(Function(lambda self, x: forward(x)), mode, config)
    assert bits(quantizer) == {f"{op}.input_{index}": 16 for index in range(inputs)} | {f"{op}.output": 2}
    assert len(prepared(batch(0)).unique()) <= 4


def test_a_named_pool_keeps_its_inputs_quantizer_in_graph_mode():
    config = only(op_type_config={"max_pool1d": OpQuantizerConfig({0: INT4})})
    assert bits(prepare(nn.Sequential(nn.MaxPool1d(2)), "graph", config)[0]) == {"0.input_0": 4}


def test_eager_mode_takes_an_embedding_on_request():
    model = nn.Sequential(nn.Embedding(10, 8))
    assert bits(prepare(model, example=IDS, extra_ops=["embedding"])[0]) == {"0.weight": 8, "0.output": 8}


# Attributes.


class Labelled(nn.Linear):
    def __init__(self):
        super().__init__(8, 2)
        self.labels = ["no", "yes"]
        self.register_buffer("prior", torch.ones(2))

    def classify(self, x):
        return [self.labels[index] for index in (self(x) * self.prior).argmax(1)]


@both_modes
def test_preserved_attributes(mode):
    with pytest.warns(UserWarning, match="preserved_attributes: the model has no colour"):
        quantizer, prepared = prepare(
            Labelled(), mode, preserved_attributes=["labels", "prior", "classify", "colour"]
        )
    final, twin = quantizer.finalize(), pickle.loads(pickle.dumps(prepared))
    for each in (prepared, final, twin):
        with each.register_forward_hook(lambda *_: torch.eye(2)):
            assert each.classify(batch(0)) == ["no", "yes"]
    assert final.labels is not prepared.labels and "prior" in final.state_dict()


def test_an_attribute_that_the_graph_needs_is_refused():
    with pytest.raises(ValueError, match="preserved_attributes cannot have 'forward'"):
        prepare(mlp(), "graph", preserved_attributes=["forward"])


# The configs themselves.


def test_they_go_through_yaml_and_pickles():
    own = ModuleQuantizerConfig(
        op_type_config={"add": None, "linear": weight(INT4)},
        op_name_config={r"linear_\d": OpQuantizerConfig()},
        module_input_spec={0: None},
        module_output_spec={"*": QuantizationSpec(range_calculator_cls="percentile", percentile=99.9)},
        module_state_spec={"bias": INT16},
    )
    config = QuantizerConfig(
        module_name_configs={"a": own}, extra_ops=["sub"], preserved_attributes=["labels"]
    )
    assert QuantizerConfig.from_yaml(io.StringIO(config.to_yaml())) == config
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_selector_is_validated_once_however_many_follow(monkeypatch):
    from qk.quantization.config import _keys

    read, config, pattern = [], QuantizerConfig(), _keys.pattern
    monkeypatch.setattr(_keys, "pattern", lambda name: read.append(name) or pattern(name))
    for number in range(100):
        config.set_module_name(f"a{number}", None).without(f"b{number}")
    assert len(config.module_name_configs) == 200 and len(read) <= 5 * 100
    assert len(copy.copy(config).without("c").module_name_configs) == len(config.module_name_configs) + 1


def test_a_selector_that_backtracks_without_end_is_refused():
    model = nn.ModuleDict({"x" * 70: nn.Linear(8, 8)})
    for pattern in (r"(\w+\.?)*head", r"(x|xx|\w)+\w{71}y?$"):
        with pytest.raises(ValueError, match=r"matches no module|takes too long"):
            Quantizer(model, QuantizerConfig().without(pattern)).prepare(batch(0))
