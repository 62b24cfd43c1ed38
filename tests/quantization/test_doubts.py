"""`prepare` says so when a config comes to nothing, or to something else than was probably meant."""

import pytest
import torch
from quantizer_support import Function, both_modes, prepare
from torch import nn

from qk.quantization import ModuleQuantizerConfig, QuantizationSpec
from qk.quantization.spec import PerBlockGranularity, PerChannelGranularity

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def weights(granularity):
    return ModuleQuantizerConfig(None, None, {"weight": QuantizationSpec(granularity=granularity)})


def with_conv1d():
    """Its `proj` computes as Hugging Face's Conv1D does."""
    proj = Function(
        lambda self, x: torch.addmm(self.bias, x, self.weight), weight=torch.randn(8, 4), bias=torch.zeros(4)
    )
    return Function(lambda self, x: self.proj(self.fc(x)), fc=nn.Linear(8, 8), proj=proj)


@pytest.mark.parametrize(
    "granularity",
    [
        PerBlockGranularity(axis=1, block_size=2),
        PerBlockGranularity(axis=-1, block_size=2),
        PerBlockGranularity(block_size=(1, 2)),
        PerChannelGranularity(axis=0),
    ],
    ids=str,
)
def test_an_axis_for_linear_warns_on_a_weight_that_has_its_inputs_first(granularity):
    with pytest.warns(UserWarning, match=r"are \(in, out\): proj\.weight\. Give no axis"):
        prepare(with_conv1d(), config=weights(granularity))


@pytest.mark.parametrize(
    "granularity",
    [PerBlockGranularity(block_size=2), PerBlockGranularity(axis=0, block_size=2), PerChannelGranularity()],
    ids=str,
)
def test_an_axis_that_suits_it_does_not(granularity):
    prepare(with_conv1d(), config=weights(granularity))


def test_graph_mode_warns_of_a_weight_that_only_a_matrix_product_reads():
    with pytest.warns(UserWarning, match=r"stay float.*: proj\.weight\. .*extra_ops"):
        prepare(with_conv1d(), "graph")
    prepare(with_conv1d(), "graph", module_name_configs={"proj": None})


@both_modes
def test_an_override_that_quantizes_nothing_warns(mode):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    overrides = dict.fromkeys([nn.Linear, nn.LayerNorm], ModuleQuantizerConfig.presets.w4())
    with pytest.warns(UserWarning, match=r"nothing was quantized under module_type_configs\S*LayerNorm'\];"):
        prepare(model, mode, module_type_configs=overrides)
