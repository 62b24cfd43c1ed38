"""From what the patterns request to one quantizer for each edge.

A grid is the set of values that one quantizer gives. A tensor stays on its input's grid through ops that only
move or select values, so it is not quantized again. An average is rounded back to its input's grid, and the
inputs of a concatenation are put on one.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from qk._capture import aten
from qk._capture.aliasing import aliased_by
from qk.quantization._graph.annotation import Request, annotation
from qk.quantization._op_schemas import AVERAGING, CONCATENATING, MAX_POOLS, MOVING
from qk.quantization.config._resolve import ModuleConfigs
from qk.quantization.spec import PerTensorGranularity, QuantizationSpec, StatelessQParamsCalculatorBase

# The range of these is known, and integer runtimes require just these grids of them.
FIXED_GRIDS = {
    "sigmoid": ({"dtype": "uint8", "qscheme": "asymmetric"}, (1 / 256, 0)),
    "tanh": ({"dtype": "uint8", "qscheme": "symmetric"}, (2 / 256, 128)),
}
# For a config's runtime, the spec stays, and is laid over [0, 1] or [-1, 1].
_BOUNDED = ("sigmoid", "hardsigmoid", "softmax", "tanh")


@dataclass(frozen=True)
class InsertionPoint:
    """A place where a quantizer is called."""

    value: fx.Node
    readers: tuple[fx.Node, ...] | None = None  # those that get the quantized value; None is all
    observes: bool = True


@dataclass(eq=False)
class PlannedQuantizer:
    request: Request  # the one that won
    named_after: Request
    points: list[InsertionPoint]
    fixed: str | None = None  # the op whose range is known
    served: list[Request] = field(default_factory=list)


def _bounded_qparams(op: str, spec: QuantizationSpec) -> tuple[float, int]:
    """LiteRT's: 1/256 from -128 for an int8 sigmoid, 1/128 for its tanh, and 1/32768 for either in int16."""
    if op != "tanh" and spec.qscheme == "asymmetric":
        return 2.0**-spec.n_bits, spec.quant_min
    return 2.0 ** (1 - spec.n_bits), (spec.quant_min + spec.quant_max + 1) // 2


def _is_shareable(request: Request) -> bool:
    """Whether its grid is the same for every value, wherever the value moves and whatever is beside it."""
    per_tensor = isinstance(request.spec.granularity, PerTensorGranularity)
    calculator = request.spec.qparam_calculator_cls
    is_dynamic = isinstance(calculator, type) and issubclass(calculator, StatelessQParamsCalculatorBase)
    return per_tensor and not (is_dynamic or request.is_weight or request.spec._own("format"))


def range_source(node: fx.Node) -> fx.Node | None:
    """The one tensor whose range this node keeps, if there is one."""
    op: Any = node.args[0] if node.target is operator.getitem else node
    if not aten.is_float(node) or aten.name_of(op) not in MOVING | AVERAGING:
        return None
    arguments = aten.arguments_of(op)
    if arguments.get("value") or arguments.get("divisor_override"):
        return None  # padding with another value than 0, or a sum in place of an average
    source: fx.Node = op.args[0]
    return source if source.meta.get("dtype") == node.meta["dtype"] else None


def kept_inputs(node: fx.Node) -> list[fx.Node]:
    """The tensors whose range this node keeps: none for most ops, and several for a concatenation."""
    if aten.name_of(node) in CONCATENATING and aten.is_float(node):
        return node.all_input_nodes
    return [source] if (source := range_source(node)) else []


def _origin(value: fx.Node) -> str:
    """The op that gave the value its range."""
    while not value.meta["mutated"] and (source := range_source(value)):
        value = source
    return "" if value.meta["mutated"] or value.meta["constant"] else aten.name_of(value)


