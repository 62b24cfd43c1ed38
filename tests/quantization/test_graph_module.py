"""A model prepared in graph mode is an ordinary module."""

import copy
import inspect
import io
import pickle
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from graph_support import assert_same_as_float, prepare, trained
from quantizer_support import Function
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

from qk.quantization import Quantizer


class Small(nn.Module):
    """It has a shared quantizer, dropout, a tensor made on the fly, a constant and a size in its graph."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(2, 2, 3), trained(nn.BatchNorm2d(2)), nn.ReLU(inplace=True))
        self.side, self.drop, self.fc = nn.Conv2d(2, 2, 1), nn.Dropout(), nn.Linear(16, 3)
        self.offset = torch.ones(3)

    def forward(self, x):
        x = self.features(x.float())
        x = torch.cat([x, self.side(x)], 1).contiguous()
        return self.fc(self.drop(x.view(x.size(0), -1))) - torch.arange(3, device=x.device) - self.offset


@pytest.fixture
def x():
    return torch.randn(8, 2, 4, 4)


@pytest.fixture(scope="module")
def pristine():
    torch.manual_seed(0)
    return prepare(Small(), torch.randn(8, 2, 4, 4), quantize_bias=True)[1]


@pytest.fixture
def prepared(pristine):
    return copy.deepcopy(pristine).eval()


def train_step(model, x):
    torch.manual_seed(1)
    y = model.train()(x)
    y.square().sum().backward()
    return y


def observing(model):
    for module in model.modules():
        if hasattr(module, "observer_enabled"):
            module.enable_observer()
    return model


@pytest.mark.parametrize("example_batch", [1, 8])
def test_any_batch_size_runs(example_batch):
    model = Function(lambda self, x: self.conv(x).reshape(x.size(0), -1), conv=nn.Conv2d(2, 2, 3))
    quantizer, prepared = prepare(model, torch.randn(example_batch, 2, 4, 4))
    for batch in (1, 2, 16, 300):
        y, _ = assert_same_as_float(quantizer, prepared, model, torch.randn(batch, 2, 4, 4))
        assert y.shape == (batch, 8)


@pytest.mark.parametrize("batch", [1, 8])
def test_a_model_that_fixes_its_batch_size_says_so(batch):
    model = Function(lambda self, x: self.fc(x.view(batch, 4)), fc=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match=f"takes only {batch}"):
        _, prepared = prepare(model, torch.randn(batch, 2, 2))
    with pytest.raises(ValueError, match=rf"shape \({batch}, 2, 2\), not \(16, 2, 2\)"):
        prepared(torch.randn(16, 2, 2))


def test_an_example_of_one_beside_an_input_whose_first_size_is_always_one():
    model = Function(lambda self, x, table: self.fc(x) @ table.view(4, 4), fc=nn.Linear(4, 4))
    _, prepared = prepare(model, torch.randn(1, 4), table := torch.randn(1, 16))
    assert len(prepared(torch.randn(5, 4), table)) == 5


def test_a_branch_on_a_size_is_not_baked_in():
    model = Function(lambda self, x: self.fc(x) if x.size(0) < 10 else x, fc=nn.Linear(4, 4))
    _, prepared = prepare(model, torch.randn(4, 4))
    for each in (prepared, pickle.loads(pickle.dumps(prepared))):
        assert [len(each(torch.randn(batch, 4))) for batch in (1, 9)] == [1, 9]
        with pytest.raises(ValueError, match=r"inputs\[0\]\.size\(0\) < 10"):
            each(torch.randn(10, 4))


def test_other_sizes_are_fixed_unless_declared(prepared):
    with pytest.raises(ValueError, match=r"x of shape \(any, 2, 4, 4\), not \(8, 2, 5, 5\).*dynamic_shapes"):
        prepared(torch.randn(8, 2, 5, 5))


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).reshape(x.size(0) * x.size(1), 4) / x.size(1)


@pytest.mark.parametrize(
    "dynamic_shapes",
    [{"x": {0: Dim("batch"), 1: Dim("length", max=9)}}, ([Dim.AUTO, Dim.DYNAMIC(max=9), None],)],
    ids=["by name", "by position"],
)
def test_dynamic_shapes(dynamic_shapes):
    model = Sequence()
    quantizer, prepared = prepare(model, torch.randn(1, 3, 4), dynamic_shapes=dynamic_shapes)
    for shape in [(1, 1, 4), (5, 9, 4)]:
        assert_same_as_float(quantizer, prepared, model, torch.randn(shape))
    with pytest.raises(ValueError, match=r"x\.size\(1\) <= 9"):
        prepared(torch.randn(2, 10, 4))


class Result(NamedTuple):
    total: torch.Tensor
    extras: dict


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, pair, power=2, mask=None, *, sign=1.0, **unused):
        total = self.fc(x) ** power - pair["a"] / pair["b"][0].exp()
        return Result(total if mask is None else total[mask], {"sign": sign, "none": None, "x": x - sign})


def test_keywords_and_nested_inputs_and_outputs():
    model, x = Structured(), torch.randn(3, 4)
    quantizer, prepared = prepare(model, x, {"a": x, "b": [x]}, 3)
    assert list(inspect.signature(prepared.forward).parameters) == [
        "x",
        "pair",
        "power",
        "mask",
        "sign",
        "unused",
    ]
    x, pair = torch.randn(5, 4), {"b": [torch.randn(5, 4)], "a": torch.randn(5, 4)}
    y, _ = assert_same_as_float(quantizer, prepared, model, x, pair, 3)
    assert isinstance(y, Result)
    by_keyword = pickle.loads(pickle.dumps(prepared))(power=3, mask=None, sign=1.0, pair=pair, x=x)
    torch.testing.assert_close(by_keyword, prepared(x, pair, 3), rtol=0, atol=0)

    for changes, error, message in [
        ({"power": 2}, ValueError, "power = 3"),
        ({"mask": x > 0}, ValueError, "mask = None"),
        ({"sign": -1.0}, ValueError, "sign = 1.0"),
        ({"pair": {"a": x}}, ValueError, "not nested as the example's"),
        ({"other": 1}, ValueError, "not nested as the example's"),
        ({"x": None}, TypeError, "x was a tensor"),
    ]:
        with pytest.raises(error, match=message):
            prepared(**{"x": x, "pair": pair, "power": 3, **changes})


def test_a_child_may_be_called_self():
    """As in BERT's attention."""
    model = Function(lambda m, x: m.out(m.self(x)), out=nn.Linear(8, 8))
    model.self = nn.Linear(8, 8)
    x = torch.randn(2, 8)
    assert Quantizer(model).prepare((x,))(x).shape == x.shape


