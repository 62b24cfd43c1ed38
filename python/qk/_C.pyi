from collections.abc import Callable, Sequence
from typing import Any

COMPILER: str
CUDA_VERSION: str  # of the toolkit that built libqk_cuda.so; empty if there is none
CUDA_ARCHITECTURES: str  # as CMake spells them: "80-real 90" is sm_80, sm_90, and sm_90's PTX
WHY_NO_CUDA: str
ELEMENT_TYPES: list[tuple[str, int, int, int, str]]  # name, bits, lowest, highest, storage
FLOAT_TYPES: list[tuple[str, int, int, float, str]]  # name, bits, mantissa bits, top, storage
FORMATS: list[str]
ROUNDINGS: list[str]
# For each op: its planner, its arguments with their defaults, and whether it has a twin that fills `out`.
# The planner takes the arguments by name, with a View for a tensor and a name for a dtype.
OPS: dict[str, tuple[Callable[[dict[str, Any]], Job], dict[str, Any], bool]]

def isas() -> dict[str, str]:
    """Each ISA, best first, with the reason that it cannot run here, or an empty string."""

def active_isa() -> str: ...
def choose_isa(name: str, /) -> None: ...
def allow_huge_pages(allowed: bool, /) -> None: ...
def quantize_multiplier(ratio: float, /) -> tuple[int, int]: ...
def parse_format(name: str, caller: str, /) -> dict[str, str]: ...
def parse_affine_format(name: str, /) -> dict[str, Any]: ...

class View:
    def __init__(
        self, data: int, dtype: str, device: str, index: int, sizes: Sequence[int], strides: Sequence[int], /
    ) -> None: ...

class Job:
    """See csrc/core/job.h."""

    kernel: str
    size: int
    dtype: str
    rounding: str
    arithmetic: str
    overflow: str  # "wrap", "raise", or "none" when clamping
    update: str
    quant_min: int
    quant_max: int
    rule_constants: tuple[float, float, int, int]  # a format's divisor, min_scale, carry and top_exponent
    constants: list[float | None]  # each parameter's one value, if the host has it
    loops: list[
        tuple[int, list[int], list[int]]
    ]  # outermost first: extent, each parameter's block and stride
    def layout(self, x: View, /) -> tuple[list[int], list[int], list[int]]:
        """The result's sizes and strides, and the strides that the inputs must have."""

    def expect_out(self, op: str, out: View, inputs: Sequence[View], /) -> None: ...
    def expect_no_overflow(self, x: View, mask: View, /) -> None: ...

def allow_shortcuts(allowed: bool, /) -> None: ...
def allow_gpu_shortcuts(launch: int, /) -> None: ...
def shortcut(
    op: str,
    fallback: Callable[..., Any],
    watchers: Callable[[], Any],
    mark_changed: Callable[..., Any],
    overwrites: bool,
    /,
) -> Callable[..., Any]: ...
