"""Decides, from the config, which quantizers each op gets."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from torch import Tensor, nn

from qk.quantization._bias import why_bias_is_float
from qk.quantization._eager.caller import CHECKPOINTED
from qk.quantization._eager.interception import interceptable
from qk.quantization._eager.ops import EMBEDDING, layer_op
from qk.quantization._eager.scope import Call, Scope, Weight
from qk.quantization._eager.state import Holder, holders_by_id, nearest
from qk.quantization._eager.survey import Operand, Role, Sighting
from qk.quantization._placement import Site, joined
from qk.quantization.config import ModuleQuantizerConfig, QuantizerConfig
from qk.quantization.config._resolve import input_spec, output_spec, resolve, state_spec
from qk.quantization.spec import FakeQuantizeImplBase, QuantizationSpec
from qk.quantization.spec._factory import make_quantizer


class _Axes(NamedTuple):
    """What an omitted axis stands for, per channel and per block."""

    channel: int | None
    reduction: int | None


class Planner:
    """Its quantizers observe and do not round. It leaves the model alone."""

    def __init__(self, model: nn.Module, config: QuantizerConfig) -> None:
        self.configs = resolve(config, model)
        self.modules = dict(model.named_modules())
        self.holders = holders_by_id(model)
        self.scopes = {
            name: Scope(name, layer_op(module) is not None, _quantizes_activations(self.configs[name]))
            for name, module in interceptable(model).items()
        }
        self.sites: dict[FakeQuantizeImplBase, Site] = {}
        self.left_float: dict[str, str] = {}
        # For each parameter's name, what each use of it goes through. None is a use in float.
        self.uses: dict[Holder, list[Weight | None]] = defaultdict(list)
        self._quantize_bias = config.quantize_bias
        self._weight_quantizers: dict[int, list[FakeQuantizeImplBase]] = defaultdict(list)  # by tensor id
        self._weights: dict[tuple[Holder, FakeQuantizeImplBase], Weight] = {}
        self._labels: dict[Call, str] = {}
        self._names: Counter[str] = Counter()
        self._lookups: list[tuple[Sighting, Call]] = []

    def plan(self, seen: Sighting) -> Call:
        scope, config = self.scopes[seen.module], self.configs[seen.module]
        call, is_new = self._call_for(seen)
        if seen.op is EMBEDDING and not self._has_own_config(seen.module):
            self._lookups.append((seen, call))
            return call
        if is_new:
            self._labels[call] = seen.module if scope.is_layer else self._unique(seen.module, seen.op.kind)
        for index, operand in seen.operands.items():
            if operand.whole_state is not None and not (scope.is_layer and index == 0):
                self._plan_state(seen, call, index)
            elif is_new:
                self._plan_operand(seen, call, index)
        if is_new:
            call.output = self._activation(seen, output_spec(config), joined(self._labels[call], "output"))
            if self._quantize_bias:
                self._plan_bias(seen, call)
        return call

    def _call_for(self, seen: Sighting) -> tuple[Call, bool]:
        """And whether its activations still need quantizers. A module that runs again has them already."""
        if self.configs[seen.module] is None:
            self.left_float[seen.module] = "its config is None"
            return Call(), False
        if seen.key.endswith(CHECKPOINTED):
            self.left_float[joined(seen.module, seen.op.kind)] = f"it is in {CHECKPOINTED}"
        scope = self.scopes[seen.module]
        calls = scope.calls.setdefault(seen.key, [])
        if seen.ordinal < len(calls):
            return calls[seen.ordinal], False
        calls.append(Call(scope.candidates.setdefault(seen.op.kind, {}) if seen.operands else {}))
        return calls[-1], bool(seen.operands)

    def tie_embeddings(self) -> None:
        """An embedding that shares its table with a quantized layer shares the quantizer too."""
        for seen, call in self._lookups:
            if 1 in seen.operands and seen.operands[1].whole_state is not None:
                self._plan_state(seen, call, 1, only_shared=True)

    def _has_own_config(self, module: str) -> bool:
        parent = self.configs[module.rpartition(".")[0]] if module else None
        return self.scopes[module].is_layer and self.configs[module] is not parent

    def _plan_state(self, seen: Sighting, call: Call, index: int, only_shared: bool = False) -> None:
        operand, scope = seen.operands[index], self.scopes[seen.module]
        assert operand.state is not None
        holder = nearest(self.holders[id(operand.state)], seen.module)
        quantizer = self._state_quantizer(seen, index, holder, only_shared)
        if quantizer is None:
            self.uses[holder].append(None)
            return
        weight = Weight(self.modules[holder.module], holder.attribute, quantizer)
        weight = self._weights.setdefault((holder, quantizer), weight)
        self.uses[holder].append(weight)
        if scope.is_layer or operand.role is Role.TRANSPOSED:
            call.weights[index] = weight, operand.role is Role.TRANSPOSED
        elif weight not in (candidates := call.candidates.setdefault(index, [])):
            candidates.append(weight)

    def _state_quantizer(
        self, seen: Sighting, index: int, holder: Holder, only_shared: bool
    ) -> FakeQuantizeImplBase | None:
        operand, config = seen.operands[index], self.configs[holder.module]
        if config is None or self.configs[seen.module] is None or operand.state is None:
            return None
        is_weight = index in seen.op.weight_axes and isinstance(operand.state, nn.Parameter)
        by_role = is_weight and holder.attribute not in config.op_state_spec
        if (spec := state_spec(config, "weight" if by_role else holder.attribute)) is None:
            return None
        layer = self.modules[seen.module]
        if seen.op is EMBEDDING and (getattr(layer, "sparse", False) or getattr(layer, "max_norm", None)):
            self.left_float[str(holder)] = "the embedding is sparse, or has a max_norm"
            return None
        try:
            quantizer = _new_weight_quantizer(spec, _weight_axes(seen, index), operand.state, str(holder))
        except ValueError as error:
            if index in seen.op.weight_axes and not only_shared:
                raise
            self.left_float[str(holder)] = str(error)  # a spec for matrices has met a norm's gain, say
            return None

        existing = self._weight_quantizers[id(operand.state)]
        for other in existing:
            site = self.sites[other]
            if other.spec == quantizer.spec and site.schedule == config.qat_schedule:
                owners = tuple(dict.fromkeys((*site.owners, holder.module, seen.module)))
                self.sites[other] = Site(site.name, other, owners, site.schedule)
                return other
        if only_shared:
            return None
        existing.append(quantizer)
        return self._add(quantizer, self._unique(*holder), operand.state, holder.module, seen.module)

    def _plan_operand(self, seen: Sighting, call: Call, index: int) -> None:
        op, operand, config = seen.op, seen.operands[index], self.configs[seen.module]
        label, is_layer = self._labels[call], self.scopes[seen.module].is_layer
        is_constant = operand.role is not Role.ACTIVATION
        if index == op.bias and (is_layer or is_constant):
            return
        if (is_layer and index == 1) or (is_constant and index in op.weight_axes and op.kind != "matmul"):
            self._plan_computed_weight(seen, call, index)
        elif (spec := input_spec(config, index)) is not None:
            name = joined(label, "input" if is_layer else f"input_{index}")
            if index == op.divisor:
                self.left_float[name] = "a divisor could round to zero"
            elif (quantizer := self._activation(seen, spec, name)) is not None:
                call.inputs[index] = quantizer

    def _plan_computed_weight(self, seen: Sighting, call: Call, index: int) -> None:
        """Such as a pruned or weight-normed one."""
        operand, name = seen.operands[index], joined(self._labels[call], "weight")
        spec = state_spec(self.configs[seen.module], "weight")
        if spec is not None and operand.role is Role.SLICE:
            self.left_float[name] = "it is a slice of a parameter, and may be another slice next time"
        elif spec is not None:
            quantizer = _new_weight_quantizer(spec, _weight_axes(seen, index), operand.tensor, name)
            self._add(quantizer, self._unique(name), operand.tensor, seen.module)
            call.weights[index] = Weight(self.modules[seen.module], "weight", quantizer), False

    def _plan_bias(self, seen: Sighting, call: Call) -> None:
        op, name = seen.op, joined(self._labels[call], "bias")
        if op.kind == "attention":
            self.left_float[name] = "torch computes attention's projections inside one op"
        if op.bias not in seen.operands or 1 not in seen.operands:
            return
        x, weight = call.inputs.get(0), _quantizer_of(call, 1, seen.operands[1])
        bias = seen.operands[op.bias]
        shape = _in_own_layout(seen.operands[1]).shape
        if bias.role is Role.ACTIVATION or bias.tensor.dim() != 1:
            self.left_float[name] = "it is not a vector of constants"
        elif _quantizer_of(call, op.bias, bias) is not None:
            self.left_float[name] = "it follows its own spec instead"
        elif reason := why_bias_is_float(x, weight, shape, _weight_axes(seen, 1).channel, len(bias.tensor)):
            self.left_float[name] = reason
        else:
            assert x is not None and weight is not None
            call.bias_steps = x, weight

    def _activation(
        self, seen: Sighting, spec: QuantizationSpec | None, name: str
    ) -> FakeQuantizeImplBase | None:
        if spec is None:
            return None
        like = seen.operands[min(seen.operands)].tensor
        axis = -1 if seen.op.weight_axes else None
        if seen.op.kind.startswith("conv"):
            axis = 1 - seen.operands[1].tensor.dim()  # from the end, since the batch is optional
        quantizer = make_quantizer(spec, is_weight=False, channel_axis=axis, reduction_axis=axis, name=name)
        return self._add(quantizer, name, like, seen.module)

    def _add(
        self, quantizer: FakeQuantizeImplBase, name: str, like: Tensor, *owners: str
    ) -> FakeQuantizeImplBase:
        config = self.configs[owners[0]]
        assert config is not None
        quantizer.to(like.device).disable_fake_quant()
        self.sites[quantizer] = Site(name, quantizer, tuple(dict.fromkeys(owners)), config.qat_schedule)
        return quantizer

    def _unique(self, *parts: str) -> str:
        """A name that no module, op or weight has been given: "add", then "add_1"."""
        stem = joined(*parts)
        while True:
            count = self._names[stem]
            self._names[stem] += 1
            name = f"{stem}_{count}" if count else stem
            if name not in self.modules and not (count and self._names[name]):
                return name


def _quantizes_activations(config: ModuleQuantizerConfig | None) -> bool:
    specs = () if config is None else (*config.op_input_spec.values(), *config.op_output_spec.values())
    return any(spec is not None for spec in specs)


def _quantizer_of(call: Call, index: int, operand: Operand) -> FakeQuantizeImplBase | None:
    fixed = [call.weights[index][0]] if index in call.weights else []
    picked = [weight for weight in call.candidates.get(index, ()) if weight.is_held_in(operand.tensor)]
    return next((weight.quantizer for weight in (*picked, *fixed)), None)


def _in_own_layout(operand: Operand) -> Tensor:
    return operand.tensor.t() if operand.role is Role.TRANSPOSED else operand.tensor


def _weight_axes(seen: Sighting, index: int) -> _Axes:
    operand = seen.operands[index]
    rank = operand.tensor.dim()
    if rank < 2 or index not in seen.op.weight_axes:
        return _Axes(0, rank - 1)
    channel, reduction = (axis % rank for axis in seen.op.weight_axes[index])
    return _Axes(reduction, channel) if operand.role is Role.TRANSPOSED else _Axes(channel, reduction)


def _new_weight_quantizer(
    spec: QuantizationSpec, axes: _Axes, weight: Tensor, name: str
) -> FakeQuantizeImplBase:
    quantizer = make_quantizer(
        spec, is_weight=True, channel_axis=axes.channel, reduction_axis=axes.reduction, name=name
    )
    quantizer.layout(weight.dim())  # raises if the spec does not fit
    return quantizer
