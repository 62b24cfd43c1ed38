"""What the compiler made of the CPU loops, where that cannot be told from their results."""

import platform
import re
import subprocess

import pytest

from qk import _C

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86 code"),
]


@pytest.fixture(scope="module")
def loops():
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _C.__file__]
    functions = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split("\n\n")
    is_loop = re.compile(r"\w+ <.*::avx\d+::.*(::loop<|::include_cells\()(?!.*\.cold)").match
    return [code for code in functions if is_loop(code)]


def test_no_vector_goes_through_the_stack_in_halves(loops):
    """A load of the whole register would have to wait for both stores."""
    stores_half = re.compile(r"vmovdq[au]\s+%xmm\d+,\S*\(%r[sb]p\)").findall
    assert [code.partition("\n")[0] for code in loops if len(stores_half(code)) >= 8] == []


def test_every_vector_loop_prefetches(loops):
    assert len(loops) > 100
    assert [code.partition("\n")[0] for code in loops if "prefetch" not in code] == []
