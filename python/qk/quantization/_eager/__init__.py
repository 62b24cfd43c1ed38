"""Eager mode: no graph is captured, and ops are quantized as the model's own code calls them.

`survey` runs the example and `planner` gives each op that it meets its quantizers. From then on,
`interception` hands each module's ops to its `scope`, which applies them.
"""

from qk.quantization._eager.placement import is_prepared, place
from qk.quantization._eager.storage import finalize

__all__ = ["finalize", "is_prepared", "place"]
