"""The three registries, and what a plug-in is given, may return, and still gets from the kernels."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from qk.quantization import ModuleQuantizerConfig, Quantizer, QuantizerConfig
from qk.quantization.spec import (
    FakeQuantizeImplBase,
    GlobalMinMaxQParamsCalculator,
    MinMaxRangeCalculator,
    MovingAverageQParamsCalculator,
    PerBlockGranularity,
    PerChannelGranularity,
    QParamsCalculatorBase,
    QuantizationSpec,
    RangeCalculatorBase,
    RunningRangeMixin,
    StatelessQParamsCalculatorBase,
    StaticQParamsCalculator,
)
from qk.quantization.spec._factory import make_quantizer
from support import assert_same_bits

BASES = {
    "range_calculator_cls": RangeCalculatorBase,
    "qparam_calculator_cls": QParamsCalculatorBase,
    "fake_quantize_cls": FakeQuantizeImplBase,
}


class HalfRange(RangeCalculatorBase):
    def generate_min_max(self, tensor):
        low, high = super().generate_min_max(tensor)
        return low / 2, high / 2


class Mean(RunningRangeMixin, QParamsCalculatorBase):
    """The mean of all the batches' ranges, which takes state of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.register_buffer("count", torch.ones(()))

    def update_running_range(self, min_val, max_val):
        self.count += 1
        low, high = self.running_min, self.running_max
        return low + (min_val - low) / self.count, high + (max_val - high) / self.count


class PowerOfTwo(QParamsCalculatorBase):
    def compute_qparams(self, tensor, min_val, max_val):
        return (torch.maximum(-min_val, max_val) / self.quant_max).log2().ceil().exp2(), 0


class Floor(FakeQuantizeImplBase):
    def fake_quantize(self, tensor, scale, zero_point):
        return tensor + ((tensor / scale).floor() * scale - tensor).detach()


PLUGINS = {
    "range": {"range_calculator_cls": HalfRange},
    "running": {"qparam_calculator_cls": Mean},
    "qparams": {"qparam_calculator_cls": PowerOfTwo},
    "rounding": {"fake_quantize_cls": Floor},
}
each_plugin = pytest.mark.parametrize("plugin", PLUGINS.values(), ids=PLUGINS)


@pytest.fixture(autouse=True)
def _registries(monkeypatch):
    for base in BASES.values():
        monkeypatch.setattr(base, "REGISTRY", dict(base.REGISTRY))


