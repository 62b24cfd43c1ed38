"""Which line of the model's code is calling an op.

Counting a module's ops would not tell them apart: after a branch that the example did not take, or an op that
runs only in training, each would get its neighbour's quantizer.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable

import torch
import torch.utils.checkpoint

CHECKPOINTED = "a function given to checkpoint()"

_HERE = os.path.dirname(__file__)
_DISPATCH_FILES = (torch.overrides.__file__, torch._tensor.__file__)


def calling_line() -> str:
    """As "model.py:12", or `CHECKPOINTED` in code that the backward pass runs again outside its module."""
    if torch.compiler.is_dynamo_compiling():
        return _traced_line()  # type: ignore[no-any-return]
    frames = traceback.walk_stack(sys._getframe())
    return _first_in_model((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _traced_line() -> str:
    frames = reversed(torch._guards.TracingContext.extract_stack())
    return _first_in_model((frame.filename, frame.lineno, frame.name) for frame in frames)


def _first_in_model(frames: Iterable[tuple[str, int | None, str]]) -> str:
    found = ""
    for file, line, function in frames:
        if file.startswith(_HERE):
            if found:  # back at the start of the module's forward
                break
        elif file == torch.utils.checkpoint.__file__:
            return CHECKPOINTED
        elif not found and function != "__torch_function__" and file not in _DISPATCH_FILES:
            found = f"{os.path.basename(file)}:{line}"
    return found
