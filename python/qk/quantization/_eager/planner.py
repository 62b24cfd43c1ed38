"""Gives each op that the example meets its quantizers. It leaves the model alone."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qk._capture.aten import canonical
from qk._paths import Names, is_within, joined
from qk.quantization._eager.quantizers import (
    CHECKPOINTED,
    ModuleQuantizers,
    OpQuantizers,
    Weight,
    is_quantizable,
)
from qk.quantization._eager.tracer import TracedOp
from qk.quantization._op_schemas import EMBEDDING, OP_SCHEMAS, OTHER, Axes, OpSchema, schema_of_named
from qk.quantization._placement import OUTPUT, Operand, Placement, Site, Source, spec_for
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.config._resolve import ModuleSpec, OpConfig
from qk.quantization.config._roles import stacks_of
from qk.quantization.spec import FakeQuantizeImplBase, QuantizationSpec
from qk.quantization.spec._factory import placed

_LAYERS = {
    nn.Linear.forward: "linear",
    nn.Embedding.forward: "embedding",
    **{getattr(nn, f"Conv{rank}d").forward: "conv1d" for rank in (1, 2, 3)},
    **{getattr(nn, f"ConvTranspose{rank}d").forward: "conv_transpose1d" for rank in (1, 2, 3)},
}


def layer_op(module: nn.Module) -> OpSchema | None:
    """The op of a module whose forward is known to be that op alone, on its input, `weight` and `bias`."""
    forward = inspect.getattr_static(module, "forward")
    home, name = getattr(forward, "__module__", None) or "", getattr(forward, "__qualname__", None)
    is_conv1d = name == "Conv1D.forward" and home.startswith("transformers.")
    return OP_SCHEMAS.get("addmm" if is_conv1d else _LAYERS.get(forward, ""))


class StateName(NamedTuple):
    module: str
    attribute: str

    def __str__(self) -> str:
        return joined(*self)


class EagerPlanner:
    def __init__(self, placement: Placement) -> None:
        self.placement, self.configs, self.left_float = placement, placement.configs, placement.left_float
        self.modules = dict(placement.model.named_modules())
        placement.names.taken.update(self.modules)
        self.quantizers: dict[str, ModuleQuantizers] = {}  # for the modules that have a forward in Python
        self.state_names: dict[int, list[StateName]] = defaultdict(list)  # by id; a tied tensor has several
        caches = {
            op: schema_of_named(op, 1 + max(cache.op_quantizer_config.op_input_spec))
            for op, cache in self.configs.caches.items()
        }
        for name, module in self.modules.items():
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and (type(module).forward is not nn.Module.forward or "forward" in vars(module)):
                activations = (config := self.configs[name]) is not None and config._has_specs(weights=False)
                named = {op: schema_of_named(op) for op in self.configs.wanted_types(name)} | caches
                self.quantizers[name] = ModuleQuantizers(
                    name, layer_op(module) is not None, activations, named
                )
            for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    self.state_names[id(tensor)].append(StateName(name, attribute))
        # For each parameter's name, what each use of it goes through. None is a use in float.
        self.uses: dict[StateName, list[Weight | None]] = defaultdict(list)
        self.weights: dict[tuple[StateName, Site], Weight] = {}
        self._lookups: list[tuple[TracedOp, OpQuantizers]] = []
        self._op_names: dict[tuple[str, str, int], str] = {}  # as op_name_config has them
        self._taken_op_names = Names()
        self._labels: dict[OpQuantizers, str] = {}
        # What a module's spec has stood in for in every run of an op so far: an operand, or None, its output.
        self._replaced: set[tuple[OpQuantizers, int | None]] = set()

    def plan(self, seen: TracedOp) -> OpQuantizers:
        """A module that runs again has its activations' quantizers already, but may pick other weights."""
        module = self.quantizers[seen.module]
        call, is_new = self._quantizers_for(seen)
        has_own_config = module.is_layer and (self.configs.has_own(seen.module) or not seen.module)
        if seen.op is EMBEDDING and not (has_own_config or self._op_config(seen).is_wanted):
            self._lookups.append((seen, call))
            return call

        if is_new and not module.is_layer:
            self._labels[call] = self.placement.names.claim(joined(seen.module, seen.op.kind))
        label = self._labels.get(call, seen.module)
        for index, traced in seen.operands.items():
            if traced.state is not None and not (module.is_layer and index == 0):
                self._plan_state(seen, call, index)
            elif is_new or self._take_back(call, index):
                self._plan_operand(seen, call, index, label)
        if is_new or (seen.operands and self._take_back(call, None)):
            call.output = self._activation(seen, OUTPUT, joined(label, "output"))
        if is_new and self.placement.quantize_bias:
            self._plan_bias(seen, call, joined(label, "bias"))
        return call

    def _take_back(self, call: OpQuantizers, index: int | None) -> bool:
        """Whether this tensor is to be planned again, since this run of the op may not be at the edge."""
        was_replaced = (call, index) in self._replaced
        self._replaced.discard((call, index))
        return was_replaced

    def plan_edge(
        self, module: ModuleQuantizers, role: str, index: int, entry: ModuleSpec, x: Tensor
    ) -> None:
        if entry.spec is not None and (role, index) not in module.edges:
            name, op = joined(module.name, f"{role}_{index}" if index else role), self._layer_of(module.name)
            axes = op.activation_axes(
                getattr(self.modules[module.name], "weight", x).dim() if op.weights else 0
            )
            site = self.placement.add(name, entry.spec, entry.config.qat_schedule, [module.name], axes)
            module.edges[role, index] = site.quantizer.to(x.device)

    def drop_output(self, call: OpQuantizers) -> None:
        if call.output is not None:
            self.placement.remove(call.output)
            self._replaced.add((call, None))
            call.output = None

    def plan_read(self, module: str, function: str, tensor: Tensor, values: Tensor) -> bool:
        """For an input of a function that has no quantizers. Whether a module_state_spec gives it one."""
        entry = self.configs.state_spec(tensor) if is_quantizable(tensor) else None
        if entry is None or entry.spec is None:
            return False
        name, axes = self.nearest_name(id(tensor), module), OTHER.weight_axes(1, tensor.dim())
        functions = {function}
        if name.attribute in stacks_of(owner := self.modules[name.module]):
            # transformers indexes such a stack in decoding, and transposes it in training.
            axes = Axes(2, 1, 3) if getattr(owner, "is_transposed", False) else Axes(1, 2, 3)
            functions |= {"__getitem__", "transpose", "grouped_mm", "_grouped_mm"}
        owners, schedule = [name.module, module], entry.config.qat_schedule
        weight = self._use(
            name, self.placement.add(str(name), entry.spec, schedule, owners, axes, id(tensor))
        )
        for each in functions:
            if weight not in (weights := self.quantizers[module].states.setdefault(each, [])):
                weights.append(weight)
        weight.quantizer.to(tensor.device)(values)  # type: ignore[union-attr]
        return True

    def plan_expert_inputs(self) -> None:
        """For a role's config. One quantizer serves all of a mixture's products, so it can keep no state."""
        for name, config in self.configs.experts.items():
            spec = spec_for(config, OTHER, Operand(0))
            if spec is None or not self.configs.has_role(name):
                continue
            if not spec._own("format"):
                self.placement.warnings.append(
                    f"the inputs of {name} stay float, since their spec has no format"
                )
                continue
            site = self.placement.add(joined(name, "input"), spec, config.qat_schedule, [name], Axes(-1, -1))
            self.quantizers[name].expert_inputs = site.quantizer.to(
                next(self.modules[name].parameters()).device
            )

    def tie_embeddings(self) -> None:
        """An embedding that shares its table with a quantized layer shares the quantizer too."""
        for seen, call in self._lookups:
            if 1 in seen.operands and seen.operands[1].state is not None:
                self._plan_state(seen, call, 1, only_tied=True)

    def nearest_name(self, tensor_id: int, module: str) -> StateName:
        """The name by which this module most likely reached the tensor."""
        names = self.state_names[tensor_id]
        return min(names, key=lambda name: (name.module != module, not is_within(name.module, module)))

    def _layer_of(self, module: str) -> OpSchema:
        return layer_op(self.modules[module]) or OTHER

    def _op_config(self, seen: TracedOp, owner: str | None = None) -> OpConfig:
        """A parameter goes by the config of the module that owns it."""
        if (place := (seen.module, seen.key, seen.ordinal)) not in self._op_names:
            self._op_names[place] = self._taken_op_names.claim(joined(seen.module, canonical(seen.function)))
        return self.configs.for_op(
            seen.module if owner is None else owner, seen.function, self._op_names[place]
        )

    def _use(self, name: StateName, site: Site) -> Weight:
        weight = Weight(self.modules[name.module], name.attribute, site.quantizer)
        self.uses[name].append(weight := self.weights.setdefault((name, site), weight))
        return weight

    def _quantizers_for(self, seen: TracedOp) -> tuple[OpQuantizers, bool]:
        """And whether its activations still need theirs."""
        if self.configs[seen.module] is None and canonical(seen.function) not in self.configs.caches:
            self.left_float[seen.module] = "its config is None"
            return OpQuantizers(), False
        if seen.key.endswith(CHECKPOINTED):
            self.left_float[joined(seen.module, seen.op.kind)] = f"it is in {CHECKPOINTED}"
        module = self.quantizers[seen.module]
        calls = module.calls.setdefault(seen.key, [])
        if seen.ordinal < len(calls):
            return calls[seen.ordinal], False
        calls.append(OpQuantizers(module.candidates.setdefault(seen.op.kind, {}) if seen.operands else {}))
        return calls[-1], bool(seen.operands)

    def _plan_state(self, seen: TracedOp, call: OpQuantizers, index: int, only_tied: bool = False) -> None:
        traced = seen.operands[index]
        name = self.nearest_name(id(traced.state), seen.module)
        if (site := self._state_site(seen, index, name, only_tied)) is None:
            self.uses[name].append(None)
            return
        weight = self._use(name, site)
        if self.quantizers[seen.module].is_layer or traced.transposed:
            call.weights[index] = weight, traced.transposed
        elif weight not in (candidates := call.candidates.setdefault(index, [])):
            candidates.append(weight)

    def _state_site(self, seen: TracedOp, index: int, name: StateName, only_tied: bool) -> Site | None:
        state, config = seen.operands[index].state, self._op_config(seen, name.module).config
        source = Source.PARAMETER if isinstance(state, nn.Parameter) else Source.BUFFER
        spec = spec_for(config, seen.op, Operand(index, source, name.attribute))
        if (entry := self.configs.state_spec(state)) is not None:
            (spec, config), only_tied = entry, False
        elif self._op_config(seen).config is None:
            return None
        if config is None or spec is None:
            return None
        layer = self.modules[seen.module]
        if seen.op is EMBEDDING and (getattr(layer, "sparse", False) or getattr(layer, "max_norm", None)):
            self.left_float[str(name)] = "the embedding is sparse, or has a max_norm"
            return None
        try:
            if only_tied:
                own = placed(spec, True, *self._axes(seen, index)[:2])
                if self.placement.tied_site(id(state), own, config.qat_schedule) is None:
                    return None
            return self._add(seen, str(name), spec, self._axes(seen, index), config, name.module, id(state))
        except ValueError as error:
            if index in seen.op.weights and not only_tied:
                raise
            self.left_float[str(name)] = str(error)  # a spec for matrices has met a norm's gain, say
            return None

    def _plan_operand(self, seen: TracedOp, call: OpQuantizers, index: int, label: str) -> None:
        """An activation, or a computed weight such as a pruned or weight-normed one."""
        traced, is_layer = seen.operands[index], self.quantizers[seen.module].is_layer
        computed = index > 0 if is_layer else traced.constant
        operand = Operand(index, Source.COMPUTED if computed else Source.ACTIVATION)
        if is_layer and index == 1:
            operand = Operand(index, Source.PARAMETER, "weight")
        spec = spec_for(config := self._op_config(seen).config, seen.op, operand)
        if operand.name and (entry := self.configs.module_spec(seen.module, "state", operand.name)):
            spec, config = entry
        if traced.settled:
            self._replaced.add((call, index))
        if config is None or spec is None or traced.settled:
            return
        is_weight = operand.is_weight_of(seen.op)
        name = joined(label, "weight" if is_weight else "input" if is_layer else f"input_{index}")
        if is_weight and traced.sliced:
            self.left_float[name] = "it is a slice of a parameter, and may be another slice next time"
        elif is_weight:
            quantizer = self._add(seen, name, spec, self._axes(seen, index), config, seen.module).quantizer
            call.weights[index] = Weight(self.modules[seen.module], "weight", quantizer), False
        elif index == seen.op.divisor:
            self.left_float[name] = "a divisor could round to zero"
        elif (activation := self._activation(seen, operand, name)) is not None:
            call.inputs[index] = activation

    def _plan_bias(self, seen: TracedOp, call: OpQuantizers, name: str) -> None:
        def quantizer_of(index: int) -> FakeQuantizeImplBase | None:
            fixed = [call.weights[index][0]] if index in call.weights else []
            picked = [w for w in call.candidates.get(index, ()) if w.is_held_in(seen.operands[index].tensor)]
            return next((weight.quantizer for weight in (*picked, *fixed)), None)

        op, left_float = seen.op, self.left_float
        if op.kind == "attention":
            left_float[name] = "torch computes attention's projections inside one op"
        if op.bias not in seen.operands or 1 not in seen.operands:
            return
        bias, weight, steps = (
            seen.operands[op.bias],
            seen.operands[1],
            (self._input_of(seen, call), quantizer_of(1)),
        )
        shape = (weight.tensor if weight.state is None else weight.state).shape
        if not bias.constant or bias.tensor.dim() != 1:
            left_float[name] = "it is not a vector of constants"
        elif quantizer_of(op.bias) is not None:
            left_float[name] = "it follows its own spec instead"
        elif self.placement.may_round_bias(name, *steps, shape, self._axes(seen, 1), len(bias.tensor)):
            call.bias_steps = steps  # type: ignore[assignment]

    def _input_of(self, seen: TracedOp, call: OpQuantizers) -> FakeQuantizeImplBase | None:
        module = self.quantizers[seen.module]
        return call.inputs.get(0, module.edges.get(("input", 0)) if module.is_layer else None)

    def _activation(self, seen: TracedOp, operand: Operand, name: str) -> FakeQuantizeImplBase | None:
        spec = spec_for(config := self._op_config(seen).config, seen.op, operand)
        axes = seen.op.activation_axes(seen.operands[1].tensor.dim() if 1 in seen.operands else 0)
        if spec is None or config is None:
            return None
        return self._add(seen, name, spec, axes, config, seen.module).quantizer

    def _axes(self, seen: TracedOp, index: int) -> Axes:
        return seen.op.weight_axes(index, seen.operands[index].tensor.dim(), seen.operands[index].transposed)

    def _add(
        self,
        seen: TracedOp,
        name: str,
        spec: QuantizationSpec,
        axes: Axes,
        config: ModuleQuantizerConfig,
        owner: str,
        tie: Hashable = None,
    ) -> Site:
        site = self.placement.add(name, spec, config.qat_schedule, [owner, seen.module], axes, tie)
        site.quantizer.to(max((each.tensor for each in seen.operands.values()), key=Tensor.dim).device)
        return site
