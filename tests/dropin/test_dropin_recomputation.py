"""Under activation checkpointing, outputs, gradients and state are those of the plain model."""

import copy
import re
from functools import partial

import pytest
import torch
import torch._functorch.config
import torch.ao.quantization as tq
from dropin_support import INT8, MODULES, PER_CHANNEL, assert_same_state, range_of
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import qk
from allocator import memory_of
from qk._training import State
from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:qk")
each_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


class OtherObserver(tq.MovingAverageMinMaxObserver):
    """As a subclass, it runs its own code."""


def checkpointed(function, reentrant, **options):
    return partial(checkpoint, function, use_reentrant=reentrant, **options)


def warmed_up(cls=qk.FakeQuantize, **settings):
    module = cls(averaging_constant=0.5, **(settings or INT8))
    module(torch.tensor([[0.0, 1.0]]))
    return module


def assert_as_plain(wrap, module=None, calls=1, before_backward=lambda module: None, backwards=1):
    """`wrap` takes a function that calls the module twice. Each call clips where the last one did not."""
    results, module = [], module or warmed_up()
    for wrapper in (lambda function: function, wrap):
        twin = copy.deepcopy(module)
        function = wrapper(lambda x, twin=twin: twin(x * 1.25) * twin(x * 1.5) * x)
        x = torch.linspace(0, 3, 40).view(1, -1).requires_grad_()
        loss = sum(function(x).sum() for _ in range(calls))
        before_backward(twin)
        for remaining in reversed(range(backwards)):
            loss.backward(retain_graph=remaining > 0)
        results.append((twin, loss, x.grad, *(p.grad for p in twin.parameters() if p.requires_grad)))
    (plain, plain_loss, *plain_gradients), (wrapped, loss, *gradients) = results
    assert_same_state(wrapped, plain)
    torch.testing.assert_close(loss, plain_loss, rtol=1e-6, atol=0)
    torch.testing.assert_close(gradients, plain_gradients, rtol=1e-5, atol=0)  # sums, in another order


@each_kind
@pytest.mark.parametrize("cls", MODULES)
def test_the_input_is_observed_once(backend, cls, reentrant):
    module = warmed_up(cls)
    x = torch.tensor([0, 2.25, 3], requires_grad=True)
    checkpointed(module, reentrant)(x).sum().backward()
    assert (range_of(module)[1], x.grad.tolist()) == (2.0, [1, 0, 0])


@each_kind
def test_two_calls_on_one_input_before_the_backward_pass(backend, reentrant):
    assert_as_plain(partial(checkpointed, reentrant=reentrant), calls=2)


@each_kind
@pytest.mark.parametrize(
    "module",
    [
        lambda: qk.FakeQuantize(**PER_CHANNEL, averaging_constant=0.5),
        lambda: warmed_up(qk.LearnableFakeQuantize),
        lambda: qk.FakeQuantize(OtherObserver, averaging_constant=0.5),
    ],
    ids=["unsized", "learnable", "other observer"],
)
def test_other_modules(reentrant, module):
    assert_as_plain(partial(checkpointed, reentrant=reentrant), module(), calls=2)


@each_kind
def test_an_observer_alone(reentrant):
    observer = qk.MovingAverageMinMaxObserver(averaging_constant=0.5)
    observer(torch.tensor([0.0, 1.0]))
    checkpointed(lambda x: observer(x).sin(), reentrant)(torch.tensor([3.0], requires_grad=True)).backward()
    assert observer.max_val == 2


@each_kind
@pytest.mark.parametrize("change", ["disable_fake_quant", "disable_observer", "call"])
def test_changes_before_the_backward_pass(reentrant, change):
    def act(module):
        return module(torch.tensor([50.0])) if change == "call" else getattr(module, change)()

    assert_as_plain(partial(checkpointed, reentrant=reentrant), before_backward=act)


