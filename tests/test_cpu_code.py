"""What the compiler made of the CPU loops, where that cannot be told from their results."""

import platform
import re
import subprocess

import pytest

from qk import _C


@pytest.mark.integration
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code")
def test_every_vector_loop_prefetches():
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _C.__file__]
    functions = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("\n\n")
    is_loop = re.compile(r"\w+ <.*::avx\d+::.*(::loop<|::include_cells\()(?!.*\.cold)").match
    loops = [code for code in functions if is_loop(code)]
    assert len(loops) > 100
    assert [code.partition("\n")[0] for code in loops if "prefetch" not in code] == []
