"""Small networks and configs, and a training step with and without saved codes."""

import torch
from graph_support import trained
from quantizer_support import prepare
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from networks import BasicBlock, InvertedResidual, conv_unit
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from qk.quantization.spec import PerBlockGranularity, PerTokenGranularity
from support import assert_same_bits

PER_TENSOR_WEIGHTS = ModuleQuantizerConfig(op_state_spec={"weight": QuantizationSpec()})
INT4_AND_TOKENS = ModuleQuantizerConfig(
    op_state_spec={"weight": QuantizationSpec(dtype="int4", granularity=PerBlockGranularity(block_size=32))},
    op_input_spec={"*": QuantizationSpec(granularity=PerTokenGranularity())},
    op_output_spec=None,
)
INPUTS_ONLY = ModuleQuantizerConfig(op_output_spec=None)


class Attention(nn.Module):
    """Three layers read one tensor, and so does the shortcut."""

    def __init__(self, width=64):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        return torch.addcmul(self.q(x), self.k(x).sin(), self.v(x).cos()).lerp(x, 0.5)


def saved_by(function):
    """What hooks around the call are given to keep."""
    saved = {}
    with saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        function()
    return list(saved.values())


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = conv_unit(8, 4), conv_unit(8, 4, 3)

    def forward(self, x):
        return torch.cat([self.left(x), self.right(x)], 1)


def network():
    """With ReLU, ReLU6, shortcuts, a max-pool, a concatenation and a sigmoid's fixed grid."""
    torch.manual_seed(0)
    body = conv_unit(3, 8, 3), nn.MaxPool2d(2), BasicBlock(8, 8), Fork(), InvertedResidual(8, 8, 1, 2)
    model = nn.Sequential(*body, nn.Conv2d(8, 2, 1), nn.Sigmoid(), nn.Flatten(), nn.Linear(32, 5))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            trained(module)
    return model


def images(number=0):
    generator = torch.Generator(torch.get_default_device()).manual_seed(number)
    return torch.randn(4, 3, 8, 8, generator=generator) * (1 + number)


def once(model, x):
    return model(x).float().square().sum()


def results_of(prepared, run, x):
    x = x.detach().clone().requires_grad_()
    (loss := run(prepared, x)).backward()
    gradients = [p.grad for p in prepared.parameters() if p.requires_grad]
    return [loss, x.grad, *gradients, *prepared.buffers()]


def assert_same_either_way(mode, run=once, config=None, make=network, x=None, before=None, **options):
    x, results = images() if x is None else x, []
    for save_codes in (True, False):
        quantizer, prepared = prepare(make().to(x.dtype), mode, config, x, save_codes=save_codes, **options)
        with quantizer.training_mode():
            if before:
                before(quantizer, prepared)
            results.append(results_of(prepared, run, x))
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)
    return results[0]


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))
