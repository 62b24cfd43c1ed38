"""Runs contests under pytest-benchmark.

pytest-benchmark times qk. Between its rounds, each rival is timed in turn, so that all of them meet the same
noise. Their times are kept in `extra_info`, and so reach `--benchmark-json`, which report.py reads.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib import metadata
from statistics import median
from typing import Any

import pytest
import torch

import qk
from contest import ONE_THREAD, Contest, Timer
from qk._ops.backends import why_missing
from qk._ops.native import _C
from qk._text import format_table
from results import BEST_PEER, HEADINGS, Result
from rows import Row, parse_size

_GPU_BACKENDS = {"cuda": "native", "triton": "triton"}
_PACKAGES = ("torch", "triton", "torchao", "coreai-opt", "onnxruntime")
_results: list[Result] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("qk's rows (each option takes a comma-separated list)")
    group.addoption(
        "--op",
        help="requant, quant, dequant, fake_quant, observe, module, training, block_fake_quant and so on",
    )
    group.addoption(
        "--backend", help="ISAs, cuda or triton; by default the best ISA, and both if there is a GPU"
    )
    group.addoption("--size", help="element counts such as 1K or 16M, each to within a third")


def pytest_sessionstart() -> None:
    # glibc returns large blocks to the system until it has freed one, and then keeps those up to that size.
    # Any training run gets there at once. Without this, a row's page faults would depend on the rows before.
    torch.empty(31 << 20, dtype=torch.uint8)


def _chosen(config: pytest.Config, option: str) -> list[str]:
    return [value for value in (config.getoption(option) or "").split(",") if value]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    missing = {**_C.isas(), **{name: why_missing(kind, "cuda") for name, kind in _GPU_BACKENDS.items()}}
    names = _chosen(metafunc.config, "--backend")
    for name in names:
        if reason := missing.get(name, "there is none of that name"):
            raise pytest.UsageError(f"cannot time the back end {name}: {reason}")
    names = names or [_C.active_isa(), *(name for name in _GPU_BACKENDS if not missing[name])]
    on_gpu = metafunc.module.__name__.startswith("test_gpu")
    metafunc.parametrize("backend", [n for n in names if (n in _GPU_BACKENDS) == on_gpu], indirect=True)


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    ops = _chosen(config, "--op")
    if unknown := set(ops) - {item.callspec.params["row"].op for item in items}:
        raise pytest.UsageError(f"no row has the op {', '.join(unknown)}")
    try:
        sizes = [parse_size(size) for size in _chosen(config, "--size")]
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None

    def wanted(item: Any) -> bool:
        row, backend = item.callspec.params["row"], item.callspec.params["backend"]
        near = any(abs(row.size - size) <= size / 3 for size in sizes)
        return isinstance(backend, str) and (not ops or row.op in ops) and (not sizes or near)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    installed = {dist.name.replace("_", "-"): dist.version for dist in metadata.distributions()}
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    machine_info["qk"] = {
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {"qk": qk.__version__, **versions, "compiler": _C.COMPILER},
    }


@pytest.fixture
def backend(request: pytest.FixtureRequest) -> Iterator[str]:
    with ExitStack() as stack:
        stack.callback(_C.choose_isa, _C.active_isa())
        if request.param not in _GPU_BACKENDS:
            _C.choose_isa(request.param)
        stack.enter_context(qk.use_backend(_GPU_BACKENDS.get(request.param, "native")))
        yield request.param


@pytest.fixture
def race(benchmark: Any, row: Row, backend: str, request: pytest.FixtureRequest) -> Callable[[Contest], None]:
    threads, on_gpu = row.threads, backend in _GPU_BACKENDS
    torch.set_num_threads(threads)
    torch.manual_seed(0)

    def run(contest: Contest) -> None:
        contest.check_peers()
        if benchmark.disabled:  # every contender has been compiled and checked
            return
        ours = Timer(contest.qk, threads, on_gpu)
        rivals = {
            name: Timer(rival, 1 if name == ONE_THREAD else threads, on_gpu)
            for name, rival in {**contest.baselines, **contest.peers}.items()
        }

        def time_rivals() -> None:
            for name, rival in rivals.items():
                if name in contest.baselines or not rival.is_outclassed_by(ours):
                    rival.take_turn()
            ours.warm()

        benchmark.pedantic(ours.run, setup=time_rivals, rounds=contest.count_rounds(ours))
        must_win = {BEST_PEER: 1.0} if contest.peers and row.size >= 1e6 else {}
        result = Result(
            section=request.function.__doc__.splitlines()[0],
            name=str(row),
            op=row.op,
            size=row.size,
            out=row.out,
            backend=backend,
            seconds=benchmark.stats.stats.median / ours.calls,
            baselines={name: median(rivals[name].samples) for name in contest.baselines},
            peers={name: median(rivals[name].samples) for name in contest.peers},
            targets={**must_win, **contest.targets},
            bytes_moved=contest.bytes_moved,
            note=contest.note,
            memory={name: [*each] for name, each in contest.memory.items()},
            memory_target=contest.memory_target,
        )
        benchmark.extra_info.update(vars(result))
        _results.append(result)

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _results:
        terminalreporter.section("median microseconds per call")
        terminalreporter.line(format_table([HEADINGS, *(result.cells() for result in _results)]))
