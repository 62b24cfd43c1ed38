"""Run every back end that is present against the reference, on this hardware."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import qk
from qk._formats import AffineFormat
from qk._ops.backends import why_missing
from qk._ops.native import _C
from qk._text import format_table
from qk._training import State, Step, observe
from qk._training.step import direct, observe_and_fake_quant

Check = Callable[[str], list[Tensor]]
_SHAPE = (6, 40, 67)  # an odd size, so that there is a tail
_LEARNED = "LSQ sums"


def _random(device: str, shape: tuple[int, ...], bits: int) -> Tensor:
    """Integers of every magnitude up to 2^bits, the same on every device."""
    generator = torch.Generator().manual_seed(bits)
    values = torch.randint(-(2**bits), 2**bits, shape, generator=generator)
    return (values >> torch.randint(bits, shape, generator=generator)).to(device, torch.int32)


def _floats(device: str) -> Tensor:
    """Rich in ties, with the special values first."""
    x = _random(device, _SHAPE, 13) / 64
    x[0, 0, :6] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -0.0, 1e-40])
    return x


def _channels(device: str, axis: int) -> tuple[Tensor, Tensor]:
    zero_point = _random(device, (_SHAPE[axis],), 4)
    return torch.tensor([0.25, 0.3, 0.5, 0.11], device=device)[zero_point % 4], zero_point


def _quant(device: str) -> list[Tensor]:
    x, grid = _floats(device), torch.full((6, 40, 3), 0.25, device=device)
    return [
        qk.quant(x, 0.25, 3),
        qk.quant(x.half(), *_channels(device, 2), axis=2, divide=True, dtype=torch.uint8),
        qk.quant(x.bfloat16(), grid, block_size=(1, 1, 32), rounding="half_away", quant_min=-8),
    ]


def _dequant(device: str) -> list[Tensor]:
    x = _random(device, _SHAPE, 31)
    return [
        qk.dequant(x, 0.3, -(2**31)),
        qk.dequant(x.char(), *_channels(device, 1), axis=1, dtype=torch.bfloat16),
    ]


def _fake_quant(device: str) -> list[Tensor]:
    x = _floats(device).requires_grad_()
    y = qk.fake_quant(x, *_channels(device, 1), axis=1)
    return [y, *torch.autograd.grad(y, x, x.detach()), qk.fake_quant(x.double(), 0.3, rounding="ceil")]


def _learned(device: str) -> list[Tensor]:
    scale, zero_point = (p.float().requires_grad_() for p in _channels(device, 1))
    y = qk.fake_quant(_floats(device).nan_to_num(), scale, zero_point, -8, 7, axis=1)
    return list(torch.autograd.grad(y.sum(), (scale, zero_point)))


def _gated(device: str) -> list[Tensor]:
    x, results = _floats(device).requires_grad_(), []
    for on in (0, 1):
        enabled = torch.tensor([on], device=device)
        y = torch.ops.qk.gated_fake_quant(x, *_channels(device, 2), axis=2, enabled=enabled, relu=True)
        results += [y, *torch.autograd.grad(y, x, x.detach())]
    return results


def _observed(x: Tensor, step: Step) -> list[Tensor]:
    """A batch observed, and then a second one observed and quantized."""
    state = State.unobserved(step.format.groups(x) or (), x.device)
    observe(x.flip(0), step, state)
    x = (x * 0.5).requires_grad_()
    y = observe_and_fake_quant(x, step, state, None)
    return [y, *torch.autograd.grad(y, x, x.detach()), *state[:4]]


def _observe(device: str) -> list[Tensor]:
    x, int8 = _floats(device), AffineFormat.of(torch.int8)
    rows = x[..., :64].bfloat16()
    return [
        *_observed(x.clamp(max=1e3), Step(int8, "average", averaging_constant=0.3)),
        *_observed(x.half(), Step(int8._replace(axis=1), "blend", relu=True)),
        *_observed(rows, Step(int8._replace(axis=2, symmetric_zero_point=0))),
        *_observed(rows, Step(int8._replace(block_size=(1, 1, 32)), "latest")),
        *_observed(rows, Step(int8._replace(block_size=(1, 1, -1), rounding="floor", divide=True))),
    ]


def _saved_codes(device: str) -> list[Tensor]:
    """A clamp and codes, the way back from those, and a fold with its gradients."""
    x, int8 = _floats(device), AffineFormat.of(torch.int8)
    state = State.unobserved((), x.device)
    y, mask, codes, has_code = direct().encode(x, *state[:4], with_mask=True, clamp_max=6.0)
    decoded = direct().decode(codes.view(x.shape), state.scale, state.zero_point, has_code)
    state, fold = State.unobserved(x.shape[1:2], x.device), (_channels(device, 1)[0].float(), True)
    unfolded = observe_and_fake_quant(x, Step(int8._replace(axis=1)), state, None, fold)
    gradients = direct().fold_gradients_in_place(
        y.clone(), mask, y.stride(), unfolded, _channels(device, 0)[0].float()
    )
    return [y, mask, codes, has_code, decoded, unfolded, *state[:4], *gradients]


def _formats(device: str) -> list[Tensor]:
    """A tensor scale would spread the special values, so its formats go without them."""
    results = []
    for name in (*qk.FORMATS, "mxfp4,block=8x1"):
        x = _floats(device)[name.startswith("nvfp4") :, :, :64].repeat(1, 1, 2).bfloat16()
        codes, *stored = qk.block_quant(x, name)
        g = qk.tensor_scale(x, name) if name.startswith("nvfp4") else None
        results += [qk.block_fake_quant(x, name), qk.block_dequant(codes, stored[0], stored[1], name, g)]  # type: ignore[arg-type]
    packed = qk.pack(codes, 4, "halves")
    return [*results, packed, qk.unpack(packed, 3), qk.fake_quant(_floats(device), 0.3, element="e3m2")]


def _requant(target: str) -> Check:
    def check(device: str) -> list[Tensor]:
        scale, bias = _channels(device, 2)
        return [qk.requant(_random(device, _SHAPE, 31), scale, 1, 2.0, -2, axis=2, bias=bias, target=target)]

    return check


def _requant_fixed(device: str) -> list[Tensor]:
    shift = torch.arange(_SHAPE[2], device=device) % 63
    return [
        qk.requant_fixed(
            _random(device, _SHAPE, 31), 1518500250, shift, axis=2, clamp=False, dtype=torch.int32
        )
    ]


def _ascend(device: str) -> list[Tensor]:
    x, lanes = _random(device, (50, 48), 15), [qk.ascend.DeqScale(0.1 * lane, lane) for lane in range(16)]
    return [
        qk.ascend.cast_deq(x.short(), lanes, half_block=True),
        qk.ascend.cast_half(x, 3.1),
        qk.ascend.add_deq_relu(x, x, 0.1),
    ]


def _checks() -> dict[str, Check]:
    one_name_each = {target: name for name, target in reversed(list(qk.TARGETS.items()))}
    return {
        "quant": _quant,
        "dequant": _dequant,
        "fake_quant": _fake_quant,
        "gated_fake_quant": _gated,
        _LEARNED: _learned,
        "observe": _observe,
        "codes and folding": _saved_codes,
        "block formats": _formats,
        **{f"requant, {name}": _requant(name) for name in sorted(one_name_each.values())},
        "requant_fixed": _requant_fixed,
        "ascend": _ascend,
    }


def _mismatches(actual: Tensor, expected: Tensor, exact: bool) -> int:
    actual = actual.cpu()
    if not exact:
        return int((~torch.isclose(actual, expected, rtol=1e-4, atol=1e-2)).sum())
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    return int((~(same | (actual.isnan() & expected.isnan()))).sum())


@contextmanager
def _running_on(backend: str, isa: str) -> Iterator[None]:
    previous = _C.active_isa()
    _C.choose_isa(isa)
    try:
        with qk.use_backend(backend):
            yield
    finally:
        _C.choose_isa(previous)


def run() -> int:
    # column: (back end, device, ISA)
    columns = {isa: ("native", "cpu", isa) for isa, missing in _C.isas().items() if not missing}
    absent = []
    for column, backend, device in [
        ("cuda", "native", "cuda"),
        ("triton", "triton", "cuda"),
        ("triton interpreter", "triton", "cpu"),
    ]:
        if reason := why_missing(backend, device):
            absent.append(f"Not run: {column}, as {reason}.")
        else:
            columns[column] = backend, device, _C.active_isa()

    rows = [["", *columns]]
    for name, check in _checks().items():
        with qk.use_backend("reference"):
            expected = check("cpu")
        rows.append([name])
        for backend, device, isa in columns.values():
            with _running_on(backend, isa):
                wrong = sum(
                    _mismatches(a, e, name != _LEARNED) for a, e in zip(check(device), expected, strict=True)
                )
            rows[-1].append(f"{wrong} WRONG" if wrong else "ok")

    passed = all(cell == "ok" for row in rows[1:] for cell in row[1:])
    verdict = (
        "Every back end that ran matches the reference."
        if passed
        else "Some results differ from the reference."
    )
    print(format_table(rows), "", *absent, verdict, sep="\n")
    return 0 if passed else 1
