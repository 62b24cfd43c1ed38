"""examples/fashion_mnist.py, on a folder of stripes."""

import gzip
import runpy
from pathlib import Path

import pytest

from stripes import write_stripes

main = runpy.run_path(str(Path(__file__).parents[2] / "examples/fashion_mnist.py"))["main"]


@pytest.mark.integration
def test_a_whole_run(tmp_path, capsys):
    write_stripes(tmp_path)
    main([str(tmp_path), "--epochs", "15", "--qat-epochs", "2"])

    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split() == ["float", "100.00%"]
    for line, name in zip(
        lines[4:8], ["W8A8 post-training", "W8A8 QAT", "W4A8 post-training", "W4A8 QAT"], strict=True
    ):
        assert line.split() == [*name.split(), "100.00%", "100.00%", "0", "0"]


@pytest.mark.parametrize(
    "content",
    [None, b"not gzip", gzip.compress(b"\0\0\x08\x01\0\0\0\x09abc")],
    ids=lambda content: f"{len(content or b'')} bytes",
)
def test_a_missing_or_broken_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(SystemExit, match=r"cannot read .*train-images"):
        main([str(tmp_path)])
