"""Where graph mode puts quantizers, and which spec each gets."""

import pytest
import torch
import torch.nn.functional as F
from graph_support import (
    activations,
    assert_same_as_float,
    everywhere,
    is_on_grid,
    left_float,
    outputs_of,
    prepare,
)
from quantizer_support import Function
from torch import nn

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from qk.quantization.config import QATSchedule
from qk.quantization.spec import PerChannelGranularity, PerTokenGranularity, RangeCalculatorBase

INT4, INT16 = QuantizationSpec(dtype="int4"), QuantizationSpec(dtype="int16")


def linears(*names):
    return {name: nn.Linear(4, 4) for name in names}


def convs(*names):
    return {name: nn.Conv2d(2, 2, 1) for name in names}


@pytest.fixture
def x():
    return torch.randn(8, 4)


@pytest.fixture
def image():
    return torch.randn(3, 2, 4, 4)


@pytest.mark.parametrize("in_place", [False, True])
def test_every_activation_joins_the_pattern_before_it(x, in_place):
    kinds = [nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SiLU, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid]
    functions = [kind(inplace=in_place) for kind in kinds] + [nn.GELU(), F.relu6]
    functions += [torch.sigmoid_, torch.tanh_] if in_place else [nn.Sigmoid(), nn.Tanh()]

    def forward(self, x):
        return [function(self.fc(x)) for function in functions]

    model = Function(forward, fc=nn.Linear(4, 4))
    quantizer, prepared = prepare(model, x)
    names = ["fc.output", *(f"fc_{n}.output" for n in range(1, len(functions)))]
    assert activations(quantizer) == ["fc.input", *names]
    for name, y in zip(names, prepared(x), strict=True):
        assert is_on_grid(y, quantizer.quantizers()[name])
    assert_same_as_float(quantizer, prepared, model, x)


def test_add_and_mul_with_and_without_an_activation(x):
    quantizer, _ = prepare(Function(lambda self, a, b: F.gelu((a + b).relu() * b) * 2), x, x)
    assert activations(quantizer) == [
        "add.input_0",
        "add.input_1",
        "add.output",
        "mul.output",
        "mul_1.output",
    ]


def test_an_output_with_two_readers_ends_its_pattern(x):
    quantizer, prepared = prepare(Function(lambda self, x: ((y := self.a(x)).relu(), y), **linears("a")), x)
    assert activations(quantizer) == ["a.input", "a.output"]
    assert prepared(x)[1].min() < 0


def test_relu_is_asymmetric_in_the_users_dtype(x):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 4))
    quantizer, _ = prepare(model, x, **everywhere(op_input_spec={"*": INT4}, op_output_spec={"*": INT4}))
    for name in ("0.output", "4.input"):
        each = quantizer.quantizers()[name]
        assert (each.quant_min, each.quant_max, each.zero_point.item()) == (-8, 7, -8)
        assert each.scale.item() == pytest.approx(each.max_val.item() / 15)
    assert quantizer.quantizers()["4.output"].zero_point == 0


@pytest.mark.parametrize(
    ("function", "scale", "zero_point"), [(torch.sigmoid, 1 / 256, 0), (torch.tanh, 2 / 256, 128)]
)
def test_sigmoid_and_tanh_have_fixed_grids_whatever_reads_them(x, function, scale, zero_point):
    def forward(self, x):
        return self.b(function(self.a(x))), self.c(function(x.cos()).flatten(1))

    int4_input = ModuleQuantizerConfig(op_input_spec={"*": INT4})
    quantizer, prepared = prepare(
        Function(forward, **linears(*"abc")), x, module_name_configs={"b|c": int4_input}
    )
    with quantizer.training_mode():
        prepared(x * 100)
    assert sorted(activations(quantizer)) == ["a.input", "a.output", "b.output", "c.input", "c.output"]
    for name in ("a.output", "c.input"):
        each = quantizer.quantizers()[name]
        assert (each.quant_min, each.quant_max) == (0, 255)
        assert (each.scale.item(), each.zero_point.item()) == (scale, zero_point)


def test_nothing_is_quantized_again_after_ops_that_move_or_select_values(image):
    def forward(self, x):
        y = F.max_pool2d(F.pad(self.conv(x), (1, 1, 1, 1)), 2, return_indices=True)[0]
        y = F.interpolate(y, scale_factor=2).chunk(3, dim=2)[1][..., :1].transpose(1, 2).contiguous()
        y = self.drop(y.view(y.size(0), -1))
        return self.fc(y), y

    quantizer, prepared = prepare(
        Function(forward, **convs("conv"), **linears("fc"), drop=nn.Dropout()), image
    )
    seen = outputs_of(quantizer, prepared.eval(), image)
    assert activations(quantizer) == ["conv.input", "conv.output", "fc.output"]
    assert len(seen["conv.output"]) == 1
    assert is_on_grid(prepared(image)[1], quantizer.quantizers()["conv.output"])


