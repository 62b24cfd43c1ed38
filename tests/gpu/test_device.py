"""What only a real GPU can show: streams, graphs, and that nothing waits."""

import copy
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import qk
from qk.ascend import DeqScale
from support import assert_as_reference, assert_same_bits, floats, integers, scales, zero_points
from test_observe import flag, fresh, state_shape

GRANULARITIES = [{}, {"axis": 0}, {"axis": 1}, {"axis": 2}, {"block_size": (1, 1, 32)}]


@pytest.fixture(autouse=True)
def _on_a_gpu(backend):
    if torch.get_default_device().type != "cuda":
        pytest.skip("needs a GPU back end")


def every_op(x, scale, zero_point):
    q = qk.quant(x, scale, zero_point, axis=1)
    y, mask = torch.ops.qk._fake_quant_with_mask(x, scale, zero_point, axis=1)
    return (
        y,
        qk.dequant(q, 0.1, 3),
        qk.requant(q, scale, 1, 0.3, zero_point, axis=1, target="gemmlowp"),
        qk.ascend.cast_deq(q.short(), [DeqScale(0.1 * lane) for lane in range(16)]),
        torch.ops.qk._straight_through(x, mask, y.stride()),
        *torch.ops.qk._lsq(x, x, scale, zero_point, axis=1),
        *torch.ops.qk._fold_gradients(x, mask, y.stride(), y, x[:, 0, 0].clone()),
        *observed(x, axis=1),
        *observed(x[..., :32], block_size=(1, 1, -1)),
    )


def observed(x, **granularity):
    state = [tensor.to(x.device) for tensor in fresh(state_shape(x, **granularity))]
    on = x.new_ones(1, dtype=torch.uint8)
    switches = {"enabled": on, "fake_quant_enabled": on}
    return *torch.ops.qk._observe_fake_quant(x, *state, **granularity, **switches, with_mask=True), *state


def inputs():
    return torch.randn(300, 70, 33), scales((70,)), zero_points((70,))


def assert_all_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(ours, theirs)


def captured(function):
    """Runs the function once, and gives one that replays it from a CUDA graph."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = function()

    def replay():
        graph.replay()
        return results

    return replay


def assert_does_not_wait(function):
    function()
    torch.cuda._sleep(2_000_000_000)
    sleeping = torch.cuda.Event()
    sleeping.record()
    function()
    assert not sleeping.query()


def test_work_is_queued_on_the_current_stream():
    x, *parameters = inputs()
    expected, late = every_op(x, *parameters), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would now read zeros
        results = every_op(late.copy_(x), *parameters)
    torch.cuda.synchronize()
    assert_all_same(results, expected)


def test_repeated_calls_use_their_own_tensors():
    for _ in range(4):  # Triton's back end records the second call of a kind, and replays it from then on
        x, scale, zero_point = inputs()
        results = every_op(x, scale, zero_point)
        with qk.use_backend("reference"):
            expected = every_op(x, scale, zero_point)
        for ours, theirs in zip(results, expected, strict=True):
            if ours.dtype == torch.float64:  # LSQ's sums, whose order is each back end's own
                torch.testing.assert_close(ours, theirs)
            else:
                assert_same_bits(ours, theirs)


def test_a_captured_graph_replays_with_new_data_and_parameters():
    static = inputs()
    replay = captured(lambda: every_op(*static))
    for _ in range(2):
        for tensor, new in zip(static, inputs(), strict=True):
            tensor.copy_(new)
        assert_all_same(replay(), every_op(*static))


def test_numbers_are_captured_without_a_warning(recwarn, capfd):
    x = torch.randn(300)
    replay = captured(lambda: qk.quant(x, 0.1, 3))
    assert not [each for each in recwarn if "qk" in str(each.message)]
    assert "qk" not in capfd.readouterr().err
    x.normal_()
    assert_same_bits(replay(), qk.quant(x, 0.1, 3))


def test_capturing_a_cpu_parameter_warns(recwarn, capfd):
    """torch.ops prints a native kernel's warning, and does not pass it to Python."""
    x, scale = torch.randn(300), torch.tensor(0.1, device="cpu")
    captured(lambda: torch.ops.qk.quant(x, scale))
    said = capfd.readouterr().err + "".join(str(each.message) for each in recwarn)
    assert "qk.quant: scale is on the CPU, so the CUDA graph will replay" in said


def test_capturing_a_check_for_overflow_is_refused():
    x = torch.zeros(300, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="overflow='raise' waits for the GPU"):
        captured(lambda: qk.requant(x, 1.0, 0, 1.0, 0, clamp=False, overflow="raise"))


@pytest.mark.parametrize(
    "kind", [float, lambda value: torch.tensor(value, device="cpu")], ids=["number", "cpu"]
)
def test_reduce_overhead_follows_a_new_scale(kind):
    torch.compiler.reset()
    x, compiled = torch.randn(300), torch.compile(qk.fake_quant, mode="reduce-overhead")
    for value in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):  # it warms up and records before it replays
        assert_same_bits(compiled(x, kind(value)), qk.fake_quant(x, kind(value)))


