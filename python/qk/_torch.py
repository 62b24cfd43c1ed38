"""All that qk takes from torch's private API, and every look at Python's frames, closures and imports.

Nothing here is looked up until it is used, so a change in torch breaks one feature and not `import qk`.
tests/test_torch_private.py has a test for each name, and checks that no other file does the like. The one
exception is what nn.Module keeps for its subclasses, such as `_buffers` and `_load_from_state_dict`.
"""

from __future__ import annotations

import importlib.util
import inspect
import operator
import os
import pkgutil
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import BackwardCFunction, FunctionCtx

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Used as they are, as attributes of this module.
ALIASES = {
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "below_in_place": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "increment_version": "torch._C:_increment_version",
    "OpOverload": "torch._ops:OpOverload",
    "pop_saved_tensor_hooks": "torch._C._autograd:_pop_saved_tensors_default_hooks",
    "push_saved_tensor_hooks": "torch._C._autograd:_push_saved_tensors_default_hooks",
    "pytree": "torch.utils._pytree",
    "SympyPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "without_function_modes": "torch._C:DisableTorchFunction",
}


def __getattr__(name: str) -> Any:
    if name not in ALIASES:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, pkgutil.resolve_name(ALIASES[name]))
    except (ImportError, AttributeError) as error:
        raise ImportError(f"qk needs {ALIASES[name]}, which torch {torch.__version__} lacks") from error


# Ops.


def schema_of(op: Any) -> Any:
    return op._schema


def all_op_names() -> list[str]:
    """As "aten::add.Tensor"."""
    return torch._C._dispatch_get_all_op_names()


def direct_call(op: Any) -> Callable[..., Any]:
    """The op without its wrapper in Python."""
    return op._op  # type: ignore[no-any-return]


def watchers() -> list[tuple[Callable[[], object], object]]:
    """Tests for a mode, transform, tracer or profiler that must see each op, with their answers for none.

    They are all native, so that calling them is quick and gives torch.compile no frame to take.
    """
    return [
        (torch._C._is_torch_function_mode_enabled, False),
        (torch._C._len_torch_dispatch_stack, 0),
        (torch._C._are_functorch_transforms_active, False),
        (partial(getattr, forward_ad, "_current_level"), -1),
        (torch._C._is_tracing, False),
        (torch._C._autograd._profiler_enabled, False),
    ]


# Autograd.


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without the part that serves torch.func, which takes longer than a small kernel.

    It also spares each backward pass the search for `function.backward`, which must be a plain one.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(Function, function).apply  # type: ignore[misc, no-any-return]


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """By forward-mode differentiation, torch.func or torch.jit.trace."""
    transforms = torch._C._are_functorch_transforms_active()
    return transforms or forward_ad._current_level >= 0 or torch._C._is_tracing()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def function_behind(node: Any) -> type[Function] | None:
    """The custom Function that made a node of the autograd graph."""
    return node._forward_cls if isinstance(node, BackwardCFunction) else None  # type: ignore[attr-defined]


# The saved-tensor hook calls these two for every tensor, so they have no frame of their own.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")  # counts writes to it and its views


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The innermost pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def may_hook_saved_tensors() -> bool:
    """Whether the running code is eager, may have such hooks, and will not be repeated by a checkpoint."""
    traced = is_transformed() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    allowed: bool = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    return allowed and not (traced or may_be_checkpointed())


def onnx_opset() -> int:
    """That of the `torch.onnx.export` which is tracing. Only its frames can tell."""
    for frame in _callers():
        is_exporter = frame.f_globals.get("__name__", "").startswith("torch.onnx")
        if is_exporter and isinstance(opset := frame.f_locals.get("opset_version"), int):
            return opset
    raise RuntimeError("qk cannot find the opset of the ONNX export")


def has_hooks(*modules: nn.Module) -> bool:
    """Whether calling any of them would run more than its forward."""
    for each in modules:
        if each._forward_pre_hooks or each._forward_hooks or each._backward_pre_hooks or each._backward_hooks:
            return True
    return bool(nn.modules.module._has_any_global_hook())