def test_it_shares_the_models_tensors_under_their_names(x):
    model = Small()
    model.features[1].eval()
    before = copy.deepcopy(model.state_dict())
    prepared = Quantizer(model).prepare((x,))
    assert list(prepared.named_parameters()) == list(model.named_parameters())
    for each in (model, prepared):
        torch.testing.assert_close({name: each.state_dict()[name] for name in before}, before, rtol=0, atol=0)
        assert (each.training, each.features[1].training) == (True, False)
    assert isinstance(prepared.features[1], nn.BatchNorm2d) and "forward" not in vars(model.features[1])
    assert prepared.load_state_dict(Small().state_dict(), strict=False).unexpected_keys == []
    with pytest.raises(RuntimeError, match="call the whole model"):
        prepared.features(x)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.filterwarnings("error")
def test_a_copy_trains_alike_and_alone(prepared, x, duplicate):
    twin = duplicate(observing(prepared))
    before = copy.deepcopy(prepared.state_dict())
    y = train_step(twin, x)
    torch.testing.assert_close(prepared.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(train_step(prepared, x), y)
    assert torch.equal(twin.eval()(x), prepared.eval()(x))


def test_it_moves_to_another_device(prepared, x):
    y = train_step(observing(prepared).to("meta"), x.to("meta"))
    assert (y.device.type, y.shape) == ("meta", (8, 3))


@pytest.mark.parametrize("training", [True, False])
def test_autocast(prepared, x, training):
    with torch.autocast("cpu", torch.bfloat16):
        torch.manual_seed(1)
        y = observing(prepared).train(training)(x)
    y.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in prepared.parameters())
    torch.manual_seed(1)
    assert 0 < (y - prepared(x)).abs().max() < 0.1


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_converts_to_another_dtype(x, dtype):
    _, prepared = prepare(Small().features, x, quantize_bias=True)
    for training in (True, False):
        assert prepared.to(dtype).train(training)(x.to(dtype)).dtype == dtype


def test_channels_last(prepared, x):
    torch.testing.assert_close(
        prepared(x.to(memory_format=torch.channels_last)), prepared(x), atol=0.05, rtol=0
    )


