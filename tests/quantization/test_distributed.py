"""Two gloo processes on loopback."""

import pytest
import torch
import torch.distributed as dist
from quantizer_support import assert_same, batch, cnn, mlp, prepare, scheduled, train_step

from qk.quantization import QuantizationSpec
from ranks import as_rank, run_on_two_ranks


@pytest.mark.integration
@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks(tmp_path):
    run_on_two_ranks(__file__, tmp_path)


def on_both_ranks(value):
    gathered = [None, None]
    dist.all_gather_object(gathered, value)
    return gathered


def check_merging(rank, mode):
    config = scheduled()
    config.op_input_spec = {"*": QuantizationSpec(qparam_calculator_cls="global_minmax")}
    quantizer, prepared = prepare(mlp(), mode, config, batch(0).clamp(-0.5, 0.5), dist.group.WORLD)
    model = torch.nn.parallel.DistributedDataParallel(prepared)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    first = next(iter(quantizer.quantizers().values()))

    def see(*maxima):
        """Later, smaller batches show whether DDP's broadcast erases what a rank has seen."""
        for peak in (maxima[rank], 0.5, 0.5):
            train_step(model, optimizer, (batch(rank) * peak).clamp(-peak, peak))
        assert on_both_ranks(float(first.max_val)) == list(maxima)

    def assert_merged(maximum):
        assert_same(*on_both_ranks(prepared.state_dict()))
        assert_same(first.scale.reshape(()), torch.tensor(maximum) / 127.5)

    with quantizer.training_mode(model):
        see(1.0, 100.0)
        quantizer.step()
        assert_merged(100.0)
        see(200.0, 100.0)
    assert_merged(200.0)
    with quantizer.calibration_mode(), torch.no_grad():
        prepared(torch.full((2, 8), 300.0 * rank))
    assert_merged(300.0)

    # A merge on the way out would wait for a rank that is not coming.
    if rank == 1:
        with pytest.raises(ZeroDivisionError), quantizer.training_mode():
            raise ZeroDivisionError
    assert on_both_ranks(rank) == [0, 1]


def check_histograms(rank, mode):
    config = scheduled()
    config.op_input_spec = {"*": QuantizationSpec(range_calculator_cls="percentile")}
    quantizer, prepared = prepare(mlp(), mode, config, batch(0), dist.group.WORLD)
    model = torch.nn.parallel.DistributedDataParallel(prepared)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    with quantizer.training_mode(model):
        for peak in (1.0 + 99 * rank, 1.0, 1.0):
            train_step(model, optimizer, batch(0).sign() * peak)
            quantizer.step()
    assert next(iter(quantizer.quantizers().values())).max_val > 95


def check_saved_codes(rank, mode, make=mlp, config=None, shape=(8,)):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        for module in [model[0], model[2]] if mode == "eager" else []:  # a graph calls no layer's hooks
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)), reshard_after_forward=True)

    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        gradients = []
        for save_codes in (True, False):
            quantizer, prepared = prepare(make(), mode, config, batch(0, shape), save_codes=save_codes)
            model = wrap(prepared)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            with quantizer.training_mode(model):
                for step in range(2):
                    train_step(model, optimizer, batch(rank + step, shape).requires_grad_())
            gradients.append([getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()])
        assert_same(*gradients)
        assert_same(*on_both_ranks(gradients[0]))


if __name__ == "__main__":
    with as_rank() as (rank, _):
        for mode in ("eager", "graph"):
            check_merging(rank, mode)
            check_histograms(rank, mode)
            check_saved_codes(rank, mode)
        check_saved_codes(rank, "graph", cnn, scheduled(freeze_batch_norm=0), (2, 4))
