"""Schedules, configs and presets, and which config each module ends up with."""

import copy
import math
import pickle
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

from qk.quantization import Quantizer
from qk.quantization._op_schemas import OTHER
from qk.quantization._placement import OUTPUT, Operand, Source, spec_for
from qk.quantization.config import ModuleQuantizerConfig, QATSchedule, QuantizerConfig
from qk.quantization.config._resolve import ModuleConfigs
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity, QuantizationSpec

pytestmark = pytest.mark.filterwarnings("error")

W8, W4 = ModuleQuantizerConfig.presets.w8(), ModuleQuantizerConfig.presets.w4()
DEFAULT = ModuleQuantizerConfig()


def input_spec(config, index):
    return spec_for(config, OTHER, Operand(index))


def output_spec(config):
    return spec_for(config, OTHER, OUTPUT)


def state_spec(config, name):
    return spec_for(config, OTHER, Operand(0, Source.PARAMETER, name))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 1, 1), nn.Linear(1, 1)


@pytest.fixture
def model():
    return nn.ModuleDict({"block1": Block(), "block2": Block(), "head": nn.Linear(1, 1)})


def overridden(config, model):
    return {name: chosen for name, chosen in ModuleConfigs(config, model).items() if chosen != DEFAULT}


@pytest.mark.parametrize("never", [None, math.inf, ".inf"])
def test_never(never):
    assert QATSchedule(0, 0, never, never) == QATSchedule()
    assert QATSchedule().disable_observer is None


@pytest.mark.parametrize("counts", [(0, 0, 1), (0, 5, 5), (3, 3, 4), (0, 150, 2e3)])
def test_schedules_at_the_edge_of_order(counts):
    schedule = QATSchedule(*counts)
    assert (schedule.enable_observer, schedule.enable_fake_quant, schedule.disable_observer) == counts


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ((-1, 0), "enable_observer is -1, but cannot be negative"),
        ((0, 0, None, -1), "freeze_batch_norm is -1"),
        ((5, 4), r"enable_fake_quant \(4\) cannot come before enable_observer \(5\)"),
        ((0, 5, 4), r"disable_observer \(4\) cannot come before enable_fake_quant \(5\)"),
        ((5, 5, 5), "disable_observer must be above enable_observer"),
        ((0, 1.5), "fractional"),
        ((0, math.inf), "finite"),
        ((0, 0, math.nan), "finite"),
        ((0, True), "expected a number"),
    ],
)
def test_bad_schedules(counts, message):
    with pytest.raises(ValueError, match=message):
        QATSchedule(*counts)


def test_default_config():
    config = QuantizerConfig()
    assert (config.execution_mode, config.quantize_bias) == ("graph", False)
    assert input_spec(config.global_config, 1) == output_spec(config.global_config) == QuantizationSpec()
    assert state_spec(config.global_config, "weight") == QuantizationSpec(granularity=PerChannelGranularity())
    assert state_spec(config.global_config, "bias") is None


def test_spec_look_up():
    int4, int16 = QuantizationSpec("int4"), QuantizationSpec("int16")
    config = ModuleQuantizerConfig({"*": int4, "1": int16, 2: None}, {0: int16}, None)
    assert [input_spec(config, index) for index in range(4)] == [int4, int16, None, int4]
    assert output_spec(config) == int16
    assert state_spec(config, "weight") is None
    assert input_spec(None, 0) is None


def test_presets_quantize_only_weights():
    presets = QuantizerConfig.presets
    for config, dtype, granularity in [
        (presets.w8(), torch.int8, PerChannelGranularity()),
        (presets.w4(axis=1), torch.int4, PerChannelGranularity(1)),
        (presets.w4_per_block(block_size=16), torch.int4, PerBlockGranularity(None, 16)),
    ]:
        assert state_spec(config.global_config, "weight") == QuantizationSpec(dtype, granularity=granularity)
        assert input_spec(config.global_config, 0) is output_spec(config.global_config) is None
    assert presets.w8(execution_mode="eager").execution_mode == "eager"


def test_configs_share_no_dicts():
    QuantizerConfig().global_config.op_input_spec[0] = None
    QuantizerConfig().module_name_configs["head"] = None
    assert QuantizerConfig().global_config.op_input_spec == {"*": QuantizationSpec()}
    assert QuantizerConfig().module_name_configs == {}


