"""The examples that need a runtime, on data that the tests make."""

import re
import runpy
from pathlib import Path

from language_models import tiny
from stripes import write_stripes

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_microcontroller(tmp_path, capfd, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    write_stripes(tmp_path)
    main = runpy.run_path(str(EXAMPLES / "microcontroller.py"))["main"]
    main([str(tmp_path), "--epochs", "15", "--output", str(tmp_path / "model.tflite")])
    printed, allocations = capfd.readouterr()
    assert "Micro's accuracy: 100.00%" in printed and "scores that differ: 0 of 400" in printed
    assert "Arena allocation total" in allocations


def test_the_language_model(tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for part in (tiny(), PreTrainedTokenizerFast(tokenizer_object=words)):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(f"w{n % 9}" for n in range(400)))
    main = runpy.run_path(str(EXAMPLES / "language_model.py"))["main"]
    main(
        f"{tmp_path}/text --model {tmp_path}/model --output {tmp_path}/packed --steps 20 --length 16".split()
    )
    before, _, _, trained, loaded = re.findall(r"perplexity, .*: (.*)", capsys.readouterr().out)
    assert float(before) > float(trained) == float(loaded)