def make(is_weight=False, **fields):
    return make_quantizer(QuantizationSpec(**fields), is_weight=is_weight)


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y.square().sum(), x)[0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def kernels_in_a_step(quantizer):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "qk" and args[0].numel() == 100:
                calls.append(op.name().removeprefix("qk::"))
            return op(*args, **(kwargs or {}))

    with Record():
        quantizer(torch.randn(100, requires_grad=True))
    return calls


@each_plugin
def test_registering(plugin):
    ((field, plugin),) = plugin.items()
    base = BASES[field]
    assert base.register("mine")(plugin) is plugin is base.get_class("mine")
    assert "mine" in base.list_registry_keys()
    assert all("mine" not in other.REGISTRY for other in BASES.values() if other is not base)

    text = f"quantization_config: {{global_config: {{op_input_spec: {{0: {{{field}: mine}}}}}}}}"
    config = QuantizerConfig.from_yaml(io.StringIO(text))
    assert getattr(config.global_config.op_input_spec[0], field) is plugin
    assert f"{field}: mine" in config.to_yaml()

    with pytest.warns(UserWarning, match=f"Newer replaces {plugin.__name__}"):
        newer = base.register("mine")(type("Newer", (plugin,), {}))
    assert getattr(QuantizationSpec(**{field: "mine"}), field) is newer
    base.unregister("mine")
    with pytest.raises(ValueError, match=f"unknown {base.__name__} 'mine'"):
        QuantizationSpec(**{field: "mine"})


def test_mistakes_in_defining_one():
    with pytest.raises(ValueError, match="register takes a name"):
        RangeCalculatorBase.register(HalfRange)
    with pytest.raises(ValueError, match="expected a subclass of RangeCalculatorBase"):
        RangeCalculatorBase.register("mean")(Mean)
    with pytest.raises(TypeError, match="RunningRangeMixin before"):
        type("Backwards", (QParamsCalculatorBase, RunningRangeMixin), {})
    for base, wrong, right in [
        (MinMaxRangeCalculator, "_generate_min_max", "generate_min_max"),
        (QParamsCalculatorBase, "forward", "compute_qparams"),
        (FakeQuantizeImplBase, "quantize", "fake_quantize"),
        (FakeQuantizeImplBase, "_fused_fake_quant_dequant", "fake_quantize"),
    ]:
        with pytest.raises(TypeError, match=f"defines {wrong}, which qk never calls; define {right}"):
            type("Ported", (base,), {wrong: lambda self, x: x})
    with pytest.raises(TypeError, match="update_running_range"):
        make(qparam_calculator_cls=type("Empty", (RunningRangeMixin, QParamsCalculatorBase), {}))


@pytest.mark.parametrize(
    "granularity", ["per_tensor", PerChannelGranularity(1), PerBlockGranularity(1, 4)], ids=str
)
@pytest.mark.parametrize(
    ("field", "builtin", "method"),
    [
        ("range_calculator_cls", MinMaxRangeCalculator, "generate_min_max"),
        ("qparam_calculator_cls", StaticQParamsCalculator, "compute_qparams"),
        ("qparam_calculator_cls", MovingAverageQParamsCalculator, "update_running_range"),
        ("qparam_calculator_cls", GlobalMinMaxQParamsCalculator, "compute_qparams"),
        ("fake_quantize_cls", FakeQuantizeImplBase, "fake_quantize"),
    ],
)
def test_calling_super_gives_the_bits_of_the_fused_kernel(field, builtin, method, granularity):
    calls = []

    def delegate(self, *args):
        calls.append(method)
        return getattr(builtin, method)(self, *args)

    fields = {"dtype": "int4", "qscheme": "asymmetric", "granularity": granularity, "float_range": (None, 2)}
    fused = make(True, **fields, **{field: builtin})
    staged = make(True, **fields, **{field: type("Same", (builtin,), {method: delegate})})
    for gain in (1, 5, 0.1):
        x = torch.randn(3, 6, 2) * gain
        assert_same(with_gradient(staged, x), with_gradient(fused, x))
        assert_same((staged.scale, staged.zero_point), (fused.scale, fused.zero_point))
    assert len(calls) == (2 if method == "update_running_range" else 3)


def test_kernels_run_the_other_stages():
    for name in ("range", "running", "qparams"):
        assert kernels_in_a_step(make(**PLUGINS[name])) == ["observe", "_fake_quant_with_mask"]
    assert kernels_in_a_step(make(**PLUGINS["rounding"])) == ["observe"]


def test_a_range_plugin_feeds_the_moving_average():
    quantizer = make(range_calculator_cls=HalfRange)
    quantizer(torch.tensor([-2.0, 8.0]))
    quantizer(torch.tensor([4.0, 208.0]))
    assert (quantizer.min_val.item(), quantizer.max_val.item()) == pytest.approx((-0.99, 5))


def test_a_running_range_skips_the_first_batch_and_stops_with_the_observer():
    quantizer = make(qparam_calculator_cls=Mean)
    quantizer(torch.empty(0))
    for peak, mean in [(2, 2), (4, 3), (9, 5)]:
        quantizer(torch.tensor([1.0, peak]))
        assert (quantizer.min_val.item(), quantizer.max_val.item()) == (0, mean)
    quantizer.disable_observer()
    assert quantizer(torch.tensor([100.0])).item() == pytest.approx(5 * 127 / 127.5)
    assert quantizer.qparams_calculator.count == 3


def test_a_calculator_gets_the_tensor_and_a_range_that_broadcasts():
    seen = []

    class Spy(QParamsCalculatorBase):
        def compute_qparams(self, tensor, min_val, max_val):
            seen.extend(value.tolist() for value in (tensor, min_val, max_val))
            return max_val / 100, None, None

    quantizer = make(dtype="uint8", granularity=PerChannelGranularity(0), qparam_calculator_cls=Spy)
    assert quantizer(torch.tensor([[-1.0, -2.0], [25.0, 50.0]]), relu=True).tolist() == [[0, 0], [25, 50]]
    assert seen == [[[0, 0], [25, 50]], [[0], [0]], [[0], [50]]]
    assert (quantizer.scale.tolist(), quantizer.zero_point.tolist()) == ([2**-23, 0.5], [128, 128])


def test_a_group_with_no_finite_value_keeps_its_state():
    quantizer = make(granularity=PerChannelGranularity(0), qparam_calculator_cls=Mean)
    quantizer(torch.tensor([[2.0], [torch.nan]]))
    quantizer(torch.tensor([[torch.inf], [6.0]]))
    assert quantizer.max_val.tolist() == [2, 6]


def test_a_stateless_base_ignores_the_observers_flag():
    class EachTime(PowerOfTwo, StatelessQParamsCalculatorBase):
        pass

    for calculator, expected in [(PowerOfTwo, 7), (EachTime, 96)]:
        quantizer = make(dtype="int4", qparam_calculator_cls=calculator)
        quantizer(torch.tensor([7.0]))
        quantizer.disable_observer()
        assert quantizer(torch.tensor([100.0])).item() == expected


def test_a_running_plugin_that_skips_super_is_refused():
    class Skips(PowerOfTwo, Mean):
        pass

    with pytest.raises(RuntimeError, match=r"which super\(\)\.compute_qparams updates"):
        make(qparam_calculator_cls=Skips)(torch.ones(1))


def test_a_plugin_with_no_running_range_serves_tokens_with_the_observer_off():
    quantizer = make(dtype="int4", granularity="per_token", qparam_calculator_cls=PowerOfTwo)
    quantizer.disable_observer()
    assert quantizer(torch.tensor([[7.0, 1.4], [13.0, 3.1]])).tolist() == [[7, 1], [12, 4]]
    assert quantizer.qparams_for(torch.tensor([[[28.0]]]))[0].tolist() == [[[4]]]


def test_a_rounding_plugin_obeys_the_flag_and_keeps_the_dtype():
    quantizer = make(dtype="uint4", qscheme="asymmetric", fake_quantize_cls=Floor)
    x = torch.tensor([-1, 1.75, 15], dtype=torch.bfloat16)
    assert_same_bits(quantizer(x, relu=True), torch.tensor([0, 1, 15], dtype=torch.bfloat16))
    quantizer.disable_fake_quant()
    assert quantizer(x, relu=True).tolist() == [0, 1.75, 15]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.ones(2), "must return a pair"),
        ((None, 0), "scale is of type NoneType"),
        ((torch.ones(3), 0), r"scale has shape \[3\], but the groups have shape \[2, 1\]"),
        ((-1.0, 0), "scale must be finite and positive"),
        ((torch.tensor([1, torch.nan]), 0), "scale must be finite and positive, but is not in 1 of 2"),
        ((1.0, 128), r"zero point must be in \[-128, 127\]"),
    ],
)
def test_bad_results_are_named_and_change_nothing(result, message):
    broken = type("Broken", (QParamsCalculatorBase,), {"compute_qparams": lambda *_: result})
    quantizer = make(granularity=PerChannelGranularity(0), qparam_calculator_cls=broken)
    with pytest.raises(RuntimeError, match=rf"Broken\.compute_qparams.*{message}"):
        quantizer(torch.randn(2, 5))
    assert (quantizer.scale.tolist(), quantizer.max_val.tolist()) == ([1, 1], [-torch.inf] * 2)