def test_ops_that_leave_the_range_get_a_new_quantizer(image):
    def forward(self, x):
        y = self.a(x)
        return self.b(F.pad(y, (1, 1), value=50.0)), self.c(F.avg_pool2d(y, 2, divisor_override=1))

    quantizer, _ = prepare(Function(forward, **convs(*"abc")), image)
    assert {"b.input", "c.input"} < set(activations(quantizer))


@pytest.mark.parametrize("pool", [nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), lambda y: y.mean((2, 3), True)])
def test_an_average_returns_to_its_inputs_grid_and_is_not_observed(image, pool):
    model = Function(lambda self, x: (self.b(y := self.pool(self.a(x))), y), **convs(*"ab"), pool=pool)
    quantizer, prepared = prepare(model, image)
    assert activations(quantizer) == ["a.input", "a.output", "b.output"]
    shared = quantizer.quantizers()["a.output"]
    assert shared.max_val == model.a(image).max()
    assert is_on_grid(prepared(image)[1], shared)


def test_an_input_is_quantized_before_the_pooling_that_all_its_readers_are_behind(image):
    model = Function(lambda self, x: (self.a(x), self.b(F.max_pool2d(x, 2))), **convs(*"ab"))
    assert activations(prepare(model, image)[0]) == ["a.input", "a.output", "b.output"]


def concatenation(self, x):
    narrow = self.narrow(x).relu()
    return self.head(y := torch.cat([narrow, self.wide(narrow)], 1)), y, narrow


@pytest.fixture
def two_branches():
    model = Function(concatenation, **linears("narrow", "wide"), head=nn.Linear(8, 2))
    model.wide.weight.data *= 50
    return model


def test_concatenated_branches_are_on_one_grid_that_holds_them_all(x, two_branches):
    quantizer, prepared = prepare(two_branches, x)
    assert activations(quantizer) == ["narrow.input", "cat.output", "head.output"]
    shared = quantizer.quantizers()["cat.output"]
    first = two_branches(x)[1]
    assert (shared.min_val, shared.max_val, shared.spec.qscheme) == (first.min(), first.max(), "asymmetric")
    assert all(is_on_grid(y, shared) for y in prepared(x)[1:])

    quantizer.enable_observer()
    quantizer.disable_fake_quant()
    second = prepared(x * 3)[1]
    assert shared.max_val.item() == pytest.approx((0.99 * first.max() + 0.01 * second.max()).item(), rel=1e-6)
    quantizer.disable_observer()
    before = shared.max_val.clone()
    prepared(x * 100)
    assert shared.max_val == before


def test_a_plug_in_sees_all_the_values_of_a_shared_quantizer(x, two_branches):
    class Spread(RangeCalculatorBase):
        def generate_min_max(self, tensor):
            return -tensor.std().view(1), tensor.std().view(1)

    spec = {"*": QuantizationSpec(range_calculator_cls=Spread)}
    quantizer, _ = prepare(two_branches, x, **everywhere(op_input_spec=spec, op_output_spec=spec))
    expected = two_branches(x)[1].std().item()
    assert quantizer.quantizers()["cat.output"].max_val.item() == pytest.approx(expected)


def test_a_fixed_or_float_branch_is_rounded_to_the_concatenations_grid(x):
    def forward(self, x):
        y = torch.cat([self.a(x).sigmoid(), self.b(x), x.cos() - 9], 1)
        return self.head(y), y

    model = Function(forward, **linears(*"ab"), head=nn.Linear(12, 2))
    quantizer, prepared = prepare(model, x)
    assert quantizer.quantizers()["a.output"].scale == 1 / 256
    assert quantizer.quantizers()["cat.output"].min_val == model(x)[1].min()
    assert is_on_grid(prepared(x)[1], quantizer.quantizers()["cat.output"])


def test_a_float_branch_stays_float_if_nothing_quantized_reads_the_concatenation(x):
    _, prepared = prepare(Function(lambda self, x: torch.cat([self.a(x), x.exp()], 1), **linears("a")), x)
    assert torch.equal(prepared(x)[:, 4:], x.exp())


