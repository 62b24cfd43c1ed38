"""Graph mode: our own pass over the graph that torch.export captures, and our own module built from it."""

from qk.quantization._graph.placement import place

__all__ = ["place"]