def forward_hooks(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Its two tables of them, by their attributes' names."""
    return {"_forward_pre_hooks": module._forward_pre_hooks, "_forward_hooks": module._forward_hooks}


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


# Checkpoints. A non-reentrant region is a frame, held in the closures of the saved-tensor hooks that both
# passes install. A reentrant one is an autograd Function, whose context is on the Python stack in the first
# pass, and is the current node in the second. Other libraries' checkpoints are built in that second way.


def may_be_checkpointed() -> bool:
    """A quick test, with no false negatives. Every call of a module makes it, so most call no helper.

    A pack hook with the attribute `is_outside_checkpoints` spares it the search of those below.
    """
    top = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return (
        (top and not hasattr(top[0], "is_outside_checkpoints") and any(map(_is_checkpoints, _pack_hooks())))
        or torch._C._current_graph_task_id() != -1
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


class Regions(NamedTuple):
    """The checkpointed regions around the running code. Each is an object that can be given attributes."""

    first_passes: list[Any]  # those that will be recomputed
    repeated: Any  # the innermost one that is being recomputed, or else the autograd node that is running
    repetition: object  # tells one recomputation of it from the next
    certain: bool  # `repeated` is known to be a checkpoint


def checkpoint_regions() -> Regions:
    first_passes: list[Any] = list(_functions_in_forward())
    for pack in filter(_is_checkpoints, _pack_hooks()):
        cells = zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
        held = {name: cell.cell_contents for name, cell in cells}
        if "target_frame_ref" in held:
            return Regions(first_passes, held["target_frame_ref"](), weakref.ref(pack), certain=True)
        if "frame" not in held:
            raise RuntimeError(
                f"qk cannot follow non-reentrant checkpoints in torch {torch.__version__}, and would observe "
                "twice. Pass use_reentrant=True, or upgrade qk"
            )
        first_passes.append(held["frame"])
    node, backward_pass = torch._C._current_autograd_node(), torch._C._current_graph_task_id()
    return Regions(first_passes, node, backward_pass, certain=False)


def _is_checkpoints(pack: Any) -> bool:
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def _pack_hooks() -> list[Any]:
    """The innermost first. torch shows only the top pair, so the stack is taken apart and put back."""
    autograd, pairs = torch._C._autograd, []
    while (pair := autograd._top_saved_tensors_default_hooks(True)) is not None:
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        autograd._push_saved_tensors_default_hooks(*pair)
    return [inspect.unwrap(pack) for pack, _ in pairs]


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _functions_in_forward() -> Iterator[FunctionCtx]:
    """Without the one that compiled code runs in, which is no checkpoint."""
    for frame in () if torch._C._is_fwd_grad_enabled() else _callers():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, FunctionCtx) and type(context).__name__ != "CompiledFunctionBackward":
                yield context


# The compiler and the exporters.


def runs_for_real(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_for_real
def in_compiled_subgraph() -> bool:
    """Whether torch.compile is tracing the body of a checkpoint, or of another higher-order op."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return len(InstructionTranslator.current_tx().output.tracers) > 1


@runs_for_real
def compiler_may_repeat() -> bool:
    """Whether the code that torch.compile is tracing may run again in the backward pass."""
    from torch._functorch import config

    return in_compiled_subgraph() or config.activation_memory_budget < 1


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still inline it, which `torch.compiler.disable` would forbid."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_compiled(module: nn.Module) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule) or module._compiled_call_impl is not None


def in_cuda_graph_trees() -> bool:
    """Whether torch.compile's `reduce-overhead` mode is running this code."""
    return any(frame.f_code.co_filename.endswith("cudagraph_trees.py") for frame in _callers())


@contextmanager
def saved_by_compiler(inputs: bool = True) -> Iterator[None]:
    """Has the compiler keep, and not recompute, the ops recorded inside, and by default their inputs."""
    from torch.utils.checkpoint import CheckpointPolicy

    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    nodes = tracing.tracer.graph.nodes if tracing else ()
    before = len(nodes)
    yield
    for node in islice(reversed(nodes), len(nodes) - before):
        for source in (node, *node.all_input_nodes) if inputs else (node,):
            call: fx.Node = source.args[0] if source.target is operator.getitem else source
            if call.op == "call_function":
                for kept in (call, *(user for user in call.users if user.target is operator.getitem)):
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def read_untraced(flag: Tensor) -> bool:
    """The value of a real tensor, unseen by whatever is tracing."""
    from torch.utils._python_dispatch import _disable_current_modes

    tracing = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return bool(flag)
    finally:
        torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]


def hint_of(symbol: torch.SymInt | torch.SymFloat) -> float | None:
    """Its value in the example being traced, if it has one."""
    return symbol.node.hint  # type: ignore[no-any-return]


class SymbolicSize(NamedTuple):
    symbol: Any  # sympy's, as the guards name it
    bounds: Any  # with `lower` and `upper`
    guards: list[Any]  # all that tracing assumed, of any size


def describe_size(size: torch.SymInt) -> SymbolicSize:
    node, environment = size.node, size.node.shape_env
    guards = [guard.expr for guard in environment.guards]
    return SymbolicSize(node._expr, environment.bound_sympy(node.expr), guards)


def value_of_size(size: torch.SymInt) -> int | None:
    """None if it may vary."""
    return int(size.node.expr) if size.node.expr.is_number else None


@contextmanager
def branches_on_sizes() -> Iterator[list[Any]]:
    """Collects, as sympy facts, what this thread's code outside torch and qk learns by testing sizes.

    torch.export answers as if no size could be 0 or 1, and keeps no guard for that.
    """
    facts: list[Any] = []
    method, thread = torch.SymBool.__bool__, threading.get_ident()

    def record(question: torch.SymBool) -> bool:
        answer: bool = method(question)
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if threading.get_ident() == thread and package not in ("torch", "qk"):
            facts.append(question.node.expr if answer else ~question.node.expr)
        return answer

    torch.SymBool.__bool__ = record  # type: ignore[method-assign]
    try:
        yield facts
    finally:
        torch.SymBool.__bool__ = method  # type: ignore[method-assign]


def calling_line(folder: str) -> str | None:
    """The line that called the torch function which code in `folder` has intercepted, as "model.py:12".

    It is None in a function given to checkpoint().
    """
    if torch.compiler.is_dynamo_compiling():
        return _traced_line(folder)
    frames = ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in _callers())
    return _first_line_outside(folder, frames)


@runs_for_real
def _traced_line(folder: str) -> str | None:
    frames = reversed(torch._guards.TracingContext.extract_stack())
    return _first_line_outside(folder, ((frame.filename, frame.lineno, frame.name) for frame in frames))


def _first_line_outside(folder: str, frames: Iterable[tuple[str, int | None, str]]) -> str | None:
    found, plumbing = "", (__file__, torch.overrides.__file__, torch._tensor.__file__)
    for file, line, function in frames:
        if file.startswith(folder):
            if found:  # back at the start of the module's forward
                break
        elif file == torch.utils.checkpoint.__file__:
            return None
        elif not found and function != "__torch_function__" and file not in plumbing:
            found = f"{os.path.basename(file)}:{line}"
    return found


# Start-up.


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Calls back now if torch has started CUDA, and otherwise before it makes its first CUDA tensor."""
    torch.cuda._lazy_call(callback)


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with a module now, if it is loaded, or else once something has imported it."""
    if name in sys.modules:
        callback(importlib.import_module(name))
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, callback))


class _ImportWatcher(MetaPathFinder):
    """Lets the usual machinery find one module, and stands in for its loader."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback, self._searching = name, callback, False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback(module)
