"""From prepare to convert, in torch's eager and FX flows and torchao's PT2E, beside the host's modules."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torch.ao.quantization as tq
from dropin_support import INT8, PER_CHANNEL, assert_same_state, assert_same_step, state_of
from torch import nn
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import qk

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:Please use quant_min", "error:qk"
)
EXAMPLE = (torch.ones(2, 3, 6, 6),)
each_way = pytest.mark.parametrize("way", ["accelerate", "by name"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
        self.pool, self.linear, self.sigmoid = nn.MaxPool2d(2), nn.Linear(16, 5), nn.Sigmoid()

    def forward(self, x):
        x = self.pool(self.relu(self.norm(self.conv(self.quant(x)))))
        return self.dequant(self.sigmoid(self.linear(x.flatten(1))))


def qconfig(library, cls="FakeQuantize"):
    weight = {**PER_CHANNEL, "observer": library.MovingAveragePerChannelMinMaxObserver}
    fake_quantize = getattr(library, cls)
    return tq.QConfig(fake_quantize.with_args(quant_min=0, quant_max=127), fake_quantize.with_args(**weight))


def prepare_eager(config):
    model = tq.fuse_modules_qat(Net(), ["conv", "norm", "relu"])
    model.qconfig = config
    return tq.prepare_qat(model)


def prepare_fx(config):
    mapping = tq.get_default_qat_qconfig_mapping().set_global(config)
    for op in (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Linear):
        mapping.set_object_type(op, config)
    return quantize_fx.prepare_qat_fx(Net(), mapping, EXAMPLE)


def train_and_convert(prepare, host, convert):
    """Returns the state after training, and the converted model's output."""
    torch.manual_seed(1)
    model = prepare()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    toggles = {1: host.disable_fake_quant, 2: host.enable_fake_quant, 4: host.disable_observer}
    for step in range(6):
        model.apply(toggles.get(step, lambda module: None))
        optimizer.zero_grad()
        model(torch.randn(2, 3, 6, 6) * (1 + step)).square().sum().backward()
        optimizer.step()
    return state_of(model), convert(model)(torch.randn(2, 3, 6, 6))


def assert_as_host(ours, theirs, host, convert):
    (state, y), (expected_state, expected) = (train_and_convert(p, host, convert) for p in (ours, theirs))
    assert_same_state(state, expected_state)
    assert torch.equal(y, expected)
    assert y.unique().numel() > 2


def all_ours(model, host=tq):
    classes = [type(m) for m in model.modules() if isinstance(m, host.FakeQuantizeBase)]
    assert len(classes) >= 4
    assert all(issubclass(cls, qk.FakeQuantize) for cls in classes)
    return model


FLOWS = {
    "eager": (prepare_eager, lambda model: tq.convert(model.eval())),
    "fx": (prepare_fx, lambda model: quantize_fx.convert_fx(model.eval())),
}


@each_way
@pytest.mark.parametrize("flow", FLOWS)
def test_torchs_flows(flow, way):
    prepare, convert = FLOWS[flow]

    def ours():
        # Torch's fused module has another formula, and ours has FakeQuantize's.
        if way == "accelerate":
            return all_ours(qk.accelerate(prepare(qconfig(tq, "FusedMovingAvgObsFakeQuantize"))))
        model = prepare(qconfig(qk))
        assert sum(isinstance(module, qk.FakeQuantize) for module in model.modules()) >= 4
        return model

    assert_as_host(ours, lambda: prepare(qconfig(tq)), tq, convert)


@pytest.mark.parametrize("flow", FLOWS)
def test_learned_scales_are_converted(flow):
    prepare, convert = FLOWS[flow]
    model = prepare(qconfig(qk, "LearnableFakeQuantize"))
    model(torch.randn(2, 3, 6, 6))
    model.apply(tq.disable_observer)
    model.linear.weight_fake_quant.scale.data.fill_(2**-8)
    assert convert(model).linear.weight().q_per_channel_scales().tolist() == [2**-8] * 5


