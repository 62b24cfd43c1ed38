"""Checkpoints of models on which 0.1 placed quantizers otherwise. Never rewrite them.

`python tests/test_stored_placements.py` under that release wrote data/placements/0.1.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from qk.quantization import Quantizer, QuantizerConfig

FOLDER = Path(__file__).parent / "data/placements/0.1"
X = (torch.arange(3 * 8.0).view(3, 8) * 7 % 23 - 9) / 8


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x, [8])


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(2, 8, 8))

    def forward(self, x, shares):
        return sum(nn.functional.linear(x, self.stack[i]) * shares[:, i, None] for i in range(2))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.experts, self.out = RMSNorm(), nn.Linear(8, 2), Experts(), nn.Linear(8, 8)

    def forward(self, x):
        return self.out(self.experts(self.norm(x), self.gate(x).softmax(-1)))


class Attention(nn.Linear):
    def forward(self, x):
        return (super().forward(x) + torch.where(x < 100, 0.0, -1e9)).softmax(-1)


def adapted():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False)
    return peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), config)


W4 = QuantizerConfig.presets.w4_per_block(block_size=4, execution_mode="eager")
CASES = {
    "mixture": (Mixture, W4),
    "adapters": (adapted, W4),
    "eager_mask": (lambda: Attention(8, 8), QuantizerConfig(execution_mode="eager")),
    "graph_mask": (lambda: Attention(8, 8), QuantizerConfig()),
}
cases = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.integration] * (n == "adapters")) for n in CASES]
)


def prepare(name):
    build, config = CASES[name]
    quantizer = Quantizer(build().eval(), config)
    return quantizer, quantizer.prepare((X,))


def assert_loads_whole(model, saved):
    model.load_state_dict(saved["state"])
    state = model.state_dict()
    assert all(torch.equal(state[key], value) for key, value in saved["state"].items())
    torch.testing.assert_close(model(X), saved["output"])


def record(model):
    return {
        "state": {key: value.clone() for key, value in model.state_dict().items()},
        "output": model(X).detach(),
    }


@cases
def test_a_checkpoint_chooses_its_placement(name):
    (quantizer, model), saved = prepare(name), torch.load(FOLDER / f"{name}.pt")
    names, new = set(quantizer.quantizers()), record(model)
    assert names != set(saved["names"]) and new["state"]["qk_format_version"] == 2

    assert_loads_whole(model, saved["prepared"])
    assert set(quantizer.quantizers()) == set(saved["names"])
    torch.testing.assert_close(quantizer.finalize()(X), saved["finalized"]["output"])
    assert_loads_whole(model, new)
    assert set(quantizer.quantizers()) == names


@cases
def test_it_may_come_a_key_at_a_time_and_backwards(name):
    model, saved = prepare(name)[1], torch.load(FOLDER / f"{name}.pt")["prepared"]
    assert saved["state"].keys() <= model.state_dict().keys()
    for key in reversed(saved["state"]):
        model.load_state_dict({key: saved["state"][key]}, strict=False)
    torch.testing.assert_close(model(X), saved["output"])


@cases
def test_a_refused_checkpoint_leaves_the_placement(name):
    (quantizer, model), state = prepare(name), torch.load(FOLDER / f"{name}.pt")["prepared"]["state"]
    names = set(quantizer.quantizers())
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict({**state, "stray": X})
    assert set(quantizer.quantizers()) == names and model.qk_format_version == 2


@cases
def test_a_finalized_state(name):
    (quantizer, model), saved = prepare(name), torch.load(FOLDER / f"{name}.pt")["finalized"]
    if name == "graph_mask":
        with pytest.raises(RuntimeError, match=r"qk 0\.1.*qk_format_version"):
            quantizer.finalize().load_state_dict(saved["state"], strict=False)
        model.load_state_dict({"qk_format_version": torch.tensor(1)}, strict=False)
    assert_loads_whole(quantizer.finalize(), saved)


def test_a_refused_finalized_state_leaves_the_weights():
    model, state = prepare("mixture")[0].finalize(), torch.load(FOLDER / "mixture.pt")["finalized"]["state"]
    before = record(model)
    state["out.parametrizations.weight.0.scale"].zero_()
    with pytest.raises(RuntimeError, match="must be finite and positive"):
        model.load_state_dict(state)
    torch.testing.assert_close(record(model), before, rtol=0, atol=0)


def test_a_finalized_eager_model_rounds_a_mask_as_the_saved_one_did():
    (quantizer, prepared), saved = prepare("eager_mask"), torch.load(FOLDER / "eager_mask.pt")
    model, x = quantizer.finalize(), X.index_fill(1, torch.tensor(0), 100)  # which masks the first score
    new = record(model)
    prepared.load_state_dict(saved["prepared"]["state"])
    model.load_state_dict(saved["finalized"]["state"])
    torch.testing.assert_close(model(x), prepared(x))
    assert model(x)[:, 0].all()  # version 1 clips the mask away
    assert_loads_whole(model, new)
    assert not model(x)[:, 0].any()


if __name__ == "__main__":
    FOLDER.mkdir(parents=True)
    for name in CASES:
        quantizer, model = prepare(name)
        saved = {"prepared": record(model), "finalized": record(quantizer.finalize())}
        torch.save({**saved, "names": list(quantizer.quantizers())}, FOLDER / f"{name}.pt")