@pytest.mark.integration
def test_compile_with_fullgraph(prepared, x):
    twin = copy.deepcopy(observing(prepared))
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for batch in (x, x[:5]):
        torch.testing.assert_close(train_step(compiled, batch), train_step(prepared, batch))
    torch.testing.assert_close(twin.fc.weight.grad, prepared.fc.weight.grad)
    torch.testing.assert_close(twin.state_dict(), prepared.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), prepared.eval()(x))


@pytest.mark.integration
def test_compile_with_inductor(prepared, x):
    twin = copy.deepcopy(observing(prepared).train())
    for each in (torch.compile(twin, fullgraph=True), prepared):
        each.drop.eval()
        each(x).square().sum().backward()
    torch.testing.assert_close(twin.fc.weight.grad, prepared.fc.weight.grad, atol=0.05, rtol=0.01)
    torch.testing.assert_close(twin.state_dict(), prepared.state_dict(), atol=1e-4, rtol=1e-4)


def test_checkpointing_it_changes_nothing(prepared, x):
    twin = copy.deepcopy(observing(prepared))
    train_step(prepared, 5 * x)
    torch.manual_seed(1)
    checkpoint(twin.train(), 5 * x, use_reentrant=False).square().sum().backward()
    torch.testing.assert_close(twin.fc.weight.grad, prepared.fc.weight.grad, rtol=0, atol=0)
    torch.testing.assert_close(twin.side.weight.grad, prepared.side.weight.grad, rtol=0, atol=0)


@pytest.mark.integration
def test_it_exports(prepared, x):
    exported = torch.export.export(prepared, (x,), dynamic_shapes={"x": {0: Dim.AUTO}})
    assert torch.equal(exported.module()(x[:3]), prepared(x[:3]))


def test_functional_call(prepared, x):
    y = torch.func.functional_call(prepared, {"fc.weight": torch.zeros(3, 16)}, (x,))
    assert y.eq(y[0]).all() and prepared(x).ne(y).any()


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(4), persistent=False)

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)
        return super().forward(x - self.mean)


def test_buffers_that_the_forward_changes():
    model, x = Counter(), torch.randn(3, 4)
    quantizer, prepared = prepare(model, x)
    for training in (True, True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), x)
    assert prepared.steps == 2 and "mean" not in prepared.state_dict()


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            x = self.frozen(x).relu()
        with torch.autocast(x.device.type, enabled=False):
            return self.head(x.float())


@pytest.mark.integration
def test_no_grad_and_autocast_blocks_are_kept_and_quantized():
    x = torch.randn(3, 4)
    with torch.no_grad():
        quantizer, prepared = prepare(Blocks(), x)
    assert {"frozen.weight", "head.weight"} < quantizer.quantizers().keys()
    for each in (
        pickle.loads(pickle.dumps(prepared)),
        torch.compile(prepared, fullgraph=True, backend="aot_eager"),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            y = each(x)
        y.sum().backward()
        assert y.dtype == torch.float32 and each.frozen.weight.grad is None and each.head.weight.grad.any()


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda y: y if y.sum() > 0 else -y, "torch.export failed in eval mode"),
        (ReverseGradient.apply, "autograd.Function ReverseGradient"),
        (lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), "inside its cond"),
    ],
)
def test_a_model_that_cannot_be_captured_is_left_untouched(x, ending, reason):
    model = Function(lambda self, x: ending(self.features(x)), features=Small().features)
    model.features[0].eval()
    state = copy.deepcopy(model.state_dict())
    attributes = [copy.copy(vars(module)) for module in model.modules()]
    with pytest.raises(RuntimeError, match=rf"(?s){reason}.*execution_mode='eager'"):
        Quantizer(model).prepare((x,))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [vars(module) for module in model.modules()] == attributes and not model._forward_hooks


def test_an_input_that_export_cannot_take_points_to_eager_mode():
    with pytest.raises(RuntimeError, match="execution_mode='eager'"):
        prepare(Function(lambda self, x, other: x), torch.randn(2), SimpleNamespace())


def test_autocast_around_prepare_is_not_recorded():
    model = Function(lambda self, x: x.to(self.fc(x).dtype), fc=nn.Linear(4, 4))
    x = torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        prepared = Quantizer(model).prepare((x,))
    assert prepared(x).dtype == torch.float32
