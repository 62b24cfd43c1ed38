"""Each thing that qk takes from torch's private API, so that a new torch fails here, by name."""

import ast
import importlib
import inspect
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import Function, forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.flop_counter import FlopCounterMode

import qk
from qk import _torch

PACKAGE = Path(qk.__file__).parent
MODULE_HOOKS = ["_apply", "_buffers", "_load_from_state_dict", "_modules", "_non_persistent_buffers_set"]
MODULE_HOOKS += ["_parameters", "_replicate_for_data_parallel", "_version"]
MODULE_HOOKS += ["_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"]


@pytest.mark.parametrize("name", _torch.ALIASES)
def test_alias(name):
    assert getattr(_torch, name) is not None


def test_a_missing_alias_is_named(monkeypatch):
    monkeypatch.setitem(_torch.ALIASES, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"qk needs torch\._C:_gone, which torch .* lacks"):
        _torch.gone  # noqa: B018


@pytest.mark.parametrize("name", MODULE_HOOKS)
def test_module_has(name):
    assert hasattr(nn.Module(), name)


def test_every_function_has_a_test():
    functions = {
        name for name, value in vars(_torch).items() if getattr(value, "__module__", "") == "qk._torch"
    }
    public = {name for name in functions if name.islower() and not name.startswith("_")}
    assert {f"test_{name}" for name in public} <= globals().keys()