def test_settings_reach_the_constructors_and_stay_fused():
    class Halves(MovingAverageQParamsCalculator):
        def __init__(self, **kwargs):
            super().__init__(averaging_constant=0.5, **kwargs)

    class AveragedSpec(QuantizationSpec):
        averaging_constant: float = 0.5

    for quantizer in (make(qparam_calculator_cls=Halves), make_quantizer(AveragedSpec(), is_weight=False)):
        quantizer(torch.tensor([1.0]))
        quantizer(torch.tensor([3.0]))
        assert quantizer.max_val == 2
        assert kernels_in_a_step(quantizer) == ["_observe_fake_quant"]
    with pytest.raises(RuntimeError, match=r"averaging_constant=0\.5\], but"):
        make_quantizer(AveragedSpec(averaging_constant=1), is_weight=False).load_state_dict(
            quantizer.state_dict()
        )
    with pytest.raises(ValueError, match=r"averaging_constant is 2\.0"):
        make_quantizer(AveragedSpec(averaging_constant=2), is_weight=False)
    with pytest.warns(UserWarning, match="no plug-in's constructor takes.*averaging_constant"):
        make_quantizer(AveragedSpec(), is_weight=True)


@each_plugin
def test_saved_and_copied_state_carries_on(plugin):
    quantizer, loaded = (make(granularity=PerChannelGranularity(1), **plugin) for _ in range(2))
    for _ in range(2):
        quantizer(torch.randn(4, 3))
    loaded.load_state_dict(quantizer.state_dict())
    others = [loaded, copy.deepcopy(quantizer).half(), pickle.loads(pickle.dumps(quantizer))]
    y = quantizer(x := torch.randn(4, 3))
    for other in others:
        assert_same((other(x), other.state_dict()), (y, quantizer.state_dict()))


