"""Adding to the patterns that graph mode quantizes. docs/graph-mode.md is the reference."""

from qk.quantization._graph.annotation import (
    annotate_inputs,
    annotate_output,
    is_any_annotated,
    mark_nodes_as_annotated,
)
from qk.quantization._graph.patterns import (
    AnnotationPatternRegistry,
    BaseAnnotationPattern,
    NAryActPattern,
    OpsListPattern,
    get_all_patterns_from_base_ops,
)

__all__ = [
    "AnnotationPatternRegistry",
    "BaseAnnotationPattern",
    "NAryActPattern",
    "OpsListPattern",
    "annotate_inputs",
    "annotate_output",
    "get_all_patterns_from_base_ops",
    "is_any_annotated",
    "mark_nodes_as_annotated",
]