def test_observers_alone_serve_post_training_quantization():
    outputs = []
    for library in (qk, tq):
        torch.manual_seed(1)
        model = Net().eval()
        weight = library.PerChannelMinMaxObserver.with_args(**INT8, qscheme=torch.per_channel_symmetric)
        model.qconfig = tq.QConfig(library.MinMaxObserver.with_args(reduce_range=True), weight)
        model = tq.prepare(model)
        model(x := torch.randn(2, 3, 6, 6))
        outputs.append(tq.convert(model)(x))
    assert torch.equal(*outputs)


@each_way
@pytest.mark.integration
def test_torchaos_flow(way):
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e, quantizer

    def prepare(library):
        def spec(observer, **settings):
            constructor = library.FakeQuantize.with_args(observer=observer, averaging_constant=0.2)
            return quantizer.QuantizationSpec(torch.int8, constructor, -128, 127, **settings)

        activation = spec(library.MovingAverageMinMaxObserver, qscheme=torch.per_tensor_affine)
        # torchao passes ch_axis on only to a constructor with PerChannel in its name, which its own is not.
        by_column = library.MovingAveragePerChannelMinMaxObserver
        by_column = by_column if library is qk else by_column.with_args(ch_axis=1)
        weight = spec(by_column, qscheme=torch.per_channel_symmetric, ch_axis=1)
        fixed = quantizer.FixedQParamsQuantizationSpec(
            torch.uint8, 1 / 256, 0, 0, 255, torch.per_tensor_affine
        )

        class Annotator(quantizer.Quantizer):
            def annotate(self, model):
                for node in model.graph.nodes:
                    if node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
                        inputs, output = dict(zip(node.args, (activation, weight), strict=False)), activation
                        if node.target is torch.ops.aten.conv2d.default:
                            output = None  # its batch norm is folded into it
                    elif node.target is torch.ops.aten.batch_norm.default:
                        inputs, output = {}, activation
                    elif node.target is torch.ops.aten.sigmoid.default:
                        inputs, output = {node.args[0]: quantizer.SharedQuantizationSpec(node.args[0])}, fixed
                    else:
                        continue
                    node.meta["quantization_annotation"] = quantizer.QuantizationAnnotation(inputs, output)
                return model

            def validate(self, model):
                pass

        return quantize_pt2e.prepare_qat_pt2e(torch.export.export(Net(), EXAMPLE).module(), Annotator())

    def ours():
        return all_ours(qk.accelerate(prepare(pt2e)), pt2e) if way == "accelerate" else prepare(qk)

    assert_as_host(ours, lambda: prepare(pt2e), pt2e, quantize_pt2e.convert_pt2e)


