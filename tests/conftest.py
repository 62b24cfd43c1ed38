"""The `backend` fixture runs a test once for each way in which the ops can run on this machine."""

from contextlib import ExitStack

import pytest
import torch
from hypothesis import HealthCheck, settings

import qk
from qk import _C
from qk._ops.backends import why_missing
from seeding import pytest_collectstart, seed  # noqa: F401

settings.register_profile(
    "qk", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("qk")

ISAS = [isa for isa, missing in _C.isas().items() if not missing]

# name: (back end, device)
RUNNERS = {
    **dict.fromkeys(ISAS, ("native", "cpu")),
    "reference": ("reference", "cpu"),
    "triton-interpreter": ("triton", "cpu"),
    "cuda": ("native", "cuda"),
    "triton": ("triton", "cuda"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--backends", help=f"comma-separated, from {', '.join(RUNNERS)}; by default, all that can run"
    )


def pytest_configure():
    if not why_missing(*RUNNERS["triton-interpreter"]):
        from triton_interpreter import hurry

        hurry()


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    missing = {name: why_missing(*runner) for name, runner in RUNNERS.items()}
    asked = metafunc.config.getoption("--backends")
    names = asked.split(",") if asked else [name for name in RUNNERS if not missing[name]]
    for name in names:
        if reason := missing.get(name, "there is none of that name"):
            raise pytest.UsageError(f"cannot test the back end {name}: {reason}")
    if "kernel_backend" in metafunc.fixturenames:
        names = [name for name in names if name != "reference"]
    metafunc.parametrize("backend", names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "backend" in item.fixturenames:
            item.add_marker("on_backend")


@pytest.fixture
def backend(request):
    """Switches to the back end, and makes its device the default for new tensors. Gives its name."""
    name, device = RUNNERS[request.param]
    with ExitStack() as stack:
        stack.callback(_C.choose_isa, _C.active_isa())
        if request.param in ISAS:
            _C.choose_isa(request.param)
        stack.enter_context(qk.use_backend(name))
        if device != "cpu":
            stack.enter_context(
                torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
            )
            stack.enter_context(torch.device(device))
        yield request.param


@pytest.fixture
def kernel_backend(backend):
    """For comparisons with the reference: every back end but that."""
    return backend


@pytest.fixture
def host_backend(backend):
    """For checks of parameters' values, which are made only where the host can read them."""
    with torch.device("cpu"):
        if RUNNERS[backend][1] != "cpu":
            pytest.skip("values in GPU tensors are not checked")
        yield backend


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and restores the count afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
