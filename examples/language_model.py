"""Fine-tunes a language model for 4-bit weights with transformers' Trainer, and loads the packed result.

    python examples/language_model.py /usr/share/debian-reference/debian-reference.en.txt.gz

That text is in Debian's debian-reference-en, under the GPL. Any UTF-8 text will do, gzipped or not. It needs
compressed-tensors and qk's transformers extra, and downloads the model unless --model names a folder.
"""

from __future__ import annotations

import argparse
import gzip
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from qk.integrations.transformers import QATCallback
from qk.quantization import Quantizer, QuantizerConfig

HELD_OUT = 20  # one passage in this many


def read_passages(path: Path, tokenizer: Any, length: int) -> Tensor:
    """A row of tokens for each. Runs of white space, which would be too easy to predict, become one space."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        tokens = torch.tensor(tokenizer(" ".join(file.read().split()), verbose=False).input_ids)
    if len(tokens) < HELD_OUT * length:
        raise ValueError(f"it has {len(tokens):,} tokens, but needs {HELD_OUT * length:,}")
    return tokens[: len(tokens) // length * length].view(-1, length)


@torch.no_grad()
def perplexity(model: Any, passages: Tensor) -> float:
    rows = passages.to(model.device).split(1)
    return math.exp(sum(float(model.eval()(row, labels=row).loss) for row in rows) / len(rows))


def fine_tune(model: Any, passages: Tensor, steps: int, *callbacks: Any) -> None:
    """Every call sees the same batches."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            warmup_steps=steps // 10,
            save_strategy="no",
            logging_strategy="no",
            dataloader_pin_memory=False,
        )
        rows = [{"input_ids": row, "labels": row} for row in passages]
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[*callbacks]).train()


def prepare(model: Any, format: str, passages: Tensor) -> Quantizer:
    quantizer = Quantizer(model, QuantizerConfig.presets.llm(format))
    quantizer.prepare({"input_ids": passages[:1].to(model.device)})
    return quantizer


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path, help="the file to train on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--format", default="int4_group", choices=["int4_group", "float8_row", "q4_0"])
    parser.add_argument("--steps", type=int, default=100, help="of two passages each (default: 100)")
    parser.add_argument("--length", type=int, default=256, help="a passage's tokens (default: 256)")
    parser.add_argument("--output", type=Path, default=Path("packed"), help="default: packed")
    options = parser.parse_args(arguments)
    if (
        options.steps < 1
        or options.length < 2
        or options.output.exists()
        or not options.output.parent.is_dir()
    ):
        parser.error("--steps and --length must be positive, and --output a new folder in one that exists")
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    try:
        passages = read_passages(options.text, tokenizer, options.length)
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot use {options.text}: {error}")
    held_out = torch.arange(len(passages)) % HELD_OUT == 0
    training, test = passages[~held_out], passages[held_out]

    def load(name: str | Path) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def report(what: str, model: Any) -> None:
        print(f"perplexity, {what}: {perplexity(model, test):.2f}", flush=True)

    report("as downloaded", model := load(options.model))
    fine_tune(model, training, options.steps)
    report("fine-tuned in float", model)
    prepare(model, options.format, training)
    report("and then rounded", model)

    quantizer = prepare(model := load(options.model), options.format, training)
    fine_tune(model, training, options.steps, QATCallback(quantizer))
    report("fine-tuned with QAT", model)
    quantizer.export_compressed_tensors(options.output)
    tokenizer.save_pretrained(options.output)
    report("loaded from the packed folder", load(options.output))
    packed = sum(file.stat().st_size for file in options.output.glob("*.safetensors"))
    print(f"weights: {packed / 1e6:.0f} MB packed, {4 * model.num_parameters() / 1e6:.0f} MB in float32")


if __name__ == "__main__":
    main()
