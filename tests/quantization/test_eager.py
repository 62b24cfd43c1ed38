"""Where eager mode puts quantizers, and what the prepared model then computes."""

import copy
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from quantizer_support import Function, assert_same, batch, mlp, prepare, snapshot, tied_model
from torch import nn
from torch.nn.utils import parametrizations, prune

import qk
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, PerTokenGranularity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

INT4 = QuantizationSpec(dtype="int4")


def rounded(x, axis=None, like=None):
    """The default spec, on the range of `like`."""
    like = (x if like is None else like).detach().abs()
    peak = like.max() if axis is None else like.movedim(axis, 0).flatten(1).amax(1)
    steps = torch.tensor(127.5)  # a GPU would multiply by a number's reciprocal
    return qk.fake_quant(x, peak / steps, axis=axis, divide=True)


def calls_of(quantizer, run):
    """The names of the quantizers that run, in order."""
    names = []
    hooks = [
        module.register_forward_hook(lambda *_, name=name: names.append(name))
        for name, module in quantizer.quantizers().items()
    ]
    run()
    for hook in hooks:
        hook.remove()
    return names


def reasons(quantizer):
    table = quantizer.summary().partition("left float")[2].splitlines()[1:]
    return dict(line.split(maxsplit=1) for line in table)


@pytest.mark.parametrize(
    ("make", "shape", "axis"),
    [
        (lambda: nn.Linear(4, 3), (2, 5, 4), 0),
        (lambda: nn.Conv1d(4, 6, 3, groups=2), (4, 5), 0),
        (lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular"), (2, 4, 5, 5), 0),
        (lambda: nn.Conv3d(2, 3, 2, bias=False), (1, 2, 3, 3, 3), 0),
        (lambda: nn.ConvTranspose1d(4, 3, 2), (2, 4, 5), 1),
        (lambda: nn.ConvTranspose2d(4, 3, 2, stride=2), (2, 4, 3, 3), 1),
    ],
)
def test_a_layer_and_its_gradients(make, shape, axis, backend):
    layer, x = make(), torch.randn(shape, requires_grad=True)
    plain = copy.deepcopy(layer)
    quantizer, prepared = prepare(layer, example=x)
    assert prepared is layer and list(quantizer.quantizers()) == ["input", "weight", "output"]
    y = torch.func.functional_call(plain, {"weight": rounded(plain.weight, axis)}, rounded(x))
    expected, actual = rounded(y, like=plain(x)), prepared(x)
    assert_same(actual, expected)
    assert_same(
        torch.autograd.grad(actual.square().sum(), [x, *prepared.parameters()]),
        torch.autograd.grad(expected.square().sum(), [x, *plain.parameters()]),
    )


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("add", lambda a, b: a + b),
        ("add", lambda a, b: torch.add(input=a, other=b, alpha=2)),
        ("add", lambda a, b: a.clone().add_(b)),
        ("add", lambda a, b: torch.add(a, b, out=torch.empty(0))),
        ("sub", lambda a, b: a - b),
        ("mul", lambda a, b: a * b),
        ("mul", lambda a, b: a.multiply(b)),
        ("matmul", lambda a, b: a @ b),
        ("matmul", lambda a, b: torch.mm(a, mat2=b)),
        ("matmul", lambda a, b: torch.bmm(a[None], b[None])),
        ("linear", lambda a, b: F.linear(a, b)),
    ],
)
def test_functional_ops(kind, function):
    a, b = torch.randn(2, 4, 4)
    quantizer, prepared = prepare(Function(lambda _, a, b: function(a, b)), example=(a, b))
    assert list(quantizer.quantizers()) == [f"{kind}.{end}" for end in ("input_0", "input_1", "output")]
    assert_same(prepared(a, b), rounded(function(rounded(a), rounded(b)), like=function(a, b)))


