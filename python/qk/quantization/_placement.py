"""Which spec a tensor gets, and the quantizers that follow. The two modes only find ops and attach these.

Module names are those of the user's model, with "" for the model itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

from qk._paths import Names
from qk._text import first_few
from qk.quantization._op_schemas import Axes, OpSchema
from qk.quantization.config import ModuleQuantizerConfig, QATSchedule, QuantizerConfig
from qk.quantization.config._resolve import ModuleConfigs
from qk.quantization.spec import FakeQuantizeImplBase, PerTensorGranularity, QuantizationSpec
from qk.quantization.spec._factory import make_quantizer


class Source(Enum):
    ACTIVATION = auto()
    PARAMETER = auto()
    BUFFER = auto()
    COMPUTED = auto()  # from parameters and buffers alone


@dataclass(frozen=True)
class Operand:
    index: int | None  # None is the op's output
    source: Source = Source.ACTIVATION
    name: str = ""  # of a parameter or buffer, within its own module

    def is_weight_of(self, op: OpSchema) -> bool:
        """A computed factor of a matrix product is no weight, since either factor could be the layer's."""
        learned = self.source is Source.PARAMETER or (self.source is Source.COMPUTED and op.kind != "matmul")
        return learned and self.index in op.weights


OUTPUT = Operand(None)


def spec_for(config: ModuleQuantizerConfig | None, op: OpSchema, operand: Operand) -> QuantizationSpec | None:
    """What a module's config says of one tensor of an op in it. None leaves the tensor float."""
    if config is None:
        return None
    specs: Any
    key: int | str
    if operand.index is None:
        specs, key = config.op_output_spec, 0
    elif operand.is_weight_of(op) and operand.name not in config.op_state_spec:
        specs, key = config.op_state_spec, "weight"  # however it is called or computed
    elif operand.name:
        specs, key = config.op_state_spec, operand.name
    elif operand.index == op.bias and operand.source is Source.COMPUTED:
        return None
    else:
        specs, key = config.op_input_spec, operand.index
    return specs.get(key, specs.get("*"))  # type: ignore[no-any-return]


@dataclass(eq=False)
class Site:
    """One quantizer, listed once however many tensors share it."""

    name: str  # readable and unique, such as "layer1.conv.weight" or "layer1.conv.output"
    quantizer: FakeQuantizeImplBase
    owners: list[str]  # the modules whose tensors it quantizes
    schedule: QATSchedule | None


class Revised(NamedTuple):
    """A site that only one version of the checkpoint format has.

    Its quantizer stays in the model under the other, bypassed, so that a checkpoint can choose the placement
    that it was trained in. A model with no such site, and no LoRA adapter, stays at version 1.
    """

    site: Site
    version: int
    weights: Sequence[Any] = ()  # eager mode's references to the quantizer


