"""Graph mode from end to end: capture, match, settle the grids, and build the module."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from qk.quantization._graph.capture import capture, fixed_batch
from qk.quantization._graph.grids import Grids
from qk.quantization._graph.matching import annotate
from qk.quantization._graph.modes import Modes, compare_modes
from qk.quantization._graph.module import (
    ANCHOR,
    GraphModel,
    PreparedGraph,
    PreparedSequence,
    Scope,
    Variants,
    attach,
)
from qk.quantization._graph.overrides import overrides_train, pins_of
from qk.quantization._graph.plain import Constants, main_device
from qk.quantization._graph.plan import Plan
from qk.quantization._graph.program import Program
from qk.quantization._graph.report import left_float, unmatched_products
from qk.quantization._graph.rewrite import inference_graph, running_graph
from qk.quantization._graph.tree import is_plain_norm, is_torch_leaf, mirror
from qk.quantization._names import first_few
from qk.quantization._placement import Placement
from qk.quantization.config import QuantizerConfig
from qk.quantization.config._resolve import resolve


def place(
    model: nn.Module, config: QuantizerConfig, inputs: tuple[Any, ...], dynamic_shapes: Any
) -> Placement:
    """A new module that shares the model's parameters and buffers. The model is left as it was."""
    configs = resolve(config, model)
    constants = Constants(main_device(model, inputs))
    captures = capture(model, inputs, dynamic_shapes, constants)
    if dynamic_shapes is None and (size := fixed_batch(captures)) is not None:
        _warn(f"the model's code fixes its first input's first size, so the prepared model takes only {size}")
    if any(each.checkpoints for each in captures):
        _warn(
            "graph mode drops checkpoint() and saved-tensor hooks inside the forward, so training will take "
            "more memory. execution_mode='eager' keeps them"
        )
    custom = [
        name for name, module in model.named_modules() if not (is_torch_leaf(module) or is_plain_norm(module))
    ]
    modes = compare_modes(captures, custom)

    deployed = captures[0]
    unquantized = GraphModel(deployed.convention, deployed.graph)
    _furnish(unquantized, model, constants)
    annotate(modes, configs, unquantized)
    if products := unmatched_products(deployed.graph, configs):
        _warn(
            f"these weights stay float, since no pattern has their matrix product: {first_few(products)}. "
            "Register one, or use execution_mode='eager'"
        )
    grids = Grids(deployed.graph, configs, config.global_config)
    plan = Plan(deployed.graph, grids, model, constants.device, config.quantize_bias)

    variants = _variants(plan, modes)
    if idle := _idle_in_training(plan, variants):
        _warn(f"{', '.join(idle)} run only in eval mode: set their ranges in calibration_mode()")
    kind = PreparedSequence if isinstance(model, nn.Sequential) else PreparedGraph
    prepared = kind(deployed.convention, inference_graph(plan, modes), variants)
    _furnish(prepared, model, constants)
    _pin_modes(prepared, model)
    for path, module in plan.modules.items():
        attach(prepared, path, module.train(model.training))
    return Placement(prepared, list(plan.sites.values()), plan.norms, left_float(plan, modes, configs))


def _furnish(root: GraphModel, model: nn.Module, constants: Constants) -> None:
    mirror(model, root)
    root.register_buffer(ANCHOR, root.get_buffer(ANCHOR).to(constants.device), persistent=False)
    for name, tensor in constants.tensors.items():
        root.register_buffer(name, tensor, persistent=False)


def _pin_modes(prepared: PreparedGraph, model: nn.Module) -> None:
    for name, module in model.named_modules():
        if overrides_train(module) and isinstance(scope := prepared.get_submodule(name), Scope):
            scope._qk_pins = {mode: pins_of(module, mode) for mode in (False, True)}


def _variants(plan: Plan, modes: Modes) -> Variants:
    programs = {}
    for index, each in enumerate(modes.captures):
        flags = tuple(each.flags[name] for name in modes.watched)
        if flags not in programs:
            programs[flags] = list(flags), each.convention, Program(running_graph(plan, modes, index))
    return Variants(modes.watched, list(programs.values()))


def _idle_in_training(plan: Plan, variants: Variants) -> list[str]:
    *_, program = variants.programs[:2][-1]  # train mode's comes second, if it is not eval mode's too
    used = {node.target for node in program.graph().nodes}
    return [site.name for path, site in plan.sites.items() if path not in used]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
