"""The observer's step, alone and in a module."""

from functools import partial

import pytest
import torch
import torch.ao.quantization as ao

import qk
from contest import FLOOR, Contest
from floor import bare_loop
from rows import K, Layout, M, Row
from workload import normal, observer_contest

LAYOUTS = [
    Layout.flat(M),
    Layout("rows of 1,024", (K, K), axis=0),
    Layout("NCHW 56x56", (5, 64, 56, 56), axis=1),
    Layout("channels_last, 64", (5, 64, 56, 56), axis=1, channels_last=True),
    Layout("groups of 32", (K, K), group=32),
    Layout("4096x11008 by channel", (4096, 11008), axis=0),
    Layout("4096x11008 in groups of 128", (4096, 11008), group=128),
]


@pytest.mark.parametrize("row", [Row("observe", layout) for layout in LAYOUTS], ids=str)
def test_observe(race, row):
    """Observing and fake-quantizing in one call, with the mask."""
    race(observer_contest(row))


def coreai_module(axis):
    from coreai_opt.config.spec import CompressionTargetTensor
    from coreai_opt.quantization import spec

    granularity = spec.PerTensorGranularity() if axis is None else spec.PerChannelGranularity(axis=axis)
    wanted = spec.QuantizationSpec(
        dtype=torch.uint8,
        qscheme="asymmetric",
        granularity=granularity,
        qparam_calculator_cls="moving_average",
    )
    return spec.QuantizationComponentFactory.create_fake_quantizer(wanted, CompressionTargetTensor.ACTIVATION)


def saved_bits_per_element(module, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        module(x)
    return 8 * sum(sizes) / x.numel()


class Allocate(torch.autograd.Function):
    """What any op pays to have its gradient in Python."""

    forward = backward = staticmethod(lambda ctx, x: torch.empty_like(x))


TARGETS = {K: 1 / 1.5, M: 1 / 10, 16 * M: 1 / 6}


@pytest.mark.parametrize(
    "row", [Row("module", layout) for layout in (*map(Layout.flat, TARGETS), LAYOUTS[1])], ids=str
)
def test_module(race, row):
    """A fake-quant module's forward and backward pass, with the observer on."""
    x, grad, axis = normal(row.layout).requires_grad_(), normal(row.layout), row.layout.axis

    def build(library, name):
        if axis is None:
            return getattr(library, name)()
        return getattr(library, name)(library.MovingAveragePerChannelMinMaxObserver, 0, 255, ch_axis=axis)

    def step(module):
        y = module(x)
        torch.autograd.grad(y, x, grad)
        return y

    ours, fused = build(qk, "FakeQuantize"), build(ao, "FusedMovingAvgObsFakeQuantize")
    peers = {"torch": build(ao, "FakeQuantize"), "torch, fused": fused, "coreai-opt": coreai_module(axis)}
    note = "saves {:.3g} bits an element, and torch {:.3g}".format(
        *(saved_bits_per_element(m, x) for m in (ours, fused))
    )
    passes = bare_loop(x, x), bare_loop(grad, grad)
    baselines = {FLOOR: lambda: [each() for each in passes]}
    if row.size == K:
        baselines["an empty Function"] = partial(step, Allocate.apply)
    race(
        Contest(
            partial(step, ours),
            {name: partial(step, module) for name, module in peers.items()},
            baselines,
            targets=dict.fromkeys(("torch", "torch, fused"), TARGETS[row.size]),
            share=1,  # their scales differ in the last bit
            step=float(ours.scale.max()),
            bytes_moved=4 * x.nbytes,
            note=note,
        )
    )
