"""The callbacks, in the real Lightning and transformers."""

import pytest
import torch
from quantizer_support import (
    RESTING,
    assert_same,
    batch,
    both_modes,
    cnn,
    flags,
    prepare,
    scheduled,
    snapshot,
)
from torch import nn

from qk.quantization import Quantizer, QuantizerConfig

pytestmark = pytest.mark.integration

CONFIG = scheduled(enable_fake_quant=2, disable_observer=5)
DATA = [batch(number, (2, 4)) for number in range(4)]


def fit(mode, folder, epochs, validate=False, resume=None, fail_at=None, callbacks=(), **options):
    import lightning

    from qk.integrations.lightning import QATCallback

    class Task(lightning.LightningModule):
        def training_step(self, x):
            if quantizer.step_count == fail_at:
                raise KeyError("the data is broken")
            seen.append((quantizer.step_count, *flags(quantizer)["activations"], self.model[1].training))
            return self.model(x).square().mean()

        def validation_step(self, x):
            self.model(x * 100)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    task, seen = Task(), []
    quantizer, task.model = prepare(cnn(), mode, CONFIG, DATA[0])
    task.model[1].eval()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[QATCallback(quantizer), *callbacks],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    loader = torch.utils.data.DataLoader(DATA, batch_size=None)
    try:
        trainer.fit(task, loader, loader if validate else None, ckpt_path=resume)
    finally:
        assert flags(quantizer) == RESTING
    return snapshot(task.model), seen, trainer.checkpoint_callback.best_model_path


@both_modes
def test_lightning_follows_the_schedule_validates_and_resumes(mode, tmp_path):
    unbroken, seen, _ = fit(mode, tmp_path / "a", 2)
    assert seen == [(step, (step < 5, step >= 2), False) for step in range(8)]
    *_, saved = fit(mode, tmp_path / "b", 1, validate=True)
    resumed, rest, _ = fit(mode, tmp_path / "c", 2, validate=True, resume=saved)
    assert rest == seen[4:]
    assert_same(resumed, unbroken)


def test_lightning_counts_the_optimizers_steps(tmp_path):
    assert [step for step, *_ in fit("eager", tmp_path, 1, accumulate_grad_batches=2)[1]] == [0, 0, 1, 1]


def test_lightning_leaves_the_context_on_an_exception(tmp_path):
    with pytest.raises(KeyError, match="the data is broken"):
        fit("eager", tmp_path, 1, fail_at=1)


def test_lightnings_average_leaves_the_model_at_rest_and_may_not_cover_buffers(tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging

    state, *_ = fit("eager", tmp_path, 1, validate=True, callbacks=[EMAWeightAveraging(use_buffers=False)])
    assert (state["qk_step"], state["qk_context"]) == (4, 0)
    with pytest.raises(ValueError, match="give EMAWeightAveraging use_buffers=False"):
        fit("eager", tmp_path, 1, callbacks=[EMAWeightAveraging()])


def make_trainer(folder, evaluate=False):
    import transformers

    from qk.integrations.transformers import QATCallback

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 6))]
    quantizer = Quantizer(model, QuantizerConfig(CONFIG, execution_mode="eager").only_for(nn.Linear))
    prepared = quantizer.prepare(data[0]["input_ids"][None])
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        save_steps=3,
        eval_strategy="steps" if evaluate else "no",
        eval_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [QATCallback(quantizer)]
    return quantizer, transformers.Trainer(prepared, arguments, None, data, data[:4], callbacks=callbacks)


def test_transformers_follows_the_schedule_evaluates_and_resumes(tmp_path):
    quantizer, unbroken = make_trainer(tmp_path / "a")
    seen = []
    unbroken.model.register_forward_pre_hook(lambda *_: seen.append(*flags(quantizer)["activations"]))
    unbroken.train()
    assert seen == [(step < 5, step >= 2) for step in range(6) for _ in range(2)]
    assert (quantizer.step_count, flags(quantizer)) == (6, RESTING)

    _, resumed = make_trainer(tmp_path / "b", evaluate=True)
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    assert_same(snapshot(resumed.model), snapshot(unbroken.model))


def test_a_trainer_of_another_model_is_refused(tmp_path):
    from qk.integrations.transformers import QATCallback

    _, trainer = make_trainer(tmp_path)
    trainer.add_callback(QATCallback(prepare(cnn(), example=DATA[0])[0]))
    with pytest.raises(ValueError, match="must be, or hold, the one that prepare"):
        trainer.train()
