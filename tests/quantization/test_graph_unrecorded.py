"""What torch.export drops without a sign is refused, or warned of."""

import pytest
import torch
from graph_support import assert_same_as_float, prepare
from quantizer_support import Function
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model_of(function):
    return Function(function, fc=nn.Linear(4, 4))


@pytest.mark.parametrize("is_alone", [lambda n: n == 1, lambda n: not n > 1], ids=["equal", "greater"])
def test_a_branch_on_a_batch_of_one_is_never_taken_wrongly(is_alone):
    model = model_of(lambda self, x: self.fc(x if is_alone(x.size(0)) else x - x.mean(0)))
    quantizer, prepared = prepare(model, torch.randn(3, 4))
    assert_same_as_float(quantizer, prepared, model, torch.randn(2, 4))
    with pytest.raises(ValueError, match=r"captured for inputs with .*size\(0\) (!=|>) 1"):
        prepared(torch.randn(1, 4))

    with pytest.warns(UserWarning, match="takes only 1"):
        quantizer, prepared = prepare(model, torch.randn(1, 4))
    assert_same_as_float(quantizer, prepared, model, torch.randn(1, 4))


def test_a_branch_that_only_training_takes_leaves_eval_mode_any_batch():
    model = model_of(lambda self, x: self.fc(x - x.mean(0) if self.training and x.size(0) > 1 else x))
    quantizer, prepared = prepare(model, torch.randn(3, 4))
    assert_same_as_float(quantizer, prepared.eval(), model.eval(), torch.randn(1, 4))
    with pytest.raises(ValueError, match="captured for inputs with"):
        prepared.train()(torch.randn(1, 4))


def test_a_gradient_hook_is_refused():
    def reverse_gradient(self, x):
        y = self.fc(x)
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y

    before = torch.Tensor.register_hook
    with pytest.raises(RuntimeError, match=r"register_hook.*\n.*eager"):
        prepare(model_of(reverse_gradient), torch.randn(3, 4))
    assert torch.Tensor.register_hook is before


def test_a_dropped_checkpoint_warns():
    model = model_of(lambda self, x: checkpoint(self.fc, x, use_reentrant=False))
    with pytest.warns(UserWarning, match="drops checkpoint"):
        prepare(model, torch.randn(3, 4))


def test_converting_warns_only_if_the_graph_names_the_old_dtype():
    _, plain = prepare(model_of(lambda self, x: self.fc(x)), torch.randn(3, 4))
    plain.double()
    _, casting = prepare(model_of(lambda self, x: self.fc(x) * (x > 0).to(x.dtype)), torch.randn(3, 4))
    casting.to("cpu").float()
    with pytest.warns(UserWarning, match=r"still makes tensors of torch\.float32"):
        casting.double()
