"""One observed step on a module's state, which the drop-in modules and the Quantizer's share."""

from qk._training.module import FakeQuantModule
from qk._training.saving import save_codes
from qk._training.stages import FixedRule, Rule, Stages
from qk._training.state import unobserved_range
from qk._training.step import State, Step, fake_quant, observe, qparams_of
from qk._training.sync import sync_ranges

__all__ = [
    "FakeQuantModule",
    "FixedRule",
    "Rule",
    "Stages",
    "State",
    "Step",
    "fake_quant",
    "observe",
    "qparams_of",
    "save_codes",
    "sync_ranges",
    "unobserved_range",
]
