"""The prepared model's submodules: the user's names and tensors, without the user's code."""

from __future__ import annotations

from torch import Tensor, nn

from qk._capture.module import Scope, SequenceScope

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def is_plain_norm(module: nn.Module) -> bool:
    """Whether it is a batch norm with torch's own forward."""
    forward = getattr(module.forward, "__func__", None)
    return forward in (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward) and not module._modules


def is_torch_leaf(module: nn.Module) -> bool:
    """Whether it is one of torch's layers, such as a Conv2d or a Dropout."""
    composite = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict | nn.RNNBase)
    return type(module).__module__.startswith("torch.nn.") and not module._modules and not composite


def mirror(model: nn.Module, root: nn.Module) -> None:
    """Gives `root` the model's parameters and buffers, themselves and not copies, under the same names."""
    mirrors: dict[nn.Module, nn.Module] = {model: root}

    def fill(source: nn.Module, target: nn.Module) -> None:
        target.training = source.training
        target._parameters.update(source._parameters)
        target._buffers.update(source._buffers)
        target._non_persistent_buffers_set.update(source._non_persistent_buffers_set)
        for name, child in source._modules.items():
            if child is not None:
                if child not in mirrors:
                    mirrors[child] = _stand_in(child)
                    fill(child, mirrors[child])
                target._modules[name] = mirrors[child]

    fill(model, root)


def _stand_in(module: nn.Module) -> nn.Module:
    """Torch's layers keep their class, so that `isinstance` finds them. Their hooks are in the graph."""
    if not (is_torch_leaf(module) or is_plain_norm(module)):
        return SequenceScope() if isinstance(module, nn.Sequential | nn.ModuleList) else Scope()
    layer = type(module).__new__(type(module))
    nn.Module.__init__(layer)
    for name, value in vars(module).items():
        if name not in _MODULE_INTERNALS and not isinstance(value, Tensor):
            vars(layer)[name] = value
    return layer
