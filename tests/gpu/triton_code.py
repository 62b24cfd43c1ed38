"""Compiles the Triton back end's launches for an H100, with no GPU or driver, and reads the code.

Triton's own JIT specializes and compiles each launch, and stops just before it would start it.
"""

import json
import re
import subprocess
import tempfile

import pytest
import torch
import triton
from qk.triton_kernels import run

from absent_gpu import h100
from qk._ops.backends.kernels import kernels

OPS = kernels(run)
_CACHE = tempfile.TemporaryDirectory()


def compiled(function, *args, **kwargs):
    """Calls a function, and gives the compiled kernels that it would have launched."""
    launches, jit = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        launches.append(jit(kernel, *args, warmup=True, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", _CACHE.name)
        patch.setattr(triton.runtime.driver, "_active", h100())
        patch.setattr(triton.JITFunction, "run", compile_only)
        function(*args, **kwargs)
    assert launches
    return launches


def cuobjdump(kernel, option):
    (cubin,) = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def slow_signs(kernel):
    code = cuobjdump(kernel, "-sass")
    (stack,) = re.findall(r"STACK:(\d+)", cuobjdump(kernel, "-res-usage"))
    signs = {
        "no 128-bit load": not re.search(r"\bLDG\.E\S*\.128", code),
        "no 128-bit store": not re.search(r"\bSTG\.E\S*\.128", code),
        "spills": int(stack) > 0 or re.search(r"\b(LDL|STL)\b", code),
        "integer division": re.search(r"\b(div|rem)\.[su]\d", kernel.asm["ptx"]),
    }
    return {sign for sign, found in signs.items() if found}


INEXACT = {
    "approximation": r"\.approx\b|\bdiv\.full\b",
    "flush to zero": r"\.ftz\b",
    "fused multiply-add": r"\b(fma|mad)(\.\w+)*\.b?f\d",
    "atomic": r"\b(atom|red)\.",
    "a shift that ptxas miscompiles": r"\bshl\.b64\b.*, 31;",
}


def sums_scattered_lanes(kernel):
    """Triton 3.6 takes the lanes of a reduction to be evenly spaced, which a reshape can make untrue."""
    code = kernel.asm["ttgir"]
    lanes = dict(re.findall(r"^(#linear\d*) = .* lane = (.*), warp", code, re.MULTILINE))
    for axis, layout in re.findall(
        r'"tt.reduce".*?axis = (\d).*?\}\) : \(tensor<\w+, (#\w+)', code, re.DOTALL
    ):
        moves = "".join(str(int(base[int(axis)] > 0)) for base in json.loads(lanes.get(layout, "[]")))
        if "0" in moves.strip("0"):
            return True
    return False


def inexact_signs(kernel):
    code = re.sub(r"//.*|\.file.*", "", kernel.asm["ptx"])
    signs = {sign for sign, pattern in INEXACT.items() if re.search(pattern, code)}
    signs |= {"scattered lanes"} if sums_scattered_lanes(kernel) else set()
    # ptxas fuses too, unless it is told not to.
    return signs | ({"fusion allowed"} if kernel.metadata.enable_fp_fusion else set())


def on_device(shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def number(value):
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
