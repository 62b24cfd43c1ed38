"""Users add patterns to graph mode."""

import operator

import pytest
import torch
from graph_support import activations, assert_same_as_float, left_float, prepare, trained
from quantizer_support import Function
from torch import nn

from qk.quantization import patterns
from qk.quantization.patterns import (
    Q_ANNOTATION_KEY,
    AnnotationPatternRegistry,
    BaseAnnotationPattern,
    NAryActPattern,
    OpsListPattern,
    QuantizationAnnotation,
    annotate_inputs,
    annotate_output,
    get_all_patterns_from_base_ops,
    is_any_annotated,
    mark_nodes_as_annotated,
)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(AnnotationPatternRegistry, "REGISTRY", dict(AnnotationPatternRegistry.REGISTRY))


@pytest.fixture
def x():
    return torch.rand(4, 4) + 1


def chain(*ops, key="chain", **methods):
    namespace = {"generate_patterns": lambda cls: [OpsListPattern(ops)], **methods}
    chained = type("Chain", (BaseAnnotationPattern,), {name: classmethod(f) for name, f in namespace.items()})
    return AnnotationPatternRegistry.register(key)(chained)


def test_an_op_with_an_optional_activation(x):
    @AnnotationPatternRegistry.register("div_act")
    class Division(NAryActPattern):
        @classmethod
        def generate_patterns(cls):
            return get_all_patterns_from_base_ops({torch.div, operator.truediv}, use_act=True)

    quantizer, _ = prepare(Function(lambda self, a, b: (a / b).div_(b).sigmoid()), x, x)
    assert activations(quantizer) == ["div.input_0", "div.input_1", "div.output", "div_1.output"]
    assert quantizer.quantizers()["div_1.output"].scale == 1 / 256


def test_without_use_act_the_op_stands_alone():
    assert [each.pattern for each in get_all_patterns_from_base_ops({torch.div, "truediv"})] == [["div"]]


@pytest.mark.parametrize(
    "ops",
    [("add", "mul", "sub"), (operator.add, torch.Tensor.mul_, torch.ops.aten.sub.Tensor)],
    ids=["names", "functions"],
)
def test_a_chain_is_quantized_at_its_edges_only(x, ops):
    chain(*ops)
    quantizer, _ = prepare(Function(lambda self, a, b, c: c - (a + 1) * b), x, x, x)
    assert activations(quantizer) == ["add.input_0", "mul.input_1", "sub.input_0", "add.output"]


def test_a_chain_may_repeat_an_op_and_the_longest_match_wins(x):
    chain(*["add"] * 5, key="five")
    chain("add", "add", key="two")
    quantizer, _ = prepare(Function(lambda self, x: x + 1 + 2 + 3 + 4 + 5 + 6 + 7 + 8), x)
    assert activations(quantizer) == ["add.input_0", "add.output", "add_1.output", "add_2.output"]
    assert [round(each.max_val.item() - x.max().item()) for each in quantizer.quantizers().values()] == [
        0,
        15,
        28,
        36,
    ]


def test_a_chain_does_not_match_past_a_value_that_is_also_read_elsewhere(x):
    chain("add", "mul")
    quantizer, _ = prepare(Function(lambda self, x: ((y := x + 1) * 2, y)), x)
    assert activations(quantizer) == ["add.input_0", "add.output", "mul.output"]


def test_a_layer_in_a_chain_has_its_weight_quantized_and_its_batch_norm_folded(x):
    chain("linear", "batch_norm", "add", "relu")
    model = Function(
        lambda self, x: (self.norm(self.fc(x)) + x).relu(),
        fc=nn.Linear(4, 4),
        norm=trained(nn.BatchNorm1d(4)),
    )
    quantizer, prepared = prepare(model, x)
    assert (list(quantizer.quantizers()), left_float(quantizer)) == (
        ["fc.input", "fc.weight", "fc.output"],
        {},
    )
    assert_same_as_float(quantizer, prepared, model, x)


def test_a_matrix_on_the_right_has_a_scale_for_each_column(x):
    chain("matmul", "relu6")
    model = Function(
        lambda self, x: self.act(x @ self.weight), weight=nn.Parameter(torch.randn(4, 3)), act=nn.ReLU6()
    )
    assert prepare(model, x)[0].quantizers()["weight"].scale.shape == (3,)


def test_a_matcher_of_ones_own(x):
    def squares_only(cls, model, pattern):
        return [
            [node]
            for node in model.graph.nodes
            if node.target is torch.ops.aten.pow.Tensor_Scalar and node.args[1] == 2
        ]

    chain("pow", match_single_pattern=squares_only)
    quantizer, _ = prepare(Function(lambda self, x: (x.exp() ** 3, x**2)), x)
    assert quantizer.quantizers()["pow.output"].max_val == (x**2).max()
    assert activations(quantizer) == ["pow.input_0", "pow.output"]


