"""Choosing a back end, and loading the CUDA one."""

import re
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
    place = {"device": torch.device(device), "is_cpu": False, "is_cuda": device == "cuda"}
    elsewhere = type("Elsewhere", (torch.Tensor,), place)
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


@pytest.fixture
def with_card(monkeypatch):
    """Pretends that qk was built for some architectures, and that there is one card."""

    def pretend(architectures, capability):
        monkeypatch.setattr(native, "_C", types.SimpleNamespace(CUDA_ARCHITECTURES=architectures))
        monkeypatch.setattr(native, "CUDA_MISSING", None)
        monkeypatch.setattr(native, "CUDA_MISMATCH", False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")

    yield pretend
    monkeypatch.undo()
    backends._choose(backends.chosen_backend())


@pytest.mark.parametrize(
    ("architectures", "served", "unserved"),
    [
        ("80-real", [(8, 0), (8, 9)], [(7, 5), (9, 0)]),
        ("86-real", [(8, 6), (8, 9)], [(8, 0)]),
        ("75-real 90", [(7, 5), (9, 0), (11, 0), (12, 1)], [(7, 0), (8, 0)]),
        ("90a", [(9, 0)], [(10, 0)]),
        ("100a-real", [(10, 0)], [(10, 3)]),
        ("100f", [(10, 0), (10, 3)], [(12, 0)]),
    ],
)
def test_which_cards_a_build_serves(with_card, architectures, served, unserved):
    for card in served + unserved:
        with_card(architectures, card)
        assert (backends.why_missing("native", "cuda") is None) == (card in served), card


def test_a_card_that_the_build_does_not_serve_goes_to_triton_and_says_so(with_card, monkeypatch):
    def cuda_is_routed_through_python():
        return bool(
            re.search(r"^CUDA: registered at .*\.py", torch._C._dispatch_dump("qk::quant"), re.MULTILINE)
        )

    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda name: object())
    with_card("80-real 90", (8, 6))
    backends._check_cards()
    assert not cuda_is_routed_through_python()

    with_card("80-real 90", (7, 5))
    backends._check_cards()
    with pytest.warns(
        UserWarning, match=r"using Triton .* not built for the Tesla T4; .* with 7\.5 in TORCH"
    ):
        assert call_as_if_on("cuda", monkeypatch) == "triton"
    with qk.use_backend("native"), pytest.raises(RuntimeError, match=r"'native' cannot run, as .* Tesla T4"):
        call_as_if_on("cuda", monkeypatch)
    assert cuda_is_routed_through_python()