class Placement:
    """What a mode hands to the Quantizer: a model with quantizers in it, and where they are."""

    version = newest_version = 1  # of the checkpoint format

    def __init__(self, model: nn.Module, config: QuantizerConfig) -> None:
        self.model, self.quantize_bias, self.save_codes = model, config.quantize_bias, config.save_codes
        self.configs = ModuleConfigs(config, model)
        self.names = Names()
        self.sites: list[Site] = []  # in the order in which they run
        self.folded: list[tuple[Any, QATSchedule | None]] = []  # the layers that have a batch norm folded in
        self.left_float: dict[str, str] = {}  # from a layer's name to the reason
        self.warnings = list(self.configs.warnings)
        self.preserved = [name for name in config.preserved_attributes if hasattr(model, name)]
        if absent := [name for name in config.preserved_attributes if name not in self.preserved]:
            self.warnings.append(f"preserved_attributes: the model has no {first_few(absent)}")
        self._tied: dict[Hashable, list[Site]] = defaultdict(list)
        self._crosswise: list[str] = []
        self.revised: list[Revised] = []

    def install(self) -> None:
        """Makes any changes to the user's own model. It comes once nothing in `prepare` can fail."""

    def on_masks(self, quantizers: Collection[FakeQuantizeImplBase]) -> list[Revised]:
        found = [Revised(site, 1) for site in self.sites if site.quantizer in quantizers]
        self.left_float |= {each.site.name: "it holds an attention mask" for each in found}
        return found

    def revise(self, revised: list[Revised]) -> None:
        """Starts at version 2, if that differs."""
        self.revised, self.newest_version = revised, 2 if revised else 1
        Placement.set_version(self, self.newest_version)
        for unused in (each.site.quantizer for each in revised if each.version == 1):
            unused._start_afresh()

    def set_version(self, version: int) -> None:
        """Uses the quantizers that checkpoints of that version were trained with."""
        self.version, revised = version, {each.site for each in self.revised}
        self.sites[:] = [site for site in self.sites if site not in revised]
        self.sites += (each.site for each in self.revised if each.version == version)
        for site, wanted, weights in self.revised:
            site.quantizer._is_bypassed = wanted != version
            for weight in weights:
                weight.quantizer = site.quantizer if wanted == version else None

    def add(
        self,
        name: str,
        spec: QuantizationSpec,
        schedule: QATSchedule | None,
        owners: Iterable[str],
        axes: Axes,
        tie: Hashable = None,
        fixed: tuple[float, int] | None = None,
    ) -> Site:
        """A quantizer that observes and does not yet round.

        Weights with one `tie` share a quantizer, if their specs and schedules agree.
        """
        rank = axes.weight_rank
        quantizer = make_quantizer(spec, rank is not None, *axes[:2], fixed=fixed, name=name)
        layout = None if rank is None else quantizer.layout(rank)  # raises if it does not fit
        site = self.tied_site(tie, quantizer.spec, schedule)
        if site is None:
            quantizer.name = self.names.claim(name)
            quantizer._rounds_again = self.save_codes and quantizer.is_weight
            quantizer.disable_fake_quant()
            self.sites.append(site := Site(quantizer.name, quantizer, [], schedule))
            if tie is not None:
                self._tied[tie].append(site)
            if layout and axes[:2] == (1, 0) and layout.suits_outputs_first():
                self._crosswise.append(site.name)
        site.owners[:] = dict.fromkeys([*site.owners, *owners])
        return site

    def remove(self, quantizer: FakeQuantizeImplBase) -> None:
        self.sites[:] = [site for site in self.sites if site.quantizer is not quantizer]
        self.names.taken.discard(quantizer.name)

    def tied_site(self, tie: Hashable, spec: QuantizationSpec, schedule: QATSchedule | None) -> Site | None:
        return next((s for s in self._tied[tie] if (s.quantizer.spec, s.schedule) == (spec, schedule)), None)

    def may_round_bias(
        self,
        name: str,
        x: FakeQuantizeImplBase | None,
        weight: FakeQuantizeImplBase | None,
        shape: Sequence[int],
        axes: Axes,
        channels: int,
    ) -> bool:
        """Whether the layer's accumulator has one step for each output channel. If not, this notes why."""
        if x is None or weight is None:
            self.left_float[name] = f"the layer's {'input' if x is None else 'weight'} is float"
            return False
        axis, blocks = weight.layout(len(shape))
        if x.spec._block_format() or weight.spec._block_format():
            self.left_float[name] = "the layer has no integer accumulator in that format"
        elif x.is_dynamic or weight.is_dynamic:
            self.left_float[name] = "a dynamic scale changes with every input"
        elif not isinstance(x.spec.granularity, PerTensorGranularity):
            self.left_float[name] = "the layer's input has more than one scale"
        elif blocks is not None or (axis is not None and (axis, shape[axis]) != (axes.channel, channels)):
            self.left_float[name] = "the weight's scales are not per tensor or per output channel"
        return name not in self.left_float

    def diagnostics(self) -> Iterator[str]:
        """Where the config came to nothing, or probably to something else than was meant."""
        yield from self.warnings
        if not self.sites:
            yield "nothing in the model was quantized; summary() gives the reasons"
        elif idle := self.configs.idle_overrides(owner for site in self.sites for owner in site.owners):
            yield f"nothing was quantized under {first_few(idle)}; summary() gives the reasons"
        yield from self.configs.unused_entries()
        if self._crosswise:
            yield (
                "the spec's axis suits a weight of (out, in), but these are (in, out): "
                f"{first_few(self._crosswise)}. Give no axis, to get each layer's output channels, or blocks "
                "along its input dimension"
            )
        biases = [f"{name} ({why})" for name, why in self.left_float.items() if name.endswith("bias")]
        if self.quantize_bias and biases:
            yield f"quantize_bias cannot apply to {first_few(biases)}"
        freezes = any(site.schedule and site.schedule.freeze_batch_norm is not None for site in self.sites)
        if freezes and not self.folded:
            yield "freeze_batch_norm has no effect, since no batch norm is folded"
