"""A tiny data set in Fashion-MNIST's files, for the examples."""

import gzip
import struct

import torch


def write_idx(path, values):
    header = struct.pack(f">4B{values.dim()}i", 0, 0, 8, values.dim(), *values.shape)
    path.write_bytes(gzip.compress(header + bytes(values.flatten().tolist())))


def write_stripes(folder):
    for name, count in (("train", 256), ("t10k", 40)):
        labels, stripes = torch.arange(count) % 2, (torch.arange(12) // 2 % 2).expand(12, 12) * 200
        images = torch.stack([stripes, stripes.T])[labels] + torch.randint(50, (count, 12, 12))
        write_idx(folder / f"{name}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{name}-labels-idx1-ubyte.gz", labels)
