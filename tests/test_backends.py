"""Choosing a back end, and loading the CUDA one."""

import types

import pytest
import torch

import qk
from qk._ops import backends, native
from qk._ops.backends import definitions


@pytest.fixture
def reference_gives_seven(monkeypatch):
    monkeypatch.setattr(definitions, "quant", lambda x, *_: torch.full(x.shape, 7))
    return lambda: torch.ops.qk.quant(torch.ones(1), torch.tensor(1.0)).item()


@pytest.mark.filterwarnings("error")
def test_the_choice_governs_raw_ops_and_nests(reference_gives_seven, capfd):
    with qk.use_backend("reference"):
        assert reference_gives_seven() == 7
        with qk.use_backend("native"):
            assert reference_gives_seven() == 1
        assert reference_gives_seven() == 7
    assert reference_gives_seven() == 1
    assert capfd.readouterr().err == ""


def test_an_exception_restores_the_native_kernel_itself(reference_gives_seven):
    table = torch._C._dispatch_dump("qk::quant")
    with pytest.raises(KeyError), qk.use_backend("reference"):
        raise KeyError
    assert reference_gives_seven() == 1
    assert torch._C._dispatch_dump("qk::quant") == table


def test_a_back_end_that_is_not_there_says_why(monkeypatch):
    with (
        pytest.raises(RuntimeError, match="'cuda', but must be one of native, triton, reference"),
        qk.use_backend("cuda"),
    ):
        pass
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="the triton package is not installed"), qk.use_backend("triton"):
        pass


def test_triton_on_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda name: object())
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="set TRITON_INTERPRET=1"), qk.use_backend("triton"):
        qk.quant(torch.ones(1), 1.0)


def call_as_if_on(device, monkeypatch):
    """Routes a call as the dispatcher would for a device without a native kernel. Returns who got it."""
    elsewhere = type("Elsewhere", (torch.Tensor,), {"device": torch.device(device)})
    for name, kernels in backends._KERNELS.items():
        monkeypatch.setitem(kernels, "quant", lambda *args, name=name: name)
    return backends._route("quant", torch.ones(1).as_subclass(elsewhere), torch.tensor(1.0))


def test_a_device_without_kernels_is_pointed_to_the_reference(monkeypatch):
    with pytest.raises(RuntimeError, match=r"no kernel for mps tensors.*use_backend\('reference'\)"):
        call_as_if_on("mps", monkeypatch)
    with qk.use_backend("reference"):
        assert call_as_if_on("mps", monkeypatch) == "reference"
    for op in backends._KERNELS["reference"]:
        assert torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"qk::{op}", "MPS")


def test_another_cuda_major_version_falls_to_triton_and_says_so(monkeypatch):
    monkeypatch.setattr(native, "_C", types.SimpleNamespace(CUDA_VERSION="13.0.88", __file__=__file__))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda name: object())
    for name, value in zip(("CUDA_MISSING", "CUDA_MISMATCH"), native._load_cuda(), strict=True):
        monkeypatch.setattr(native, name, value)

    with pytest.warns(
        UserWarning, match=r"using Triton .* built for CUDA 13\.0\.88 and this torch uses 12\.8"
    ):
        assert call_as_if_on("cuda", monkeypatch) == "triton"
    with qk.use_backend("native"), pytest.raises(RuntimeError, match=r"'native' cannot run, as .* 12\.8"):
        call_as_if_on("cuda", monkeypatch)


def test_a_cuda_library_that_does_not_load_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(native, "_C", types.SimpleNamespace(CUDA_VERSION="13.0", __file__=__file__))
    monkeypatch.setattr(torch.version, "cuda", "13.1")
    with pytest.raises(ImportError, match=r"CUDA library did not load: .*libqk_cuda\.so"):
        native._load_cuda()
