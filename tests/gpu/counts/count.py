"""Counts the instructions that common calls issue on an H100, by running the sm_90 machine code on the CPU.

These are counts, not timings. It exits with 1 if a call is over its budget, or differs from the reference.

usage: count.py [A REGULAR EXPRESSION FOR PART OF A CALL'S NAME]
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

import machine
import qk
from calls import BUDGET, CALLS, CEILINGS
from cuda_library import dump, kernels

ROOT = Path(__file__).parents[3]
Callback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_size_t
)


def build_backend(library):
    sources = ["core/*.cpp", "plan/*.cpp", "cuda/*.cu", "torch/ops.cpp", "torch/tensor.cpp"]
    installed = Path(torch.__file__).parent
    subprocess.run(
        [
            *("c++", "-std=c++20", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library),
            *(
                f"-I{folder}"
                for folder in (ROOT / "csrc", ROOT / "tests/native/cuda_shim", installed / "include")
            ),
            *(
                "-DTORCH_TARGET_VERSION=0x020b000000000000",
                "-x",
                "c++",
                Path(__file__).with_name("backend.cpp"),
            ),
            *(path for pattern in sources for path in (ROOT / "csrc").glob(pattern)),
            *(f"-L{installed / 'lib'}", "-ltorch_cpu"),
        ],
        check=True,
    )


class Counter:
    """Once it is made, the native back end runs CPU tensors through the GPU's machine code."""

    def __init__(self, library):
        self.on_launch = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch")
        symbols = subprocess.check_output(["nm", "-C", "--defined-only", library], text=True).splitlines()
        offsets = {line.split(" ", 2)[2]: int(line.split()[0], 16) for line in symbols}
        base = ctypes.addressof(self.on_launch) - offsets["on_launch"]
        self.names = {base + offset: name for name, offset in offsets.items()}
        listings = dict(kernels(dump("-sass", "-arch", "sm_90"), "Function : "))
        self.code = cache(lambda name: machine.parse(listings[name]))

    def count(self, call):
        """The call's results, and the instructions that it took."""
        counts, errors = [], []

        @Callback
        def launch(kernel, blocks, threads, arguments, size):
            try:
                code = self.code(self.names[kernel])
                counts.append(machine.run(code, blocks, threads, ctypes.string_at(arguments, size)))
            except Exception as error:  # it cannot pass through the C++ that called this
                errors.append(error)

        self.on_launch.value = ctypes.cast(launch, ctypes.c_void_p).value
        results = call()
        if errors:
            raise errors[0]
        return results, sum(counts)


def agree(actual, expected):
    """LSQ's sums, which are the float64 results, are added in another order."""
    if actual.dtype == torch.float64:
        return torch.allclose(actual, expected, rtol=1e-4, atol=1e-3)
    return torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8))


def main(wanted=""):
    with tempfile.TemporaryDirectory() as folder:
        build_backend(f"{folder}/backend.so")
        counter = Counter(f"{folder}/backend.so")

    failed = False
    print("| Call | Instructions an element | Instructions a byte |\n|---|---|---|")
    for name, make in CALLS.items():
        if not re.search(wanted, name):
            continue
        torch.manual_seed(0)
        call, elements, size = make()
        with qk.use_backend("reference"):
            expected = call()
        qk._C.allow_shortcuts(False)  # they would run the CPU's kernels
        results, count = counter.count(call)
        verdict = "" if count <= CEILINGS.get(name, BUDGET) * elements * size else " OVER THE BUDGET"
        verdict += "" if all(map(agree, results, expected)) else " WRONG RESULT"
        print(f"| {name} | {count / elements:.0f} | {count / elements / size:.1f} |{verdict}", flush=True)
        failed |= bool(verdict)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
