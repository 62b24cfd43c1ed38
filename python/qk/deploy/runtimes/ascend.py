"""Ascend's Fixpipe."""

import torch

from qk.deploy.runtimes.base import Runtime


class Ascend(Runtime):
    output_dtypes = (torch.int8, torch.uint8)