def test_reduce_overhead_around_a_checkpoint():
    """One op leaves its result for the next, which a replay must not take from an earlier step."""
    torch.compiler.reset()
    ours, theirs = qk.FakeQuantize(), qk.FakeQuantize()
    compiled = torch.compile(lambda x: checkpoint(ours, x, use_reentrant=False) * x, mode="reduce-overhead")
    for size in range(1, 7):
        x, results = (torch.randn(300) * size).requires_grad_(), []
        for function in (compiled, lambda x: theirs(x) * x):
            y = function(x)
            results.append([y.detach().clone(), torch.autograd.grad(y.sum(), x)[0].clone()])
        for each, expected in zip(*results, strict=True):
            assert_same_bits(each, expected)
    assert_same_bits(ours.scale, theirs.scale)


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_a_captured_step_obeys_its_switches(granularity):
    x, observing, quantizing = torch.randn(40, 6, 64), flag(1), flag(1)
    ours, eager = (fresh(state_shape(x, **granularity)) for _ in range(2))

    def step(state):
        observer = {**granularity, "update": "average", "enabled": observing}
        gated = {**granularity, "enabled": quantizing, "relu": True}
        torch.ops.qk.observe(x * 2, *state, **observer)
        return (
            *torch.ops.qk._observe_fake_quant(
                x, *state, **observer, fake_quant_enabled=quantizing, with_mask=True
            ),
            torch.ops.qk.gated_fake_quant(x, *state[2:], **gated),
            *torch.ops.qk._lsq(x, x, *state[2:], **gated),
            *state,
        )

    step(eager)
    replay = captured(lambda: step(ours))
    for flags in itertools.product((0, 1), repeat=2):
        x.normal_()
        observing.fill_(flags[0])
        quantizing.fill_(flags[1])
        assert_all_same(replay(), step(eager))


MODULES = {
    "per tensor": qk.FakeQuantize,
    "per channel": lambda: qk.FusedMovingAvgObsFakeQuantize(
        qk.MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine
    ),
    "learnable": qk.LearnableFakeQuantize,
}


def training_step(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    return y.detach(), *torch.autograd.grad(y, x, x.detach()), *module.state_dict().values()


@pytest.mark.parametrize("name", MODULES)
def test_a_captured_module_obeys_its_toggles(name):
    x, ours = torch.randn(40, 6, 64), MODULES[name]()
    replay = captured(lambda: training_step(ours, x))
    eager = copy.deepcopy(ours)
    for observing, quantizing in itertools.product((False, True), repeat=2):
        x.normal_()
        for module in (ours, eager):
            module.enable_observer(observing)
            module.enable_fake_quant(quantizing)
        assert_all_same(replay(), training_step(eager, x))


def test_nothing_waits_for_the_device():
    arguments = inputs()
    assert_does_not_wait(lambda: every_op(*arguments))


@pytest.mark.parametrize("name", MODULES)
def test_no_module_waits_for_the_device(name):
    x, module = torch.randn(40, 6, 64), MODULES[name]()
    assert_does_not_wait(lambda: (module.enable_observer(), training_step(module, x)))


def test_the_inputs_device_is_used_and_the_current_one_kept():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = inputs()
    results = every_op(*(tensor.to("cuda:1") for tensor in arguments))
    assert torch.cuda.current_device() == 0
    assert_all_same(results, every_op(*arguments))


def test_only_one_element_parameters_may_stay_on_the_cpu():
    x = floats((5, 40))
    assert_as_reference(qk.fake_quant, x, torch.tensor([0.3], device="cpu"), zero_points((5,)), axis=0)
    with pytest.raises(RuntimeError, match="scale is on device cpu, but must be on cuda:0"):
        qk.fake_quant(x, torch.ones(5, device="cpu"), axis=0)
    with pytest.raises(RuntimeError, match="scale is on device cuda:0, but must be on cpu"):
        qk.fake_quant(x.cpu(), torch.ones(()))


def test_a_module_checks_its_parameters_on_any_back_end():
    assert qk.Dequantize(scales((5,)), axis=0)(integers((5, 40))).is_cuda
    with pytest.raises(ValueError, match="input_scale"):
        qk.Requantize(-scales((5,)), 0, 1.0, 0, axis=0)


def test_bad_values_on_the_device_write_only_the_output():
    x, buffer = integers((4, 200)), torch.full((6, 200), 7, dtype=torch.int8)
    qk.requant_fixed(
        x, torch.tensor([-1, 2**40, 5, 5]), torch.tensor([3, 3, -9, 999]), axis=0, out=buffer[1:5]
    )
    qk.quant(x.float(), torch.tensor([0, -1, torch.nan, torch.inf]), axis=0, out=buffer[1:5])
    assert (buffer[[0, 5]] == 7).all()
