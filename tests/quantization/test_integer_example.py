"""examples/fashion_mnist.py, on a folder of stripes."""

import gzip
import runpy
import struct
from pathlib import Path

import pytest
import torch

main = runpy.run_path(str(Path(__file__).parents[2] / "examples/fashion_mnist.py"))["main"]


def write_idx(path, values):
    header = struct.pack(f">4B{values.dim()}i", 0, 0, 8, values.dim(), *values.shape)
    path.write_bytes(gzip.compress(header + bytes(values.flatten().tolist())))


@pytest.mark.integration
def test_a_whole_run(tmp_path, capsys):
    for name, count in (("train", 256), ("t10k", 40)):
        labels, stripes = torch.arange(count) % 2, (torch.arange(12) // 2 % 2).expand(12, 12) * 200
        images = torch.stack([stripes, stripes.T])[labels] + torch.randint(50, (count, 12, 12))
        write_idx(tmp_path / f"{name}-images-idx3-ubyte.gz", images)
        write_idx(tmp_path / f"{name}-labels-idx1-ubyte.gz", labels)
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