def test_an_in_place_op_writes_to_its_own_tensor():
    def forward(_, a, b):
        total = a.clone()
        total[:2] += b[:2]
        return total

    a, b = torch.randn(2, 4, 4, requires_grad=True)
    _, prepared = prepare(Function(forward), example=(a, b))
    assert_same(prepared(a, b)[:2], rounded(rounded(a[:2]) + rounded(b[:2]), like=a[:2] + b[:2]))
    assert torch.autograd.grad(prepared(a, b).sum(), b)[0][:2].any()


def test_numbers_integers_and_divisors_are_not_rounded():
    model = Function(lambda _, x, n: (1 - 2 * x[n + 1]) / x[0])
    quantizer, _ = prepare(model, example=(batch(0), torch.tensor([0, 1])))
    assert set(quantizer.quantizers()) == {
        *("mul.input_0", "sub.input_1", "div.input_0"),
        *("mul.output", "sub.output", "div.output"),
    }
    assert "zero" in reasons(quantizer)["div.input_1"]


def test_specs_go_by_index_and_by_name():
    model = Function(lambda self, a, b: self.fc(a * b) + self.shift, fc=nn.Linear(8, 8), shift=torch.randn(8))
    config = ModuleQuantizerConfig(
        op_input_spec={1: INT4},
        op_output_spec=None,
        op_state_spec={"bias": INT4, "shift": QuantizationSpec()},
    )
    quantizer, _ = prepare(model, config=config, example=(batch(0), batch(1)))
    widest = {name: module.quant_max for name, module in quantizer.quantizers().items()}
    assert widest == {"mul.input_1": 7, "fc.bias": 7, "shift": 127}
    assert "no spec for 'weight'" in reasons(quantizer)["fc.weight"]


def test_per_channel_activations_default_to_the_ops_channels():
    config = ModuleQuantizerConfig(
        op_output_spec={"*": QuantizationSpec(granularity=PerChannelGranularity())}
    )
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Linear(4, 5))
    quantizer, _ = prepare(model, config=config, example=batch(0, (2, 4)))
    assert [quantizer.quantizers()[f"{layer}.output"].scale.numel() for layer in "01"] == [3, 5]


def test_a_float_child_is_not_quantized_as_part_of_its_parent():
    child = Function(lambda self, x: self.fc(x) + x, fc=nn.Linear(8, 8))
    model = Function(lambda self, x: self.child(x) * x, child=child)
    quantizer, prepared = prepare(model, module_name_configs={"child": None})
    assert calls_of(quantizer, lambda: prepared(batch(1))) == ["mul.input_0", "mul.input_1", "mul.output"]
    assert set(reasons(quantizer)) == {"child", "child.fc"}


def test_the_example_runs_once_and_is_not_written_to():
    seen, x = [], batch(0)
    prepare(Function(lambda self, x: seen.append(self.training) or x.mul_(2)), example=x)
    assert seen == [False]
    assert_same(x, batch(0))


# Control flow


def branching(self, x):
    if x.mean() > 0:
        y = self.left(x)
        x = y + x
    else:
        x = self.right(x) + 100 * x
    return x + 1


def test_a_new_branch_does_not_take_another_ops_quantizers():
    model, x = Function(branching, left=nn.Linear(8, 8), right=nn.Linear(8, 8)), batch(0).abs()
    with pytest.warns(UserWarning, match="did not run right"):
        quantizer, prepared = prepare(model, example=x)
    assert "not observed" in quantizer.summary()
    assert_same(quantizer.quantizers()["right.weight"](model.right.weight), rounded(model.right.weight, 0))
    stays_float = pytest.warns(UserWarning, match=r"in test_eager\.py:\d+ stays float")
    with quantizer.calibration_mode(reset=True), stays_float:
        names = calls_of(quantizer, lambda: prepared(-x))
    assert names == ["right.input", "right.weight", "right.output", "add_1.input_0", "add_1.output"]
    assert "not observed" not in quantizer.summary()


