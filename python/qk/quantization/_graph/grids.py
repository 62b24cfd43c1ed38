"""From what the patterns wish for to one quantizer for each edge.

A grid is the set of values that one quantizer gives. A tensor stays on its input's grid through ops that only
move or select values, so it is not quantized again. An average is rounded back to its input's grid, and the
inputs of a concatenation are put on one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from qk.quantization._graph import ops
from qk.quantization._graph.aliasing import aliased_by
from qk.quantization._graph.annotation import Wish, annotation
from qk.quantization._graph.matching import Configs
from qk.quantization.config import ModuleQuantizerConfig
from qk.quantization.spec import (
    PerTensorGranularity,
    QuantizationScheme,
    QuantizationSpec,
    StatelessQParamsCalculatorBase,
)

# The range of these is known, and integer runtimes require just these grids of them.
FIXED_GRIDS = {
    "sigmoid": (QuantizationSpec(dtype=torch.uint8, qscheme=QuantizationScheme.ASYMMETRIC), (1 / 256, 0)),
    "tanh": (QuantizationSpec(dtype=torch.uint8, qscheme=QuantizationScheme.SYMMETRIC), (2 / 256, 128)),
}


@dataclass(frozen=True)
class Tap:
    """A place where a quantizer is called."""

    value: fx.Node
    readers: tuple[fx.Node, ...] | None = None  # those that get the quantized value; None is all
    observes: bool = True


@dataclass(eq=False)
class Grid:
    wish: Wish  # the one that won
    namesake: Wish
    taps: list[Tap]
    fixed: str | None = None  # a key of FIXED_GRIDS
    served: list[Wish] = field(default_factory=list)

    @property
    def spec(self) -> QuantizationSpec:
        if self.fixed:
            return FIXED_GRIDS[self.fixed][0]
        after_relu = any(tap.observes and _origin(tap.value) == "relu" for tap in self.taps)
        return self.wish.spec.model_copy(update={"qscheme": "asymmetric"}) if after_relu else self.wish.spec

    @property
    def is_shareable(self) -> bool:
        return bool(self.fixed) or _is_shareable(self.wish)


def _is_shareable(wish: Wish) -> bool:
    """Whether its grid is the same for every value, wherever the value moves and whatever is beside it."""
    calculator = wish.spec.qparam_calculator_cls
    is_dynamic = isinstance(calculator, type) and issubclass(calculator, StatelessQParamsCalculatorBase)
    return isinstance(wish.spec.granularity, PerTensorGranularity) and not is_dynamic and not wish.is_weight


def _origin(value: fx.Node) -> str:
    """The op that gave the value its range."""
    while not value.meta["mutated"] and (source := ops.range_source(value)):
        value = source
    return "" if value.meta["mutated"] or value.meta["constant"] else ops.name_of(value)


class Grids:
    def __init__(
        self, graph: fx.Graph, configs: Configs, global_config: ModuleQuantizerConfig | None
    ) -> None:
        self.all: list[Grid] = []
        self._configs, self._global_config = configs, global_config
        self._of_value: dict[fx.Node, Grid] = {}
        self._of_edge: dict[tuple[fx.Node, fx.Node], Grid] = {}
        self._requests: dict[fx.Node, list[Wish]] = defaultdict(list)
        for node in graph.nodes:
            for value, wish in annotation(node).inputs.items():
                self._requests[value].append(wish)

        for node in filter(ops.is_float, graph.nodes):
            self._place(node)
        for value, requests in list(self._requests.items()):
            for request in requests:
                self._serve(value, request)

    def read_by(self, reader: fx.Node, value: fx.Node) -> Grid | None:
        """The grid that `value` is on when `reader` gets it."""
        return self._of_edge.get((value, reader)) or self._of_value.get(value)

    def _place(self, node: fx.Node) -> None:
        is_view_of_written = node.meta["mutated"] and aliased_by(node) is not None
        if (offer := annotation(node).output) and not is_view_of_written:
            self._of_value[node] = self._new(self._settle(offer, list(self._reach(node))), offer, Tap(node))
        elif not node.meta["mutated"] and not self._inherit(node):
            # If all that reads it wants it on one grid, it goes there at once, and a ReLU can be fused.
            wishes = self._unanimous(node)
            if wishes and all(wish.spec == wishes[0].spec and _is_shareable(wish) for wish in wishes):
                self._of_value[node] = self._new(max(wishes, key=self._rank), wishes[0], Tap(node))
        if node.meta["mutated"]:
            self._of_value.pop(node, None)

    def _new(self, wish: Wish, namesake: Wish, tap: Tap) -> Grid:
        origin = _origin(tap.value)
        self.all.append(Grid(wish, namesake, [tap], origin if origin in FIXED_GRIDS else None, [namesake]))
        return self.all[-1]

    # Which wish wins.

    def _rank(self, wish: Wish) -> tuple[bool, bool]:
        """An override beats the global config, and a spec that someone wrote beats the default."""
        return wish.config != self._global_config, wish.spec != QuantizationSpec()

    def _yields(self, wish: Wish, to: Wish) -> bool:
        return wish.spec == to.spec or self._rank(wish) < self._rank(to)

    def _settle(self, offer: Wish, requests: list[Wish]) -> Wish:
        """The readers have their way if they agree, and the producer's wish is no stronger."""
        if not requests or any(request.spec != requests[0].spec for request in requests):
            return offer
        best = max(requests, key=self._rank)
        return max((offer, best) if best.spec == offer.spec else (best, offer), key=self._rank)

    def _serve(self, value: fx.Node, request: Wish) -> None:
        grid = self._of_value.get(value)
        if grid is None or not (grid.fixed or self._yields(request, grid.wish)):
            grid = self._own_grid(value, request)
            self._of_edge[value, request.node] = grid
        grid.served.append(request)

    def _own_grid(self, value: fx.Node, request: Wish) -> Grid:
        """For this reader and others that wish the same, unless the value may change between them."""
        for (other, _), grid in self._of_edge.items():
            same = (grid.wish.spec, grid.wish.config) == (request.spec, request.config)
            if other is value and same and not value.meta["mutated"]:
                grid.taps[0] = Tap(value, (*(grid.taps[0].readers or ()), request.node))
                return grid
        return self._new(request, request, Tap(value, (request.node,)))

    # Sharing.

    def _kept_inputs(self, node: fx.Node) -> list[fx.Node]:
        rounds = ops.name_of(node) in ops.AVERAGING | ops.CONCATENATING
        is_float = rounds and self._configs[node.meta["module"]] is None
        return [] if is_float or node.meta["mutated"] or annotation(node).output else ops.kept_inputs(node)

    def _keepers_of(self, value: fx.Node) -> Iterator[fx.Node]:
        for reader in ops.readers_of(value):
            # An op with several results, such as split, is followed by a node for each.
            for keeper in [reader] if "dtype" in reader.meta or reader.op == "output" else reader.users:
                if value in self._kept_inputs(keeper):
                    yield keeper

    def _reach(self, value: fx.Node) -> Iterator[Wish]:
        """What is wished of the value, and of all that keeps its range."""
        yield from self._requests[value]
        pending, seen = [value], set()
        while pending:
            for keeper in self._keepers_of(pending.pop()):
                if keeper not in seen:
                    seen.add(keeper)
                    pending.append(keeper)
                    yield from filter(_is_shareable, self._requests[keeper])

    def _unanimous(self, value: fx.Node) -> list[Wish]:
        """The wishes of all its readers, through reshaping and pooling; none if any takes it in float."""
        wishes = list(self._requests[value])
        asking = {wish.node for wish in wishes}
        for reader in ops.readers_of(value):
            if reader not in asking:
                passes_on = ops.name_of(reader) in ops.REARRANGING | ops.MAX_POOLS | ops.AVERAGING
                further = self._unanimous(reader) if passes_on and value in self._kept_inputs(reader) else []
                if not further:
                    return []
                wishes += further
        return wishes

    def _inherit(self, node: fx.Node) -> bool:
        inputs = self._kept_inputs(node)
        grids = [grid if (grid := self._of_value.get(x)) and grid.is_shareable else None for x in inputs]
        if not any(grids):
            return False
        grid = grids[0] if len(set(grids)) == 1 else self._join(node, dict(zip(inputs, grids, strict=True)))
        if grid is None:
            return False
        if ops.name_of(node) in ops.AVERAGING:
            grid.taps.append(Tap(node, observes=False))
        self._of_value[node] = grid
        return True

    def _join(self, concat: fx.Node, inputs: dict[fx.Node, Grid | None]) -> Grid | None:
        """One grid for a concatenation. An input that cannot be made on it is rounded to it on the way in."""
        observed = list(dict.fromkeys(grid for grid in inputs.values() if grid and not grid.fixed))
        requests = list(filter(_is_shareable, self._reach(concat)))
        if not requests and not all(grid in observed for grid in inputs.values()):
            return None  # it would lose precision that nothing has asked to lose
        if observed:
            joint = max(observed, key=lambda grid: self._rank(grid.wish))
        else:
            wish = max(requests, key=self._rank)
            self.all.append(joint := Grid(wish, wish, []))
        for grid in observed:
            if grid is not joint and self._yields(grid.wish, joint.wish):
                self._merge(grid, into=joint)
        joint.taps += [Tap(x, (concat,)) for x in inputs if self._of_value.get(x) is not joint]
        joint.namesake = joint.wish._replace(node=concat, role="output")
        joint.served.append(joint.namesake)
        return joint

    def _merge(self, grid: Grid, into: Grid) -> None:
        into.taps += grid.taps
        into.served += grid.served
        self.all.remove(grid)
        self._of_value.update({value: into for value, its in self._of_value.items() if its is grid})