def test_an_annotator_of_ones_own_beats_a_built_in_match_of_the_same_length(x):
    calls = []

    def quantize_inside_too(match, quantization_config, shared_observer_nodes):
        calls.append((is_any_annotated(match), [node.name for node in shared_observer_nodes]))
        annotate_inputs(match[0], quantization_config)
        for node in match:
            annotate_output(node, quantization_config)
        mark_nodes_as_annotated(match)
        assert is_any_annotated(match[-1:])

    chain("mul", "tanh", get_annotator_func=lambda cls: quantize_inside_too)
    quantizer, _ = prepare(Function(lambda self, x: (x * 2).tanh().flatten()), x)
    assert calls == [(False, ["flatten"])]
    assert [each.is_fixed for each in quantizer.quantizers().values()] == [False, False, True]


@pytest.mark.parametrize(
    "remove", [AnnotationPatternRegistry.unregister, lambda key: AnnotationPatternRegistry.REGISTRY.pop(key)]
)
def test_replacing_and_removing(x, remove):
    model = Function(lambda self, x: ((x - 1).exp() * 2).exp() / 3)
    chain("sub")
    with pytest.warns(UserWarning, match="replaces"):
        chain("div")
    assert activations(prepare(model, x)[0]) == ["mul.input_0", "mul.output", "div.input_0", "div.output"]
    remove("chain")
    assert activations(prepare(model, x)[0]) == ["mul.input_0", "mul.output"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ([], "at least one op"),
        ("add", "a list of ops"),
        (["add", "sigmod"], "no op called 'sigmod'; did you mean 'sigmoid'"),
        ([nn.ReLU], "a function or a name"),
        ([3], "a function or a name"),
    ],
)
def test_a_bad_pattern_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        OpsListPattern(pattern)


def test_a_bad_pattern_class_is_refused(x):
    with pytest.raises(ValueError, match="subclass of BaseAnnotationPattern"):
        AnnotationPatternRegistry.register("bad")(nn.ReLU)
    chain(generate_patterns=lambda cls: [["add"]])
    with pytest.raises(ValueError, match="must give OpsListPatterns"):
        prepare(nn.Linear(4, 4), x)
    AnnotationPatternRegistry.unregister("chain")
    chain("add", match_single_pattern=lambda cls, model, pattern: list(model.graph.nodes))
    with pytest.raises(ValueError, match="'chain': a match must be a list of graph nodes"):
        prepare(nn.Linear(4, 4), x)


def annotate_in_meta(match, config, shared):
    first, *_, last = nodes = list(map(patterns.get_call_function_node_from_partition, match))
    if not is_any_annotated(nodes):
        inputs = patterns.get_input_qspec_map(first.all_input_nodes, config)
        output = patterns.get_output_qspec(last, config, shared)
        first.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(input_qspec_map=inputs, _annotated=True)
        mark_nodes_as_annotated(nodes[1:-1])
        last.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(output_qspec=output, _annotated=True)


def chain_by_partitions(*ops, annotator=annotate_in_meta):
    chain(
        *(name for op in ops for name in patterns.get_function_or_string_set(op)),
        match_single_pattern=lambda cls, *given: patterns.match_pattern_with_sequential_partitions(*given),
        get_annotator_func=lambda cls: annotator,
    )


def test_an_annotator_in_the_style_of_coreai_opt(x):
    chain_by_partitions({torch.add, operator.add}, {torch.mul, operator.mul}, {torch.sub, operator.sub})
    model = Function(lambda self, a, b: (a + b) * 2 - 1)
    quantizer, prepared = prepare(model, x, x + 1)
    assert activations(quantizer) == ["add.input_0", "add.input_1", "add.output"]
    assert quantizer.quantizers()["add.output"].max_val == model(x, x + 1).max()
    assert_same_as_float(quantizer, prepared, model, x, x)


def test_it_may_start_at_a_layer(x):
    chain_by_partitions({"linear"}, {"mul"}, {"sub"})
    quantizer, _ = prepare(Function(lambda self, x: self.fc(x) * 2 - 1, fc=nn.Linear(4, 4)), x)
    assert set(quantizer.quantizers()) == {"fc.input_0", "fc.weight", "fc.output"}


@pytest.mark.parametrize(
    ("node_of", "spec", "message"),
    [(lambda n: n, "int8", "holds qk's QuantizationSpec"), (lambda n: n.args[0], None, "not in its match")],
)
def test_a_wrong_annotation_is_refused(x, node_of, spec, message):
    def annotate(match, *_):
        node_of(match[0]).meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(output_qspec=spec)

    chain_by_partitions({"sub"}, annotator=annotate)
    with pytest.raises(ValueError, match=message):
        prepare(Function(lambda self, x: x - 1), x)