def test_an_op_that_runs_only_in_training_stays_float():
    def forward(self, x):
        if self.training:
            x = x * torch.rand_like(x)
        return x * x

    quantizer, prepared = prepare(Function(forward))
    with quantizer.training_mode(), pytest.warns(UserWarning, match="example did not reach it"):
        assert calls_of(quantizer, lambda: prepared(batch(0))) == list(quantizer.quantizers())


def test_a_loop_has_quantizers_for_each_turn_and_may_go_on_longer():
    def forward(self, x, turns):
        for _ in range(turns):
            x = self.fc(x) + 1
        return x

    quantizer, prepared = prepare(Function(forward, fc=nn.Linear(8, 8)), example=(batch(0), 2))
    names = calls_of(quantizer, lambda: prepared(batch(0), 3))
    outputs = [name.removesuffix(".output") for name in names if name.endswith("output")]
    assert outputs == ["fc", "add", "fc", "add_1", "fc", "add"]


def test_a_weight_picked_at_run_time_keeps_its_own_scale():
    def forward(self, x, order):
        return [F.linear(x, self.experts[index]) for index in order]

    experts = nn.ParameterList([torch.randn(4, 8), 100 * torch.randn(4, 8)])
    config = ModuleQuantizerConfig(op_input_spec=None, op_output_spec=None, op_state_spec={"*": INT4})
    _, prepared = prepare(Function(forward, experts=experts), config=config, example=(batch(0), [0, 1]))
    assert_same(prepared(batch(0), [1, 0]), prepared(batch(0), [0, 1])[::-1])
    assert not torch.equal(prepared(batch(0), [1])[0], F.linear(batch(0), experts[1]))


def test_a_layer_that_only_lent_its_weight_is_quantized_when_it_runs():
    model = Function(lambda self, x: F.linear(x, self.fc.weight, self.fc.bias), fc=nn.Linear(8, 4))
    _, prepared = prepare(model, config=ModuleQuantizerConfig.presets.w4())
    assert_same(prepared.fc(batch(0)), prepared(batch(0)))


def test_another_torch_function_mode_inside_the_forward():
    def forward(self, x):
        with torch.device(x.device):
            return self.fc(x) + x

    quantizer, prepared = prepare(Function(forward, fc=nn.Linear(8, 8)))
    assert calls_of(quantizer, lambda: prepared(batch(0))) == list(quantizer.quantizers())
    assert len(quantizer.quantizers()) == 6


def test_an_interrupted_forward_leaves_torch_as_it_was():
    def forward(self, x):
        if self.training:
            raise KeyboardInterrupt
        return x + x

    _, prepared = prepare(nn.Sequential(Function(forward)))
    with pytest.raises(KeyboardInterrupt):
        prepared(batch(0))
    assert not torch.overrides.has_torch_function((batch(0),))


# Weights


@pytest.mark.parametrize(
    ("function", "shape", "axis"),
    [
        (lambda x, w: x @ w, (8, 3), 1),
        (lambda x, w: x @ w.T, (3, 8), 0),
        (lambda x, w: w @ x, (3, 6), 0),
        (lambda x, w: F.linear(x, w.t()), (8, 3), 1),
        (lambda x, w: torch.addmm(torch.ones(3, dtype=torch.int).float()[None], x, w), (8, 3), 1),
    ],
)
def test_a_functional_weight_is_per_output_channel(function, shape, axis):
    model, x = Function(lambda self, x: function(x, self.weight), weight=torch.randn(shape)), batch(0)
    _, prepared = prepare(model, config=ModuleQuantizerConfig.presets.w8())
    assert_same(prepared(x), function(x, rounded(model.weight, axis)))


@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5)]
)
def test_a_computed_weight_is_quantized_as_a_weight(wrap):
    model, x = nn.Sequential(wrap(nn.Linear(8, 4, bias=False))), batch(0)
    quantizer, prepared = prepare(model, config=ModuleQuantizerConfig.presets.w8())
    assert list(quantizer.quantizers()) == ["0.weight"] and not reasons(quantizer)
    assert_same(prepared(x), F.linear(x, rounded(model[0].weight, 0)))


