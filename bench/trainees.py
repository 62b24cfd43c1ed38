"""One network in float, and prepared for QAT by qk and by each of its peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import qk
import qk.quantization
from allocator import gpu_memory_of, memory_of  # type: ignore[import-not-found]  # it is in tests/
from contest import Contest
from networks import MobileNetV2, ResNet18  # type: ignore[import-not-found]
from rows import Layout
from workload import normal


class Trainee(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]  # runs a forward pass


def _training_step(trainee: Trainee) -> Callable[[], Tensor]:
    """Gives the loss. The learning rate is 0, so that every turn does the same work on the same numbers."""
    optimizer = torch.optim.SGD(trainee.model.parameters(), lr=0.0)

    def step() -> Tensor:
        (loss := trainee.loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _captured(step: Callable[[], Tensor]) -> Callable[[], None]:
    """The same step, replayed from a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def training_contest(trainees: dict[str, Trainee], **fields: Any) -> Contest:
    steps: dict[str, Any] = {name: _training_step(trainee) for name, trainee in trainees.items()}
    memory = {}
    for name, trainee in trainees.items():
        memory[name] = (memory_of if steps[name]().is_cpu else gpu_memory_of)(trainee.loss)
        trainee.model.zero_grad()
    if next(trainees["qk"].model.parameters()).is_cuda:
        steps |= {f"{name} in a CUDA graph": _captured(steps[name]) for name in ("float", "qk")}
    ours = steps.pop("qk")
    baselines = {name: steps.pop(name) for name in [*steps] if name.startswith(("float", "qk"))}
    return Contest(ours, steps, baselines, share=1, step=0.3, memory=memory, **fields)


def _by_quantizer(
    stack: ExitStack, library: ModuleType, model: nn.Module, x: Tensor, config: Any
) -> nn.Module:
    quantizer = library.Quantizer(deepcopy(model), config)
    prepared: nn.Module = quantizer.prepare((x,))
    stack.enter_context(quantizer.training_mode())
    return prepared


def _by_torch(model: nn.Module, x: Tensor, frozen: bool) -> nn.Module:
    from torch.ao.nn.intrinsic.qat import freeze_bn_stats
    from torch.ao.quantization import get_default_qat_qconfig_mapping, quantize_fx

    prepared = quantize_fx.prepare_qat_fx(
        deepcopy(model).train(), get_default_qat_qconfig_mapping("x86"), (x,)
    )
    return prepared.apply(freeze_bn_stats) if frozen else prepared


def _by_torchao(model: nn.Module, x: Tensor) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e import (
        _xnnpack_quantizer as xnnpack,
    )  # its x86 one fails on a ReLU that runs twice

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared: nn.Module = prepare_qat_pt2e(torch.export.export(deepcopy(model), (x,)).module(), quantizer)
    return prepared