@pytest.mark.parametrize(
    ("config", "quant_max"),
    [
        ({"module_name_configs": {"2": ModuleQuantizerConfig(op_input_spec={0: INT4})}}, 7),
        ({"module_name_configs": {"0": ModuleQuantizerConfig(op_output_spec={0: INT16})}}, 32767),
        ({"module_type_configs": {nn.Flatten: None}}, 127),
        (everywhere(op_input_spec={"*": INT4}), 7),
        (everywhere(op_output_spec={"*": INT16}), 32767),
        (everywhere(op_output_spec={"*": None}), 127),
    ],
)
def test_an_edge_has_one_quantizer_with_the_more_specific_spec(x, config, quant_max):
    quantizer, _ = prepare(nn.Sequential(nn.Linear(4, 4), nn.Flatten(), nn.Linear(4, 4)), x, **config)
    (edge,) = set(activations(quantizer)) - {"0.input", "2.output"}
    assert quantizer.quantizers()[edge].quant_max == quant_max


def test_a_reader_with_its_own_spec_does_not_change_what_the_others_read(x):
    model = Function(lambda self, x: (self.b(y := self.a(x)), self.c(y)), **linears(*"abc"))
    quantizer, _ = prepare(
        model, x, module_name_configs={"b": ModuleQuantizerConfig(op_input_spec={0: INT4})}
    )
    quant_max = {name: each.quant_max for name, each in quantizer.quantizers().items()}
    assert (quant_max["a.output"], quant_max["b.input"], "c.input" in quant_max) == (127, 7, False)


def test_none_leaves_a_module_and_its_children_float(x):
    block = Function(lambda self, x: self.fc(x) + x, **linears("fc"))
    model = Function(lambda self, x: (self.a(x), self.block(x)), **linears("a"), block=block)
    quantizer, prepared = prepare(model, x, module_name_configs={"block": None})
    assert list(quantizer.quantizers()) == ["a.input", "a.weight", "a.output"]
    assert torch.equal(prepared(x)[1], block(x))
    assert left_float(quantizer) == {"block.fc": "its config is None", "block.add": "its config is None"}


def test_a_match_has_its_first_ops_config_unless_a_selector_names_a_later_one(image):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU())
    only_convs = {"global_config": None, "module_type_configs": {nn.Conv2d: ModuleQuantizerConfig()}}
    quantizer, _ = prepare(model, image, **only_convs)
    assert (quantizer.quantizers()["0.output"].spec.qscheme, left_float(quantizer)) == ("asymmetric", {})

    quantizer, _ = prepare(model, image, module_name_configs={"1": None})
    assert quantizer.quantizers()["0.output"].spec.qscheme == "symmetric"
    assert left_float(quantizer) == {"1": "its config is None"}

    quantizer, _ = prepare(
        model, image, module_name_configs={"2": ModuleQuantizerConfig(op_output_spec={0: INT4})}
    )
    assert quantizer.quantizers()["0.output"].quant_max == 7


def test_each_module_follows_its_own_schedule(x):
    late = ModuleQuantizerConfig(qat_schedule=QATSchedule(enable_fake_quant=5))
    quantizer, _ = prepare(nn.Sequential(*linears(*"abc").values()), x, module_name_configs={"1": late})
    with quantizer.training_mode():
        off = [name for name, each in quantizer.quantizers().items() if not each.fake_quant_enabled]
    assert off == ["0.output", "1.weight", "1.output"]


def test_toggles_take_a_submodule_of_the_prepared_model(x):
    quantizer, prepared = prepare(nn.Sequential(*linears(*"abc").values()), x)
    quantizer.disable_fake_quant(prepared[2])
    off = [name for name, each in quantizer.quantizers().items() if not each.fake_quant_enabled]
    assert off == ["1.output", "2.weight", "2.output"]


def test_weights_only(x):
    quantizer, _ = prepare(nn.Linear(4, 4), x, **everywhere(op_input_spec={}, op_output_spec={}))
    assert list(quantizer.quantizers()) == ["weight"]


def test_per_token_inputs_are_not_shared_through_a_reshape():
    model = Function(lambda self, x: self.b(self.a(x).transpose(1, 2)), **linears(*"ab"))
    per_token = {"*": QuantizationSpec(granularity=PerTokenGranularity())}
    x = torch.randn(2, 4, 4)
    quantizer, prepared = prepare(model, x, **everywhere(op_input_spec=per_token, op_output_spec=per_token))
    assert activations(quantizer) == ["a.input", "a.output", "b.input", "b.output"]
    seen = outputs_of(quantizer, prepared, x)
    assert not torch.equal(seen["b.input"][0], seen["a.output"][0].transpose(1, 2))


