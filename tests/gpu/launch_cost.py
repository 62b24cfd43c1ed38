"""Prints the time that a repeated call spends on the host before Triton's launcher, with no GPU."""

import timeit
import warnings
from functools import partial

import torch
import triton

from absent_gpu import h100
from qk._ops import backends

ops = torch.ops.qk


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def step(x, *groups, **options):
    state = empty(*groups), empty(*groups), empty(*groups), empty(*groups, dtype=torch.int32)
    flags = {name: empty(1, dtype=torch.uint8) for name in ("enabled", "fake_quant_enabled")}
    return partial(ops._observe_fake_quant.default, x, *state, with_mask=True, **flags, **options)


def calls():
    x, sums = empty(4096, 4096), empty(4096, 4096, dtype=torch.int32)
    scale, zero_point = empty(4096), empty(4096, dtype=torch.int32)
    mask = empty(x.numel() // 32, dtype=torch.int32)
    return {
        "requant, with numbers": partial(ops.requant.scalar, sums, 0.01, 0, 0.5, 3),
        "quant, by rows": partial(ops.quant.default, x, scale, zero_point, axis=0),
        "fake_quant with the mask": partial(ops._fake_quant_with_mask.default, x, scale, zero_point, axis=0),
        "its gradient": partial(ops._straight_through.default, x, mask, x.stride()),
        "LSQ, by rows": partial(ops._lsq.default, empty(4096, 4096), x, scale, zero_point, axis=0),
        "observe and fake-quant, by rows": step(x, 4096, axis=0),
        "observe and fake-quant, per tensor": step(x),
    }


def main():
    triton.runtime.driver.set_active(h100())
    library = torch.library.Library("qk", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        backends._register(library, "Meta")
    backends._usable.add("meta")
    # On the meta device torch allocates and reduces in Python, which it does not on a GPU.
    torch._meta_registrations._meta_lib_dont_use_me_use_register_meta._destroy()
    torch.Tensor.amin = lambda tensor, dim: tensor.new_empty(tensor.shape[1:])

    # The machine's pace drifts, so the calls take turns, and each keeps its best.
    timed = {}
    for name, call in calls().items():
        op = call.func.__name__.removesuffix(".default")
        timed[name, "qk"] = partial(backends._route, op, *call.args, **call.keywords)
        timed[name, "all"] = call
    rounds = [{key: timeit.timeit(call, number=100) * 1e4 for key, call in timed.items()} for _ in range(100)]

    print("| Call | µs of Python | µs with torch's dispatcher |\n|---|---|---|")
    for name in calls():
        own, whole = (min(times[name, part] for times in rounds) for part in ("qk", "all"))
        print(f"| {name} | {own:.0f} | {whole:.0f} |")


if __name__ == "__main__":
    main()