def _frozen(graph: Any) -> Any:
    """As torchao's guide freezes an exported model: the sixth argument of a batch norm is `training`."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default):
        node.update_arg(5, False)
    graph.recompile()
    return graph


@contextmanager
def convolutional(layout: Layout, device: str = "cpu") -> Iterator[dict[str, Trainee]]:
    """int8 weights and activations. Float's batch norm is live even where the others' is frozen.

    A GPU's row does without the two peers that take longest to prepare, since it may have only minutes.
    """
    x, frozen = normal(layout, device), layout.name.endswith("frozen")
    model = (ResNet18() if layout.name.startswith("ResNet") else MobileNetV2()).to(device)
    labels = torch.arange(len(x), device=device)
    with torch.no_grad():  # ranges start from the running statistics, which must therefore fit the data
        for _ in range(40):
            model(x)

    def loss(model: nn.Module) -> Tensor:
        return nn.functional.cross_entropy(model(x), labels)

    def saving_loss(model: nn.Module) -> Tensor:
        with qk.save_codes():
            return loss(model)

    schedule = qk.quantization.config.QATSchedule(freeze_batch_norm=0) if frozen else None
    everywhere = qk.quantization.ModuleQuantizerConfig(qat_schedule=schedule)
    config = partial(qk.quantization.QuantizerConfig, global_config=everywhere)
    with ExitStack() as stack:
        prepare, freeze = partial(_by_quantizer, stack), _frozen if frozen else lambda graph: graph
        models = {
            "float": model,
            "qk": prepare(qk.quantization, model, x, config()),
            "qk without codes": prepare(qk.quantization, model, x, config(save_codes=False)),
            "torch": _by_torch(model, x, frozen),
        }
        if x.is_cpu:
            import coreai_opt.quantization as coreai

            models["torchao"] = freeze(_by_torchao(model, x))
            models["coreai-opt"] = freeze(prepare(coreai, model, x, coreai.QuantizerConfig()))
        accelerated = qk.accelerate(deepcopy(models["torch"]))
        trainees = {name: Trainee(each, partial(loss, each)) for name, each in models.items()}
        yield {**trainees, "qk.accelerate": Trainee(accelerated, partial(saving_loss, accelerated))}


# The layers of SmolLM2-135M, and those of Llama 3.2 1B.
_LLAMA_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
_LLAMAS = {"cpu": ((576, 1536, 9, 3), torch.float32), "cuda": ((2048, 8192, 32, 8), torch.bfloat16)}


@contextmanager
def llama(layout: Layout, device: str = "cpu") -> Iterator[dict[str, Trainee]]:
    """Four layers. Weights are int4 in groups of 32, and inputs int8 by token."""
    import transformers
    from torchao.quantization import qat, quantize_

    sizes, dtype = _LLAMAS[device]
    shape: Any = dict(zip(_LLAMA_SIZES, sizes, strict=True))
    config = transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=4, use_cache=False, **shape)
    with torch.device(device):
        model, x = (
            nn.Module.to(transformers.LlamaForCausalLM(config), dtype),
            torch.randint(1024, layout.shape),
        )

    int4 = torch.int4  # type: ignore[attr-defined]

    def eager(library: Any, weight: Any, tokens: Any, **options: Any) -> Any:
        of_weight = library.QuantizationSpec(dtype=int4, granularity=weight)
        of_input = library.QuantizationSpec(
            qscheme="asymmetric", granularity=tokens, qparam_calculator_cls="dynamic"
        )
        linear = library.ModuleQuantizerConfig(
            op_state_spec={"weight": of_weight}, op_input_spec={0: of_input}, op_output_spec=None
        )
        return library.QuantizerConfig(
            global_config=None, module_type_configs={nn.Linear: linear}, execution_mode="eager", **options
        )

    ours = qk.quantization.spec.PerBlockGranularity(block_size=32), qk.quantization.spec.PerTokenGranularity()
    of_input = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    of_weight = qat.IntxFakeQuantizeConfig(int4, group_size=32)
    quantize_(
        by_torchao := deepcopy(model), qat.QATConfig(activation_config=of_input, weight_config=of_weight)
    )
    with ExitStack() as stack:
        prepare = partial(_by_quantizer, stack)
        models = {
            "float": model,
            "qk": prepare(qk.quantization, model, x, eager(qk.quantization, *ours)),
            "qk without codes": prepare(
                qk.quantization, model, x, eager(qk.quantization, *ours, save_codes=False)
            ),
            "torchao": by_torchao,
        }
        if x.is_cpu:
            import coreai_opt.quantization as coreai

            groups = coreai.spec.PerBlockGranularity(axis=1, block_size=32)
            theirs = eager(coreai, groups, coreai.spec.PerChannelGranularity(axis=1))
            models["coreai-opt"] = prepare(coreai, model, x, theirs)
        yield _predicting(x, models)


@contextmanager
def smollm2(layout: Layout) -> Iterator[dict[str, Trainee]]:
    """The whole of the example's model, with random weights. The layers' are int4 in groups of 32."""
    import transformers
    from torchao.quantization import qat, quantize_

    shape: Any = dict(zip(_LLAMA_SIZES, _LLAMAS["cpu"][0], strict=True))
    shape |= {"vocab_size": 49152, "num_hidden_layers": 30, "tie_word_embeddings": True, "use_cache": False}
    model, x = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)),
        torch.randint(49152, layout.shape),
    )
    of_weight = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)  # type: ignore[attr-defined]
    quantize_((by_torchao := deepcopy(model)).model, qat.QATConfig(weight_config=of_weight))
    with ExitStack() as stack:
        ours = _by_quantizer(
            stack, qk.quantization, model, x, qk.quantization.QuantizerConfig.presets.llm("int4_group")
        )
        yield _predicting(x, {"float": model, "qk": ours, "torchao": by_torchao})


def _predicting(tokens: Tensor, models: dict[str, Any]) -> dict[str, Trainee]:
    def loss(model: nn.Module) -> Any:
        return model(tokens, labels=tokens).loss

    return {name: Trainee(each, partial(loss, each)) for name, each in models.items()}