def test_per_channel_activations_take_their_axis_from_the_layer(image):
    model = Function(lambda self, x: (y := self.a(x)) + self.b(y), **convs(*"ab"))
    spec = {"*": QuantizationSpec(granularity=PerChannelGranularity())}
    quantizer, _ = prepare(model, image, **everywhere(op_input_spec=spec, op_output_spec=spec))
    assert [quantizer.quantizers()[name].scale.numel() for name in activations(quantizer)] == [2] * 4


def test_a_parameter_operand_follows_the_state_spec(x):
    model = Function(lambda self, x: x + self.offset, offset=nn.Parameter(torch.randn(4)))
    assert left_float(prepare(model, x)[0]) == {"offset": "op_state_spec has no spec that fits it"}
    quantizer, prepared = prepare(model, x, **everywhere(op_state_spec={"offset": INT4}))
    assert quantizer.quantizers()["offset"].is_weight
    assert outputs_of(quantizer, prepared, x)["offset"][0].ne(model.offset).any()


def test_a_spec_for_matrices_leaves_a_vector_float(x):
    model = Function(lambda self, x: x * self.weight, weight=nn.Parameter(torch.randn(4)))
    by_column = QuantizationSpec(granularity=PerChannelGranularity(axis=1))
    quantizer, _ = prepare(model, x, **everywhere(op_state_spec={"weight": by_column}))
    assert list(left_float(quantizer)) == ["weight"]


def test_tied_weights_and_repeated_modules_have_one_weight_quantizer(x):
    model = Function(lambda self, x: self.a(self.b(self.a(x))), **linears(*"ab"))
    model.b.weight = model.a.weight
    quantizer, prepared = prepare(model, x)
    assert list(quantizer.quantizers()) == ["a.input", "a.weight", "a.output", "b.output", "a_1.output"]
    assert prepared.a.weight is prepared.b.weight


def test_a_computed_weight_is_quantized_and_its_arithmetic_is_not(x):
    model = Function(
        lambda self, x: F.linear(self.normed(x), self.matrix * self.mask),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        matrix=nn.Parameter(torch.randn(4, 4)),
        mask=torch.eye(4),
    )
    quantizer, prepared = prepare(model, x)
    names = ["normed.input", "normed.weight", "normed.output", "linear.weight", "linear.output"]
    assert list(quantizer.quantizers()) == names
    assert_same_as_float(quantizer, prepared, model, x)
    prepared(x).sum().backward()
    assert all(parameter.grad is not None for parameter in prepared.parameters())


def test_the_summary_says_what_stayed_float():
    def forward(self, tokens):
        y = self.fc(self.norm(self.embedding(tokens + 1)))
        return y @ y.mT - 1

    model = Function(forward, embedding=nn.Embedding(9, 4), norm=nn.LayerNorm(4), **linears("fc"))
    quantizer, _ = prepare(model, torch.randint(8, (2, 3)))
    assert left_float(quantizer) == {
        "embedding": "no pattern has embedding in it, nor does extra_ops",
        "norm": "no pattern has layer_norm in it, nor does extra_ops",
        "matmul": "no pattern has matmul in it, nor does extra_ops",
        "sub": "no pattern has sub in it, nor does extra_ops",
    }
    assert "no pattern has layer_norm in it, nor does extra_ops" in quantizer.summary()


def write_through_a_view(self, x):
    y = self.a(x)
    before = self.b(y)
    y[:, :2] += 100
    return before, self.c(y), y


def write_to_an_alias(self, x):
    y = self.a(x)
    flat = y.view(-1)
    y.relu_()
    return self.b(y), flat


def write_to_the_input(self, x):
    return self.b(x), self.a(x.mul_(3)), x


def write_after_dropout(self, x):
    y = self.a(x)
    return self.b(F.dropout(y, training=False).add_(5)), y


def fill_a_new_tensor(self, x):
    y = x.new_zeros(x.size(0), 4)
    y[:, 1:3] = self.a(x)[:, :2]
    return self.b(y)


@pytest.mark.parametrize(
    "forward",
    [write_through_a_view, write_to_an_alias, write_to_the_input, write_after_dropout, fill_a_new_tensor],
)
def test_in_place_ops_are_seen_by_every_alias(x, forward):
    model = Function(forward, **linears(*"abc"))
    quantizer, prepared = prepare(
        model, x, **everywhere(op_input_spec={"*": INT16}, op_output_spec={"*": INT16})
    )
    _, expected = assert_same_as_float(quantizer, prepared, model, x)
    torch.testing.assert_close(prepared(x.clone()), expected, rtol=0.02, atol=0.3)