@pytest.mark.integration
def test_hosts_that_are_absent_or_imported_later():
    script = """
import sys, torch
hosts = {name: sys.modules.pop(name) for name in [*sys.modules] if name.startswith("torch.ao.quantization")}
sys.modules["torch.ao.quantization"] = None
import qk
module = qk.FakeQuantize.with_args(quant_min=0, quant_max=15)()
qk.accelerate(module)(torch.randn(4, requires_grad=True)).sum().backward()
module.load_state_dict(module.state_dict())
assert "torchao" not in sys.modules

sys.modules.update(hosts)
from torchao.quantization import pt2e
module.apply(pt2e.disable_observer)
assert module.observer_enabled == 0
assert isinstance(module.activation_post_process, pt2e.ObserverBase)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_accelerate_keeps_state_sharing_hooks_and_references():
    shared, calls = tq.FakeQuantize(**{**PER_CHANNEL, "observer": tq.PerChannelMinMaxObserver}), []
    model = nn.Sequential(shared, nn.Sequential(nn.Tanh(), shared))
    model(torch.randn(3, 8))
    shared.disable_observer()
    before = copy.deepcopy(model)
    shared.register_forward_hook(lambda *_: calls.append(1))
    assert qk.accelerate(qk.accelerate(model)) is model
    assert model[0] is model[1][1] is shared
    assert type(shared) is qk.FakeQuantize
    assert_same_state(model, before)
    assert_same_step(model, before, torch.randn(3, 8))
    assert len(calls) == 2


def test_an_accelerated_module_in_half_precision_goes_back_to_float32_and_pickles():
    module = pickle.loads(pickle.dumps(qk.accelerate(tq.FusedMovingAvgObsFakeQuantize().half())))
    assert_same_step(module, qk.FakeQuantize(), torch.randn(8).half())


class Custom(tq.FakeQuantize):
    pass


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Custom, "Custom may have behaviour of its own"),
        (tq.default_embedding_fake_quant, "qscheme is .*zero points are integers"),
        (lambda: tq.FakeQuantize(dtype=torch.qint32), r"the range is .*2\^23"),
        (lambda: _LearnableFakeQuantize(tq.MinMaxObserver), "qk.LearnableFakeQuantize has other toggles"),
        (lambda: torch.jit.script(tq.FakeQuantize()), "it is scripted"),
    ],
)
def test_accelerate_names_what_it_leaves(make, reason):
    model = nn.ModuleDict({"left": make(), "taken": tq.FakeQuantize()})
    cls = type(model.left)
    with pytest.warns(UserWarning, match=f"\n  {reason}.*: left$"):
        qk.accelerate(model)
    assert (type(model.left), type(model.taken)) == (cls, qk.FakeQuantize)


def test_accelerate_says_when_there_is_nothing_to_do():
    with pytest.warns(UserWarning, match="found no fake-quant module"):
        qk.accelerate(Net())
    with pytest.raises(TypeError, match="of type dict"):
        qk.accelerate({})


def test_with_args():
    counts = iter((2, 3))
    base = qk.FakeQuantize.with_args(**PER_CHANNEL, ch_axis=1)
    constructor = base.with_callable_args(num_channels=lambda: next(counts)).with_args(
        quant_max=7, ch_axis=None
    )
    assert [(m.scale.numel(), m.quant_max, m.ch_axis) for m in (constructor(), constructor())] == [
        (2, 7, 1),
        (3, 7, 1),
    ]
    assert constructor(num_channels=9).scale.numel() == 9
    assert pickle.loads(pickle.dumps(base)) == copy.deepcopy(base) == base != constructor
    assert tq.qconfig_equals(qconfig(qk), qconfig(qk))
    assert tq.FakeQuantize(qk.MinMaxObserver.with_args(dtype=torch.qint8), -8, 7).quant_min == -8


@pytest.mark.parametrize("way", ["accelerate", "checkpoint", "plain dict"])
@pytest.mark.parametrize("rounded_before", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {**PER_CHANNEL, "observer": tq.MovingAveragePerChannelMinMaxObserver}]
)
def test_torchs_fused_module_arrives_calibrated_but_without_its_scale(settings, rounded_before, way):
    fused, plain = tq.FusedMovingAvgObsFakeQuantize(**settings), tq.FakeQuantize(**settings)
    x = torch.randn(40, 9)
    for module in (fused, plain):
        module.activation_post_process.averaging_constant = 1
        if rounded_before:
            module(x * 2)
        module.disable_fake_quant()
        module(x)
        module.disable_observer()
        module.enable_fake_quant(not rounded_before)
    if way == "accelerate":
        ours = qk.accelerate(fused)
    else:
        ours = qk.FusedMovingAvgObsFakeQuantize(**settings)
        ours.load_state_dict(fused.state_dict() if way == "checkpoint" else dict(fused.state_dict()))
    for module in (ours, plain):
        module.enable_fake_quant()
    assert_same_step(ours, plain, x)


def test_our_fused_modules_checkpoint_keeps_a_scale_of_one():
    saved, loaded = qk.FusedMovingAvgObsFakeQuantize(), qk.FusedMovingAvgObsFakeQuantize()
    saved(torch.rand(9))
    saved.scale.fill_(1)
    loaded.load_state_dict(saved.state_dict())
    assert_same_state(loaded, saved)


def test_the_warning_gives_the_reason_a_few_names_and_a_count():
    class Own(tq.FakeQuantize):
        pass

    with pytest.warns(UserWarning, match=r"\n  Own may have .*: 0, 1, 2 and 197 more$"):
        qk.accelerate(nn.Sequential(*(Own() for _ in range(200))))
