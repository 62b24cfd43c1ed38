"""From a prepared model to the one that is deployed. docs/reference/deploy.md is the reference.

`lower` turns a prepared graph into a list of integer ops, and a `Runtime` says how a device computes each.
`simulate`, the Quantizer's `compare` and the exporters all read that list.
"""

from qk.deploy.grid import Grid
from qk.deploy.layers import FloatLayer, IntegerLayer, StoredWeight
from qk.deploy.lowering import lower
from qk.deploy.ops import (
    Add,
    Constant,
    DequantizeActivation,
    Mul,
    QuantizeActivation,
    Rescale,
    Softmax,
    Sub,
    Table,
)
from qk.deploy.packed import PackedGrid
from qk.deploy.pooling import AveragePool, Mean, Resize, Selection
from qk.deploy.program import Instruction, IntegerProgram, Reference
from qk.deploy.report import Comparison
from qk.deploy.runtimes import RUNTIMES, Runtime
from qk.deploy.sensitivity import Sensitivity
from qk.deploy.simulator import simulate

__all__ = [
    "RUNTIMES",
    "Add",
    "AveragePool",
    "Comparison",
    "Constant",
    "DequantizeActivation",
    "FloatLayer",
    "Grid",
    "Instruction",
    "IntegerLayer",
    "IntegerProgram",
    "Mean",
    "Mul",
    "PackedGrid",
    "QuantizeActivation",
    "Reference",
    "Rescale",
    "Resize",
    "Runtime",
    "Selection",
    "Sensitivity",
    "Softmax",
    "StoredWeight",
    "Sub",
    "Table",
    "lower",
    "simulate",
]