@each_kind
def test_a_retained_graph(reentrant):
    assert_as_plain(partial(checkpointed, reentrant=reentrant), calls=2, backwards=2)


@each_kind
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested(reentrant, inner):
    def nested(function):
        return checkpointed(lambda x: function(x) + checkpointed(function, inner)(x * 2), reentrant)

    def plain(function):
        return lambda x: function(x) + function(x * 2)

    def run(wrap):
        module, x = warmed_up(), torch.linspace(0, 3, 40, requires_grad=True)
        function = wrap(lambda x: module(x).square())
        (function(x) + function(x)).sum().backward()
        return x.grad, module.scale

    torch.testing.assert_close(run(nested), run(plain), rtol=1e-6, atol=0)


def test_other_hooks_inside_the_checkpoint():
    def wrap(function):
        def offloaded(x):
            with torch.autograd.graph.save_on_cpu():
                y = function(x)
            return y * torch.ones_like(y)

        return checkpointed(offloaded, False)

    assert_as_plain(wrap, calls=2)


@pytest.mark.parametrize("kept", [[torch.ops.aten.mul.Tensor], [torch.ops.aten.clone.default]])
def test_selective_checkpointing(kept):
    contexts = partial(create_selective_checkpoint_contexts, kept)
    assert_as_plain(partial(checkpointed, reentrant=False, context_fn=contexts), calls=2)


class HomemadeCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(grad)
        return None, x.grad


def test_another_librarys_checkpoint():
    assert_as_plain(lambda function: partial(HomemadeCheckpoint.apply, function), calls=2)


def test_a_call_in_the_backward_pass_that_repeats_nothing_known_warns():
    module, x = warmed_up(), torch.ones(2, requires_grad=True)
    x.register_hook(module)
    with pytest.warns(UserWarning, match="not by a checkpoint that qk can follow"):
        (x * 2).sum().backward()


def test_a_recomputation_that_differs_is_refused():
    modules = [warmed_up(), warmed_up()]
    y = checkpointed(lambda x: modules.pop()(x), False)(torch.ones(2, requires_grad=True))
    with pytest.raises(RuntimeError, match="that it did not call"):
        y.sum().backward()


@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize(
    ("reentrant", "compiler"),
    [
        (False, "aot_eager"),
        (True, "aot_eager"),
        (False, "eager"),
        pytest.param(False, "inductor", marks=pytest.mark.integration),
    ],
)
def test_compiled(reentrant, place, compiler):
    torch.compiler.reset()
    compiled = partial(torch.compile, backend=compiler, fullgraph=True)
    if place == "inside":
        assert_as_plain(lambda function: checkpointed(compiled(function), reentrant), calls=2)
    else:
        assert_as_plain(lambda function: compiled(lambda x: checkpointed(function, reentrant)(x)), calls=2)


def test_compiled_code_that_reads_the_scale_does_not_observe_again():
    def gradient(wrap):
        module, x = warmed_up(), torch.tensor([0, 2.25, 3], requires_grad=True)
        wrap(lambda x: module(x) * (x * module.scale).sin())(x).sum().backward()
        return x.grad

    torch.compiler.reset()
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    assert_same_bits(gradient(lambda f: compiled(lambda x: checkpointed(f, False)(x))), gradient(lambda f: f))


@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.integration
def test_compiled_and_learnable(place):
    torch.compiler.reset()
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    wraps = {
        "inside": lambda function: checkpointed(compiled(function), False),
        "outside": lambda function: compiled(lambda x: checkpointed(function, False)(x)),
    }
    assert_as_plain(wraps[place], warmed_up(qk.LearnableFakeQuantize), calls=2)


