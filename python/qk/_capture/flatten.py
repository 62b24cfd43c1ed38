"""From an exported program to one flat graph over the model's own attributes, tied to no device.

Each node's meta has "scopes" (the modules that it runs in, the outermost first), "module" (the innermost),
"calls" (each scope with a key for this call of it), "source" (where in the code), "contexts" (the no_grad and
autocast blocks around it), "constant" (it does not depend on the inputs) and, for a tensor, "shape" and
"dtype". "norm" names the module behind a batch norm, and "mutated" says that an op writes to its memory.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from qk._capture.aliasing import remove_in_place_ops
from qk._capture.aten import name_of
from qk._capture.errors import Uncapturable
from qk._capture.examples import fixed_sizes
from qk._capture.program import ANCHOR
from qk._capture.tree import is_plain_norm
from qk._paths import fetch
from qk._torch import HigherOrderOperator, pytree

aten = torch.ops.aten

# The ops that stand for a `with` block, and how many of their arguments are its settings.
_BLOCKS = {"wrap_with_set_grad_enabled": ("grad", 1), "wrap_with_autocast": ("autocast", 4)}


class Constants:
    """The tensors that are neither parameters nor buffers, named alike in every capture of one model."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[str, Tensor] = {}

    def name(self, tensor: Tensor, made_by_forward: bool) -> str:
        for name, known in self.tensors.items():
            alike = (known.dtype, known.device) == (tensor.dtype, tensor.device) and not known.is_meta
            if known is tensor or (made_by_forward and alike and torch.equal(known, tensor)):
                return name
        name = f"_qk_constant{len(self.tensors)}"
        self.tensors[name] = tensor
        return name


def main_device(model: nn.Module, inputs: Sequence[Any]) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers(), pytree.tree_leaves(inputs))
    return next((x.device for x in tensors if isinstance(x, Tensor)), torch.device("cpu"))


def flatten(exported: ExportedProgram, model: nn.Module, constants: Constants) -> fx.Graph:
    builder = _Builder(model, constants.device)
    inputs: list[fx.Node | None] = []
    numbers = itertools.count()
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT and isinstance(node.meta["val"], Tensor):
            inputs.append(builder.describe(builder.graph.placeholder(f"input_{next(numbers)}"), node))
        elif not node.users:
            inputs.append(None)
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            inputs.append(builder.describe(builder.graph.get_attr(str(spec.target)), node))
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            tensor: Any = exported.constants[str(spec.target)]
            name = constants.name(tensor, made_by_forward="lifted_tensor" in str(spec.target))
            inputs.append(builder.describe(builder.graph.get_attr(name), node))
        else:
            raise Uncapturable(f"its input {node.name} varies, and is not a tensor")
    outputs = builder.inline(exported.graph_module, inputs, ())
    builder.describe(builder.graph.output(tuple(outputs)), exported.graph.output_node())
    remove_in_place_ops(builder.graph)
    for node in builder.graph.find_nodes(op="call_function", target=aten.view.default):
        # Export drops a contiguous() that the example did not need, and a view of other inputs may need it.
        if not node.meta["mutated"]:
            node.target = aten.reshape.default
    return builder.graph


class _Builder:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.graph = fx.Graph()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._device = device
        self._device_node: fx.Node | None = None

    def inline(self, source: fx.GraphModule, inputs: Sequence[Any], contexts: tuple[Any, ...]) -> Any:
        """Appends the nodes of `source`, and gives its outputs."""
        values: dict[fx.Node, Any] = dict(zip(source.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in source.graph.nodes:
            if (
                node.op == "placeholder" or name_of(node) == "_assert_tensor_metadata"
            ):  # autocast would fail it
                continue
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = fetch(source, node.target)
            elif isinstance(node.target, HigherOrderOperator):
                values[node] = self._inline_block(node.target.name(), args, contexts)
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                values[node] = args[0][args[1]]
            else:
                values[node] = self._call(node, args, kwargs, contexts)

    def _inline_block(self, op: str, args: Sequence[Any], contexts: tuple[Any, ...]) -> Any:
        if op not in _BLOCKS:
            raise Uncapturable(f"no quantizer can be placed inside its {op}")
        kind, count = _BLOCKS[op]
        settings = list(args[:count])
        if kind == "autocast" and settings[0] == self._device.type:
            settings[0] = None  # wherever the model is
        return self.inline(args[count], args[count + 1 :], (*contexts, (kind, *settings)))

    def _call(self, node: fx.Node, args: Any, kwargs: Any, contexts: tuple[Any, ...]) -> fx.Node:
        if not node.meta.get("torch_fn", ("", ""))[1].endswith(".cpu"):
            args, kwargs = fx.node.map_aggregate((args, kwargs), self._follow_the_model)
        target = aten.clone.default if node.target is aten.lift_fresh_copy.default else node.target
        call = self.describe(self.graph.create_node(node.op, target, args, kwargs, node.name), node)
        call.meta["contexts"] = contexts
        owner = call.meta["module"]
        if name_of(call) == "batch_norm" and owner and is_plain_norm(self._modules[owner]):
            call.meta["norm"] = owner
        return call

    def _follow_the_model(self, value: Any) -> Any:
        if not isinstance(value, torch.device) or value != self._device:
            return value
        if self._device_node is None:
            self._device_node = self.describe(self.graph.get_attr(f"{ANCHOR}.device"), None)
        return self._device_node

    def describe(self, node: fx.Node, original: fx.Node | None) -> fx.Node:
        meta = {} if original is None else original.meta
        stack = meta.get("nn_module_stack", {})
        calls = [(path, call) for call, (path, _) in stack.items() if path and path in self._modules]
        paths = [path for path, _ in calls]
        node.meta.update(
            scopes=("", *paths),
            calls=(("", ""), *calls),
            module=paths[-1] if paths else "",
            source=meta.get("stack_trace"),
            contexts=(),
            constant=node.op != "placeholder" and all(x.meta["constant"] for x in node.all_input_nodes),
        )
        if isinstance(value := meta.get("val"), Tensor):
            node.meta.update(shape=fixed_sizes(value.shape), dtype=value.dtype)
        return node
