"""A batch norm's fold and a clamp run inside the quantizer's kernel."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from graph_support import trained
from quantizer_support import Function, prepare, scheduled
from saving_support import Kernels, assert_same_either_way, images, network, once
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support import assert_same_bits


@pytest.mark.parametrize("frozen", [False, True])
def test_a_fold_is_one_kernel(frozen):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), trained(nn.BatchNorm2d(8)))
    config = scheduled(freeze_batch_norm=0) if frozen else None
    quantizer, prepared = prepare(model, "graph", config, images())

    class OnWeights(Kernels):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            on_weight = args and getattr(args[0], "shape", None) == (8, 3, 3, 3) and not op.is_view
            return (
                super().__torch_dispatch__(op, types, args, kwargs)
                if on_weight
                else op(*args, **(kwargs or {}))
            )

    with quantizer.training_mode(), OnWeights() as forward:
        loss = once(prepared, images())
    with OnWeights() as backward:
        loss.backward()
    assert forward.names == ["_observe_fake_quant"]
    assert backward.names == ["_observe_fake_quant", "_fold_gradients" if frozen else "_straight_through"]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_fused_fold_is_the_fold_in_torch(frozen):
    """A hook on a quantizer must see the folded weight, so it keeps that from the kernel."""

    def hook_all(quantizer, _):
        for each in quantizer.quantizers().values():
            each.register_forward_hook(lambda *_: None)

    def make():
        model = network()
        model[0][1].weight.data[1] = 0
        return model

    config = scheduled(freeze_batch_norm=0) if frozen else None
    fused, apart = (assert_same_either_way("graph", once, config, make, before=b) for b in (None, hook_all))
    assert_same_bits(fused[0], apart[0])
    # Unfolding in torch divides the gradient by the gain and multiplies it again, which rounds twice.
    torch.testing.assert_close(fused, apart, rtol=0 if frozen else 3e-7, atol=0)


KEPT_OPS = [torch.ops.aten.add.Tensor, torch.ops.aten.div.Tensor]  # those of a gain


def checkpointed(reentrant, **options):
    return lambda model, x: once(partial(checkpoint, model, use_reentrant=reentrant, **options), x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "run",
    [
        checkpointed(True),
        checkpointed(False),
        checkpointed(False, context_fn=partial(create_selective_checkpoint_contexts, KEPT_OPS)),
        lambda model, x: once(torch.compile(model, backend="aot_eager", fullgraph=True), x),
    ],
    ids=["reentrant", "checkpointed", "selective", "compiled"],
)
def test_a_frozen_fold_has_the_same_gradients_however_it_runs(run, layout):
    config, x = scheduled(freeze_batch_norm=0), images()

    def make():
        return network()[:2].to(memory_format=layout)

    results = (assert_same_either_way("graph", each, config, make, x) for each in (run, once))
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


def test_a_selective_checkpoint_may_keep_the_ops_of_a_live_norms_gain():
    run = checkpointed(False, context_fn=partial(create_selective_checkpoint_contexts, KEPT_OPS))
    results = (assert_same_either_way("graph", each, None, lambda: network()[:2]) for each in (run, once))
    kept, plain = (each[:5] for each in results)  # torch's own batch norm counts a recomputation as a batch
    torch.testing.assert_close(kept, plain, rtol=0, atol=0)


FROZEN = {
    "rows": lambda: nn.Conv2d(3, 8, 3, bias=False),
    "channels last": lambda: nn.Conv2d(3, 8, 3, bias=False).to(memory_format=torch.channels_last),
    "transposed": lambda: nn.ConvTranspose2d(3, 8, 3, bias=False),
}


@pytest.mark.parametrize("way", ["fused", "hooked", "compiled"])
@pytest.mark.parametrize("layer", FROZEN)
def test_a_frozen_fold_has_the_floats_first_and_second_derivatives(backend, layer, way):
    """With fake-quant off, so that the float model is the oracle."""
    model, x = nn.Sequential(FROZEN[layer](), trained(nn.BatchNorm2d(8))).eval(), images()
    quantizer, prepared = prepare(copy.deepcopy(model), "graph", None, x)
    for each in quantizer.quantizers().values():
        each.disable_fake_quant()
        if way == "hooked":
            each.register_forward_hook(lambda *_: None)

    def derivatives(model):
        parameters = [*model.parameters()]
        first = torch.autograd.grad(model(x).sin().mean(), parameters)
        again = torch.autograd.grad(model(x).sin().mean(), parameters, create_graph=True)
        return first, again, torch.autograd.grad(sum(g.square().sum() for g in again), parameters)

    prepared = torch.compile(prepared, backend="eager", fullgraph=True) if way == "compiled" else prepared
    torch.testing.assert_close(derivatives(prepared.eval()), derivatives(model))


def test_a_lone_channel_has_a_row_whatever_its_stride():
    model, x = nn.Sequential(nn.Linear(300, 1), trained(nn.BatchNorm1d(1))), torch.randn(4, 300)
    model[0].weight.data = torch.randn(1, 400)[:, :300]
    _, prepared = prepare(model, "graph", None, x)
    for run in (once, checkpointed(False)):
        loss = run(prepared.eval(), x)
        with Kernels() as backward:
            loss.backward()
        assert "_fold_gradients" in backward.names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU6(),
        nn.ReLU6(inplace=True),
        Function(lambda _, x: F.relu6(x)),
        nn.Hardtanh(),
        nn.Hardtanh(-0.3, 0.7),
    ],
    ids=["ReLU6", "in place", "relu6", "hardtanh", "inexact bounds"],
)
def test_a_clamp_is_fused_into_the_quantizer(activation, dtype):
    x, layer = (9 * torch.randn(50, 8)).to(dtype), nn.Linear(8, 8).to(dtype)
    quantizer, prepared = prepare(nn.Sequential(layer, activation), "graph", None, x)
    with quantizer.training_mode():
        of_x, of_weight, of_y = map(
            copy.deepcopy,
            sorted(
                quantizer.quantizers().values(),
                key=lambda q: ("input", "weight", "output").index(q.name.split(".")[-1]),
            ),
        )
        with Kernels() as kernels:
            fused = prepared(x)
    apart = of_y(activation(F.linear(of_x(x), of_weight(layer.weight), layer.bias)))
    assert_same_bits(fused, apart)
    assert_same_bits(*(torch.autograd.grad(y.sum(), layer.weight)[0] for y in (fused, apart)))
    is_inexact = dtype == torch.bfloat16 and getattr(activation, "min_val", 0) == -0.3
    assert any("hardtanh" in name or "relu6" in name for name in kernels.names) == is_inexact