def test_a_layers_weight_takes_the_weight_spec_unless_it_is_named():
    model = Function(
        lambda self, x: x @ self.a @ self.b + self.c, **dict(zip("abc", torch.randn(3, 8, 8), strict=True))
    )
    config = ModuleQuantizerConfig(op_state_spec={"weight": INT4, "b": None})
    quantizer, _ = prepare(model, config=config, example=torch.randn(8, 8))
    assert [name for name, module in quantizer.quantizers().items() if module.is_weight] == ["a"]
    assert set(reasons(quantizer)) == {"b", "c"}


def test_updates_of_a_buffer_are_not_quantized():
    def forward(self, x):
        self.total.add_(x.sum(0))
        return x + 1

    model = Function(forward)
    model.register_buffer("total", torch.zeros(8))
    _, prepared = prepare(model)
    prepared(batch(0))
    assert_same(model.total, 2 * batch(0).sum(0))


def test_tied_weights_share_a_parameter_and_a_quantizer():
    model, tokens = tied_model(), torch.arange(10)
    quantizer, prepared = prepare(model, config=ModuleQuantizerConfig.presets.w8(), example=tokens)
    assert prepared[0].weight is prepared[1].weight and list(quantizer.quantizers()) == ["1.weight"]
    table = rounded(model[0].weight, 0)
    assert_same(prepared(tokens), F.linear(table, table))


def test_an_embedding_is_quantized_when_it_has_a_config_of_its_own():
    def make():
        return nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 2))

    tokens = torch.arange(10)
    assert "config of its own" in reasons(prepare(make(), example=tokens)[0])["0"]
    overrides = {nn.Embedding: ModuleQuantizerConfig.presets.w8()}
    _, prepared = prepare(make(), example=tokens, module_type_configs=overrides)
    assert_same(prepared[0](tokens), rounded(prepared[0].weight, 0))


def test_hugging_faces_conv1d_has_its_groups_along_the_input():
    from transformers.pytorch_utils import Conv1D

    weight = QuantizationSpec(dtype="int4", granularity=PerBlockGranularity(block_size=32))
    tokens = QuantizationSpec(granularity=PerTokenGranularity())
    config = ModuleQuantizerConfig(
        op_input_spec={0: tokens}, op_output_spec=None, op_state_spec={"weight": weight}
    )
    layer, x = Conv1D(nf=5, nx=64), batch(2, (3, 64))
    _, prepared = prepare(layer, config=config, example=batch(0, (7, 64)))
    scale = layer.weight.detach().abs().view(2, 32, 5).amax(1) / 7.5
    w = qk.fake_quant(layer.weight, scale, dtype=torch.int4, block_size=(32, 1), divide=True)
    assert_same(prepared(x), torch.addmm(layer.bias, rounded(x.view(-1, 64), 0), w).view(6, 3, 5))


@pytest.mark.parametrize("grad", [False, True])
def test_a_transformer_layer_does_not_escape_by_its_fast_path(grad):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), batch(0, (3, 8))
    quantizer, prepared = prepare(model, example=x)
    with torch.set_grad_enabled(grad):
        assert calls_of(quantizer, lambda: prepared(x)) == list(quantizer.quantizers())
    weights = {name for name, module in quantizer.quantizers().items() if module.is_weight}
    assert weights == {
        "self_attn.in_proj_weight",
        "self_attn.out_proj.weight",
        "linear1.weight",
        "linear2.weight",
    }