def private_uses(file, ours):
    """Private attributes that no class of qk has, private imports from torch, and looks at frames."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            is_private = re.fullmatch(r"_[a-zA-Z]\w*", node.attr) and node.attr not in ours
            if is_private or node.attr in ("meta_path", "walk_stack", "currentframe", "__closure__"):
                yield node.attr
        elif isinstance(node, ast.ImportFrom | ast.Import):
            names = (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names)
            yield from (name for name in names if re.match(r"torch\b.*\._[a-zA-Z]", name))


def defined_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def test_no_other_file_uses_private_torch():
    files = [file for file in PACKAGE.rglob("*.py") if file.name != "_torch.py"]
    ours = {name for file in files for name in defined_names(file)}
    ours |= {
        *MODULE_HOOKS,
        "_asdict",
        "_field_defaults",
        "_fields",
        "_replace",
    }  # the last three are a NamedTuple's
    assert {(file.name, use) for file in files for use in private_uses(file, ours)} == set()
    assert {"_getframe", "_schema", "meta_path"} <= set(private_uses(PACKAGE / "_torch.py", ours))


class Probe(Function):
    """Calls a function in each pass."""

    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward = in_backward
        in_forward()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.in_backward()
        return grad, None, None


def leaf():
    return torch.ones(2, requires_grad=True)


def in_both_passes(look):
    seen = []
    Probe.apply(leaf(), *[lambda: seen.append(look())] * 2).sum().backward()
    return seen


def test_schema_of():
    schema = _torch.schema_of(torch.ops.aten.add_.Tensor)
    assert (schema.is_mutable, schema.overload_name, schema.arguments[0].alias_info.is_write) == (
        True,
        "Tensor",
        True,
    )


def test_all_op_names():
    assert "aten::add.Tensor" in _torch.all_op_names()


def test_watchers():
    def alarms(*_):
        seen.append([test() is not quiet for test, quiet in _torch.watchers()])
        return torch.ones(())

    seen = []
    alarms()
    assert not any(seen[0])
    for context in (torch.device("cpu"), FlopCounterMode(display=False), forward_ad.dual_level(), profile()):
        with context:
            alarms()
    torch.func.vmap(alarms)(torch.ones(1))
    torch.jit.trace(alarms, torch.ones(1), check_trace=False)
    assert sorted(answers.index(True) for answers in seen[1:]) == [*range(len(_torch.watchers()))]


def test_direct_call():
    assert _torch.direct_call(torch.ops.aten.neg.default)(torch.ones(1)).item() == -1


def test_direct_apply():
    class Double(Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    y = _torch.direct_apply(Double)(x := leaf())
    assert y.grad_fn.name() == "DoubleBackward"
    assert torch.autograd.grad(y.sum(), x)[0].unique().item() == 2


def test_in_forward_ad():
    assert not _torch.in_forward_ad()
    with forward_ad.dual_level():
        assert _torch.in_forward_ad()


def test_in_torch_func():
    assert not _torch.in_torch_func()
    assert torch.func.grad(lambda x: x * _torch.in_torch_func())(torch.ones(())) == 1


def test_is_transformed():
    assert not _torch.is_transformed()
    assert torch.func.vmap(lambda x: x * _torch.is_transformed())(torch.ones(1)).item() == 1
    with forward_ad.dual_level():
        assert _torch.is_transformed()
    assert (
        torch.jit.trace(lambda x: x * int(_torch.is_transformed()), torch.ones(1), check_trace=False)(
            torch.ones(1)
        )
        == 1
    )


def test_in_backward():
    assert in_both_passes(_torch.in_backward) == [False, True]


def test_function_behind():
    assert _torch.function_behind(Probe.apply(leaf(), int, int).grad_fn) is Probe
    assert _torch.function_behind(leaf().exp().grad_fn) is None


def test_base_of():
    x = torch.ones(2, 2)
    assert (_torch.base_of(x), _torch.base_of(x.t()) is x) == (None, True)


def test_running_ddp(tmp_path):
    seen, layer = [], nn.Linear(1, 1)
    layer.register_forward_hook(lambda *_: seen.append(_torch.running_ddp()))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        (wrapper := nn.parallel.DistributedDataParallel(layer))(torch.ones(1))
    finally:
        torch.distributed.destroy_process_group()
    assert (seen, _torch.running_ddp()) == ([wrapper], None)


@pytest.mark.filterwarnings("ignore")
def test_onnx_opset():
    pytest.importorskip("onnx")
    seen, module = [], nn.ReLU()
    module.register_forward_hook(lambda *_: seen.append(_torch.onnx_opset()))
    torch.onnx.export(module, (torch.ones(1),), os.devnull, opset_version=17, dynamo=False)
    assert set(seen) == {17}


def test_has_hooks():
    module = nn.Identity()
    kinds = "forward_pre", "forward", "full_backward_pre", "full_backward"
    own = [getattr(module, f"register_{kind}_hook") for kind in kinds]
    for register in (*own, nn.modules.module.register_module_forward_hook):
        assert not _torch.has_hooks(module)
        with register(print):
            assert _torch.has_hooks(module) and _torch.has_hooks(nn.Identity(), module)


def test_forward_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    tables = _torch.forward_hooks(module)
    assert [list(table.values()) for table in tables.values()] == [[print], [repr]]
    assert all(vars(module)[name] is table for name, table in tables.items())


def test_version_of():
    x = torch.ones(2)
    x[0].add_(1)
    assert _torch.version_of(x) == 1


def test_saved_tensor_hooks():
    assert _torch.saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert _torch.saved_tensor_hooks() == (abs, repr)


def test_may_hook_saved_tensors():
    seen = [_torch.may_hook_saved_tensors()]
    with torch.autograd.graph.disable_saved_tensors_hooks("no"):
        seen.append(_torch.may_hook_saved_tensors())
    for tracer in (make_fx, torch.vmap):
        tracer(lambda x: (seen.append(_torch.may_hook_saved_tensors()), x)[1])(torch.ones(1))
    assert seen + in_both_passes(_torch.may_hook_saved_tensors) == [True] + [False] * 5


def test_may_be_checkpointed():
    assert in_both_passes(_torch.may_be_checkpointed) == [True, True]
    for context in (torch.no_grad, torch.inference_mode, torch.enable_grad, torch.autograd.graph.save_on_cpu):
        with context():
            assert not _torch.may_be_checkpointed()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_regions(reentrant):
    seen = []
    checkpoint(
        lambda x: (seen.append(_torch.checkpoint_regions()), x.exp())[1], leaf(), use_reentrant=reentrant
    ).sum().backward()
    first, second = seen
    assert first.first_passes == [second.repeated]
    assert (second.first_passes, first.certain, second.certain) == ([], False, not reentrant)


def test_runs_for_real():
    untraceable = _torch.runs_for_real(lambda: os.getpid())
    assert (
        torch.compile(lambda x: x + untraceable(), backend="eager", fullgraph=True)(torch.zeros(()))
        == os.getpid()
    )


def test_never_compile_alone():
    def compiling(x):
        return x + torch.compiler.is_compiling()

    _torch.never_compile_alone(compiling)
    run = torch.compiler.disable(lambda x: compiling(x), recursive=False)
    assert torch.compile(lambda x: run(x + 0), backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: compiling(x), backend="eager", fullgraph=True)(torch.zeros(())) == 1


def test_is_compiled():
    layer = nn.Linear(1, 1)
    assert (_torch.is_compiled(layer), _torch.is_compiled(torch.compile(layer, backend="eager"))) == (
        False,
        True,
    )
    layer.compile(backend="eager")
    assert _torch.is_compiled(layer)


def test_in_cuda_graph_trees():
    file = inspect.getfile(importlib.import_module("torch._inductor.cudagraph_trees"))
    assert eval(compile("look()", file, "eval"), {"look": _torch.in_cuda_graph_trees})
    assert not _torch.in_cuda_graph_trees()


def test_in_compiled_subgraph():
    def probe(x):
        return x + _torch.in_compiled_subgraph()

    def function(x):
        return probe(x), checkpoint(probe, x, use_reentrant=False)

    results = torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(1, requires_grad=True))
    assert [result.item() for result in results] == [0, 1]


@pytest.mark.parametrize("budget", [0.5, 1.0])
def test_compiler_may_repeat(budget):
    torch.compiler.reset()
    probe = torch.compile(lambda x: x + _torch.compiler_may_repeat(), backend="eager", fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert probe(torch.zeros(1)) == (budget < 1)


@pytest.mark.parametrize(("inputs", "kept"), [(True, ["sin", "cos"]), (False, ["cos"])])
def test_saved_by_compiler(inputs, kept):
    def function(x):
        x = x.exp().sin()
        with _torch.saved_by_compiler(inputs):
            x = x.cos()
        return x.neg()

    nodes = make_fx(function)(torch.ones(1)).graph.nodes
    assert [node.name for node in nodes if node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE] == kept


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: make_fx(f, tracing_mode="fake")(x)])
def test_read_untraced(trace):
    flag = torch.ones(1)
    assert trace(lambda x: x + int(_torch.read_untraced(flag)), torch.zeros(1))(torch.zeros(1)) == 1


def on_a_symbolic_size(look):
    seen = []
    make_fx(lambda x: (seen.append(look(x.shape[0])), x)[1], tracing_mode="symbolic")(torch.ones(5))
    return seen[0]


def test_hint_of():
    assert on_a_symbolic_size(_torch.hint_of) == 5


def test_describe_size():
    size = on_a_symbolic_size(lambda size: size < 9 and _torch.describe_size(size))
    assert (size.bounds.upper, size.guards) == (8, [size.symbol < 9])


def test_value_of_size():
    assert on_a_symbolic_size(_torch.value_of_size) is None
    assert on_a_symbolic_size(lambda size: size == 5 and _torch.value_of_size(size)) == 5


def test_branches_on_sizes():
    before = torch.SymBool.__bool__
    with _torch.branches_on_sizes() as facts:
        on_a_symbolic_size(lambda size: bool(size == 1))
    assert (re.fullmatch(r"\[Ne\(s\d+, 1\)\]", str(facts)) is not None, torch.SymBool.__bool__) == (
        True,
        before,
    )


def test_calling_line(tmp_path):
    source = "def look(): return calling_line(folder)"
    exec(
        compile(source, f"{tmp_path}/a.py", "exec"),
        space := {"calling_line": _torch.calling_line, "folder": str(tmp_path)},
    )
    look = space["look"]

    def model(x):
        return x + int(look().removeprefix("test_torch_private.py:"))

    line = model.__code__.co_firstlineno + 1
    assert model(0) == line
    assert torch.compile(model, backend="eager", fullgraph=True)(torch.zeros(())) == line
    assert checkpoint(lambda x: x + (look() is None), torch.zeros(()), use_reentrant=False) == 1


def test_after_import(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    _torch.after_import("imported_later", lambda module: seen.append(module.value))
    assert seen == []
    importlib.import_module("imported_later")
    _torch.after_import("imported_later", lambda module: seen.append(module.value + 1))
    assert seen == [3, 4]


def test_when_cuda_starts(monkeypatch):
    calls, queued = [], []
    monkeypatch.setattr(torch.cuda, "_queued_calls", queued)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    _torch.when_cuda_starts(calls.clear)
    assert [callback for callback, _ in queued] == [calls.clear]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    _torch.when_cuda_starts(lambda: calls.append("now"))
    assert calls == ["now"]