def test_configs_copy_and_pickle():
    config = QuantizerConfig.presets.w4().only_for(nn.Linear).without("head")
    assert config == copy.deepcopy(config) == pickle.loads(pickle.dumps(config))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: QuantizerConfig(global_confg=None), "did you mean 'global_config'"),
        (lambda: QuantizerConfig(execution_mode="lazy"), "'graph', 'eager'"),
        (lambda: QuantizerConfig(global_config=QuantizationSpec()), "instance of ModuleQuantizerConfig"),
        (lambda: QuantizerConfig(module_name_configs={"*.fc": None}), r"not a regular expression.*'\.\*'"),
        (lambda: QuantizerConfig(module_name_configs={nn.Linear: None}), "expected a regular expression"),
        (lambda: QuantizerConfig(module_type_configs={int: None}), "subclass of torch.nn.Module"),
        (lambda: QuantizerConfig().set_global(5), "instance of ModuleQuantizerConfig"),
        (lambda: QuantizerConfig(None).only_for(nn.Linear), "needs a global config"),
        (lambda: ModuleQuantizerConfig(op_input_spec=QuantizationSpec()), r"as in \{'\*': spec\}"),
        (lambda: ModuleQuantizerConfig(op_state_spec={"dtype": "int4"}), r"as in \{'weight': spec\}"),
        (lambda: ModuleQuantizerConfig(op_input_spec={"x": None}), "expected an index"),
        (lambda: ModuleQuantizerConfig(op_input_spec={-1: None}), "expected an index"),
        (lambda: ModuleQuantizerConfig(op_input_spec={0: None, "0": None}), "0 is given twice"),
        (lambda: ModuleQuantizerConfig(op_type_config={"a.*": None}), "expected the name of an op"),
        (lambda: ModuleQuantizerConfig(op_type_config={"mul": None, "mul_": None}), "'mul' is given twice"),
        (
            lambda: QuantizerConfig(ModuleQuantizerConfig(module_input_spec={0: None})),
            "for a selected module",
        ),
        (lambda: QuantizerConfig(extra_ops="matmul"), r"as in \['matmul'\]"),
    ],
)
def test_bad_configs(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_refused_change_leaves_the_config_as_it_was():
    config = QuantizerConfig()
    with pytest.raises(ValueError, match="regular expression"):
        config.without(nn.Linear, "head", "(")
    with pytest.raises(ValueError, match="regular expression"):
        config.only_for("head", "(")
    with pytest.raises(ValueError, match="did you mean 'execution_mode'"):
        config.execution = "eager"
    assert config == QuantizerConfig()


def test_a_name_beats_a_type_which_beats_the_global_config(model):
    config = QuantizerConfig(module_type_configs={nn.Linear: W4}, module_name_configs={"block2": W8})
    assert overridden(config, model) == {
        **dict.fromkeys(["block1.fc", "head"], W4),
        **dict.fromkeys(["block2", "block2.conv", "block2.fc"], W8),
    }


def test_the_last_whole_match_wins(model):
    config = QuantizerConfig(module_name_configs={r".*\.fc": W4, r"block2\.f.": None})
    assert overridden(config, model) == {"block1.fc": W4, "block2.fc": None}
    chosen = ModuleConfigs(config.set_module_name(r".*\.fc", W8), model)
    assert chosen["block2.fc"] == W8
    (warning,) = chosen.warnings
    assert re.search(r"block2.*has no effect: module_name_configs\['\.\*", warning)


def test_a_type_covers_its_children(model):
    config = QuantizerConfig(module_type_configs={Block: None, nn.Conv2d: W4})
    chosen = ModuleConfigs(config, model)
    assert [chosen[name] for name in ("block1.fc", "block1.conv", "head")] == [None, W4, DEFAULT]


@pytest.mark.parametrize(
    "selector", [nn.Linear, "Linear", "torch.nn.Linear", "torch.nn.modules.linear.Linear"]
)
def test_type_spellings(selector, model):
    nn.utils.parametrizations.weight_norm(model["head"])
    config = QuantizerConfig(module_type_configs={selector: None})
    assert {"block1.fc", "block2.fc", "head"} == {n for n in overridden(config, model) if "param" not in n}


def test_a_shared_module_has_one_config(model):
    model["tied"] = model["head"]
    assert overridden(QuantizerConfig().without("tied"), model) == {"head": None, "tied": None}


def test_only_for(model):
    chosen = ModuleConfigs(QuantizerConfig.presets.w4().only_for([nn.Conv2d, "head"]), model)
    assert {name for name in chosen if chosen[name]} == {"block1.conv", "block2.conv", "head"}
    assert chosen["head"] == W4


def test_dicts_edited_in_place_are_checked(model):
    config = QuantizerConfig()
    config.module_type_configs[nn.Conv2d] = None
    config.global_config.op_input_spec["1"] = {"dtype": "int4"}
    chosen = ModuleConfigs(config, model)
    assert chosen["block1.conv"] is None
    assert input_spec(chosen["head"], 1) == QuantizationSpec("int4")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"module_name_configs": {"haed": None}}, "'haed' matches no module.*did you mean 'head'"),
        ({"module_name_configs": {"block": None}}, "matches no module's whole name"),
        ({"module_type_configs": {"torch.nn.Lineer": None}}, "did you mean 'torch.nn.Linear'"),
        ({"module_type_configs": {"other.Linear": None}}, "no module of type 'other.Linear'"),
        ({"module_type_configs": {nn.Module: None}}, "a subclass needs its own entry"),
        ({"global_config": {"op_state_spec": {"wieght": None}}}, "'wieght'; did you mean 'weight'"),
        ({"global_config": {"op_state_spec": {"head.bias": None}}}, "did you mean 'bias'"),
    ],
)
def test_selectors_that_match_nothing(fields, message, model):
    with pytest.raises(ValueError, match=message):
        ModuleConfigs(QuantizerConfig(**fields), model)


def test_an_override_that_drops_the_schedule_warns(model):
    scheduled = ModuleQuantizerConfig(qat_schedule=QATSchedule(0, 5))
    with pytest.warns(UserWarning, match=r"module_name_configs\['head'\] has no qat_schedule") as caught:
        config = QuantizerConfig(scheduled, {}, {"head": W4}, "eager")
        Quantizer(nn.Sequential(OrderedDict(head=model["head"])), config).prepare(torch.ones(1, 1))
    assert ModuleConfigs(config, model)["head"].qat_schedule is None
    assert caught[0].filename == __file__
    for harmless in (None, scheduled, ModuleQuantizerConfig(None, None, None)):
        assert not ModuleConfigs(QuantizerConfig(scheduled, {}, {"head": harmless}), model).warnings