def kernels_of(function):
    """The ops that read the input in one step of training, after a first that may compile."""
    x = torch.linspace(0, 3, 40, requires_grad=True)
    function(x).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(x).sum().backward()
    readers = ("qk::observe", "qk::_observe_fake_quant", "qk::_fake_quant_with_mask")
    return [event.name.removeprefix("qk::") for event in profile.events() if event.name in readers]


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    ("wrap", "passes"),
    [
        (compiled, 1),
        (partial(checkpointed, reentrant=False), 2),
        (partial(checkpointed, reentrant=True), 2),
        (lambda function: checkpointed(compiled(function), False), 2),
        (lambda function: compiled(lambda x: checkpointed(function, False)(x)), 2),
        pytest.param(
            lambda function: compiled(lambda x: checkpointed(function, False)(x), "inductor"),
            2,
            marks=pytest.mark.integration,
        ),
    ],
    ids=[
        "compiled",
        "non-reentrant",
        "reentrant",
        "compiled in a checkpoint",
        "a compiled checkpoint",
        "by Inductor",
    ],
)
def test_each_pass_is_the_fused_kernel(wrap, passes):
    module = warmed_up()
    assert kernels_of(wrap(lambda x: module(x).sin())) == ["_observe_fake_quant"] * passes


@pytest.mark.integration
@pytest.mark.parametrize("sliced", [False, True])
def test_inductor_with_convolutions(sliced):
    """Whole numbers keep the sums exact. The weight's memory starts at an offset."""
    x = torch.randint(-3, 4, (2, 8, 6, 6)).float().requires_grad_()
    weight, results = torch.randint(-3, 4, (9, 8, 3, 3)).float()[1:].detach(), []
    for wrap in (lambda function: function, partial(compiled, backend="inductor")):
        of_map, of_weight = warmed_up(), warmed_up()

        def function(x, of_map=of_map, of_weight=of_weight):
            y = torch.conv2d(x, weight)
            return of_map(y[:, 3:].detach() if sliced else y), of_weight(weight)

        step = wrap(lambda x, function=function: checkpointed(function, False)(x))
        step(x)
        with torch.profiler.profile() as profile:
            results.append(step(x))
        assert [event.name for event in profile.events()].count("qk::_observe_fake_quant") == 2
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


def test_a_compiled_checkpoint_keeps_no_result():
    module, x = warmed_up(), torch.randn(10_000, requires_grad=True)
    step = compiled(lambda x: checkpointed(lambda x: module(x).sin(), False)(x).sum())
    step(x).backward()
    assert memory_of(partial(step, x)).held < x.nbytes / 10


def test_the_split_step_rounds_again_if_its_input_comes_in_another_order():
    x, on = torch.randn(8, 8) * 3, torch.ones(1, dtype=torch.uint8)
    state = State.unobserved((1,), x.device)
    in_use = torch.ops.qk._observe_for_rounding(
        x, *state, on, True, "int4", None, None, "extremes", 0.01, -1.0, 1.0
    )
    ours = torch.ops.qk._round_as_observed(other := x.T.contiguous().T, *in_use, True, "int4")
    theirs = torch.ops.qk._fake_quant_with_mask(other, state.scale, state.zero_point, -8, 7)
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("cls", [qk.FakeQuantize, qk.LearnableFakeQuantize])
def test_a_compiler_that_saves_memory_does_not_observe_again(cls):
    with torch._functorch.config.patch(activation_memory_budget=0.01):
        assert_as_plain(compiled, warmed_up(cls), calls=2)


@pytest.mark.integration
@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_inductor_writes_the_input_once(in_checkpoint):
    from torch._inductor.utils import run_and_get_code

    module, x = warmed_up(), torch.randn(4321, requires_grad=True)

    def function(x):
        return module(x.relu() * 2)

    torch.compiler.reset()
    step = (
        torch.compile(lambda x: checkpointed(function, False)(x))
        if in_checkpoint
        else torch.compile(function)
    )
    with torch.compiler.config.patch(force_disable_caches=True):
        _, (forward, *_) = run_and_get_code(step, x)
    assert len(re.findall(r"empty_strided_cpu\(\(4321, \), \(1, \), torch.float32", forward)) == 1
