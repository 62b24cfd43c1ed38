"""Two processes over gloo on loopback. They start once, and each test reads what both found."""

import copy
import datetime
import os
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.ao.quantization as tq
import torch.distributed as dist
from dropin_support import INT8, PER_CHANNEL, assert_same_state, assert_same_step, range_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qk


class Layer(nn.Module):
    def __init__(self, cls=qk.FakeQuantize, **weight_settings):
        super().__init__()
        torch.manual_seed(0)
        self.weight = nn.Parameter(torch.randn(3, 4))
        self.inputs, self.weights = cls(averaging_constant=0.5, **INT8), cls(**PER_CHANNEL, **weight_settings)

    def forward(self, x):
        return self.inputs(x) @ self.weights(self.weight).T


def batch(rank):
    return torch.tensor([[-2.0, 0, 0.5, 1] if rank == 0 else [-1.0, 0, 50, 100]])


def assert_same_on_both_ranks(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    assert_same_state(*states)


def train(model, rank, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch(rank)).sum().backward()
        optimizer.step()


def ddp_keeps_each_range_until_one_collective_merges_them(rank, folder, wrap=lambda model: model):
    layer = Layer()
    model = wrap(DistributedDataParallel(layer))
    train(model, rank, steps=1)
    layer.inputs.activation_post_process.averaging_constant = 0.01
    train(model, rank)
    assert range_of(layer.inputs) == [(-2, 1), (-1, 100)][rank]
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        qk.sync_ranges(model)
    assert all_reduce.call_count == 1
    assert range_of(layer.inputs) == (-2, 100)
    assert (layer.inputs.scale, layer.inputs.zero_point) == layer.inputs.calculate_qparams()
    assert_same_on_both_ranks(layer)


def the_same_when_compiled(rank, folder):
    ddp_keeps_each_range_until_one_collective_merges_them(
        rank, folder, lambda model: torch.compile(model, backend="aot_eager")
    )


def merging_after_the_observer_is_off_refreshes_all_but_scales_set_by_hand(rank, folder):
    model = nn.ModuleList([qk.FakeQuantize(), qk.FakeQuantize(), qk.LearnableFakeQuantize()])
    for module in model:
        module(batch(rank))
        module.disable_observer()
    model[1].scale.fill_(0.5)
    qk.sync_ranges(model)
    assert [module.scale.item() for module in model] == pytest.approx([0.4, 0.5, 0.4])


def a_rank_that_saw_nothing_has_no_say(rank, folder):
    fused = qk.accelerate(tq.FakeQuantize())
    model = nn.ModuleList(
        [fused, qk.FakeQuantize(**PER_CHANNEL, num_channels=1), qk.MinMaxObserver(), qk.FakeQuantize()]
    )
    if rank == 1:
        for module in model[:3]:
            module(batch(rank) + 2)
    qk.sync_ranges(model)
    assert (range_of(fused), model[2].min_val, model[3].scale) == ((1, 102), 1, 1)
    assert_same_on_both_ranks(model)


def a_subclassed_observers_scale_is_refreshed_too(rank, folder):
    class Subclass(qk.MinMaxObserver):
        pass

    model = nn.ModuleList(qk.FakeQuantize(Subclass) for _ in range(3))
    for module in model:
        module(batch(rank))
    model[1:].apply(tq.disable_observer)
    model[2].scale.fill_(0.5)
    qk.sync_ranges(model)
    assert [module.scale.item() for module in model] == pytest.approx([0.4, 0.4, 0.5])


def only_the_given_group_is_merged(rank, folder):
    module, groups = qk.FakeQuantize(), [dist.new_group([each]) for each in range(2)]
    module(batch(rank))
    qk.sync_ranges(module, groups[rank])
    assert range_of(module)[1] == [1, 100][rank]


def what_cannot_be_merged_is_named(rank, folder):
    model = nn.ModuleDict(
        {"other": qk.FakeQuantize(tq.HistogramObserver), "unsized": qk.FakeQuantize(**PER_CHANNEL)}
    )
    with (
        pytest.warns(UserWarning, match="left out 'other"),
        pytest.warns(UserWarning, match="'unsized', which never ran"),
    ):
        qk.sync_ranges(model)


def learned_scales_stay_alike_under_ddp(rank, folder):
    with pytest.raises(RuntimeError, match="Pass num_channels"):
        DistributedDataParallel(Layer(qk.LearnableFakeQuantize))(batch(rank))
    layer = Layer(qk.LearnableFakeQuantize, num_channels=3)
    model = DistributedDataParallel(layer)
    train(model, rank)
    qk.sync_ranges(model)
    model.apply(tq.disable_observer)
    train(model, rank)
    assert layer.inputs.scale.item() != pytest.approx(0.4, abs=1e-9)
    assert_same_on_both_ranks(layer)


def fsdp_trains_as_one_process_does(rank, folder):
    from torch.distributed.fsdp import fully_shard

    for cls in (qk.FakeQuantize, qk.LearnableFakeQuantize):
        plain = nn.Sequential(Layer(cls, num_channels=3))
        sharded = copy.deepcopy(plain)
        for module in (sharded[0], sharded):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        for model in (plain, sharded):
            train(model, rank=1)
            qk.sync_ranges(model)
            model.apply(tq.disable_observer)
            train(model, rank=1)
        whole = {
            k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in sharded.state_dict().items()
        }
        assert_same_state(whole, plain)
        assert torch.equal(sharded[0].weights.calculate_qparams()[0], plain[0].weights.calculate_qparams()[0])


def fsdp_in_bfloat16_keeps_float32_ranges(rank, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = Layer()
    fully_shard(
        model, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16)
    )
    train(model, rank)
    qk.sync_ranges(model)
    assert (range_of(model.inputs), model.weights.scale.dtype) == ((-2, 100), torch.float32)


def a_distributed_checkpoint_loads_once_the_module_is_sized(rank, folder):
    import torch.distributed.checkpoint as dcp

    saved = Layer()
    saved(batch(rank))
    qk.sync_ranges(saved)
    dcp.save(saved.state_dict(), checkpoint_id=folder / "checkpoint")
    run_in_inference_mode = Layer()
    with torch.inference_mode():
        run_in_inference_mode(batch(0))
    for loaded in (Layer(num_channels=3), run_in_inference_mode):
        state = loaded.state_dict()
        dcp.load(state, checkpoint_id=folder / "checkpoint")
        loaded.load_state_dict(state)
        assert_same_state(loaded, saved)
        assert_same_step(loaded, copy.deepcopy(saved), batch(rank))


CASES = [
    ddp_keeps_each_range_until_one_collective_merges_them,
    the_same_when_compiled,
    merging_after_the_observer_is_off_refreshes_all_but_scales_set_by_hand,
    a_rank_that_saw_nothing_has_no_say,
    a_subclassed_observers_scale_is_refreshed_too,
    only_the_given_group_is_merged,
    what_cannot_be_merged_is_named,
    learned_scales_stay_alike_under_ddp,
    fsdp_trains_as_one_process_does,
    fsdp_in_bfloat16_keeps_float32_ranges,
    a_distributed_checkpoint_loads_once_the_module_is_sized,
]


def run_cases(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "qk")
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    for case in CASES:
        try:
            case(rank, folder)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / f"{case.__name__}.{rank}").write_text(outcome)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_cases, (folder,), nprocs=2)
    return folder


@pytest.mark.integration
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_on_two_ranks(outcomes, case):
    for rank in range(2):
        outcome = (outcomes / f"{case}.{rank}").read_text()
        assert outcome == "passed", f"on rank {rank}:\n{outcome}"


def test_one_process_has_nothing_to_merge():
    module = qk.FakeQuantize()
    module(batch(0))
    qk.sync_ranges(module)
    assert range_of(module) == (-2, 1)
