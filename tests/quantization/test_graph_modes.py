"""Code that depends on `self.training` keeps working in graph mode, or is refused."""

import copy
import pickle
import random
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from graph_support import activations, assert_same_as_float, left_float, outputs_of, prepare, trained
from quantizer_support import Function
from torch import nn

from qk.quantization import Quantizer


class StochasticDepth(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        return x * torch.empty(x.size(0), 1, device=x.device).bernoulli_(0.5).div_(0.5)


class Residual(nn.Module):
    def __init__(self, regularizer):
        super().__init__()
        self.fc, self.regularizer = nn.Linear(4, 4), regularizer

    def forward(self, x):
        return (self.regularizer(self.fc(x)) + x).relu()


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class Noise(nn.Module):
    def forward(self, x):
        if self.training:
            x = x + torch.randn_like(x)
        return x + 1


class ChosenConstant(nn.Module):
    def forward(self, x):
        return x * torch.tensor(2.0 if self.training else 3.0)


class ChosenTensor(nn.Module):
    def forward(self, x):
        sine, cosine = x.sin(), x.cos()
        return (sine if self.training else cosine) - sine / cosine.exp()


class ScaledInEval(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.rand_like(x) < 0.5, 0) if self.training else x * 0.5


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(*[x[:, None]] * 3, need_weights=False)[0][:, 0]


@pytest.fixture
def x():
    return torch.randn(16, 4)


@pytest.mark.parametrize(
    "regularizer",
    [
        nn.Dropout(),
        nn.Dropout(inplace=True),
        nn.RReLU(),
        FunctionalDropout(),
        StochasticDepth(),
        Noise(),
        ChosenConstant(),
        ChosenTensor(),
        ScaledInEval(),
        pytest.param(Attention(4, 2, dropout=0.5, batch_first=True), marks=pytest.mark.integration),
    ],
    ids=lambda module: type(module).__name__,
)
@pytest.mark.filterwarnings("error")
def test_train_and_eval_govern(x, regularizer):
    model = Residual(regularizer)
    quantizer, prepared = prepare(model, x)
    copies = copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))
    for training in (True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), x)
        results = []
        for each in (prepared, *copies):
            torch.manual_seed(2)
            results.append(each.train(training)(x))
        assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
        assert outputs_of(quantizer, prepared, x).keys() == quantizer.quantizers().keys()


def test_ops_that_only_training_runs_get_no_quantizers(x):
    quantizer, _ = prepare(Residual(StochasticDepth()), x)
    assert activations(quantizer) == ["fc.input", "fc.output", "add.output"]


def test_each_dropout_and_batch_norm_follows_its_own_mode(x):
    normed = nn.Sequential(nn.Linear(4, 4), trained(nn.BatchNorm1d(4)))
    model = nn.Sequential(Residual(nn.Dropout()), Residual(FunctionalDropout()), normed)
    quantizer, prepared = prepare(model, x)
    for training in (True, False):
        for name in ("0.regularizer", "1", "2.1"):
            for each in (prepared, model):
                each.train(training).get_submodule(name).train(not training)
            assert_same_as_float(quantizer, prepared, model, x)


def test_a_mix_of_modes_that_was_not_captured_is_refused(x):
    model = nn.Sequential(Residual(StochasticDepth()), Residual(StochasticDepth()))
    model[0].eval()
    quantizer, prepared = prepare(model, x)
    assert not prepared[0].training
    assert_same_as_float(quantizer, prepared, model, x)
    prepared.train()[1].eval()
    with pytest.raises(RuntimeError, match=r"mix of modes.*1\.regularizer \(eval\).*eager"):
        prepared(x)


class FrozenBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Linear(4, 4), trained(nn.BatchNorm1d(4)), Residual(StochasticDepth())
        )
        self.head = Residual(nn.Dropout())

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()[1].requires_grad_(False)
        return self

    def forward(self, x):
        return self.head(self.backbone(x))


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["root", "child"])
def test_an_override_of_train_keeps_its_modules_frozen(x, wrap):
    model = wrap(FrozenBackbone())
    quantizer, prepared = prepare(model, x)
    assert_same_as_float(quantizer, prepared, model, x)  # as constructed, before any call of train()
    for training in (True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), x)
    assert [value for name, value in prepared.state_dict().items() if "num_batches" in name] == [1]
    frozen = [
        [name for name, p in each.named_parameters() if not p.requires_grad] for each in (prepared, model)
    ]
    assert frozen[0] == frozen[1] != []


class MergesInEval(nn.Linear):
    def train(self, mode=True):
        self.weight.data += (self.training - mode) * 0.1
        return super().train(mode)


def test_an_override_of_train_that_changes_weights_is_refused_and_undone(x):
    model = nn.Sequential(MergesInEval(4, 4))
    before = model[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"the train\(\) of 0 changes its weights"):
        Quantizer(model).prepare((x,))
    assert torch.equal(model[0].weight, before) and model[0].training


class Ramp(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        return F.dropout(super().forward(x), min(self.steps / 100, 0.5), self.training)


def test_a_python_number_that_training_changes_is_pointed_out(x):
    model = nn.Sequential(Ramp())
    with pytest.warns(UserWarning, match=r"changes 0\.steps"):
        Quantizer(model).prepare((x,))
    assert model[0].steps == 0


class AuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head, self.aux = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        y = self.head(x := self.fc(x).relu())
        return {"main": y, "aux": self.aux(x)} if self.training else y


def test_a_head_that_only_training_runs_stays_float(x):
    model = AuxiliaryHead()
    quantizer, prepared = prepare(model, x)
    assert left_float(quantizer) == {"aux": "it does not run in eval mode"}
    for training in (True, False):
        assert_same_as_float(quantizer, prepared.train(training), model.train(training), x)


def test_quantizers_that_training_never_runs_are_pointed_out(x):
    model = Function(lambda self, x: x.sin() if self.training else self.fc(x.cos()).exp(), fc=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match=r"fc\.input, fc\.weight, fc\.output run only in eval mode"):
        prepare(model, x)


def test_noise_between_a_layer_and_its_batch_norm_prevents_folding(x):
    model = nn.Sequential(nn.Linear(4, 4), StochasticDepth(), nn.BatchNorm1d(4))
    quantizer, prepared = prepare(model, x)
    assert "not folded" in left_float(quantizer)["2"]
    assert_same_as_float(quantizer, prepared, model, x)


@pytest.mark.parametrize("name", ["in", "lambda", 'a"b', "a\\b", "a\nb", "\N{MICRO SIGN}"])
def test_a_name_that_fx_cannot_write_is_refused_only_if_the_graph_reads_it(x, name):
    def around(layer):
        return nn.Sequential(nn.Sequential(OrderedDict({"a-b": nn.Linear(4, 4), name: layer})))

    for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)):
        with pytest.raises(RuntimeError, match=r"(?s)Rename it.*execution_mode='eager'"):
            prepare(around(layer), x)
    model = around(nn.Sigmoid())
    assert_same_as_float(*prepare(model, x), model, x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x if self.training and random.random() < 0.5 else self.fc(x), "random numbers"),
        (lambda self, x: x if self.training and torch.rand(()) < 0.5 else self.fc(x), "failed in train mode"),
        (lambda self, x: self.norm.eval()(self.fc(x)), "changes the mode of norm"),
    ],
)
def test_what_would_be_baked_in_is_refused(x, forward, reason):
    with pytest.raises(RuntimeError, match=rf"(?s){reason}.*execution_mode='eager'"):
        prepare(Function(forward, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4)), x)