def test_everything_that_stays_float_has_a_reason():
    def forward(self, x):
        x = F.linear(self.norm(self.rnn(x)[0]), self.stack[0]) * self.gain.weight
        return F.scaled_dot_product_attention(x, x, x)

    model = Function(
        forward,
        rnn=nn.GRU(8, 8),
        norm=nn.LayerNorm(8),
        stack=torch.randn(2, 8, 8),
        gain=nn.RMSNorm(8),
        unused=nn.Bilinear(2, 2, 2),
    )
    blocks = QuantizationSpec(granularity=PerBlockGranularity(axis=1, block_size=4))
    quantizer, _ = prepare(model, config=ModuleQuantizerConfig(op_state_spec={"weight": blocks}))
    expected = {
        "rnn.weight_ih_l0": "GRU does not",
        "rnn.weight_hh_l0": "GRU does not",
        "norm": "LayerNorm does not",
        "stack": "does not give it",
        "linear.weight": "slice",
        "gain.weight": "1 dimensions",
        "scaled_dot_product_attention": "this op",
        "unused": "the example gave it to no op",
    }
    found = reasons(quantizer)
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())


# The model stays the user's


def test_containers_keep_their_length_and_modules_their_signature():
    class Residual(nn.Sequential):
        def forward(self, x, gain=1):
            return x + super().forward(x)

    model = Residual(nn.Linear(8, 8), nn.ReLU())
    keys, parameters = set(model.state_dict()), list(model.parameters())
    quantizer, prepared = prepare(model)
    assert len(prepared) == 2 and type(prepared) is Residual
    assert str(inspect.signature(prepared.forward)) == "(x, gain=1)"
    assert keys < set(prepared.state_dict())
    assert all(a is b for a, b in zip(parameters, prepared.parameters(), strict=True))
    assert set(quantizer.quantizers().values()) < set(prepared.modules())
    assert_same(prepared.forward(x=batch(0)), prepared(batch(0)))


def test_a_forward_that_was_set_on_the_instance_is_kept():
    model = nn.Module()
    model.forward = lambda x: x + x
    _, prepared = prepare(model)
    assert_same(prepared(batch(0)), rounded(2 * rounded(batch(0)), like=2 * batch(0)))


def test_lazy_layers():
    quantizer, _ = prepare(nn.Sequential(nn.LazyLinear(4)))
    assert list(quantizer.quantizers()) == ["0.input", "0.weight", "0.output"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_reported_as_float():
    quantizer, prepared = prepare(nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 8))))
    assert calls_of(quantizer, lambda: prepared(batch(0))) == ["0.input", "0.weight", "0.output"]
    assert reasons(quantizer) == {"1": "it is TorchScript"}


def test_a_compiled_model_is_refused():
    with pytest.raises(ValueError, match="prepare it first"):
        prepare(torch.compile(mlp(), backend="eager"))


@pytest.mark.parametrize("failure", ["spec", "warning"])
def test_a_late_failure_leaves_the_model_untouched(failure):
    model = mlp()
    before, text = snapshot(model), repr(model)
    axis = 5 if failure == "spec" else 1
    bad = ModuleQuantizerConfig(
        op_state_spec={"weight": QuantizationSpec(granularity=PerChannelGranularity(axis=axis))}
    )
    with warnings.catch_warnings(), pytest.raises((ValueError, UserWarning), match=r"2\.(weight|bias)"):
        warnings.simplefilter("error")
        prepare(model, module_name_configs={"2": bad}, quantize_bias=True)
    assert_same(model.state_dict(), before)
    assert repr(model) == text and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_weight_stays_quantized_behind_a_cast_that_the_example_did_not_need(compiled):
    model = Function(lambda self, x: F.linear(x, self.weight.to(x.dtype)), weight=torch.randn(4, 8))
    _, prepared = prepare(model, config=ModuleQuantizerConfig.presets.w8())
    run = torch.compile(prepared, backend="aot_eager", fullgraph=True) if compiled else prepared
    for x in (batch(1).bfloat16(), batch(1)):
        assert torch.equal(run(x), F.linear(x, rounded(model.weight, axis=0).to(x.dtype)))
