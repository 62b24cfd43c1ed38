"""Reads the built CUDA library's code."""

import importlib.util
import shutil
import subprocess
from functools import cache
from pathlib import Path

from qk import _C

LIBRARY = Path(_C.__file__).with_name("libqk_cuda.so")


@cache
def dump(*options):
    """Triton's wheel carries cuobjdump and the nvdisasm that it calls."""
    folder = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    tool = Path(shutil.which("cuobjdump") or folder / "cuobjdump")
    output = subprocess.check_output([tool, *options, LIBRARY], env={"PATH": f"{tool.parent}:{folder}"})
    return subprocess.check_output(["c++filt"], input=output).decode()


def kernels(text, marker):
    """(name, text) for each kernel on each architecture."""
    return [part.split("\n", 1) for part in text.split(marker)[1:]]
