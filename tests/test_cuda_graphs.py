"""What keeps a CUDA graph from replaying old values, with meta tensors standing in for a GPU's.

tests/gpu/test_device.py checks the same on a real one.
"""

import importlib

import pytest
import torch

import qk
from qk._ops import arguments

FLOATS, SUMS = torch.empty(9, device="meta"), torch.empty(9, dtype=torch.int32, device="meta")
CALLS = {
    "quant": lambda s, z: qk.quant(FLOATS, s, z),
    "dequant": lambda s, z: qk.dequant(SUMS, s, z),
    "fake_quant": lambda s, z: qk.fake_quant(FLOATS, s, z),
    "requant": lambda s, z: qk.requant(SUMS, s, z, s, z, bias=z),
    "requant_fixed": lambda s, z: qk.requant_fixed(SUMS, z, z, z, z, bias=z),
}
kernels = importlib.import_module("qk._ops.backends.kernels")  # the package has a function of that name
IDLE = kernels.kernels(lambda call, outputs: None)


def devices_seen_by_the_op(call, *parameters):
    seen = set()

    def backend(module, inputs):
        (node,) = (node for node in module.graph.nodes if getattr(node.target, "namespace", "") == "qk")
        values = [each.meta["example_value"] for each in node.all_input_nodes]
        seen.update(value.device.type for value in values)
        return module

    torch.compiler.reset()
    torch.compile(call, backend=backend, fullgraph=True)(*parameters)
    return seen


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize(
    "parameters", [(0.3, 2), (torch.tensor(0.3), torch.tensor(2).int())], ids=["numbers", "cpu"]
)
def test_compiled_code_has_every_parameter_on_the_inputs_device(op, parameters):
    assert devices_seen_by_the_op(CALLS[op], *parameters) == {"meta"}


def test_an_eager_call_leaves_numbers_on_the_cpu_unless_it_is_captured(monkeypatch):
    assert arguments.as_scale("quant", "scale", 0.3, FLOATS).is_cpu
    monkeypatch.setattr(arguments, "is_being_captured", lambda x: True)
    assert arguments.as_scale("quant", "scale", 0.3, FLOATS).is_meta


@pytest.mark.filterwarnings("error")
def test_capturing_a_cpu_parameter_warns(monkeypatch):
    scale = torch.tensor(0.3)
    IDLE["quant"](FLOATS, scale)
    monkeypatch.setattr(kernels, "is_being_captured", lambda x: True)
    IDLE["quant"](FLOATS, scale.to("meta"))
    with pytest.warns(UserWarning, match="qk.quant: scale is on the CPU, so the CUDA graph will replay"):
        IDLE["quant"](FLOATS, scale)


def test_capturing_a_check_for_overflow_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "is_being_captured", lambda x: True)
    with pytest.raises(RuntimeError, match=r"qk\.requant: overflow='raise' waits for the GPU"):
        IDLE["requant.scalar"](SUMS, 1.0, 0, 1.0, 0, clamp=False, overflow="raise")
