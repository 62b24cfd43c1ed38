"""An attention mask never joins a range."""

import pytest
import torch
from quantizer_support import Function, batch, both_modes, prepare
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning:qk")

LEAST = torch.finfo(torch.float32).min
KEEP = torch.ones(6, 6, dtype=torch.bool).tril()
ADDED = torch.zeros(6, 6).masked_fill(~KEEP, -torch.inf)

# How a mask is made from the forward's last argument, and that argument in the example and afterwards.
MASKS = {
    "where": (lambda self, keep: torch.where(keep, torch.tensor(0.0), LEAST), KEEP | True, KEEP),
    "product": (lambda self, keep: (1.0 - keep[None].float())[0] * -10000.0, KEEP | True, KEEP),
    "full": (lambda self, _: torch.full((6, 6), LEAST).triu(1), KEEP, KEEP),
    "buffer": (lambda self, _: self.causal[:6], KEEP, KEEP),
    "argument": (lambda self, mask: mask, ADDED, ADDED),
}


def attention(make_mask):
    def forward(self, x, gain, mask):
        return (self.query(x) @ x.T * gain + make_mask(self, mask)).softmax(-1)

    torch.manual_seed(0)
    model = Function(forward, query=nn.Linear(8, 8))
    model.register_buffer("causal", ADDED.clamp(min=LEAST))
    return model


@both_modes
@pytest.mark.parametrize("name", MASKS)
def test_the_scores_keep_their_precision_and_the_mask_its_effect(mode, name):
    make_mask, in_example, mask = MASKS[name]
    x = batch(0)
    quantizer, model = prepare(attention(make_mask), mode, example=(x, 0.5, in_example))
    with quantizer.calibration_mode(reset=True):
        model(x, 0.5, mask)
    assert min(each.min_val.min() for each in quantizer.quantizers().values()) > -10
    assert "it holds an attention mask" in quantizer.summary()
    for each in (model, quantizer.finalize()):
        assert not each(x, 0.5, mask)[~KEEP].any()
        torch.testing.assert_close(each(x, 0.5, mask), attention(make_mask)(x, 0.5, mask), rtol=0, atol=0.02)


@both_modes
def test_large_data_and_what_follows_a_masked_pooling_are_still_quantized(mode):
    def forward(self, x):
        return self.head((x + x).masked_fill(x < 0, -1e9).amax(0) * 2)

    quantizer, _ = prepare(Function(forward, head=nn.Linear(8, 2)), mode, example=batch(0) * 3e4)
    assert "attention mask" not in quantizer.summary()
