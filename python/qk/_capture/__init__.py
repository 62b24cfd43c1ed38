"""From torch.export to a module that trains: in both modes, on any device, with the user's own tensors.

`CapturedModel` is the way in. Nothing here knows of quantization.
"""

from qk._capture.captured import CapturedModel, GraphCopy
from qk._capture.module import TrainableGraph

__all__ = ["CapturedModel", "GraphCopy", "TrainableGraph"]
