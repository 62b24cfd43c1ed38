"""The built CUDA library: that it loads, and what nvcc made of it. Needs no GPU."""

import os
import re

import pytest
import torch

from cuda_library import dump, kernels
from qk import _C
from qk._ops import backends, native

FAKE_QUANT = "FakeQuant<qk::Integers<float> >"
HOT = [
    FAKE_QUANT,
    "Quant<qk::Integers<float>, false>",
    "Dequant<qk::Integers<float>, int>",
    "Requant<qk::FloatRatio<float>, false>",
    "Requant<qk::FixedPoint32, false>",
    "StraightThrough<int>",
    "sum_chunks<float, 4, true>",
    "sum_chunks<qk::BFloat16, 8, true>",
    "FakeQuantWithCodes<qk::Integers<float> >",
    "FoldedFakeQuant<qk::Integers<float> >",
    "Decode<qk::Integers<float> >",
    "fused_rows<float, true,",
    "fused_rows<qk::BFloat16, true,",
    "fused_rows<qk::Float16, true,",
    "fused_blocks<qk::cuda::Strips,",
]
NARROW = ["fused_blocks<qk::cuda::RaggedStrips,", "fold_gradients("]
READ_ONLY = ["range_chunks<float, 4,", "range_chunks<qk::BFloat16, 8,", "range_chunks<qk::Float16, 8,"]


def hot(all_kernels, formula):
    found = [
        (name, code) for name, code in all_kernels if f"::{formula}" in name and "map_elements" not in name
    ]
    assert found, f"no kernel for {formula}"
    return found


def test_the_library_loads_and_registers_every_op():
    assert native.CUDA_MISSING is None
    for op in backends._KERNELS["reference"]:
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"qk::{op}", "CUDA")


def test_the_architectures():
    asked = os.environ.get("TORCH_CUDA_ARCH_LIST", "7.5 8.0 9.0+PTX 10.0 12.0").replace(".", "").split()
    assert set(re.findall(r"sm_(\d+)", dump("-lelf"))) == {each.removesuffix("+PTX") for each in asked}
    assert set(re.findall(r"sm_(\d+)", dump("-lptx"))) == {"90"}
    assert _C.CUDA_ARCHITECTURES.split() == ["90" if each == "90+PTX" else f"{each}-real" for each in asked]


@pytest.mark.parametrize("formula", HOT + READ_ONLY)
def test_hot_kernels_move_16_bytes_at_a_time(formula):
    for name, code in hot(kernels(dump("-sass"), "Function : "), formula):
        assert len(re.findall(r"LDG\.E\.128", code)) >= (2 if "sum_chunks" in formula else 4)
        assert "STG.E.128" in code or formula in READ_ONLY or "BlockQuant" in name


@pytest.mark.parametrize("formula", HOT + READ_ONLY + NARROW)
def test_hot_kernels_do_not_spill(formula):
    for _, usage in hot(kernels(dump("-res-usage"), "Function "), formula):
        assert " STACK:0 " in usage


def test_four_blocks_of_fake_quant_fit_on_a_multiprocessor():
    for _, usage in hot(kernels(dump("-res-usage"), "Function "), FAKE_QUANT):
        assert int(re.search(r"REG:(\d+)", usage)[1]) <= 64


def test_the_observers_divide_exactly():
    code = dump("-ptx")
    # A definition runs from its name to the first brace that starts a line.
    for name in ("fused_rows<float, true,", "range_groups"):
        bodies = re.findall(rf"^\S*\s?\.(?:entry|func) .*{name}.*\n(?:[^}};].*\n|\n)*}}", code, re.MULTILINE)
        assert bodies
        assert all(body.count("div.rn.f32") >= 3 for body in bodies)


def test_the_arithmetic_is_exact():
    instructions = set(re.findall(r"\b[a-z]\w*(?:\.\w+)+", dump("-ptx")))
    assert {"div.rn.f32", "mul.rn.f32", "add.rn.f32"} <= instructions
    # A product or sum that names no rounding may still be fused by the assembler.
    inexact = r"approx|\.ftz|div\.full|^(fma|mad)\..*f\d\d$|^(mul|add|sub)\.f\d\d$"
    assert not [name for name in instructions if re.search(inexact, name)]


def test_no_kernel_uses_atomics():
    assert not re.findall(r"\b(?:atom|red)\.", dump("-ptx"))


def test_no_kernel_divides_integers():
    assert not re.findall(r"\b(?:div|rem)\.[su]\d\d", dump("-ptx"))