class Sharing:
    def __init__(self, graph: fx.Graph, configs: ModuleConfigs, for_runtime: bool) -> None:
        self.all: list[PlannedQuantizer] = []
        self._configs, self._for_runtime = configs, for_runtime
        self._of_value: dict[fx.Node, PlannedQuantizer] = {}
        # By the value, then by its reader.
        self._of_edge: dict[fx.Node, dict[fx.Node, PlannedQuantizer]] = defaultdict(dict)
        self._requests: dict[fx.Node, list[Request]] = defaultdict(list)
        for node in graph.nodes:
            for value, request in annotation(node).inputs.items():
                self._requests[value].append(request)

        for node in filter(aten.is_float, graph.nodes):
            self._place(node)
        for value, requests in list(self._requests.items()):
            for request in requests:
                self._serve(value, request)

    def read_by(self, reader: fx.Node, value: fx.Node) -> PlannedQuantizer | None:
        """The quantizer whose grid `value` is on when `reader` gets it."""
        return self._of_edge[value].get(reader) or self._of_value.get(value)

    def settled(self, planned: PlannedQuantizer) -> tuple[QuantizationSpec, tuple[float, int] | None]:
        """Its spec, as the op before it overrides that, and any fixed scale and zero point."""
        spec = planned.request.spec
        if self._for_runtime:
            return spec, _bounded_qparams(planned.fixed, spec) if planned.fixed else None
        if planned.fixed:
            grid, qparams = FIXED_GRIDS[planned.fixed]
            return QuantizationSpec.model_validate(grid | spec._rounding_fields()), qparams
        has_schemes = not (spec._own("format") or spec.dtype.is_floating_point)
        after_relu = any(point.observes and _origin(point.value) == "relu" for point in planned.points)
        return spec.model_copy(update={"qscheme": "asymmetric"}) if after_relu and has_schemes else spec, None

    def _place(self, node: fx.Node) -> None:
        is_view_of_written = node.meta["mutated"] and aliased_by(node) is not None
        if (offer := annotation(node).output) and not is_view_of_written:
            winner = self._settle(offer, list(self._reach(node)))
            self._of_value[node] = self._new(winner, offer, InsertionPoint(node))
        elif not node.meta["mutated"] and not self._inherit(node):
            # If all that reads it wants it on one grid, it goes there at once, and a ReLU can be fused.
            requests = self._unanimous(node)
            if requests and all(each.spec == requests[0].spec and _is_shareable(each) for each in requests):
                winner = max(requests, key=self._rank)
                self._of_value[node] = self._new(winner, requests[0], InsertionPoint(node))
        if node.meta["mutated"]:
            self._of_value.pop(node, None)

    def _new(self, request: Request, named_after: Request, point: InsertionPoint) -> PlannedQuantizer:
        if self._for_runtime:
            is_known = _is_shareable(request) and _origin(point.value) in _BOUNDED
        else:
            is_known = _origin(point.value) in FIXED_GRIDS
        fixed = _origin(point.value) if is_known and not request.spec._block_format() else None
        self.all.append(PlannedQuantizer(request, named_after, [point], fixed, [named_after]))
        return self.all[-1]

    # Which request wins.

    def _rank(self, request: Request) -> tuple[int, ...]:
        """Of two configs of one rank, a spec that someone wrote beats the default."""
        return *self._configs.rank(request.config), request.spec != QuantizationSpec()

    def _yields(self, request: Request, to: Request) -> bool:
        return request.spec == to.spec or self._rank(request) < self._rank(to)

    def _settle(self, offer: Request, requests: list[Request]) -> Request:
        """The readers have their way if they agree, and the producer's request is no stronger."""
        requests = [each for each in requests if not each.name]  # a module's input is rounded as it enters
        if not requests or any(request.spec != requests[0].spec for request in requests):
            return offer
        best = max(requests, key=self._rank)
        return max((offer, best) if best.spec == offer.spec else (best, offer), key=self._rank)

    def _serve(self, value: fx.Node, request: Request) -> None:
        planned = self._of_value.get(value)
        if planned is None or not (planned.fixed or self._yields(request, planned.request)):
            planned = self._of_edge[value][request.node] = self._for_reader(value, request)
        planned.served.append(request)

    def _for_reader(self, value: fx.Node, request: Request) -> PlannedQuantizer:
        """For this reader and others that ask the same, unless the value may change between them."""
        for planned in self._of_edge[value].values():
            same = (planned.request.spec, planned.request.config) == (request.spec, request.config)
            if same and not value.meta["mutated"]:
                planned.points[0] = InsertionPoint(value, (*(planned.points[0].readers or ()), request.node))
                return planned
        return self._new(request, request, InsertionPoint(value, (request.node,)))

    # Sharing.

    def _kept_inputs(self, node: fx.Node) -> list[fx.Node]:
        rounds = aten.name_of(node) in AVERAGING | CONCATENATING
        is_float = rounds and node.meta["config"] is None
        return [] if is_float or node.meta["mutated"] or annotation(node).output else kept_inputs(node)

    def _keepers_of(self, value: fx.Node) -> Iterator[fx.Node]:
        for reader in aten.readers_of(value):
            # An op with several results, such as split, is followed by a node for each.
            for keeper in [reader] if "dtype" in reader.meta or reader.op == "output" else reader.users:
                if value in self._kept_inputs(keeper):
                    yield keeper

    def _reach(self, value: fx.Node) -> Iterator[Request]:
        """What is requested of the value, and of all that keeps its range."""
        yield from self._requests[value]
        pending, seen = [value], set()
        while pending:
            for keeper in self._keepers_of(pending.pop()):
                if keeper not in seen:
                    seen.add(keeper)
                    pending.append(keeper)
                    yield from filter(_is_shareable, self._requests[keeper])

    def _unanimous(self, value: fx.Node) -> list[Request]:
        """The requests of all its readers, through reshaping and pooling; none if any takes it in float."""
        requests = list(self._requests[value])
        asking = {request.node for request in requests}
        for reader in aten.readers_of(value):
            if reader not in asking:
                passes_on = aten.name_of(reader) in aten.REARRANGING | MAX_POOLS | AVERAGING
                further = self._unanimous(reader) if passes_on and value in self._kept_inputs(reader) else []
                if not further:
                    return []
                requests += further
        return requests

    def _shareable_of(self, value: fx.Node) -> PlannedQuantizer | None:
        planned = self._of_value.get(value)
        return planned if planned and (planned.fixed or _is_shareable(planned.request)) else None

    def _inherit(self, node: fx.Node) -> bool:
        inputs = {x: self._shareable_of(x) for x in self._kept_inputs(node)}
        if not any(found := set(inputs.values())):
            return False
        planned = found.pop() if len(found) == 1 else self._join(node, inputs)
        if planned is None:
            return False
        if aten.name_of(node) in AVERAGING:
            planned.points.append(InsertionPoint(node, observes=False))
        self._of_value[node] = planned
        return True

    def _join(
        self, concat: fx.Node, inputs: dict[fx.Node, PlannedQuantizer | None]
    ) -> PlannedQuantizer | None:
        """One grid for a concatenation. An input that cannot be made on it is rounded to it on the way in."""
        observed = list(dict.fromkeys(each for each in inputs.values() if each and not each.fixed))
        requests = list(filter(_is_shareable, self._reach(concat)))
        if self._for_runtime:
            requests += (planned.request for planned in inputs.values() if planned)
        if not requests and not all(planned in observed for planned in inputs.values()):
            return None  # it would lose precision that nothing has asked to lose
        if observed:
            joint = max(observed, key=lambda planned: self._rank(planned.request))
        else:
            request = max(requests, key=self._rank)
            self.all.append(joint := PlannedQuantizer(request, request, []))
        for planned in observed:
            if planned is not joint and self._yields(planned.request, joint.request):
                self._merge(planned, into=joint)
        joint.points += [InsertionPoint(x, (concat,)) for x in inputs if self._of_value.get(x) is not joint]
        joint.named_after = joint.request._replace(node=concat, role="output", name="")
        joint.served.append(joint.named_after)
        return joint

    def _merge(self, planned: PlannedQuantizer, into: PlannedQuantizer) -> None:
        into.points += planned.points
        into.served += planned.served
        self.all.remove(planned)
        self._of_value.update({value: into for value, its in self._of_value.items() if its is planned})