@each_plugin
@pytest.mark.parametrize(
    "wrap",
    [
        lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
        lambda module: lambda x: checkpoint(module, x, use_reentrant=False),
    ],
    ids=["compiled", "checkpointed"],
)
def test_same_bits_when(wrap, plugin):
    torch.compiler.reset()
    plain, inner = (make(granularity=PerChannelGranularity(1), **plugin) for _ in range(2))
    assert_same(plain(x := torch.randn(4, 3)), inner(x))
    wrapped = wrap(inner)
    for observer, rounding in [(True, False), (True, True), (False, True)]:
        for quantizer in (plain, inner):
            quantizer.enable_observer(observer)
            quantizer.enable_fake_quant(rounding)
        x = torch.randn(4, 3)
        assert_same(with_gradient(wrapped, x), with_gradient(plain, x))
    assert_same(inner.state_dict(), plain.state_dict())


@pytest.mark.integration
def test_inductor_calls_a_running_plugin_twice():
    class Calculator(Mean):
        def update_running_range(self, min_val, max_val):
            self.count = self.count + 1
            return self.running_min + min_val * self.count, self.running_max + max_val * self.count

    plain, inner = (make(qparam_calculator_cls=Calculator) for _ in range(2))
    assert_same(plain(x := torch.tensor([-1.0, 0.3, 2.0])), inner(x))
    compiled = torch.compile(lambda x: inner(inner(x) * 4), fullgraph=True)
    for observer in (True, False):
        plain.enable_observer(observer)
        inner.enable_observer(observer)
        torch.testing.assert_close(compiled(x), plain(plain(x) * 4))
        torch.testing.assert_close(inner.state_dict(), plain.state_dict())


@each_plugin
def test_exports(plugin):
    quantizer, x = make(**plugin), torch.randn(4, 3)
    quantizer(x)
    quantizer.disable_observer()
    exported = torch.export.export(quantizer, (x,)).module()
    assert_same(exported(x * 2), quantizer(x * 2))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_all_three_in_a_prepared_model(mode):
    inputs = QuantizationSpec(range_calculator_cls=HalfRange, qparam_calculator_cls=Mean)
    weights = QuantizationSpec("int4", qparam_calculator_cls=PowerOfTwo, fake_quantize_cls=Floor)
    config = QuantizerConfig(
        ModuleQuantizerConfig({0: inputs}, None, {"weight": weights}), execution_mode=mode
    )
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.9, 7.0]])
    quantizer = Quantizer(model, config)
    with torch.inference_mode():
        prepared = quantizer.prepare((torch.tensor([[0.0, 110.0]]),))
    with quantizer.training_mode():
        y = prepared(torch.tensor([[3.2, 400.0]]))  # the mean of 55 and 200 gives a scale of 1
    assert y.item() == 3 * 1 + 127 * 7


def test_a_merged_range_goes_through_the_plugin():
    class Both(Mean, PowerOfTwo):
        pass

    quantizer = make(qparam_calculator_cls=Both)
    quantizer(torch.ones(2, 3))
    quantizer._set_range(torch.tensor(-300.0), torch.tensor(1.0))
    assert (quantizer.scale.item(), quantizer.min_val.item(), quantizer.qparams_calculator.count) == (
        4,
        -300,
        1,
    )


def test_scales_that_need_the_whole_tensor_are_not_merged():
    class Spread(QParamsCalculatorBase):
        def compute_qparams(self, tensor, min_val, max_val):
            return tensor.std() / 32, 0

    quantizer = make(qparam_calculator_cls=Spread)
    quantizer(x := torch.randn(100))
    with pytest.warns(UserWarning, match="Spread's scales do not follow from a range alone"):
        quantizer._set_range(torch.tensor(-300.0), torch.tensor(300.0))
    assert quantizer.scale == x.std() / 32
