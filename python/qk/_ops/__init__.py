"""The Python half of `torch.ops.qk`. Importing it registers every op's fake, gradient and Python kernels."""

from qk._ops import autograd, backends, fakes  # noqa: F401
