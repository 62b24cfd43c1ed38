"""FSDP2 and tensor parallelism in two processes, against one."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from quantizer_support import assert_same, batch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qk
from language_models import TOKENS, tiny, with_lora
from qk.quantization import ModuleQuantizerConfig, QuantizationSpec, Quantizer, QuantizerConfig
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, PerTokenGranularity
from qk.quantization.spec._factory import make_quantizer
from ranks import as_rank, run_on_two_ranks

llm = QuantizerConfig.presets.llm
W4 = QuantizerConfig.presets.w4_per_block(execution_mode="eager")


@pytest.mark.integration
def test_two_ranks(tmp_path):
    run_on_two_ranks(__file__, tmp_path)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train(quantizer, model, loss, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    with quantizer.training_mode():
        for _ in range(steps):
            loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {key: whole(value) for key, value in model.state_dict().items()}


def check_fsdp(mesh, folder, kind, config, order):
    """Both ranks get one batch, so that their mean gradient has the bits of one process's."""

    def shard(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)

    def loss(model):
        return model(TOKENS, labels=TOKENS).loss

    alone = Quantizer(tiny(kind, torch.bfloat16, tie_word_embeddings=True), config)
    expected = train(alone, alone.prepare(TOKENS), loss)
    model = tiny(kind, torch.bfloat16, tie_word_embeddings=True)
    weights, quantizer = model.state_dict(), Quantizer(model, config)
    if order == "meta":
        model.to("meta").tie_weights()
    if order == "shard first":
        shard(model)
    quantizer.prepare(TOKENS.to(model.device))
    if order != "shard first":
        shard(model)
    if order == "meta":
        model.to_empty(device="cpu")
        model.model.rotary_emb = tiny(kind, torch.bfloat16).model.rotary_emb
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(distribute_tensor(weights[name], mesh, parameter.placements))
    assert quantizer.quantizers().keys() == alone.quantizers().keys()
    assert_same(train(quantizer, model, loss), expected)
    assert_same(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), expected)

    with pytest.raises(ValueError, match="cannot copy a sharded model"):
        quantizer.finalize()
    if config is not W4:
        quantizer.export_compressed_tensors(ours := folder / order)
        alone.export_compressed_tensors(theirs := folder / f"{order}, alone on {dist.get_rank()}")
        assert all((ours / file.name).read_bytes() == file.read_bytes() for file in theirs.iterdir())


def check_adapters_as_units(mesh, own_rows, steps):
    """As transformers' Trainer shards them."""
    states = []
    for rows in (slice(None), own_rows):
        quantizer = Quantizer(model := with_lora(tiny(), init_lora_weights=False), llm("int4_group"))
        quantizer.prepare(TOKENS)
        units = [
            module for name, module in model.named_modules() if name.endswith(("A.default", "B.default"))
        ]
        for module in (*units, model) if states else ():
            fully_shard(module, mesh=mesh)
        states.append(train(quantizer, model, lambda model, x=TOKENS[rows]: model(x, labels=x).loss, steps))
    torch.testing.assert_close(*states)


SPECS = [
    *(QuantizationSpec(format=name) for name in qk.FORMATS),
    QuantizationSpec(qscheme="asymmetric"),
    QuantizationSpec(granularity=PerChannelGranularity()),
    QuantizationSpec(granularity=PerBlockGranularity(block_size=32)),
    QuantizationSpec(dtype=torch.float8_e4m3fn, granularity=PerChannelGranularity()),
    QuantizationSpec(granularity=PerTokenGranularity()),
]


def check_one_quantizer(mesh, spec, placement, dtype):
    torch.manual_seed(0)
    is_weight = not isinstance(spec.granularity, PerTokenGranularity)
    ours, alone = (make_quantizer(spec, is_weight, 0, 1) for _ in range(2))
    for gain in (1, 3):
        x = (torch.randn(7, 256) * gain).to(dtype).requires_grad_()
        sharded = distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
        y, expected = ours(sharded), alone(x)
        assert y.placements == (Replicate() if placement.is_partial() else placement,)
        assert_same(y.full_tensor(), expected)
        for result in (y.full_tensor(), expected):
            result.backward(x.detach())
        assert_same(sharded.grad.full_tensor(), x.grad)
    assert_same(ours.state_dict(), alone.state_dict())


def mlp(width=128):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64))


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def check_tensor_parallel(mesh, config):
    """A row-parallel layer sums in another order, so only the first layer's state has the same bits."""
    x, states = batch(0, (64,)), []
    for model in (split(mlp(), mesh), mlp()):
        quantizer = Quantizer(model, config, process_group=dist.group.WORLD)
        states.append(train(quantizer, quantizer.prepare(x), lambda model: model(x).square().mean()))
    torch.testing.assert_close(*states)
    assert not torch.equal(states[0]["0.weight"], mlp()[0].weight)


def check_refusals(mesh):
    x = batch(0, (64,))
    with pytest.raises(
        RuntimeError, match=r"'2.weight' has blocks of 32 .* a block would be split. .* divides 48"
    ):
        Quantizer(split(mlp(96), mesh), llm("int4_group")).prepare(x)
    learned = ModuleQuantizerConfig(None, None, {"weight": QuantizationSpec(qparam_calculator_cls="learned")})
    with pytest.raises(RuntimeError, match="cannot take a DTensor"):
        Quantizer(split(mlp(), mesh), QuantizerConfig(learned, execution_mode="eager")).prepare(x)
    with pytest.raises(ValueError, match="graph mode cannot capture a sharded model"):
        Quantizer(split(mlp(), mesh)).prepare(x)
    prepared = Quantizer(mlp(), llm("mxfp4")).prepare(x)
    with pytest.raises(AttributeError, match="Apply tensor parallelism first"):
        split(copy.deepcopy(prepared), mesh)
    with pytest.raises(RuntimeError, match="Apply tensor parallelism first"):
        parallelize_module(prepared[0], mesh, ColwiseParallel())(x)


if __name__ == "__main__":
    warnings.filterwarnings("error", category=UserWarning, module="qk")
    with as_rank() as (rank, folder):
        mesh = dist.init_device_mesh("cpu", (2,))
        for spec in SPECS:
            for placement in (Shard(0), Shard(1), Replicate(), Partial()):
                for dtype in (torch.float32, torch.bfloat16):
                    check_one_quantizer(mesh, spec, placement, dtype)
        for config in (
            llm("float8_row", "int8_token"),
            llm("nvfp4"),
            W4,
            QuantizerConfig(execution_mode="eager"),
        ):
            check_tensor_parallel(mesh, config)
        check_refusals(mesh)
        check_adapters_as_units(mesh, slice(None), steps=3)
        # A mean over ranks rounds otherwise than one over rows, which a second step would magnify.
        check_adapters_as_units(mesh, slice(rank, rank + 1), steps=1)
        for order in ("shard first", "prepare first", "meta"):
            check_fsdp(mesh, folder, "Llama", llm("int4_group"), order)
            check_fsdp(mesh, folder, "Mixtral", W4, order)
